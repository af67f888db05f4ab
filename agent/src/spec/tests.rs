use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::event::*;
use super::parse;

fn one(text: &str) -> EventSpec {
    let mut events = parse(text).unwrap_or_else(|error| panic!("{error}"));
    assert_eq!(events.len(), 1, "{text}");
    events.remove(0)
}

fn watchpoint_of(name: &str, module: Option<&str>, len: Option<u64>, access: Access) -> SourceSpec {
    let variable = Variable { name: name.into(), path: vec![], module: module.map(Into::into) };
    SourceSpec::Watchpoint(WatchpointSpec { location: Location::Variable(variable), len, access })
}

#[test]
fn every_kind_of_source_is_told_apart() {
    let tracepoint = |system: &str, name: &str| SourceSpec::Tracepoint {
        system: system.into(),
        name: name.into(),
    };
    let function = |symbol: &str, offset| Function { symbol: symbol.into(), offset };
    let address = |at, len, access| {
        SourceSpec::Watchpoint(WatchpointSpec { location: Location::Address(at), len, access })
    };
    let uprobe = |path: &str, function, is_return| SourceSpec::Uprobe {
        path: path.into(),
        function,
        is_return,
    };
    for (text, source) in [
        ("sched:*", tracepoint("sched", "*")),
        ("xhci-hcd:xhci_dbg_init:k", tracepoint("xhci-hcd", "xhci_dbg_init")),
        ("mem:0x0", address(0, None, Access::ReadWrite)),
        ("mem:4096/8:wu/name=a/", address(4096, Some(8), Access::Write)),
        ("mem:0x10:u", address(16, None, Access::ReadWrite)),
        ("mem:app::STATE:w", watchpoint_of("app::STATE", None, None, Access::Write)),
        ("mem:\"B<int, 2>::n\":x", watchpoint_of("B<int, 2>::n", None, None, Access::Execute)),
        ("mem:n@libc.so.6/2:r", watchpoint_of("n", Some("libc.so.6"), Some(2), Access::Read)),
        ("mem:n@/lib/a.so:w", watchpoint_of("n", Some("/lib/a.so"), None, Access::Write)),
        ("uprobe:./a b:ns::f+0x10/arg0=str/", uprobe("./a b", function("ns::f", 16), false)),
        ("uretprobe:'/a:b':main.run", uprobe("/a:b", function("main.run", 0), true)),
        (
            "kretprobe:f.isra.0",
            SourceSpec::Kprobe { function: function("f.isra.0", 0), is_return: true },
        ),
        (
            "usdt:/p:a:b",
            SourceSpec::Usdt { path: "/p".into(), provider: "a".into(), name: "b".into() },
        ),
        ("cycles:upp", SourceSpec::Counter("cycles".into())),
        ("msr/tsc/u", SourceSpec::Counter("msr".into())),
    ] {
        let event = one(text);
        assert_eq!((event.text.as_str(), event.source), (text, source));
    }
}

#[test]
fn common_terms_are_taken_and_the_others_kept() {
    let event = one("cpu/event=0x3c, edge ,name=c,freq=99,call-graph=fp,arm='a:/b,c'/k");
    let terms: Vec<_> = event.terms.iter().map(|t| (t.key.as_str(), t.value.as_deref())).collect();
    assert_eq!(terms, [("event", Some("0x3c")), ("edge", None), ("arm", Some("a:/b,c"))]);
    assert_eq!((event.label(), event.rate), ("c", Some(Rate::Frequency(99))));
    assert_eq!(event.call_graph, Some(CallGraph::FramePointers));
    assert_eq!(event.modifiers, Modifiers { kernel: true, ..Default::default() });
}

#[test]
fn a_group_shares_its_modifiers() {
    let events = parse("\u{feff} cs, { cycles:k , r101 }:u ,faults\r\n").unwrap();
    let seen: Vec<_> = events.iter().map(|e| (e.label(), e.grouping, e.modifiers.user)).collect();
    use GroupRole::*;
    let expected = [
        ("cs", Alone, false),
        ("cycles:k", Leader, true),
        ("r101", Member, true),
        ("faults", Alone, false),
    ];
    assert_eq!(seen, expected);
}

#[test]
fn a_glob_match_keeps_what_was_typed_after_the_name() {
    assert_eq!(one("sch*:*:k").label_of_match("sched", "sched_switch"), "sched:sched_switch:k");
}

#[test]
fn errors_point_at_the_bad_part() {
    for (text, bad, message) in [
        ("cs,cycles:z", "z", "modifiers are"),
        ("mem:0x12g4:w", "0x12g4", "an address is"),
        ("mem:0x10/0", "0", "at least one byte"),
        ("mem:x:wx", "wx", "an access is"),
        ("mem:a[2:w", ":", "`]`"),
        ("mem:\"a:w", "\"a:w", "not closed"),
        ("sched:sched_switch/nmae=a/", "nmae=a", "terms are name"),
        ("cpu/event=1,event=2/", "event", "twice"),
        ("cpu/event=1", "", "closes the terms"),
        ("{a,{b}}", "{", "an event"),
        ("uprobe:/bin/sh", "", "uprobe:PATH:SYMBOL"),
        ("a b", "b", "a comma"),
    ] {
        let error = parse(text).unwrap_err();
        assert_eq!(&text[error.span.clone()], bad, "{error}");
        assert!(error.message.contains(message), "{error}");
    }
    let shown = parse("mem:0x12g4:w").unwrap_err().to_string();
    assert!(shown.ends_with("\n  mem:0x12g4:w\n      ^^^^^^"), "{shown}");
}

fn step() -> impl Strategy<Value = PathStep> {
    prop_oneof![
        "[a-z_0-9]{1,6}".prop_map(PathStep::Member),
        "[a-z_]{1,6}".prop_map(PathStep::Arrow),
        any::<u64>().prop_map(PathStep::Index),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_written_watch_reads_back(
        name in "[a-z_]{1,5}(::[A-Z]{1,5}){0,2}",
        path in prop::collection::vec(step(), 0..6),
        module in prop::option::of("[a-z][a-z.0-9+-]{0,9}"),
        len in prop::option::of(1..99u64),
        access in (1..=4u32).prop_map(|bits| Access::from_repr(bits).unwrap()),
    ) {
        let steps: String = path.iter().map(PathStep::to_string).collect();
        let at = module.as_ref().map_or(String::new(), |module| format!("@{module}"));
        let slash = len.map_or(String::new(), |len| format!("/{len}"));
        let location = Location::Variable(Variable { name: name.clone(), path, module });
        let event = one(&format!("mem:{name}{steps}{at}{slash}:{access}"));
        prop_assert_eq!(event.source, SourceSpec::Watchpoint(WatchpointSpec { location, len, access }));
    }

    #[test]
    fn any_text_is_an_error_or_events_that_parse_alone(
        text in "(mem:|uprobe:|usdt:|cpu|name|0x1|->|::|[a-ckuw:/,=.@{}'\" é\\[\\]\\x1b]){0,12}",
    ) {
        match parse(&text) {
            Ok(events) => for event in events {
                prop_assert_eq!(one(&event.text).source, event.source);
            },
            Err(error) => prop_assert!(!error.to_string().contains('\x1b')),
        }
    }
}
