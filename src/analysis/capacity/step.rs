//! One level of a sweep: its figures, and whether the server sustained it.

use serde::{Deserialize, Serialize};

use crate::analysis::caveat::{Caveat, CaveatKind, Effect};
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::criteria::Criteria;
use crate::analysis::evidence::Evidence;
use crate::analysis::failures::Failures;
use crate::analysis::losses::{Claim, LossTally};
use crate::analysis::metric::Metric;
use crate::analysis::policy::{CLOSE, CLOSE_BY_CHANCE, DEFAULT_ERRORS, KEPT_UP, LEAST_GENERATIONS};
use crate::analysis::report::Report;
use crate::analysis::samples::{Measured, Samples};
use crate::analysis::slo::{SloResult, SloStatus};
use crate::analysis::stats::quantile::binomial_tail;
use crate::analysis::summary::class::ClassSummary;
use crate::analysis::summary::offered_load::OfferedLoad;
use crate::analysis::summary::server_metrics::ServerMetrics;
use crate::analysis::validity::overload::drained_share;
use crate::keyword::keywords;
use crate::trace::{Name, Reason};
use crate::units::share;

keywords! {
    StepStatus, "status" {
        Pass = "pass",
        Fail = "fail",
        Unresolved = "unresolved",
        ClientLimited = "client_limited",
    }
}

keywords! {
    /// Why a step did not pass.
    Cause, "cause" {
        Slo = "slo",
        Rate = "rate",
        Queue = "queue",
        Errors = "errors",
        Client = "client",
        TooClose = "too_close",
        TooFew = "too_few",
        TooShort = "too_short",
        Untrusted = "untrusted",
        ServerGone = "server_gone",
    }
}

#[derive(Clone, Debug)]
pub enum StepReason {
    SlosMet,
    Caveat(CaveatDetail),
    SloMissed(Box<SloResult>),
    /// Of one class, or of all requests.
    Errors {
        class: Option<Name>,
        rate: f64,
        failures: Failures,
    },
    QueueGrew,
    FellBehind {
        served: f64,
    },
    TooShort {
        median_s: f64,
    },
    TooClose {
        first: StepStatus,
        repeat: StepStatus,
    },
}

/// What gave way first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bottleneck {
    pub class: Name,
    pub metric: Constraint,
    pub slo: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Constraint {
    /// The server fell behind the schedule before any SLO showed it.
    Rate,
    /// The server's queue kept growing before any SLO showed it.
    Queue,
    /// An SLO on throughput, which has no metric.
    #[serde(rename = "")]
    Throughput,
    #[serde(untagged)]
    Metric(Metric),
}

impl Bottleneck {
    pub fn of_slo(result: &SloResult) -> Self {
        Self {
            class: result.class.clone(),
            metric: result
                .slo
                .metric()
                .map_or(Constraint::Throughput, Constraint::Metric),
            slo: Some(result.slo.to_string()),
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct ClassFigures {
    pub class: Name,
    pub requests: usize,
    pub ttft_p95_ms: Option<f64>,
    pub tpot_p95_ms: Option<f64>,
    pub e2e_p95_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task_p95_ms: Option<f64>,
}

impl ClassFigures {
    fn of(class: &ClassSummary) -> Self {
        let [ttft_p95_ms, tpot_p95_ms, e2e_p95_ms, task_p95_ms] =
            [Metric::Ttft, Metric::Tpot, Metric::E2e, Metric::Task]
                .map(|metric| Some(class.latency_ms.get(&metric)?.p95));
        Self {
            class: class.class.clone(),
            requests: class.requests,
            ttft_p95_ms,
            tpot_p95_ms,
            e2e_p95_ms,
            task_p95_ms,
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Step {
    pub level: f64,
    pub status: StepStatus,
    pub cause: Option<Cause>,
    pub reason: StepReason,
    #[serde(rename = "binding")]
    pub bottleneck: Option<Bottleneck>,
    /// The files of its runs. The figures are those of the last.
    pub runs: Vec<String>,
    pub duration_s: f64,
    /// Null in a closed loop, as is the share of it that was served.
    pub scheduled_rate: Option<f64>,
    pub served_share: Option<f64>,
    /// Where turns followed their tool times: the rate at which requests became due.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offered_rate: Option<f64>,
    /// Where the trace's own times were kept: the peak rate of traffic like it that this step
    /// amounts to.
    pub peak_rate: Option<f64>,
    /// Where the trace's own times were kept: the work that was sent, as a share of the trace's in
    /// the same window.
    pub share_sent: Option<f64>,
    /// Of successful requests, as the server sustained them.
    pub requests_per_second: f64,
    pub input_tokens_per_second: f64,
    pub output_tokens_per_second: f64,
    /// Requests a second that met every latency limit.
    pub goodput: f64,
    pub error_rate: Option<f64>,
    pub e2e_mean_ms: Option<f64>,
    #[serde(flatten)]
    pub total: ClassFigures,
    pub classes: Vec<ClassFigures>,
    pub slos: Vec<SloResult>,
    pub server: Option<ServerMetrics>,
    pub caveats: Vec<Caveat>,
    #[serde(skip)]
    is_close: bool,
    /// Losses are the same at every level, so the sweep weighs them once.
    #[serde(skip)]
    pub(super) losses: LossTally,
}

impl Step {
    /// Several `runs` are different shares of one trace, whose requests are judged together.
    pub fn of(level: f64, runs: &[Measured], criteria: &Criteria) -> Self {
        let run = &runs[runs.len() - 1];
        // A light load may hold no request of a small class. Its SLO is then unknown, and no error.
        let mut evidence = Evidence::of_tables(runs, criteria, Claim::Nothing);
        evidence
            .caveats
            .retain(|caveat| !matches!(caveat.detail, CaveatDetail::Lost(_)));
        // A step that shared its server with other users shows nothing about the server's capacity.
        evidence
            .caveats
            .extend(evidence.other_users().map(CaveatDetail::no_verdict));
        let report = evidence.decide();
        let summary = &report.runs[0];
        let offered = summary.audit.as_ref().and_then(|audit| audit.load);
        let timed = Timed::of(&run.rows, offered);
        let total = &summary.total;
        let served_share = timed.as_ref().map(|timed| timed.served_share);
        let Judgement {
            status,
            cause,
            reason,
            bottleneck,
        } = judge(run, &report, criteria, timed.as_ref());
        let missed = || {
            report
                .slos
                .iter()
                .filter(|result| result.status == SloStatus::Missed)
        };
        Self {
            level,
            status,
            is_close: match cause {
                None => report.slos.iter().any(is_close),
                Some(Cause::Slo) => missed().all(is_close),
                Some(Cause::Rate) => served_share > Some(KEPT_UP - CLOSE),
                Some(cause) => cause == Cause::Client,
            },
            cause,
            reason,
            bottleneck,
            runs: runs.iter().map(|run| run.origin.clone()).collect(),
            duration_s: summary.duration_s,
            scheduled_rate: timed.map(|timed| timed.rate()),
            served_share,
            offered_rate: offered.map(|load| load.offered_rate),
            peak_rate: None,
            share_sent: None,
            requests_per_second: total.requests_per_second.unwrap_or(0.0),
            input_tokens_per_second: total.input_tokens_per_second.unwrap_or(0.0),
            output_tokens_per_second: total.output_tokens_per_second.unwrap_or(0.0),
            goodput: report
                .goodput
                .last()
                .map_or(0.0, |all| all.requests_per_second),
            error_rate: total.error_rate,
            e2e_mean_ms: total.latency_ms.get(&Metric::E2e).map(|spread| spread.mean),
            total: ClassFigures::of(total),
            classes: summary.classes.iter().map(ClassFigures::of).collect(),
            server: summary.server.clone(),
            losses: LossTally::of(&run.rows),
            slos: report.slos,
            caveats: report.caveats,
        }
    }

    /// Shares of one size differ a little in their work, and only the lightest is sure to have been
    /// sustained.
    pub fn bear_no_more_than(&mut self, earlier: &Self) {
        if earlier.share_sent < self.share_sent {
            self.share_sent = earlier.share_sent;
            self.peak_rate = earlier.peak_rate;
        }
    }

    /// Whether another run could well come out otherwise.
    pub fn needs_repeat(&self) -> bool {
        self.is_close
    }

    /// Two runs of one level. They decide it if they agree, or if only one counts and that one is
    /// clear.
    pub fn with_repeat(self, repeat: Self) -> Self {
        let runs = [&self.runs[..], &repeat.runs].concat();
        let only_repeat_counts = self.status == StepStatus::ClientLimited && !repeat.is_close;
        if self.status == repeat.status
            || only_repeat_counts
            || repeat.cause == Some(Cause::ServerGone)
        {
            return Self { runs, ..repeat };
        }
        let reason = StepReason::TooClose {
            first: self.status,
            repeat: repeat.status,
        };
        let bottleneck = repeat.bottleneck.clone().or(self.bottleneck);
        Self {
            runs,
            status: StepStatus::Unresolved,
            cause: Some(Cause::TooClose),
            reason,
            bottleneck,
            ..repeat
        }
    }

    /// Whether the step shows that the server's capacity is no higher than its level.
    pub fn bounds_capacity(&self) -> bool {
        self.status == StepStatus::Fail
            || self.cause == Some(Cause::TooClose) && self.bottleneck.is_some()
    }
}

/// Whether the server sustained a step, and why.
struct Judgement {
    status: StepStatus,
    cause: Option<Cause>,
    reason: StepReason,
    bottleneck: Option<Bottleneck>,
}

impl Judgement {
    fn unresolved(cause: Cause, reason: StepReason) -> Self {
        let status = if cause == Cause::Client {
            StepStatus::ClientLimited
        } else {
            StepStatus::Unresolved
        };
        Self {
            status,
            cause: Some(cause),
            reason,
            bottleneck: None,
        }
    }

    fn failed(cause: Cause, reason: StepReason, class: &Name, metric: Constraint) -> Self {
        let bottleneck = Bottleneck {
            class: class.clone(),
            metric,
            slo: None,
        };
        Self {
            status: StepStatus::Fail,
            cause: Some(cause),
            reason,
            bottleneck: Some(bottleneck),
        }
    }
}

fn judge(run: &Measured, report: &Report, criteria: &Criteria, timed: Option<&Timed>) -> Judgement {
    let pass = Judgement {
        status: StepStatus::Pass,
        cause: None,
        reason: StepReason::SlosMet,
        bottleneck: None,
    };
    invalid_measurement(report)
        .or_else(|| missed_slo(report))
        .or_else(|| too_many_errors(run, report, criteria))
        .or_else(|| fell_behind(run, report, timed))
        .or_else(|| too_little_evidence(run, report, timed))
        .unwrap_or(pass)
}

fn blocking_caveats(report: &Report) -> impl Iterator<Item = &Caveat> {
    report
        .caveats
        .iter()
        .filter(|caveat| caveat.effect != Effect::Note)
}

/// The step says nothing of the server's capacity, whatever its figures are.
fn invalid_measurement(report: &Report) -> Option<Judgement> {
    let cause_of = |caveat: &Caveat| match caveat.kind() {
        CaveatKind::ServerGone => Some(Cause::ServerGone),
        CaveatKind::ClientLag | CaveatKind::ClientLimit => Some(Cause::Client),
        CaveatKind::Skipped if caveat.effect == Effect::NoVerdict => Some(Cause::Client),
        CaveatKind::ForeignTraffic => Some(Cause::Untrusted),
        _ => None,
    };
    [Cause::ServerGone, Cause::Client, Cause::Untrusted]
        .into_iter()
        .find_map(|cause| {
            let caveat = blocking_caveats(report).find(|caveat| cause_of(caveat) == Some(cause))?;
            Some(Judgement::unresolved(
                cause,
                StepReason::Caveat(caveat.detail.clone()),
            ))
        })
}

fn missed_slo(report: &Report) -> Option<Judgement> {
    let missed = report
        .slos
        .iter()
        .filter(|result| result.status == SloStatus::Missed);
    let worst = missed.max_by(|a, b| a.strain().total_cmp(&b.strain()))?;
    let mut bottleneck = Bottleneck::of_slo(worst);
    // Where failed requests fill the percentile, the latency is not to blame.
    let class = report.runs[0]
        .classes
        .iter()
        .find(|class| class.class == worst.class);
    if worst.value.is_none()
        && class.and_then(|class| class.error_rate) > worst.slo.allowed_misses()
    {
        bottleneck.metric = Constraint::Metric(Metric::ErrorRate);
    }
    Some(Judgement {
        status: StepStatus::Fail,
        cause: Some(Cause::Slo),
        reason: StepReason::SloMissed(Box::new(worst.clone())),
        bottleneck: Some(bottleneck),
    })
}

fn too_many_errors(run: &Measured, report: &Report, criteria: &Criteria) -> Option<Judgement> {
    let failed = |class: Option<Name>, summary: &ClassSummary| {
        let rate = summary.error_rate.unwrap_or(0.0);
        let reason = StepReason::Errors {
            class,
            rate,
            failures: summary.failed.clone(),
        };
        Judgement::failed(
            Cause::Errors,
            reason,
            &summary.class,
            Constraint::Metric(Metric::ErrorRate),
        )
    };
    let summary = &report.runs[0];
    let was_stopped = run.rows.any(|row| row.reason == Some(Reason::ErrorStop));
    if was_stopped
        || blocking_caveats(report).any(|caveat| caveat.kind() == CaveatKind::MostlyFailed)
    {
        return Some(failed(None, &summary.total));
    }
    let has_error_slo = |class: &str| {
        criteria
            .slos
            .iter()
            .any(|slo| slo.metric() == Some(Metric::ErrorRate) && slo.covers(class))
    };
    let class = summary.classes.iter().find(|class| {
        class.error_rate > Some(DEFAULT_ERRORS)
            && class.failed.total() > 1
            && !has_error_slo(&class.class)
    })?;
    Some(failed(Some(class.class.clone()), class))
}

fn fell_behind(run: &Measured, report: &Report, timed: Option<&Timed>) -> Option<Judgement> {
    let all = &report.runs[0].total.class;
    if run.rows.any(|row| row.reason == Some(Reason::QueueStop)) {
        return Some(Judgement::failed(
            Cause::Queue,
            StepReason::QueueGrew,
            all,
            Constraint::Queue,
        ));
    }
    let served = timed?.served_share;
    if served < KEPT_UP {
        return Some(Judgement::failed(
            Cause::Rate,
            StepReason::FellBehind { served },
            all,
            Constraint::Rate,
        ));
    }
    None
}

fn too_little_evidence(
    run: &Measured,
    report: &Report,
    timed: Option<&Timed>,
) -> Option<Judgement> {
    if let Some(caveat) =
        blocking_caveats(report).min_by_key(|caveat| caveat.kind() == CaveatKind::TooFewSamples)
    {
        let cause = if caveat.kind() == CaveatKind::TooFewSamples {
            Cause::TooFew
        } else {
            Cause::Untrusted
        };
        return Some(Judgement::unresolved(
            cause,
            StepReason::Caveat(caveat.detail.clone()),
        ));
    }
    let total = &report.runs[0].total;
    let median_s = total
        .latency_ms
        .get(&Metric::E2e)
        .map_or(0.0, |spread| spread.p50 / 1e3);
    let generations = match timed {
        Some(timed) => timed.seconds / median_s.max(1e-6),
        None => share(
            total.requests,
            run.rows
                .first()
                .and_then(|row| row.concurrency)
                .unwrap_or(1),
        ),
    };
    if generations < LEAST_GENERATIONS {
        return Some(Judgement::unresolved(
            Cause::TooShort,
            StepReason::TooShort { median_s },
        ));
    }
    None
}

fn is_close(result: &SloResult) -> bool {
    let allowed = result.slo.allowed_misses();
    let (Some(value), Some(attainment), Some(allowed)) = (result.value, result.attainment, allowed)
    else {
        return false;
    };
    let requests = result.requests;
    let distance = (value / result.limit - 1.0).abs();
    let misses = ((1.0 - attainment) * requests as f64).round() as usize;
    let by_chance = || {
        binomial_tail(misses, requests, allowed) > 0.05
            && binomial_tail(misses + 1, requests, allowed) < 0.95
    };
    result.status != SloStatus::Unknown
        && (distance <= CLOSE || distance <= CLOSE_BY_CHANCE && by_chance())
}

/// The measured requests of an open loop.
struct Timed {
    requests: usize,
    seconds: f64,
    served_share: f64,
}

impl Timed {
    fn of(rows: &Samples, offered: Option<OfferedLoad>) -> Option<Self> {
        let load = rows.iter().filter(|row| {
            !row.warmup && row.concurrency.is_none() && row.planned_output_tokens.is_some()
        });
        let scheduled = || load.clone().map(|row| row.scheduled_us());
        let end_us = scheduled().max()?;
        let requests = load.clone().count();
        // A slow server sheds load in two ways. It postpones follow-ups past the end of the
        // schedule, and it lets a queue grow or a batch swell, so that late requests take
        // longer than early ones.
        let postponed = load.clone().filter(|row| row.arrival.0 > end_us).count();
        Some(Self {
            requests,
            seconds: (end_us - scheduled().min()?) as f64 / 1e6,
            served_share: drained_share(load.filter(|row| row.succeeded))
                .min(offered.map_or(1.0 - share(postponed, requests), |load| load.offered_share)),
        })
    }

    fn rate(&self) -> f64 {
        (self.requests - 1) as f64 / self.seconds.max(1e-6)
    }
}
