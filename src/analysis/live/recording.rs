//! A recording as a comparison reads it: what arrived at each replica, and how long it took.

use foldhash::HashMap;

use crate::analysis::metric::Metric;
use crate::analysis::samples::{Measured, SamplesBuilder};
use crate::analysis::stats::permutation_test::block_of;
use crate::trace::prefix::IdealCache;
use crate::trace::{Name, Row, Table};

/// The latencies that are compared. A task's time is left out, since its tools differ too.
pub const METRICS: [Metric; 4] = [Metric::Ttft, Metric::Tpot, Metric::E2e, Metric::Stall];

/// A value for each of `METRICS`, in milliseconds. It is NaN where there is none.
#[derive(Clone, Copy)]
pub struct Latencies(pub [f32; 4]);

impl Latencies {
    pub const NONE: Self = Self([f32::NAN; 4]);

    pub fn of(&self, metric: Metric) -> Option<f64> {
        let ms = self.0[METRICS.iter().position(|own| *own == metric)?];
        (!ms.is_nan()).then_some(ms.into())
    }
}

#[derive(Clone, Copy)]
pub struct Request {
    pub arrival_ms: f64,
    pub prompt_tokens: f32,
    /// The tokens at the start of the prompt that its replica had seen before.
    pub reused_tokens: f32,
    /// The tokens of one of its sequences.
    pub output_tokens: f32,
    pub has_counts: bool,
    /// It was served. If it lacks its counts, it has those of its replica's mean request.
    pub is_work: bool,
    pub measured: Latencies,
    /// The index of its category. `None` for a request that is not compared, and only adds load.
    pub category: Option<u32>,
    /// Which twentieth of its side's requests it is in.
    pub block: u8,
}

/// The requests that shared one server, in order of arrival. Where no replica is named, each model
/// is taken to have one server.
pub struct Replica {
    /// The model of its first request.
    pub model: Option<Name>,
    pub is_named: bool,
    pub requests: Vec<Request>,
}

impl Replica {
    /// A request without its counts has still slowed the others.
    fn fill_in_counts(&mut self) {
        let counted = || self.requests.iter().filter(|request| request.has_counts);
        let mean = |tokens: fn(&Request) -> f32| {
            let sum: f64 = counted().map(|own| f64::from(tokens(own))).sum();
            (sum / counted().count().max(1) as f64) as f32
        };
        let (prompt, output) = (mean(|own| own.prompt_tokens), mean(|own| own.output_tokens));
        let reused_share = mean(|own| own.reused_tokens) / prompt.max(1.0);
        for request in &mut self.requests {
            if request.has_counts || !request.is_work {
                continue;
            }
            if request.prompt_tokens == 0.0 {
                request.prompt_tokens = prompt;
                request.reused_tokens = prompt * reused_share;
            }
            if request.output_tokens == 0.0 {
                request.output_tokens = output;
            }
        }
    }
}

pub struct Recording {
    pub measured: Measured,
    pub replicas: Vec<Replica>,
    /// Whether shared prefixes were seen in the prompts, and not only in the server's own counts.
    pub has_prompts: bool,
    /// Whether the requests' options are known.
    pub has_bodies: bool,
    /// The share of the traffic that was recorded.
    pub sample_share: f64,
    /// In an input that is split by replica, the failures that name none.
    pub failures_without_replica: usize,
}

impl Recording {
    #[cfg(test)]
    pub fn of(rows: &[Row]) -> Self {
        let mut builder = RecordingBuilder::default();
        rows.iter().for_each(|row| builder.push(row));
        builder.finish(&Table::<()>::default())
    }

    pub fn tells_reuse(&self) -> bool {
        self.has_prompts || self.measured.cached_share().is_some()
    }

    pub fn requests(&self) -> impl Iterator<Item = &Request> + Clone {
        self.replicas.iter().flat_map(|replica| &replica.requests)
    }
}

#[derive(Default)]
pub struct RecordingBuilder {
    samples: SamplesBuilder,
    replicas: Vec<(Replica, IdealCache)>,
    /// The index of each replica, by its name or else by its model.
    indexes: HashMap<(Option<Name>, Option<Name>), u32>,
    /// For each sample, the indexes of its replica and of its request there.
    places: Vec<(u32, u32)>,
    has_prompts: bool,
    has_bodies: bool,
    sample_share: Option<f64>,
    pub failures_without_replica: usize,
}

impl RecordingBuilder {
    /// Adds a request that is compared. Rows come in order of arrival.
    pub fn push(&mut self, row: &Row) {
        self.samples.push(row);
        self.has_prompts |= !row.shape.prefix_hashes.is_empty();
        self.has_bodies |= !row.shape.parts.is_empty();
        self.sample_share = row.sample_share;
        let place = self.add_to_replica(row);
        self.places.push(place);
    }

    /// Adds a request that is not compared, but may have slowed those that are.
    pub fn push_load(&mut self, row: &Row) {
        self.add_to_replica(row);
    }

    fn add_to_replica(&mut self, row: &Row) -> (u32, u32) {
        let key = match &row.served.replica {
            Some(replica) => (Some(replica.clone()), None),
            None => (None, row.shape.model.clone()),
        };
        let index = *self.indexes.entry(key).or_insert_with(|| {
            let replica = Replica {
                model: row.shape.model.clone(),
                is_named: row.served.replica.is_some(),
                requests: Vec::new(),
            };
            self.replicas.push((replica, IdealCache::default()));
            self.replicas.len() as u32 - 1
        });
        let (replica, cache) = &mut self.replicas[index as usize];
        let seen_before = if row.shape.prefix_hashes.is_empty() {
            0
        } else {
            cache.serve(row)
        };
        // A server's cache also holds what came before the recording began.
        let reused = seen_before.max(row.possible_cached_tokens().unwrap_or(0));
        let (input, output) = (row.served.input_tokens, row.served.output_tokens);
        let was_refused = row.is_never_sent();
        replica.requests.push(Request {
            arrival_ms: row.arrival.0 as f64 / 1e3,
            prompt_tokens: input.unwrap_or(0) as f32,
            reused_tokens: reused.min(input.unwrap_or(0)) as f32,
            output_tokens: output.unwrap_or(0) as f32 / row.served_sequences() as f32,
            has_counts: input.is_some()
                && (output.is_some() || !row.shape.api.generates())
                && !was_refused,
            is_work: !was_refused,
            measured: Latencies::NONE,
            category: None,
            block: 0,
        });
        (index, replica.requests.len() as u32 - 1)
    }

    pub fn finish<R>(self, source: &Table<R>) -> Recording {
        let measured = source.with_rows(self.samples.finish());
        let mut replicas = Vec::from_iter(self.replicas.into_iter().map(|(replica, _)| replica));
        let samples = measured.rows.stored().iter().zip(&self.places);
        for (number, (stored, &(replica, index))) in samples.enumerate() {
            let sample = measured.rows.read(stored);
            let request = &mut replicas[replica as usize].requests[index as usize];
            request.block = block_of(number, self.places.len()) as u8;
            if !sample.warmup {
                request.category = Some(stored.category);
                let value = |metric: Metric| metric.of(&sample).map_or(f32::NAN, |ms| ms as f32);
                request.measured = Latencies(METRICS.map(value));
            }
        }
        let is_compared = |request: &Request| request.category.is_some();
        replicas.retain(|replica| replica.requests.iter().any(is_compared));
        replicas.iter_mut().for_each(Replica::fill_in_counts);
        Recording {
            failures_without_replica: self.failures_without_replica,
            measured,
            replicas,
            has_prompts: self.has_prompts,
            has_bodies: self.has_bodies,
            sample_share: self.sample_share.unwrap_or(1.0),
        }
    }
}
