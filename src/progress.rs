//! Bars for long work. They are drawn only if standard error is a terminal, and leave nothing
//! behind.

use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

fn shown(bar: ProgressBar, template: &str, what: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    let message = what.replace(char::is_control, "\u{fffd}");
    BARS.add(
        bar.with_style(style)
            .with_message(message)
            .with_finish(ProgressFinish::AndClear),
    )
}

/// A bar for work of a known amount, in any unit.
pub fn bar(what: &str, amount: u64) -> ProgressBar {
    shown(
        ProgressBar::new(amount),
        "{bar:20} {percent:>3}%, {eta} left: {wide_msg}",
        what,
    )
}

/// A spinner for work of an unknown amount.
pub fn spinner(what: &str) -> ProgressBar {
    let bar = shown(
        ProgressBar::new_spinner(),
        "{spinner} {elapsed}: {wide_msg}",
        what,
    );
    if !BARS.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar
}

/// A line of text for work that describes its own progress.
pub fn line() -> ProgressBar {
    shown(ProgressBar::no_length(), "{wide_msg}", "")
}

/// Lets `print` write to the terminal without breaking a bar.
pub fn above_bars<T>(print: impl FnOnce() -> T) -> T {
    BARS.suspend(print)
}
