//! What a record says of one request, in the same terms for every format.

use super::cache_counts::CacheCounts;
use crate::import::dates::Stamp;
use crate::scrub::SessionNames;
use crate::seed;
use crate::trace::{Api, Measurement};
use crate::wire::json::Json;

/// The logged parts of a request and its reply. A field is null if the log lacks it.
#[derive(Clone, Copy)]
pub struct Prompt<'a> {
    /// A list of messages, a text, or the whole body of the request.
    pub content: &'a Json<'a>,
    pub parameters: &'a Json<'a>,
    pub system: &'a Json<'a>,
    pub tools: &'a Json<'a>,
    pub reply: &'a Json<'a>,
}

impl<'a> Prompt<'a> {
    pub fn new(content: &'a Json<'a>, reply: &'a Json<'a>) -> Self {
        Self {
            content,
            reply,
            parameters: &Json::Null,
            system: &Json::Null,
            tools: &Json::Null,
        }
    }
}

/// What a file's rows are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Requests that a gateway, a server or a client has logged.
    Log,
    /// An agent's turns, each of which resends the prompt before it.
    Session,
    /// A benchmark's measurements, which need no correction.
    Benchmark,
    /// A trace, whose requests may never have been served.
    Table,
    /// A table with tailgate's names for its columns. A class may have any name that a user's rules
    /// give.
    OurTable {
        has_ids: bool,
        /// Whether it has tailgate's ids and outcomes, so that its figures need no correction.
        is_measured: bool,
        /// Only tailgate writes such a table, so its sessions are hashes already.
        is_export: bool,
    },
}

impl Kind {
    pub fn is_log(self) -> bool {
        matches!(self, Self::Log | Self::Session)
    }

    pub fn has_ids(self) -> bool {
        matches!(self, Self::OurTable { has_ids: true, .. })
    }

    pub fn is_measured(self) -> bool {
        matches!(
            self,
            Self::OurTable {
                is_measured: true,
                ..
            }
        )
    }

    pub fn is_export(self) -> bool {
        matches!(
            self,
            Self::OurTable {
                is_export: true,
                ..
            }
        )
    }
}

/// A count or a time that the record lacks is `None`, never zero.
#[derive(Default)]
pub struct Logged<'a> {
    pub id: Option<&'a str>,
    pub arrival: Option<Stamp>,
    pub api: Api,
    /// The call was for no text, such as for an image, and gives no row.
    pub is_other_call: bool,
    pub class: Option<&'a str>,
    pub model: Option<&'a str>,
    pub replica: Option<&'a str>,
    pub stream: Option<bool>,
    pub names: SessionNames,
    pub prompt: Option<Prompt<'a>>,
    pub made_calls: bool,
    pub images: u32,
    pub priority: Option<f64>,
    /// The file's own hashes of the prompt's blocks, and the tokens in a block.
    pub blocks: Option<(Vec<u64>, u32)>,
    /// The key by which other rows of the file name this one, and the key of its parent.
    pub key: Option<u64>,
    pub parent_key: Option<u64>,
    /// In a log, a request without an outcome counts as a success, and the user is told so.
    pub served: Measurement,
    pub cache: CacheCounts,
}

impl Logged<'_> {
    pub fn session(name: Option<&str>) -> SessionNames {
        SessionNames {
            session: name.map(String::from),
            ..SessionNames::default()
        }
    }

    /// The time from a request's arrival to a later moment. `None` if that is unknown or negative.
    pub fn until(arrival: Option<Stamp>, later: Option<Stamp>) -> Option<i64> {
        arrival?.until(later?)
    }

    /// As `until`, for times in microseconds.
    pub fn between(start_us: Option<i64>, later_us: Option<i64>) -> Option<i64> {
        Some(later_us? - start_us?).filter(|us| *us >= 0)
    }
}

/// Makes each id stand for the whole prefix up to it. Bailian's ids name a block's content alone.
pub fn chained(mut ids: Vec<u64>, scope: u64) -> Vec<u64> {
    let mut state = scope;
    for id in &mut ids {
        state = seed::mix(state, *id);
        *id = state;
    }
    ids
}
