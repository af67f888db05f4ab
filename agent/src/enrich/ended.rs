//! Says when a process has left a watchpoint behind.

use tripline_stream::loss::Cause;
use tripline_stream::model::catalog::Catalog;
use tripline_stream::model::stream::Block;

/// The names of the events that have had no such warning yet. The stream marks every time.
pub struct Ended(Vec<Option<String>>);

impl Ended {
    pub fn new(catalog: &Catalog) -> Self {
        Self(catalog.events.iter().map(|event| Some(event.name.clone())).collect())
    }

    pub fn apply(&mut self, block: Block) -> Block {
        // Gaps that the agent writes belong to no process.
        for record in block.records().filter(|record| record.is_meta() && record.header.pid != 0) {
            if let Some(gap) = record.gap().filter(|gap| gap.cause == Cause::Disarmed)
                && let Some(name) = self.0.get_mut(usize::from(gap.event)).and_then(Option::take)
            {
                log::warn!(
                    "{name} has ended in process {}, which ran a new program",
                    record.header.pid
                );
            }
        }
        block
    }
}
