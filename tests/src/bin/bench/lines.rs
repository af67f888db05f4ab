//! Reads lseek events back from any tool's text or JSON.

use std::io::BufRead;

use anyhow::Result;

pub struct Seek {
    /// The digits of the line's time: comparable within one tool's output.
    pub time: u64,
    pub offset: u64,
}

/// Calls `visit` for each event as soon as its line has arrived.
pub fn for_each_seek(mut input: impl BufRead, mut visit: impl FnMut(Seek)) -> Result<()> {
    let mut line = String::new();
    while input.read_line(&mut line)? > 0 {
        if let Some(seek) = parse(&line) {
            visit(seek);
        }
        line.clear();
    }
    Ok(())
}

fn parse(line: &str) -> Option<Seek> {
    let (before, after) = line.split_once("offset")?;
    let after = after.trim_start_matches(['"', ':', '=', ' ']);
    let (digits, radix) = after.strip_prefix("0x").map_or((after, 10), |hex| (hex, 16));
    let digits = digits.split(|c: char| !c.is_digit(radix)).next()?;
    // perf puts the task before the time, which is then the word with a point in it.
    let mut words = before.split([' ', ',']).filter(|word| word.contains(char::is_numeric));
    let time = if line.starts_with('{') || !before.contains('.') {
        words.next()?
    } else {
        words.find(|word| word.contains('.'))?
    };
    let time = time.chars().filter_map(|c| c.to_digit(10));
    Some(Seek {
        time: time.fold(0, |time: u64, digit| time.wrapping_mul(10).wrapping_add(digit.into())),
        offset: u64::from_str_radix(digits, radix).ok()?,
    })
}
