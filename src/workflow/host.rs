//! Starts and stops a server by the user's commands, so that two builds can take turns on one GPU.

use std::fs::{File, Permissions};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

use super::Watcher;
use super::runner::Runner;
use crate::error::{Error, Result};
use crate::replay::Readiness;
use crate::store::s3::is_remote;
use crate::units::span;

pub const DEFAULT_READY_TIMEOUT: Duration = Duration::from_secs(600);
const POLL_EVERY: Duration = Duration::from_millis(200);
/// The longest wait for one ready command, and for the port of a stopped server to close.
const PATIENCE: Duration = Duration::from_secs(10);
/// Every process of a start or a ready command inherits this variable. It shows which processes are
/// ours after they have left their process group, as under `timeout` or `setsid`.
const MARK: &str = "TAILGATE_STARTED";

/// Stops the server when its standard input closes, which it does however tailgate ends, even by
/// SIGKILL. `$1` is the user's stop command, which gets a minute, and `$2` is the mark as a line of
/// an environment. The first line of the input is the server's process group. At the end the
/// watchdog kills its own group, which has only its timer and what the stop command left.
const WATCHDOG: &str = r#"
mark=$2
marked() { grep -lzxF -e "$mark" /proc/[0-9]*/environ 2>/dev/null | cut -d/ -f3; }
signal() { for target in "-$group" $(marked); do kill -s "$1" -- "$target" 2>/dev/null; done; }
is_running() { kill -s 0 -- "-$group" 2>/dev/null || [ -n "$(marked)" ]; }
read -r group || exit
read -r _
sh -c "$1" &
stopping=$!
(sleep 60; kill -s KILL "$stopping") 2>/dev/null &
wait "$stopping"
signal TERM
tenths=0
while is_running && [ "$tenths" -lt 300 ]; do sleep 0.1; tenths=$((tenths + 1)); done
signal KILL
kill -s KILL 0
"#;

#[derive(Clone)]
pub struct Host {
    /// What the user's names for these commands start with, as `--baseline-` or `server.old.` do.
    pub name_prefix: String,
    /// The start command may run until it is stopped, or return once the server is on its way.
    pub start: String,
    pub stop: Option<String>,
    /// A command that succeeds once the server is ready.
    pub ready: Option<String>,
    pub timeout: Duration,
    /// The file that takes the output of the start, stop and ready commands.
    pub log: Option<PathBuf>,
}

/// A server that tailgate started, which is stopped when this is dropped.
pub struct Started {
    watchdog: Child,
    /// The value of `MARK` in the server's processes.
    mark: String,
    exit: Arc<OnceLock<ExitStatus>>,
}

impl Host {
    /// Sets the log file. A command cannot write to S3, so for a log in S3 its output is dropped.
    pub fn logging_to(self, log: Option<PathBuf>) -> Self {
        Self {
            log: log.filter(|path| !is_remote(path)),
            ..self
        }
    }

    /// Starts the server that `runner` talks to, and waits until it is ready. Messages call it
    /// `name`.
    pub(super) async fn start(
        &self,
        name: &str,
        runner: &impl Runner,
        watcher: &dyn Watcher,
    ) -> Result<Started> {
        let prefix = &self.name_prefix;
        if runner.readiness().await? != Readiness::Absent {
            return Err(Error::runtime(format!(
                "a server already answers at the {name}'s URL, and would be measured in its \
                 place. Stop that server, or leave out {prefix}start"
            )));
        }
        watcher.say(&format!("{name}: starting"));
        let began = Instant::now();
        let started = self
            .spawn()
            .map_err(|cause| Error::runtime(format!("cannot run the start command: {cause}")))?;
        let see_log = self
            .log
            .as_ref()
            .map(|log| format!(" Its output is in {}.", log.display()))
            .unwrap_or_default();
        while runner.readiness().await? != Readiness::Ready || !self.says_ready(&started).await {
            if let Some(status) = started.failure() {
                return Err(Error::runtime(format!(
                    "{prefix}start failed ({status}).{see_log}"
                )));
            }
            if began.elapsed() > self.timeout {
                return Err(Error::runtime(format!(
                    "the {name} was not ready after {}. Check its URL, or raise --ready-timeout \
                     or its ready_timeout.{see_log}",
                    span(self.timeout.as_secs_f64())
                )));
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
        watcher.say(&format!(
            "{name}: ready after {}",
            span(began.elapsed().as_secs_f64())
        ));
        Ok(started)
    }

    /// Stops the server, and waits until its port is free for another.
    pub(super) async fn stop(
        &self,
        started: Started,
        name: &str,
        runner: &impl Runner,
        watcher: &dyn Watcher,
    ) -> Result<()> {
        watcher.say(&format!("{name}: stopping"));
        drop(started);
        let began = Instant::now();
        while runner.is_listening().await {
            if began.elapsed() > PATIENCE {
                return Err(Error::runtime(format!(
                    "the {name} still answers, though it was stopped. Stop it by hand, and give \
                     {}stop a command that does",
                    self.name_prefix
                )));
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
        Ok(())
    }

    /// A command runs in a process group of its own, so that Ctrl-C reaches only tailgate, which
    /// then stops things in order.
    fn shell(&self, script: &str) -> std::io::Result<Command> {
        let output = || match &self.log {
            Some(path) => {
                let log = File::options()
                    .create(true)
                    .append(true)
                    .mode(0o600)
                    .open(path)?;
                // Only the owner may read the log, since a server may print its keys. The file may
                // be one that an earlier check left with another mode.
                log.set_permissions(Permissions::from_mode(0o600))?;
                Ok::<_, std::io::Error>(Stdio::from(log))
            }
            None => Ok(Stdio::null()),
        };
        let mut command = Command::new("sh");
        command
            .args(["-c", script])
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(output()?)
            .stderr(output()?);
        Ok(command)
    }

    fn spawn(&self) -> std::io::Result<Started> {
        let stop = self.stop.as_deref().unwrap_or_default();
        let mark = format!("{:016x}", rand::random::<u64>());
        let arguments = ["sh", stop, &format!("{MARK}={mark}")];
        let watchdog = self
            .shell(WATCHDOG)?
            .args(arguments)
            .stdin(Stdio::piped())
            .spawn()?;
        let started = Started {
            watchdog,
            mark,
            exit: Arc::default(),
        };
        let mut server = self.shell(&self.start)?.env(MARK, &started.mark).spawn()?;
        let mut input = started.watchdog.stdin.as_ref().expect("it is piped");
        std::io::Write::write_all(&mut input, format!("{}\n", server.id()).as_bytes())?;
        // A process that has ended still counts as in its group until it is waited for.
        let exit = started.exit.clone();
        std::thread::spawn(move || server.wait().map(|status| exit.set(status)));
        Ok(started)
    }

    /// Whether the ready command succeeds. Without a ready command, the answer is yes.
    async fn says_ready(&self, started: &Started) -> bool {
        let Some(ready) = &self.ready else {
            return true;
        };
        let spawn = |command| {
            tokio::process::Command::from(command)
                .env(MARK, &started.mark)
                .spawn()
        };
        let Ok(mut child) = self.shell(ready).and_then(spawn) else {
            return false;
        };
        if let Ok(status) = tokio::time::timeout(PATIENCE, child.wait()).await {
            return status.is_ok_and(|status| status.success());
        }
        if let Some(group) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
            // An error means that the group has ended by itself.
            let _ = kill_process_group(group, Signal::KILL);
        }
        false
    }
}

impl Started {
    /// How the start command ended, if it has failed.
    fn failure(&self) -> Option<ExitStatus> {
        self.exit.get().copied().filter(|status| !status.success())
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        // Waiting for the watchdog first closes its standard input, which makes it stop the server.
        let _ = self.watchdog.wait();
    }
}
