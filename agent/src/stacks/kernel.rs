//! Symbolizes the kernel's addresses.

use std::time::{Duration, Instant};

use tripline_stream::model::stream::Frame;

use crate::host::kernel::kallsyms::{Kallsyms, KernelSymbol};

/// Modules and BPF programs come and go, so a table this old is read again for their addresses.
const TABLE_LIFE: Duration = Duration::from_secs(10);

pub enum KernelSymbols {
    /// The running kernel is asked to print each address with `%pS`.
    Asked(Box<dyn Fn(u64) -> Option<String> + Send>),
    /// The running kernel's table, which is read when a frame first needs it.
    Listed(Option<(Kallsyms, Instant)>),
    /// The table of another boot. Adding `shift` to an address, with wrapping, gives the table's.
    Recorded { table: Kallsyms, shift: u64 },
}

impl KernelSymbols {
    /// The frame of the instruction that is `past` bytes before `ip`.
    pub fn frame(&mut self, ip: u64, past: u64) -> Frame {
        let mut address = ip.wrapping_sub(past);
        let text;
        let symbol = match self {
            Self::Asked(ask) => {
                text = ask(address).unwrap_or_default();
                KernelSymbol::printed(&text, address)
            }
            Self::Listed(listed) => {
                listed.take_if(|(table, read_at)| {
                    read_at.elapsed() > TABLE_LIFE
                        && table
                            .at(address)
                            .is_none_or(|symbol| symbol.module.is_some() || !symbol.is_code)
                });
                let read =
                    || (Kallsyms::load("/proc".as_ref()).unwrap_or_default(), Instant::now());
                listed.get_or_insert_with(read).0.at(address)
            }
            Self::Recorded { table, shift } => {
                address = address.wrapping_add(*shift);
                table.at(address)
            }
        };
        let symbol = symbol.filter(|symbol| symbol.is_code);
        Frame {
            ip,
            kernel: true,
            symbol: symbol.map(|symbol| symbol.name.into()),
            offset: symbol.map_or(ip, |symbol| address - symbol.address + past),
            module: Some(format!(
                "[{}]",
                symbol.and_then(|symbol| symbol.module).unwrap_or("kernel")
            )),
            symbol_size: symbol.map_or(0, |symbol| symbol.room.try_into().unwrap_or(0)),
            ..Frame::default()
        }
    }
}
