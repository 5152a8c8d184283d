//! Splits JSON text into its values, one at a time. A list at the top gives its items, so an export
//! of any size is never held whole. Only brackets and strings are followed here; a parser checks
//! the rest.

use std::io::BufRead;
use std::ops::Range;

use super::flaw::{Flaw, Visit};
use super::limits::{self, BATCH_BYTES, MAX_DOCUMENT_LINE_MIB, MAX_DOCUMENT_MIB};
use crate::error::{Place, ReadError};
use crate::wire::json::{Fault, Json};

/// A value, and the line on which it starts. A line of other output has no text.
pub struct Document {
    pub line: u64,
    pub text: Vec<u8>,
    /// Whether its writer stopped within it, and more of the file follows.
    is_torn: bool,
}

impl Document {
    pub fn show(&self, visit: Visit) {
        let place_of = |offset| {
            Place::Line(self.line + memchr::memchr_iter(b'\n', &self.text[..offset]).count() as u64)
        };
        match Json::parse_record(&self.text) {
            Ok(record) => visit(place_of(0), Ok(&record)),
            Err(_) if self.is_torn => visit(place_of(0), Err(Flaw::Torn)),
            Err(_) if self.text.is_empty() => visit(place_of(0), Err(Flaw::NotJson)),
            Err(fault @ Fault::Invalid(offset)) => visit(place_of(offset), Err(Flaw::of(fault))),
            Err(fault) => visit(place_of(0), Err(Flaw::of(fault))),
        }
    }
}

/// Whether a text opens a JSON list, and not a line such as `[INFO] starting`.
pub fn opens_a_list(text: &[u8]) -> bool {
    let Some(rest) = text.trim_ascii_start().strip_prefix(b"[") else {
        return false;
    };
    matches!(
        rest.trim_ascii_start(),
        [] | [b'{' | b'[' | b']' | b'"', ..]
    )
}

/// Where an object has its only list of objects or, if it has none, its only list of texts. An
/// export often wraps its records in this way.
pub fn only_list(object: &[u8]) -> Option<Range<usize>> {
    let mut nesting = Nesting::default();
    let mut start = 0;
    let (mut of_objects, mut of_texts) = (Vec::new(), Vec::new());
    for (offset, byte) in object.iter().enumerate() {
        let depth_before = nesting.depth;
        nesting.ends_before(*byte);
        match (depth_before, nesting.depth, byte) {
            (1, 2, _) => start = offset,
            (2, 1, b']') => match object[start + 1..].trim_ascii_start() {
                [b'{', ..] => of_objects.push(start..offset + 1),
                [b'"', ..] => of_texts.push(start..offset + 1),
                _ => {}
            },
            _ => {}
        }
    }
    match (&of_objects[..], &of_texts[..]) {
        ([only], _) | ([], [only]) => Some(only.clone()),
        _ => None,
    }
}

pub struct Documents<R> {
    /// Whether the file is of lists. In any other file, a line that opens with a bracket is other
    /// output.
    has_lists: bool,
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
    pub fn new(source: R, line: u64, has_lists: bool) -> Self {
        Self {
            has_lists,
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
                Some(b'[') if self.has_lists && !self.is_in_list => self.is_in_list = true,
                Some(b']') => self.is_in_list = false,
                Some(_) => return Ok(true),
            }
            self.source.consume(1);
        }
    }

    /// Skips what a logger has written before a record. If the line has none, skips all of it.
    fn skip_to_record(&mut self) -> Result<bool, ReadError> {
        let is_within_a_record = self.source.fill_buf()?.starts_with(b"\"");
        loop {
            match self.source.fill_buf()? {
                [] | [b'\n', ..] => return Ok(false),
                rest @ [b'{', ..] if !is_within_a_record && super::opens_an_object(rest) => {
                    return Ok(true);
                }
                _ => self.source.consume(1),
            }
        }
    }

    fn read_value(&mut self) -> Result<Document, ReadError> {
        let mut document = Document {
            line: self.line,
            text: Vec::new(),
            is_torn: false,
        };
        if !self.is_in_list && !self.skip_to_record()? {
            return Ok(document);
        }
        let mut nesting = Nesting::default();
        let mut line_start = 0;
        loop {
            let mut available = self.source.fill_buf()?;
            if !self.is_in_list && document.text.ends_with(b"\n") && !available.is_empty() {
                let is_indented = matches!(
                    document.text[..],
                    [b'{', b'\n', b' ' | b'\t', ..] | [b'{', b'\r', b'\n', b' ' | b'\t', ..]
                );
                // No string spans lines, and no line within an indented record opens with a brace.
                document.is_torn = nesting.is_in_string || is_indented && available[0] == b'{';
                if document.is_torn {
                    return Ok(document);
                }
            }
            if !self.is_in_list
                && let Some(newline) = memchr::memchr(b'\n', available)
            {
                available = &available[..=newline];
            }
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
                return Ok(document);
            }
            if document.text.len() - line_start > MAX_DOCUMENT_LINE_MIB << 20 {
                return Err(limits::too_long(self.line, MAX_DOCUMENT_LINE_MIB));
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

impl<R: BufRead> Documents<R> {
    pub fn next_document(&mut self) -> Result<Option<Document>, ReadError> {
        if self.skip_to_value()? {
            self.read_value().map(Some)
        } else {
            Ok(None)
        }
    }

    fn read_batch(&mut self) -> Result<Option<Vec<Document>>, ReadError> {
        let mut documents = Vec::new();
        let mut bytes = 0;
        while bytes < BATCH_BYTES
            && let Some(document) = self.next_document()?
        {
            bytes += size_of::<Document>() + document.text.len();
            documents.push(document);
        }
        Ok((bytes > 0).then_some(documents))
    }
}

impl<R: BufRead> Iterator for Documents<R> {
    type Item = Result<Vec<Document>, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_batch().transpose()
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
            let source = BufReader::with_capacity(buffer, text.as_bytes());
            let mut documents = Documents::new(source, 1, true);
            let parsed: Vec<Value> = std::iter::from_fn(|| documents.next_document().unwrap())
                .map(|document| serde_json::from_slice(&document.text).unwrap())
                .collect();
            prop_assert_eq!(parsed, items);
        }
    }
}
