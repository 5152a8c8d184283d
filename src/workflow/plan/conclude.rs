//! Turns what a plan has found and measured into its result.

use std::time::Duration;

use super::demand::{Demand, Found};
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
    /// Of the SLOs that a model cannot judge, in the last run that confirms.
    slos: Vec<SloResult>,
}

impl Measurements {
    pub fn add_doubts(&mut self, run: &Measured) {
        let mut own = analysis::spoils_a_model(run);
        own.extend(
            run.manifest
                .replay
                .as_ref()
                .filter(|record| record.server.simulated)
                .map(|_| CaveatDetail::Simulated.note()),
        );
        analysis::add_new_kinds(&mut self.caveats, own);
    }

    pub fn add_confirming_run(&mut self, run: &Measured, criteria: &Criteria) {
        self.add_doubts(run);
        let mut criteria = criteria.with_slos(|slo| !slo.is_modelled());
        if criteria
            .slos
            .iter()
            .all(|slo| slo.metric() != Some(Metric::ErrorRate))
        {
            criteria.slos.push(Slo::default_errors());
        }
        self.slos = analysis::likely_slos(run, &criteria);
        // The user did not ask for that limit, so it is shown only if it is missed.
        self.slos.retain(|result| {
            result.status == SloStatus::Missed || result.slo != Slo::default_errors()
        });
    }

    fn agreement(&self) -> Option<Agreement> {
        // Being quicker than predicted in a figure that no SLO limits changes no fleet.
        let of = |found: &Confirmation| match found.agreement() {
            Agreement::Faster if found.limit_ms.is_none() => Agreement::Agrees,
            other => other,
        };
        self.confirmations.iter().map(of).max()
    }

    /// More replicas may mend a pace of tokens, but not a replica that fails requests.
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
                // One replica's share of a minute is too short for a rare miss, and it had none.
                SloStatus::Unknown if result.attainment == Some(1.0) => {
                    caveats.push(CaveatDetail::SloUndecided(boxed()).narrowing())
                }
                SloStatus::Unknown => caveats.push(CaveatDetail::SloUndecided(boxed()).no_pass()),
                SloStatus::Met => {}
            }
        }
    }

    fn doubt_about(&self, report: &Report) -> Option<Caveat> {
        let breaks_a_limit = |found: &Confirmation| {
            found.agreement() == Agreement::Slower && found.is_over_its_limit()
        };
        let is_grave = !is_sure(report) || self.confirmations.iter().any(breaks_a_limit);
        let caveat = if is_grave {
            CaveatDetail::NotConfirmed.no_pass()
        } else {
            CaveatDetail::NotConfirmed.note()
        };
        (self.agreement() == Some(Agreement::Slower)).then_some(caveat)
    }
}

/// The caveats of a modelled stretch. The whole trace's losses stand in place of its own.
fn caveats_of(report: &Report) -> impl Iterator<Item = Caveat> {
    let own = report
        .caveats
        .iter()
        .filter(|caveat| !matches!(caveat.detail, CaveatDetail::Lost(_)));
    // Where a limit lies within the model's interval, the fleet gets one more replica, so that is
    // only a note.
    own.map(|caveat| {
        if caveat.kind() == CaveatKind::WithinInterval {
            caveat.detail.clone().note()
        } else {
            caveat.clone()
        }
    })
}

impl Planner<'_> {
    /// Without `found`, the doubts have ruled out a fleet before any search.
    pub(super) fn conclude(
        &self,
        model: Option<&ServerModel>,
        demand: &Demand,
        found: Option<Found>,
        measured: Measurements,
    ) -> Result<Plan> {
        let mut failures = Vec::new();
        let mut caveats = [self.doubts(model), measured.caveats.clone()].concat();
        measured.judge(&mut failures, &mut caveats);
        match &found {
            Some(Found::Fleet { report, .. }) => {
                caveats.extend(caveats_of(report).chain(measured.doubt_about(report)))
            }
            Some(Found::None(largest, report)) => {
                caveats.extend(caveats_of(report));
                let is_missed = |result: &&SloResult| {
                    let misses_as_likely =
                        |own: &SloResult| (&own.slo, &own.class) == (&result.slo, &result.class);
                    result.status == SloStatus::Missed && largest.slos.iter().any(misses_as_likely)
                };
                let missed = |result: &SloResult| Failure {
                    reason: PlanHeadline::NoFleet(result.clone()),
                    severity: result.strain(),
                    doubt: None,
                };
                failures.extend(report.slos.iter().filter(is_missed).map(missed));
                caveats.extend(
                    failures
                        .is_empty()
                        .then(|| CaveatDetail::NoLevelPassed.no_pass()),
                );
            }
            None => {}
        }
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
        if let Some(Found::Fleet { report, .. }) = &found {
            plan.cached_share = report.runs[0].total.cached_share;
            plan.predictions = report.predictions.clone().unwrap_or_default();
            plan.slo_results = [&report.slos[..], &measured.slos].concat();
        }
        match (decision.answer, found, model) {
            (Answer::Withheld(detail), ..) => plan.headline.answer = PlanHeadline::Caveat(detail),
            (Answer::Fail(mut reasons), found, _) => {
                plan.headline.answer = reasons.remove(0);
                plan.configuration.stop_reason = Stop::NothingPassed;
                if let PlanHeadline::NoFleet(missed) | PlanHeadline::Failing(missed) =
                    &plan.headline.answer
                {
                    plan.configuration.bottleneck = Some(Bottleneck::of_slo(missed));
                }
                if let Some(Found::None(largest, _)) = found {
                    plan.curves = vec![largest];
                }
            }
            (
                Answer::Pass,
                Some(Found::Fleet {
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
        demand: &Demand,
        replicas: u32,
        report: &Report,
        measured: &Measurements,
    ) -> Result<()> {
        let router = self.router.to_string();
        let is_too_small = |point: &&CurvePoint| {
            point.router == router && !point.meets_slos && point.replicas < replicas
        };
        let gives_way = plan
            .curves
            .iter()
            .rfind(is_too_small)
            .map_or(&report.slos, |point| &point.slos);
        let deciding = tightest(gives_way).and_then(|first| {
            report
                .slos
                .iter()
                .find(|own| (&own.slo, &own.class) == (&first.slo, &first.class))
        });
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

        // The share of a larger fleet says nothing of this one's.
        let is_of_this_fleet = measured
            .confirmations
            .first()
            .is_some_and(|found| found.replicas <= replicas);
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
            real_run: measured.agreement().filter(|_| is_of_this_fleet),
            without_refused,
        };
        Ok(())
    }

    /// A client that is refused often tries again, so refusals may be the same demand many times
    /// over.
    fn fleet_without_refused(&self, model: &ServerModel, plan: &Plan) -> Result<Option<u32>> {
        let is_of_refusals = |detail: &CaveatDetail| matches!(detail, CaveatDetail::Lost(lost) if lost.loss == Loss::Refused);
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
            Found::Fleet { replicas, .. } => Some(replicas),
            Found::None(..) => None,
        })
    }
}
