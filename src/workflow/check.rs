//! The pre-upgrade check: both pre-flights, a warm-up, then repeats on one side at a time.

use super::{Watcher, interruptible, run_and_store, warm_up};
use crate::analysis::{self, Side};
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::replay::{Overflow, Pace, Probed, Quiz, RunOptions, TargetOptions, Workload};
use crate::store::OutputFolder;
use crate::trace::Table;
use crate::units::counted;

pub struct Server {
    pub target: TargetOptions,
    pub run: RunOptions,
}

pub enum Baseline {
    Server(Box<Server>),
    Stored(Vec<Table>),
}

pub struct Check<'a> {
    pub workload: Workload,
    pub baseline: Baseline,
    pub candidate: Server,
    pub overflow: Overflow,
    pub repeats: usize,
    pub quiz: Option<&'a Quiz>,
}

pub struct Checked {
    /// The baseline's runs and the candidate's.
    pub runs: [Vec<Table>; 2],
    /// Each server's answers to the quiz.
    pub answers: Vec<Vec<Option<bool>>>,
}

/// Baseline, candidate, candidate, baseline, and so on: a machine that drifts one way then favours neither.
fn order(sides: usize, repeats: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..repeats).flat_map(move |repeat| {
        (0..sides).map(move |place| (repeat + 1, if repeat % 2 == 0 { place } else { sides - 1 - place }))
    })
}

impl Check<'_> {
    pub async fn run(self, out: &OutputFolder, watcher: &dyn Watcher, interrupt: &Flag) -> Result<Checked> {
        let Self { mut workload, baseline, candidate, overflow, repeats, quiz } = self;
        if matches!(workload.load.pace, Pace::Concurrency(_)) && workload.load.duration.is_some() {
            return Err(Error::input(
                "with --concurrency and --duration each side would serve other requests. Use --limit in place of --duration",
            ));
        }
        let (mut runs, mut servers) = ([Vec::new(), Vec::new()], Vec::new());
        match baseline {
            Baseline::Server(server) => servers.push((Side::Baseline, *server)),
            Baseline::Stored(stored) => runs[0] = stored,
        }
        servers.push((Side::Candidate, candidate));
        let mut probed = Vec::new();
        for (_, server) in &servers {
            probed.push(interruptible(Probed::connect(server.target.clone(), &workload), interrupt).await?);
        }
        // Whatever either context cannot hold is changed for both, so that they get the same requests.
        probed.iter().try_for_each(|server| server.fit(&mut workload, overflow))?;
        runs[0].iter().try_for_each(|stored| comparable(stored, &workload))?;

        let (mut replays, mut answers) = (Vec::new(), Vec::new());
        for (mut server, (side, _)) in probed.into_iter().zip(&servers) {
            warm_up(&mut server, &workload, &format!("{side} warm-up"), watcher, interrupt).await?;
            if let Some(quiz) = &quiz {
                watcher.say(&format!("{side}: asking {}", counted(quiz.places().len(), "question")));
                answers.push(interruptible(server.answer(quiz, &workload), interrupt).await?);
            }
            let replay = server.plan(workload.clone());
            replay.findings().iter().for_each(|finding| watcher.say(&format!("{side}: {finding}")));
            replays.push(replay);
        }
        for (repeat, index) in order(servers.len(), repeats) {
            let (side, server) = &servers[index];
            let (name, file) =
                (format!("{side} {repeat}/{repeats}"), out.file(&format!("{side}-{repeat}.parquet")));
            let run =
                run_and_store(&replays[index], &server.run, &name, Some(&file), watcher, interrupt).await?;
            let gone = analysis::server_gone(&run);
            let was_stopped =
                run.manifest.replay.as_ref().is_some_and(|record| record.ended.ends_with("_stop"));
            runs[*side as usize].push(run);
            if interrupt.is_set() {
                return Err(Error::runtime(format!(
                    "interrupted. The runs so far are in {}; `tailgate diff` compares any of them",
                    out.path().display()
                )));
            }
            // No later run could bring a verdict back.
            if gone.is_some() || was_stopped {
                let cause = gone.map_or("the run was stopped early".into(), |gone| gone.message);
                if runs.iter().any(Vec::is_empty) {
                    let file = file.path().display();
                    return Err(Error::runtime(format!(
                        "{name}: {cause}. `tailgate report {file}` shows its failures"
                    )));
                }
                watcher.say(&format!("{name}: {cause}. No further run is made."));
                break;
            }
        }
        Ok(Checked { runs, answers })
    }
}

/// Whether `check` gives a file in its folder this name.
pub fn is_run_file(name: &str) -> bool {
    let stem = name.strip_prefix("baseline-").or(name.strip_prefix("candidate-"));
    stem.and_then(|stem| stem.strip_suffix(".parquet")).is_some_and(|number| number.parse::<u16>().is_ok())
}

/// Finds out before the candidate is loaded for nothing that a stored run could not be paired with it.
fn comparable(stored: &Table, workload: &Workload) -> Result<()> {
    let planned = || workload.planned().map(|(at_us, _)| at_us);
    let sent = || stored.rows.iter().filter(|row| row.planned_input_tokens.is_some() || row.lag_us.is_some());
    let ids: std::collections::HashSet<u64> = sent().map(|row| row.id).collect();
    let times = || sent().map(|row| row.scheduled_us());
    let (stored_us, planned_us) = (
        times().max().unwrap_or(0) - times().min().unwrap_or(0),
        planned().max().unwrap_or(0) - planned().min().unwrap_or(0),
    );
    let problem = match () {
        _ if !stored.is_run() => "it is not a run of `tailgate replay`",
        _ if !workload.sendable().any(|(_, row, _)| ids.contains(&row.id)) => "it is a run of another trace",
        _ if sent().all(|row| row.concurrency.is_none())
            && (stored_us - planned_us).abs() > planned_us / 100 + 5_000 =>
        {
            "it followed another schedule"
        }
        _ => return Ok(()),
    };
    Err(Error::input(format!(
        "{}: {problem}. Give baseline runs of this trace, and the --speed, --load and limits that they were made with",
        stored.origin
    )))
}

#[cfg(test)]
mod tests {
    #[test]
    fn sides_take_turns_at_going_first() {
        assert_eq!(super::order(2, 3).collect::<Vec<_>>(), [(1, 0), (1, 1), (2, 1), (2, 0), (3, 0), (3, 1)]);
    }
}
