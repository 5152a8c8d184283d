//! The flags that say what load to send. They are in three groups, since `plan` sets its pace
//! itself and `predict` sends nothing.

use std::path::PathBuf;
use std::time::Duration;

use super::config::Config;
use super::given::GivenFlags;
use super::inputs::{READING, ReadArgs};
use super::shape::ArrivalArgs;
use crate::dispatch::{Load, Overflow, Pace, StopConditions};
use crate::error::{Error, Result};
use crate::keyword::Keyword;
use crate::replay::RunOptions;
use crate::synth::Arrivals;
use crate::table::Detail;
use crate::trace::Api;
use crate::units::{parse_duration, parse_positive, parse_positive_duration, parse_share};
use crate::workflow::traffic::{TrafficOptions, TrafficOrigin};

pub const SENDING: &str = "Sending";

/// The flags that change the traffic and keep its times.
#[derive(clap::Args)]
#[command(next_help_heading = "Load")]
pub struct TrafficArgs {
    /// Divide the gaps between requests by this [default: 1]
    #[arg(long, value_name = "X", value_parser = parse_positive, group = "pace")]
    speed: Option<f64>,
    /// Multiply the sessions by this; a fraction picks whole sessions with that share of the work
    /// [default: 1; but for an SLO or --replicas, a sample is scaled up to all of the traffic]
    #[arg(long, value_name = "X", value_parser = parse_positive)]
    load: Option<f64>,
    /// Shorten every idle gap of the trace to at most this
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_gap: Option<Duration>,
    /// Shorten every pause that a person made within a session to at most this; tool time is kept
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_pause: Option<Duration>,
    /// Send each follow-up at its own time, without waiting for its parent
    #[arg(long)]
    ignore_dependencies: bool,
    /// Stream every reply, so that requests which were recorded without streaming have a TTFT too
    #[arg(long)]
    stream: bool,
    /// Send these prompts (JSON, CSV, Parquet or text) in turn, in place of made-up words; they
    /// are never stored
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// Measure a speculating server's acceptance of drafts on these prompts, in place of
    /// tailgate's own
    #[arg(long, value_name = "FILE")]
    probe_prompts: Option<PathBuf>,
    /// What to do if requests do not fit the server's context: stop, skip or clamp
    #[arg(long, value_name = "CHOICE", value_parser = Overflow::parse, default_value = "stop")]
    on_overflow: Overflow,
}

impl TrafficArgs {
    pub fn options(
        &self,
        origin: TrafficOrigin,
        read: &ReadArgs,
        config: &Config,
    ) -> TrafficOptions {
        TrafficOptions {
            origin,
            read: read.options(
                Detail {
                    gaps: false,
                    prefix_hashes: true,
                },
                &config.classes,
            ),
            prompts: self.prompts.clone(),
            probe_prompts: self.probe_prompts.clone(),
            api: None,
            streams_all: self.stream,
            overflow: self.on_overflow,
            load: Load {
                pace: Pace::Speed(self.speed.unwrap_or(1.0)),
                factor: self.load.unwrap_or(1.0),
                max_gap: self.max_gap,
                max_pause: self.max_pause,
                ignore_dependencies: self.ignore_dependencies,
                ..Load::default()
            },
            is_load_given: self.load.is_some() || self.speed.is_some(),
            is_share_of_fleet: false,
        }
    }

    /// Refuses the flags that need a trace. Call this in a command that makes its requests up.
    pub fn refuse_flags_for_a_trace(&self, given: &GivenFlags) -> Result<()> {
        if self.speed.is_some() {
            return Err(Error::input(
                "--speed needs a trace. Give one, or use --rate or --concurrency",
            ));
        }
        let reason = "without a trace";
        given.refuse_headings(&[READING], reason)?;
        given.refuse(&["stream", "where", "peak-window"], reason)?;
        if self.prompts.is_none() && self.probe_prompts.is_none() {
            given.refuse(&["skip-bad-rows"], reason)?;
        }
        Ok(())
    }
}

/// The flags that replace the traffic's times, or send only its start.
#[derive(clap::Args)]
#[command(next_help_heading = "Load")]
pub struct PaceArgs {
    /// Send this many requests a second, in place of the trace's times
    #[arg(long, value_name = "R", value_parser = parse_positive, group = "pace")]
    rate: Option<f64>,
    #[command(flatten)]
    arrivals: ArrivalArgs,
    /// Keep this many requests open, in place of the trace's times
    #[arg(
        long,
        value_name = "N",
        value_parser = clap::value_parser!(u32).range(1..),
        group = "pace"
    )]
    pub concurrency: Option<u32>,
    /// Keep as many open as --max-in-flight allows
    #[arg(long, visible_alias = "asap", group = "pace")]
    as_fast_as_possible: bool,
    /// Send only the first N requests
    #[arg(
        long,
        visible_alias = "requests",
        value_name = "N",
        value_parser = clap::value_parser!(u64).range(1..)
    )]
    limit: Option<u64>,
    /// Start no request after this time
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration)]
    duration: Option<Duration>,
    /// Leave the requests of this first stretch out of every figure
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    warmup: Option<Duration>,
}

impl PaceArgs {
    /// The pace that a flag sets, if any does.
    pub fn given_pace(&self, traffic: &TrafficArgs, max_in_flight: u32) -> Option<Pace> {
        if self.as_fast_as_possible {
            Some(Pace::Concurrency(max_in_flight))
        } else {
            self.concurrency
                .map(Pace::Concurrency)
                .or(self.rate.map(Pace::Rate))
                .or(traffic.speed.map(Pace::Speed))
        }
    }

    /// Applies the flags to `options`, which keep their pace if no flag sets one.
    pub fn apply(
        &self,
        options: &mut TrafficOptions,
        traffic: &TrafficArgs,
        max_in_flight: u32,
    ) -> Result<()> {
        if self.concurrency > Some(max_in_flight) {
            return Err(Error::input(
                "--concurrency is above --max-in-flight. Lower the one or raise the other",
            ));
        }
        let load = &mut options.load;
        if let Some(pace) = self.given_pace(traffic, max_in_flight) {
            load.pace = pace;
            options.is_load_given = true;
        }
        load.arrivals = self.arrivals.over(Arrivals::default())?;
        if load.arrivals != Arrivals::default() && !matches!(load.pace, Pace::Rate(_)) {
            return Err(Error::input(
                "--arrivals, --burstiness and --ramp-to shape a rate. Give --rate too",
            ));
        }
        load.limit = self.limit.map(|limit| limit as usize);
        load.duration = self.duration;
        load.warmup = self.warmup.unwrap_or_default();
        Ok(())
    }
}

/// The flags that matter only where requests go to a real server.
#[derive(clap::Args)]
#[command(next_help_heading = SENDING)]
pub struct SendArgs {
    /// Reissue generating requests in this API: chat, completions, responses, messages,
    /// ollama_chat …
    #[arg(long, value_parser = parse_generating_api)]
    pub api: Option<Api>,
    /// Keep this salt, and so the cache of an earlier run with it [default: a fresh one for each
    /// run]
    #[arg(long)]
    salt: Option<String>,
    /// Ask the server to empty its prefix cache before each run
    #[arg(long)]
    reset_cache: bool,
    /// Skip a request that is due while this many are open
    #[arg(
        long,
        value_name = "N",
        value_parser = clap::value_parser!(u32).range(1..),
        default_value_t = StopConditions::default().max_in_flight as u32
    )]
    pub max_in_flight: u32,
    /// Stop at this many failures [default: stop at 50 refused connections or timeouts in a row]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    max_errors: Option<u64>,
    /// Stop when more than this share of 50 or more requests has failed
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    max_error_rate: Option<f64>,
    /// Stop when the requests that wait for their first output have only grown for this long
    /// [default: 30s in a sweep, else never]
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration)]
    max_queue_growth: Option<Duration>,
}

impl SendArgs {
    pub fn run_options(&self, labels: Vec<(String, String)>) -> RunOptions {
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
            labels: labels.into_iter().collect(),
            ..RunOptions::default()
        }
    }
}

fn parse_generating_api(text: &str) -> Result<Api, String> {
    let api = Api::parse(text)?;
    if api.continues_text() {
        Ok(api)
    } else {
        Err("expected an API that generates text".into())
    }
}

/// For the commands that test one replica.
#[derive(clap::Args)]
pub struct ReplicaArgs {
    /// The trace is that of a fleet of N: send one replica's share, in whole sessions
    #[arg(
        long,
        value_name = "N",
        value_parser = clap::value_parser!(u32).range(1..),
        conflicts_with_all = ["rate", "concurrency", "as_fast_as_possible"],
        help_heading = "Load"
    )]
    replicas: Option<u32>,
}

impl ReplicaArgs {
    pub fn apply(&self, options: &mut TrafficOptions) {
        if let Some(replicas) = self.replicas {
            options.load.factor /= f64::from(replicas);
            options.is_share_of_fleet = true;
        }
    }
}

/// Why `--max-queue-growth` has no effect in a closed loop.
pub const NO_QUEUE: &str = "at a fixed concurrency, where no queue can grow";

pub fn refuse_queue_limit_in_a_closed_loop(given: &GivenFlags) -> Result<()> {
    if given.has("concurrency") || given.has("as-fast-as-possible") {
        given.refuse(&["max-queue-growth"], NO_QUEUE)?;
    }
    Ok(())
}
