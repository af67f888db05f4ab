//! libFuzzer's entry to the target that `FUZZ_TARGET` names. `scripts/fuzz` builds and starts it.
#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

use tripline_tests::fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    let names = Vec::from_iter(TARGETS.iter().map(|it| it.name));
    TARGETS.iter().find(|it| it.name == name).unwrap_or_else(|| panic!("choose from {names:?}"))
});

fn plant_seeds() {
    let Some(corpus) = env::var_os("FUZZ_CORPUS") else { return };
    let findings = TARGET.findings().into_iter().map(|(_, input)| input);
    for (number, seed) in (TARGET.seeds)().into_iter().chain(findings).enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: plant_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
