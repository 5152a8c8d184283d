//! Finds, in virtual time, the fewest replicas that meet the SLOs on one window of a trace.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use rayon::prelude::*;

use crate::analysis::capacity::CurvePoint;
use crate::analysis::{self, Criteria, Report, SloResult, SloStatus};
use crate::dispatch::Schedule;
use crate::fit::ServerModel;
use crate::sim::model::fleet::ModelledFleet;
use crate::trace::{Name, classes};
use crate::workflow::predict::Predictor;

const MOST_REPLICAS: u32 = 4096;
/// A large fleet that is within its model's error of a miss grows by this share, since one replica
/// would hardly help. Intervals allow for a server that is 4% slower, and this is twice that.
const MARGIN: f64 = 0.08;
/// A latency that keeps this share of its value has hardly fallen.
const HARDLY_LESS: f64 = 0.85;

/// The classes that are judged in a window. The other classes only add load.
pub enum JudgedClasses {
    All,
    /// The classes that have enough requests in the window, except the listed ones.
    FrequentExcept(Vec<Name>),
    Only(Vec<Name>),
}

impl JudgedClasses {
    pub fn includes(&self, result: &SloResult) -> bool {
        let is_among = |names: &[Name]| {
            names
                .iter()
                .any(|name| classes::includes(name, &result.class))
        };
        match self {
            Self::All => true,
            Self::FrequentExcept(_) if result.slo.pooled_as().is_some() => true,
            Self::FrequentExcept(rare) => !is_among(rare) && !result.has_too_few(),
            Self::Only(rare) => is_among(rare),
        }
    }
}

pub struct FleetSearch<'a> {
    judged: &'a JudgedClasses,
    model: &'a ServerModel,
    schedule: &'a Schedule,
    criteria: &'a Criteria,
    /// What a prefill replica costs, in decode replicas.
    price_of_prefill: f64,
    tried: Trials,
}

/// The fleets that have been simulated with one model on one schedule. Its clones share them.
#[derive(Clone, Default)]
pub struct Trials(Arc<Mutex<BTreeMap<ModelledFleet, Trial>>>);

#[derive(Clone)]
struct Trial {
    point: CurvePoint,
    /// The p95 of the requests that ran at once on a replica.
    running: u32,
}

impl Trial {
    fn is_idle(&self) -> bool {
        self.running <= 1
    }
}

/// A class with too few requests to be judged still counts with the value that it has.
pub fn is_met(result: &SloResult) -> bool {
    result.status != SloStatus::Missed && result.strain() <= 1.0
}

/// The SLO that is nearest to its limit, or furthest beyond it.
pub fn tightest(slos: &[SloResult]) -> Option<&SloResult> {
    slos.iter().max_by(|a, b| a.strain().total_cmp(&b.strain()))
}

impl<'a> FleetSearch<'a> {
    pub fn new(
        model: &'a ServerModel,
        schedule: &'a Schedule,
        criteria: &'a Criteria,
        price_of_prefill: f64,
        judged: &'a JudgedClasses,
    ) -> Self {
        Self {
            judged,
            model,
            schedule,
            criteria,
            price_of_prefill,
            tried: Trials::default(),
        }
    }

    pub fn sharing(self, trials: &Trials) -> Self {
        Self {
            tried: trials.clone(),
            ..self
        }
    }

    fn predictor(&self, fleet: ModelledFleet) -> Predictor<'a> {
        Predictor {
            model: self.model,
            schedule: self.schedule,
            fleet,
        }
    }

    fn try_out(&self, fleet: ModelledFleet) -> Trial {
        let tried = || self.tried.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(trial) = tried().get(&fleet) {
            return trial.clone();
        }
        let likely = self.predictor(fleet).likely(false);
        let mut slos = analysis::likely_slos(&likely.measured, self.criteria);
        slos.retain(|result| self.judged.includes(result));
        let trial = Trial {
            point: CurvePoint {
                model: None,
                router: fleet.router.to_string(),
                replicas: fleet.replicas,
                prefill_replicas: fleet.prefill_replicas,
                meets_slos: slos.iter().all(is_met),
                cached_share: likely.measured.cached_share(),
                slos,
            },
            running: likely.running[1],
        };
        tried().insert(fleet, trial.clone());
        trial
    }

    pub fn point(&self, fleet: ModelledFleet) -> CurvePoint {
        self.try_out(fleet).point
    }

    pub fn running_on(&self, fleet: ModelledFleet) -> u32 {
        self.try_out(fleet).running
    }

    /// Whether the first of these fleets meets the SLOs. Idle cores try the later ones, which the
    /// search may need next, so that its result does not depend on their number.
    fn first_meets(&self, fleets: impl IntoIterator<Item = ModelledFleet>) -> bool {
        let mut fleets = fleets.into_iter();
        let first = fleets.next().expect("there is a fleet to try");
        let is_new = |fleet: &ModelledFleet| {
            self.tried
                .0
                .lock()
                .is_ok_and(|own| !own.contains_key(fleet))
        };
        if is_new(&first) {
            let next = fleets.filter(is_new).take(rayon::current_num_threads() - 1);
            let all = Vec::from_iter([first].into_iter().chain(next));
            all.into_par_iter()
                .for_each(|fleet| drop(self.try_out(fleet)));
        }
        self.point(first).meets_slos
    }

    pub fn report(&self, fleet: ModelledFleet) -> Report {
        self.predictor(fleet).evidence(self.criteria).0.decide()
    }

    /// The least count, up to `most`, for which `fleet` meets the SLOs, searched from `guess`. The
    /// error is the largest fleet that was tried.
    fn least_count(
        &self,
        fleet: &dyn Fn(u32) -> ModelledFleet,
        guess: u32,
        most: u32,
    ) -> Result<u32, ModelledFleet> {
        let meets = |counts: &[u32]| {
            self.first_meets(counts.iter().map(|own| fleet((*own).clamp(1, most))))
        };
        // Strides double away from the guess, until one fleet misses and a larger one meets.
        let (mut misses, mut enough) = (guess.min(most), guess.min(most));
        let mut stride = 1 + guess / 16;
        while !meets(&[
            enough,
            enough + stride,
            enough + 3 * stride,
            enough + 7 * stride,
        ]) {
            // A rare class can still wait on replicas that are mostly idle, so the search gives up
            // only after trying the largest fleet.
            let is_idle = self.try_out(fleet(enough)).is_idle();
            let is_hopeless = is_idle && enough > 1 || enough > 8 * (guess + 1) || enough == most;
            if is_hopeless && !meets(&[most]) {
                return Err(fleet(most));
            }
            misses = enough;
            enough = (enough + stride).min(most);
            stride *= 2;
        }
        while misses > 0
            && meets(&[
                misses,
                misses.saturating_sub(stride),
                misses.saturating_sub(3 * stride),
            ])
        {
            enough = misses;
            misses = misses.saturating_sub(stride);
            stride *= 2;
        }
        while enough - misses > 1 {
            let middle = misses.midpoint(enough);
            if meets(&[middle, middle.midpoint(enough), misses.midpoint(middle)]) {
                enough = middle
            } else {
                misses = middle
            }
        }
        Ok(enough)
    }

    fn price(&self, fleet: ModelledFleet) -> f64 {
        f64::from(fleet.replicas) + self.price_of_prefill * f64::from(fleet.prefill_replicas)
    }

    /// The cheapest fleet that meets the SLOs, searched from `guess`. The error is the largest fleet
    /// that was tried.
    pub fn cheapest(&self, guess: ModelledFleet) -> Result<ModelledFleet, ModelledFleet> {
        let most = MOST_REPLICAS
            .min(self.schedule.entries.len() as u32)
            .max(guess.replicas);
        let of = |prefill_replicas, replicas| ModelledFleet {
            prefill_replicas,
            replicas,
            ..guess
        };
        if !guess.is_split() {
            return Ok(of(
                0,
                self.least_count(&|count| of(0, count), guess.replicas, most)?,
            ));
        }
        let larger = guess.replicas.max(guess.prefill_replicas);
        let even = self.least_count(&|count| of(count, count), larger, most)?;
        let mut best = of(even, even);
        // Each pool needs at least what it needs beside an ample other one.
        let ample = 2 * even;
        let least_prefill = self
            .least_count(&|count| of(count, ample), even, ample)
            .unwrap_or(even);
        let least_decode = self
            .least_count(&|count| of(ample, count), even, ample)
            .unwrap_or(even);
        for prefill in least_prefill..=ample {
            let spare_money = self.price(best) - self.price(of(prefill, 0));
            let most_decode = ((spare_money - 1e-9).floor().max(0.0) as u32).min(ample);
            if most_decode < least_decode {
                break;
            }
            if let Ok(decode) =
                self.least_count(&|count| of(prefill, count), least_decode, most_decode)
            {
                best = of(prefill, decode);
            }
        }
        Ok(best)
    }

    /// The fleet with one replica more, in the pool where that helps most.
    fn one_more(&self, fleet: ModelledFleet) -> ModelledFleet {
        let more_decode = ModelledFleet {
            replicas: fleet.replicas + 1,
            ..fleet
        };
        let more_prefill = ModelledFleet {
            replicas: fleet.replicas,
            ..fleet.plus(1)
        };
        let strain = |fleet| tightest(&self.point(fleet).slos).map_or(0.0, SloResult::strain);
        if fleet.is_split() && strain(more_prefill) < strain(more_decode) {
            more_prefill
        } else {
            more_decode
        }
    }

    /// Whether the router piles requests up so that twice the replicas would hardly help. No run on one
    /// replica can confirm such a fleet, and no further replica makes it safe.
    pub fn is_held_back_by_its_router(&self, fleet: ModelledFleet) -> bool {
        let strain = |fleet| tightest(&self.point(fleet).slos).map_or(0.0, SloResult::strain);
        let doubled = fleet.plus(fleet.replicas);
        fleet.router.follows_prefixes()
            && !self.try_out(doubled).is_idle()
            && strain(doubled) > HARDLY_LESS * strain(fleet)
    }

    fn with_margin(&self, fleet: ModelledFleet) -> ModelledFleet {
        let grown = |replicas: u32| (f64::from(replicas) * (1.0 + MARGIN)) as u32;
        let next = self.one_more(fleet);
        ModelledFleet {
            replicas: next.replicas.max(grown(fleet.replicas)),
            prefill_replicas: next.prefill_replicas.max(grown(fleet.prefill_replicas)),
            ..fleet
        }
    }

    /// A fleet that meets the SLOs only by luck, or within the model's error, gets a margin.
    pub fn safe(&self, cheapest: ModelledFleet, spares: u32) -> (ModelledFleet, Report) {
        let is_steady = |fleet: &ModelledFleet| {
            let all = [*fleet, self.one_more(*fleet), fleet.plus(spares)];
            (0..all.len()).all(|first| self.first_meets(all[first..].to_vec()))
        };
        let steady_from = |first: ModelledFleet| {
            let larger = std::iter::successors(Some(first), |fleet| Some(self.one_more(*fleet)));
            larger.take(6).find(is_steady)
        };
        let mut fleet = steady_from(cheapest).unwrap_or(cheapest);
        let mut report = self.report(fleet);
        let with_margin = self.with_margin(cheapest);
        if !is_sure(&report)
            && !fleet.holds(with_margin)
            && let Some(larger) = steady_from(with_margin)
        {
            fleet = larger;
            report = self.report(fleet);
        }
        (fleet, report)
    }
}

/// About the replicas that a schedule keeps busy, if nothing is cached. A search that starts far
/// below its answer would hold nearly all requests in its queues at once.
pub fn busy_replicas(model: &ServerModel, schedule: &Schedule) -> u32 {
    let (costs, limits) = (&model.costs, &model.limits);
    let mut work_ms = 0.0;
    let mut span_us = 1;
    for (entry, demand) in schedule.planned() {
        let (input, output) = (f64::from(demand.input), f64::from(demand.output));
        let fitting = limits
            .kv_tokens
            .map_or(f64::MAX, |all| all as f64 / (input + output));
        let batch = fitting
            .min(limits.max_running.map_or(f64::MAX, f64::from))
            .max(1.0);
        let per_token_ms = (costs.step_ms + costs.full_context_ms) / batch
            + costs.per_request_ms
            + costs.per_1000_context_tokens_ms * input / 1e3;
        work_ms += costs.per_1000_prefill_tokens_ms * input / 1e3 + per_token_ms * output;
        span_us = span_us.max(entry.scheduled_us);
    }
    let ranks = work_ms * 1e3 / span_us.max(1_000_000) as f64;
    ((ranks / f64::from(model.scheduler.ranks)).ceil() as u32).clamp(1, MOST_REPLICAS)
}

pub fn is_sure(report: &Report) -> bool {
    report
        .slos
        .iter()
        .filter(|result| result.requests > 0)
        .all(|result| {
            result
                .interval_ms
                .is_some_and(|[_, high]| high <= result.limit)
        })
}
