//! Where a replay's requests come from: a trace or flags, with made-up words or the user's prompts.

use std::path::Path;
use std::sync::Arc;

use super::config::Config;
use super::console;
use super::inputs::ReadArgs;
use super::load::LoadArgs;
use super::shape::ShapeArgs;
use crate::error::{Error, Result};
use crate::replay::{Load, OwnPrompts, Pace, Workload};
use crate::seed;
use crate::trace::synth::{Arrivals, ClassSpec, Spec};
use crate::trace::{self, Api, Detail, Table};

/// Without a limit, made-up requests last this long in an open loop, and fill each slot of a closed one
/// this often. They are never too few for a p95.
const USUAL_SECONDS: f64 = 30.0;
const USUAL_PER_SLOT: usize = 8;
const FEWEST: usize = 40;
const MOST_IN_A_CLOSED_LOOP: usize = 4096;
/// A closed loop with a duration has this many requests to draw on for each second.
const AMPLE_RATE: f64 = 2000.0;
const AMPLE_MOST: f64 = 1e6;

enum Requests {
    Trace(Arc<Table>),
    MadeUp(ClassSpec),
}

pub struct Source {
    requests: Requests,
    prompts: Option<Arc<OwnPrompts>>,
    api: Option<Api>,
}

impl Source {
    pub fn of_trace(path: &Path, load: &LoadArgs, read: &ReadArgs, config: &Config) -> Result<Self> {
        let prompts = load.own_prompts()?;
        let mut trace = trace::open(path, &read.options(Detail { gaps: false, prefix_hashes: true }))?;
        trace.notes.iter().for_each(|note| console::say(&format!("note: {note}")));
        config.classes.reclass(&mut trace.rows);
        config.criteria.check_classes([&trace].into_iter())?;
        prompts.iter().for_each(|prompts| prompts.reshape(&mut trace.rows));
        Ok(Self { requests: Requests::Trace(Arc::new(trace)), prompts, api: load.api })
    }

    pub fn open(
        path: Option<&Path>,
        shape: &ShapeArgs,
        load: &LoadArgs,
        read: &ReadArgs,
        config: &Config,
    ) -> Result<Self> {
        if let Some(path) = path {
            return Self::of_trace(path, load, read, config);
        }
        let source =
            Self { requests: Requests::MadeUp(shape.class()), prompts: load.own_prompts()?, api: load.api };
        config.criteria.check_classes(
            [&*source.workload(Load { limit: Some(1), ..Load::default() })?.trace].into_iter(),
        )?;
        console::say("note: no trace was given, so the requests are made up");
        Ok(source)
    }

    pub fn trace(&self) -> Option<&Table> {
        if let Requests::Trace(trace) = &self.requests { Some(trace) } else { None }
    }

    /// Equal for the same traffic, at any level of load.
    pub fn checksum(&self) -> String {
        let requests = match &self.requests {
            Requests::Trace(trace) => trace.checksum.clone(),
            Requests::MadeUp(class) => format!("{:016x}", seed::of_text(&format!("{class:?}"))),
        };
        self.prompts.iter().fold(requests, |requests, prompts| format!("{requests}+{}", prompts.checksum))
    }

    pub fn workload(&self, load: Load) -> Result<Workload> {
        let trace = match &self.requests {
            Requests::Trace(trace) => trace.clone(),
            Requests::MadeUp(class) => {
                let rate = if let Pace::Rate(rate) = load.pace { rate } else { 1.0 };
                let (requests, classes) =
                    (load.limit.unwrap_or_else(|| usual_requests(&load)), vec![class.clone()]);
                let spec = Spec { requests, rate, arrivals: Arrivals::default(), classes, seed: 0 };
                let mut trace = spec.table().map_err(Error::input)?;
                self.prompts.iter().for_each(|prompts| prompts.reshape(&mut trace.rows));
                Arc::new(trace)
            }
        };
        let mut workload = Workload::new(trace, load, self.api)?;
        workload.own_prompts = self.prompts.clone();
        Ok(workload)
    }
}

fn usual_requests(load: &Load) -> usize {
    let seconds = load.duration.map(|duration| duration.as_secs_f64());
    match (load.pace, seconds) {
        (Pace::Rate(rate), Some(seconds)) => (load.arrivals.mean_rate(rate) * seconds).ceil() as usize,
        (Pace::Rate(rate), None) => FEWEST.max((load.arrivals.mean_rate(rate) * USUAL_SECONDS) as usize),
        (_, Some(seconds)) => FEWEST.max((seconds * AMPLE_RATE).min(AMPLE_MOST) as usize),
        (_, None) => {
            (load.concurrency().unwrap_or(1) as usize * USUAL_PER_SLOT).clamp(FEWEST, MOST_IN_A_CLOSED_LOOP)
        }
    }
}
