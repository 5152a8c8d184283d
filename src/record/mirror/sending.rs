//! Sends the copies, measures their replies, and makes their rows. No text outlives its exchange.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::JoinSet;

use super::Mirror;
use crate::keyword::Keyword;
use crate::net::signal::Flag;
use crate::record::budget::{Budget, Holding};
use crate::record::metrics::{DropReason, Metrics};
use crate::replay::{Ended, Exchange, Target};
use crate::trace::{CountSource, Loss, Measurement, Outcome, Reason, Row, Time, names};
use crate::units::micros;
use crate::wire::mirroring::Unmirrorable;

/// One mirror, with its bounds and the way to its files.
pub struct Outlet {
    pub mirror: Mirror,
    pub budget: Arc<Budget>,
    pub slots: Arc<Semaphore>,
    pub rows: mpsc::Sender<(Row, Holding)>,
    /// It counts the requests that this mirror's files lack.
    pub own_metrics: Arc<Metrics>,
    pub metrics: Arc<Metrics>,
}

impl Outlet {
    pub fn count_as_lost(&self) {
        self.own_metrics.dropped(DropReason::Memory, 1);
        self.metrics.mirrored(&self.mirror.name, "no_row");
    }
}

pub struct Sendable {
    pub exchange: Exchange,
    pub slot: OwnedSemaphorePermit,
    /// The body's share of the mirror's memory.
    pub memory: Holding,
}

/// One request for one mirror.
pub struct Job {
    pub outlet: usize,
    /// The copy, or why there is none.
    pub sendable: Result<Sendable, Reason>,
    pub refusal: Option<Unmirrorable>,
    pub is_made_to_stream: bool,
    pub due: Instant,
    /// The time of day at which it is due.
    pub arrival: Time,
    pub recorded: watch::Receiver<Option<Arc<Row>>>,
    /// The row's share of the mirror's memory.
    pub memory: Holding,
}

pub fn start(
    outlets: Vec<Arc<Outlet>>,
    mut jobs: UnboundedReceiver<Job>,
    cut: Flag,
) -> io::Result<JoinHandle<()>> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let work = async move {
        let target = |outlet: &Arc<Outlet>| Arc::new(Target::new(outlet.mirror.target.clone()));
        let targets = Vec::from_iter(outlets.iter().map(target));
        let mut open = JoinSet::new();
        while let Some(job) = jobs.recv().await {
            let (outlet, target) = (outlets[job.outlet].clone(), targets[job.outlet].clone());
            open.spawn(serve(job, outlet, target, cut.clone()));
            while open.try_join_next().is_some() {}
        }
        while open.join_next().await.is_some() {}
    };
    thread::Builder::new().name("mirror".into()).spawn(move || {
        runtime.block_on(work);
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
    })
}

async fn serve(mut job: Job, outlet: Arc<Outlet>, target: Arc<Target>, cut: Flag) {
    let mut lag_us = 0;
    let ended = match job.sendable {
        Ok(sendable) => {
            tokio::time::sleep_until(job.due.into()).await;
            lag_us = micros(job.due.elapsed());
            let exchange = sendable.exchange;
            let ended = exchange.run(&target, job.due, &cut, sendable.memory).await;
            drop(sendable.slot);
            Ok(ended)
        }
        Err(reason) => Err(reason),
    };
    let gaps = ended
        .as_ref()
        .map_or(0, |ended| ended.observed.gaps_us.len());
    let mut of_gaps = outlet.budget.holding();
    if !of_gaps.grow_to(gaps * size_of::<u32>()) {
        return outlet.count_as_lost();
    }
    let Ok(recorded) = job
        .recorded
        .wait_for(Option::is_some)
        .await
        .map(|row| row.clone())
    else {
        return outlet.count_as_lost();
    };
    let mut row = row_of(&recorded.unwrap_or_default(), ended, &outlet.mirror);
    row.arrival = job.arrival;
    row.run.lag_us = Some(lag_us);
    row.shape.stream |= job.is_made_to_stream;
    row.losses.add_if(job.is_made_to_stream, Loss::Streamed);

    let of_row = (row.run.reason.map(Keyword::word)).or(row.served.outcome.map(Keyword::word));
    let outcome = job.refusal.map(Keyword::word).or(of_row);
    (outlet.metrics).mirrored(&outlet.mirror.name, outcome.unwrap_or_default());
    // The writer ends only after this outlet is gone.
    let _ = outlet.rows.send((row, job.memory));
}

/// The row of a copy, from the `recorded` row of its request.
fn row_of(recorded: &Row, ended: Result<Ended, Reason>, mirror: &Mirror) -> Row {
    let mut row = Row {
        id: recorded.id,
        class: recorded.class.clone(),
        shape: recorded.shape.clone(),
        served: Measurement {
            input_tokens: recorded.served.input_tokens,
            input_source: Some(CountSource::Estimate),
            outcome: Some(Outcome::Skipped),
            ..Measurement::default()
        },
        ..Row::default()
    };
    row.run.mirrored = true;
    // Production has found fault with the request itself, such as its key, so it is no real work.
    let was_refused = matches!(
        recorded.served.status,
        Some(400..=407 | 409..=428 | 430..=498)
    );
    match ended {
        Err(reason) => row.run.reason = Some(reason),
        Ok(_) if was_refused => row.run.reason = Some(Reason::SourceFailed),
        Ok(ended) => {
            // A name that the user has given the mirror is no sign of a fallback to another model.
            let named = ended.observed.model.as_deref();
            let other = named.filter(|name| Some(*name) != mirror.target.model_for(None));
            row.served.served_model = other.map(names::of_served_model);
            ended.observed.write_to(&mut row);
            row.run.resent = ended.resent;
            // A recorder that stops cuts the copies as a client that leaves would.
            row.run.reason = ended.reason.filter(|reason| *reason != Reason::Interrupted);
        }
    }
    row
}
