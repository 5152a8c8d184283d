//! Continuous batching. Each step gives every decoding request one token and spends the rest of a
//! budget on prompts, first come first served, so a long prompt slows its neighbours as it does on
//! a real server.
//!
//! A step takes the same time to compute however many requests decode, since each one's last step
//! is known.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::ChaCha8Rng;
use rand_distr::{Distribution, Exp1, StandardNormal};

use super::cache::{Block, KvCache};
use super::costs::Batch;
use super::metrics::Metrics;
use crate::seed;
use crate::sim::{QueueOrder, Settings};
use crate::units::{from_micros, micros};

/// A request. `client` is whatever the caller needs to deliver its tokens.
#[derive(Clone, Default)]
pub struct Job<C> {
    pub client: C,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    /// The output tokens that come from accepted drafts, and so take no step. The engine counts
    /// them all with the first token, which overstates a context by at most these.
    pub accepted_tokens: u32,
    /// The blocks of the prompt, and then those that the reply completes.
    pub blocks: Arc<[Block]>,
    pub priority: i32,
    /// The tokens of its prompt that the server had cached before the model's first request.
    pub cached_before: u32,
    /// Another replica has read its prompt, and has sent the result along.
    pub is_prefilled: bool,
}

impl<C> Job<C> {
    pub fn prompt_blocks(&self) -> &[Block] {
        &self.blocks[..self
            .blocks
            .partition_point(|block| block.end <= self.prompt_tokens)]
    }
}

/// Dynamo's router counts a hit in the host's memory as this share of one on the GPU.
const HOST_HIT_WEIGHT: f64 = 0.75;

/// How many of a reply's tokens come from drafts, at so many tokens a step.
pub fn accepted_tokens(output_tokens: u32, tokens_per_step: f64) -> u32 {
    // The first token is the prefill's, and at least one step follows it.
    let steps = (f64::from(output_tokens) / tokens_per_step)
        .round()
        .max(2.0);
    output_tokens.saturating_sub(steps as u32)
}

/// A job, and what it has been served so far.
pub struct Served<C> {
    pub job: Job<C>,
    pub cached_tokens: u32,
    pub generated: u32,
    pub first_token_us: Option<i64>,
    pub longest_gap_us: i64,
    last_token_us: i64,
    /// While the job decodes, the step at which `generated` was last brought up to date.
    since_step: u64,
    /// It has waited through all of each gap after this step.
    whole_gaps_after_step: u64,
    unread_tokens: u32,
    blocks_in_use: usize,
    /// The tokens of the job's context that are in the blocks that it uses.
    tokens_in_blocks: u32,
    admission: u64,
}

impl<C> Served<C> {
    fn context_tokens(&self) -> u32 {
        self.job.prompt_tokens + self.generated
    }

    fn unshared_tokens(&self) -> u64 {
        self.context_tokens()
            .saturating_sub(self.tokens_in_blocks)
            .into()
    }
}

pub enum Event<'a, C> {
    /// The job's prompt is read, which gives it a token. Each later step gives it another.
    Prefilled(&'a Served<C>),
    Finished(Served<C>),
}

pub struct Engine<C> {
    settings: Settings,
    rng: ChaCha8Rng,
    waiting: VecDeque<Served<C>>,
    prefilling: VecDeque<Served<C>>,
    /// The jobs that decode, ordered by the step in which each ends.
    decoding: BTreeMap<(u64, u64), Served<C>>,
    /// Whether the current step decodes.
    decodes: bool,
    /// The time of the steps that have only prefilled since one decoded, and the jobs that they
    /// have added to `decoding`.
    held_up_us: i64,
    joined: Vec<(u64, u64)>,
    cache: KvCache,
    host_cache: KvCache,
    /// The tokens of the running requests that are in no block.
    unshared_tokens: u64,
    /// The prompt tokens that are still to be read, including those of the waiting requests.
    unread_tokens: u64,
    waiting_tokens: u64,
    decoding_tokens: u64,
    /// The steps that have decoded.
    steps: u64,
    admissions: u64,
    /// Each step that was longer than all later ones, with its length.
    longest_steps: Vec<(u64, i64)>,
    step_length_us: i64,
    step_ends_us: i64,
    next_stall: Option<Duration>,
    counted: Metrics,
    /// The work of the step that was begun last.
    batch: Batch,
}

impl<C> Engine<C> {
    pub fn new(settings: Settings) -> Self {
        Self {
            rng: seed::rng(settings.seed),
            waiting: VecDeque::new(),
            prefilling: VecDeque::new(),
            decoding: BTreeMap::new(),
            decodes: true,
            held_up_us: 0,
            joined: Vec::new(),
            cache: KvCache::default(),
            host_cache: KvCache::default(),
            unshared_tokens: 0,
            unread_tokens: 0,
            waiting_tokens: 0,
            decoding_tokens: 0,
            steps: 0,
            admissions: 0,
            longest_steps: Vec::new(),
            step_length_us: 0,
            step_ends_us: 0,
            next_stall: None,
            counted: Metrics::default(),
            batch: Batch::default(),
            settings,
        }
    }

    fn running(&self) -> usize {
        self.prefilling.len() + self.decoding.len()
    }

    /// The requests that run, and the tokens that they hold.
    pub fn load(&self) -> [u32; 2] {
        [
            self.running() as u32,
            self.tokens_in_use().min(u32::MAX.into()) as u32,
        ]
    }

    fn open_requests(&self) -> usize {
        self.running() + self.waiting.len()
    }

    pub fn metrics(&self) -> Metrics {
        Metrics {
            running: self.running(),
            waiting: self.waiting.len(),
            ..self.counted
        }
    }

    pub fn forget_prefixes(&mut self) {
        self.cache.shrink_to(0);
        self.host_cache.shrink_to(0);
    }

    /// What a router that knows the cache weighs: the tokens to prefill and the tokens in use.
    pub fn routing_load(&self) -> u64 {
        self.unread_tokens + self.tokens_in_use() + self.waiting_tokens
    }

    /// What a job would add to `routing_load`.
    pub fn routing_load_of(&self, job: &Job<C>) -> u64 {
        // A decode replica is chosen by its load alone.
        if job.is_prefilled {
            return job.prompt_tokens.into();
        }
        let blocks = self.prompt_blocks(job);
        let held = self.cache.held(blocks);
        let in_host = self
            .host_cache
            .held(blocks)
            .tokens
            .saturating_sub(held.tokens);
        let new = |held: u32| u64::from(job.prompt_tokens.saturating_sub(held));
        new(held.tokens + (HOST_HIT_WEIGHT * f64::from(in_host)) as u32) + new(held.in_use)
    }

    pub fn tokens_in_use(&self) -> u64 {
        self.cache.used_tokens + self.unshared_tokens
    }

    fn prompt_blocks<'a>(&self, job: &'a Job<C>) -> &'a [Block] {
        if self.settings.cache_tokens > 0 {
            job.prompt_blocks()
        } else {
            &[]
        }
    }

    /// A job waits behind those whose place is lower or the same.
    fn place_in_queue(&self, job: &Job<C>) -> i64 {
        match self.settings.queue_order {
            QueueOrder::Arrival => 0,
            QueueOrder::LowerFirst => job.priority.into(),
            QueueOrder::HigherFirst => -i64::from(job.priority),
        }
    }

    /// Queues a job, or gives it back if the queue is full.
    pub fn submit(&mut self, job: Job<C>) -> Result<(), Job<C>> {
        if self.open_requests() >= self.settings.slots.saturating_add(self.settings.max_queue) {
            return Err(job);
        }
        let unread_tokens = job
            .prompt_tokens
            .saturating_sub(self.cache.held(self.prompt_blocks(&job)).tokens);
        self.unread_tokens += u64::from(unread_tokens);
        self.waiting_tokens += u64::from(unread_tokens);
        let place = self.place_in_queue(&job);
        let index =
            (self.waiting).partition_point(|other| self.place_in_queue(&other.job) <= place);
        self.waiting.insert(
            index,
            Served {
                job,
                cached_tokens: 0,
                generated: 0,
                first_token_us: None,
                longest_gap_us: 0,
                last_token_us: 0,
                since_step: 0,
                whole_gaps_after_step: 0,
                unread_tokens,
                blocks_in_use: 0,
                tokens_in_blocks: 0,
                admission: 0,
            },
        );
        Ok(())
    }

    /// Queues a request with several choices or prompts. Each further sequence takes a slot in the
    /// batch with `further` as its client, and has no prompt to read. The further sequences go
    /// first, so that `job` ends last.
    pub fn submit_sequences(
        &mut self,
        job: Job<C>,
        sequences: u32,
        further: C,
    ) -> Result<(), Job<C>>
    where
        C: Clone,
    {
        const MOST_SEQUENCES: u32 = 1024;
        for _ in 1..sequences.min(MOST_SEQUENCES) {
            let sequence = Job {
                client: further.clone(),
                prompt_tokens: 1,
                output_tokens: job.output_tokens,
                accepted_tokens: job.accepted_tokens,
                blocks: Default::default(),
                priority: job.priority,
                cached_before: 0,
                is_prefilled: job.is_prefilled,
            };
            if self.submit(sequence).is_err() {
                return Err(job);
            }
        }
        self.submit(job)
    }

    /// Takes out the requests whose clients have left.
    pub fn cancel(&mut self, has_left: impl Fn(&C) -> bool) -> Vec<Served<C>> {
        let decoding: Vec<_> = self
            .decoding
            .extract_if(.., |_, served| has_left(&served.job.client))
            .collect();
        let mut left: Vec<_> = decoding
            .into_iter()
            .map(|(_, served)| self.stop_decoding(served))
            .collect();
        while let Some(index) = self
            .prefilling
            .iter()
            .position(|served| has_left(&served.job.client))
        {
            left.extend(self.prefilling.remove(index));
        }
        for served in &mut left {
            self.release(served);
        }
        while let Some(index) = self
            .waiting
            .iter()
            .rposition(|served| has_left(&served.job.client))
        {
            self.waiting_tokens -= u64::from(self.waiting[index].unread_tokens);
            left.extend(self.waiting.remove(index));
        }
        self.unread_tokens -= left
            .iter()
            .map(|served| u64::from(served.unread_tokens))
            .sum::<u64>();
        left
    }

    /// The requests to which the current step gives a token, except those whose prompts it
    /// finishes.
    pub fn decoding(&self) -> impl Iterator<Item = &Served<C>> {
        self.decoding.values().filter(|_| self.decodes)
    }

    /// Starts a step, and says when it ends; `None` if there is nothing to do.
    pub fn begin_step(&mut self, now_us: i64) -> Option<i64> {
        let was_preempted = self.make_room_to_decode();
        self.batch = Batch {
            context_tokens: self.decoding_tokens,
            ..Batch::default()
        };
        let mut budget = self.settings.batch_tokens;
        if !self.settings.prefills_first {
            budget = budget.saturating_sub(self.decoding.len() as u32).max(1);
        }
        let mut index = 0;
        while budget > 0 && (index < self.prefilling.len() || !was_preempted && self.admit()) {
            let served = &mut self.prefilling[index];
            let read = served.unread_tokens.min(budget);
            let before = served.context_tokens() - served.unread_tokens;
            if served.job.is_prefilled && served.generated == 0 {
                self.batch.context_tokens += u64::from(before);
            } else {
                self.batch.prefill_tokens += read;
                self.batch.prefill_attention +=
                    f64::from(read) * (f64::from(before) + f64::from(read) / 2.0);
            }
            served.unread_tokens -= read;
            self.unread_tokens -= u64::from(read);
            budget -= read;
            index += 1;
        }
        self.batch.requests = self.running() as u32;
        self.decodes = !self.settings.prefills_first || self.batch.prefill_tokens == 0;
        if !self.decodes {
            (self.batch.requests, self.batch.context_tokens) = (index as u32, 0);
        }
        if self.batch.requests == 0 {
            return None;
        }

        let Settings {
            cache_tokens,
            kv_tokens,
            ..
        } = self.settings;
        self.cache.shrink_to(kv_tokens.map_or(cache_tokens, |all| {
            all.saturating_sub(self.unshared_tokens).min(cache_tokens)
        }));

        self.step_length_us = self.step_us(now_us);
        self.step_ends_us = now_us + self.step_length_us;
        Some(self.step_ends_us)
    }

    /// Makes the current step last until another rank's is over.
    pub fn extend_step(&mut self, end_us: i64) {
        self.step_length_us += end_us - self.step_ends_us;
        self.step_ends_us = end_us;
    }

    fn step_us(&mut self, now_us: i64) -> i64 {
        let Settings {
            noise,
            speed,
            ref faults,
            ref costs,
            ..
        } = self.settings;
        let [decode_ms, prefill_ms] = costs.of_step_ms(&self.batch);
        let mut seconds =
            (decode_ms * faults.decode_factor + prefill_ms * faults.prefill_factor) / (1e3 * speed);
        if let Some((from, length, factor)) = faults.slowdown {
            seconds *= if (from..from + length).contains(&from_micros(now_us)) {
                factor
            } else {
                1.0
            };
        }
        seconds *= 1.0
            + costs.wander
                * (2.0 * seed::fraction(seed::mix(self.settings.seed, now_us as u64 >> 20)) - 1.0);
        if noise > 0.0 {
            let deviation: f64 = StandardNormal.sample(&mut self.rng);
            seconds *= (noise * deviation).exp();
        }
        self.counted.queue_seconds += seconds * self.waiting.len() as f64;
        self.counted.prefill_seconds += seconds * self.prefilling.len() as f64;
        (seconds.min(86_400.0) * 1e6 + 0.5) as i64 + self.stall_us(now_us)
    }

    fn stall_us(&mut self, now_us: i64) -> i64 {
        let Some((every, length)) = self.settings.faults.stalls else {
            return 0;
        };
        let now = from_micros(now_us);
        let is_due = self.next_stall.is_some_and(|at| at <= now);
        if is_due || self.next_stall.is_none() {
            self.next_stall = Some(now + every.mul_f64(Exp1.sample(&mut self.rng)));
        }
        if is_due { micros(length) } else { 0 }
    }

    /// A request that is alone always has room, so that none waits for ever.
    fn has_room_for(&self, tokens: u64) -> bool {
        self.settings
            .kv_tokens
            .is_none_or(|all| self.tokens_in_use() + self.decoding.len() as u64 + tokens <= all)
    }

    fn admit(&mut self) -> bool {
        if self.running() >= self.settings.slots {
            return false;
        }
        let Some(next) = self.waiting.front() else {
            return false;
        };
        let blocks = self.prompt_blocks(&next.job);
        let held = self.cache.held(blocks);
        if self.running() > 0
            && !self.has_room_for(next.context_tokens().saturating_sub(held.in_use).into())
        {
            return false;
        }
        let blocks_in_use = blocks.len();
        let in_host = self.host_cache.held(blocks).tokens;
        self.batch.loaded_tokens += in_host.saturating_sub(held.tokens);
        let mut served = self.waiting.pop_front().expect("it was looked at");
        // The last token is always computed, since the first output comes from it.
        let block_tokens = self.settings.block_tokens;
        let known = if served.job.is_prefilled && served.generated == 0 {
            u32::MAX
        } else {
            (held.tokens.max(in_host) / block_tokens * block_tokens).max(served.job.cached_before)
        };
        let cached_tokens = known.min(served.job.prompt_tokens.saturating_sub(1));
        served.tokens_in_blocks = self
            .cache
            .acquire(&served.job.blocks[..blocks_in_use], 0)
            .min(served.job.prompt_tokens);
        served.blocks_in_use = blocks_in_use;
        self.waiting_tokens -= u64::from(served.unread_tokens);
        self.unread_tokens -= u64::from(served.unread_tokens);
        served.unread_tokens = served.context_tokens() - cached_tokens;
        self.unread_tokens += u64::from(served.unread_tokens);
        self.unshared_tokens += served.unshared_tokens();
        self.admissions += 1;
        served.admission = self.admissions;
        if served.generated == 0 {
            served.cached_tokens = cached_tokens;
            self.counted.prompt_tokens += u64::from(served.job.prompt_tokens);
            self.counted.cached_tokens += u64::from(cached_tokens);
        }
        self.prefilling.push_back(served);
        true
    }

    /// While the cache is full, the latest request goes back to the head of the queue, and is
    /// computed again later.
    fn make_room_to_decode(&mut self) -> bool {
        let running = self.running();
        while self.running() > 1 && !self.has_room_for(0) {
            let mut latest = self.prefilling.pop_back().unwrap_or_else(|| {
                let key = *self
                    .decoding
                    .keys()
                    .max_by_key(|(_, admission)| *admission)
                    .expect("two are running");
                let served = self.decoding.remove(&key).expect("it was found");
                self.stop_decoding(served)
            });
            self.release(&mut latest);
            self.waiting_tokens += u64::from(latest.unread_tokens);
            self.counted.preemptions += 1;
            self.waiting.push_front(latest);
        }
        self.running() < running
    }

    /// Brings a request that leaves `decoding` up to date.
    fn stop_decoding(&mut self, mut served: Served<C>) -> Served<C> {
        served.generated += (self.steps - served.since_step) as u32;
        let since = self
            .longest_steps
            .partition_point(|(step, _)| *step <= served.whole_gaps_after_step);
        served.longest_gap_us = served
            .longest_gap_us
            .max(self.longest_steps.get(since).map_or(0, |(_, us)| *us));
        served.last_token_us = self.step_ends_us;
        self.decoding_tokens -= u64::from(served.context_tokens());
        served
    }

    /// Frees a job's blocks. All of its context stays in the cache until it is evicted, even the
    /// part that no later request can share.
    fn release(&mut self, served: &mut Served<C>) {
        self.unshared_tokens -= served.unshared_tokens();
        if self.settings.cache_tokens == 0 {
            return;
        }
        let context = served.context_tokens();
        let blocks = &served.job.blocks;
        let (in_use, of_reply) = blocks[..blocks.partition_point(|block| block.end <= context)]
            .split_at(served.blocks_in_use);
        let rest = self.settings.kv_tokens.map(|_| Block {
            hash: seed::mix(served.admission, 0),
            end: context,
        });
        let end = self.cache.acquire(of_reply, served.tokens_in_blocks);
        self.cache.acquire(rest.as_slice(), end);
        let all = in_use.iter().chain(of_reply).copied().chain(rest);
        self.cache.release(all.clone());
        if self.settings.host_cache_tokens > 0 {
            (self.host_cache).remember(&Vec::from_iter(all), self.settings.host_cache_tokens);
        }
    }

    /// Gives each decoding job a token.
    fn decode(&mut self) {
        self.steps += 1;
        let gap_us = std::mem::take(&mut self.held_up_us) + self.step_length_us;
        while (self
            .longest_steps
            .pop_if(|(_, earlier_us)| *earlier_us <= gap_us))
        .is_some()
        {}
        self.longest_steps.push((self.steps, gap_us));
        for key in self.joined.drain(..) {
            if let Some(served) = self.decoding.get_mut(&key) {
                let gap_us = self.step_ends_us - served.last_token_us;
                served.longest_gap_us = served.longest_gap_us.max(gap_us);
            }
        }
        let decoded = self.decoding.len() as u64;
        self.decoding_tokens += decoded;
        self.unshared_tokens += decoded;
        self.counted.output_tokens += decoded;
    }

    pub fn end_step(&mut self, mut on_event: impl FnMut(Event<C>)) {
        if self.decodes {
            self.decode();
        } else {
            self.held_up_us += self.step_length_us;
        }
        while let Some(mut served) = self
            .prefilling
            .pop_front_if(|served| served.unread_tokens == 0)
        {
            if served.first_token_us.is_some() {
                served.longest_gap_us = served
                    .longest_gap_us
                    .max(self.step_ends_us - served.last_token_us);
            }
            served.first_token_us.get_or_insert(self.step_ends_us);
            let accepted = if served.generated == 0 {
                served.job.accepted_tokens
            } else {
                0
            };
            served.generated += 1 + accepted;
            served.since_step = self.steps;
            served.whole_gaps_after_step = self.steps + u64::from(!self.decodes);
            served.last_token_us = self.step_ends_us;
            self.unshared_tokens += u64::from(1 + accepted);
            self.counted.output_tokens += u64::from(1 + accepted);
            self.counted.accepted_tokens += u64::from(accepted);
            self.decoding_tokens += u64::from(served.context_tokens());
            on_event(Event::Prefilled(&served));
            let last_step =
                self.steps + u64::from(served.job.output_tokens.saturating_sub(served.generated));
            if !self.decodes {
                self.joined.push((last_step, served.admission));
            }
            self.decoding.insert((last_step, served.admission), served);
        }
        while let Some(entry) = self
            .decoding
            .first_entry()
            .filter(|entry| entry.key().0 <= self.steps)
        {
            let finished = entry.remove();
            let mut served = self.stop_decoding(finished);
            self.release(&mut served);
            self.counted.requests += 1;
            on_event(Event::Finished(served));
        }
    }
}
