//! Keeps a run's rows as they end, on a thread of its own, so that no request waits for the disk.

use std::io;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use crate::net::signal::Flag;
use crate::table::journal;
use crate::trace::{Row, RowsBuilder};

/// A kill loses the rows that ended within about this time.
const FLUSH_EVERY: Duration = Duration::from_millis(200);
/// The most rows in one write.
const BATCH_ROWS: usize = 256;

pub struct RowLog {
    pub rows: RowsBuilder,
    /// The error that stopped the journal from taking more rows.
    pub failure: Option<io::Error>,
}

/// Runs until the sender is gone; unpark the thread then. Each row comes with its index in the
/// schedule. `has_failed` is set if the journal takes no more.
pub fn run(
    ended: &Receiver<(usize, Box<Row>)>,
    mut journal: Option<journal::Writer>,
    has_failed: &Flag,
) -> RowLog {
    let mut log = RowLog {
        rows: RowsBuilder::default(),
        failure: None,
    };
    let mut batch = Vec::new();
    let mut lines = Vec::new();
    let mut encoder = journal::Encoder::default();
    loop {
        match ended.try_recv() {
            Ok(first) => batch.push(first),
            Err(TryRecvError::Disconnected) => return log,
            Err(TryRecvError::Empty) => {
                // Waiting on the channel would make the send loop wake this thread for every row.
                std::thread::park_timeout(FLUSH_EVERY);
                continue;
            }
        }
        batch.extend(ended.try_iter().take(BATCH_ROWS - 1));
        // The send loop, if it woke on this core, would otherwise wait out the whole batch. Under a
        // backlog this thread needs its full share.
        let began = Instant::now();
        let give_way = || {
            if began.elapsed() < FLUSH_EVERY {
                std::thread::yield_now();
            }
        };
        if let Some(writer) = &mut journal {
            lines.clear();
            for (_, row) in &mut batch {
                encoder.add(row, &mut lines);
                give_way();
            }
            if let Err(cause) = writer.append(&lines) {
                log.failure = Some(cause);
                journal = None;
                has_failed.set();
            }
        }
        for (index, row) in batch.drain(..) {
            log.rows.push_ranked(&row, index as u32);
            give_way();
        }
    }
}
