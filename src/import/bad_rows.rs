//! A bad record stops the import or, on request, is left out and counted. Either way the user is
//! told its line or row.

use super::hints::Hints;
use crate::error::{Place, ReadError};
use crate::trace::Missing;
use crate::units::counted;

const MOST_NAMED: usize = 5;

pub struct BadRows {
    are_skipped: bool,
    count: u64,
    first: Vec<String>,
}

impl BadRows {
    pub fn new(hints: &Hints) -> Self {
        Self {
            are_skipped: hints.skip_bad_rows,
            count: 0,
            first: Vec::new(),
        }
    }

    pub fn reject(&mut self, place: Place, problem: &str) -> Result<(), ReadError> {
        if !self.are_skipped {
            let noun = place.noun();
            return Err(place.has(format!(
                "{problem}. Mend the {noun}, or leave such rows out with --skip-bad-rows"
            )));
        }
        self.leave_out(place, problem);
        Ok(())
    }

    /// Counts a row that is left out whatever the user has asked for.
    pub fn leave_out(&mut self, place: Place, problem: &str) {
        self.count += 1;
        if self.first.len() < MOST_NAMED {
            self.first.push(format!("{place}: {problem}"));
        }
    }

    /// The number of requests that were left out. The remaining rows carry this count.
    pub fn missing(&self) -> Missing {
        Missing {
            dropped_requests: u32::try_from(self.count).unwrap_or(u32::MAX),
            ..Missing::default()
        }
    }

    pub fn note(&self) -> Option<String> {
        (self.count > 0).then(|| {
            format!(
                "left out {}: {}",
                counted(self.count, "bad row"),
                self.first.join("; ")
            )
        })
    }
}
