//! Copies a share of the sessions to servers that face no user, and stores what each made of them
//! as a run.
//!
//! The inspector makes the copies (`copier`), so a forwarding thread does nothing for a mirror. One
//! thread sends them and reads the replies (`sending`), and one for each mirror writes its rows.
//! Each mirror has bounds of its own, so a slow one costs only its own rows.

mod copier;
mod sending;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

pub use self::copier::{Copier, RowSender};
use self::sending::Outlet;
use super::budget::{Budget, Holding};
use super::metrics::Metrics;
use super::options::Options;
use super::sink::{FLUSH_EVERY, Sink};
use super::upload::{Remote, Uploader};
use crate::net::signal::Flag;
use crate::replay::TargetOptions;
use crate::trace::{Manifest, Row};

#[derive(Clone)]
pub struct Mirror {
    pub name: String,
    pub target: TargetOptions,
    /// The local folder for its files. With a `remote`, it is only the spool.
    pub out: PathBuf,
    pub remote: Option<Remote>,
}

#[derive(Clone)]
pub struct Mirroring {
    pub mirrors: Vec<Mirror>,
    /// Of the sessions that are recorded.
    pub share: f64,
    /// The limits of one mirror.
    pub most_open: usize,
    pub memory: usize,
}

/// The threads that serve the mirrors. They end once the `Copier` is dropped.
pub struct Mirrors {
    pub threads: Vec<JoinHandle<()>>,
    pub uploaders: Vec<Uploader>,
    /// Once it is set, the copies that are still open are given up.
    pub cut: Flag,
}

impl Mirrors {
    pub fn start(
        mirroring: &Mirroring,
        options: &Options,
        metrics: &Arc<Metrics>,
    ) -> io::Result<(Self, Copier)> {
        let share = options.sample * mirroring.share;
        let manifest = Manifest {
            key_fingerprint: Some(options.key.fingerprint()),
            sample: (share < 1.0).then_some(share),
            ..Manifest::made_by("mirror")
        };
        let mut started = Self {
            threads: Vec::new(),
            uploaders: Vec::new(),
            cut: Flag::default(),
        };
        let mut outlets = Vec::new();
        for mirror in &mirroring.mirrors {
            // A mirror's lost rows must not be counted in the recording's.
            let own_metrics = Arc::new(Metrics::new(Default::default()));
            let sink = Sink::start(
                mirror.out.clone(),
                manifest.clone(),
                options.rotation,
                options.retention,
                own_metrics.clone(),
            )?;
            let (rows, to_write) = mpsc::channel();
            let writer = thread::Builder::new().name("mirror-write".into());
            started
                .threads
                .push(writer.spawn(move || write(&to_write, sink))?);
            if let Some(remote) = mirror.remote.clone() {
                let uploader = Uploader::start(mirror.out.clone(), remote, metrics.clone())?;
                started.uploaders.push(uploader);
            }
            outlets.push(Arc::new(Outlet {
                mirror: mirror.clone(),
                budget: Budget::new(mirroring.memory),
                slots: Arc::new(tokio::sync::Semaphore::new(mirroring.most_open)),
                rows,
                own_metrics,
                metrics: metrics.clone(),
            }));
        }
        let (copies, to_send) = tokio::sync::mpsc::unbounded_channel();
        (started.threads).push(sending::start(
            outlets.clone(),
            to_send,
            started.cut.clone(),
        )?);
        Ok((started, Copier::new(share, outlets, copies)))
    }
}

fn write(rows: &mpsc::Receiver<(Row, Holding)>, mut sink: Sink) {
    let mut flushed = Instant::now();
    loop {
        match rows.recv_timeout(FLUSH_EVERY) {
            Ok((row, _holding)) => sink.add(row),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => break,
        }
        if flushed.elapsed() >= FLUSH_EVERY {
            sink.flush();
            flushed = Instant::now();
        }
    }
    sink.flush();
    sink.close();
}
