//! Finds conversations in a table. The recorder keeps no sessions: they follow from the hashes.

use bytemuck::{Pod, Zeroable};

use super::keywords::Part;
use super::prefix;
use super::prefix_tree::PrefixTree;
use super::row::{Row, key_in_copy};
use super::rows::Rows;
use crate::seed;
use crate::spill::{OptionalIndex, SpillMap, SpillVec};

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Link {
    /// The same for all rows of a conversation, and well mixed, so it can pick samples and shards.
    pub session: u64,
    /// The earlier row that this one must wait for.
    pub parent: OptionalIndex,
    /// An earlier row with the same prompt and reply, which no follow-up had taken by then.
    twin: OptionalIndex,
}

/// A link for each row.
pub fn link(rows: &Rows) -> SpillVec<Link> {
    let mut linker = Linker { keeps_ids: rows.contents().has_parent_ids, ..Linker::default() };
    rows.iter().for_each(|row| linker.add(&row));
    linker.links
}

#[derive(Default)]
struct Linker {
    links: SpillVec<Link>,
    keeps_ids: bool,
    by_id: SpillMap<usize>,
    by_reply: SpillMap<usize>,
    histories: PrefixTree,
}

impl Linker {
    fn add(&mut self, row: &Row) {
        let index = self.links.len();
        let named = row.shape.parent_id.and_then(|id| self.by_id.get(key_in_copy(id, row.copy)));
        let parent = named.or_else(|| self.replied_to(row));
        let continued = parent.or_else(|| self.continued_by(index, row));
        let session = match (row.shape.session, continued) {
            (Some(session), _) => seed::mix(session, row.copy.into()),
            (None, Some(earlier)) => self.links.get(earlier).session,
            (None, None) => seed::mix(row.id, row.copy.into()),
        };
        if self.keeps_ids {
            self.by_id.insert(key_in_copy(row.id, row.copy), index);
        }
        let mut twin = None;
        if let Some(reply) = row.shape.reply_hash.map(|hash| key_in_copy(hash, row.copy)) {
            twin = self.by_reply.get(reply);
            self.by_reply.insert(reply, index);
        }
        self.links.push(Link { session, parent: parent.into(), twin: twin.into() });
    }

    /// The row whose reply is the latest one in this row's prompt.
    fn replied_to(&mut self, row: &Row) -> Option<usize> {
        if !row.shape.parts.contains(&Part::Assistant) {
            return None;
        }
        let blocks = prefix::blocks(row);
        let replies =
            blocks.iter().rev().filter(|block| row.shape.parts.get(block.part) == Some(&Part::Assistant));
        let mut keys = replies.map(|block| key_in_copy(block.hash, row.copy));
        let (reply, parent) = keys.find_map(|reply| Some((reply, self.by_reply.get(reply)?)))?;
        // Identical conversations have identical hashes. Each follow-up takes another of the
        // candidates, so that they do not all merge into one session.
        if let Some(twin) = self.links.get(parent).twin.get() {
            self.by_reply.insert(reply, twin);
        }
        Some(parent)
    }

    /// Public traces often have block hashes and no sessions. There a row continues an earlier one if it
    /// holds that row's last full block, and that block was new with it.
    fn continued_by(&mut self, index: usize, row: &Row) -> Option<usize> {
        let block_tokens =
            row.shape.block_tokens.filter(|tokens| *tokens > 0 && row.shape.session.is_none())?;
        let full = row.shape.prefix_hashes.len().min((row.asked_input()? / block_tokens) as usize);
        let path = self.histories.add(&row.shape.prefix_hashes[..full], index);
        // A first block alone is a system prompt, not a history.
        path.extends.filter(|_| path.known > 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Measurement, Shape};

    fn link(rows: &[Row]) -> Vec<Link> {
        super::link(&rows.iter().cloned().collect()).iter().collect()
    }

    fn turn(id: u64, hashes: &[u64], reply: u64) -> Row {
        let parts: Vec<_> = [Part::User, Part::Assistant].into_iter().cycle().take(hashes.len()).collect();
        Row {
            id,
            shape: Shape {
                part_bytes: vec![10; parts.len()],
                parts,
                prefix_hashes: hashes.into(),
                reply_hash: Some(reply),
                ..Shape::default()
            },
            ..Row::default()
        }
    }

    #[test]
    fn a_follow_up_links_to_the_row_whose_prompt_and_reply_it_holds() {
        let links = link(&[
            turn(1, &[1], 2),
            turn(2, &[1], 9),
            turn(3, &[1, 2, 3], 4),
            turn(4, &[1, 2, 3, 4, 5], 6),
            turn(5, &[1, 7, 8], 0),
        ]);
        assert_eq!(
            links.iter().map(|link| link.parent.get()).collect::<Vec<_>>(),
            [None, None, Some(0), Some(2), None]
        );
        assert_eq!(links[3].session, links[0].session);
        assert_ne!(links[1].session, links[0].session);
    }

    #[test]
    fn identical_conversations_stay_apart() {
        let links =
            link(&[turn(1, &[1], 2), turn(2, &[1], 2), turn(3, &[1, 2, 3], 4), turn(4, &[1, 2, 3], 4)]);
        assert_ne!(links[2].session, links[3].session);
    }

    #[test]
    fn a_shared_system_prompt_alone_makes_no_session_in_a_public_trace() {
        let row = |id, hashes: &[u64]| Row {
            id,
            shape: Shape { block_tokens: Some(10), prefix_hashes: hashes.into(), ..Shape::default() },
            served: Measurement {
                input_tokens: Some(hashes.len() as u32 * 10 - 5),
                ..Measurement::default()
            },
            ..Row::default()
        };
        let links = link(&[row(1, &[0, 1]), row(2, &[0, 2, 3]), row(3, &[0, 2, 4, 5]), row(4, &[0, 6, 7])]);
        let sessions: Vec<_> = links
            .iter()
            .map(|link| links.iter().position(|other| other.session == link.session).unwrap())
            .collect();
        assert_eq!(sessions, [0, 1, 1, 3]);
        assert!(links.iter().all(|link| link.parent.get().is_none()));
    }
}
