//! The headers in which agents name their sessions and sub-agents. The names are only ever stored
//! as keyed hashes.

use hyper::HeaderMap;
use hyper::header::HeaderName;

use crate::wire::digest::MAX_ID_BYTES;

/// The headers that Claude Code, Codex and opencode send. In each list, an earlier header takes
/// precedence.
const SESSION: [&str; 6] = [
    "x-claude-code-session-id",
    "session-id",
    "session_id",
    "x-session-id",
    "x-session-affinity",
    "conversation_id",
];
const THREAD: [&str; 2] = ["thread-id", "thread_id"];
const PARENT_THREAD: [&str; 2] = ["x-codex-parent-thread-id", "x-parent-session-id"];
/// Claude Code's sub-agents have names that mean something only within their session.
const AGENT: &str = "x-claude-code-agent-id";
const PARENT_AGENT: &str = "x-claude-code-parent-agent-id";

#[derive(Default)]
pub struct SessionNames {
    pub session: Option<String>,
    pub agent: Option<String>,
    /// The agent or the session that started this one.
    pub parent: Option<String>,
}

impl SessionNames {
    /// Reads the names from a request's headers. `user_header` is the header that the user chose.
    pub fn of(headers: &HeaderMap, user_header: Option<&HeaderName>) -> Option<Box<Self>> {
        // One pass over the names spares most requests a dozen lookups.
        let may_name = |name: &HeaderName| {
            Some(name) == user_header
                || ["-id", "_id", "-affinity"]
                    .iter()
                    .any(|end| name.as_str().ends_with(end))
        };
        if !headers.keys().any(may_name) {
            return None;
        }
        let value = |name: &str| {
            let value = headers
                .get(name)
                .filter(|value| (1..=MAX_ID_BYTES).contains(&value.len()))?;
            Some(String::from_utf8_lossy(value.as_bytes()).into_owned())
        };
        let first = |names: &[&str]| names.iter().find_map(|name| value(name));
        let thread = first(&THREAD);
        let session = user_header
            .and_then(|user_header| value(user_header.as_str()))
            .or_else(|| first(&SESSION))
            .or(thread.clone())?;
        let within_session = |name| Some(format!("{session}\n{}", value(name)?));
        let (agent, parent) = match within_session(AGENT) {
            Some(agent) => (
                Some(agent),
                within_session(PARENT_AGENT).or(Some(session.clone())),
            ),
            None => (
                thread.filter(|thread| *thread != session),
                first(&PARENT_THREAD),
            ),
        };
        Some(Box::new(Self {
            session: Some(session),
            agent,
            parent,
        }))
    }
}
