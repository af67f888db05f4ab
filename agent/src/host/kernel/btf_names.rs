//! Finds the kernel's types by name. btf-rs either decodes every type's header for each name, or
//! every whole type in advance, and either would be a quarter of a capture's start.

use memchr::memmem;

/// The layout is that of the kernel's `Documentation/bpf/btf.rst`.
pub struct NameIndex {
    strings: Vec<u8>,
    /// Where each type's name is in `strings`. The first type has the id 1.
    offsets: Vec<u32>,
}

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

/// The bytes that follow a type's `struct btf_type`, by the `BTF_KIND_*` in its `info`.
fn trailer_len(info: usize) -> Option<usize> {
    let members = info & 0xffff;
    Some(match info >> 24 & 0x1f {
        // A pointer, a forward declaration, a typedef, a qualifier, a function, a float or a tag.
        2 | 7..=12 | 16 | 18 => 0,
        // An integer, a variable or a declaration's tag.
        1 | 14 | 17 => 4,
        // An array.
        3 => 12,
        // An enum or a prototype.
        6 | 13 => 8 * members,
        // A structure, a union, a data section or a 64-bit enum.
        4 | 5 | 15 | 19 => 12 * members,
        _ => return None,
    })
}

impl NameIndex {
    /// `btf` is the whole of the kernel's own, not a module's.
    pub fn new(btf: &[u8]) -> Option<Self> {
        // The header has its own length, and then the offset and the length of each section.
        let section = |at| btf.get(word(btf, 4)? + word(btf, at)?..)?.get(..word(btf, at + 4)?);
        let (mut types, mut offsets) = (section(8)?, Vec::new());
        while !types.is_empty() {
            offsets.push(word(types, 0)? as u32);
            types = types.get(12 + trailer_len(word(types, 4)?)?..)?;
        }
        Some(Self { strings: section(16)?.into(), offsets })
    }

    pub fn ids(&self, name: &str) -> Vec<u32> {
        let (terminated, mut ids) = (format!("{name}\0"), Vec::new());
        // A name may share the end of a longer one, but nothing that writes BTF makes use of that.
        let is_whole = |&at: &usize| at > 0 && self.strings[at - 1] == 0;
        for at in memmem::find_iter(&self.strings, &terminated).filter(is_whole) {
            let named = (1..).zip(&self.offsets).filter(|&(_, &offset)| offset == at as u32);
            ids.extend(named.map(|(id, _)| id));
        }
        ids
    }
}

#[test]
fn it_agrees_with_the_library_on_the_running_kernel() {
    let bytes = std::fs::read("/sys/kernel/btf/vmlinux").unwrap();
    let (index, btf) = (NameIndex::new(&bytes).unwrap(), btf_rs::Btf::from_bytes(&bytes).unwrap());
    for name in ["task_struct", "pid", "file", "u64", ".data..percpu", "_struct", "no such type"] {
        assert_eq!(index.ids(name), btf.resolve_ids_by_name(name).unwrap_or_default(), "{name}");
    }
    for len in (0..bytes.len() / 2).step_by(100_003) {
        assert!(NameIndex::new(&bytes[..len]).is_none());
    }
}
