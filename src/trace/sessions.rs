//! Finds conversations in a table. The recorder keeps no sessions: they follow from the hashes.

use foldhash::HashMap;

use super::{Part, Row, prefix};
use crate::seed;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// The earlier row that this one must wait for.
    pub parent: Option<usize>,
    /// The same for all rows of a conversation, and well mixed, so it can pick samples and shards.
    pub session: u64,
}

/// Links rows that are in order of arrival.
pub fn link(rows: &[Row]) -> Vec<Link> {
    let names_parents = rows.iter().any(|row| row.parent_id.is_some());
    let mut by_key: HashMap<(u64, u32), usize> = HashMap::default();
    let mut by_reply: HashMap<(u64, u32), Vec<usize>> = HashMap::default();
    let mut histories = Histories::default();
    let mut links: Vec<Link> = Vec::with_capacity(rows.len());
    for (index, row) in rows.iter().enumerate() {
        let named = row.parent_id.and_then(|id| by_key.get(&(id, row.copy)).copied());
        let parent = named.or_else(|| replied_to(row, &mut by_reply));
        let continued = parent.or_else(|| histories.continued_by(index, row));
        let session = match (row.session, continued) {
            (Some(session), _) => seed::mix(session, row.copy.into()),
            (None, Some(earlier)) => links[earlier].session,
            (None, None) => seed::mix(row.id, row.copy.into()),
        };
        links.push(Link { parent, session });
        if names_parents {
            by_key.insert(row.key(), index);
        }
        if let Some(reply) = row.reply_hash {
            by_reply.entry((reply, row.copy)).or_default().push(index);
        }
    }
    links
}

/// The row whose reply is the latest one in this row's prompt.
fn replied_to(row: &Row, by_reply: &mut HashMap<(u64, u32), Vec<usize>>) -> Option<usize> {
    if !row.parts.contains(&Part::Assistant) {
        return None;
    }
    let blocks = prefix::blocks(row);
    let mut replies = blocks.iter().rev().filter(|block| row.parts.get(block.part) == Some(&Part::Assistant));
    replies.find_map(|block| {
        // Identical conversations have identical hashes. Each follow-up takes another of the
        // candidates, so that they do not all merge into one session.
        let candidates = by_reply.get_mut(&(block.hash, row.copy))?;
        if candidates.len() > 1 { candidates.pop() } else { candidates.first().copied() }
    })
}

/// Public traces often have block hashes and no sessions. There a row continues an earlier one if it
/// holds that row's last full block, and that block was new with it.
#[derive(Default)]
struct Histories {
    /// For each block seen, the row that it ends, if it does.
    blocks: HashMap<u64, Option<usize>>,
}

impl Histories {
    fn continued_by(&mut self, index: usize, row: &Row) -> Option<usize> {
        let block_tokens = row.block_tokens.filter(|tokens| *tokens > 0 && row.session.is_none())?;
        let full = row.prefix_hashes.len().min((row.asked_input()? / block_tokens) as usize);
        let hashes = &row.prefix_hashes[..full];
        let known = hashes.partition_point(|hash| self.blocks.contains_key(hash));
        // A first block alone is a system prompt, not a history.
        self.blocks.extend(
            (known..full).map(|depth| (hashes[depth], (depth + 1 == full && depth > 0).then_some(index))),
        );
        *self.blocks.get(hashes[..known].last()?)?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turn(id: u64, hashes: &[u64], reply: u64) -> Row {
        let parts: Vec<_> = [Part::User, Part::Assistant].into_iter().cycle().take(hashes.len()).collect();
        Row {
            id,
            part_bytes: vec![10; parts.len()],
            parts,
            prefix_hashes: hashes.into(),
            reply_hash: Some(reply),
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
            links.iter().map(|link| link.parent).collect::<Vec<_>>(),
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
            block_tokens: Some(10),
            input_tokens: Some(hashes.len() as u32 * 10 - 5),
            prefix_hashes: hashes.into(),
            ..Row::default()
        };
        let links = link(&[row(1, &[0, 1]), row(2, &[0, 2, 3]), row(3, &[0, 2, 4, 5]), row(4, &[0, 6, 7])]);
        let sessions: Vec<_> = links
            .iter()
            .map(|link| links.iter().position(|other| other.session == link.session).unwrap())
            .collect();
        assert_eq!(sessions, [0, 1, 1, 3]);
        assert!(links.iter().all(|link| link.parent.is_none()));
    }
}
