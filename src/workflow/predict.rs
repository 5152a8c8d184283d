//! Runs a schedule on a modelled fleet, and reports it with intervals.

use std::collections::{BTreeMap, HashMap};

use super::check::selection;
use super::unmodelled::{self, Unmodelled};
use crate::analysis::{
    self, CaveatDetail, ClassSummary, Criteria, Evidence, Measured, Report, SamplesBuilder,
    quantile,
};
use crate::dispatch::{Demand, Schedule, StopConditions};
use crate::fit::{Extrapolation, OperatingPoint, SPEED_ERROR, ServerModel};
use crate::sim::Settings;
use crate::sim::model::router::ModelledFleet;
use crate::sim::model::virtual_time::{self, ModelledRun};
use crate::trace::{Measurement, Row, Table, classes};

pub struct Predictor<'a> {
    pub model: &'a ServerModel,
    pub schedule: &'a Schedule,
    pub fleet: ModelledFleet,
}

/// A run at the speed that the model finds most likely.
pub struct Likely {
    run: Table,
    pub measured: Measured,
    /// The median and the p95 of the number of requests that ran at once on a replica.
    pub running: [u32; 2],
    tokens_in_use: u32,
}

fn marked(mut row: Row) -> Row {
    row.run.predicted = true;
    row
}

fn measured(run: &Table) -> Measured {
    let mut builder = SamplesBuilder::default();
    for row in run.rows.iter() {
        builder.push(&marked(row));
    }
    run.with_rows(builder.finish())
}

impl Likely {
    /// The run as a table. A class for which `report` has no prediction keeps its requests and gets
    /// no times.
    pub fn into_table(self, report: &Report) -> Table {
        let declined = Vec::from_iter(
            report
                .predictions
                .iter()
                .flatten()
                .filter(|prediction| prediction.ms.is_none()),
        );
        let stored = |mut row: Row| {
            if declined
                .iter()
                .any(|prediction| classes::includes(&row.class, &prediction.class))
            {
                let Measurement {
                    input_tokens,
                    output_tokens,
                    ..
                } = row.served;
                row.served = Measurement {
                    input_tokens,
                    output_tokens,
                    ..Measurement::default()
                };
            }
            marked(row)
        };
        self.run
            .with_rows(self.run.rows.iter().map(stored).collect())
    }

    fn operating_point(&self, class: &ClassSummary) -> OperatingPoint {
        OperatingPoint {
            running: self.running,
            tokens_in_use: self.tokens_in_use,
            prompt_tokens: class
                .input_tokens
                .as_ref()
                .map_or(0, |tokens| tokens.p95 as u32),
            cached_share: class.cached_share.unwrap_or(0.0),
        }
    }
}

impl Predictor<'_> {
    fn run(&self, speed: f64) -> ModelledRun {
        let conditions = StopConditions {
            max_in_flight: usize::MAX,
            ..StopConditions::default()
        };
        let mut run = virtual_time::run_fleet(
            self.schedule,
            conditions,
            &Settings {
                speed,
                ..self.model.settings()
            },
            self.fleet,
        );
        let ModelledFleet { replicas, router } = self.fleet;
        let fleet = format!(
            "{} behind a {router} router",
            crate::units::counted(replicas, "modelled replica")
        );
        run.table.origin = format!("{} on {fleet}", self.schedule.trace.origin);
        run.table.manifest.made_by = "predict".into();
        if let Some(record) = &mut run.table.manifest.replay {
            record.target = fleet;
        }
        run
    }

    pub fn likely(&self) -> Likely {
        let ModelledRun { table, loads, .. } = self.run(1.0);
        let at = |figure: usize, q: f64| {
            let mut values = Vec::from_iter(loads.iter().map(|load| f64::from(load[figure])));
            quantile::of_unsorted(&mut values, q).unwrap_or(0.0).ceil() as u32
        };
        Likely {
            measured: measured(&table),
            run: table,
            running: [at(0, 0.5), at(0, 0.95)],
            tokens_in_use: at(1, 0.95),
        }
    }

    /// The sessions that the router starts on its busiest replica. Behind a router that follows
    /// prefixes they share more than a sample of the traffic does.
    pub fn busiest_share(&self) -> Schedule {
        let mut replica_of_session = HashMap::new();
        let mut shares: BTreeMap<u16, Vec<usize>> = BTreeMap::new();
        for (index, (entry, route)) in self
            .schedule
            .entries
            .iter()
            .zip(self.run(1.0).routes)
            .enumerate()
        {
            let Some(route) = route else { continue };
            let session = (self.schedule.links.get(entry.row).session, entry.clone);
            shares
                .entry(*replica_of_session.entry(session).or_insert(route))
                .or_default()
                .push(index);
        }
        selection::only(
            self.schedule,
            &shares
                .into_values()
                .max_by_key(Vec::len)
                .unwrap_or_default(),
        )
    }

    pub fn evidence(&self, criteria: &Criteria) -> (Evidence, Likely) {
        let at_speed = |speed| measured(&self.run(speed).table);
        let (likely, (faster, slower)) = rayon::join(
            || self.likely(),
            || {
                rayon::join(
                    || at_speed(1.0 + SPEED_ERROR),
                    || at_speed(1.0 / (1.0 + SPEED_ERROR)),
                )
            },
        );
        let uncertainty = |class: &ClassSummary| {
            let operating_point = likely.operating_point(class);
            let note = |Extrapolation {
                            is_too_far,
                            concurrency,
                            prompt_tokens,
                        }| {
                CaveatDetail::Unseen {
                    class: class.class.clone(),
                    is_declined: is_too_far,
                    concurrency,
                    prompt_tokens,
                }
                .note()
            };
            (
                self.model.widths(operating_point),
                self.model.extrapolation(operating_point).map(note),
            )
        };
        (
            analysis::predicted_evidence(
                [&likely.measured, &faster, &slower],
                criteria,
                &uncertainty,
            ),
            likely,
        )
    }
}

/// The prediction, with caveats for all that the model leaves out of the schedule.
pub fn predict(
    model: &ServerModel,
    mut schedule: Schedule,
    fleet: ModelledFleet,
    criteria: &Criteria,
) -> (Report, Likely) {
    let unmodelled = Unmodelled::of(&schedule.trace, Some(model));
    schedule.change_demands(|row, demand| {
        Ok(Demand {
            losses: demand.losses.and(unmodelled.losses_of(row)),
            ..demand
        })
    });
    let (mut evidence, likely) = Predictor {
        model,
        schedule: &schedule,
        fleet,
    }
    .evidence(criteria);
    evidence
        .caveats
        .extend(unmodelled::caveats_about(model, &schedule.trace));
    (evidence.decide(), likely)
}
