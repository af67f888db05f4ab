use tripline_tests::{Run, tripline};

#[test]
fn names_the_program_and_its_version() {
    let version = tripline("--version").run().success().stdout;
    assert_eq!(version.trim(), concat!("tripline ", env!("CARGO_PKG_VERSION")));
}
