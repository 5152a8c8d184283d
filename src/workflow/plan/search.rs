//! Finds, in virtual time, the fewest replicas that meet the SLOs on one window of a trace.

use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::analysis::capacity::CurvePoint;
use crate::analysis::{self, Criteria, Report, SloResult, SloStatus};
use crate::dispatch::Schedule;
use crate::fit::ServerModel;
use crate::sim::model::router::{ModelledFleet, Router};
use crate::trace::{Name, classes};
use crate::workflow::predict::Predictor;

const MOST_REPLICAS: u32 = 4096;

/// The classes that are judged in a window. The other classes only add load.
pub enum JudgedClasses {
    All,
    /// The classes that have enough requests in the window, except the listed ones.
    FrequentExcept(Vec<Name>),
    Only(Vec<Name>),
}

impl JudgedClasses {
    fn includes(&self, result: &SloResult) -> bool {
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
    router: Router,
    /// The fleets that were tried, by their number of replicas.
    tried: RefCell<BTreeMap<u32, Trial>>,
}

#[derive(Clone)]
struct Trial {
    point: CurvePoint,
    /// Whether the replicas nearly never ran more than one request at once.
    is_idle: bool,
}

/// A class with too few requests to be judged still counts with the value that it has.
fn is_met(result: &SloResult) -> bool {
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
        router: Router,
        judged: &'a JudgedClasses,
    ) -> Self {
        Self {
            judged,
            model,
            schedule,
            criteria,
            router,
            tried: RefCell::default(),
        }
    }

    fn predictor(&self, replicas: u32) -> Predictor<'a> {
        Predictor {
            model: self.model,
            schedule: self.schedule,
            fleet: ModelledFleet {
                replicas,
                router: self.router,
            },
        }
    }

    fn try_out(&self, replicas: u32) -> Trial {
        let mut tried = self.tried.borrow_mut();
        let trial = tried.entry(replicas).or_insert_with(|| {
            let likely = self.predictor(replicas).likely();
            let mut slos = analysis::likely_slos(&likely.measured, self.criteria);
            slos.retain(|result| self.judged.includes(result));
            let meets_slos = slos.iter().all(is_met);
            let cached_share = likely.measured.cached_share();
            Trial {
                point: CurvePoint {
                    router: self.router.to_string(),
                    replicas,
                    meets_slos,
                    cached_share,
                    slos,
                },
                is_idle: likely.running[1] <= 1,
            }
        });
        trial.clone()
    }

    pub fn point(&self, replicas: u32) -> CurvePoint {
        self.try_out(replicas).point
    }

    pub fn report(&self, replicas: u32) -> Report {
        self.predictor(replicas).evidence(self.criteria).0.decide()
    }

    /// The fewest replicas that meet the SLOs, searched from `guess`. The error is the largest
    /// fleet that was tried.
    pub fn fewest(&self, guess: u32) -> Result<u32, CurvePoint> {
        let meets = |replicas| self.point(replicas).meets_slos;
        // Strides double away from the guess, until one fleet misses and a larger one meets.
        let (mut misses, mut enough) = (guess, guess);
        let mut stride = 1;
        while !meets(enough) {
            // A rare class can still wait on replicas that are mostly idle, so the search gives up
            // only after trying the largest fleet.
            let largest = MOST_REPLICAS
                .min(self.schedule.entries.len() as u32)
                .max(enough);
            let is_idle = self.try_out(enough).is_idle;
            if (is_idle && enough > 1 || enough == largest) && !meets(largest) {
                return Err(self.point(largest));
            }
            misses = enough;
            enough = (enough + stride).min(MOST_REPLICAS);
            stride *= 2;
        }
        while misses > 0 && meets(misses) {
            enough = misses;
            misses = misses.saturating_sub(stride);
            stride *= 2;
        }
        while enough - misses > 1 {
            let middle = misses.midpoint(enough);
            if meets(middle) {
                enough = middle
            } else {
                misses = middle
            }
        }
        Ok(enough)
    }

    /// A fleet that meets the SLOs only by luck, or within the model's error, gets one replica
    /// more.
    pub fn safe(&self, fewest: u32) -> (u32, Report) {
        let lucky = |replicas: &u32| {
            !self.point(*replicas).meets_slos || !self.point(replicas + 1).meets_slos
        };
        let mut replicas = (fewest..fewest + 4)
            .find(|replicas| !lucky(replicas))
            .unwrap_or(fewest);
        let mut report = self.report(replicas);
        if !is_sure(&report) && replicas == fewest {
            replicas += 1;
            report = self.report(replicas);
        }
        (replicas, report)
    }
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
