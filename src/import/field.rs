//! A value in a log's record, whether it came as JSON or as the text of a cell. What is missing is
//! `None`. What is there and unreadable is `None` too, and makes its record a bad row.

use std::cell::Cell;

use super::clock::AMBIGUOUS_DATE;
use super::dates::{self, Stamp};
use super::hints::{Hints, TimeUnit};
use super::numbers::{self, Billionths, DecimalMark, ONE};
use crate::error::form_of;
use crate::trace::Scalar;
use crate::wire::json::{Json, is_same_key};

/// What programs write where they have no value.
const NULL_WORDS: [&str; 8] = ["-", "null", "none", "nan", "n/a", "#n/a", "\\N", "NaT"];

/// What the fields of one record share.
pub struct Reading<'a> {
    pub hints: &'a Hints,
    pub decimal_mark: Option<DecimalMark>,
    /// The whole record.
    pub record: &'a Json<'a>,
    problem: Cell<Option<String>>,
}

impl<'a> Reading<'a> {
    pub fn new(record: &'a Json<'a>, hints: &'a Hints, decimal_mark: Option<DecimalMark>) -> Self {
        Self {
            hints,
            decimal_mark,
            record,
            problem: Cell::new(None),
        }
    }

    pub fn field(&self) -> Field<'_> {
        Field {
            value: self.record,
            name: "",
            reading: self,
        }
    }

    /// The first problem with a field since the last call.
    pub fn take_problem(&self) -> Result<(), String> {
        self.problem.take().map_or(Ok(()), Err)
    }
}

#[derive(Clone, Copy)]
pub struct Field<'a> {
    value: &'a Json<'a>,
    /// The name by which a reader or the user asked for the field, which messages may show.
    name: &'a str,
    pub reading: &'a Reading<'a>,
}

/// A field whose text may be JSON.
pub struct Parsed<'a> {
    field: Field<'a>,
    json: Option<Json<'a>>,
}

impl Parsed<'_> {
    pub fn field(&self) -> Field<'_> {
        self.json
            .as_ref()
            .map_or(self.field, |json| self.field.with(json))
    }

    /// Makes a number or a flag into text, as a name or an id must be.
    pub fn spelled(self) -> Self {
        let value = self.field().json();
        if value.text().is_some() || value.is_null() {
            return self;
        }
        Self {
            json: Some(Json::Text(value.flattened().into_owned().into())),
            ..self
        }
    }
}

#[inline]
fn trimmed(text: &str) -> &str {
    match text.as_bytes() {
        [b'!'..=b'~', .., b'!'..=b'~'] => text,
        _ => text.trim(),
    }
}

/// `startTime`, `start_time` and `Start Time` are one name.
fn is_same_name(one: &str, other: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes()
            .filter(u8::is_ascii_alphanumeric)
            .map(|byte| byte.to_ascii_lowercase())
    }
    // Most names differ in their last letter.
    let ends = one.as_bytes().last().zip(other.as_bytes().last());
    let is_letter = u8::is_ascii_alphanumeric;
    let ends_differ = ends.is_some_and(|(one, other)| {
        !one.eq_ignore_ascii_case(other) && is_letter(one) && is_letter(other)
    });
    !ends_differ && letters(one).eq(letters(other))
}

/// What follows `name` in a path that starts with it.
pub fn after<'a>(name: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(name)?;
    rest.strip_prefix('.').or(rest.is_empty().then_some(rest))
}

impl<'a> Field<'a> {
    /// Another value of the same record.
    pub fn with(self, value: &'a Json<'a>) -> Self {
        Self { value, ..self }
    }

    /// As `with`, for a value that messages call by another name.
    pub fn named(self, name: &'a str, value: &'a Json<'a>) -> Self {
        Self {
            value,
            name,
            ..self
        }
    }

    pub fn json(self) -> &'a Json<'a> {
        self.value
    }

    pub fn get(self, name: &'static str) -> Self {
        Self {
            value: &self.value[name],
            name,
            ..self
        }
    }

    /// The first of these fields that is set.
    pub fn any(self, names: &[&'static str]) -> Self {
        names
            .iter()
            .map(|name| self.get(name))
            .find(|field| field.is_set())
            .unwrap_or(self.with(&Json::Null))
    }

    /// As `get`, for a name that exports spell in their own ways.
    pub fn column(self, name: &'static str) -> Self {
        Self {
            value: self.find_column(name).unwrap_or(&Json::Null),
            name,
            ..self
        }
    }

    /// Whether the record has all of these columns, even if they are empty.
    pub fn has(self, names: &[&str]) -> bool {
        names.iter().all(|name| self.find_column(name).is_some())
    }

    fn find_column(self, name: &str) -> Option<&'a Json<'a>> {
        let exact = self.value.fields().find(|(key, _)| is_same_key(key, name));
        exact
            .or_else(|| self.value.fields().find(|(key, _)| is_same_name(key, name)))
            .map(|(_, value)| value)
    }

    /// The value at a path such as `response.choices.0.usage`, if the record has that field. A key
    /// may hold dots itself, and a string may hold further JSON.
    pub fn at_path(self, path: &'a str) -> Option<Parsed<'a>> {
        Self { name: path, ..self }.find_path(path)
    }

    fn find_path(self, path: &str) -> Option<Parsed<'a>> {
        if path.is_empty() {
            return Some(Parsed {
                field: self,
                json: None,
            });
        }
        if self.value.text().is_some() {
            let parsed = self.parsed();
            parsed.json.as_ref()?;
            let inner = parsed.field().find_path(path)?;
            let copy = match inner.field().json() {
                Json::Null => Json::Null,
                Json::Number(number) => Json::Number(*number),
                other => Json::Text(other.flattened().into_owned().into()),
            };
            return Some(Parsed {
                field: self,
                json: Some(copy),
            });
        }
        if let Json::List(items) = self.value {
            let (index, rest) = path.split_once('.').unwrap_or((path, ""));
            return self
                .with(items.get(index.parse::<usize>().ok()?)?)
                .find_path(rest);
        }
        self.fields()
            .find_map(|(name, field)| field.find_path(after(name, path)?))
    }

    /// As `at_path`, but a name may differ in case and punctuation, as `--column` allows.
    pub fn at_loose_path(self, path: &'a str) -> Option<Parsed<'a>> {
        let named = Self { name: path, ..self };
        self.at_path(path)
            .or_else(|| named.with(self.find_column(path)?).find_path(""))
    }

    /// The objects in a list.
    pub fn objects(self) -> impl DoubleEndedIterator<Item = Self> + Clone {
        let items = if let Json::List(items) = self.value {
            &items[..]
        } else {
            &[]
        };
        let objects = items.iter().filter(|item| item.is_object());
        objects.map(move |item| self.with(item))
    }

    pub fn at(self, index: usize) -> Self {
        self.with(self.value.items().get(index).unwrap_or(&Json::Null))
    }

    pub fn items(self) -> impl DoubleEndedIterator<Item = Self> + ExactSizeIterator {
        self.value.items().iter().map(move |item| self.with(item))
    }

    pub fn fields(self) -> impl Iterator<Item = (&'a str, Self)> {
        self.value
            .fields()
            .map(move |(name, value)| (name, self.with(value)))
    }

    pub fn or(self, other: Self) -> Self {
        if self.is_set() { self } else { other }
    }

    pub fn is_set(self) -> bool {
        match self.value {
            Json::LongText(_) => true,
            Json::Text(text) => {
                let text = trimmed(text);
                let is_null_word = || {
                    NULL_WORDS
                        .iter()
                        .any(|word| text.eq_ignore_ascii_case(word))
                };
                text.len() > 4 || !text.is_empty() && !is_null_word()
            }
            value => !value.is_null(),
        }
    }

    pub fn parsed(self) -> Parsed<'a> {
        let text = self.text().filter(|text| text.starts_with(['{', '[']));
        Parsed {
            field: self,
            json: text.and_then(|text| Json::parse_record(text.as_bytes()).ok()),
        }
    }

    pub fn text(self) -> Option<&'a str> {
        let text = self.value.text()?;
        self.is_set().then(|| trimmed(text))
    }

    /// The hash of an id, which may be a number.
    pub fn hash(self) -> Option<u64> {
        self.is_set()
            .then(|| crate::seed::of_text(self.value.flattened().trim()))
    }

    pub fn is(self, word: &str) -> bool {
        self.text()
            .is_some_and(|text| text.eq_ignore_ascii_case(word))
    }

    /// The value that was read. A problem is kept for the record's row, under this field's name.
    pub fn unless_bad<T>(self, read: Result<T, String>) -> Option<T> {
        let note = |problem| {
            let first = self.reading.problem.take();
            self.reading.problem.set(first.or(Some(format!(
                "field {}: {problem}",
                self.name.escape_debug()
            ))));
        };
        read.map_err(note).ok()
    }

    pub fn flag(self) -> Option<bool> {
        match self.value.flag() {
            None if self.is_set() => self.unless_bad(bool::parse(self.value.flattened().trim())),
            flag => flag,
        }
    }

    pub fn count(self) -> Option<u32> {
        match self.value {
            Json::Number(number) if number.fract() == 0.0 && (0.0..4e9).contains(number) => {
                Some(*number as u32)
            }
            _ if !self.is_set() => None,
            _ => self.unless_bad(self.try_count()),
        }
    }

    /// As `count`, for a field that may well hold something else.
    pub fn try_count(self) -> Result<u32, String> {
        match self.value {
            Json::Text(text) => numbers::count(text.trim(), self.reading.decimal_mark),
            Json::Number(_) | Json::LongInteger(_) => {
                numbers::count(&self.value.flattened(), Some(DecimalMark::Point))
            }
            _ => Err("it is not a whole number".into()),
        }
    }

    /// A number that may be negative or have a fraction.
    pub fn number(self) -> Option<f64> {
        if !self.is_set() {
            return None;
        }
        let read = numbers::one_of(self.readings(), || self.value.flattened());
        Some(self.unless_bad(read)? as f64 / ONE as f64)
    }

    /// The number, read with a decimal point and with a decimal comma.
    fn readings(self) -> [Option<Billionths>; 2] {
        match self.value {
            // The whole part and the fraction are scaled separately, since a Unix time in
            // billionths has more digits than a float holds.
            Json::Number(number) => {
                let whole = *number as i64;
                let fraction = ((number - whole as f64).clamp(-1.0, 1.0) * 1e9).round() as i64;
                [Some(Billionths::from(whole) * ONE + Billionths::from(fraction)); 2]
            }
            Json::LongInteger(digits) => numbers::readings(digits, None),
            _ => numbers::readings(self.text().unwrap_or_default(), self.reading.decimal_mark),
        }
    }

    /// As `micros`, for a field that may well hold something else.
    pub fn try_micros(self, unit: TimeUnit) -> Result<Option<i64>, String> {
        if !self.is_set() {
            return Ok(None);
        }
        let amount = numbers::one_of(self.readings(), || self.value.flattened())?;
        Ok(dates::to_micros(amount, unit).filter(|_| amount >= 0))
    }

    /// A length of time in `unit`, or a time since 1970 whose unit is certain. Logs write -1 where
    /// they have none.
    pub fn micros(self, unit: TimeUnit) -> Option<i64> {
        self.unless_bad(self.try_micros(unit))?
    }

    /// A date, or a number whose unit only the file's other times can tell.
    pub fn try_stamp(self) -> Result<Stamp, String> {
        let text = self.text().unwrap_or_default();
        let readings = if text.contains(':') {
            [None, None]
        } else {
            self.readings()
        };
        if readings != [None, None] {
            return Ok(Stamp::Number(readings));
        }
        Stamp::of_date(text, self.reading.hints).ok_or_else(|| {
            let form = form_of(&self.value.flattened());
            format!("{form} is no number and no time such as 2026-01-31 09:00:00")
        })
    }

    /// A date or a Unix time. Zero is a time that was never set.
    pub fn stamp(self) -> Option<Stamp> {
        if !self.is_set() {
            return None;
        }
        let stamp = match self.unless_bad(self.try_stamp())? {
            Stamp::Number(readings) => {
                let amount = self.unless_bad(numbers::one_of(readings, || self.value.flattened()));
                let amount = amount.filter(|amount| *amount != 0)?;
                let unit = self
                    .reading
                    .hints
                    .time_unit
                    .or(dates::unit_of_epoch(&[amount]));
                let us = unit.and_then(|unit| dates::to_micros(amount, unit));
                let no_unit = || "it is no Unix time; give its unit with --time-unit".into();
                Stamp::Unix(self.unless_bad(us.ok_or_else(no_unit))?)
            }
            date => date,
        };
        (stamp.certain() != Some(0)).then_some(stamp)
    }

    /// As `stamp`, in microseconds since 1970, for a reader that must know the time at once.
    pub fn instant(self) -> Option<i64> {
        self.unless_bad(self.stamp()?.certain().ok_or_else(|| AMBIGUOUS_DATE.into()))
    }

    /// The ids in a list, which may be text such as `[1, 2]`.
    pub fn ids(self) -> Option<Vec<u64>> {
        let parsed = self.parsed();
        let list = parsed.field().json();
        if !list.is_list() {
            let text = self.text()?;
            let ids: Vec<i64> = self.unless_bad(crate::trace::field::Field::from_text(text))?;
            return Some(ids.into_iter().map(|id| id as u64).collect());
        }
        let mut ids = Vec::new();
        let mut are_whole = true;
        list.each_item(|item| match item {
            Json::Number(id) if id.fract() == 0.0 => ids.push(*id as i64 as u64),
            other => match other.flattened().parse::<i128>() {
                Ok(id) => ids.push(id as u64),
                Err(_) => are_whole = false,
            },
        });
        self.unless_bad(
            are_whole
                .then_some(ids)
                .ok_or("it is no list of whole numbers".into()),
        )
    }
}
