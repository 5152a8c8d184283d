//! The sentence that says how a speculating server's times were found.

use crate::analysis::StepFigures;
use crate::units::{latency, quantity};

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
