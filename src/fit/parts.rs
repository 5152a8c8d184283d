//! Picks the parts of a long recording that a fit learns most from.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::trace::{Name, Row, Table};

/// The work of replaying a request, in steps of the engine.
const STEPS_FOR_A_REQUEST: f64 = 12.0;
/// A part has at least this many requests, however many steps they take.
const FEWEST_REQUESTS: usize = 60;
/// At most this many parts are picked. Each also needs requests before and after it, as load.
const PARTS: f64 = 5.0;

/// Estimates the steps that a replica took for its requests, which come in order of arrival.
#[derive(Clone, Copy, Default)]
pub struct StepCounter {
    busy_until_us: Option<i64>,
}

impl StepCounter {
    pub fn add(&mut self, row: &Row) -> f64 {
        let took_us = row.served.e2e_us.unwrap_or(0).max(1);
        let end_us = row.arrival.0 + took_us;
        let busy_until_us = self.busy_until_us.unwrap_or(row.arrival.0);
        let alone_us = (end_us - busy_until_us).clamp(0, took_us);
        self.busy_until_us = Some(busy_until_us.max(end_us));
        let tokens = row.served.output_tokens.unwrap_or(0) / row.served_sequences();
        f64::from(tokens) * alone_us as f64 / took_us as f64 + STEPS_FOR_A_REQUEST
    }
}

/// Some requests of one replica that follow each other.
#[derive(Clone, Default)]
pub struct Part {
    pub replica: Option<Name>,
    /// The table's rows that its own are among.
    pub rows: Range<usize>,
    /// The first row of the replica's part before this one.
    pub earlier_row: usize,
    pub arrivals_us: Range<i64>,
    requests: usize,
    steps: f64,
    open_us: f64,
    longest_prompt: u32,
}

impl Part {
    fn mean_open(&self) -> f64 {
        self.open_us / (self.arrivals_us.end - self.arrivals_us.start).max(1) as f64
    }

    pub fn mean_request_us(&self) -> i64 {
        (self.open_us / self.requests as f64) as i64
    }
}

fn cut(table: &Table, part_steps: f64) -> Vec<Part> {
    let mut parts: Vec<Part> = Vec::new();
    let mut replicas: BTreeMap<Option<Name>, (StepCounter, usize)> = BTreeMap::new();
    for (index, row) in table.rows.iter().enumerate() {
        let Some(e2e_us) = row.served.e2e_us.filter(|_| !row.failed()) else {
            continue;
        };
        let (counter, latest) = replicas
            .entry(row.served.replica.clone())
            .or_insert((StepCounter::default(), usize::MAX));
        let before = parts.get(*latest);
        if before.is_none_or(|part| part.steps > part_steps && part.requests >= FEWEST_REQUESTS) {
            let part = Part {
                replica: row.served.replica.clone(),
                rows: index..index,
                earlier_row: before.map_or(index, |part| part.rows.start),
                arrivals_us: row.arrival.0..row.arrival.0,
                ..Part::default()
            };
            *latest = parts.len();
            parts.push(part);
        }
        let part = &mut parts[*latest];
        (part.rows.end, part.arrivals_us.end) = (index + 1, row.arrival.0 + 1);
        part.requests += 1;
        part.steps += counter.add(&row);
        part.open_us += e2e_us as f64;
        part.longest_prompt = part
            .longest_prompt
            .max(row.served.input_tokens.unwrap_or(0));
    }
    parts
}

/// The busiest parts, the quietest, a usual one, and the one with the longest prompt. `None` if the
/// table is of one replica, and can be replayed whole in about `most_steps` steps.
pub fn pick(table: &Table, most_steps: f64) -> Option<Vec<Part>> {
    let mut parts = cut(table, most_steps / PARTS);
    let is_of_one = parts.iter().all(|part| part.replica == parts[0].replica);
    if is_of_one && parts.iter().map(|part| part.steps).sum::<f64>() <= most_steps {
        return None;
    }
    let longest = parts.iter().max_by_key(|part| part.longest_prompt)?.clone();
    // The last few requests of a replica say little of its load.
    if parts.iter().any(|part| part.requests >= FEWEST_REQUESTS) {
        parts.retain(|part| part.requests >= FEWEST_REQUESTS);
    }
    parts.sort_by(|a, b| b.mean_open().total_cmp(&a.mean_open()));
    let last = parts.len() - 1;
    let mut picked = Vec::from([0, last / 8, last / 2, last].map(|rank| parts[rank].clone()));
    if picked
        .iter()
        .all(|part| 2 * part.longest_prompt < longest.longest_prompt)
    {
        picked.push(longest);
    }
    picked.sort_by_key(|part| part.rows.start);
    picked.dedup_by_key(|part| part.rows.start);
    Some(picked)
}
