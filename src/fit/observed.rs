//! A measured run as the fit needs it, and what a model makes of the same requests.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use crate::sim::Settings;
use crate::sim::model::cache::Block;
use crate::sim::model::costs::FrontEnd;
use crate::sim::model::engine::{Engine, Event, Job};

#[derive(Clone)]
pub struct Request {
    /// From the start of its run.
    pub sent_us: i64,
    pub prompt_tokens: u32,
    /// Of each sequence.
    pub output_tokens: u32,
    pub accepted_tokens: u32,
    pub sequences: u32,
    pub blocks: Arc<[Block]>,
    pub measured: Times,
    pub cached_tokens: Option<u32>,
}

/// From when it was sent. Each is `None` if it was not measured.
#[derive(Clone, Copy, Default)]
pub struct Times {
    pub first_token_us: Option<i64>,
    pub end_us: Option<i64>,
}

#[derive(Clone)]
pub struct Observed {
    /// In the order in which they were sent.
    pub requests: Vec<Request>,
    /// The slots of a closed loop. There the model sets the times, as the server did, or a small
    /// error in its speed would grow into a queue that never was.
    pub concurrency: Option<usize>,
}

#[derive(Clone, Copy, Default)]
pub struct Modelled {
    pub times: Times,
    pub cached_tokens: u32,
    /// When its prompt had been read: the requests that ran, and their tokens.
    pub load: [u32; 2],
}

/// The two latencies that a model is fitted to.
#[derive(Clone, Copy)]
pub enum Latency {
    /// The time to the first token or, without streaming, to the end.
    First,
    PerToken,
}

impl Request {
    pub fn measured_ms(&self, latency: Latency) -> Option<f64> {
        self.measured.latency_ms(latency, self)
    }
}

impl Times {
    /// Gives `None` where the real `request` has no such measurement, so that a model is compared
    /// only where the server was.
    pub fn latency_ms(self, latency: Latency, request: &Request) -> Option<f64> {
        let is_streamed = request.measured.first_token_us.is_some();
        let has_ended = request.measured.end_us.is_some();
        let us = match latency {
            Latency::First if is_streamed => self.first_token_us? as f64,
            Latency::First if has_ended => self.end_us? as f64,
            Latency::PerToken if is_streamed && has_ended && request.output_tokens > 1 => {
                (self.end_us? - self.first_token_us?) as f64 / f64::from(request.output_tokens - 1)
            }
            _ => return None,
        };
        Some(us.max(1.0) / 1e3)
    }
}

impl Observed {
    pub fn replay(&self, settings: &Settings) -> Vec<Modelled> {
        let requests = &self.requests;
        let mut modelled = vec![Modelled::default(); requests.len()];
        // A request's further sequences have no time at which they were sent.
        let mut engine: Engine<(usize, Option<i64>)> = Engine::new(settings.clone());
        let mut unsent = self.concurrency.unwrap_or(usize::MAX).min(requests.len())..requests.len();
        let mut front_end = FrontEnd::default();
        let mut send = |index: usize, sent_us| {
            Reverse((
                front_end.pass(&settings.costs, sent_us, requests[index].prompt_tokens),
                index,
                sent_us,
            ))
        };
        let mut on_their_way: BinaryHeap<_> = (0..unsent.start)
            .map(|index| send(index, requests[index].sent_us))
            .collect();
        let mut now_us = 0;
        loop {
            while let Some(&Reverse((_, index, sent_us))) = on_their_way
                .peek()
                .filter(|Reverse((at_us, ..))| *at_us <= now_us)
            {
                on_their_way.pop();
                let Request {
                    prompt_tokens,
                    output_tokens,
                    accepted_tokens,
                    sequences,
                    ref blocks,
                    ..
                } = requests[index];
                let job = Job {
                    client: (index, Some(sent_us)),
                    prompt_tokens,
                    output_tokens,
                    accepted_tokens,
                    blocks: blocks.clone(),
                };
                // The fit's settings have no limit on the queue.
                let _ = engine.submit_sequences(job, sequences, (index, None));
            }
            let Some(end_us) = engine.begin_step(now_us) else {
                let Some(Reverse((at_us, ..))) = on_their_way.peek() else {
                    return modelled;
                };
                now_us = *at_us;
                continue;
            };
            now_us = end_us;
            let load = engine.load();
            engine.end_step(|event| {
                let served = match event {
                    Event::Prefilled(served) => return modelled[served.job.client.0].load = load,
                    Event::Finished(served) => served,
                };
                let (index, Some(sent_us)) = served.job.client else {
                    return;
                };
                let times = Times {
                    first_token_us: served.first_token_us.map(|us| us - sent_us),
                    end_us: Some(now_us - sent_us),
                };
                modelled[index] = Modelled {
                    times,
                    cached_tokens: served.cached_tokens,
                    ..modelled[index]
                };
                on_their_way.extend(unsent.next().map(|next| send(next, now_us)));
            });
        }
    }

    /// The most that the requests between their first token and their end added up to at once.
    pub fn most_running(&self, amount: impl Fn(&Request) -> u32) -> u64 {
        let mut changes = Vec::new();
        for request in &self.requests {
            let Times {
                first_token_us: Some(first_us),
                end_us: Some(end_us),
            } = request.measured
            else {
                continue;
            };
            // The step that ends one request may give the next its first token a moment earlier at
            // the client.
            let early_us = (end_us - first_us) / i64::from(2 * request.output_tokens.max(1));
            changes.push((request.sent_us + first_us, i64::from(amount(request))));
            changes.push((
                request.sent_us + end_us - early_us,
                -i64::from(amount(request)),
            ));
        }
        changes.sort_unstable();
        let sums = changes.iter().scan(0, |sum, (_, change)| {
            *sum += change;
            Some(*sum)
        });
        sums.max().unwrap_or(0).max(0) as u64
    }
}
