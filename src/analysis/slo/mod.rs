//! Absolute objectives, such as `ttft:p95<500ms`, `rag/errors<1%` or `throughput>20`.
//!
//! One without a class holds for every class on its own, so a large class cannot hide a small one.
//! Only a rate, and an objective for the class `all`, is taken over all traffic.

mod judge;
mod objective;
mod result;

pub use judge::judge;
pub use objective::{ALL_CLASSES, Slo};
pub use result::{Goodput, SloFigure, SloReason, SloResult, SloStatus, without_latency_slo};
