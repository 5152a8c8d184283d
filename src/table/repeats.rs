//! Keeps a journal from writing an agent's whole history again with each turn. The layout of a long
//! prompt is written as the start of an earlier one, and what follows that.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::trace::{Part, Shape};

/// A prompt with fewer blocks is written out.
const FEWEST_HASHES: usize = 64;
/// An earlier prompt is indexed by one in this many of its hashes.
const STRIDE: usize = 16;
/// Writer and reader each hold at most about this many hashes: the histories of 600 agents with 400
/// KB each.
const MOST_HASHES: usize = 1 << 20;

#[derive(Default, Serialize, Deserialize)]
struct Layout {
    parts: Vec<Part>,
    part_bytes: Vec<u32>,
    prefix_hashes: Vec<u64>,
}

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

/// How much of the layout in a slot this one starts with.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Start {
    slot: usize,
    parts: usize,
    hashes: usize,
    /// The last shared hash, which shows if a damaged line has left another layout in the slot.
    last_hash: u64,
}

fn common<T: PartialEq>(one: &[T], other: &[T]) -> usize {
    one.iter()
        .zip(other)
        .take_while(|(one, other)| one == other)
        .count()
}

#[derive(Default)]
pub struct Shortener {
    slots: Vec<Layout>,
    slot_by_hash: HashMap<u64, usize>,
    hashes_taken: usize,
}

impl Shortener {
    /// Gives a shape's layout in terms of an earlier one; `None` for a short prompt.
    pub fn shorten(&mut self, shape: &Shape) -> Option<Repeat> {
        let hashes = &shape.prefix_hashes;
        if !(FEWEST_HASHES..MOST_HASHES).contains(&hashes.len())
            || shape.parts.len() != shape.part_bytes.len()
        {
            return None;
        }
        let clear = self.hashes_taken > MOST_HASHES;
        if clear {
            *self = Self::default();
        }
        let start = hashes
            .iter()
            .step_by(STRIDE)
            .rev()
            .find_map(|hash| self.start_in(*self.slot_by_hash.get(hash)?, shape));
        let (parts, known) = start.map_or((0, 0), |start| (start.parts, start.hashes));
        // A later turn takes the place of the one before. Agents that share only a system prompt
        // each keep their own.
        let continued =
            start.filter(|start| known * 10 >= self.slots[start.slot].prefix_hashes.len() * 9);
        let slot = continued.map_or(self.slots.len(), |start| start.slot);
        if continued.is_none() {
            self.slots.push(Layout::default());
        }
        let kept = &mut self.slots[slot];
        kept.parts.clone_from(&shape.parts);
        kept.part_bytes.clone_from(&shape.part_bytes);
        kept.prefix_hashes.clone_from(hashes);
        let already_taken = if continued.is_some() { known } else { 0 };
        self.hashes_taken += hashes.len() - already_taken;
        let marks = hashes.iter().step_by(STRIDE).skip(known.div_ceil(STRIDE));
        self.slot_by_hash.extend(marks.map(|hash| (*hash, slot)));
        let rest = Layout {
            parts: shape.parts[parts..].into(),
            part_bytes: shape.part_bytes[parts..].into(),
            prefix_hashes: hashes[known..].into(),
        };
        Some(Repeat {
            clear,
            slot,
            start,
            rest,
        })
    }

    fn start_in(&self, slot: usize, shape: &Shape) -> Option<Start> {
        let earlier = &self.slots[slot];
        let hashes = common(&earlier.prefix_hashes, &shape.prefix_hashes);
        let parts = common(&earlier.parts, &shape.parts)
            .min(common(&earlier.part_bytes, &shape.part_bytes));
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
    /// Gives `shape` its layout. `None`, and no layout, if that starts with one which was on a
    /// damaged line.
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
