//! The pre-upgrade check: both pre-flights, a warm-up, then repeats on one side at a time.

pub mod budget;
pub mod excerpt;
pub mod host;
pub mod selection;
pub mod servers;

use std::collections::BTreeMap;
use std::time::Duration;

use servers::Servers;

use super::results_folder::ResultsFolder;
use super::runner::{Runner, run_and_store};
use crate::analysis::{self, Criteria, Evidence, Measured, Report, Side};
use crate::dispatch::{Load, Schedule};
use crate::error::{Error, Result};
use crate::replay::{RunOptions, Workload};
use crate::spill::SpillMap;
use crate::trace::{Loss, Losses, REPLAY_VERSION};
use crate::units::{counted, span};

/// The baseline's first run is stopped if its queue only grows for this long.
pub const OVERLOAD_AFTER: Duration = Duration::from_secs(30);

pub struct Check<'a, R> {
    pub workload: Workload,
    pub servers: Servers<'a, R>,
    pub stored_baselines: Vec<Measured>,
    /// `None` to go on with a baseline that cannot carry the load.
    pub overload_after: Option<Duration>,
    /// A run that an interruption or the end of a budget has cut short.
    pub cut_run: Option<(Side, Measured)>,
    pub criteria: &'a Criteria,
    pub out: &'a ResultsFolder,
}

/// Baseline, candidate, candidate, baseline, and so on. A machine that drifts one way then favours neither, and
/// servers that take turns are restarted once a pair.
fn sides_in_pair(sides: usize, pair: usize) -> impl Iterator<Item = usize> {
    (0..sides).map(move |place| if pair.is_multiple_of(2) { place } else { sides - 1 - place })
}

fn order(sides: usize, repeats: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..repeats).flat_map(move |pair| sides_in_pair(sides, pair).map(move |index| (pair + 1, index)))
}

fn run_file_name(side: Side, repeat: usize) -> String {
    format!("{side}-{repeat}.parquet")
}

/// The plan of a check without a budget, and its time.
pub fn outline(schedule: &Schedule, runs: usize) -> Vec<String> {
    let mut lines: Vec<_> =
        super::outline::outline(schedule).iter().map(|line| format!("each run: {line}")).collect();
    let seconds = schedule.entries.last().map_or(0.0, |entry| entry.scheduled_us as f64 / 1e6);
    let time = match schedule.load.concurrency() {
        Some(_) => "as long as the servers need".into(),
        None => format!("at least {}; --budget sets a limit", span(seconds * runs as f64)),
    };
    lines.push(format!("time: {} take {time}", counted(runs, "run")));
    lines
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
    pub async fn run(mut self, repeats: usize) -> Result<Report> {
        let report = self.measure(repeats).await;
        self.servers.stop().await;
        report
    }

    async fn measure(&mut self, repeats: usize) -> Result<Report> {
        self.servers.probe_first(&mut self.workload, self.out.replaces_results).await?;
        let sides = self.servers.all.len();
        let mut finished = BTreeMap::new();
        for (repeat, index) in order(sides, repeats) {
            let file = run_file_name(self.servers.all[index].side, repeat);
            if self.must_see_server_for(index, &file)? {
                self.prepare(index).await?;
            }
            finished.extend(self.finished(index, &file)?.map(|run| ((index, repeat), run)));
        }
        // A server that fails its warm-up should do so before the other has spent time on a run.
        for index in 0..if self.servers.take_turns() { 0 } else { sides } {
            if (1..=repeats).any(|repeat| !finished.contains_key(&(index, repeat))) {
                self.prepare(index).await?;
            }
        }
        let mut runs = [std::mem::take(&mut self.stored_baselines), Vec::new()];
        for (repeat, index) in order(sides, repeats) {
            let side = self.servers.all[index].side;
            let name = format!("{side} {repeat}/{repeats}");
            let run = match finished.remove(&(index, repeat)) {
                Some(run) => run,
                None => {
                    self.prepare(index).await?;
                    let options = self.options(index, repeat);
                    self.run_and_store(index, &options, &name, &run_file_name(side, repeat)).await?
                }
            };
            if let Some(overloaded) = self.overloaded(index, repeat, &run)? {
                return Ok(overloaded);
            }
            runs[side as usize].push(run);
            if self.is_beyond_a_verdict(&runs, side, &name)? {
                break;
            }
        }
        for index in 0..sides {
            if self.servers.lacks_answers(index) {
                self.prepare(index).await?;
            }
        }
        let mut evidence = analysis::compare_runs(&runs[0], &runs[1], self.criteria, 1.0)?;
        evidence.add_quality(self.servers.quality());
        Ok(evidence.decide())
    }

    /// A run of an earlier command is kept only after its server was seen again, and is still the same.
    fn must_see_server_for(&self, index: usize, file: &str) -> Result<bool> {
        Ok(self.servers.all[index].seen.is_none() && self.out.has_earlier_run(file)?)
    }

    /// A run that an earlier command has made.
    fn finished(&self, index: usize, file: &str) -> Result<Option<Measured>> {
        match &self.servers.all[index].seen {
            Some(server) => self.out.finished_run(file, server, self.servers.watcher),
            None => Ok(None),
        }
    }

    async fn prepare(&mut self, index: usize) -> Result<()> {
        if self.servers.prepare(index, &self.workload, &self.workload).await? {
            let server = &mut self.servers.all[index];
            for finding in server.runner.plan(self.workload.clone()) {
                self.servers.watcher.say(&format!("{}: {finding}", server.side));
            }
        }
        Ok(())
    }

    fn is_watched_for_overload(&self, index: usize, repeat: usize) -> bool {
        self.overload_after.is_some() && repeat == 1 && self.servers.all[index].side == Side::Baseline
    }

    fn options(&self, index: usize, repeat: usize) -> RunOptions {
        // A reply that does not stream counts as waiting for all of its time.
        let streams = || {
            self.workload.schedule.sendable().take(1000).filter(|(_, row, _)| !row.shape.stream).count() < 100
        };
        let overload_after =
            self.overload_after.filter(|_| self.is_watched_for_overload(index, repeat) && streams());
        let server = &self.servers.all[index];
        RunOptions { overload_after, ..server.options.clone() }
    }

    /// Both sides would drown alike, so the check ends here with a report of this one run.
    fn overloaded(&self, index: usize, repeat: usize, run: &Measured) -> Result<Option<Report>> {
        let is_watched = self.is_watched_for_overload(index, repeat) && analysis::server_gone(run).is_none();
        let Some(finding) = analysis::overload(run).filter(|_| is_watched) else { return Ok(None) };
        let mut evidence = Evidence::of_table(run, self.criteria)?;
        evidence.add_overload(finding);
        Ok(Some(evidence.decide()))
    }

    async fn run_and_store(
        &mut self,
        index: usize,
        options: &RunOptions,
        name: &str,
        file: &str,
    ) -> Result<Measured> {
        let run =
            run_and_store(&self.servers.all[index].runner, options, name, &self.out.run_file(file)?).await?;
        if run.manifest.was_cut_short() {
            self.cut_run = Some((self.servers.all[index].side, run));
            return Err(Error::runtime(format!(
                "interrupted. The runs so far are in {}; `tailgate diff` compares any of them, and --resume goes on from there",
                self.out.path().display()
            )));
        }
        Ok(run)
    }

    /// Whether the last run of `side` ended so that no later one could bring a verdict back.
    fn is_beyond_a_verdict(&self, runs: &[Vec<Measured>; 2], side: Side, name: &str) -> Result<bool> {
        let run = runs[side as usize].last().expect("it has just run");
        let was_stopped = run.manifest.replay.as_ref().is_some_and(|record| record.ended.ends_with("_stop"));
        let gone = analysis::server_gone(run).map(|gone| gone.finding.to_string());
        let Some(cause) = gone.or(was_stopped.then(|| "the run was stopped early".into())) else {
            return Ok(false);
        };
        if runs.iter().any(Vec::is_empty) {
            return Err(Error::runtime(format!(
                "{name}: {cause}. `tailgate report {}` shows its failures",
                run.origin
            )));
        }
        self.servers.watcher.say(&format!("{name}: {cause}. No further run is made."));
        Ok(true)
    }
}

fn span_us(times_us: impl Iterator<Item = i64> + Clone) -> i64 {
    times_us.clone().max().unwrap_or(0) - times_us.min().unwrap_or(0)
}

/// Finds out before anything is sent that a stored run could not be paired with the candidate's.
pub fn refuse_unpaired(stored: &[Measured], schedule: &Schedule) -> Result<()> {
    stored.iter().try_for_each(|run| comparable(run, schedule))
}
/// Whether the run was made before the gaps in its trace were filled in, so that it had other requests or other times.
fn lacks_what_is_filled_in(stored: &Measured, schedule: &Schedule) -> bool {
    let is_filled_in = |losses: Losses| losses.iter().any(Loss::changes_the_load);
    let mut rows = schedule.trace.rows.cursor();
    let filled_in = schedule.entries.iter().filter(|entry| is_filled_in(rows.get(entry.row).losses)).count();
    filled_in > schedule.entries.len() / 100 && !stored.rows.any(|row| is_filled_in(row.losses))
}

fn comparable(stored: &Measured, schedule: &Schedule) -> Result<()> {
    let sent = stored.rows.iter().filter(|row| row.planned_input_tokens.is_some() || row.lag_us.is_some());
    let mut ids: SpillMap<u8> = SpillMap::default();
    sent.clone().for_each(|row| ids.insert(row.id, 0));
    let stored_us = span_us(sent.clone().map(|row| row.scheduled_us()));
    let planned_us = span_us(schedule.planned().map(|(entry, _)| entry.scheduled_us));
    let is_open_loop = sent.clone().all(|row| row.concurrency.is_none());
    let problem = if !stored.is_run() {
        "it is not a run of `tailgate replay`"
    } else if stored.rows.any(|row| row.predicted) {
        "it is a prediction, and was not measured"
    } else if stored.manifest.is_unfinished() {
        "it is an incomplete run"
    } else if !schedule.sendable().any(|(_, row, _)| ids.get(row.id).is_some()) {
        "it is a run of another trace"
    } else if stored.replay_version() != REPLAY_VERSION || lacks_what_is_filled_in(stored, schedule) {
        return Err(Error::runtime(format!(
            "there can be no verdict: {} was sent or timed as an older release did it. Replay the baseline again with this release",
            stored.origin
        )));
    } else if is_open_loop && (stored_us - planned_us).abs() > planned_us / 100 + 5_000
        || stored.rows.len().abs_diff(schedule.entries.len()) > schedule.entries.len() / 100
    {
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
