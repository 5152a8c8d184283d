//! A JSON value that borrows from the bytes that it was parsed from.

use std::borrow::Cow;

use super::numbers::LongList;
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
