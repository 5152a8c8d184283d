//! A table reduced, in one pass, to what exact statistics need. Lists are gone: gaps are counted by
//! value, and prefix hashes have given their reuse.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::policy::AT_ONCE_US;
use super::sample::{Category, Sample, Stored};
use super::stats::counted::Counted;
use super::tasks::{Tasks, TasksBuilder};
use crate::spill::SpillVec;
use crate::trace::classes::ModelSplit;
use crate::trace::prefix::IdealCache;
use crate::trace::{CountSource, GAP_SAMPLE_ROWS, Missing, Name, Row, Table};
use crate::units::share;

/// A table as the analysis reads it.
pub type Measured = Table<Samples>;

/// How a stream among the first rows was cut into chunks.
#[derive(Clone)]
pub struct Chunks {
    pub gaps: usize,
    /// The gaps between chunks that came at once.
    pub tiny_gaps: usize,
    pub longest_wait_us: Option<i64>,
    pub tokens: u32,
    pub has_first_chunk_tokens: bool,
    pub steps: Option<u32>,
}

#[derive(Default)]
pub struct Samples {
    /// In order of arrival.
    stored: SpillVec<Stored>,
    /// Each with its number of rows.
    categories: Vec<(Category, usize)>,
    /// Of the requests that succeeded after the warm-up, by class.
    pub gaps_us: BTreeMap<Name, Counted>,
    pub first_streams: Vec<Chunks>,
    /// The share of prompt tokens that a cache which forgets nothing would hold; `None` without
    /// hashes.
    pub ideal_reuse: Option<f64>,
    pub tasks: Tasks,
    pub missing: Missing,
    /// The replicas that the rows name, with the requests of each.
    pub replicas: BTreeMap<Name, usize>,
    /// When any stream last showed output.
    pub last_output_us: i64,
}

impl Clone for Samples {
    fn clone(&self) -> Self {
        self.with_steps(|_| None)
    }
}

impl Samples {
    pub fn len(&self) -> usize {
        self.stored.len()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Sample<'_>> + Clone {
        self.stored.iter().map(|stored| self.read(stored))
    }

    pub fn first(&self) -> Option<Sample<'_>> {
        self.stored.first().map(|stored| self.read(stored))
    }

    pub fn last(&self) -> Option<Sample<'_>> {
        self.stored.last().map(|stored| self.read(stored))
    }

    pub(super) fn stored(&self) -> &SpillVec<Stored> {
        &self.stored
    }

    #[inline(always)]
    pub(super) fn read(&self, stored: Stored) -> Sample<'_> {
        stored.with(&self.categories[stored.category as usize].0)
    }

    /// A copy in which some replies take other steps. `change` gives a reply's steps, and the time
    /// that they add.
    pub(super) fn with_steps(&self, mut change: impl FnMut(&Sample) -> Option<(u32, i64)>) -> Self {
        let changed = |stored: Stored| match change(&self.read(stored)) {
            Some((steps, added_us)) => stored.with_steps(steps, added_us),
            None => stored,
        };
        let mut stored: SpillVec<Stored> = self.stored.iter().map(changed).collect();
        Self {
            tasks: self.tasks.with_added_time(&mut stored, &self.categories),
            stored,
            categories: self.categories.clone(),
            gaps_us: self.gaps_us.clone(),
            first_streams: self.first_streams.clone(),
            replicas: self.replicas.clone(),
            ..*self
        }
    }

    /// Each with its number of rows. What these can tell needs no pass over the rows.
    pub fn categories(&self) -> impl Iterator<Item = (&Category, usize)> + Clone {
        self.categories
            .iter()
            .map(|(category, rows)| (category, *rows))
    }

    pub fn count(&self, holds: impl Fn(&Category) -> bool) -> usize {
        self.categories()
            .filter(|(category, _)| holds(category))
            .map(|(_, rows)| rows)
            .sum()
    }

    pub fn any(&self, holds: impl Fn(&Category) -> bool) -> bool {
        self.count(holds) > 0
    }

    /// For each class that has rows `among`: how many of those `hold`, and how many there are.
    pub fn count_by_class(
        &self,
        among: impl Fn(&Category) -> bool,
        hold: impl Fn(&Category) -> bool,
    ) -> BTreeMap<Name, (usize, usize)> {
        let mut classes: BTreeMap<Name, (usize, usize)> = BTreeMap::new();
        for (category, rows) in self.categories().filter(|(category, _)| among(category)) {
            let (holding, all) = classes.entry(category.class.clone()).or_default();
            *holding += if hold(category) { rows } else { 0 };
            *all += rows;
        }
        classes
    }
}

/// Gathers something for each class that occurs among `samples`.
pub fn by_class<'a, T: Default>(
    samples: impl Iterator<Item = Sample<'a>>,
    mut add: impl FnMut(&mut T, &Sample),
) -> BTreeMap<Name, T> {
    let mut classes: HashMap<&Name, T> = HashMap::default();
    samples.for_each(|sample| add(classes.entry(&sample.category.class).or_default(), &sample));
    classes
        .into_iter()
        .map(|(class, gathered)| (class.clone(), gathered))
        .collect()
}

/// Cached tokens as a share of their prompts' tokens.
#[derive(Clone, Copy, Default)]
pub struct CachedShare {
    cached: u64,
    input: u64,
}

impl CachedShare {
    /// `cached` is the count of the row that is summed: the reported one, or the expected.
    pub fn add(&mut self, row: &Sample, cached: Option<u32>) {
        if row.has_cache_count()
            && let (Some(cached), Some(input)) = (cached, row.input_tokens)
        {
            self.cached += u64::from(cached);
            self.input += u64::from(input);
        }
    }

    pub fn share(self) -> Option<f64> {
        (self.input > 0).then(|| share(self.cached, self.input))
    }
}

/// The output tokens of the replies whose steps are known, over those steps.
#[derive(Clone, Copy, Default)]
pub struct TokensPerStep {
    tokens: u64,
    steps: u64,
}

impl TokensPerStep {
    pub fn add(&mut self, row: &Sample) {
        if row.succeeded {
            self.add_counts(row.output_tokens, row.steps);
        }
    }

    pub fn add_counts(&mut self, tokens: Option<u32>, steps: Option<u32>) {
        if let (Some(tokens), Some(steps)) = (tokens, steps) {
            self.tokens += u64::from(tokens);
            self.steps += u64::from(steps);
        }
    }

    pub fn mean(self) -> Option<f64> {
        (self.steps > 0).then(|| share(self.tokens, self.steps))
    }
}

#[derive(Default)]
pub struct SamplesBuilder {
    samples: Samples,
    numbers: HashMap<Category, u32>,
    /// By class and model.
    gaps_us: HashMap<(Name, Option<Name>), HashMap<u32, u64>>,
    cache: IdealCache,
    tasks: TasksBuilder,
    /// The lowest cached count in each category, by its number.
    least_cached: Vec<Option<u32>>,
    has_hashes: bool,
    reused_tokens: u64,
    asked_tokens: u64,
}

impl SamplesBuilder {
    /// Rows come in order of arrival.
    pub fn push(&mut self, row: &Row) {
        let categories = &mut self.samples.categories;
        let number = *self
            .numbers
            .entry(Category::of(row))
            .or_insert_with_key(|category| {
                categories.push((category.clone(), 0));
                categories.len() as u32 - 1
            });
        categories[number as usize].1 += 1;
        let served = &row.served;
        self.least_cached.resize(categories.len(), None);
        let least = &mut self.least_cached[number as usize];
        *least = least.iter().copied().chain(served.cached_tokens).min();
        if self.samples.len() < GAP_SAMPLE_ROWS && row.succeeded() && served.ttft_us.is_some() {
            self.samples.first_streams.push(Chunks {
                gaps: served.gaps_us.len(),
                tiny_gaps: served
                    .gaps_us
                    .iter()
                    .filter(|gap| **gap < AT_ONCE_US)
                    .count(),
                longest_wait_us: served.max_gap_us.max(served.ttft_us),
                tokens: served.output_tokens.unwrap_or(0) / row.served_sequences(),
                has_first_chunk_tokens: served.first_chunk_tokens.is_some(),
                steps: served.steps,
            });
        }
        if !served.gaps_us.is_empty() && row.succeeded() && !row.run.warmup {
            let counts = self
                .gaps_us
                .entry((row.class.clone(), row.shape.model.clone()))
                .or_default();
            served
                .gaps_us
                .iter()
                .for_each(|gap| *counts.entry(*gap).or_default() += 1);
        }
        if !row.shape.prefix_hashes.is_empty() {
            self.has_hashes = true;
            self.reused_tokens += u64::from(self.cache.serve(row));
        }
        self.asked_tokens += u64::from(row.asked_input().unwrap_or(0));
        self.samples.missing.add(row.missing);
        if let Some(replica) = &served.replica {
            *self.samples.replicas.entry(replica.clone()).or_default() += 1;
        }
        if let Some(us) = served.last_output_us.or(served.ttft_us) {
            self.samples.last_output_us = self.samples.last_output_us.max(row.arrival.0 + us);
        }
        let task = self.tasks.push(row, self.samples.len(), number);
        self.samples.stored.push(Stored::of(row, number, task));
    }

    /// Marks the categories whose server leaves out a cached count of zero. Ignoring their requests
    /// without a count would ignore every miss, and overstate the cached share.
    fn find_omitted_zeros(&mut self) {
        let server = |category: &Category| (category.model.clone(), category.api, category.stream);
        let mut least_of_server: HashMap<_, u32> = HashMap::default();
        for ((category, _), least) in self.samples.categories.iter().zip(&self.least_cached) {
            let Some(least) = *least else { continue };
            least_of_server
                .entry(server(category))
                .and_modify(|known| *known = least.min(*known))
                .or_insert(least);
        }
        for (category, _) in &mut self.samples.categories {
            category.omits_zero_cache_count = category.input_source == Some(CountSource::Usage)
                && least_of_server
                    .get(&server(category))
                    .is_some_and(|least| *least > 0);
        }
    }

    /// Gives each model of a class that has several a class of its own.
    fn split_by_model(&mut self) {
        let mut split = ModelSplit::default();
        for (category, _) in &self.samples.categories {
            split.add(&category.class, category.model.as_ref());
        }
        for (category, _) in &mut self.samples.categories {
            category.class = split.class_of(&category.class, category.model.as_ref());
        }
        let mut gaps_us: HashMap<Name, HashMap<u32, u64>> = HashMap::default();
        for ((class, model), of_model) in self.gaps_us.drain() {
            let counts = gaps_us
                .entry(split.class_of(&class, model.as_ref()))
                .or_default();
            of_model
                .into_iter()
                .for_each(|(gap, number)| *counts.entry(gap).or_default() += number);
        }
        self.samples.gaps_us = gaps_us
            .into_iter()
            .map(|(class, counts)| (class, counts.into_iter().collect()))
            .collect();
    }

    pub fn finish(mut self) -> Samples {
        self.find_omitted_zeros();
        self.split_by_model();
        Samples {
            tasks: self
                .tasks
                .finish(&mut self.samples.stored, &self.samples.categories),
            ideal_reuse: self
                .has_hashes
                .then(|| share(self.reused_tokens, self.asked_tokens)),
            ..self.samples
        }
    }
}

impl Measured {
    pub fn of(table: &Table) -> Self {
        let mut builder = SamplesBuilder::default();
        table.rows.iter().for_each(|row| builder.push(&row));
        table.with_rows(builder.finish())
    }

    /// The cached share of the prompt tokens after the warm-up.
    pub fn cached_share(&self) -> Option<f64> {
        let mut cached = CachedShare::default();
        self.rows
            .iter()
            .filter(|row| !row.warmup)
            .for_each(|row| cached.add(&row, row.cached_tokens));
        cached.share()
    }

    /// Only a replay measures its own lag, so that column tells a run from a recording.
    pub fn is_run(&self) -> bool {
        self.rows.any(|row| row.has_lag)
    }

    /// A log, or a table that has lost its columns, says nothing about its streams by lacking a
    /// first token.
    pub fn shows_its_streams(&self) -> bool {
        self.is_run()
            || self
                .rows
                .first_streams
                .iter()
                .any(|stream| stream.has_first_chunk_tokens || stream.gaps > 0)
    }

    /// How a run was sampled and timed; see `REPLAY_VERSION`.
    pub fn replay_version(&self) -> u16 {
        self.rows
            .first()
            .and_then(|row| row.replay_version)
            .unwrap_or(1)
    }
}
