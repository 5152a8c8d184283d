//! `tailgate sweep`: measures the highest load that one replica sustains.

use std::time::Duration;

use super::setup::{FolderOptions, ServerSetup};
use crate::analysis::capacity::{Fleet, Over, Search};
use crate::analysis::{Criteria, Verdict};
use crate::dispatch::{Load, Pace};
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::sim::model::router::Router;
use crate::workflow::Watcher;
use crate::workflow::outline::warn_of_losses;
use crate::workflow::results_folder::FolderCommand;
use crate::workflow::sweep::Sweeper;
use crate::workflow::traffic::{TrafficOptions, TrafficOrigin};

/// Without `--max-level`, the search has no real limit, so this is higher than any server reaches.
const DEFAULT_MAX_LEVEL: f64 = 1e9;

/// The flags that choose the levels to try. A level is one value of the quantity that `over` names.
pub struct SearchOptions {
    pub over: Option<Over>,
    pub pace: Option<Pace>,
    pub levels: Vec<f64>,
    pub max_level: Option<f64>,
    pub max_steps: usize,
}

pub struct SweepCommand {
    pub name: Option<String>,
    pub traffic: TrafficOptions,
    pub server: ServerSetup,
    pub search: SearchOptions,
    pub criteria: Criteria,
    pub fleet: Fleet,
    pub router: Router,
    pub peak_window: Duration,
    pub out: FolderOptions,
}

impl SearchOptions {
    /// Returns the quantity to vary. Without `--over`, that is the concurrency or the rate if the
    /// user gave one. Otherwise it is the load if there is a trace, and the rate if there is none.
    pub fn over(&self, has_trace: bool) -> Over {
        self.over.unwrap_or(match self.pace {
            Some(Pace::Concurrency(_)) => Over::Concurrency,
            None | Some(Pace::Speed(_)) if has_trace => Over::Load,
            _ => Over::Rate,
        })
    }
}

impl SweepCommand {
    pub async fn run(self, watcher: &dyn Watcher) -> Result<Verdict> {
        let search = self.search()?;
        self.criteria
            .refuse_throughput("throughput is what a sweep finds")?;
        if self.criteria.slos.is_empty() {
            return Err(Error::input(
                "a sweep needs an SLO on a latency or on errors. Give one, such as --slo \
                 'ttft:p95<500ms'",
            ));
        }
        let source = self.traffic.open(&self.criteria, watcher)?;
        let checksums = vec![("trace", source.checksum())];
        let (out, reports) =
            self.out
                .claim(FolderCommand::Sweep, checksums, &self.traffic.inputs())?;
        // This schedule is never sent. It shows what a replay would leave out of the real traffic,
        // so that the user hears of it before the server starts. A sampled trace is acceptable,
        // because the fleet is sized for all of the traffic.
        let every_request = Load {
            allows_for_sample: true,
            pace: Pace::Rate(1.0),
            ..Load::default()
        };
        warn_of_losses(
            &source.workload(every_request)?.schedule,
            &self.criteria,
            watcher,
        );

        let interrupt = Flag::set_by_signal()?;
        let (runner, started) = self
            .server
            .start(Some(out.path().join("server.log")), watcher, &interrupt)
            .await?;
        let sweeper = Sweeper {
            name: self.name.unwrap_or_else(|| self.out.name()),
            router: self.router,
            search,
            source: &source,
            load: self.traffic.load,
            options: self.server.options.clone(),
            overflow: self.traffic.overflow,
            fleet: self.fleet,
            peak_window: self.peak_window,
            criteria: &self.criteria,
            out: &out,
            watcher,
        };
        let sweep = sweeper.run(runner).await?;
        self.server.stop(started, watcher, &interrupt).await;
        watcher.say(&format!(
            "The runs and results are in {}; open sweep.html there.",
            out.path().display()
        ));
        reports.deliver_into(out.begin()?, &sweep, watcher)?;
        Ok(sweep.configuration.verdict)
    }

    fn search(&self) -> Result<Search> {
        let has_trace = matches!(self.traffic.origin, TrafficOrigin::Trace(_));
        let over = self.search.over(has_trace);
        if matches!(over, Over::Load | Over::Speed) && !has_trace {
            return Err(Error::input(format!(
                "--over {over} needs a trace. Give one, or sweep over rate or concurrency"
            )));
        }
        // The search starts at the user's value for the quantity that it varies.
        let start = match (over, self.search.pace) {
            (Over::Load, None | Some(Pace::Speed(_))) => self.traffic.load.factor,
            (Over::Speed, Some(Pace::Speed(start))) | (Over::Rate, Some(Pace::Rate(start))) => {
                start
            }
            (Over::Concurrency, Some(Pace::Concurrency(start))) => start.into(),
            (_, None) => 1.0,
            _ => {
                return Err(Error::input(format!(
                    "--over {over} sets the pace itself. Leave out the other flag that does"
                )));
            }
        };
        let mut levels = self.search.levels.clone();
        levels.sort_by(f64::total_cmp);
        levels.dedup();
        let mut highest = DEFAULT_MAX_LEVEL;
        if over == Over::Concurrency {
            highest = self.server.options.stop_conditions.max_in_flight as f64;
            if levels
                .iter()
                .chain(&self.search.max_level)
                .any(|level| level.fract() != 0.0 || *level > highest)
            {
                return Err(Error::input(
                    "a concurrency is a whole number, up to --max-in-flight. Correct the levels",
                ));
            }
        }
        let max_level = self.search.max_level.unwrap_or(highest);
        Ok(Search {
            over,
            levels,
            start: start.min(max_level),
            max_level,
            max_steps: self.search.max_steps,
        })
    }
}
