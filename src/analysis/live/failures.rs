//! The error rates of two recordings, and the clients that gave up.

use super::finding::Finding;

use super::sides::Sides;
use crate::analysis::caveat::Caveat;
use crate::analysis::cell::{Basis, Cell};
use crate::analysis::criteria::Criteria;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{FALSE_ALARMS, FALSE_PASSES, MIN_PAIRS, SUSPECT_RISE};
use crate::analysis::sample::Category;
use crate::analysis::stats::blocks::BlockMean;
use crate::analysis::verdict::{BySide, Side};
use crate::trace::{Outcome, classes};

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

/// The classes that a request may be in only because it failed: a log often lacks such a request's
/// length or its tags. Their failures are a share of all requests.
fn classes_of_failures(sides: &Sides) -> Vec<usize> {
    let mut has_successes = vec![false; sides.classes.len()];
    for (_, label) in Side::BOTH.into_iter().flat_map(|side| sides.compared(side)) {
        has_successes[label.class] |= label.category.succeeded;
    }
    let is_of_failures = |class: &usize| {
        !has_successes[*class] || classes::length_in(&sides.classes[*class]) == Some("unknown")
    };
    (0..sides.classes.len()).filter(is_of_failures).collect()
}

pub fn judge(sides: &Sides, criteria: &Criteria) -> ErrorRates {
    let mut classes = vec![Rates::default(); sides.classes.len()];
    let of_failures = classes_of_failures(sides);
    for side in Side::BOTH {
        for (request, label) in sides.compared(side) {
            let category = label.category;
            let others = of_failures.iter().filter(|class| **class != label.class);
            for &class in others.chain([&label.class]) {
                let rates = &mut classes[class];
                let count = |rate: &mut BySide<BlockMean>, holds: bool| {
                    rate[side].add(request.block, (holds && class == label.class).into(), 1.0);
                };
                count(&mut rates.given_up, category.cancelled_before_output);
                if category.scored {
                    count(&mut rates.failed, category.failed);
                    let is_servers = category.failed && !may_be_caused_by_traffic(category);
                    count(&mut rates.failed_by_server, is_servers);
                }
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
