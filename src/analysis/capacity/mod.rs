//! From the steps of a sweep to a capacity and its cost. As JSON, `Sweep` is a contract: fields are only
//! ever added.

mod choice;
mod cost;
mod search;
mod step;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use choice::{Choice, Offer};
pub use cost::{Cost, Fleet, Sizing, mean_tokens, peak_of_stretch, peak_rate};
pub use search::{Over, Search, Stop};
use serde::Serialize;
pub use step::{Binding, Cause, ClassFigures, Step, StepStatus};

use super::caveat::{Caveat, Effect, Kind};
use super::{Metric, Slo, Verdict};
use crate::trace::Name;
use crate::units::{percent, quantity, span};

const SCHEMA_VERSION: u32 = 1;
/// A step shorter than this many of its slower requests may end before the server has filled up.
const STEADY_GENERATIONS: f64 = 10.0;

/// What was swept.
#[derive(Clone, Debug, Serialize)]
pub struct Subject {
    pub name: String,
    pub over: Over,
    pub trace: String,
    /// Equal for sweeps of the same traffic.
    pub trace_checksum: String,
    /// How it was sent, in words; equal for sweeps whose capacities compare.
    pub pacing: String,
    /// Set if a trace had times of its own, and the sweep replaced them.
    #[serde(skip)]
    pub drops_bursts: bool,
    pub target: String,
    pub labels: BTreeMap<String, String>,
}

/// An SLO on a latency, for charts to draw.
#[derive(Clone, Debug)]
pub struct Limit {
    pub slo: String,
    pub class: Option<Name>,
    pub metric: Metric,
    pub ms: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Sweep {
    pub schema_version: u32,
    pub verdict: Verdict,
    pub headline: String,
    /// The highest level that passed with no failure below it.
    pub max_passing: Option<f64>,
    /// Nothing failed above it, so the server may take more.
    pub lower_bound: bool,
    pub stop_reason: Stop,
    /// Successful requests a second at `max_passing`.
    pub requests_per_second: Option<f64>,
    /// The size of the requests there, as a share of the whole traffic's; at most 1.
    pub work_share: Option<f64>,
    /// The level with the most throughput for its latency; beyond it, latency grows faster than throughput.
    pub knee: Option<f64>,
    pub binding: Option<Binding>,
    #[serde(flatten)]
    pub cost: Cost,
    pub sizing: Option<Sizing>,
    #[serde(flatten)]
    pub subject: Subject,
    pub slos: Vec<String>,
    pub caveats: Vec<Caveat>,
    /// By rising level.
    pub steps: Vec<Step>,
    #[serde(skip)]
    pub limits: Vec<Limit>,
}

impl Sweep {
    pub fn conclude(
        subject: Subject,
        slos: &[Slo],
        fleet: &Fleet,
        steps: &[Step],
        stop_reason: Stop,
    ) -> Self {
        let mut steps = steps.to_vec();
        steps.sort_by(|a, b| a.level.total_cmp(&b.level));
        let bound = steps.iter().find(|step| step.bounds_capacity());
        let is_below = |step: &&Step| bound.is_none_or(|bound| step.level < bound.level);
        let best = steps.iter().filter(is_below).rfind(|step| step.status == StepStatus::Pass);
        let over = subject.over;
        // A server that died may have been failing before, and no fleet can be built of it.
        let fatal = steps.iter().find(|step| step.cause == Some(step::Cause::ServerGone));
        let best = best.filter(|_| fatal.is_none());
        let undecided = steps.iter().find(|step| step.status != StepStatus::Fail);
        let (verdict, headline) = match (best, bound) {
            _ if let Some(step) = fatal => {
                (Verdict::Inconclusive, format!("at {over} {}, {}", step.level, step.reason))
            }
            (Some(best), _) => {
                let (least, beyond) = match bound {
                    Some(bound) => ("", format!("at {}, {}", bound.level, bound.reason)),
                    None => ("at least ", "nothing failed, so the server may take more".into()),
                };
                let rate = quantity(best.requests_per_second);
                (Verdict::Pass, format!("{least}{over} {} ({rate} requests/s); {beyond}", best.level))
            }
            (None, Some(bound)) if bound.status == StepStatus::Fail => {
                let failure = format!("no level passed; at {over} {}, {}", bound.level, bound.reason);
                match undecided {
                    None => (Verdict::Fail, failure),
                    Some(step) => {
                        (Verdict::Inconclusive, format!("{failure}; at {}, {}", step.level, step.reason))
                    }
                }
            }
            _ => {
                let why = steps.last().map_or("no step was finished", |step| &step.reason);
                (Verdict::Inconclusive, format!("no level could be judged: {why}"))
            }
        };
        let work_share = best.map(|best| fleet.work_share(best));
        let is_cut_short = matches!(stop_reason, Stop::Running | Stop::Interrupted | Stop::Error);
        let limit = |slo: &Slo| {
            let class = slo.class.as_deref().map(Name::from);
            Some(Limit { slo: slo.text.clone(), class, metric: slo.metric()?, ms: slo.limit_ms()? })
        };
        Self {
            schema_version: SCHEMA_VERSION,
            verdict: if is_cut_short { Verdict::Inconclusive } else { verdict },
            headline: if is_cut_short { format!("unfinished; so far, {headline}") } else { headline },
            max_passing: best.map(|best| best.level),
            lower_bound: best.is_some() && bound.is_none(),
            stop_reason,
            requests_per_second: best.map(|best| best.requests_per_second),
            work_share,
            knee: knee(&steps),
            binding: bound.and_then(|bound| bound.binding.clone()),
            cost: fleet.cost(best),
            sizing: best.and_then(|best| fleet.sizing(best)),
            slos: slos.iter().map(|slo| slo.text.clone()).collect(),
            caveats: [
                unlike_traffic(&subject, best, work_share),
                unknown_peak(fleet),
                doubts(&steps, best, bound, over),
            ]
            .concat(),
            limits: slos.iter().filter_map(limit).collect(),
            subject,
            steps,
        }
    }
}

/// Kleinrock's power, throughput over latency, peaks at the knee. One that still rises has none yet.
fn knee(steps: &[Step]) -> Option<f64> {
    let counted = steps.iter().filter(|step| step.status != StepStatus::ClientLimited);
    let powers: Vec<(f64, f64)> =
        counted.filter_map(|step| Some((step.level, step.requests_per_second / step.e2e_mean_ms?))).collect();
    let (place, (level, _)) = powers.iter().enumerate().max_by(|(_, a), (_, b)| a.1.total_cmp(&b.1))?;
    (place + 1 < powers.len()).then_some(*level)
}

fn unknown_peak(fleet: &Fleet) -> Vec<Caveat> {
    let message = "the trace joins samples of different shares, so its peak is unknown and no fleet is sized";
    (fleet.mixed_samples && fleet.peak_rate.is_none())
        .then(|| Kind::MixedSamples.note(message))
        .into_iter()
        .collect()
}

/// Where the passing step was easier than the traffic itself.
fn unlike_traffic(subject: &Subject, best: Option<&Step>, work_share: Option<f64>) -> Vec<Caveat> {
    let Some(best) = best else { return Vec::new() };
    let has_limit =
        |class: &&ClassFigures| best.slos.iter().any(|slo| slo.class == class.class && slo.unit == "ms");
    let unbound: Vec<&str> =
        best.classes.iter().filter(|class| !has_limit(class)).map(|class| &*class.class).collect();
    let messages = [
        subject.drops_bursts.then(|| {
            format!("--over {} replaced the trace's own bursts, so the fleet may be too small for them", subject.over)
        }),
        work_share.filter(|share| *share < cost::SAME_WORK).map(|share| {
            format!(
                "the passing step's requests were {} of the whole traffic's size, so the cost is too low; the fleet allows for it",
                percent(share)
            )
        }),
        (!unbound.is_empty()).then(|| format!("no SLO on a latency applies to {}", unbound.join(", "))),
    ];
    messages.into_iter().flatten().map(|message| Kind::Unrepresentative.note(message)).collect()
}

fn doubts(steps: &[Step], best: Option<&Step>, bound: Option<&Step>, over: Over) -> Vec<Caveat> {
    let mut caveats = Vec::new();
    for step in steps {
        let at = format!("at {over} {}", step.level);
        match step.status {
            StepStatus::ClientLimited => caveats.push(
                Kind::ClientLag
                    .note(format!("{at} the client was the limit, so that step counts for nothing")),
            ),
            StepStatus::Pass if bound.is_some_and(|bound| bound.level < step.level) => caveats
                .push(Kind::Unsteady.note(format!("{at} the server passed, though a lower level did not"))),
            _ => {}
        }
        // What disturbed any step may have moved the result.
        let foreign = step.caveats.iter().filter(|caveat| caveat.kind == Kind::ForeignTraffic);
        caveats.extend(
            foreign.map(|caveat| Caveat { message: format!("{at}, {}", caveat.message), ..caveat.clone() }),
        );
    }
    let Some(telling) = best.or(steps.last()) else { return caveats };
    let slower_s = telling.total.e2e_p95_ms.unwrap_or(0.0) / 1e3;
    caveats.extend((best.is_some() && telling.duration_s < STEADY_GENERATIONS * slower_s).then(|| {
        let (step, request) = (span(telling.duration_s), span(slower_s));
        Kind::Unsteady.note(format!("the passing step lasted {step} and its slower requests {request}"))
    }));
    let own = telling.caveats.iter().filter(|caveat| caveat.kind != Kind::ForeignTraffic);
    caveats.extend(
        own.filter(|caveat| caveat.effect == Effect::Note || best.is_none() && bound.is_none()).cloned(),
    );
    caveats
}
