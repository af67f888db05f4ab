//! Plans probes and sampled events.

use anyhow::{Context, Result};
use tripline_stream::model::catalog::{EventKind, EventType, Field, Place, Type};

use super::event::Origin;
use super::request::Request;
use super::resolve::counter::Counter;
use super::resolve::{counter, probe};
use super::sources::{Probe, Sampled};
use crate::host::pmu::Pmus;
use crate::host::policy;
use crate::spec::event::{EventSpec, Rate, Source};

/// perf's.
const DEFAULT_FREQUENCY: u64 = 4000;

pub fn probe(request: &Request, spec: &EventSpec) -> Result<(EventType, Origin)> {
    let probe = probe::resolve(spec, Some(&request.scope))?.context("it is no probe")?;
    if !has_entry_probe(request, spec) {
        probe.announce(spec.label());
    }
    let ty = EventType { name: spec.label().into(), kind: probe.kind(), fields: probe.fields() };
    let versions = probe.versions(spec, &request.scope);
    Ok((ty, Origin::Probe(Probe { versions, ..probe.source() })))
}

/// Whether this is a return probe whose function's entry is probed too, and says it all.
fn has_entry_probe(request: &Request, spec: &EventSpec) -> bool {
    let mut entry = spec.source.clone();
    let (Source::Uprobe { is_return, .. } | Source::Kprobe { is_return, .. }) = &mut entry else {
        return false;
    };
    std::mem::take(is_return)
        && request.selections.iter().flat_map(|it| &it.events).any(|it| it.source == entry)
}

/// One event, or one for each kind of core.
pub fn sampled(
    request: &Request,
    spec: &EventSpec,
    name: &str,
) -> Result<Vec<(EventType, Origin)>> {
    let limit = policy::sysctl("perf_event_max_sample_rate").unwrap_or(u64::MAX);
    let rate = spec.rate.or(request.rate).unwrap_or(Rate::Frequency(DEFAULT_FREQUENCY.min(limit)));
    let planned = |counter: Counter| {
        let (place, ty) = (Place::Fixed { offset: 0, size: 8 }, Type::Int { signed: false });
        let fields = vec![Field { name: "period".into(), place, ty }];
        let ty =
            EventType { name: counter.request.event.clone(), kind: EventKind::Sampled, fields };
        (ty, Origin::Sampled(Sampled { cpus: counter.cpus(), request: counter.request.rate(rate) }))
    };
    Ok(counter::resolve(&Pmus::host(), name, spec)?.into_iter().map(planned).collect())
}
