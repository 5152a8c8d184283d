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

/// For a class: the logarithms of the factors that widen the intervals of a first token's time, of
/// a later one's and of a stall, or `None` where the model declines. The caveat says how the class lies outside
/// what the model has seen.
pub type Uncertainty<'a> = &'a dyn Fn(&ClassSummary) -> (Option<[f64; 3]>, Option<Caveat>);

/// `values` are the likely one, and then those of a faster and a slower server.
fn interval(values: [f64; 3], metric: Metric, [first, later, stall]: [f64; 3]) -> [f64; 2] {
    let width = match metric {
        Metric::Ttft => first,
        Metric::Stall => stall,
        Metric::Tpot => later,
        _ => (first + later) / 2.0,
    };
    [
        values.into_iter().fold(f64::MAX, f64::min) / width.exp(),
        values.into_iter().fold(0.0, f64::max) * width.exp(),
    ]
}

/// `runs` are the likely one, and then those of a faster and a slower server.
pub fn predicted_evidence(
    runs: [&Measured; 3],
    criteria: &Criteria,
    uncertainty: Uncertainty,
) -> Evidence {
    let claim = if criteria.slos.is_empty() {
        Claim::Nothing
    } else {
        Claim::Load
    };
    let [mut likely, faster, slower] =
        runs.map(|run| Evidence::of_tables(std::slice::from_ref(run), criteria, claim));
    let notes: Vec<Caveat> = likely.runs[0]
        .classes
        .iter()
        .filter_map(|class| uncertainty(class).1)
        .collect();
    let all = [&likely, &faster, &slower];
    let predictions = predictions(all, uncertainty);
    let intervals: Vec<_> = likely
        .slos
        .iter()
        .map(|result| slo_interval(result, all, uncertainty))
        .collect();
    let mut caveats = Vec::new();
    for (result, interval) in likely.slos.iter_mut().zip(intervals) {
        match interval {
            None => {}
            Some(SloInterval::Declined) => {
                likely.goodput.clear();
                caveats.extend(decline(result, &notes));
            }
            Some(SloInterval::Ms(interval_ms)) => caveats.extend(set_interval(result, interval_ms)),
        }
    }
    for summary in &mut likely.runs {
        for class in &mut summary.classes {
            if uncertainty(class).0.is_none() {
                class.latency_ms.clear();
                summary.total.latency_ms.clear();
            }
        }
    }
    caveats.push(CaveatDetail::Predicted.note());
    caveats.extend(notes);
    likely.predictions = Some(predictions);
    likely
        .caveats
        .retain(|caveat| caveat.kind() != CaveatKind::Predicted);
    likely.caveats.extend(caveats);
    likely
}

/// `all` has the likely run first, and then those of a faster and a slower server.
fn predictions(all: [&Evidence; 3], uncertainty: Uncertainty) -> Vec<Prediction> {
    let mut predictions = Vec::new();
    for class in &all[0].runs[0].classes {
        let (widths, _) = uncertainty(class);
        for metric in METRICS {
            let spreads = all.map(|report| {
                report.runs[0]
                    .classes
                    .iter()
                    .find(|other| other.class == class.class)?
                    .latency_ms
                    .get(&metric)
            });
            let [Some(likely), faster, slower] = spreads else {
                continue;
            };
            for (index, quantile) in [0.5, 0.9, 0.95, 0.99].into_iter().enumerate() {
                let at =
                    |spread: &Distribution| [spread.p50, spread.p90, spread.p95, spread.p99][index];
                let values =
                    [Some(likely), faster, slower].map(|spread| at(spread.unwrap_or(likely)));
                let interval_ms = widths.map(|widths| interval(values, metric, widths));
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
    predictions
}

enum SloInterval {
    /// The class is too far from what the model has seen.
    Declined,
    Ms([f64; 2]),
}

/// `all` has the likely run first, and `result` is one of that run's.
fn slo_interval(
    result: &SloResult,
    all: [&Evidence; 3],
    uncertainty: Uncertainty,
) -> Option<SloInterval> {
    let metric = result.slo.metric()?;
    let run = &all[0].runs[0];
    let class = run
        .classes
        .iter()
        .chain([&run.total])
        .find(|class| class.class == result.class)?;
    let likely = result.value?;
    let (Some(widths), _) = uncertainty(class) else {
        return Some(SloInterval::Declined);
    };
    let is_same = |other: &&SloResult| other.slo == result.slo && other.class == result.class;
    let values = all.map(|evidence| {
        let same = evidence.slos.iter().find(is_same);
        same.and_then(|same| same.value).unwrap_or(likely)
    });
    Some(SloInterval::Ms(interval(values, metric, widths)))
}

/// Makes a result unknown, and gives those of the `notes` that say why, now withholding a pass.
fn decline(result: &mut SloResult, notes: &[Caveat]) -> Vec<Caveat> {
    result.status = SloStatus::Unknown;
    result.value = None;
    result.attainment = None;
    result.reason.figure = SloFigure::Declined;
    let mut causes = Vec::new();
    for note in notes {
        if let CaveatDetail::Unseen {
            class,
            is_declined: true,
            ..
        } = &note.detail
            && result.slo.covers(class)
            && (*class == result.class || result.slo.pooled_as().is_some())
        {
            causes.push(note.detail.clone().no_pass());
        }
    }
    result.blocks_pass |= causes.is_empty();
    causes
}

/// A limit that lies within the interval makes the result unknown, and gives a caveat.
fn set_interval(result: &mut SloResult, interval_ms: [f64; 2]) -> Option<Caveat> {
    result.interval_ms = Some(interval_ms);
    let [low, high] = interval_ms;
    if !(low..high).contains(&result.limit) {
        return None;
    }
    result.status = SloStatus::Unknown;
    let detail = CaveatDetail::WithinInterval {
        slo: result.slo.to_string(),
        class: result.class.clone(),
        interval_ms,
    };
    Some(detail.no_pass())
}

/// The SLOs as they would be judged if a run's figures were exact.
pub fn likely_slos(run: &Measured, criteria: &Criteria) -> Vec<SloResult> {
    super::slo::judge(&criteria.slos, std::slice::from_ref(run)).0
}
