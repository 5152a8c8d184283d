//! Which level a sweep tries next: it doubles until the server gives way, and then narrows.

use super::step::{Cause, Step, StepStatus};
use crate::analysis::policy::{MAX_SHARES, SEARCH_FLOOR, SEARCH_PRECISION};
use crate::keyword::keywords;

keywords! {
    /// The flag that a sweep varies.
    Over, "quantity" {
        Load = "load",
        Speed = "speed",
        Rate = "rate",
        Concurrency = "concurrency",
    }
}

keywords! {
    Stop, "stop reason" {
        Running = "running",
        Converged = "converged",
        LevelsDone = "levels_done",
        MaxLevel = "max_level",
        MaxSteps = "max_steps",
        NothingPassed = "nothing_passed",
        ClientLimit = "client_limit",
        Unresolved = "unresolved",
        Interrupted = "interrupted",
        Error = "error",
        ServerGone = "server_gone",
    }
}

#[derive(Clone, Debug)]
pub struct Search {
    pub over: Over,
    /// In rising order. If there are any, they are tried and no others.
    pub levels: Vec<f64>,
    pub start: f64,
    pub max_level: f64,
    pub max_steps: usize,
}

/// The floor and the ceiling of the search. The ceiling is the lowest step that the server did not
/// sustain, and the floor is the highest step below that.
fn floor_and_ceiling(steps: &[Step]) -> (Option<&Step>, Option<&Step>) {
    let by_level = |a: &&Step, b: &&Step| a.level.total_cmp(&b.level);
    // With too few requests a step shows nothing, but a heavier one may have enough.
    let is_sustained =
        |step: &&Step| step.status == StepStatus::Pass || step.cause == Some(Cause::TooFew);
    let ceiling = steps
        .iter()
        .filter(|step| !is_sustained(step))
        .min_by(by_level);
    let floor = steps
        .iter()
        .filter(|step| ceiling.is_none_or(|top| step.level < top.level))
        .max_by(by_level);
    (floor, ceiling)
}

impl Search {
    /// Three significant digits, or a whole number of slots.
    fn rounded(&self, level: f64) -> f64 {
        if self.over == Over::Concurrency {
            level.round().max(1.0)
        } else {
            format!("{level:.2e}").parse().unwrap_or(level)
        }
    }

    /// The level that decides the capacity, if it had too few requests and the trace has more to
    /// give.
    pub fn needs_another_share(&self, steps: &[Step]) -> Option<f64> {
        let floor = floor_and_ceiling(steps).0?;
        let shares_left =
            floor.runs.len() < MAX_SHARES && floor.level * (floor.runs.len() as f64) < 1.0;
        (self.over == Over::Load && floor.cause == Some(Cause::TooFew) && shares_left)
            .then_some(floor.level)
    }

    /// `steps` are in the order in which they ran.
    pub fn next(&self, steps: &[Step]) -> Result<f64, Stop> {
        if steps
            .last()
            .is_some_and(|step| step.cause == Some(Cause::ServerGone))
        {
            return Err(Stop::ServerGone);
        }
        if !self.levels.is_empty() {
            return self
                .levels
                .get(steps.len())
                .copied()
                .ok_or(Stop::LevelsDone);
        }
        let Some(last) = steps.last() else {
            return Ok(self.start);
        };
        let (floor, ceiling) = floor_and_ceiling(steps);
        let stays_too_few = matches!(steps, [.., before, last] if last.cause == Some(Cause::TooFew)
            && before.cause == last.cause && last.total.requests == before.total.requests);
        if stays_too_few || last.cause == Some(Cause::Untrusted) {
            return Err(Stop::Unresolved);
        }
        let (level, or_else) = match (floor, ceiling) {
            (_, None) => ((last.level * 2.0).min(self.max_level), Stop::MaxLevel),
            (None, Some(top)) if top.level / 2.0 < self.start * SEARCH_FLOOR => {
                return Err(Stop::NothingPassed);
            }
            (None, Some(top)) => (top.level / 2.0, Stop::NothingPassed),
            (Some(bottom), Some(top)) => {
                let stop = match top.status {
                    StepStatus::ClientLimited => Stop::ClientLimit,
                    _ if top.bounds_capacity() && bottom.status == StepStatus::Pass => {
                        Stop::Converged
                    }
                    _ => Stop::Unresolved,
                };
                if top.level <= bottom.level * SEARCH_PRECISION {
                    return Err(stop);
                }
                (self.rounded((bottom.level * top.level).sqrt()), stop)
            }
        };
        let level = if self.over == Over::Concurrency {
            level.floor().max(1.0)
        } else {
            level
        };
        if steps.iter().any(|step| step.level == level) {
            Err(or_else)
        } else if steps.len() >= self.max_steps {
            Err(Stop::MaxSteps)
        } else {
            Ok(level)
        }
    }
}
