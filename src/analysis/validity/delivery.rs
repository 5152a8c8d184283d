//! How a server cuts its output into chunks. That changes TTFT and gaps with no change in its
//! speed.
//!
//! Chunking is a habit of the server, so the first rows of a run show it, and a diff reads no other
//! row's gaps.

use crate::analysis::caveat::Caveat;
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{BUFFER_PAUSE_US, CHUNKS_CHANGED, MOST_TOKENS_PER_STEP};
use crate::analysis::samples::{Chunks, Measured};
use crate::analysis::slo::Slo;
use crate::units::share;

/// A gateway that buffers delivers many chunks at once and then nothing, or all of them at the end.
pub fn bursts(table: &Measured) -> Option<Caveat> {
    let streams = || {
        table
            .rows
            .first_streams
            .iter()
            .filter(|stream| stream.gaps >= 4)
    };
    let in_bursts = |stream: &&Chunks| {
        let may_be_drafts = stream
            .steps
            .is_some_and(|steps| stream.tokens <= steps * MOST_TOKENS_PER_STEP && steps > 2);
        stream.longest_wait_us > Some(BUFFER_PAUSE_US)
            && stream.tiny_gaps * 3 > stream.gaps * 2
            && !may_be_drafts
    };
    let share = share(streams().filter(in_bursts).count(), streams().count());
    (share > 0.5).then(|| CaveatDetail::Bursts { share }.note())
}

/// An SLO on the pace of tokens is not met by a server that only hides its pace.
pub fn hidden_pace(run: &Measured, slos: &[Slo]) -> Option<Caveat> {
    let slo = slos
        .iter()
        .find(|slo| matches!(slo.metric(), Some(Metric::Tpot | Metric::Itl)))?;
    // Such a table does not say how much of each reply came with its first chunk.
    let spreads_first_chunk = run
        .rows
        .first_streams
        .iter()
        .all(|stream| !stream.has_first_chunk_tokens)
        && slo.metric() == Some(Metric::Tpot)
        && tokens_per_chunk(std::slice::from_ref(run)) > Some(2.0 * CHUNKS_CHANGED);
    (bursts(run).is_some() || spreads_first_chunk).then(|| {
        CaveatDetail::HiddenPace {
            slo: slo.to_string(),
        }
        .no_pass()
    })
}

fn tokens_per_chunk(runs: &[Measured]) -> Option<f64> {
    let streams = || runs.iter().flat_map(|run| &run.rows.first_streams);
    streams().find(|stream| stream.gaps > 0 || stream.has_first_chunk_tokens)?;
    let tokens: u64 = streams().map(|stream| u64::from(stream.tokens)).sum();
    let chunks: usize = streams()
        .map(|stream| 1 + stream.gaps - stream.tiny_gaps)
        .sum();
    (tokens > 0).then(|| share(tokens, chunks))
}

/// The mean tokens in a chunk on each side, where they differ.
#[derive(Clone, Copy, Debug)]
pub struct ChunkChange {
    pub baseline: f64,
    pub candidate: f64,
}

impl ChunkChange {
    pub fn of(baselines: &[Measured], candidates: &[Measured]) -> Option<Self> {
        let baseline = tokens_per_chunk(baselines)?;
        let candidate = tokens_per_chunk(candidates)?;
        (baseline.max(candidate) >= CHUNKS_CHANGED * baseline.min(candidate)).then_some(Self {
            baseline,
            candidate,
        })
    }

    pub fn has_grown(self) -> bool {
        self.candidate > self.baseline
    }

    pub fn caveat(self) -> Caveat {
        CaveatDetail::ChunkSize {
            baseline: self.baseline,
            candidate: self.candidate,
        }
        .note()
    }
}
