//! The report of a predicted run: an interval on each figure, and SLOs that are met only if all of the interval is.

use serde::Serialize;

use super::caveat::{Caveat, Effect, Kind};
use super::finding::Finding;
use super::metric::Metric;
use super::report::{self, Criteria, Headline, Report};
use super::samples::Measured;
use super::slo::{Slo, SloFigure, SloResult, SloStatus};
use super::stats::distribution::Distribution;
use super::summary::class::ClassSummary;
use super::verdict::Verdict;
use crate::trace::Name;

const METRICS: [Metric; 4] = [Metric::Ttft, Metric::Tpot, Metric::E2e, Metric::Task];

#[derive(Clone, Debug, Serialize)]
pub struct Prediction {
    pub class: Name,
    pub metric: Metric,
    pub quantile: f64,
    /// Null where the model declines to say.
    pub ms: Option<f64>,
    /// A 90% interval.
    pub interval_ms: Option<[f64; 2]>,
}

/// For a class: the logarithms of the factors that widen the interval of a first token's time and of a later one's.
/// They are `None` where the model declines. The caveat says how the class lies outside what the model has seen.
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

/// Takes out the SLOs that a model cannot judge.
pub fn modelled_criteria(criteria: &Criteria) -> (Criteria, Vec<Caveat>) {
    let is_modelled = |slo: &Slo| !matches!(slo.metric(), Some(Metric::ErrorRate | Metric::Itl));
    let (slos, others): (Vec<_>, Vec<_>) = criteria.slos.iter().cloned().partition(is_modelled);
    let notes = others.into_iter().map(|slo| Finding::NotModelled { slo: slo.text }.note()).collect();
    (Criteria { slos, ..Criteria::default() }, notes)
}

/// `runs` are the likely one, and then those of a faster and a slower server.
pub fn predicted_report(runs: [&Measured; 3], criteria: &Criteria, reach: Reach) -> Report {
    let widths = |class: &ClassSummary| reach(class).0;
    let (criteria, left_out) = modelled_criteria(criteria);
    let [mut report, faster, slower] = runs.map(|run| report::judge(std::slice::from_ref(run), &criteria));
    let notes: Vec<Caveat> = report.runs[0].classes.iter().filter_map(|class| reach(class).1).collect();
    let all = [&report, &faster, &slower];
    let mut predictions = Vec::new();
    for class in &report.runs[0].classes {
        for metric in METRICS {
            let spreads = all.map(|report| {
                report.runs[0].classes.iter().find(|own| own.class == class.class)?.latency_ms.get(&metric)
            });
            let [Some(likely), faster, slower] = spreads else { continue };
            for (place, quantile) in [0.5, 0.9, 0.95, 0.99].into_iter().enumerate() {
                let at = |spread: &Distribution| [spread.p50, spread.p90, spread.p95, spread.p99][place];
                let values = [Some(likely), faster, slower].map(|spread| at(spread.unwrap_or(likely)));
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
        let metric = criteria.slos.iter().find(|slo| slo.text == result.slo)?.metric()?;
        let class = report.runs[0].classes.iter().find(|class| class.class == result.class)?;
        let likely = result.value?;
        let value_in = |report: &Report| {
            report.slos.iter().find(|own| (&own.slo, &own.class) == (&result.slo, &result.class))?.value
        };
        Some(
            widths(class)
                .map(|widths| interval(all.map(|report| value_in(report).unwrap_or(likely)), metric, widths)),
        )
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
                doubts.extend(notes.iter().filter(|note| matches!(&note.finding, Finding::Unseen { class, .. } if *class == result.class)).map(|note| note.finding.clone().no_pass()));
            }
            Some(Some(interval_ms @ [low, high])) => {
                result.interval_ms = Some(interval_ms);
                if (low..high).contains(&result.limit) {
                    result.status = SloStatus::Unknown;
                    doubts.push(
                        Finding::WithinInterval {
                            slo: result.slo.clone(),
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
        let declines = summary.classes.iter().map(|class| widths(class).is_none()).collect::<Vec<_>>();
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
    report.caveats.retain(|caveat| caveat.kind() != Kind::Predicted);
    report.caveats = super::caveat::without_repeats(
        [doubts, vec![Finding::Predicted.note()], notes, left_out, report.caveats].concat(),
    );
    report.caveats.sort_by_key(|caveat| caveat.effect);
    if report.verdict.is_some() {
        let missed = report.slos.iter().find(|result| result.status == SloStatus::Missed);
        let doubt = report.caveats.first().filter(|caveat| caveat.effect != Effect::Note);
        let (verdict, headline) = match (missed, doubt) {
            (Some(missed), _) => (Verdict::Fail, Headline::SloMissed(missed.clone())),
            (_, Some(doubt)) => (Verdict::Inconclusive, Headline::Doubt(doubt.finding.clone())),
            _ => (Verdict::Pass, Headline::SlosMet),
        };
        report.verdict = Some(verdict);
        report.headline = Headline::Predicted(Box::new(headline));
    }
    report
}

/// The SLOs as they would be judged if a run's figures were exact.
pub fn likely_slos(run: &Measured, criteria: &Criteria) -> Vec<SloResult> {
    super::slo::judge(&modelled_criteria(criteria).0.slos, std::slice::from_ref(run)).0
}
