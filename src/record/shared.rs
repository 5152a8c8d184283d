//! The state that all threads of a recorder share.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hyper::header::HeaderName;

use super::budget::Budget;
use super::metrics::Metrics;
use super::options::{Forwarding, Options};
use super::queue::Queue;
use crate::net::signal::Flag;
use crate::trace::classes::Classes;

/// What every thread of a recorder shares.
pub(super) struct Shared {
    pub forwarding: Forwarding,
    pub classes: Classes,
    pub session_header: Option<HeaderName>,
    pub replica_header: Option<HeaderName>,
    pub has_mirrors: bool,
    pub keep_reply_text: bool,
    /// Where files wait for their upload, if they are uploaded.
    pub spool: Option<PathBuf>,
    pub budget: Arc<Budget>,
    pub queue: Queue,
    pub metrics: Arc<Metrics>,
    pub paused: AtomicBool,
    pub drain: Flag,
}

impl Shared {
    pub fn new(options: &Options) -> Self {
        let log_lines_dropped = options.log.as_ref().map(|log| log.dropped_lines.clone());
        Self {
            forwarding: options.forwarding,
            classes: options.classes.clone(),
            session_header: options.session_header.clone(),
            replica_header: options.replica_header.clone(),
            has_mirrors: options.mirroring.is_some(),
            keep_reply_text: options.token_counter.is_some(),
            spool: options.remote.is_some().then(|| options.out.clone()),
            budget: Budget::new(options.inspection_memory),
            queue: Queue::default(),
            metrics: Arc::new(Metrics::new(log_lines_dropped.unwrap_or_default())),
            paused: AtomicBool::new(false),
            drain: Flag::default(),
        }
    }
}
