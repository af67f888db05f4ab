use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tripline_common::record::{Header, section};
use tripline_stream::decode::print::*;
use tripline_stream::model::catalog::EventType;
use tripline_stream::model::record::{Record, RecordWriter, Section};

use crate::plan::resolve::tracepoint;

const LAYOUT: &str = "name: it\nID: 1\nformat:\n\
    field:int n; offset:8; size:4; signed:1;\n\
    field:unsigned int u; offset:12; size:4; signed:0;\n\
    field:void * p; offset:16; size:8; signed:0;\n\
    field:char comm[8]; offset:24; size:8; signed:0;\n\
    field:u8 addr[8]; offset:32; size:8; signed:0;\n\
    field:__data_loc char[] name; offset:40; size:4; signed:0;\n\
    print fmt: ";

fn event(print: &str) -> EventType {
    tracepoint::from_format("test", &format!("{LAYOUT}{print}")).unwrap().event
}

/// `n` is -2, `u` is 0x15, `p` is `tick+0x10`, and `addr` is a `sockaddr_in`.
fn render(print: &Print) -> Option<String> {
    let payload =
        b"\xfe\xff\xff\xff\x15\0\0\0\x10\x20\0\0\0\0\0\0a\nb\0junk\x02\0\0\x50\x7f\0\0\x01\x2c\0\x04\0eth\0";
    let (mut bytes, mut out) = (Vec::new(), Vec::new());
    RecordWriter::new(&mut bytes, Header::default(), payload).section(Section::whole(
        section::POINTEE,
        2,
        b"tick+0x10",
    ));
    print.put(&mut out, &Record::parse(&bytes).unwrap()).then(|| String::from_utf8(out).unwrap())
}

fn shown(print: &str) -> Option<String> {
    render(&Print::of(&event(print))?)
}

#[test]
fn conversions_read_as_the_kernel_prints_them() {
    for (print, expected) in [
        (r#""%d %u %hhu %lld", REC->n, REC->n, REC->n, REC->n"#, "-2 4294967294 254 -2"),
        (r#""%#x %04X %#06x %o %#o", REC->u, 0xab, REC->u, 8, 8"#, "0x15 00AB 0x0015 10 010"),
        (r#""[%4d|%-4d|%04d|%.3d]", REC->n, REC->n, REC->n, 7"#, "[  -2|-2  |-002|007]"),
        (
            r#""%s %.*s %-4s|" "%c%%\n", REC->comm, 2, __get_str(name), "x", 'y'"#,
            r"a\nb et x   |y%",
        ),
        (r#""%p %ps %pS", REC->p, REC->p, (void *)REC->p"#, "0x2010 tick tick+0x10"),
        (
            r#""%pISpc %pI4 %pM", REC->addr, REC->addr, REC->addr"#,
            "127.0.0.1:80 2.0.0.80 02:00:00:50:7f:00",
        ),
        (r#""%s %d", __print_hex(REC->addr, 2), REC->addr[4]"#, "02 00 127"),
        (r#""%s", __print_array(REC->addr, 2, sizeof(u16))"#, "{0x2,0x5000}"),
        (
            r#""%s", __print_flags(REC->u, "|", { 5, "BOTH" }, { 1, "ONE" }, { 0, ((void *)0) })"#,
            "BOTH|0x10",
        ),
        (r#""%s", __print_symbolic(REC->n, { UNKNOWN, "NO" }, { -2, "YES" })"#, "YES"),
        (r#""%s", REC->u & 2 ? "a" : REC->n < 0 ? "b" : "c""#, "b"),
    ] {
        assert_eq!(shown(print).as_deref(), Some(expected), "{print}");
    }
}

#[test]
fn arithmetic_follows_c() {
    for (expression, expected) in [
        ("1 + 2 * 3 << 1 | 1", 15),
        ("10 - 3 - 2", 5),
        ("REC->n < 1", 1),
        ("REC->n < 1U", 0),
        ("REC->n / 2", -1),
        ("REC->n >> 1", -1),
        ("(unsigned int)REC->n >> 1", 0x7fff_ffff),
        ("(u8)REC->n + 2", 256),
        ("~0U", 0xffff_ffff),
        ("1UL << 40", 1 << 40),
        ("!REC->u || -REC->n == 2", 1),
        ("(bool)REC->u", 1),
        ("REC->n & -4", -4),
        ("REC->n & ~0U", 0xffff_fffe),
    ] {
        let print = format!(r#""%lld", {expression}"#);
        assert_eq!(shown(&print), Some(i64::to_string(&expected)), "{expression}");
    }
}

#[test]
fn what_needs_the_kernel_is_not_guessed() {
    let deep = format!("{}1{}", "(".repeat(5000), ")".repeat(5000));
    let long = "REC->n+".repeat(5000) + "1";
    for argument in ["jiffies", "f(REC->n)", "(struct page *)1 + REC->u", "({ 1; })", &deep, &long]
    {
        assert!(!Print::of(&event(&format!(r#""%d", {argument}"#))).unwrap().is_complete());
    }
    assert_eq!(shown(r#""%d", 1 / (REC->n + 2)"#), None);
}

#[test]
fn names_survive_an_argument_that_cannot_be_evaluated() {
    let print = r#""%d u=%s%s %ps", jiffies, __print_flags(REC->u & 1, "|", { 1, "S" }), REC->u & 4 ? "+" : "", REC->p"#;
    let print = Print::of(&event(print)).unwrap();
    let names = [0, 1, 2].map(|field| print.naming(field).and_then(|it| render(&it)));
    assert_eq!(names, [None, Some("S+".into()), Some("tick".into())]);
    assert_eq!(print.pointees(), [(2, Pointee::Symbol)]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn any_format_gives_one_short_line_or_nothing(
        format in r"(%[-#0]?[*9]?9{0,9}(\.\*)?l?[dxoscp](S|I4|h)?|\\n|\x1b|é){0,3}",
        arguments in r#"(, |, |REC->(n|p|comm|addr)|[-+/%<>!?:()\[\]]|<<|\(u8\)|0|64|"s"|'|__print_hex\(){0,9}"#,
    ) {
        let line = shown(&format!("\"{format}\", {arguments}")).unwrap_or_default();
        prop_assert!(line.len() < 1000 && !line.contains(char::is_control));
    }
}
