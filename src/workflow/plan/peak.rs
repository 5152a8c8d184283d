//! Cuts a trace down to its busiest stretches, so that a search need not model the quiet ones.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::dispatch::{Load, Pace, Schedule};
use crate::error::Result;
use crate::spill::SpillVec;
use crate::trace::{Table, Time};
use crate::units::from_micros;

const HOUR_US: i64 = 3_600_000_000;

/// Each row's arrival and work.
pub struct Busyness<'a> {
    trace: &'a Table,
    rows: SpillVec<[i64; 3]>,
    /// Prompts and outputs weigh the same, whichever the trace has more of.
    totals: [f64; 2],
}

/// Some rows, and how much work they are.
#[derive(Clone)]
pub struct Window {
    pub rows: Range<usize>,
    pub work: f64,
}

impl<'a> Busyness<'a> {
    pub fn of(trace: &'a Table) -> Self {
        let rows: SpillVec<[i64; 3]> = (trace.rows.iter())
            .map(|row| {
                [row.arrival.0, row.asked_input().unwrap_or(0).into(), row.asked_output().unwrap_or(0).into()]
            })
            .collect();
        let totals = [1, 2].map(|place| rows.iter().map(|row| row[place] as f64).sum::<f64>().max(1.0));
        Self { trace, rows, totals }
    }

    /// From the trace's start.
    pub fn seconds_of(&self, rows: &Range<usize>) -> [f64; 2] {
        [rows.start, rows.end - 1].map(|row| (self.rows.get(row)[0] - self.rows.get(0)[0]) as f64 / 1e6)
    }

    /// The busiest `length` among some rows; all of them if they are hardly longer.
    pub fn busiest(&self, among: Range<usize>, length: Duration) -> Window {
        let length_us = crate::units::micros(length);
        let work =
            |[_, input, output]: [i64; 3]| input as f64 / self.totals[0] + output as f64 / self.totals[1];
        let rows = self.rows.range(among.clone());
        if self.rows.get(among.end - 1)[0] - self.rows.get(among.start)[0] < length_us * 3 / 2 {
            return Window { work: rows.map(work).sum(), rows: among };
        }
        let mut ahead = rows.clone().peekable();
        let mut best = Window { rows: among.start..among.start + 1, work: 0.0 };
        let (mut end, mut within) = (among.start, 0.0);
        for (row, start) in rows.zip(among) {
            while let Some(added) = ahead.next_if(|[time_us, ..]| time_us - row[0] < length_us) {
                within += work(added);
                end += 1;
            }
            if within > best.work {
                best = Window { rows: start..end, work: within };
            }
            within -= work(row);
        }
        best
    }

    /// The start and the rows of each hour of the clock that has any.
    pub fn hours(&self) -> Vec<(Time, Range<usize>)> {
        let mut hours: Vec<(Time, Range<usize>)> = Vec::new();
        for (index, [time_us, ..]) in self.rows.iter().enumerate() {
            let start = Time(time_us.div_euclid(HOUR_US) * HOUR_US);
            match hours.last_mut().filter(|(last, _)| *last == start) {
                Some((_, rows)) => rows.end = index + 1,
                None => hours.push((start, index..index + 1)),
            }
        }
        hours
    }

    /// The window's rows, after up to `lead` of those before them as a warm-up, which fills the caches.
    pub fn schedule(&self, window: &Window, lead: Duration, load: &Load) -> Result<Schedule> {
        let opens_us = self.rows.get(window.rows.start)[0];
        let earlier = self
            .rows
            .range(0..window.rows.start)
            .rev()
            .take_while(|[time_us, ..]| opens_us - time_us < crate::units::micros(lead));
        let first = window.rows.start - earlier.count();
        let speed = if let Pace::Speed(speed) = load.pace { speed } else { 1.0 };
        let warmup = from_micros(opens_us - self.rows.get(first)[0]).div_f64(speed);
        let table = self.trace.with_rows(self.trace.rows.range(first..window.rows.end).collect());
        Schedule::new(Arc::new(table), Load { warmup, ..load.clone() })
    }
}
