//! One time as a file spells it. What it means may depend on the file's other times, so it keeps
//! all of its readings until `Clock` settles them.

use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::fmt::temporal::{DateTimeParser, Pieces};
use jiff::tz::Offset;

use super::hints::{DateOrder, Hints, TimeUnit};
use super::numbers::{Billionths, ONE};

#[derive(Clone, Copy)]
pub enum Stamp {
    /// Microseconds since 1970.
    Unix(i64),
    /// A number of an unknown unit, read with a decimal point and with a decimal comma.
    Number([Option<Billionths>; 2]),
    Date {
        /// Microseconds since 1970, under each `DateOrder`.
        readings: [Option<i64>; 3],
        has_zone: bool,
        /// In the hour that comes twice when clocks go back: how much later its second pass is.
        second_pass_us: i64,
    },
}

impl Stamp {
    pub fn of_date(text: &str, hints: &Hints) -> Option<Self> {
        let (dates, time, offset) = parse_iso(text).or_else(|| parse_other(text))?;
        let mut second_pass_us = 0;
        let mut instant = |date: Option<Date>| {
            // Go and .NET write the year 0001 for a time that was never set.
            let date = date.filter(|date| (1900..2200).contains(&date.year()))?;
            let civil = DateTime::from_parts(date, time);
            let (None, Some(zone)) = (offset, &hints.time_zone) else {
                let instant = offset.unwrap_or(Offset::UTC).to_timestamp(civil);
                return Some(instant.ok()?.as_microsecond());
            };
            let passes = zone.to_ambiguous_timestamp(civil);
            let first_us = passes.compatible().ok()?.as_microsecond();
            second_pass_us = second_pass_us.max(passes.later().ok()?.as_microsecond() - first_us);
            Some(first_us)
        };
        let readings = match hints.date_order {
            Some(order) => [instant(dates[order as usize]); 3],
            None if dates == [dates[0]; 3] => [instant(dates[0]); 3],
            None => dates.map(instant),
        };
        (readings != [None; 3]).then_some(Self::Date {
            readings,
            has_zone: offset.is_some(),
            second_pass_us,
        })
    }

    /// The time in microseconds since 1970, if it has only one reading.
    pub fn certain(self) -> Option<i64> {
        match self {
            Self::Unix(us) => Some(us),
            Self::Number(_) => None,
            Self::Date { readings, .. } => {
                let first = readings.into_iter().flatten().next();
                first.filter(|first| readings.iter().flatten().all(|us| us == first))
            }
        }
    }

    /// The time until `later`, unless that is earlier. Of several readings the shortest is right,
    /// since the others are an hour or a month longer.
    pub fn until(self, later: Self) -> Option<i64> {
        let parts = |stamp| match stamp {
            Self::Unix(us) => ([Some(us); 3], 0),
            Self::Number(_) => ([None; 3], 0),
            Self::Date {
                readings,
                second_pass_us,
                ..
            } => (readings, second_pass_us),
        };
        let ((starts, start_shift), (ends, end_shift)) = (parts(self), parts(later));
        let readings = starts.into_iter().zip(ends);
        readings
            .filter_map(|(start, end)| Some(end? - start?))
            .flat_map(|us| [us, us - start_shift, us + end_shift])
            .filter(|us| *us >= 0)
            .min()
    }
}

/// The date under each `DateOrder`, the clock time, and the offset if the text has one.
type Parts = ([Option<Date>; 3], Time, Option<Offset>);

fn parse_iso(text: &str) -> Option<Parts> {
    let pieces = Pieces::parse(text).ok()?;
    let (date, time) = (pieces.date(), pieces.time()?);
    let offset = match pieces.to_numeric_offset() {
        None if let Some(zone) = pieces.to_time_zone().ok()? => {
            Some(zone.to_offset(zone.to_timestamp(DateTime::from_parts(date, time)).ok()?))
        }
        offset => offset,
    };
    Some(([Some(date); 3], time, offset))
}

fn parse_other(text: &str) -> Option<Parts> {
    const CLOCKS: [&str; 4] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];
    // The clock time starts at the hour before a colon. A web server's log has a colon after the
    // year too.
    let hour_before = |(colon, _): (usize, &str)| {
        let start = text[..colon]
            .trim_end_matches(|c: char| c.is_ascii_digit())
            .len();
        (colon - start <= 2).then_some(start)
    };
    let (date, clock) = text.split_at(text.match_indices(':').find_map(hour_before)?);
    let clock = clock
        .replace(',', ".")
        .replace(['\u{a0}', '\u{202f}'], " ")
        .to_ascii_uppercase();
    let parse = |layout| BrokenDownTime::parse_prefix(layout, &clock).ok();
    let (time, length) = CLOCKS.into_iter().find_map(parse)?;
    let offset = match clock[length..].trim_end_matches(']').trim() {
        "" => None,
        zone => Some(parse_offset(zone)?),
    };
    let dates = parse_date(date.trim_end_matches(['T', 't']));
    Some((dates, time.to_time().ok()?, offset))
}

fn parse_offset(zone: &str) -> Option<Offset> {
    let zone = zone.trim_start_matches("UTC").trim_start_matches("GMT");
    // Go and JavaScript write the zone's name after its offset.
    let offset = match zone.split_whitespace().next() {
        None | Some("Z") => return Some(Offset::UTC),
        Some(offset) if offset.split(':').next()?.len() == 2 => {
            offset.replace('+', "+0").replace('-', "-0")
        }
        Some(offset) => offset.into(),
    };
    if !offset.starts_with(['+', '-']) {
        return None;
    }
    DateTimeParser::new()
        .parse_time_zone(&offset)
        .ok()?
        .to_fixed_offset()
        .ok()
}

fn parse_date(text: &str) -> [Option<Date>; 3] {
    const CERTAIN: [&str; 6] = [
        "%Y/%m/%d", "%d/%b/%Y", "%b/%d/%Y", "%Y/%b/%d", "%d/%b/%y", "%b/%d/%y",
    ];
    const WEEKDAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];
    let fields = text.split(|c: char| !c.is_ascii_alphanumeric());
    let shortened = fields.filter(|field| !field.is_empty()).map(|field| {
        let is_word = field.starts_with(char::is_alphabetic);
        &field[..if is_word {
            field.len().min(3)
        } else {
            field.len()
        }]
    });
    let is_weekday = |field: &&str| WEEKDAYS.iter().any(|day| day.eq_ignore_ascii_case(field));
    let plain = Vec::from_iter(shortened.skip_while(is_weekday)).join("/");
    let parse = |layout: &str| {
        Date::strptime(layout, &plain)
            .ok()
            .filter(|date| date.year() >= 1900)
    };
    if let Some(date) = CERTAIN.into_iter().find_map(parse) {
        return [Some(date); 3];
    }
    let mut dates = [None; 3];
    dates[DateOrder::DayMonthYear as usize] = parse("%d/%m/%Y").or_else(|| parse("%d/%m/%y"));
    dates[DateOrder::YearMonthDay as usize] = parse("%y/%m/%d");
    // No country puts the month first with dots.
    if !text.contains('.') {
        dates[DateOrder::MonthDayYear as usize] = parse("%m/%d/%Y").or_else(|| parse("%m/%d/%y"));
    }
    dates
}

/// The unit in which all of `values` are dates from 2010 to 2100. At most one unit can fit.
pub fn unit_of_epoch(values: &[Billionths]) -> Option<TimeUnit> {
    const RECENT_SECONDS: std::ops::Range<Billionths> = 1_262_304_000 * ONE..4_102_444_800 * ONE;
    let units = [
        (TimeUnit::Seconds, 1),
        (TimeUnit::Milliseconds, 1_000),
        (TimeUnit::Microseconds, 1_000_000),
        (TimeUnit::Nanoseconds, ONE),
    ];
    let fits = |(_, per_second): &(TimeUnit, Billionths)| {
        let recent = RECENT_SECONDS.start * per_second..RECENT_SECONDS.end * per_second;
        values.iter().all(|value| recent.contains(value))
    };
    units.into_iter().find(fits).map(|(unit, _)| unit)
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
    let rounded = value
        .checked_add(per_microsecond / 2)?
        .div_euclid(per_microsecond);
    let us = i64::try_from(rounded).ok()?;
    crate::trace::Time(us).is_valid().then_some(us)
}
