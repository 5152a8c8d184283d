//! Delta encoding of prompt layouts in a journal. A layout is a prompt's parts, their sizes and its
//! prefix hashes.
//!
//! Each turn of an agent repeats its whole history. So a long layout is written as a reference to a
//! prefix of an earlier one, plus the rest. The writer (`Shortener`) and the reader (`Expander`)
//! keep the earlier layouts in slots with the same numbers.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::trace::{Part, Shape};

/// A prompt with fewer prefix hashes than this is written in full, since little would be saved.
const FEWEST_HASHES: usize = 64;
/// An earlier prompt is indexed by one in this many of its hashes.
const STRIDE: usize = 16;
/// The slots are emptied after about this many hashes, to bound the memory of writer and reader.
/// It is enough for the histories of 600 agents with 400 KB each.
const MOST_HASHES: usize = 1 << 20;

#[derive(Default, Serialize, Deserialize)]
struct Layout {
    parts: Vec<Part>,
    part_bytes: Vec<u32>,
    prefix_hashes: Vec<u64>,
}

/// A layout as it is written on a journal's line.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Repeat {
    /// Whether all slots are emptied first.
    clear: bool,
    /// Where this layout is kept for later lines.
    slot: usize,
    start: Option<Start>,
    rest: Layout,
}

/// The prefix that a layout shares with the earlier one in `slot`. `parts` and `hashes` are counts.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Start {
    slot: usize,
    parts: usize,
    hashes: usize,
    /// The last shared hash, which shows if a damaged line has left another layout in the slot.
    last_hash: u64,
}

fn common_prefix_len<T: PartialEq>(one: &[T], other: &[T]) -> usize {
    one.iter()
        .zip(other)
        .take_while(|(one, other)| one == other)
        .count()
}

#[derive(Default)]
pub struct Shortener {
    slots: Vec<Layout>,
    slot_by_hash: HashMap<u64, usize>,
    hashes_stored: usize,
}

impl Shortener {
    /// Encodes a shape's layout, against an earlier one if they share a prefix. Returns `None` if
    /// the layout is too short, too long or inconsistent, and must be written in full.
    pub fn shorten(&mut self, shape: &Shape) -> Option<Repeat> {
        let hashes = &shape.prefix_hashes;
        if !(FEWEST_HASHES..MOST_HASHES).contains(&hashes.len())
            || shape.parts.len() != shape.part_bytes.len()
        {
            return None;
        }
        let clear = self.hashes_stored > MOST_HASHES;
        if clear {
            *self = Self::default();
        }
        // The search runs from the end, because a later hash marks a longer shared prefix.
        let start = hashes
            .iter()
            .step_by(STRIDE)
            .rev()
            .find_map(|hash| self.prefix_shared_with(*self.slot_by_hash.get(hash)?, shape));
        let (shared_parts, shared_hashes) =
            start.map_or((0, 0), |start| (start.parts, start.hashes));
        // A prompt that repeats at least 90% of an earlier one is taken as its next turn, and
        // reuses its slot. Agents that share only a system prompt each get their own slot.
        let (slot, already_stored) = match start {
            Some(start) if shared_hashes * 10 >= self.slots[start.slot].prefix_hashes.len() * 9 => {
                (start.slot, shared_hashes)
            }
            _ => {
                self.slots.push(Layout::default());
                (self.slots.len() - 1, 0)
            }
        };
        let kept = &mut self.slots[slot];
        kept.parts.clone_from(&shape.parts);
        kept.part_bytes.clone_from(&shape.part_bytes);
        kept.prefix_hashes.clone_from(hashes);
        self.hashes_stored += hashes.len() - already_stored;
        // The hashes of the shared prefix were indexed with an earlier layout.
        let already_indexed = shared_hashes.div_ceil(STRIDE);
        let to_index = hashes.iter().step_by(STRIDE).skip(already_indexed);
        self.slot_by_hash.extend(to_index.map(|hash| (*hash, slot)));
        let rest = Layout {
            parts: shape.parts[shared_parts..].into(),
            part_bytes: shape.part_bytes[shared_parts..].into(),
            prefix_hashes: hashes[shared_hashes..].into(),
        };
        Some(Repeat {
            clear,
            slot,
            start,
            rest,
        })
    }

    fn prefix_shared_with(&self, slot: usize, shape: &Shape) -> Option<Start> {
        let earlier = &self.slots[slot];
        let hashes = common_prefix_len(&earlier.prefix_hashes, &shape.prefix_hashes);
        let parts = common_prefix_len(&earlier.parts, &shape.parts)
            .min(common_prefix_len(&earlier.part_bytes, &shape.part_bytes));
        Some(Start {
            slot,
            parts,
            hashes,
            last_hash: shape.prefix_hashes[hashes.checked_sub(1)?],
        })
    }
}

#[derive(Default)]
pub struct Expander {
    slots: HashMap<usize, Layout>,
}

impl Expander {
    /// Decodes a layout into `shape`. Returns `None` and leaves `shape` unchanged if the layout
    /// refers to one that was lost on a damaged line of the journal.
    pub fn expand(
        &mut self,
        Repeat {
            clear,
            slot,
            start,
            rest,
        }: Repeat,
        shape: &mut Shape,
    ) -> Option<()> {
        if clear {
            self.slots.clear();
        }
        let whole = match start {
            None => rest,
            Some(start) => {
                let earlier = self.slots.get(&start.slot)?;
                let hashes = earlier.prefix_hashes.get(..start.hashes)?;
                if hashes.last() != Some(&start.last_hash) {
                    return None;
                }
                Layout {
                    parts: [earlier.parts.get(..start.parts)?, &rest.parts].concat(),
                    part_bytes: [earlier.part_bytes.get(..start.parts)?, &rest.part_bytes].concat(),
                    prefix_hashes: [hashes, &rest.prefix_hashes].concat(),
                }
            }
        };
        shape.parts.clone_from(&whole.parts);
        shape.part_bytes.clone_from(&whole.part_bytes);
        shape.prefix_hashes.clone_from(&whole.prefix_hashes);
        self.slots.insert(slot, whole);
        Some(())
    }
}
