//! Says when a process has left a watch behind.

use tripline_stream::loss::Cause;
use tripline_stream::model::catalog::Catalog;
use tripline_stream::model::stream::Block;

/// Says it once for each watch; the stream marks every time.
pub struct Ended(Vec<Option<String>>);

impl Ended {
    pub fn new(catalog: &Catalog) -> Self {
        Self(catalog.events.iter().map(|it| Some(it.name.clone())).collect())
    }

    pub fn apply(&mut self, block: Block) -> Block {
        // Gaps that the agent writes belong to no process.
        for record in block.records().filter(|it| it.is_meta() && it.header.pid != 0) {
            if let Some(gap) = record.gap().filter(|it| it.cause == Cause::Disarmed)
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
