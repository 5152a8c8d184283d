//! The metrics, and how each follows from a row. With a token in each chunk, the formulas are
//! vLLM's.

use super::sample::{Sample, Task};
use crate::keyword::{Keyword, keywords};

keywords! {
    Metric, "metric" {
        Ttft = "ttft",
        Tpot = "tpot",
        Itl = "itl",
        E2e = "e2e",
        Stall = "stall",
        Task = "task",
        ErrorRate = "error_rate",
        Capacity = "capacity",
    }
}

impl Metric {
    /// Those with at most one latency for each request, which can be compared pair by pair. A
    /// task's belongs to its first request.
    pub const PAIRED: [Self; 5] = [Self::Ttft, Self::Tpot, Self::E2e, Self::Stall, Self::Task];
    pub const LATENCIES: [Self; 6] = [
        Self::Ttft,
        Self::Tpot,
        Self::Itl,
        Self::E2e,
        Self::Stall,
        Self::Task,
    ];

    /// Also takes `errors`, as SLOs spell it.
    pub fn named(name: &str) -> Result<Self, String> {
        if name.eq_ignore_ascii_case("errors") {
            Ok(Self::ErrorRate)
        } else {
            Self::parse(name)
        }
    }

    /// A request's value in milliseconds, if it succeeded and has one.
    #[inline]
    pub fn of(self, row: &Sample) -> Option<f64> {
        let us = match self {
            Self::Task => match row.task() {
                Task::Took(us) => Some(us as f64),
                _ => None,
            },
            _ if !row.succeeded => None,
            // A lone token that has no text came when its reply ended.
            // Without a status the row is a log's, which may just lack the time.
            Self::Ttft
                if row.showed_nothing
                    && row.status.is_some()
                    && row.output_tokens == Some(row.sequences) =>
            {
                row.e2e_us.map(|us| us as f64)
            }
            Self::Ttft => row.ttft_us.map(|us| us as f64),
            Self::E2e => row.e2e_us.map(|us| (us + row.added_us) as f64),
            Self::Stall => row.max_gap_us.map(|us| us as f64),
            Self::Tpot => {
                let first_tokens = row.first_chunk_tokens.unwrap_or(1);
                let later_tokens = f64::from(row.output_tokens?) / f64::from(row.sequences)
                    - f64::from(first_tokens);
                let decode_us = (row.e2e_us? + row.added_us - row.ttft_us?).max(0) as f64;
                (later_tokens >= 1.0).then(|| decode_us / later_tokens)
            }
            Self::Itl | Self::ErrorRate | Self::Capacity => None,
        };
        us.map(|us| us / 1e3)
    }

    /// As `of`, but the error rate has a value too: 1 if the request failed, and else 0.
    pub fn value(self, row: &Sample) -> Option<f64> {
        if self == Self::ErrorRate {
            Some(u8::from(row.failed).into())
        } else {
            self.of(row)
        }
    }

    /// As `of`, but a failure is slower than any success wherever the request would have had a
    /// value.
    pub fn ranking_failures(self, row: &Sample) -> Option<f64> {
        let has_failed = match self {
            Self::Task => row.task() == Task::Failed,
            _ => row.failed && (self == Self::E2e || row.stream),
        };
        if has_failed {
            Some(f64::INFINITY)
        } else {
            self.of(row)
        }
    }

    /// Whether a successful request should have had a value. If it has none, its server hid it.
    pub fn applies_to(self, row: &Sample) -> bool {
        let streams = row.stream && row.api.generates();
        match self {
            Self::Ttft => streams && row.output_tokens != Some(0),
            Self::Tpot | Self::Itl | Self::Stall => {
                streams && row.output_tokens >= Some(row.sequences.saturating_mul(2))
            }
            Self::E2e => true,
            Self::Task => row.task() == Task::Unmeasured || self.of(row).is_some(),
            Self::ErrorRate | Self::Capacity => false,
        }
    }

    /// A difference of no more than this many milliseconds is timer and scheduler noise.
    pub fn floor_ms(self) -> f64 {
        match self {
            Self::Tpot | Self::Itl => 0.1,
            Self::Stall => 20.0,
            Self::Ttft | Self::E2e | Self::Task | Self::ErrorRate | Self::Capacity => 3.0,
        }
    }
}
