//! Hardware, cache, software, raw and PMU events, from their names to their attributes.

mod terms;
#[cfg(test)]
mod tests;

use tripline_stream::model::catalog::{EventKind, EventType, Field, Place, Type};
use tripline_stream::perf_format::generic_events;
use tripline_stream::suggest;

use crate::host::kernel::pmu::{Pmu, Pmus};
use crate::host::kernel::policy;
use crate::host::kernel::tracefs::Tracefs;
use crate::perf::{Request, abi};
use crate::spec::event::{EventSpec, EventTerm, Rate};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no event named {name:?}{}", hint(nearest))]
    NoSuchEvent { name: String, nearest: Option<String> },
    #[error("this host has no PMU named {name:?}; it has {present}")]
    NoSuchPmu { name: String, present: String },
    #[error("the {pmu} PMU has no event or term {term:?} (its terms are {terms}){}", hint(nearest))]
    NoSuchTerm { pmu: String, term: String, terms: String, nearest: Option<String> },
    #[error("{term}={value} is not a number from 0 to {max:#x}")]
    BadValue { term: String, value: String, max: u64 },
    #[error("{0} takes no term {1:?}; its terms are name, period, freq and call-graph")]
    TakesNoTerm(String, String),
    #[error("{0} needs a value for its term {1}")]
    NeedsTerm(String, String),
    #[error("{0} and {1} are two events; give each its own PMU/…/")]
    TwoEvents(String, String),
}

fn hint(nearest: &Option<String>) -> String {
    let unknown = || "; `tripline list` shows what this host offers".to_owned();
    nearest.as_ref().map_or_else(unknown, |name| format!("; did you mean {name}?"))
}

/// An event on one PMU.
#[derive(Clone, Debug)]
pub struct Counter {
    /// It has the event's modifiers but no rate, and a name that tells the event's PMUs apart.
    pub request: Request,
    /// The PMU is given if the name says which it is, or if it is one of several.
    pub pmu: Option<Pmu>,
    pub unit: String,
    /// A count times this is in `unit`.
    pub scale: f64,
    /// Its value is a level, such as a cache's occupancy, rather than a running count.
    pub is_snapshot: bool,
}

impl Counter {
    pub fn new(request: Request) -> Self {
        Self { request, pmu: None, unit: String::new(), scale: 1.0, is_snapshot: false }
    }

    /// Returns the only CPUs on which it may be opened, if its PMU names any.
    pub fn cpus(&self) -> Option<Vec<u32>> {
        self.pmu.as_ref()?.cpus()
    }

    /// Plans the counter for a capture, which samples it. The default rate is perf's.
    pub fn sampled(self, rate: Option<Rate>) -> (EventType, Sampled) {
        const DEFAULT_FREQUENCY: u64 = 4000;
        let limit = policy::sysctl("perf_event_max_sample_rate").unwrap_or(u64::MAX);
        let rate = rate.unwrap_or(Rate::Frequency(DEFAULT_FREQUENCY.min(limit)));
        let (place, ty) = (Place::Fixed { offset: 0, size: 8 }, Type::Int { signed: false });
        let fields = vec![Field { name: "period".into(), place, ty }];
        let ty = EventType { name: self.request.event.clone(), kind: EventKind::Sampled, fields };
        (ty, Sampled { cpus: self.cpus(), request: self.request.rate(rate) })
    }
}

/// A counter as a capture samples it.
#[derive(Clone, Debug)]
pub struct Sampled {
    pub request: Request,
    /// The only CPUs that its PMU serves.
    pub cpus: Option<Vec<u32>>,
}

/// Returns one counter, or one for each kind of core of a hybrid CPU or each box of an uncore PMU.
/// `name` is that of the event's `SourceSpec::Counter`.
pub fn resolve(pmus: &Pmus, name: &str, spec: &EventSpec) -> Result<Vec<Counter>, Error> {
    let mut counters = match (generic_event(name), spec.terms.first()) {
        (Some(_), Some(term)) => return Err(Error::TakesNoTerm(name.into(), term.key.clone())),
        (Some(counter), None) => on_each_kind_of_core(pmus, counter),
        (None, _) => on_named_pmus(pmus, name, spec)?,
    };
    let is_alone = counters.len() == 1;
    for counter in &mut counters {
        counter.request = counter.request.clone().modifiers(spec.modifiers);
        counter.request.event = match &counter.pmu {
            Some(pmu) if !is_alone => label_on(pmu, name, spec),
            _ => spec.label().to_owned(),
        };
    }
    Ok(counters)
}

/// `cycles:u` becomes `cpu_core/cycles/u`, and `uncore_imc/reads/` becomes `uncore_imc_0/reads/`.
fn label_on(pmu: &Pmu, name: &str, spec: &EventSpec) -> String {
    let suffix = &spec.text[name.len()..];
    match &spec.name {
        Some(name) => format!("{}/{name}/", pmu.name),
        None if is_instance(pmu, name) => format!("{}{suffix}", pmu.name),
        None => format!("{}/{name}/{}", pmu.name, suffix.trim_start_matches([':', '/'])),
    }
}

fn raw_config(name: &str) -> Option<u64> {
    let digits = name.strip_prefix('r')?;
    u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(digits), 16).ok()
}

fn generic_event(name: &str) -> Option<Counter> {
    let known = generic_events::named(name).map(|event| (event.type_, event.config));
    let (type_, config) = known.or_else(|| Some((abi::PERF_TYPE_RAW, raw_config(name)?)))?;
    let mut counter = Counter::new(Request::new(name, type_, config));
    if type_ == abi::PERF_TYPE_SOFTWARE && config <= abi::PERF_COUNT_SW_TASK_CLOCK.into() {
        (counter.unit, counter.scale) = ("msec".into(), 1e-6);
    }
    Some(counter)
}

fn on_each_kind_of_core(pmus: &Pmus, counter: Counter) -> Vec<Counter> {
    let cores =
        if counter.request.attr.type_ == abi::PERF_TYPE_SOFTWARE { vec![] } else { pmus.cores() };
    if cores.len() < 2 {
        return vec![counter];
    }
    cores.into_iter().map(|pmu| on_core(pmu, counter.clone())).collect()
}

fn on_core(pmu: Pmu, mut counter: Counter) -> Counter {
    let attr = &mut counter.request.attr;
    match attr.type_ {
        abi::PERF_TYPE_RAW => attr.type_ = pmu.type_,
        _ => attr.config |= u64::from(pmu.type_) << abi::PERF_PMU_TYPE_SHIFT,
    }
    Counter { pmu: Some(pmu), ..counter }
}

/// Whether `name` means this PMU: `uncore_imc` and `imc` both mean `uncore_imc_0`.
fn is_instance(pmu: &Pmu, name: &str) -> bool {
    let whole = pmu.name.as_str();
    let unnumbered = whole.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('_');
    [whole, unnumbered]
        .iter()
        .any(|spelling| *spelling == name || spelling.strip_prefix("uncore_") == Some(name))
}

fn on_named_pmus(pmus: &Pmus, name: &str, spec: &EventSpec) -> Result<Vec<Counter>, Error> {
    let all = pmus.all();
    let mut terms = spec.terms.clone();
    let mut chosen: Vec<_> = all.iter().filter(|pmu| is_instance(pmu, name)).collect();
    if chosen.is_empty() || !spec.text.contains('/') {
        chosen = all.iter().filter(|pmu| pmu.alias(name).is_some()).collect();
        terms.insert(0, EventTerm { key: name.into(), value: None });
    }
    if chosen.is_empty() && spec.terms.is_empty() {
        let aliases = all.iter().flat_map(Pmu::alias_names);
        let known = generic_events::all().into_iter().flat_map(|event| event.names).chain(aliases);
        let nearest = as_tracepoint(name).or_else(|| suggest::plausible(name, known));
        return Err(Error::NoSuchEvent { name: name.into(), nearest });
    } else if chosen.is_empty() {
        let present = all.iter().map(|pmu| pmu.name.as_str()).collect::<Vec<_>>().join(", ");
        return Err(Error::NoSuchPmu { name: name.into(), present });
    }
    chosen.into_iter().map(|pmu| on_pmu(pmus, pmu, &terms)).collect()
}

fn on_pmu(pmus: &Pmus, pmu: &Pmu, terms: &[EventTerm]) -> Result<Counter, Error> {
    if let [EventTerm { key, value: None }] = terms
        && pmu.alias(key).is_none()
        && let Some(counter) = generic_event(key)
    {
        let (cores, type_) = (pmus.cores(), counter.request.attr.type_);
        match cores.iter().any(|core| core == pmu) && type_ != abi::PERF_TYPE_SOFTWARE {
            true if cores.len() > 1 => return Ok(on_core(pmu.clone(), counter)),
            true => return Ok(counter),
            false if type_ == pmu.type_ => return Ok(counter),
            false => {}
        }
    }
    let mut counter = Counter::new(Request::new("", pmu.type_, 0));
    terms::apply(pmu, terms, &mut counter)?;
    Ok(Counter { pmu: Some(pmu.clone()), ..counter })
}

/// Returns the full name of a tracepoint that was given without its system.
fn as_tracepoint(name: &str) -> Option<String> {
    let found = super::tracepoint::resolve(&Tracefs::find().ok()?, "*", name).ok()?;
    Some(format!("{}:{name}", found.first()?.event.kind.tracepoint()?.system))
}
