//! The pre-upgrade check: both pre-flights, a warm-up, then repeats on one side at a time.

use std::collections::BTreeMap;

use super::Watcher;
use super::results_folder::ResultsFolder;
use super::runner::{Runner, run_and_store};
use crate::analysis::{self, Criteria, Measured, Quality, Report, Side};
use crate::dispatch::{Load, Overflow, Schedule};
use crate::error::{Error, Result};
use crate::replay::{EvalSet, RunOptions, Workload};
use crate::spill::SpillMap;
use crate::units::counted;

pub struct Server<R> {
    pub side: Side,
    pub runner: R,
    pub options: RunOptions,
}

pub struct Check<'a, R> {
    pub workload: Workload,
    /// The baseline, unless its runs are stored, and then the candidate.
    pub servers: Vec<Server<R>>,
    pub stored_baselines: Vec<Measured>,
    pub overflow: Overflow,
    pub repeats: usize,
    pub criteria: &'a Criteria,
    /// With the share of its questions that the candidate may lose.
    pub eval_set: Option<(&'a EvalSet, f64)>,
    pub out: &'a ResultsFolder,
    pub watcher: &'a dyn Watcher,
}

/// Baseline, candidate, candidate, baseline, and so on: a machine that drifts one way then favours neither.
fn order(sides: usize, repeats: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..repeats).flat_map(move |repeat| {
        (0..sides).map(move |place| (repeat + 1, if repeat % 2 == 0 { place } else { sides - 1 - place }))
    })
}

fn run_file_name(side: Side, repeat: usize) -> String {
    format!("{side}-{repeat}.parquet")
}

pub fn refuse_unequal(load: &Load) -> Result<()> {
    if load.concurrency().is_some() && load.duration.is_some() {
        return Err(Error::input(
            "with --concurrency and --duration each side would serve other requests. Use --limit in place of --duration",
        ));
    }
    Ok(())
}

impl<R: Runner> Check<'_, R> {
    pub async fn run(mut self) -> Result<Report> {
        for server in &mut self.servers {
            server.runner.probe(&self.workload).await?;
        }
        // Whatever either context cannot hold is changed for both, so that they get the same requests.
        self.servers.iter().try_for_each(|server| server.runner.fit(&mut self.workload, self.overflow))?;
        self.stored_baselines.iter().try_for_each(|stored| comparable(stored, &self.workload.schedule))?;
        let finished = self.finished_runs()?;
        let answers = self.prepare(&finished).await?;
        let [baselines, candidates] = self.make_runs(finished).await?;
        let report = analysis::diff(&baselines, &candidates, self.criteria)?;
        Ok(match (self.eval_set, answers.as_slice()) {
            (Some((eval_set, tolerance)), [before, after]) => {
                report.with_quality(Quality::of(&eval_set.places(), [before, after], tolerance))
            }
            _ => report,
        })
    }

    /// Those of an earlier command, by the names of their files.
    fn finished_runs(&self) -> Result<BTreeMap<String, Measured>> {
        let mut finished = BTreeMap::new();
        for (repeat, index) in order(self.servers.len(), self.repeats) {
            let server = &self.servers[index];
            let name = run_file_name(server.side, repeat);
            if let Some(run) = self.out.finished_run(&name, &server.runner.identity(), self.watcher)? {
                finished.insert(name, run);
            }
        }
        Ok(finished)
    }

    /// Warms up the servers that have runs to make, and gives each one's answers to the evaluation set.
    async fn prepare(&mut self, finished: &BTreeMap<String, Measured>) -> Result<Vec<Vec<Option<bool>>>> {
        let mut answers = Vec::new();
        for Server { side, runner, .. } in &mut self.servers {
            let has_runs_to_make =
                (1..=self.repeats).any(|repeat| !finished.contains_key(&run_file_name(*side, repeat)));
            if has_runs_to_make {
                runner.warm_up(&self.workload, &format!("{side} warm-up")).await?;
            }
            if let Some((eval_set, _)) = self.eval_set {
                self.watcher.say(&format!("{side}: asking {}", counted(eval_set.places().len(), "question")));
                answers.push(runner.answer(eval_set, &self.workload).await?);
            }
            for finding in runner.plan(self.workload.clone()) {
                self.watcher.say(&format!("{side}: {finding}"));
            }
        }
        Ok(answers)
    }

    /// The baseline's runs and the candidate's.
    async fn make_runs(&mut self, mut finished: BTreeMap<String, Measured>) -> Result<[Vec<Measured>; 2]> {
        let mut runs = [std::mem::take(&mut self.stored_baselines), Vec::new()];
        for (repeat, index) in order(self.servers.len(), self.repeats) {
            let Server { side, runner, options } = &self.servers[index];
            let name = format!("{side} {repeat}/{}", self.repeats);
            let file = run_file_name(*side, repeat);
            let run = match finished.remove(&file) {
                Some(run) => run,
                None => run_and_store(runner, options, &name, &self.out.run_file(&file)?).await?,
            };
            if run.manifest.was_cut_short() {
                return Err(Error::runtime(format!(
                    "interrupted. The runs so far are in {}; `tailgate diff` compares any of them, and --resume goes on from there",
                    self.out.files.path().display()
                )));
            }
            let was_stopped =
                run.manifest.replay.as_ref().is_some_and(|record| record.ended.ends_with("_stop"));
            let gone = analysis::server_gone(&run).map(|gone| gone.finding.to_string());
            let origin = run.origin.clone();
            runs[*side as usize].push(run);
            // No later run could bring a verdict back.
            if let Some(cause) = gone.or(was_stopped.then(|| "the run was stopped early".into())) {
                if runs.iter().any(Vec::is_empty) {
                    return Err(Error::runtime(format!(
                        "{name}: {cause}. `tailgate report {origin}` shows its failures"
                    )));
                }
                self.watcher.say(&format!("{name}: {cause}. No further run is made."));
                break;
            }
        }
        Ok(runs)
    }
}

fn span_us(times_us: impl Iterator<Item = i64> + Clone) -> i64 {
    times_us.clone().max().unwrap_or(0) - times_us.min().unwrap_or(0)
}

/// Finds out before the candidate is loaded for nothing that a stored run could not be paired with it.
fn comparable(stored: &Measured, schedule: &Schedule) -> Result<()> {
    let sent = stored.rows.iter().filter(|row| row.planned_input_tokens.is_some() || row.lag_us.is_some());
    let mut ids: SpillMap<u8> = SpillMap::default();
    sent.clone().for_each(|row| ids.insert(row.id, 0));
    let stored_us = span_us(sent.clone().map(|row| row.scheduled_us()));
    let planned_us = span_us(schedule.planned().map(|(entry, _)| entry.scheduled_us));
    let is_open_loop = sent.clone().all(|row| row.concurrency.is_none());
    let problem = if !stored.is_run() {
        "it is not a run of `tailgate replay`"
    } else if stored.manifest.is_unfinished() {
        "it is an incomplete run"
    } else if !schedule.sendable().any(|(_, row, _)| ids.get(row.id).is_some()) {
        "it is a run of another trace"
    } else if !schedule.load.follows_agents() && stored.rows.any(|row| row.follows_agent) {
        "it kept its tool times, which --legacy-pacing or an older baseline beside it would drop"
    } else if is_open_loop && (stored_us - planned_us).abs() > planned_us / 100 + 5_000 {
        "it followed another schedule"
    } else {
        return Ok(());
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
