//! The report of a predicted run: an interval on each figure, and SLOs that are met only if all of
//! the interval is.

use super::caveat::{Caveat, CaveatKind};
use super::caveat_detail::CaveatDetail;
use super::criteria::Criteria;
use super::evidence::Evidence;
use super::losses::Claim;
use super::metric::Metric;
use super::report::Prediction;
use super::samples::Measured;
use super::slo::{SloFigure, SloResult, SloStatus};
use super::stats::distribution::Distribution;
use super::summary::class::ClassSummary;

const METRICS: [Metric; 4] = [Metric::Ttft, Metric::Tpot, Metric::E2e, Metric::Task];

/// For a class: the logarithms of the factors that widen the interval of a first token's time and
/// of a later one's. They are `None` where the model declines. The caveat says how the class lies
/// outside what the model has seen.
pub type Reach<'a> = &'a dyn Fn(&ClassSummary) -> (Option<[f64; 2]>, Option<Caveat>);

/// `values` are the likely one, and then those of a faster and a slower server.
fn interval(values: [f64; 3], metric: Metric, [first, later]: [f64; 2]) -> [f64; 2] {
    let width = match metric {
        Metric::Ttft | Metric::Stall => first,
        Metric::Tpot => later,
        _ => (first + later) / 2.0,
    };
    [
        values.into_iter().fold(f64::MAX, f64::min) / width.exp(),
        values.into_iter().fold(0.0, f64::max) * width.exp(),
    ]
}

/// `runs` are the likely one, and then those of a faster and a slower server.
pub fn predicted_evidence(runs: [&Measured; 3], criteria: &Criteria, reach: Reach) -> Evidence {
    let widths = |class: &ClassSummary| reach(class).0;
    let claim = if criteria.slos.is_empty() {
        Claim::Nothing
    } else {
        Claim::Load
    };
    let [mut report, faster, slower] =
        runs.map(|run| Evidence::of_tables(std::slice::from_ref(run), criteria, claim));
    let notes: Vec<Caveat> = report.runs[0]
        .classes
        .iter()
        .filter_map(|class| reach(class).1)
        .collect();
    let all = [&report, &faster, &slower];
    let mut predictions = Vec::new();
    for class in &report.runs[0].classes {
        for metric in METRICS {
            let spreads = all.map(|report| {
                report.runs[0]
                    .classes
                    .iter()
                    .find(|own| own.class == class.class)?
                    .latency_ms
                    .get(&metric)
            });
            let [Some(likely), faster, slower] = spreads else {
                continue;
            };
            for (place, quantile) in [0.5, 0.9, 0.95, 0.99].into_iter().enumerate() {
                let at =
                    |spread: &Distribution| [spread.p50, spread.p90, spread.p95, spread.p99][place];
                let values =
                    [Some(likely), faster, slower].map(|spread| at(spread.unwrap_or(likely)));
                let interval_ms = widths(class).map(|widths| interval(values, metric, widths));
                predictions.push(Prediction {
                    class: class.class.clone(),
                    metric,
                    quantile,
                    ms: interval_ms.and(Some(values[0])),
                    interval_ms,
                });
            }
        }
    }
    let interval_of = |result: &SloResult| {
        let metric = result.slo.metric()?;
        let run = &report.runs[0];
        let class = run
            .classes
            .iter()
            .chain([&run.total])
            .find(|class| class.class == result.class)?;
        let likely = result.value?;
        let value_in = |report: &Evidence| {
            report
                .slos
                .iter()
                .find(|own| (&own.slo, &own.class) == (&result.slo, &result.class))?
                .value
        };
        Some(widths(class).map(|widths| {
            interval(
                all.map(|report| value_in(report).unwrap_or(likely)),
                metric,
                widths,
            )
        }))
    };
    let intervals: Vec<_> = report.slos.iter().map(interval_of).collect();
    let mut doubts = Vec::new();
    for (result, interval) in report.slos.iter_mut().zip(intervals) {
        match interval {
            Some(None) => {
                result.status = SloStatus::Unknown;
                (result.value, result.attainment) = (None, None);
                result.reason.figure = SloFigure::Declined;
                report.goodput.clear();
                let is_cause = |note: &&Caveat| match &note.detail {
                    CaveatDetail::Unseen {
                        class, is_declined, ..
                    } => {
                        *is_declined
                            && result.slo.covers(class)
                            && (*class == result.class || result.slo.pooled_as().is_some())
                    }
                    _ => false,
                };
                let causes: Vec<Caveat> = notes
                    .iter()
                    .filter(is_cause)
                    .map(|note| note.detail.clone().no_pass())
                    .collect();
                result.blocks_pass |= causes.is_empty();
                doubts.extend(causes);
            }
            Some(Some(interval_ms @ [low, high])) => {
                result.interval_ms = Some(interval_ms);
                if (low..high).contains(&result.limit) {
                    result.status = SloStatus::Unknown;
                    doubts.push(
                        CaveatDetail::WithinInterval {
                            slo: result.slo.to_string(),
                            class: result.class.clone(),
                            interval_ms,
                        }
                        .no_pass(),
                    );
                }
            }
            None => {}
        }
    }
    for summary in &mut report.runs {
        let declines = summary
            .classes
            .iter()
            .map(|class| widths(class).is_none())
            .collect::<Vec<_>>();
        summary
            .classes
            .iter_mut()
            .zip(&declines)
            .filter(|(_, declines)| **declines)
            .for_each(|(class, _)| class.latency_ms.clear());
        if declines.contains(&true) {
            summary.total.latency_ms.clear();
        }
    }
    report.predictions = Some(predictions);
    report
        .caveats
        .retain(|caveat| caveat.kind() != CaveatKind::Predicted);
    report
        .caveats
        .extend([doubts, vec![CaveatDetail::Predicted.note()], notes].concat());
    report
}

/// The SLOs as they would be judged if a run's figures were exact.
pub fn likely_slos(run: &Measured, criteria: &Criteria) -> Vec<SloResult> {
    super::slo::judge(&criteria.slos, std::slice::from_ref(run)).0
}
