//! The cells of a diff, one for each class, metric and quantile, and the rule for one pair of runs.

use serde::{Deserialize, Serialize};

use super::error_rate;
use super::interval::{self, Ranked};
use super::metric::Metric;
use super::pairing::{Pair, Pairing};
use super::quantile::well_sampled_from;
use super::stalls;
use super::swap_test::{self, Votes};
use super::tolerance::Tolerance;
use crate::trace::{Name, words};
use crate::units::{change, latency, percent};

pub const QUANTILES: [f64; 3] = [0.5, 0.95, 0.99];
/// A class with fewer pairs has not even a well-sampled median, and is not tested.
pub const MIN_PAIRS: usize = 20;
/// A brief fault lies in too few blocks for the swap test. A well-sampled cell this many times slower
/// is flagged without it.
const GUARD: f64 = 2.0;
/// One chance pause hits every request in flight, so for stalls the guard also wants this much.
const STALL_GUARD_MS: f64 = 1000.0;
/// An under-sampled cell this many times slower keeps the whole from passing, if 2% of its requests are
/// so slow, or if two are extremely so.
const OUTLIER: f64 = 2.0;
const EXTREME: f64 = 5.0;
/// So does an unconfirmed excess of this many tolerances in a well-sampled cell.
const LARGE_EXCESS: f64 = 5.0;

words! {
    Status, "status" {
        Regressed = "regressed",
        Unknown = "unknown",
        Improved = "improved",
        Unchanged = "unchanged",
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Cell {
    pub class: Name,
    pub metric: Metric,
    pub quantile: Option<f64>,
    pub baseline_ms: Option<f64>,
    pub candidate_ms: Option<f64>,
    pub baseline_rate: Option<f64>,
    pub candidate_rate: Option<f64>,
    pub status: Status,
    /// Candidate over baseline; null for the error rate.
    pub ratio: Option<f64>,
    /// A 95% interval of the ratio; for the error rate, of the difference.
    pub interval: Option<[f64; 2]>,
    pub tolerance: f64,
    /// About the smallest worsening that this cell could have confirmed, in the tolerance's terms.
    pub detectable: Option<f64>,
    pub requests: usize,
    /// Set if the cell is under-sampled: how many requests its class needs in all.
    pub requests_needed: Option<usize>,
    pub reason: &'static str,
    /// Unconfirmed, and yet too bad to let the whole pass.
    #[serde(skip)]
    pub suspect: bool,
    /// For the error rate: the requests that failed only on the baseline, and only on the candidate.
    #[serde(skip)]
    pub one_sided_failures: [usize; 2],
}

impl Cell {
    /// A cell that has not been judged.
    pub fn new(
        class: &Name,
        metric: Metric,
        quantile: Option<f64>,
        values: [Option<f64>; 2],
        requests: usize,
        tolerances: &[Tolerance],
    ) -> Self {
        let ([baseline_ms, candidate_ms], [baseline_rate, candidate_rate]) =
            if metric == Metric::ErrorRate { ([None; 2], values) } else { (values, [None; 2]) };
        let needed = quantile.map_or(MIN_PAIRS, well_sampled_from);
        Self {
            class: class.clone(),
            metric,
            quantile,
            baseline_ms,
            candidate_ms,
            baseline_rate,
            candidate_rate,
            status: Status::Unknown,
            ratio: baseline_ms
                .zip(candidate_ms)
                .map(|(baseline, candidate)| interval::ratio(baseline, candidate)),
            interval: None,
            tolerance: Tolerance::of(tolerances, class, metric),
            detectable: None,
            requests,
            requests_needed: (requests < needed).then_some(needed),
            reason: "no verdict",
            suspect: false,
            one_sided_failures: [0; 2],
        }
    }

    pub fn values(&self) -> [Option<f64>; 2] {
        [self.baseline_ms.or(self.baseline_rate), self.candidate_ms.or(self.candidate_rate)]
    }

    /// `TTFT p95`, or `error rate`.
    pub fn name(&self) -> String {
        self.quantile
            .map_or(self.metric.label().into(), |q| format!("{} p{}", self.metric.label(), q * 100.0))
    }

    pub fn shown_values(&self) -> [String; 2] {
        let show = if self.metric == Metric::ErrorRate { percent } else { latency };
        self.values().map(|value| value.map_or("–".into(), show))
    }

    pub fn describe(&self) -> String {
        let [baseline, candidate] = self.shown_values();
        format!(
            "{} {baseline} → {candidate}{}",
            self.name(),
            self.ratio.map(|ratio| format!(" ({})", change(ratio))).unwrap_or_default()
        )
    }

    /// Whether `slow` is over `fast` by more than `tolerance` and more than the floor.
    pub fn exceeds(&self, fast: f64, slow: f64, tolerance: f64) -> bool {
        if self.metric == Metric::ErrorRate {
            return slow - fast > tolerance;
        }
        interval::ratio(fast, slow) > 1.0 + tolerance && slow - fast > self.metric.floor_ms()
    }

    /// Whether the candidate is past the tolerance: worse, and better.
    pub fn past_tolerance(&self) -> (bool, bool) {
        let [Some(baseline), Some(candidate)] = self.values() else { return (false, false) };
        (self.exceeds(baseline, candidate, self.tolerance), self.exceeds(candidate, baseline, self.tolerance))
    }

    /// Sets the status, given what confirms a change for the worse or for the better, if anything does.
    pub fn settle(&mut self, worse: Option<&'static str>, better: Option<&'static str>) {
        (self.status, self.reason) = match (self.past_tolerance(), worse, better) {
            ((true, _), Some(evidence), _) => (Status::Regressed, evidence),
            ((_, true), _, Some(evidence)) => (Status::Improved, evidence),
            _ if self.requests_needed.is_some() => (Status::Unknown, "too few requests"),
            ((true, _), ..) => (Status::Unknown, "over the tolerance, but not confirmed"),
            _ => (Status::Unchanged, "within the tolerance"),
        };
        self.suspect &= self.status == Status::Unknown;
    }

    /// Whether the candidate is so far over the baseline that chance is no explanation.
    pub fn is_far_over(&self, baseline: f64, candidate: f64, factor: f64) -> bool {
        self.exceeds(baseline, candidate, (factor - 1.0).max(self.tolerance))
            && (self.metric != Metric::Stall || candidate - baseline > STALL_GUARD_MS)
    }
}

/// Both sides' values of each paired metric, pair by pair. A failure has the slowest value seen on either side.
fn values(pairs: &[Pair]) -> impl Iterator<Item = (Metric, [Vec<f64>; 2])> + use<> {
    let mut all = Metric::PAIRED.map(|metric| (metric, [Vec::new(), Vec::new()]));
    for pair in pairs {
        for (metric, [baseline, candidate]) in &mut all {
            if let Some((before, after)) =
                metric.ranking_failures(pair.baseline).zip(metric.ranking_failures(pair.candidate))
            {
                baseline.push(before);
                candidate.push(after);
            }
        }
    }
    all.into_iter().filter_map(|(metric, mut sides)| {
        let slowest = sides.iter().flatten().copied().filter(|value| value.is_finite()).reduce(f64::max)?;
        sides.iter_mut().flatten().for_each(|value| *value = value.min(slowest));
        Some((metric, sides))
    })
}

struct Evidence {
    cell: Cell,
    slower: Option<[Votes; 2]>,
    faster: Option<[Votes; 2]>,
    more_pauses: bool,
}

pub fn judge(pairing: &Pairing, tolerances: &[Tolerance]) -> Vec<Cell> {
    let mut evidence = Vec::new();
    for (class, pairs) in &pairing.classes {
        evidence.extend(
            values(pairs).flat_map(|(metric, sides)| gather(class, metric, pairs, &sides, tolerances)),
        );
    }
    let tallies: Vec<Votes> =
        evidence.iter().flat_map(|evidence| evidence.slower.into_iter().flatten()).collect();
    let critical = swap_test::critical_score(&tallies);
    let mut cells: Vec<Cell> = evidence.into_iter().map(|evidence| weigh(evidence, critical)).collect();
    cells.extend(
        pairing
            .classes
            .iter()
            .map(|(class, pairs)| error_rate::judge(class, pairs, pairing.classes.len(), tolerances)),
    );
    cells
}

fn gather(
    class: &Name,
    metric: Metric,
    pairs: &[Pair],
    [baseline, candidate]: &[Vec<f64>; 2],
    tolerances: &[Tolerance],
) -> [Evidence; 3] {
    let more_pauses =
        metric == Metric::Stall && stalls::pauses_more_often(pairs, Tolerance::of(tolerances, class, metric));
    let (ranked, pairs) = ([Ranked::new(baseline), Ranked::new(candidate)], baseline.len());
    QUANTILES.map(|q| {
        let mut cell = Cell::new(
            class,
            metric,
            Some(q),
            [ranked[0].quantile(q), ranked[1].quantile(q)],
            pairs,
            tolerances,
        );
        let (tested, allowance) = (pairs >= MIN_PAIRS, 1.0 + cell.tolerance / 2.0);
        cell.interval = interval::ratio_interval(&ranked[0], &ranked[1], q).filter(|_| pairs > 1);
        let [Some(before), Some(after)] = cell.values() else {
            unreachable!("a metric is gathered only if it has values")
        };
        let beyond = |limit: f64| candidate.iter().filter(|value| **value > limit).count();
        let has_outliers = || {
            beyond(before * OUTLIER) >= 2.max(pairs / 50)
                || beyond((before * EXTREME).max(before + STALL_GUARD_MS)) >= 2
        };
        cell.suspect = match cell.requests_needed {
            None => cell.is_far_over(before, after, 1.0 + LARGE_EXCESS * cell.tolerance),
            Some(_) => cell.is_far_over(before, after, OUTLIER) && (q == 0.5 || has_outliers()),
        };
        let slower = tested.then(|| Votes::tally(baseline, candidate, allowance, q));
        let faster =
            (tested && cell.past_tolerance().1).then(|| Votes::tally(candidate, baseline, allowance, q));
        Evidence { cell, slower, faster, more_pauses }
    })
}

fn weigh(Evidence { mut cell, slower, faster, more_pauses }: Evidence, critical: f64) -> Cell {
    let [Some(baseline), Some(candidate)] = cell.values() else { return cell };
    let well_sampled = cell.requests_needed.is_none();
    let confirmation = |tallies: Option<[Votes; 2]>, fast, slow| match tallies {
        Some(tallies) if tallies.iter().any(|votes| votes.score() > critical) => {
            Some("confirmed by the swap test")
        }
        _ => (well_sampled && cell.is_far_over(fast, slow, GUARD))
            .then_some("well sampled, and over twice the other side"),
    };
    let (worse, better) =
        (confirmation(slower, baseline, candidate), confirmation(faster, candidate, baseline));
    cell.settle(worse.or(more_pauses.then_some("the server pauses more often")), better);
    cell.detectable = cell.interval.filter(|_| slower.is_some()).map(|[low, high]| {
        // A 95% interval is 3.92 standard errors wide.
        let by_test = (1.0 + cell.tolerance / 2.0) * (critical * (high / low).ln() / 3.92).exp() - 1.0;
        let by_guard = if well_sampled && cell.metric != Metric::Stall { GUARD - 1.0 } else { f64::INFINITY };
        by_test
            .min(by_guard)
            .max(cell.tolerance)
            .max(interval::ratio(baseline, baseline + cell.metric.floor_ms()) - 1.0)
    });
    cell
}
