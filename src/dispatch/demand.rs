//! What to ask of the server for one row of a trace, or why to ask nothing.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::keyword::{Keyword, keywords};
use crate::trace::{Losses, Outcome, Reason, Row};
use crate::units::{from_micros, micros};

/// Where the recorded client hung up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cancel {
    AfterTokens(u32),
    After(Duration),
}

keywords! {
    /// What to do with a request that the server's context cannot hold.
    Overflow, "choice" {
        Stop = "stop",
        Skip = "skip",
        Clamp = "clamp",
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Demand {
    pub input: u32,
    /// The output tokens of all sequences together.
    pub output: u32,
    pub cancel: Option<Cancel>,
    /// How the request that is sent falls short of its row.
    pub losses: Losses,
}

impl Demand {
    pub fn with_output_of_at_most(self, tokens: u32) -> Self {
        let output = self.output.min(tokens);
        let cancel = match self.cancel {
            Some(Cancel::AfterTokens(_)) => Some(Cancel::AfterTokens(output)),
            other => other,
        };
        Self {
            output,
            cancel,
            ..self
        }
    }

    pub fn of(row: &Row) -> Result<Self, Reason> {
        // A row of a run is replayed with its planned counts, whatever became of the request.
        let planned = row.run.planned_input_tokens.is_some();
        if !planned
            && (row.served.outcome == Some(Outcome::Skipped)
                || row.failed() && row.served.output_tokens.unwrap_or(0) == 0)
        {
            return Err(Reason::SourceFailed);
        }
        let input = row.asked_input().ok_or(Reason::NoTokenCounts)?.max(1);
        let cancelled = row.served.outcome == Some(Outcome::Cancelled) && row.run.reason.is_none();
        let (output, cancel) = match row.asked_output() {
            output if cancelled && (output.unwrap_or(0) == 0 || !row.shape.stream) => (
                0,
                Some(Cancel::After(from_micros(row.served.e2e_us.unwrap_or(0)))),
            ),
            _ if !row.shape.api.generates() => (0, None),
            None => return Err(Reason::NoTokenCounts),
            // No server takes a cap of zero.
            Some(output) => (
                output.max(1),
                cancelled.then_some(Cancel::AfterTokens(output)),
            ),
        };
        Ok(Self {
            input,
            output,
            cancel,
            losses: Losses::default(),
        })
    }
}

/// A row's demand, or the reason why it has none, in a form that can be spilled. The default is for
/// a row that the schedule leaves out.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct StoredDemand {
    input: u32,
    output: u32,
    /// When the client hangs up, in tokens or microseconds, as `kind` says.
    cancel_after: i64,
    losses: Losses,
    kind: u32,
    /// The index of the reason in the list of all reasons.
    reason: u32,
}

impl StoredDemand {
    const SKIPPED: u32 = 1;
    const WHOLE: u32 = 2;
    const CANCELLED_BY_TOKENS: u32 = 3;
    const CANCELLED_BY_TIME: u32 = 4;

    pub fn of(demand: Result<Demand, Reason>) -> Self {
        let Demand {
            input,
            output,
            cancel,
            losses,
        } = match demand {
            Ok(demand) => demand,
            Err(reason) => {
                return Self {
                    kind: Self::SKIPPED,
                    reason: reason as u32,
                    ..Self::default()
                };
            }
        };
        let (kind, cancel_after) = match cancel {
            None => (Self::WHOLE, 0),
            Some(Cancel::AfterTokens(tokens)) => (Self::CANCELLED_BY_TOKENS, tokens.into()),
            Some(Cancel::After(wait)) => (Self::CANCELLED_BY_TIME, micros(wait)),
        };
        Self {
            input,
            output,
            cancel_after,
            kind,
            losses,
            reason: 0,
        }
    }

    pub fn get(self) -> Option<Result<Demand, Reason>> {
        let cancel = match self.kind {
            Self::SKIPPED => return Some(Err(Reason::ALL[self.reason as usize])),
            Self::WHOLE => None,
            Self::CANCELLED_BY_TOKENS => Some(Cancel::AfterTokens(self.cancel_after as u32)),
            Self::CANCELLED_BY_TIME => Some(Cancel::After(from_micros(self.cancel_after))),
            _ => return None,
        };
        Some(Ok(Demand {
            input: self.input,
            output: self.output,
            cancel,
            losses: self.losses,
        }))
    }

    pub fn is_sent(self) -> bool {
        self.kind >= Self::WHOLE
    }
}
