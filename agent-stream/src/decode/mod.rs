//! What a record's bytes mean, and how they read as text. Needs nothing but the catalog.

pub mod c_type;
pub mod escape;
pub mod format;
mod key;
mod names;
pub mod plain;
pub mod print;
pub mod put;
pub mod scrub;
pub mod stack;
mod syscall_names;
mod value;
pub mod visit;

pub use self::key::Key;
pub use self::names::{FlagDecoder, decoders};
pub use self::value::{Array, CpuMask, Integer, Value, bytes, short_text, value};
