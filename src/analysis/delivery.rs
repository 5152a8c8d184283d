//! How a server cuts its output into chunks. That changes TTFT and gaps with no change in its speed.
//!
//! It is a habit of the server, so the first rows of a run show it, and a diff reads no other row's gaps.

use super::caveat::{Caveat, Effect, Kind};
use super::metric::Metric;
use super::slo::Slo;
use crate::trace::{GAP_SAMPLE_ROWS, Row, Table};
use crate::units::{percent, quantity, share};

/// Chunks this close together came at once.
const AT_ONCE_US: u32 = 200;
/// A change in the tokens of a chunk by this factor is no accident of timing.
const CHANGED: f64 = 1.5;

fn sampled_streams(table: &Table) -> impl Iterator<Item = &Row> {
    table.rows.iter().take(GAP_SAMPLE_ROWS).filter(|row| row.succeeded() && row.ttft_us.is_some())
}

/// A gateway that buffers delivers many chunks at once and then nothing, or all of them at the end.
pub fn bursts(table: &Table) -> Option<Caveat> {
    const PAUSE_US: i64 = 20_000;
    let streams = || sampled_streams(table).filter(|row| row.gaps_us.len() >= 4);
    let in_bursts = |row: &&Row| {
        row.max_gap_us.max(row.ttft_us) > Some(PAUSE_US)
            && row.gaps_us.iter().filter(|gap| **gap < AT_ONCE_US).count() * 3 > row.gaps_us.len() * 2
    };
    let affected = share(streams().filter(in_bursts).count(), streams().count());
    (affected > 0.5).then(|| {
        Kind::BurstyDelivery.note(format!(
            "chunks came in bursts in {} of the streams, so TTFT and gaps may show a buffer and not the model",
            percent(affected)
        ))
    })
}

/// An SLO on the pace of tokens is not met by a server that only hides its pace.
pub fn hidden_pace(run: &Table, slos: &[Slo]) -> Option<Caveat> {
    let slo = slos.iter().find(|slo| matches!(slo.metric(), Some(Metric::Tpot | Metric::Itl)))?;
    // Such a table does not say how much of each reply came with its first chunk.
    let spreads_first_chunk = sampled_streams(run).all(|row| row.first_chunk_tokens.is_none())
        && slo.metric() == Some(Metric::Tpot)
        && tokens_per_chunk(std::slice::from_ref(run)) > Some(2.0 * CHANGED);
    (bursts(run).is_some() || spreads_first_chunk).then(|| {
        let message = format!("{} cannot be met for certain, as tokens came many at a time", slo.text);
        Kind::BurstyDelivery.caveat(Effect::NoPass, message)
    })
}

fn tokens_per_chunk(runs: &[Table]) -> Option<f64> {
    let streams = || runs.iter().flat_map(sampled_streams);
    let lacks_gaps = streams().all(|row| row.gaps_us.is_empty() && row.first_chunk_tokens.is_none());
    let (mut tokens, mut chunks) = (0, 0);
    for row in streams().filter(|_| !lacks_gaps) {
        tokens += u64::from(row.output_tokens.unwrap_or(0) / row.sequences());
        chunks += 1 + row.gaps_us.iter().filter(|gap| **gap >= AT_ONCE_US).count();
    }
    (tokens > 0).then(|| share(tokens, chunks))
}

/// The mean tokens in a chunk on each side, where they differ.
#[derive(Clone, Copy, Debug)]
pub struct ChunkChange {
    baseline: f64,
    candidate: f64,
}

impl ChunkChange {
    pub fn of(baselines: &[Table], candidates: &[Table]) -> Option<Self> {
        let (baseline, candidate) = (tokens_per_chunk(baselines)?, tokens_per_chunk(candidates)?);
        (baseline.max(candidate) >= CHANGED * baseline.min(candidate)).then_some(Self { baseline, candidate })
    }

    pub fn has_grown(self) -> bool {
        self.candidate > self.baseline
    }

    pub fn describe(self) -> String {
        format!("tokens per chunk went from {} to {}", quantity(self.baseline), quantity(self.candidate))
    }

    pub fn caveat(self) -> Caveat {
        Kind::ChunkSize.note(format!("{}, which moves TTFT and stalls at the same speed", self.describe()))
    }
}
