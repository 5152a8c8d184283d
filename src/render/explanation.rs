//! The tables that show which requests a regression comes from.

use super::grid::{Entry, Grid, left, right};
use crate::analysis::{Explanation, Metric};
use crate::units::{change, count, latency, percent, span};

pub fn slices(explanation: &Explanation) -> Grid {
    let groups = [
        ("prompt", &explanation.by_prompt_length),
        ("cache", &explanation.by_cache),
        ("time", &explanation.by_time),
    ];
    let rows = groups.into_iter().flat_map(|(group, slices)| {
        slices.iter().map(move |slice| {
            let has_ratio = explanation.metric != Metric::ErrorRate;
            let ratio = Entry::or_dash(has_ratio.then_some(slice.ratio), change);
            vec![
                group.into(),
                (&slice.label).into(),
                count(slice.requests).into(),
                ratio,
                percent(slice.share_of_added).into(),
            ]
        })
    });
    Grid::new(
        [
            left("by"),
            left("slice"),
            right("requests"),
            right(format!("mean {}", explanation.metric.label())),
            right("share of the added time"),
        ],
        rows,
    )
}

pub fn worst_requests(explanation: &Explanation) -> Grid {
    let rows = explanation.worst_requests.iter().map(|request| {
        let candidate = request
            .candidate_ms
            .map(latency)
            .or(request.candidate_outcome.map(|outcome| outcome.to_string()));
        let figures = [
            Entry::or_dash(request.input_tokens, count),
            Entry::or_dash(request.baseline_ms, latency),
            Entry::or_dash(candidate, |text| text),
        ];
        [
            request.id.into(),
            request.copy.into(),
            span(request.at_s).into(),
        ]
        .into_iter()
        .chain(figures)
        .collect()
    });
    Grid::new(
        [
            left("id"),
            right("copy"),
            right("at"),
            right("prompt tokens"),
            right("baseline"),
            right("candidate"),
        ],
        rows,
    )
}
