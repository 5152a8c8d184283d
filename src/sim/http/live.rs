//! Runs the engine against the real clock, on a separate thread.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;

use crate::sim::Settings;
use crate::sim::model::engine::{Engine, Event, Job};
use crate::sim::model::metrics::Metrics;
use crate::units::{from_micros, micros};

/// Each message is one more token, and says how much of the prompt was cached. A client that is
/// refused sees its channel closed with none.
pub type Tokens = UnboundedSender<u32>;

pub enum Command {
    Submit(Job<Tokens>),
    ResetCache,
}

/// Starts the engine's thread, which ends when the sender is gone and the work is done.
pub fn start(settings: Settings, metrics: Arc<Mutex<Metrics>>) -> std::io::Result<Sender<Command>> {
    let (commands, inbox) = mpsc::channel();
    let mut engine = Engine::new(settings);
    let work = move || {
        let mut first_request = None;
        while let Ok(first) = inbox.recv() {
            let start = *first_request.get_or_insert_with(Instant::now);
            let mut now = start.elapsed();
            let mut pending = Some(first);
            loop {
                for command in pending.take().into_iter().chain(inbox.try_iter()) {
                    match command {
                        Command::Submit(job) => _ = engine.submit(job),
                        Command::ResetCache => engine.forget_prefixes(),
                    }
                }
                engine.cancel(Tokens::is_closed);
                let step = engine.begin_step(micros(now));
                if let Ok(mut metrics) = metrics.lock() {
                    *metrics = engine.metrics();
                }
                let Some(end_us) = step else { break };
                // Each step starts at the planned end of the last one, so that late wake-ups do not
                // add up. After a long pause of this process, though, the steps do not race to
                // catch up.
                now = from_micros(end_us)
                    .max(start.elapsed().saturating_sub(Duration::from_millis(20)));
                std::thread::sleep(now.saturating_sub(start.elapsed()));
                // The metrics are locked first, so that a client that has its last token finds its
                // request counted.
                let mut metrics = metrics.lock().unwrap_or_else(PoisonError::into_inner);
                engine
                    .decoding()
                    .for_each(|served| _ = served.job.client.send(served.cached_tokens));
                engine.end_step(|event| {
                    if let Event::Prefilled(served) = event {
                        _ = served.job.client.send(served.cached_tokens)
                    }
                });
                *metrics = engine.metrics();
            }
        }
    };
    std::thread::Builder::new().name("sim".into()).spawn(work)?;
    Ok(commands)
}
