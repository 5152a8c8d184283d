//! Reads JSON into a tree. serde_json decodes every string that it passes, which for an agent's
//! history would take longer than all the rest of recording it.

use std::borrow::Cow;

use super::numbers;
use super::text::{LongText, unescape};
use super::value::Json;
use super::value::LongList;

/// The limit on nesting, which equals serde_json's. Deeper nesting could overflow the stack.
const MAX_DEPTH: usize = 127;
/// A string of this many bytes is checked and decoded only if it is used.
const LONG_BYTES: usize = 256;

/// A list of numbers of this many bytes is parsed only if it is used.
const LONG_LIST_BYTES: usize = 1024;
/// The tree of a file's record may take this many times the record's size, beside `FREE_BYTES`.
const MOST_GROWTH: usize = 5;
const FREE_BYTES: usize = 4 << 20;

/// Why the text of a file's record gave no tree.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    NotUtf8,
    /// The text is no JSON from this byte on.
    Invalid(usize),
    /// The text ends within a value.
    Unfinished,
    /// A value is whole, and more text follows from this byte on.
    Followed(usize),
    /// The tree would take too much memory for a text of this size.
    TooDense,
}

/// Parses a record of a file. It may have Python's `NaN` and `Infinity`, which become null.
pub fn parse_record(text: &str) -> Result<Json<'_>, Fault> {
    let mut parser = Parser {
        is_file: true,
        bytes_left: Some(text.len() * MOST_GROWTH + FREE_BYTES),
        ..Parser::new(text, usize::MAX)
    };
    let json = parser.value(MAX_DEPTH);
    let is_at_the_end = parser.peek().is_none();
    match json {
        Some(json) if is_at_the_end => Ok(json),
        Some(_) => Err(Fault::Followed(parser.offset)),
        None if parser.bytes_left.is_none() => Err(Fault::TooDense),
        None if is_at_the_end => Err(Fault::Unfinished),
        None => Err(Fault::Invalid(parser.offset)),
    }
}

pub fn parse(text: &str, most_values: usize) -> Option<Json<'_>> {
    parse_noting_items(text, most_values, None).map(|(json, _)| json)
}

pub fn parse_noting_items<'a>(
    text: &'a str,
    most_values: usize,
    list: Option<&str>,
) -> Option<(Json<'a>, Vec<usize>)> {
    let mut parser = Parser {
        noted_list: list,
        ..Parser::new(text, most_values)
    };
    let json = parser.value(MAX_DEPTH)?;
    parser
        .peek()
        .is_none()
        .then_some((json, parser.item_starts))
}

struct Parser<'a, 'n> {
    text: &'a str,
    offset: usize,
    values_left: usize,
    noted_list: Option<&'n str>,
    item_starts: Vec<usize>,
    is_file: bool,
    /// The memory that the tree may still take. `None` once it has needed more.
    bytes_left: Option<usize>,
    /// The fields of the objects that are open. Each object then gets a vector of its exact size.
    open_fields: Vec<(Cow<'a, str>, Json<'a>)>,
}

impl<'a> Parser<'a, '_> {
    fn new(text: &'a str, most_values: usize) -> Self {
        Self {
            text,
            offset: 0,
            values_left: most_values,
            noted_list: None,
            item_starts: Vec::new(),
            is_file: false,
            bytes_left: Some(usize::MAX),
            open_fields: Vec::with_capacity(32),
        }
    }

    fn spend(&mut self, bytes: usize) -> Option<()> {
        self.bytes_left = self.bytes_left?.checked_sub(bytes);
        self.bytes_left.map(drop)
    }
    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.offset..]
    }

    /// The next byte that is no white space.
    fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.as_bytes().get(self.offset)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.offset += 1,
                byte => return Some(byte),
            }
        }
    }

    fn take(&mut self, expected: u8) -> bool {
        let is_there = self.peek() == Some(expected);
        if is_there {
            self.offset += 1;
        }
        is_there
    }

    fn value(&mut self, depth_left: usize) -> Option<Json<'a>> {
        self.values_left = self.values_left.checked_sub(1)?;
        match self.peek()? {
            b'"' if let Some(text) = self.plain_string() => Some(Json::Text(text.into())),
            b'"' => match self.spelling()? {
                long if long.len() >= LONG_BYTES => {
                    Some(Json::LongText(Box::new(LongText::new(long))))
                }
                short => decoded(short).map(Json::Text),
            },
            b'[' if let Some(list) = self.long_list() => Some(list),
            b'[' => self.list(|parser| parser.value(depth_left.checked_sub(1)?)),
            b'{' => self.object(depth_left.checked_sub(1)?),
            b'n' => self.word("null", Json::Null),
            b't' => self.word("true", Json::Bool(true)),
            b'f' => self.word("false", Json::Bool(false)),
            b'N' if self.is_file => self.word("NaN", Json::Null),
            b'I' if self.is_file => self.word("Infinity", Json::Null),
            b'-' if self.is_file && self.rest().starts_with(b"-I") => {
                self.word("-Infinity", Json::Null)
            }
            _ => self.number(),
        }
    }

    fn list(&mut self, item: impl Fn(&mut Self) -> Option<Json<'a>>) -> Option<Json<'a>> {
        self.offset += 1;
        let mut items = Vec::new();
        while !self.take(b']') {
            if !items.is_empty() && !self.take(b',') {
                return None;
            }
            if items.len() == items.capacity() {
                let more = items.len() / 2 + 2;
                self.spend(more * size_of::<Json>())?;
                items.reserve_exact(more);
            }
            items.push(item(self)?);
        }
        Some(Json::List(items))
    }

    fn long_list(&mut self) -> Option<Json<'a>> {
        if !self.is_file {
            return None;
        }
        let rest = &self.rest()[1..];
        let is_part = |byte: &&u8| is_part_of_a_number(byte) || b", \n\r\t".contains(byte);
        let length = rest.iter().take_while(is_part).count();
        let spelling = self.text[self.offset + 1..][..length].trim();
        if spelling.len() < LONG_LIST_BYTES || rest.get(length) != Some(&b']') {
            return None;
        }
        self.offset += length + 2;
        Some(Json::LongList(Box::new(LongList::new(spelling))))
    }

    fn object(&mut self, depth_left: usize) -> Option<Json<'a>> {
        /// Past this many fields, their room in `open_fields` is worth counting too.
        const MANY_FIELDS: usize = 1024;
        self.offset += 1;
        let first = self.open_fields.len();
        while !self.take(b'}') {
            if self.open_fields.len() > first && !self.take(b',') {
                return None;
            }
            let field = self.field(depth_left)?;
            let copies = 1 + usize::from(self.open_fields.len() > MANY_FIELDS);
            self.spend(copies * size_of_val(&field))?;
            self.open_fields.push(field);
        }
        Some(Json::Object(self.open_fields.split_off(first)))
    }

    fn field(&mut self, depth_left: usize) -> Option<(Cow<'a, str>, Json<'a>)> {
        self.values_left = self.values_left.checked_sub(1)?;
        self.peek()?;
        let name = self
            .plain_string()
            .map(Cow::Borrowed)
            .or_else(|| decoded(self.spelling()?))?;
        if !self.take(b':') {
            return None;
        }
        if depth_left == MAX_DEPTH - 1 && self.noted_list == Some(&name) {
            self.item_starts.clear();
            if self.peek()? == b'[' {
                let noted_item = |parser: &mut Self| {
                    parser.peek()?;
                    parser.item_starts.push(parser.offset);
                    parser.value(depth_left - 1)
                };
                return Some((name, self.list(noted_item)?));
            }
        }
        Some((name, self.value(depth_left)?))
    }

    fn word(&mut self, word: &str, value: Json<'a>) -> Option<Json<'a>> {
        if !self.rest().starts_with(word.as_bytes()) {
            if word.as_bytes().starts_with(self.rest()) {
                self.offset = self.text.len();
            }
            return None;
        }
        self.offset += word.len();
        Some(value)
    }

    fn number(&mut self) -> Option<Json<'a>> {
        let length = self
            .rest()
            .iter()
            .take_while(|byte| is_part_of_a_number(byte))
            .count();
        let spelling = &self.text[self.offset..][..length];
        self.offset += length;
        if self.is_file && numbers::is_long_integer(spelling) {
            return Some(Json::LongInteger(spelling.into()));
        }
        numbers::float(spelling).map(Json::Number)
    }

    /// Takes a short string that has no escapes, as most have. It looks at eight bytes at a time.
    #[inline]
    fn plain_string(&mut self) -> Option<&'a str> {
        const ONES: u64 = u64::MAX / 255;
        let below =
            |word: u64, byte: u8| word.wrapping_sub(ONES * u64::from(byte)) & !word & (ONES << 7);
        let equal = |word: u64, byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
        let rest = self.rest().strip_prefix(b"\"")?;
        let length = rest
            .as_chunks()
            .0
            .iter()
            .take(8)
            .enumerate()
            .find_map(|(index, word)| {
                let word = u64::from_le_bytes(*word);
                let stops = equal(word, b'"') | equal(word, b'\\') | below(word, b' ');
                (stops != 0).then(|| index * 8 + stops.trailing_zeros() as usize / 8)
            })?;
        let start = self.offset + 1;
        if rest[length] != b'"' {
            return None;
        }
        self.offset = start + length + 1;
        Some(&self.text[start..start + length])
    }

    /// What stands between a string's quotes.
    fn spelling(&mut self) -> Option<&'a str> {
        if !self.take(b'"') {
            return None;
        }
        let rest = self.rest();
        let is_escaped = |quote: usize| {
            rest[..quote]
                .iter()
                .rev()
                .take_while(|byte| **byte == b'\\')
                .count()
                % 2
                == 1
        };
        let Some(length) = memchr::memchr_iter(b'"', rest).find(|quote| !is_escaped(*quote)) else {
            self.offset = self.text.len();
            return None;
        };
        let spelling = &self.text[self.offset..][..length];
        self.offset += length + 1;
        Some(spelling)
    }
}

fn is_part_of_a_number(byte: &u8) -> bool {
    matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E')
}

fn decoded(spelling: &str) -> Option<Cow<'_, str>> {
    // Without an early exit the compiler looks at many bytes at once.
    let any = |is_it: fn(u8) -> bool| {
        spelling
            .bytes()
            .fold(false, |seen, byte| seen | is_it(byte))
    };
    if !any(|byte| byte < b' ' || byte == b'\\') {
        return Some(spelling.into());
    }
    if any(|byte| byte < b' ') {
        return None;
    }
    unescape(spelling).ok().map(Cow::Owned)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    fn is_same(ours: &Json, theirs: &Value) -> bool {
        match theirs {
            Value::Null => ours.is_null(),
            Value::Bool(flag) => ours.flag() == Some(*flag),
            Value::Number(number) => {
                matches!(ours, Json::Number(ours) if Some(*ours) == number.as_f64())
            }
            Value::String(text) => ours.text() == Some(text),
            Value::Array(items) => {
                matches!(ours, Json::List(ours) if ours.len() == items.len())
                    && ours
                        .items()
                        .iter()
                        .zip(items)
                        .all(|(ours, theirs)| is_same(ours, theirs))
            }
            Value::Object(fields) => {
                ours.is_object()
                    && ours.fields().all(|(name, _)| fields.contains_key(name))
                    && fields
                        .iter()
                        .all(|(name, value)| is_same(&ours[&**name], value))
            }
        }
    }

    fn document(repeats: usize) -> impl Strategy<Value = String> {
        let string = format!(
            r#""([a é😀]|\\[nrtbf/"\\]|\\u00[0-9a-fA-F]{{2}}|\\ud83d\\ude00){{0,{repeats}}}""#
        );
        let number = r"-?(0|[1-9][0-9]{0,22})(\.[0-9]{1,20})?([eE][-+]?[0-9]{1,2})?";
        let leaf =
            prop::string::string_regex(&format!("[ \n]?(null|true|false|{number}|{string}) ?"))
                .unwrap();
        leaf.prop_recursive(3, 12, 3, |inner| {
            let field =
                ("[ab]", inner.clone()).prop_map(|(name, value)| format!("\"{name}\" :{value}"));
            prop_oneof![
                prop::collection::vec(inner, 0..3)
                    .prop_map(|items| format!("[{}]", items.join(","))),
                prop::collection::vec(field, 0..3)
                    .prop_map(|fields| format!("{{ {}}}", fields.join(", "))),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(1000))]
        #[test]
        fn valid_json_reads_as_serde_json_reads_it(text in document(150)) {
            let theirs = serde_json::from_str(&text).unwrap();
            prop_assert!(is_same(&parse(&text, 999).unwrap(), &theirs));
        }

        #[test]
        fn damaged_json_is_refused_when_serde_json_refuses_it(
            text in document(4),
            offset: prop::sample::Index,
            damage in r#"[\[\]{},:"\\0.e\-+\nu]?"#,
            cut in 0..2usize,
        ) {
            let mut letters: Vec<char> = text.replace("\\ud83d\\ude00", "").chars().collect();
            let offset = offset.index(letters.len());
            letters.splice(offset..offset + cut, damage.chars());
            let text = String::from_iter(letters);
            let is_valid = serde_json::from_str::<Value>(&text).is_ok();
            prop_assert_eq!(parse(&text, 999).is_some(), is_valid, "{}", text);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]
        #[test]
        fn a_record_spells_as_a_request_does_and_any_start_of_it_is_unfinished(
            text in document(4),
            ids in prop::collection::vec(any::<u64>(), 0..120),
            cut: prop::sample::Index,
        ) {
            let text = format!("[{text}, {ids:?}]");
            let record = parse_record(&text).unwrap();
            prop_assert_eq!(record.to_string(), parse(&text, 999).unwrap().to_string());
            let mut read = Vec::new();
            record.items()[1].each_item(|id| read.extend(id.flattened().parse::<u64>()));
            prop_assert_eq!(read, ids);
            let start = &text[..text.floor_char_boundary(cut.index(text.len()))];
            prop_assert_eq!(parse_record(start).err(), Some(Fault::Unfinished), "{}", start);
        }
    }

    #[test]
    fn deep_nesting_is_refused_and_half_a_character_is_replaced() {
        assert!(parse(&"[".repeat(1_000_000), usize::MAX).is_none());
        assert_eq!(
            parse(r#""\ud83d\ud83d\ude00\ude00a""#, 9).unwrap().text(),
            Some("\u{fffd}😀\u{fffd}a")
        );
    }
}
