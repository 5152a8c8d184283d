//! Asks a server for the `usage` that the client did not ask for, and hides the answer from the
//! client.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::json::Json;
use super::reply::framing::{Framer, Syntax};

/// The body with `include_usage` set and every other byte as it was; `None` if it needs no change.
pub fn inject(body: &[u8]) -> Option<Vec<u8>> {
    let fields: HashMap<String, &RawValue> = serde_json::from_slice(body).ok()?;
    if fields.get("stream")?.get() != "true" {
        return None;
    }
    let Some(options) = fields.get("stream_options") else {
        let inside = memchr::memchr(b'{', body)? + 1;
        return Some(
            [
                &body[..inside],
                br#""stream_options":{"include_usage":true},"#,
                &body[inside..],
            ]
            .concat(),
        );
    };
    let mut changed = serde_json::from_str::<Option<serde_json::Map<_, _>>>(options.get())
        .ok()?
        .unwrap_or_default();
    // With `continuous_usage_stats` the change would show in every event.
    if changed.contains_key("continuous_usage_stats") {
        return None;
    }
    let previous = changed.insert("include_usage".into(), true.into());
    if previous == Some(true.into()) {
        return None;
    }
    let start = options.get().as_ptr().addr() - body.as_ptr().addr();
    Some(
        [
            &body[..start],
            &serde_json::to_vec(&changed).ok()?,
            &body[start + options.get().len()..],
        ]
        .concat(),
    )
}

/// An event that grows past this is no usage event, and is let through unexamined.
const MAX_HELD_BYTES: usize = 16 << 10;

/// Removes the event that holds only `usage`. Everything else passes as soon as its event is whole.
pub struct UsageFilter {
    framer: Framer,
    held: Vec<u8>,
    overflowed: bool,
    /// The removed event ended in a carriage return, whose line feed may follow.
    remove_line_feed: bool,
}

impl Default for UsageFilter {
    fn default() -> Self {
        Self {
            framer: Framer::new(Syntax::ServerSentEvents),
            held: Vec::new(),
            overflowed: false,
            remove_line_feed: false,
        }
    }
}

impl UsageFilter {
    pub fn filter(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut passed = Vec::with_capacity(bytes.len());
        for line in bytes.split_inclusive(|&byte| byte == b'\n' || byte == b'\r') {
            let mut is_usage = false;
            self.framer
                .feed(line, |event| is_usage = holds_only_usage(event));
            let ends_removed_event = self.remove_line_feed && line == b"\n";
            self.remove_line_feed = false;
            if ends_removed_event {
                continue;
            }
            self.held.extend_from_slice(line);
            self.overflowed |= self.held.len() > MAX_HELD_BYTES;
            if is_usage && !self.overflowed {
                self.held.clear();
                self.remove_line_feed = line.ends_with(b"\r");
            } else if self.overflowed || self.framer.between_events() {
                passed.append(&mut self.held);
                self.overflowed = !self.framer.between_events();
            }
        }
        passed
    }

    /// The unfinished event at the end of a stream.
    pub fn take_rest(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }
}

fn holds_only_usage(event: &[u8]) -> bool {
    memchr::memmem::find(event, b"_tokens\"").is_some()
        && Json::parse(event).is_some_and(|event| {
            event["usage"].is_object() && event["choices"].items().iter().all(says_nothing)
        })
}

/// Some gateways send their usage beside an empty choice.
fn says_nothing(value: &Json) -> bool {
    match value {
        Json::Object(fields) => fields
            .iter()
            .all(|(name, value)| name == "index" || says_nothing(value)),
        Json::List(items) => items.is_empty(),
        other => other.flattened().is_empty(),
    }
}
