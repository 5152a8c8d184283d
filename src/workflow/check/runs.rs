//! What a check has measured so far.

use crate::analysis::{self, BySide, Caveat, Hang, Measured, Side};

#[derive(Clone, Copy, PartialEq)]
pub enum RunKind {
    /// The requests arrive as the trace has them.
    Latency,
    /// The server is kept full, to measure its throughput.
    Capacity,
}

impl RunKind {
    /// The first run of a side has the number 1.
    pub fn file_name(self, server: &str, number: usize) -> String {
        match self {
            Self::Latency => format!("{server}-{number}.parquet"),
            Self::Capacity => format!("capacity-{server}-{number}.parquet"),
        }
    }
}

#[derive(Default)]
pub struct Runs {
    pub latency: BySide<Vec<Measured>>,
    pub capacity: BySide<Vec<Measured>>,
    pub hang: Option<(Side, Hang)>,
    /// Says that a server did not survive a run at saturation.
    pub server_gone: Option<Caveat>,
    /// The run that an interruption, or the end of a budget, has cut short.
    pub cut_run: Option<(Side, Measured)>,
    /// Each side's last warm-up. It is filled in when the check ends.
    pub warm_ups: BySide<Option<Measured>>,
    /// The side whose pre-flight or warm-up was still awaited when the check ended.
    pub unprepared: Option<Side>,
    /// The path of the slice, once it has been written.
    pub slice: Option<String>,
}

impl Runs {
    pub fn of_kind(&self, kind: RunKind) -> &BySide<Vec<Measured>> {
        match kind {
            RunKind::Latency => &self.latency,
            RunKind::Capacity => &self.capacity,
        }
    }

    /// The number of complete pairs.
    pub fn pairs(&self, kind: RunKind) -> usize {
        let runs = self.of_kind(kind);
        runs.baseline.len().min(runs.candidate.len())
    }
}

/// Whether the run ended in seconds without any output. That is a hang only if the other side had
/// no such silence.
pub fn ended_in_silence(run: &Measured) -> bool {
    analysis::hang(run, &[]).is_some()
}
