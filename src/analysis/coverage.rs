//! A check with a time budget may replay only part of its trace. These types record what it sent
//! and what it left out.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::keyword::keywords;
use crate::trace::Name;

keywords! {
    StretchKind, "stretch" {
        Whole = "whole",
        Peak = "peak",
        Typical = "typical",
    }
}

/// A time range of the trace that was replayed.
#[derive(Clone, Debug, Serialize)]
pub struct Stretch {
    pub kind: StretchKind,
    /// When the stretch begins, in seconds from the start of the trace.
    pub from_s: f64,
    pub seconds: f64,
    pub requests: usize,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Coverage {
    pub budget_s: f64,
    pub took_s: f64,
    pub trace_requests: usize,
    pub trace_s: f64,
    /// The requests per second in the trace's busiest minute.
    pub trace_peak_rate: f64,
    /// The number of different parts of the trace that the pairs sent.
    pub parts: usize,
    /// The mean number of requests in a latency run, including those in `added`.
    pub requests: usize,
    /// The requests of all parts, each counted once.
    pub distinct_requests: usize,
    /// The file in the check's folder that has those parts.
    pub slice: Option<String>,
    pub stretches: Vec<Stretch>,
    /// For each class, how many requests a run has from outside its stretches, so that the class
    /// can be judged and has each of its kinds of request.
    pub added: BTreeMap<Name, usize>,
    /// The classes of which nothing was sent, because only so many requests may be added. Each has
    /// its number of requests in the trace.
    pub classes_left_out: BTreeMap<Name, usize>,
    /// For each of the other classes, the share of its requests with an option, a grammar or the
    /// like that none of its requests that were sent had.
    pub kinds_left_out: BTreeMap<Name, f64>,
    /// How many earlier requests are sent before each run to fill the server's prefix cache.
    pub cache_warming_requests: usize,
    /// The share of output tokens that were cut, because they would have come after the end of a
    /// run.
    pub output_cut: f64,
    /// The number of pairs of latency runs. A pair is one baseline run and one candidate run.
    pub pairs: usize,
    /// The number of pairs of runs that measured capacity.
    pub capacity_pairs: usize,
    /// How many requests were kept in flight at once to measure capacity.
    pub capacity_concurrency: u32,
}
