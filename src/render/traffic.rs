//! How the traffic of two recordings differs, as lines and as tables.

use super::document::Facts;
use super::grid::{Entry, Grid, Tone, left, right};
use crate::analysis::{Figure, Report, Side, Status, TrafficChange, wording};
use crate::units::{change, counted, span};

/// The lines at the top of a comparison of recordings.
pub fn lines(report: &Report, traffic: &TrafficChange) -> Facts {
    let mut lines = Vec::new();
    lines.extend((traffic.attributions.first()).map(|own| ("Change", own.to_string())));
    lines.extend((report.explanations.first()).map(|own| ("Why", own.summary.to_string())));
    let [baseline, candidate] = Side::BOTH.map(|side| {
        let run = &report.runs[side as usize];
        let requests = counted(run.rows, "request");
        format!("{} ({requests} in {})", run.source, span(run.duration_s))
    });
    lines.push((
        "Compared",
        format!("candidate {candidate} with baseline {baseline}"),
    ));
    // Without latencies, the headline has said this.
    if !report.cells.is_empty() {
        let changed = Vec::from_iter(traffic.changed().cloned());
        lines.push(("Traffic", wording::traffic_changes(&changed)));
    }
    lines
}

pub fn figures<'a>(figures: impl Iterator<Item = &'a Figure>) -> Grid {
    let row = |figure: &Figure| {
        let [baseline, candidate] = figure.shown_values();
        let mark = if figure.changed {
            Entry::toned("changed", Tone::Warning)
        } else {
            "".into()
        };
        let of = figure.of.as_deref().unwrap_or("all");
        vec![
            figure.label().into(),
            of.into(),
            baseline.into(),
            candidate.into(),
            mark,
        ]
    };
    let columns = [
        left("traffic"),
        left("of"),
        right("baseline"),
        right("candidate"),
        left(""),
    ];
    Grid::new(columns, figures.map(row))
}

/// Each class's change, split into the traffic's part and the server's.
pub fn attributions(traffic: &TrafficChange) -> Grid {
    let rows = traffic.attributions.iter().map(|own| {
        let server = match own.server_ratio {
            Some(ratio) if own.server == Status::Unknown => format!("{} ?", change(ratio)),
            Some(ratio) => change(ratio),
            None => "–".into(),
        };
        vec![
            (&own.class).into(),
            format!("{} p95", own.metric.label()).into(),
            change(own.measured_ratio).into(),
            Entry::or_dash(own.traffic_ratio, change),
            Entry::toned(server, own.server),
        ]
    });
    let columns = [
        left("class"),
        left("metric"),
        right("as measured"),
        right("the traffic's part"),
        right("the server's part"),
    ];
    Grid::new(columns, rows)
}
