//! What one table holds and, where it was served, how it went. Latencies here are those of the
//! requests that succeeded, with the failures counted beside them; warm-up rows count for nothing.

use std::collections::BTreeMap;

use serde::Serialize;

use super::audit::Audit;
use super::class::{ClassSummary, summarise};
use super::profile::Profile;
use super::server_metrics::ServerMetrics;
use super::tasks::FollowUps;
use super::throughput::served_seconds;
use crate::analysis::metric::Metric;
use crate::analysis::samples::Measured;
use crate::analysis::verdict::Side;
use crate::keyword::keywords;
use crate::trace::{Manifest, Name, window};
use crate::units;

keywords! {
    TableKind, "kind" {
        Run = "run",
        Prediction = "prediction",
        /// Its requests were served, but not by a replay.
        Recording = "recording",
        Trace = "trace",
    }
}

impl TableKind {
    fn of(table: &Measured, served_seconds: Option<f64>) -> Self {
        if table.rows.any(|row| row.predicted) {
            Self::Prediction
        } else if table.is_run() {
            Self::Run
        } else if served_seconds.is_some() {
            Self::Recording
        } else {
            Self::Trace
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub source: String,
    pub side: Option<Side>,
    pub kind: TableKind,
    pub checksum: String,
    pub rows: usize,
    pub warmup_rows: usize,
    pub first_arrival: String,
    /// From the first arrival to the last.
    pub duration_s: f64,
    pub mean_rate: Option<f64>,
    /// The most requests that arrived within one second.
    pub peak_rate: usize,
    /// The share of prompt tokens that a cache which forgets nothing would hold from earlier
    /// prompts.
    pub ideal_prefix_reuse: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub follow_ups: Option<FollowUps>,
    /// The models that were asked for, with the requests for each.
    pub models: BTreeMap<Name, usize>,
    /// The replicas that a log names, with the requests that each served.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub replicas: BTreeMap<Name, usize>,
    pub total: ClassSummary,
    pub classes: Vec<ClassSummary>,
    pub audit: Option<Audit>,
    /// What the server said of the run.
    pub server: Option<ServerMetrics>,
    pub manifest: Manifest,
    #[serde(flatten)]
    pub profile: Profile,
}

impl Summary {
    /// The classes, the largest first, after their total if there are several.
    pub fn with_total(&self) -> Vec<&ClassSummary> {
        let mut classes: Vec<_> = self.classes.iter().collect();
        classes.sort_by_key(|class| std::cmp::Reverse(class.requests));
        if classes.len() > 1 {
            classes.insert(0, &self.total);
        }
        classes
    }
    pub fn of(table: &Measured, side: Option<Side>) -> Self {
        let all = &table.rows;
        let seconds = served_seconds(table);
        let (mut total, mut classes) = summarise(all, seconds);
        if table.has_only_a_sample_of_gaps {
            for class in classes.iter_mut().chain([&mut total]) {
                class.latency_ms.remove(&Metric::Itl);
            }
        }
        let mut models: BTreeMap<Name, usize> = BTreeMap::new();
        for (category, rows) in all.categories() {
            if let Some(model) = &category.model {
                *models.entry(model.clone()).or_default() += rows;
            }
        }
        let first = all.first().map_or(0, |row| row.arrival.0);
        let last = all.last().map_or(0, |row| row.arrival.0);
        let duration_s = (last - first) as f64 / 1e6;

        Self {
            source: table.origin.clone(),
            side,
            kind: TableKind::of(table, seconds),
            checksum: table.checksum.clone(),
            rows: all.len(),
            warmup_rows: all.len() - total.requests,
            first_arrival: units::timestamp(first),
            duration_s,
            mean_rate: (duration_s > 0.0).then(|| all.len() as f64 / duration_s),
            peak_rate: window::peak_requests(all.iter().map(|row| row.arrival.0), 1_000_000),
            ideal_prefix_reuse: all.ideal_reuse,
            follow_ups: (all.tasks.follow_ups > 0).then_some(FollowUps {
                requests: all.tasks.follow_ups,
                linked: all.tasks.linked,
            }),
            models,
            replicas: all.replicas.clone(),
            total,
            classes,
            audit: table.is_run().then(|| Audit::of(table)),
            server: ServerMetrics::of(table),
            manifest: table.manifest.clone(),
            profile: Profile::of(all),
        }
    }
}
