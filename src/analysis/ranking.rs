//! The result of a check of several candidates: the verdict on each, and their order.

use serde::Serialize;
use statrs::statistics::Statistics;

use super::bisect;
use super::cell::{Cell, TAIL};
use super::compare::explain::Explanation;
use super::decide::{Conditions, Qualified};
use super::metric::Metric;
use super::report::{Report, SCHEMA_VERSION};
use super::verdict::{Side, Verdict};

/// Candidates within these of the best are tied, since two runs of one server differ by as much.
const SAME_ATTAINMENT: f64 = 0.01;
const SAME_CAPACITY: f64 = 0.95;

#[derive(Serialize)]
pub struct Ranking {
    pub schema_version: u32,
    /// The worst of the candidates' verdicts.
    pub verdict: Verdict,
    /// Its conditions are those of all candidates that pass.
    pub headline: Qualified<RankingHeadline>,
    /// After a bisection, the first candidate that fails, if the one before it passes.
    pub first_bad: Option<String>,
    /// In the order given.
    pub candidates: Vec<Candidate>,
}

pub enum RankingHeadline {
    /// `best` is the first in rank, if any passes.
    Ranked {
        best: Option<String>,
        passed: usize,
        failed: usize,
        of: usize,
    },
    /// The first bad candidate is the last of these, or one of the others, which got no verdict.
    FirstBad(Vec<String>),
    NoneBad,
    /// These come after the last that passed, and got no verdict.
    Undecided(Vec<String>),
}

#[derive(Default, Serialize)]
pub struct Candidate {
    pub name: String,
    /// Null if a bisection passed it over.
    pub verdict: Option<Verdict>,
    pub headline: String,
    /// From 1. Only candidates that pass are ranked.
    pub rank: Option<usize>,
    /// The share of its requests that were within every SLO.
    pub attainment: Option<f64>,
    /// Requests a second at full load. Only a check within a budget measures it.
    pub capacity: Option<f64>,
    /// The geometric mean of its p95s over the baseline's.
    pub latency_ratio: Option<f64>,
    /// Its version, labels and published settings, where they differ from the baseline's.
    pub differences: Vec<String>,
    /// What its runs and its reports in the folder begin with.
    pub files: String,
    pub cells: Vec<Cell>,
    pub explanations: Vec<Explanation>,
    #[serde(skip)]
    conditions: Conditions,
}

impl Candidate {
    /// `result` is its report, or the reason why it has none.
    pub fn new(name: String, files: String, result: Option<Result<&Report, String>>) -> Self {
        let unchecked = Self {
            name,
            files,
            headline: "not checked".into(),
            ..Self::default()
        };
        let report = match result {
            None => return unchecked,
            Some(Ok(report)) => report,
            Some(Err(headline)) => {
                return Self {
                    verdict: Some(Verdict::Inconclusive),
                    headline,
                    ..unchecked
                };
            }
        };
        let capacity = report
            .cells
            .iter()
            .find(|cell| cell.metric == Metric::Capacity);
        let tails = (report.cells.iter())
            .filter(|cell| cell.quantile == Some(TAIL) && cell.metric != Metric::Stall);
        let latency_ratio = tails.filter_map(|cell| cell.ratio).geometric_mean();
        Self {
            verdict: report.verdict,
            headline: report.headline.to_string(),
            attainment: report.goodput.last().map(|all| all.attainment),
            capacity: capacity.and_then(|cell| cell.candidate_rate),
            latency_ratio: latency_ratio.is_finite().then_some(latency_ratio),
            differences: differences(report),
            cells: report.cells.clone(),
            explanations: report.explanations.clone(),
            conditions: report.headline.conditions.clone(),
            ..unchecked
        }
    }
}

/// The best of the candidates at `indexes`.
fn best_of(candidates: &[Candidate], indexes: &[usize]) -> Option<usize> {
    let mut tied = indexes.to_vec();
    let attainment = |index: &usize| candidates[*index].attainment.unwrap_or(0.0);
    let highest = tied.iter().map(attainment).reduce(f64::max)?;
    tied.retain(|index| attainment(index) >= highest - SAME_ATTAINMENT);
    let capacity = |index: &usize| candidates[*index].capacity.unwrap_or(0.0);
    let highest = tied.iter().map(capacity).reduce(f64::max)?;
    tied.retain(|index| capacity(index) >= highest * SAME_CAPACITY);
    let latency = |index: &usize| candidates[*index].latency_ratio.unwrap_or(f64::MAX);
    tied.into_iter()
        .min_by(|a, b| latency(a).total_cmp(&latency(b)))
}

fn differences(report: &Report) -> Vec<String> {
    let mut differences = Vec::from_iter(report.changed_settings().iter().map(ToString::to_string));
    let record = |side| {
        let run = report.runs.iter().find(|run| run.side == Some(side))?;
        run.manifest.replay.as_ref()
    };
    let (Some(baseline), Some(candidate)) = (record(Side::Baseline), record(Side::Candidate))
    else {
        return differences;
    };
    if candidate.server.version != baseline.server.version {
        differences.extend(
            candidate
                .server
                .version
                .iter()
                .map(|version| format!("version {version}")),
        );
    }
    for (label, value) in &candidate.labels {
        if baseline.labels.get(label) != Some(value) {
            differences.push(format!("{label}={value}"));
        }
    }
    differences
}

fn qualified(answer: RankingHeadline, candidates: &[Candidate]) -> Qualified<RankingHeadline> {
    let mut conditions = Conditions::default();
    for candidate in candidates {
        if candidate.verdict == Some(Verdict::Pass) {
            conditions.accepted.extend(&candidate.conditions.accepted);
            (conditions.narrowed_by).extend_from_slice(&candidate.conditions.narrowed_by);
        }
    }
    conditions.accepted.sort();
    conditions.accepted.dedup();
    Qualified { answer, conditions }
}

impl Ranking {
    pub fn of(mut candidates: Vec<Candidate>) -> Self {
        let with_verdict = |verdict| {
            let indexes = 0..candidates.len();
            Vec::from_iter(indexes.filter(|index| candidates[*index].verdict == Some(verdict)))
        };
        let (mut unranked, failed) = (with_verdict(Verdict::Pass), with_verdict(Verdict::Fail));
        let mut passed = Vec::new();
        while let Some(best) = best_of(&candidates, &unranked) {
            unranked.retain(|index| *index != best);
            passed.push(best);
        }
        for (place, index) in passed.iter().enumerate() {
            candidates[*index].rank = Some(place + 1);
        }
        let verdict = if !failed.is_empty() {
            Verdict::Fail
        } else if passed.len() < candidates.len() {
            Verdict::Inconclusive
        } else {
            Verdict::Pass
        };
        let headline = RankingHeadline::Ranked {
            best: passed.first().map(|index| candidates[*index].name.clone()),
            passed: passed.len(),
            failed: failed.len(),
            of: candidates.len(),
        };
        Self {
            schema_version: SCHEMA_VERSION,
            verdict,
            headline: qualified(headline, &candidates),
            first_bad: None,
            candidates,
        }
    }

    pub fn of_bisection(candidates: Vec<Candidate>) -> Self {
        let verdicts = Vec::from_iter(candidates.iter().map(|candidate| candidate.verdict));
        let doubtful = bisect::in_doubt(&verdicts);
        let mut names =
            Vec::from_iter(doubtful.clone().map(|index| candidates[index].name.clone()));
        let failed = candidates
            .get(doubtful.end)
            .map(|candidate| candidate.name.clone());
        let (verdict, headline) = match &failed {
            Some(name) => {
                names.push(name.clone());
                (Verdict::Fail, RankingHeadline::FirstBad(names))
            }
            None if doubtful.is_empty() => (Verdict::Pass, RankingHeadline::NoneBad),
            None => (Verdict::Inconclusive, RankingHeadline::Undecided(names)),
        };
        Self {
            schema_version: SCHEMA_VERSION,
            verdict,
            headline: qualified(headline, &candidates),
            first_bad: failed.filter(|_| doubtful.is_empty()),
            candidates,
        }
    }
}
