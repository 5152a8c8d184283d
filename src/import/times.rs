//! Reads a column of times. A number's unit and a date's order hold for the whole column, so they
//! are settled after its last cell. An ambiguity that remains is an error that names the flag which
//! resolves it.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{Offset, TimeZone};

use super::hints::{DateOrder, Hints, TimeUnit};
use super::numbers::{self, Billionths, DecimalMark, ONE};
use crate::error::{Place, ReadError, form_of};
use crate::spill::SpillVec;

const AMBIGUOUS_DATE: &str =
    "the date could have its day or its month first. Say which with --date-order dmy or mdy";
const AMBIGUOUS_NUMBER: &str = "the time could have a decimal point or a decimal comma. Say which \
                                with --decimal-mark point or comma";
const DENSE_NOTE: &str = "times are read as ms, as this format has them, which makes over 100 \
                          requests a second (--time-unit)";

/// A cell under both of its possible readings. They are equal unless the cell is ambiguous.
#[derive(Clone, Copy)]
pub enum Stamp {
    /// A number, read with a decimal point and with a decimal comma.
    Number([Option<Billionths>; 2]),
    /// A date in microseconds, read with the day first and with the month first.
    Date {
        readings: [Option<i64>; 2],
        zoned: bool,
    },
}

pub struct Clock<'a> {
    hints: &'a Hints,
    decimal_mark: Option<DecimalMark>,
    first: Option<Stamp>,
    kept: SpillVec<Kept>,
    /// For each reading, the first line that has none.
    lacking: [Option<u64>; 2],
    /// The first line whose readings differ.
    first_ambiguous_line: Option<u64>,
    first_line_with_zone: Option<u64>,
    first_line_without_zone: Option<u64>,
    has_fractions: bool,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, packed)]
struct Kept {
    line: u64,
    readings: [i128; 2],
}

impl<'a> Clock<'a> {
    pub fn new(hints: &'a Hints, decimal_mark: Option<DecimalMark>) -> Self {
        Self {
            hints,
            decimal_mark,
            first: None,
            kept: SpillVec::default(),
            lacking: [None; 2],
            first_ambiguous_line: None,
            first_line_with_zone: None,
            first_line_without_zone: None,
            has_fractions: false,
        }
    }

    /// Reads one cell. `date` is the cell of a separate date column, for a `text` with no date in
    /// it.
    pub fn read(&self, text: &str, date: Option<&str>) -> Result<Stamp, String> {
        if text.is_empty() {
            return Err("it is empty".into());
        }
        let numbers = numbers::readings(text, self.decimal_mark);
        let stamp = match numbers {
            [None, None] => stamp_of_date(text, self.hints)
                .or_else(|| stamp_of_date(&format!("{} {text}", date?), self.hints)),
            _ => Some(Stamp::Number(numbers)),
        };
        match (stamp, &self.first) {
            (None, _) => Err(format!(
                "{} is no number and no time such as 2026-01-31 09:00:00",
                form_of(text)
            )),
            (Some(stamp), Some(first))
                if std::mem::discriminant(&stamp) != std::mem::discriminant(first) =>
            {
                Err(format!(
                    "{} mixes numbers and dates in one column",
                    form_of(text)
                ))
            }
            (Some(stamp), _) => Ok(stamp),
        }
    }

    pub fn keep(&mut self, line: u64, stamp: Stamp) {
        self.first.get_or_insert(stamp);
        let readings = match stamp {
            Stamp::Number(readings) => {
                self.has_fractions |= readings.iter().flatten().any(|value| value % ONE != 0);
                readings
            }
            Stamp::Date { readings, zoned } => {
                if zoned {
                    self.first_line_with_zone.get_or_insert(line);
                } else {
                    self.first_line_without_zone.get_or_insert(line);
                }
                readings.map(|reading| reading.map(i128::from))
            }
        };
        for (reading, lacking) in readings.iter().zip(&mut self.lacking) {
            if reading.is_none() {
                lacking.get_or_insert(line);
            }
        }
        if readings[0] != readings[1] {
            self.first_ambiguous_line.get_or_insert(line);
        }
        self.kept.push(Kept {
            line,
            readings: readings.map(Option::unwrap_or_default),
        });
    }

    /// The line of the time that was kept at `index`.
    pub fn line_of(&self, index: usize) -> u64 {
        self.kept.get(index).line
    }

    pub fn has_fractions(&self) -> bool {
        self.has_fractions
    }

    /// The kept times, in microseconds since 1970.
    pub fn settle(
        &self,
        named: Option<TimeUnit>,
        default_unit: Option<TimeUnit>,
        place: fn(u64) -> Place,
        notes: &mut Vec<String>,
    ) -> Result<SpillVec<i64>, ReadError> {
        if self.hints.time_zone.is_none()
            && let Some(with) = self.first_line_with_zone
            && let Some(without) = self.first_line_without_zone
        {
            let problem = format!(
                "{} has a time zone and {} has none. Give the zone of such times with --time-zone",
                place(with),
                place(without)
            );
            return Err(problem.into());
        }
        let has_numbers = matches!(self.first, Some(Stamp::Number(_)));
        let ambiguity = if has_numbers {
            AMBIGUOUS_NUMBER
        } else {
            AMBIGUOUS_DATE
        };
        let reading = self
            .one_reading()
            .map_err(|line| place(line).has(ambiguity))?;
        let values = self
            .kept
            .iter()
            .map(|Kept { line, readings }| (line, readings[reading]));
        if !has_numbers {
            return Ok(values.map(|(_, us)| us as i64).collect());
        }
        let (mut least, mut most) = (Billionths::MAX, Billionths::MIN);
        for (_, value) in values.clone() {
            least = least.min(value);
            most = most.max(value);
        }
        let unit = self
            .hints
            .time_unit
            .or(named)
            .or_else(|| unit_of_epoch(&[least, most]))
            .or_else(|| {
                // Whole seconds that are taken for milliseconds give an implausible rate.
                let extent = most.saturating_sub(least);
                let is_dense = extent > 0 && extent < 10 * ONE * self.kept.len() as Billionths;
                if is_dense && default_unit == Some(TimeUnit::Milliseconds) {
                    notes.push(DENSE_NOTE.into());
                }
                default_unit
            });
        let unit = unit.ok_or(
            "its times are numbers of an unknown unit. Name it with --time-unit s, ms, us, ns or \
             excel",
        )?;
        let convert = |(line, value)| {
            to_micros(value, unit).ok_or_else(|| {
                place(line).has("the time is outside the years 1 to 9999. Check --time-unit")
            })
        };
        values.map(convert).collect()
    }

    /// The one reading under which every cell makes sense, or the line that shows that there is
    /// none or two.
    fn one_reading(&self) -> Result<usize, u64> {
        match self.lacking {
            [None, None] => self.first_ambiguous_line.map_or(Ok(0), Err),
            [None, Some(_)] => Ok(0),
            [Some(_), None] => Ok(1),
            [Some(first), Some(second)] => Err(first.max(second)),
        }
    }
}

fn stamp_of_date(text: &str, hints: &Hints) -> Option<Stamp> {
    let spelled = Spelled::parse(text)?;
    let zone = spelled
        .offset
        .map(TimeZone::fixed)
        .or_else(|| hints.time_zone.clone())
        .unwrap_or(TimeZone::UTC);
    let instant = |date: Option<Date>| {
        Some(
            zone.to_timestamp(DateTime::from_parts(date?, spelled.time))
                .ok()?
                .as_microsecond(),
        )
    };
    let [day_first, month_first] = spelled.dates.map(instant);
    let readings = match hints.date_order {
        Some(DateOrder::DayFirst) => [day_first; 2],
        Some(DateOrder::MonthFirst) => [month_first; 2],
        None => [day_first, month_first],
    };
    (readings != [None, None]).then_some(Stamp::Date {
        readings,
        zoned: spelled.offset.is_some(),
    })
}

/// Reads a single date, in microseconds since 1970. An ambiguous date is an error, since there is
/// no column to settle it.
pub fn instant_of_date(text: &str, hints: &Hints) -> Result<i64, String> {
    match stamp_of_date(text, hints) {
        Some(Stamp::Date {
            readings: [Some(one), Some(other)],
            ..
        }) if one != other => Err(AMBIGUOUS_DATE.into()),
        Some(Stamp::Date {
            readings: [Some(us), _] | [_, Some(us)],
            ..
        }) => Ok(us),
        _ => Err(format!(
            "{} is no time such as 2026-01-31 09:00:00",
            form_of(text)
        )),
    }
}

/// One Unix time, whose size shows its unit.
pub fn instant_of_number(value: Billionths, stated: Option<TimeUnit>) -> Option<i64> {
    to_micros(value, stated.or_else(|| unit_of_epoch(&[value]))?)
}

/// The unit in which all of `values` are dates from 2010 to 2100. At most one unit can fit.
fn unit_of_epoch(values: &[Billionths]) -> Option<TimeUnit> {
    let recent = |us: i64| (1_262_304_000_000_000..4_102_444_800_000_000).contains(&us);
    let units = [
        TimeUnit::Seconds,
        TimeUnit::Milliseconds,
        TimeUnit::Microseconds,
        TimeUnit::Nanoseconds,
    ];
    units.into_iter().find(|unit| {
        values
            .iter()
            .all(|value| to_micros(*value, *unit).is_some_and(recent))
    })
}

pub fn to_micros(value: Billionths, unit: TimeUnit) -> Option<i64> {
    const DAYS_TO_1970: Billionths = 25_569 * ONE;
    let (value, per_microsecond) = match unit {
        TimeUnit::SpreadsheetDays => (value.checked_sub(DAYS_TO_1970)?.checked_mul(86_400)?, 1_000),
        TimeUnit::Seconds => (value, 1_000),
        TimeUnit::Milliseconds => (value, 1_000_000),
        TimeUnit::Microseconds => (value, ONE),
        TimeUnit::Nanoseconds => (value, ONE * 1_000),
    };
    let us = i64::try_from(
        value
            .checked_add(per_microsecond / 2)?
            .div_euclid(per_microsecond),
    )
    .ok()?;
    crate::trace::Time(us).is_valid().then_some(us)
}

/// A date and a clock time, taken apart.
struct Spelled {
    /// The date, read with the day first and with the month first.
    dates: [Option<Date>; 2],
    time: Time,
    offset: Option<Offset>,
}

impl Spelled {
    fn parse(text: &str) -> Option<Self> {
        // The clock time starts at the hour before a colon. A web server's log has a colon before
        // that too.
        let colon = text.match_indices(':').map(|(at, _)| at).find(|at| {
            text[..*at]
                .bytes()
                .rev()
                .take_while(u8::is_ascii_digit)
                .count()
                <= 2
        })?;
        let (date, rest) = text.split_at(
            text[..colon]
                .trim_end_matches(|c: char| c.is_ascii_digit())
                .len(),
        );
        let (clock, suffix) = rest.split_at(
            rest.find(|c: char| !c.is_ascii_digit() && !":.,".contains(c))
                .unwrap_or(rest.len()),
        );
        let mut fields = clock.splitn(3, ':');
        let (mut hour, minute): (i8, i8) =
            (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        let seconds = fields.next().map_or(Some(0), |seconds| {
            numbers::decimal(&seconds.replace(',', "."), DecimalMark::Point)
        })?;
        let suffix = suffix.trim().to_ascii_uppercase();
        let mut zone = suffix.trim_end_matches(']');
        if let Some((afternoon, rest)) = [("AM", 0), ("PM", 12)]
            .iter()
            .find_map(|(word, hours)| Some((hours, zone.strip_prefix(word)?)))
        {
            if !(1..=12).contains(&hour) {
                return None;
            }
            hour = hour % 12 + afternoon;
            zone = rest.trim();
        }
        let time = Time::new(
            hour,
            minute,
            i8::try_from(seconds / ONE).ok()?,
            (seconds % ONE) as i32,
        )
        .ok()?;
        let offset = if zone.is_empty() {
            None
        } else {
            Some(parse_offset(zone)?)
        };
        Some(Self {
            dates: parse_date(date.trim_end_matches(['T', 't']))?,
            time,
            offset,
        })
    }
}

fn parse_offset(zone: &str) -> Option<Offset> {
    let zone = zone
        .trim_start_matches("UTC")
        .trim_start_matches("GMT")
        .trim_end_matches("UTC")
        .trim();
    if zone.is_empty() || zone == "Z" {
        return Some(Offset::UTC);
    }
    let (sign, digits) = zone
        .strip_prefix('+')
        .map(|rest| (1, rest))
        .or_else(|| Some((-1, zone.strip_prefix('-')?)))?;
    let number = i32::from(digits.replace(':', "").parse::<u16>().ok()?);
    let minutes = if digits.len() <= 2 {
        number * 60
    } else {
        number / 100 * 60 + number % 100
    };
    Offset::from_seconds(sign * minutes * 60).ok()
}

fn parse_date(text: &str) -> Option<[Option<Date>; 2]> {
    const MONTHS: [&str; 12] = [
        "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec",
    ];
    let mut named_month = None;
    let mut numbers = Vec::with_capacity(3);
    for field in text
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|field| !field.is_empty())
    {
        let month = MONTHS.iter().position(|month| {
            field
                .get(..3)
                .is_some_and(|start| start.eq_ignore_ascii_case(month))
        });
        match (field.parse::<i16>(), month) {
            // Go and .NET write the year 0001 for a time that was never set.
            (Ok(number), _) if field.len() > 2 && !(1900..2200).contains(&number) => return None,
            (Ok(number), _) => numbers.push(number),
            (_, Some(month)) => named_month = Some(month as i16 + 1),
            // The name of a weekday.
            _ if numbers.is_empty() && field.bytes().all(|byte| byte.is_ascii_alphabetic()) => {}
            _ => return None,
        }
    }
    let date = |year: i16, month: i16, day: i16| {
        Date::new(
            if year < 100 { year + 2000 } else { year },
            month.try_into().ok()?,
            day.try_into().ok()?,
        )
        .ok()
    };
    Some(match (named_month, numbers.as_slice()) {
        (Some(month), &[year @ 100..=9999, day] | &[day, year])
        | (None, &[year @ 100..=9999, month, day]) => [date(year, month, day); 2],
        // No country puts the month first with dots.
        (None, &[day, month, year]) if text.contains('.') => [date(year, month, day); 2],
        (None, &[first, second, year]) => [date(year, second, first), date(year, first, second)],
        _ => return None,
    })
}
