//! Most events of a stream are the one before with another word in it. Once one has been parsed,
//! the rest are recognised by their bytes, with no tree and no allocation.

/// A longer event is seldom repeated, and each open stream would hold it.
const MAX_BYTES: usize = 1024;

#[derive(Default)]
pub struct EventTemplate {
    /// An event without the content of one of its strings, which stood at `gap`.
    around: Vec<u8>,
    gap: usize,
}

impl EventTemplate {
    /// `text` is a string of the parsed `event`. One that had escapes does not lie within it, and
    /// is of no use.
    pub fn learn(&mut self, event: &[u8], text: &str) {
        let gap = text.as_ptr().addr().wrapping_sub(event.as_ptr().addr());
        if gap < event.len() && event.len() <= MAX_BYTES {
            self.around.clear();
            self.around.reserve_exact(event.len() - text.len());
            self.around.extend_from_slice(&event[..gap]);
            self.around.extend_from_slice(&event[gap + text.len()..]);
            self.gap = gap;
        }
    }

    /// That string's content in `event`, if all else is the same and it has no escapes.
    pub fn text_of<'a>(&self, event: &'a [u8]) -> Option<&'a str> {
        let (before, after) = self.around.split_at(self.gap);
        let text = event
            .strip_prefix(before)?
            .strip_suffix(after)
            .filter(|_| self.gap > 0)?;
        str::from_utf8(text).ok().filter(|_| {
            !text
                .iter()
                .any(|byte| matches!(byte, b'"' | b'\\' | ..b' '))
        })
    }

    pub fn buffered_bytes(&self) -> usize {
        self.around.capacity()
    }
}
