//! Rebuilds the whole prompt of a request whose start the server held, as with
//! `previous_response_id`. A replay can then send it whole, and its server caches what the recorded
//! server had kept.

use super::block_size::blocks_in;
use super::sessions::{Link, Relation};
use super::{Part, Row, Rows, RowsBuilder, Shape};
use crate::seed;
use crate::spill::SpillVec;

/// A reply's text is not recorded, so its size follows from its tokens.
const BYTES_PER_TOKEN: u32 = 4;

pub fn spell_out(rows: &Rows, links: &SpillVec<Link>) -> Rows {
    let mut whole = RowsBuilder::default();
    for (mut row, link) in rows.iter().zip(links.iter()) {
        let is_held = row.shape.server_state && !row.shape.parts.contains(&Part::Assistant);
        let is_known = matches!(link.relation(), Relation::Reply | Relation::Session);
        if is_held
            && is_known
            && let Some(parent) = link.parent.get()
        {
            row.shape = after(&whole.get(parent), &row.shape).unwrap_or(row.shape);
        }
        whole.push(&row);
    }
    whole.finish()
}

/// The parent's prompt and reply, followed by what is new in `follow_up`. The follow-up's tools and
/// instructions are skipped, since they repeat the parent's.
fn after(parent: &Row, follow_up: &Shape) -> Option<Shape> {
    let before = &parent.shape;
    if before.server_state {
        return None;
    }
    let reply_hash = before.reply_hash?;
    let repeated = follow_up.opening_parts();
    let repeated_blocks = follow_up.blocks_in_first(repeated);
    let reply_bytes = parent.asked_output()?.saturating_mul(BYTES_PER_TOKEN);
    let mut hashes = before.prefix_hashes.clone();
    let rest_of_reply = (1..blocks_in(Part::Assistant, reply_bytes) as u64)
        .map(|index| seed::mix(reply_hash, index));
    hashes.extend([reply_hash].into_iter().chain(rest_of_reply));
    hashes.extend(
        follow_up
            .prefix_hashes
            .get(repeated_blocks..)?
            .iter()
            .map(|hash| seed::mix(reply_hash, *hash)),
    );
    Some(Shape {
        parts: [
            &before.parts,
            &[Part::Assistant][..],
            &follow_up.parts[repeated..],
        ]
        .concat(),
        part_bytes: [
            &before.part_bytes,
            &[reply_bytes][..],
            follow_up.part_bytes.get(repeated..)?,
        ]
        .concat(),
        image_widths: [&before.image_widths[..], &follow_up.image_widths].concat(),
        image_heights: [&before.image_heights[..], &follow_up.image_heights].concat(),
        prefix_hashes: hashes,
        reply_hash: follow_up.reply_hash.map(|hash| seed::mix(reply_hash, hash)),
        tools: before.tools,
        server_state: false,
        ..follow_up.clone()
    })
}
