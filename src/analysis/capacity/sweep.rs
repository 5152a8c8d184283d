//! The result of a sweep. As JSON it is a contract: fields are only ever added.

use std::collections::BTreeMap;

use serde::Serialize;

use super::cost::{Cost, Fleet, Sizing};
use super::search::{Over, Stop};
use super::step::{Binding, Cause, ClassFigures, Step, StepReason, StepStatus};
use crate::analysis::caveat::{Caveat, Effect, Kind};
use crate::analysis::finding::Finding;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{SAME_WORK, STEADY_GENERATIONS};
use crate::analysis::slo::Slo;
use crate::analysis::verdict::Verdict;
use crate::keyword::Keyword;
use crate::trace::Name;

pub const SCHEMA_VERSION: u32 = 1;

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

#[derive(Clone, Debug)]
pub struct SweepHeadline {
    pub over: Over,
    pub end: SweepEnd,
    pub is_unfinished: bool,
    pub sizing: Option<Sizing>,
    pub cost_per_1000: Option<f64>,
}

#[derive(Clone, Debug)]
pub enum SweepEnd {
    ServerGone(Judged),
    /// `bound` is the lowest level above that gave way.
    Passed {
        level: f64,
        rate: f64,
        bound: Option<Judged>,
    },
    NonePassed {
        lowest: Judged,
        undecided: Option<Box<Judged>>,
    },
    NoneJudged(Option<StepReason>),
}

#[derive(Clone, Debug)]
pub struct Judged {
    pub level: f64,
    pub reason: StepReason,
}

#[derive(Clone, Debug, Serialize)]
pub struct Sweep {
    pub schema_version: u32,
    pub verdict: Verdict,
    pub headline: SweepHeadline,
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
        let fatal = steps.iter().find(|step| step.cause == Some(Cause::ServerGone));
        let best = best.filter(|_| fatal.is_none());
        let undecided = steps.iter().find(|step| step.status != StepStatus::Fail);
        let judged = |step: &Step| Judged { level: step.level, reason: step.reason.clone() };
        let (verdict, end) = match (best, bound) {
            _ if let Some(step) = fatal => (Verdict::Inconclusive, SweepEnd::ServerGone(judged(step))),
            (Some(best), _) => (
                Verdict::Pass,
                SweepEnd::Passed {
                    level: best.level,
                    rate: best.requests_per_second,
                    bound: bound.map(judged),
                },
            ),
            (None, Some(bound)) if bound.status == StepStatus::Fail => {
                let verdict = if undecided.is_some() { Verdict::Inconclusive } else { Verdict::Fail };
                (
                    verdict,
                    SweepEnd::NonePassed {
                        lowest: judged(bound),
                        undecided: undecided.map(judged).map(Box::new),
                    },
                )
            }
            _ => (Verdict::Inconclusive, SweepEnd::NoneJudged(steps.last().map(|step| step.reason.clone()))),
        };
        let work_share = best.map(|best| fleet.work_share(best));
        let is_cut_short = matches!(stop_reason, Stop::Running | Stop::Interrupted | Stop::Error);
        let limit = |slo: &Slo| {
            let class = slo.class.as_deref().map(Name::from);
            Some(Limit { slo: slo.text.clone(), class, metric: slo.metric()?, ms: slo.limit_ms()? })
        };
        let (cost, sizing) = (fleet.cost(best), best.and_then(|best| fleet.sizing(best)));
        Self {
            schema_version: SCHEMA_VERSION,
            verdict: if is_cut_short { Verdict::Inconclusive } else { verdict },
            headline: SweepHeadline {
                over,
                end,
                is_unfinished: is_cut_short,
                sizing: sizing.clone(),
                cost_per_1000: cost.cost_per_1000,
            },
            max_passing: best.map(|best| best.level),
            lower_bound: best.is_some() && bound.is_none(),
            stop_reason,
            requests_per_second: best.map(|best| best.requests_per_second),
            work_share,
            knee: knee(&steps),
            binding: bound.and_then(|bound| bound.binding.clone()),
            cost,
            sizing,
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
    Vec::from_iter((fleet.mixed_samples && fleet.peak_rate.is_none()).then(|| Finding::MixedSamples.note()))
}

/// Where the passing step was easier than the traffic itself.
fn unlike_traffic(subject: &Subject, best: Option<&Step>, work_share: Option<f64>) -> Vec<Caveat> {
    let Some(best) = best else { return Vec::new() };
    let has_limit =
        |class: &&ClassFigures| best.slos.iter().any(|slo| slo.class == class.class && slo.unit == "ms");
    let unbound: Vec<Name> =
        best.classes.iter().filter(|class| !has_limit(class)).map(|class| class.class.clone()).collect();
    let findings = [
        subject.drops_bursts.then(|| Finding::BurstsReplaced { over: subject.over.word() }),
        work_share.filter(|share| *share < SAME_WORK).map(|share| Finding::LighterRequests { share }),
        (!unbound.is_empty()).then_some(Finding::NoLatencySlo(unbound)),
    ];
    findings.into_iter().flatten().map(Finding::note).collect()
}

fn doubts(steps: &[Step], best: Option<&Step>, bound: Option<&Step>, over: Over) -> Vec<Caveat> {
    let mut caveats = Vec::new();
    let over = over.word();
    for step in steps {
        let level = step.level;
        match step.status {
            StepStatus::ClientLimited => caveats.push(Finding::ClientLimited { over, level }.note()),
            StepStatus::Pass if bound.is_some_and(|bound| bound.level < level) => {
                caveats.push(Finding::PassedAboveAFailure { over, level }.note());
            }
            _ => {}
        }
        // What disturbed any step may have moved the result.
        let foreign = step.caveats.iter().filter(|caveat| caveat.kind() == Kind::ForeignTraffic);
        caveats.extend(foreign.map(|caveat| {
            Finding::AtLevel { over, level, finding: Box::new(caveat.finding.clone()) }.with(caveat.effect)
        }));
    }
    let Some(telling) = best.or(steps.last()) else { return caveats };
    let slower_s = telling.total.e2e_p95_ms.unwrap_or(0.0) / 1e3;
    caveats.extend(
        (best.is_some() && telling.duration_s < STEADY_GENERATIONS * slower_s)
            .then(|| Finding::ShortStep { step_s: telling.duration_s, request_s: slower_s }.note()),
    );
    let own = telling.caveats.iter().filter(|caveat| caveat.kind() != Kind::ForeignTraffic);
    caveats.extend(
        own.filter(|caveat| caveat.effect == Effect::Note || best.is_none() && bound.is_none()).cloned(),
    );
    caveats
}
