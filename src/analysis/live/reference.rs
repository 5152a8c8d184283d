//! The reference server: a batching server that is reduced to eight numbers. It sees only what
//! arrives, so its load says how hard a moment was, whatever the real server made of it.
//!
//! It jumps from event to event, where `sim` takes every step, so a million requests take it a
//! fraction of a second. It need not be exact, since both sides are held to it alike.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::recording::{Latencies, Request};

/// All times are in milliseconds.
#[derive(Clone, Copy, Debug)]
pub struct Reference {
    /// What every request waits before its first token.
    pub overhead: f64,
    /// The time for a prompt's token that delays only its own request, as on a prefill worker.
    pub per_own_token: f64,
    /// The time for a prompt's token that delays all requests.
    pub per_shared_token: f64,
    pub per_step: f64,
    /// What a step takes longer for each running request, and for each token of their prompts.
    pub per_sequence: f64,
    pub per_context_token: f64,
    /// The most requests that run at once.
    pub slots: f64,
    /// The share of a reused prefix that is computed again.
    pub recomputed: f64,
}

/// What the reference server makes of one request.
#[derive(Clone, Copy)]
pub struct Expected {
    /// In the place of the worst stall is the longest prompt that was read while the request ran.
    pub latencies: Latencies,
    /// The other requests that were open when it arrived, and the tokens of their prompts.
    pub open_requests: f32,
    pub open_tokens: f32,
}

/// The state of one replica.
#[derive(Default)]
struct Batch {
    now_ms: f64,
    steps: f64,
    /// The step at which each running request ends, as bits, and its index.
    running: BinaryHeap<Reverse<(u64, usize)>>,
    context_tokens: f64,
    /// The prompts that no later one has exceeded: each one's index, and its new tokens.
    longest_prompts: Vec<(usize, f32)>,
}

impl Reference {
    /// A server that takes so many times as long before the first token, and after it.
    pub fn slowed(&self, prefill: f64, decode: f64) -> Self {
        Self {
            overhead: self.overhead * prefill,
            per_own_token: self.per_own_token * prefill,
            per_shared_token: self.per_shared_token * prefill,
            per_step: self.per_step * decode,
            per_sequence: self.per_sequence * decode,
            per_context_token: self.per_context_token * decode,
            ..*self
        }
    }

    fn new_tokens(&self, request: &Request) -> f64 {
        f64::from(request.prompt_tokens)
            - (1.0 - self.recomputed.min(1.0)) * f64::from(request.reused_tokens)
    }

    fn step_ms(&self, sequences: usize, context_tokens: f64) -> f64 {
        self.per_step
            + self.per_sequence * sequences as f64
            + self.per_context_token * context_tokens
    }

    fn own_ms(&self, request: &Request) -> f64 {
        self.overhead + self.per_own_token * self.new_tokens(request)
    }

    /// The latencies of a request that has the server to itself.
    pub fn alone(&self, request: &Request) -> Latencies {
        let ttft = self.own_ms(request)
            + self.per_shared_token * self.new_tokens(request)
            + self.step_ms(0, 0.0);
        let tpot = self.step_ms(1, request.prompt_tokens.into());
        Latencies([ttft, tpot, ttft + tpot * later_tokens(request), 1.0].map(|ms| ms as f32))
    }

    /// `requests` are those of one replica, in order of arrival. Those without counts get no latencies.
    pub fn serve(&self, requests: &[Request]) -> Vec<Expected> {
        let unserved = Expected {
            latencies: Latencies::NONE,
            open_requests: 0.0,
            open_tokens: 0.0,
        };
        let mut expected = vec![unserved; requests.len()];
        // When each request's prompt had been read, and when its last step ended.
        let mut times_ms = vec![[f64::NAN; 2]; requests.len()];
        let mut batch = Batch {
            now_ms: f64::MIN,
            ..Batch::default()
        };
        let arrival_ms = |index: usize| requests.get(index).map_or(f64::MAX, |own| own.arrival_ms);
        for next in 0..=requests.len() {
            if requests.get(next).is_some_and(|own| !own.is_work) {
                continue;
            }
            while let Some(index) = self.decode_until(&mut batch, arrival_ms(next)) {
                batch.context_tokens -= f64::from(requests[index].prompt_tokens);
                times_ms[index][1] = batch.now_ms;
                let later = (batch.longest_prompts).partition_point(|(other, _)| *other <= index);
                let longest = batch.longest_prompts.get(later);
                expected[index].latencies.0[3] = 1.0 + longest.map_or(0.0, |(_, tokens)| *tokens);
            }
            if let Some(request) = requests.get(next) {
                times_ms[next][0] = self.admit(&mut batch, next, request);
            }
        }
        for ((request, expected), [read_ms, end_ms]) in
            requests.iter().zip(&mut expected).zip(&times_ms)
        {
            let ttft = read_ms - request.arrival_ms + self.own_ms(request);
            let decode = (end_ms - read_ms).max(self.per_step * later_tokens(request));
            let tpot = decode / later_tokens(request).max(1.0);
            if request.has_counts {
                let latencies = [ttft, tpot, ttft + decode].map(|ms| ms as f32);
                expected.latencies.0[..3].copy_from_slice(&latencies);
            }
        }
        count_open(requests, &times_ms, &mut expected);
        expected
    }

    /// Takes steps until a request ends, and gives its index. Gives `None` once it is `arrival_ms`
    /// and a slot is free.
    fn decode_until(&self, batch: &mut Batch, arrival_ms: f64) -> Option<usize> {
        let &Reverse((last_step, index)) = batch.running.peek()?;
        let step_ms = self.step_ms(batch.running.len(), batch.context_tokens);
        let steps_left = (f64::from_bits(last_step) - batch.steps).max(0.0);
        let end_ms = batch.now_ms + steps_left * step_ms;
        let is_full = batch.running.len() as f64 >= self.slots.round();
        if is_full || end_ms <= arrival_ms || steps_left == 0.0 {
            batch.running.pop();
            batch.steps += steps_left;
            batch.now_ms = end_ms;
            return Some(index);
        }
        batch.steps += (arrival_ms - batch.now_ms).max(0.0) / step_ms;
        None
    }

    /// Reads a prompt, and gives the time of its first token.
    fn admit(&self, batch: &mut Batch, index: usize, request: &Request) -> f64 {
        let step_ms = self.step_ms(batch.running.len(), batch.context_tokens);
        let new_tokens = self.new_tokens(request);
        batch.now_ms = batch.now_ms.max(request.arrival_ms) + self.per_shared_token * new_tokens;
        // Positive numbers are in the order of their bits.
        let last_step = (batch.steps + later_tokens(request) + 1.0).to_bits();
        batch.running.push(Reverse((last_step, index)));
        batch.context_tokens += f64::from(request.prompt_tokens);
        let is_exceeded = |(_, tokens): &mut (usize, f32)| *tokens <= new_tokens as f32;
        while batch.longest_prompts.pop_if(is_exceeded).is_some() {}
        batch.longest_prompts.push((index, new_tokens as f32));
        batch.now_ms + step_ms
    }
}

fn later_tokens(request: &Request) -> f64 {
    f64::from(request.output_tokens - 1.0).max(0.0)
}

fn count_open(requests: &[Request], times_ms: &[[f64; 2]], expected: &mut [Expected]) {
    // Each open request's end in microseconds, and its index.
    let mut open: BinaryHeap<Reverse<(i64, usize)>> = BinaryHeap::new();
    let mut tokens = 0.0;
    for (index, request) in requests.iter().enumerate() {
        while let Some(&Reverse((end_us, ended))) = open.peek()
            && end_us as f64 <= request.arrival_ms * 1e3
        {
            open.pop();
            tokens -= f64::from(requests[ended].prompt_tokens);
        }
        expected[index].open_requests = open.len() as f32;
        expected[index].open_tokens = tokens as f32;
        if request.is_work {
            open.push(Reverse(((times_ms[index][1] * 1e3) as i64, index)));
            tokens += f64::from(request.prompt_tokens);
        }
    }
}
