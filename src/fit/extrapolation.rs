//! How far a prediction lies from what its model has seen, and how much that widens its intervals.

use super::model::{FittedRun, ServerModel};

/// The interval of a first token's time is widened by this for effects that the model lacks.
const FIRST_TOKEN_FORM_ERROR: f64 = 0.06;
/// The interval of a later token's time is widened by this for effects that the model lacks.
const LATER_TOKEN_FORM_ERROR: f64 = 0.025;
/// In a closed loop, requests end and start in waves, and a small error in a step changes which of
/// them meet. So there the interval of a first token's time is also widened by this.
const CLOSED_LOOP_ERROR: f64 = 0.2;
/// An interval is widened by at least this share of the error on held-out requests.
const HELD_OUT_WEIGHT: f64 = 0.6;
/// The few requests that are held out show this much error by chance. What is beyond it is a lack
/// in the model, and a 90% interval spans twice a mean error.
const ERROR_BY_CHANCE: f64 = 0.06;
/// The p95 of a fitted run with this many requests shows the model's error, and not chance.
const FEWEST_FOR_A_P95: usize = 200;
/// A fit to fewer requests than that in all may be right by chance, so its interval is widened by
/// this many standard errors of a mean.
const FEW_REQUESTS_WEIGHT: f64 = 1.5;
/// An interval is widened by this share of the logarithm of how far the running requests and the
/// prompts are outside what was seen.
const DISTANCE_WEIGHT: f64 = 0.35;
/// An interval is widened by this share of the logarithm of how far the tokens in use are above
/// what was seen.
const TOKENS_DISTANCE_WEIGHT: f64 = 0.15;
/// There is no prediction beyond this many times the most running requests that were seen.
const MOST_RUNNING: f64 = 3.0;
/// Beyond this many times, a limit that no run has met is too likely for an SLO to count as met.
const MOST_RUNNING_FOR_A_PASS: f64 = 2.0;
/// There is no prediction beyond this many times the longest prompt that was seen.
const MOST_PROMPT: f64 = 4.0;
/// There is no prediction beyond this many times the most tokens that were seen in use.
const MOST_TOKENS_IN_USE: f64 = 4.0;

/// What a predicted run asked of a replica.
#[derive(Clone, Copy, Debug)]
pub struct OperatingPoint {
    /// The median and the p95.
    pub running: [u32; 2],
    /// The tokens in use and the prompt tokens are p95s.
    pub tokens_in_use: u32,
    pub prompt_tokens: u32,
    pub cached_share: f64,
    pub is_closed_loop: bool,
}

/// A prediction lies outside what its model has seen. A run with these settings would cover it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extrapolation {
    pub is_too_far: bool,
    pub withholds_a_pass: bool,
    pub concurrency: u32,
    pub prompt_tokens: u32,
}

/// How many times an operating point is beyond what was seen, in each direction. Each is at least
/// 1.
struct Ratios {
    more_requests: f64,
    fewer_requests: f64,
    prompt_tokens: f64,
    tokens_in_use: f64,
}

impl ServerModel {
    /// The model with no larger batches than a plan may count on. A limit that is not known may lie
    /// just above what was seen.
    pub fn within_seen(&self) -> Self {
        let seen = self.seen.running_requests[1];
        let most = (f64::from(seen) * MOST_RUNNING_FOR_A_PASS) as u32;
        let mut model = self.clone();
        model.limits.max_running = Some(
            self.limits
                .max_running
                .map_or(seen, |limit| limit.min(most)),
        );
        model
    }

    fn ratios(&self, operating_point: OperatingPoint) -> Ratios {
        let seen = &self.seen;
        let [running_median, running_p95] = operating_point.running;
        let [fewest_running, most_running] = seen.running_requests;
        let [_, longest_prompt] = seen.prompt_tokens;
        let over = |value: u32, most: u32| (f64::from(value) / f64::from(most.max(1))).max(1.0);
        Ratios {
            more_requests: over(running_p95, most_running),
            fewer_requests: over(fewest_running, running_median),
            prompt_tokens: over(operating_point.prompt_tokens, longest_prompt),
            tokens_in_use: over(operating_point.tokens_in_use, seen.most_tokens_in_use),
        }
    }

    /// `None` within what was seen, or nearly so.
    pub fn extrapolation(&self, operating_point: OperatingPoint) -> Option<Extrapolation> {
        let ratios = self.ratios(operating_point);
        let busier = ratios.more_requests.max(ratios.tokens_in_use);
        if busier.max(ratios.fewer_requests).max(ratios.prompt_tokens) <= 1.25 {
            return None;
        }
        let [running_median, running_p95] = operating_point.running;
        let concurrency = if busier >= ratios.fewer_requests {
            running_p95
        } else {
            running_median
        };
        Some(Extrapolation {
            is_too_far: ratios.more_requests > MOST_RUNNING
                || ratios.prompt_tokens > MOST_PROMPT
                || ratios.tokens_in_use > MOST_TOKENS_IN_USE,
            withholds_a_pass: ratios.more_requests > MOST_RUNNING_FOR_A_PASS,
            concurrency: concurrency.max(1),
            prompt_tokens: operating_point.prompt_tokens,
        })
    }

    /// The logarithm of the factor that widens an interval of a first token's time, of a later one's
    /// and of a stall. `None` where the model declines.
    pub fn widths(&self, operating_point: OperatingPoint) -> Option<[f64; 3]> {
        let extrapolation = self.extrapolation(operating_point);
        if extrapolation.is_some_and(|own| own.is_too_far) || self.untried_limit().is_some() {
            return None;
        }
        let ratios = self.ratios(operating_point);
        let in_requests = ratios.more_requests.ln().max(ratios.fewer_requests.ln());
        let distance = (DISTANCE_WEIGHT * in_requests.hypot(ratios.prompt_tokens.ln()))
            .hypot(TOKENS_DISTANCE_WEIGHT * ratios.tokens_in_use.ln());
        let error = self.held_out_error;
        // Whole replies do not tell prefill from decoding well.
        let unstreamed = if error.tpot.is_none() {
            DISTANCE_WEIGHT
        } else {
            0.0
        };
        // A cache that no run has tried may not be there.
        let untried_cache = if self.seen.shared_prefixes {
            0.0
        } else {
            -(1.0 - operating_point.cached_share).max(0.05).ln()
        };
        let waves = if operating_point.is_closed_loop {
            CLOSED_LOOP_ERROR
        } else {
            0.0
        };
        let missing = 1.0 / self.seen.requests.max(1) as f64 - 1.0 / FEWEST_FOR_A_P95 as f64;
        let few_requests = FEW_REQUESTS_WEIGHT * missing.max(0.0).sqrt();
        let width = |form: f64, held_out: f64, p95s: fn(&FittedRun) -> Option<[f64; 2]>| {
            let lack = 2.0 * (held_out.powi(2) - ERROR_BY_CHANCE.powi(2)).max(0.0).sqrt();
            let nearby = self.error_near(operating_point.running[0], p95s);
            form.hypot(lack.max(HELD_OUT_WEIGHT * held_out).max(nearby))
                .hypot(distance)
                .hypot(unstreamed)
                .hypot(few_requests)
        };
        Some([
            width(FIRST_TOKEN_FORM_ERROR, error.ttft, |run| run.ttft_ms)
                .hypot(untried_cache)
                .hypot(waves),
            width(
                LATER_TOKEN_FORM_ERROR,
                error.tpot.unwrap_or(error.ttft),
                |run| run.tpot_ms,
            ),
            width(
                FIRST_TOKEN_FORM_ERROR,
                error.stall.unwrap_or(error.ttft),
                |run| run.stall_ms,
            ),
        ])
    }

    /// How far the p95 was off, as a logarithm, in the fitted run whose batches were nearest in size.
    fn error_near(&self, running: u32, p95s: fn(&FittedRun) -> Option<[f64; 2]>) -> f64 {
        let apart = |a: f64, b: f64| (a / b).ln().abs();
        let distance = |run: &FittedRun| apart(run.running.max(1).into(), running.max(1).into());
        let nearest = (self.runs.iter()).min_by(|a, b| distance(a).total_cmp(&distance(b)));
        let p95s = nearest
            .filter(|run| run.requests >= FEWEST_FOR_A_P95)
            .and_then(p95s);
        let error = p95s.map(|[measured, modelled]| apart(measured, modelled));
        error.filter(|error| error.is_finite()).unwrap_or(0.0)
    }
}
