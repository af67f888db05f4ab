//! Tripline against a real kernel. One module a topic; `docs/testing.md` says how to run them.

mod list;

mod version;
