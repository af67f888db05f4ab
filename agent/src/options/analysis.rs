//! The options that pair events into spans, and that shape a summary.

use std::time::Duration;

use anyhow::Result;
use tripline_stream::model::catalog::Catalog;
use tripline_stream::output::summary::Summarizer;
use tripline_stream::spans;
use tripline_stream::spans::Pairing;

use super::events::EventArgs;
use super::{Usage, values};
use crate::plan::selection;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, next_help_heading = "Analysis")]
pub struct AnalysisArgs {
    /// Show the time between two events: 'START(KEY)..END(KEY)', or what pairs by itself:
    /// 'syscalls:*', sched:runqueue, sched:offcpu, block:request, irq:softirq, uprobe:PATH:SYMBOL
    #[arg(long)]
    pub span: Vec<spans::Spec>,
    /// Keep only the spans that last this long: 10ms
    #[arg(long, value_name = "DURATION", value_parser = values::duration, requires = "span")]
    pub min: Option<Duration>,
    /// Summarise by these fields, or by event, comm, pid, tid, uid or cpu
    #[arg(long, value_name = "FIELD", value_delimiter = ',')]
    pub by: Vec<String>,
    /// Summarise these numeric fields, with percentiles and a histogram
    #[arg(long, value_name = "FIELD", value_delimiter = ',')]
    pub hist: Vec<String>,
}

impl AnalysisArgs {
    /// Adds to a live capture the events that the spans need and no `-e` gives.
    pub fn add_span_events(&self, events: &mut EventArgs) -> Result<()> {
        events.spans.clone_from(&self.span);
        events.min_duration = self.min.unwrap_or_default().as_nanos() as u64;
        for span in &self.span {
            selection::add_for_span(&mut events.selections, span).map_err(usage)?;
        }
        Ok(())
    }

    /// `keep_ends` passes on the events that spans are made of, too.
    pub fn pairing(&self, catalog: &Catalog, keep_ends: bool) -> Result<Option<Pairing>> {
        let min_duration = self.min.unwrap_or_default().as_nanos() as u64;
        let pairing =
            || Pairing::new(&self.span, spans::Options { min_duration, keep_ends }, catalog);
        Ok((!self.span.is_empty()).then(pairing).transpose().map_err(usage)?)
    }

    pub fn summarizer(&self, catalog: &Catalog) -> Result<Summarizer> {
        Ok(Summarizer::new(catalog, &self.by, &self.hist).map_err(usage)?)
    }
}

fn usage(error: impl ToString) -> Usage {
    Usage(error.to_string())
}
