//! What a check within a budget has sent of its trace, and what it has left out.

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

#[derive(Clone, Debug, Serialize)]
pub struct Stretch {
    pub kind: StretchKind,
    /// From the start of the trace.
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
    /// The requests a second in the trace's busiest minute.
    pub trace_peak_rate: f64,
    /// In each run.
    pub requests: usize,
    pub stretches: Vec<Stretch>,
    /// The requests from elsewhere in the trace that were added, so that each class has enough.
    pub added: BTreeMap<Name, usize>,
    /// The classes for which there was no room, with their requests in the trace.
    pub classes_left_out: BTreeMap<Name, usize>,
    /// Earlier requests that are sent before each run, for their prefixes.
    pub cache_warming_requests: usize,
    /// The share of output tokens that would have come after the end of a run.
    pub output_cut: f64,
    pub pairs: usize,
    pub capacity_pairs: usize,
    /// The requests that were kept open to measure capacity.
    pub capacity_concurrency: u32,
}
