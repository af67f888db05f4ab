//! A field is the value that the program passed or returned, or is left out.

use serde_json::{Value, json};

use super::{fields, run};

/// Each function of the fixture, how many integers it takes, and its result if that is one.
const FUNCTIONS: [(&str, usize, Option<i64>); 17] = [
    ("half", 1, None),
    ("none", 0, None),
    ("pair", 2, Some(12)),
    ("mixed", 1, Some(10)),
    ("big", 1, Some(1)),
    ("packed", 1, Some(10)),
    ("holder", 1, Some(10)),
    ("wide", 1, Some(10)),
    ("make_big", 1, None),
    ("make_pair", 1, None),
    ("make_owner", 1, None),
    ("make_defaulted", 1, None),
    ("make_string[abi:cxx11]", 1, None),
    ("many", 9, Some(54)),
    ("variadic", 1, Some(1)),
    ("members", 2, Some(10)),
    ("microsoft", 4, Some(19)),
];

/// A probe on each function, named by a prefix and its position.
fn each(kind: &str, prefix: &str) -> String {
    let names = FUNCTIONS.iter().map(|it| it.0).enumerate();
    names.map(|(at, name)| format!("-e '{kind}:APP:\"{name}\"/name={prefix}{at}/' ")).collect()
}

fn counting_up(count: usize) -> Value {
    (0..count).map(|it| (format!("arg{it}"), json!(it + 1))).collect()
}

/// Without optimisation, only the calling convention says where an argument is.
#[test]
fn arguments_are_found_by_the_calling_convention() {
    let probes = each("uprobe", "f");
    let stream = run("passing_unoptimised", &probes, "").trace();
    for (at, (name, count, _)) in FUNCTIONS.into_iter().enumerate() {
        assert_eq!(fields(&stream, &format!("f{at}")), json!([counting_up(count)]), "{name}");
    }
}

#[test]
fn optimised_functions_have_the_same_fields_on_host() {
    let probes = each("uprobe", "f") + &each("uretprobe", "r");
    let stream = run("passing", &probes, "").trace();
    for (at, (name, count, result)) in FUNCTIONS.into_iter().enumerate() {
        assert_eq!(fields(&stream, &format!("f{at}")), json!([counting_up(count)]), "{name}");
        let result = result.map_or(json!({}), |it| json!({"retval": it}));
        assert_eq!(fields(&stream, &format!("r{at}")), json!([result]), "{name}");
    }
}

#[test]
fn a_clone_has_its_originals_arguments_and_unseen_calls_are_announced() {
    let probes = "-e uprobe:APP:cloned/name=in/ -e uretprobe:APP:cloned/name=out/ \
                  -e uprobe:APP:step/name=step/ -e uprobe:APP:twin/name=twin/ \
                  -e uprobe:APP:variadic/name=more,arg1=s32/ -e uprobe:APP:null/name=null/";
    let stream = run("passing", probes, "")
        .says("step: the function is inlined in 1 place")
        .says("twin: calls of the function's clones have no hit")
        .trace();
    assert_eq!(fields(&stream, "in"), json!([counting_up(3)]));
    assert_eq!(fields(&stream, "out"), json!([{}]));
    assert_eq!(stream.integers("null", "arg1"), [2]);
    assert_eq!(fields(&stream, "more"), json!([counting_up(2)]));
}

#[test]
fn an_offset_must_be_an_instructions_start() {
    // On x86 the first instruction may be one byte long, but the second is longer.
    let refused = run("calls", "-e uprobe:APP:price+2", "price").exits_with(125);
    let next =
        refused.says("inside an instruction").stderr.rsplit('+').next().unwrap().trim().to_owned();
    let stream = run("calls", &format!("-e uprobe:APP:price+{next}/name=it/"), "price").trace();
    assert_eq!(fields(&stream, "it"), json!([{}, {}, {}]));
}
