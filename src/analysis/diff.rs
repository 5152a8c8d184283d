//! Compares runs of a baseline with runs of a candidate.

use std::collections::{BTreeMap, BTreeSet};

use super::caveat::{Caveat, Effect, Kind};
use super::cells::{self, Cell, MIN_PAIRS, QUANTILES, Status};
use super::class_summary::ClassSummary;
use super::delivery::ChunkChange;
use super::explain::{self, Explanation};
use super::metric::Metric;
use super::pairing::{self, Pairing};
use super::report::{Criteria, Report, Side, Verdict};
use super::summary::Summary;
use super::witness::{self, Witness};
use super::{comparability, repeats, trust, versions};
use crate::error::{Error, Result};
use crate::trace::Table;
use crate::units::{change, counted, share};

/// Classes too small to judge may make up this much of the traffic, and the rest can still pass.
const UNJUDGED_SHARE: f64 = 0.10;
const MAX_EXPLAINED: usize = 8;

/// Runs are paired in the order given. If one side has fewer, its runs are used again.
pub fn diff(baselines: &[Table], candidates: &[Table], criteria: &Criteria) -> Result<Report> {
    criteria.check_classes(baselines.iter().chain(candidates))?;
    for runs in [baselines, candidates] {
        let mut seen = BTreeSet::new();
        if let Some(twice) = runs.iter().find(|run| !run.checksum.is_empty() && !seen.insert(&run.checksum)) {
            return Err(Error::input(format!(
                "{}: this run is given twice for one side, which would pass for a repeat. Give each run once",
                twice.origin
            )));
        }
    }
    let tables: Vec<(Side, &Table)> = baselines
        .iter()
        .map(|run| (Side::Baseline, run))
        .chain(candidates.iter().map(|run| (Side::Candidate, run)))
        .collect();
    let [timed_baselines, timed_candidates] = versions::timed_alike(baselines, candidates);
    // The summaries and the test are independent, and each is about half of the work.
    let (described, (mut cells, mut caveats, pairings)) = std::thread::scope(|scope| {
        let described = scope.spawn(|| {
            let summaries: Vec<_> = tables.iter().map(|(side, run)| Summary::of(run, Some(*side))).collect();
            (own_doubts(&tables, &summaries), summaries)
        });
        let compared = compare(&timed_baselines, &timed_candidates, criteria);
        (described.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), compared)
    });
    let (doubts, summaries) = described;
    caveats.extend(versions::doubt(baselines, candidates, &caveats));
    let chunks = ChunkChange::of(baselines, candidates);
    caveats.extend(chunks.map(ChunkChange::caveat));
    let is_faster = |cell: &&mut Cell| cell.metric == Metric::Tpot && cell.status == Status::Improved;
    for cell in cells.iter_mut().filter(is_faster).filter(|_| chunks.is_some_and(ChunkChange::has_grown)) {
        cell.status = Status::Unknown;
        cell.reason = "larger chunks may hide the pace of tokens";
    }
    caveats.extend(doubts);
    let servers = |side| {
        summaries.iter().filter(move |run| run.side == Some(side)).filter_map(|run| run.server.as_ref())
    };
    caveats.extend(servers(Side::Baseline).find_map(Witness::handicap));
    let server_changes = witness::changes(
        &servers(Side::Baseline).collect::<Vec<_>>(),
        &servers(Side::Candidate).collect::<Vec<_>>(),
    );
    caveats.extend(comparability::of_manifests(baselines, candidates));
    if pairings.is_empty() {
        cells = unpaired_cells(&summaries[0], &summaries[baselines.len()], criteria);
    }
    if caveats.iter().any(|caveat| caveat.effect == Effect::NoVerdict) {
        cells.iter_mut().for_each(|cell| (cell.status, cell.reason) = (Status::Unknown, "no verdict"));
    } else {
        caveats.extend(limits_of(&cells));
        caveats.extend(
            (baselines.len().min(candidates.len()) == 1).then(|| {
                Kind::OnePair.note("one run a side cannot tell a regression from drift between runs")
            }),
        );
    }
    cells.sort_by(|a, b| (&a.class, a.metric).cmp(&(&b.class, b.metric)));

    let hurt = worst_cell_of_each_class(&cells);
    let regression = hurt.first().map(|worst| {
        let mut names: Vec<String> = hurt.iter().take(4).map(|cell| cell.class.to_string()).collect();
        names.extend((hurt.len() > 4).then(|| format!("{} more", hurt.len() - 4)));
        let whose =
            if hurt.len() > 1 { format!("are hurt; worst, {}", worst.class) } else { "is hurt".into() };
        format!("{} {whose}: {}", names.join(", "), worst.describe())
    });
    let explanations = hurt
        .iter()
        .take(MAX_EXPLAINED)
        .map(|worst| explanation(worst, &pairings, chunks).with_server(&server_changes))
        .collect();
    let mut report = Report {
        cells,
        explanations,
        ..Report::conclude(summaries, candidates, criteria, caveats, regression)
    };
    if report.verdict == Some(Verdict::Pass) {
        report.headline = pass_headline(&report.cells);
    }
    Ok(report)
}

fn compare<'a>(
    baselines: &'a [Table],
    candidates: &'a [Table],
    criteria: &Criteria,
) -> (Vec<Cell>, Vec<Caveat>, Vec<Pairing<'a>>) {
    let refuse =
        |kind: Kind, message: String| (Vec::new(), vec![kind.caveat(Effect::NoVerdict, message)], Vec::new());
    if let Some(other) = baselines.iter().chain(candidates).find(|table| !table.is_run()) {
        return refuse(
            Kind::NotARun,
            format!(
                "{} is not a run of `tailgate replay`, so these are numbers without a verdict",
                other.origin
            ),
        );
    }
    let runs =
        baselines.iter().cycle().zip(candidates.iter().cycle()).take(baselines.len().max(candidates.len()));
    let Some(pairings) = runs
        .map(|(baseline, candidate)| pairing::pair(&baseline.rows, &candidate.rows))
        .collect::<Option<Vec<_>>>()
    else {
        return refuse(
            Kind::Unpaired,
            "the runs have no request in common, so these are numbers without a verdict".into(),
        );
    };
    let mut caveats: Vec<Caveat> = Vec::new();
    for pairing in &pairings {
        let mut own = [pairing.caveats.clone(), comparability::of_work(pairing)].concat();
        // Later pairs mostly say the same with other figures.
        own.retain(|caveat| {
            caveats.iter().all(|said| (said.kind, said.effect) != (caveat.kind, caveat.effect))
        });
        caveats.append(&mut own);
    }
    // Pairs that each agree within themselves may still be of different traces or speeds.
    for later in &baselines[1..] {
        let alike = pairing::pair(&baselines[0].rows, &later.rows)
            .is_some_and(|pairing| pairing.caveats.iter().all(|caveat| caveat.effect != Effect::NoVerdict));
        caveats.extend((!alike).then(|| {
            Kind::ScheduleDiffers.caveat(
                Effect::NoVerdict,
                format!("{} is no repeat of {}", later.origin, baselines[0].origin),
            )
        }));
    }
    let judged = pairings.iter().map(|pairing| cells::judge(pairing, &criteria.tolerances)).collect();
    (repeats::combine(judged, baselines.len().min(candidates.len()), &criteria.tolerances), caveats, pairings)
}

/// Each run's own caveats, said once if they hold for all runs and else with the run's name.
fn own_doubts(tables: &[(Side, &Table)], summaries: &[Summary]) -> Vec<Caveat> {
    let doubts: Vec<Vec<Caveat>> =
        tables.iter().zip(summaries).map(|((_, table), summary)| trust::doubts(table, summary)).collect();
    let mut caveats = Vec::new();
    for ((side, table), own) in tables.iter().zip(&doubts) {
        for caveat in own {
            let name = if tables.len() > 2 && caveat.effect != Effect::Note {
                format!("{side} {}", table.origin)
            } else {
                side.to_string()
            };
            let everywhere = doubts.iter().all(|others| others.contains(caveat));
            let message =
                if everywhere { caveat.message.clone() } else { format!("{name}: {}", caveat.message) };
            // Repeats say the same with other figures; once a side is enough for a note.
            let repeated = |said: &Caveat| {
                caveat.effect == Effect::Note
                    && said.kind == caveat.kind
                    && tables.len() > 2
                    && !everywhere
                    && said.message.starts_with(&name)
            };
            if !caveats.iter().any(repeated) {
                caveats.push(Caveat { message, ..caveat.clone() });
            }
        }
    }
    caveats
}

/// What the cells could not see.
fn limits_of(cells: &[Cell]) -> Vec<Caveat> {
    let classes: Vec<&Cell> = cells.iter().filter(|cell| cell.metric == Metric::ErrorRate).collect();
    let small: Vec<&Cell> = classes.iter().copied().filter(|cell| cell.requests < MIN_PAIRS).collect();
    let requests = |cells: &[&Cell]| cells.iter().map(|cell| cell.requests).sum::<usize>();
    let mut caveats = Vec::new();
    if !small.is_empty() || classes.is_empty() {
        let blocks =
            small.len() == classes.len() || share(requests(&small), requests(&classes)) > UNJUDGED_SHARE;
        let mut names: Vec<String> =
            small.iter().take(5).map(|cell| format!("{} has {}", cell.class, cell.requests)).collect();
        names.extend((small.len() > 5).then(|| format!("and {} more", small.len() - 5)));
        let message = format!(
            "too few requests to judge: a class needs {MIN_PAIRS}, and {}",
            if names.is_empty() { "none was measured".into() } else { names.join(", ") }
        );
        caveats.push(Kind::TooFewSamples.caveat(if blocks { Effect::NoPass } else { Effect::Note }, message));
    }
    let thin = cells
        .iter()
        .filter(|cell| {
            cell.status == Status::Unknown && cell.requests >= MIN_PAIRS && cell.requests_needed.is_some()
        })
        .count();
    caveats.extend((thin > 0).then(|| {
        Kind::TooFewSamples.note(format!(
            "{} are under-sampled: p95 needs 200 requests of a class, p99 1,000",
            counted(thin, "tail cell")
        ))
    }));
    let by_ratio = |a: &&Cell, b: &&Cell| a.ratio.unwrap_or(f64::MAX).total_cmp(&b.ratio.unwrap_or(f64::MAX));
    let suspect =
        cells.iter().filter(|cell| cell.suspect).max_by(by_ratio).map(|cell| (Effect::NoPass, cell));
    let over = cells
        .iter()
        .filter(|cell| {
            cell.status == Status::Unknown && cell.requests >= MIN_PAIRS && cell.past_tolerance().0
        })
        .filter(|cell| cell.requests_needed.is_none() || cell.ratio > Some(2.0))
        .max_by(by_ratio)
        .map(|cell| (Effect::Note, cell));
    if cells.iter().all(|cell| cell.status != Status::Regressed) {
        caveats.extend(suspect.or(over).map(|(effect, cell)| {
            Kind::Unconfirmed.caveat(
                effect,
                format!("{} may be hurt, but it is not confirmed: {}", cell.class, cell.describe()),
            )
        }));
    }
    caveats
}

/// Worst first. Failures come before latencies, which they also raise.
fn worst_cell_of_each_class(cells: &[Cell]) -> Vec<&Cell> {
    let mut regressed: Vec<&Cell> = cells.iter().filter(|cell| cell.status == Status::Regressed).collect();
    let gravity = |cell: &Cell| (cell.requests_needed.is_none(), cell.ratio.unwrap_or(f64::MAX));
    regressed.sort_by(|a, b| gravity(b).partial_cmp(&gravity(a)).unwrap_or(std::cmp::Ordering::Equal));
    let mut seen = BTreeSet::new();
    regressed.retain(|cell| seen.insert(&cell.class));
    regressed
}

fn explanation(worst: &Cell, pairings: &[Pairing], chunks: Option<ChunkChange>) -> Explanation {
    let mut pairs = Vec::new();
    for pairing in pairings {
        let start = pairing
            .classes
            .values()
            .filter_map(|pairs| Some(pairs.first()?.baseline.scheduled_us()))
            .min()
            .unwrap_or(0);
        pairs.extend(
            pairing
                .classes
                .get(&worst.class)
                .into_iter()
                .flatten()
                .map(|pair| (*pair, pair.baseline.scheduled_us() - start)),
        );
    }
    explain::explain(worst, &pairs, chunks.filter(|chunks| chunks.has_grown()))
}

/// A pass means that none was found, so it says how large one could have hidden.
fn pass_headline(cells: &[Cell]) -> String {
    let blindest = |q| {
        let judged = cells.iter().filter(|cell| {
            cell.quantile == Some(q) && cell.metric != Metric::Stall && cell.requests_needed.is_none()
        });
        judged
            .filter_map(|cell| cell.detectable)
            .reduce(f64::max)
            .map(|smallest| format!("{} at p{}", change(1.0 + smallest), q * 100.0))
    };
    format!(
        "no regression found; the smallest that would have shown everywhere is {}",
        QUANTILES.into_iter().filter_map(blindest).collect::<Vec<_>>().join(", ")
    )
}

fn unpaired_cells(baseline: &Summary, candidate: &Summary, criteria: &Criteria) -> Vec<Cell> {
    let theirs: BTreeMap<_, _> = candidate.classes.iter().map(|class| (&class.class, class)).collect();
    let mut both: Vec<[&ClassSummary; 2]> =
        baseline.classes.iter().filter_map(|class| Some([class, *theirs.get(&class.class)?])).collect();
    if both.len() < baseline.classes.len().max(candidate.classes.len()) {
        both.push([&baseline.total, &candidate.total]);
    }
    let mut cells = Vec::new();
    for sides in both {
        let (class, requests) = (&sides[0].class, sides[0].requests.min(sides[1].requests));
        for (metric, (place, q)) in Metric::PAIRED
            .into_iter()
            .flat_map(|metric| QUANTILES.into_iter().enumerate().map(move |q| (metric, q)))
        {
            let values = sides.map(|side| {
                side.latency_ms.get(&metric).map(|spread| [spread.p50, spread.p95, spread.p99][place])
            });
            cells.extend(
                (values != [None; 2])
                    .then(|| Cell::new(class, metric, Some(q), values, requests, &criteria.tolerances)),
            );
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
