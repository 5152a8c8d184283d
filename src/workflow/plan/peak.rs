//! Cuts a trace down to its busiest windows, so that a search need not model the quiet ones.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::dispatch::{Load, Schedule};
use crate::error::Result;
use crate::spill::SpillVec;
use crate::trace::window::{self, TokenTotals};
use crate::trace::{Name, Row, RowsBuilder, Table, Time};
use crate::units::from_micros;

const HOUR_US: i64 = 3_600_000_000;

/// A burst this short can miss an SLO without being much work.
const BURSTS: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(60)];

/// A rare request is modelled among the requests that came up to a minute before it.
const NEIGHBOURS_BEFORE_US: i64 = 60_000_000;
/// The requests that came up to ten seconds after a rare request are modelled with it too.
const NEIGHBOURS_AFTER_US: i64 = 10_000_000;
/// All rare requests together have at most this many neighbours, or a hundred each.
const MOST_NEIGHBOURS: usize = 100_000;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arrival {
    time_us: i64,
    input_tokens: u32,
    output_tokens: u32,
    /// An index into `LoadProfile::classes`.
    class: usize,
}

/// When each request of a trace arrives, and how much work it is.
pub struct LoadProfile<'a> {
    trace: &'a Table,
    rows: SpillVec<Arrival>,
    classes: Vec<Name>,
    totals: TokenTotals,
}

/// Some rows, and how much work they are.
#[derive(Clone)]
pub struct Window {
    pub rows: Range<usize>,
    pub work: f64,
}

impl<'a> LoadProfile<'a> {
    pub fn of(trace: &'a Table) -> Self {
        let mut classes: Vec<Name> = Vec::new();
        let mut rows = SpillVec::default();
        let mut totals = TokenTotals::default();
        for row in trace.rows.iter() {
            let class = classes
                .iter()
                .position(|class| *class == row.class)
                .unwrap_or(classes.len());
            if class == classes.len() {
                classes.push(row.class.clone());
            }
            let input_tokens = row.asked_input().unwrap_or(0);
            let output_tokens = row.asked_output().unwrap_or(0);
            totals.add(input_tokens, output_tokens);
            rows.push(Arrival {
                time_us: row.arrival.0,
                input_tokens,
                output_tokens,
                class,
            });
        }
        Self {
            trace,
            rows,
            classes,
            totals,
        }
    }

    /// The times of the first and the last of `rows`, in seconds from the trace's start.
    pub fn seconds_of(&self, rows: &Range<usize>) -> [f64; 2] {
        [rows.start, rows.end - 1]
            .map(|row| (self.rows.get(row).time_us - self.rows.get(0).time_us) as f64 / 1e6)
    }

    /// A window's work a second.
    pub fn rate(&self, window: &Window) -> f64 {
        let [from, to] = self.seconds_of(&window.rows);
        window.work / (to - from).max(1.0)
    }

    /// The work a second of the trace's last five minutes.
    pub fn last_rate(&self) -> f64 {
        let end_us = self.rows.get(self.rows.len() - 1).time_us;
        let last = self
            .rows
            .iter()
            .rev()
            .take_while(|row| end_us - row.time_us < 300_000_000);
        self.rate(&self.window(self.rows.len() - last.count()..self.rows.len()))
    }

    /// The times of the first and the last of `rows`, by the clock.
    pub fn times_of(&self, rows: &Range<usize>) -> [String; 2] {
        let whole_second =
            |row: usize| self.rows.get(row).time_us.div_euclid(1_000_000) * 1_000_000;
        [rows.start, rows.end - 1].map(|row| crate::units::timestamp(whole_second(row)))
    }

    /// The busiest window of this `length` among some rows, or all of the rows if they last hardly
    /// longer.
    pub fn busiest(&self, among: Range<usize>, length: Duration) -> Window {
        self.busiest_of(among, length, None)
    }

    fn work(&self, row: Arrival) -> f64 {
        self.totals.work_of(row.input_tokens, row.output_tokens)
    }

    fn window(&self, rows: Range<usize>) -> Window {
        Window {
            work: self
                .rows
                .range(rows.clone())
                .map(|row| self.work(row))
                .sum(),
            rows,
        }
    }

    /// Each class's busiest window of this `length`, with the other classes' rows of that time.
    pub fn class_peaks(&self, length: Duration) -> Vec<(Name, Window)> {
        let peak = |class| {
            self.window(
                self.busiest_of(0..self.rows.len(), length, Some(class))
                    .rows,
            )
        };
        self.classes.iter().cloned().zip((0..).map(peak)).collect()
    }

    /// The windows of about `length` that may need the most replicas: those around bursts, and each
    /// hour's busiest.
    pub fn peaks(&self, length: Duration) -> Vec<Window> {
        let (all, half_us) = (0..self.rows.len(), crate::units::micros(length) / 2);
        let around = |burst: Duration| {
            let first = self.busiest(all.clone(), burst).rows.start;
            let is_near =
                |row: &Arrival| (row.time_us - self.rows.get(first).time_us).abs() <= half_us;
            let before = self.rows.range(0..first).rev().take_while(is_near).count();
            self.window(
                first - before..first + self.rows.range(first..all.end).take_while(is_near).count(),
            )
        };
        let hourly = self
            .hours()
            .into_iter()
            .map(|(_, rows)| self.busiest(rows, length));
        BURSTS.into_iter().map(around).chain(hourly).collect()
    }

    fn busiest_of(&self, among: Range<usize>, length: Duration, class: Option<usize>) -> Window {
        let length_us = crate::units::micros(length);
        let requests = self.rows.range(among.clone()).map(|row| {
            let counts = class.is_none_or(|class| class == row.class);
            (row.time_us, if counts { self.work(row) } else { 0.0 })
        });
        let span_us = self.rows.get(among.end - 1).time_us - self.rows.get(among.start).time_us;
        if span_us < length_us * 3 / 2 {
            return Window {
                work: requests.map(|(_, work)| work).sum(),
                rows: among,
            };
        }
        let busiest = window::busiest(requests, length_us);
        let rows = among.start + busiest.requests.start..among.start + busiest.requests.end;
        Window {
            rows,
            work: busiest.weight,
        }
    }

    /// The indexes of a class's rows within a range.
    fn indexes_of(&self, class: &Name, among: Range<usize>) -> impl Iterator<Item = usize> {
        let number = self.classes.iter().position(|known| known == class);
        self.rows
            .range(among.clone())
            .zip(among)
            .filter(move |(row, _)| Some(row.class) == number)
            .map(|(_, index)| index)
    }

    pub fn requests_of(&self, class: &Name, window: &Window) -> usize {
        self.indexes_of(class, window.rows.clone()).count()
    }

    /// A schedule of up to the wanted number of requests of each class, from all over the trace,
    /// each among its neighbours. The time between these groups is cut out. Returns `None` if that
    /// leaves nothing to send.
    pub fn around(&self, wanted: &[(Name, usize)], load: &Load) -> Option<Schedule> {
        let mut picked = BTreeSet::new();
        for (class, most) in wanted {
            let indexes: Vec<usize> = self.indexes_of(class, 0..self.rows.len()).collect();
            let taken = indexes.len().min(*most);
            picked.extend((0..taken).map(|number| indexes[number * indexes.len() / taken]));
        }
        let each = (MOST_NEIGHBOURS / picked.len().max(1)).max(100);

        let mut rows = RowsBuilder::default();
        let (mut end, mut skipped_us) = (0, 0);
        for index in picked {
            let time_us = self.rows.get(index).time_us;
            let earlier = self
                .rows
                .range(0..index)
                .rev()
                .take(each * 6 / 7)
                .take_while(|row| time_us - row.time_us <= NEIGHBOURS_BEFORE_US);
            let later = self
                .rows
                .range(index..self.rows.len())
                .take(each / 7)
                .take_while(|row| row.time_us - time_us <= NEIGHBOURS_AFTER_US);
            let neighbours = (index - earlier.count()).max(end)..(index + later.count()).max(end);
            if neighbours.start > end {
                // The wait before the first neighbour is kept, so that the load stays as it was.
                skipped_us += self.rows.get(neighbours.start - 1).time_us
                    - self.rows.get(end.saturating_sub(1)).time_us;
            }
            end = neighbours.end;
            for row in self.trace.rows.range(neighbours) {
                rows.push(&Row {
                    arrival: Time(row.arrival.0 - skipped_us),
                    ..row
                });
            }
        }
        let rows = rows.finish();
        if rows.is_empty() {
            return None;
        }
        Schedule::new(Arc::new(self.trace.with_rows(rows)), load.clone()).ok()
    }

    /// The start and the rows of each hour of the clock that has any.
    pub fn hours(&self) -> Vec<(Time, Range<usize>)> {
        let mut hours: Vec<(Time, Range<usize>)> = Vec::new();
        for (index, Arrival { time_us, .. }) in self.rows.iter().enumerate() {
            let start = Time(time_us.div_euclid(HOUR_US) * HOUR_US);
            match hours.last_mut().filter(|(last, _)| *last == start) {
                Some((_, rows)) => rows.end = index + 1,
                None => hours.push((start, index..index + 1)),
            }
        }
        hours
    }

    /// The window's rows, after up to `lead` of those before them as a warm-up, which fills the
    /// caches.
    pub fn schedule(&self, window: &Window, lead: Duration, load: &Load) -> Result<Schedule> {
        let opens_us = self.rows.get(window.rows.start).time_us;
        let earlier =
            self.rows.range(0..window.rows.start).rev().take_while(
                |Arrival { time_us, .. }| opens_us - time_us < crate::units::micros(lead),
            );
        let first = window.rows.start - earlier.count();

        let warmup = from_micros(opens_us - self.rows.get(first).time_us).div_f64(load.speed());
        let table = self
            .trace
            .with_rows(self.trace.rows.range(first..window.rows.end).collect());
        Schedule::new(
            Arc::new(table),
            Load {
                warmup,
                ..load.clone()
            },
        )
    }
}
