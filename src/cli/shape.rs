//! The flags that describe made-up traffic, the same in `synth`, `replay` and `sweep`.

use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::keyword::Keyword;
use crate::synth::mixture::DEFAULT_THINK_TIME;
use crate::synth::{Arrivals, ClassSpec, Lengths, Process};
use crate::units::{parse_duration, parse_positive, parse_share};
use crate::workflow::traffic::TrafficOrigin;

/// Each conflicts with the command's `file`, which has shapes of its own.
#[derive(clap::Args, Debug)]
#[group(conflicts_with = "file")]
#[command(next_help_heading = "Made-up requests, in place of a file")]
pub struct ShapeArgs {
    /// Prompt tokens: 512, 100..900, mean=512,stdev=100 or median=512,sigma=0.6; the last two also
    /// take min and max [default: 256]
    #[arg(long, value_name = "LENGTH", value_parser = Lengths::parse)]
    input_tokens: Option<Lengths>,
    /// Output tokens, in the same forms [default: 64]
    #[arg(long, value_name = "LENGTH", value_parser = Lengths::parse)]
    output_tokens: Option<Lengths>,
    /// Add a shared system prompt of this length
    #[arg(long, value_name = "TOKENS")]
    prefix_tokens: Option<u32>,
    /// How many different system prompts there are [default: 1]
    #[arg(
        long,
        value_name = "N",
        requires = "prefix_tokens",
        value_parser = clap::value_parser!(u32).range(1..)
    )]
    prefixes: Option<u32>,
    /// Turns in a conversation, such as 3 or 1..5; each adds --input-tokens to the history
    /// [default: 1]
    #[arg(long, value_name = "LENGTH", value_parser = Lengths::parse)]
    turns: Option<Lengths>,
    /// From one turn to the next [default: 10s]
    #[arg(long, value_name = "DURATION", requires = "turns", value_parser = parse_duration)]
    think_time: Option<Duration>,
    /// Hang up on this share of the replies
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    cancel: Option<f64>,
}

impl ShapeArgs {
    pub fn or_trace(&self, trace: Option<PathBuf>) -> TrafficOrigin {
        match trace {
            Some(path) => TrafficOrigin::Trace(path),
            None => TrafficOrigin::MadeUp(Box::new(self.class())),
        }
    }

    pub fn class(&self) -> ClassSpec {
        let input = self.input_tokens.unwrap_or(Lengths::fixed(256));
        let output = self.output_tokens.unwrap_or(Lengths::fixed(64));
        let defaults = ClassSpec::new("synthetic", 1.0, input, output);
        ClassSpec {
            prefix_tokens: self.prefix_tokens.unwrap_or(0),
            prefixes: self.prefixes.unwrap_or(defaults.prefixes),
            turns: self.turns.unwrap_or(defaults.turns),
            think_seconds: self.think_time.unwrap_or(DEFAULT_THINK_TIME).as_secs_f64(),
            cancel: self.cancel.unwrap_or(0.0),
            ..defaults
        }
    }
}

#[derive(clap::Args)]
pub struct ArrivalArgs {
    /// How --rate spaces requests: constant, poisson or bursty [default: poisson in synth, else
    /// constant]
    #[arg(long, value_name = "KIND", value_parser = Process::parse)]
    arrivals: Option<Process>,
    /// Bursty (gamma) gaps whose standard deviation is this many times their mean; 1 is Poisson
    /// [default: 2]
    #[arg(long, value_name = "X", value_parser = parse_positive)]
    burstiness: Option<f64>,
    /// Go evenly from --rate to this rate
    #[arg(long, value_name = "R", value_parser = parse_positive)]
    ramp_to: Option<f64>,
}

impl ArrivalArgs {
    pub fn over(&self, defaults: Arrivals) -> Result<Arrivals> {
        defaults
            .with(self.arrivals, self.burstiness, self.ramp_to)
            .map_err(Error::input)
    }
}
