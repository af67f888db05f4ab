use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use tripline_tests::guest::{self, Kernel};
use tripline_tests::service::{Service, Target};
use tripline_tests::{Run, Signal, Stream, lseek, wait_until};

use super::{lost, read_whole, seeks};

#[test]
fn files_rotate_by_size_within_their_quota() {
    let mut target = Target::start("$W lseek --count 2000");
    let mut service = Service::start(
        &(seeks("a", &target) + "rate-limit = 0\njson = { quota = '1M', rotate-size = '64K' }"),
    );
    let stranger = service.directory.path().join("out/a.notes.jsonl");
    fs::create_dir(stranger.parent().unwrap()).and_then(|()| fs::write(&stranger, "")).unwrap();
    for round in 1..=5 {
        target.go();
        service
            .wait_for_metric("tripline_output_delivered_total", |it| it == f64::from(2000 * round));
    }
    let left = service.stop();
    let files = left.files("Z.jsonl");
    let found = Vec::from_iter(files.iter().map(|path| path.metadata().unwrap()));
    assert!(files.len() > 1 && found.iter().map(|it| it.len()).sum::<u64>() <= 1 << 20);
    assert!(found.iter().all(|it| it.mode() & 0o027 == 0) && stranger.exists());
    let offsets = read_whole(&files).integers(lseek::EVENT, "offset");
    assert!((2000..10_000).contains(&offsets.len()));
    assert!(offsets.iter().rev().copied().eq((0..2000).rev().cycle().take(offsets.len())));
}

#[test]
fn a_quiet_file_is_closed_at_its_age() {
    let mut target = Target::start("$W lseek --count 5");
    let service = Service::start(&(seeks("a", &target) + "recording.rotate-age = '100ms'"));
    assert!(service.files("").is_empty());
    for round in 1..=2 {
        target.go();
        wait_until("a file is whole", || {
            let report = |path| tripline_tests::tripline("report").arg(path).run();
            let whole =
                service.files(".tl").into_iter().filter(|it| report(it.clone()).stderr.is_empty());
            whole.count() >= round
                && service.metric("tripline_output_delivered_total") == 5.0 * round as f64
        });
    }
    assert_eq!(read_whole(&service.files(".tl")).events(lseek::EVENT).len(), 10);
}

#[test]
fn events_after_a_deletion_or_a_truncation_go_to_a_whole_new_file() {
    let mut target = Target::start("$W lseek --count 20");
    let mut service = Service::start(&(seeks("a", &target) + "json = true\nrecording = true"));
    let mut round = |service: &mut Service, delivered| {
        target.go();
        service.wait_for_metric("tripline_output_delivered_total", |it| it == delivered);
    };
    round(&mut service, 40.0);
    fs::remove_dir_all(service.directory.path().join("out")).unwrap();
    round(&mut service, 80.0);
    // As logrotate's `copytruncate` does.
    let truncated = service.files("");
    assert_eq!(truncated.len(), 2);
    truncated.iter().for_each(|path| fs::write(path, "").unwrap());
    round(&mut service, 120.0);
    let left = service.stop();
    assert!(left.log.contains("was deleted") && left.log.contains("was truncated"), "{}", left.log);
    for ending in [".jsonl", ".tl"] {
        let mut files = left.files(ending);
        files.retain(|it| !truncated.contains(it));
        assert_eq!(read_whole(&files).integers(lseek::EVENT, "offset"), Vec::from_iter(0..20));
    }
}

#[test]
fn snapshots_come_from_triggers_and_sigusr1_and_not_from_the_stop() {
    let mut target = Target::start("$W lseek --count 50");
    let config = seeks("a", &target).replace(" }", ", trigger = 'offset >= 40' }") + "last = '10m'";
    let mut service = Service::start(&config);
    target.go();
    service.process.wait_for_stderr("before the trigger on");
    service.wait_for_metric("tripline_output_delivered_total", |it| it == 50.0);
    service.process.signal(Signal::USR1);
    service.process.wait_for_stderr("before SIGUSR1");
    let left = service.stop();
    let snapshots = left.files(".snapshot.tl");
    assert_eq!(snapshots.len(), 2);
    assert_eq!(read_whole(&snapshots[1..]).integers(lseek::EVENT, "offset"), Vec::from_iter(0..50));
}

#[test]
fn a_full_disk_in_a_guest_is_counted_and_outlived() {
    guest::on(&[Kernel::V6_12], || {
        let shell = |line: &str| Command::new("sh").args(["-c", line]).run();
        shell("mkdir /small && mount -t tmpfs -o size=1m tmpfs /small").success();
        let mut target = Target::start("$W lseek --count 500");
        let both = "json.directory = '/small'\nrecording = true\nrate-limit = 0\n";
        let mut service = Service::start(&(seeks("a", &target) + both));
        let delivered = |output| format!("tripline_output_delivered_total output={output}");
        target.go();
        service.wait_for_metric(&delivered("json"), |it| it == 500.0);

        shell("cat /dev/zero >/small/filler");
        target.go();
        service.wait_for_metric(&delivered("recording"), |it| it == 1000.0);
        service.wait_for_metric("tripline_output_up output=json", |it| it == 0.0);
        fs::remove_file("/small/filler").unwrap();
        service.process.wait_for_stderr("the json output works again");
        target.go();
        let dropped = service.count("tripline_output_dropped_total output=json");
        assert!(service.stop().log.contains("No space left on device"));

        let stream = Stream::parse(&shell("cat /small/a.*.jsonl").stdout);
        assert!(dropped > 0 && lost(&stream, "output") == dropped);
        assert_eq!(stream.events(lseek::EVENT).len() as u64 + dropped, 1500);
    });
}
