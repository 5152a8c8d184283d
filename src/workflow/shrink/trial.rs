//! Sends a case to both servers, one at a time, and sees whether the loss shows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::case::Case;
use super::search::Oracle;
use crate::analysis::{self, BySide, LossTest, Measured, Side};
use crate::dispatch::{Entry, Load};
use crate::error::{Error, Result};
use crate::replay::{RunOptions, Workload};
use crate::trace::ReplayRecord;
use crate::units::counted;
use crate::workflow::Watcher;
use crate::workflow::check::workloads::PartWorkloads;
use crate::workflow::runner::{RealServer, Runner};

pub struct Trials<'a> {
    pub servers: BySide<RealServer<'a>>,
    pub options: RunOptions,
    pub test: LossTest,
    /// When no smaller case is tried any more.
    pub search_ends: Instant,
    pub watcher: &'a dyn Watcher,
    /// Each case that showed the loss, with the figures of one of its rounds.
    pub shown: Vec<(Case, [f64; 2])>,
    /// The longest that a server took for the history of the last case.
    pub history_time: Duration,
    /// Each server's last run, which has the settings that its page of metrics gives.
    pub records: BySide<ReplayRecord>,
}

/// The history of a case as its cache warming, and its requests as its latency run.
pub fn workloads(case: &Case) -> Result<PartWorkloads> {
    let workload = Workload::new(Arc::new(case.table(1)), Load::default())?;
    let history = Vec::from_iter((0..case.history.len()).map(|row| Entry::alone(row, 0)));
    let due = |(time_us, row)| {
        let mut entry = Entry::alone(row, 0);
        entry.scheduled_us = time_us;
        entry
    };
    let mut schedule = workload.schedule.clone();
    schedule.set_entries(&Vec::from_iter(
        case.times_us().zip(history.len()..).map(due),
    ));
    Ok(PartWorkloads::new(&workload, schedule, &history))
}

impl Trials<'_> {
    async fn send(
        &mut self,
        side: Side,
        workload: &Workload,
        options: &RunOptions,
    ) -> Result<Measured> {
        let server = &mut self.servers[side];
        server.plan(workload.clone());
        let run = Measured::of(&server.run_unwatched(options).await?);
        if run.manifest.was_cut_short() {
            return Err(Error::Interrupted);
        }
        match analysis::server_gone(&run) {
            Some(gone) => Err(Error::runtime(format!("{side}: {}", gone.detail))),
            None => Ok(run),
        }
    }

    /// Each request's value on one server, by its id.
    async fn values(
        &mut self,
        side: Side,
        workloads: &PartWorkloads,
    ) -> Result<BTreeMap<u64, f64>> {
        let options = RunOptions {
            warmed_salt: Some(format!("{:016x}", rand::random::<u64>())),
            ..self.options.clone()
        };
        if let Some(history) = &workloads.cache_warming {
            let began = Instant::now();
            self.send(side, history, &options).await?;
            self.history_time = self.history_time.max(began.elapsed());
        }
        let run = self.send(side, &workloads.latency, &options).await?;
        self.records[side] = run.manifest.replay.clone().unwrap_or_default();
        let rows = run.rows.iter();
        Ok(rows
            .filter_map(|row| Some((row.id, self.test.metric.value(&row)?)))
            .collect())
    }
}

impl Oracle for Trials<'_> {
    /// The loss must show twice, once with each server first.
    async fn shows_the_loss(&mut self, case: &Case) -> Result<bool> {
        let workloads = workloads(case)?;
        self.history_time = Duration::ZERO;
        let mut figures = [0.0; 2];
        for first in Side::BOTH {
            let mut values: BySide<BTreeMap<u64, f64>> = BySide::default();
            for side in [first, first.other()] {
                values[side] = self.values(side, &workloads).await?;
            }
            let pair = |(id, before): (&u64, &f64)| Some([*before, *values.candidate.get(id)?]);
            let pairs = values.baseline.iter().filter_map(pair).collect();
            match self.test.with_margin().shown_by(pairs) {
                Some(shown) => figures = shown,
                None => return Ok(false),
            }
        }
        let size = case.rows().count();
        if self
            .shown
            .last()
            .is_none_or(|(last, _)| last.rows().count() > size)
        {
            self.watcher.say(&format!(
                "The loss shows with {}.",
                counted(size, "request")
            ));
        }
        self.shown.push((case.clone(), figures));
        Ok(true)
    }

    fn has_time(&self) -> bool {
        Instant::now() < self.search_ends
    }
}
