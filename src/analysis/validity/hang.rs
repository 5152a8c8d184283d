//! The server that took requests and then showed nothing, until the run was cut.

use crate::analysis::policy::{HANG_OVER_SILENCE, LEAST_HANG_US};
use crate::analysis::sample::Sample;
use crate::analysis::samples::Measured;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hang {
    pub silence_s: f64,
    pub served: usize,
    pub open: usize,
}

fn was_cut(row: &Sample) -> bool {
    row.has_lag && row.reason.is_some() && !row.failed
}

/// Times in which requests were open and none got any output.
struct Silences {
    longest_us: i64,
    /// The silence in which the run was cut, or zero.
    last_us: i64,
}

fn silences(run: &Measured) -> Silences {
    // Each is a time, with the change in the requests that are open and in those that are getting
    // output.
    let mut changes: Vec<(i64, i32, i32)> = Vec::new();
    let cut_us = run
        .rows
        .iter()
        .filter(was_cut)
        .filter_map(|row| row.end_us())
        .min();
    for row in run.rows.iter().filter(|row| row.has_lag) {
        let Some(end_us) = row.end_us() else { continue };
        let first_us = row.ttft_us.map(|us| row.arrival.0 + us);
        changes.push((row.arrival.0, 1, 0));
        if !was_cut(&row) {
            changes.extend([(first_us.unwrap_or(end_us), 0, 1), (end_us + 1, -1, -1)]);
        } else if let Some(first_us) = first_us {
            changes.extend([
                (first_us, 0, 1),
                (run.rows.last_output_us.max(first_us) + 1, 0, -1),
            ]);
        }
    }
    changes.sort_unstable();

    let (mut open, mut getting_output) = (0, 0);
    let mut silent_since: Option<i64> = None;
    let mut longest_us = 0;
    for (time_us, opened, began) in changes {
        open += opened;
        getting_output += began;
        if open > 0 && getting_output == 0 {
            silent_since.get_or_insert(time_us);
        } else if let Some(since_us) = silent_since.take() {
            longest_us = longest_us.max(time_us - since_us);
        }
    }
    let last_us = cut_us
        .zip(silent_since)
        .map_or(0, |(cut_us, since_us)| cut_us - since_us);
    Silences {
        longest_us: longest_us.max(last_us),
        last_us,
    }
}

/// `others` are the other side's runs of the same requests. A long prefill, or a reply that does
/// not stream, is silent there too.
pub fn hang(run: &Measured, others: &[Measured]) -> Option<Hang> {
    let longest_elsewhere_us = others
        .iter()
        .map(|other| silences(other).longest_us)
        .max()
        .unwrap_or(0);
    let silence_us = silences(run).last_us;
    (silence_us > LEAST_HANG_US.max(HANG_OVER_SILENCE * longest_elsewhere_us)).then(|| Hang {
        silence_s: silence_us as f64 / 1e6,
        served: run.rows.count(|row| row.succeeded),
        open: run.rows.iter().filter(was_cut).count(),
    })
}
