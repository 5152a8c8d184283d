//! Makes up prefix hashes for rows that have none, from what the user assumes.

use bytemuck::{Pod, Zeroable};
use foldhash::HashMap;

use crate::seed;
use crate::spill::{SpillMap, SpillVec};
use crate::trace::{Loss, Name, Row};
use crate::units::{count, counted};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SharedPrefix {
    /// All prompts for one model share a prefix of this many tokens.
    Tokens(u32),
    /// Each prompt shares as many tokens with earlier ones as the log counts as cached.
    Cached,
}

impl SharedPrefix {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match text {
            "cached" => Ok(Self::Cached),
            _ => text
                .parse()
                .map(Self::Tokens)
                .map_err(|_| "expected a number of tokens, such as 800, or cached"),
        }
    }

    /// The size of the made-up blocks. A stated prefix is often short and needs small blocks, while
    /// a cached history may be very long.
    pub fn block_tokens(self) -> u32 {
        if self == Self::Cached { 64 } else { 16 }
    }
}

/// Where the hashes of a row's whole blocks are kept.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Prompt {
    start: u64,
    blocks: u32,
    tokens: u32,
}

/// Gives rows the prefix hashes that an assumption implies. Rows must come in order of arrival.
pub struct Assumed {
    prefix: SharedPrefix,
    hashes: SpillVec<u64>,
    by_id: SpillMap<Prompt>,
    changed: usize,
    /// For each model, the prompt whose start the others share. It only grows, so that every
    /// replica of a fleet soon holds it, and the cached share is the log's whatever the
    /// router.
    openings: HashMap<Option<Name>, Prompt>,
}

impl Assumed {
    pub fn new(prefix: SharedPrefix) -> Self {
        Self {
            prefix,
            hashes: SpillVec::default(),
            by_id: SpillMap::default(),
            changed: 0,
            openings: HashMap::default(),
        }
    }

    pub fn apply(&mut self, mut row: Row) -> Row {
        if !row.shape.prefix_hashes.is_empty() || !row.shape.api.generates() {
            return row;
        }
        let Some(tokens) = row.asked_input() else {
            return row;
        };
        let block = self.prefix.block_tokens();
        let stated = match self.prefix {
            SharedPrefix::Tokens(stated) => stated,
            SharedPrefix::Cached => row.served.cached_tokens.unwrap_or(0),
        };
        let stated_blocks = stated.min(tokens) / block;
        let parent = row.shape.parent_id.and_then(|id| self.by_id.get(id));
        let opening = self
            .openings
            .entry(row.shape.model.clone())
            .or_insert(Zeroable::zeroed());
        let (source, wanted) = match parent {
            // A follow-up resends its parent's prompt, unless it is shorter and so was compacted.
            Some(parent) if parent.tokens <= tokens => (parent, parent.blocks),
            Some(parent) => (parent, stated_blocks),
            None => (*opening, stated_blocks),
        };
        let mut hashes = Vec::new();
        let start = source.start as usize;
        self.hashes.read(
            start..start + wanted.min(source.blocks) as usize,
            &mut hashes,
        );
        let has_session = row.shape.session.is_some() || parent.is_some();
        let blocks = if has_session || self.prefix == SharedPrefix::Cached {
            tokens / block
        } else {
            stated_blocks
        };
        hashes.extend((hashes.len() as u32..blocks).map(|index| seed::mix(row.id, index.into())));
        let prompt = Prompt {
            start: self.hashes.len() as u64,
            blocks,
            tokens,
        };
        self.hashes.extend_from_slice(&hashes);
        self.by_id.insert(row.id, prompt);
        if parent.is_none() && stated_blocks >= opening.blocks {
            *opening = prompt;
        }
        if !has_session && blocks > 0 {
            // The row gets a session of its own. Otherwise all rows that hold another's blocks
            // would count as its follow-ups.
            row.shape.session = Some(row.id);
        }
        self.changed += 1;
        row.losses.add(if self.prefix == SharedPrefix::Cached {
            Loss::AssumedPrefix
        } else {
            Loss::StatedPrefix
        });
        row.shape.block_tokens = (!hashes.is_empty()).then_some(block);
        row.shape.prefix_hashes = hashes;
        row
    }

    pub fn note(&self) -> String {
        let requests = counted(self.changed, "request");
        match self.prefix {
            SharedPrefix::Tokens(tokens) => {
                format!(
                    "assumed for {requests} that all prompts for a model start with the same {} \
                     tokens",
                    count(tokens)
                )
            }
            SharedPrefix::Cached => format!(
                "assumed for {requests} that a follow-up resends the prompt before it, and that \
                 other prompts share their cached tokens"
            ),
        }
    }
}
