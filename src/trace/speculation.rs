//! Speculative decoding. A token's time is a step's time over the tokens that a step yields. Made-
//! up
//! words measure the step rightly and its yield wrongly, so the yield is taken from the recording
//! and from a probe with natural prompts.

use super::keywords::ProbeFinding;
use super::row::Row;

/// With fewer tokens a step than this, a server gains nothing to speak of from its drafts.
pub const LEAST_GAIN: f64 = 1.1;
/// Two probes differ if they are this many standard errors apart.
const STANDARD_ERRORS: f64 = 2.0;
/// The spread of the tokens in a step, as a share of a geometric distribution's. A draft's length
/// cuts that distribution's tail off.
const SPREAD: f64 = 0.6;

/// What a server that speculates made of the natural prompts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AcceptanceProbe {
    pub tokens: u32,
    pub steps: u32,
    /// The steps in which it gives as many tokens after made-up words.
    pub made_up_steps: u32,
    /// The time of a step, on a server with few requests.
    pub step_us: u32,
    /// False if the steps are chunks that may as well be batches of tokens.
    pub is_certain: bool,
    /// It drafts from its earlier replies, so an earlier probe may have raised this one's figure.
    pub remembers: bool,
}

impl AcceptanceProbe {
    pub fn tokens_per_step(self) -> f64 {
        (f64::from(self.tokens) / f64::from(self.steps.max(1))).max(1.0)
    }

    pub fn on_made_up_words(self) -> f64 {
        (f64::from(self.tokens) / f64::from(self.made_up_steps.max(1))).max(1.0)
    }

    pub fn shows_a_gain(self) -> bool {
        self.tokens_per_step() >= LEAST_GAIN
    }

    /// Whether the two differ by more than chance explains.
    pub fn differs_from(self, other: Self) -> bool {
        let variance = |probe: Self| {
            SPREAD.powi(2) * (1.0 - 1.0 / probe.tokens_per_step()) / f64::from(probe.steps.max(1))
        };
        let distance = (self.tokens_per_step() / other.tokens_per_step())
            .ln()
            .abs();
        distance > STANDARD_ERRORS * (variance(self) + variance(other)).sqrt()
    }
}

/// The tokens a step that a request's real text would get from a server which is set up like
/// production, and which gets `natural` on the natural prompts.
pub fn in_production(recorded: Option<f64>, natural: f64) -> f64 {
    match recorded {
        Some(recorded) if natural >= LEAST_GAIN => recorded.max(1.0),
        _ => natural,
    }
}

impl Row {
    pub fn acceptance_probe(&self) -> Option<AcceptanceProbe> {
        let run = &self.run;
        Some(AcceptanceProbe {
            tokens: run.probe_tokens?,
            steps: run.probe_steps?,
            made_up_steps: run.probe_made_up_steps?,
            step_us: run.probe_step_us?,
            is_certain: !run.probe_findings.contains(&ProbeFinding::Uncertain),
            remembers: run.probe_findings.contains(&ProbeFinding::Remembers),
        })
    }

    pub fn set_acceptance_probe(&mut self, probe: AcceptanceProbe) {
        let run = &mut self.run;
        run.probe_tokens = Some(probe.tokens);
        run.probe_steps = Some(probe.steps);
        run.probe_made_up_steps = Some(probe.made_up_steps);
        run.probe_step_us = Some(probe.step_us);
        if !probe.is_certain {
            run.probe_findings.push(ProbeFinding::Uncertain);
        }
        if probe.remembers {
            run.probe_findings.push(ProbeFinding::Remembers);
        }
    }

    /// The tokens a step that the request had in production. A run's own steps are those of made-up
    /// words, so there it is what was planned.
    pub fn recorded_tokens_per_step(&self) -> Option<f64> {
        let steps = if self.run.planned_output_tokens.is_some() {
            self.run.planned_steps?
        } else {
            self.served.steps?
        };
        let tokens = self.asked_output()?;
        (tokens > 0 && steps > 0).then(|| f64::from(tokens) / f64::from(steps))
    }
}
