//! Turns a plan's search and measurements into its result.

use std::time::Duration;

use super::demand::{PeakDemand, SearchOutcome};
use super::planner::Planner;
use super::search::{is_sure, tightest};
use crate::analysis::capacity::{
    Agreement, Bottleneck, Configuration, Confirmation, CurvePoint, Plan, PlanHeadline, Stop,
    Traffic,
};
use crate::analysis::{
    self, Answer, Caveat, CaveatDetail, CaveatKind, Criteria, Failure, Measured, Metric, Qualified,
    Report, Slo, SloResult, SloStatus,
};
use crate::error::Result;
use crate::fit::ServerModel;
use crate::trace::Loss;

const PEAK_WINDOW: Duration = Duration::from_secs(60);
const ASSUMPTION: &str = "every replica is as the model says, and the router is as it is modelled";

/// What the real runs have shown.
#[derive(Default)]
pub struct Measurements {
    pub caveats: Vec<Caveat>,
    pub confirmations: Vec<Confirmation>,
    /// The results of the SLOs that a model cannot judge, from the last confirming run.
    slos: Vec<SloResult>,
}

impl Measurements {
    pub fn add_caveats(&mut self, run: &Measured) {
        let mut caveats = analysis::spoils_a_model(run);
        if let Some(record) = &run.manifest.replay
            && record.server.simulated
        {
            caveats.push(CaveatDetail::Simulated.note());
        }
        analysis::add_new_kinds(&mut self.caveats, caveats);
    }

    pub fn add_confirming_run(&mut self, run: &Measured, criteria: &Criteria) {
        self.add_caveats(run);
        let mut criteria = criteria.with_slos(|slo| !slo.is_modelled());
        if criteria
            .slos
            .iter()
            .all(|slo| slo.metric() != Some(Metric::ErrorRate))
        {
            criteria.slos.push(Slo::default_errors());
        }
        self.slos = analysis::likely_slos(run, &criteria);
        // The user did not ask for the default limit on errors, so it is shown only if it is
        // missed.
        self.slos.retain(|result| {
            result.status == SloStatus::Missed || result.slo != Slo::default_errors()
        });
    }

    fn agreement(&self) -> Option<Agreement> {
        // Being quicker than predicted in a figure that no SLO limits changes no fleet.
        let of = |confirmation: &Confirmation| match confirmation.agreement() {
            Agreement::Faster if confirmation.limit_ms.is_none() => Agreement::Agrees,
            other => other,
        };
        self.confirmations.iter().map(of).max()
    }

    /// Judges the SLOs that only a real run can. A missed pace of tokens is a caveat, since more
    /// replicas may fix it. Failed requests are a failure, since more replicas would not.
    fn judge(&self, failures: &mut Vec<Failure<PlanHeadline>>, caveats: &mut Vec<Caveat>) {
        for result in &self.slos {
            let boxed = || Box::new(result.clone());
            match result.status {
                SloStatus::Missed if result.slo.metric() == Some(Metric::ErrorRate) => {
                    failures.push(Failure {
                        reason: PlanHeadline::Failing(result.clone()),
                        severity: result.strain(),
                        doubt: None,
                    });
                }
                SloStatus::Missed => caveats.push(CaveatDetail::MissedOnReplica(boxed()).no_pass()),
                // No request missed the SLO, but one replica's share of a minute is too short to
                // show a rare miss.
                SloStatus::Unknown if result.attainment == Some(1.0) => {
                    caveats.push(CaveatDetail::SloUndecided(boxed()).narrowing())
                }
                SloStatus::Unknown => caveats.push(CaveatDetail::SloUndecided(boxed()).no_pass()),
                SloStatus::Met => {}
            }
        }
    }

    fn caveat_if_slower(&self, report: &Report) -> Option<Caveat> {
        if self.agreement() != Some(Agreement::Slower) {
            return None;
        }
        let breaks_a_limit = |confirmation: &Confirmation| {
            confirmation.agreement() == Agreement::Slower && confirmation.is_over_its_limit()
        };
        if !is_sure(report) || self.confirmations.iter().any(breaks_a_limit) {
            Some(CaveatDetail::NotConfirmed.no_pass())
        } else {
            Some(CaveatDetail::NotConfirmed.note())
        }
    }
}

/// The caveats of a modelled window, without its losses, since the plan reports the whole trace's.
fn caveats_of(report: &Report) -> impl Iterator<Item = Caveat> {
    let kept = report
        .caveats
        .iter()
        .filter(|caveat| !matches!(caveat.detail, CaveatDetail::Lost(_)));
    // Where a limit lies within the model's interval, the fleet gets one more replica, so that
    // caveat is only a note.
    kept.map(|caveat| {
        if caveat.kind() == CaveatKind::WithinInterval {
            caveat.detail.clone().note()
        } else {
            caveat.clone()
        }
    })
}

fn is_same_slo(a: &SloResult, b: &SloResult) -> bool {
    a.slo == b.slo && a.class == b.class
}

/// A failure for each SLO that even the largest fleet misses.
fn failures_of_largest(largest: &CurvePoint, report: &Report) -> Vec<Failure<PlanHeadline>> {
    report
        .slos
        .iter()
        .filter(|result| result.status == SloStatus::Missed)
        .filter(|result| largest.slos.iter().any(|other| is_same_slo(other, result)))
        .map(|result| Failure {
            reason: PlanHeadline::NoFleet(result.clone()),
            severity: result.strain(),
            doubt: None,
        })
        .collect()
}

/// The SLO that gives way first in a smaller fleet, with its result in the fleet that is named.
fn deciding_slo<'a>(
    curves: &[CurvePoint],
    router: &str,
    replicas: u32,
    report: &'a Report,
) -> Option<&'a SloResult> {
    let too_small = curves
        .iter()
        .rfind(|point| point.router == router && !point.meets_slos && point.replicas < replicas);
    let first = tightest(too_small.map_or(&report.slos, |point| &point.slos))?;
    report.slos.iter().find(|result| is_same_slo(result, first))
}

impl Planner<'_> {
    fn failures_and_caveats(
        &self,
        model: Option<&ServerModel>,
        outcome: Option<&SearchOutcome>,
        measured: &Measurements,
    ) -> (Vec<Failure<PlanHeadline>>, Vec<Caveat>) {
        let mut failures = Vec::new();
        let mut caveats = [self.caveats(model), measured.caveats.clone()].concat();
        measured.judge(&mut failures, &mut caveats);
        match outcome {
            Some(SearchOutcome::Fleet { report, .. }) => {
                caveats.extend(caveats_of(report));
                caveats.extend(measured.caveat_if_slower(report));
            }
            Some(SearchOutcome::NoFleet(largest, report)) => {
                caveats.extend(caveats_of(report));
                failures.extend(failures_of_largest(largest, report));
                if failures.is_empty() {
                    caveats.push(CaveatDetail::NoLevelPassed.no_pass());
                }
            }
            None => {}
        }
        (failures, caveats)
    }

    /// `outcome` is `None` if caveats ruled out a fleet before any search.
    pub(super) fn conclude(
        &self,
        model: Option<&ServerModel>,
        demand: &PeakDemand,
        outcome: Option<SearchOutcome>,
        measured: Measurements,
    ) -> Result<Plan> {
        let (failures, caveats) = self.failures_and_caveats(model, outcome.as_ref(), &measured);
        let decision = analysis::decide(failures, caveats, &self.criteria.accepted);

        let configuration = Configuration::new(
            self.subject.clone(),
            &self.criteria.slos,
            self.fleet.hourly_cost,
            decision.verdict(),
            &decision.conditions.accepted,
        );
        let mut plan = Plan {
            schema_version: 1,
            headline: Qualified {
                answer: PlanHeadline::Caveat(CaveatDetail::Predicted),
                conditions: decision.conditions,
            },
            configuration,
            load: self.load.factor,
            fit_error: model.map(ServerModel::fit_error),
            peak_s: demand.profile.seconds_of(&demand.window.rows),
            predictions: Vec::new(),
            slo_results: Vec::new(),
            cached_share: None,
            curves: Vec::new(),
            hours: Vec::new(),
            confirmations: measured.confirmations.clone(),
            caveats: decision.caveats,
        };
        if let Some(SearchOutcome::Fleet { report, .. }) = &outcome {
            plan.cached_share = report.runs[0].total.cached_share;
            plan.predictions = report.predictions.clone().unwrap_or_default();
            plan.slo_results = [&report.slos[..], &measured.slos].concat();
        }
        match (decision.answer, outcome, model) {
            (Answer::Withheld(detail), ..) => plan.headline.answer = PlanHeadline::Caveat(detail),
            (Answer::Fail(mut reasons), outcome, _) => {
                plan.headline.answer = reasons.remove(0);
                plan.configuration.stop_reason = Stop::NothingPassed;
                if let PlanHeadline::NoFleet(missed) | PlanHeadline::Failing(missed) =
                    &plan.headline.answer
                {
                    plan.configuration.bottleneck = Some(Bottleneck::of_slo(missed));
                }
                if let Some(SearchOutcome::NoFleet(largest, _)) = outcome {
                    plan.curves = vec![largest];
                }
            }
            (
                Answer::Pass,
                Some(SearchOutcome::Fleet {
                    fewest,
                    replicas,
                    report,
                }),
                Some(model),
            ) => {
                plan.hours = self.hours(model, demand, fewest, replicas);
                plan.curves = self.curves(model, demand, replicas);
                self.name_the_fleet(&mut plan, model, demand, replicas, &report, &measured)?;
            }
            (Answer::Pass, ..) => {
                unreachable!(
                    "a search is left out, or finds no fleet, only beside a caveat or a failure"
                )
            }
        }
        Ok(plan)
    }

    fn name_the_fleet(
        &self,
        plan: &mut Plan,
        model: &ServerModel,
        demand: &PeakDemand,
        replicas: u32,
        report: &Report,
        measured: &Measurements,
    ) -> Result<()> {
        let router = self.router.to_string();
        let deciding = deciding_slo(&plan.curves, &router, replicas, report);
        if report
            .predictions
            .iter()
            .flatten()
            .any(|prediction| prediction.ms.is_none())
        {
            plan.curves.clear();
        }

        let mut fleet = Traffic::of(self.trace).describe(
            self.fleet,
            PEAK_WINDOW,
            self.load.factor * self.load.speed(),
        );
        // Requests that all come at once have no rate, and count as one second's.
        let peak_rate = *fleet.peak_rate.get_or_insert(self.trace.rows.len() as f64);
        let replica_rate = peak_rate * (1.0 + fleet.headroom) / f64::from(replicas);
        let without_refused = self
            .fleet_without_refused(model, plan)?
            .filter(|fewer| *fewer < replicas);
        let without_refused =
            without_refused.map(|fewer| u64::from(fewer) + u64::from(fleet.spares));

        let configuration = &mut plan.configuration;
        configuration.bottleneck = deciding.map(Bottleneck::of_slo);
        configuration.max_passing =
            Some((demand.load.factor / f64::from(replicas) * 1e3).round() / 1e3);
        configuration.requests_per_second = Some(replica_rate);
        configuration.work_share = Some(1.0);
        configuration.sizing = fleet.sizing(replica_rate, true);
        if let Some(sizing) = &mut configuration.sizing {
            sizing.replicas_without_refused = without_refused;
            sizing.assumption = ASSUMPTION.into();
        }
        configuration.cost = fleet.cost(
            configuration.sizing.as_ref(),
            fleet.throughput_at(replica_rate),
        );

        // A run that had one replica's share of a larger fleet says nothing about this fleet.
        let is_of_this_fleet = measured
            .confirmations
            .first()
            .is_some_and(|confirmation| confirmation.replicas <= replicas);
        plan.headline.answer = PlanHeadline::Fleet {
            replicas,
            spares: fleet.spares,
            router,
            hourly_cost: configuration
                .sizing
                .as_ref()
                .and_then(|sizing| sizing.hourly_cost),
            deciding: deciding.cloned(),
            is_sure: is_sure(report),
            real_run: if is_of_this_fleet {
                measured.agreement()
            } else {
                None
            },
            without_refused,
        };
        Ok(())
    }

    /// The replicas that the trace needs without its refused requests. A client that is refused
    /// often tries again, so refusals may be the same demand many times over.
    fn fleet_without_refused(&self, model: &ServerModel, plan: &Plan) -> Result<Option<u32>> {
        let is_of_refusals = |detail: &CaveatDetail| match detail {
            CaveatDetail::Lost(lost) => lost.loss == Loss::Refused,
            _ => false,
        };
        if !plan
            .headline
            .conditions
            .narrowed_by
            .iter()
            .any(is_of_refusals)
        {
            return Ok(None);
        }
        let served = self.trace.with_rows(
            self.trace
                .rows
                .filtered(|row| !row.losses.has(Loss::Refused)),
        );
        let planner = Planner {
            trace: &served,
            ..self.clone()
        };
        Ok(match planner.find_fleet(model, &mut planner.demand()?) {
            SearchOutcome::Fleet { replicas, .. } => Some(replicas),
            SearchOutcome::NoFleet(..) => None,
        })
    }
}
