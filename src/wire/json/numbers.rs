//! Numbers as files have them. Token ids and block ids fill most of some logs, and would take many
//! times their text's size as a tree.

use std::cell::OnceCell;

use super::value::Json;

/// A float holds every whole number of up to this many digits.
const EXACT_DIGITS: usize = 15;

/// Reads a number through serde_json, since hashes depend on how that rounds.
pub fn float(spelling: &str) -> Option<f64> {
    // Most numbers are small counts, which need no rounding.
    if let (b'1'..=b'9', Ok(count)) = (*spelling.as_bytes().first()?, spelling.parse::<u32>()) {
        return Some(count.into());
    }
    serde_json::from_str(spelling).ok()
}

pub fn is_long_integer(spelling: &str) -> bool {
    let digits = spelling.strip_prefix('-').unwrap_or(spelling);
    digits.len() > EXACT_DIGITS && digits.bytes().all(|byte| byte.is_ascii_digit())
}

/// A list of numbers that becomes a tree only if its items are asked for as one.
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
