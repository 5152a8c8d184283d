//! The tables of a run's tasks and turns.

use std::collections::BTreeMap;

use super::grid::{Entry, Grid, left, right};
use crate::analysis::Summary;
use crate::units::{count, percent, quantity};

pub fn tasks(summary: &Summary) -> Grid {
    let rows = summary.with_total().into_iter().filter_map(|class| {
        let tasks = class.tasks.as_ref()?;
        let turns = tasks.turns_per_task.as_ref();
        Some(vec![
            (&class.class).into(),
            count(tasks.tasks).into(),
            count(tasks.failed).into(),
            count(tasks.unmeasured).into(),
            Entry::or_dash(turns, |turns| quantity(turns.mean)),
            Entry::or_dash(turns, |turns| count(turns.max as u64)),
            Entry::or_dash(tasks.server_share, percent),
        ])
    });
    Grid::new(
        [
            left("class"),
            right("tasks"),
            right("failed"),
            right("not timed"),
            right("turns per task"),
            right("max"),
            right("time on server"),
        ],
        rows,
    )
}

pub fn cached_by_turn(summary: &Summary) -> Grid {
    let groups: BTreeMap<u32, Option<u32>> = summary
        .total
        .cached_by_turn
        .iter()
        .map(|group| (group.from_turn, group.to_turn))
        .collect();
    let rows = summary
        .with_total()
        .into_iter()
        .filter(|class| !class.cached_by_turn.is_empty())
        .map(|class| {
            let entry = |from: &u32| {
                let group = class
                    .cached_by_turn
                    .iter()
                    .find(|group| group.from_turn == *from);
                Entry::or_dash(group, |group| percent(group.cached_share))
            };
            [(&class.class).into()]
                .into_iter()
                .chain(groups.keys().map(entry))
                .collect()
        });
    let heading = |(from, to): (&u32, &Option<u32>)| match to {
        Some(to) if to == from => right(format!("turn {from}")),
        Some(to) => right(format!("{from}–{to}")),
        None => right(format!("{from}+")),
    };
    Grid::new(
        [left("cached share")]
            .into_iter()
            .chain(groups.iter().map(heading)),
        rows,
    )
}
