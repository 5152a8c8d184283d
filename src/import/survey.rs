//! What the fields of some records hold. It tells which fields can be a time, a count or a class,
//! and keeps no value.

use foldhash::HashMap;

use super::dates::{self, Stamp};
use super::field::Field;
use super::outcomes::plain;
use crate::seed;
use crate::trace::names::{MAX_CLASS_BYTES, looks_like_a_key, looks_like_a_label};
use crate::wire::json::Json;

/// Keys past this many, or deeper than `MAX_DEPTH`, are taken for data. `--column` reaches them.
const MAX_FIELDS: usize = 1024;
const MAX_DEPTH: usize = 8;
const MAX_PATH_BYTES: usize = 200;
/// A field down to this depth is found by its name alone.
pub const COLUMN_DEPTH: usize = 3;
/// Longer texts are prompts and replies, and are not searched for JSON.
const MAX_NESTED_BYTES: usize = 16 << 10;
/// A field with more different values than this would make classes that are too small.
const MOST_CLASSES: usize = 24;

#[derive(Clone, Default)]
pub struct Seen {
    pub path: String,
    /// Whether the field is near the top of its record, and not in a list or a text.
    pub is_column: bool,
    /// Whether it is in the first of several items of a list.
    pub has_siblings: bool,
    /// How many records have a value for it, and how many of those are of each kind.
    pub values: usize,
    pub counts: usize,
    pub counts_above_one: usize,
    pub counts_vary: bool,
    first_count: Option<u32>,
    pub numbers: usize,
    pub instants: usize,
    labels: usize,
    label_hashes: Vec<u64>,
}

impl Seen {
    /// Whether nearly all of its values, if it has any, are whole numbers.
    pub fn holds_counts(&self) -> bool {
        self.counts * 10 >= self.values * 9
    }

    fn add(&mut self, value: Field) {
        if !value.is_set() {
            return;
        }
        self.values += 1;
        let count = value.try_count().ok();
        self.counts += usize::from(count.is_some());
        self.first_count = self.first_count.or(count);
        self.counts_vary |= count.is_some() && count != self.first_count;
        self.counts_above_one += usize::from(count > Some(1));
        let text = value.text().unwrap_or_default();
        if text.len() > MAX_CLASS_BYTES || value.json().is_list() || value.json().is_object() {
            return;
        }
        match value.try_stamp() {
            Ok(Stamp::Number(readings)) => {
                self.numbers += 1;
                let is_recent = |number| dates::unit_of_epoch(&[number]).is_some();
                self.instants += usize::from(readings.into_iter().flatten().any(is_recent));
            }
            Ok(_) => self.instants += 1,
            Err(_) if looks_like_a_label(text, MAX_CLASS_BYTES) => {
                self.labels += 1;
                self.add_label(seed::of_text(text));
            }
            Err(_) => {}
        }
    }

    fn add_label(&mut self, hash: u64) {
        if self.label_hashes.len() <= MOST_CLASSES && !self.label_hashes.contains(&hash) {
            self.label_hashes.push(hash);
        }
    }

    fn would_make_classes(&self) -> bool {
        const WORDS: [&str; 18] = [
            "team",
            "tag",
            "app",
            "service",
            "workload",
            "feature",
            "route",
            "endpoint",
            "tenant",
            "project",
            "environment",
            "keyalias",
            "agent",
            "usecase",
            "task",
            "category",
            "org",
            "spanname",
        ];
        let name = plain(&self.path);
        let is_private = ["hash", "email", "useragent"]
            .iter()
            .any(|word| name.contains(word));
        (2..=MOST_CLASSES).contains(&self.label_hashes.len())
            && self.labels == self.values
            && WORDS.iter().any(|word| name.contains(word))
            && !is_private
            && is_safe_to_show(&self.path)
    }
}

#[derive(Clone, Default)]
pub struct Survey {
    pub fields: Vec<Seen>,
    positions: HashMap<String, usize>,
}

/// How a value lies within its record.
#[derive(Clone, Copy, Default)]
struct Nesting {
    depth: usize,
    is_hidden: bool,
    has_siblings: bool,
}

impl Survey {
    pub fn add(&mut self, record: Field) {
        self.add_fields(record, &mut String::new(), Nesting::default());
    }

    fn add_fields(&mut self, object: Field, path: &mut String, nesting: Nesting) {
        let start = path.len();
        for (name, value) in object.fields().take(MAX_FIELDS) {
            if start + name.len() <= MAX_PATH_BYTES {
                path.truncate(start);
                path.push_str(name);
                let depth = nesting.depth + 1;
                self.add_value(value, path, Nesting { depth, ..nesting });
            }
        }
    }

    fn add_value(&mut self, value: Field, path: &mut String, mut nesting: Nesting) {
        if value.json().is_object() && nesting.depth < MAX_DEPTH {
            path.push('.');
            return self.add_fields(value, path, nesting);
        }
        if let Some(seen) = self.entry(path) {
            seen.is_column |= !nesting.is_hidden && nesting.depth <= COLUMN_DEPTH;
            seen.has_siblings |= nesting.has_siblings;
            seen.add(value);
        }
        if nesting.depth >= MAX_DEPTH
            || value
                .text()
                .is_some_and(|text| text.len() > MAX_NESTED_BYTES)
        {
            return;
        }
        nesting.is_hidden = true;
        let parsed = value.parsed();
        match parsed.field().json() {
            Json::Object(_) => self.add_value(parsed.field(), path, nesting),
            Json::List(items) if !items.is_empty() => {
                nesting.has_siblings |= items.len() > 1;
                nesting.depth += 1;
                path.push_str(".0");
                self.add_value(parsed.field().at(0), path, nesting);
            }
            _ => {}
        }
    }

    fn entry(&mut self, path: &str) -> Option<&mut Seen> {
        if !self.positions.contains_key(path) && self.fields.len() < MAX_FIELDS {
            self.positions.insert(path.into(), self.fields.len());
            self.fields.push(Seen {
                path: path.into(),
                ..Seen::default()
            });
        }
        self.fields.get_mut(*self.positions.get(path)?)
    }

    pub fn forget_empty_fields(&mut self) {
        self.fields.retain(|seen| seen.values > 0);
        self.positions = self
            .fields
            .iter()
            .map(|seen| seen.path.clone())
            .zip(0..)
            .collect();
    }

    /// Adds a column of a header, which may have no value.
    pub fn add_column(&mut self, name: &str) {
        if let Some(seen) = self.entry(name) {
            seen.is_column = true;
        }
    }

    /// Takes in the names and the labels of another survey.
    pub fn absorb(&mut self, other: Self) {
        for theirs in other.fields {
            if let Some(seen) = self.entry(&theirs.path) {
                seen.is_column |= theirs.is_column;
                seen.values += theirs.values;
                seen.labels += theirs.labels;
                theirs
                    .label_hashes
                    .into_iter()
                    .for_each(|hash| seen.add_label(hash));
            }
        }
    }

    /// The fields' names, for a message. Those at the top of a record come first.
    pub fn listed(&self) -> String {
        const MOST: usize = 60;
        let mut fields = Vec::from_iter(&self.fields);
        fields.sort_by_key(|seen| (!seen.would_make_classes(), seen.path.matches('.').count()));
        let shown = fields.iter().take(MOST).map(|seen| {
            if is_safe_to_show(&seen.path) {
                seen.path.as_str()
            } else {
                "…"
            }
        });
        let more = (fields.len() > MOST).then_some("and more");
        Vec::from_iter(shown.chain(more)).join(", ")
    }

    /// Names the fields that would make good classes.
    pub fn note_on_classes(&self) -> Option<String> {
        const MOST: usize = 4;
        let mut fields =
            Vec::from_iter(self.fields.iter().filter(|seen| seen.would_make_classes()));
        // A name says more in a report than an id does.
        fields.sort_by_key(|seen| {
            (
                plain(&seen.path).ends_with("id"),
                !seen.path.contains("team"),
            )
        });
        let names = Vec::from_iter(fields.iter().take(MOST).map(|seen| seen.path.as_str()));
        Some(format!(
            "these fields would make classes: {}. Choose one, as in --column class={}",
            names.join(", "),
            quoted(names.first()?)
        ))
    }
}

/// A field's name as a shell needs it.
pub fn quoted(name: &str) -> std::borrow::Cow<'_, str> {
    shlex::try_quote(name).unwrap_or(name.into())
}

/// Whether a message may show a field's name. A name can be private: a file without a header has
/// data in its first row, and a JSON key may be a user's name.
pub fn is_safe_to_show(name: &str) -> bool {
    let is_short = |part: &str| part.len() <= 30 && !part.split(' ').any(looks_like_a_key);
    let is_plain = |c: char| c.is_alphanumeric() || " _-.:/()[]".contains(c);
    name.len() <= 90
        && name.split('.').all(is_short)
        && name.split(' ').count() <= 3
        && name.trim_start_matches('@').chars().all(is_plain)
}
