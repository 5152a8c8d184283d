//! Whether the shards in a table make one whole run that started on time.

use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::caveat::Caveat;
use crate::analysis::caveat_detail::{CaveatDetail, ShardFault};
use crate::analysis::policy::ON_TIME_MS;
use crate::analysis::sample::Category;
use crate::analysis::samples::Measured;
use crate::trace::key_in_copy;

/// The rows of one process.
#[derive(Default)]
struct Part {
    keys: Vec<u64>,
    start_lag_ms: u32,
}

pub fn caveats(run: &Measured) -> Option<Caveat> {
    let had_a_start = |row: &Category| row.shard.is_some() || row.start_lag_ms.is_some();
    if !run.rows.any(had_a_start) {
        return None;
    }
    let mut parts: BTreeMap<_, Part> = BTreeMap::new();
    for row in run.rows.iter().filter(|row| had_a_start(row)) {
        let part = parts
            .entry((row.shards, row.shard, row.shard_group))
            .or_default();
        part.keys.push(key_in_copy(row.id, row.copy));
        part.start_lag_ms = part.start_lag_ms.max(row.start_lag_ms.unwrap_or(0));
    }
    parts
        .values_mut()
        .for_each(|part| part.keys.sort_unstable());
    let mut groups: BTreeMap<_, usize> = BTreeMap::new();
    parts
        .keys()
        .for_each(|(shards, _, group)| *groups.entry((*shards, *group)).or_default() += 1);
    let majority = groups
        .into_iter()
        .max_by_key(|(_, members)| *members)
        .map(|(group, _)| group);

    let mut faults = Vec::new();
    for (&(shards, shard, group), part) in &parts {
        let name = shard.zip(shards);
        let times = parts
            .keys()
            .filter(|(other_shards, other_shard, _)| {
                (*other_shards, *other_shard) == (shards, shard)
            })
            .count();
        if shard.is_some() && (times > 1 || part.keys.windows(2).any(|two| two[0] == two[1])) {
            faults.push(ShardFault::Twice(name));
        } else if Some((shards, group)) != majority {
            faults.push(ShardFault::Foreign(name));
        }
        if part.start_lag_ms > ON_TIME_MS {
            faults.push(ShardFault::Late(name, part.start_lag_ms));
        }
    }
    if let Some((Some(count), _)) = majority
        && !run.is_own_shard
    {
        let present: BTreeSet<_> = parts
            .keys()
            .filter(|(shards, ..)| *shards == Some(count))
            .filter_map(|(_, shard, _)| *shard)
            .collect();
        let missing = (0..count).filter(|index| !present.contains(index));
        faults.extend(missing.map(|index| ShardFault::Missing(Some((index, count)))));
        if run.rows.any(|row| row.shard.is_none()) {
            faults.push(ShardFault::StrayRun);
        }
    }
    faults.dedup();
    (!faults.is_empty()).then(|| CaveatDetail::Shards(faults).no_verdict())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Manifest, Row, RunInfo, Table};

    #[test]
    fn a_missing_doubled_late_or_foreign_shard_is_named() {
        let said = |parts: &[(u16, u32, u32)]| {
            let row = |&(shard, group, late): &(u16, u32, u32)| Row {
                id: shard.into(),
                run: RunInfo {
                    shard: Some(shard),
                    shards: Some(3),
                    shard_group: Some(group),
                    start_lag_ms: Some(late),
                    ..RunInfo::default()
                },
                ..Row::default()
            };
            let run = Measured::of(&Table::new(parts.iter().map(row), Manifest::default()));
            caveats(&run)
                .map(|caveat| caveat.detail.to_string())
                .unwrap_or_default()
        };
        assert_eq!(said(&[(0, 7, 0), (1, 7, 0), (2, 7, 0)]), "");
        assert_eq!(said(&[(0, 7, 0), (2, 7, 0)]), "shard 1/3 is missing");
        assert_eq!(
            said(&[(0, 7, 0), (1, 7, 0), (2, 7, 0), (2, 7, 0)]),
            "shard 2/3 is there twice"
        );
        assert_eq!(
            said(&[(0, 7, 0), (1, 7, 0), (2, 7, 0), (2, 8, 0)]),
            "shard 2/3 is there twice"
        );
        assert_eq!(
            said(&[(0, 7, 1500), (1, 7, 0), (2, 7, 0)]),
            "shard 0/3 started 1.5 s late"
        );
        assert!(said(&[(0, 8, 0), (1, 7, 0), (2, 7, 0)]).starts_with("shard 0/3 had another"));
    }
}
