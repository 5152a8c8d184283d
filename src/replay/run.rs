//! A planned replay: runs it, with the server's metrics beside it, and writes down how it was run.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use super::plan::Plan;
use super::preflight::probe::{self, Prober};
use super::preflight::server::Server;
use super::preflight::template::{OutputLengths, Template};
use super::prompt::build::Prompts;
use super::send::send_loop::{self, Context, Sent};
use super::send::target::{Target, TargetOptions};
use super::telemetry::Scraper;
use super::{Live, SESSION_HEADER, Workload};
use crate::dispatch::{Load, Pace, StopConditions};
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::table::run_file::RunFile;
use crate::trace::{CacheState, ReplayRecord, Row, Rows, RunEnd, Table, Time, WarmUp};
use crate::{seed, units};

/// A run with a set start prepares this long before it. That is enough to build the first requests
/// and open their connections, and too short for the connections to go idle.
const PREPARATION_US: i64 = 2_500_000;
/// How long the last reading of the metrics may take after an interruption.
const LAST_READING: Duration = Duration::from_secs(1);
/// After a run that ended in failures, the server has the run's timeout to serve a small request,
/// but at least this long and at most `MAX_SIGN_OF_LIFE_WAIT`.
const MIN_SIGN_OF_LIFE_WAIT: Duration = Duration::from_secs(10);
const MAX_SIGN_OF_LIFE_WAIT: Duration = Duration::from_secs(90);

#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    pub stop_conditions: StopConditions,
    /// A salt to keep. Without one, each run draws its own and so starts from a cold cache.
    pub salt: Option<String>,
    /// A salt with which the cache was warmed for this run alone. The run then draws no salt
    /// itself.
    pub warmed_salt: Option<String>,
    /// Stands in for `max_queue_growth` if the user has set none. This is not stored among the
    /// run's flags.
    pub overload_after: Option<Duration>,
    /// How quick the server was in its warm-up. It is stored with the run.
    pub warm_up: Option<WarmUp>,
    pub reset_cache: bool,
    pub start_at: Option<Time>,
    pub labels: BTreeMap<String, String>,
}

impl RunOptions {
    pub fn conditions(&self) -> StopConditions {
        let max_queue_growth = self
            .stop_conditions
            .max_queue_growth
            .or(self.overload_after);
        StopConditions {
            max_queue_growth,
            ..self.stop_conditions
        }
    }
}

pub struct Replay {
    plan: Arc<Plan>,
    target: Arc<Target>,
    server: Arc<Server>,
}

impl Replay {
    pub(super) fn new(plan: Plan, target: Arc<Target>, server: Arc<Server>) -> Self {
        Self {
            plan: Arc::new(plan),
            target,
            server,
        }
    }

    /// What the pre-flight found, a line for each model and API.
    pub fn findings(&self) -> Vec<String> {
        let describe = |template: &Arc<Template>| {
            let overhead = if template.calibrated {
                format!("template adds {} tokens", template.base)
            } else {
                "no token counts".into()
            };
            let mut facts = vec![overhead];
            let limits = template.limits;
            if let Some(tokens) = limits.context {
                facts.push(format!("context {}", units::count(tokens)));
            }
            if let Some(tokens) = limits.prompt {
                facts.push(format!("prompts up to {}", units::count(tokens)));
            }
            if limits.context.is_none() && limits.prompt.is_none() {
                facts.push("context unknown (--context)".into());
            }
            match template.output_lengths {
                OutputLengths::None => {}
                OutputLengths::Exact(tokens) => facts.push(format!(
                    "exact output lengths in a probe of {tokens} tokens"
                )),
                OutputLengths::Uncounted => {
                    facts.push("output lengths seem forced, but are not counted".into())
                }
                _ => facts.push("output lengths cannot be forced".into()),
            }
            for field in &template.options.refused {
                facts.push(format!("refuses {field}"));
            }
            let probe = template.acceptance.as_ref().and_then(|found| found.probe);
            if let Some(probe) = probe.filter(|probe| probe.is_certain) {
                let tokens = units::quantity(probe.tokens_per_step());
                facts.push(format!(
                    "speculates with {tokens} tokens a step on natural prompts"
                ));
            }
            format!(
                "{} ({}): {}",
                template.model,
                template.api,
                facts.join(", ")
            )
        };
        self.plan
            .templates
            .values()
            .map(describe)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    /// What cannot be reissued as it was recorded, with the number of requests that each touches.
    pub fn not_reproduced(&self) -> &BTreeMap<String, u64> {
        &self.plan.not_reproduced
    }

    /// The part of the manifest that is known before the run.
    fn record(&self, options: &RunOptions, salt: &str) -> ReplayRecord {
        let cache_state = match (options.reset_cache, &options.salt) {
            (true, _) => CacheState::ServerReset,
            (false, Some(_)) => CacheState::KeptSalt,
            (false, None) => CacheState::FreshSalt,
        };
        ReplayRecord {
            client_host: gethostname::gethostname().to_string_lossy().into(),
            not_reproduced: self.plan.not_reproduced.clone(),
            losses_in_rows: true,
            flags: self.flags(&options.stop_conditions),
            salt: salt.into(),
            cache_state,
            labels: options.labels.clone(),
            started: units::timestamp(options.start_at.unwrap_or_default().max(Time::now()).0),
            planned: self.plan.workload.schedule.entries.len() as u64,
            ended: RunEnd::Unfinished,
            warm_up: options.warm_up,
            ..super::identity(&self.target, &self.server, &self.plan.templates)
        }
    }

    /// Empties the server's cache if that is wanted, and waits until shortly before the start.
    async fn prepare(&self, options: &RunOptions, interrupt: &Flag) -> Result<()> {
        if options.reset_cache {
            tokio::select! {
                reset = self.server.reset_cache(&self.target) => reset?,
                () = interrupt.wait() => return Err(Error::Interrupted),
            }
        }
        if let Some(start) = options.start_at {
            let wait = units::from_micros(start.0 - PREPARATION_US - Time::now().0);
            if tokio::time::timeout(wait, interrupt.wait()).await.is_ok() {
                return Err(Error::Interrupted);
            }
        }
        Ok(())
    }

    /// Takes the reading of the server's metrics that the run's counters start from.
    async fn start_scraper(&self, start_at: Option<Time>) -> Scraper {
        let mut scraper = Scraper::new(&self.target.options, self.server.dialect);
        let templates = self.plan.templates.values();
        scraper.expect_models(templates.map(|template| template.model.clone()).collect());
        // A slow page of metrics must not make a shard miss its start.
        let time_left = start_at.map(|start| units::from_micros(start.0 - Time::now().0) / 2);
        let _ = tokio::time::timeout(time_left.unwrap_or(Duration::MAX), scraper.read()).await;
        scraper
    }

    /// Runs the replay. With `out`, the rows go into its journal as they end. Storing the finished
    /// run is left to the caller.
    pub async fn run(
        &self,
        options: &RunOptions,
        out: Option<&RunFile>,
        live: Arc<Live>,
        interrupt: &Flag,
    ) -> Result<Table> {
        let schedule = &self.plan.workload.schedule;
        self.prepare(options, interrupt).await?;
        let salt = options
            .salt
            .clone()
            .or(options.warmed_salt.clone())
            .unwrap_or_else(|| format!("{:016x}", rand::random::<u64>()));
        let before = self.record(options, &salt);
        let journal = out.map_or(Ok(None), |out| {
            out.begin(&schedule.manifest(before.clone()))
        })?;
        let prompts = Prompts::new(&salt, self.target.options.extra_body.clone());
        let context = Context {
            plan: self.plan.clone(),
            target: self.target.clone(),
            dialect: self.server.dialect,
            stop_conditions: options.conditions(),
            live,
            interrupt: interrupt.clone(),
            runtime: tokio::runtime::Handle::current(),
            start_at: options.start_at,
            shard_group: shard_group(options, &schedule.trace.checksum, &before.flags),
        };
        let mut scraper = self.start_scraper(options.start_at).await;
        let has_ended = Flag::default();
        let sending = async {
            let sent =
                tokio::task::spawn_blocking(move || send_loop::run(context, prompts, journal))
                    .await;
            has_ended.set();
            sent.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()))
        };
        let following = follow_metrics(&mut scraper, &has_ended, interrupt);
        let (sent, ()) = tokio::join!(sending, following);
        let Sent {
            rows,
            started,
            record: mut end,
        } = sent;
        let serving_afterwards = tokio::select! {
            biased;
            is_serving = self.is_serving_after(&rows) => is_serving,
            () = interrupt.wait() => {
                // Nobody knows now whether the failures were those of a server that is gone.
                end.ended = RunEnd::Interrupted;
                None
            }
        };
        let record = ReplayRecord {
            started: units::timestamp(started.0),
            planned: end.planned,
            ended: end.ended,
            ended_by: end.ended_by,
            telemetry: scraper.finish(started),
            serving_afterwards,
            ..before
        };
        Ok(Table {
            rows,
            origin: format!("{} on {}", schedule.trace.origin, record.target),
            manifest: schedule.manifest(record),
            is_own_shard: schedule.load.shard.is_some(),
            ..Table::default()
        })
    }

    /// Tells a server that failed under its load from one that is gone. `None` if the run did not
    /// end in a failure, so that the question does not arise.
    async fn is_serving_after(&self, rows: &Rows) -> Option<bool> {
        let end_us = |row: &Row| row.arrival.0 + row.served.e2e_us.unwrap_or(0);
        let mut results = rows.iter().filter(|row| row.failed() || row.succeeded());
        let mut last_sent = results.next()?;
        let mut last_ended = last_sent.clone();
        for row in results {
            if end_us(&row) >= end_us(&last_ended) {
                last_ended = row.clone();
            }
            last_sent = row;
        }
        let failed = [last_sent, last_ended].into_iter().find(Row::failed)?;
        let mut templates = self.plan.templates.values();
        let template = templates.find(|known| {
            Some(&known.model) == failed.shape.model.as_ref() && known.api == failed.shape.api
        })?;
        let timeout = self
            .target
            .options
            .timeout
            .clamp(MIN_SIGN_OF_LIFE_WAIT, MAX_SIGN_OF_LIFE_WAIT);
        let target = Target::new(TargetOptions {
            timeout,
            ..self.target.options.clone()
        });
        let prober = Prober {
            target: &target,
            server: &self.server,
            template: (**template).clone(),
            stream: failed.shape.stream,
        };
        let ended = tokio::time::timeout(
            MAX_SIGN_OF_LIFE_WAIT,
            prober.try_sending(prober.plain(probe::text(probe::SHORT))),
        )
        .await;
        // A server that answers 429 limits our rate, so it is still there.
        Some(ended.is_ok_and(|ended| ended.is_ok() || ended.observed.status == Some(429)))
    }

    /// The flags that would repeat the run. Headers are left out, and of body fields only the names
    /// stay.
    fn flags(&self, stop_conditions: &StopConditions) -> BTreeMap<String, String> {
        let mut flags = Flags::default();
        flags.add_load(&self.plan.workload.schedule.load);
        flags.add_workload(&self.plan.workload);
        flags.add_target(&self.target.options);
        flags.add_stop_conditions(stop_conditions);
        flags.0
    }
}

/// Reads the metrics until the run has ended. The page of a server that hangs must not hold up an
/// interruption or the end of a budget, so either leaves only `LAST_READING`.
async fn follow_metrics(scraper: &mut Scraper, has_ended: &Flag, interrupt: &Flag) {
    let too_late = async {
        interrupt.wait().await;
        tokio::time::sleep(LAST_READING).await;
    };
    tokio::select! {
        () = scraper.follow(has_ended) => {}
        () = too_late => {}
    }
}

/// Command-line flags by name. A switch has an empty value.
#[derive(Default)]
struct Flags(BTreeMap<String, String>);

impl Flags {
    fn set(&mut self, name: &str, value: impl Display) {
        self.0.insert(name.into(), value.to_string());
    }

    fn set_if_given(&mut self, name: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.set(name, value);
        }
    }

    fn add_load(&mut self, load: &Load) {
        match load.pace {
            Pace::Speed(speed) => self.set("speed", speed),
            Pace::Rate(rate) => self.set("rate", rate),
            Pace::Concurrency(slots) => self.set("concurrency", slots),
        }
        if load.arrivals.burstiness > 0.0 {
            self.set("burstiness", load.arrivals.burstiness);
        }
        self.set_if_given("ramp-to", load.arrivals.ramp_to);
        self.set("load", load.factor);
        self.set_if_given("max-gap", load.max_gap.map(seconds));
        self.set_if_given("max-pause", load.max_pause.map(seconds));
        self.set_if_given("limit", load.limit);
        self.set_if_given("duration", load.duration.map(seconds));
        if !load.warmup.is_zero() {
            self.set("warmup", seconds(load.warmup));
        }
        if load.ignore_dependencies {
            self.set("ignore-dependencies", "");
        }
    }

    fn add_workload(&mut self, workload: &Workload) {
        if let Some(prompts) = &workload.own_prompts {
            self.set(
                "prompts",
                format!("<{} with checksum {}>", prompts.count(), prompts.checksum),
            );
        }
        if let Some(prompts) = &workload.probe_prompts {
            self.set(
                "probe-prompts",
                format!("<{} with checksum {}>", prompts.count(), prompts.checksum),
            );
        }
        if workload.is_streamed {
            self.set("stream", "");
        }
        self.set_if_given("api", workload.api);
        self.set_if_given("on-overflow", workload.overflow_applied);
    }

    fn add_target(&mut self, target: &TargetOptions) {
        match &target.session_header {
            None => self.set("no-session-header", ""),
            Some(name) if name != SESSION_HEADER => self.set("session-header", name),
            Some(_) => {}
        }
        self.set("timeout", seconds(target.timeout));
        if target.connection.version == crate::net::HttpVersion::Http2 {
            self.set("http2", "");
        }
        if !target.extra_body.is_empty() {
            let names: Vec<_> = target.extra_body.keys().cloned().collect();
            self.set("extra-body", format!("<{}>", names.join(",")));
        }
    }

    fn add_stop_conditions(&mut self, conditions: &StopConditions) {
        self.set("max-in-flight", conditions.max_in_flight);
        self.set_if_given("max-queue-growth", conditions.max_queue_growth.map(seconds));
        self.set_if_given("max-errors", conditions.max_errors);
        if let Some(rate) = conditions.max_error_rate {
            self.set("max-error-rate", format!("{}%", rate * 100.0));
        }
    }
}

fn seconds(duration: Duration) -> String {
    format!("{}s", duration.as_secs_f64())
}

/// A hash that is equal for shards that agreed on the trace, the load, the salt and the start.
fn shard_group(options: &RunOptions, checksum: &str, flags: &BTreeMap<String, String>) -> u32 {
    let agreed = serde_json::json!([options.start_at, options.salt, checksum, flags]);
    (seed::of_text(&agreed.to_string()) >> 33) as u32
}
