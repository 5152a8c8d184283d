//! The signals that ask a command to stop, and a flag that tells tasks and threads so.

use std::io::IsTerminal;
use std::sync::Arc;

use futures_util::future::select_all;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

use crate::error::{Error, Result};

/// Catches its signals from the moment it is made.
pub struct Signals(Vec<Signal>);

impl Signals {
    /// For a command that a person started. A closed terminal stops it too, unless `nohup` said
    /// otherwise.
    pub fn of_command() -> Result<Self> {
        if ignores_hangup() {
            Self::catch(&[SIGINT, SIGTERM, SIGQUIT])
        } else {
            Self::catch(&[SIGINT, SIGTERM, SIGQUIT, SIGHUP])
        }
    }

    /// For a service that traffic depends on. The signals that ask others to reload, or to reopen
    /// their logs, do nothing.
    pub fn of_service() -> Result<Self> {
        for number in [SIGHUP, SIGUSR1, SIGUSR2] {
            ignore(number);
        }
        Self::catch(&[SIGINT, SIGTERM, SIGQUIT])
    }

    fn catch(numbers: &[i32]) -> Result<Self> {
        let caught = numbers
            .iter()
            .map(|number| signal(SignalKind::from_raw(*number)))
            .collect::<Result<_, _>>();
        caught
            .map(Self)
            .map_err(|cause| Error::runtime(format!("cannot catch signals: {cause}")))
    }

    pub async fn next(&mut self) {
        select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}

/// Makes a limit on the size of files an error of the write, as a full disk is, and not the
/// process's end.
pub fn survive_file_size_limit() {
    ignore(SIGXFSZ);
}

fn ignore(number: i32) {
    // Only a signal that cannot be caught is refused.
    let _ = signal_hook::flag::register(number, Arc::default());
}

/// Linux says so. Elsewhere the sign is that `nohup` takes standard error off the terminal.
fn ignores_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.map_or(!std::io::stderr().is_terminal(), |mask| {
        mask >> (SIGHUP - 1) & 1 == 1
    })
}

/// Goes from unset to set, once. Clones share the flag.
#[derive(Clone, Default)]
pub struct Flag(watch::Sender<bool>);

impl Flag {
    /// A flag that the first signal sets.
    pub fn set_by_signal() -> Result<Self> {
        Signals::of_command().map(Self::set_by)
    }

    pub fn set_by(mut signals: Signals) -> Self {
        let flag = Self::default();
        let setter = flag.clone();
        tokio::spawn(async move {
            signals.next().await;
            setter.set();
        });
        flag
    }

    pub fn set_at(&self, time: std::time::Instant) {
        let flag = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep_until(time.into()).await;
            flag.set();
        });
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
