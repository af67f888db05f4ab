//! Tripline against a real kernel. One module a topic; `docs/testing.md` says how to run them.

mod analysis;

mod attribute_dump;

mod cookbook;

mod decoding;

mod doctor;

mod faults;

mod launch;

mod list;

mod ending;

mod filters;

mod loss;

mod nesting;

mod order;

mod scope;

mod syscalls;

mod model_on_host;

mod recording;

mod refusals;

mod serve;

mod stat;

mod version;

mod probes;

mod stacks;

mod watch_hits;

mod watch_names;
