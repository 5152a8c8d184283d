//! What a recorder counts about itself, for Prometheus and for its last words.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Mutex, PoisonError};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::keyword::{Keyword, keywords};
use crate::trace::{CountSource, Missing, Row, Time};

keywords! {
    /// Why an inference request has no row.
    DropReason, "reason" {
        Unparsable = "unparsable",
        TooLarge = "too_large",
        /// The request ended before its body had passed.
        Incomplete = "incomplete",
        Memory = "memory",
        Disk = "disk",
        Paused = "paused",
        SampledOut = "sampled_out",
        /// A large body waited too long for its inspection.
        Backlog = "backlog",
        /// It still waited for its inspection when the recorder had to stop.
        Shutdown = "shutdown",
        /// A connection on an inference route that became a tunnel. It may carry many requests.
        Websocket = "websocket",
        /// The recorder had no file or port left for a connection to the upstream.
        NoSocket = "no_socket",
    }
}

/// Failed requests are logged at most this often.
const LOG_EVERY_US: i64 = 5_000_000;

type Labels<const N: usize> = [(&'static str, String); N];
type Latencies = Family<Labels<1>, Histogram, fn() -> Histogram>;

pub struct Metrics {
    registry: Registry,
    pub in_flight: Gauge,
    pub paused: Gauge,
    pub rows_written: Counter,
    pub files_uploaded: Counter,
    pub upload_failures: Counter,
    pub files_awaiting_upload: Gauge,
    requests: Counter,
    pub upstream_failures: Counter,
    rows_dropped: Family<Labels<1>, Counter>,
    rows_by_source: Family<Labels<1>, Counter>,
    outcomes: Family<Labels<2>, Counter>,
    mirrored: Family<Labels<2>, Counter>,
    /// The same counts, since a family cannot be listed.
    mirrored_totals: Mutex<BTreeMap<(String, &'static str), u64>>,
    ttft: Latencies,
    e2e: Latencies,
    failure_logged_at: AtomicI64,
    /// The requests without a row that no row has counted yet, as `Missing` tells them apart.
    uncounted_dropped: AtomicU64,
    uncounted_unreadable: AtomicU64,
}

/// Counts as a request in flight while it lives.
pub struct InFlight(Gauge);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.dec();
    }
}

pub struct Totals {
    pub requests: u64,
    pub rows: u64,
    pub dropped: Vec<(&'static str, u64)>,
    /// Of the requests that were served, by the weaker source of their two counts.
    pub counted_by: Vec<(CountSource, u64)>,
    /// By mirror and outcome.
    pub mirrored: BTreeMap<(String, &'static str), u64>,
}

fn label(name: &'static str, value: impl ToString) -> Labels<1> {
    [(name, value.to_string())]
}

/// Makes each metric and registers it in one step.
struct Builder(Registry);

impl Builder {
    fn add<M: Metric + Clone + Default>(&mut self, name: &str, help: &str) -> M {
        let metric = M::default();
        self.0.register(name, help, metric.clone());
        metric
    }

    /// The buckets go from 5 ms to about 11 minutes, in steps of √2.
    fn add_latencies(&mut self, name: &str, help: &str) -> Latencies {
        let latencies = Latencies::new_with_constructor(|| {
            Histogram::new(exponential_buckets(0.005, std::f64::consts::SQRT_2, 35))
        });
        self.0.register(name, help, latencies.clone());
        latencies
    }
}

impl Metrics {
    pub fn new(log_lines_dropped: Counter) -> Self {
        let mut registry = Registry::with_prefix("tailgate");
        registry.register(
            "log_lines_dropped",
            "Log lines that nobody read in time",
            log_lines_dropped,
        );
        let mut all = Builder(registry);
        let metrics = Self {
            in_flight: all.add("requests_in_flight", "Requests being forwarded now"),
            paused: all.add("recording_paused", "1 while recording is paused"),
            rows_written: all.add("rows_written", "Rows written to disk"),
            files_uploaded: all.add("files_uploaded", "Files moved to object storage"),
            upload_failures: all.add("upload_failures", "Attempts to upload that failed"),
            files_awaiting_upload: all.add("files_awaiting_upload", "Finished files in the spool"),
            requests: all.add("requests", "Requests received, recorded or not"),
            upstream_failures: all.add(
                "upstream_failures",
                "Requests answered with 502 or 504 by the recorder",
            ),
            rows_dropped: all.add("rows_dropped", "Inference requests that have no row"),
            rows_by_source: all.add(
                "rows_counted",
                "Served requests by the source of their token counts",
            ),
            outcomes: all.add("outcomes", "Recorded requests by class and outcome"),
            mirrored: all.add(
                "mirror_requests",
                "Requests of mirrored sessions by their outcome",
            ),
            mirrored_totals: Mutex::default(),
            ttft: all.add_latencies(
                "ttft_seconds",
                "Time from a request's arrival to its first output",
            ),
            e2e: all.add_latencies(
                "e2e_seconds",
                "Time from a request's arrival to the end of its reply",
            ),
            failure_logged_at: AtomicI64::new(0),
            uncounted_dropped: AtomicU64::new(0),
            uncounted_unreadable: AtomicU64::new(0),
            registry: all.0,
        };
        // An alert on a rate needs the series to exist before the first drop.
        for reason in DropReason::ALL {
            metrics.dropped(*reason, 0);
        }
        metrics
    }

    pub fn begin_request(&self) -> InFlight {
        self.requests.inc();
        self.in_flight.inc();
        InFlight(self.in_flight.clone())
    }

    pub fn is_time_to_log_failure(&self) -> bool {
        let now = Time::now().0;
        self.failure_logged_at
            .fetch_update(Relaxed, Relaxed, |last| {
                (now - last > LOG_EVERY_US).then_some(now)
            })
            .is_ok()
    }

    pub fn dropped(&self, reason: DropReason, rows: u64) {
        self.rows_dropped
            .get_or_create(&label("reason", reason))
            .inc_by(rows);
        let uncounted = match reason {
            DropReason::Paused | DropReason::Shutdown | DropReason::NoSocket => {
                &self.uncounted_dropped
            }
            DropReason::TooLarge
            | DropReason::Memory
            | DropReason::Backlog
            | DropReason::Websocket => &self.uncounted_unreadable,
            // The sink counts what a disk loses. A sample is known by its share, and a request that
            // is broken is no load.
            DropReason::Disk
            | DropReason::SampledOut
            | DropReason::Incomplete
            | DropReason::Unparsable => {
                return;
            }
        };
        uncounted.fetch_add(rows, Relaxed);
    }

    pub fn mirrored(&self, mirror: &str, outcome: &'static str) {
        let labels = [("mirror", mirror.into()), ("outcome", outcome.into())];
        self.mirrored.get_or_create(&labels).inc();
        let mut totals = (self.mirrored_totals.lock()).unwrap_or_else(PoisonError::into_inner);
        let total = totals.entry((mirror.into(), outcome)).or_default();
        *total += 1;
        if *total == 1 && !["ok", "cancelled", "source_failed"].contains(&outcome) {
            tracing::warn!(
                mirror,
                outcome,
                "a mirror did not serve a request; no client is affected"
            );
        }
    }

    /// For a request that the upstream served, though we could not parse it.
    pub fn served_unread(&self) {
        self.uncounted_unreadable.fetch_add(1, Relaxed);
    }

    /// Gives the requests that were lost since the last call, for a row to count. A recorder that
    /// keeps only a `sample` would have kept only that share of them.
    pub fn take_missing(&self, sample: f64) -> Missing {
        let take = |uncounted: &AtomicU64| {
            let of_sample = (uncounted.load(Relaxed) as f64 * sample).floor();
            if of_sample > 0.0 {
                uncounted.fetch_sub((of_sample / sample) as u64, Relaxed);
            }
            of_sample as u32
        };
        Missing {
            dropped_requests: take(&self.uncounted_dropped),
            unreadable_requests: take(&self.uncounted_unreadable),
        }
    }

    pub fn observe(&self, row: &Row) {
        // A rule's name is the operator's own and may hold anything; the encoder does not escape
        // it.
        let class = label("class", row.class.replace(['\\', '"', '\n'], "_"));
        if let Some(outcome) = row.served.outcome {
            self.outcomes
                .get_or_create(&[class[0].clone(), ("outcome", outcome.to_string())])
                .inc();
        }
        if !row.succeeded() {
            return;
        }
        for (histograms, us) in [
            (&self.ttft, row.served.ttft_us),
            (&self.e2e, row.served.e2e_us),
        ] {
            if let Some(us) = us {
                histograms.get_or_create(&class).observe(us as f64 / 1e6);
            }
        }
        let [input, output] = [row.served.input_source, row.served.output_source]
            .map(|source| source.unwrap_or(CountSource::Estimate));
        self.rows_by_source
            .get_or_create(&label("source", input.max(output)))
            .inc();
    }

    /// Prometheus' classic text format. The library writes OpenMetrics, which differs in naming a
    /// counter's family without `_total`, and which `promtool` does not read.
    pub fn text(&self) -> String {
        let mut open_metrics = String::new();
        prometheus_client::encoding::text::encode_registry(&mut open_metrics, &self.registry)
            .expect("a String takes any text");
        let counters: Vec<&str> = open_metrics
            .lines()
            .filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"))
            .collect();
        counters.iter().fold(open_metrics.clone(), |text, name| {
            text.replace(&format!("# HELP {name} "), &format!("# HELP {name}_total "))
                .replace(&format!("# TYPE {name} "), &format!("# TYPE {name}_total "))
        })
    }

    pub fn totals(&self) -> Totals {
        let dropped = DropReason::ALL.iter().map(|reason| {
            (
                reason.word(),
                self.rows_dropped
                    .get_or_create(&label("reason", reason))
                    .get(),
            )
        });
        let by_source = CountSource::ALL.iter().map(|source| {
            (
                *source,
                self.rows_by_source
                    .get_or_create(&label("source", source))
                    .get(),
            )
        });
        Totals {
            requests: self.requests.get(),
            rows: self.rows_written.get(),
            dropped: dropped.filter(|(_, rows)| *rows > 0).collect(),
            counted_by: by_source.collect(),
            mirrored: (self
                .mirrored_totals
                .lock()
                .unwrap_or_else(PoisonError::into_inner))
            .clone(),
        }
    }
}
