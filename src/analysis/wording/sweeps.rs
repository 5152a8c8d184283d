//! Why a step of a sweep passed or not, and the headlines of a sweep and of a choice among several.

use std::fmt::{self, Display, Formatter};

use crate::analysis::capacity::{ChoiceHeadline, StepReason, SweepEnd, SweepHeadline};
use crate::units::{counted, money, percent, quantity, span};

impl Display for StepReason {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::SlosMet => write!(out, "every SLO is met"),
            Self::Caveat(detail) => detail.fmt(out),
            Self::SloMissed(result) => {
                write!(
                    out,
                    "{} misses {}: {}",
                    result.class, result.slo, result.reason
                )
            }
            Self::Errors {
                class,
                rate,
                failures,
            } => {
                write!(
                    out,
                    "{} of {} failed ({failures})",
                    percent(*rate),
                    class.as_deref().unwrap_or("the requests")
                )
            }
            Self::QueueGrew => write!(out, "the queue kept growing"),
            Self::FellBehind { served } => {
                write!(
                    out,
                    "the server kept up with {} of the scheduled rate",
                    percent(*served)
                )
            }
            Self::TooShort { median_s } => {
                write!(
                    out,
                    "too short to show a sustained load, as one request takes {}",
                    span(*median_s)
                )
            }
            Self::TooClose { first, repeat } => {
                write!(
                    out,
                    "too close to call: one run gave {first} and the next {repeat}"
                )
            }
        }
    }
}

impl Display for SweepHeadline {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        if self.is_unfinished {
            write!(out, "unfinished; so far, ")?;
        }
        let over = self.over;
        match &self.end {
            SweepEnd::ServerGone(step) => write!(out, "at {over} {}, {}", step.level, step.reason),
            SweepEnd::Withheld(detail) => detail.fmt(out),
            SweepEnd::Passed { level, rate, bound } => {
                let [at_most, at_least] = if bound.is_none() {
                    ["at most ", "at least "]
                } else {
                    [""; 2]
                };
                if let Some(sizing) = &self.sizing {
                    write!(
                        out,
                        "the peak needs {at_most}{}",
                        counted(sizing.replicas, "replica")
                    )?;
                    if sizing.spares > 0 {
                        write!(out, " ({} of them spare)", sizing.spares)?;
                    }
                    if let Some(cost) = sizing.hourly_cost {
                        write!(out, ", at {} an hour", money(cost))?;
                    }
                    if let Some(fewer) = sizing.replicas_without_refused {
                        write!(
                            out,
                            ", or {fewer} if the refused requests were only retries"
                        )?;
                    }
                    write!(out, "; ")?;
                }
                write!(
                    out,
                    "one replica serves {at_least}{} requests/s ({over} {level})",
                    quantity(*rate)
                )?;
                if let Some(cost) = self.cost_per_1000
                    && self.sizing.is_none()
                {
                    write!(out, ", at {at_most}{} per 1,000 requests", money(cost))?;
                }
                match bound {
                    Some(bound) => write!(out, "; at {over} {}, {}", bound.level, bound.reason),
                    None => write!(out, "; nothing failed, so the server may take more"),
                }
            }
            SweepEnd::NonePassed { lowest, undecided } => {
                write!(
                    out,
                    "no level passed; at {over} {}, {}",
                    lowest.level, lowest.reason
                )?;
                if let Some(step) = undecided {
                    write!(out, "; at {}, {}", step.level, step.reason)?;
                }
                Ok(())
            }
            SweepEnd::NoneJudged(Some(reason)) => write!(out, "no level could be judged: {reason}"),
            SweepEnd::NoneJudged(None) => {
                write!(out, "no level could be judged: no step was finished")
            }
        }
    }
}

impl Display for ChoiceHeadline {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Caveat(detail) => detail.fmt(out),
            Self::NonePassed => write!(out, "none passed at any level"),
            Self::Cheapest {
                names,
                fleet_cost,
                cost,
                not_pushed,
            } => {
                match names.as_slice() {
                    [name] => write!(out, "{name} is the cheapest that passes: ")?,
                    _ => write!(out, "a tie between {}: ", names.join(" and "))?,
                }
                if let Some(cost) = fleet_cost {
                    write!(out, "{} an hour for the peak, and ", money(*cost))?;
                }
                match (cost.cost_per_1000, cost.cost_per_1000_at_full_load) {
                    (Some(cost), _) => write!(out, "{} per 1,000 requests", money(cost))?,
                    (None, cost) => write!(
                        out,
                        "{} per 1,000 requests at full load",
                        money(cost.unwrap_or(0.0))
                    )?,
                }
                if let Some(name) = not_pushed {
                    write!(out, "; {name} was not pushed to its limit")?;
                }
                Ok(())
            }
        }
    }
}
