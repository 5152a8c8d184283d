//! The charts of a sweep, each with the level across, and those that set several sweeps side by
//! side.

use super::chart::{Axis, Chart, Guide, Line, Scale, Series};
use crate::analysis::capacity::{
    Choice, ChoiceHeadline, ClassFigures, Configuration, Step, StepStatus, Sweep,
};
use crate::analysis::{Metric, Point, ServerMetrics};

const MAX_CLASSES: usize = 10;

fn chart(sweep: &Sweep, title: &str, unit: &str, value: impl Fn(&Step) -> Option<f64>) -> Chart {
    let counted = sweep
        .steps
        .iter()
        .filter(|step| step.status != StepStatus::ClientLimited);
    let points = counted
        .filter_map(|step| {
            Some(Point {
                x: step.level,
                y: value(step)?,
            })
        })
        .collect();
    let levels = [
        (
            Line::Passing,
            "the highest that passed",
            sweep.configuration.max_passing,
        ),
        (Line::Efficient, "the most efficient", sweep.knee),
    ];
    Chart {
        guides: levels
            .into_iter()
            .filter_map(|(line, label, at)| Some(Guide::new(line, label, at?)))
            .collect(),
        ..Chart::new(
            title,
            Axis::new(&sweep.configuration.subject.over.to_string(), Scale::Linear),
            Axis::new(unit, Scale::Linear),
            vec![Series::of(None, points)],
        )
    }
}

pub fn throughput(sweep: &Sweep) -> Vec<Chart> {
    vec![
        chart(sweep, "Completed requests", "requests a second", |step| {
            Some(step.requests_per_second)
        }),
        chart(sweep, "Output tokens", "tokens a second", |step| {
            Some(step.output_tokens_per_second)
        }),
        chart(sweep, "Goodput", "requests a second", |step| {
            Some(step.goodput)
        }),
    ]
}

pub fn latencies(sweep: &Sweep) -> Vec<Chart> {
    let mut classes: Vec<&ClassFigures> =
        sweep.steps.iter().flat_map(|step| &step.classes).collect();
    classes.sort_by_key(|class| std::cmp::Reverse(class.requests));
    let mut seen = std::collections::BTreeSet::new();
    classes.retain(|class| seen.insert(&class.class));
    type Figure = fn(&ClassFigures) -> Option<f64>;
    let figures: [(Metric, Figure); 4] = [
        (Metric::Ttft, |class| class.ttft_p95_ms),
        (Metric::Tpot, |class| class.tpot_p95_ms),
        (Metric::E2e, |class| class.e2e_p95_ms),
        (Metric::Task, |class| class.task_p95_ms),
    ];
    let of = |name: &str, metric: Metric, figure: Figure| {
        let limits = sweep.limits.iter().filter(|limit| {
            limit.metric == metric && limit.class.as_deref().is_none_or(|class| class == name)
        });
        let title = format!("{name} · {} p95", metric.label());
        let unit = format!("{} (ms)", metric.label());
        let mut chart = chart(sweep, &title, &unit, |step| {
            figure(step.classes.iter().find(|class| *class.class == *name)?)
        });
        chart
            .guides
            .extend(limits.map(|limit| Guide::new(Line::Limit, &limit.slo, limit.ms)));
        // The scale is logarithmic, since an overloaded step is a hundred times slower than the
        // rest and would flatten them.
        chart.y.scale = Scale::Logarithmic;
        chart
    };
    let largest = classes.iter().take(MAX_CLASSES);
    largest
        .flat_map(|class| figures.map(|(metric, figure)| of(&class.class, metric, figure)))
        .collect()
}

pub fn server(sweep: &Sweep) -> Vec<Chart> {
    type Figure = fn(&ServerMetrics) -> Option<f64>;
    let figures: [(&str, &str, Figure); 10] = [
        ("Running, mean", "requests", |seen| seen.mean_running),
        ("Waiting, peak", "requests", |seen| seen.peak_waiting),
        ("Queue time, mean", "ms", |seen| seen.mean_queue_ms),
        ("Prefill time, mean", "ms", |seen| seen.mean_prefill_ms),
        ("KV cache use, peak", "%", |seen| {
            Some(seen.peak_kv_cache_use? * 100.0)
        }),
        ("Prefix hits", "%", |seen| {
            Some(seen.prefix_hit_share? * 100.0)
        }),
        ("Preemptions", "requests", |seen| seen.preemptions),
        ("GPU use, mean", "%", |seen| {
            Some(seen.mean_gpu_use? * 100.0)
        }),
        ("GPU memory, peak", "MiB", |seen| seen.peak_gpu_memory_mib),
        ("GPU power, mean", "W", |seen| seen.mean_gpu_power_watts),
    ];
    figures
        .map(|(title, unit, figure)| {
            chart(sweep, title, unit, |step| figure(step.server.as_ref()?))
        })
        .into()
}

/// A dot for each configuration. The cost is the one by which the cheapest was chosen.
pub fn cost_against_latency(choice: &Choice) -> Vec<Chart> {
    let is_by_fleet = matches!(
        choice.headline.answer,
        ChoiceHeadline::Cheapest {
            fleet_cost: Some(_),
            ..
        }
    );
    let unit = if is_by_fleet {
        "the fleet's cost an hour"
    } else {
        "cost per 1,000 requests at full load"
    };
    let chart = |metric: Metric| {
        let dot = |configuration: &Configuration| {
            let cost = if is_by_fleet {
                configuration.sizing.as_ref()?.hourly_cost
            } else {
                configuration.cost.cost_per_1000_at_full_load
            };
            let is_cheapest = choice.is_among_cheapest(configuration);
            let point = Point {
                x: *configuration.equal_load_p95_ms.get(&metric)?,
                y: cost?,
            };
            Some(Series::dot(
                if is_cheapest { "cheapest" } else { "offer" },
                &configuration.subject.name,
                point,
            ))
        };
        let x = Axis::new(
            &format!(
                "{} p95 of the slowest class, at equal load (ms)",
                metric.label()
            ),
            Scale::Linear,
        );
        let dots = choice.sweeps.iter().filter_map(dot).collect();
        Chart::new(
            &format!("Cost against {}", metric.label()),
            x,
            Axis::new(unit, Scale::Linear),
            dots,
        )
    };
    [Metric::Ttft, Metric::Tpot, Metric::E2e].map(chart).into()
}
