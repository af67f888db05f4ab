//! A recording in each version of the format. Never regenerate one: every release must read them.

use std::fs;
use std::process::Command;

use tripline_tests::{Run, Stream, tripline_path};

use super::Desk;

const RECORDING: &[u8] = include_bytes!("version-1.tl");
const SPANS: &str = "--span sched:offcpu --span uprobe:libc:lseek \
    --span 'sched:sched_waking(pid)..sched:sched_switch(next_pid)' \
    --span syscalls:clock_nanosleep --span syscalls:openat";
/// Each file, the options of its report, and what that printed.
const VERSIONS: [(&[u8], &str, &str); 2] = [
    (RECORDING, "", include_str!("version-1.jsonl")),
    (include_bytes!("version-2.tl"), SPANS, include_str!("version-2.jsonl")),
];

/// Later versions may add keys, but not change or drop any.
fn holds(now: &serde_json::Value, then: &serde_json::Value) -> bool {
    use serde_json::Value::{Array, Object};
    match (now, then) {
        (Object(now), Object(then)) => {
            then.iter().all(|(key, then)| now.get(key).is_some_and(|now| holds(now, then)))
        }
        (Array(now), Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| holds(now, then))
        }
        _ => now == then,
    }
}

#[test]
fn each_reports_what_it_always_did() {
    let desk = Desk::new();
    for (recording, options, reported) in VERSIONS {
        fs::write(desk.path("a.tl"), recording).unwrap();
        let report = desk.run(&format!("report --format json a.tl {options}")).success();
        let (now, then) = (Stream::parse(&report.stdout).lines, Stream::parse(reported).lines);
        assert_eq!(now.len(), then.len());
        for (now, then) in now.iter().zip(&then) {
            assert!(holds(now, then), "{now}\nwas\n{then}");
        }
    }
}

/// The recording with each chunk's content changed, and its checksums made right again. Written
/// from `docs/recording-format.md` alone.
fn forge(mut change: impl FnMut(u32, &mut Vec<u8>)) -> Vec<u8> {
    let (start, mut rest) = RECORDING.split_at(16);
    let mut file = start.to_vec();
    while let Some(&(mut header)) = rest.first_chunk::<68>() {
        let word = |at: usize| u32::from_le_bytes(*header[at..].first_chunk().unwrap());
        let body = &rest.split_off(..68 + word(16) as usize).unwrap()[68..];
        let mut content = zstd::decode_all(body).unwrap();
        change(word(12), &mut content);
        let body = zstd::encode_all(&content[..], 1).unwrap();
        for (at, value) in
            [(16, body.len() as u32), (20, content.len() as u32), (60, crc32fast::hash(&body))]
        {
            header[at..][..4].copy_from_slice(&value.to_le_bytes());
        }
        let checksum = crc32fast::hash(&header[..64]);
        file.extend([&header[..64], &checksum.to_le_bytes(), &body].concat());
    }
    file
}

#[test]
fn forgeries_of_it_crash_no_format_under_a_memory_cap_on_host() {
    let desk = Desk::new();
    let report = |file: Vec<u8>, options: &str| {
        fs::write(desk.path("a.tl"), file).unwrap();
        let mut capped = Command::new("prlimit");
        capped.arg(format!("--data={}", 64 << 20)).arg(tripline_path()).arg("report");
        capped.arg(desk.path("a.tl")).args(options.split(' ')).run()
    };
    report(forge(|_, _| {}), "--format json").trace();

    let mut state = 1u64;
    let mut random = move || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize
    };
    let formats = ["text", "json", "summary", "folded", "flamegraph", "perfetto", "perf-data"];
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(210, |it| it.parse().unwrap());
    for round in 0..rounds {
        let file = forge(|kind, content| {
            let digits: Vec<_> =
                (0..content.len()).filter(|&at| content[at].is_ascii_digit()).collect();
            for _ in 0..random() % 4 {
                // JSON stays valid when only its digits change.
                let (at, byte) = match kind {
                    2 => (random() % content.len(), random() as u8),
                    _ => (digits[random() % digits.len()], b'1' + random() as u8 % 9),
                };
                content[at] = byte;
            }
        });
        let narrowing = ["-q", "--span syscalls:openat", "--filter cpu<9"][round % 3];
        let run = report(file, &format!("--format {} {narrowing}", formats[round % formats.len()]));
        assert!(matches!(run.status.code(), Some(0..=2)), "round {round}: {}", run.stderr);
    }
}
