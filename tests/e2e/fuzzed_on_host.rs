//! The fuzzer's targets, on their seeds and on everything that it has found.

use tripline_tests::fuzz::TARGETS;

#[test]
fn every_seed_is_accepted() {
    for target in TARGETS {
        let accepted: Vec<_> = (target.seeds)().iter().map(|seed| (target.run)(seed)).collect();
        assert!(
            !accepted.is_empty() && !accepted.contains(&false),
            "{}: {accepted:?}",
            target.name
        );
    }
}

#[test]
fn no_finding_fails_again() {
    let mut failed = Vec::new();
    for target in TARGETS {
        for (name, input) in target.findings() {
            if std::panic::catch_unwind(|| (target.run)(&input)).is_err() {
                failed.push((target.name, name));
            }
        }
    }
    assert_eq!(failed, []);
}
