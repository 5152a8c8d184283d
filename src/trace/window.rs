//! Finds the busiest window of some traffic. Every command takes its peak from here.

use std::ops::Range;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Window {
    /// The indexes of the requests that arrive within it.
    pub requests: Range<usize>,
    pub start_us: i64,
    /// The sum of those requests' weights.
    pub weight: f64,
}

/// Finds the window with the most weight. Each request is its arrival and its weight, in order of
/// arrival. A window includes its start and not its end. Of equally busy windows, the earliest is
/// returned.
pub fn busiest(requests: impl Iterator<Item = (i64, f64)> + Clone, length_us: i64) -> Window {
    let length_us = length_us.max(1);
    let mut ahead = requests.clone().peekable();
    let mut best = Window::default();
    let mut end = 0;
    let mut weight = 0.0;
    for (start, (start_us, first_weight)) in requests.enumerate() {
        while let Some((_, added)) = ahead.next_if(|(time_us, _)| time_us - start_us < length_us) {
            weight += added;
            end += 1;
        }
        if start == 0 || weight > best.weight {
            best = Window {
                requests: start..end,
                start_us,
                weight,
            };
        }
        weight -= first_weight;
    }
    best
}

/// The most requests that arrive within one window.
pub fn peak_requests(arrivals_us: impl Iterator<Item = i64> + Clone, length_us: i64) -> usize {
    busiest(arrivals_us.map(|time_us| (time_us, 1.0)), length_us)
        .requests
        .len()
}

/// The tokens of a whole trace. A request's work is measured against these, so that prompts and
/// replies count equally, whichever the trace has more of.
#[derive(Clone, Copy, Default)]
pub struct TokenTotals {
    input_tokens: u64,
    output_tokens: u64,
}

impl TokenTotals {
    pub fn add(&mut self, input_tokens: u32, output_tokens: u32) {
        self.input_tokens += u64::from(input_tokens);
        self.output_tokens += u64::from(output_tokens);
    }

    /// The request's share of all prompt tokens, plus its share of all output tokens.
    pub fn work_of(&self, input_tokens: u32, output_tokens: u32) -> f64 {
        f64::from(input_tokens) / self.input_tokens.max(1) as f64
            + f64::from(output_tokens) / self.output_tokens.max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_includes_its_start_and_not_its_end_and_the_earliest_wins_a_tie() {
        let requests = [(0, 1.0), (10, 2.0), (15, 1.0), (20, 1.0), (40, 3.0)];
        assert_eq!(
            busiest(requests.into_iter(), 10),
            Window {
                requests: 1..3,
                start_us: 10,
                weight: 3.0
            }
        );
        assert_eq!(peak_requests([5, 5, 6, 7].into_iter(), 2), 3);
        assert_eq!(peak_requests([].into_iter(), 2), 0);
    }
}
