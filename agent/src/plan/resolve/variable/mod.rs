//! From a name such as `server->conns[2].len` to an address and a type.

mod btf_types;
pub(super) mod dwarf;
pub(super) mod dwarf_types;
mod kernel;
mod process;
pub(super) mod route;

pub use self::dwarf::DebugInfo;
pub use self::kernel::locate as locate_in_kernel;
pub use self::process::Process;
use super::route::{Unreachable, ValueLayout};
use super::symbol::Listed;
use crate::host::elf;
use crate::spec::event::Variable;

/// What `@` is followed by to name the kernel's variables.
pub const KERNEL: &str = "kernel";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the memory of process {pid}: {cause}")]
    Process { pid: u32, cause: std::io::Error },
    #[error("process {pid} has no symbol `{name}`{hints}")]
    NotFound { name: String, pid: u32, hints: Listed },
    #[error("`{name}` is ambiguous; name one of these:{candidates}")]
    Ambiguous { name: String, candidates: Listed },
    #[error("process {pid} has not loaded {module}; it has:{loaded}")]
    NoSuchModule { module: String, pid: u32, loaded: Listed },
    #[error("`{0}` is thread-local, so each thread has it at another address")]
    ThreadLocal(String),
    #[error("members and elements need the variable's type, and {0}")]
    Untyped(String),
    #[error("the debug information does not define the type `{0}`")]
    NoSuchType(String),
    #[error("the debug information has different types called `{0}`")]
    AmbiguousType(String),
    #[error("`{name}` has no member `{member}`; it has:{members}")]
    NoSuchMember { name: String, member: String, members: Listed },
    #[error("`{0}` has no members")]
    NoMembers(String),
    #[error("`{name}` is not a pointer: write `{name}.{member}`")]
    NotPointer { name: String, member: String },
    #[error("`{0}` is neither an array nor a pointer")]
    NotArray(String),
    #[error("`{name}` has {len} elements, so none at index {index}")]
    OutOfBounds { name: String, index: u64, len: u64 },
    #[error("`{0}` is a pointer to void")]
    VoidPointer(String),
    #[error(transparent)]
    Unreachable(#[from] Unreachable),
    #[error("the type is too large, or nested more than {} deep", route::MAX_DEPTH)]
    Overflow,
    #[error("the debug information refers to a type that is missing, perhaps from a dwz file")]
    DanglingType,
    #[error("cannot read the debug information: {0}")]
    Elf(#[from] elf::Error),
    #[error("{0}")]
    Kernel(String),
}

impl From<gimli::Error> for Error {
    fn from(error: gimli::Error) -> Self {
        Self::Elf(error.into())
    }
}

#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub variable: &'a Variable,
    /// The type to read the variable as, in place of its own.
    pub cast: Option<&'a str>,
    /// Whether it is a function.
    pub is_code: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Located {
    pub address: u64,
    pub value: ValueLayout,
}
