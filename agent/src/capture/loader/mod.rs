//! Loads the embedded eBPF object: its maps, and instances of its programs.

pub mod dispatch;
pub mod footprint;
pub mod kernel;
pub mod object;
pub mod span_layout;
pub mod template;
