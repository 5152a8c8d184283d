//! Tells a connection that waits for its client from one that waits for the upstream. Only the
//! first kind times out, since a model may think for minutes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

/// What the requests of one connection are doing.
#[derive(Default)]
pub struct Activity {
    open_requests: AtomicUsize,
    waits_for_client: AtomicUsize,
    /// Rises whenever a request begins, ends or moves bytes.
    progress: AtomicU64,
}

impl Activity {
    pub fn has_seen_request(&self) -> bool {
        self.progress.load(Relaxed) > 0
    }

    /// Ends when the connection has done nothing but wait for its client for `timeout`.
    pub async fn stalled(&self, timeout: Duration) {
        const CHECKS: u32 = 4;
        let mut quiet_checks = 0;
        let mut progress_before = 0;
        while quiet_checks < CHECKS {
            tokio::time::sleep(timeout / CHECKS).await;
            let progress = self.progress.load(Relaxed);
            let all_wait = self.waits_for_client.load(Relaxed) >= self.open_requests.load(Relaxed);
            if all_wait && progress == progress_before {
                quiet_checks += 1;
            } else {
                quiet_checks = 0;
            }
            progress_before = progress;
        }
    }
}

/// Counts as a request on its connection while it lives.
pub struct OpenRequest(Arc<Activity>);

impl OpenRequest {
    pub(super) fn new(activity: Arc<Activity>) -> Self {
        activity.open_requests.fetch_add(1, Relaxed);
        activity.progress.fetch_add(1, Relaxed);
        Self(activity)
    }

    pub fn client_wait(&self) -> ClientWait {
        ClientWait {
            activity: self.0.clone(),
            is_waiting: false,
        }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.0.open_requests.fetch_sub(1, Relaxed);
        self.0.progress.fetch_add(1, Relaxed);
    }
}

/// Lets the body of a request, or of its reply, say when it cannot go on until the client does.
pub struct ClientWait {
    activity: Arc<Activity>,
    is_waiting: bool,
}

impl ClientWait {
    pub fn begin(&mut self) {
        if !self.is_waiting {
            self.is_waiting = true;
            self.activity.waits_for_client.fetch_add(1, Relaxed);
        }
    }

    pub fn end(&mut self) {
        if self.is_waiting {
            self.is_waiting = false;
            self.activity.waits_for_client.fetch_sub(1, Relaxed);
        }
    }

    /// Restarts the client's timeout.
    pub fn moved_bytes(&self) {
        self.activity.progress.fetch_add(1, Relaxed);
    }
}

impl Drop for ClientWait {
    fn drop(&mut self) {
        self.end();
    }
}
