//! Continuous batching. Each step gives every decoding request one token and spends a fixed budget on
//! prompts, first come first served, so a long prompt slows its neighbours as it does on a real server.

use std::collections::VecDeque;
use std::time::Duration;

use rand::rngs::ChaCha8Rng;
use rand_distr::{Distribution, Exp1, StandardNormal};

use super::cache::PrefixCache;
use super::metrics::Metrics;
use crate::seed;
use crate::sim::Settings;

/// A request. `client` is whatever the caller needs to deliver its tokens.
pub struct Job<C> {
    pub client: C,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    /// The hashes of the prompt's whole blocks, and then of those that the reply completes.
    pub blocks: Vec<u64>,
}

pub struct Running<C> {
    pub job: Job<C>,
    pub cached_tokens: u32,
    pub generated: u32,
    unread_tokens: u32,
}

/// The work of one step.
struct Batch {
    prompt_tokens: u32,
    requests: usize,
}

/// What a step costs, before any noise.
fn step_seconds(settings: &Settings, batch: &Batch) -> f64 {
    let prefill = settings.prefill_per_token.as_secs_f64() * f64::from(batch.prompt_tokens);
    let decode =
        settings.step.as_secs_f64() + settings.step_per_request.as_secs_f64() * batch.requests as f64;
    prefill * settings.faults.prefill_factor + decode * settings.faults.decode_factor
}

pub struct Engine<C> {
    settings: Settings,
    rng: ChaCha8Rng,
    waiting: VecDeque<Job<C>>,
    running: Vec<Running<C>>,
    pub cache: PrefixCache,
    next_stall: Option<Duration>,
    counted: Metrics,
}

impl<C> Engine<C> {
    pub fn new(settings: Settings) -> Self {
        Self {
            rng: seed::rng(settings.seed),
            waiting: VecDeque::new(),
            running: Vec::new(),
            cache: PrefixCache::new(settings.cache_tokens),
            next_stall: None,
            counted: Metrics::default(),
            settings,
        }
    }

    pub fn metrics(&self) -> Metrics {
        Metrics { running: self.running.len(), waiting: self.waiting.len(), ..self.counted }
    }

    /// False if the queue is full.
    pub fn submit(&mut self, job: Job<C>) -> bool {
        let has_room =
            self.waiting.len() + self.running.len() < self.settings.slots + self.settings.max_queue;
        if has_room {
            self.waiting.push_back(job);
        }
        has_room
    }

    pub fn cancel(&mut self, has_left: impl Fn(&C) -> bool) {
        self.waiting.retain(|job| !has_left(&job.client));
        self.running.retain(|running| !has_left(&running.job.client));
    }

    /// Starts a step at `now` and says how long it takes; `None` if there is nothing to do.
    pub fn begin_step(&mut self, now: Duration) -> Option<Duration> {
        let mut budget = self.settings.batch_tokens;
        let mut index = 0;
        while budget > 0 && (index < self.running.len() || self.admit()) {
            let read = self.running[index].unread_tokens.min(budget);
            self.running[index].unread_tokens -= read;
            budget -= read;
            index += 1;
        }
        if self.running.is_empty() {
            return None;
        }
        let Settings { noise, speed, ref faults, .. } = self.settings;
        let batch =
            Batch { prompt_tokens: self.settings.batch_tokens - budget, requests: self.running.len() };
        let slowdown = faults
            .slowdown
            .filter(|(from, length, _)| (*from..*from + *length).contains(&now))
            .map_or(1.0, |(.., factor)| factor);
        let deviation: f64 = StandardNormal.sample(&mut self.rng);
        let seconds = step_seconds(&self.settings, &batch) * slowdown * (noise * deviation).exp() / speed;
        let before_first_token = self.running.iter().filter(|running| running.generated == 0).count();
        self.counted.queue_seconds += seconds * self.waiting.len() as f64;
        self.counted.prefill_seconds += seconds * before_first_token as f64;
        Some(Duration::from_secs_f64(seconds.min(86_400.0)) + self.stall(now))
    }

    fn admit(&mut self) -> bool {
        let Some(job) = self.waiting.pop_front_if(|_| self.running.len() < self.settings.slots) else {
            return false;
        };
        let prompt_blocks =
            &job.blocks[..job.blocks.len().min((job.prompt_tokens / super::cache::BLOCK_TOKENS) as usize)];
        // The last token is always computed, since the first output comes from it.
        let cached_tokens = self.cache.held_tokens(prompt_blocks).min(job.prompt_tokens.saturating_sub(1));
        self.cache.insert(prompt_blocks);
        self.counted.prompt_tokens += u64::from(job.prompt_tokens);
        self.counted.cached_tokens += u64::from(cached_tokens);
        self.running.push(Running {
            unread_tokens: job.prompt_tokens - cached_tokens,
            job,
            cached_tokens,
            generated: 0,
        });
        true
    }

    fn stall(&mut self, now: Duration) -> Duration {
        let Some((every, length)) = self.settings.faults.stalls else { return Duration::ZERO };
        let is_due = self.next_stall.is_some_and(|at| at <= now);
        if is_due || self.next_stall.is_none() {
            self.next_stall = Some(now + every.mul_f64(Exp1.sample(&mut self.rng)));
        }
        if is_due { length } else { Duration::ZERO }
    }

    /// Ends the step, and calls `on_token` for each request that it gave a token.
    pub fn end_step(&mut self, mut on_token: impl FnMut(&mut Running<C>)) {
        self.running.retain_mut(|running| {
            if running.unread_tokens > 0 {
                return true;
            }
            running.generated += 1;
            let finished = running.generated >= running.job.output_tokens;
            self.counted.output_tokens += 1;
            self.counted.requests += u64::from(finished);
            if finished {
                self.cache.insert(
                    running
                        .job
                        .blocks
                        .get((running.job.prompt_tokens / super::cache::BLOCK_TOKENS) as usize..)
                        .unwrap_or_default(),
                );
            }
            on_token(running);
            !finished
        });
    }
}
