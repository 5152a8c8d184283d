//! The tables and lines of a sweep, and of several side by side, for every format.

use super::grid::{Entry, Grid, Tone, left, right};
use crate::analysis::Metric;
use crate::analysis::capacity::{
    Bottleneck, Choice, Configuration, Constraint, Step, StepStatus, Stop, Sweep,
};
use crate::units::{count, counted, latency, money, percent, quantity};

fn status(step: &Step) -> Entry {
    let tone = match step.status {
        StepStatus::Pass => Tone::Good,
        StepStatus::Fail => Tone::Bad,
        StepStatus::Unresolved | StepStatus::ClientLimited => Tone::Warning,
    };
    Entry {
        detail: Some(step.reason.to_string()),
        ..Entry::toned(step.status.to_string().replace('_', " "), tone)
    }
}

fn bottleneck(bottleneck: &Bottleneck) -> String {
    match bottleneck.metric {
        Constraint::Rate => "falling behind".into(),
        Constraint::Queue => "a growing queue".into(),
        Constraint::Throughput => format!("{} throughput", bottleneck.class),
        Constraint::Metric(metric) => {
            format!(
                "{} {}",
                bottleneck.class,
                metric.to_string().replace('_', " ")
            )
        }
    }
}

pub fn steps(sweep: &Sweep) -> Grid {
    let has_tasks = sweep
        .steps
        .iter()
        .any(|step| step.offered_rate.or(step.total.task_p95_ms).is_some());
    let rows = sweep.steps.iter().map(|step| {
        let why = step
            .bottleneck
            .as_ref()
            .map(bottleneck)
            .or(step.cause.map(|cause| cause.to_string().replace('_', " ")));
        let mut row = vec![
            step.level.into(),
            status(step),
            quantity(step.requests_per_second).into(),
            Entry::or_dash(step.total.ttft_p95_ms, latency),
            Entry::or_dash(step.total.tpot_p95_ms, latency),
            Entry::or_dash(step.total.e2e_p95_ms, latency),
            Entry::or_dash(step.error_rate, percent),
            why.unwrap_or_default().into(),
            quantity(step.output_tokens_per_second).into(),
            quantity(step.goodput).into(),
        ];
        if has_tasks {
            row.push(Entry::or_dash(step.total.task_p95_ms, latency));
            let rates = step.offered_rate.zip(step.scheduled_rate);
            row.push(Entry::or_dash(rates, |(offered, planned)| {
                format!("{} of {}", quantity(offered), quantity(planned))
            }));
        }

        row
    });
    let mut columns = vec![
        right(sweep.configuration.subject.over),
        left("result"),
        right("req/s"),
        right("TTFT p95"),
        right("TPOT p95"),
        right("E2E p95"),
        right("errors"),
        left("why"),
        right("out tok/s"),
        right("goodput"),
    ];
    if has_tasks {
        columns.extend([right("task p95"), right("offered/s")]);
    }
    Grid::new(columns, rows)
}

pub fn reasons(sweep: &Sweep) -> Grid {
    let row = |step: &Step| {
        vec![
            step.level.into(),
            status(step),
            (&step.reason.to_string()).into(),
            step.runs.join(", ").into(),
        ]
    };
    Grid::new(
        [
            right(sweep.configuration.subject.over),
            left("result"),
            left("reason"),
            left("runs"),
        ],
        sweep.steps.iter().map(row),
    )
}

fn stop_reason(stop: Stop) -> &'static str {
    match stop {
        Stop::Running => "not yet",
        Stop::Converged => "the limit was found to within 10%, or one open request",
        Stop::LevelsDone => "every given level was tried",
        Stop::MaxLevel => "it reached --max-level",
        Stop::MaxSteps => "it reached --max-steps",
        Stop::NothingPassed => "the lowest level did not pass either",
        Stop::ClientLimit => "the client could not send more on time",
        Stop::Unresolved => {
            "a step could not be judged; a longer trace or --duration gives it more to go on"
        }
        Stop::Interrupted => "it was interrupted",
        Stop::Error => "a step ended in an error",
        Stop::ServerGone => "the server went away",
    }
}

/// The costs in words, or `None` without a price.
pub fn costs(configuration: &Configuration) -> Option<String> {
    let cost = &configuration.cost;
    let at_most = if configuration.lower_bound {
        "at most "
    } else {
        ""
    };
    let prices = [
        (cost.cost_per_1000, "1,000 successful requests"),
        (cost.cost_per_million_tokens, "million tokens"),
        (cost.cost_per_million_output_tokens, "million output tokens"),
    ];
    let prices: Vec<String> = prices
        .into_iter()
        .filter_map(|(price, unit)| Some(format!("{} per {unit}", money(price?))))
        .collect();
    let at_full_load = money(cost.cost_per_1000_at_full_load?);
    let basis = match configuration.sizing {
        Some(_) => format!(
            ". That is the fleet's bill over the trace's work; a replica at full load costs \
             {at_full_load} per 1,000"
        ),
        None => ", on a replica that is kept this busy".into(),
    };
    Some(format!("{at_most}{}{basis}", prices.join("; ")))
}

/// Labelled lines with the answer.
pub fn answer_lines(sweep: &Sweep) -> Vec<(&'static str, String)> {
    let over = sweep.configuration.subject.over;
    let at_most = if sweep.configuration.lower_bound {
        "at most "
    } else {
        ""
    };
    let sizing = sweep.configuration.sizing.as_ref();
    let fleet = sizing.map(|sizing| {
        format!(
            "{at_most}{} and {} GPU{}{} for a peak of {} requests/s (averaged over \
             --peak-window), with {} headroom and {}",
            counted(sizing.replicas, "replica"),
            sizing.gpus,
            if sizing.gpus == 1.0 { "" } else { "s" },
            sizing
                .hourly_cost
                .map(|cost| format!(", {} an hour,", money(cost)))
                .unwrap_or_default(),
            quantity(sizing.peak_rate),
            percent(sizing.headroom),
            counted(sizing.spares, "spare")
        )
    });
    let knee = sweep.knee.map(|level| {
        let or_lower = if level == sweep.steps[0].level {
            ", or lower"
        } else {
            ""
        };
        format!("up to {over} {level}{or_lower}; beyond that, latency grows faster than throughput")
    });
    let passing = sweep
        .steps
        .iter()
        .find(|step| Some(step.level) == sweep.configuration.max_passing);
    let share_sent = passing.and_then(|step| step.share_sent).map(|share| {
        format!(
            "{} of the trace's tokens, at the highest level that passed",
            percent(share)
        )
    });
    let lines = [
        ("fleet", fleet),
        ("cost", costs(&sweep.configuration)),
        (
            "limited by",
            sweep.configuration.bottleneck.as_ref().map(|limit| {
                bottleneck(limit)
                    + &limit
                        .slo
                        .iter()
                        .map(|slo| format!(" ({slo})"))
                        .collect::<String>()
            }),
        ),
        ("efficient", knee),
        ("sent", share_sent),
        (
            "router",
            sizing.and(sweep.configuration.subject.router.clone()),
        ),
        ("assuming", sizing.map(|sizing| sizing.assumption.clone())),
        (
            "stopped",
            Some(stop_reason(sweep.configuration.stop_reason).into()),
        ),
    ];
    lines
        .into_iter()
        .filter_map(|(label, text)| Some((label, text?)))
        .collect()
}

pub const CONFIGURATIONS_NOTE: &str = "* is the cheapest. The replicas include spares, and the \
     costs are of them all, over the trace's work. The latencies are the slowest class's, at \
     the highest load that every sweep passed. The other figures are of one replica under the most \
     load that it passed. Costs are in the currency of --hourly-cost.";
pub const STEPS_NOTE: &str = "Goodput: the requests a second that met every SLO.";

pub fn configurations(choice: &Choice) -> Grid {
    let rows = choice.sweeps.iter().map(|configuration| {
        let sizing = configuration.sizing.as_ref();
        let least = if configuration.lower_bound { "≥" } else { "" };
        let most = if choice.began_above_equal_load(configuration) {
            "≤"
        } else {
            ""
        };
        let latency = |ms| format!("{most}{}", latency(ms));
        vec![
            if choice.is_among_cheapest(configuration) {
                Entry::toned(format!("{} *", configuration.subject.name), Tone::Good)
            } else {
                (&configuration.subject.name).into()
            },
            Entry::or_dash(sizing, |sizing| count(sizing.replicas)),
            Entry::or_dash(sizing.and_then(|sizing| sizing.hourly_cost), money),
            Entry::or_dash(configuration.cost.cost_per_1000, money),
            Entry::or_dash(
                configuration.equal_load_p95_ms.get(&Metric::Ttft).copied(),
                latency,
            ),
            Entry::or_dash(
                configuration.equal_load_p95_ms.get(&Metric::Tpot).copied(),
                latency,
            ),
            configuration
                .max_passing
                .map_or(Entry::toned("none", Tone::Bad), |level| {
                    format!(
                        "{} {least}{level}{}",
                        configuration.subject.over,
                        if configuration.subject.predicted {
                            " (plan)"
                        } else {
                            ""
                        }
                    )
                    .into()
                }),
            Entry::or_dash(configuration.requests_per_second, quantity),
            Entry::or_dash(sizing, |sizing| sizing.gpus.to_string()),
            Entry::or_dash(configuration.cost.cost_per_million_tokens, money),
            Entry::or_dash(configuration.cost.cost_per_1000_at_full_load, money),
            Entry::or_dash(configuration.bottleneck.as_ref(), bottleneck),
        ]
    });
    let costs = [
        left("set-up"),
        right("replicas"),
        right("cost an hour"),
        right("per 1,000 req"),
        right("TTFT p95"),
        right("TPOT p95"),
    ];
    Grid::new(
        costs.into_iter().chain([
            left("passes up to"),
            right("req/s"),
            right("GPUs"),
            right("per M tok"),
            right("at full load"),
            left("limited by"),
        ]),
        rows,
    )
}
