//! The sentences about a speculating server's steps.

use std::fmt::{self, Display, Formatter};

use crate::analysis::{StepChange, StepFigures};
use crate::units::{latency, quantity};

impl Display for StepChange {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let [tokens_before, tokens_after] = self.tokens_per_step.map(quantity);
        let [time_before, time_after] = self.step_ms.map(latency);
        write!(
            out,
            "the tokens of a step went from {tokens_before} to {tokens_after}, and its time from \
             {time_before} to {time_after}"
        )
    }
}

pub fn description(sides: &[StepFigures], is_recorded: bool) -> String {
    let of_side = |figures: &StepFigures| {
        let name = figures
            .side
            .map_or("server".into(), |side| side.to_string());
        format!(
            "the {name} takes {} a step and gets {} tokens from it ({} on made-up words)",
            latency(figures.step_ms),
            quantity(figures.tokens_per_step),
            quantity(figures.on_made_up_words)
        )
    };
    let source = if is_recorded {
        "production's acceptance of drafts"
    } else {
        "the acceptance of drafts on natural prompts"
    };
    let sides: Vec<String> = sides.iter().map(of_side).collect();
    format!(
        "TPOT and E2E are given at {source}: {}",
        sides.join(", and ")
    )
}
