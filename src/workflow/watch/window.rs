//! The latest requests of one side of a watch, each held once.

use std::ops::RangeInclusive;

use foldhash::HashMap;

use crate::analysis::{Recording, RecordingBuilder, WINDOW_REQUESTS, quantile};
use crate::seed;
use crate::trace::{Row, Rows, RowsBuilder, Table};
use crate::workflow::sides::Selector;

#[derive(Default)]
pub struct Window {
    rows: Rows,
    added: RowsBuilder,
    fingerprints: HashMap<u64, Alike>,
    /// Requests that arrived before this have been forgotten, and cannot come back.
    start_us: Option<i64>,
    /// The requests to compare that it has ever held.
    pub requests: usize,
}

/// The rows that have one fingerprint. With coarse times, a burst of failures are all alike.
#[derive(Default)]
struct Alike {
    held: u32,
    /// The latest reading that gave such a row, and how many it gave.
    reading: u64,
    in_reading: u32,
}

impl Alike {
    /// Counts a row, and says whether it is a further request.
    fn is_new(&mut self, reading: u64) -> bool {
        if self.reading != reading {
            (self.reading, self.in_reading) = (reading, 0);
        }
        self.in_reading += 1;
        let is_new = self.in_reading > self.held;
        self.held = self.held.max(self.in_reading);
        is_new
    }
}

/// A row of a log may get another id at each reading, so a row is known by what it holds.
fn fingerprint(row: &Row) -> u64 {
    let served = &row.served;
    let status = served.status.map(i64::from);
    let times = [Some(row.arrival.0), served.ttft_us, served.e2e_us, status];
    let counts = [served.input_tokens, served.output_tokens].map(|own| own.map(i64::from));
    let names = [
        Some(&row.class),
        served.replica.as_ref(),
        row.shape.model.as_ref(),
    ];
    let numbers = times
        .into_iter()
        .chain(counts)
        .map(|own| own.unwrap_or(-1) as u64);
    let names = names.into_iter().flatten().map(|name| seed::of_text(name));
    numbers.chain(names).fold(0, seed::mix)
}

impl Window {
    pub fn add(&mut self, row: &Row, reading: u64, selector: &Selector) {
        let is_recent = self
            .start_us
            .is_none_or(|start_us| row.arrival.0 >= start_us);
        if is_recent
            && selector.needs(row)
            && (self.fingerprints.entry(fingerprint(row)).or_default()).is_new(reading)
        {
            self.requests += usize::from(selector.compares(row));
            self.added.push(row);
            if self.added.len() >= WINDOW_REQUESTS {
                self.forget_the_oldest();
            }
        }
    }

    fn forget_the_oldest(&mut self) {
        let mut all = std::mem::take(&mut self.added);
        self.rows.iter().for_each(|row| all.push(&row));
        self.rows = all.finish();
        if let Some(excess @ 1..) = self.rows.len().checked_sub(WINDOW_REQUESTS) {
            self.rows = self.rows.range(excess..self.rows.len()).collect();
            // Others of the same moment were forgotten, so that moment must not be taken again.
            self.start_us = Some(self.rows.get(0).arrival.0 + 1);
            let kept = self.rows.iter().map(|row| fingerprint(&row));
            self.fingerprints =
                (kept.filter_map(|own| self.fingerprints.remove_entry(&own))).collect();
        }
    }

    /// The arrivals of which nearly all requests have ended. A row is written when its request ends,
    /// so of the later ones the slowest are still missing.
    pub fn settled_arrivals(&mut self) -> RangeInclusive<i64> {
        self.forget_the_oldest();
        let (mut lengths_us, mut last_end_us) = (Vec::new(), i64::MIN);
        for row in self.rows.iter() {
            let length_us = row.served.e2e_us.or(row.served.ttft_us).unwrap_or(0);
            lengths_us.push(length_us as f64);
            last_end_us = last_end_us.max(row.arrival.0 + length_us);
        }
        let longest_us = quantile::of_unsorted(&mut lengths_us, 0.99).unwrap_or(0.0);
        self.start_us.unwrap_or(i64::MIN)..=last_end_us.saturating_sub(longest_us as i64)
    }

    pub fn is_of_a_mirror(&self) -> bool {
        self.rows.iter().next().is_some_and(|row| row.run.mirrored)
    }

    pub fn recording(
        &self,
        arrivals: &RangeInclusive<i64>,
        selector: &Selector,
        origin: String,
    ) -> Recording {
        let mut builder = RecordingBuilder::default();
        for row in self
            .rows
            .iter()
            .filter(|row| arrivals.contains(&row.arrival.0))
        {
            selector.add(&row, &mut builder);
        }
        builder.finish(&Table::<()> {
            origin,
            ..Table::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::{BySide, Side};
    use crate::import::ReadOptions;
    use crate::table::Detail;
    use crate::trace::Time;
    use crate::workflow::sides::Sides;

    #[test]
    fn a_window_holds_only_the_latest_rows_and_takes_none_twice() {
        let sides = Sides::new(
            BySide::default(),
            BySide::default(),
            ReadOptions::plain(Detail::ALL),
        );
        let mut window = Window::default();
        for (number, reading) in [1, 2]
            .into_iter()
            .flat_map(|reading| (0..350_000).map(move |own| (own, reading)))
        {
            let row = Row {
                arrival: Time(number),
                ..Row::default()
            };
            window.add(&row, reading, &sides.selector(Side::Baseline));
        }
        assert_eq!(window.settled_arrivals(), 250_001..=349_999);
        assert_eq!(
            (window.requests, window.fingerprints.len()),
            (350_000, 100_000)
        );
    }
}
