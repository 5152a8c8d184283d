//! Where a replay's requests come from: a trace or flags, with made-up words or the user's prompts.

use std::sync::Arc;

use super::fill::fill;
use crate::analysis::Slo;
use crate::dispatch::{Load, Pace};
use crate::error::{Error, Result};
use crate::replay::{OwnPrompts, Workload};
use crate::synth::{Arrivals, ClassSpec, Spec};
use crate::trace::{Api, Loss, Outcome, Row, Table};

/// Without a limit, made-up requests last this long in an open loop.
const DEFAULT_SECONDS: f64 = 30.0;
/// Without a limit, made-up requests fill each slot of a closed loop this often.
const DEFAULT_PER_SLOT: usize = 8;
/// A default number of requests is never too small for a p95.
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
    /// Reissues generating requests in this API.
    pub api: Option<Api>,
    pub is_streamed: bool,
    pub probe_prompts: Option<Arc<OwnPrompts>>,
}

fn reshaped(mut trace: Table, prompts: Option<&OwnPrompts>) -> Arc<Table> {
    if let Some(prompts) = prompts {
        trace.rows = prompts.reshape(&trace.rows);
    }
    Arc::new(trace)
}

/// Whether a request may be changed to stream. A client that left before a whole reply came is
/// known only by the time at which it left, and the replay must keep that time.
fn could_stream(row: &Row) -> bool {
    !row.shape.stream
        && row.shape.api.continues_text()
        && row.served.outcome != Some(Outcome::Cancelled)
        && !row.is_never_sent()
}

/// Which replies that were recorded whole are streamed.
#[derive(Clone, Copy)]
pub enum Streaming<'a> {
    All,
    /// The replies without whose streams one of these SLOs could not be judged.
    For(&'a [Slo]),
}

impl Source {
    pub fn of_trace(
        mut trace: Table,
        prompts: Option<Arc<OwnPrompts>>,
        api: Option<Api>,
        streaming: Streaming,
    ) -> Self {
        trace.rows = fill(trace.rows);
        let (is_streamed, is_wanted): (bool, &dyn Fn(&Row) -> bool) = match &streaming {
            Streaming::All => (true, &could_stream),
            Streaming::For(slos) => (false, &|row| {
                could_stream(row)
                    && slos
                        .iter()
                        .any(|slo| slo.needs_streams() && slo.covers(&row.class))
            }),
        };
        let may_change =
            !matches!(streaming, Streaming::For(slos) if !slos.iter().any(Slo::needs_streams));
        if may_change && trace.rows.iter().any(|row| is_wanted(&row)) {
            let stream = |mut row: Row| {
                if is_wanted(&row) {
                    row.shape.stream = true;
                    row.losses.add_if(!is_streamed, Loss::Streamed);
                }
                row
            };
            trace.rows = trace.rows.iter().map(stream).collect();
        }
        Self {
            requests: Requests::Trace(reshaped(trace, prompts.as_deref())),
            prompts,
            api,
            is_streamed,
            probe_prompts: None,
        }
    }

    pub fn made_up(class: ClassSpec, prompts: Option<Arc<OwnPrompts>>, api: Option<Api>) -> Self {
        Self {
            requests: Requests::MadeUp(class),
            prompts,
            api,
            is_streamed: false,
            probe_prompts: None,
        }
    }

    pub fn trace(&self) -> Option<&Table> {
        if let Requests::Trace(trace) = &self.requests {
            Some(trace)
        } else {
            None
        }
    }

    /// The trace, or enough made-up requests to stand for all.
    pub fn typical(&self) -> Result<Arc<Table>> {
        self.table(&Load {
            limit: Some(1000),
            ..Load::default()
        })
    }

    /// A checksum that is equal for the same traffic, at any level of load.
    pub fn checksum(&self) -> String {
        let requests = match &self.requests {
            Requests::Trace(trace) => trace.checksum.clone(),
            Requests::MadeUp(class) => {
                format!("{:016x}", crate::seed::of_text(&format!("{class:?}")))
            }
        };
        self.prompts
            .iter()
            .chain(&self.probe_prompts)
            .fold(requests, |requests, prompts| {
                format!("{requests}+{}", prompts.checksum)
            })
    }

    pub fn workload(&self, load: Load) -> Result<Workload> {
        let workload = Workload::new(self.table(&load)?, load)?;
        Ok(Workload {
            api: self.api,
            is_streamed: self.is_streamed,
            own_prompts: self.prompts.clone(),
            probe_prompts: self.probe_prompts.clone(),
            ..workload
        })
    }

    fn table(&self, load: &Load) -> Result<Arc<Table>> {
        let class = match &self.requests {
            Requests::Trace(trace) => return Ok(trace.clone()),
            Requests::MadeUp(class) => class,
        };
        let spec = Spec {
            requests: load.limit.unwrap_or_else(|| default_requests(load)),
            rate: if let Pace::Rate(rate) = load.pace {
                rate
            } else {
                1.0
            },
            arrivals: Arrivals::default(),
            classes: vec![class.clone()],
            seed: 0,
        };
        Ok(reshaped(
            spec.table().map_err(Error::input)?,
            self.prompts.as_deref(),
        ))
    }
}

fn default_requests(load: &Load) -> usize {
    let seconds = load.duration.map(|duration| duration.as_secs_f64());
    match (load.pace, seconds) {
        (Pace::Rate(rate), Some(seconds)) => {
            (load.arrivals.mean_rate(rate) * seconds).ceil() as usize
        }
        (Pace::Rate(rate), None) => {
            FEWEST.max((load.arrivals.mean_rate(rate) * DEFAULT_SECONDS) as usize)
        }
        (_, Some(seconds)) => FEWEST.max((seconds * AMPLE_RATE).min(AMPLE_MOST) as usize),
        (_, None) => (load.concurrency().unwrap_or(1) as usize * DEFAULT_PER_SLOT)
            .clamp(FEWEST, MOST_IN_A_CLOSED_LOOP),
    }
}
