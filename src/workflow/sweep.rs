//! Replays one workload at rising levels until the server's capacity is known.

use std::time::Duration;

use super::{Watcher, interruptible, run_and_store, warm_up};
use crate::analysis::Criteria;
use crate::analysis::capacity::{self, Cause, Over, Search, Step, Stop};
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::replay::{Overflow, Pace, Probed, RunOptions, TargetOptions, Workload};
use crate::store::OutputFolder;
use crate::trace::{Table, Word};

/// Whether `sweep` gives a file in its folder this name.
pub fn is_run_file(name: &str) -> bool {
    let stem = name.strip_prefix("run-").and_then(|name| name.strip_suffix(".parquet")).unwrap_or_default();
    match stem.splitn(3, '-').collect::<Vec<_>>()[..] {
        [number, over, level] => {
            number.parse::<u32>().is_ok() && Over::parse(over).is_ok() && level.parse::<f64>().is_ok()
        }
        _ => false,
    }
}

pub struct Sweeper<'a> {
    pub search: Search,
    /// Takes the level, and which draw of the trace's sessions to use.
    pub workload_at: &'a dyn Fn(f64, u64) -> Result<Workload>,
    pub target: TargetOptions,
    pub run: RunOptions,
    pub overflow: Overflow,
    pub peak_window: Duration,
    pub criteria: &'a Criteria,
    pub out: &'a OutputFolder,
    pub watcher: &'a dyn Watcher,
    pub interrupt: Flag,
}

/// What one run leaves to the next.
struct Bench {
    server: Probed,
    runs: usize,
    requests_were_cut: bool,
    /// The runs of levels that had too few requests to be judged.
    too_small: Vec<(f64, Table)>,
}

impl Sweeper<'_> {
    /// `keep` gets the steps each time that one is finished. An error after the first step ends the sweep
    /// and loses nothing.
    pub async fn run(&self, keep: impl Fn(&[Step]) -> Result<()>) -> Result<(Vec<Step>, Stop)> {
        let mut first = (self.workload_at)(self.search.next(&[]).unwrap_or(self.search.start), 0)?;
        let mut server = interruptible(Probed::connect(self.target.clone(), &first), &self.interrupt).await?;
        server.fit(&mut first, self.overflow)?;
        warm_up(&mut server, &first, "warm-up", self.watcher, &self.interrupt).await?;
        drop(first);
        let mut bench = Bench { server, runs: 0, requests_were_cut: false, too_small: Vec::new() };
        let mut steps: Vec<Step> = Vec::new();
        loop {
            let level = match self.search.next(&steps) {
                Ok(level) => level,
                Err(Stop::ServerGone) => return Ok((steps, Stop::ServerGone)),
                Err(stop) => match self.search.needs_another_share(&steps) {
                    Some(level) => level,
                    None => return Ok((steps, stop)),
                },
            };
            match self.step(level, &mut bench).await {
                Ok(mut step) => {
                    self.watcher
                        .say(&format!("{} {level}: {}, {}", self.search.over, step.status, step.reason));
                    if let Some(place) = steps.iter().position(|earlier| earlier.level == level) {
                        step.bear_no_more_than(&steps.remove(place));
                    }
                    steps.push(step);
                    keep(&steps)?;
                }
                Err(_) if self.interrupt.is_set() => return Ok((steps, Stop::Interrupted)),
                Err(error) if steps.is_empty() => return Err(error),
                Err(error) => {
                    self.watcher.say(&format!("error: at {} {level}: {error}", self.search.over));
                    return Ok((steps, Stop::Error));
                }
            }
        }
    }

    async fn step(&self, level: f64, bench: &mut Bench) -> Result<Step> {
        let step = self.run_once(level, bench).await?;
        if step.needs_repeat() && step.runs.len() == 1 {
            Ok(step.with_repeat(self.run_once(level, bench).await?))
        } else {
            Ok(step)
        }
    }

    async fn run_once(&self, level: f64, bench: &mut Bench) -> Result<Step> {
        let over = self.search.over;
        if !interruptible(
            async { Ok(bench.server.await_idle(bench.requests_were_cut).await) },
            &self.interrupt,
        )
        .await?
        {
            self.watcher.say("the server is still busy, though none of our requests is open");
        }
        let earlier = bench.too_small.extract_if(.., |(own_level, _)| *own_level == level);
        let mut runs: Vec<Table> = earlier.map(|(_, run)| run).collect();
        let mut workload = (self.workload_at)(level, runs.len() as u64)?;
        // More sessions may bring a model, or a kind of message, that the pre-flight has not seen.
        if !bench.server.covers(&workload) {
            bench.server =
                interruptible(Probed::connect(self.target.clone(), &workload), &self.interrupt).await?;
        }
        bench.server.fit(&mut workload, self.overflow)?;
        bench.runs += 1;
        let (peak_rate, share_sent) = self.traffic_sent(&workload).unzip();
        let salt = self.run.salt.as_ref().map(|salt| format!("{salt}-{}", bench.runs));
        let (options, replay) =
            (RunOptions { salt, ..self.run.clone() }, bench.server.clone().plan(workload));
        let file = self.out.file(&format!("run-{:02}-{over}-{level}.parquet", bench.runs));
        let name = format!("{over} {level}");
        let run = run_and_store(&replay, &options, &name, Some(&file), self.watcher, &self.interrupt).await?;
        if self.interrupt.is_set() {
            return Err(Error::runtime("interrupted"));
        }
        bench.requests_were_cut = run.rows.iter().any(|row| row.lag_us.is_some() && row.reason.is_some());
        runs.push(run);
        let mut step = Step::of(level, &runs, self.criteria);
        if step.cause == Some(Cause::TooFew) {
            bench.too_small.extend(runs.into_iter().map(|run| (level, run)));
        }
        step.peak_rate = peak_rate;
        step.share_sent = share_sent;
        Ok(step)
    }

    /// Where the trace keeps its own times: the peak rate that a step amounts to, and its share of the work.
    fn traffic_sent(&self, workload: &Workload) -> Option<(f64, f64)> {
        let Pace::Speed(speed) = workload.load.pace else { return None };
        let (stretch, share) = workload.coverage()?;
        Some((capacity::peak_of_stretch(&workload.trace, stretch, self.peak_window)? * share * speed, share))
    }
}
