//! Short compositions of the other rooms.

pub mod check;
pub mod demo;
#[cfg(test)]
mod study;
pub mod sweep;

use std::sync::Arc;

use crate::error::Result;
use crate::net::signal::Flag;
use crate::replay::{Live, Probed, Replay, RunOptions, Workload};
use crate::store::Output;
use crate::trace::{Table, parquet};

/// How a workflow shows what it is doing.
pub trait Watcher {
    fn say(&self, line: &str);
    /// Shows a run's progress until the result is dropped.
    fn watch(&self, name: &str, live: Arc<Live>) -> Box<dyn Send>;
}

/// Runs a replay and stores it, also when it is interrupted.
pub async fn run_and_store(
    replay: &Replay,
    options: &RunOptions,
    name: &str,
    out: Option<&Output>,
    watcher: &dyn Watcher,
    interrupt: &Flag,
) -> Result<Table> {
    let live = Arc::new(Live::default());
    let display = watcher.watch(name, live.clone());
    // Connections may use up every file that this process can open, and the run must still be stored.
    let spare_files = [(); 4].map(|()| std::fs::File::open("/dev/null"));
    let mut run = replay.run(options, live, interrupt.clone()).await?;
    drop((display, spare_files));
    if let Some(out) = out {
        out.write(|file| parquet::write(file, &run.rows, &run.manifest))?;
        run.origin = out.path().display().to_string();
    }
    Ok(run)
}

/// Sends a few requests that count for nothing. A server loads weights and compiles kernels on its first.
pub async fn warm_up(
    server: &Probed,
    workload: &Workload,
    name: &str,
    watcher: &dyn Watcher,
    interrupt: &Flag,
) -> Result<()> {
    const REQUESTS: usize = 8;
    let replay = server.clone().plan(workload.first_few(REQUESTS));
    run_and_store(&replay, &RunOptions::default(), name, None, watcher, interrupt).await.map(drop)
}

/// Waits for a step that has measured nothing yet, unless the user interrupts it.
pub async fn interruptible<T>(step: impl Future<Output = Result<T>>, interrupt: &Flag) -> Result<T> {
    tokio::select! {
        result = step => result,
        () = interrupt.wait() => Err(crate::Error::runtime("interrupted before anything was measured")),
    }
}
