//! A measured run as the fit needs it, and what a model makes of the same requests.

use std::sync::Arc;

use super::decode_steps::DecodeStep;
use crate::sim::Settings;
use crate::sim::model::cache::Block;
use crate::sim::model::engine::Job;
use crate::sim::model::fleet::{Change, Fleet, ModelledFleet};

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
    pub priority: i32,
    pub measured: Times,
    pub cached_tokens: Option<u32>,
    /// The cached tokens that no request of its run can have left.
    pub cached_before: u32,
    pub cut: Option<Cut>,
}

/// Where a request was when the end of its run hung up on it.
#[derive(Clone, Copy, PartialEq)]
pub enum Cut {
    BeforeOutput,
    InReply,
}

/// From when it was sent. Each is `None` if it was not measured.
#[derive(Clone, Copy, Default)]
pub struct Times {
    pub first_token_us: Option<i64>,
    pub end_us: Option<i64>,
    pub longest_gap_us: Option<i64>,
}

#[derive(Clone)]
pub struct Observed {
    /// The file, and the part of it that this is.
    pub name: String,
    /// What stood behind the address.
    pub fleet: ModelledFleet,
    /// In the order in which they were sent.
    pub requests: Vec<Request>,
    /// The slots of a closed loop. There the model sets the times, as the server did, or a small
    /// error in its speed would grow into a queue that never was.
    pub concurrency: Option<usize>,
    pub decode_steps: Vec<DecodeStep>,
}

#[derive(Clone, Copy, Default)]
pub struct Modelled {
    pub times: Times,
    pub cached_tokens: u32,
    /// When its prompt had been read: the requests that ran, and their tokens.
    pub load: [u32; 2],
}

/// The latencies that a model is fitted to.
#[derive(Clone, Copy)]
pub enum Latency {
    /// The time to the first token or, without streaming, to the end.
    First,
    PerToken,
    Stall,
}

impl Latency {
    pub const ALL: [Self; 3] = [Self::First, Self::PerToken, Self::Stall];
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
            // A single gap says more about when the first token was sent than about a step.
            Latency::PerToken if is_streamed && has_ended && request.output_tokens > 2 => {
                (self.end_us? - self.first_token_us?) as f64 / f64::from(request.output_tokens - 1)
            }
            Latency::Stall if has_ended && request.measured.longest_gap_us.is_some() => {
                self.longest_gap_us? as f64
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
        let mut fleet = Fleet::new(settings, self.fleet, Change::None);
        let mut sent_us = Vec::with_capacity(requests.len());
        let at_their_times = self.concurrency.unwrap_or(usize::MAX).min(requests.len());
        let mut run_has_ended = false;
        let only_waited = |client: &usize| {
            requests
                .get(*client)
                .is_some_and(|own| own.cut == Some(Cut::BeforeOutput))
        };
        let send = |fleet: &mut Fleet, sent_us: &mut Vec<i64>, now_us: i64| {
            let Some(request) = requests.get(sent_us.len()) else {
                return;
            };
            let job = Job {
                client: sent_us.len(),
                prompt_tokens: request.prompt_tokens,
                output_tokens: request.output_tokens,
                accepted_tokens: request.accepted_tokens,
                blocks: request.blocks.clone(),
                priority: request.priority,
                cached_before: request.cached_before,
                is_prefilled: false,
            };
            fleet.send(now_us, job, request.sequences);
            sent_us.push(now_us);
        };
        loop {
            let next_us = requests[..at_their_times]
                .get(sent_us.len())
                .map(|own| own.sent_us);
            let Some(now_us) = fleet.advance(next_us.unwrap_or(i64::MAX)) else {
                match next_us {
                    Some(next_us) => send(&mut fleet, &mut sent_us, next_us),
                    None => return modelled,
                }
                continue;
            };
            while let Some(ended) = fleet.ended.pop() {
                let since_us = sent_us[ended.client];
                modelled[ended.client] = Modelled {
                    times: Times {
                        first_token_us: ended.first_token_us.map(|us| us - since_us),
                        end_us: Some(now_us - since_us),
                        longest_gap_us: Some(ended.longest_gap_us),
                    },
                    cached_tokens: ended.cached_tokens,
                    load: ended.load,
                };
                // The replies that were cut end one by one in the model. The requests that waited
                // must not take their slots, or their prefill would slow the rest.
                if !run_has_ended && requests[ended.client].cut == Some(Cut::InReply) {
                    run_has_ended = true;
                    (0..sent_us.len())
                        .filter(only_waited)
                        .for_each(|client| fleet.hang_up_at(now_us, client));
                }
                if self.concurrency.is_some() {
                    let client = sent_us.len();
                    send(&mut fleet, &mut sent_us, now_us);
                    if run_has_ended && only_waited(&client) {
                        fleet.hang_up_at(now_us, client);
                    }
                }
            }
        }
    }

    /// Whether some requests have stalled far longer than any step, as preempted ones do.
    pub fn has_long_stalls(&self) -> bool {
        let stalls = self
            .requests
            .iter()
            .filter_map(|own| own.measured.longest_gap_us);
        let [usual, long] = [0.5, 0.98].map(|q| super::at(stalls.clone().collect(), q));
        usual
            .zip(long)
            .is_some_and(|(usual, long)| long > 5 * usual)
    }

    pub fn has_priorities(&self) -> bool {
        (self.requests.iter()).any(|request| request.priority != self.requests[0].priority)
    }

    /// The most that the requests between their first token and their end added up to at once.
    pub fn most_running(&self, amount: impl Fn(&Request) -> u32) -> u64 {
        let mut changes = Vec::new();
        for request in &self.requests {
            let Times {
                first_token_us: Some(first_us),
                end_us: Some(end_us),
                ..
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
