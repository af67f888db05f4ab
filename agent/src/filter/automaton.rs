//! Turns a string or a glob into a table that matches it with one look-up for each byte.

use std::collections::HashMap;

use tripline_common::filter::{MATCH, MISMATCH, Transitions};

/// Each takes 512 bytes.
pub const MAX_STATES: usize = 8192;
pub const START: u32 = 2;

enum Token {
    Star,
    OneOf(Box<[bool; 256]>),
}

fn one_of(allowed: impl Fn(u8) -> bool) -> Token {
    Token::OneOf(Box::new(std::array::from_fn(|byte| allowed(byte as u8))))
}

/// `None` if it needs too many states.
pub fn literal(text: &[u8]) -> Option<Vec<Transitions>> {
    build(&text.iter().map(|&wanted| one_of(|byte| byte == wanted)).collect::<Vec<_>>())
}

/// As in the kernel: `*` crosses slashes, and a `[` that is never closed is itself.
pub fn glob(mut pattern: &[u8]) -> Option<Vec<Transitions>> {
    let mut tokens = Vec::new();
    while let [first, rest @ ..] = pattern {
        let token;
        (token, pattern) = match (first, rest) {
            (b'*', [b'*', ..]) => {
                pattern = rest;
                continue;
            }
            (b'*', _) => (Token::Star, rest),
            (b'?', _) => (one_of(|_| true), rest),
            (b'\\', [escaped, rest @ ..]) => (one_of(|byte| byte == *escaped), rest),
            (b'[', _) if let Some(class) = class(rest) => class,
            _ => (one_of(|byte| byte == *first), rest),
        };
        tokens.push(token);
    }
    build(&tokens)
}

/// Parses what follows a `[`.
fn class(pattern: &[u8]) -> Option<(Token, &[u8])> {
    let members = pattern.strip_prefix(b"!").unwrap_or(pattern);
    let inverted = members.len() < pattern.len();
    // A `]` that comes first is a member.
    let len = members.iter().skip(1).position(|&byte| byte == b']')? + 1;
    let contains = |byte| {
        let mut rest = &members[..len];
        while let [low, b'-', high, more @ ..] | [low @ high, more @ ..] = rest {
            if (*low..=*high).contains(&byte) {
                return true;
            }
            rest = more;
        }
        false
    };
    Some((one_of(|byte| contains(byte) != inverted), &members[len + 1..]))
}

/// The subset construction. A state is the sorted places in the pattern that the text has reached.
fn build(tokens: &[Token]) -> Option<Vec<Transitions>> {
    let is_star = |place: usize| matches!(tokens.get(place), Some(Token::Star));
    // Whatever could match from before a star can match from the star too.
    let settle = |mut places: Vec<usize>| {
        if let Some(star) = places.iter().rposition(|&place| is_star(place)) {
            places.drain(..star);
            places.insert(1, places[0] + 1);
        }
        places.dedup();
        places
    };
    let mut rows = vec![[0; 256]; START as usize];
    let mut states = vec![settle(vec![0])];
    let mut numbers = HashMap::from([(states[0].clone(), START as u16)]);
    while let Some(places) = states.get(rows.len() - START as usize).cloned() {
        if states.len() > MAX_STATES {
            return None;
        }
        rows.push(std::array::from_fn(|byte| {
            if byte == 0 {
                return if places.contains(&tokens.len()) { MATCH } else { MISMATCH } as u16;
            }
            let step = |&place: &usize| match tokens.get(place)? {
                Token::Star => Some(place),
                Token::OneOf(allowed) => allowed[byte].then_some(place + 1),
            };
            let next = settle(places.iter().filter_map(step).collect());
            match next[..] {
                [] => MISMATCH as u16,
                [star, end] if is_star(star) && end == tokens.len() => MATCH as u16,
                _ => *numbers.entry(next).or_insert_with_key(|next| {
                    states.push(next.clone());
                    states.len() as u16 + 1
                }),
            }
        }));
    }
    Some(rows)
}
