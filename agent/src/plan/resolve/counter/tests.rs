use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::host::kernel::pmu::TermFormat;
use crate::spec::event::SourceSpec;

/// A hybrid CPU with two memory controllers.
fn resolved(text: &str) -> Result<Vec<Counter>, String> {
    let root = tempfile::tempdir().unwrap();
    for (path, content) in [
        ("cpu_core/type", "4"),
        ("cpu_core/cpus", "0-3"),
        ("cpu_core/format/event", "config:0-7,32-35"),
        ("cpu_core/format/umask", "config:8-15"),
        ("cpu_core/format/edge", "config:18"),
        ("cpu_core/format/ldlat", "config1:0-15"),
        ("cpu_core/events/mem-loads", "event=0xcd,umask=0x1,ldlat=3"),
        ("cpu_core/events/asks", "event=1,umask=?"),
        ("cpu_atom/type", "10"),
        ("cpu_atom/cpus", "4-7"),
        ("uncore_imc_0/type", "20"),
        ("uncore_imc_0/cpumask", "0"),
        ("uncore_imc_0/events/reads", "config=0x304"),
        ("uncore_imc_0/events/reads.unit", "MiB"),
        ("uncore_imc_0/events/reads.scale", "6.103515625e-5"),
        ("uncore_imc_1/type", "21"),
        ("uncore_imc_1/events/reads", "config=0x304"),
    ] {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{content}\n")).unwrap();
    }
    let spec = crate::spec::parse(text).unwrap().remove(0);
    let SourceSpec::Counter(name) = &spec.source else { panic!("{text}") };
    resolve(&Pmus::at(root.path()), name, &spec).map_err(|error| error.to_string())
}

fn attributes(text: &str) -> String {
    let show = |it: &Counter| {
        format!("{} {} {:#x}", it.request.event, it.request.attr.type_, it.request.attr.config)
    };
    resolved(text).unwrap().iter().map(show).collect::<Vec<_>>().join(", ")
}

#[test]
fn a_hybrid_cpu_gets_one_counter_for_each_kind_of_core() {
    assert_eq!(
        attributes("cycles:u"),
        "cpu_atom/cycles/u 0 0xa00000000, cpu_core/cycles/u 0 0x400000000"
    );
    assert_eq!(attributes("r101"), "cpu_atom/r101/ 10 0x101, cpu_core/r101/ 4 0x101");
    assert_eq!(
        attributes("cpu_atom/branch-load-misses/"),
        "cpu_atom/branch-load-misses/ 3 0xa00010005"
    );
    assert_eq!(attributes("cs"), "cs 1 0x3");
}

#[test]
fn terms_fill_their_bits_and_override_a_named_event() {
    assert_eq!(attributes("cpu_core/event=0x1c0,edge,name=e/"), "e 4 0x1000400c0");
    let attr = resolved("cpu_core/ldlat=30,mem-loads/").unwrap()[0].request.attr;
    assert_eq!((attr.config, attr.config1), (0x1cd, 30));
    assert_eq!(attributes("cpu_core/asks,umask=2/"), "cpu_core/asks,umask=2/ 4 0x201");
}

#[test]
fn an_uncore_name_reaches_every_box_with_its_unit() {
    for text in ["uncore_imc/reads/", "imc/reads/", "reads"] {
        assert_eq!(attributes(text), "uncore_imc_0/reads/ 20 0x304, uncore_imc_1/reads/ 21 0x304");
    }
    let first = resolved("reads").unwrap().remove(0);
    assert_eq!((first.unit.as_str(), first.scale), ("MiB", 64.0 / 1048576.0));
}

#[test]
fn mistakes_are_named() {
    for (text, message) in [
        ("cylces", "did you mean cycles?"),
        ("cpu/event=1/", "no PMU named \"cpu\"; it has cpu_atom, cpu_core"),
        ("cpu_core/umsk=1/", "did you mean umask?"),
        ("cpu_core/umask=0x100/", "from 0 to 0xff"),
        ("cpu_core/asks/", "needs a value for its term umask"),
        ("cpu_core/mem-loads,asks/", "two events"),
        ("cycles/umask=1/", "takes no term"),
    ] {
        let error = resolved(text).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_format_places_a_value_in_its_bits_alone(low in 0..64u32, width in 1..=64u32, value: u64, word: u64) {
        let high = (low + width - 1).min(63);
        let format = TermFormat::parse(&format!("config2:{low}-{high}")).unwrap();
        let value = value & format.max();
        let filled = format.deposit(word, value);
        prop_assert_eq!(((filled & format.mask) >> low, filled & !format.mask), (value, word & !format.mask));
    }
}
