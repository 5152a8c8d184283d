//! `tailgate predict`: runs a trace on a modelled fleet.

use std::path::PathBuf;

use super::setup::claim_run_file;
use crate::analysis::{Criteria, Verdict};
use crate::error::{Error, Result};
use crate::fit::{ServerModel, WhatIf};
use crate::sim::model::fleet::ModelledFleet;
use crate::workflow::Watcher;
use crate::workflow::predict::predict;
use crate::workflow::reports::ReportPaths;
use crate::workflow::traffic::TrafficOptions;
use crate::workflow::unmodelled::{model_for, refuse_over_context};
use crate::{progress, store};

pub struct PredictCommand {
    pub traffic: TrafficOptions,
    pub model_file: PathBuf,
    pub what_if: WhatIf,
    pub fleet: ModelledFleet,
    pub criteria: Criteria,
    pub out: Option<PathBuf>,
    pub reports: ReportPaths,
}

impl PredictCommand {
    pub fn run(self, watcher: &dyn Watcher) -> Result<Option<Verdict>> {
        self.criteria.refuse_unmodelled()?;
        let mut models = store::parse_text(&self.model_file, ServerModel::parse)?;
        models.change(self.what_if);
        let mut taken = self.traffic.inputs();
        taken.push(self.model_file.clone());
        let mut run_file = None;
        if let Some(path) = self.out {
            run_file = Some(claim_run_file(&path, self.reports.existing, &taken)?);
            taken.push(path);
        }
        let reports = self.reports.claim(&taken)?;

        let source = self.traffic.open(&self.criteria, watcher)?;
        let schedule = source
            .workload(self.traffic.full_load(&source, watcher))?
            .schedule;
        let model = model_for(&models, &schedule.trace)?;
        if model.measured_on.is_split() != self.fleet.is_split() {
            return Err(Error::input(format!(
                "{}: --prefill-replicas is for a model that was fitted to split pools, and such a \
                 model needs it",
                self.model_file.display()
            )));
        }
        refuse_over_context(&schedule.trace, model.context_tokens, self.traffic.overflow)?;
        let spinner = progress::spinner("predicting");
        let (report, likely) = predict(model, schedule, self.fleet, &self.criteria);
        drop(spinner);

        if let Some(run_file) = run_file {
            run_file.store(&mut likely.into_table(&report))?;
        }
        reports.deliver(&report, watcher)?;
        Ok(report.verdict)
    }
}
