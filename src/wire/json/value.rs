//! A JSON value that borrows from the bytes that it was parsed from.

use std::borrow::Cow;

use super::text::LongText;

#[derive(Debug)]
pub enum Json<'a> {
    Null,
    Bool(bool),
    Number(f64),
    Text(Cow<'a, str>),
    LongText(Box<LongText<'a>>),
    List(Vec<Json<'a>>),
    Object(Vec<(Cow<'a, str>, Json<'a>)>),
}
