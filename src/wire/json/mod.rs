//! A JSON tree that borrows its strings and forgives wrong types: asking for what is not there
//! gives nothing. Servers and clients disagree on too many details for fixed structs, and unlike
//! `serde_json::Value` this copies no prompt and has a bound on its size.

mod parser;
mod text;
mod value;

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::ops::Index;
use std::sync::LazyLock;

use memchr::memmem::Finder;
pub use text::Text;
pub use value::Json;

/// This many values hold a prompt of a million token ids, and take at most about 100 MB.
const MAX_VALUES: usize = 1_200_000;

impl<'a> Json<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        Self::parse_within(bytes, MAX_VALUES)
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

    /// Parses without a limit on values. This is for files, whose readers have bounded their size.
    pub fn parse_any_size(bytes: &'a [u8]) -> Option<Self> {
        Self::parse_within(bytes, usize::MAX)
    }

    fn parse_within(bytes: &'a [u8], most_values: usize) -> Option<Self> {
        parser::parse(simdutf8::basic::from_utf8(bytes).ok()?, most_values)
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
        if let Self::List(items) = self {
            items
        } else {
            &[]
        }
    }

    /// A string's text, or any other value as compact JSON; nothing for null.
    pub fn flattened(&self) -> Cow<'_, str> {
        match self {
            Self::Null => "".into(),
            Self::Text(_) | Self::LongText(_) => self.text_or_empty().into(),
            other => other.to_string().into(),
        }
    }
}

/// Replaces the half of a character that JavaScript leaves when it cuts a string. Servers take it,
/// and serde_json does not.
pub fn mend_lone_surrogates(bytes: &mut [u8]) {
    let unit_at = |bytes: &[u8], at: usize| {
        let digits = bytes.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut next = 0;
    while let Some(at) = bytes
        .get(next..)
        .and_then(|rest| memchr::memchr(b'\\', rest))
        .map(|offset| next + offset)
    {
        next = at + 2;
        match unit_at(bytes, at) {
            Some(0xd800..0xdc00) if matches!(unit_at(bytes, at + 6), Some(0xdc00..0xe000)) => {
                next = at + 12
            }
            Some(0xd800..0xe000) => bytes[at + 2..at + 6].copy_from_slice(b"fffd"),
            _ => {}
        }
    }
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. They become null.
pub fn mend_python_numbers(text: &mut Vec<u8>) {
    const WORDS: [&[u8]; 3] = [b"NaN", b"Infinity", b"-Infinity"];
    static FINDERS: LazyLock<[Finder; 2]> = LazyLock::new(|| [WORDS[0], WORDS[1]].map(Finder::new));
    if FINDERS.iter().all(|finder| finder.find(text).is_none()) {
        return;
    }
    let mut repaired = Vec::with_capacity(text.len());
    let mut rest = text.as_slice();
    let mut is_in_string = false;
    while let Some(&byte) = rest.first() {
        let word = WORDS
            .iter()
            .find(|word| !is_in_string && rest.starts_with(word));
        let length = match word {
            Some(word) => word.len(),
            None if byte == b'\\' => rest.len().min(2),
            None => 1,
        };
        is_in_string ^= byte == b'"';
        repaired.extend_from_slice(if word.is_some() {
            b"null"
        } else {
            &rest[..length]
        });
        rest = &rest[length..];
    }
    *text = repaired;
}

impl<'a> From<&'a str> for Json<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text.into())
    }
}

impl<'a> Index<&str> for Json<'a> {
    type Output = Self;

    fn index(&self, key: &str) -> &Self {
        let Self::Object(fields) = self else {
            return &Json::Null;
        };
        fields
            .iter()
            .rfind(|(name, _)| name == key)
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
