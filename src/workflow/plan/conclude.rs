//! Turns a plan's search and measurements into its result.

use super::demand::{PeakDemand, SearchOutcome};
use super::planner::Planner;
use super::search::{is_sure, tightest};
use crate::analysis::capacity::{
    Agreement, Bill, Bottleneck, Configuration, Confirmation, CurvePoint, Plan, PlanHeadline, Role,
    Stop,
};
use crate::analysis::{
    self, Answer, Caveat, CaveatDetail, CaveatKind, Criteria, Failure, Measured, Metric, Qualified,
    Report, Slo, SloResult, SloStatus,
};
use crate::error::Result;
use crate::fit::ServerModel;
use crate::sim::model::fleet::ModelledFleet;
use crate::trace::Loss;

/// What the real runs have shown.
#[derive(Default)]
pub struct Measurements {
    pub caveats: Vec<Caveat>,
    pub confirmations: Vec<Confirmation>,
    /// The fleet whose share of the peak the last confirming run had.
    pub confirmed_fleet: Option<ModelledFleet>,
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
    // Where a limit lies within the model's interval, the fleet gets a margin, so that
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

/// Of the SLOs that give way in the next smaller fleets, the one that the named fleet is nearest to.
fn deciding_slo<'a>(
    curves: &[CurvePoint],
    fleet: ModelledFleet,
    report: &'a Report,
) -> Option<&'a SloResult> {
    let too_small = curves.iter().rfind(|point| {
        let is_smaller =
            point.replicas <= fleet.replicas && point.prefill_replicas <= fleet.prefill_replicas;
        point.router == fleet.router.to_string() && !point.meets_slos && is_smaller
    });
    let gives_way = |result: &&SloResult| {
        let mut missed = too_small.iter().flat_map(|point| &point.slos);
        missed.any(|other| other.strain() > 1.0 && is_same_slo(result, other))
    };
    let first = report.slos.iter().filter(gives_way);
    first
        .max_by(|a, b| a.strain().total_cmp(&b.strain()))
        .or(tightest(&report.slos))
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
                    let missed = tightest(&largest.slos)
                        .map(|own| CaveatDetail::LikelyNoFleet(own.clone().into()));
                    caveats.push(missed.unwrap_or(CaveatDetail::NoLevelPassed).no_pass());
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
            self.pools.hourly_cost.of(None, Role::Both),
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
            pools: Vec::new(),
            bill: Bill::default(),
            outlooks: Vec::new(),
            models: Vec::from_iter(model.map(|model| (self.model_name(), model.clone()))),
            peak_times: demand.profile.times_of(&demand.window.rows),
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
                    fleet,
                    report,
                }),
                Some(model),
            ) => {
                let (limit, model) = (model.limits.max_running, &model.within_seen());
                if let Some(most) = model.limits.max_running.filter(|own| Some(*own) != limit) {
                    let running = self.search_of_peak(model, demand).running_on(fewest);
                    plan.caveats
                        .extend((running >= most).then(|| CaveatDetail::HeldToSeen(most).note()));
                }
                plan.hours = self.hours(model, demand, fewest, fleet);
                plan.curves = self.curves(model, demand, fleet);
                plan.outlooks = vec![self.outlook(model, demand, fleet)?];
                self.name_the_fleet(&mut plan, model, fleet, &report, &measured)?;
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
        fleet: ModelledFleet,
        report: &Report,
        measured: &Measurements,
    ) -> Result<()> {
        let deciding = deciding_slo(&plan.curves, fleet, report);
        if report
            .predictions
            .iter()
            .flatten()
            .any(|prediction| prediction.ms.is_none())
        {
            plan.curves.clear();
        }

        plan.pools = if fleet.is_split() {
            vec![
                self.pool(Role::Prefill, fleet.prefill_replicas),
                self.pool(Role::Decode, fleet.replicas),
            ]
        } else {
            vec![self.pool(Role::Both, fleet.replicas)]
        };
        plan.configuration.bottleneck = deciding.map(Bottleneck::of_slo);
        let with_spares = |fleet: ModelledFleet| {
            let all = fleet.plus(self.fleet.spares);
            u64::from(all.replicas + all.prefill_replicas)
        };
        let without_refused = self.fleet_without_refused(model, plan)?.map(with_spares);
        let without_refused = without_refused.filter(|fewer| *fewer < with_spares(fleet));
        // A run that had one replica's share of a larger fleet says nothing about this fleet.
        let is_of_this_fleet = measured
            .confirmed_fleet
            .is_some_and(|other| fleet.holds(other));
        plan.headline.answer = PlanHeadline::Fleet {
            pools: plan.pools.clone(),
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
    fn fleet_without_refused(
        &self,
        model: &ServerModel,
        plan: &Plan,
    ) -> Result<Option<ModelledFleet>> {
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
        planner.fleet_of(model)
    }
}
