//! A JSON value that borrows from the bytes that it was parsed from.

use std::borrow::Cow;
use std::cell::OnceCell;

use super::numbers::{float, is_long_integer};
use super::text::LongText;

#[derive(Debug)]
pub enum Json<'a> {
    Null,
    Bool(bool),
    Number(f64),
    Text(Cow<'a, str>),
    LongText(Box<LongText<'a>>),
    /// In a file: a whole number with more digits than a float holds, such as an id.
    LongInteger(Cow<'a, str>),
    /// In a file: a long list of numbers.
    LongList(Box<LongList<'a>>),
    List(Vec<Json<'a>>),
    Object(Vec<(Cow<'a, str>, Json<'a>)>),
}

/// A list of numbers that becomes a tree only if its items are asked for as one. Token ids and
/// block ids fill most of some logs, and would take many times their text's size as a tree.
#[derive(Debug)]
pub struct LongList<'a> {
    /// What stands between the brackets.
    pub(super) spelling: &'a str,
    items: OnceCell<Vec<Json<'static>>>,
}

impl<'a> LongList<'a> {
    pub fn new(spelling: &'a str) -> Self {
        Self {
            spelling,
            items: OnceCell::new(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.spelling.len()
    }

    pub fn count(&self) -> usize {
        memchr::memchr_iter(b',', self.spelling.as_bytes()).count() + 1
    }

    /// The numbers, one at a time. One that is misspelt is null.
    pub fn numbers(&self) -> impl Iterator<Item = Json<'static>> {
        self.spelling.split(',').map(str::trim).map(|spelling| {
            if is_long_integer(spelling) {
                Json::LongInteger(spelling.to_owned().into())
            } else {
                float(spelling).map_or(Json::Null, Json::Number)
            }
        })
    }

    pub fn items(&self) -> &[Json<'static>] {
        self.items.get_or_init(|| {
            let mut items = Vec::with_capacity(self.count());
            items.extend(self.numbers());
            items
        })
    }
}
