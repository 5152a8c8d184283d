//! What a trace and the flags decide before a server is known: which rows are sent when, and what
//! each asks for.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use fixedbitset::FixedBitSet;

use super::demand::{Demand, StoredDemand};
use super::entries;
use super::entry::{Entry, Request};
use super::load::{Load, Pace};
use crate::error::{Error, Result};
use crate::progress;
use crate::spill::{OptionalIndex, SpillMap, SpillVec};
use crate::trace::sessions::{self, Link};
use crate::trace::share::Work;
use crate::trace::{
    EndedBy, Loss, Manifest, Outcome, REPLAY_VERSION, Reason, ReplayRecord, Row, RunInfo, Shape,
    Table, Time, held_state, key_in_copy,
};
use crate::units::micros;

/// What a run sends, and when. A schedule is cheap to clone.
#[derive(Clone)]
pub struct Schedule {
    pub trace: Arc<Table>,
    pub load: Load,
    /// If there are several shards, only the entries of this one.
    pub entries: Arc<SpillVec<Entry>>,
    /// Whether the trace, the limit or the duration ends the entries.
    pub ends_by: EndedBy,
    /// Each row's link to its session.
    pub links: Arc<SpillVec<Link>>,
    /// Whether the trace has conversations or agents, and the run follows them.
    pub has_sessions: bool,
    /// Each row's demand, whichever shard sends it.
    demands: Arc<SpillVec<StoredDemand>>,
    /// If the schedule has only some rows of a trace, the index that each row had in that trace.
    earlier_indexes: Arc<[usize]>,
}

impl Schedule {
    pub fn new(mut trace: Arc<Table>, load: Load) -> Result<Self> {
        if trace.manifest.arrivals_unknown && matches!(load.pace, Pace::Speed(_)) {
            return Err(Error::input(format!(
                "{}: it does not say when its requests were sent. Give a pace with --rate or \
                 --concurrency",
                trace.origin
            )));
        }
        let _busy = progress::spinner("scheduling");
        let links = sessions::link(&trace.rows);
        if trace.rows.contents().has_server_state {
            trace = Arc::new(trace.with_rows(held_state::spell_out(&trace.rows, &links)));
        }
        let has_sessions = trace.rows.contents().has_signs_of_sessions
            || links.iter().any(|link| link.continues_a_session());
        let (mut entries, ends_by) = entries::entries(&trace.rows, &links, &load)?;
        let mut is_used = FixedBitSet::with_capacity(trace.rows.len());
        is_used.extend(entries.iter().map(|entry| entry.row));
        let mut rows = trace.rows.cursor();
        let demand = |index| {
            if is_used[index] {
                StoredDemand::of(Demand::of(&rows.get(index)))
            } else {
                StoredDemand::default()
            }
        };
        let demands: SpillVec<StoredDemand> = (0..trace.rows.len()).map(demand).collect();
        if !demands.iter().any(StoredDemand::is_sent) {
            return Err(Error::input(format!(
                "{}: every request failed when it was recorded, or has no token counts, so there \
                 is nothing to replay",
                trace.origin
            )));
        }
        if let Some(shard) = load.shard {
            let mut demands = demands.cursor();
            let selected = shard.select(&entries, &links, |entry| demands.get(entry.row).is_sent());
            let has_slots = load
                .concurrency()
                .is_none_or(|slots| slots >= shard.count.into());
            entries = match selected {
                Some(selected) if has_slots => selected,
                _ => {
                    return Err(Error::input(
                        "there are too few sessions, or slots, for every shard to have one. Use \
                         fewer shards",
                    ));
                }
            };
        }
        let entries = Arc::new(with_children(entries.drain(), &demands));
        Ok(Self {
            trace,
            load,
            entries,
            ends_by,
            links: Arc::new(links),
            has_sessions,
            demands: Arc::new(demands),
            earlier_indexes: Arc::default(),
        })
    }

    /// A closed loop keeps the trace's order; an open one goes by the clock.
    pub fn sending_order(&self, request: &Request) -> (i64, usize) {
        (
            if self.load.concurrency().is_some() {
                0
            } else {
                request.due_us
            },
            request.index,
        )
    }

    /// The rows that any shard sends, each with its index.
    pub fn sendable(&self) -> impl Iterator<Item = (usize, Row, Demand)> {
        let mut rows = self.trace.rows.cursor();
        let sent = self
            .demands
            .iter()
            .enumerate()
            .filter_map(|(index, demand)| Some((index, demand.get()?.ok()?)));
        sent.map(move |(index, demand)| (index, rows.get(index), demand))
    }

    /// Lets the caller change the demand of each row that is sent, or skip the row.
    pub fn change_demands(
        &mut self,
        mut change: impl FnMut(&Row, Demand) -> Result<Demand, Reason>,
    ) {
        let mut rows = self.trace.rows.cursor();
        let changed = |(index, stored): (usize, StoredDemand)| match stored.get() {
            Some(Ok(demand)) => StoredDemand::of(change(&rows.get(index), demand)),
            _ => stored,
        };
        self.demands = Arc::new(self.demands.iter().enumerate().map(changed).collect());
        self.entries = Arc::new(with_children(self.entries.iter(), &self.demands));
    }

    pub fn demand(&self, entry: &Entry) -> Result<Demand, Reason> {
        self.demands
            .get(entry.row)
            .get()
            .expect("every entry's row has a demand")
    }

    /// The same as `demand`, but faster for entries that come about in order.
    pub fn demands_in_order(&self) -> impl FnMut(&Entry) -> Result<Demand, Reason> + Clone {
        let mut demands = self.demands.cursor();
        move |entry| (demands.get(entry.row).get()).expect("every entry's row has a demand")
    }

    /// Every entry, with what it asks for or why it is skipped.
    pub fn iter(&self) -> impl Iterator<Item = (Entry, Result<Demand, Reason>)> + Clone {
        let mut demand_of = self.demands_in_order();
        self.entries
            .iter()
            .map(move |entry| (entry, demand_of(&entry)))
    }

    /// The entries that will be sent.
    pub fn planned(&self) -> impl Iterator<Item = (Entry, Demand)> + Clone {
        self.iter()
            .filter_map(|(entry, demand)| Some((entry, demand.ok()?)))
    }

    /// The first few requests, to be sent a few at a time before anything is measured.
    pub fn first_few(&self, requests: usize) -> Self {
        let at_once = |(entry, _): (Entry, Demand)| Entry::alone(entry.row, entry.clone);
        let entries: Vec<Entry> = self.planned().take(requests).map(at_once).collect();
        let rows = entries.iter().map(|entry| entry.row + 1).max().unwrap_or(0);
        Self {
            load: Load {
                pace: Pace::Concurrency(4),
                ..Load::default()
            },
            entries: Arc::new(entries.into_iter().collect()),
            demands: Arc::new(self.demands.range(0..rows).collect()),
            ..self.clone()
        }
    }

    /// A schedule of only the rows that some entries send, so that a large trace can be let go. The
    /// entries get the rows' new numbers, and the schedule has no entries yet.
    pub fn with_only_rows_of(&self, mut lists: Vec<&mut Vec<Entry>>) -> Self {
        let kept: BTreeSet<usize> = lists
            .iter()
            .flat_map(|list| list.iter().map(|entry| entry.row))
            .collect();
        let kept = Vec::from_iter(kept);
        let renumbered = |row: OptionalIndex| {
            OptionalIndex::from(row.get().and_then(|row| kept.binary_search(&row).ok()))
        };
        for entry in lists.iter_mut().flat_map(|list| list.iter_mut()) {
            entry.row = kept.partition_point(|row| *row < entry.row);
            entry.joined_by = renumbered(entry.joined_by);
        }
        let link = |row: &usize| {
            let mut link = self.links.get(*row);
            link.parent = renumbered(link.parent);
            link.joined_by = renumbered(link.joined_by);
            link
        };
        let mut rows = self.trace.rows.cursor();
        Self {
            trace: Arc::new(
                self.trace
                    .with_rows(kept.iter().map(|row| rows.get(*row)).collect()),
            ),
            entries: Arc::default(),
            earlier_indexes: kept.as_slice().into(),
            links: Arc::new(kept.iter().map(link).collect()),
            demands: Arc::new(kept.iter().map(|row| self.demands.get(*row)).collect()),
            ..self.clone()
        }
    }

    pub fn index_in_whole_trace(&self, row: usize) -> usize {
        self.earlier_indexes.get(row).copied().unwrap_or(row)
    }

    pub fn set_entries(&mut self, entries: &[Entry]) {
        self.entries = Arc::new(with_children(entries.iter().copied(), &self.demands));
    }

    /// A schedule that plans only for `rows`. No entry may refer to any other row.
    pub fn sending_only(&self, rows: &BTreeSet<usize>) -> Self {
        let demand = |(row, demand)| {
            if rows.contains(&row) {
                demand
            } else {
                StoredDemand::default()
            }
        };
        Self {
            demands: Arc::new(self.demands.iter().enumerate().map(demand).collect()),
            ..self.clone()
        }
    }

    /// The range of the trace's rows that is measured, and the work that is sent for them as a
    /// share of their recorded work. With clones the share can be above one.
    pub fn coverage(&self) -> Option<(Range<usize>, f64)> {
        let warmup_us = micros(self.load.warmup);
        let measured = self
            .iter()
            .filter(|(entry, _)| entry.scheduled_us >= warmup_us);
        let rows = measured.clone().map(|(entry, _)| entry.row);
        // Without a cut, the range extends to the trace's ends, since the sessions there may be
        // missing only because the load is a fraction.
        let first = if warmup_us == 0 {
            0
        } else {
            rows.clone().min()?
        };
        let end = if self.ends_by == EndedBy::Trace {
            self.trace.rows.len()
        } else {
            rows.max()? + 1
        };
        let work = |demand: Demand| Work::of_request(demand.input, demand.output);
        let sent: Work = measured
            .filter_map(|(_, demand)| demand.ok())
            .map(work)
            .sum();
        let whole: Work = self
            .trace
            .rows
            .range(first..end)
            .filter_map(|row| Demand::of(&row).ok())
            .map(work)
            .sum();
        Some((first..end, sent.share_of(whole)))
    }

    /// The run's row for an entry, with the shape of the trace's `row` and no measurement yet.
    pub fn blank_row(&self, entry: &Entry, row: Row, demand: Option<Demand>) -> Row {
        // A run that is replayed again has copies already; new clones are numbered after them.
        let copies = self.trace.rows.contents().highest_copy.saturating_add(1);
        let link = self.has_sessions.then(|| self.links.get(entry.row));
        let mut losses = row
            .losses_when_sent()
            .and(demand.map(|demand| demand.losses).unwrap_or_default());
        losses.add_if(
            row.sample_share.is_some() && self.load.allows_for_sample,
            Loss::ScaledUp,
        );
        if !matches!(self.load.pace, Pace::Speed(_)) && !self.load.allows_for_sample {
            // A coarse clock matters less here: the trace's times are replaced, and no fleet is
            // sized by them.
            losses = losses
                .iter()
                .map(|loss| {
                    if loss == Loss::CoarseTime {
                        Loss::SpreadTime
                    } else {
                        loss
                    }
                })
                .collect();
        }
        let planned_steps = demand
            .zip(
                self.trace
                    .rows
                    .contents()
                    .recorded_tokens_per_step()
                    .and(row.recorded_tokens_per_step()),
            )
            .map(|(demand, per_step)| {
                (f64::from(demand.output) / per_step).round().max(1.0) as u32
            });
        let shape = Shape {
            delay_us: entry.delay_us(),
            task_start_id: link
                .filter(|link| !link.starts_task())
                .map(|link| link.task_start_id),
            application_hash: row.shape.application(),
            ..row.shape
        };
        let run = RunInfo {
            planned_input_tokens: demand.map(|demand| demand.input),
            planned_output_tokens: demand.map(|demand| demand.output),
            planned_steps,
            concurrency: self.load.concurrency(),
            replay_version: Some(REPLAY_VERSION),
            session_turn: link.map(|link| link.turn),
            task_requests: link
                .filter(Link::starts_task)
                .map(|link| link.task_requests),
            ..RunInfo::default()
        };
        Row {
            copy: row.copy.wrapping_add(entry.clone.wrapping_mul(copies)),
            shape,
            served: Default::default(),
            run,
            losses,
            sample_share: row
                .sample_share
                .and_then(|share| self.load.remaining_share(share)),
            ..row
        }
    }

    /// Gives a run's row its times, once it is known when it is due.
    pub fn set_due(&self, row: &mut Row, entry: &Entry, start: Time, due_us: i64) {
        let scheduled_us = if self.load.concurrency().is_some() {
            due_us
        } else {
            entry.scheduled_us
        };
        row.arrival = Time(start.0 + due_us);
        row.run.wait_us = Some(due_us - scheduled_us);
        row.run.warmup = scheduled_us < micros(self.load.warmup);
    }

    /// Marks a run's row as not sent.
    pub fn skip(&self, row: &mut Row, entry: &Entry, start: Time, reason: Reason) {
        self.set_due(row, entry, start, entry.scheduled_us);
        row.served.outcome = Some(Outcome::Skipped);
        row.run.reason = Some(reason);
        row.run.expected_cached_tokens = None;
    }

    /// The manifest of a run, with all that it inherits from the trace.
    pub fn manifest(&self, record: ReplayRecord) -> Manifest {
        let source = &self.trace.manifest;
        let record = ReplayRecord {
            trace: self.trace.origin.clone(),
            trace_checksum: self.trace.checksum.clone(),
            ..record
        };
        Manifest {
            replay: Some(record),
            key_fingerprint: source.key_fingerprint.clone(),
            sample: source
                .sample
                .and_then(|share| self.load.remaining_share(share)),
            mixed_samples: source.mixed_samples,
            ..Manifest::made_by("replay")
        }
    }
}

/// Chains each entry that is sent to its parent. A turn whose parent is not sent waits for the turn
/// before that.
fn with_children(
    entries: impl Iterator<Item = Entry>,
    demands: &SpillVec<StoredDemand>,
) -> SpillVec<Entry> {
    let mut demands = demands.cursor();
    let mut chained: SpillVec<Entry> = SpillVec::default();
    // For each follow-up, the number of its sub-agents that are sent.
    let mut joins: SpillMap<u16> = SpillMap::default();
    for mut entry in entries {
        entry.last_child = OptionalIndex::default();
        entry.earlier_sibling = OptionalIndex::default();
        let parent = entry.parent.get().map(|parent| chained.get(parent));
        if let Some(skipped) = parent.filter(|parent| !demands.get(parent.row).is_sent()) {
            entry.parent = skipped.parent;
            let through_skipped_us = entry.scheduled_us - skipped.scheduled_us;
            entry.set_delay(
                skipped
                    .delay_us()
                    .map(|delay_us| delay_us + through_skipped_us),
            );
        }
        entry.joins = joins
            .get(key_in_copy(entry.row as u64, entry.clone))
            .unwrap_or(0);
        if let Some(row) = entry.joined_by.get()
            && demands.get(entry.row).is_sent()
        {
            let key = key_in_copy(row as u64, entry.clone);
            joins.insert(key, joins.get(key).unwrap_or(0).saturating_add(1));
        }
        if let Some(index) = entry.parent.get()
            && demands.get(entry.row).is_sent()
        {
            let mut parent = chained.get(index);
            entry.earlier_sibling =
                std::mem::replace(&mut parent.last_child, Some(chained.len()).into());
            chained.set(index, parent);
        }
        chained.push(entry);
    }
    chained
}
