//! Gives a request that has no token counts, or that was refused, the lengths of a served request
//! like it. It was demand all the same.

use std::collections::{HashMap, HashSet};

use crate::dispatch::Demand;
use crate::seed;
use crate::trace::{Loss, Measurement, Name, Outcome, Reason, Row, Rows, classes};

/// Fewer served requests than this say too little about lengths, unless even fewer requests lack
/// their lengths.
const FEWEST_DONORS: usize = 20;
const MOST_DONORS: usize = 1024;
/// A prompt that is sent again this soon is the same demand. A later request of the same session
/// need not be.
const RETRIED_WITHIN_US: i64 = 60_000_000;

#[derive(Clone, Copy, PartialEq)]
enum Lack {
    Counts,
    /// The server turned the request away, or failed, before any output.
    Refused,
}

fn has_zero_output(row: &Row) -> bool {
    let is_served = row
        .served
        .outcome
        .is_none_or(|outcome| outcome == Outcome::Ok);
    is_served && row.shape.api.generates() && row.served.output_tokens == Some(0) && !is_of_run(row)
}

pub fn may_lack_lengths(row: &Row) -> bool {
    lack_of(row).is_some() || row.served.input_tokens == Some(0) || has_zero_output(row)
}

/// No prompt is empty, so a table that says so has written zero for a count that it lacks.
fn without_zero_counts(mut row: Row) -> Row {
    if row.served.input_tokens == Some(0) && !is_of_run(&row) {
        let is_automatic = *row.class == classes::automatic(&row);
        row.served.input_tokens = None;
        row.served.output_tokens = row.served.output_tokens.filter(|tokens| *tokens > 0);
        if is_automatic {
            row.class = classes::automatic(&row).into();
        }
    }
    row
}

fn lack_of(row: &Row) -> Option<Lack> {
    // A request that is malformed, or has no right to be served, would be no load on any server.
    let is_clients_fault = row
        .served
        .status
        .is_some_and(|status| (400..500).contains(&status) && ![408, 429].contains(&status));
    match Demand::of(row) {
        _ if is_of_run(row) => None,
        Err(Reason::SourceFailed) if row.failed() && !is_clients_fault => Some(Lack::Refused),
        Err(Reason::NoTokenCounts) => Some(Lack::Counts),
        _ => None,
    }
}

/// Requests that are alike.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Group {
    Class(Name, Option<Name>),
    KindOfModel(&'static str, Option<Name>),
    CaveatKind(&'static str),
}

/// The groups that a row belongs to, the closest first.
fn groups_of(row: &Row) -> [Group; 3] {
    let kind = classes::kind(row);
    let model = &row.shape.model;
    [
        Group::Class(row.class.clone(), model.clone()),
        Group::KindOfModel(kind, model.clone()),
        Group::CaveatKind(kind),
    ]
}

struct Donor {
    class: Name,
    model: Option<Name>,
    stream: bool,
    input_tokens: u32,
    output_tokens: u32,
    cached_tokens: Option<u32>,
    has_estimated_counts: bool,
}

#[derive(Default)]
struct Members {
    /// An even sample of the group's served requests.
    donors: Vec<Donor>,
    served: u64,
    lacking: usize,
}

impl Members {
    fn pick(&self, index: usize) -> &Donor {
        &self.donors[(seed::mix(1, index as u64) % self.donors.len() as u64) as usize]
    }
}

#[derive(Default)]
pub struct Donors {
    groups: HashMap<Group, Members>,
    served: usize,
    /// The indexes of refused requests that their clients sent again.
    retried: HashSet<usize>,
}

impl Donors {
    pub fn of(rows: &Rows) -> Self {
        let mut donors = Self::default();
        let mut refused: HashMap<u64, (usize, i64)> = HashMap::new();
        for (index, row) in rows.iter().map(without_zero_counts).enumerate() {
            let lack = lack_of(&row);
            if let Some(key) = row.shape.prefix_hashes.last().copied() {
                let earlier = refused
                    .remove(&key)
                    .filter(|(_, time_us)| row.arrival.0 - time_us < RETRIED_WITHIN_US);
                donors.retried.extend(earlier.map(|(index, _)| index));
                if lack == Some(Lack::Refused) {
                    refused.insert(key, (index, row.arrival.0));
                }
            }
            if lack.is_some() {
                for group in groups_of(&row) {
                    donors.groups.entry(group).or_default().lacking += 1;
                }
            } else if row
                .served
                .outcome
                .is_none_or(|outcome| outcome == Outcome::Ok)
                && !has_zero_output(&row)
            {
                donors.add(&row);
            }
        }
        donors
    }

    fn add(&mut self, row: &Row) {
        let Ok(demand) = Demand::of(row) else { return };
        self.served += 1;
        for group in groups_of(row) {
            let members = self.groups.entry(group).or_default();
            members.served += 1;
            let donor = Donor {
                class: row.class.clone(),
                model: row.shape.model.clone(),
                stream: row.shape.stream,
                input_tokens: demand.input,
                output_tokens: demand.output,
                cached_tokens: row.possible_cached_tokens(),
                has_estimated_counts: row.has_estimated_counts(),
            };
            // This is reservoir sampling, with a draw that follows from the count.
            if members.donors.len() < MOST_DONORS {
                members.donors.push(donor);
            } else if let Some(slot) = members
                .donors
                .get_mut((seed::mix(0, members.served) % members.served) as usize)
            {
                *slot = donor;
            }
        }
    }

    fn donor_for(&self, index: usize, row: &Row) -> Option<&Donor> {
        let has_enough =
            |members: &&Members| members.donors.len() >= FEWEST_DONORS.min(members.lacking).max(1);
        let members = groups_of(row)
            .iter()
            .filter_map(|group| self.groups.get(group))
            .find(has_enough)?;
        (self.served >= FEWEST_DONORS).then(|| members.pick(index))
    }

    /// An empty reply is taken for a missing count only in a class whose other replies are not
    /// empty.
    fn complete_zero_output(&self, index: usize, mut row: Row) -> Row {
        let [class, ..] = groups_of(&row);
        if let Some(members) = self
            .groups
            .get(&class)
            .filter(|members| members.donors.len() >= FEWEST_DONORS)
        {
            row.served.output_tokens = Some(members.pick(index).output_tokens);
            row.losses.add(Loss::FilledLengths);
        }
        row
    }

    /// Fills in the lengths that a row lacks. `index` is the row's index in the trace.
    pub fn complete(&self, index: usize, row: Row) -> Row {
        let mut row = without_zero_counts(row);
        if has_zero_output(&row) && row.served.input_tokens.is_some() {
            return self.complete_zero_output(index, row);
        }
        let Some(lack) = lack_of(&row) else {
            return row;
        };
        if self.retried.contains(&index) {
            return row;
        }
        let Some(donor) = self.donor_for(index, &row) else {
            row.losses.add(if lack == Lack::Refused {
                Loss::RefusedUnsent
            } else {
                Loss::NoCounts
            });
            return row;
        };
        if row.served.input_tokens.is_none() {
            if *row.class == classes::automatic(&row) {
                row.class = donor.class.clone();
            }
            row.served.input_tokens = Some(donor.input_tokens);
            row.served.cached_tokens = donor.cached_tokens;
        }
        row.shape.model = row.shape.model.or_else(|| donor.model.clone());
        row.losses
            .add_if(donor.has_estimated_counts, Loss::EstimatedCounts);
        if lack == Lack::Refused {
            // A log cannot tell whether a request without a reply would have streamed.
            row.shape.stream |= donor.stream && row.shape.parts.is_empty();
            let Measurement {
                input_tokens,
                cached_tokens,
                ..
            } = row.served;
            row.served = Measurement {
                input_tokens,
                cached_tokens,
                ..Measurement::default()
            };
            row.losses.add(Loss::Refused);
        } else {
            row.losses.add(Loss::FilledLengths);
        }
        if row.served.outcome != Some(Outcome::Cancelled) {
            row.served.output_tokens.get_or_insert(donor.output_tokens);
        }
        row
    }
}

/// A run holds what was sent, and so needs nothing filled in when it is replayed again.
pub(super) fn is_of_run(row: &Row) -> bool {
    row.run.replay_version.is_some()
        || row.run.planned_input_tokens.is_some()
        || row.run.reason.is_some()
}
