//! What a check within a budget has covered, in words.

use std::collections::BTreeMap;

use crate::analysis::{Coverage, Metric, Report, Stretch, StretchKind, wording};
use crate::trace::Name;
use crate::units::{count, counted, percent, share, span};

const MAX_NAMED: usize = 6;

fn by_class(requests: &BTreeMap<Name, usize>) -> String {
    let named = requests
        .iter()
        .map(|(class, requests)| format!("{} of {class}", count(*requests)));
    wording::listed(named, MAX_NAMED)
}

/// The lines that are known before anything is sent.
pub fn selection(coverage: &Coverage) -> Vec<(&'static str, String)> {
    let stretch = |stretch: &Stretch| {
        let name = match stretch.kind {
            StretchKind::Whole => return "the whole trace".into(),
            StretchKind::Peak => "the peak",
            StretchKind::Typical => "a typical stretch",
        };
        format!(
            "{name} ({} from {})",
            span(stretch.seconds),
            span(stretch.from_s)
        )
    };
    let mut covered: Vec<String> = match &coverage.stretches[..] {
        [peak, typical, _, ..] => vec![format!(
            "one of {} parts, each with a peak ({}) and a typical stretch ({})",
            coverage.parts,
            span(peak.seconds),
            span(typical.seconds)
        )],
        stretches => stretches.iter().map(stretch).collect(),
    };
    if !coverage.added.is_empty() {
        covered.push(format!("and from elsewhere {}", by_class(&coverage.added)));
    }
    let mut covered = format!(
        "{} in each run: {}",
        counted(coverage.requests, "request"),
        covered.join(", ")
    );
    if coverage.cache_warming_requests > 0 {
        covered += &format!(
            "; first {} to warm the cache",
            counted(coverage.cache_warming_requests, "request")
        );
    }
    let rest = coverage.trace_requests - coverage.distinct_requests;
    let left_out = [
        (rest > 0).then(|| {
            format!(
                "{} of the {} in {}",
                percent(share(rest, coverage.trace_requests)),
                counted(coverage.trace_requests, "request"),
                span(coverage.trace_s)
            )
        }),
        (!coverage.classes_left_out.is_empty())
            .then(|| format!("all {}", by_class(&coverage.classes_left_out))),
        (!coverage.kinds_left_out.is_empty()).then(|| {
            let shares = (coverage.kinds_left_out.iter())
                .map(|(class, share)| format!("{} of {class}", percent(*share)));
            format!("the options of {}", wording::listed(shares, MAX_NAMED))
        }),
        (coverage.output_cut > 0.0).then(|| {
            format!(
                "the ends of replies that would outlast a run, {} of their tokens",
                percent(coverage.output_cut)
            )
        }),
    ];
    let left_out: Vec<String> = left_out.into_iter().flatten().collect();
    vec![
        ("covered", covered),
        (
            "left out",
            if left_out.is_empty() {
                "nothing".into()
            } else {
                left_out.join("; ")
            },
        ),
    ]
}

/// The lines that say what a check within a budget covered. Any other report has none.
pub fn facts(report: &Report) -> Vec<(&'static str, String)> {
    let Some(coverage) = &report.coverage else {
        return Vec::new();
    };
    let capacity = report
        .cells
        .iter()
        .find(|cell| cell.metric == Metric::Capacity && cell.ratio.is_some());
    let capacity = capacity.map_or("not measured".into(), |cell| {
        let change = cell.describe().replacen("capacity ", "", 1);
        format!(
            "{change} with {} open: {}",
            counted(coverage.capacity_concurrency, "request"),
            cell.status
        )
    });
    let time = format!(
        "{} of {}, for {} of runs and {} at full load",
        span(coverage.took_s),
        span(coverage.budget_s),
        counted(coverage.pairs, "pair"),
        coverage.capacity_pairs
    );
    [
        vec![("capacity", capacity)],
        selection(coverage),
        vec![("time", time)],
    ]
    .concat()
}
