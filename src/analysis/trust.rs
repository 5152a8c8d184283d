//! What is doubtful about one table, taken alone. Whatever withholds a verdict is found in its columns,
//! so that it survives a program that drops the manifest.

use super::audit::Audit;
use super::caveat::{Caveat, Effect, Kind};
use super::metric::Metric;
use super::quantile::{self, quantile};
use super::summary::{Summary, by_class};
use super::witness::Witness;
use super::{delivery, failures, shards};
use crate::trace::{CacheCount, CountSource, Outcome, Reason, Row, Table};
use crate::units::{count, counted, latency, percent, share};

/// The share of rows that may be missing or skipped before a verdict is withheld.
pub const TOLERATED_SHARE: f64 = 0.01;
/// Served tokens may be this far off what was asked, or off the other side's.
pub const TOKEN_TOLERANCE: f64 = 0.05;

pub fn doubts(table: &Table, summary: &Summary) -> Vec<Caveat> {
    let mut caveats: Vec<Caveat> = table.notes.iter().map(|note| Kind::Input.note(note)).collect();
    let rows = &table.rows;
    if table.is_run() {
        caveats.extend(failures::server_gone(table));
        caveats.extend(shards::doubts(table));
        caveats.extend(
            summary
                .audit
                .iter()
                .flat_map(|audit| [resends(audit), few_hits(audit), several_models(table, audit)])
                .flatten(),
        );
        caveats.extend([lag(rows), duplicates(rows), unmeasured(rows), waits(summary)].into_iter().flatten());
        caveats.extend(not_sent(rows));
        caveats.extend(off_plan(summary));
    }
    caveats.extend(unknown_outcomes(rows));
    if let Some(rate) = summary.total.error_rate.filter(|rate| *rate > 0.5) {
        caveats.push(Kind::MostlyFailed.caveat(
            Effect::NoPass,
            format!("{} of the requests failed ({})", percent(rate), summary.total.failed),
        ));
    }
    caveats.extend(
        [estimates(rows), delivery::bursts(table), without_output(rows), cache_count(table)]
            .into_iter()
            .flatten(),
    );
    if let Some(replay) = &table.manifest.replay {
        caveats.extend(replay.not_reproduced.iter().map(|(what, requests)| {
            Kind::NotReproduced.note(format!("not reproduced in {}: {what}", counted(*requests, "request")))
        }));
        let problems = replay.telemetry.iter().flat_map(|telemetry| &telemetry.problems);
        caveats.extend(problems.map(|problem| Kind::Telemetry.note(problem)));
        caveats.extend(summary.server.iter().flat_map(Witness::doubts));
        caveats.extend(replay.server.simulated.then(|| Kind::Simulated.note("the server is simulated")));
    }
    caveats
}

/// Lag matters if taking it out would move a quantile, or if many requests went out clearly late.
fn lag(rows: &[Row]) -> Option<Caveat> {
    const NOISE_MS: f64 = 5.0;
    const MOVED: f64 = 0.05;
    const LATE_MS: f64 = 25.0;
    const LATE_SHARE: f64 = 0.02;
    // The first latency of a request, which lag distorts the most, and that lag.
    let timed = |row: &Row| Some((row.ttft_us.or(row.e2e_us)? as f64 / 1e3, row.lag_us?.abs() as f64 / 1e3));
    let scored = || rows.iter().filter(|row| row.scored());
    if scored().all(|row| row.lag_us.is_none_or(|us| us.abs() as f64 / 1e3 <= NOISE_MS)) {
        return None;
    }
    let moves_a_quantile = |rows: &Vec<&Row>| {
        let with_lag = quantile::sorted(rows.iter().filter_map(|row| Some(timed(row)?.0)));
        let without =
            quantile::sorted(rows.iter().filter_map(|row| timed(row).map(|(latency, lag)| latency - lag)));
        let judged =
            [0.5, 0.95, 0.99].into_iter().filter(|q| with_lag.len() >= quantile::well_sampled_from(*q));
        judged
            .filter_map(|q| quantile(&with_lag, q).zip(quantile(&without, q)))
            .any(|(with, without)| with - without > NOISE_MS.max(MOVED * with))
    };
    let late =
        scored().filter_map(timed).filter(|(latency, lag)| *lag > LATE_MS.max(2.0 * MOVED * latency)).count();
    let many_late = late > 1 && share(late, scored().count()) > LATE_SHARE;
    (many_late || by_class(scored()).values().any(moves_a_quantile)).then(|| {
        let p99 =
            quantile(&quantile::sorted(scored().filter_map(|row| Some(timed(row)?.1))), 0.99).unwrap_or(0.0);
        Kind::ClientLag.caveat(
            Effect::NoVerdict,
            format!(
                "the client sent late (p99 lag {}), enough to change the result; the server is not to blame",
                latency(p99)
            ),
        )
    })
}

/// A row that was sent and lacks its lag or its latency could hide anything.
fn unmeasured(rows: &[Row]) -> Option<Caveat> {
    let lacks = |row: &Row| row.lag_us.is_none() || row.succeeded() && row.e2e_us.is_none();
    rows.iter().find(|row| row.scored() && lacks(row))?;
    by_class(rows.iter().filter(|row| row.scored())).into_iter().find_map(|(class, rows)| {
        let lacking = rows.iter().filter(|row| lacks(row)).count();
        (share(lacking, rows.len()) > TOLERATED_SHARE).then(|| {
            Kind::Unmeasured.caveat(
                Effect::NoVerdict,
                format!("{} of {class} lack lag_us or e2e_us", counted(lacking, "request")),
            )
        })
    })
}

/// Requests that ended nobody knows how may be all the failures, or all the successes.
fn unknown_outcomes(rows: &[Row]) -> Option<Caveat> {
    let unknown = rows.iter().filter(|row| row.outcome.is_none()).count();
    let effect =
        if share(unknown, rows.len()) > TOLERATED_SHARE { Effect::NoVerdict } else { Effect::NoPass };
    let message =
        format!("the outcome of {} of {} is unknown", count(unknown), counted(rows.len(), "request"));
    // A made-up trace marks the clients that hang up, and has no other outcomes.
    let has_results = rows.iter().any(|row| row.outcome.is_some_and(|outcome| outcome != Outcome::Cancelled));
    (unknown > 0 && has_results).then(|| Kind::UnknownOutcomes.caveat(effect, message))
}

/// A class that a server was largely spared cannot be said to be unharmed, or to meet an SLO. What the
/// trace itself could not supply does not count.
pub fn classes_not_served(run: &Table) -> Vec<Caveat> {
    const SPARED_SHARE: f64 = 0.10;
    if run.rows.iter().all(|row| row.outcome != Some(Outcome::Skipped)) {
        return Vec::new();
    }
    let wanted = run.rows.iter().filter(|row| {
        !row.warmup && !matches!(row.reason, Some(Reason::SourceFailed | Reason::NoTokenCounts))
    });
    let spared = by_class(wanted).into_iter().filter_map(|(class, rows)| {
        let skipped =
            share(rows.iter().filter(|row| row.outcome == Some(Outcome::Skipped)).count(), rows.len());
        (skipped > SPARED_SHARE).then(|| {
            Kind::Skipped.caveat(
                Effect::NoPass,
                format!("{} of {class} was skipped, and so is not judged", percent(skipped)),
            )
        })
    });
    spared.collect()
}

/// A server that served fewer tokens than were asked has not shown that it meets an SLO.
pub fn classes_served_short(run: &Table) -> Vec<Caveat> {
    let completed = by_class(run.rows.iter().filter(|row| row.scored() && row.outcome == Some(Outcome::Ok)));
    let short = completed.into_iter().filter_map(|(class, rows)| {
        let served_share = |counts: fn(&Row) -> Option<(u32, u32)>| {
            let add =
                |sums: (u64, u64), (served, asked)| (sums.0 + u64::from(served), sums.1 + u64::from(asked));
            let (served, asked) = rows.iter().filter_map(|row| counts(row)).fold((0, 0), add);
            if asked == 0 { 1.0 } else { share(served, asked) }
        };
        let least = served_share(|row| row.input_tokens.zip(row.planned_input_tokens))
            .min(served_share(|row| row.output_tokens.zip(row.planned_output_tokens)));
        let served = percent(least);
        let message = format!(
            "only {served} of the tokens asked for {class} were served, so its SLOs were not put to the test"
        );
        (least < 1.0 - TOKEN_TOLERANCE).then(|| Kind::TokensOffPlan.caveat(Effect::NoPass, message))
    });
    short.collect()
}

fn duplicates(rows: &[Row]) -> Option<Caveat> {
    let mut keys: Vec<_> = rows.iter().map(Row::key).collect();
    keys.sort_unstable();
    keys.dedup();
    (keys.len() < rows.len()).then(|| {
        Kind::DuplicateRows.caveat(
            Effect::NoVerdict,
            format!("{} have the id and copy of another", counted(rows.len() - keys.len(), "row")),
        )
    })
}

fn not_sent(rows: &[Row]) -> Vec<Caveat> {
    let mut reasons = std::collections::BTreeMap::<_, usize>::new();
    for row in rows.iter().filter(|row| row.reason.is_some() || row.outcome == Some(Outcome::Skipped)) {
        *reasons.entry(row.reason).or_default() += 1;
    }
    let describe = |(reason, number): (Option<Reason>, usize)| {
        let of_all = format!("{} of {}", count(number), counted(rows.len(), "request"));
        let if_many =
            if share(number, rows.len()) > TOLERATED_SHARE { Effect::NoVerdict } else { Effect::Note };
        match reason {
            Some(Reason::Interrupted) => Kind::Incomplete
                .caveat(Effect::NoVerdict, format!("the run was interrupted, with {of_all} unfinished")),
            Some(Reason::ErrorStop) => Kind::Incomplete.caveat(
                Effect::NoVerdict,
                format!("the run was stopped on errors, with {of_all} unfinished"),
            ),
            Some(Reason::QueueStop) => Kind::Incomplete.caveat(
                Effect::NoVerdict,
                format!("the run was stopped as the server's queue only grew, with {of_all} unfinished"),
            ),
            Some(Reason::ClientLimit) => Kind::ClientLimit.caveat(
                Effect::NoVerdict,
                format!("the client ran out of files or ports for {of_all}; the server is not to blame"),
            ),
            Some(Reason::InFlightCap) => Kind::Skipped.caveat(
                if_many,
                format!(
                    "{of_all} were skipped at the in-flight cap, so the server saw less load than planned"
                ),
            ),
            Some(Reason::OverContext) => {
                Kind::Skipped.note(format!("{of_all} were skipped, as they do not fit the server's context"))
            }
            Some(Reason::SourceFailed) => {
                Kind::Skipped.note(format!("{of_all} were skipped, as they had failed in the trace"))
            }
            Some(Reason::NoTokenCounts) => Kind::Skipped
                .note(format!("{of_all} were skipped, as the trace has no token counts for them")),
            Some(Reason::EndlessReply) => Kind::EndlessReply
                .note(format!("{of_all} went on far past their cap, and were cut as failures")),
            None => Kind::Skipped.note(format!("{of_all} were skipped")),
        }
    };
    reasons.into_iter().map(describe).collect()
}

fn off_plan(summary: &Summary) -> Vec<Caveat> {
    let Some(audit) = &summary.audit else { return Vec::new() };
    let mut caveats = Vec::new();
    for (what, fit) in [("prompt", &audit.input_tokens), ("output", &audit.output_tokens)] {
        if fit.asked > 0 && (share(fit.served, fit.asked) - 1.0).abs() > TOKEN_TOLERANCE {
            caveats.push(Kind::TokensOffPlan.note(format!(
                "{} {what} tokens were served for {} asked",
                count(fit.served),
                count(fit.asked)
            )));
        }
    }
    // Whether rows that both sides lack matter is the user's call: they may have filtered on purpose.
    if let Some(planned) = audit.planned.filter(|planned| *planned != audit.reported as u64) {
        caveats.push(Kind::MissingRows.note(format!(
            "the run planned {} and the file has {}",
            counted(planned, "row"),
            count(audit.reported)
        )));
    }
    caveats
}

fn waits(summary: &Summary) -> Option<Caveat> {
    let waited = summary.audit.as_ref()?.waited;
    (share(waited, summary.rows) > 0.05).then(|| {
        Kind::Waits.note(format!(
            "{} waited for the turn before, which postponed load",
            counted(waited, "follow-up")
        ))
    })
}

fn estimates(rows: &[Row]) -> Option<Caveat> {
    let completed = || rows.iter().filter(|row| row.outcome == Some(Outcome::Ok));
    let estimated = completed()
        .filter(|row| [row.input_source, row.output_source].contains(&Some(CountSource::Estimate)))
        .count();
    (estimated > 0).then(|| {
        Kind::EstimatedCounts.note(format!(
            "token counts are estimates in {} of the completed requests",
            percent(share(estimated, completed().count()))
        ))
    })
}

/// A connection that closes as idle just under a request is rare. More than that may be dropped requests.
fn resends(audit: &Audit) -> Option<Caveat> {
    let is_rare = audit.resent <= 2 || share(audit.resent, audit.sent) <= TOLERATED_SHARE;
    let message = format!(
        "{} had to be sent twice, as the server closed a connection unanswered",
        counted(audit.resent, "request")
    );
    (audit.resent > 0)
        .then(|| Kind::Resent.caveat(if is_rare { Effect::Note } else { Effect::NoPass }, message))
}

fn few_hits(audit: &Audit) -> Option<Caveat> {
    const FAR_BELOW: f64 = 0.2;
    let (expected, reported) = audit.expected_cached_share.zip(audit.reported_cached_share)?;
    (reported < expected - FAR_BELOW).then(|| {
        Kind::CacheState.note(format!(
            "{} of prompt tokens were cache hits, where the trace allows {}: the cache is off or too small, or a balancer scatters conversations",
            percent(reported),
            percent(expected)
        ))
    })
}

fn several_models(run: &Table, audit: &Audit) -> Option<Caveat> {
    let names: Vec<&str> = audit.served_models.keys().map(|name| &**name).collect();
    let asked =
        || run.rows.iter().filter_map(|row| row.model.as_deref()).collect::<foldhash::HashSet<_>>().len();
    (names.len() > 1 && names.len() > asked()).then(|| {
        Kind::ModelDiffers
            .note(format!("the server answered as more models than were asked for: {}", names.join(", ")))
    })
}

/// A table without any first token has lost the column, and says nothing about its streams.
fn without_output(rows: &[Row]) -> Option<Caveat> {
    let is_blank = |row: &&Row| !row.warmup && row.showed_nothing() && Metric::Ttft.of(row).is_none();
    let blank = rows.iter().filter(is_blank).count();
    let is_timed = rows.iter().any(|row| row.ttft_us.is_some() || row.replay_version.is_some());
    (blank > 0 && is_timed).then(|| {
        Kind::NoOutput.note(format!(
            "{} ended without any output, so only E2E is known of them",
            counted(blank, "stream")
        ))
    })
}

fn cache_count(table: &Table) -> Option<Caveat> {
    let impossible =
        table.rows.iter().filter(|row| row.cached_tokens != row.possible_cached_tokens()).count();
    let problem = match table.manifest.replay.as_ref().and_then(|record| record.server.cache_count) {
        Some(CacheCount::NotPrefixHits) => {
            "the server calls words cached that it was never sent, so its count is not of prefix hits".into()
        }
        Some(CacheCount::OverThePrompt) => {
            "the server counts more cached tokens than a prompt has, which is impossible".into()
        }
        None if impossible > 0 => {
            format!(
                "the server counted more cached tokens than the prompt has in {}, which is impossible",
                counted(impossible, "request")
            )
        }
        None => return None,
    };
    Some(Kind::CacheCount.note(format!("{problem}; those hits count as unknown")))
}
