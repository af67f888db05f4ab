//! Bytes from a traced program, as text that can do nothing but be read.

use super::put::Put;

/// Escapes for a terminal or a log: as C does, and with `\u{…}` for what would not show.
#[inline]
pub fn text(out: &mut Vec<u8>, bytes: &[u8]) {
    if is_plain(bytes) { out.put(bytes) } else { escape_text(out, bytes, false) }
}

/// [`text`], between double quotes.
#[inline]
pub fn quoted(out: &mut Vec<u8>, bytes: &[u8]) {
    out.push(b'"');
    if is_plain(bytes) {
        out.put(bytes)
    } else {
        escape_text(out, bytes, true)
    }
    out.push(b'"');
}

/// [`text`], as a `String`.
pub fn to_text(bytes: &[u8]) -> String {
    let mut out = Vec::new();
    text(&mut out, bytes);
    String::from_utf8(out).expect("escaped text is UTF-8")
}

/// A JSON string. In its value, a byte that is not UTF-8 is `\xNN`, and so is a backslash that
/// would look like the start of one. Replacing each `\xNN` gives back the bytes.
#[inline]
pub fn json(out: &mut Vec<u8>, bytes: &[u8]) {
    out.push(b'"');
    if is_plain(bytes) {
        out.put(bytes)
    } else {
        escape_json(out, bytes)
    }
    out.push(b'"');
}

/// The value of the string that [`json`] writes, for a format that needs UTF-8 but no quoting.
pub fn reversible(out: &mut Vec<u8>, bytes: &[u8]) {
    for chunk in bytes.utf8_chunks() {
        let valid = chunk.valid().as_bytes();
        for (at, &byte) in valid.iter().enumerate() {
            if starts_with_byte_escape(&valid[at..]) { out.put(b"\\x5c") } else { out.push(byte) }
        }
        out.extend(chunk.invalid().escape_ascii());
    }
}

/// The quick way for a `char[16]`, such as a task's name: appends what precedes its NUL, if that
/// needs no escaping in any format, and says whether it did.
#[inline(always)]
pub fn short_and_plain(out: &mut Vec<u8>, bytes: &[u8; 16]) -> bool {
    // Each byte that is not plain becomes a 1, so the trailing zeros count the plain prefix.
    let stops = u128::from_le_bytes(bytes.map(|byte| u8::from(!is_plain_byte(byte))));
    let len = stops.trailing_zeros() as usize / 8;
    let is_whole = bytes.get(len).is_none_or(|&stop| stop == 0);
    if is_whole {
        out.put_part(bytes, len);
    }
    is_whole
}

#[inline(always)]
fn is_plain_byte(byte: u8) -> bool {
    matches!(byte, b' '..=b'~') & (byte != b'"') & (byte != b'\\')
}

/// This has no early exit, so that it compiles to vector instructions.
#[inline]
fn is_plain(bytes: &[u8]) -> bool {
    bytes.iter().fold(true, |all, &byte| all & is_plain_byte(byte))
}

/// Controls, line separators, and the invisible characters that hide or reorder text.
fn is_hidden(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{ad}' | '\u{61c}' | '\u{180e}' | '\u{feff}')
        || matches!(character, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(character, '\u{2060}'..='\u{206f}' | '\u{e0000}'..='\u{e007f}')
}

fn escape_text(out: &mut Vec<u8>, bytes: &[u8], quoted: bool) {
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '"' if quoted => out.put(b"\\\""),
                '\\' => out.put(b"\\\\"),
                '\0'..' ' | '\x7f' => out.extend((character as u8).escape_ascii()),
                _ if is_hidden(character) => out.put_display(character.escape_unicode()),
                _ => out.put(character.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
        out.extend(chunk.invalid().escape_ascii());
    }
}

fn escape_json(out: &mut Vec<u8>, bytes: &[u8]) {
    for chunk in bytes.utf8_chunks() {
        let valid = chunk.valid();
        for (at, character) in valid.char_indices() {
            match character {
                '"' => out.put(b"\\\""),
                '\\' if starts_with_byte_escape(&valid.as_bytes()[at..]) => out.put(b"\\\\x5c"),
                '\\' => out.put(b"\\\\"),
                _ if is_hidden(character) => {
                    for unit in character.encode_utf16(&mut [0; 2]) {
                        out.put_display(format_args!("\\u{unit:04x}"));
                    }
                }
                _ => out.put(character.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
        for &byte in chunk.invalid() {
            out.put(b"\\\\x");
            out.put_hex_byte(byte);
        }
    }
}

fn starts_with_byte_escape(bytes: &[u8]) -> bool {
    matches!(bytes, [b'\\', b'x', high, low, ..] if high.is_ascii_hexdigit() && low.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::model::record::until_nul;

    fn hostile() -> impl Strategy<Value = Vec<u8>> {
        let pieces = ["\\", "x", "5c", "\\x41", "\"", "\u{202e}", "\u{9b}", "é", "\u{e0041}"];
        let piece = prop_oneof![
            any::<u8>().prop_map(|byte| vec![byte]),
            prop::sample::select(pieces.to_vec()).prop_map(|piece| piece.as_bytes().to_vec()),
        ];
        prop::collection::vec(piece, 0..12).prop_map(|pieces| pieces.concat())
    }

    fn recover(mut text: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        while let [first, rest @ ..] = text {
            if starts_with_byte_escape(text) {
                bytes.push(u8::from_str_radix(str::from_utf8(&text[2..4]).unwrap(), 16).unwrap());
                text = &text[4..];
            } else {
                bytes.push(*first);
                text = rest;
            }
        }
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn any_bytes_are_visible_text_and_recoverable_json(bytes in hostile()) {
            prop_assert!(!to_text(&bytes).chars().any(is_hidden));
            let (mut short, mut quick) = ([0; 16], Vec::new());
            short.iter_mut().zip(&bytes).for_each(|(to, from)| *to = *from);
            if short_and_plain(&mut quick, &short) {
                prop_assert_eq!(quick, to_text(until_nul(&short)).into_bytes());
            }
            let mut out = Vec::new();
            json(&mut out, &bytes);
            prop_assert!(!str::from_utf8(&out).unwrap().chars().any(is_hidden));
            let parsed: String = serde_json::from_slice(&out).unwrap();
            let mut unquoted = Vec::new();
            reversible(&mut unquoted, &bytes);
            prop_assert_eq!(parsed.as_bytes(), unquoted);
            prop_assert_eq!(recover(parsed.as_bytes()), bytes);
        }
    }

    #[test]
    fn text_keeps_what_is_readable() {
        assert_eq!(to_text(b"\x1b[2J\n\xff \xc3\xa9\xe2\x80\xae"), r"\x1b[2J\n\xff é\u{202e}");
    }
}
