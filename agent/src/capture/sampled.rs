//! Attaches a sampled event.

use tripline_common::settings::{feature, scope};

use super::sampler::maintenance::MaintainedSampler;
use super::sampler::withheld::{CgroupCount, Reach};
use super::sampler::{Sampler, SamplerScope};
use super::{Capture, Error};
use crate::host::process::setuid;
use crate::perf::abi;
use crate::plan::event::PlannedEvent;
use crate::plan::resolve::counter::Sampled;
use crate::spec::event::CallGraph;

impl Capture {
    /// An event is on the scope's tasks if it can be, where others pay nothing for it. Otherwise
    /// it is on whole CPUs, and the program scopes it.
    pub(super) fn attach_sampled(
        &mut self,
        event: &PlannedEvent,
        number: u16,
        sampled: &Sampled,
    ) -> Result<(), Error> {
        let drops_events = self.scope.program.as_deref().is_some_and(setuid::may_drop_events);
        let is_on_cpus = self.scope.is_per_cpu() || drops_events;
        let covers_other_tasks = is_on_cpus && self.settings.session.scope != scope::ALL;
        let mut settings = self.settings_for(number, event);
        settings.features |= if covers_other_tasks { feature::SHARES_CPUS } else { 0 };
        let program = self.object.instance("tl_sample", &settings, event.filter.as_ref(), None)?;
        if covers_other_tasks {
            settings.features = 0;
            self.hook("tl_throttled_switch", "sched_switch", &settings)?;
        }

        let mut cpus = self.scope.cpus.clone().or(sampled.cpus.clone());
        let is_served = |cpu: &u32| sampled.cpus.as_ref().is_none_or(|served| served.contains(cpu));
        cpus.iter_mut().for_each(|cpus| cpus.retain(is_served));
        let mut request = sampled.request.clone();
        if request.attr.type_ != abi::PERF_TYPE_SOFTWARE {
            request.attr.read_format =
                (abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING).into();
        }
        if request.attr.precise_ip() != 0 {
            // Otherwise `intel_pmu_hw_config` buffers samples, and only a buffer's last runs the
            // program.
            request.attr.wakeup_events = 1;
            // `perf_event_set_bpf_handler` lets the program take only the stack that the PMU saved.
            if event.call_graph != CallGraph::Off {
                request.attr.sample_type |= u64::from(abi::PERF_SAMPLE_CALLCHAIN);
            }
        }
        let on_cpus = [request.clone().with(|attr| attr.set_inherit(0))];
        let mut sampler = Sampler::new(number, program);
        if is_on_cpus {
            sampler.open(&on_cpus, SamplerScope::Cpus(cpus))?;
        } else {
            let inherit = self.scope.inherit.into();
            let request = [request.with(|attr| attr.set_inherit(inherit))];
            SamplerScope::of_tasks(&self.scope)
                .try_for_each(|tasks| sampler.open(&request, tasks))?;
            sampler.fall_back_to(on_cpus.to_vec(), SamplerScope::Cpus(cpus));
            self.notice_dropped_events(number)?;
        }

        let attr = &sampled.request.attr;
        let is_every_occurrence = (attr.freq(), attr.sample_period) == (0, 1)
            && attr.type_ == abi::PERF_TYPE_SOFTWARE
            && attr.config > abi::PERF_COUNT_SW_TASK_CLOCK.into();
        let reach = is_every_occurrence.then(|| match drops_events {
            _ if !covers_other_tasks => Reach::Scope,
            true => Reach::Wider,
            false => Reach::Checked(CgroupCount::open(&on_cpus[0], &self.scope).into()),
        });
        sampler.enable()?;
        self.sampled.push(MaintainedSampler::new(&event.ty.name, sampler, reach));
        Ok(())
    }
}
