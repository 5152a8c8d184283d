//! Results go to standard output and everything else to standard error. A closed pipe ends no
//! command.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::progress;
use crate::render::terminal::Style;
use crate::render::{Document, printable, terminal};
use crate::replay::Live;
use crate::units::{count, latency, span};
use crate::workflow::Watcher;

pub fn say(line: &str) {
    let _ = progress::above_bars(|| {
        writeln!(io::stderr(), "{}", without_ci_commands(&printable(line)))
    });
}

pub fn print(text: &str) {
    let _ = io::stdout().write_all(without_ci_commands(text).as_bytes());
}

pub fn print_lines(lines: &[String]) {
    for line in lines {
        print(&(printable(line) + "\n"));
    }
}

/// Defuses CI commands in `text`. A CI runner obeys a line that starts with `::`, or holds `##[` or
/// `##vso[`, and a class's name may contain those.
fn without_ci_commands(text: &str) -> String {
    let text = text
        .replace("##[", "#\u{fffd}[")
        .replace("##vso[", "#\u{fffd}vso[");
    let defuse = |line: &str| {
        if line.trim_start().starts_with("::") {
            line.replacen(':', "\u{fffd}", 1)
        } else {
            line.into()
        }
    };
    text.split_inclusive('\n').map(defuse).collect()
}

/// Prints without escaping. Only use this for a script that tailgate made from its flags.
pub fn print_verbatim(text: &[u8]) {
    let _ = io::stdout().write_all(text);
}

fn can_draw(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

fn style() -> Style {
    let columns = std::env::var("COLUMNS")
        .ok()
        .and_then(|columns| columns.parse().ok());
    let width = columns
        .or_else(|| Some(terminal_size::terminal_size_of(io::stdout())?.0.0.into()))
        .unwrap_or(100);
    Style {
        width: width.clamp(20, 140),
        colour: can_draw(&io::stdout())
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
    }
}

pub struct Console;

impl Watcher for Console {
    fn say(&self, line: &str) {
        say(line);
    }

    fn show(&self, document: &Document) {
        print(&terminal::draw(document, style()));
    }

    fn watch(&self, name: &str, live: Arc<Live>) -> Box<dyn Send> {
        let name = name.to_string();
        let (done, ended) = mpsc::channel::<()>();
        let thread = std::thread::spawn(move || {
            // A terminal has one line redrawn; a log gets a line every few seconds.
            let line = progress::line();
            let every = Duration::from_millis(if line.is_hidden() { 5000 } else { 200 });
            while ended.recv_timeout(every) == Err(RecvTimeoutError::Timeout) {
                let text = progress_line(&name, &live);
                if line.is_hidden() {
                    say(&text)
                } else {
                    line.set_message(text)
                }
            }
            drop(line);
            say(&last_line(&name, &live));
        });
        Box::new(Display(Some((done, thread))))
    }
}

fn last_line(name: &str, live: &Live) -> String {
    let progress = live.lock();
    let took_s = progress
        .started
        .map_or(0.0, |started| started.elapsed().as_secs_f64());
    format!(
        "{name}: {}/{} sent, {} errors, took {}",
        count(progress.sent),
        count(progress.planned),
        count(progress.errors),
        span(took_s)
    )
}

fn progress_line(name: &str, live: &Live) -> String {
    let progress = live.lock();
    let sent = format!(
        "{name}: {}/{} sent",
        count(progress.sent),
        count(progress.planned)
    );
    let errors = count(progress.errors);
    let ttft = if progress.ttft_us.is_empty() {
        String::new()
    } else {
        format!(
            ", TTFT p95 {}",
            latency(progress.ttft_us.value_at_quantile(0.95) as f64 / 1e3)
        )
    };
    format!(
        "{sent}, {} in flight, {errors} errors, {} left{ttft}",
        count(progress.in_flight),
        span(progress.time_left().as_secs_f64())
    )
}

/// A progress display, which draws its last line when it is dropped.
struct Display(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Drop for Display {
    fn drop(&mut self) {
        if let Some((done, thread)) = self.0.take() {
            drop(done);
            let _ = thread.join();
        }
    }
}
