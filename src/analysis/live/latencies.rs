//! The cells of one latency of one class, from requests that are alike.

use super::matching::{Change, LoadResponse, Matching};
use super::sides::Case;
use crate::analysis::cell::{Basis, Bound, Cell, QUANTILES, Status, TAIL};
use crate::analysis::compare::claim::material_loss;
use crate::analysis::criteria::Criteria;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{
    CALM_SHARES, FALSE_PASSES, LEAST_BEYOND, LEAST_OVERLAP, MIN_OBSERVATIONS, MIN_PAIRS, OUTLIER,
    QUIET_SHARE, SHOWN_RISE, TOLERATED_SHARE,
};
use crate::analysis::stats::blocks::BlockMean;
use crate::analysis::stats::quantile::Selection;
use crate::analysis::verdict::{BySide, Side};
use crate::trace::Name;

/// What all classes and latencies are judged by.
pub struct Rules<'a> {
    pub criteria: &'a Criteria,
    /// One cell's share of the false alarms.
    pub level: f64,
    pub mean_prompt: f32,
}

pub struct Judged {
    pub cells: [Cell; 3],
    /// The share of each side's requests that have some like them on the other side.
    pub overlap: BySide<f64>,
    /// The share of the candidate's requests that met more load than the baseline ever did.
    pub over_the_load: f64,
    pub slow_and_unmatched: BySide<BlockMean>,
    /// Set if the bound on the p95 holds only without this busiest share of the requests.
    pub busiest_left_out: Option<f64>,
    /// The change in the median of the requests that met the least load.
    pub calm_ratio: f64,
    /// Whether that change is over the tolerance for sure.
    pub is_slower_when_calm: bool,
    pub load_response: LoadResponse,
}

fn as_measured(cases: BySide<&[Case]>, class: &Name, metric: Metric, rules: &Rules) -> [Cell; 3] {
    let mut values = cases.each(|cases| {
        Vec::from_iter(
            cases
                .iter()
                .filter_map(|case| case.request.measured.of(metric)),
        )
    });
    let requests = values.baseline.len().min(values.candidate.len());
    let mut sides = [&mut values.baseline, &mut values.candidate].map(|own| Selection::new(own));
    QUANTILES.map(|q| {
        let quantiles = sides.each_mut().map(|side| side.next_quantile(q));
        let tolerances = &rules.criteria.tolerances;
        Cell::new(class, metric, Some(q), quantiles, requests, tolerances)
    })
}

/// `None` if a side has no such latency.
pub fn judge(
    cases: BySide<&[Case]>,
    class: &Name,
    metric: Metric,
    rules: &Rules,
) -> Option<Judged> {
    let matching = Matching::of(cases, metric, rules.mean_prompt)?;
    let all = matching.all();
    let quiet = matching.calmest(QUIET_SHARE);
    let mut judged = Judged {
        cells: as_measured(cases, class, metric, rules),
        overlap: BySide::from_fn(|side| all.matched_share(side)),
        over_the_load: all.share_over_the_load(),
        slow_and_unmatched: all.slow_and_unmatched(),
        busiest_left_out: None,
        calm_ratio: 1.0,
        is_slower_when_calm: false,
        load_response: matching.load_response(),
    };
    let changes = all.changes(QUANTILES);
    let Some(changes) = changes.filter(|_| judged.overlap.candidate >= LEAST_OVERLAP) else {
        for cell in &mut judged.cells {
            cell.reason = Basis::NotAlike;
        }
        return Some(judged);
    };
    if let Some([median]) = quiet.changes([0.5]) {
        let [at_least, _] = median.interval(FALSE_PASSES);
        judged.calm_ratio = median.ratio();
        judged.is_slower_when_calm = metric != Metric::Stall
            && quiet.matched().candidate >= MIN_PAIRS
            && judged.cells[0].clone().with_ratio(at_least).looks_worse();
    }
    let matched = all.matched();
    for (cell, change) in judged.cells.iter_mut().zip(&changes) {
        settle(cell, change, matched.baseline.min(matched.candidate), rules);
    }
    let tail = &mut judged.cells[1];
    if tail.status != Status::Regressed {
        confirm_when_calm(tail, &matching, rules);
    }
    if metric != Metric::Stall {
        judged.busiest_left_out = bound_tail(tail, &changes[1], &matching, rules);
    }
    Some(judged)
}

fn settle(cell: &mut Cell, change: &Change, matched: usize, rules: &Rules) {
    *cell = cell.clone().with_ratio(change.ratio());
    let interval = change.interval(FALSE_PASSES);
    cell.interval = Some(interval);
    let q = cell.quantile.unwrap_or(TAIL);
    let is_tested = matched >= MIN_PAIRS && matched as f64 * (1.0 - q) >= LEAST_BEYOND;
    let [at_least, at_most] = change.interval(rules.level);
    let allowed = (1.0 + cell.tolerance).powf(SHOWN_RISE);
    cell.detectable =
        is_tested.then(|| (allowed * change.ratio() / at_least - 1.0).max(cell.tolerance));
    // A few chance stalls make the far tail, and no test on so few of them can be trusted.
    let is_steady = q <= TAIL && cell.metric != Metric::Stall;
    let least_shown = if is_steady || q == 0.5 {
        allowed
    } else {
        OUTLIER
    };
    let before = cell.baseline_ms.unwrap_or(0.0);
    cell.suspect = is_tested
        && cell.exceeds(before, before * interval[0], cell.tolerance)
        && (is_steady || cell.is_far_over(before, before * interval[0], OUTLIER));
    cell.settle(
        (is_tested && at_least > least_shown && change.is_throughout(rules.level))
            .then_some(Basis::LikeRequests),
        (is_tested && at_most < 1.0).then_some(Basis::LikeRequests),
    );
}

/// The noise of bursts may hide a loss in the tail that the calmer requests show.
fn confirm_when_calm(tail: &mut Cell, matching: &Matching, rules: &Rules) {
    let calm = matching.calmest(CALM_SHARES[CALM_SHARES.len() - 1]);
    let Some([change]) = calm.changes([TAIL]) else {
        return;
    };
    let (mut of_calm, matched) = (tail.clone(), calm.matched());
    settle(
        &mut of_calm,
        &change,
        matched.baseline.min(matched.candidate),
        rules,
    );
    if of_calm.status == Status::Regressed {
        *tail = Cell {
            reason: Basis::CalmRequests,
            ..of_calm
        };
    } else if of_calm.suspect && !tail.suspect {
        *tail = of_calm;
    }
}

/// Sets the bound that a pass rests on. A few bursts may make a whole tail, and they differ too much
/// to bound it. If they show no loss, the bound is that of the calmer requests, and this gives the
/// share that it leaves out.
fn bound_tail(cell: &mut Cell, change: &Change, matching: &Matching, rules: &Rules) -> Option<f64> {
    let bound = |change: &Change| Bound {
        likely: change.ratio(),
        at_most: change.interval(FALSE_PASSES * rules.criteria.share_of_look())[1],
        from_drift: 1.0,
    };
    let before = cell.baseline_ms?;
    let of_all = bound(change);
    cell.bound = Some(of_all);
    let rules_out_a_loss =
        |bound: &Bound| !cell.exceeds(before, before * bound.at_most, material_loss(cell));
    if rules_out_a_loss(&of_all) || cell.suspect || cell.status == Status::Regressed {
        return None;
    }
    let (calm_bound, left_out) = CALM_SHARES.into_iter().find_map(|share| {
        let calm = matching.calmest(share);
        let matched = calm.matched();
        let of_calm = bound(&calm.changes([TAIL])?[0]);
        let is_enough = Side::BOTH
            .iter()
            .all(|side| matched[*side] >= MIN_OBSERVATIONS);
        (is_enough && rules_out_a_loss(&of_calm)).then(|| (of_calm, calm.share_over_the_load()))
    })?;
    cell.bound = Some(calm_bound);
    (left_out > TOLERATED_SHARE).then_some(left_out)
}
