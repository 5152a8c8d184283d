//! The result of a sweep.

use std::collections::BTreeMap;

use serde::Serialize;

use super::configuration::{Configuration, Subject};
use super::cost::{Fleet, Sizing, Throughput};
use super::search::{Over, Stop};
use super::step::{Cause, Step, StepReason, StepStatus};
use crate::analysis::caveat::{Caveat, CaveatKind, Effect};
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::criteria::Criteria;
use crate::analysis::decide::{Answer, Decision, Failure, Qualified, decide};
use crate::analysis::evidence::narrowing_to;
use crate::analysis::losses::Claim;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{SAME_WORK, STEADY_GENERATIONS};
use crate::analysis::slo::{self, Slo};
use crate::keyword::Keyword;
use crate::trace::Name;

pub const SCHEMA_VERSION: u32 = 1;

/// How the server was reached and loaded.
#[derive(Clone, Debug, Serialize)]
pub struct Setup {
    /// Set if a trace had times of its own, and the sweep replaced them.
    #[serde(skip)]
    pub drops_bursts: bool,
    pub target: String,
    pub labels: BTreeMap<String, String>,
    /// The settings that the server publishes.
    pub settings: BTreeMap<String, f64>,
}

/// An SLO on a latency, for charts to draw.
#[derive(Clone, Debug)]
pub struct Limit {
    pub slo: String,
    pub class: Option<Name>,
    pub metric: Metric,
    pub ms: f64,
}

impl Limit {
    fn of(slo: &Slo) -> Option<Self> {
        let class = if slo.pooled_as().is_some() {
            None
        } else {
            slo.class.as_deref().map(Name::from)
        };
        Some(Self {
            slo: slo.to_string(),
            class,
            metric: slo.metric()?,
            ms: slo.limit_ms()?,
        })
    }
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
    /// A level passed, but not with all of the traffic's work.
    Withheld(CaveatDetail),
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
    pub headline: Qualified<SweepHeadline>,
    #[serde(flatten)]
    pub configuration: Configuration,
    /// The level with the most throughput for its latency; beyond it, latency grows faster than
    /// throughput.
    pub knee: Option<f64>,
    #[serde(flatten)]
    pub setup: Setup,
    pub caveats: Vec<Caveat>,
    /// By rising level.
    pub steps: Vec<Step>,
    #[serde(skip)]
    pub limits: Vec<Limit>,
}

impl Sweep {
    pub fn conclude(
        subject: Subject,
        setup: Setup,
        criteria: &Criteria,
        fleet: &Fleet,
        steps: &[Step],
        stop_reason: Stop,
    ) -> Self {
        let mut steps = steps.to_vec();
        steps.sort_by(|a, b| a.level.total_cmp(&b.level));
        let over = subject.over;
        let bound = steps.iter().find(|step| step.bounds_capacity());
        // A server that died may have been failing before, and no fleet can be built of it.
        let fatal = steps
            .iter()
            .find(|step| step.cause == Some(Cause::ServerGone));
        let best = match fatal {
            Some(_) => None,
            None => highest_pass(&steps, bound),
        };
        let mut end = end_of(&steps, best, bound, fatal);

        let is_unfinished = matches!(stop_reason, Stop::Running | Stop::Interrupted | Stop::Error);
        let mut caveats = unlike_traffic(&setup, over, best, fleet);
        if fleet.mixed_samples && fleet.peak_rate.is_none() {
            caveats.push(CaveatDetail::MixedSamples.note());
        }
        caveats.extend(caveats_of_steps(&steps, best, bound, over));
        if is_unfinished {
            caveats.push(CaveatDetail::UnfinishedSweep(subject.name.clone()).no_verdict());
        }
        let mut failures = Vec::new();
        if let SweepEnd::NonePassed {
            undecided: None, ..
        } = end
        {
            failures.push(Failure::plain());
        } else if best.is_none() {
            caveats.push(CaveatDetail::NoLevelPassed.no_pass());
        }
        let decision = decide(failures, caveats, &criteria.accepted);

        let mut configuration = Configuration::new(
            subject,
            &criteria.slos,
            fleet.hourly_cost,
            decision.verdict(),
            &decision.conditions.accepted,
        );
        configuration.stop_reason = stop_reason;
        configuration.bottleneck = bound.and_then(|bound| bound.bottleneck.clone());
        if let Some(best) = best {
            match withholding_caveat(&decision) {
                Some(caveat) => end = SweepEnd::Withheld(caveat.detail.clone()),
                None => {
                    set_capacity(&mut configuration, best, fleet);
                    configuration.lower_bound = bound.is_none();
                }
            }
        }
        let answer = SweepHeadline {
            over,
            end,
            is_unfinished,
            sizing: configuration.sizing.clone(),
            cost_per_1000: configuration.cost.cost_per_1000,
        };
        Self {
            schema_version: SCHEMA_VERSION,
            headline: Qualified {
                answer,
                conditions: decision.conditions,
            },
            configuration,
            knee: knee(&steps),
            setup,
            caveats: decision.caveats,
            limits: criteria.slos.iter().filter_map(Limit::of).collect(),
            steps,
        }
    }
}

/// `steps` are by rising level. A pass above `bound` does not count.
fn highest_pass<'a>(steps: &'a [Step], bound: Option<&Step>) -> Option<&'a Step> {
    steps.iter().rfind(|step| {
        step.status == StepStatus::Pass && bound.is_none_or(|bound| step.level < bound.level)
    })
}

/// The caveat that keeps a passing level from being reported. Being unfinished is not one, so an
/// unfinished sweep shows what it has found so far.
fn withholding_caveat(decision: &Decision<()>) -> Option<&Caveat> {
    if !matches!(decision.answer, Answer::Withheld(_)) {
        return None;
    }
    decision
        .caveats
        .iter()
        .find(|caveat| caveat.effect == Effect::NoPass)
}

/// Fills in the load, the fleet and the cost that follow from the highest passing step.
fn set_capacity(configuration: &mut Configuration, best: &Step, fleet: &Fleet) {
    configuration.max_passing = Some(best.level);
    configuration.requests_per_second = Some(best.requests_per_second);
    configuration.work_share = Some(fleet.work_share(best));
    configuration.sizing = fleet.sizing_at(best);
    let full_load = Throughput {
        requests: best.requests_per_second,
        input_tokens: best.input_tokens_per_second,
        output_tokens: best.output_tokens_per_second,
    };
    configuration.cost = fleet.cost(configuration.sizing.as_ref(), full_load);
}

fn end_of(
    steps: &[Step],
    best: Option<&Step>,
    bound: Option<&Step>,
    fatal: Option<&Step>,
) -> SweepEnd {
    let judged = |step: &Step| Judged {
        level: step.level,
        reason: step.reason.clone(),
    };
    let undecided = steps.iter().find(|step| step.status != StepStatus::Fail);
    match (fatal, best, bound) {
        (Some(step), ..) => SweepEnd::ServerGone(judged(step)),
        (_, Some(best), _) => SweepEnd::Passed {
            level: best.level,
            rate: best.requests_per_second,
            bound: bound.map(judged),
        },
        (.., Some(bound)) if bound.status == StepStatus::Fail => SweepEnd::NonePassed {
            lowest: judged(bound),
            undecided: undecided.map(judged).map(Box::new),
        },
        _ => SweepEnd::NoneJudged(steps.last().map(|step| step.reason.clone())),
    }
}

/// Kleinrock's power, throughput over latency, peaks at the knee. If it still rises at the last
/// level, there is no knee yet.
fn knee(steps: &[Step]) -> Option<f64> {
    let counted = steps
        .iter()
        .filter(|step| step.status != StepStatus::ClientLimited);
    let powers: Vec<(f64, f64)> = counted
        .filter_map(|step| Some((step.level, step.requests_per_second / step.e2e_mean_ms?)))
        .collect();
    let (index, (level, _)) = powers
        .iter()
        .enumerate()
        .max_by(|(_, a), (_, b)| a.1.total_cmp(&b.1))?;
    (index + 1 < powers.len()).then_some(*level)
}

/// The caveats for the ways in which the passing step was easier than the traffic itself.
fn unlike_traffic(setup: &Setup, over: Over, best: Option<&Step>, fleet: &Fleet) -> Vec<Caveat> {
    let Some(best) = best else { return Vec::new() };
    let mut caveats = Vec::new();
    if setup.drops_bursts {
        caveats.push(CaveatDetail::BurstsReplaced { over: over.word() }.narrowing());
    }
    let share = fleet.work_share(best);
    if share < SAME_WORK {
        caveats.push(CaveatDetail::LighterRequests { share }.note());
    }
    let classes = best.classes.iter().map(|class| &class.class);
    caveats.extend(narrowing_to(slo::without_latency_slo(classes, &best.slos)));
    caveats
}

fn caveats_of_steps(
    steps: &[Step],
    best: Option<&Step>,
    bound: Option<&Step>,
    over: Over,
) -> Vec<Caveat> {
    let mut caveats = Vec::new();
    let over = over.word();
    for step in steps {
        let level = step.level;
        match step.status {
            StepStatus::ClientLimited => {
                caveats.push(CaveatDetail::ClientLimited { over, level }.note())
            }
            StepStatus::Pass if bound.is_some_and(|bound| bound.level < level) => {
                caveats.push(CaveatDetail::PassedAboveAFailure { over, level }.note());
            }
            _ => {}
        }
        // What disturbed any step may have moved the result.
        let foreign = step
            .caveats
            .iter()
            .filter(|caveat| caveat.kind() == CaveatKind::ForeignTraffic);
        caveats.extend(foreign.map(|caveat| {
            // A step that foreign traffic disturbed has not passed, so for the sweep it is only a
            // note.
            let detail = CaveatDetail::AtLevel {
                over,
                level,
                detail: Box::new(caveat.detail.clone()),
            };
            Caveat {
                detail,
                effect: Effect::Note,
                ..*caveat
            }
        }));
    }
    let Some(decisive) = best.or(steps.last()) else {
        return caveats;
    };
    let slower_s = decisive.total.e2e_p95_ms.unwrap_or(0.0) / 1e3;
    if best.is_some() && decisive.duration_s < STEADY_GENERATIONS * slower_s {
        let detail = CaveatDetail::ShortStep {
            step_s: decisive.duration_s,
            request_s: slower_s,
        };
        caveats.push(detail.narrowing());
    }
    let of_step = decisive.caveats.iter().filter(|caveat| {
        caveat.kind() != CaveatKind::ForeignTraffic
            && !matches!(caveat.detail, CaveatDetail::NoLatencySlo(_))
    });
    caveats.extend(
        of_step
            .filter(|caveat| caveat.effect == Effect::Note || best.is_none() && bound.is_none())
            .cloned(),
    );
    caveats.extend(decisive.losses.caveats(Claim::Load));
    caveats
}
