//! Labelled lines about one run: how it kept to its plan, what its server saw, and how to repeat it.

use crate::analysis::{Audit, ServerMetrics, Summary};
use crate::units::{count, counted, latency, percent, quantity};

/// Labelled lines on how a run kept to its plan.
pub fn audit(summary: &Summary) -> Vec<(&'static str, String)> {
    let Some(Audit {
        planned,
        sent,
        skipped,
        reported,
        input_tokens,
        output_tokens,
        lag_ms,
        waited,
        expected_cached_share,
        reported_cached_share,
        resent,
        load,
        ..
    }) = summary.audit.as_ref().filter(|_| summary.kind != "prediction")
    else {
        return Vec::new();
    };
    let planned = planned.map(|planned| format!("{} planned = ", count(planned))).unwrap_or_default();
    let resent = if *resent > 0 { format!("; {} sent twice", count(*resent)) } else { String::new() };
    let mut lines = vec![(
        "requests",
        format!(
            "{planned}{} sent + {} skipped = {} reported{resent}",
            count(*sent),
            count(skipped.values().sum::<usize>()),
            count(*reported)
        ),
    )];
    for (label, fit) in [("prompts", input_tokens), ("outputs", output_tokens)]
        .into_iter()
        .filter(|(_, fit)| fit.requests > 0)
    {
        let off = if fit.exact < fit.requests {
            format!(", the rest within {}", counted(fit.largest_difference, "token"))
        } else {
            String::new()
        };
        lines.push((
            label,
            format!(
                "{} tokens asked, {} served; {} of {} exact{off}",
                count(fit.asked),
                count(fit.served),
                count(fit.exact),
                count(fit.requests)
            ),
        ));
    }
    let record = summary.manifest.replay.as_ref();
    let hits = expected_cached_share.zip(*reported_cached_share).map(|(expected, reported)| {
        format!("{} of prompt tokens expected, {} reported", percent(expected), percent(reported))
    });
    let is_unusable = record.is_some_and(|record| record.server.cache_count.is_some());
    lines.push((
        "cache",
        hits.unwrap_or(if is_unusable { "hits unknown" } else { "hits not reported by the server" }.into())
            + record
                .map(|record| match record.cache_state.as_str() {
                    "kept_salt" => " (the same words as earlier runs with this --salt)",
                    "server_reset" => " (the server's cache was emptied first)",
                    _ => " (new words, so the cache started cold)",
                })
                .unwrap_or_default(),
    ));
    lines.extend(lag_ms.as_ref().map(|lag| {
        (
            "lag",
            format!(
                "tailgate's own delay: p50 {}, p99 {}, max {}; {} waited for the turn before",
                latency(lag.p50),
                latency(lag.p99),
                latency(lag.max),
                count(*waited)
            ),
        )
    }));
    lines.extend(load.map(|load| {
        let rates = format!(
            "{} requests/s planned, {} offered",
            quantity(load.planned_rate),
            quantity(load.offered_rate)
        );
        ("load", format!("{rates}; {} were due in time", percent(load.offered_share)))
    }));
    lines.extend(summary.server.iter().flat_map(server));
    lines.extend(record.map(|record| {
        let stop_conditions: Vec<_> = record
            .flags
            .iter()
            .filter(|(flag, _)| {
                flag.starts_with("max-") && !["max-gap", "max-pause"].contains(&flag.as_str())
            })
            .map(|(flag, value)| format!("--{flag} {value}"))
            .collect();
        let by = match record.ended_by.as_str() {
            "" => String::new(),
            "trace" => " with the trace".into(),
            cause => format!(" by {cause}"),
        };
        (
            "ended",
            format!(
                "{}; stop conditions: {}",
                format!("{}{by}", record.ended).replace('_', " "),
                stop_conditions.join(" ")
            ),
        )
    }));
    lines
}

/// Labelled lines that say what was run, and how to run it again.
pub fn provenance(summary: &Summary) -> Vec<(&'static str, String)> {
    let mut lines = vec![("file", summary.source.clone()), ("first arrival", summary.first_arrival.clone())];
    let Some(record) = &summary.manifest.replay else { return lines };
    let quoted = |word: &str| {
        if word.chars().all(|c| c.is_ascii_alphanumeric() || "./_-:=%".contains(c)) {
            word.into()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    };
    if summary.kind == "prediction" {
        lines.push(("predicted on", record.target.clone()));
        return lines;
    }
    let mut command = format!(
        "tailgate replay {} --target {} --out RUN.parquet",
        quoted(&record.trace),
        quoted(&record.target)
    );
    let model = record.models.first().filter(|_| record.models.len() == 1).map(|model| ("model", model));
    let salt = (record.cache_state == "kept_salt").then_some(("salt", &record.salt));
    for (flag, value) in
        record.flags.iter().map(|(flag, value)| (flag.as_str(), value)).chain(model).chain(salt)
    {
        command += format!(" --{flag} {}", quoted(value)).trim_end();
    }
    command += if record.cache_state == "server_reset" { " --reset-cache" } else { "" };
    let labels: Vec<_> = record.labels.iter().map(|(label, value)| format!("{label}={value}")).collect();
    lines.extend([
        ("command", command),
        ("trace SHA-256", record.trace_checksum.clone()),
        (
            "server",
            format!(
                "{} {}",
                record.server.dialect,
                record.server.version.as_deref().unwrap_or("(version unknown)")
            ),
        ),
        ("models", record.models.join(", ")),
        ("salt", record.salt.clone()),
        ("client", format!("tailgate {} on {}", summary.manifest.tailgate_version, record.client_host)),
    ]);
    lines.extend((!labels.is_empty()).then(|| ("labels", labels.join(", "))));
    lines
}

fn server(seen: &ServerMetrics) -> impl Iterator<Item = (&'static str, String)> {
    type Figure = (&'static str, Option<f64>, fn(f64) -> String);
    let whole = |value: f64| count(value as u64);
    let listed = |figures: &[Figure]| -> Vec<String> {
        figures.iter().filter_map(|(name, value, show)| Some(format!("{name} {}", show((*value)?)))).collect()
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
    let counts = seen
        .tallies()
        .map(|(what, tally)| format!("{what} {} (tailgate {})", whole(tally.server), whole(tally.client)));
    let little = (seen.concurrency)
        .map(|open| format!("open requests {} (tailgate {})", quantity(open.server), quantity(open.client)));
    let lines = [("server", engine), ("GPUs", gpus), ("it counted", counts.chain(little).collect())];
    lines
        .into_iter()
        .filter(|(_, figures)| !figures.is_empty())
        .map(|(label, figures)| (label, figures.join(", ")))
}
