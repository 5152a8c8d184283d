//! Reads a column of times. A number's unit and a date's order belong to the whole column, so they are
//! settled after its last cell, and a doubt that remains is an error that names the flag to end it.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{Offset, TimeZone};
use serde::{Deserialize, Serialize};

use super::Hints;
use super::numbers::{self, Billionths, DecimalMark, ONE};
use crate::error::excerpt;
use crate::trace::words;

words! {
    TimeUnit, "time unit" {
        Seconds = "s",
        Milliseconds = "ms",
        Microseconds = "us",
        Nanoseconds = "ns",
        /// Days since the end of 1899, as spreadsheets count.
        SpreadsheetDays = "excel",
    }
}

words! {
    DateOrder, "date order" {
        DayFirst = "dmy",
        MonthFirst = "mdy",
    }
}

const DENSE_NOTE: &str =
    "times are read as ms, as this format has them, which makes over 100 requests a second (--time-unit)";

/// A cell under both of its possible readings. They are equal where there is no doubt.
#[derive(Clone, Copy)]
pub enum Stamp {
    /// With a decimal point, and with a decimal comma.
    Number([Option<Billionths>; 2]),
    /// In microseconds: day first, and month first.
    Date { readings: [Option<i64>; 2], zoned: bool },
}

pub struct Clock<'a> {
    hints: &'a Hints,
    decimal_mark: Option<DecimalMark>,
    stamps: Vec<(u64, Stamp)>,
}

impl<'a> Clock<'a> {
    pub fn new(hints: &'a Hints, decimal_mark: Option<DecimalMark>) -> Self {
        Self { hints, decimal_mark, stamps: Vec::new() }
    }

    /// Reads one cell. `date` is the cell of a separate date column, for a `text` with no date in it.
    pub fn read(&self, text: &str, date: Option<&str>) -> Result<Stamp, String> {
        if text.is_empty() {
            return Err("it is empty".into());
        }
        let number = |mark| {
            numbers::decimal(text, mark).filter(|_| self.decimal_mark.is_none_or(|known| known == mark))
        };
        let numbers = [number(DecimalMark::Point), number(DecimalMark::Comma)];
        let stamp = match numbers {
            [None, None] => self.date(text).or_else(|| self.date(&format!("{} {text}", date?))),
            _ => Some(Stamp::Number(numbers)),
        };
        match (stamp, self.stamps.first()) {
            (None, _) => {
                Err(format!("{} is no number and no time such as 2026-01-31 09:00:00", excerpt(text)))
            }
            (Some(stamp), Some((_, first)))
                if std::mem::discriminant(&stamp) != std::mem::discriminant(first) =>
            {
                Err(format!("{} mixes numbers and dates in one column", excerpt(text)))
            }
            (Some(stamp), _) => Ok(stamp),
        }
    }

    pub fn keep(&mut self, line: u64, stamp: Stamp) {
        self.stamps.push((line, stamp));
    }

    /// The line of the time that was kept at `place`.
    pub fn line_of(&self, place: usize) -> u64 {
        self.stamps[place].0
    }

    pub fn has_fractions(&self) -> bool {
        let fractional =
            |readings: &[Option<Billionths>; 2]| readings.iter().flatten().any(|value| value % ONE != 0);
        self.stamps.iter().any(|(_, stamp)| matches!(stamp, Stamp::Number(readings) if fractional(readings)))
    }

    fn date(&self, text: &str) -> Option<Stamp> {
        let spelled = Spelled::parse(text)?;
        let zone = spelled
            .offset
            .map(TimeZone::fixed)
            .or_else(|| self.hints.time_zone.clone())
            .unwrap_or(TimeZone::UTC);
        let instant = |date: Option<Date>| {
            Some(zone.to_timestamp(DateTime::from_parts(date?, spelled.time)).ok()?.as_microsecond())
        };
        let readings = spelled.dates.map(instant);
        let readings = match self.hints.date_order {
            Some(DateOrder::DayFirst) => [readings[0]; 2],
            Some(DateOrder::MonthFirst) => [readings[1]; 2],
            None => readings,
        };
        (readings != [None, None]).then_some(Stamp::Date { readings, zoned: spelled.offset.is_some() })
    }

    /// The kept times, in microseconds since 1970.
    pub fn settle(
        &self,
        named: Option<TimeUnit>,
        usual: Option<TimeUnit>,
        place: &str,
        notes: &mut Vec<String>,
    ) -> Result<Vec<i64>, String> {
        let (mut numbers, mut dates, mut zoned_lines) = (Vec::new(), Vec::new(), [None; 2]);
        for &(line, stamp) in &self.stamps {
            match stamp {
                Stamp::Number(readings) => numbers.push((line, readings)),
                Stamp::Date { readings, zoned } => {
                    dates.push((line, readings));
                    zoned_lines[usize::from(zoned)].get_or_insert(line);
                }
            }
        }
        if let ([Some(without), Some(with)], None) = (zoned_lines, &self.hints.time_zone) {
            return Err(format!(
                "{place} {with} has a time zone and {place} {without} has none. Give the zone of such times with --time-zone"
            ));
        }
        if numbers.is_empty() {
            let doubt = |line| {
                format!(
                    "{place} {line}: the date could have its day or its month first. Say which with --date-order dmy or mdy"
                )
            };
            return one_reading(&dates).map_err(doubt);
        }
        let doubt = |line| {
            format!(
                "{place} {line}: the time could have a decimal point or a decimal comma. Say which with --decimal-mark point or comma"
            )
        };
        let values = one_reading(&numbers).map_err(doubt)?;
        let unit = self.hints.time_unit.or(named).or_else(|| unit_of_epoch(&values)).or_else(|| {
            // Whole seconds that are taken for milliseconds give an implausible rate.
            let extent = values
                .iter()
                .max()
                .zip(values.iter().min())
                .map_or(0, |(last, first)| last.saturating_sub(*first));
            let is_dense = extent > 0 && extent < 10 * ONE * values.len() as Billionths;
            if is_dense && usual == Some(TimeUnit::Milliseconds) {
                notes.push(DENSE_NOTE.into());
            }
            usual
        });
        let unit = unit.ok_or(
            "its times are numbers of an unknown unit. Name it with --time-unit s, ms, us, ns or excel",
        )?;
        let convert = |(value, (line, _)): (&Billionths, &(u64, _))| {
            to_micros(*value, unit).ok_or_else(|| {
                format!("{place} {line}: the time is outside the years 1 to 9999. Check --time-unit")
            })
        };
        values.iter().zip(&numbers).map(convert).collect()
    }
}

/// The one reading under which every cell makes sense, or the line that shows that there is none or two.
fn one_reading<T: Copy + PartialEq>(cells: &[(u64, [Option<T>; 2])]) -> Result<Vec<T>, u64> {
    let all = |reading: usize| {
        cells.iter().map(|(line, readings)| readings[reading].ok_or(*line)).collect::<Result<Vec<T>, u64>>()
    };
    match (all(0), all(1)) {
        (Ok(first), Ok(_)) => {
            cells.iter().find(|(_, [a, b])| a != b).map_or(Ok(first), |(line, _)| Err(*line))
        }
        (Ok(only), Err(_)) | (Err(_), Ok(only)) => Ok(only),
        (Err(a), Err(b)) => Err(a.max(b)),
    }
}

/// The unit in which every value is a date from 2010 to 2100. At most one can be.
fn unit_of_epoch(values: &[Billionths]) -> Option<TimeUnit> {
    let recent = |us: i64| (1_262_304_000_000_000..4_102_444_800_000_000).contains(&us);
    let units = [TimeUnit::Seconds, TimeUnit::Milliseconds, TimeUnit::Microseconds, TimeUnit::Nanoseconds];
    units.into_iter().find(|unit| values.iter().all(|value| to_micros(*value, *unit).is_some_and(recent)))
}

fn to_micros(value: Billionths, unit: TimeUnit) -> Option<i64> {
    const DAYS_TO_1970: Billionths = 25_569 * ONE;
    let (value, per_microsecond) = match unit {
        TimeUnit::SpreadsheetDays => (value.checked_sub(DAYS_TO_1970)?.checked_mul(86_400)?, 1_000),
        TimeUnit::Seconds => (value, 1_000),
        TimeUnit::Milliseconds => (value, 1_000_000),
        TimeUnit::Microseconds => (value, ONE),
        TimeUnit::Nanoseconds => (value, ONE * 1_000),
    };
    let us = i64::try_from(value.checked_add(per_microsecond / 2)?.div_euclid(per_microsecond)).ok()?;
    crate::trace::Time(us).is_valid().then_some(us)
}

/// A date and a clock time, taken apart.
struct Spelled {
    /// Day first, and month first.
    dates: [Option<Date>; 2],
    time: Time,
    offset: Option<Offset>,
}

impl Spelled {
    fn parse(text: &str) -> Option<Self> {
        // The clock time starts at the hour before a colon. A web server's log has a colon before that too.
        let colon = text
            .match_indices(':')
            .map(|(at, _)| at)
            .find(|at| text[..*at].bytes().rev().take_while(u8::is_ascii_digit).count() <= 2)?;
        let (date, rest) = text.split_at(text[..colon].trim_end_matches(|c: char| c.is_ascii_digit()).len());
        let (clock, suffix) = rest
            .split_at(rest.find(|c: char| !c.is_ascii_digit() && !":.,".contains(c)).unwrap_or(rest.len()));
        let mut fields = clock.splitn(3, ':');
        let (mut hour, minute): (i8, i8) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        let seconds = fields
            .next()
            .map_or(Some(0), |seconds| numbers::decimal(&seconds.replace(',', "."), DecimalMark::Point))?;
        let suffix = suffix.trim().to_ascii_uppercase();
        let mut zone = suffix.trim_end_matches(']');
        if let Some((afternoon, rest)) =
            [("AM", 0), ("PM", 12)].iter().find_map(|(word, hours)| Some((hours, zone.strip_prefix(word)?)))
        {
            hour = (1..=12).contains(&hour).then_some(hour % 12 + afternoon)?;
            zone = rest.trim();
        }
        let time = Time::new(hour, minute, i8::try_from(seconds / ONE).ok()?, (seconds % ONE) as i32).ok()?;
        let offset = if zone.is_empty() { None } else { Some(parse_offset(zone)?) };
        Some(Self { dates: parse_date(date.trim_end_matches(['T', 't']))?, time, offset })
    }
}

fn parse_offset(zone: &str) -> Option<Offset> {
    let zone = zone.trim_start_matches("UTC").trim_start_matches("GMT").trim_end_matches("UTC").trim();
    if zone.is_empty() || zone == "Z" {
        return Some(Offset::UTC);
    }
    let (sign, digits) =
        zone.strip_prefix('+').map(|rest| (1, rest)).or_else(|| Some((-1, zone.strip_prefix('-')?)))?;
    let number = i32::from(digits.replace(':', "").parse::<u16>().ok()?);
    let minutes = if digits.len() <= 2 { number * 60 } else { number / 100 * 60 + number % 100 };
    Offset::from_seconds(sign * minutes * 60).ok()
}

fn parse_date(text: &str) -> Option<[Option<Date>; 2]> {
    const MONTHS: [&str; 12] =
        ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
    let (mut named_month, mut numbers) = (None, Vec::with_capacity(3));
    for field in text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|field| !field.is_empty()) {
        let month = MONTHS
            .iter()
            .position(|month| field.get(..3).is_some_and(|start| start.eq_ignore_ascii_case(month)));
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
        Date::new(if year < 100 { year + 2000 } else { year }, month.try_into().ok()?, day.try_into().ok()?)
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
