//! The syntax of patterns, and the mistakes that would make one match nothing.

use tripline_common::filter::MAX_TESTS;

pub enum GlobToken {
    Star,
    Byte(u8),
    /// One character: these bytes, and what continues one of them in UTF-8.
    OneOf(Box<[bool; 256]>),
}

fn one_of(allowed: impl Fn(u8) -> bool) -> GlobToken {
    GlobToken::OneOf(Box::new(std::array::from_fn(|byte| allowed(byte as u8))))
}

/// Text to be matched as it is. A wildcard in it is far more often a slip than a name.
pub fn literal(text: &str) -> Result<Vec<GlobToken>, String> {
    let bytes = text.as_bytes();
    let is_class = |window: &[u8]| matches!(window, [b'[', b'!', _, _] | [b'[', _, b'-', _]);
    if text.contains(['*', '?']) || bytes.windows(4).any(is_class) || braces(text).is_some() {
        return Err(format!(
            "{text:?} is a pattern, which takes ~; there, a \\ before a wildcard makes it plain"
        ));
    }
    Ok(bytes.iter().map(|&byte| GlobToken::Byte(byte)).collect())
}

/// As in the kernel's `glob_match`, `*` crosses slashes, and a `[` that is never closed is itself.
pub fn pattern(text: &str) -> Result<Vec<GlobToken>, String> {
    let (mut tokens, mut pattern) = (Vec::new(), text.as_bytes());
    while let [first, rest @ ..] = pattern {
        let token;
        (token, pattern) = match (first, rest) {
            (b'*', [b'*', ..]) => {
                pattern = rest;
                continue;
            }
            (b'*', _) => (GlobToken::Star, rest),
            (b'?', _) => (one_of(|_| true), rest),
            (b'\\', [escaped, rest @ ..]) => (GlobToken::Byte(*escaped), rest),
            (b'[', _) if let Some((members, rest)) = class(rest) => (class_token(members)?, rest),
            (b'^', _) if tokens.is_empty() => return Err(not_a_glob(*first)),
            (b'$', []) | (b'|', _) => return Err(not_a_glob(*first)),
            _ => (GlobToken::Byte(*first), rest),
        };
        tokens.push(token);
    }
    Ok(tokens)
}

fn not_a_glob(byte: u8) -> String {
    format!(
        "~ takes a glob for the whole text, as in *.{{c,h}}, and no regular expression; \
         \\{} is that character",
        char::from(byte)
    )
}

/// Splits what follows a `[` at its `]`.
fn class(pattern: &[u8]) -> Option<(&[u8], &[u8])> {
    // A `]` that comes first is a member.
    let first = 1 + usize::from(pattern.starts_with(b"!"));
    let len = pattern.iter().skip(first).position(|&byte| byte == b']')? + first;
    Some((&pattern[..len], &pattern[len + 1..]))
}

fn class_token(class: &[u8]) -> Result<GlobToken, String> {
    let mut rest = match class {
        [b'^', _, ..] => return Err("write [!a] for any character but a, and not [^a]".into()),
        [b'[', b':', .., b':'] => return Err("write a class as a range, such as [0-9]".into()),
        _ if !class.is_ascii() => return Err("[ ] holds only ASCII; write {a,é}".into()),
        [b'!', members @ ..] | members => members,
    };
    let (inverted, mut ranges) = (rest.len() < class.len(), Vec::new());
    while let [low, b'-', high, more @ ..] | [low @ high, more @ ..] = rest {
        if low > high {
            return Err(format!("the range {}-{} is empty", char::from(*low), char::from(*high)));
        }
        ranges.push(*low..=*high);
        rest = more;
    }
    Ok(one_of(|byte| ranges.iter().any(|range| range.contains(&byte)) != inverted))
}

/// Where the first `{a,b}` to close has its braces and commas. Other braces are themselves.
fn braces(pattern: &str) -> Option<Vec<usize>> {
    let (mut open, mut rest) = (Vec::<Vec<usize>>::new(), pattern.as_bytes());
    while let [first, more @ ..] = rest {
        let at = pattern.len() - rest.len();
        rest = more;
        match first {
            b'\\' => rest = more.get(1..)?,
            b'[' if let Some((_, after)) = class(more) => rest = after,
            b'{' => open.push(vec![at]),
            b',' if let Some(marks) = open.last_mut() => marks.push(at),
            b'}' if let Some(marks @ [_, _, ..]) = open.pop().as_deref() => {
                return Some([marks, &[at]].concat());
            }
            _ => {}
        }
    }
    None
}

/// The patterns that one with braces stands for; `None` if no filter could hold so many.
pub fn alternatives(pattern: &str) -> Option<Vec<String>> {
    let (mut pending, mut plain) = (vec![pattern.to_owned()], Vec::new());
    // Nested braces give some patterns twice, so the work is bounded as well as the result.
    for _ in 0..MAX_TESTS * MAX_TESTS {
        let Some(pattern) = pending.pop() else { return Some(plain) };
        if let Some(marks) = braces(&pattern) {
            (marks.len() <= MAX_TESTS as usize + 1).then_some(())?;
            let (before, after) = (&pattern[..marks[0]], &pattern[marks[marks.len() - 1] + 1..]);
            let choices = marks.windows(2).rev().map(|pair| &pattern[pair[0] + 1..pair[1]]);
            pending.extend(choices.map(|choice| [before, choice, after].concat()));
        } else if !plain.contains(&pattern) {
            plain.push(pattern);
        }
        (plain.len().max(pending.len()) <= MAX_TESTS as usize).then_some(())?;
    }
    None
}
