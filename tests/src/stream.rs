//! Tripline's JSON Lines, and the promises that every trace must keep.

use serde_json::Value;

pub struct Stream {
    pub lines: Vec<Value>,
}

impl Stream {
    /// Parses any JSON Lines.
    #[track_caller]
    pub fn parse(text: &str) -> Self {
        let parse = |line| {
            serde_json::from_str(line).unwrap_or_else(|error| panic!("{error} in the line {line}"))
        };
        Self { lines: text.lines().map(parse).collect() }
    }

    /// Parses a whole trace and asserts its order and its counts.
    #[track_caller]
    pub fn checked(text: &str) -> Self {
        let stream = Self::parse(text);
        assert!(stream.lines.first().is_some_and(|line| line["type"] == "start"), "no start line");
        stream.assert_ordered();
        stream.assert_balanced();
        stream
    }

    /// The lines of one `type`: `event`, `lost`, `span`, `count`...
    pub fn of_type(&self, kind: &str) -> Vec<&Value> {
        self.lines.iter().filter(|line| line["type"] == kind).collect()
    }

    pub fn events(&self, name: &str) -> Vec<&Value> {
        self.about("event", name)
    }

    /// The `lost` lines of one event.
    pub fn gaps(&self, name: &str) -> Vec<&Value> {
        self.about("lost", name)
    }

    fn about(&self, kind: &str, name: &str) -> Vec<&Value> {
        self.lines.iter().filter(|line| line["type"] == kind && line["event"] == name).collect()
    }

    /// An integer field of each of the named events.
    #[track_caller]
    pub fn integers(&self, name: &str, field: &str) -> Vec<i64> {
        let integer = |event: &Value| {
            event["fields"][field].as_i64().unwrap_or_else(|| panic!("no {field} in {event}"))
        };
        self.events(name).into_iter().map(integer).collect()
    }

    #[track_caller]
    pub fn summary(&self) -> &Value {
        let last = self.lines.last().filter(|line| line["type"] == "summary");
        last.expect("the stream ends with a summary")
    }

    /// The summary's entry for one event: `hits`, `filtered`, `emitted`, `lost` and `skipped`.
    #[track_caller]
    pub fn counts(&self, name: &str) -> &Value {
        let summary = self.summary();
        summary["events"].get(name).unwrap_or_else(|| panic!("no {name} in {summary}"))
    }

    /// The hits of one event that the summary counts as lost, for all causes. Some gaps have no
    /// count, so zero proves nothing: see [`Self::assert_nothing_lost`].
    #[track_caller]
    pub fn lost(&self, name: &str) -> u64 {
        let causes = self.counts(name)["lost"].as_object().expect("`lost` is an object");
        causes.values().map(count).sum()
    }

    /// Asserts that no hit of the event was lost. A gap that nobody counted is not taken for none.
    #[track_caller]
    pub fn assert_nothing_lost(&self, name: &str) {
        let uncounted = self.gaps(name).into_iter().find(|gap| !gap["count"].is_u64());
        assert_eq!((self.lost(name), uncounted), (0, None), "{}", self.counts(name));
    }

    /// Asserts that time never runs backwards and that nothing is marked late.
    #[track_caller]
    pub fn assert_ordered(&self) {
        let timed: Vec<_> = self.lines.iter().filter(|line| line["ts"].is_u64()).collect();
        for pair in timed.windows(2) {
            let (earlier, later) = (pair[0], pair[1]);
            assert!(count(&earlier["ts"]) <= count(&later["ts"]), "disorder:\n{earlier}\n{later}");
        }
        assert_eq!(self.summary()["late"], 0, "some events were late");
    }

    /// Asserts that each event's counts add up, and agree with the lines of the stream.
    #[track_caller]
    pub fn assert_balanced(&self) {
        for (name, counts) in self.summary()["events"].as_object().expect("`events` is an object") {
            let (emitted, lost) = (count(&counts["emitted"]), self.lost(name));
            let accounted = count(&counts["filtered"]) + emitted + lost;
            assert_eq!(count(&counts["hits"]), accounted, "{name} does not balance: {counts}");
            assert_eq!(self.events(name).len() as u64, emitted, "{name}'s lines against {counts}");
            assert!(lost == 0 || !self.of_type("lost").is_empty(), "no gap is marked: {counts}");
        }
    }
}

#[track_caller]
fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count"))
}
