//! One file for each group of experiments, in the table's order.

mod cost;
mod flood;
mod formats;
mod latency;
mod merger;
mod programs;
mod recording;
mod service;
mod startup;
mod symbols;

use crate::machine::Machine;
use crate::results::Results;

#[derive(Clone, Copy)]
pub struct Experiment {
    pub name: &'static str,
    pub runs: u32,
    /// Runs each tool once, and adds what it finds to one or more measures.
    pub run: fn(&Machine, &mut Results) -> anyhow::Result<()>,
}

pub const ALL: &[&[Experiment]] = &[
    cost::EXPERIMENTS,
    flood::EXPERIMENTS,
    latency::EXPERIMENTS,
    merger::EXPERIMENTS,
    recording::EXPERIMENTS,
    formats::EXPERIMENTS,
    startup::EXPERIMENTS,
    programs::EXPERIMENTS,
    symbols::EXPERIMENTS,
    service::EXPERIMENTS,
];
