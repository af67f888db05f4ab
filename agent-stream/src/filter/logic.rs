//! A filter as a tree of tests, and the order in which they run.

use tripline_common::filter::Test;

pub enum Logic {
    Test(Test),
    Not(Box<Logic>),
    All(Vec<Logic>),
    Any(Vec<Logic>),
}

impl Logic {
    pub fn not(self) -> Self {
        Self::Not(Box::new(self))
    }

    pub fn tests(&self) -> usize {
        match self {
            Self::Test(_) => 1,
            Self::Not(inner) => inner.tests(),
            Self::All(parts) | Self::Any(parts) => parts.iter().map(Self::tests).sum(),
        }
    }

    /// Appends the tests. `if_true` and `if_false` are the steps that follow this subtree, each as
    /// a mask with the bit of the next test, or of a verdict.
    pub fn lay_out(&self, if_true: u32, if_false: u32, tests: &mut Vec<Test>) {
        match self {
            Self::Test(test) => tests.push(Test { if_true, if_false, ..*test }),
            Self::Not(inner) => inner.lay_out(if_false, if_true, tests),
            Self::All(parts) | Self::Any(parts) => {
                for (part, number) in parts.iter().zip(1..) {
                    let next = 1 << (tests.len() + part.tests());
                    match self {
                        _ if number == parts.len() => part.lay_out(if_true, if_false, tests),
                        Self::All(_) => part.lay_out(next, if_false, tests),
                        _ => part.lay_out(if_true, next, tests),
                    }
                }
            }
        }
    }
}
