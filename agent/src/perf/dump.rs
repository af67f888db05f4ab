//! An attribute as `perf record -vv` shows it.

use std::fmt::Write;

use super::{Request, abi};
use crate::host::kernel::pmu::Pmus;

const RULE: &str = "------------------------------------------------------------";

// The names in linux/perf_event.h, in the order of their values or bits.
const TYPES: &str = "HARDWARE SOFTWARE TRACEPOINT HW_CACHE RAW BREAKPOINT";
const HARDWARE: &str = "CPU_CYCLES INSTRUCTIONS CACHE_REFERENCES CACHE_MISSES BRANCH_INSTRUCTIONS \
    BRANCH_MISSES BUS_CYCLES STALLED_CYCLES_FRONTEND STALLED_CYCLES_BACKEND REF_CPU_CYCLES";
const SOFTWARE: &str = "CPU_CLOCK TASK_CLOCK PAGE_FAULTS CONTEXT_SWITCHES CPU_MIGRATIONS \
    PAGE_FAULTS_MIN PAGE_FAULTS_MAJ ALIGNMENT_FAULTS EMULATION_FAULTS DUMMY BPF_OUTPUT \
    CGROUP_SWITCHES";
const CACHES: &str = "L1D L1I LL DTLB ITLB BPU NODE";
const READ_BITS: &str = "TOTAL_TIME_ENABLED TOTAL_TIME_RUNNING ID GROUP LOST";
const SAMPLE_BITS: &str = "IP TID TIME ADDR READ CALLCHAIN ID CPU PERIOD STREAM_ID RAW \
    BRANCH_STACK REGS_USER STACK_USER WEIGHT DATA_SRC IDENTIFIER TRANSACTION REGS_INTR PHYS_ADDR \
    AUX CGROUP DATA_PAGE_SIZE CODE_PAGE_SIZE WEIGHT_STRUCT";

pub(super) fn attribute(request: &Request) {
    log::trace!("{}", render(request, &Pmus::host()));
}

fn render(request: &Request, pmus: &Pmus) -> String {
    let attr = &request.attr;
    let mut text = format!("{RULE}\nperf_event_attr:\n");
    let mut line = |label: &str, value: String| {
        if value != "0" || label == "type" || label == "config" {
            let _ = writeln!(text, "  {label:<32} {value}");
        }
    };
    macro_rules! flags {
        ($($flag:ident)*) => { $(line(stringify!($flag), attr.$flag().to_string());)* };
    }

    line("type", annotated(attr.type_.to_string(), type_symbol(attr.type_, pmus)));
    line("size", attr.size.to_string());
    line("config", annotated(hex(attr.config), config_symbol(request, pmus)));
    line("{ sample_period, sample_freq }", attr.sample_period.to_string());
    line("sample_type", bits(attr.sample_type, SAMPLE_BITS));
    line("read_format", bits(attr.read_format, READ_BITS));
    flags!(disabled inherit pinned exclusive exclude_user exclude_kernel exclude_hv exclude_idle);
    flags!(mmap comm freq inherit_stat enable_on_exec task watermark precise_ip mmap_data);
    flags!(sample_id_all exclude_host exclude_guest exclude_callchain_kernel);
    flags!(exclude_callchain_user mmap2 comm_exec use_clockid context_switch write_backward);
    flags!(namespaces ksymbol bpf_event aux_output cgroup text_poke build_id inherit_thread);
    flags!(remove_on_exec sigtrap defer_callchain defer_output);
    line("{ wakeup_events, wakeup_watermark }", attr.wakeup_events.to_string());
    line("bp_type", attr.bp_type.to_string());
    let config1 = match &request.probe_text {
        Some(text) => format!("{:p} ({})", text.as_ptr(), text.to_bytes().escape_ascii()),
        None => hex(attr.config1),
    };
    line("{ bp_addr, config1 }", config1);
    line("{ bp_len, config2 }", hex(attr.config2));
    line("branch_sample_type", hex(attr.branch_sample_type));
    line("sample_regs_user", hex(attr.sample_regs_user));
    line("sample_stack_user", attr.sample_stack_user.to_string());
    line("clockid", attr.clockid.to_string());
    line("sample_regs_intr", hex(attr.sample_regs_intr));
    line("aux_watermark", attr.aux_watermark.to_string());
    line("sample_max_stack", attr.sample_max_stack.to_string());
    line("aux_sample_size", attr.aux_sample_size.to_string());
    line("sig_data", attr.sig_data.to_string());
    line("config3", hex(attr.config3));
    line("config4", hex(attr.config4));
    text + RULE
}

fn annotated(value: String, symbol: Option<String>) -> String {
    symbol.map_or_else(|| value.clone(), |symbol| format!("{value} ({symbol})"))
}

fn hex(value: u64) -> String {
    if value == 0 { "0".to_owned() } else { format!("{value:#x}") }
}

fn nth(names: &'static str, index: u64) -> Option<&'static str> {
    names.split(' ').nth(index as usize)
}

fn bits(value: u64, names: &str) -> String {
    let set = names.split(' ').enumerate().filter(|(bit, _)| value >> bit & 1 == 1);
    let set: Vec<_> = set.map(|(_, name)| name).collect();
    if set.is_empty() { hex(value) } else { set.join("|") }
}

fn type_symbol(type_: u32, pmus: &Pmus) -> Option<String> {
    let fixed = nth(TYPES, type_.into()).map(|name| format!("PERF_TYPE_{name}"));
    if fixed.is_some() && type_ != abi::PERF_TYPE_RAW {
        return fixed;
    }
    pmus.of_type(type_).map(|pmu| pmu.name).or(fixed)
}

fn config_symbol(request: &Request, pmus: &Pmus) -> Option<String> {
    let config = request.attr.config;
    let generic = match request.attr.type_ {
        abi::PERF_TYPE_SOFTWARE => {
            return Some(format!("PERF_COUNT_SW_{}", nth(SOFTWARE, config)?));
        }
        abi::PERF_TYPE_HARDWARE => {
            format!("PERF_COUNT_HW_{}", nth(HARDWARE, config & 0xffff_ffff)?)
        }
        abi::PERF_TYPE_HW_CACHE => format!(
            "PERF_COUNT_HW_CACHE_RESULT_{} | PERF_COUNT_HW_CACHE_OP_{} | PERF_COUNT_HW_CACHE_{}",
            nth("ACCESS MISS", config >> 16 & 0xff)?,
            nth("READ WRITE PREFETCH", config >> 8 & 0xff)?,
            nth(CACHES, config & 0xff)?,
        ),
        _ => return request.symbol.clone(),
    };
    // On a hybrid CPU the high half names the PMU.
    match pmus.of_type((config >> abi::PERF_PMU_TYPE_SHIFT) as u32) {
        Some(pmu) => Some(format!("{}/{generic}/", pmu.name)),
        None => Some(generic),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::event::Rate;

    #[test]
    fn only_type_and_config_are_shown_when_zero() {
        let request = Request::tracepoint("sched:sched_switch", 0x169).rate(Rate::Period(1));
        let expected = "\
perf_event_attr:
  type                             2 (PERF_TYPE_TRACEPOINT)
  size                             144
  config                           0x169 (sched:sched_switch)
  { sample_period, sample_freq }   1
  disabled                         1";
        let pmus = Pmus::at("/nonexistent");
        assert_eq!(render(&request, &pmus), format!("{RULE}\n{expected}\n{RULE}"));
        let cycles = render(&Request::new("cycles", 0, 0), &pmus);
        assert!(cycles.contains(" 0 (PERF_TYPE_HARDWARE)\n"), "{cycles}");
        assert!(cycles.contains(" 0 (PERF_COUNT_HW_CPU_CYCLES)\n"), "{cycles}");
    }
}
