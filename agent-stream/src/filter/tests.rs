use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tripline_common::record::{Header, section, state};

use super::compiled::Verdict;
use super::compiled::Verdict::{Accept, Reject, Undecided};
use super::*;
use crate::model::catalog::{EventKind, Field, Place, Type};
use crate::model::record::{Record, RecordWriter, Section};

fn event() -> EventType {
    let fixed = |offset, size| Place::Fixed { offset, size };
    let colours = vec![(-1, "RED".into()), (2, "BLUE".into())];
    let fields = [
        ("a", fixed(0, 1), Type::Int { signed: true }),
        ("b", fixed(1, 1), Type::Int { signed: true }),
        ("colour", fixed(1, 1), Type::Enum { signed: true, variants: colours }),
        ("bits", Place::Bits { offset: 2, shift: 3, width: 3 }, Type::Int { signed: true }),
        ("pair", fixed(0, 2), Type::Array { element_size: 1, signed: false }),
        ("small", fixed(4, 4), Type::Float),
        ("ret", fixed(8, 8), Type::SyscallResult),
        ("real", fixed(8, 8), Type::Float),
        ("name", Place::DataLoc { offset: 16 }, Type::Text),
        ("near", Place::RelLoc { offset: 20 }, Type::Text),
        ("path", Place::Text { index: 1 }, Type::Text),
    ];
    let fields = fields.map(|(name, place, ty)| Field { name: name.into(), place, ty }).into();
    EventType { name: "demo".into(), kind: EventKind::Sampled, fields }
}

fn compiled(text: &str) -> Result<Filter, Error> {
    compile(&event(), &[Expression::parse(text)?], &[]).map(Option::unwrap)
}

fn verdict(text: &str, payload: &[u8], path: (&[u8], u16)) -> Verdict {
    let mut bytes = Vec::new();
    let header = Header { pid: 7, tid: 8, comm: *b"app\0stale-bytes\0", ..Header::default() };
    RecordWriter::new(&mut bytes, header, payload)
        .section(Section::whole(section::TEXT, 0, b"another"))
        .section(Section { state: path.1, ..Section::whole(section::TEXT, 1, path.0) });
    match compiled(text) {
        // What is refused as never true must then be false for these values too.
        Err(Error::Contradiction { .. }) => Reject,
        Err(Error::Mismatch { reason, .. }) if reason.contains("never") => Reject,
        filter => filter.unwrap().verdict(&Record::parse(&bytes).unwrap()),
    }
}

fn holds(text: &str, payload: &[u8]) -> bool {
    verdict(text, payload, (b"", state::WHOLE)) == Accept
}

fn compare<T: PartialOrd>(left: T, operator: &str, right: T) -> bool {
    match operator {
        "==" => left == right,
        "!=" => left != right,
        "<" => left < right,
        "<=" => left <= right,
        ">" => left > right,
        _ => left >= right,
    }
}

fn operator() -> impl Strategy<Value = &'static str> {
    prop::sample::select(&["==", "!=", "<", "<=", ">", ">="])
}

fn plain_glob(pattern: &[u8], text: &[u8]) -> bool {
    match (pattern, text) {
        ([], _) => text.is_empty(),
        ([b'*', rest @ ..], _) => (0..=text.len()).any(|skip| plain_glob(rest, &text[skip..])),
        ([b'[', b'!', b'a', b'-', b'b', b']', rest @ ..], [byte, more @ ..]) => {
            !b"ab".contains(byte) && plain_glob(rest, more)
        }
        ([first, rest @ ..], [byte, more @ ..]) => {
            (first == byte || *first == b'?') && plain_glob(rest, more)
        }
        _ => false,
    }
}

/// An expression over a true, a false and an unreadable value, with its truth as 0, 1 or 2.
fn three_valued() -> impl Strategy<Value = (String, u8)> {
    let leaves = [("a == 1", 0), ("path ~ x*", 1), ("a == 0", 2)];
    let leaf = prop::sample::select(leaves.map(|(text, truth)| (text.to_owned(), truth)).to_vec());
    leaf.prop_recursive(4, 16, 2, |inner| {
        (inner.clone(), inner, 0..3).prop_map(|((left, l), (right, r), form)| match form {
            0 => (format!("({left} && {right})"), l.min(r)),
            1 => (format!("({left}||{right})"), l.max(r)),
            _ => (format!("!{left}"), 2 - l),
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn integers_compare_as_in_rust(a: i8, b: i8, byte: u8, small in -4..4i8, operator in operator()) {
        let payload = [a as u8, b as u8, byte];
        prop_assert_eq!(holds(&format!("a {operator} {b}"), &payload), compare(a, operator, b));
        prop_assert_eq!(holds(&format!("a{operator}b"), &payload), compare(a, operator, b));
        prop_assert_eq!(holds(&format!("a & {byte:#x}"), &payload), a as u8 & byte != 0);
        let (text, element) = (format!("pair[1] {operator} 0{byte:o}"), b as u8);
        prop_assert_eq!(holds(&text, &payload), compare(element, operator, byte));
        let (text, bits) = (format!("bits {operator} {small}"), (byte as i8) << 2 >> 5);
        prop_assert_eq!(holds(&text, &payload), compare(bits, operator, small));
    }

    #[test]
    fn floats_compare_as_in_rust(
        value in prop::sample::select(&[f64::NAN, f64::NEG_INFINITY, -0.1, -0.0, 0.0, 0.1, 2.5]),
        constant in prop::sample::select(&[-3.0, -0.1, 0.0, 0.1, 2.5f64]),
        operator in operator(),
    ) {
        let payload = [&[0; 4][..], &(value as f32).to_le_bytes(), &value.to_le_bytes()].concat();
        for field in ["real", "small"] {
            let text = format!("{field} {operator} {constant}");
            prop_assert_eq!(holds(&text, &payload), compare(value, operator, constant));
        }
    }

    #[test]
    fn globs_match_as_by_backtracking(glob in r"(a|b|/|\*|\?|\[!a-b\]){0,6}", text in "[ab/]{0,7}") {
        let found = verdict(&format!("path ~ '{glob}'"), &[], (text.as_bytes(), state::WHOLE));
        prop_assert_eq!(found == Accept, plain_glob(glob.as_bytes(), text.as_bytes()));
        prop_assert_ne!(found, Undecided);
    }

    #[test]
    fn a_verdict_is_undecided_only_when_the_missing_value_matters((text, truth) in three_valued()) {
        let expected = [Reject, Undecided, Accept][usize::from(truth)];
        prop_assert_eq!(verdict(&text, &[0], (b"", state::UNREADABLE)), expected);
    }

    #[test]
    fn a_filter_is_a_contradiction_exactly_when_no_value_passes(
        parts in prop::collection::vec((any::<bool>(), operator(), -3..3i8, any::<bool>()), 1..6),
    ) {
        let mut text = String::new();
        for (negated, operator, value, or) in &parts {
            let joint = if text.is_empty() { "" } else if *or { "||" } else { "&&" };
            text += &format!("{joint} {}bits {operator} {value} ", if *negated { "!" } else { "" });
        }
        let passes = |bits: i8| {
            let holds = |term: &(bool, &str, i8, bool)| compare(bits, term.1, term.2) != term.0;
            parts.chunk_by(|_, next| !next.3).any(|all| all.iter().all(holds))
        };
        prop_assert_eq!(compiled(&text).is_ok(), (-4..4).any(passes), "{}", text);
    }

    #[test]
    fn a_mask_binds_tighter_than_its_comparison(a: u8, mask in 1..=255u8, bits: u8) {
        let wanted = if bits & 1 == 0 { bits & mask } else { a & mask };
        prop_assert_eq!(holds(&format!("a & {mask} == {wanted}"), &[a]), a & mask == wanted);
        prop_assert_eq!(holds(&format!("(a&{mask})!={wanted}"), &[a]), a & mask != wanted);
        prop_assert_eq!(holds(&format!("a&{mask}!={wanted}"), &[a]), a & mask != wanted);
    }

    #[test]
    fn any_text_compiles_or_is_refused(text in r#"(a|path|pair\[|1|\]|[=!<>&|~{,}^()'" é*\[\\-]){0,12}"#) {
        if let Err(error) = compiled(&text) {
            prop_assert!(!error.to_string().is_empty());
        }
    }
}

#[test]
fn text_is_found_wherever_it_lies() {
    let locations = [4 << 16 | 32, 3 << 16 | 4u32].map(u32::to_le_bytes).concat();
    let payload = [&[0; 16][..], &locations, b"abc\0de\0"].concat();
    assert!(holds("name == abc && near == \"de\" && comm == app && task.comm != apple", &payload));
    assert!(holds("name ~ '!x*' && pid == 7 && common_pid == 8", &payload));
    let long = "x".repeat(4000);
    assert_eq!(verdict(&format!("path == {long}"), &[], (long.as_bytes(), state::WHOLE)), Accept);
}

#[test]
fn a_pattern_has_choices_and_whole_characters() {
    for (pattern, text, expected) in [
        ("*.{c,h}", "a.h", Accept),
        ("*.{c,h}", "a.o", Reject),
        ("!*.{c,h}", "a.h", Reject),
        ("!*.{c,h}", "a.o", Accept),
        ("{a,b{1,2},}x", "b2x", Accept),
        ("{a,b{1,2},}x", "x", Accept),
        (r"{a}\{b,c}[{,]{", "{a}{b,c},{", Accept),
        ("*/?[[]*", "/é[1]", Accept),
        ("??", "é", Reject),
        ("[!a]?*", "é", Reject),
        ("[!a]?", "é€", Accept),
    ] {
        let found = verdict(&format!("path ~ '{pattern}'"), &[], (text.as_bytes(), state::WHOLE));
        assert_eq!(found, expected, "{pattern} on {text}");
    }
    assert_eq!(verdict("path ~ a?b", &[], (b"a\xa9b", state::WHOLE)), Accept);
}

#[test]
fn a_cut_string_decides_what_its_start_can() {
    let cut = |text| verdict(text, &[], (b"/srv/a", state::CUT));
    assert_eq!(
        ["path ~ /srv/*", "path ~ /etc/*", "path ~ *a"].map(cut),
        [Accept, Reject, Undecided]
    );
}

#[test]
fn values_have_their_names() {
    let payload = [&[0xff; 8][..], &(-2i64).to_le_bytes()].concat();
    assert!(holds("colour == RED && ret == -ENOENT && colour != BLUE", &payload));
}

#[test]
fn refusals_name_their_cause() {
    let many = vec!["a == 1"; 31].join(" || ");
    let deep = format!("{}a == 1", "(".repeat(100));
    let explosive = format!("path ~ *a{}", "?".repeat(20));
    for (text, cause) in [
        ("c == 1", "no field \"c\"; it has a, b, colour"),
        ("a = 1", "one of == != < <= > >= & ~\n  a = 1\n    ^"),
        ("a == 128", "holds -128 to 127"),
        ("a == \"b\"", "is a number"),
        ("path < 3", "is text"),
        ("comm == systemd-journald", "at most 15 bytes"),
        ("a < ret", "same type"),
        ("pid < 0", "never below 0"),
        ("a > 127", "never above 127"),
        ("a & 0", "never true"),
        ("a & 3 == 4", "that the mask 0x3 leaves out"),
        ("a & 3 > 1", "take == or !="),
        ("a != a", "the same field"),
        ("a == 1.5", "is an integer"),
        ("a == 08", "octal"),
        ("ret == ENOENT", "fails with -ENOENT"),
        ("colour == blue", "nearest name is BLUE"),
        ("small == 1e40", "cannot hold"),
        ("small == 1e-60", "cannot hold"),
        ("small < real", "only with a constant"),
        ("path == *.c", "takes ~"),
        ("path != a.{c,h}", "takes ~"),
        ("path == name", "quote name"),
        ("path ~ ^a.*", "no regular expression"),
        ("path ~ 'a|b'", "no regular expression"),
        ("path ~ [^a]", "[!a]"),
        ("path ~ [z-a]", "is empty"),
        ("path ~ [[:digit:]]", "[0-9]"),
        ("path ~ [é]", "ASCII"),
        ("path ~ {a,b}{a,b}{a,b}{a,b}{a,b}", "30 comparisons"),
        ("comm ~ systemd-journald*", "at most 15 bytes"),
        ("a == 1 && a == 2", "contradict"),
        ("!(pid >= 0)", "contradict"),
        ("real > 2 && real < -1", "contradict"),
        ("comm == x && comm == y", "contradict"),
        ("path == x && path ~ y*", "contradict"),
        (&many, "30 comparisons"),
        (&deep, "32 deep"),
        (&explosive, "8192 states"),
    ] {
        let message = compiled(text).unwrap_err().to_string();
        assert!(message.contains(cause), "{text}: {message}");
    }
}
