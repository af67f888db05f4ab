//! Tripline against a real kernel. One module a topic; `docs/testing.md` says how to run them.

mod analysis;
mod attribute_dump;
mod cookbook;
mod decoding;
mod doctor;
mod ending;
mod faults;
mod filters;
mod fuzzed_on_host;
mod launch;
mod list;
mod loss;
mod model_on_host;
mod nesting;
mod order;
mod probes;
mod recording;
mod refusals;
mod scope;
mod serve;
mod stacks;
mod stat;
mod syscalls;
mod version;
mod watch_hits;
mod watch_names;
