//! A server's own token counts. Gateways fill in zeros for what they do not know, and some servers
//! give an estimate first, so the last count that is not zero stands.

use super::json::Json;

/// The counts of one event.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// The whole prompt, its cached part included.
    pub input: Option<u32>,
    /// The whole output, its reasoning included.
    pub output: Option<u32>,
    pub cached: Option<u32>,
    pub reasoning: Option<u32>,
}

impl Usage {
    pub fn of(input: &Json, output: &Json) -> Self {
        Self {
            input: input.count(),
            output: output.count(),
            ..Self::default()
        }
    }

    /// Some servers leave reasoning out of the output's count, which their total then shows.
    pub fn with_total(self, total: &Json) -> Self {
        let (Some(input), Some(output), Some(reasoning)) =
            (self.input, self.output, self.reasoning)
        else {
            return self;
        };
        let is_apart = total.count() == Some(input + output + reasoning);
        Self {
            output: Some(if is_apart { output + reasoning } else { output }),
            ..self
        }
    }

    /// These counts, brought up to date by those of a later event.
    pub fn followed_by(self, later: Self) -> Self {
        let counts = [later.input, later.output, later.cached, later.reasoning];
        if counts.into_iter().flatten().all(|count| count == 0) {
            return self;
        }
        let latest = |earlier: Option<u32>, later: Option<u32>| match later {
            Some(1..) => later,
            _ => earlier.or(later),
        };
        Self {
            // No prompt is empty, so a count of zero means that the server does not know.
            input: latest(self.input, later.input).filter(|tokens| *tokens > 0),
            output: latest(self.output, later.output),
            cached: latest(self.cached, later.cached),
            reasoning: latest(self.reasoning, later.reasoning),
        }
    }
}
