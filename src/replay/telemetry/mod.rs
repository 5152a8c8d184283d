//! Reads a server's Prometheus metrics, and its GPUs', during a run. It asks only the target and
//! the addresses that the user gave, and nothing here can fail a run.

mod names;
mod readings;

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use readings::Readings;

use super::Dialect;
pub use super::send::target::TelemetryOptions;
use super::send::target::{Message, Target, TargetOptions};
use crate::net::ClientOptions;
use crate::net::signal::Flag;
use crate::trace::{Name, Telemetry, Time};
use crate::units::counted;

const TIMEOUT: Duration = Duration::from_secs(2);
/// A server may count a request a moment after its last token.
const SETTLE: Duration = Duration::from_millis(50);
/// An endpoint that has never answered is left alone after this many tries.
const HOPELESS: u64 = 3;
/// A balancer that takes its replicas in turn shows in this many more readings, however short the
/// run.
const CONFIRMING_READS: u32 = 4;

/// A server that should be idle is read at this interval: at least `LEAST_WATCHED` times, and up to
/// `MOST_WATCHED` times while it says that requests are open.
const WATCH_EVERY: Duration = Duration::from_millis(400);
const LEAST_WATCHED: u32 = 3;
const MOST_WATCHED: u32 = 15;

struct Endpoint {
    /// A client with separate connections, so that it takes none that was opened for the load.
    server: Target,
    path: &'static str,
    readings: Readings,
    failures: u64,
    last_failure: String,
}

impl Endpoint {
    fn new(options: TargetOptions, path: &'static str) -> Self {
        let server = Target::new(options);
        Self {
            server,
            path,
            readings: Readings::default(),
            failures: 0,
            last_failure: String::new(),
        }
    }

    /// The target's key and headers go to the target's own address, and to no other.
    fn of_page(page: &ClientOptions, target: &TargetOptions) -> Self {
        let theirs = &page.url;
        let ours = &target.connection.url;
        let options = if (theirs.tls, &theirs.authority) == (ours.tls, &ours.authority) {
            let mut same = target.clone();
            same.connection.url = theirs.clone();
            same
        } else {
            TargetOptions::new(page.clone())
        };
        Self::new(
            options,
            if theirs.prefix.is_empty() {
                "/metrics"
            } else {
                ""
            },
        )
    }

    async fn read(&mut self) {
        if self.readings.pages == 0 && self.failures >= HOPELESS {
            return;
        }
        let asked = Time::now();
        self.last_failure = match self.server.fetch(&Message::get(self.path), TIMEOUT).await {
            Ok((head, _)) if !head.status.is_success() => format!("HTTP {}", head.status.as_u16()),
            Ok((_, page)) => {
                let page = String::from_utf8_lossy(&page);
                let has_signal = self.readings.add(asked.0 as f64 / 1e6, &page);
                if has_signal {
                    return;
                }
                "it has no metric that tailgate knows".into()
            }
            Err(failure) => failure.to_string(),
        };
        self.failures += 1;
    }

    /// Each reading takes a new connection, since some balancers choose a replica for each.
    async fn confirm_one_server(&mut self) {
        for _ in 0..CONFIRMING_READS {
            let server = Target::new(self.server.options.clone());
            let Ok((_, page)) = server.fetch(&Message::get(self.path), TIMEOUT).await else {
                return;
            };
            self.readings.confirm(&String::from_utf8_lossy(&page));
        }
    }

    fn problems(&self) -> impl Iterator<Item = String> + use<> {
        let url = format!("{}{}", self.server.client.url(), self.path);
        let cause = &self.last_failure;
        let failed = match (self.readings.pages, self.failures) {
            (_, 0) => None,
            (0, _) => Some(format!("{url} gave no metrics ({cause})")),
            (pages, failures) => Some(format!(
                "{url} failed {failures} of {} ({cause})",
                counted(pages + failures, "time")
            )),
        };
        let fell = if self.readings.is_of_several_servers {
            Some(format!(
                "the counters of {url} rise and fall, as those of several replicas behind a \
                 balancer do, so no figure is given; name one replica's page with --metrics-url"
            ))
        } else if self.readings.falls > 0 {
            Some(format!(
                "a counter of {url} was reset, so its totals may be short"
            ))
        } else {
            None
        };
        failed.into_iter().chain(fell)
    }
}

pub struct Scraper {
    endpoints: Vec<Endpoint>,
    every: Duration,
}

impl Scraper {
    pub fn new(target: &TargetOptions, dialect: Dialect) -> Self {
        let options = &target.telemetry;
        let server = if !options.of_server {
            None
        } else if let Some(page) = &options.server_page {
            Some(Endpoint::of_page(page, target))
        } else {
            dialect
                .metrics_path()
                .map(|path| Endpoint::new(target.clone(), path))
        };
        let gpus = options
            .gpu_page
            .as_ref()
            .map(|page| Endpoint::of_page(page, target));
        Self {
            endpoints: server.into_iter().chain(gpus).collect(),
            every: options.every,
        }
    }

    pub fn expect_models(&mut self, models: Vec<Name>) {
        for endpoint in &mut self.endpoints {
            endpoint.readings.models.clone_from(&models);
        }
    }

    pub async fn read(&mut self) {
        join_all(self.endpoints.iter_mut().map(Endpoint::read)).await;
    }

    /// Reads once the server has counted the requests that have just ended.
    pub async fn read_when_settled(&mut self) {
        tokio::time::sleep(SETTLE).await;
        self.read().await;
    }

    pub fn has_ever_drafted(&self) -> bool {
        self.endpoints
            .iter()
            .any(|endpoint| endpoint.readings.has_ever_drafted())
    }

    /// Whether the server would have counted its drafts, and has counted none.
    pub fn rules_out_drafts(&self) -> bool {
        let counts_drafts = |endpoint: &Endpoint| endpoint.readings.counts_drafts;
        self.endpoints.iter().any(counts_drafts) && !self.has_ever_drafted()
    }

    /// Reads often enough to show whether the pages are those of one server.
    pub async fn read_repeatedly(&mut self) {
        self.read().await;
        for endpoint in self
            .endpoints
            .iter_mut()
            .filter(|endpoint| endpoint.readings.has_counters())
        {
            endpoint.confirm_one_server().await;
        }
    }

    /// Reads at every interval until `ended` is set, and once more then.
    pub async fn follow(&mut self, ended: &Flag) {
        let every = self.every;
        let follow = async |endpoint: &mut Endpoint| {
            while tokio::time::timeout(every, ended.wait()).await.is_err() {
                endpoint.read().await;
            }
            if endpoint.readings.pages > 0 {
                tokio::time::sleep(SETTLE).await;
                endpoint.read().await;
            }
            if endpoint.readings.has_counters() {
                let _ = tokio::time::timeout(TIMEOUT, endpoint.confirm_one_server()).await;
            }
        };
        join_all(self.endpoints.iter_mut().map(follow)).await;
    }

    /// Waits until the server says that it is idle, and gives whether it did; `None` if it cannot
    /// say.
    pub async fn await_idle(mut self, timeout: Duration) -> Option<bool> {
        let server = self.endpoints.first_mut()?;
        let began = Instant::now();
        loop {
            server.read().await;
            let is_idle = server.readings.open_requests()? == 0.0;
            if is_idle || began.elapsed() > timeout {
                return Some(is_idle);
            }
            // llama.cpp notices a closed connection only when it is left alone for a second.
            tokio::time::sleep(if began.elapsed() < 4 * SETTLE {
                SETTLE
            } else {
                TIMEOUT
            })
            .await;
        }
    }

    /// Whether the server serves anyone while we send nothing. Only its counters can prove that,
    /// since some servers leave a gauge at its last value when they fall idle.
    pub async fn sees_work(mut self) -> bool {
        let Some(server) = self.endpoints.first_mut() else {
            return false;
        };
        tokio::time::sleep(4 * SETTLE).await;
        for reading in 1..=MOST_WATCHED {
            server.read().await;
            let readings = &server.readings;
            if !readings.has_counters() || readings.falls > 0 {
                return false;
            }
            if readings.has_counted_work() {
                // The pages of several replicas behind a balancer also differ from one reading to
                // the next.
                server.confirm_one_server().await;
                return !server.readings.is_of_several_servers;
            }
            if reading >= LEAST_WATCHED && readings.open_requests().is_none_or(|open| open == 0.0) {
                return false;
            }
            tokio::time::sleep(WATCH_EVERY).await;
        }
        false
    }

    /// Gives all that was read, with times that count from `start`; `None` if there was nothing to
    /// read.
    pub fn finish(self, start: Time) -> Option<Telemetry> {
        if self.endpoints.is_empty() {
            return None;
        }
        let mut telemetry = Telemetry::default();
        for endpoint in self.endpoints {
            telemetry.problems.extend(endpoint.problems());
            telemetry.counter_was_reset |= endpoint.readings.falls > 0;
            telemetry.several_servers |= endpoint.readings.is_of_several_servers;
            telemetry.engine = telemetry.engine.or(endpoint.readings.engine);
            telemetry
                .settings
                .extend(endpoint.readings.settings.clone());
            telemetry.series.extend(endpoint.readings.into_series());
        }
        for (seconds, _) in telemetry.series.values_mut().flatten() {
            *seconds = ((*seconds - start.0 as f64 / 1e6).max(0.0) * 1e3).round() / 1e3;
        }
        Some(telemetry)
    }
}
