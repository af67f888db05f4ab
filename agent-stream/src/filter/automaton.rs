//! Turns a pattern into a table that matches it with one look-up for each byte.

use std::collections::HashMap;

use tripline_common::filter::{MATCH, MISMATCH, Transitions};

use super::glob::GlobToken;

/// Each state takes 512 bytes.
pub const MAX_STATES: usize = 8192;
pub const START: u32 = 2;

/// How many tokens the text has matched, and whether the last may go on, as UTF-8 does.
type PatternPosition = (usize, bool);

/// The subset construction. A state is the sorted places in the pattern that the text has reached.
/// Returns `None` if the pattern needs too many states.
pub fn build(tokens: &[GlobToken]) -> Option<Vec<Transitions>> {
    let is_star = |&(at, _): &PatternPosition| matches!(tokens.get(at), Some(GlobToken::Star));
    // Whatever could match from before a star can match from the star too.
    let normalize = |mut places: Vec<PatternPosition>| {
        if let Some((star, _)) = places.iter().copied().filter(is_star).max() {
            places.retain(|&(at, _)| at > star);
            places.extend([(star, false), (star + 1, false)]);
        }
        places.sort_unstable();
        places.dedup();
        places
    };
    let is_end = |&(at, _): &PatternPosition| at == tokens.len();
    let mut rows = vec![[0; 256]; START as usize];
    let mut states = vec![normalize(vec![(0, false)])];
    let mut numbers = HashMap::from([(states[0].clone(), START as u16)]);
    while let Some(places) = states.get(rows.len() - START as usize).cloned() {
        if states.len() > MAX_STATES {
            return None;
        }
        rows.push(std::array::from_fn(|byte| {
            if byte == 0 {
                return if places.iter().any(is_end) { MATCH } else { MISMATCH } as u16;
            }
            // In UTF-8, the top bits 11 start a character of several bytes, and 10 continue it.
            let step = |&(at, goes_on): &PatternPosition| match tokens.get(at) {
                _ if goes_on && byte >> 6 == 0b10 => Some((at, true)),
                Some(GlobToken::Star) => Some((at, false)),
                Some(GlobToken::Byte(wanted)) if byte == usize::from(*wanted) => {
                    Some((at + 1, false))
                }
                Some(GlobToken::OneOf(allowed)) if allowed[byte] => {
                    Some((at + 1, byte >> 6 == 0b11))
                }
                _ => None,
            };
            let next = normalize(places.iter().filter_map(step).collect());
            match &next[..] {
                [] => MISMATCH as u16,
                [star, end] if is_star(star) && is_end(end) => MATCH as u16,
                _ => *numbers.entry(next).or_insert_with_key(|next| {
                    states.push(next.clone());
                    states.len() as u16 + 1
                }),
            }
        }));
    }
    Some(rows)
}
