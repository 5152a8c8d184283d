//! A planned replay: runs it, with the server's metrics beside it, and writes down how it was run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::plan::{Plan, Workload};
use super::probe::{self, Prober};
use super::send_loop::{self, Context, End, Sent};
use super::server::Server;
use super::target::{Target, TargetOptions};
use super::telemetry::Scraper;
use super::template::{OutputLengths, Template};
use super::{Brakes, Dialect, Live, Pace, prompt};
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::trace::{Manifest, ReplayRecord, Row, ServerIdentity, Table, Time};
use crate::{seed, units};

/// Long enough to build the first requests and open their connections, and too short for those to go idle.
const PREPARATION_US: i64 = 2_500_000;
/// After a run that ended in failures, the server has at least and at most this long to serve a small request.
const SIGN_OF_LIFE: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(90)];

#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    pub brakes: Brakes,
    /// A salt to keep. Without one, each run draws its own and so starts from a cold cache.
    pub salt: Option<String>,
    pub reset_cache: bool,
    pub start_at: Option<Time>,
    pub labels: BTreeMap<String, String>,
}

pub struct Replay {
    plan: Arc<Plan>,
    target: Arc<Target>,
    server: Arc<Server>,
}

impl Replay {
    pub(super) fn new(plan: Plan, target: Arc<Target>, server: Arc<Server>) -> Self {
        Self { plan: Arc::new(plan), target, server }
    }

    /// What the pre-flight found, a line for each model and API.
    pub fn findings(&self) -> Vec<String> {
        let describe = |template: &Arc<Template>| {
            let overhead = if template.calibrated {
                format!("template adds {} tokens", template.base)
            } else {
                "no token counts".into()
            };
            let limits = template.limits;
            let context = limits.context.map(|tokens| format!("context {}", units::count(tokens)));
            let prompt = limits.prompt.map(|tokens| format!("prompts up to {}", units::count(tokens)));
            let context = context.or(prompt.is_none().then(|| "context unknown (--context)".into()));
            let lengths = match template.output_lengths {
                OutputLengths::None => None,
                OutputLengths::Exact(tokens) => {
                    Some(format!("exact output lengths in a probe of {tokens} tokens"))
                }
                OutputLengths::Uncounted => Some("output lengths seem forced, but are not counted".into()),
                _ => Some("output lengths cannot be forced".into()),
            };
            let found: Vec<String> =
                [Some(overhead), context, prompt, lengths].into_iter().flatten().collect();
            format!("{} ({}): {}", template.model, template.api, found.join(", "))
        };
        self.plan.templates.values().map(describe).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The part of the manifest that is known before the run.
    pub fn record(&self) -> ReplayRecord {
        let (workload, templates) = (&self.plan.workload, self.plan.templates.values());
        ReplayRecord {
            trace: workload.trace.origin.clone(),
            trace_checksum: workload.trace.checksum.clone(),
            target: self.target.client.url().to_string(),
            server: ServerIdentity {
                dialect: self.server.dialect.to_string(),
                version: self.server.version.clone(),
                context_tokens: templates.clone().filter_map(|template| template.limits.context).min(),
                cache_count: templates.clone().filter_map(|template| template.cache_count).min(),
                simulated: self.server.dialect == Dialect::Sim,
            },
            models: templates
                .map(|template| template.model.to_string())
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
            client_host: gethostname::gethostname().to_string_lossy().into(),
            not_reproduced: self.plan.departures(),
            ..ReplayRecord::default()
        }
    }

    pub async fn run(&self, options: &RunOptions, live: Arc<Live>, interrupt: Flag) -> Result<Table> {
        if options.reset_cache {
            tokio::select! {
                reset = self.server.reset_cache(&self.target) => reset?,
                () = interrupt.wait() => return Err(Error::runtime("interrupted before anything was measured")),
            }
        }
        if let Some(start) = options.start_at {
            let wait = units::from_micros(start.0 - PREPARATION_US - Time::now().0);
            if tokio::time::timeout(wait, interrupt.wait()).await.is_ok() {
                return Err(Error::runtime("interrupted before anything was measured"));
            }
        }
        let salt = options.salt.clone().unwrap_or_else(|| format!("{:016x}", rand::random::<u64>()));
        let prompts = prompt::Prompts::new(&salt, self.target.options.extra_body.clone());
        let (plan, target, runtime) =
            (self.plan.clone(), self.target.clone(), tokio::runtime::Handle::current());
        let context = Context {
            plan,
            target,
            dialect: self.server.dialect,
            brakes: options.brakes,
            live,
            interrupt: interrupt.clone(),
            runtime,
            start_at: options.start_at,
        };
        let (mut scraper, ended) = (Scraper::new(&self.target.options, self.server.dialect), Flag::default());
        scraper.expect_models(self.plan.templates.values().map(|template| template.model.clone()).collect());
        // A slow page of metrics must not make a shard miss its start.
        let time_left = options.start_at.map(|start| units::from_micros(start.0 - Time::now().0) / 2);
        let _ = tokio::time::timeout(time_left.unwrap_or(Duration::MAX), scraper.read()).await;
        let sending = async {
            let sent = tokio::task::spawn_blocking(move || send_loop::run(context, prompts)).await;
            ended.set();
            sent.map_err(Error::runtime)
        };
        let Sent { mut rows, started, end, brake } = tokio::join!(sending, scraper.follow(&ended)).0?;
        self.mark_start(&mut rows, options, started);
        let serving_afterwards = tokio::select! {
            biased;
            () = interrupt.wait() => None,
            is_serving = self.is_serving_after(&rows) => is_serving,
        };
        let cache_state = match (options.reset_cache, &options.salt) {
            (true, _) => "server_reset",
            (false, Some(_)) => "kept_salt",
            (false, None) => "fresh_salt",
        };
        let record = ReplayRecord {
            flags: self.flags(&options.brakes),
            salt,
            cache_state: cache_state.into(),
            labels: options.labels.clone(),
            started: units::timestamp(started.0),
            planned: if end == End::Duration { rows.len() } else { self.plan.workload.entries.len() } as u64,
            ended: match end {
                End::Finished => "finished".into(),
                End::Duration => "duration".into(),
                End::Stopped(reason) => reason.to_string(),
            },
            ended_by: if end == End::Finished { self.plan.workload.ends_by } else { brake.unwrap_or("") }
                .into(),
            telemetry: scraper.finish(started),
            serving_afterwards,
            ..self.record()
        };
        let source = &self.plan.workload.trace.manifest;
        let manifest = Manifest {
            replay: Some(record),
            key_fingerprint: source.key_fingerprint.clone(),
            sample: source.sample,
            mixed_samples: source.mixed_samples,
            ..Manifest::made_by("replay")
        };
        let origin = format!("{} on {}", self.plan.workload.trace.origin, self.target.client.url());
        Ok(Table {
            is_own_shard: self.plan.workload.load.shard.is_some(),
            origin,
            ..Table::new(rows, manifest)
        })
    }

    /// Tells a server that failed under its load from one that is gone. `None` if the run did not end in a
    /// failure, so that there is no doubt.
    async fn is_serving_after(&self, rows: &[Row]) -> Option<bool> {
        let has_result = |row: &&Row| row.failed() || row.succeeded();
        let last_sent = rows.iter().filter(has_result).max_by_key(|row| row.arrival)?;
        let last_ended =
            rows.iter().filter(has_result).max_by_key(|row| row.arrival.0 + row.e2e_us.unwrap_or(0))?;
        let failed = [last_sent, last_ended].into_iter().find(|row| row.failed())?;
        let mut templates = self.plan.templates.values();
        let template =
            templates.find(|known| Some(&known.model) == failed.model.as_ref() && known.api == failed.api)?;
        let [least, most] = SIGN_OF_LIFE;
        let timeout = self.target.options.timeout.clamp(least, most);
        let target = Target::new(TargetOptions { timeout, ..self.target.options.clone() });
        let prober = Prober {
            target: &target,
            server: &self.server,
            template: (**template).clone(),
            stream: failed.stream,
        };
        let ended =
            tokio::time::timeout(most, prober.try_sending(prober.plain(probe::text(probe::SHORT)))).await;
        // A server that limits our rate is there.
        Some(ended.is_ok_and(|ended| ended.is_ok() || ended.observed.status == Some(429)))
    }

    /// Puts into the rows what a reader needs to tell whether shards made one whole run, on time.
    fn mark_start(&self, rows: &mut [Row], options: &RunOptions, started: Time) {
        let (Some(start), workload) = (options.start_at, &self.plan.workload) else { return };
        let agreed =
            format!("{:?}", (start, &options.salt, &workload.trace.checksum, self.flags(&options.brakes)));
        let (shard, group) = (workload.load.shard, (seed::of_text(&agreed) >> 33) as u32);
        let late_ms = u32::try_from((started.0 - start.0 + 999) / 1000).unwrap_or(u32::MAX);
        for row in rows {
            (row.shard, row.shards) = shard.map(|shard| (shard.index, shard.count)).unzip();
            (row.shard_group, row.start_lag_ms) = (shard.map(|_| group), Some(late_ms));
        }
    }

    /// The flags that would repeat the run. Headers are left out, and of body fields only the names stay.
    fn flags(&self, brakes: &Brakes) -> BTreeMap<String, String> {
        let (Workload { load, api, own_prompts, .. }, target) = (&self.plan.workload, &self.target.options);
        let seconds = |duration: Duration| format!("{}s", duration.as_secs_f64());
        let flags = [
            match load.pace {
                Pace::Speed(speed) => ("speed", Some(speed.to_string())),
                Pace::Rate(rate) => ("rate", Some(rate.to_string())),
                Pace::Concurrency(slots) => ("concurrency", Some(slots.to_string())),
            },
            (
                "burstiness",
                Some(load.arrivals.burstiness).filter(|given| *given > 0.0).map(|given| given.to_string()),
            ),
            ("ramp-to", load.arrivals.ramp_to.map(|rate| rate.to_string())),
            (
                "prompts",
                own_prompts.as_ref().map(|own| format!("<{} with checksum {}>", own.count(), own.checksum)),
            ),
            ("load", Some(load.factor.to_string())),
            ("max-gap", load.max_gap.map(seconds)),
            ("limit", load.limit.map(|limit| limit.to_string())),
            ("duration", load.duration.map(seconds)),
            ("warmup", Some(load.warmup).filter(|warmup| !warmup.is_zero()).map(seconds)),
            ("ignore-dependencies", load.ignore_dependencies.then(String::new)),
            ("api", api.map(|api| api.to_string())),
            ("on-overflow", self.plan.workload.overflow_applied.map(|choice| choice.to_string())),
            ("timeout", Some(seconds(target.timeout))),
            ("http2", (target.connection.version == crate::net::HttpVersion::Http2).then(String::new)),
            (
                "extra-body",
                (!target.extra_body.is_empty()).then(|| {
                    format!("<{}>", target.extra_body.keys().cloned().collect::<Vec<_>>().join(","))
                }),
            ),
            ("max-in-flight", Some(brakes.max_in_flight.to_string())),
            ("max-queue-growth", brakes.max_queue_growth.map(seconds)),
            ("max-errors", brakes.max_errors.map(|errors| errors.to_string())),
            ("max-error-rate", brakes.max_error_rate.map(|rate| format!("{}%", rate * 100.0))),
        ];
        flags.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }
}
