//! Replays one workload at rising levels until the server's capacity is known.

use std::time::Duration;

use super::Watcher;
use super::results_folder::{ResultsFolder, ServerNow};
use super::runner::{Runner, refuse_other_users, run_and_store};
use super::source::Source;
use crate::analysis::capacity::{
    Cause, Fleet, Over, Search, Setup, Step, Stop, Subject, Sweep, Traffic,
};
use crate::analysis::{Criteria, Measured};
use crate::dispatch::{Load, Overflow, Pace, Schedule};
use crate::error::{Error, Result};
use crate::render;
use crate::render::{FileFormat, Reportable};
use crate::replay::{LastRun, RunOptions, Workload};
use crate::sim::model::router::Router;
use crate::trace::WarmUp;

/// A closed loop does not say what share of the traffic it is, so it is taken for one replica of a
/// large fleet.
const LARGE_FLEET: u32 = 1024;
const DEFAULT_QUEUE_GROWTH: Duration = Duration::from_secs(30);

pub struct Sweeper<'a> {
    pub name: String,
    pub router: Router,
    pub search: Search,
    pub source: &'a Source,
    /// The search replaces the part of this load that it varies.
    pub load: Load,
    pub options: RunOptions,
    pub overflow: Overflow,
    /// The fleet, with the size of a request from the trace, and the trace's peak rate unless one
    /// was given.
    pub fleet: Fleet,
    pub peak_window: Duration,
    pub criteria: &'a Criteria,
    pub out: &'a ResultsFolder,
    pub watcher: &'a dyn Watcher,
}

/// What one run leaves to the next.
struct Bench<R> {
    runner: R,
    traffic: Traffic,
    runs: usize,
    warm_up: Option<WarmUp>,
    has_measured: bool,
    last_run: LastRun,
    /// The runs of levels that had too few requests to be judged.
    too_small: Vec<(f64, Measured)>,
}

impl Sweeper<'_> {
    /// Runs the sweep. An error after the first step ends the sweep and keeps the finished steps.
    pub async fn run(mut self, runner: impl Runner) -> Result<Sweep> {
        self.options
            .stop_conditions
            .max_queue_growth
            .get_or_insert(DEFAULT_QUEUE_GROWTH);
        let traffic = Traffic::of(&*self.source.typical()?);
        self.fleet = match self.source.trace() {
            Some(_) => traffic.describe(self.fleet, self.peak_window, 1.0),
            None => traffic.with_sizes(self.fleet),
        };
        let mut bench = Bench {
            runner,
            traffic,
            runs: 0,
            warm_up: None,
            has_measured: false,
            // The command that is resumed may have been killed with requests open.
            last_run: if self.out.is_resumed() {
                LastRun::Cut
            } else {
                LastRun::Completed
            },
            too_small: Vec::new(),
        };
        let mut steps: Vec<Step> = Vec::new();
        let over = self.search.over;
        let stop = loop {
            let level = match self.search.next(&steps) {
                Ok(level) => level,
                Err(Stop::ServerGone) => break Stop::ServerGone,
                Err(stop) => match self.search.needs_another_share(&steps) {
                    Some(level) => level,
                    None => break stop,
                },
            };
            let mut step = match self.step(level, &mut bench).await {
                Ok(step) => step,
                Err(Error::Interrupted) if bench.has_measured || !steps.is_empty() => {
                    break Stop::Interrupted;
                }
                Err(error) if steps.is_empty() => return Err(error),
                Err(error) => {
                    self.watcher
                        .say(&format!("error: at {over} {level}: {error}"));
                    break Stop::Error;
                }
            };
            self.watcher
                .say(&format!("{over} {level}: {}, {}", step.status, step.reason));
            if let Some(index) = steps.iter().position(|earlier| earlier.level == level) {
                step.bear_no_more_than(&steps.remove(index));
            }
            steps.push(step);
            // The result is written after each step, so that even a kill keeps the finished steps.
            let so_far = self.conclude(&bench.runner, &steps, Stop::Running);
            self.out
                .begin()?
                .file(&Sweep::file_name(FileFormat::Json))
                .write_text(&render::json(&so_far))?;
        };
        Ok(self.conclude(&bench.runner, &steps, stop))
    }

    async fn step(&self, level: f64, bench: &mut Bench<impl Runner>) -> Result<Step> {
        let step = self.run_once(level, bench).await?;
        if step.needs_repeat() && step.runs.len() == 1 {
            Ok(step.with_repeat(self.run_once(level, bench).await?))
        } else {
            Ok(step)
        }
    }

    async fn run_once(&self, level: f64, bench: &mut Bench<impl Runner>) -> Result<Step> {
        let earlier = bench
            .too_small
            .extract_if(.., |(kept_level, _)| *kept_level == level);
        let mut runs: Vec<Measured> = earlier.map(|(_, run)| run).collect();
        let mut workload = self.source.workload(Load {
            draw: runs.len() as u64,
            ..self.load_at(level, &bench.traffic)
        })?;
        if bench.has_measured {
            bench.runner.await_idle(bench.last_run).await?;
        }
        // More sessions may bring a model, or a kind of message, that the pre-flight has not seen.
        bench.runner.probe(&workload).await?;
        bench.runner.fit(&mut workload, self.overflow)?;
        let (peak_rate, share_sent) = self
            .traffic_sent(&workload.schedule, &bench.traffic)
            .unzip();
        bench.runs += 1;
        let file = format!("run-{:02}-{}-{level}.parquet", bench.runs, self.search.over);
        let is_first = bench.warm_up.is_none();
        if is_first {
            refuse_other_users(&bench.runner, self.criteria).await?;
            bench.warm_up = Some(bench.runner.warm_up(&workload, "warm-up").await?);
            bench.runner.await_idle(bench.last_run).await?;
        }
        let server = ServerNow {
            record: bench.runner.identity(),
            warm_up: bench.warm_up.unwrap_or_default(),
        };
        let run = match self.out.finished_run(&file, &server, self.watcher)? {
            Some(run) => run,
            None => self.measure(level, workload, &file, bench).await?,
        };
        runs.push(run);
        let mut step = Step::of(level, &runs, self.criteria);
        if step.cause == Some(Cause::TooFew) {
            bench
                .too_small
                .extend(runs.into_iter().map(|run| (level, run)));
        }
        step.peak_rate = peak_rate;
        step.share_sent = share_sent;
        Ok(step)
    }

    async fn measure(
        &self,
        level: f64,
        workload: Workload,
        file: &str,
        bench: &mut Bench<impl Runner>,
    ) -> Result<Measured> {
        let mut salt = self
            .options
            .salt
            .as_ref()
            .map(|salt| format!("{salt}-{}", bench.runs));
        if !bench.has_measured {
            bench.has_measured = true;
            // The attempt that was cut short has left this salt's prompts in the server's cache.
            if self.out.is_resumed() {
                salt = None;
            }
        }
        bench.runner.plan(workload);
        let options = RunOptions {
            salt,
            warm_up: bench.warm_up,
            ..self.options.clone()
        };
        let name = format!("{} {level}", self.search.over);
        let run = run_and_store(&bench.runner, &options, &name, &self.out.run_file(file)?).await?;
        let has_cut_requests = run.rows.any(|row| row.has_lag && row.reason.is_some());
        bench.last_run = if has_cut_requests {
            LastRun::Cut
        } else {
            LastRun::Completed
        };
        if run.manifest.was_cut_short() {
            Err(Error::Interrupted)
        } else {
            Ok(run)
        }
    }

    fn load_at(&self, level: f64, traffic: &Traffic) -> Load {
        let mut load = self.load.clone();
        match self.search.over {
            Over::Load => load.factor = level,
            Over::Speed => load.pace = Pace::Speed(level),
            Over::Rate => load.pace = Pace::Rate(level),
            Over::Concurrency => load.pace = Pace::Concurrency(level as u32),
        }
        // The fleet is sized for all of the traffic, whatever share of it the trace is.
        Load {
            allows_for_sample: true,
            scattered_over: self.replicas_at(&load, traffic),
            ..load
        }
    }

    /// Over how many replicas the router scatters a conversation, in the fleet in which each
    /// replica has this load.
    fn replicas_at(&self, load: &Load, traffic: &Traffic) -> u32 {
        if self.router.follows_prefixes() {
            return 1;
        }
        let Some(peak_rate) = self.fleet.peak_rate else {
            return 1;
        };
        let sample = self
            .source
            .trace()
            .and_then(|trace| trace.manifest.sample)
            .unwrap_or(1.0);
        let rate = match load.pace {
            Pace::Speed(speed) => {
                traffic.peak_rate(self.peak_window).unwrap_or(peak_rate)
                    * sample
                    * load.factor
                    * speed
            }
            Pace::Rate(rate) => rate,
            Pace::Concurrency(_) => return LARGE_FLEET,
        };
        let replicas = self
            .fleet
            .sizing(rate, true)
            .map_or(1, |sizing| sizing.replicas - u64::from(sizing.spares));
        replicas.min(LARGE_FLEET.into()) as u32
    }

    /// The peak rate that a step amounts to, and its share of the work. `None` unless the run keeps
    /// the trace's times.
    fn traffic_sent(&self, schedule: &Schedule, traffic: &Traffic) -> Option<(f64, f64)> {
        let Pace::Speed(speed) = schedule.load.pace else {
            return None;
        };
        let (rows, share) = schedule.coverage()?;
        Some((
            traffic.peak_of_stretch(rows, self.peak_window)? * share * speed,
            share,
        ))
    }

    fn conclude(&self, runner: &impl Runner, steps: &[Step], stop: Stop) -> Sweep {
        let over = self.search.over;
        let subject = subject(
            self.name.clone(),
            self.source,
            &self.load,
            over,
            self.router,
        );
        let setup = Setup {
            drops_bursts: self.source.trace().is_some()
                && matches!(over, Over::Rate | Over::Concurrency),
            target: runner.identity().target,
            labels: self.options.labels.clone(),
            settings: runner.identity().server.settings,
        };
        Sweep::conclude(subject, setup, self.criteria, &self.fleet, steps, stop)
    }
}

pub fn subject(name: String, source: &Source, load: &Load, over: Over, router: Router) -> Subject {
    Subject {
        name,
        over,
        trace: source
            .trace()
            .map_or("synthetic".into(), |trace| trace.origin.clone()),
        trace_checksum: source.checksum(),
        pacing: pacing(source, load, over),
        router: Some(router.to_string()),
        predicted: false,
    }
}

/// The flags that shape the load, in words.
fn pacing(source: &Source, load: &Load, over: Over) -> String {
    let mut parts = vec![match over {
        Over::Load | Over::Speed => "the trace's times".into(),
        Over::Rate => format!("a rate of burstiness {}", load.arrivals.burstiness),
        Over::Concurrency => "a closed loop".into(),
    }];
    parts.extend(load.max_gap.map(|gap| format!("gaps of at most {gap:?}")));
    parts.extend(
        load.max_pause
            .map(|pause| format!("pauses of at most {pause:?}")),
    );
    if source.is_streamed {
        parts.push("every reply streamed".into());
    }
    if load.ignore_dependencies {
        parts.push("turns that do not wait".into());
    }
    parts.extend(source.api.map(|api| format!("as {api}")));
    parts.join(", ")
}
