//! Finds out whether a filter's tests contradict each other, as in `fd == 1 && fd == 2`.
//!
//! The tests of one value cut its range into at most 61 classes, so what a test allows is a set of
//! bits. A way through the tests is possible if it leaves each value some class.

use tripline_common::filter::{ACCEPT, MATCH, REJECT, Test, kind};

use super::compiled::Filter;

/// The ways through 30 tests are too many to try for each of a thousand events.
const MAX_STEPS: u32 = 4096;

/// It errs towards `true`. `literals` has the start state and text of each `==` and `!=` on text.
pub fn can_accept(filter: &Filter, literals: &[(u32, &str)]) -> bool {
    let tests = &filter.tests;
    let value = |test: &Test| (test.kind, test.offset, test.other, test.mask);
    let outcomes = |test: &Test| {
        let peers = || tests.iter().filter(|peer| value(peer) == value(test));
        let literal = |peer: &Test| literals.iter().find(|(start, _)| *start == peer.start_state);
        let (holds, is_exact): (Vec<_>, _) = match test.kind {
            kind::RANGE => {
                // Each class starts at a range's start, or just past its end. Setting the bits
                // outside the mask makes the increment carry into the masked value.
                let past =
                    |peer: &Test| (peer.low.wrapping_add(peer.span) | !peer.mask).wrapping_add(1);
                let within =
                    |bits: u64| (bits & test.mask).wrapping_sub(test.low) & test.mask <= test.span;
                (peers().flat_map(|peer| [peer.low, past(peer)]).map(within).collect(), true)
            }
            kind::LESS => (Vec::new(), false),
            _ => {
                let texts = peers().filter_map(literal);
                let holds = texts.map(|(_, text)| matches(filter, test.start_state, text));
                (holds.collect(), false)
            }
        };
        let bits = |wanted| {
            holds.iter().fold(0u64, |bits, &outcome| bits << 1 | u64::from(outcome == wanted))
        };
        // Any other text differs from each literal, and may or may not match a pattern.
        let other = if is_exact { 0 } else { 1 << 63 };
        let may_hold = test.kind == kind::LESS || literal(test).is_none();
        Outcomes {
            value: tests.iter().position(|peer| value(peer) == value(test)).unwrap_or_default(),
            branches: [
                (test.if_true, bits(true) | if may_hold { other } else { 0 }),
                (test.if_false, bits(false) | other),
            ],
        }
    };
    let outcomes = Vec::from_iter(tests.iter().map(outcomes));
    tests.is_empty() || search(&outcomes, 1, &mut vec![u64::MAX; tests.len()], &mut { MAX_STEPS })
}

struct Outcomes {
    /// The first test of the same value.
    value: usize,
    /// The next step, and the classes that lead there.
    branches: [(u32, u64); 2],
}

fn search(tests: &[Outcomes], step: u32, classes: &mut [u64], steps_left: &mut u32) -> bool {
    if step == ACCEPT || step == REJECT || *steps_left == 0 {
        return step == ACCEPT || *steps_left == 0;
    }
    *steps_left -= 1;
    let Outcomes { value, branches } = tests[step.trailing_zeros() as usize];
    let before = classes[value];
    let found = branches.iter().any(|&(next, allowed)| {
        classes[value] = before & allowed;
        classes[value] != 0 && search(tests, next, classes, steps_left)
    });
    classes[value] = before;
    found
}

fn matches(filter: &Filter, start: u32, text: &str) -> bool {
    let step = |state: u32, byte: u8| match state {
        ..=MATCH => state,
        _ => filter.transitions[state as usize][usize::from(byte)].into(),
    };
    text.bytes().chain([0]).fold(start, step) == MATCH
}
