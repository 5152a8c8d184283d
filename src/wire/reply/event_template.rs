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
    /// Remembers `event` around `text`, which is one of its parsed strings. A string that had
    /// escapes does not lie within the event's bytes, so nothing is learnt from it.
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

    /// The text that `event` has in the template's gap, if all its other bytes match and the text
    /// has no escapes.
    pub fn text_of<'a>(&self, event: &'a [u8]) -> Option<&'a str> {
        if self.gap == 0 {
            return None;
        }
        let (before, after) = self.around.split_at(self.gap);
        let text = event.strip_prefix(before)?.strip_suffix(after)?;
        if text
            .iter()
            .any(|byte| matches!(byte, b'"' | b'\\' | ..b' '))
        {
            return None;
        }
        str::from_utf8(text).ok()
    }

    pub fn buffered_bytes(&self) -> usize {
        self.around.capacity()
    }
}
