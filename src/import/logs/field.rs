//! A value in a log's record, whether it came as JSON or as the text of a cell. What is missing is
//! `None`. What is there and unreadable is `None` too, and makes its record a bad row.

use std::cell::Cell;

use crate::import::hints::{Hints, TimeUnit};
use crate::import::numbers::{self, Billionths, ONE};
use crate::import::{DecimalMark, paths, times};
use crate::trace::Scalar;
use crate::wire::json::Json;

/// What the fields of all records share.
pub struct Reading {
    pub hints: Hints,
    pub decimal_mark: Cell<Option<DecimalMark>>,
    problem: Cell<Option<String>>,
}

impl Reading {
    pub fn new(hints: Hints) -> Self {
        Self {
            hints,
            decimal_mark: Cell::new(None),
            problem: Cell::new(None),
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
    /// The name by which a reader asked for the field. Messages may show it, since it is never the
    /// log's own text.
    name: &'static str,
    reading: &'a Reading,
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
}

/// `startTime`, `start_time` and `Start Time` are one name.
fn is_same_name(one: &str, other: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes()
            .filter(u8::is_ascii_alphanumeric)
            .map(|byte| byte.to_ascii_lowercase())
    }
    letters(one).eq(letters(other))
}

impl<'a> Field<'a> {
    pub fn new(value: &'a Json<'a>, reading: &'a Reading) -> Self {
        Self {
            value,
            name: "",
            reading,
        }
    }

    /// Another value of the same record.
    pub fn with(self, value: &'a Json<'a>) -> Self {
        Self { value, ..self }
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
        let exact = self.value.fields().find(|(key, _)| *key == name);
        exact
            .or_else(|| self.value.fields().find(|(key, _)| is_same_name(key, name)))
            .map(|(_, value)| value)
    }

    /// The value at a path that the user has given.
    pub fn text_at(self, path: &str) -> Option<String> {
        if path.is_empty() {
            return self.is_set().then(|| self.value.flattened().into());
        }
        let parsed = self.parsed();
        let container = parsed.field();
        let (index, rest) = path.split_once('.').unwrap_or((path, ""));
        let in_list = index
            .parse()
            .ok()
            .and_then(|index| container.at(index).text_at(rest));
        in_list.or_else(|| {
            container
                .fields()
                .find_map(|(name, field)| field.text_at(paths::after(name, path)?))
        })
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
                let text = text.trim();
                !["", "-", "null", "none", "nan", "n/a", "\\N"]
                    .iter()
                    .any(|word| text.eq_ignore_ascii_case(word))
            }
            value => !value.is_null(),
        }
    }

    pub fn parsed(self) -> Parsed<'a> {
        let text = self.text().filter(|text| text.starts_with(['{', '[']));
        Parsed {
            field: self,
            json: text.and_then(|text| Json::parse_any_size(text.as_bytes())),
        }
    }

    pub fn text(self) -> Option<&'a str> {
        let text = self.value.text()?;
        self.is_set().then(|| text.trim())
    }

    pub fn is(self, word: &str) -> bool {
        self.text()
            .is_some_and(|text| text.eq_ignore_ascii_case(word))
    }

    fn unless_bad<T>(self, read: Result<T, String>) -> Option<T> {
        let note = |problem| {
            let first = self.reading.problem.take();
            self.reading
                .problem
                .set(first.or(Some(format!("field {}: {problem}", self.name))));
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
            Json::Number(_) | Json::Text(_) => self.unless_bad(numbers::count(
                self.value.flattened().trim(),
                self.reading.decimal_mark.get(),
            )),
            _ => self.unless_bad(Err("it is not a whole number".into())),
        }
    }

    fn amount(self) -> Option<Billionths> {
        match self.value {
            // The whole part and the fraction are scaled separately, since a Unix time in
            // billionths has more digits than a float holds.
            Json::Number(number) => Some(
                (number.trunc() as i64 as Billionths) * ONE
                    + (number.fract() * 1e9).round() as Billionths,
            ),
            _ => self.unless_bad(numbers::amount(
                self.text()?,
                self.reading.decimal_mark.get(),
            )),
        }
    }

    /// A length of time in `unit`, or a time since 1970 whose unit is certain.
    pub fn micros(self, unit: TimeUnit) -> Option<i64> {
        times::to_micros(self.amount().filter(|amount| *amount >= 0)?, unit)
    }

    /// A date or a Unix time, in microseconds since 1970. Zero is a time that was never set.
    pub fn instant(self) -> Option<i64> {
        let hints = &self.reading.hints;
        let us = match self.text().filter(|text| text.contains(':')) {
            Some(date) => self.unless_bad(times::instant_of_date(date, hints)),
            None => {
                let amount = self.amount().filter(|amount| *amount != 0)?;
                let problem = "it is no Unix time; give its unit with --time-unit";
                self.unless_bad(
                    times::instant_of_number(amount, hints.time_unit).ok_or(problem.into()),
                )
            }
        };
        us.filter(|us| *us != 0)
    }
}
