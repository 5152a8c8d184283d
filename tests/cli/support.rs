//! Starts the binary, and reads what it wrote.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::mock::Peer;

/// Only a failing test ever waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Tests run side by side, so their clients may be late. This keeps that from changing an answer.
/// The rule on lag has its own tests, on stored runs.
pub const ANY_LAG: &str = "--accept client_lag";

/// A folder of data that is not ours to ship. `docs/architecture.md` says where it comes from.
pub fn outside_data(variable: &str) -> PathBuf {
    let folder = std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable}"));
    std::path::absolute(folder).unwrap()
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < TIMEOUT, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{self:?}"))
    }

    /// Fails unless it exited with `code` and said each of `phrases`, however its lines were
    /// wrapped.
    #[track_caller]
    pub fn assert(&self, code: i32, phrases: &[&str]) {
        let said = format!("{} {}", self.out, self.err)
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        assert!(
            self.code == code && phrases.iter().all(|phrase| said.contains(phrase)),
            "{}\n{}\n{}",
            self.code,
            self.out,
            self.err
        );
    }
}

/// A folder in which commands run.
pub struct Place(tempfile::TempDir);

impl Place {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn write_rows(&self, name: &str, rows: impl IntoIterator<Item = Value>) {
        self.write(
            name,
            rows.into_iter()
                .map(|row| format!("{row}\n"))
                .collect::<String>(),
        );
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.path(folder)).into_iter().flatten();
        entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }

    /// `line` is split as a shell would, and `limits` runs in that shell first.
    pub fn command(&self, limits: &str, line: &str) -> Command {
        let mut command = Command::new("sh");
        command.args([
            "-c",
            &format!("{limits} exec \"$0\" {line}"),
            env!("CARGO_BIN_EXE_tailgate"),
        ]);
        command
            .current_dir(self.0.path())
            .env_clear()
            .stdin(Stdio::null());
        command
    }

    pub fn run_with(&self, limits: &str, line: &str) -> Ran {
        let output = self.command(limits, line).output().unwrap();
        let [out, err] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Ran {
            code: output.status.code().unwrap(),
            out,
            err,
        }
    }

    pub fn run(&self, line: &str) -> Ran {
        self.run_with("", line)
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        let ran = self.run(line);
        assert_eq!(ran.code, 0, "{ran:?}");
        ran.out
    }

    pub fn rows(&self, table: &str) -> Vec<Value> {
        self.run(&format!("convert {table} --format jsonl --out -"))
            .out
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Writes `trace.parquet`: requests of 120 tokens in and 40 out, 200 a second.
    pub fn small_trace(&self, requests: u32, flags: &str) {
        self.ok(&format!(
            "synth --requests {requests} --rate 200 --input-tokens 120 --output-tokens 40 --out \
             trace.parquet {flags}"
        ));
    }

    /// Replays `trace.parquet` one request at a time, so that a busy machine changes no outcome.
    pub fn replay_serially(&self, url: &str, flags: &str) -> Ran {
        self.run(&format!(
            "replay trace.parquet --target '{url}' --concurrency 1 --out run.parquet --force \
             {flags}"
        ))
    }

    /// The summary of one table.
    pub fn summary(&self, table: &str) -> Value {
        serde_json::from_str::<Value>(&self.ok(&format!("report {table} --json -"))).unwrap()
            ["runs"][0]
            .take()
    }

    /// Replays into `run.parquet`, which must succeed, and gives the report.
    #[track_caller]
    pub fn replay(&self, trace: &str, url: &str, flags: &str) -> Value {
        let ran = self.run(&format!(
            "replay {trace} --target {url} --out run.parquet --force --json - {ANY_LAG} {flags}"
        ));
        assert_eq!(ran.code, 0, "{ran:?}");
        ran.json()
    }

    pub fn spawn(&self, limits: &str, line: &str) -> Process {
        let mut child = self
            .command(limits, line)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (stderr, (sender, lines)) = (child.stderr.take().unwrap(), mpsc::channel());
        std::thread::spawn(move || {
            BufReader::new(stderr)
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Process {
            child,
            lines,
            log: String::new(),
            url: String::new(),
            admin: String::new(),
        }
    }

    pub fn sim(&self, flags: &str) -> Process {
        let mut sim = self.spawn("", &format!("sim --listen 127.0.0.1:0 {flags}"));
        sim.url = sim.address_after("listening on ");
        sim
    }

    /// Records into `trace`.
    pub fn recorder(&self, upstream: &str, flags: &str) -> Process {
        self.spawn(
            "",
            &format!(
                "record --listen 127.0.0.1:0 --admin 127.0.0.1:0 --upstream {upstream} --out \
                 trace {flags}"
            ),
        )
        .listening()
    }
}

pub struct Process {
    child: Child,
    lines: Receiver<String>,
    log: String,
    pub url: String,
    pub admin: String,
}

impl Process {
    pub fn listening(mut self) -> Self {
        (self.url, self.admin) = (
            self.address_after("listening on "),
            self.address_after("admin on "),
        );
        self
    }

    /// Waits for a line of the log that holds `text`, and gives what follows that.
    pub fn wait_for(&mut self, text: &str) -> String {
        loop {
            let line = self
                .lines
                .recv_timeout(TIMEOUT)
                .unwrap_or_else(|_| panic!("no `{text}` in:\n{}", self.log));
            self.log += &format!("{line}\n");
            if let Some((_, rest)) = line.split_once(text) {
                return rest.into();
            }
        }
    }

    fn address_after(&mut self, text: &str) -> String {
        self.wait_for(text).split([' ', '"']).next().unwrap().into()
    }

    pub fn connect(&self) -> Peer {
        Peer::connect(&self.url)
    }

    pub fn ask_admin(&self, request_line: &str) -> (u16, String) {
        let reply = Peer::connect(&self.admin)
            .exchange(format!("{request_line} HTTP/1.1\r\nhost: x\r\n\r\n"));
        (reply.status(), reply.text())
    }

    pub fn wait_for_metric(&self, line: &str) {
        wait_until(line, || {
            self.ask_admin("GET /metrics")
                .1
                .lines()
                .any(|found| found == format!("tailgate_{line}"))
        });
    }

    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{name} {}", self.child.id())])
                .status()
                .unwrap()
                .success()
        );
    }

    /// Its exit code and its whole log.
    pub fn finish(mut self) -> (Option<i32>, String) {
        wait_until("the process ends", || {
            self.child.try_wait().unwrap().is_some()
        });
        self.log.extend(self.lines.iter().map(|line| line + "\n"));
        (
            self.child.wait().unwrap().code(),
            std::mem::take(&mut self.log),
        )
    }

    pub fn stop(self) -> String {
        self.signal("TERM");
        let (code, log) = self.finish();
        assert_eq!(code, Some(0), "{log}");
        log
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn column(rows: &[Value], name: &str) -> Value {
    rows.iter().map(|row| row[name].clone()).collect()
}

/// Lines of Envoy AI Gateway's access log, `rate` a second at even gaps. `edit` gets each line's
/// number.
pub fn envoy_log(
    requests: u64,
    rate: u64,
    edit: impl Fn(u64, &mut Value),
) -> impl Iterator<Item = Value> {
    (0..requests).map(move |number| {
        let time = jiff::Timestamp::from_millisecond((1_767_603_600_007 + number * 1000 / rate) as i64).unwrap();
        let mut line = serde_json::json!({
            "start_time": format!("{time:.3}"), "duration": 1000, "response_code": 200, "response_flags": "-",
            "x-envoy-origin-path": "/v1/chat/completions", "gen_ai.request.model": "m", "token_latency_ttft": 200,
            INPUT: 700, OUTPUT: 50,
        });
        edit(number, &mut line);
        line
    })
}

pub const INPUT: &str = "gen_ai.usage.input_tokens";
pub const OUTPUT: &str = "gen_ai.usage.output_tokens";
