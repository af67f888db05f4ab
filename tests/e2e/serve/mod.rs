//! `tripline serve`.

mod answers;
mod files;
mod lifecycle;
mod metrics;
mod otlp_on_host;
mod package;
mod rate_limit;
mod scale;
mod scrapers;
mod units;

use std::path::PathBuf;

use tripline_tests::service::Target;
use tripline_tests::{Run, Stream, lseek, tripline};

/// A capture of a target's `lseek`s, to which more keys can be added.
fn seeks(name: &str, target: &Target) -> String {
    let (event, pid) = (lseek::EVENT, target.pid());
    format!(
        "[capture.{name}]\npid = {pid}\nevent = {{ event = '{event}', filter = 'fd >= 1000' }}\n"
    )
}

/// The lines of several files, each of which must be a whole trace.
fn read_whole(paths: &[PathBuf]) -> Stream {
    let read = |path: &PathBuf| match path.extension().is_some_and(|it| it == "tl") {
        true => tripline("report --format json").arg(path).run().trace(),
        false => Stream::checked(&std::fs::read_to_string(path).unwrap()),
    };
    Stream { lines: paths.iter().flat_map(|path| read(path).lines).collect() }
}

fn lost(stream: &Stream, cause: &str) -> u64 {
    let gaps = stream.of_type("lost").into_iter().filter(|gap| gap["cause"] == cause);
    gaps.map(|gap| gap["count"].as_u64().unwrap()).sum()
}

/// For a server that cannot say which port it was given.
fn free_address() -> String {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}
