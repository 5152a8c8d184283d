//! The three answers, and the two sides that they are about.

use std::ops::{Index, IndexMut};

use crate::keyword::keywords;

keywords! {
    Verdict, "verdict" {
        Pass = "pass",
        Fail = "fail",
        Inconclusive = "inconclusive",
    }
}

keywords! {
    Side, "side" {
        Baseline = "baseline",
        Candidate = "candidate",
    }
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Baseline, Self::Candidate];

    pub fn other(self) -> Self {
        match self {
            Self::Baseline => Self::Candidate,
            Self::Candidate => Self::Baseline,
        }
    }
}

/// One value for each side of a comparison.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BySide<T> {
    pub baseline: T,
    pub candidate: T,
}

impl<T> BySide<T> {
    pub fn from_fn(mut value_of: impl FnMut(Side) -> T) -> Self {
        Self {
            baseline: value_of(Side::Baseline),
            candidate: value_of(Side::Candidate),
        }
    }

    pub(super) fn each<U>(&self, mut convert: impl FnMut(&T) -> U) -> BySide<U> {
        BySide::from_fn(|side| convert(&self[side]))
    }
}

impl<T> Index<Side> for BySide<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        match side {
            Side::Baseline => &self.baseline,
            Side::Candidate => &self.candidate,
        }
    }
}

impl<T> IndexMut<Side> for BySide<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        match side {
            Side::Baseline => &mut self.baseline,
            Side::Candidate => &mut self.candidate,
        }
    }
}
