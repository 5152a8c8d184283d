//! The cases that a search may start from, the cheapest first.

use std::collections::{BTreeSet, HashMap};

use super::case::{Case, alone};
use crate::analysis::Metric;
use crate::trace::{Row, Rows};

/// A first token does not depend on the length of its own reply.
const SHORT_REPLY: u32 = 16;
const WINDOWS_US: [i64; 2] = [10_000_000, 60_000_000];
const MOST_REQUESTS: usize = 2000;

fn was_sent(row: &Row) -> bool {
    row.run.planned_input_tokens.is_some() && (row.succeeded() || row.failed())
}

/// For each of the rows at `indexes`, the latest earlier row with the longest of its prefixes. A
/// budget warms the cache outside its runs, so a row that has no such row is its own history.
fn history_of(run: &Rows, indexes: &[usize], key: u64) -> Vec<Row> {
    let hashes_of = |index: usize| alone(&run.get(index), key).shape.prefix_hashes;
    let mut holders: HashMap<u64, Option<usize>> = (indexes.iter())
        .flat_map(|index| hashes_of(*index))
        .map(|hash| (hash, None))
        .collect();
    let mut history = BTreeSet::new();
    let end = indexes.iter().max().map_or(0, |last| last + 1);
    for (index, row) in run
        .range(0..end)
        .enumerate()
        .filter(|(_, row)| was_sent(row))
    {
        let hashes = alone(&row, key).shape.prefix_hashes;
        if indexes.contains(&index) && !hashes.is_empty() {
            let mut later_half = hashes[hashes.len() / 2..].iter().rev();
            history.insert(later_half.find_map(|hash| holders[hash]).unwrap_or(index));
        }
        for hash in hashes {
            holders
                .entry(hash)
                .and_modify(|holder| *holder = Some(index));
        }
    }
    let as_history = |index| {
        let mut row = alone(&run.get(index), key);
        row.served.output_tokens = row.served.output_tokens.min(Some(row.sequences()));
        row
    };
    history.into_iter().map(as_history).collect()
}

/// `run` is the candidate's, and `worst` are the indexes of some rows that lost much, the worst
/// first.
pub fn around(run: &Rows, worst: &[usize], metric: Metric, key: u64) -> Vec<Case> {
    let case_of = |indexes: &[usize]| {
        let mut requests = Vec::from_iter(indexes.iter().map(|index| alone(&run.get(*index), key)));
        requests.sort_by_key(|row| row.arrival);
        Case {
            history: history_of(run, indexes, key),
            requests,
        }
    };
    let without_history = |case: &Case| Case {
        history: Vec::new(),
        ..case.clone()
    };
    let on_their_own = |indexes: &[usize]| {
        case_of(indexes).at_once().with_each(|row| {
            if metric == Metric::Ttft {
                let short = SHORT_REPLY.saturating_mul(row.sequences());
                row.served.output_tokens = row.served.output_tokens.min(Some(short));
            }
        })
    };
    let (one, several) = (on_their_own(&worst[..1]), on_their_own(worst));

    let target = run.get(worst[0]);
    let waited_us = if metric == Metric::Ttft {
        target.served.ttft_us
    } else {
        None
    };
    let until_us = target.arrival.0 + waited_us.or(target.served.e2e_us).unwrap_or(0);
    let open_since = |from_us: i64| {
        let is_open = |row: &Row| {
            let end_us = row.arrival.0 + row.served.e2e_us.unwrap_or(0);
            was_sent(row) && row.arrival.0 <= until_us && end_us >= from_us
        };
        let open = run.iter().enumerate().filter(|(_, row)| is_open(row));
        let indexes = Vec::from_iter(open.map(|(index, _)| index));
        case_of(&indexes[indexes.len().saturating_sub(MOST_REQUESTS)..])
    };
    let neighbours = open_since(target.arrival.0);
    let mut starts = vec![
        without_history(&one),
        one,
        without_history(&several),
        several,
        without_history(&neighbours).at_once(),
        neighbours,
    ];
    starts.extend(WINDOWS_US.map(|us| open_since(target.arrival.0 - us)));
    starts
}

/// Ever more requests of a run at saturation, all at once.
pub fn bursts(run: &Rows, key: u64) -> Vec<Case> {
    let sent = run
        .iter()
        .filter(|row| row.run.planned_input_tokens.is_some());
    let burst = |size| Case {
        history: Vec::new(),
        requests: sent
            .clone()
            .take(size)
            .map(|row| alone(&row, key))
            .collect(),
    };
    [8, 32, 128, 512].map(|size| burst(size).at_once()).into()
}
