//! `--time START,STOP`.

use std::ops::RangeInclusive;
use std::str::FromStr;

use jiff::Timestamp;

use crate::options::values;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    /// A time on the clock of the records.
    Stamp(u64),
    AfterFirst(u64),
    Unix(i128),
}

/// Both ends are included, and either may be open.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimeRange(Option<Moment>, Option<Moment>);

/// The time of a stream's first record, and what makes it Unix time.
#[derive(Clone, Copy)]
pub struct StreamStart {
    pub ts: u64,
    pub wall_offset: i64,
}

impl FromStr for TimeRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (start, stop) = text.split_once(',').ok_or("expected START,STOP or START, or ,STOP")?;
        match (moment(start.trim())?, moment(stop.trim())?) {
            (Some(Moment::Stamp(a)), Some(Moment::Stamp(b)))
            | (Some(Moment::AfterFirst(a)), Some(Moment::AfterFirst(b)))
                if a > b => {}
            (Some(Moment::Unix(a)), Some(Moment::Unix(b))) if a > b => {}
            (start, stop) => return Ok(Self(start, stop)),
        }
        Err("it stops before it starts".into())
    }
}

fn moment(text: &str) -> Result<Option<Moment>, String> {
    Ok(Some(if text.is_empty() {
        return Ok(None);
    } else if let Some(duration) = text.strip_prefix('+') {
        Moment::AfterFirst(values::duration(duration)?.as_nanos() as u64)
    } else if text.contains(':') {
        let time = text.parse::<Timestamp>();
        let hint = "a date needs its zone, as in 2027-01-02T06:51:07Z";
        Moment::Unix(time.map_err(|error| format!("{error}; {hint}"))?.as_nanosecond())
    } else {
        let stamp =
            text.strip_suffix("ns").map_or_else(|| seconds(text), |digits| digits.parse().ok());
        Moment::Stamp(stamp.ok_or(
            "a time is seconds (489.8037), nanoseconds (489803700123ns), \
             a time after the first event (+2s) or a date (2027-01-02T06:51:07Z)",
        )?)
    }))
}

/// Parses without a float, which would round. More than ten digits lack the unit `ns`.
fn seconds(text: &str) -> Option<u64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    (whole.len() <= 10 && fraction.len() <= 9).then_some(())?;
    format!("{whole}{fraction:0<9}").parse().ok()
}

impl TimeRange {
    pub fn needs_wall_clock(&self) -> bool {
        [self.0, self.1].iter().any(|moment| matches!(moment, Some(Moment::Unix(_))))
    }

    /// `None` when it depends on an origin that is not known yet.
    pub fn resolve(&self, origin: Option<StreamStart>) -> Option<RangeInclusive<u64>> {
        let stamp = |moment, open: u64| match moment {
            None => Some(open),
            Some(Moment::Stamp(ts)) => Some(ts),
            Some(Moment::AfterFirst(elapsed)) => Some(origin?.ts.saturating_add(elapsed)),
            Some(Moment::Unix(time)) => {
                Some((time - i128::from(origin?.wall_offset)).clamp(0, u64::MAX.into()) as u64)
            }
        };
        Some(stamp(self.0, 0)?..=stamp(self.1, u64::MAX)?)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tripline_stream::recording::Seconds;

    use super::*;

    fn resolve(text: &str) -> Result<RangeInclusive<u64>, String> {
        let origin = StreamStart { ts: 1000, wall_offset: 1_000_000_000 };
        Ok(text.parse::<TimeRange>()?.resolve(Some(origin)).unwrap())
    }

    #[test]
    fn each_spelling_gives_its_moment() {
        assert_eq!(resolve("1.5, 2"), Ok(1_500_000_000..=2_000_000_000));
        assert_eq!(resolve("7ns,+1us"), Ok(7..=2000));
        assert_eq!(resolve("1970-01-01T01:00:01.25+01:00,"), Ok(250_000_000..=u64::MAX));
        for bad in ["5", "2,1", "489803700123,", "+2,", "06:51:07,", "-1,", "1.2.3,"] {
            assert!(resolve(bad).is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_printed_time_reads_back_exactly(ts in 0..10u64.pow(19)) {
            prop_assert_eq!(resolve(&format!(",{}", Seconds(ts))), Ok(0..=ts));
        }
    }
}
