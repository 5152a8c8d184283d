//! The exit codes.

use crate::analysis::Verdict;

#[derive(Clone, Copy)]
pub enum Exit {
    Passed = 0,
    Failed = 1,
    BadInput = 2,
    NoVerdict = 3,
}

impl From<Verdict> for Exit {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Pass => Self::Passed,
            Verdict::Fail => Self::Failed,
            Verdict::Inconclusive => Self::NoVerdict,
        }
    }
}

/// A command that was asked for no verdict has passed.
impl From<Option<Verdict>> for Exit {
    fn from(verdict: Option<Verdict>) -> Self {
        verdict.map_or(Self::Passed, Self::from)
    }
}
