//! Compares runs of a baseline with runs of a candidate.

use crate::analysis::policy::{SERVER_ALARMS, alarm_share};
use crate::analysis::speculation;
use std::collections::{BTreeMap, BTreeSet};

use rayon::prelude::*;

use super::explain::{Context, explain};
use super::parts::{self, Part};
use super::split::Split;
use super::{cells, claim, comparability, drift, error_rate, mirrors, repeats, settings};
use crate::analysis::caveat::{Caveat, Effect, add_new_kinds};
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::cell::{Basis, Cell, QUANTILES, Status, TAIL};
use crate::analysis::criteria::Criteria;
use crate::analysis::evidence::{self, Evidence};
use crate::analysis::losses::{Claim, LossTally};
use crate::analysis::metric::Metric;
use crate::analysis::report::Report;
use crate::analysis::samples::Measured;
use crate::analysis::summary::class::ClassSummary;
use crate::analysis::summary::server_metrics::ServerMetrics;
use crate::analysis::summary::table::Summary;
use crate::analysis::summary::tasks::TaskTimeline;
use crate::analysis::validity::delivery::ChunkChange;
use crate::analysis::validity::{overload, trust};
use crate::analysis::verdict::{BySide, Side};
use crate::error::{Error, Result};

const MAX_EXPLAINED: usize = 8;

/// Runs that had the same requests are paired in the order given.
pub fn diff(
    baselines: &[Measured],
    candidates: &[Measured],
    criteria: &Criteria,
) -> Result<Report> {
    Ok(compare_runs(baselines, candidates, criteria)?.decide())
}

pub fn compare_runs(
    baselines: &[Measured],
    candidates: &[Measured],
    criteria: &Criteria,
) -> Result<Evidence> {
    let claim = if criteria.slos.is_empty() {
        Claim::Comparison
    } else {
        Claim::Load
    };

    check_inputs(baselines, candidates, criteria)?;
    let measured = BySide {
        baseline: baselines,
        candidate: candidates,
    };
    let (adjusted, of_speculation) =
        speculation::of_two_servers(measured, claim == Claim::Load).unzip();
    let (baselines, candidates) = match &adjusted {
        Some(runs) => (&runs.baseline[..], &runs.candidate[..]),
        None => (baselines, candidates),
    };
    let tables: Vec<(Side, &Measured)> = baselines
        .iter()
        .map(|run| (Side::Baseline, run))
        .chain(candidates.iter().map(|run| (Side::Candidate, run)))
        .collect();

    let ((of_each_run, summaries), (mut cells, mut caveats, parts)) = rayon::join(
        || describe(&tables, claim),
        || compare(baselines, candidates, criteria),
    );
    let repeats = parts::repeats(&parts);
    caveats.extend(comparability::of_releases(baselines, candidates));
    caveats.extend(comparability::of_loads(baselines, candidates));
    caveats.extend(of_speculation.into_iter().flatten());
    // Under speculation a chunk is a step, whose size is accounted for.
    let chunks = ChunkChange::of(baselines, candidates).filter(|_| adjusted.is_none());
    caveats.extend(chunks.map(ChunkChange::caveat));
    let larger_chunks = chunks.filter(|chunks| chunks.has_grown());
    if larger_chunks.is_some() {
        withdraw_faster_tpot(&mut cells);
    }
    caveats.extend(of_each_run);
    let servers = BySide::from_fn(|side| server_metrics_of(&summaries, side));
    caveats.extend(shared_servers(&servers));

    caveats.extend(comparability::of_manifests(baselines, candidates));
    let settings = settings::changes(&baselines[0], &candidates[0]);
    for change in &settings {
        caveats.push(CaveatDetail::SettingDiffers(*change).note());
    }
    caveats.extend(overload::overload(&baselines[0]).map(CaveatDetail::narrowing));
    let is_mirrored = baselines[0].rows.any(|row| row.mirrored);
    if is_mirrored {
        mirrors::adapt(&mut caveats, &parts, baselines);
    }
    if parts.is_empty() {
        cells = unpaired_cells(&summaries[0], &summaries[baselines.len()], criteria);
    }
    if parts.is_empty() || evidence::rules_out_a_verdict(&caveats, &criteria.accepted) {
        withhold(&mut cells);
    } else {
        if let Some(share) = criteria.look {
            claim::allow_for_other_looks(&mut cells, share);
        }
        claim::mark_suspects(&mut cells, repeats, parts::pairings(&parts).count() > 1);
        caveats.extend(claim::limits_of(&cells, repeats));
        if repeats == 1 && parts.len() == 1 {
            caveats.push(CaveatDetail::OnePair.note());
        }
    }
    if is_mirrored {
        caveats = caveats.into_iter().map(mirrors::with_remedy).collect();
    }
    cells.sort_by(|a, b| (&a.class, a.metric).cmp(&(&b.class, b.metric)));

    let worst_cells = worst_cell_of_each_class(&cells);
    let mut evidence = Evidence::new(summaries, candidates, criteria, caveats);
    let context = Context {
        parts: &parts,
        larger_chunks,
        servers: &servers,
        settings: &settings,
    };
    let explained = worst_cells.iter().take(MAX_EXPLAINED);
    evidence.explanations = explained.map(|worst| explain(worst, &context)).collect();
    if let Some(worst) = worst_cells.first() {
        let drift = drift_in_one_pair(&parts, &cells, worst);
        evidence.add_regression(worst_cells, drift);
    } else if let Some((cell, split)) = slow_kind(&parts, &cells, criteria) {
        evidence.explanations = vec![explain(cell, &context)];
        evidence.add_slow_kind(cell.clone(), split);
    }
    evidence.claim = claim::pass_headline(&cells, repeats);
    evidence.cells = cells;
    evidence.slowest_task = TaskTimeline::of_slowest(
        &[tables[0], tables[baselines.len()]].map(|(side, run)| (Some(side), run)),
    );
    Ok(evidence)
}

pub fn withhold(cells: &mut [Cell]) {
    for cell in cells {
        cell.status = Status::Unknown;
        cell.reason = Basis::NoVerdict;
    }
}

fn check_inputs(
    baselines: &[Measured],
    candidates: &[Measured],
    criteria: &Criteria,
) -> Result<()> {
    let runs = baselines.iter().chain(candidates);
    let categories = runs.flat_map(|run| run.rows.categories());
    criteria.check_classes(categories.map(|(category, _)| &category.class))?;
    refuse_duplicates(baselines)?;
    refuse_duplicates(candidates)
}

fn refuse_duplicates(runs: &[Measured]) -> Result<()> {
    let mut seen = BTreeSet::new();
    for run in runs.iter().filter(|run| !run.checksum.is_empty()) {
        let is_new = seen.insert(&run.checksum);
        if !is_new {
            return Err(Error::input(format!(
                "{}: this run is given twice for one side, which would pass for a repeat. Give \
                 each run once",
                run.origin
            )));
        }
    }
    Ok(())
}

/// Larger chunks may hide the pace of tokens, so a lower TPOT is then no proof of an improvement.
fn withdraw_faster_tpot(cells: &mut [Cell]) {
    for cell in cells {
        if cell.metric == Metric::Tpot && cell.status == Status::Improved {
            cell.status = Status::Unknown;
            cell.reason = Basis::LargerChunks;
        }
    }
}

fn server_metrics_of(summaries: &[Summary], side: Side) -> Vec<ServerMetrics> {
    let of_side = summaries.iter().filter(|run| run.side == Some(side));
    of_side.filter_map(|run| run.server.clone()).collect()
}

/// A baseline that shared its server flatters the candidate. A candidate that shared its server may
/// fail through no fault of its own.
fn shared_servers(servers: &BySide<Vec<ServerMetrics>>) -> Vec<Caveat> {
    let other_users = servers.each(|runs| runs.iter().find_map(|run| run.other_users()));
    let mut caveats = Vec::new();
    if let Some(detail) = other_users.baseline {
        caveats.push(CaveatDetail::UnfairBaseline(Box::new(detail)).no_pass());
    }
    if let Some(detail) = other_users.candidate {
        let detail = CaveatDetail::OfSide {
            side: Side::Candidate,
            origin: None,
            detail: Box::new(detail),
        };
        caveats.push(detail.no_verdict());
    }
    caveats
}

/// A kind of request may be too rare, or too quick, to move a percentile of its class. Its loss
/// counts if it is more than that class's p95 may lose.
fn slow_kind<'a>(
    parts: &[Part],
    cells: &'a [Cell],
    criteria: &Criteria,
) -> Option<(&'a Cell, Split)> {
    let tails = cells.iter().filter(|cell| {
        cell.quantile == Some(TAIL)
            && cell.metric != Metric::Stall
            && cell.reason != Basis::NoVerdict
    });
    let level = SERVER_ALARMS * share_of_alarms(parts, criteria) / tails.clone().count() as f64;
    tails.clone().find_map(|cell| {
        let split = Split::slow_kind(parts, &cell.class, cell.metric, level)?;
        let is_over = split.inside.ratio > 1.0 + cell.tolerance
            && split.inside.added_ms > cell.tolerance * cell.baseline_ms?;
        is_over.then_some((cell, split))
    })
}

fn runs_in(parts: &[Part]) -> usize {
    (parts.iter())
        .map(|part| part.runs.baseline + part.runs.candidate)
        .sum()
}

fn share_of_alarms(parts: &[Part], criteria: &Criteria) -> f64 {
    alarm_share(runs_in(parts) as f64 / 2.0) * criteria.alarm_share()
}

/// With several pairs the drift is measured, and the cells already allow for it.
fn drift_in_one_pair(parts: &[Part], cells: &[Cell], worst: &Cell) -> Option<CaveatDetail> {
    let [pairing] = Vec::from_iter(parts::pairings(parts))[..] else {
        return None;
    };
    let regressed: Vec<&Cell> = cells
        .iter()
        .filter(|cell| cell.status == Status::Regressed)
        .collect();
    drift::could_explain(pairing, &regressed, worst)
}

fn compare<'a>(
    baselines: &'a [Measured],
    candidates: &'a [Measured],
    criteria: &Criteria,
) -> (Vec<Cell>, Vec<Caveat>, Vec<Part<'a>>) {
    let refuse = |detail: CaveatDetail| (Vec::new(), vec![detail.no_verdict()], Vec::new());
    if let Some(other) = baselines
        .iter()
        .chain(candidates)
        .find(|table| !table.is_run())
    {
        return refuse(CaveatDetail::NotARun {
            origin: other.origin.clone(),
        });
    }
    let Some((parts, mut caveats)) = parts::parts(baselines, candidates) else {
        return refuse(CaveatDetail::Unpaired);
    };
    for pairing in parts::pairings(&parts) {
        add_new_kinds(
            &mut caveats,
            [pairing.caveats.clone(), comparability::of_work(pairing)].concat(),
        );
    }
    let alarm_share = share_of_alarms(&parts, criteria);
    let mut cells = if runs_in(&parts) == 2 {
        cells::judge(&parts[0], &criteria.tolerances, alarm_share)
    } else {
        repeats::judge(&parts, &criteria.tolerances, alarm_share)
    };
    cells.extend(error_rate::judge(&parts, &criteria.tolerances, alarm_share));
    (cells, caveats, parts)
}

pub fn describe(tables: &[(Side, &Measured)], claim: Claim) -> (Vec<Caveat>, Vec<Summary>) {
    let summaries: Vec<_> = tables
        .par_iter()
        .map(|(side, run)| Summary::of(run, Some(*side)))
        .collect();
    (caveats_of_runs(tables, &summaries, claim), summaries)
}

/// Each run's own caveats, said once if they hold for all runs and else with the run's name.
fn caveats_of_runs(
    tables: &[(Side, &Measured)],
    summaries: &[Summary],
    claim: Claim,
) -> Vec<Caveat> {
    let of_run = |((_, table), summary): (&(Side, &Measured), &Summary)| {
        [
            trust::caveats(table, summary),
            LossTally::of(&table.rows).caveats(claim),
        ]
        .concat()
    };
    let by_run: Vec<Vec<Caveat>> = tables.par_iter().zip(summaries).map(of_run).collect();
    let mut caveats = Vec::new();
    for ((side, table), of_table) in tables.iter().zip(&by_run) {
        for caveat in of_table {
            if by_run.iter().all(|others| others.contains(caveat)) {
                caveats.push(caveat.clone());
                continue;
            }
            let has_repeats = tables.len() > 2;
            let is_lost = matches!(caveat.detail, CaveatDetail::Lost(_));
            let is_note = caveat.effect == Effect::Note;
            // Repeats give the same note with other figures, so one note for each side is enough.
            let says_the_same = |said: &Caveat| {
                let CaveatDetail::OfSide { side: said_of, .. } = said.detail else {
                    return false;
                };
                said_of == *side && said.kind() == caveat.kind()
            };
            if is_lost || !(has_repeats && is_note && caveats.iter().any(says_the_same)) {
                let origin = (has_repeats && !is_note && !is_lost).then(|| table.origin.clone());
                let detail = CaveatDetail::OfSide {
                    side: *side,
                    origin,
                    detail: Box::new(caveat.detail.clone()),
                };
                caveats.push(Caveat { detail, ..*caveat });
            }
        }
    }
    caveats
}

/// Worst first. Failures come before latencies, which they also raise.
pub fn worst_cell_of_each_class(cells: &[Cell]) -> Vec<Cell> {
    let mut regressed: Vec<&Cell> = cells
        .iter()
        .filter(|cell| cell.status == Status::Regressed)
        .collect();
    let severity = |cell: &Cell| {
        (
            cell.requests_needed.is_none(),
            cell.ratio.unwrap_or(f64::MAX),
        )
    };
    regressed.sort_by(|a, b| {
        severity(b)
            .partial_cmp(&severity(a))
            .unwrap_or(std::cmp::Ordering::Equal)
    });
    let mut seen = BTreeSet::new();
    regressed.retain(|cell| seen.insert(&cell.class));
    regressed.into_iter().cloned().collect()
}

fn unpaired_cells(baseline: &Summary, candidate: &Summary, criteria: &Criteria) -> Vec<Cell> {
    let theirs: BTreeMap<_, _> = candidate
        .classes
        .iter()
        .map(|class| (&class.class, class))
        .collect();
    let mut both: Vec<[&ClassSummary; 2]> = baseline
        .classes
        .iter()
        .filter_map(|class| Some([class, *theirs.get(&class.class)?]))
        .collect();
    if both.len() < baseline.classes.len().max(candidate.classes.len()) {
        both.push([&baseline.total, &candidate.total]);
    }
    let mut cells = Vec::new();
    for sides in both {
        let class = &sides[0].class;
        let requests = sides[0].requests.min(sides[1].requests);
        for (metric, (index, q)) in Metric::PAIRED
            .into_iter()
            .flat_map(|metric| QUANTILES.into_iter().enumerate().map(move |q| (metric, q)))
        {
            let values = sides.map(|side| {
                side.latency_ms
                    .get(&metric)
                    .map(|spread| [spread.p50, spread.p95, spread.p99][index])
            });
            if values != [None; 2] {
                cells.push(Cell::new(
                    class,
                    metric,
                    Some(q),
                    values,
                    requests,
                    &criteria.tolerances,
                ));
            }
        }
        cells.push(Cell::new(
            class,
            Metric::ErrorRate,
            None,
            sides.map(|side| side.error_rate),
            requests,
            &criteria.tolerances,
        ));
    }
    cells
}
