//! Every pair of a comparison, for a notebook.

use super::pairing::Pair;
use super::parts::{self, Part};
use crate::analysis::samples::Measured;

pub struct PairTable<'a>(Vec<Part<'a>>);

impl<'a> PairTable<'a> {
    /// Runs that cannot be paired give an empty table.
    pub fn of(baselines: &'a [Measured], candidates: &'a [Measured]) -> Self {
        Self(parts::parts(baselines, candidates).unwrap_or_default().0)
    }

    /// Each pair with the numbers of its part and its repeat, both from 1.
    pub fn iter(&self) -> impl Iterator<Item = (usize, usize, Pair<'a>)> {
        self.0.iter().zip(1..).flat_map(|(runs, part)| {
            runs.pairings
                .iter()
                .zip(1..)
                .flat_map(move |(pairing, repeat)| {
                    pairing.pairs().map(move |pair| (part, repeat, pair))
                })
        })
    }
}
