//! The lines and tables that describe a single trace or run.

use super::grid::{Entry, Grid, Tone, left, right};
use crate::analysis::{Distribution, Summary, wording};
use crate::trace::Name;
use crate::trace::speculation::LEAST_GAIN;
use crate::units::{count, counted, latency, percent, quantity, span};

pub fn contents(summary: &Summary) -> String {
    let rate = summary
        .mean_rate
        .map(|rate| {
            format!(
                ", {} a second on average and {} in the busiest",
                quantity(rate),
                count(summary.peak_rate)
            )
        })
        .unwrap_or_default();
    let warmup = if summary.warmup_rows > 0 {
        format!(
            " {} are warm-up, and left out below.",
            count(summary.warmup_rows)
        )
    } else {
        String::new()
    };
    let reuse = summary
        .ideal_prefix_reuse
        .map(|share| {
            format!(
                "; a perfect prefix cache would hold {} of the input",
                percent(share)
            )
        })
        .unwrap_or_default();
    let tokens = format!(
        "{} tokens in, {} out{reuse}.",
        count(summary.total.total_input_tokens),
        count(summary.total.total_output_tokens)
    );
    let linked = summary.follow_ups.map_or(String::new(), |follow_ups| {
        let share = percent(crate::units::share(follow_ups.linked, follow_ups.requests));
        format!(
            " {share} of {} were linked to the turn before.",
            counted(follow_ups.requests, "follow-up")
        )
    });
    let models = names_with_shares("model", &summary.models, summary.rows);
    let replicas = names_with_shares("replica", &summary.replicas, summary.rows);
    format!(
        "A {} of {} over {}{rate}.{warmup} {tokens}{linked}{models}{replicas}",
        summary.kind,
        counted(summary.rows, "request"),
        span(summary.duration_s)
    )
}

/// A sentence that lists models or replicas, the busiest first.
fn names_with_shares(
    noun: &str,
    requests_of: &std::collections::BTreeMap<Name, usize>,
    rows: usize,
) -> String {
    let mut names: Vec<_> = requests_of.iter().collect();
    names.sort_by_key(|(_, requests)| std::cmp::Reverse(**requests));
    let with_share = |(name, requests): (&Name, &usize)| {
        format!("{name} ({})", percent(crate::units::share(*requests, rows)))
    };
    match names[..] {
        [] => String::new(),
        [(name, _)] => format!(" The {noun} is {name}."),
        _ => format!(
            " The {noun}s are {}.",
            wording::listed(names.into_iter().map(with_share), 8)
        ),
    }
}

pub fn lengths(summary: &Summary) -> Grid {
    let rows = summary.with_total().into_iter().map(|class| {
        let tokens = |spread: &Option<Distribution>| {
            [
                |s: &Distribution| s.p50,
                |s: &Distribution| s.p95,
                |s: &Distribution| s.max,
            ]
            .map(|at| Entry::or_dash(spread.as_ref(), |spread| count(at(spread).round() as u64)))
        };
        let share = percent(crate::units::share(class.requests, summary.total.requests));
        [
            (&class.class).into(),
            count(class.requests).into(),
            share.into(),
        ]
        .into_iter()
        .chain(tokens(&class.input_tokens))
        .chain(tokens(&class.output_tokens))
        .collect()
    });
    Grid::new(
        [
            left("class"),
            right("requests"),
            right("share"),
            right("tokens in p50"),
            right("p95"),
            right("max"),
            right("out p50"),
            right("p95"),
            right("max"),
        ],
        rows,
    )
}

pub fn latencies(summary: &Summary) -> Grid {
    let rows = summary.with_total().into_iter().flat_map(|class| {
        let spreads = class
            .latency_ms
            .iter()
            .map(|(metric, spread)| (metric.label(), spread))
            .chain(
                class
                    .wait_ms
                    .iter()
                    .map(|spread| ("wait for turn before", spread)),
            );
        spreads.enumerate().map(|(index, (name, spread))| {
            let figures =
                [spread.p50, spread.p90, spread.p95, spread.p99].map(|ms| latency(ms).into());
            [
                if index == 0 { &class.class } else { "" }.into(),
                name.into(),
            ]
            .into_iter()
            .chain(figures)
            .collect()
        })
    });
    Grid::new(
        [
            left("class"),
            left("metric"),
            right("p50"),
            right("p90"),
            right("p95"),
            right("p99"),
        ],
        rows,
    )
}

pub fn outcomes(summary: &Summary) -> Grid {
    let speculates = summary
        .classes
        .iter()
        .any(|class| class.tokens_per_step >= Some(LEAST_GAIN));
    let rows = summary
        .with_total()
        .into_iter()
        .filter(|class| class.error_rate.is_some() || class.cancelled + class.skipped > 0)
        .map(|class| {
            let mut row = vec![
                (&class.class).into(),
                Entry::or_dash(class.requests_per_second, quantity),
                Entry::or_dash(class.output_tokens_per_second, quantity),
                Entry::or_dash(class.cached_share, percent),
                count(class.ok).into(),
                count(class.cancelled).into(),
                if class.failures.is_empty() {
                    "0".into()
                } else {
                    Entry::toned(&class.failed, Tone::Bad)
                },
            ];
            if speculates {
                row.insert(3, Entry::or_dash(class.tokens_per_step, quantity));
            }
            row
        });
    let mut columns = vec![
        left("class"),
        right("done/s"),
        right("out tok/s"),
        right("cached"),
        right("ok"),
        right("cancelled"),
        left("failed"),
    ];
    if speculates {
        columns.insert(3, right("tokens/step"));
    }
    Grid::new(columns, rows)
}
