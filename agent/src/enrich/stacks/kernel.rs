//! Names for the kernel's addresses.

use std::time::{Duration, Instant};

use crate::host::kallsyms::Kallsyms;
use crate::model::stream::Frame;

/// Modules and BPF programs come and go, so a table this old is read again for their addresses.
const TABLE_LIFE: Duration = Duration::from_secs(10);

pub struct KernelNames {
    /// The running kernel's is read when a frame first needs it.
    table: Option<Kallsyms>,
    read_at: Option<Instant>,
    shift: u64,
}

impl KernelNames {
    pub fn running() -> Self {
        Self { table: None, read_at: None, shift: 0 }
    }

    /// For another boot, whose addresses are those of `table` once `shift` is added, wrapping.
    pub fn recorded(table: Kallsyms, shift: u64) -> Self {
        Self { table: Some(table), read_at: None, shift }
    }

    /// The frame of the instruction that is `past` bytes before `ip`.
    pub fn frame(&mut self, ip: u64, past: u64) -> Frame {
        let address = ip.wrapping_add(self.shift).wrapping_sub(past);
        let is_old = self.read_at.is_some_and(|it| it.elapsed() > TABLE_LIFE);
        self.table.take_if(|table| {
            is_old && table.at(address).is_none_or(|it| it.module.is_some() || !it.is_code)
        });
        let table = self.table.get_or_insert_with(|| {
            self.read_at = Some(Instant::now());
            Kallsyms::load("/proc".as_ref()).unwrap_or_default()
        });
        let symbol = table.at(address).filter(|it| it.is_code);
        Frame {
            ip,
            kernel: true,
            symbol: symbol.map(|it| it.name.into()),
            offset: symbol.map_or(ip, |it| address - it.address + past),
            module: Some(format!("[{}]", symbol.and_then(|it| it.module).unwrap_or("kernel"))),
            symbol_size: symbol.map_or(0, |it| it.room.try_into().unwrap_or(0)),
            ..Frame::default()
        }
    }
}
