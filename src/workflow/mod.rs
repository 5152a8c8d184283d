//! Short compositions of the other rooms.

pub mod check;
pub mod demo;
#[cfg(test)]
mod study;
pub mod sweep;

use std::sync::Arc;

use crate::analysis::Failures;
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::replay::{Live, Probed, Replay, RunOptions, Workload};
use crate::store::Output;
use crate::trace::Table;
use crate::trace::export::{self, Format};

/// How a workflow shows what it is doing.
pub trait Watcher {
    fn say(&self, line: &str);
    /// Shows a run's progress until the result is dropped.
    fn watch(&self, name: &str, live: Arc<Live>) -> Box<dyn Send>;
}

/// Runs a replay, with its progress on show.
pub async fn run_watched(
    replay: &Replay,
    options: &RunOptions,
    name: &str,
    watcher: &dyn Watcher,
    interrupt: &Flag,
) -> Result<Table> {
    let live = Arc::new(Live::default());
    let _display = watcher.watch(name, live.clone());
    // Connections may use up every file that this process can open, and the run must still be stored.
    let _spare_files = [(); 4].map(|()| std::fs::File::open("/dev/null"));
    replay.run(options, live, interrupt.clone()).await
}

pub fn store_run(run: &mut Table, out: &Output) -> Result<()> {
    let format = Format::of_path(out.path())?;
    out.write(|file| export::write(run, format, file))?;
    run.origin = out.path().display().to_string();
    Ok(())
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
    let mut run = run_watched(replay, options, name, watcher, interrupt).await?;
    out.map_or(Ok(()), |out| store_run(&mut run, out)).map(|()| run)
}

/// Sends a few requests that count for nothing. A server loads weights and compiles kernels on its first.
/// One that fails them only under `ignore_eos` no longer gets that, and one that fails them all is an error.
pub async fn warm_up(
    server: &mut Probed,
    workload: &Workload,
    name: &str,
    watcher: &dyn Watcher,
    interrupt: &Flag,
) -> Result<()> {
    const REQUESTS: usize = 8;
    let first_few = workload.first_few(REQUESTS);
    let send = async |server: &Probed| {
        let run = run_watched(
            &server.clone().plan(first_few.clone()),
            &RunOptions::default(),
            name,
            watcher,
            interrupt,
        )
        .await?;
        if interrupt.is_set() {
            Err(Error::runtime("interrupted before anything was measured"))
        } else {
            Ok(run)
        }
    };
    let run = send(server).await?;
    if let Some(gone) = crate::analysis::server_gone(&run) {
        return Err(Error::runtime(format!("{name}: {}. {}", gone.message, gone.remedy)));
    }
    let failures = Failures::of(&run.rows);
    let may_be_forcing = |row: &&crate::trace::Row| row.failed() && matches!(row.status, Some(200 | 500));
    if run.rows.iter().filter(may_be_forcing).count() * 2 > run.rows.len()
        && let Some(unforced) = server.unforced()
        && send(&unforced).await?.rows.iter().all(|row| !row.failed())
    {
        watcher.say(&format!(
            "{name}: replies fail under ignore_eos ({failures}) and not without it, so it is left out"
        ));
        *server = unforced;
        return Ok(());
    }
    // A request or two that fail may be the finding that the run is for.
    if failures.total() == run.rows.len() && run.rows.len() > 2 {
        return Err(Error::runtime(format!(
            "{name}: every request failed ({failures}), though the server serves small ones, so no load was sent. Its log will say why"
        )));
    }
    Ok(())
}

/// Waits for a step that has measured nothing yet, unless the user interrupts it.
pub async fn interruptible<T>(step: impl Future<Output = Result<T>>, interrupt: &Flag) -> Result<T> {
    tokio::select! {
        result = step => result,
        () = interrupt.wait() => Err(Error::runtime("interrupted before anything was measured")),
    }
}
