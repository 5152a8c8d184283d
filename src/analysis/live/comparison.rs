//! Gathers the evidence on two recordings.

use rayon::prelude::*;

use super::finding::{Finding, needing_more_traffic};
use super::latencies::{self, Judged, Rules};
use super::recording::{METRICS, Recording};
use super::sides::{Case, References, Sides};
use super::traffic::TrafficChange;
use super::{doubts, failures};
use crate::analysis::caveat::Effect;
use crate::analysis::cell::{Cell, QUANTILES, Status};
use crate::analysis::compare::claim;
use crate::analysis::compare::diff::{describe, withhold, worst_cell_of_each_class};
use crate::analysis::compare::explain::Explanation;
use crate::analysis::compare::pattern::Pattern;
use crate::analysis::criteria::Criteria;
use crate::analysis::evidence::{self, Evidence};
use crate::analysis::losses::Claim;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{
    LIVE_ALARMS, LOST_HITS, QUIET_MAGNIFICATION, REAL_SHIFT, UNSEEN_DRIFT,
};
use crate::analysis::report::Headline;
use crate::analysis::stats::permutation_test::BLOCKS;
use crate::analysis::summary::table::Summary;
use crate::analysis::verdict::{BySide, Side};
use crate::error::Result;

/// How the user has told the sides apart.
#[derive(Clone, Copy, Default)]
pub struct Separation {
    /// The models then differ on purpose.
    pub is_by_model: bool,
    pub is_of_one_input: bool,
}

pub fn compare_recordings(
    recordings: BySide<&Recording>,
    split: Separation,
    criteria: &Criteria,
) -> Result<Evidence> {
    let tables = Side::BOTH.map(|side| (side, &recordings[side].measured));
    let categories = tables.iter().flat_map(|(_, table)| table.rows.categories());
    criteria.check_classes(categories.map(|(category, _)| &category.class))?;
    let sides = Sides::of(recordings);
    let (((mut caveats, summaries), mut traffic), references) = rayon::join(
        || {
            (
                describe(&tables, Claim::Recorded),
                TrafficChange::of(&sides),
            )
        },
        || References::fit(recordings.baseline),
    );
    let candidate = std::slice::from_ref(&recordings.candidate.measured);
    let lacking = lacks_what_is_compared(recordings, &traffic);
    let Some(references) = references.filter(|_| lacking.is_none()) else {
        let finding = lacking.unwrap_or(Finding::NoCounts(Side::Baseline));
        caveats.push(finding.detail().no_verdict());
        let mut evidence = Evidence::new(summaries, candidate, criteria, caveats);
        evidence.traffic = Some(traffic);
        return Ok(evidence);
    };

    let comparison = Comparison::new(&sides, &references, criteria);
    let judged = comparison.judge_all();
    let errors = failures::judge(&sides, criteria);
    let mut cells = Vec::from_iter(judged.iter().flat_map(|own| own.cells.clone()));
    cells.extend(errors.cells);
    cells.sort_by(|a, b| (&a.class, a.metric).cmp(&(&b.class, b.metric)));
    caveats.extend(errors.caveats);
    caveats.extend(doubts::of_sources(&sides, &traffic, split.is_by_model));
    caveats.extend(doubts::of_slow_ones_left_out(&sides, &judged));
    if split.is_of_one_input && are_at_one_time(recordings) {
        caveats.extend(doubts::of_reply_lengths(&traffic));
    }
    if split.is_of_one_input && criteria.look.is_some() {
        caveats.extend(doubts::of_silence(recordings));
    }
    let is_in_doubt = caveats.iter().any(|own| own.effect == Effect::NoPass)
        || cells.iter().any(|cell| cell.status == Status::Regressed);
    if evidence::rules_out_a_verdict(&caveats, &criteria.accepted) {
        withhold(&mut cells);
    } else {
        claim::mark_suspects(&mut cells, 1, true);
        caveats.extend(
            claim::limits_of(&cells, 1)
                .into_iter()
                .map(needing_more_traffic),
        );
        let fewer = tables.map(|(_, table)| table.rows.len()).into_iter().min();
        caveats.extend(doubts::of_overlap(&judged, &traffic, fewer.unwrap_or(0)));
        caveats.extend(doubts::of_missing_classes(&sides, &cells));
        caveats.extend(doubts::of_lighter_load(&traffic, &cells));
        let is_of_a_latency = |cell: &&Cell| cell.suspect && cell.metric != Metric::ErrorRate;
        let suspects = Vec::from_iter(cells.iter().filter(is_of_a_latency));
        if let Some(&first) = suspects.first()
            && cells.iter().all(|cell| cell.status != Status::Regressed)
            && first.metric == Metric::Ttft
            && first.looks_worse()
            && comparison.is_only_at_first(&suspects)
        {
            caveats.push(
                Finding::OnlyAtFirst(first.clone().into())
                    .detail()
                    .no_pass(),
            );
        }
    }
    traffic.attribute(&cells, is_in_doubt);

    let worst_cells = worst_cell_of_each_class(&cells);
    let explain = |cell| Explanation::new(cell, pattern(cell, &judged, &summaries), &[], &[]);
    let explanations = worst_cells.iter().map(explain).collect();
    let mut evidence = Evidence::new(summaries, candidate, criteria, caveats);
    evidence.explanations = explanations;
    if !worst_cells.is_empty() {
        let regressed = cells.iter().filter(|cell| cell.status == Status::Regressed);
        let (of_errors, of_latencies): (Vec<&Cell>, Vec<&Cell>) =
            regressed.partition(|cell| cell.metric == Metric::ErrorRate);
        let are_refusals_fair = are_at_one_time(recordings) && !traffic.is_heavier();
        let has_unnamed = (recordings.candidate.replicas.iter()).any(|own| !own.is_named);
        let of_others = doubts::failures_without_replica(recordings).filter(|_| has_unnamed);
        let doubt = match of_errors.first() {
            Some(_) if of_others.is_some() && of_latencies.is_empty() => of_others,
            Some(_) if errors.server_fails_more || are_refusals_fair => None,
            Some(&cell) if of_latencies.is_empty() => Some(Finding::Refusals(cell.clone().into())),
            _ => comparison.doubt(&of_latencies, &judged, &traffic),
        };
        evidence.add_regression(worst_cells, doubt.map(Finding::detail));
    }
    evidence.claim = claim::pass_headline(&cells, 1);
    if let Headline::NoRegression {
        apart_from_chance, ..
    } = &mut evidence.claim
    {
        *apart_from_chance = false;
    }
    evidence.cells = cells;
    evidence.traffic = Some(traffic);
    Ok(evidence)
}

fn lacks_what_is_compared(
    recordings: BySide<&Recording>,
    traffic: &TrafficChange,
) -> Option<Finding> {
    let has_no_latency = |side: &Side| {
        let rows = &recordings[*side].measured.rows;
        !rows.any(|row| row.has_e2e || row.has_ttft || row.failed) && rows.len() > 0
    };
    if let Some(side) = Side::BOTH.into_iter().find(has_no_latency) {
        return Some(Finding::NoLatencies(
            side,
            traffic.changed().cloned().collect(),
        ));
    }
    let has_no_counts = |side: &Side| {
        let has_served = recordings[*side].measured.rows.any(|row| row.succeeded);
        has_served && !recordings[*side].requests().any(|own| own.has_counts)
    };
    Side::BOTH
        .into_iter()
        .find(has_no_counts)
        .map(Finding::NoCounts)
}

/// Whether most of the candidate's time lies within the baseline's, so that both had the same
/// clients.
fn are_at_one_time(recordings: BySide<&Recording>) -> bool {
    let BySide {
        baseline,
        candidate,
    } = recordings.each(|recording| {
        let rows = &recording.measured.rows;
        [rows.first(), rows.last()].map(|row| row.map_or(0, |row| row.arrival.0))
    });
    let common_us = baseline[1].min(candidate[1]) - baseline[0].max(candidate[0]);
    common_us > (candidate[1] - candidate[0]) / 2
}

struct Comparison<'a> {
    sides: &'a Sides<'a>,
    references: &'a References,
    /// By class.
    cases: BySide<Vec<Vec<Case<'a>>>>,
    rules: Rules<'a>,
}

impl<'a> Comparison<'a> {
    fn new(sides: &'a Sides<'a>, references: &'a References, criteria: &'a Criteria) -> Self {
        let (baseline, candidate) = rayon::join(
            || references.cases(sides, Side::Baseline),
            || references.cases(sides, Side::Candidate),
        );
        let prompts = || (baseline.iter().flatten()).map(|case| case.request.prompt_tokens);
        let mean_prompt = prompts().map(f64::from).sum::<f64>() / prompts().count() as f64;
        let cells = sides.classes.len() * METRICS.len() * QUANTILES.len();
        Self {
            sides,
            references,
            rules: Rules {
                criteria,
                level: LIVE_ALARMS * criteria.alarm_share() / cells as f64,
                mean_prompt: mean_prompt.max(1.0) as f32,
            },
            cases: BySide {
                baseline,
                candidate,
            },
        }
    }

    fn judge(&self, class: usize, metric: Metric, candidate: &[Case]) -> Option<Judged> {
        let cases = BySide {
            baseline: &self.cases.baseline[class][..],
            candidate,
        };
        latencies::judge(cases, &self.sides.classes[class], metric, &self.rules)
    }

    /// In the order of the classes.
    fn judge_all(&self) -> Vec<Judged> {
        let classes = 0..self.sides.classes.len();
        let series = Vec::from_iter(classes.flat_map(|class| METRICS.map(|own| (class, own))));
        (series.into_par_iter())
            .filter_map(|(class, metric)| self.judge(class, metric, &self.cases.candidate[class]))
            .collect()
    }

    /// Whether any of `regressed` still `holds` with other cases in the place of the candidate's.
    fn any_with(&self, regressed: &[&Cell], cases: &[Vec<Case>], holds: fn(&Cell) -> bool) -> bool {
        let is_one_series = |a: &&Cell, b: &&Cell| (&a.class, a.metric) == (&b.class, b.metric);
        regressed.chunk_by(is_one_series).any(|series| {
            let class = (self.sides.classes).partition_point(|class| *class < series[0].class);
            let judged = self.judge(class, series[0].metric, &cases[class]);
            let was_regressed =
                |cell: &Cell| series.iter().any(|own| own.quantile == cell.quantile);
            let mut cells = judged.into_iter().flat_map(|judged| judged.cells);
            cells.any(|cell| was_regressed(&cell) && holds(&cell))
        })
    }

    fn is_only_at_first(&self, worse: &[&Cell]) -> bool {
        let is_late = |case: &&Case| usize::from(case.request.block) >= BLOCKS / 2;
        let later_half = |cases: &Vec<Case<'a>>| cases.iter().filter(is_late).copied().collect();
        let later: Vec<Vec<Case>> = self.cases.candidate.iter().map(later_half).collect();
        !self.any_with(worse, &later, Cell::looks_worse)
    }

    /// Something other than a worse server that explains all the latencies that have `regressed`.
    fn doubt(
        &self,
        regressed: &[&Cell],
        all: &[Judged],
        traffic: &TrafficChange,
    ) -> Option<Finding> {
        let by_ratio = |a: &&&Cell, b: &&&Cell| a.ratio.partial_cmp(&b.ratio).expect("no NaN");
        let worst = Box::new(Cell::clone(regressed.iter().max_by(by_ratio)?));

        // Cache hits do not change how fast an idle server decodes.
        let decodes_slower =
            |own: &Judged| own.cells[0].metric == Metric::Tpot && own.is_slower_when_calm;
        if let Some(finding) = doubts::unlike_hits(self.sides)
            && !all.iter().any(decodes_slower)
        {
            return Some(finding);
        }

        // The load of requests without counts is only a guess.
        if !all.iter().any(|own| own.is_slower_when_calm)
            && let Some(finding) = doubts::unevenly_measured(self.sides).pop()
        {
            return Some(finding);
        }

        if doubts::may_be_several_replicas(regressed, all, traffic) {
            return Some(Finding::MayBeSeveralReplicas(worst));
        }

        if self.is_only_at_first(regressed) {
            return Some(Finding::OnlyAtFirst(worst));
        }

        // Near its limit a server is not what the reference server makes of it.
        if traffic.is_heavier() && !all.iter().any(|own| own.is_slower_when_calm) {
            return Some(Finding::OnlyUnderLoad(worst));
        }

        // Two replicas of one build differ by a few percent, and a queue magnifies that.
        let factors = [Metric::Ttft, Metric::Tpot].map(|metric| {
            doubts::of_largest_class(all, metric)
                .map_or(1.0, |own| own.calm_ratio)
                .max(1.0 + UNSEEN_DRIFT)
        });
        let slowness = factors[0].max(factors[1]) - 1.0;
        if slowness > QUIET_MAGNIFICATION * worst.tolerance {
            return None;
        }
        let slowed = self.references.slowed(factors);
        let at_its_speed = slowed.cases(self.sides, Side::Candidate);
        let has_regressed = |cell: &Cell| cell.status == Status::Regressed;
        (!self.any_with(regressed, &at_its_speed, has_regressed))
            .then_some(Finding::SlightlySlower(worst, slowness))
    }
}

/// What a regression looks like, from the requests of its class that met the least load.
fn pattern(cell: &Cell, all: &[Judged], summaries: &[Summary]) -> Pattern {
    let [baseline, candidate] = [&summaries[0], &summaries[1]].map(|summary| {
        let own = summary.classes.iter().find(|own| own.class == cell.class);
        own.unwrap_or(&summary.total)
    });
    if cell.metric == Metric::ErrorRate {
        return Pattern::Errors(candidate.failed.clone());
    }
    let when_calm = |metric| {
        let is_wanted =
            |own: &&Judged| (&own.cells[0].class, own.cells[0].metric) == (&cell.class, metric);
        Some(all.iter().find(is_wanted)?.calm_ratio)
    };
    let Some(first_token) = when_calm(Metric::Ttft) else {
        return Pattern::Unclear;
    };
    let decode = when_calm(Metric::Tpot).unwrap_or(1.0);
    let is_prefill = first_token > REAL_SHIFT * decode.max(1.0);
    let reuse = [0, 1].map(|side| summaries[side].ideal_prefix_reuse);
    match (baseline.cached_share.zip(candidate.cached_share), reuse) {
        (Some((before, after)), [Some(could_before), Some(could_after)])
            if is_prefill && (before - could_before) - (after - could_after) > LOST_HITS =>
        {
            Pattern::LostCacheHits { before, after }
        }
        _ if is_prefill => Pattern::Prefill { ratio: first_token },
        _ if decode > REAL_SHIFT => Pattern::Decode { ratio: decode },
        _ if cell.metric == Metric::Stall => Pattern::Stalls,
        _ if cell.metric == Metric::Ttft => Pattern::Queueing,
        _ => Pattern::Unclear,
    }
}
