//! The text of a `--span`.

use std::str::FromStr;

use super::Error;
use crate::model::synthetic::Synthetic;

#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    /// The text as it was typed, without surrounding space.
    pub text: String,
    pub form: Form,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Form {
    /// `START(KEY)..END(KEY)`
    Between(SpecEnd, SpecEnd),
    /// `syscalls:openat`, `irq:*`: the two tracepoints' names are this one's with a mark added.
    Stem { system: String, stem: String },
    /// A function's probe, whose return ends the span.
    Call,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SpecEnd {
    pub event: String,
    /// With no keys, hits are paired by their thread.
    pub keys: Vec<String>,
}

/// What comes before and after a stem in the names of an entry and of its exit.
pub fn marks(system: &str) -> [(&'static str, &'static str); 2] {
    match system {
        "syscalls" => [("sys_enter_", ""), ("sys_exit_", "")],
        "raw_syscalls" => [("", "_enter"), ("", "_exit")],
        _ => [("", "_entry"), ("", "_exit")],
    }
}

impl FromStr for Spec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        // A probe's path may hold `../`.
        let dots = text.match_indices("..").find(|(at, _)| !text[at + 2..].starts_with('/'));
        let form = match (dots, text.split_once(':')) {
            (Some((at, _)), _) => match (end(&text[..at]), end(&text[at + 2..])) {
                (Some(start), Some(end)) if start.keys.len().max(1) == end.keys.len().max(1) => {
                    Form::Between(start, end)
                }
                (Some(_), Some(_)) => return Err(Error::KeyCount),
                _ => return Err(Error::Syntax),
            },
            (None, Some(("uprobe" | "kprobe", _))) => Form::Call,
            (None, Some((system, name))) if !name.is_empty() && !name.contains([':', '(']) => {
                let marked = |(before, after)| name.strip_prefix(before)?.strip_suffix(after);
                let stem = marks(system).into_iter().find_map(marked).unwrap_or(name);
                Form::Stem { system: system.into(), stem: stem.into() }
            }
            _ => return Err(Error::Syntax),
        };
        Ok(Self { text: text.into(), form })
    }
}

fn end(text: &str) -> Option<SpecEnd> {
    let (event, keys) = match text.trim().strip_suffix(')') {
        Some(open) => {
            let (event, keys) = open.rsplit_once('(')?;
            (event.trim(), keys.split(',').map(|key| key.trim().to_owned()).collect())
        }
        None => (text.trim(), Vec::new()),
    };
    let is_whole = !event.is_empty() && !keys.iter().any(String::is_empty);
    is_whole.then(|| SpecEnd { event: event.into(), keys })
}

impl Spec {
    /// Whether it is one of those that Tripline makes its own events for.
    pub fn is_synthetic(&self) -> bool {
        matches!(self.form, Form::Stem { .. }) && Synthetic::named(&self.events()[0]).is_some()
    }

    /// What a live capture must trace, as `-e` spells it, except for a [`Form::Call`]'s return.
    pub fn events(&self) -> Vec<String> {
        match &self.form {
            Form::Between(start, end) => vec![start.event.clone(), end.event.clone()],
            Form::Stem { system, stem } => marks(system)
                .map(|(before, after)| format!("{system}:{before}{stem}{after}"))
                .into(),
            Form::Call => vec![self.text.clone()],
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn events(text: &str) -> Vec<String> {
        text.parse::<Spec>().unwrap().events()
    }

    #[test]
    fn a_stem_names_an_entry_and_an_exit() {
        let calls = ["syscalls:sys_enter_open*", "syscalls:sys_exit_open*"];
        assert_eq!(events("syscalls:open*"), calls);
        assert_eq!(events("syscalls:sys_enter_open*"), calls);
        assert_eq!(events("irq:softirq"), ["irq:softirq_entry", "irq:softirq_exit"]);
        assert_eq!(events("uprobe:../app:f"), ["uprobe:../app:f"]);
    }

    #[test]
    fn half_a_span_is_refused() {
        for bad in ["", "openat", "a:b(x)", "a:b(x)..", "a:b()..a:c(x)", "a:b(x,y)..a:c(x)"] {
            assert!(bad.parse::<Spec>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn both_ends_are_read_back(
            names in ["[a-z]{1,4}:(\\.\\./)?[a-z]{1,4}", "[a-z]{1,4}:[a-z]\\.[a-z]"],
            keys in prop::collection::vec("(task\\.)?[a-z_]{1,5}", 1..4),
            gap in "[ \r]?",
        ) {
            let ([start, end], list) = (&names, keys.join(&format!(",{gap}")));
            let spec: Spec = format!("{start}({list}){gap}..{gap}{end}{gap}({list}){gap}").parse().unwrap();
            let [start, end] = names.map(|event| SpecEnd { event, keys: keys.clone() });
            prop_assert_eq!(spec.form, Form::Between(start, end));
        }

        #[test]
        fn any_text_is_a_span_or_an_error(text in "[aé:.(),/ *]{0,12}") {
            prop_assert!(text.parse::<Spec>().map_or(true, |it| !it.events().is_empty()));
        }
    }
}
