//! Cuts a stream into the payloads of its events: server-sent events, or lines of JSON. However the
//! bytes are split into reads, the payloads are the same.

/// An event longer than this is passed over. Only a reply that echoes a huge prompt comes near it.
pub const MAX_EVENT_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Syntax {
    ServerSentEvents,
    JsonLines,
}

pub struct Framer {
    syntax: Syntax,
    /// The start of a line whose end has not come yet.
    line: Vec<u8>,
    /// The event's data so far, each line followed by a newline.
    data: Vec<u8>,
    after_carriage_return: bool,
    in_line: bool,
    /// The lengths of the open event's data and of the open line, kept or not.
    data_bytes: usize,
    line_bytes: usize,
}

impl Framer {
    pub fn new(syntax: Syntax) -> Self {
        Self {
            syntax,
            line: Vec::new(),
            data: Vec::new(),
            after_carriage_return: false,
            in_line: false,
            data_bytes: 0,
            line_bytes: 0,
        }
    }

    pub fn buffered_bytes(&self) -> usize {
        self.line.capacity() + self.data.capacity()
    }

    /// Whether all that was fed ends with the end of an event.
    pub fn between_events(&self) -> bool {
        !self.in_line && self.data_bytes == 0
    }

    pub fn feed(&mut self, mut bytes: &[u8], mut on_event: impl FnMut(&[u8])) {
        while !bytes.is_empty() {
            let completes_line_break = self.after_carriage_return && bytes[0] == b'\n';
            self.after_carriage_return = false;
            if completes_line_break {
                bytes = &bytes[1..];
                continue;
            }
            let Some(end) = memchr::memchr2(b'\n', b'\r', bytes) else {
                return self.hold(bytes);
            };
            let (line, rest) = bytes.split_at(end);
            self.after_carriage_return = rest[0] == b'\r';
            bytes = &rest[1..];
            if self.in_line {
                self.hold(line);
                self.end_held_line(&mut on_event);
            } else if self.data_bytes == 0
                && let Some(data) = self.data_of(line)
                && let [b'\n', b'\n', after @ ..] = rest
                && line.len() <= MAX_EVENT_BYTES
            {
                // The common case, an event of one line within one read, needs no copy.
                on_event(data);
                bytes = after;
            } else {
                self.end_line(line, line.len(), &mut on_event);
            }
        }
    }

    /// Delivers a last event that lacks its closing blank line.
    pub fn finish(&mut self, mut on_event: impl FnMut(&[u8])) {
        if self.in_line {
            self.end_held_line(&mut on_event);
        }
        self.end_line(&[], 0, &mut on_event);
    }

    fn hold(&mut self, bytes: &[u8]) {
        self.in_line = true;
        self.line_bytes += bytes.len();
        let room = MAX_EVENT_BYTES.saturating_sub(self.line.len());
        self.line.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }

    fn end_held_line(&mut self, on_event: &mut impl FnMut(&[u8])) {
        let line = std::mem::take(&mut self.line);
        let length = std::mem::take(&mut self.line_bytes);
        self.in_line = false;
        self.end_line(&line, length, on_event);
    }

    fn data_of<'a>(&self, line: &'a [u8]) -> Option<&'a [u8]> {
        match self.syntax {
            Syntax::JsonLines => (!line.is_empty()).then_some(line),
            Syntax::ServerSentEvents => {
                let data = line
                    .strip_prefix(b"\xef\xbb\xbf")
                    .unwrap_or(line)
                    .strip_prefix(b"data:")?;
                Some(data.strip_prefix(b" ").unwrap_or(data))
            }
        }
    }

    /// `length` is the line's true length, which `line` lacks if it was too long to hold.
    fn end_line(&mut self, line: &[u8], length: usize, on_event: &mut impl FnMut(&[u8])) {
        if let Some(data) = self.data_of(line) {
            self.data_bytes += length;
            if self.data_bytes <= MAX_EVENT_BYTES {
                self.data.extend_from_slice(data);
                self.data.push(b'\n');
            }
        }
        if line.is_empty() || self.syntax == Syntax::JsonLines {
            let data = std::mem::take(&mut self.data);
            let length = std::mem::take(&mut self.data_bytes);
            if length <= MAX_EVENT_BYTES
                && let Some(data) = data.strip_suffix(b"\n")
            {
                on_event(data);
            }
        }
    }
}
