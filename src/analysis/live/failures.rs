//! The error rates of two recordings, and the clients that gave up.

use super::finding::Finding;
use super::matching::{critical_t, standard_error_of_sum};
use super::sides::Sides;
use crate::analysis::caveat::Caveat;
use crate::analysis::cell::{Basis, Cell};
use crate::analysis::criteria::Criteria;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{FALSE_ALARMS, FALSE_PASSES, MIN_PAIRS, SUSPECT_RISE};
use crate::analysis::sample::Category;
use crate::analysis::stats::permutation_test::BLOCKS;
use crate::analysis::stats::quantile::binomial_tail;
use crate::analysis::verdict::{BySide, Side};
use crate::trace::Outcome;

/// The mean of a figure over some requests, kept block by block for its standard error.
#[derive(Clone, Copy, Default)]
pub struct BlockMean {
    sums: [f64; BLOCKS],
    weights: [f64; BLOCKS],
}

impl BlockMean {
    /// The mean is the sum of all `amount`s over the sum of all `weight`s.
    pub fn add(&mut self, block: u8, amount: f64, weight: f64) {
        self.sums[usize::from(block)] += amount;
        self.weights[usize::from(block)] += weight;
    }

    pub fn weight(&self) -> f64 {
        self.weights.iter().sum()
    }

    fn sum(&self) -> f64 {
        self.sums.iter().sum()
    }

    pub fn mean(&self) -> Option<f64> {
        (self.weight() > 0.0).then(|| self.sum() / self.weight())
    }

    fn standard_error(&self) -> f64 {
        let mean = self.mean().unwrap_or(0.0);
        let excess = |block: usize| self.sums[block] - mean * self.weights[block];
        standard_error_of_sum(&std::array::from_fn(excess)) / self.weight().max(f64::MIN_POSITIVE)
    }
}

impl BySide<BlockMean> {
    pub fn rise(&self) -> Option<f64> {
        Some(self.candidate.mean()? - self.baseline.mean()?)
    }

    /// Chance adds more than this to the rise with the given probability.
    pub fn margin(&self, probability: f64) -> f64 {
        let errors = self.each(BlockMean::standard_error);
        critical_t(probability) * errors.baseline.hypot(errors.candidate)
    }

    /// For counts of rare events, the chance that `side` gets at least its number of them.
    fn chance(&self, side: Side) -> f64 {
        let (own, other) = (&self[side], &self[side.other()]);
        let expected = own.weight() / (own.weight() + other.weight());
        binomial_tail(
            own.sum() as usize,
            (own.sum() + other.sum()) as usize,
            expected,
        )
    }

    /// Whether `side` has more of some rare event. One outage causes many at once, so its worst
    /// block counts as its next worst.
    fn has_more(&self, side: Side, level: f64) -> bool {
        let mut without_outage = *self;
        let sums = &mut without_outage[side].sums;
        sums.sort_by(f64::total_cmp);
        sums[BLOCKS - 1] = sums[BLOCKS - 2];
        without_outage.chance(side) < level
    }
}

/// Whether a failure may be the doing of the request, or of too much load.
fn may_be_caused_by_traffic(category: &Category) -> bool {
    category.outcome == Some(Outcome::Timeout)
        || matches!(category.status, Some(400..500 | 503 | 504 | 529))
}

/// For each class, the shares of its requests that had some bad end.
#[derive(Clone, Copy, Default)]
struct Rates {
    failed: BySide<BlockMean>,
    failed_by_server: BySide<BlockMean>,
    given_up: BySide<BlockMean>,
}

pub struct ErrorRates {
    pub cells: Vec<Cell>,
    pub caveats: Vec<Caveat>,
    /// Whether some class has more failures of the kinds that no traffic causes.
    pub server_fails_more: bool,
}

pub fn judge(sides: &Sides, criteria: &Criteria) -> ErrorRates {
    let mut classes = vec![Rates::default(); sides.classes.len()];
    for side in Side::BOTH {
        for (request, label) in sides.compared(side) {
            let (rates, category) = (&mut classes[label.class], label.category);
            let count = |rate: &mut BySide<BlockMean>, holds: bool| {
                rate[side].add(request.block, holds.into(), 1.0);
            };
            count(&mut rates.given_up, category.cancelled_before_output);
            if category.scored {
                count(&mut rates.failed, category.failed);
                let is_servers = category.failed && !may_be_caused_by_traffic(category);
                count(&mut rates.failed_by_server, is_servers);
            }
        }
    }
    let level = FALSE_ALARMS * criteria.alarm_share() / (2 * classes.len()) as f64;
    let mut judged = ErrorRates {
        cells: Vec::new(),
        caveats: Vec::new(),
        server_fails_more: false,
    };
    for (class, rates) in sides.classes.iter().zip(&classes) {
        let failed = &rates.failed;
        let requests = failed.baseline.weight().min(failed.candidate.weight()) as usize;
        let values = Side::BOTH.map(|side| failed[side].mean());
        let tolerances = &criteria.tolerances;
        let mut cell = Cell::new(class, Metric::ErrorRate, None, values, requests, tolerances);
        let confirmed = |side| {
            (requests >= MIN_PAIRS && failed.has_more(side, level)).then_some(Basis::Binomial)
        };
        if let Some(rise) = failed.rise() {
            // No failure at all is no certainty that there are none.
            let margin = failed.margin(FALSE_PASSES).max(1.0 / requests as f64);
            cell.interval = Some([(rise - margin).max(-1.0), (rise + margin).min(1.0)]);
            let is_unlikely = failed.chance(Side::Candidate) < FALSE_ALARMS / classes.len() as f64;
            cell.suspect = requests >= MIN_PAIRS
                && (rise > cell.tolerance && is_unlikely || rise > cell.tolerance + SUSPECT_RISE);
        }
        cell.settle(confirmed(Side::Candidate), confirmed(Side::Baseline));
        judged.cells.push(cell);
        judged.server_fails_more |= rates.failed_by_server.has_more(Side::Candidate, level);

        // A client that gives up takes its long wait out of the latencies.
        let given_up = &rates.given_up;
        if given_up.rise() > Some(SUSPECT_RISE) && given_up.chance(Side::Candidate) < level {
            let finding = Finding::MoreGaveUp {
                class: class.clone(),
                shares: given_up.each(|rate| rate.mean().unwrap_or(0.0)),
            };
            judged.caveats.push(finding.detail().no_pass());
        }
    }
    judged
}
