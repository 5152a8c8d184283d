//! A planned replay: runs it, with the server's metrics beside it, and writes down how it was run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use hyper::header::HeaderName;

use super::plan::Plan;
use super::preflight::probe::{self, Prober};
use super::preflight::server::Server;
use super::preflight::template::{OutputLengths, Template};
use super::prompt::build::Prompts;
use super::send::send_loop::{self, Context, Sent};
use super::send::target::{Target, TargetOptions};
use super::telemetry::Scraper;
use super::{Live, SESSION_HEADER, Workload};
use crate::dispatch::{Pace, StopConditions};
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::table::run_file::RunFile;
use crate::trace::{CacheState, ReplayRecord, Row, Rows, RunEnd, Table, Time, WarmUp};
use crate::{seed, units};

/// Long enough to build the first requests and open their connections, and too short for those to
/// go idle.
const PREPARATION_US: i64 = 2_500_000;
/// How long the last reading of the metrics may take after an interruption.
const LAST_READING: Duration = Duration::from_secs(1);
/// After a run that ended in failures, the server has at least and at most this long to serve a
/// small request.
const SIGN_OF_LIFE: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(90)];

#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    pub stop_conditions: StopConditions,
    /// A salt to keep. Without one, each run draws its own and so starts from a cold cache.
    pub salt: Option<String>,
    /// In place of a salt that the run draws itself: one with which the cache was warmed for it
    /// alone.
    pub warmed_salt: Option<String>,
    /// As `max_queue_growth`, where the user has set none. It is no part of the run's flags.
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
            let limits = template.limits;
            let context = limits
                .context
                .map(|tokens| format!("context {}", units::count(tokens)));
            let prompt = limits
                .prompt
                .map(|tokens| format!("prompts up to {}", units::count(tokens)));
            let context = context.or(prompt
                .is_none()
                .then(|| "context unknown (--context)".into()));
            let lengths = match template.output_lengths {
                OutputLengths::None => None,
                OutputLengths::Exact(tokens) => Some(format!(
                    "exact output lengths in a probe of {tokens} tokens"
                )),
                OutputLengths::Uncounted => {
                    Some("output lengths seem forced, but are not counted".into())
                }
                _ => Some("output lengths cannot be forced".into()),
            };
            let found: Vec<String> = [Some(overhead), context, prompt, lengths]
                .into_iter()
                .flatten()
                .collect();
            format!(
                "{} ({}): {}",
                template.model,
                template.api,
                found.join(", ")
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

    /// With `out`, the rows go into its journal as they end. Storing the finished run is left to
    /// the caller.
    pub async fn run(
        &self,
        options: &RunOptions,
        out: Option<&RunFile>,
        live: Arc<Live>,
        interrupt: &Flag,
    ) -> Result<Table> {
        let schedule = &self.plan.workload.schedule;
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
        let mut scraper = Scraper::new(&self.target.options, self.server.dialect);
        scraper.expect_models(
            self.plan
                .templates
                .values()
                .map(|template| template.model.clone())
                .collect(),
        );
        // A slow page of metrics must not make a shard miss its start.
        let time_left = options
            .start_at
            .map(|start| units::from_micros(start.0 - Time::now().0) / 2);
        let _ = tokio::time::timeout(time_left.unwrap_or(Duration::MAX), scraper.read()).await;
        let has_ended = Flag::default();
        let sending = async {
            let sent =
                tokio::task::spawn_blocking(move || send_loop::run(context, prompts, journal))
                    .await;
            has_ended.set();
            sent.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()))
        };
        // The page of a server that hangs must not hold up an interruption, or the end of a budget.
        let following = async {
            let too_late = async {
                interrupt.wait().await;
                tokio::time::sleep(LAST_READING).await;
            };
            tokio::select! {
                () = scraper.follow(&has_ended) => {}
                () = too_late => {}
            }
        };
        let (
            Sent {
                rows,
                started,
                record: mut end,
            },
            (),
        ) = tokio::join!(sending, following);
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
    /// end in a failure, so that there is no doubt.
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
        let [least, most] = SIGN_OF_LIFE;
        let timeout = self.target.options.timeout.clamp(least, most);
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
            most,
            prober.try_sending(prober.plain(probe::text(probe::SHORT))),
        )
        .await;
        // A server that limits our rate is there.
        Some(ended.is_ok_and(|ended| ended.is_ok() || ended.observed.status == Some(429)))
    }

    /// The flags that would repeat the run. Headers are left out, and of body fields only the names
    /// stay.
    fn flags(&self, stop_conditions: &StopConditions) -> BTreeMap<String, String> {
        let Workload {
            schedule,
            api,
            own_prompts,
            ..
        } = &self.plan.workload;
        let load = &schedule.load;
        let target = &self.target.options;
        let session_header = target.session_header.as_ref();

        let seconds = |duration: Duration| format!("{}s", duration.as_secs_f64());
        let flags = [
            match load.pace {
                Pace::Speed(speed) => ("speed", Some(speed.to_string())),
                Pace::Rate(rate) => ("rate", Some(rate.to_string())),
                Pace::Concurrency(slots) => ("concurrency", Some(slots.to_string())),
            },
            (
                "burstiness",
                Some(load.arrivals.burstiness)
                    .filter(|given| *given > 0.0)
                    .map(|given| given.to_string()),
            ),
            (
                "ramp-to",
                load.arrivals.ramp_to.map(|rate| rate.to_string()),
            ),
            (
                "prompts",
                own_prompts
                    .as_ref()
                    .map(|own| format!("<{} with checksum {}>", own.count(), own.checksum)),
            ),
            ("load", Some(load.factor.to_string())),
            ("max-gap", load.max_gap.map(seconds)),
            ("max-pause", load.max_pause.map(seconds)),
            ("stream", self.plan.workload.is_streamed.then(String::new)),
            (
                "session-header",
                session_header
                    .filter(|name| *name != SESSION_HEADER)
                    .map(HeaderName::to_string),
            ),
            (
                "no-session-header",
                session_header.is_none().then(String::new),
            ),
            ("limit", load.limit.map(|limit| limit.to_string())),
            ("duration", load.duration.map(seconds)),
            (
                "warmup",
                Some(load.warmup)
                    .filter(|warmup| !warmup.is_zero())
                    .map(seconds),
            ),
            (
                "ignore-dependencies",
                load.ignore_dependencies.then(String::new),
            ),
            ("api", api.map(|api| api.to_string())),
            (
                "on-overflow",
                self.plan
                    .workload
                    .overflow_applied
                    .map(|choice| choice.to_string()),
            ),
            ("timeout", Some(seconds(target.timeout))),
            (
                "http2",
                (target.connection.version == crate::net::HttpVersion::Http2).then(String::new),
            ),
            (
                "extra-body",
                (!target.extra_body.is_empty()).then(|| {
                    format!(
                        "<{}>",
                        target
                            .extra_body
                            .keys()
                            .cloned()
                            .collect::<Vec<_>>()
                            .join(",")
                    )
                }),
            ),
            (
                "max-in-flight",
                Some(stop_conditions.max_in_flight.to_string()),
            ),
            (
                "max-queue-growth",
                stop_conditions.max_queue_growth.map(seconds),
            ),
            (
                "max-errors",
                stop_conditions.max_errors.map(|errors| errors.to_string()),
            ),
            (
                "max-error-rate",
                stop_conditions
                    .max_error_rate
                    .map(|rate| format!("{}%", rate * 100.0)),
            ),
        ];
        flags
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?)))
            .collect()
    }
}

/// Equal for shards that agreed on the trace, the load, the salt and the start.
fn shard_group(options: &RunOptions, checksum: &str, flags: &BTreeMap<String, String>) -> u32 {
    let agreed = serde_json::json!([options.start_at, options.salt, checksum, flags]);
    (seed::of_text(&agreed.to_string()) >> 33) as u32
}
