//! Spreads requests over the tick of a coarse clock. Sent as they are, a minute's requests would
//! all come at once.

use rand::RngExt;

use super::lengths::is_of_run;
use crate::seed;
use crate::trace::{Loss, Row, Rows, Time};

const SECOND_US: i64 = 1_000_000;
const MINUTE_US: i64 = 60 * SECOND_US;
/// The units that clocks count in, the largest first. Requests within a finer tick than these are
/// as good as simultaneous.
const UNITS_US: [i64; 6] = [
    24 * 60 * MINUTE_US,
    60 * MINUTE_US,
    MINUTE_US,
    SECOND_US,
    SECOND_US / 10,
    SECOND_US / 100,
];
/// With fewer different times than this, a common divisor may be chance.
const FEWEST_TICKS: usize = 5;
/// If fewer requests than this share their times, spreading them would not change the load.
const FEWEST_TIED: usize = 10;
const LEAST_TIED_SHARE: f64 = 0.02;
/// Up to this share of rows may have finer times, as from a repaired line, without saying anything
/// about the clock of the rest.
const MOST_STRAY_SHARE: f64 = 0.02;
/// Whole minutes with this many times the requests of other seconds may come from a second, coarser
/// clock.
const CROWDED: f64 = 10.0;
/// Times before this are offsets from a start and not dates. A made-up trace may have all its
/// requests at one offset.
const FIRST_DATE_US: i64 = 1_000_000_000 * SECOND_US;
/// Random arrivals have counts whose variance is their mean. With under this share of that, the
/// traffic is regular.
const REGULAR_DISPERSION: f64 = 0.25;

/// Each different time, with its number of requests.
fn ticks(rows: &Rows) -> impl Iterator<Item = (i64, usize)> {
    let mut arrivals = rows.arrivals().peekable();
    std::iter::from_fn(move || {
        let time = arrivals.next()?;
        Some((
            time.0,
            1 + std::iter::from_fn(|| arrivals.next_if_eq(&time)).count(),
        ))
    })
}

fn greatest_common_divisor(a: i64, b: i64) -> i64 {
    if b == 0 {
        a
    } else {
        greatest_common_divisor(b, a % b)
    }
}

struct Clock {
    /// Only the times that are multiples of this come from this clock.
    grid_us: i64,
    tick_us: i64,
    /// Whether each tick has about as many requests as the one before.
    is_regular: bool,
    /// The mean number of requests in the ticks that have any.
    mean: f64,
}

impl Clock {
    /// The coarse clock that the rows' times come from, or `None` if the clock is fine enough. A
    /// table may join the rows of a coarse clock with those of a fine one.
    fn of(rows: &Rows) -> Option<Self> {
        let on_grid = |grid_us: i64| ticks(rows).filter(move |(time_us, _)| time_us % grid_us == 0);
        let requests_on = |grid_us| {
            on_grid(grid_us)
                .map(|(_, requests)| requests)
                .sum::<usize>()
        };
        let of_a_part = |grid_us: i64| {
            let off_grid = rows.len() - requests_on(grid_us);
            if off_grid as f64 <= MOST_STRAY_SHARE * rows.len() as f64 {
                return Self::on_grid(rows, grid_us);
            }
            // A clock that shows fractions of a second never sees a real crowd at exactly a whole
            // one.
            let is_rest_fine = (rows.len() - requests_on(SECOND_US)) * 2 > off_grid;
            let crowds = on_grid(grid_us)
                .filter(|(_, requests)| *requests >= FEWEST_TIED)
                .count();
            let is_mixed = is_rest_fine
                && crowds > 2
                && (grid_us == SECOND_US || requests_on(grid_us) * 2 > requests_on(SECOND_US));
            Self::on_grid(rows, grid_us).filter(|clock| is_mixed && !clock.is_regular)
        };
        of_a_part(MINUTE_US)
            .or_else(|| Self::on_grid(rows, 1))
            .or_else(|| of_a_part(SECOND_US))
    }

    fn on_grid(rows: &Rows, grid_us: i64) -> Option<Self> {
        let mut all = 0;
        let mut step_us = 0;
        let mut different = 0;
        let mut tied = 0;
        let mut squared_changes = 0.0;
        let mut previous: Option<(i64, usize)> = None;
        // The first and the last tick may be only partly in the trace, so their counts are left
        // out.
        let mut last_change = 0.0;
        for (time_us, requests) in ticks(rows).filter(|(time_us, _)| time_us % grid_us == 0) {
            all += requests;
            if let Some((previous_us, previous_requests)) = previous {
                step_us = greatest_common_divisor(time_us - previous_us, step_us);
                if step_us < UNITS_US[UNITS_US.len() - 1] {
                    return None;
                }
                if different > 2 {
                    squared_changes += last_change;
                }
                last_change = (requests as f64 - previous_requests as f64).powi(2);
            }
            different += 1;
            tied += if requests > 1 { requests } else { 0 };
            previous = Some((time_us, requests));
        }
        if different < 2
            || tied < FEWEST_TIED
            || (tied as f64) < LEAST_TIED_SHARE * rows.len() as f64
        {
            return None;
        }
        let mean = all as f64 / different as f64;
        let variance = squared_changes / (2 * (different.max(4) - 3)) as f64;
        let is_regular = different >= FEWEST_TICKS && variance < REGULAR_DISPERSION * mean;
        let unit_us = UNITS_US
            .into_iter()
            .find(|unit_us| step_us % unit_us == 0)?;
        // Equal batches at a fixed interval are a scheduled job's bursts, and not the buckets of a
        // clock. Crowds at a few whole minutes, with nobody in the minutes between, are no buckets
        // either.
        let has_buckets = !is_regular
            && (different >= FEWEST_TICKS || unit_us >= MINUTE_US && mean >= FEWEST_TIED as f64);
        Some(Self {
            grid_us,
            mean,
            tick_us: if has_buckets { step_us } else { unit_us },
            is_regular,
        })
    }

    /// Rising times within the tick that starts at `start_us`.
    fn times_within(&self, start_us: i64, requests: usize) -> Vec<i64> {
        let mut rng = seed::rng(start_us as u64);
        let offset_us = |index: usize| {
            if self.is_regular {
                (i128::from(self.tick_us) * index as i128 / requests as i128) as i64
            } else {
                rng.random_range(0..self.tick_us)
            }
        };
        let mut offsets_us = Vec::from_iter((0..requests).map(offset_us));
        offsets_us.sort_unstable();
        offsets_us
            .into_iter()
            .map(|offset_us| start_us + offset_us)
            .collect()
    }
}

/// Spreads the requests of each coarse tick over that tick. Returns `None` if the rows need no
/// change.
pub fn spread(rows: &Rows) -> Option<Rows> {
    let [first, last] = [rows.arrivals().next()?, rows.arrivals().next_back()?];
    if is_of_run(&rows.get(0)) {
        return None;
    }
    if first == last
        && rows.len() >= FEWEST_TIED
        && first.0 >= FIRST_DATE_US
        && first.0 % SECOND_US == 0
    {
        // A single tick does not show how long a tick is.
        return Some(
            rows.iter()
                .map(|row| marked(row, Loss::CoarseTime))
                .collect(),
        );
    }
    let clock = Clock::of(rows)?;
    // A job that runs every minute looks like a second clock, so crowds at whole minutes are not
    // spread.
    let may_be_two_clocks = |minutes: Clock| {
        minutes.tick_us == MINUTE_US && !minutes.is_regular && minutes.mean > CROWDED * clock.mean
    };
    let loss = if clock.tick_us > MINUTE_US
        || Clock::on_grid(rows, MINUTE_US).is_some_and(may_be_two_clocks)
    {
        Loss::CoarseTime
    } else {
        Loss::SpreadTime
    };
    let times = ticks(rows).flat_map(|(start_us, requests)| clock.times_within(start_us, requests));
    let moved = |(row, time_us): (Row, i64)| match row.arrival.0 % clock.grid_us {
        0 => marked(
            Row {
                arrival: Time(time_us),
                ..row
            },
            loss,
        ),
        _ => row,
    };
    Some(rows.iter().zip(times).map(moved).collect())
}

fn marked(mut row: Row, loss: Loss) -> Row {
    row.losses.add(loss);
    row
}
