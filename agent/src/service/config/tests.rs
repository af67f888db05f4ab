use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const PACKAGED: &str = include_str!("../../../../packaging/tripline.toml");
const REFERENCE: &str = include_str!("../../../../docs/configuration.md");

fn identities(text: &str) -> Vec<Vec<String>> {
    Config::parse(text).unwrap().captures.into_values().map(|capture| capture.identity).collect()
}

#[test]
fn a_fault_has_its_line_and_column() {
    for (line, expected) in [
        ("evnt = 'a:one'", "3:1: unknown key `evnt`; the nearest valid one here is `event`"),
        (
            "queue_size = 1",
            "3:1: unknown key `queue_size`; the nearest valid one here is `queue-size`",
        ),
        ("queue-size = '8x'", "3:14: a size's unit"),
        ("queue-size = [1]", "3:14: `queue-size` takes a string or a number, and this is an array"),
        ("event = ['a:one', 'mem:']", "3:19: "),
        ("event = { event = 'a:one', filter = 'x ==' }", "3:37: "),
        ("event = { event = 'a:one', filtre = 'x' }", "3:28: unknown key `filtre`"),
        ("with = ['uid', 'exec']", "3:16: invalid value 'exec' for `with`"),
        ("no-inherit = 'yes'", "3:14: `no-inherit` is true or false"),
        ("pid = 1\nunit = 'a'", "4:8: the key `pid` cannot be used with `unit`"),
        ("min = '1s'", "3:7: the following required keys were not provided: `span`"),
        ("json = { quota = '8K' }", "3:18: a quota is at least 1M"),
        ("otlp = true", "3:8: the following required keys were not provided: `endpoint`"),
        ("otlp.endpoint = 'collector:4317'", "3:17: expected an OTLP/HTTP address"),
        ("flight = true", "3:10: a flight recorder needs `last`"),
        ("all-cpus = false", "3:12: name a scope instead"),
        ("path = '/etc/passwd '", "3:8: this path starts or ends with a space"),
        ("path = '/etc/passwd, /etc/shadow'", "3:8: put several paths in an array"),
        ("mmap-pages = 8388608", "3:14: a bare number counts pages"),
        ("json.rotate-size = '8K'", "3:20: `rotate-size` is at least 64K"),
        ("json.rotate-age = '0s'", "3:19: `rotate-age` is at least 100ms"),
        ("json.directory = '~/logs'", "3:18: no shell expands ~"),
        ("json.directory = ''", "3:18: `directory` has an empty value"),
        ("by = 'fd,'", "3:6: `by` has an empty value"),
        ("event = { event = [] }", "3:19: `event` has an empty value"),
        ("event = { event = 'a:one', filter = [] }", "3:37: `filter` has an empty value"),
        ("[metrics]\nlisten = ':9474'", "4:10: name the address too"),
        ("event = ", "3:9: "),
        ("[metric]", "3:2: unknown key `metric`; the nearest valid one here is `metrics`"),
        ("[capture.'../x']", "3:10: a capture's name"),
        ("[capture.empty]", "3:1: a capture needs an `event`"),
    ] {
        let error = Config::parse(&format!("[capture.a]\ncounter = 'cs'\n{line}\n")).err();
        assert!(
            error.as_ref().is_some_and(|error| error.starts_with(expected)),
            "{line}: {error:?}"
        );
    }
}

#[test]
fn a_header_is_never_shown() {
    let text = "[capture.a]\nevent = 'a:one'\notlp.headers.token = \"sec\\nret\"";
    assert_eq!(Config::parse(text).err().unwrap(), "3:22: a header's value is one line of text");
}

#[test]
fn a_password_is_never_shown() {
    for line in [
        "endpoint = 'ftp://u:secret@host'",
        "endpoint = 'http://u:secret@host:port'",
        "endpoint = 'http://u:secret@host:99999'",
        "endpoint = 'http://u:1/secret@host'",
        "endpoint = 'http://u:secret@'",
        "endpoint = ['http://u:secret@host']",
        "endpoint = http://u:secret@host",
        "headers = 'token: secret'",
        "headers = { token = Bearer secret }",
        "headers = { 'token: secret' = 'x' }",
    ] {
        let text = format!("[capture.a]\nevent = 'a:one'\notlp.{line}");
        assert!(!Config::parse(&text).err().expect(line).contains("secret"), "{line}");
    }
}

#[test]
fn no_key_takes_an_empty_value() {
    for key in capture_command().get_arguments().filter_map(|option| option.get_long()) {
        for value in ["[]", "''", "' '", "['']"] {
            let text = format!("[capture.a]\n{key} = {value}\n");
            let error = Config::parse(&text).err();
            assert!(
                error.as_ref().is_some_and(|error| error.starts_with("2:")),
                "{text}: {error:?}"
            );
        }
    }
}

#[test]
fn ordinary_spellings_mean_the_same() {
    use crate::plan::detail::Detail;
    let text = "metrics.listen = 'LocalHost:9'\n[capture.a]\nevent = 'a:one'\nwith = 'UID, exe'\n\
                pid = '1, 2'\nduration = '10S'\notlp.endpoint = ' HTTP://u:p@[::1]:1'";
    let config = Config::parse(text).unwrap();
    assert_eq!(config.listen, "127.0.0.1:9".parse().ok());
    let CaptureConfig { options: CaptureOptions { capture, .. }, outputs, .. } =
        &config.captures["a"];
    assert_eq!(capture.with, [Detail::Uid, Detail::Exe]);
    assert_eq!(capture.scope.pid, [1, 2]);
    assert_eq!(capture.scope.duration.unwrap().as_secs(), 10);
    assert_eq!(outputs.otlp.as_ref().unwrap().endpoint, "http://u:p@[::1]:1/v1/logs");
}

#[test]
fn a_filter_belongs_to_its_table() {
    let text =
        "[capture.a]\nevent = ['a:one', { event = 'a:two', filter = 'x == 1' }]\nfilter = 'y == 2'";
    let events = &Config::parse(text).unwrap().captures["a"].options.capture.events;
    let filters: Vec<_> =
        events.selections.iter().map(|selection| selection.filters.join("")).collect();
    assert_eq!(
        (filters, events.global_filters.join("")),
        (vec!["".into(), "x == 1".into()], "y == 2".into())
    );
}

#[test]
fn only_meaning_decides_whether_a_capture_has_changed() {
    let plain = "[capture.a]\nevent = 'a:one'\nunit = 'u'\njson.quota = '8M'";
    let same = "\u{feff}json.quota = '8M'\r\n[capture.a]\r\nunit='u' # it\r\nqueue-debug = true\r\nevent = ['a:one']\r\njson = true\r\n";
    assert_eq!(identities(plain), identities(same));
    assert_ne!(identities(plain), identities(&plain.replace("8M", "9M")));
    assert_ne!(identities(plain), identities(&plain.replace("json", "recording")));
}

#[test]
fn the_packaged_file_records_no_arguments_and_stays_on_loopback() {
    let config = Config::parse(PACKAGED).unwrap();
    assert!(config.listen.unwrap().ip().is_loopback());
    for CaptureConfig { options, outputs, .. } in config.captures.values() {
        assert!(!options.capture.with.contains(&crate::plan::detail::Detail::Args));
        assert!(outputs.otlp.is_none());
    }
}

#[test]
fn the_reference_has_every_key() {
    let outputs = OtlpOptions::augment_args(FileOptions::augment_args(Command::new("outputs")));
    for command in [capture_command(), outputs] {
        for key in command.get_arguments().filter_map(|option| option.get_long()) {
            assert!(REFERENCE.contains(&format!("`{key}`")), "{key}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..Default::default() })]

    #[test]
    fn any_damage_gives_a_configuration_or_a_place(
        at in 0..PACKAGED.len(),
        cut in 0..12usize,
        junk in "[\\[\\]{}=\"'.,é0-9a-z\n-]{0,4}",
    ) {
        let text = format!("{}{junk}{}", &PACKAGED[..at], PACKAGED.get(at + cut..).unwrap_or(""));
        if let Err(error) = Config::parse(&text) {
            let line: usize = error.split(':').next().unwrap().parse().unwrap();
            prop_assert!(line <= text.lines().count() + 1);
        }
    }
}
