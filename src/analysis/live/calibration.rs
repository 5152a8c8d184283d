//! Fits the reference server to what a side's replicas measured.

use super::recording::{Replica, Request};
use super::reference::Reference;
use crate::analysis::metric::Metric;
use crate::analysis::stats::quantile;
use crate::least_squares::minimise;

/// A fit reads at most this many stretches of this many requests, so its time is bounded.
const STRETCHES: usize = 4;
const STRETCH_REQUESTS: usize = 2000;
/// An error counts by its square up to about this logarithm, and by its size beyond. So a stall
/// does not draw the fit.
const SMALL_ERROR: f64 = 0.2;
const ROUNDS_TO_CHOOSE: usize = 4;
const ROUNDS: usize = 10;
const NO_LIMIT_ON_SLOTS: f64 = 1e6;

/// Requests that followed each other on one replica.
struct Stretch<'a> {
    requests: &'a [Request],
    /// This many at its start only fill the server.
    filling: usize,
}

pub struct Calibration<'a>(Vec<Stretch<'a>>);

fn rate(requests: &[Request]) -> f64 {
    let length_ms = requests[requests.len() - 1].arrival_ms - requests[0].arrival_ms;
    requests.len() as f64 / length_ms.max(1.0)
}

impl<'a> Calibration<'a> {
    /// Takes the quietest stretch, the busiest, and some between them.
    pub fn of(replicas: impl Iterator<Item = &'a Replica>) -> Self {
        let mut all = Vec::new();
        for Replica { requests, .. } in replicas {
            let length = (requests.len()).div_ceil(requests.len().div_ceil(STRETCH_REQUESTS));
            for start in (0..requests.len()).step_by(length) {
                let filling = start.min(STRETCH_REQUESTS / 4);
                let requests = &requests[start - filling..requests.len().min(start + length)];
                all.push(Stretch { requests, filling });
            }
        }
        all.retain(|stretch| stretch.timed().next().is_some());
        all.sort_by(|a, b| rate(a.requests).total_cmp(&rate(b.requests)));
        // Many replicas with few requests each would otherwise leave a fit with little to go by.
        let requests: usize = all.iter().map(|stretch| stretch.requests.len()).sum();
        let wanted = STRETCHES.max(all.len() * STRETCHES * STRETCH_REQUESTS / requests.max(1));
        let last = all.len().saturating_sub(1);
        let is_picked = |index: usize| (0..wanted).any(|pick| pick * last / (wanted - 1) == index);
        let picked = (all.into_iter().enumerate()).filter(|(index, _)| is_picked(*index));
        Self(picked.map(|(_, stretch)| stretch).collect())
    }

    /// `None` if no request has both its counts and a latency.
    pub fn fit(&self) -> Option<Reference> {
        let guess = self.first_guess()?;
        let improve =
            |start: &[f64], rounds| minimise(start, rounds, |logs| self.errors(&from_logs(logs)));
        // An error hardly moves with a limit that is not reached, so both cases are tried.
        let starts = [guess.slots, NO_LIMIT_ON_SLOTS].map(|slots| Reference { slots, ..guess });
        let [limited, unlimited] = starts.map(|start| improve(&logs(&start), ROUNDS_TO_CHOOSE));
        let (better, _) = if limited.1 < unlimited.1 {
            limited
        } else {
            unlimited
        };
        Some(from_logs(&improve(&better, ROUNDS).0))
    }

    fn errors(&self, reference: &Reference) -> Vec<f64> {
        let mut errors = Vec::new();
        for stretch in &self.0 {
            let expected = reference.serve(stretch.requests);
            for (index, request) in stretch.timed() {
                let metrics: &[Metric] = match request.measured.of(Metric::Ttft) {
                    Some(_) => &[Metric::Ttft, Metric::Tpot],
                    None => &[Metric::E2e],
                };
                for &metric in metrics {
                    let Some(measured) = request.measured.of(metric).filter(|ms| *ms > 0.0) else {
                        continue;
                    };
                    let modelled = expected[index].latencies.of(metric).unwrap_or(measured);
                    let error = (measured / modelled.max(1e-6)).ln();
                    errors.push(error / (1.0 + error.abs() / SMALL_ERROR).sqrt());
                }
            }
        }
        errors
    }

    fn first_guess(&self) -> Option<Reference> {
        let median = |figure: &dyn Fn(&Request) -> Option<f64>| {
            let timed = self.0.iter().flat_map(Stretch::timed);
            let mut values = Vec::from_iter(timed.filter_map(|(_, request)| figure(request)));
            quantile::of_unsorted(&mut values, 0.5).map(|value| value.max(1e-3))
        };
        let of_metric = |metric| median(&|request| request.measured.of(metric));
        let prompt = median(&|request| Some(request.prompt_tokens.max(1.0).into()))?;
        let output = median(&|request| Some(request.output_tokens.max(1.0).into()))?;
        let e2e = of_metric(Metric::E2e).or(of_metric(Metric::Ttft))?;
        let ttft = of_metric(Metric::Ttft).unwrap_or(e2e / output.min(10.0));
        let tpot = of_metric(Metric::Tpot).unwrap_or(e2e / output.max(10.0));

        // The guess must keep up with the busiest stretch, or its queue would hide all else.
        let busiest = self.0.last()?.requests;
        let tokens: f64 = busiest.iter().map(|own| f64::from(own.prompt_tokens)).sum();
        let tokens_a_ms = rate(busiest) * tokens / busiest.len() as f64;
        let open = (rate(busiest) * e2e).max(1.0);
        Some(Reference {
            overhead: 0.2 * ttft,
            per_own_token: 0.2 * ttft / prompt,
            per_shared_token: (0.4 * ttft / prompt).min(0.2 / tokens_a_ms),
            per_step: 0.6 * tpot,
            per_sequence: 0.15 * tpot / open,
            per_context_token: 0.05 * tpot / open / prompt,
            slots: self.0.iter().map(Stretch::most_running).fold(1.0, f64::max),
            recomputed: 0.1,
        })
    }
}

impl Stretch<'_> {
    fn timed(&self) -> impl Iterator<Item = (usize, &Request)> {
        let is_timed = |request: &Request| {
            let measured = request.measured;
            request.has_counts
                && measured
                    .of(Metric::E2e)
                    .or(measured.of(Metric::Ttft))
                    .is_some()
        };
        let requests = self.requests.iter().enumerate().skip(self.filling);
        requests.filter(move |(_, request)| is_timed(request))
    }

    /// The most requests that were between their first token and their end at once.
    fn most_running(&self) -> f64 {
        let mut changes = Vec::new();
        for (_, request) in self.timed() {
            let after = |metric| request.arrival_ms + request.measured.of(metric).unwrap_or(0.0);
            changes.extend([(after(Metric::Ttft), 1.0), (after(Metric::E2e), -1.0)]);
        }
        changes.sort_by(|a, b| a.partial_cmp(b).expect("times are numbers"));
        let running = changes.iter().scan(0.0, |running, (_, change)| {
            *running += change;
            Some(*running)
        });
        running.fold(0.0, f64::max)
    }
}

fn logs(reference: &Reference) -> [f64; 8] {
    let numbers = [
        reference.overhead,
        reference.per_own_token,
        reference.per_shared_token,
        reference.per_step,
        reference.per_sequence,
        reference.per_context_token,
        reference.slots,
        reference.recomputed,
    ];
    numbers.map(f64::ln)
}

fn from_logs(logs: &[f64]) -> Reference {
    let numbers = Vec::from_iter(logs.iter().map(|own| own.exp()));
    Reference {
        overhead: numbers[0],
        per_own_token: numbers[1],
        per_shared_token: numbers[2],
        per_step: numbers[3],
        per_sequence: numbers[4],
        per_context_token: numbers[5],
        slots: numbers[6],
        recomputed: numbers[7],
    }
}
