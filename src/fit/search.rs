//! Finds the costs and the limits with which the modelled server serves some runs as the real one
//! did.

use std::ops::Range;

use rayon::prelude::*;

use super::caches;
use super::decode_steps::{self, DecodeStep};
use super::observed::{Latency, Modelled, Observed, Request};
use crate::least_squares::minimise;
use crate::seed;
use crate::sim::model::costs::Costs;
use crate::sim::{QueueOrder, Settings};

const PARAMETERS: usize = 19;
/// The last two parameters bend the cost of the context. They are searched only at the end, since
/// they would otherwise follow the noise of runs that a straight line explains.
const STRAIGHT_PARAMETERS: usize = 17;
/// The position of `per_1000_context_tokens_ms` among the parameters.
const STRAIGHT_CONTEXT: usize = 4;
/// The quantiles of a run that the model must match, each as the mean over some ranks.
const BANDS: [Range<f64>; 6] = [
    0.02..0.2,
    0.2..0.45,
    0.45..0.7,
    0.7..0.88,
    0.88..0.93,
    0.93..0.975,
];
/// The last band holds the p95, which SLOs are mostly about.
const TAIL_WEIGHT: f64 = 3.0;
/// An error in a logarithm beyond this counts less than its square.
const LARGE_ERROR: f64 = 0.05;
/// The loss has several local minima, so the last search has this many starting points.
const STARTS: u64 = 12;
/// A time per token is measured more exactly than a first token's.
const PER_TOKEN_WEIGHT: f64 = 2.0;
/// A stall shows one step's length, but the network and the client add to it.
const STALL_WEIGHT: f64 = 0.3;
/// Requests are also compared in so many groups: by the length of their prompts, and along the run.
const GROUPS: usize = 5;
const GROUP_WEIGHT: f64 = 0.7;
/// The weight of the error in a run's cached share, beside the errors in its latencies.
const CACHE_WEIGHT: f64 = 6.0;
/// Holds a parameter that the runs say nothing about near its first guess.
const PRIOR_WEIGHT: f64 = 0.012;
const BATCH_TOKENS: [u32; 7] = [2048, 8192, 16_384, 4096, 1024, 512, 256];
/// A limit that the server did not publish is believed only if it cuts the loss to this share.
const GAIN_FOR_A_LIMIT: f64 = 0.8;

/// The cost of the context is bent only if that cuts the loss to this share.
const GAIN_FOR_A_BEND: f64 = 0.9;
/// A search ends with about this much loss for each run, even where its model is the true one.
const LOSS_BY_CHANCE: f64 = 0.025;
/// Another limit than the published one is believed only if it cuts the loss to this share.
const GAIN_OVER_THE_PUBLISHED: f64 = 0.6;

/// What a server has published. The search starts from these, and tries other values too.
#[derive(Clone, Copy, Default)]
pub struct Known {
    pub max_running: Option<usize>,
    pub batch_tokens: Option<u32>,
    pub kv_tokens: Option<u64>,
    pub block_tokens: Option<u32>,
    pub prefix_caching: Option<bool>,
    pub ranks: Option<u32>,
    pub ranks_in_step: bool,
    pub ranks_by_load: bool,
    pub prefills_first: bool,
}

#[derive(Clone)]
pub struct Fitted {
    pub settings: Settings,
    parameters: Vec<f64>,
    pub loss: f64,
}

impl Fitted {
    fn with_each(&self, settings: Vec<Settings>) -> Vec<Self> {
        settings
            .into_iter()
            .map(|settings| Self {
                settings,
                ..self.clone()
            })
            .collect()
    }
}

/// One cost that the search varies.
struct Parameter {
    field: fn(&mut Costs) -> &mut f64,
    guess: Guess,
}

/// Where the search for a cost starts.
enum Guess {
    Fixed(f64),
    /// The guessed time of a step, divided by this.
    StepOver(f64),
    /// The guessed time to prefill 1,000 tokens, divided by this.
    PrefillOver(f64),
}

const fn parameter(field: fn(&mut Costs) -> &mut f64, guess: Guess) -> Parameter {
    Parameter { field, guess }
}

const PARAMETER_TABLE: [Parameter; PARAMETERS] = [
    parameter(|costs| &mut costs.step_ms, Guess::StepOver(1.0)),
    parameter(|costs| &mut costs.per_request_ms, Guess::StepOver(300.0)),
    parameter(|costs| &mut costs.full_batch_ms, Guess::StepOver(30.0)),
    parameter(|costs| &mut costs.half_batch_tokens, Guess::Fixed(4.0)),
    parameter(
        |costs| &mut costs.per_1000_context_tokens_ms,
        Guess::StepOver(400.0),
    ),
    parameter(|costs| &mut costs.prefill_step_ms, Guess::StepOver(10.0)),
    parameter(
        |costs| &mut costs.per_1000_prefill_tokens_ms,
        Guess::PrefillOver(1.0),
    ),
    parameter(
        |costs| &mut costs.per_million_attended_tokens_ms,
        Guess::PrefillOver(50.0),
    ),
    parameter(|costs| &mut costs.overlap, Guess::Fixed(1.0)),
    parameter(|costs| &mut costs.delay_ms, Guess::Fixed(4.0)),
    parameter(
        |costs| &mut costs.delay_per_1000_prompt_tokens_ms,
        Guess::Fixed(3.0),
    ),
    parameter(|costs| &mut costs.random_delay_ms, Guess::Fixed(2.0)),
    parameter(|costs| &mut costs.front_end_ms, Guess::Fixed(0.5)),
    parameter(|costs| &mut costs.wander, Guess::Fixed(0.05)),
    parameter(
        |costs| &mut costs.per_1000_context_tokens_beside_prefill_ms,
        Guess::StepOver(150.0),
    ),
    parameter(
        |costs| &mut costs.per_1000_loaded_tokens_ms,
        Guess::PrefillOver(20.0),
    ),
    parameter(
        |costs| &mut costs.transfer_per_1000_tokens_ms,
        Guess::Fixed(2.0),
    ),
    parameter(|costs| &mut costs.full_context_ms, Guess::StepOver(1.0)),
    parameter(|costs| &mut costs.half_context_tokens, Guess::Fixed(8000.0)),
];

/// The search works on logarithms, so that no cost is negative and each moves by its own scale.
fn costs(logarithms: &[f64]) -> Costs {
    let mut costs = Costs::default();
    for (parameter, logarithm) in PARAMETER_TABLE.iter().zip(logarithms) {
        *(parameter.field)(&mut costs) = logarithm.clamp(-20.0, 14.0).exp();
    }
    // The overlap is searched as odds, which keeps it a share.
    costs.overlap /= 1.0 + costs.overlap;
    costs.wander = costs.wander.min(0.5);
    costs
}

/// A large error counts less than its square, so that what the model lacks does not bend the rest.
fn tempered(error: f64) -> f64 {
    error / (1.0 + (error / LARGE_ERROR).powi(2)).powf(0.25)
}

/// Guesses from the quickest requests, which met the least of any queue or batch.
fn first_guess(runs: &[Observed]) -> [f64; PARAMETERS] {
    let low = |value: fn(&Request) -> Option<f64>| {
        let requests = runs.iter().flat_map(|run| &run.requests);
        let mut values: Vec<f64> = requests.filter_map(value).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len() / 20).copied()
    };
    let per_output_token = |request: &Request| {
        Some(request.measured_ms(Latency::First)? / f64::from(request.output_tokens))
    };
    let per_1000_uncached = |request: &Request| {
        let cached = request.cached_tokens.unwrap_or(0);
        let uncached = request.prompt_tokens.saturating_sub(cached).max(1);
        Some(request.measured_ms(Latency::First)? * 1e3 / f64::from(uncached))
    };
    let per_token = low(|request| request.measured_ms(Latency::PerToken));
    let step = 0.8 * per_token.or_else(|| low(per_output_token)).unwrap_or(10.0);
    let prefill = 0.7 * low(per_1000_uncached).unwrap_or(50.0);
    let guesses = PARAMETER_TABLE.map(|parameter| match parameter.guess {
        Guess::Fixed(value) => value,
        Guess::StepOver(divisor) => step / divisor,
        Guess::PrefillOver(divisor) => prefill / divisor,
    });
    guesses.map(f64::ln)
}

/// One metric of one run: the requests that count, and the groups in which they are compared.
struct Target {
    run: usize,
    latency: Latency,
    members: Vec<usize>,
    groups: Vec<Vec<usize>>,
    figures: Vec<f64>,
}

impl Target {
    /// `values` has the logarithm of each member's latency.
    fn figures_of(&self, mut values: Vec<f64>) -> Vec<f64> {
        let mean = |values: &mut dyn Iterator<Item = f64>, count: usize| {
            values.sum::<f64>() / count as f64
        };
        let of_group = |group: &Vec<usize>| {
            GROUP_WEIGHT * mean(&mut group.iter().map(|index| values[*index]), group.len())
        };
        let mut figures: Vec<f64> = self.groups.iter().map(of_group).collect();
        values.sort_unstable_by(f64::total_cmp);
        let rank = |q: f64| (q * values.len() as f64) as usize;
        let bands = BANDS
            .iter()
            .map(|band| &values[rank(band.start)..rank(band.end).max(rank(band.start) + 1)]);
        figures.extend(bands.map(|band| mean(&mut band.iter().copied(), band.len())));
        *figures.last_mut().expect("there are bands") *= TAIL_WEIGHT;
        figures
    }
}

pub struct Search<'a> {
    runs: &'a [Observed],
    targets: Vec<Target>,
    decode_steps: Vec<DecodeStep>,
    guess: [f64; PARAMETERS],
}

impl<'a> Search<'a> {
    /// Every request is load, but only the measurements of those that `counts` picks are fitted.
    /// `counts` gets a request's index and its run.
    pub fn new(runs: &'a [Observed], counts: impl Fn(usize, &Observed) -> bool) -> Self {
        let mut targets = Vec::new();
        for (run, latency) in
            (0..runs.len()).flat_map(|run| Latency::ALL.map(|latency| (run, latency)))
        {
            let requests = &runs[run].requests;
            let value = |index: usize| requests[index].measured_ms(latency);
            let members: Vec<usize> = (0..requests.len())
                .filter(|index| counts(*index, &runs[run]) && value(*index).is_some())
                .collect();
            if members.len() < GROUPS {
                continue;
            }
            let in_time: Vec<usize> = (0..members.len()).collect();
            let mut by_length = in_time.clone();
            by_length.sort_by_key(|index| requests[members[*index]].prompt_tokens);
            let groups = [in_time, by_length].into_iter().flat_map(|order| {
                Vec::from_iter(order.chunks(order.len().div_ceil(GROUPS)).map(Vec::from))
            });
            let values = members
                .iter()
                .filter_map(|index| value(*index))
                .map(f64::ln)
                .collect();
            let mut target = Target {
                run,
                latency,
                groups: groups.collect(),
                members,
                figures: Vec::new(),
            };
            target.figures = target.figures_of(values);
            targets.push(target);
        }
        Self {
            runs,
            targets,
            decode_steps: runs
                .iter()
                .flat_map(|run| run.decode_steps.clone())
                .collect(),
            guess: first_guess(runs),
        }
    }

    fn residuals(&self, settings: &Settings, parameters: &[f64]) -> Vec<f64> {
        let settings = Settings {
            costs: costs(parameters),
            ..settings.clone()
        };
        let modelled: Vec<Vec<Modelled>> =
            self.runs.iter().map(|run| run.replay(&settings)).collect();
        let mut residuals = Vec::new();
        for target in &self.targets {
            let value = |index: &usize| {
                modelled[target.run][*index]
                    .times
                    .latency_ms(target.latency, &self.runs[target.run].requests[*index])
            };
            let figures = target.figures_of(
                target
                    .members
                    .iter()
                    .filter_map(value)
                    .map(f64::ln)
                    .collect(),
            );
            let weight = match target.latency {
                Latency::First => 1.0,
                Latency::PerToken => PER_TOKEN_WEIGHT,
                Latency::Stall => STALL_WEIGHT,
            };
            residuals.extend(
                figures
                    .iter()
                    .zip(&target.figures)
                    .map(|(model, real)| tempered((model - real) * weight)),
            );
        }
        let of_steps = self.step_errors(&settings.costs, settings.ranks);
        residuals.extend(of_steps.into_iter().map(tempered));
        residuals.extend(
            self.runs
                .iter()
                .zip(&modelled)
                .map(|(run, modelled)| CACHE_WEIGHT * cached_share_error(run, modelled)),
        );
        residuals.extend(self.prior_errors(parameters));
        residuals
    }

    fn step_errors(&self, costs: &Costs, ranks: u32) -> Vec<f64> {
        decode_steps::errors(
            &self.decode_steps,
            costs,
            ranks * self.runs[0].fleet.replicas,
        )
    }

    fn prior_errors(&self, parameters: &[f64]) -> Vec<f64> {
        let both = parameters.iter().zip(self.guess);
        both.map(|(own, guess)| PRIOR_WEIGHT * (own - guess))
            .collect()
    }

    pub fn refine(&self, from: &Fitted, rounds: usize) -> Fitted {
        let (parameters, loss) = minimise(&from.parameters, rounds, |parameters| {
            self.residuals(&from.settings, parameters)
        });
        Fitted {
            settings: Settings {
                costs: costs(&parameters),
                ..from.settings.clone()
            },
            parameters,
            loss,
        }
    }

    /// Whether `loss` is under `gain` times `other`. Small losses differ by any factor by chance, so
    /// the loss that chance gives is added to both.
    fn is_better(&self, loss: f64, other: f64, gain: f64) -> bool {
        let by_chance = LOSS_BY_CHANCE * self.runs.len() as f64;
        loss + by_chance < gain * (other + by_chance)
    }

    /// The best that some starts lead to, if it is better by `gain` than the best so far.
    fn best_of(&self, so_far: &Fitted, starts: Vec<Fitted>, rounds: usize, gain: f64) -> Fitted {
        let tried: Vec<Fitted> = starts
            .par_iter()
            .map(|start| self.refine(start, rounds))
            .collect();
        let best = tried.into_iter().min_by(|a, b| a.loss.total_cmp(&b.loss));

        best.filter(|best| self.is_better(best.loss, so_far.loss, gain))
            .unwrap_or(so_far.clone())
    }

    /// The first guess, with all that the server has published.
    pub fn start(&self, known: Known) -> Fitted {
        // The steps that only decoded need no simulation, so the search can start on their curve.
        let (parameters, _) = minimise(&self.guess[..STRAIGHT_PARAMETERS], 20, |parameters| {
            let of_steps = self.step_errors(&costs(parameters), known.ranks.unwrap_or(1));
            [of_steps, self.prior_errors(parameters)].concat()
        });
        let settings = Settings {
            slots: known.max_running.unwrap_or(usize::MAX),
            batch_tokens: known.batch_tokens.unwrap_or(BATCH_TOKENS[0]),
            kv_tokens: known.kv_tokens,
            block_tokens: known.block_tokens.unwrap_or(1),
            cache_tokens: if known.prefix_caching == Some(false) {
                0
            } else {
                u64::MAX
            },
            ranks: known.ranks.unwrap_or(1),
            ranks_in_step: known.ranks_in_step,
            ranks_by_load: known.ranks_by_load,
            prefills_first: known.prefills_first,
            costs: costs(&parameters),
            ..Settings::exact()
        };
        self.with_host_cache(Fitted {
            settings,
            parameters,
            loss: f64::MAX,
        })
    }

    pub fn with_host_cache(&self, mut fitted: Fitted) -> Fitted {
        if let Some(cache) = caches::host_cache(self.runs, &fitted.settings) {
            fitted.settings.host_cache_tokens = cache.tokens;
        }
        fitted
    }

    pub fn run(&self, known: Known) -> Fitted {
        let gain = |is_published: bool| {
            if is_published {
                GAIN_OVER_THE_PUBLISHED
            } else {
                GAIN_FOR_A_LIMIT
            }
        };
        let start = self.start(known);
        let mut best = self.refine(&start, 10);
        // A limit or a scheduler changes which costs fit, so each is tried from the first guess.
        let limits = self.limits(&best.settings, known);
        for is_published in [false, true] {
            let limited = limits.iter().filter(|(_, own)| *own == is_published);
            let limited = start.with_each(limited.map(|(settings, _)| settings.clone()).collect());
            best = self.best_of(&best, limited, 10, gain(is_published));
        }
        best = self.refine(&self.with_host_cache(best), 1);
        let changed = self.caches(&best.settings, known);
        best = self.best_of(&best, best.with_each(changed), 2, GAIN_FOR_A_LIMIT);
        // The budget of tokens and the scheduler each decide which of the other fits.
        for _ in 0..3 {
            let others = BATCH_TOKENS
                .into_iter()
                .filter(|own| *own != best.settings.batch_tokens);
            let changed = others.map(|batch_tokens| Settings {
                batch_tokens,
                ..best.settings.clone()
            });
            let is_published = known.batch_tokens.is_some();
            let rounds = if is_published { 2 } else { 8 };
            best = self.best_of(
                &best,
                best.with_each(changed.collect()),
                rounds,
                gain(is_published),
            );
            let loss_before = best.loss;
            let schedulers = self.schedulers(&best.settings);
            let others = [&start, &best]
                .map(|from| from.with_each(schedulers.clone()))
                .concat();
            best = self.best_of(&best, others, 10, GAIN_FOR_A_LIMIT);
            if best.loss == loss_before {
                break;
            }
        }
        let shaken = |start: u64| {
            let shake = |index: usize| 2.0 * seed::fraction(seed::mix(start, index as u64)) - 1.0;
            let parameters = (0..STRAIGHT_PARAMETERS)
                .map(|index| (best.parameters[index] + self.guess[index]) / 2.0 + shake(index))
                .collect();
            Fitted {
                parameters,
                ..best.clone()
            }
        };
        let starts = (1..STARTS).map(shaken).chain([best.clone()]).collect();
        let best = self.best_of(&best, starts, 16, 1.0);

        let best = self.without_needless_limits(best, &start.settings);
        self.with_bent_context(&best)
    }

    /// A limit may have won only because its search found better costs. So each is taken away again,
    /// and comes back only if those costs then fit clearly worse.
    fn without_needless_limits(&self, mut best: Fitted, published: &Settings) -> Fitted {
        let resets: [fn(&mut Settings, &Settings); 3] = [
            |own, published| own.slots = published.slots,
            |own, published| {
                own.kv_tokens = published.kv_tokens;
                // Only a cache that has an end can spill.
                if own.kv_tokens.is_none() {
                    own.host_cache_tokens = 0;
                }
            },
            |own, published| own.cache_tokens = published.cache_tokens,
        ];
        let limits = |own: &Settings| (own.slots, own.kv_tokens, own.cache_tokens);
        for reset in resets {
            let mut other = best.clone();
            reset(&mut other.settings, published);
            if limits(&other.settings) != limits(&best.settings) {
                best = self.best_of(&best, vec![other], 4, 1.0 / GAIN_FOR_A_LIMIT);
            }
        }
        best
    }

    /// Lets the first tokens of a batch's context cost more than the later ones, if the runs show that.
    fn with_bent_context(&self, best: &Fitted) -> Fitted {
        let bent = |from: &[f64]| Fitted {
            parameters: [from, &self.guess[STRAIGHT_PARAMETERS..]].concat(),
            ..best.clone()
        };
        let mut starts = vec![
            bent(&best.parameters),
            bent(&self.guess[..STRAIGHT_PARAMETERS]),
        ];
        // In these, the bent part starts with most of what the straight part had.
        for steps in [1.0, 4.0] {
            let mut start = bent(&best.parameters);
            start.parameters[STRAIGHT_PARAMETERS] += f64::ln(steps);
            start.parameters[STRAIGHT_CONTEXT] -= 2.0;
            starts.push(start);
        }
        self.best_of(best, starts, 16, GAIN_FOR_A_BEND)
    }

    /// The settings that differ from these in one way of scheduling.
    fn schedulers(&self, settings: &Settings) -> Vec<Settings> {
        let mut others = Vec::new();
        let mut add = |change: &dyn Fn(&mut Settings)| {
            let mut other = settings.clone();
            change(&mut other);
            others.push(other);
        };
        if !self.runs[0].fleet.is_split() {
            add(&|other| other.prefills_first ^= true);
        }
        // The first choice of these came before any limit was inferred.
        if settings.ranks > 1 {
            for (in_step, by_load) in [(true, false), (false, true), (true, true)] {
                add(&|other| {
                    other.ranks_in_step ^= in_step;
                    other.ranks_by_load ^= by_load;
                });
            }
        }
        if self.runs.iter().any(Observed::has_priorities) {
            for order in [QueueOrder::LowerFirst, QueueOrder::HigherFirst] {
                add(&|other| other.queue_order = order);
            }
        }
        others
    }

    /// A server that held requests back ran as many as it could: by their number, or by their
    /// tokens. Each comes with whether the server has published another value.
    fn limits(&self, settings: &Settings, known: Known) -> Vec<(Settings, bool)> {
        let engines = u64::from(settings.ranks * self.runs[0].fleet.replicas);
        let most = |amount: fn(&Request) -> u32, published: Option<u64>| {
            let most = self.runs.iter().map(|run| run.most_running(amount)).max()?;
            let is_other = |most: &u64| published.is_none_or(|own| own.abs_diff(*most) > own / 5);
            Some(most.div_ceil(engines))
                .filter(|most| *most > 0)
                .filter(is_other)
        };
        let mut limited = Vec::new();
        if let Some(slots) = most(
            |own| own.sequences,
            known.max_running.map(|slots| slots as u64),
        ) {
            let other = Settings {
                slots: slots as usize,
                ..settings.clone()
            };
            limited.push((other, known.max_running.is_some()));
        }
        if let Some(tokens) = most(
            |own| own.prompt_tokens + own.output_tokens * own.sequences,
            known.kv_tokens,
        ) {
            // Requests do not all end at once, and those that were preempted seem to run on.
            let has_preempted = self.runs.iter().any(Observed::has_long_stalls);
            let percents: &[u64] = if has_preempted { &[95, 88, 80] } else { &[95] };
            for percent in percents {
                let other = Settings {
                    kv_tokens: Some((tokens * percent / 100).max(1)),
                    ..settings.clone()
                };
                limited.push((other, known.kv_tokens.is_some()));
            }
        }
        limited
    }

    /// The settings to try for the prefix cache: none at all, or one of several sizes that forget.
    fn caches(&self, settings: &Settings, known: Known) -> Vec<Settings> {
        let requests = || self.runs.iter().flat_map(|run| &run.requests);
        if known.prefix_caching == Some(false)
            || requests().all(|request| request.blocks.is_empty())
        {
            return Vec::new();
        }
        let all_tokens: u64 = requests()
            .map(|request| u64::from(request.prompt_tokens))
            .sum();
        let mut sizes = Vec::new();
        if known.kv_tokens.is_none() {
            sizes.extend((1..8).map(|halvings| all_tokens >> halvings));
        }
        if known.prefix_caching.is_none() {
            sizes.push(0);
        }
        let limited = sizes.into_iter().map(|cache_tokens| Settings {
            cache_tokens,
            ..settings.clone()
        });
        // Without counts of hits, only the times can show a cache in the host's memory.
        let has_counts = requests().any(|request| request.cached_tokens.is_some());
        let kv_tokens = settings.kv_tokens.filter(|_| !has_counts);
        let larger = kv_tokens
            .into_iter()
            .flat_map(|tokens| [2, 4, 8, 16].map(|times| times * tokens));
        let with_host = larger
            .filter(|tokens| *tokens < all_tokens)
            .map(|host_cache_tokens| Settings {
                host_cache_tokens,
                ..settings.clone()
            });
        limited.chain(with_host).collect()
    }
}

/// The loss after a short search, which is enough to choose between layouts.
pub fn rough_loss(runs: &[Observed], known: Known) -> f64 {
    let search = Search::new(runs, |_, _| true);
    search.refine(&search.start(known), 10).loss
}

/// The model's cached share less the server's, over the requests for which the server gave a count.
pub fn cached_share_error(run: &Observed, modelled: &[Modelled]) -> f64 {
    let mut error = 0.0;
    let mut tokens = 0.0;
    for (request, modelled) in run.requests.iter().zip(modelled) {
        if let Some(cached) = request.cached_tokens {
            error += f64::from(modelled.cached_tokens) - f64::from(cached);
            tokens += f64::from(request.prompt_tokens);
        }
    }
    error / f64::max(tokens, 1.0)
}
