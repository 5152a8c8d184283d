//! One process's part of a replay that several share. Each process plans the whole replay and keeps
//! the sessions that fall to it.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use super::entry::Entry;
use crate::seed;
use crate::spill::SpillVec;
use crate::trace::sessions::Link;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shard {
    pub index: u16,
    pub count: u16,
}

impl fmt::Display for Shard {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.index, self.count)
    }
}

/// The shard that sends an entry.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Assignment {
    shard: u32,
    index_in_shard: u32,
}

impl Shard {
    /// Reads `I/N`. In `auto/N`, or a lone `N`, the index is `job_index`.
    pub fn parse(text: &str, job_index: Option<&str>) -> Result<Self, &'static str> {
        let (index, count) = text.split_once('/').unwrap_or(("", text));
        let index = match index.trim() {
            "" | "auto" => {
                job_index.ok_or("JOB_COMPLETION_INDEX is not set. Give the index too, as in 0/3")?
            }
            index => index,
        };
        match (index.trim().parse(), count.trim().parse()) {
            (Ok(index), Ok(count)) if index < count => Ok(Self { index, count }),
            (Ok(_), Ok(_)) => Err("shards count from 0, so the index must be below their number"),
            _ => Err("expected I/N, such as 0/3, or auto/3 in an Indexed Job"),
        }
    }

    /// This shard's part of a closed loop's slots.
    pub fn slots(self, all: u32) -> u32 {
        all / u32::from(self.count) + u32::from(u32::from(self.index) < all % u32::from(self.count))
    }

    /// This shard's entries, or `None` if any shard would have nothing to send.
    pub fn select(
        self,
        entries: &SpillVec<Entry>,
        links: &SpillVec<Link>,
        mut is_sent: impl FnMut(&Entry) -> bool,
    ) -> Option<SpillVec<Entry>> {
        let mut links = links.cursor();
        let mut assignments: SpillVec<Assignment> = SpillVec::default();
        let mut sizes = vec![0; self.count.into()];
        let mut sends = vec![false; self.count.into()];
        let mut selected = SpillVec::default();
        for mut entry in entries.iter() {
            let by_session = seed::mix(
                links.get(entry.row).session ^ u64::from(self.count),
                entry.clone.into(),
            );
            let parent = entry.parent.get().map(|parent| assignments.get(parent));
            let shard = parent.map_or((by_session % u64::from(self.count)) as usize, |parent| {
                parent.shard as usize
            });
            assignments.push(Assignment {
                shard: shard as u32,
                index_in_shard: sizes[shard],
            });
            sizes[shard] += 1;
            sends[shard] |= is_sent(&entry);
            if shard == usize::from(self.index) {
                entry.parent = parent.map(|parent| parent.index_in_shard as usize).into();
                selected.push(entry);
            }
        }
        sends.iter().all(|sends| *sends).then_some(selected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dispatch::Load;
    use crate::dispatch::entries::entries;
    use crate::trace::{Row, Rows, Shape, Time, sessions};

    #[test]
    fn shards_together_hold_every_request_once_and_each_turn_with_its_parent() {
        let turn = |id: u64| Row {
            id,
            arrival: Time(id as i64),
            shape: Shape {
                parent_id: id.checked_sub(300),
                ..Shape::default()
            },
            ..Row::default()
        };
        let rows: Rows = (0..900).map(turn).collect();
        let links = sessions::link(&rows);
        let (whole, _) = entries(
            &rows,
            &links,
            &Load {
                factor: 1.5,
                ..Load::default()
            },
        )
        .unwrap();
        let described = |entries: &SpillVec<Entry>| {
            let describe = |entry: Entry| {
                (
                    entry.row,
                    entry.clone,
                    entry.scheduled_us,
                    entry.parent.get().map(|at| entries.get(at).row),
                )
            };
            entries.iter().map(describe).collect::<Vec<_>>()
        };
        let parts = [0, 1, 2].map(|index| {
            described(
                &Shard { index, count: 3 }
                    .select(&whole, &links, |_| true)
                    .unwrap(),
            )
        });
        assert!(parts.iter().all(|part| part.len() > whole.len() / 4));
        let [mut together, mut expected] = [parts.concat(), described(&whole)];
        together.sort();
        expected.sort();
        assert_eq!(together, expected);
        assert_eq!(
            [0, 1, 2].map(|index| Shard { index, count: 3 }.slots(8)),
            [3, 3, 2]
        );
    }
}
