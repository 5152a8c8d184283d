//! The flags that say what load to send, the same in `replay`, `check` and `sweep`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::config::Config;
use super::console;
use super::inputs::ReadArgs;
use super::shape::{ArrivalArgs, ShapeArgs};
use super::target::{ServerArgs, SideFlags};
use crate::analysis::Slo;
use crate::dispatch::{Load, Overflow, Pace, StopConditions};
use crate::error::{Error, Result};
use crate::import;
use crate::keyword::Keyword;
use crate::replay::{OwnPrompts, RunOptions};
use crate::synth::Arrivals;
use crate::table::Detail;
use crate::trace::Api;
use crate::units::{counted, parse_duration, parse_positive, parse_positive_duration, parse_share, percent};
use crate::workflow::source::{Source, Streaming};

#[derive(clap::Args)]
#[command(next_help_heading = "Load")]
pub struct LoadArgs {
    /// Divide the gaps between requests by this [default: 1]
    #[arg(long, value_name = "X", value_parser = parse_positive, group = "pace")]
    speed: Option<f64>,
    /// Send this many requests a second, in place of the trace's times
    #[arg(long, value_name = "R", value_parser = parse_positive, group = "pace")]
    rate: Option<f64>,
    #[command(flatten)]
    arrivals: ArrivalArgs,
    /// Keep this many requests open, in place of the trace's times
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), group = "pace")]
    concurrency: Option<u32>,
    /// Keep as many open as --max-in-flight allows
    #[arg(long, visible_alias = "asap", group = "pace")]
    as_fast_as_possible: bool,
    /// Multiply the sessions by this; a fraction picks whole sessions with that share of the work [default: 1; but for
    /// an SLO or --replicas, a sample is scaled up to all of the traffic]
    #[arg(long, value_name = "X", value_parser = parse_positive)]
    load: Option<f64>,
    /// Shorten every idle gap of the trace to at most this
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_gap: Option<Duration>,
    /// Shorten every pause that a person made within a session to at most this; tool time is kept
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_pause: Option<Duration>,
    /// Send only the first N requests
    #[arg(long, visible_alias = "requests", value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    /// Start no request after this time
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration)]
    duration: Option<Duration>,
    /// Leave the requests of this first stretch out of every figure
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    warmup: Option<Duration>,
    /// Send each follow-up at its own time, without waiting for its parent
    #[arg(long)]
    ignore_dependencies: bool,
    /// Stream every reply, so that requests which were recorded without streaming have a TTFT too
    #[arg(long)]
    stream: bool,
    /// Reissue generating requests in this API: chat, completions, responses, messages, ollama_chat …
    #[arg(long, value_parser = parse_generating_api)]
    pub api: Option<Api>,
    /// Send these prompts (JSON, CSV, Parquet or text) in turn, in place of made-up words; they are never stored
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// What to do if requests do not fit the server's context: stop, skip or clamp
    #[arg(long, value_name = "CHOICE", value_parser = Overflow::parse, default_value = "stop")]
    pub on_overflow: Overflow,
    /// Keep this salt, and so the cache of an earlier run with it [default: a fresh one for each run]
    #[arg(long)]
    salt: Option<String>,
    /// Ask the server to empty its prefix cache before each run
    #[arg(long)]
    reset_cache: bool,
    /// Skip a request that is due while this many are open
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), default_value_t = StopConditions::default().max_in_flight as u32)]
    pub max_in_flight: u32,
    /// Stop at this many failures [default: stop at 50 refused connections or timeouts in a row]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    max_errors: Option<u64>,
    /// Stop when more than this share of 50 or more requests has failed
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    max_error_rate: Option<f64>,
    /// Stop when the requests that wait for their first output have only grown for this long [default: 30s in
    /// a sweep, else never]
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration)]
    max_queue_growth: Option<Duration>,
}

/// For the commands that test one replica.
#[derive(clap::Args)]
pub struct ReplicaArgs {
    /// The trace is that of a fleet of N: send one replica's share, in whole sessions
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), conflicts_with_all = ["rate", "concurrency", "as_fast_as_possible"], help_heading = "Load")]
    replicas: Option<u32>,
}

impl ReplicaArgs {
    pub fn is_given(&self) -> bool {
        self.replicas.is_some()
    }

    pub fn share_of(&self, load: Load) -> Load {
        Load { factor: load.factor / f64::from(self.replicas.unwrap_or(1)), ..load }
    }
}

fn parse_generating_api(text: &str) -> Result<Api, String> {
    Some(Api::parse(text)?)
        .filter(|api| api.generates())
        .ok_or_else(|| "expected an API that generates text".into())
}

impl LoadArgs {
    pub fn factor(&self) -> f64 {
        self.load.unwrap_or(1.0)
    }

    /// For an answer that needs all of the load. A flag that sets the load leaves it to the user.
    pub fn scaled_up(&self, source: &Source, load: Load) -> Load {
        if self.load.is_some() || self.pace().is_some() {
            return load;
        }
        let scaled = source.scaled_up(load);
        if let Some(share) = source.trace().and_then(|trace| trace.manifest.sample) {
            console::say(&format!(
                "note: the trace is a sample of {}, so its sessions are multiplied to stand for all of the traffic. --load 1 sends it as it is",
                percent(share)
            ));
        }
        scaled
    }

    pub fn pace(&self) -> Option<Pace> {
        let slots = self.concurrency.or(self.as_fast_as_possible.then_some(self.max_in_flight));
        slots.map(Pace::Concurrency).or(self.rate.map(Pace::Rate)).or(self.speed.map(Pace::Speed))
    }

    /// `usual` is the pace if no flag sets one.
    pub fn load(&self, usual: Pace) -> Result<Load> {
        let pace = self.pace().unwrap_or(usual);
        let arrivals = self.arrivals.over(Arrivals::default())?;
        if self.concurrency.is_some_and(|slots| slots > self.max_in_flight) {
            return Err(Error::input(
                "--concurrency is above --max-in-flight. Lower the one or raise the other",
            ));
        }
        if arrivals != Arrivals::default() && !matches!(pace, Pace::Rate(_)) {
            return Err(Error::input("--arrivals, --burstiness and --ramp-to shape a rate. Give --rate too"));
        }
        Ok(Load {
            pace,
            arrivals,
            factor: self.factor(),
            max_gap: self.max_gap,
            max_pause: self.max_pause,
            limit: self.limit.map(|limit| limit as usize),
            duration: self.duration,
            warmup: self.warmup.unwrap_or_default(),
            ignore_dependencies: self.ignore_dependencies,
            ..Load::default()
        })
    }

    /// The requests are streamed wherever one of `slos` needs that.
    pub fn source_of_trace(
        &self,
        path: &Path,
        read: &ReadArgs,
        config: &Config,
        slos: &[Slo],
    ) -> Result<Source> {
        let prompts = self.own_prompts(read)?;
        let trace =
            import::open(path, &read.options(Detail { gaps: false, prefix_hashes: true }, &config.classes))?;
        trace.notes.iter().for_each(|note| console::say(&format!("note: {note}")));
        let streaming = if self.stream { Streaming::All } else { Streaming::For(slos) };
        let source = Source::of_trace(trace, prompts, self.api, streaming);
        config.criteria.check_classes(source.typical()?.rows.contents().classes.iter())?;
        Ok(source)
    }

    pub fn source(
        &self,
        path: Option<&Path>,
        shape: &ShapeArgs,
        read: &ReadArgs,
        config: &Config,
    ) -> Result<Source> {
        if let Some(path) = path {
            return self.source_of_trace(path, read, config, &config.criteria.slos);
        }
        let source = Source::made_up(shape.class(), self.own_prompts(read)?, self.api);
        config.criteria.check_classes(source.typical()?.rows.contents().classes.iter())?;
        console::say("note: no trace was given, so the requests are made up");
        Ok(source)
    }

    fn own_prompts(&self, read: &ReadArgs) -> Result<Option<Arc<OwnPrompts>>> {
        if self.prompts.is_some() && self.on_overflow == Overflow::Clamp {
            return Err(Error::input(
                "your own prompts are never cut. Use --on-overflow skip in place of clamp",
            ));
        }
        let Some(path) = &self.prompts else { return Ok(None) };
        let parse = |text: &str, extension: &str| OwnPrompts::parse(text, extension, read.skip_bad_rows);
        let prompts = import::parse_as_text(path, parse)?;
        if prompts.left_out > 0 {
            console::say(&format!(
                "note: left out {} of {}",
                counted(prompts.left_out, "bad row"),
                path.display()
            ));
        }
        Ok(Some(Arc::new(prompts)))
    }

    pub fn run_options(&self, server: &ServerArgs, side: &SideFlags) -> RunOptions {
        let stop_conditions = StopConditions {
            max_in_flight: self.max_in_flight as usize,
            max_errors: self.max_errors,
            max_error_rate: self.max_error_rate,
            max_queue_growth: self.max_queue_growth,
        };
        RunOptions {
            stop_conditions,
            salt: self.salt.clone(),
            reset_cache: self.reset_cache,

            labels: server.label.iter().chain(side.labels).cloned().collect(),
            ..RunOptions::default()
        }
    }
}
