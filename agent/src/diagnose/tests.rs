//! Refusals by PMUs that no test machine has, against a model of `perf_event_open`.

use std::fs;

use rustix::io::Errno;

use super::experiment::{Experiment, NO_SUCH_TYPE};
use super::*;
use crate::perf::{Request, abi};

const UNCORE: u32 = 20;

/// The kernel's order of checks, with a driver that has one event.
fn model(group: &[Request]) -> Result<(), Errno> {
    let Request { attr, target, cpu, .. } = group.last().unwrap();
    match (attr.type_, target) {
        (NO_SUCH_TYPE, _) => Err(Errno::NOENT),
        (UNCORE, _) if attr.config != 1 => Err(Errno::INVAL),
        (UNCORE, Target::Everything) if *cpu == Some(0) => Ok(()),
        (UNCORE, _) => Err(Errno::INVAL),
        (abi::PERF_TYPE_SOFTWARE, Target::ClosedCgroup) => Err(Errno::BADF),
        _ => Ok(()),
    }
}

fn explained(request: Request) -> Explanation {
    let root = tempfile::tempdir().unwrap();
    let pmu = root.path().join("uncore_imc");
    fs::create_dir(&pmu).unwrap();
    fs::write(pmu.join("type"), UNCORE.to_string()).unwrap();
    fs::write(pmu.join("cpumask"), "0").unwrap();
    let errno = model(std::slice::from_ref(&request)).unwrap_err();
    let error = &OpenError { request: Box::new(request), errno, group: vec![] };
    let (pmus, policy) = (Pmus::at(root.path()), Policy::read());
    conclude(&Experiment { error, open: &model, reaches_kernel: true, pmus, policy })
}

#[test]
fn an_uncore_event_for_a_task_is_not_blamed_on_its_driver() {
    let request = Request::new("uncore_imc/reads/", UNCORE, 1);
    assert_eq!(
        explained(request.clone()).to_string(),
        "cannot open uncore_imc/reads/ (EINVAL)
  refused by: the kernel's generic checks
  cause: uncore_imc counts for a whole package or device, so it cannot follow a task or a cgroup
  fix: use -a"
    );
    assert_eq!(model(&[request.on(Target::Everything, Some(0))]), Ok(()));
}

#[test]
fn a_bad_uncore_config_is_not_blamed_on_the_scope() {
    let explanation =
        explained(Request::new("uncore_imc/config=9/", UNCORE, 9).on(Target::Everything, Some(0)));
    assert_eq!(explanation.refused_by, "unknown");
    assert_eq!(explanation.cause, "this host has no event with config 0x9");
}
