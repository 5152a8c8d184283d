//! A value for each run of a comparison. Runs that had the same requests belong to one part of the
//! traffic.

use std::ops::Index;

use crate::analysis::verdict::{BySide, Side};

/// For each part and each side, a value for each run. No side of a part is empty.
#[derive(Clone, Debug)]
pub struct PerRun<T>(pub Vec<BySide<Vec<T>>>);

#[derive(Clone, Copy)]
pub struct RunIndex {
    pub part: usize,
    pub side: Side,
    pub repeat: usize,
}

impl<T> PerRun<T> {
    pub fn map<U>(&self, mut convert: impl FnMut(RunIndex, &T) -> U) -> PerRun<U> {
        let of_part = |(part, runs): (usize, &BySide<Vec<T>>)| {
            BySide::from_fn(|side| {
                let numbered = runs[side].iter().enumerate();
                numbered
                    .map(|(repeat, value)| convert(RunIndex { part, side, repeat }, value))
                    .collect()
            })
        };
        PerRun(self.0.iter().enumerate().map(of_part).collect())
    }

    pub fn of_side(&self, side: Side) -> impl Iterator<Item = &T> + Clone {
        self.0.iter().flat_map(move |runs| &runs[side])
    }

    /// A side's runs, of which some stand again where it has run a part less often than the other
    /// side. Both sides then have the same traffic.
    pub fn in_balance(&self, side: Side) -> impl Iterator<Item = &T> + Clone {
        self.0.iter().flat_map(move |runs| {
            let other_runs = if self.0.len() > 1 {
                runs[side.other()].len()
            } else {
                0
            };
            runs[side]
                .iter()
                .cycle()
                .take(runs[side].len().max(other_runs))
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        Side::BOTH.into_iter().flat_map(|side| self.of_side(side))
    }

    pub fn runs(&self) -> BySide<usize> {
        BySide::from_fn(|side| self.of_side(side).count())
    }

    /// How often both sides have run a part.
    pub fn repeats(&self, part: usize) -> usize {
        let runs = &self.0[part];
        runs.baseline.len().min(runs.candidate.len())
    }

    /// Whether each side has so many runs of a part that one odd run cannot move their median.
    pub fn has_steady_median(&self, part: usize) -> bool {
        self.repeats(part) >= 3
    }
}

impl<T> Index<RunIndex> for PerRun<T> {
    type Output = T;

    fn index(&self, run: RunIndex) -> &T {
        &self.0[run.part][run.side][run.repeat]
    }
}
