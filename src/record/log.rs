//! The recorder's log. Lines go through a bounded queue to a thread of their own, so that a reader
//! who has stalled costs counted lines and no traffic.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;

const MAX_QUEUED_LINES: usize = 1024;
/// How long an exit waits for the last lines to be read.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Clones write to the same log. Each write is one line.
#[derive(Clone)]
pub struct Log {
    lines: SyncSender<Vec<u8>>,
    unwritten: Arc<AtomicUsize>,
    pub dropped_lines: Counter,
}

impl Log {
    pub fn to(mut out: impl Write + Send + 'static) -> io::Result<Self> {
        let (lines, queued) = mpsc::sync_channel::<Vec<u8>>(MAX_QUEUED_LINES);
        let log = Self {
            lines,
            unwritten: Arc::default(),
            dropped_lines: Counter::default(),
        };
        let unwritten = log.unwritten.clone();
        let dropped_lines = log.dropped_lines.clone();
        std::thread::Builder::new()
            .name("log".into())
            .spawn(move || {
                for line in queued {
                    if out.write_all(&line).is_err() {
                        dropped_lines.inc();
                    }
                    unwritten.fetch_sub(1, SeqCst);
                }
            })?;
        Ok(log)
    }

    pub fn wait_until_written(&self) {
        let began = Instant::now();
        while self.unwritten.load(SeqCst) > 0 && began.elapsed() < FLUSH_TIMEOUT {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.unwritten.fetch_add(1, SeqCst);
        if self.lines.try_send(line.into()).is_err() {
            self.unwritten.fetch_sub(1, SeqCst);
            self.dropped_lines.inc();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_that_nobody_reads_are_counted_and_hold_nothing_up() {
        let (_unread, pipe) = io::pipe().unwrap();
        let mut log = Log::to(pipe).unwrap();
        (0..5000).for_each(|_| log.write_all(&[b'x'; 1000]).unwrap());
        assert!(log.dropped_lines.get() > 3000);
    }
}
