//! The top of every report, in every format that people read: the answer, what was compared, on
//! which traffic, and what to do next.

use super::document::{Facts, Opening};
use super::grid::verdict_word;
use super::{next_steps, sections, summary};
use crate::analysis::capacity::{Choice, Configuration, Over, Plan, Sweep};
use crate::analysis::{
    BySide, Headline, Metric, Report, SloStatus, Summary, TableKind, Trend, Verdict, wording,
};
use crate::fit::ServerModel;
use crate::units::{count, counted, latency, percent, span};

/// A command that searches and tests nothing shows `success_word` instead of PASS.
fn with_verdict(
    verdict: Verdict,
    success_word: &'static str,
    answer: impl ToString,
    lines: Facts,
    next: String,
) -> Opening {
    let word = if verdict == Verdict::Pass {
        success_word
    } else {
        verdict_word(verdict)
    };
    Opening {
        word,
        verdict: Some(verdict),
        answer: answer.to_string(),
        lines,
        next,
    }
}

/// The server that a run was made on, or else its file.
fn server(run: &Summary) -> String {
    let Some(record) = run
        .manifest
        .replay
        .as_ref()
        .filter(|record| !record.target.is_empty())
    else {
        return run.source.clone();
    };
    let program = match (record.server.simulated, &record.server.version) {
        (true, _) => Some("simulated".into()),
        (false, Some(version)) => Some(format!("{} {version}", record.server.dialect)),
        (false, None) => None,
    };
    let labels = record
        .labels
        .iter()
        .map(|(label, value)| format!("{label}={value}"));
    let details = wording::listed(program.into_iter().chain(labels), 4);
    if details.is_empty() {
        record.target.clone()
    } else {
        format!("{} ({details})", record.target)
    }
}

fn replayed_trace(run: &Summary) -> Option<&str> {
    run.manifest
        .replay
        .as_ref()
        .map(|record| record.trace.as_str())
        .filter(|trace| !trace.is_empty())
}

fn traffic(run: &Summary) -> String {
    let classes = if run.classes.len() == 1 {
        "1 class".into()
    } else {
        format!("{} classes", count(run.classes.len()))
    };
    let source = replayed_trace(run)
        .map(|trace| format!(", from {trace}"))
        .unwrap_or_default();
    format!(
        "{} in {classes} over {}{source}",
        counted(run.rows, "request"),
        span(run.duration_s)
    )
}

fn slos(slos: impl IntoIterator<Item = impl ToString>) -> String {
    let mut distinct: Vec<String> = slos.into_iter().map(|slo| slo.to_string()).collect();
    distinct.sort();
    distinct.dedup();
    wording::listed(distinct, 4)
}

pub fn report(report: &Report) -> Opening {
    let run = &report.runs[0];
    let mut lines = if let Some(traffic) = &report.traffic {
        super::traffic::lines(report, traffic)
    } else if report.is_comparison() {
        comparison(report)
    } else {
        one_table(report)
    };
    if let Some(quality) = &report.quality {
        lines.push(("Quality", sections::quality(quality)));
    }
    let next = next_steps::after_report(report);
    if let Some(verdict) = report.verdict {
        let missed = report
            .slos
            .iter()
            .filter(|result| result.status == SloStatus::Missed)
            .count();
        let others = match report.headline.answer {
            Headline::SloMissed(_) if missed > 1 => {
                format!("; the table has {} more missed", missed - 1)
            }
            _ => String::new(),
        };
        let answer = format!("{}{others}", report.headline);
        let mut opening = with_verdict(verdict, "PASS", answer, lines, next);
        if report.is_only_of_traffic() {
            opening.word = "TRAFFIC";
        }
        return opening;
    }
    let word = if report.predictions.is_some() {
        "PREDICTION"
    } else {
        "REPORT"
    };
    Opening {
        word,
        verdict: None,
        answer: figures(run),
        lines,
        next,
    }
}

fn comparison(report: &Report) -> Vec<(&'static str, String)> {
    let runs = |side| report.runs.iter().filter(move |run| run.side == Some(side));
    let BySide {
        baseline,
        candidate,
    } = BySide::from_fn(|side| runs(side).next().map(server).unwrap_or_default());
    let counts = BySide::from_fn(|side| runs(side).count());
    let repeats = if counts.baseline == counts.candidate {
        format!("{} of each", counted(counts.baseline, "run"))
    } else {
        format!(
            "{} against {}",
            counted(counts.candidate, "run"),
            counts.baseline
        )
    };
    let mut lines = Vec::new();
    if let Some(explanation) = report.explanations.first() {
        lines.extend(explanation.who_is_hurt().map(|who| ("Hurt", who)));
        lines.push(("Why", explanation.summary.to_string()));
    }
    let settings = report.changed_settings();
    if !settings.is_empty() {
        lines.push(("Changed", wording::listed(settings, 6)));
    }
    lines.push((
        "Compared",
        format!("candidate {candidate} with baseline {baseline}, {repeats}"),
    ));
    let sent = match &report.coverage {
        Some(coverage) if coverage.distinct_requests < coverage.trace_requests => format!(
            "{} of the {} in {}",
            count(coverage.distinct_requests),
            counted(coverage.trace_requests, "request"),
            replayed_trace(&report.runs[0]).unwrap_or("the trace")
        ),
        _ => traffic(&report.runs[0]),
    };
    lines.push(("Traffic", sent));
    lines
}

fn one_table(report: &Report) -> Vec<(&'static str, String)> {
    let run = &report.runs[0];
    let (label, mut subject) = match run.kind {
        TableKind::Prediction => ("Modelled", server(run)),
        TableKind::Run if server(run) != run.source => (
            "Measured",
            format!("{}, stored in {}", server(run), run.source),
        ),
        _ => ("Read", run.source.clone()),
    };
    if !report.slos.is_empty() {
        subject += &format!(
            ", against {}",
            slos(report.slos.iter().map(|result| &result.slo))
        );
    }
    let source = replayed_trace(run)
        .map(|trace| format!("From {trace}. "))
        .unwrap_or_default();
    vec![
        (label, subject),
        ("Traffic", source + &summary::contents(run)),
    ]
}

/// The answer where no SLO was given: the few figures that say most.
fn figures(run: &Summary) -> String {
    let p95 = |metric| Some(latency(run.total.latency_ms.get(&metric)?.p95));
    let waits = [
        ("a first token", Metric::Ttft),
        ("the whole reply", Metric::E2e),
    ];
    let waits: Vec<String> = waits
        .iter()
        .filter_map(|(what, metric)| Some(format!("{what} within {}", p95(*metric)?)))
        .collect();
    let requests = counted(run.total.requests, "request");
    let knows_failures = !run.manifest.failures_unknown && run.kind != TableKind::Prediction;
    let failed = match run.total.error_rate {
        Some(rate) if knows_failures => format!("; {} failed", percent(rate)),
        _ => String::new(),
    };
    if run.kind == TableKind::Prediction && waits.is_empty() {
        format!(
            "the model declines to predict {requests} as a whole, as they lie too far from what \
             it has seen"
        )
    } else if run.kind == TableKind::Prediction {
        format!(
            "a model expects 95% of {requests} to get {}",
            waits.join(" and ")
        )
    } else if waits.is_empty() {
        format!("{requests} with their lengths and arrival times, and no latencies{failed}")
    } else {
        format!(
            "{requests}{failed}; of those that succeeded, 95% got {}",
            waits.join(" and ")
        )
    }
}

pub fn trend(trend: &Trend) -> Opening {
    let latest = trend.latest();
    let since = trend
        .failing_since
        .iter()
        .filter(|folder| **folder != latest.folder);
    let since: String = since
        .map(|folder| format!("; every check since {folder} fails too"))
        .collect();
    let pinned = &latest.baseline;
    let files = wording::listed(&trend.baseline, 1);
    let pinned_server = server(pinned);
    let at_server = if pinned_server == pinned.source {
        String::new()
    } else {
        format!(" at {pinned_server}")
    };
    let compared = format!(
        "the candidate of each of {} with one fixed baseline: {files}, measured on {}{}",
        counted(trend.checks.len(), "check"),
        super::trend::date(&pinned.first_arrival),
        at_server,
    );
    let lines = vec![("Compared", compared), ("Traffic", traffic(pinned))];
    let answer = format!(
        "in the latest check, {}, against the fixed baseline: {}{since}",
        latest.folder, trend.headline
    );
    with_verdict(
        trend.verdict,
        "PASS",
        answer,
        lines,
        next_steps::after_trend(trend),
    )
}

pub fn sweep(sweep: &Sweep) -> Opening {
    let subject = &sweep.configuration.subject;
    let level = match subject.over {
        Over::Load => "load 1 is the trace as it is, and load 2 twice as much",
        Over::Speed => "speed 1 is its own pace, and speed 2 twice as fast",
        Over::Rate => "the rate is in requests a second",
        Over::Concurrency => "concurrency is the number of requests open at once",
    };
    let levels = counted(sweep.steps.len(), "level");
    let limits = if sweep.configuration.slos.is_empty() {
        String::new()
    } else {
        format!(", against {}", slos(&sweep.configuration.slos))
    };
    let lines = vec![
        (
            "Measured",
            format!(
                "one replica, {}, at {levels} of {}{limits}",
                sweep.setup.target, subject.over
            ),
        ),
        ("Traffic", format!("{}; {level}", subject.trace)),
    ];
    with_verdict(
        sweep.configuration.verdict,
        "CAPACITY",
        &sweep.headline,
        lines,
        next_steps::after_sweep(sweep),
    )
}

pub fn plan(plan: &Plan) -> Opening {
    let configuration = &plan.configuration;
    let mut lines = super::outlook::lines(plan);
    lines.push(("SLOs", slos(&configuration.slos)));
    lines.push(("Traffic", super::plan::traffic(plan)));
    with_verdict(
        configuration.verdict,
        "PLAN",
        &plan.headline,
        lines,
        next_steps::after_plan(plan),
    )
}

pub fn choice(choice: &Choice) -> Opening {
    let first = &choice.sweeps[0];
    let name = |configuration: &Configuration| {
        format!(
            "{}{}",
            configuration.subject.name,
            if configuration.simulated {
                " (simulated)"
            } else {
                ""
            }
        )
    };
    let mut names = wording::listed(choice.sweeps.iter().map(name), 6);
    if !first.slos.is_empty()
        && choice
            .sweeps
            .iter()
            .all(|configuration| configuration.has_the_slos_of(first))
    {
        names += &format!(", each at the most traffic that met {}", slos(&first.slos));
    }
    let is_same = choice
        .sweeps
        .iter()
        .all(|configuration| configuration.subject.trace_checksum == first.subject.trace_checksum);
    let traffic = if is_same {
        first.subject.trace.clone()
    } else {
        "not the same for all".into()
    };
    let lines = vec![("Compared", names), ("Traffic", traffic)];
    with_verdict(
        choice.verdict,
        "CHEAPEST",
        &choice.headline,
        lines,
        next_steps::after_choice(choice),
    )
}

pub fn model(model: &ServerModel) -> Opening {
    let error = &model.held_out_error;
    let answer = format!(
        "a model of this server, whose TTFT was off by {} on requests that the fit had not seen",
        percent(error.ttft)
    );
    let traffic = format!(
        "{} in {}",
        counted(model.seen.requests, "request"),
        counted(model.seen.runs, "run")
    );
    let next = "Give the model's file to `tailgate predict --server` or `tailgate plan --server`.";
    Opening {
        word: "MODEL",
        verdict: None,
        answer,
        lines: vec![("Traffic", traffic)],
        next: next.into(),
    }
}
