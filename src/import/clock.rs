//! Settles the times of one file. A number's unit and a date's order hold for the whole file, so
//! they are known only after its last row. An ambiguity that remains is an error that names the
//! flag which resolves it.

use bytemuck::{Pod, Zeroable};

use super::dates::{self, Stamp};
use super::hints::{Hints, TimeUnit};
use super::numbers::{Billionths, ONE};
use crate::error::{Place, ReadError};
use crate::spill::SpillVec;

pub const AMBIGUOUS_DATE: &str = "the date could have its day, its month or its year first. Say \
                                  which with --date-order dmy, mdy or ymd";
const AMBIGUOUS_NUMBER: &str = "the time could have a decimal point or a decimal comma. Say which \
                                with --decimal-mark point or comma";
const DENSE_NOTE: &str = "times are read as ms, as this format has them, which makes over 100 \
                          requests a second (--time-unit)";
const MIXED_PASSES_NOTE: &str = "an hour came twice as the clocks went back, and the rows' order \
                                 does not tell its passes apart, so its requests are shared \
                                 between them";
const MINUTE_US: i64 = 60_000_000;
const HOUR_US: i64 = 60 * MINUTE_US;

/// What a file's format says about times that are numbers.
#[derive(Clone, Copy, Default)]
pub struct Units {
    /// The unit in the name of the time's column.
    pub named: Option<TimeUnit>,
    /// The usual unit of times that are too small to be Unix times, if all are whole numbers and
    /// if some have fractions.
    pub of_whole_numbers: Option<TimeUnit>,
    pub of_fractions: Option<TimeUnit>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Kept {
    readings: [i128; 3],
    line: u64,
    second_pass_us: i64,
}

#[derive(Default)]
pub struct Clock {
    has_numbers: Option<bool>,
    has_rows_for_places: bool,
    /// The times from the first doubtful one on.
    kept: SpillVec<Kept>,
    /// For each reading, the first line that lacks it.
    lacking: [Option<u64>; 3],
    /// For each reading, the first line in which the other two differ.
    differing: [Option<u64>; 3],
    first_with_zone: Option<Place>,
    first_without_zone: Option<Place>,
    has_fractions: bool,
    /// The earliest and the latest time, each with its line.
    extremes: Option<[(i64, u64); 2]>,
}

impl Clock {
    /// Takes the time of the next row, and gives it if it needs no settling.
    pub fn keep(&mut self, place: Place, stamp: Stamp) -> Result<Option<i64>, &'static str> {
        let is_number = matches!(stamp, Stamp::Number(_));
        if *self.has_numbers.get_or_insert(is_number) != is_number {
            return Err("its time mixes numbers and dates in one column");
        }
        self.has_rows_for_places = matches!(place, Place::Row(_));
        let line = place.number();
        let (readings, second_pass_us) = match stamp {
            Stamp::Unix(us) => ([Some(us.into()); 3], 0),
            Stamp::Number([point, comma]) => {
                self.has_fractions |= point.or(comma).is_some_and(|value| value % ONE != 0);
                ([point, comma, None], 0)
            }
            Stamp::Date {
                readings,
                has_zone,
                second_pass_us,
            } => {
                if has_zone {
                    self.first_with_zone.get_or_insert(place);
                } else {
                    self.first_without_zone.get_or_insert(place);
                }
                (readings.map(|us| us.map(i128::from)), second_pass_us)
            }
        };
        if let (Some(us), true) = (readings[0], readings == [readings[0]; 3])
            && self.kept.is_empty()
            && self.first_without_zone.is_none()
        {
            self.widen_extremes(us as i64, line);
            return Ok(Some(us as i64));
        }
        for reading in 0..3 {
            if readings[reading].is_none() {
                self.lacking[reading].get_or_insert(line);
            }
            if readings[(reading + 1) % 3] != readings[(reading + 2) % 3] {
                self.differing[reading].get_or_insert(line);
            }
        }
        self.kept.push(Kept {
            readings: readings.map(Option::unwrap_or_default),
            line,
            second_pass_us,
        });
        Ok(None)
    }

    fn widen_extremes(&mut self, us: i64, line: u64) {
        let [earliest, latest] = self.extremes.get_or_insert([(us, line); 2]);
        *earliest = (us, line).min(*earliest);
        *latest = (us, line).max(*latest);
    }

    fn place(&self, number: u64) -> Place {
        if self.has_rows_for_places {
            Place::Row(number)
        } else {
            Place::Line(number)
        }
    }

    /// The times that `keep` did not give, in microseconds since 1970.
    pub fn settle(
        &mut self,
        hints: &Hints,
        units: Units,
        notes: &mut Vec<String>,
    ) -> Result<SpillVec<i64>, ReadError> {
        if hints.time_zone.is_none()
            && let (Some(with), Some(without)) = (self.first_with_zone, self.first_without_zone)
        {
            return Err(format!(
                "{with} has a time zone and {without} has none. Give the zone of such times with \
                 --time-zone"
            )
            .into());
        }
        let times = if self.has_numbers == Some(true) {
            let reading = self.one_reading(AMBIGUOUS_NUMBER)?;
            self.settle_numbers(reading, hints, units, notes)?
        } else {
            let reading = self.one_reading(AMBIGUOUS_DATE)?;
            if hints.time_zone.is_none() {
                self.refuse_a_repeated_hour(reading)?;
            }
            self.settle_dates(reading, notes)
        };
        let kept = std::mem::take(&mut self.kept);
        for (us, kept) in times.iter().zip(kept.drain()) {
            self.widen_extremes(us, kept.line);
        }
        Ok(times)
    }

    /// Refuses a time that is far from the others. Call it after `settle`.
    pub fn refuse_a_stray_time(&self) -> Result<(), ReadError> {
        const TWENTY_YEARS_US: i64 = 20 * 366 * 24 * HOUR_US;
        match self.extremes {
            Some([earliest, latest]) if latest.0 - earliest.0 > TWENTY_YEARS_US => {
                let is_before_1990 = earliest.0 < TWENTY_YEARS_US;
                let (_, line) = if is_before_1990 { earliest } else { latest };
                Err(self.place(line).has(
                    "its time is over twenty years from the others, as one that was never set is. \
                     Mend or remove it",
                ))
            }
            _ => Ok(()),
        }
    }

    /// The one reading under which every time makes sense.
    fn one_reading(&self, ambiguity: &str) -> Result<usize, ReadError> {
        let possible = Vec::from_iter((0..3).filter(|reading| self.lacking[*reading].is_none()));
        let doubtful_line = match possible[..] {
            [] => self.lacking.into_iter().flatten().max(),
            [_] => None,
            [one, other] => self.differing[3 - one - other],
            _ => self.differing.into_iter().flatten().min(),
        };
        match doubtful_line {
            Some(line) => Err(self.place(line).has(ambiguity)),
            None => Ok(possible[0]),
        }
    }

    fn settle_numbers(
        &self,
        reading: usize,
        hints: &Hints,
        units: Units,
        notes: &mut Vec<String>,
    ) -> Result<SpillVec<i64>, ReadError> {
        let (mut least, mut most) = (Billionths::MAX, Billionths::MIN);
        for kept in self.kept.iter() {
            least = least.min(kept.readings[reading]);
            most = most.max(kept.readings[reading]);
        }
        let usual = if self.has_fractions {
            units.of_fractions
        } else {
            units.of_whole_numbers
        };
        let certain = hints
            .time_unit
            .or(units.named)
            .or(dates::unit_of_epoch(&[least, most]));
        let unit = certain.or(usual).ok_or(
            "its times are numbers of an unknown unit. Name it with --time-unit s, ms, us, ns or \
             excel",
        )?;
        // Whole seconds that are taken for milliseconds give an implausible rate.
        let is_dense =
            (1..10 * ONE * self.kept.len() as Billionths).contains(&most.saturating_sub(least));
        if is_dense && certain.is_none() && unit == TimeUnit::Milliseconds {
            notes.push(DENSE_NOTE.into());
        }
        let convert = |kept: Kept| {
            dates::to_micros(kept.readings[reading], unit).ok_or_else(|| {
                self.place(kept.line)
                    .has("the time is outside the years 1 to 9999. Check --time-unit")
            })
        };
        self.kept.iter().map(convert).collect()
    }

    /// A time in the hour that comes twice belongs to the pass that is nearer to the row before.
    fn settle_dates(&self, reading: usize, notes: &mut Vec<String>) -> SpillVec<i64> {
        let mut previous_us = i64::MIN;
        let mut has_earlier_rows = false;
        let mut has_later_rows = false;
        let (mut in_first_pass, mut in_second_pass) = (0, 0);
        let nearest = |kept: Kept| {
            let first_us = kept.readings[reading] as i64;
            let second_us = first_us + kept.second_pass_us;
            let is_second = second_us.abs_diff(previous_us) < first_us.abs_diff(previous_us);
            previous_us = if is_second { second_us } else { first_us };
            match (kept.second_pass_us, is_second) {
                (0, _) if in_first_pass + in_second_pass == 0 => has_earlier_rows = true,
                (0, _) => has_later_rows = true,
                (_, true) => in_second_pass += 1,
                (_, false) => in_first_pass += 1,
            }
            previous_us
        };
        let times = self.kept.iter().map(nearest).collect();
        // A file that was sorted by its local times has the two passes mixed, and seems to have
        // traffic in only one of them.
        let has_one_pass =
            in_first_pass.min(in_second_pass) == 0 && in_first_pass + in_second_pass >= 10;
        if !(has_one_pass && has_earlier_rows && has_later_rows) {
            return times;
        }
        notes.push(MIXED_PASSES_NOTE.into());
        let in_turn = |(kept, index): (Kept, i64)| {
            kept.readings[reading] as i64 + index % 2 * kept.second_pass_us
        };
        self.kept.iter().zip(0..).map(in_turn).collect()
    }

    /// Refuses times without a zone that run in order, but for one hour of the night that comes
    /// twice. Taken for UTC, that hour would have twice its traffic.
    fn refuse_a_repeated_hour(&self, reading: usize) -> Result<(), ReadError> {
        let times = || {
            self.kept
                .iter()
                .map(|kept| (kept.readings[reading] as i64, kept.line))
        };
        let mut steps_back = times()
            .zip(times().skip(1))
            .filter(|((before_us, _), (us, _))| before_us - us > 10 * MINUTE_US);
        let (Some(((before_us, _), (us, line))), None) = (steps_back.next(), steps_back.next())
        else {
            return Ok(());
        };
        let hour = us.div_euclid(HOUR_US);
        let is_at_night = hour.rem_euclid(24) <= 3;
        if is_at_night && before_us.div_euclid(HOUR_US) == hour && before_us - us > 45 * MINUTE_US {
            return Err(self.place(line).has(
                "its time is an hour before that of the row above, as when clocks go back. Give \
                 the file's zone, such as --time-zone Europe/Berlin, or --time-zone UTC",
            ));
        }
        Ok(())
    }
}
