//! A JSON tree that borrows its strings and forgives wrong types: asking for what is not there
//! gives nothing. Servers and clients disagree on too many details for fixed structs, and unlike
//! `serde_json::Value` this copies no prompt and has a bound on its size.

mod numbers;
mod parser;
mod text;
mod value;

pub use parser::Fault;
use std::borrow::Cow;
use std::fmt::{self, Write};
use std::ops::Index;
pub use text::Text;
pub use value::Json;

/// This many values hold a prompt of a million token ids, and take at most about 100 MB.
const MAX_VALUES: usize = 1_200_000;

impl<'a> Json<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        parser::parse(simdutf8::basic::from_utf8(bytes).ok()?, MAX_VALUES)
    }

    /// Parses `bytes`, and also gives the byte at which each item of the outermost object's list
    /// `name` starts.
    pub fn parse_noting_items(bytes: &'a [u8], name: &str) -> Option<(Self, Vec<usize>)> {
        parser::parse_noting_items(
            simdutf8::basic::from_utf8(bytes).ok()?,
            MAX_VALUES,
            Some(name),
        )
    }

    /// Parses a record of a file. Its tree may take a few times the size of `bytes`.
    pub fn parse_record(bytes: &'a [u8]) -> Result<Self, Fault> {
        parser::parse_record(simdutf8::basic::from_utf8(bytes).map_err(|_| Fault::NotUtf8)?)
    }

    pub fn object(fields: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        Self::Object(
            fields
                .into_iter()
                .map(|(name, value)| (name.into(), value))
                .collect(),
        )
    }

    /// A copy that borrows its strings.
    pub fn borrowed(&self) -> Json<'_> {
        match self {
            Self::Null => Json::Null,
            Self::Bool(flag) => Json::Bool(*flag),
            Self::Number(number) => Json::Number(*number),
            Self::Text(_) | Self::LongText(_) => self.text_or_empty().into(),
            Self::LongInteger(digits) => Json::LongInteger(Cow::Borrowed(digits)),
            Self::LongList(list) => Json::LongList(Box::new(value::LongList::new(list.spelling))),
            Self::List(items) => Json::List(items.iter().map(Self::borrowed).collect()),
            Self::Object(_) => {
                Json::object(self.fields().map(|(name, value)| (name, value.borrowed())))
            }
        }
    }

    pub fn fields(&self) -> impl Iterator<Item = (&str, &Self)> {
        let fields = if let Self::Object(fields) = self {
            &fields[..]
        } else {
            &[]
        };
        fields.iter().map(|(name, value)| (&**name, value))
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub fn is_object(&self) -> bool {
        matches!(self, Self::Object(_))
    }

    /// This value, or `other` in place of null.
    pub fn or<'s>(&'s self, other: &'s Self) -> &'s Self {
        if self.is_null() { other } else { self }
    }

    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::LongText(long) => Some(long.text()),
            _ => None,
        }
    }

    /// As `text`, but a long one is not decoded yet.
    pub fn lazy_text(&self) -> Option<Text<'_>> {
        if let Self::LongText(long) = self {
            Some(Text::Long(long))
        } else {
            self.text().map(Text::from)
        }
    }

    /// As `flattened`, but a long string is not decoded yet.
    pub fn lazily_flattened(&self) -> Text<'_> {
        self.lazy_text().unwrap_or_else(|| self.flattened().into())
    }

    pub fn text_or_empty(&self) -> &str {
        self.text().unwrap_or_default()
    }

    pub fn flag(&self) -> Option<bool> {
        if let Self::Bool(flag) = self {
            Some(*flag)
        } else {
            None
        }
    }

    /// A number that can be a count of tokens.
    pub fn count(&self) -> Option<u32> {
        match self {
            Self::Number(number)
                if (0.0..=f64::from(crate::trace::MAX_TOKENS)).contains(number) =>
            {
                Some(*number as u32)
            }
            _ => None,
        }
    }

    pub fn items(&self) -> &[Self] {
        match self {
            Self::List(items) => items,
            Self::LongList(list) => list.items(),
            _ => &[],
        }
    }

    pub fn is_list(&self) -> bool {
        matches!(self, Self::List(_) | Self::LongList(_))
    }

    /// As `items`, without making a tree of a long list of numbers.
    pub fn each_item(&self, mut visit: impl FnMut(&Json)) {
        match self {
            Self::LongList(list) => list.numbers().for_each(|number| visit(&number)),
            _ => self.items().iter().for_each(visit),
        }
    }

    /// A string's text, or any other value as compact JSON; nothing for null.
    pub fn flattened(&self) -> Cow<'_, str> {
        match self {
            Self::Null => "".into(),
            Self::Text(_) | Self::LongText(_) => self.text_or_empty().into(),
            Self::LongInteger(digits) => Cow::Borrowed(digits),
            other => other.to_string().into(),
        }
    }
}

impl<'a> From<&'a str> for Json<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text.into())
    }
}

/// Keys of one length often share their start, and their last bytes tell most apart without a call.
#[inline]
pub fn is_same_key(one: &str, other: &str) -> bool {
    one.len() == other.len() && one.as_bytes().last() == other.as_bytes().last() && one == other
}

impl<'a> Index<&str> for Json<'a> {
    type Output = Self;

    #[inline]
    fn index(&self, key: &str) -> &Self {
        let Self::Object(fields) = self else {
            return &Json::Null;
        };
        fields
            .iter()
            .rfind(|(name, _)| is_same_key(name, key))
            .map_or(&Json::Null, |(_, value)| value)
    }
}

/// Compact, and the same however the sender spaced or escaped it. Of strings only backslashes are
/// escaped, since the text is only hashed and measured.
impl fmt::Display for Json<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = |index| if index == 0 { "" } else { "," };
        match self {
            Self::Null => out.write_str("null"),
            Self::Bool(flag) => write!(out, "{flag}"),
            Self::Number(number)
                if number.abs() < 1e15 && (number.abs() > 1e-6 || *number == 0.0) =>
            {
                write!(out, "{number}")
            }
            Self::Number(number) => write!(out, "{number:e}"),
            Self::Text(_) | Self::LongText(_) => {
                out.write_char('"')?;
                for (index, chunk) in self.text_or_empty().split('\\').enumerate() {
                    out.write_str(if index == 0 { "" } else { "\\\\" })?;
                    out.write_str(chunk)?;
                }
                out.write_char('"')
            }
            Self::LongInteger(digits) => numbers::float(digits)
                .map_or(Json::Null, Json::Number)
                .fmt(out),
            Self::LongList(list) => {
                out.write_char('[')?;
                for (index, number) in list.numbers().enumerate() {
                    write!(out, "{}{number}", separator(index))?;
                }
                out.write_char(']')
            }
            Self::List(items) => {
                out.write_char('[')?;
                for (index, item) in items.iter().enumerate() {
                    out.write_str(separator(index))?;
                    item.fmt(out)?;
                }
                out.write_char(']')
            }
            Self::Object(fields) => {
                out.write_char('{')?;
                for (index, (name, value)) in fields.iter().enumerate() {
                    out.write_str(separator(index))?;
                    out.write_char('"')?;
                    out.write_str(name)?;
                    out.write_str("\":")?;
                    value.fmt(out)?;
                }
                out.write_char('}')
            }
        }
    }
}
