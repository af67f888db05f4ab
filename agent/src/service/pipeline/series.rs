//! Adds to the series what the kernel leaves to the agent: the deferred hits, or else all of them.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use foldhash::{HashMap, HashSet};
use tripline_common::aggregation::{BUCKETS, bucket};
use tripline_common::record::flag;
use tripline_stream::loss::{Cause, Summary};
use tripline_stream::model::catalog::Catalog;
use tripline_stream::model::record::Record;
use tripline_stream::model::stream::{Block, Mapped, Sink};
use tripline_stream::spans;
use tripline_stream::spans::Pairing;

use crate::plan::metrics::{Error, MetricsPlan, SeriesKind, SeriesRow, label_text, variant_name};

/// The series that the agent counts from the stream. One clone is the sink, and another reads.
#[derive(Clone)]
pub struct StreamSeries(Arc<Mutex<SeriesTable>>);

struct SeriesTable {
    plan: Arc<MetricsPlan>,
    /// The series of each event in the catalog, and of each span.
    of_event: Vec<Vec<usize>>,
    of_span: HashMap<Vec<u8>, usize>,
    positions: HashMap<Vec<u8>, usize>,
    /// The rows start with one for each series, which has no labels.
    rows: Vec<SeriesRow>,
    key: Vec<u8>,
    /// Whether the kernel counts every hit that is not deferred.
    in_kernel: bool,
    /// The sets of labels that are shown, of the kernel's and these together.
    shown: HashSet<(usize, Vec<String>)>,
}

/// The records that the kernel has left to the agent, and the gaps that may hide one.
fn deferred(block: Block) -> Block {
    let is_deferred = |record: &Record| match record.gap().or(record.gap_ahead()) {
        Some(gap) => gap.cause != Cause::RateLimit,
        None => record.header.flags & (flag::DEFERRED | flag::ENDS_DEFERRED) != 0,
    };
    let records = block.records().filter(is_deferred).flat_map(|record| record.bytes);
    Block { records: records.copied().collect(), ..block }
}

impl StreamSeries {
    pub fn new(
        plan: Arc<MetricsPlan>,
        in_kernel: bool,
        catalog: &Catalog,
    ) -> Result<(Self, Box<dyn Sink>), Error> {
        let (mut of_name, mut of_span) = (HashMap::<_, Vec<_>>::default(), HashMap::default());
        let mut rows = Vec::new();
        for (number, series) in plan.series.iter().enumerate() {
            match series.kind {
                SeriesKind::Span(_) => drop(of_span.insert(series.name.clone().into(), number)),
                _ if in_kernel && series.is_hit_count() => {}
                _ => of_name.entry(&series.name).or_default().push(number),
            }
            let words = vec![0; if series.is_count() { 1 } else { 1 + BUCKETS }];
            rows.push(SeriesRow {
                series: number,
                labels: series.labels.is_empty().then(Vec::new),
                words,
            });
        }
        let of_event =
            catalog.events.iter().map(|event| of_name.remove(&event.name).unwrap_or_default());
        let (of_event, positions, key) = (of_event.collect(), HashMap::default(), Vec::new());
        let options = spans::Options { min_duration: 0, keep_ends: true };
        let pairing = Pairing::new(&plan.wanted.spans, options, catalog)?;
        let shown = HashSet::default();
        let table = SeriesTable { plan, of_event, of_span, positions, rows, key, in_kernel, shown };
        let this = Self(Arc::new(Mutex::new(table)));
        let next: Box<dyn Sink> = Box::new(pairing.into_sink(Box::new(this.clone())));
        Ok((this, if in_kernel { Box::new(Mapped { change: deferred, next }) } else { next }))
    }

    /// Adds its own rows to the kernel's. Each side has room for `max_series`, so this caps both.
    pub fn add_rows(&self, rows: &mut Vec<SeriesRow>) {
        let SeriesTable { plan, rows: own, shown, .. } = &mut *self.table();
        rows.extend_from_slice(own);
        for row in rows {
            let Some(labels) = row.labels.clone().filter(|labels| !labels.is_empty()) else {
                continue;
            };
            let key = (row.series, labels);
            if shown.len() < plan.wanted.max_series as usize {
                shown.insert(key);
            } else if !shown.contains(&key) {
                row.labels = None;
            }
        }
    }

    fn table(&self) -> MutexGuard<'_, SeriesTable> {
        self.0.lock().expect("nothing panics while it counts")
    }
}

impl SeriesTable {
    fn add(&mut self, number: usize, ends: [&Record; 2]) {
        let series = &self.plan.series[number];
        let value = match &series.kind {
            SeriesKind::Count { .. } => None,
            SeriesKind::Span(_) => Some(ends[1].header.ts.saturating_sub(ends[0].header.ts).into()),
            SeriesKind::Field { key, .. } => match key.value(ends[0]).as_integer() {
                None => return,
                value => value,
            },
        };
        let labels =
            series.labels.iter().map(|label| (&label.key, ends[usize::from(label.at_end)]));
        self.key.clear();
        self.key.extend(number.to_ne_bytes());
        labels.clone().for_each(|(key, record)| _ = key.put_identity(&mut self.key, record));
        let is_full = self.positions.len() >= self.plan.wanted.max_series as usize;
        let position = match self.positions.get(&self.key) {
            Some(&position) => position,
            None if is_full || series.labels.is_empty() => number,
            None => {
                let texts = labels.map(|(key, record)| {
                    let value = key.value(record);
                    let name =
                        value.as_integer().and_then(|number| variant_name(key, number as i64));
                    label_text(name.unwrap_or(value))
                });
                let words = vec![0; self.rows[number].words.len()];
                self.rows.push(SeriesRow { series: number, labels: Some(texts.collect()), words });
                self.positions.insert(self.key.clone(), self.rows.len() - 1);
                self.rows.len() - 1
            }
        };
        let words = &mut self.rows[position].words;
        words[0] = words[0].wrapping_add(value.unwrap_or(1) as u64);
        if let Some(value) = value {
            words[1 + bucket(value.max(0) as u64)] += 1;
        }
    }
}

impl Sink for StreamSeries {
    fn write(&mut self, block: &Block) -> io::Result<()> {
        let table = &mut *self.table();
        for record in block.records() {
            let event = usize::from(record.header.event);
            if event < table.of_event.len() {
                if table.in_kernel && record.header.flags & flag::DEFERRED == 0 {
                    continue;
                }
                for position in 0..table.of_event[event].len() {
                    table.add(table.of_event[event][position], [&record; 2]);
                }
            } else if let Some(span) = record.span() {
                if let Some(&number) = table.of_span.get(span.name).filter(|_| span.is_whole()) {
                    table.add(number, [&span.start, &span.end]);
                }
            } else if let Some(gap) = record.gap()
                && gap.cause != Cause::Skipped
                && !(table.in_kernel || table.plan.by_path || table.plan.awaits_strings())
                && let Some(&count) = table.of_event[usize::from(gap.event)].first()
            {
                // The lost hits passed their filter, so the event's total stays true.
                table.rows[count].words[0] += gap.count.unwrap_or(0);
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn finish(&mut self, _: &Summary) -> io::Result<()> {
        Ok(())
    }
}
