//! The real merger, fed by more CPUs than this machine has.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tripline_common::record::Header;
use tripline_stream::merge::{Flush, Merger};
use tripline_stream::model::record::RecordWriter;

use super::Experiment;
use crate::machine::Machine;
use crate::results::Target::AtMost;
use crate::results::{Measure, Results, TRIPLINE, Target};

pub const EXPERIMENTS: &[Experiment] = &[Experiment { name: "merger", runs: 3, run: merger }];

const EVENTS: u64 = 2_000_000;
/// As many `lseek` records as fill a batch.
const BATCH: u64 = 114;
/// 20 million events a second.
const TARGET: &[Target] = &[AtMost(50.0)];

fn merger(_: &Machine, results: &mut Results) -> Result<()> {
    for (name, cpus, burst, targets) in [
        ("merging 2 simulated CPUs, finely interleaved", 2, 1, &[][..]),
        ("merging 16, finely interleaved", 16, 1, &[]),
        ("merging 64, finely interleaved", 64, 1, TARGET),
        ("merging 256, finely interleaved", 256, 1, &[]),
        ("merging 2, in bursts of 38", 2, 38, &[]),
        ("merging 16, in bursts", 16, 38, &[]),
        ("merging 64, in bursts", 64, 38, TARGET),
        ("merging 256, in bursts", 256, 38, &[]),
    ] {
        let measure = Measure { name, unit: "ns an event", targets };
        results.add(measure, TRIPLINE, cost(cpus, burst, 0)?);
    }
    let name = "merging 2, finely interleaved, beside 254 idle ones";
    results.add(Measure { name, unit: "ns an event", targets: &[] }, TRIPLINE, cost(2, 1, 254)?);
    Ok(())
}

/// Each round has a batch from every CPU, whose bursts fall at random within their share of it.
fn cost(cpus: u32, burst: u64, idle: u32) -> Result<f64> {
    const SPACING: u64 = 100_000;
    let mut merger = Merger::new(usize::MAX, 0);
    let mut batches = vec![Vec::new(); cpus as usize];
    let (mut now, mut random, mut spent) = (0, 1u64, Duration::ZERO);
    let (mut events, mut bytes_in, mut bytes_out) = (0, 0, 0);
    // The idle ones have spoken once, so that the merger knows of them.
    for cpu in cpus..cpus + idle {
        let mut lone = Vec::new();
        RecordWriter::new(&mut lone, Header { cpu, ..Header::default() }, &[]);
        merger.push(cpu, &lone);
        bytes_in += lone.len();
    }
    while events < EVENTS {
        for (cpu, batch) in (0..).zip(&mut batches) {
            batch.clear();
            for start in (now..).step_by(SPACING as usize).take((BATCH / burst) as usize) {
                random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                let start = start + (random >> 33) % (SPACING - burst);
                for ts in start..start + burst {
                    RecordWriter::new(batch, Header { ts, cpu, ..Header::default() }, &[0; 24]);
                }
            }
            (events, bytes_in) = (events + BATCH, bytes_in + batch.len());
        }
        now += BATCH / burst * SPACING;
        let began = Instant::now();
        for (cpu, batch) in (0..).zip(&batches) {
            merger.push(cpu, batch);
        }
        let round = Flush::Round { watermark: now, held_by: 0 };
        merger.flush(round, |block| bytes_out += black_box(block).len());
        spent += began.elapsed();
    }
    ensure!(bytes_out == bytes_in, "the merger kept some records");
    Ok(spent.as_nanos() as f64 / events as f64)
}
