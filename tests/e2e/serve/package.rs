use std::path::Path;
use std::process::Command;

use tripline_tests::guest::{Guest, Kernel};
use tripline_tests::{Run, builder};

#[test]
fn the_package_lives_and_dies_under_systemd_in_a_debian_11_guest() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/package");
    let profile = std::env::var("PROFILE").unwrap_or("dev".into());
    let built = builder(script).env("PROFILE", profile).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let deb = Path::new(str::from_utf8(&built.stdout).unwrap().trim());
    let contents = Command::new("dpkg-deb").arg("--contents").arg(deb).run().success().stdout;
    assert!(contents.contains("/man1/tripline-serve.1.gz"), "{contents}");

    // Static, since the guest's C library is older than this one.
    let scratch = tempfile::tempdir().unwrap();
    let build = "cc -g -O1 -static -o shop \"$0\" && objcopy --only-keep-debug shop shop.debug \
                 && objcopy --strip-all --add-gnu-debuglink=shop.debug shop";
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/shop.c");
    builder("sh").args(["-c", build, source]).current_dir(&scratch).run().success();
    let files = [(deb, "/tripline.deb"), (scratch.path(), "/opt/shop")];

    let guest = Guest::new(Kernel::V5_10).cpus(2);
    let outcome = guest.run_debian(include_str!("systemd.sh"), &files).unwrap();
    println!("{}", outcome.console);
    assert_eq!(outcome.status, Some(0));
}
