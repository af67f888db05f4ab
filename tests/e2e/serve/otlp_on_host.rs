use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tripline_tests::service::{Service, Target};
use tripline_tests::{Run, Running, Stream, lseek, peer_path};

use super::{free_address, lost, read_whole, seeks};

struct Receiver(Running);

impl Receiver {
    fn start(answers: &str, tls: &[&Path]) -> (Self, String) {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/e2e/serve/receiver.py");
        let mut running =
            Command::new(peer_path("python3")).args([script, answers]).args(tls).start();
        running.wait_for_stdout("\n");
        let port = &Stream::parse(&running.stdout()).lines[0]["port"];
        (Self(running), format!("127.0.0.1:{port}"))
    }

    fn requests(&self) -> Stream {
        let text = self.0.stdout();
        Stream::parse(&text[..text.rfind('\n').unwrap()])
    }

    /// The records of the requests that got this answer.
    fn records(&self, answer: &str) -> Vec<Value> {
        let requests = self.requests();
        requests
            .of_type(answer)
            .iter()
            .flat_map(|it| it["records"].as_array().unwrap().clone())
            .collect()
    }
}

#[test]
fn a_real_collector_passes_on_what_the_json_file_has() {
    let (receiver, behind) = Receiver::start("", &[]);
    let (address, locate) =
        (free_address(), "import rotel; print(rotel.__path__[0] + '/rotel-agent')");
    let agent = Command::new(peer_path("python3")).args(["-c", locate]).run().success().stdout;
    let mut rotel = Command::new(agent.trim())
        .args(["start", "--otlp-grpc-endpoint", "127.0.0.1:0", "--otlp-http-endpoint", &address])
        .args([
            "--otlp-exporter-protocol=http",
            &format!("--otlp-exporter-endpoint=http://{behind}"),
        ])
        .start();
    rotel.wait_for("its port", |_| TcpStream::connect(&address).is_ok());

    let mut target = Target::start("$W lseek --count 300");
    let more = format!("with = 'parents'\njson = true\notlp.endpoint = 'http://{address}'");
    let service = Service::start(&(seeks("a", &target) + &more));
    target.go();
    let written = read_whole(&service.stop().files(".jsonl"));
    rotel.wait_for("every record", |_| receiver.records("200").len() == 300);
    let mut records = receiver.records("200");
    records.sort_by_key(|record| record["body"]["fields"]["offset"].as_u64());
    assert_eq!(Vec::from_iter(records.iter().map(|it| &it["body"])), written.events(lseek::EVENT));
    assert_eq!(records[0]["resource"]["tripline.capture"], "a");
    let nanoseconds = format!(".{:09}Z", records[0]["time"].as_u64().unwrap() % 1_000_000_000);
    assert!(records[0]["body"]["time"].as_str().unwrap().ends_with(&nanoseconds));
}

#[test]
fn it_retries_only_what_the_specification_allows() {
    let (receiver, address) = Receiver::start("429 503 200 400 partial", &[]);
    let mut target = Target::start("$W lseek --count 1");
    let otlp = format!("otlp = {{ endpoint = 'http://{address}', batch-age = '0s' }}");
    let mut service = Service::start(&(seeks("a", &target) + &otlp));
    target.go();
    service.wait_for_metric("tripline_output_delivered_total", |it| it == 1.0);
    let requests = receiver.requests();
    let at = |answer| requests.of_type(answer)[0]["at"].as_f64().unwrap();
    assert!(at("503") - at("429") >= 2.0, "Retry-After was not obeyed");
    assert_eq!(receiver.records("429"), receiver.records("200"));
    assert_eq!(requests.of_type("200")[0]["path"], "/v1/logs");
    assert_eq!(receiver.records("200")[0]["name"], lseek::EVENT);

    // The refused event is not sent again; a record of its loss is. The receiver claims to have
    // rejected two records of that one.
    target.go();
    service.wait_for_metric("tripline_output_rejected_total", |it| it == 1.0);
    assert_eq!(service.metric("tripline_output_dropped_total"), 1.0);
    let [loss] = &receiver.records("partial")[..] else { panic!("{}", receiver.0.stdout()) };
    assert_eq!((&loss["name"], &loss["severity"]), (&"tripline.lost".into(), &13.into()));
    assert_eq!((&loss["body"]["cause"], &loss["body"]["count"]), (&"output".into(), &1.into()));
    assert!(service.stop().log.contains("rejected 1 records: too old"));
}

#[test]
fn batches_are_capped_and_a_login_page_is_no_delivery() {
    let (receiver, address) = Receiver::start("200 200 html", &[]);
    let mut target = Target::start("$W lseek --count 200");
    let otlp = format!("otlp = {{ endpoint = 'http://u:secret@{address}', batch-size = '4K' }}");
    let mut service = Service::start(&(seeks("a", &target) + &otlp));
    target.go();
    service.process.wait_for_stderr("the otlp output works again");
    target.go();
    let dropped = service.count("tripline_output_dropped_total");
    service.wait_for_metric("tripline_output_delivered_total", |it| it + dropped as f64 == 400.0);
    let log = service.stop().log;
    assert!(log.contains("not as an OTLP collector") && !log.contains("secret"), "{log}");

    let bodies = receiver.records("200").into_iter().map(|it| it["body"].clone());
    let received = Stream { lines: bodies.collect() };
    assert!(dropped > 0 && lost(&received, "output") == dropped);
    assert_eq!(received.events(lseek::EVENT).len() as u64 + dropped, 400);
    let requests = receiver.requests();
    let longest = requests.of_type("200").iter().map(|it| it["bytes"].as_u64().unwrap()).max();
    assert!((3000..=4096).contains(&longest.unwrap()), "{longest:?}");
}

#[test]
fn tls_checks_the_collector_and_carries_credentials() {
    let directory = tempfile::tempdir().unwrap();
    let [[certificate, key], [stranger, _]] = ["own", "stranger"].map(|name| {
        let [certificate, key] = ["crt", "key"].map(|it| directory.path().join(format!("{name}.{it}")));
        let request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 \
                       -addext basicConstraints=CA:FALSE";
        let mut openssl = Command::new("openssl");
        openssl.args(request.split(' ')).arg("-out").arg(&certificate).arg("-keyout").arg(&key);
        openssl.run().success();
        [certificate, key]
    });
    let (receiver, address) = Receiver::start("", &[&certificate, &key]);
    let mut target = Target::start("$W lseek --count 3");
    let capture =
        |name, roots: &Path| seeks(name, &target) + &format!("otlp.ca-file = {roots:?}\n");
    let mut service = Service::start(&format!(
        "[otlp]\nendpoint = 'https://{address}'\nheaders.token = 'secret'\ncert-file = {certificate:?}\nkey-file = {key:?}\n{}{}",
        capture("trusting", &certificate),
        capture("wary", &stranger)
    ));
    target.go();
    service.wait_for_metric("tripline_output_delivered_total capture=trusting", |it| it == 3.0);
    service.process.wait_for_stderr("wary: the otlp output will try again");
    assert!(!service.stop().log.contains("secret"));
    assert_eq!(receiver.requests().of_type("200")[0]["token"], "secret");
    assert_eq!(receiver.records("200").len(), 3);
}

#[test]
fn a_hung_collector_stalls_nothing_and_holds_little() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut target = Target::start("$W lseek --count 40000");
    let endpoint = format!(
        "otlp = {{ endpoint = 'http://{}', timeout = '1h' }}",
        silent.local_addr().unwrap()
    );
    let more = "rate-limit = 0\nmmap-pages = '8M'\nrecording = true\n";
    let mut service = Service::start(&(seeks("a", &target) + more + &endpoint));
    for round in 1..=4 {
        target.go();
        let recorded = "tripline_output_delivered_total output=recording";
        service.wait_for_metric(recorded, |it| it == f64::from(round * 40_000));
    }
    assert!(service.metric("tripline_output_dropped_total output=otlp") > 0.0);
    assert!(service.metric("tripline_output_queue_bytes output=otlp") <= f64::from(9 << 20));
    let log = service.stop().log;
    assert!(
        log.contains("gave up on the otlp output") && log.contains("0 lost, 160000 dropped"),
        "{log}"
    );
}
