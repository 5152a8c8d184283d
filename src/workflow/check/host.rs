//! Starts and stops one side's server by the user's commands, so that two builds can take turns on one GPU.

use std::fs::{File, Permissions};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::error::{Error, Result};

/// Every process of a start or a ready command inherits this variable. It shows which processes are ours after they
/// have left their process group, as under `timeout` or `setsid`.
const MARK: &str = "TAILGATE_STARTED";

/// Stops the server when its standard input closes, which it does however tailgate ends, even by SIGKILL. `$1` is the
/// user's stop command, which gets a minute, and `$2` is the mark as a line of an environment. The first line of the
/// input is the server's process group. At the end the watchdog kills its own group, which has only its timer and what
/// the stop command left.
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
    /// It may run until it is stopped, or return once the server is on its way.
    pub start: String,
    pub stop: Option<String>,
    /// Succeeds once the server is ready.
    pub ready: Option<String>,
    pub timeout: Duration,
    /// Takes the output of all three.
    pub log: Option<PathBuf>,
}

/// Stops its server when it is dropped.
pub struct Started {
    watchdog: Child,
    /// The value of `MARK` in its processes.
    mark: String,
    exit: Arc<OnceLock<ExitStatus>>,
}

impl Host {
    /// In a process group of its own, so that Ctrl-C reaches only tailgate, which then stops things in order.
    fn shell(&self, script: &str) -> std::io::Result<Command> {
        let output = || match &self.log {
            Some(path) => {
                let log = File::options().create(true).append(true).mode(0o600).open(path)?;
                // A server may print its keys, and the file may be one that an earlier check left.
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

    pub fn start(&self) -> Result<Started> {
        let start = || {
            let stop = self.stop.as_deref().unwrap_or_default();
            let mark = format!("{:016x}", rand::random::<u64>());
            let arguments = ["sh", stop, &format!("{MARK}={mark}")];
            let watchdog = self.shell(WATCHDOG)?.args(arguments).stdin(Stdio::piped()).spawn()?;
            let started = Started { watchdog, mark, exit: Arc::default() };
            let mut server = self.shell(&self.start)?.env(MARK, &started.mark).spawn()?;
            let mut input = started.watchdog.stdin.as_ref().expect("it is piped");
            std::io::Write::write_all(&mut input, format!("{}\n", server.id()).as_bytes())?;
            // Until it is waited for, a process that has ended still counts as in its group.
            let exit = started.exit.clone();
            std::thread::spawn(move || server.wait().map(|status| exit.set(status)));
            Ok(started)
        };
        start()
            .map_err(|cause: std::io::Error| Error::runtime(format!("cannot run the start command: {cause}")))
    }

    /// True also if there is no command to ask.
    pub async fn says_ready(&self, started: &Started, patience: Duration) -> bool {
        let Some(ready) = &self.ready else { return true };
        let Ok(mut asked) =
            self.shell(ready).and_then(|mut command| command.env(MARK, &started.mark).spawn())
        else {
            return false;
        };
        let began = std::time::Instant::now();
        while began.elapsed() < patience {
            if let Ok(Some(status)) = asked.try_wait() {
                return status.success();
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let _ =
            Command::new("sh").args(["-c", &format!("kill -s KILL -- -{} 2>/dev/null", asked.id())]).status();
        asked.wait().is_ok_and(|status| status.success())
    }
}

impl Started {
    /// How the start command ended, if it has failed.
    pub fn failure(&self) -> Option<ExitStatus> {
        self.exit.get().copied().filter(|status| !status.success())
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        // Waiting closes its standard input first.
        let _ = self.watchdog.wait();
    }
}
