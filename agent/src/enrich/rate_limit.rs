//! Applies `--rate-limit` in the agent, for a capture in which only it can tell the wanted hits.

use std::sync::Arc;

use tripline_common::rate_limit::RateLimit;
use tripline_stream::loss::{Cause, Gap, LossAccount};
use tripline_stream::model::stream::Block;

pub struct Limiter {
    rate: RateLimit,
    /// For each event, the time up to which it has used up its rate.
    used_until: Vec<u64>,
    account: Arc<LossAccount>,
}

impl Limiter {
    pub fn new(per_second: u32, account: Arc<LossAccount>) -> Self {
        Self {
            rate: RateLimit::per_second(per_second),
            used_until: vec![0; account.events()],
            account,
        }
    }

    pub fn apply(&mut self, block: &Block) -> Block {
        let (mut out, mut gaps) = (Vec::with_capacity(block.records.len()), Vec::<Gap>::new());
        let last = block.records().map(|record| record.header.ts).max().unwrap_or(0);
        for record in block.records() {
            let (ts, event) =
                (record.header.ts, record.span().map_or(record, |span| span.end).header.event);
            match self.used_until.get_mut(usize::from(event)) {
                Some(used) if !self.rate.allows(*used, ts) => {
                    match gaps.iter_mut().find(|gap| gap.event == event) {
                        Some(gap) => gap.count = gap.count.map(|count| count + 1),
                        None => {
                            let (count, cause) = (Some(1), Cause::RateLimit);
                            let gap = Gap { from: ts, ts: last, cpu: None, event, count, cause };
                            gap.write_ahead(&mut out);
                            gaps.push(gap);
                        }
                    }
                    continue;
                }
                Some(used) => *used = ts.max(*used) + self.rate.interval,
                None => {}
            }
            out.extend_from_slice(record.bytes);
        }
        for gap in gaps {
            gap.write(&mut out);
            self.account.count_shed(&gap);
        }
        Block { records: out.into(), ..block.clone() }
    }
}
