//! The slice is the file with the parts that a check within a budget sent. It is a trace that has
//! one part after another. Its manifest says how each was sent, so that a later check can send the
//! same and be compared with the stored runs.

use std::collections::{BTreeMap, HashMap};

use super::workloads::PartWorkloads;
use crate::dispatch::{Entry, Schedule};
use crate::error::{Error, Result};
use crate::replay::Workload;
use crate::trace::{Manifest, Row, SlicePart, SliceRequest, Table, Time};

/// The time between two parts of a slice, and between two requests that warm the cache.
const BETWEEN_PARTS_US: i64 = 5_000_000;
const BETWEEN_WARMING_US: i64 = 100_000;

/// `parts` are of one trace, and there is at least one.
pub fn table(parts: &[PartWorkloads]) -> Table {
    let mut rows: BTreeMap<usize, Row> = BTreeMap::new();
    let mut start_us = 0;
    let mut requests_of = |schedule: &Schedule, spacing_us: i64| {
        let mut requests = Vec::new();
        let mut end_us = start_us;
        for ((entry, demand), number) in schedule.iter().zip(0..) {
            let mut row = schedule.trace.rows.get(entry.row);
            end_us = start_us + entry.scheduled_us + number * spacing_us;
            requests.push(SliceRequest {
                id: row.id,
                copy: row.copy,
                clone: entry.clone,
                at_us: entry.scheduled_us,
                output_tokens: demand.map_or(u32::MAX, |demand| demand.output),
                parent: entry.parent.get(),
                delay_us: entry.delay_us(),
                joined_by: (entry.joined_by.get()).map(|row| schedule.trace.rows.get(row).id),
            });
            row.arrival = Time(end_us);
            let kept = rows.entry(entry.row).or_insert(row);
            let losses = demand.map(|demand| demand.losses).unwrap_or_default();
            kept.losses = kept.losses.and(losses);
        }
        start_us = end_us + BETWEEN_PARTS_US;
        requests
    };
    let of_part = |part: &PartWorkloads| SlicePart {
        cache_warming: (part.cache_warming.as_ref())
            .map(|warming| requests_of(&warming.schedule, BETWEEN_WARMING_US))
            .unwrap_or_default(),
        requests: requests_of(&part.latency.schedule, 0),
    };
    let slice = parts.iter().map(of_part).collect();
    let mut rows = Vec::from_iter(rows.into_values());
    rows.sort_by_key(|row| row.arrival);
    let source = &parts[0].latency.schedule.trace.manifest;
    Table {
        rows: rows.into_iter().collect(),
        manifest: Manifest {
            key_fingerprint: source.key_fingerprint.clone(),
            slice,
            ..Manifest::made_by("check")
        },
        ..Table::default()
    }
}

/// The parts of a workload whose trace is a slice. Any other workload is its own only part.
pub fn parts_of(workload: &Workload) -> Result<Vec<PartWorkloads>> {
    let trace = &workload.schedule.trace;
    if trace.manifest.slice.is_empty() {
        return Ok(vec![PartWorkloads {
            cache_warming: None,
            latency: workload.clone(),
        }]);
    }
    let rows: HashMap<(u64, u32), usize> = (workload.schedule.entries.iter())
        .map(|entry| (trace.rows.get(entry.row).key(), entry.row))
        .collect();
    let entry_of = |(index, request): (usize, &SliceRequest)| {
        let mut entry = Entry::alone(*rows.get(&(request.id, request.copy))?, request.clone);
        entry.scheduled_us = request.at_us;
        entry.parent = request.parent.filter(|parent| *parent < index).into();
        entry.set_delay(request.delay_us);
        let joined_by = (request.joined_by).and_then(|id| rows.get(&(id, request.copy)));
        entry.joined_by = joined_by.copied().into();
        Some(entry)
    };
    let entries_of = |requests: &[SliceRequest]| {
        let entries: Option<Vec<Entry>> = requests.iter().enumerate().map(entry_of).collect();
        entries.ok_or_else(|| {
            Error::input(format!(
                "{}: a slice is sent whole, and some of its requests are left out. Check it \
                 without \
                 --where and without limits",
                trace.origin
            ))
        })
    };
    let of_part = |part: &SlicePart| {
        let caps: HashMap<u64, u32> = (part.requests.iter())
            .map(|request| (request.id, request.output_tokens))
            .collect();
        let mut schedule = workload.schedule.clone();
        schedule.set_entries(&entries_of(&part.requests)?);
        schedule.change_demands(|row, demand| {
            Ok(demand.with_output_of_at_most(caps.get(&row.id).copied().unwrap_or(u32::MAX)))
        });
        Ok(PartWorkloads::new(
            workload,
            schedule,
            &entries_of(&part.cache_warming)?,
        ))
    };
    trace.manifest.slice.iter().map(of_part).collect()
}
