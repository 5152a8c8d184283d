//! The caveats of one table, taken alone. Whatever withholds a verdict from a finished run is found
//! in its columns, so that it survives a program that drops the manifest.

use std::collections::{BTreeMap, BTreeSet};

use super::server_gone::server_gone;
use super::{delivery, shards};
use crate::analysis::caveat::{Caveat, Effect};
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::losses::{Claim, LossTally};
use crate::analysis::metric::Metric;
use crate::analysis::policy::{
    FEW_HITS, KEPT_UP, LAG_MOVED_SHARE, LAG_NOISE_MS, LATE_MS, LATE_SHARE, LINKED_SHARE,
    LOST_OF_A_CLASS, MIN_FOLLOW_UPS, MOST_FAILURES, SPARED_SHARE, TOKEN_TOLERANCE, TOLERATED_SHARE,
    WAITED_SHARE,
};
use crate::analysis::sample::{Category, Sample};
use crate::analysis::samples::{Measured, Samples, by_class};
use crate::analysis::stats::quantile::{self, Selection};
use crate::analysis::summary::audit::Audit;
use crate::analysis::summary::server_metrics::ServerMetrics;
use crate::analysis::summary::table::Summary;
use crate::analysis::tasks::Tasks;
use crate::keyword::Keyword;
use crate::trace::{
    CountSource, Harm, Loss, Outcome, Reason, ReplayRecord, ReplicaSign, key_in_copy,
};
use crate::units::share;

pub fn caveats(table: &Measured, summary: &Summary) -> Vec<Caveat> {
    let rows = &table.rows;
    let mut caveats: Vec<Caveat> = table
        .notes
        .iter()
        .map(|note| CaveatDetail::Input(note.clone()).note())
        .collect();
    if let Some(record) = &table.manifest.replay
        && table.manifest.is_unfinished()
    {
        caveats.push(
            CaveatDetail::Unfinished {
                rows: rows.len(),
                planned: record.planned,
            }
            .no_verdict(),
        );
    }
    if let Some(audit) = &summary.audit {
        caveats.extend(of_run(table, audit));
    }
    let is_predicted = rows.any(|row| row.predicted);
    if is_predicted {
        caveats.push(CaveatDetail::Predicted.no_verdict());
    }
    caveats.extend(unknown_outcomes(rows));
    caveats.extend(few_links(rows).map(CaveatDetail::note));
    caveats.extend(unknown_content(rows));
    if let Some(rate) = summary
        .total
        .error_rate
        .filter(|rate| *rate > MOST_FAILURES)
    {
        caveats.push(
            CaveatDetail::MostlyFailed {
                rate,
                failures: summary.total.failed.clone(),
            }
            .no_pass(),
        );
    }
    caveats.extend(estimates(rows));
    caveats.extend(delivery::bursts(table));
    caveats.extend(without_output(table));
    caveats.extend(cache_count(table));
    if let Some(record) = &table.manifest.replay {
        if !record.losses_in_rows {
            caveats.extend(losses_in_manifest(record));
        }
        let problems = record
            .telemetry
            .iter()
            .flat_map(|telemetry| &telemetry.problems);
        caveats.extend(problems.map(|problem| CaveatDetail::Telemetry(problem.clone()).note()));
        caveats.extend(summary.server.iter().flat_map(ServerMetrics::caveats));
        if record.server.simulated && !is_predicted {
            caveats.push(CaveatDetail::Simulated.note());
        }
    }
    caveats
}

/// The caveats that only a replay can have, since only a replay has a plan to be held to.
fn of_run(run: &Measured, audit: &Audit) -> Vec<Caveat> {
    let rows = &run.rows;
    let mut caveats = Vec::from_iter(server_gone(run));
    caveats.extend(shards::caveats(run));
    caveats.extend(resends(audit));
    caveats.extend(few_hits(audit));
    if let Some(load) = audit.load
        && load.offered_share < KEPT_UP
    {
        let share = load.offered_share;
        caveats.push(CaveatDetail::LoadFellBehind { share }.note());
    }
    caveats.extend(several_models(rows, audit));
    caveats.extend(lag(rows));
    caveats.extend(duplicates(rows));
    caveats.extend(unmeasured(rows));
    if share(audit.waited, rows.len()) > WAITED_SHARE {
        let requests = audit.waited;
        caveats.push(CaveatDetail::Waits { requests }.note());
    }
    caveats.extend(not_sent(rows));
    caveats.extend(off_plan(audit));
    if !run.manifest.is_unfinished() {
        caveats.extend(rows_off_plan(audit));
    }
    caveats
}

/// Nothing says which rows these losses belong to, so they count for any part of the run too.
fn losses_in_manifest(record: &ReplayRecord) -> Vec<Caveat> {
    let mut caveats = Vec::new();
    for (what, &requests) in &record.not_reproduced {
        let is_work = Loss::ALL
            .iter()
            .any(|loss| loss.description() == what && loss.harm() == Harm::Work);
        let matters = is_work && share(requests, record.planned) >= LOST_OF_A_CLASS;
        let effect = if matters {
            Effect::NoPass
        } else {
            Effect::Note
        };
        caveats.push(
            CaveatDetail::NotReproduced {
                what: what.clone(),
                requests,
            }
            .with(effect),
        );
    }
    caveats
}

/// Lag matters if taking it out would move a quantile, or if many requests went out clearly late.
fn lag(rows: &Samples) -> Option<Caveat> {
    let scored = || rows.iter().filter(|row| row.scored);
    if scored().all(|row| {
        row.lag_us
            .is_none_or(|us| us.abs() as f64 / 1e3 <= LAG_NOISE_MS)
    }) {
        return None;
    }
    // The first latency of a request, which lag distorts the most, and that lag.
    let timed = |row: &Sample| {
        Some((
            row.ttft_us.or(row.e2e_us)? as f64 / 1e3,
            row.lag_us?.abs() as f64 / 1e3,
        ))
    };
    let mut late = 0;
    let classes = by_class(scored(), |[with_lag, without]: &mut [Vec<f64>; 2], row| {
        if let Some((latency, lag)) = timed(row) {
            with_lag.push(latency);
            without.push(latency - lag);
            late += usize::from(lag > LATE_MS.max(2.0 * LAG_MOVED_SHARE * latency));
        }
    });
    let moves_a_quantile = |mut sides: [Vec<f64>; 2]| {
        let requests = sides[0].len();
        let [mut with_lag, mut without] = sides.each_mut().map(|values| Selection::new(values));
        let judged = [0.5, 0.95, 0.99]
            .into_iter()
            .filter(|q| requests >= quantile::well_sampled_from(*q));
        let mut quantiles =
            judged.filter_map(|q| with_lag.next_quantile(q).zip(without.next_quantile(q)));
        quantiles.any(|(with, without)| with - without > LAG_NOISE_MS.max(LAG_MOVED_SHARE * with))
    };
    let many_late = late > 1 && share(late, rows.count(|row| row.scored)) > LATE_SHARE;
    (classes.into_values().any(moves_a_quantile) || many_late).then(|| {
        let mut lags: Vec<f64> = scored().filter_map(|row| Some(timed(&row)?.1)).collect();
        CaveatDetail::ClientLag {
            p99_ms: quantile::of_unsorted(&mut lags, 0.99).unwrap_or(0.0),
        }
        .no_verdict()
    })
}

/// A row that was sent and lacks its lag or its latency could hide anything.
fn unmeasured(rows: &Samples) -> Option<Caveat> {
    let lacking = rows.count_by_class(
        |row| row.scored,
        |row| !row.has_lag || row.succeeded && !row.has_e2e,
    );
    let (class, (requests, _)) = lacking
        .into_iter()
        .find(|(_, (lacking, all))| share(*lacking, *all) > TOLERATED_SHARE)?;
    Some(CaveatDetail::LacksTimes { class, requests }.no_verdict())
}

/// Requests that ended nobody knows how may be all the failures, or all the successes.
fn unknown_outcomes(rows: &Samples) -> Option<Caveat> {
    let requests = rows.count(|row| row.outcome.is_none());
    let effect = if share(requests, rows.len()) > TOLERATED_SHARE {
        Effect::NoVerdict
    } else {
        Effect::NoPass
    };
    // A made-up trace marks the clients that hang up, and has no other outcomes.
    let has_results = rows.any(|row| {
        row.outcome
            .is_some_and(|outcome| outcome != Outcome::Cancelled)
    });
    (requests > 0 && has_results).then(|| {
        CaveatDetail::UnknownOutcomes {
            requests,
            of: rows.len(),
        }
        .with(effect)
    })
}

/// A class that a server was largely spared cannot be said to be unharmed, or to meet an SLO. What
/// the trace itself could not supply does not count.
pub fn classes_not_served(run: &Measured) -> impl Iterator<Item = Caveat> + use<> {
    let is_wanted = |row: &Category| {
        !row.warmup
            && !matches!(
                row.reason,
                Some(Reason::SourceFailed | Reason::NoTokenCounts)
            )
    };
    let classes = run
        .rows
        .count_by_class(is_wanted, |row| row.outcome == Some(Outcome::Skipped));
    classes
        .into_iter()
        .filter_map(|(class, (skipped, wanted))| {
            let share = share(skipped, wanted);
            (share > SPARED_SHARE).then(|| CaveatDetail::ClassSkipped { class, share }.no_pass())
        })
}

/// A server that served fewer tokens than were asked has not been put to the test.
pub fn classes_served_short(run: &Measured) -> impl Iterator<Item = Caveat> + use<> {
    let completed = run
        .rows
        .iter()
        .filter(|row| row.scored && row.outcome == Some(Outcome::Ok));
    let classes = by_class(completed, |sums: &mut [(u64, u64); 2], row| {
        let counts = [
            row.input_tokens.zip(row.planned_input_tokens),
            row.output_tokens.zip(row.planned_output_tokens),
        ];
        for (sum, (served, asked)) in sums.iter_mut().zip(counts.map(Option::unwrap_or_default)) {
            sum.0 += u64::from(served);
            sum.1 += u64::from(asked);
        }
    });
    classes.into_iter().filter_map(|(class, sums)| {
        let [input, output] = sums.map(|(served, asked)| {
            if asked == 0 {
                1.0
            } else {
                share(served, asked)
            }
        });
        let share = input.min(output);
        (share < 1.0 - TOKEN_TOLERANCE)
            .then(|| CaveatDetail::ClassServedShort { class, share }.no_pass())
    })
}

fn duplicates(rows: &Samples) -> Option<Caveat> {
    let mut keys = Vec::with_capacity(rows.len());
    rows.iter()
        .for_each(|row| keys.push(key_in_copy(row.id, row.copy)));
    keys.sort_unstable();
    keys.dedup();
    (keys.len() < rows.len()).then(|| {
        CaveatDetail::DuplicateRows {
            rows: rows.len() - keys.len(),
        }
        .no_verdict()
    })
}

fn not_sent(rows: &Samples) -> impl Iterator<Item = Caveat> {
    let mut reasons: BTreeMap<Option<Reason>, usize> = BTreeMap::new();
    for (category, number) in rows.categories() {
        let is_a_loss = matches!(
            category.reason,
            Some(Reason::NoTokenCounts | Reason::OverContext)
        );
        if !is_a_loss && (category.reason.is_some() || category.outcome == Some(Outcome::Skipped)) {
            *reasons.entry(category.reason).or_default() += number;
        }
    }
    reasons.into_iter().map(|(reason, requests)| {
        let effect = match reason {
            Some(
                Reason::Interrupted | Reason::ErrorStop | Reason::QueueStop | Reason::ClientLimit,
            ) => Effect::NoVerdict,
            Some(Reason::InFlightCap) if share(requests, rows.len()) > TOLERATED_SHARE => {
                Effect::NoVerdict
            }
            _ => Effect::Note,
        };
        CaveatDetail::NotSent {
            reason,
            requests,
            of: rows.len(),
        }
        .with(effect)
    })
}

fn off_plan(audit: &Audit) -> impl Iterator<Item = Caveat> {
    let fits = [
        ("prompt", &audit.input_tokens),
        ("output", &audit.output_tokens),
    ]
    .into_iter();
    let off = fits.filter(|(_, fit)| {
        fit.asked > 0 && (share(fit.served, fit.asked) - 1.0).abs() > TOKEN_TOLERANCE
    });
    off.map(|(what, fit)| {
        CaveatDetail::TokensOffPlan {
            what,
            served: fit.served,
            asked: fit.asked,
        }
        .note()
    })
}

/// Whether rows that both sides lack matter is the user's call: they may have filtered on purpose.
fn rows_off_plan(audit: &Audit) -> Option<Caveat> {
    let planned = audit
        .planned
        .filter(|planned| *planned != audit.reported as u64)?;
    Some(
        CaveatDetail::RowsOffPlan {
            planned,
            rows: audit.reported,
        }
        .note(),
    )
}

/// The share of the completed requests whose token counts are estimates.
pub fn estimated_share(rows: &Samples) -> f64 {
    let is_completed = |row: &Category| row.outcome == Some(Outcome::Ok);
    let is_estimated = |row: &Category| {
        [row.input_source, row.output_source].contains(&Some(CountSource::Estimate))
    };
    share(
        rows.count(|row| is_completed(row) && is_estimated(row)),
        rows.count(is_completed),
    )
}

fn estimates(rows: &Samples) -> Option<Caveat> {
    let share = estimated_share(rows);
    (share > 0.0).then(|| CaveatDetail::EstimatedCounts { share }.note())
}

/// A connection that closes as idle just under a request is rare. More than that may be dropped
/// requests.
fn resends(audit: &Audit) -> Option<Caveat> {
    let is_rare = audit.resent <= 2 || share(audit.resent, audit.sent) <= TOLERATED_SHARE;
    let effect = if is_rare {
        Effect::Note
    } else {
        Effect::NoPass
    };
    (audit.resent > 0).then(|| {
        CaveatDetail::Resent {
            requests: audit.resent,
        }
        .with(effect)
    })
}

pub fn few_links(rows: &Samples) -> Option<CaveatDetail> {
    let Tasks {
        follow_ups, linked, ..
    } = rows.tasks;
    (follow_ups >= MIN_FOLLOW_UPS && share(linked, follow_ups) < LINKED_SHARE).then_some(
        CaveatDetail::FewLinks {
            linked,
            of: follow_ups,
        },
    )
}

fn unknown_content(rows: &Samples) -> Option<Caveat> {
    let prompts = rows.count(|row| row.has_unknown_input);
    let replies = rows.count(|row| row.has_unknown_output);
    (prompts + replies > 0).then(|| CaveatDetail::UnknownContent { prompts, replies }.note())
}

fn few_hits(audit: &Audit) -> Option<Caveat> {
    let (expected, reported) = audit
        .expected_cached_share
        .zip(audit.reported_cached_share)?;
    (reported < expected - FEW_HITS)
        .then(|| CaveatDetail::FewCacheHits { reported, expected }.note())
}

fn several_models(rows: &Samples, audit: &Audit) -> Option<Caveat> {
    let asked: BTreeSet<_> = rows
        .categories()
        .filter_map(|(category, _)| category.model.as_ref())
        .collect();
    let served = &audit.served_models;
    (served.len() > asked.len().max(1))
        .then(|| CaveatDetail::SeveralModels(served.keys().cloned().collect()).note())
}

fn without_output(table: &Measured) -> Option<Caveat> {
    let rows = &table.rows;
    if !rows.any(|row| row.showed_nothing) || !table.shows_its_streams() {
        return None;
    }
    let streams = rows
        .iter()
        .filter(|row| !row.warmup && row.showed_nothing && Metric::Ttft.of(row).is_none())
        .count();
    (streams > 0).then(|| CaveatDetail::NoOutput { streams }.narrowing())
}

fn cache_count(table: &Measured) -> Option<Caveat> {
    let requests = table.rows.count(|row| row.has_impossible_cache_count);
    let known_fault = table
        .manifest
        .replay
        .as_ref()
        .and_then(|record| record.server.cache_count);
    let detail = known_fault.map(CaveatDetail::UntrustedCacheCount);
    detail
        .or((requests > 0).then_some(CaveatDetail::ImpossibleCacheCounts { requests }))
        .map(CaveatDetail::note)
}

/// What makes a run unfit to stand for one replica that has all of its work and nobody else's.
pub fn spoils_a_model(run: &Measured) -> Vec<Caveat> {
    let mut caveats = LossTally::of(&run.rows).caveats(Claim::Load);
    caveats.retain(
        |caveat| matches!(&caveat.detail, CaveatDetail::Lost(lost) if lost.loss.is_of_server()),
    );
    caveats.extend(classes_served_short(run));
    if let Some(server) = ServerMetrics::of(run) {
        caveats.extend(server.other_users().map(CaveatDetail::no_verdict));
        let counts_a_part = server
            .caveats()
            .any(|caveat| matches!(caveat.detail, CaveatDetail::FewerCounted { .. }));
        if counts_a_part {
            caveats.push(CaveatDetail::SeveralReplicas(ReplicaSign::Counters).no_verdict());
        }
    }
    caveats
}
