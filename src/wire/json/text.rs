//! A long JSON string is decoded only when its text is needed. Most of an agent's prompt is known
//! from its last turn, and most of a log's text is never read.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::ops::Deref;

#[derive(Debug)]
pub struct LongText<'a> {
    /// What stands between the quotes.
    spelling: &'a str,
    /// The decoded text; `None` if the spelling has no escapes and so is the text already.
    decoded: OnceCell<Option<String>>,
}

impl<'a> LongText<'a> {
    pub fn new(spelling: &'a str) -> Self {
        Self {
            spelling,
            decoded: OnceCell::new(),
        }
    }

    /// Decodes the text on first use. An escape that JSON lacks stays as it is, since the document
    /// was accepted already.
    pub fn text(&self) -> &str {
        let decode = || {
            self.spelling
                .contains('\\')
                .then(|| unescape(self.spelling).unwrap_or_else(|text| text))
        };
        self.decoded
            .get_or_init(decode)
            .as_deref()
            .unwrap_or(self.spelling)
    }
}

/// The text that `spelling` stands for, as an error if it has an escape that JSON lacks. The half
/// of a character that JavaScript leaves when it cuts a string becomes U+FFFD, since servers take
/// it.
pub fn unescape(spelling: &str) -> Result<String, String> {
    let bytes = spelling.as_bytes();
    let unit_at = |at: usize| {
        let digits = bytes.get(at..at + 6)?.strip_prefix(b"\\u")?;
        digits.iter().try_fold(0, |unit, digit| {
            Some(unit << 4 | char::from(*digit).to_digit(16)? as u16)
        })
    };
    let mut text = String::with_capacity(spelling.len());
    let mut is_valid = true;
    let mut copied = 0;
    for at in memchr::memchr_iter(b'\\', bytes) {
        if at < copied {
            continue;
        }
        text.push_str(&spelling[copied..at]);
        let (letter, length) = match bytes.get(at + 1) {
            Some(b'n') => ('\n', 2),
            Some(same @ (b'"' | b'\\' | b'/')) => (char::from(*same), 2),
            Some(b't') => ('\t', 2),
            Some(b'r') => ('\r', 2),
            Some(b'b') => ('\u{8}', 2),
            Some(b'f') => ('\u{c}', 2),
            _ => match char::decode_utf16([at, at + 6].into_iter().map_while(unit_at)).next() {
                Some(Ok(letter)) => (letter, 6 * letter.len_utf16()),
                Some(Err(_)) => (char::REPLACEMENT_CHARACTER, 6),
                None => {
                    is_valid = false;
                    ('\\', 1)
                }
            },
        };
        text.push(letter);
        copied = at + length;
    }
    text.push_str(&spelling[copied..]);
    if is_valid { Ok(text) } else { Err(text) }
}

/// A text that may not have been decoded yet. Using it as a `str` decodes it.
pub enum Text<'a> {
    Plain(Cow<'a, str>),
    Long(&'a LongText<'a>),
}

impl Text<'_> {
    /// The text without decoding it, which is enough to tell it from others, and whether it is
    /// still in JSON's escapes.
    pub fn spelling(&self) -> (&str, bool) {
        match self {
            Self::Plain(text) => (text, false),
            Self::Long(long) => (long.spelling, true),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.spelling().0.is_empty()
    }

    /// Appends `more`, without a copy if this text is empty.
    pub fn append(&mut self, more: Self) {
        if more.is_empty() {
            return;
        }
        if self.is_empty() {
            *self = more;
            return;
        }
        match self {
            Self::Plain(text) => text.to_mut().push_str(&more),
            Self::Long(long) => *self = [long.text(), &more].concat().into(),
        }
    }
}

impl Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        match self {
            Self::Plain(text) => text,
            Self::Long(long) => long.text(),
        }
    }
}

impl<'a, T: Into<Cow<'a, str>>> From<T> for Text<'a> {
    fn from(text: T) -> Self {
        Self::Plain(text.into())
    }
}
