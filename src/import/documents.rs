//! Splits JSON text into its values, one at a time. A list at the top gives its items, so an export
//! of any size is never held whole. Only brackets and strings are followed here; a parser checks
//! the rest.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::BufRead;

use serde_json::value::RawValue;

use super::limits::{self, MAX_DOCUMENT_LINE_MIB, MAX_DOCUMENT_MIB};
use crate::error::{Place, ReadError};
use crate::wire::json;

pub type Object<'a> = BTreeMap<Cow<'a, str>, &'a RawValue>;

/// A value, and the line on which it starts.
pub struct Document {
    pub line: u64,
    pub text: Vec<u8>,
}

impl Document {
    /// Repairs what Python and JavaScript write but JSON does not allow, such as `NaN` and lone
    /// surrogates.
    pub fn new(line: u64, mut text: Vec<u8>) -> Self {
        json::mend_python_numbers(&mut text);
        if [b"\\ud", b"\\uD"]
            .iter()
            .any(|start| memchr::memmem::find(&text, *start).is_some())
        {
            json::mend_lone_surrogates(&mut text);
        }
        Self { line, text }
    }
    /// Parses the document. The error leaves out the parser's message, which may quote the input.
    pub fn parse<'a, T: serde::Deserialize<'a>>(&'a self) -> Result<T, ReadError> {
        serde_json::from_slice(&self.text).map_err(|error| {
            let what = if error.is_data() {
                "has a field missing or of the wrong type"
            } else {
                "is not valid JSON"
            };
            Place::Line(self.line + error.line().saturating_sub(1) as u64)
                .has(format!("it {what}. Mend it, or export the file again"))
        })
    }
}

pub struct Documents<R> {
    source: R,
    line: u64,
    is_in_list: bool,
}

/// The brackets and the string that are open in the text read so far.
#[derive(Default)]
struct Nesting {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    /// Whether the value has ended before this byte.
    fn ends_before(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' if self.is_in_string => self.is_escaped = true,
            b'"' => self.is_in_string = !self.is_in_string,
            _ if self.is_in_string => {}
            b',' | b']' | b' ' | b'\t' | b'\r' | b'\n' if self.depth == 0 => return true,
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        false
    }
}

impl<R: BufRead> Documents<R> {
    pub fn new(source: R, line: u64) -> Self {
        Self {
            source,
            line,
            is_in_list: false,
        }
    }

    /// Skips whitespace, commas and the outer list's brackets, and says whether a value follows.
    fn skip_to_value(&mut self) -> Result<bool, ReadError> {
        loop {
            match self.source.fill_buf()?.first() {
                None if self.is_in_list => {
                    self.is_in_list = false;
                    return Err(Place::Line(self.line).has(
                        "it is not valid JSON, as its list never ends. Export the file again",
                    ));
                }
                None => return Ok(false),
                Some(b'\n') => self.line += 1,
                Some(b' ' | b'\t' | b'\r' | b',') => {}
                Some(b'[') if !self.is_in_list => self.is_in_list = true,
                Some(b']') => self.is_in_list = false,
                Some(_) => return Ok(true),
            }
            self.source.consume(1);
        }
    }

    fn read_value(&mut self) -> Result<Document, ReadError> {
        let mut document = Document {
            line: self.line,
            text: Vec::new(),
        };
        let mut nesting = Nesting::default();
        let mut line_start = 0;
        loop {
            let available = self.source.fill_buf()?;
            // Objects may also follow each other with nothing between them.
            let mut is_closed =
                nesting.depth == 0 && document.text.last() == Some(&b'}') && !nesting.is_in_string;
            let end = available.iter().position(|byte| {
                let has_ended = is_closed || nesting.ends_before(*byte);
                is_closed = *byte == b'}' && nesting.depth == 0 && !nesting.is_in_string;
                has_ended
            });
            let taken = &available[..end.unwrap_or(available.len())];
            for newline in memchr::memchr_iter(b'\n', taken) {
                self.line += 1;
                line_start = document.text.len() + newline;
            }
            document.text.extend_from_slice(taken);
            let length = taken.len();
            let is_whole = end.is_some() || available.is_empty();
            self.source.consume(length);
            if is_whole {
                return Ok(Document::new(document.line, document.text));
            }
            if document.text.len() - line_start > MAX_DOCUMENT_LINE_MIB << 20 {
                return Err(limits::too_long(self.line, MAX_DOCUMENT_LINE_MIB).into());
            }
            if document.text.len() > MAX_DOCUMENT_MIB << 20 {
                return Err(
                    "it is over the limit of 1 GiB for a JSON document. Export it as JSON lines"
                        .into(),
                );
            }
        }
    }
}

impl<R: BufRead> Iterator for Documents<R> {
    type Item = Result<Document, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        match self.skip_to_value() {
            Ok(true) => Some(self.read_value()),
            Ok(false) => None,
            Err(problem) => Some(Err(problem)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]
        #[test]
        fn a_list_gives_the_items_that_a_parser_finds(
            texts in prop::collection::vec(r#"[\[\]{}",\\ a\n]{0,6}"#, 0..5),
            buffer in 1..9usize,
        ) {
            let items: Vec<Value> = texts
                .iter()
                .flat_map(|text| [json!({text: [text, {}]}), json!(text), json!(1)])
                .collect();
            let text = serde_json::to_string_pretty(&items).unwrap();
            let documents = Documents::new(BufReader::with_capacity(buffer, text.as_bytes()), 1);
            let parsed: Vec<Value> =
                documents.map(|document| document.unwrap().parse().unwrap()).collect();
            prop_assert_eq!(parsed, items);
        }
    }
}
