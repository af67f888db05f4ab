//! Sizes and durations, as the command line and a configuration file spell them.

use std::time::Duration;

const LEAST_SIZE: u64 = 4 << 10;
/// A larger bare number was more likely meant as bytes.
const MAX_BARE_PAGES: u64 = 1 << 16;
const MAX_SIZE: u64 = 1 << 40;
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Parses a size in bytes. `8m`, `8MB` and `8 MiB` are all 8 × 2²⁰, as in perf. A small bare number
/// is refused, since nobody means a buffer of 64 bytes.
pub fn size(text: &str) -> Result<u64, String> {
    match text.trim().parse::<f64>() {
        Ok(number) if number > 0.0 && number <= 4096.0 => {
            Err(format!("give a unit: {number}K or {number}M"))
        }
        _ => match size_with_bare_unit(text, 1)? {
            ..LEAST_SIZE => Err("that would hold next to nothing: a size is at least 4K".into()),
            bytes => Ok(bytes),
        },
    }
}

/// Parses a ring's size, where a bare number counts pages. It is rounded up to a power of two of
/// pages, which `perf_mmap` requires.
pub fn ring_size(text: &str) -> Result<u64, String> {
    let page = rustix::param::page_size() as u64;
    if text.trim().parse().is_ok_and(|pages: u64| pages > MAX_BARE_PAGES) {
        return Err("a bare number counts pages; for so large a one give a unit, as in 8M".into());
    }
    Ok(size_with_bare_unit(text, page)?.max(page).next_power_of_two())
}

fn size_with_bare_unit(text: &str, bare: u64) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit {
        "" => bare,
        "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        "t" | "tb" | "tib" => 1 << 40,
        _ => return Err("a size's unit is B, K, M, G or T, as in 64K or 8MiB".into()),
    };
    let number: f64 = number.trim().parse().map_err(|_| "expected a size, such as 64K or 8MiB")?;
    if number.fract() != 0.0 && (unit == 1 || text.ends_with(|c: char| c.is_ascii_digit())) {
        return Err("a fraction needs a unit of K, M or G, as in 1.5M".into());
    }
    match (number * unit as f64) as u64 {
        bytes @ 1..=MAX_SIZE => Ok(bytes),
        _ => Err("a size is more than 0 and at most 1T".into()),
    }
}

/// Parses `500ms`, `1.5s` or `2m 30s`. A bare number is refused, since perf reads some as seconds
/// and some as milliseconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    // humantime reads `5M` as months, and `1 30s` as 130 seconds.
    let words = Vec::from_iter(text.split_whitespace());
    let digit = |c: char| c.is_ascii_digit();
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err("M could mean several things: write m for minutes, ms, or months".into());
    } else if words.windows(2).any(|pair| pair[0].ends_with(digit) && pair[1].starts_with(digit)) {
        return Err("each number needs its unit, as in 1m 30s".into());
    } else if text.contains(',') {
        return Err("a comma could mean several things: write 1.5s, 1500ms or 1m 30s".into());
    }
    let zero = if text.starts_with('.') { "0" } else { "" };
    match humantime::parse_duration(&format!("{zero}{}", text.to_ascii_lowercase())) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err("a duration is at most 100 years".into()),
        Err(_) if text.parse::<f64>().is_ok_and(|number| number > 0.0) => {
            Err(format!("give a unit: {text}s or {text}ms"))
        }
        Err(error) => Err(format!("{error}; a duration looks like 500ms or 10s")),
    }
}

/// Parses a time to run. Other tools read 0 as "for ever", and here it would capture nothing.
pub fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|it| !it.is_zero()).ok_or("it must be longer than 0".into())
}

/// Parses a unit's name. As for `systemctl`, a bare name is a service's.
pub fn unit(text: &str) -> Result<String, String> {
    const KINDS: [&str; 6] = [".service", ".scope", ".slice", ".socket", ".mount", ".swap"];
    const MAX_LEN: usize = tripline_common::settings::CGROUP_NAME_LEN - 1;
    let text = text.trim();
    let suffix = if KINDS.iter().any(|kind| text.ends_with(kind)) { "" } else { KINDS[0] };
    if text.is_empty() || !text.chars().all(|c| c.is_ascii_alphanumeric() || r":-_.\@".contains(c))
    {
        Err("expected a unit's name, such as nginx.service".into())
    } else if text.len() + suffix.len() > MAX_LEN {
        Err(format!("a unit's name has at most {MAX_LEN} characters"))
    } else {
        Ok(format!("{text}{suffix}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_ring_is_a_power_of_two_of_pages() {
        let page = rustix::param::page_size() as u64;
        assert_eq!(["3", "1b", "1.5M"].map(ring_size), [Ok(4 * page), Ok(page), Ok(2 << 20)]);
    }

    #[test]
    fn nonsense_and_ambiguity_are_refused() {
        for bad in
            ["", "0", "-1M", "8x", "M", "1e3", "2000G", "64", "5000.5", "1.5b", "1,5M", "1 0M"]
        {
            assert!(size(bad).is_err(), "{bad}");
        }
        for bad in ["5M", "1h 5M", "5 M", "1 30s", "1m30", "1,5s", "-1s", "1:30"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
        assert!(positive_duration("0").is_err() && ring_size("1.5").is_err());
        assert!(size("64B").is_err() && ring_size("8388608").is_err());
        assert_eq!(size("1T"), Ok(1 << 40));
        for (text, ms) in [("10S", 10_000), ("500 MS", 500), ("1H", 3_600_000), (".5s", 500)] {
            assert_eq!(duration(text), Ok(Duration::from_millis(ms)));
        }
        assert_eq!(duration("1h 5m"), Ok(Duration::from_secs(3900)));
        assert_eq!(duration("10"), Err("give a unit: 10s or 10ms".into()));
        assert_eq!(duration(" 1.5s\r\n"), Ok(Duration::from_millis(1500)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_spelling_is_the_same_size(count in 1..9999u64, unit in " ?[mM](B|b|iB)?\r?") {
            prop_assert_eq!(size(&format!("{count}{unit}")), Ok(count << 20));
        }

        #[test]
        fn any_text_is_a_bounded_value_or_an_error(text in "[0-9]{0,24}[ .a-zé-]{0,4}") {
            prop_assert!(ring_size(&text).unwrap_or(1) <= MAX_SIZE);
            prop_assert!(duration(&text).unwrap_or_default() <= MAX_DURATION);
        }
    }
}
