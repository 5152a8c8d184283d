//! Sorts the runs of a comparison into parts of the traffic. The runs of one part had the same
//! requests, and are paired in the order given.

use std::collections::HashSet;

use super::pairing::{self, Pairing, Sides};
use crate::analysis::caveat::{Caveat, Effect};
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::policy::{MIN_PAIRS, TOLERATED_SHARE};
use crate::analysis::samples::Measured;
use crate::analysis::verdict::BySide;
use crate::trace::Loss;
use crate::units::share;

pub struct Part<'a> {
    pub runs: BySide<usize>,
    /// If one side has fewer runs, they are used again in the later pairings.
    pub pairings: Vec<Pairing<'a>>,
}

/// The runs that had one set of requests.
type Group<'a> = BySide<Vec<&'a Measured>>;

fn have_the_same_requests(one: &Measured, other: &Measured) -> bool {
    let keys: HashSet<(u64, u32)> = one.rows.iter().map(|row| row.key()).collect();
    let common = other.rows.iter().filter(|row| keys.contains(&row.key()));
    let common = common.count();
    let all = keys.len() + other.rows.len() - common;
    share(all - common, all) <= TOLERATED_SHARE
}

fn is_excerpt(run: &Measured) -> bool {
    run.rows.any(|row| row.losses.has(Loss::Excerpt))
}

/// Adds a caveat to `caveats` for each of the candidate's runs that is left out.
fn group<'a>(
    baselines: &'a [Measured],
    candidates: &'a [Measured],
    caveats: &mut Vec<Caveat>,
) -> Vec<Group<'a>> {
    let position = |groups: &[Group], run| {
        (groups.iter()).position(|group| have_the_same_requests(group.baseline[0], run))
    };
    let mut groups: Vec<Group> = Vec::new();
    for run in baselines {
        let index = position(&groups, run).unwrap_or(groups.len());
        groups.resize_with(groups.len().max(index + 1), Group::default);
        groups[index].baseline.push(run);
    }
    for (number, run) in candidates.iter().enumerate() {
        let is_only_pair = baselines.len() + candidates.len() == 2;
        let index = if is_only_pair {
            Some(0)
        } else {
            position(&groups, run)
        };
        match index {
            Some(index) => groups[index].candidate.push(run),
            // A check within a budget goes on to more parts when it is in doubt, so these are the
            // likeliest to show a loss.
            None if is_excerpt(run) && number >= baselines.len() => {
                caveats.push(CaveatDetail::NoCounterpart(run.origin.clone()).no_pass());
            }
            // The pairing then says what the run lacks.
            None => {
                let index = number % groups.len();
                groups[index].candidate.push(run);
            }
        }
    }
    groups
}

fn pair<'a>(baseline: &'a Measured, candidate: &'a Measured) -> Option<Pairing<'a>> {
    pairing::pair(Sides {
        baseline: &baseline.rows,
        candidate: &candidate.rows,
    })
}

fn no_repeat(run: &Measured, of: &Measured) -> Caveat {
    let detail = CaveatDetail::NoRepeat {
        origin: run.origin.clone(),
        of: of.origin.clone(),
    };
    detail.no_verdict()
}

/// Runs with the same requests may still have had them at other times.
fn repeats_of_other_schedules(runs: &[&Measured]) -> Vec<Caveat> {
    let allows_a_verdict = |caveat: &Caveat| caveat.effect != Effect::NoVerdict;
    let is_repeat = |later| {
        pair(runs[0], later).is_some_and(|pairing| pairing.caveats.iter().all(allows_a_verdict))
    };
    let others = runs[1..].iter().filter(|later| !is_repeat(later));
    others.map(|later| no_repeat(later, runs[0])).collect()
}

/// `None` if two runs that belong together have no request in common.
pub fn parts<'a>(
    baselines: &'a [Measured],
    candidates: &'a [Measured],
) -> Option<(Vec<Part<'a>>, Vec<Caveat>)> {
    let mut caveats = Vec::new();
    let mut groups = group(baselines, candidates, &mut caveats);
    for unpaired in groups.extract_if(.., |group| group.candidate.is_empty()) {
        let run = unpaired.baseline[0];
        caveats.push(if is_excerpt(run) {
            CaveatDetail::NoCounterpart(run.origin.clone()).narrowing()
        } else {
            no_repeat(run, &candidates[0])
        });
    }
    let mut parts = Vec::new();
    for group in &groups {
        caveats.extend(repeats_of_other_schedules(&group.baseline));
        let runs = group.each(Vec::len);
        let pairing = |number: usize| {
            pair(
                group.baseline[number % runs.baseline],
                group.candidate[number % runs.candidate],
            )
        };
        let pairs = runs.baseline.max(runs.candidate);
        let pairings = (0..pairs).map(pairing).collect::<Option<_>>()?;
        parts.push(Part { runs, pairings });
    }
    Some((parts, caveats))
}

pub fn pairings<'a, 'b>(parts: &'b [Part<'a>]) -> impl Iterator<Item = &'b Pairing<'a>> + Clone {
    parts.iter().flat_map(|part| &part.pairings)
}

/// A rare request may be in every part. `counted` counts it each time, which must not make a class
/// of a few requests look large enough to judge.
pub fn requests_of_class(parts: &[Part], class: &str, counted: usize) -> usize {
    let mut distinct = HashSet::new();
    let of_class = (parts.iter()).filter_map(|part| part.pairings[0].classes.get(class));
    for pair in of_class.flat_map(|pairs| pairs.iter()) {
        distinct.insert(pair.baseline.key());
        if distinct.len() == MIN_PAIRS {
            return counted;
        }
    }
    counted.min(distinct.len())
}

/// How often a request met each side, at the least.
pub fn repeats(parts: &[Part]) -> usize {
    let of_part = |part: &Part| part.runs.baseline.min(part.runs.candidate);
    parts.iter().map(of_part).min().unwrap_or(1)
}
