//! The `bpf(2)` commands that aya does not expose. It loads a program once for each object, and a
//! capture needs many instances of one program that share their maps.

use std::ffi::CStr;
use std::io;
use std::mem::zeroed;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use aya_obj::Function;
use aya_obj::generated::{
    BPF_F_TEST_RUN_ON_CPU, bpf_attach_type, bpf_attr, bpf_cmd, bpf_map_info, bpf_map_type,
    bpf_prog_info, bpf_prog_type,
};

/// Runs a command on the attribute that `fill` sets up.
///
/// # Safety
/// Each address in the attribute must be valid for what the command does with it.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<RawFd> {
    // SAFETY: the attribute is plain integers, and its addresses are the caller's concern.
    unsafe {
        let mut attr = zeroed();
        fill(&mut attr);
        call(command, &mut attr)
    }
}

/// # Safety
/// As for [`bpf`].
unsafe fn call(command: bpf_cmd, attr: *mut bpf_attr) -> io::Result<RawFd> {
    // SAFETY: by the caller's promise.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command as u32, attr, size_of::<bpf_attr>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as RawFd) }
}

/// # Safety
/// As for [`bpf`], and the command must return a new descriptor.
unsafe fn bpf_open(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: by the caller's promise.
    unsafe { bpf(command, fill).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

fn number(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd() as u32
}

pub fn load_btf(btf: &[u8]) -> io::Result<OwnedFd> {
    // SAFETY: the kernel only reads the slice.
    unsafe {
        bpf_open(bpf_cmd::BPF_BTF_LOAD, |attr| {
            attr.__bindgen_anon_7.btf = btf.as_ptr() as u64;
            attr.__bindgen_anon_7.btf_size = btf.len() as u32;
        })
    }
}

pub struct Program<'a> {
    pub function: &'a Function,
    pub license: &'a CStr,
    pub kind: bpf_prog_type,
    pub btf: BorrowedFd<'a>,
    /// For a program on a typed raw tracepoint, the id of that type in the kernel's BTF.
    pub attach_type_id: Option<u32>,
}

/// Loads a program. The verifier explains itself in `log`, if that is not empty.
pub fn load_program(program: &Program, log: &mut [u8]) -> io::Result<OwnedFd> {
    let function = program.function;
    let functions = function.func_info.func_info_bytes();
    // SAFETY: each address goes with its slice's length, and the kernel writes only to `log`.
    unsafe {
        bpf_open(bpf_cmd::BPF_PROG_LOAD, |attr| {
            let attr = &mut attr.__bindgen_anon_3;
            for (to, from) in attr.prog_name.iter_mut().zip(function.name.bytes().take(15)) {
                *to = from as _;
            }
            attr.prog_type = program.kind as u32;
            attr.insns = function.instructions.as_ptr() as u64;
            attr.insn_cnt = function.instructions.len() as u32;
            attr.license = program.license.as_ptr() as u64;
            attr.prog_btf_fd = number(program.btf);
            attr.func_info = functions.as_ptr() as u64;
            attr.func_info_cnt = function.func_info.len() as u32;
            attr.func_info_rec_size = function.func_info_rec_size as u32;
            if let Some(id) = program.attach_type_id {
                attr.attach_btf_id = id;
                attr.expected_attach_type = bpf_attach_type::BPF_TRACE_RAW_TP as u32;
            }
            if !log.is_empty() {
                attr.log_buf = log.as_mut_ptr() as u64;
                attr.log_size = log.len() as u32;
                attr.log_level = 1;
            }
        })
    }
}

/// Attaches a program to a raw tracepoint. A typed program knows its own, and takes no name.
pub fn attach_raw_tracepoint(program: BorrowedFd, name: Option<&CStr>) -> io::Result<OwnedFd> {
    // SAFETY: the kernel only reads the name.
    unsafe {
        bpf_open(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, |attr| {
            attr.raw_tracepoint.name = name.map_or(0, |name| name.as_ptr() as u64);
            attr.raw_tracepoint.prog_fd = number(program);
        })
    }
}

fn map_info(map: BorrowedFd) -> io::Result<bpf_map_info> {
    // SAFETY: the structure is plain integers, and the kernel writes no more than its length.
    unsafe {
        let mut info: bpf_map_info = zeroed();
        bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, |attr| {
            attr.info.bpf_fd = number(map);
            attr.info.info = &raw mut info as u64;
            attr.info.info_len = size_of::<bpf_map_info>() as u32;
        })?;
        Ok(info)
    }
}

/// Sets consecutive elements of an array, of values or of descriptors, starting at `first`.
/// `values` must hold a whole number of them.
pub fn set_elements(map: BorrowedFd, first: u32, values: &[u8]) -> io::Result<()> {
    let array = RawMap::new(map)?;
    if array.key_len != size_of::<u32>() || !values.len().is_multiple_of(array.value_len) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    (first..)
        .zip(values.chunks(array.value_len))
        .try_for_each(|(index, value)| array.update(&index.to_ne_bytes(), value))
}

/// Makes a map read-only, after which the verifier treats its contents as constants.
pub fn freeze(map: BorrowedFd) -> io::Result<()> {
    // SAFETY: it takes no address.
    unsafe { bpf(bpf_cmd::BPF_MAP_FREEZE, |attr| attr.__bindgen_anon_2.map_fd = number(map)) }
        .map(drop)
}

/// Runs a raw-tracepoint program, here or on a given CPU, and waits for what it returns.
pub fn run(program: BorrowedFd, cpu: Option<u32>) -> io::Result<u32> {
    // SAFETY: the attribute is plain integers, and the command takes no address.
    unsafe {
        let mut attr: bpf_attr = zeroed();
        attr.test.prog_fd = number(program);
        if let Some(cpu) = cpu {
            (attr.test.flags, attr.test.cpu) = (BPF_F_TEST_RUN_ON_CPU, cpu);
        }
        call(bpf_cmd::BPF_PROG_TEST_RUN, &mut attr)?;
        Ok(attr.test.retval)
    }
}

/// What the kernel says about a program. Fields that it does not know are zero.
pub fn program_info(program: BorrowedFd) -> io::Result<bpf_prog_info> {
    // SAFETY: the structure is plain integers, and with its own addresses zero the kernel writes
    // nothing else.
    unsafe {
        let mut info: bpf_prog_info = zeroed();
        bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, |attr| {
            attr.info.bpf_fd = number(program);
            attr.info.info = &raw mut info as u64;
            attr.info.info_len = size_of::<bpf_prog_info>() as u32;
        })?;
        Ok(info)
    }
}

/// A map whose sizes are known only at run time, unlike aya's. They come from the kernel, and
/// every access is checked against them.
pub struct RawMap<Fd = OwnedFd> {
    map: Fd,
    key_len: usize,
    /// What the kernel copies for one key (`bpf_map_value_size`).
    value_len: usize,
    /// The length of one CPU's value, in words.
    words: usize,
}

impl<Fd: AsFd> RawMap<Fd> {
    pub fn new(map: Fd) -> io::Result<Self> {
        use bpf_map_type::*;
        const PER_CPU: [bpf_map_type; 4] = [
            BPF_MAP_TYPE_PERCPU_HASH,
            BPF_MAP_TYPE_LRU_PERCPU_HASH,
            BPF_MAP_TYPE_PERCPU_ARRAY,
            BPF_MAP_TYPE_PERCPU_CGROUP_STORAGE_DEPRECATED,
        ];
        let info = map_info(map.as_fd())?;
        let words = info.value_size.div_ceil(8) as usize;
        let value_len = match PER_CPU.iter().any(|&kind| kind as u32 == info.type_) {
            true => words * 8 * aya::util::nr_cpus().map_err(|(_, error)| error)?,
            false => info.value_size as usize,
        };
        Ok(Self { map, key_len: info.key_size as usize, value_len, words })
    }

    /// # Safety
    /// `key` must be null or a key's address, and `other` must have room for what the command
    /// puts or reads there.
    unsafe fn call(&self, command: bpf_cmd, key: *const u8, other: *mut u8) -> io::Result<()> {
        // SAFETY: by the caller's promise.
        let result = unsafe {
            bpf(command, |attr| {
                attr.__bindgen_anon_2.map_fd = number(self.map.as_fd());
                attr.__bindgen_anon_2.key = key as u64;
                attr.__bindgen_anon_2.__bindgen_anon_1.value = other as u64;
            })
        };
        result.map(drop)
    }

    fn update(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        assert_eq!((key.len(), value.len()), (self.key_len, self.value_len));
        // SAFETY: both have the map's own sizes, and the kernel only reads them.
        unsafe { self.call(bpf_cmd::BPF_MAP_UPDATE_ELEM, key.as_ptr(), value.as_ptr().cast_mut()) }
    }

    /// Pads the key and the value with zeroes.
    pub fn insert(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        let (mut key, mut value) = (key.to_vec(), value.to_vec());
        key.resize(self.key_len, 0);
        value.resize(self.value_len, 0);
        self.update(&key, &value)
    }

    pub fn remove(&self, key: &[u8]) -> io::Result<()> {
        assert_eq!(key.len(), self.key_len);
        // SAFETY: the key has the map's own size, and the command takes no value.
        unsafe { self.call(bpf_cmd::BPF_MAP_DELETE_ELEM, key.as_ptr(), std::ptr::null_mut()) }
    }

    /// Visits each key once, with its value summed over the CPUs, word by word. An entry that comes
    /// or goes meanwhile may be left out.
    pub fn for_each_sum(&self, mut visit: impl FnMut(&[u8], Vec<u64>)) -> io::Result<()> {
        assert!(self.value_len.is_multiple_of(8));
        let (mut keys, mut values, stride) = (Vec::new(), Vec::<u64>::new(), self.value_len / 8);
        let (mut room, mut bucket, mut has_begun) = (64, 0u32, false);
        loop {
            keys.resize(room * self.key_len, 0u8);
            values.resize(room * stride, 0);
            // SAFETY: both buffers have room for `room` entries, and a position is a `u32`.
            let (result, count) = unsafe {
                let mut attr: bpf_attr = std::mem::zeroed();
                attr.batch.map_fd = number(self.map.as_fd());
                attr.batch.in_batch = if has_begun { &raw const bucket as u64 } else { 0 };
                attr.batch.out_batch = &raw mut bucket as u64;
                (attr.batch.keys, attr.batch.values) =
                    (keys.as_mut_ptr() as u64, values.as_mut_ptr() as u64);
                attr.batch.count = room as u32;
                (call(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut attr), attr.batch.count as usize)
            };
            let is_last = match result {
                // One bucket holds more entries than there is room for.
                Err(error) if error.raw_os_error() == Some(libc::ENOSPC) => {
                    room *= 2;
                    continue;
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => true,
                result => result.map(|_| false)?,
            };
            let entries = keys.chunks(self.key_len).zip(values.chunks(stride));
            for (key, values) in entries.take(count) {
                let of_cpus = |word| values[word..].iter().step_by(self.words).copied();
                visit(
                    key,
                    (0..self.words).map(|word| of_cpus(word).fold(0, u64::wrapping_add)).collect(),
                );
            }
            if is_last {
                return Ok(());
            }
            has_begun = true;
        }
    }
}
