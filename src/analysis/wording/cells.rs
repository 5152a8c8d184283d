//! Metrics, cells and the check on quality.

use std::fmt;

use crate::analysis::{Basis, Cell, Metric, Quality};
use crate::units::{change, count, counted, latency, percent, quantity};

const MAX_NAMED: usize = 5;

impl Metric {
    pub fn label(self) -> &'static str {
        match self {
            Self::Ttft => "TTFT",
            Self::Tpot => "TPOT",
            Self::Itl => "ITL",
            Self::E2e => "E2E",
            Self::Stall => "worst stall",
            Self::Task => "task",
            Self::ErrorRate => "error rate",
            Self::Capacity => "capacity",
        }
    }

    pub fn definition(self) -> &'static str {
        match self {
            Self::Ttft => {
                "Time to first token: from when a request was due to its first content, reasoning \
                 or tool delta. Streamed requests only."
            }
            Self::Tpot => {
                "Time per output token: from the first output to the end of generation, divided by \
                 the tokens that came after the first chunk."
            }
            Self::Itl => {
                "Inter-token latency: every gap between two chunks of output, pooled over requests."
            }
            Self::E2e => {
                "End to end: from when a request was due until the server had generated all of its \
                 reply."
            }
            Self::Task => {
                "From when a task's first request was due to the end of its last, with its tools' \
                 time. A person's turn starts a new task."
            }
            Self::Capacity => {
                "The requests a second that a server completes while it always has more to do."
            }
            Self::Stall => {
                "The longest wait for the next output of one request, the wait before its end \
                 included."
            }
            Self::ErrorRate => {
                "The share of requests that ended in an HTTP error, an error event, a broken \
                 stream, a timeout or no connection."
            }
        }
    }
}

impl Cell {
    /// `TTFT p95`, or `error rate`.
    pub fn name(&self) -> String {
        self.quantile.map_or(self.metric.label().into(), |q| {
            format!("{} p{}", self.metric.label(), q * 100.0)
        })
    }

    pub fn shown_values(&self) -> [String; 2] {
        let show = match self.metric {
            Metric::ErrorRate => percent,
            Metric::Capacity => |rate| format!("{} requests/s", quantity(rate)),
            _ => latency,
        };
        self.values().map(|value| value.map_or("–".into(), show))
    }

    pub fn describe(&self) -> String {
        let [baseline, candidate] = self.shown_values();
        format!(
            "{} {baseline} → {candidate}{}",
            self.name(),
            self.ratio
                .map(|ratio| format!(" ({})", change(ratio)))
                .unwrap_or_default()
        )
    }
}

impl Quality {
    pub fn describe(&self) -> String {
        let mut lost: Vec<String> = self.lost.iter().take(MAX_NAMED).cloned().collect();
        if self.lost.len() > MAX_NAMED {
            lost.push(format!("{} more", count(self.lost.len() - MAX_NAMED)));
        }
        format!(
            "right answers {} → {} of {}{}",
            percent(self.baseline_rate),
            percent(self.candidate_rate),
            counted(self.questions, "question"),
            if lost.is_empty() {
                String::new()
            } else {
                format!("; lost: {}", lost.join(", "))
            }
        )
    }
}

impl fmt::Display for Basis {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::PermutationTest => "confirmed by a permutation test",
            Self::FarOver => "enough requests, and over twice the other side",
            Self::MorePauses => "the server pauses more often",
            Self::McNemar => "confirmed by McNemar's test",
            Self::ScoreTest => "confirmed by a t-test over the runs",
            Self::SlowKind => "one kind of request is far slower than the others",

            Self::LikeRequests => "confirmed on requests that are alike",
            Self::CalmRequests => "confirmed on the half of like requests that met less load",
            Self::NotAlike => "as measured, since too few requests are alike",
            Self::Binomial => "confirmed by a binomial test",
            Self::SlowerRuns => "the candidate's runs are slower than noise between runs explains",
            Self::MoreSlowdowns => "requests are slowed more often than chance explains",
            Self::NotRuledOut => "too noisy to rule out a large loss",
            Self::Saturated => "confirmed over the runs at full load",
            Self::NotSaturated => "no run at full load was long enough",
            Self::LargerChunks => "larger chunks may hide the pace of tokens",
            Self::NoVerdict => "no verdict",
            Self::TooFew => "too few requests",
            Self::Unconfirmed => "over the tolerance, but not confirmed",
            Self::WithinTolerance => "within the tolerance",
        })
    }
}
