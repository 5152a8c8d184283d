//! Runs a schedule on a modelled fleet, and reports it with intervals.

use std::collections::{BTreeMap, HashMap};

use super::check::selection;
use super::unmodelled::{self, Unmodelled};
use crate::analysis::{
    self, CaveatDetail, ClassSummary, Criteria, Evidence, Measured, Report, SamplesBuilder,
    quantile,
};
use crate::dispatch::{Demand, Pace, Schedule, StopConditions};
use crate::fit::{Extrapolation, OperatingPoint, ServerModel};
use crate::sim::Settings;
use crate::sim::model::fleet::{Change, ModelledFleet};
use crate::sim::model::virtual_time::{self, ModelledRun};
use crate::trace::{Measurement, Row, Table, classes};

pub struct Predictor<'a> {
    pub model: &'a ServerModel,
    pub schedule: &'a Schedule,
    pub fleet: ModelledFleet,
}

/// A run at the speed that the model finds most likely.
pub struct Likely {
    run: ModelledRun,
    pub measured: Measured,
    /// The median and the p95 of the number of requests that ran at once on a replica.
    pub running: [u32; 2],
    tokens_in_use: u32,
}

fn marked(mut row: Row) -> Row {
    row.run.predicted = true;
    row
}

/// Some rows of a modelled run, as the analysis reads them.
pub fn measured(run: &ModelledRun, rows: impl Iterator<Item = Row>) -> Measured {
    let mut builder = SamplesBuilder::default();
    rows.for_each(|row| builder.push(&marked(row)));
    let table = Table::<()> {
        manifest: run.manifest.clone(),
        ..Table::default()
    };
    table.with_rows(builder.finish())
}

/// The rows of a run without their hashes, which no SLO needs and which take long to count.
pub fn bare_rows(run: &ModelledRun) -> impl Iterator<Item = Row> {
    run.rows().map(|(_, mut row)| {
        row.shape.prefix_hashes.clear();
        row
    })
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
        let table = self.run.table();
        self.measured
            .with_rows(table.rows.iter().map(stored).collect())
    }

    fn operating_point(&self, class: &ClassSummary, pace: Pace) -> OperatingPoint {
        OperatingPoint {
            is_closed_loop: matches!(pace, Pace::Concurrency(_)),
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
    pub fn run(&self, speed: f64, change: Change) -> ModelledRun {
        let conditions = StopConditions {
            max_in_flight: usize::MAX,
            ..StopConditions::default()
        };
        let settings = Settings {
            speed,
            ..self.model.settings()
        };
        let mut run =
            virtual_time::run_fleet(self.schedule, conditions, &settings, self.fleet, change);
        run.manifest.made_by = "predict".into();
        if let Some(record) = &mut run.manifest.replay {
            record.target = self.describe_fleet();
        }
        run
    }

    fn describe_fleet(&self) -> String {
        let mut replicas = crate::units::counted(self.fleet.replicas, "modelled replica");
        if self.fleet.is_split() {
            replicas += &format!(
                " that decode and {} that prefill",
                self.fleet.prefill_replicas
            );
        }
        format!("{replicas} behind a {} router", self.fleet.router)
    }

    /// `counts_reuse` adds the share of the prompts that a perfect cache would hold.
    pub fn likely(&self, counts_reuse: bool) -> Likely {
        let run = self.run(1.0, Change::None);
        let at = |figure: usize, q: f64| {
            let loads = run.sent.iter().filter_map(|sent| sent.load());
            let mut values = Vec::from_iter(loads.map(|load| f64::from(load[figure])));
            quantile::of_unsorted(&mut values, q).unwrap_or(0.0).ceil() as u32
        };
        let mut measured = if counts_reuse {
            measured(&run, run.rows().map(|(_, row)| row))
        } else {
            measured(&run, bare_rows(&run))
        };
        measured.origin = format!(
            "{} on {}",
            self.schedule.trace.origin,
            self.describe_fleet()
        );
        Likely {
            measured,
            running: [at(0, 0.5), at(0, 0.95)],
            tokens_in_use: at(1, 0.95),
            run,
        }
    }

    /// The sessions that the router starts on its busiest replica. Behind a router that follows
    /// prefixes they share more than a sample of the traffic does.
    pub fn busiest_share(&self) -> Schedule {
        let mut replica_of_session = HashMap::new();
        let mut shares: BTreeMap<u16, Vec<usize>> = BTreeMap::new();
        for sent in self.run(1.0, Change::None).sent.iter() {
            let (index, route) = (sent.index as usize, sent.replica);
            let entry = self.schedule.entries.get(index);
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
        let at_speed = |speed| {
            let run = self.run(speed, Change::None);
            measured(&run, bare_rows(&run))
        };
        let factor = 1.0 + self.model.speed_error();
        let (likely, (faster, slower)) = rayon::join(
            || self.likely(true),
            || rayon::join(|| at_speed(factor), || at_speed(1.0 / factor)),
        );
        let uncertainty = |class: &ClassSummary| {
            let operating_point = likely.operating_point(class, self.schedule.load.pace);
            let note = |beyond: Extrapolation| {
                let detail = CaveatDetail::Unseen {
                    class: class.class.clone(),
                    is_declined: beyond.is_too_far,
                    concurrency: beyond.concurrency,
                    prompt_tokens: beyond.prompt_tokens,
                };
                let has_an_slo = criteria.slos.iter().any(|slo| slo.covers(&class.class));
                // A declined SLO withholds a pass by itself.
                if beyond.withholds_a_pass && has_an_slo && !beyond.is_too_far {
                    detail.no_pass()
                } else {
                    detail.note()
                }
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
