//! The kernel's symbols.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

/// The table gives no sizes, so the last symbol before a hole would otherwise cover all of it.
const MAX_SYMBOL_LEN: u64 = 1 << 20;

/// Where a variable is in each CPU's area on x86, whose list starts with those offsets. A reader
/// without `CAP_SYSLOG` sees only zeros.
pub fn per_cpu_offset(name: &str) -> Option<u32> {
    let lines = BufReader::new(File::open("/proc/kallsyms").ok()?).lines().map_while(Result::ok);
    let parse = |line: String| {
        let (offset, symbol) = line.split_once(" A ")?;
        Some((u32::from_str_radix(offset, 16).ok()?, symbol == name))
    };
    let (offset, _) = lines.map_while(parse).find(|&(_, is_named)| is_named)?;
    (offset != 0).then_some(offset)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KernelSymbol<'a> {
    pub address: u64,
    /// The distance to the next symbol: at least this one's size.
    pub room: u64,
    pub is_code: bool,
    pub name: &'a str,
    /// The module is `None` for the kernel itself.
    pub module: Option<&'a str>,
}

impl<'a> KernelSymbol<'a> {
    /// Parses what `%pS` prints for an address in code, such as `fuse_read+0x10/0x80 [fuse]`.
    pub fn printed(text: &'a str, address: u64) -> Option<Self> {
        let (place, module) =
            text.split_once(" [").map_or((text, None), |(place, module)| (place, Some(module)));
        let (name, numbers) = place.rsplit_once("+0x")?;
        let (offset, room) = numbers.split_once("/0x")?;
        Some(Self {
            address: address.checked_sub(u64::from_str_radix(offset, 16).ok()?)?,
            room: u64::from_str_radix(room, 16).ok()?,
            is_code: true,
            name,
            module: module.map(|module| module.trim_end_matches(']')),
        })
    }
}

#[derive(Default)]
pub struct Kallsyms {
    text: String,
    /// Each symbol's address and where the rest of its line starts, by address.
    index: Vec<(u64, usize)>,
}

impl Kallsyms {
    /// Reads `kallsyms` under `proc`. The table is empty when the kernel hides its addresses.
    pub fn load(proc: &Path) -> io::Result<Self> {
        std::fs::read_to_string(proc.join("kallsyms")).map(Self::parse)
    }

    fn parse(text: String) -> Self {
        let entry = |line: &str| {
            let (address, rest) = line.split_once(' ')?;
            let address = u64::from_str_radix(address, 16).ok().filter(|&address| address != 0)?;
            Some((address, rest.as_ptr().addr() - text.as_ptr().addr()))
        };
        let mut index: Vec<_> = text.lines().filter_map(entry).collect();
        index.sort_by_key(|&(address, _)| address);
        Self { text, index }
    }

    pub fn is_empty(&self) -> bool {
        self.index.is_empty()
    }

    /// The symbol that covers an address. Of several at one address, the kernel prefers the first.
    pub fn at(&self, address: u64) -> Option<KernelSymbol<'_>> {
        let after = self.index.partition_point(|&(start, _)| start <= address);
        let (start, _) = self.index[after.checked_sub(1)?];
        let symbol = self.symbol(self.index.partition_point(|&(other, _)| other < start))?;
        (address - start < symbol.room).then_some(symbol)
    }

    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = KernelSymbol<'a>> {
        self.starting_with(name).filter(move |symbol| symbol.name == name)
    }

    pub fn starting_with<'a>(&'a self, name: &'a str) -> impl Iterator<Item = KernelSymbol<'a>> {
        let starts_with_name = move |&at: &usize| {
            self.text.get(self.index[at].1 + 2..).is_some_and(|rest| rest.starts_with(name))
        };
        let candidates = (0..self.index.len()).filter(starts_with_name);
        candidates.filter_map(|at| self.symbol(at))
    }

    fn symbol(&self, at: usize) -> Option<KernelSymbol<'_>> {
        let (address, line) = self.index[at];
        let mut columns = self.text[line..].lines().next()?.split_ascii_whitespace();
        let next = self.index[at..].iter().find(|&&(other, _)| other > address);
        Some(KernelSymbol {
            address,
            room: next.map_or(MAX_SYMBOL_LEN, |&(next, _)| (next - address).min(MAX_SYMBOL_LEN)),
            is_code: matches!(columns.next()?, "t" | "T" | "w" | "W"),
            name: columns.next()?,
            module: columns.next().map(|module| module.trim_matches(['[', ']'])),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TABLE: &str = "ffff1000 T schedule\nffff1000 t alias\nffff1080 D jiffies\n\
        ffff1088 d jiffies_lock\nfffff000000 t fuse_read\t[fuse]\n0000 T hidden\n";

    #[test]
    fn finds_symbols_by_address_and_by_name() {
        let table = Kallsyms::parse(TABLE.into());
        assert_eq!(table.at(0xffff107f).unwrap().name, "schedule");
        assert_eq!(table.at(0xfffff000010).unwrap().module, Some("fuse"));
        assert_eq!((table.at(0xfff), table.at(0xfff_0000_0000)), (None, None));
        let found: Vec<_> =
            table.named("jiffies").map(|symbol| (symbol.room, symbol.is_code)).collect();
        assert_eq!(found, [(8, false)]);
        assert_eq!(table.named("hidden").count(), 0);
    }

    #[test]
    fn a_printed_symbol_is_the_listed_one() {
        let listed = Kallsyms::parse(TABLE.into());
        for (text, address) in
            [("schedule+0x7f/0x80", 0xffff107f), ("fuse_read+0x10/0x100000 [fuse]", 0xfffff000010)]
        {
            assert_eq!(KernelSymbol::printed(text, address), listed.at(address));
        }
        assert_eq!(KernelSymbol::printed("0xffffffff81000000", 1), None);
    }

    proptest! {
        #[test]
        fn any_printed_symbol_covers_its_address(text in r".{0,3}\+0x.{0,3}/0x.{0,5}", at: u64) {
            prop_assert!(KernelSymbol::printed(&text, at).is_none_or(|symbol| symbol.address <= at));
        }

        #[test]
        fn any_table_answers_within_bounds(text in "([0-9a-f]{0,3}[ \t]?.{0,6}\n){0,9}", at in 0..4096u64) {
            let table = Kallsyms::parse(text);
            prop_assert!(table.at(at).is_none_or(|symbol| symbol.address <= at));
            prop_assert!(table.named("a").all(|symbol| symbol.name == "a"));
        }
    }
}
