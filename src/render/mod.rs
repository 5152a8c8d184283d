//! Formats a `Report`, a `Trend`, a `Sweep`, a `Plan` or a `Choice`, and computes nothing. Class names, models and labels are
//! users' text, and each format keeps them text.

mod axis;
mod capacity;
mod chart;
pub mod coverage;
pub mod csv;
mod grid;
pub mod html;
pub mod junit;
pub mod markdown;
mod opening;
mod plan;
mod plots;
mod run_facts;
mod sections;
mod sweep_plots;
mod tasks;
pub mod terminal;
mod trend;
pub mod wording;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::analysis::Verdict;

pub fn json(report: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(report).expect("a report is plain data") + "\n"
}

/// Replaces what could steer a terminal, break a line or reverse the text around it.
pub fn printable(text: &str) -> String {
    let steers = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    text.chars().map(|c| if steers(c) { '\u{fffd}' } else { c }).collect()
}

fn shortened(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    let mut used = 1;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used <= width
    };
    text.chars().take_while(fits).chain(['…']).collect()
}

fn verdict_word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Pass => "PASS",
        Verdict::Fail => "FAIL",
        Verdict::Inconclusive => "NO VERDICT",
    }
}
