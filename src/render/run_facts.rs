//! Labelled lines about one run: how it kept to its plan, what its server saw, and how to repeat
//! it.

use super::document::Facts;
use crate::analysis::{Audit, Report, ServerMetrics, Side, Summary, TableKind};
use crate::trace::{CacheState, EndedBy, ReplayRecord};
use crate::units::{count, counted, latency, percent, quantity};

/// The lines that say how well a run kept to its plan. A table that is no run has none.
pub fn audit(summary: &Summary) -> Facts {
    let (TableKind::Run, Some(audit)) = (summary.kind, &summary.audit) else {
        return Vec::new();
    };
    let record = summary.manifest.replay.as_ref();
    let mut lines = vec![("requests", requests(audit))];
    for (label, tokens) in [
        ("prompts", &audit.input_tokens),
        ("outputs", &audit.output_tokens),
    ] {
        if tokens.requests == 0 {
            continue;
        }
        let mut text = format!(
            "{} tokens asked, {} served; {} of {} exact",
            count(tokens.asked),
            count(tokens.served),
            count(tokens.exact),
            count(tokens.requests)
        );
        if tokens.exact < tokens.requests {
            text += &format!(
                ", the rest within {}",
                counted(tokens.largest_difference, "token")
            );
        }
        lines.push((label, text));
    }
    lines.push(("cache", cache(audit, record)));
    if let Some(lag) = &audit.lag_ms {
        let text = format!(
            "tailgate's own delay: p50 {}, p99 {}, max {}; {} waited for the turn before",
            latency(lag.p50),
            latency(lag.p99),
            latency(lag.max),
            count(audit.waited)
        );
        lines.push(("lag", text));
    }
    if let Some(load) = audit.load {
        let text = format!(
            "{} requests/s planned, {} offered; {} were due in time",
            quantity(load.planned_rate),
            quantity(load.offered_rate),
            percent(load.offered_share)
        );
        lines.push(("load", text));
    }
    lines.extend(summary.server.iter().flat_map(server));
    if let Some(record) = record {
        lines.push(("ended", ending(record)));
    }
    lines
}

fn requests(audit: &Audit) -> String {
    let mut text = String::new();
    if let Some(planned) = audit.planned {
        text += &format!("{} planned = ", count(planned));
    }
    let skipped: usize = audit.skipped.values().sum();
    text += &format!(
        "{} sent + {} skipped = {} reported",
        count(audit.sent),
        count(skipped),
        count(audit.reported)
    );
    if audit.resent > 0 {
        text += &format!("; {} sent twice", count(audit.resent));
    }
    text
}

fn cache(audit: &Audit, record: Option<&ReplayRecord>) -> String {
    let hits = if let (Some(expected), Some(reported)) =
        (audit.expected_cached_share, audit.reported_cached_share)
    {
        format!(
            "{} of prompt tokens expected, {} reported",
            percent(expected),
            percent(reported)
        )
    } else if record.is_some_and(|record| record.server.cache_count.is_some()) {
        "hits unknown".into()
    } else {
        "hits not reported by the server".into()
    };
    let start = match record.map(|record| record.cache_state) {
        None => "",
        Some(CacheState::KeptSalt) => " (the same words as earlier runs with this --salt)",
        Some(CacheState::ServerReset) => " (the server's cache was emptied first)",
        Some(CacheState::FreshSalt | CacheState::Unknown) => {
            " (new words, so the cache started cold)"
        }
    };
    hits + start
}

fn ending(record: &ReplayRecord) -> String {
    const STOP_FLAGS: [&str; 4] = [
        "max-error-rate",
        "max-errors",
        "max-in-flight",
        "max-queue-growth",
    ];
    let end = match record.ended_by {
        None => record.ended.to_string(),
        Some(EndedBy::Trace) => format!("{} with the trace", record.ended),
        Some(cause) => format!("{} by {cause}", record.ended),
    };
    let conditions = STOP_FLAGS
        .iter()
        .filter_map(|flag| Some(format!("--{flag} {}", record.flags.get(*flag)?)));
    format!(
        "{}; stop conditions: {}",
        end.replace('_', " "),
        Vec::from_iter(conditions).join(" ")
    )
}

/// The shell command that repeats a run.
pub fn command(summary: &Summary) -> Option<String> {
    let record = summary.manifest.replay.as_ref()?;
    if summary.kind == TableKind::Prediction {
        return None;
    }
    let flags: Vec<String> = record
        .flags
        .keys()
        .map(|flag| format!("--{flag}"))
        .collect();
    let mut words = vec![
        "tailgate",
        "replay",
        &record.trace,
        "--target",
        &record.target,
        "--out",
        "RUN.parquet",
    ];
    for (flag, value) in flags.iter().zip(record.flags.values()) {
        words.push(flag);
        if !value.is_empty() {
            words.push(value);
        }
    }
    if let [model] = record.models.as_slice() {
        words.extend(["--model", model]);
    }
    match record.cache_state {
        CacheState::KeptSalt => words.extend(["--salt", &record.salt]),
        CacheState::ServerReset => words.push("--reset-cache"),
        CacheState::FreshSalt | CacheState::Unknown => {}
    }
    shlex::try_join(words).ok()
}

/// What a table is, and what it was measured on.
pub fn provenance(summary: &Summary) -> Facts {
    let mut lines = vec![
        ("file", summary.source.clone()),
        ("first arrival", summary.first_arrival.clone()),
    ];
    let Some(record) = &summary.manifest.replay else {
        return lines;
    };
    if summary.kind == TableKind::Prediction {
        lines.push(("predicted on", record.target.clone()));
        return lines;
    }
    let version = record
        .server
        .version
        .as_deref()
        .unwrap_or("(version unknown)");
    lines.extend([
        ("trace SHA-256", record.trace_checksum.clone()),
        ("server", format!("{} {version}", record.server.dialect)),
        ("models", record.models.join(", ")),
        ("salt", record.salt.clone()),
        (
            "client",
            format!(
                "tailgate {} on {}",
                summary.manifest.tailgate_version, record.client_host
            ),
        ),
    ]);
    if !record.labels.is_empty() {
        let labels: Vec<_> = record
            .labels
            .iter()
            .map(|(label, value)| format!("{label}={value}"))
            .collect();
        lines.push(("labels", labels.join(", ")));
    }
    lines
}

fn server(seen: &ServerMetrics) -> impl Iterator<Item = (&'static str, String)> {
    type Figure = (&'static str, Option<f64>, fn(f64) -> String);
    let whole = |value: f64| count(value as u64);
    let listed = |figures: &[Figure]| -> Vec<String> {
        figures
            .iter()
            .filter_map(|(name, value, show)| Some(format!("{name} {}", show((*value)?))))
            .collect()
    };
    let engine = listed(&[
        ("mean running", seen.mean_running, quantity),
        ("peak waiting", seen.peak_waiting, whole),
        ("mean queue time", seen.mean_queue_ms, latency),
        ("mean prefill time", seen.mean_prefill_ms, latency),
        ("peak KV cache use", seen.peak_kv_cache_use, percent),
        ("prefix hits", seen.prefix_hit_share, percent),
        ("preemptions", seen.preemptions, whole),
    ]);
    let gpus = listed(&[
        ("mean use", seen.mean_gpu_use, percent),
        ("peak MiB", seen.peak_gpu_memory_mib, whole),
        ("mean watts", seen.mean_gpu_power_watts, quantity),
    ]);
    let counts = seen.tallies().map(|(what, tally)| {
        format!(
            "{what} {} (tailgate {})",
            whole(tally.server),
            whole(tally.client)
        )
    });
    let little = (seen.concurrency).map(|open| {
        format!(
            "open requests {} (tailgate {})",
            quantity(open.server),
            quantity(open.client)
        )
    });
    let lines = [
        ("server", engine),
        ("GPUs", gpus),
        ("it counted", counts.chain(little).collect()),
    ];
    lines
        .into_iter()
        .filter(|(_, figures)| !figures.is_empty())
        .map(|(label, figures)| (label, figures.join(", ")))
}

/// The command that sends a candidate what a check within a budget sent, and compares it with the
/// stored runs of the baseline.
pub fn command_for_slice(report: &Report) -> Option<String> {
    let slice = report.coverage.as_ref()?.slice.as_ref()?;
    let runs = |side| report.runs.iter().filter(move |run| run.side == Some(side));
    let target = &runs(Side::Candidate)
        .next()?
        .manifest
        .replay
        .as_ref()?
        .target;
    let mut words = vec!["tailgate", "check", slice, "--baseline"];
    words.extend(runs(Side::Baseline).map(|run| run.source.as_str()));
    words.extend(["--candidate", target, "--out", "again"]);
    shlex::try_join(words).ok()
}
