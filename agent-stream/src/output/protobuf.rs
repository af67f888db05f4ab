//! Writes protobuf straight into the output, and finds a field in a message.

use crate::wire::{put_varint, take_varint};

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

pub struct ProtoMessage<'a>(pub &'a mut Vec<u8>);

impl ProtoMessage<'_> {
    /// A negative number is its two's complement in 64 bits.
    #[inline]
    pub fn number(&mut self, field: u64, value: u64) {
        put_varint(self.0, field << 3 | VARINT);
        put_varint(self.0, value);
    }

    pub fn double(&mut self, field: u64, value: f64) {
        self.fixed(field, value.to_bits());
    }

    pub fn fixed(&mut self, field: u64, value: u64) {
        put_varint(self.0, field << 3 | FIXED_64);
        self.0.extend(value.to_le_bytes());
    }

    #[inline]
    pub fn text(&mut self, field: u64, text: &str) {
        self.nested(field, |message| message.0.extend_from_slice(text.as_bytes()));
    }

    /// Bytes that need not be UTF-8, as a protobuf string must.
    #[inline]
    pub fn escaped(&mut self, field: u64, bytes: &[u8]) {
        self.nested(field, |message| crate::decode::escape::text(message.0, bytes));
    }

    #[inline]
    pub fn nested<T>(&mut self, field: u64, write: impl FnOnce(&mut Self) -> T) -> T {
        put_varint(self.0, field << 3 | DELIMITED);
        self.0.push(0);
        let start = self.0.len();
        let result = write(self);
        let end = self.0.len();
        let len = end - start;
        self.0[start - 1] = len as u8;
        // One byte was kept for the length. Any more are appended, and rotated into place.
        if len >= 0x80 {
            self.0[start - 1] |= 0x80;
            put_varint(self.0, len as u64 >> 7);
            let more = self.0.len() - end;
            self.0[start..].rotate_right(more);
        }
        result
    }
}

/// [`ProtoMessage::nested`], for a writer of plain bytes.
#[inline]
pub fn nested(out: &mut Vec<u8>, field: u64, write: impl FnOnce(&mut Vec<u8>)) {
    ProtoMessage(out).nested(field, |message| write(message.0));
}

pub enum WireValue<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// Each field's number and value, up to the first that is malformed.
pub fn fields(mut message: &[u8]) -> impl Iterator<Item = (u64, WireValue<'_>)> {
    std::iter::from_fn(move || take_field(&mut message))
}

/// The first field with this number.
pub fn find(message: &[u8], field: u64) -> Option<WireValue<'_>> {
    fields(message).find_map(|(number, value)| (number == field).then_some(value))
}

/// Whether it is whole fields and nothing else.
pub fn is_message(mut bytes: &[u8]) -> bool {
    while !bytes.is_empty() {
        if take_field(&mut bytes).is_none_or(|(number, _)| number == 0) {
            return false;
        }
    }
    true
}

fn take_field<'a>(message: &mut &'a [u8]) -> Option<(u64, WireValue<'a>)> {
    let tag = take_varint(message)?;
    let found = match tag & 7 {
        VARINT => WireValue::Number(take_varint(message)?),
        FIXED_64 => WireValue::Bytes(message.split_off(..8)?),
        FIXED_32 => WireValue::Bytes(message.split_off(..4)?),
        DELIMITED => {
            let len = take_varint(message)?.try_into().ok()?;
            WireValue::Bytes(message.split_off(..len)?)
        }
        _ => return None,
    };
    Some((tag >> 3, found))
}
