//! Whether the shards in a table make one whole run that started on time.

use std::collections::{BTreeMap, BTreeSet};

use super::caveat::{Caveat, Effect, Kind};
use crate::trace::{Row, Table};
use crate::units::span;

/// A start this late still leaves the schedule as another run's.
const ON_TIME_MS: u32 = 5;
const MAX_NAMED: usize = 8;

pub fn doubts(run: &Table) -> Vec<Caveat> {
    let mut parts: BTreeMap<_, Vec<&Row>> = BTreeMap::new();
    for row in run.rows.iter().filter(|row| row.shard.is_some() || row.start_lag_ms.is_some()) {
        parts.entry((row.shards, row.shard, row.shard_group)).or_default().push(row);
    }
    let name = |shards: Option<u16>, shard: Option<u16>| match shard.zip(shards) {
        Some((index, count)) => format!("shard {index}/{count}"),
        None => "the run".into(),
    };
    let mut groups: BTreeMap<_, usize> = BTreeMap::new();
    parts.keys().for_each(|(shards, _, group)| *groups.entry((*shards, *group)).or_default() += 1);
    let usual = groups.into_iter().max_by_key(|(_, members)| *members).map(|(group, _)| group);
    let mut problems = Vec::new();
    for (&(shards, shard, group), rows) in &parts {
        let name = name(shards, shard);
        let times = parts.keys().filter(|other| (other.0, other.1) == (shards, shard)).count();
        let distinct = rows.iter().map(|row| row.key()).collect::<BTreeSet<_>>().len();
        if shard.is_some() && (times > 1 || distinct < rows.len()) {
            problems.push(format!("{name} is there twice"));
        } else if Some((shards, group)) != usual {
            problems.push(format!("{name} had another trace, load, salt or start than the rest"));
        }
        if let Some(ms) = rows.iter().filter_map(|row| row.start_lag_ms).max().filter(|ms| *ms > ON_TIME_MS) {
            problems.push(format!("{name} started {} late", span(f64::from(ms.max(100)) / 1e3)));
        }
    }
    if let Some((Some(count), _)) = usual.filter(|_| !run.is_own_shard) {
        let present: BTreeSet<_> =
            parts.keys().filter(|part| part.0 == Some(count)).filter_map(|part| part.1).collect();
        let missing = (0..count).filter(|index| !present.contains(index));
        problems.extend(missing.map(|index| format!("{} is missing", name(Some(count), Some(index)))));
        let has_strays = run.rows.iter().any(|row| row.shard.is_none());
        problems.extend(has_strays.then(|| "a run without shards lies among them".into()));
    }
    problems.dedup();
    let more = problems.len().saturating_sub(MAX_NAMED);
    problems.truncate(MAX_NAMED);
    problems.extend((more > 0).then(|| format!("and {more} more")));
    (!problems.is_empty())
        .then(|| Kind::Shards.caveat(Effect::NoVerdict, problems.join(", ")))
        .into_iter()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_doubled_late_or_foreign_shard_is_named() {
        let said = |parts: &[(u16, u32, u32)]| {
            let row = |&(shard, group, late): &(u16, u32, u32)| Row {
                id: shard.into(),
                shard: Some(shard),
                shards: Some(3),
                shard_group: Some(group),
                start_lag_ms: Some(late),
                ..Row::default()
            };
            let run = Table { rows: parts.iter().map(row).collect(), ..Table::default() };
            doubts(&run).pop().map(|caveat| caveat.message).unwrap_or_default()
        };
        assert_eq!(said(&[(0, 7, 0), (1, 7, 0), (2, 7, 0)]), "");
        assert_eq!(said(&[(0, 7, 0), (2, 7, 0)]), "shard 1/3 is missing");
        assert_eq!(said(&[(0, 7, 0), (1, 7, 0), (2, 7, 0), (2, 7, 0)]), "shard 2/3 is there twice");
        assert_eq!(said(&[(0, 7, 0), (1, 7, 0), (2, 7, 0), (2, 8, 0)]), "shard 2/3 is there twice");
        assert_eq!(said(&[(0, 7, 1500), (1, 7, 0), (2, 7, 0)]), "shard 0/3 started 1.5 s late");
        assert!(said(&[(0, 8, 0), (1, 7, 0), (2, 7, 0)]).starts_with("shard 0/3 had another"));
    }
}
