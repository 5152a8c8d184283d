//! Ctrl-C and SIGTERM, and a flag that tells tasks and threads to stop.

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

use crate::error::{Error, Result};

/// Catches both signals from the moment it is made.
pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    pub fn catch() -> Result<Self> {
        let catch =
            |kind| signal(kind).map_err(|cause| Error::runtime(format!("cannot catch signals: {cause}")));
        Ok(Self { interrupt: catch(SignalKind::interrupt())?, terminate: catch(SignalKind::terminate())? })
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}

/// Goes from unset to set, once. Clones share the flag.
#[derive(Clone, Default)]
pub struct Flag(watch::Sender<bool>);

impl Flag {
    /// A flag that the first signal sets.
    pub fn set_by_signal() -> Result<Self> {
        let (mut signals, flag) = (Signals::catch()?, Self::default());
        let setter = flag.clone();
        tokio::spawn(async move {
            signals.next().await;
            setter.set();
        });
        Ok(flag)
    }

    pub fn set(&self) {
        self.0.send_replace(true);
    }

    pub fn is_set(&self) -> bool {
        *self.0.borrow()
    }

    pub async fn wait(&self) {
        // The sender lives in `self`, so the channel cannot close.
        let _ = self.0.subscribe().wait_for(|set| *set).await;
    }
}
