//! Everything about a run that is settled before its first request: the schedule, what each row asks
//! for, and the length of every shared block. No I/O happens here.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::demand::{Demand, Overflow};
use super::layout::Layout;
use super::lengths::Lengths;
use super::schedule::{self, Entry, Load, Pace};
use super::template::Template;
use super::texts::OwnPrompts;
use crate::error::{Error, Result};
use crate::trace::sessions::{self, Link};
use crate::trace::{Api, Name, Part, Reason, Row, Table};
use crate::units;

/// What a trace and the flags decide, before a server is known.
#[derive(Clone)]
pub struct Workload {
    pub trace: Arc<Table>,
    pub load: Load,
    /// Reissues generating requests in this API.
    pub api: Option<Api>,
    /// Sent in place of made-up words, in every generating request.
    pub own_prompts: Option<Arc<OwnPrompts>>,
    /// Of this shard, if there are several.
    pub entries: Vec<Entry>,
    /// What the schedule ends with: `trace`, `limit` or `duration`.
    pub ends_by: &'static str,
    /// For each row; `None` for one that no entry of any shard uses.
    pub demands: Vec<Option<Result<Demand, Reason>>>,
    /// What was done about requests that overflow a context, if there were any.
    pub overflow_applied: Option<Overflow>,
    links: Vec<Link>,
}

/// Rows with the same key are sent with the same template.
pub type TemplateKey = (Option<Name>, Api);

impl Workload {
    pub fn new(trace: Arc<Table>, load: Load, api: Option<Api>) -> Result<Self> {
        let links = sessions::link(&trace.rows);
        let entries = schedule::schedule(&trace.rows, &links, &load)?;
        let mut demands = vec![None; trace.rows.len()];
        for entry in &entries {
            demands[entry.row] = Some(Demand::of(&trace.rows[entry.row]));
        }
        let whole = schedule::size(&links, load.factor);
        let ends_by = match load.limit {
            _ if entries.len() == whole => "trace",
            Some(limit) if entries.len() == limit => "limit",
            _ => "duration",
        };
        let mut workload = Self {
            trace,
            load,
            api,
            own_prompts: None,
            entries,
            ends_by,
            demands,
            overflow_applied: None,
            links,
        };
        if workload.sendable().next().is_none() {
            return Err(Error::input(format!(
                "{}: every request failed when it was recorded, or has no token counts, so there is nothing to replay",
                workload.trace.origin
            )));
        }
        if let Some(shard) = workload.load.shard {
            let own =
                shard.select(&workload.entries, &workload.links, |entry| workload.demand(entry).is_ok());
            let has_slots = workload.load.concurrency().is_none_or(|slots| slots >= shard.count.into());
            workload.entries = own.filter(|_| has_slots).ok_or_else(|| {
                Error::input(
                    "there are too few sessions, or slots, for every shard to have one. Use fewer shards",
                )
            })?;
        }
        Ok(workload)
    }

    pub fn sendable(&self) -> impl Iterator<Item = (usize, &Row, Demand)> {
        self.trace
            .rows
            .iter()
            .zip(&self.demands)
            .enumerate()
            .filter_map(|(index, (row, demand))| Some((index, row, (*demand)?.ok()?)))
    }

    pub fn demand(&self, entry: &Entry) -> Result<Demand, Reason> {
        self.demands[entry.row].expect("every entry's row has a demand")
    }

    pub fn session(&self, entry: &Entry) -> u64 {
        self.links[entry.row].session
    }

    pub fn template_key(&self, row: &Row) -> TemplateKey {
        (row.model.clone(), self.api.filter(|_| row.api.generates()).unwrap_or(row.api))
    }

    /// The first few requests, to be sent a few at a time before anything is measured.
    pub fn first_few(&self, requests: usize) -> Self {
        let sendable = self.entries.iter().filter(|entry| self.demand(entry).is_ok());
        let entries =
            sendable.take(requests).map(|entry| Entry { scheduled_us: 0, parent: None, ..*entry }).collect();
        Self { entries, load: Load { pace: Pace::Concurrency(4), ..Load::default() }, ..self.clone() }
    }

    /// The requests that will be sent, each with its time.
    pub fn planned(&self) -> impl Iterator<Item = (i64, Demand)> + Clone {
        self.entries.iter().filter_map(|entry| Some((entry.scheduled_us, self.demand(entry).ok()?)))
    }

    pub fn own_prompts_for(&self, row: &Row) -> Option<&OwnPrompts> {
        self.own_prompts.as_deref().filter(|_| row.api.generates())
    }

    /// Deals with the requests that a server's context cannot hold.
    pub fn fit_context(&mut self, templates: &Templates, choice: Overflow, server: &str) -> Result<()> {
        let context_of = |row: &Row| templates[&self.template_key(row)].context;
        let over: Vec<_> = self
            .sendable()
            .filter_map(|(index, row, demand)| {
                Some((index, demand, context_of(row).filter(|context| demand.overflows(row, *context))?))
            })
            .collect();
        let sendable = self.sendable().count();
        if let Some((_, _, context)) = over
            .first()
            .filter(|_| choice == Overflow::Stop || choice == Overflow::Skip && over.len() == sendable)
        {
            let needs =
                over.iter().map(|(index, demand, _)| demand.sequence_tokens(&self.trace.rows[*index]));
            return Err(Error::input(format!(
                "{} of {} do not fit the context of {server} ({} tokens); the longest needs {}. No load was sent. Raise the server's context, or choose --on-overflow skip or clamp",
                units::count(over.len()),
                units::counted(sendable, "request"),
                units::count(*context),
                units::count(needs.map(|(prompt, reply)| prompt + reply).max().unwrap_or(0)),
            )));
        }
        for (index, mut demand, context) in over {
            self.overflow_applied = Some(choice);
            demand.clamp(&self.trace.rows[index], context);
            self.demands[index] =
                Some(if choice == Overflow::Clamp { Ok(demand) } else { Err(Reason::OverContext) });
        }
        Ok(())
    }
}

pub type Templates = HashMap<TemplateKey, Arc<Template>>;

pub struct Plan {
    pub workload: Workload,
    pub templates: Templates,
    pub lengths: Lengths,
    /// For each entry that has any, the entries that wait for it.
    pub children: HashMap<usize, Vec<usize>>,
    /// For each row whose reply a follow-up holds, the tokens that it has there.
    pub carried_tokens: HashMap<usize, u32>,
    /// A run that is replayed again has copies already; new clones are numbered after them.
    copies_in_trace: u32,
}

impl Plan {
    pub fn new(mut workload: Workload, templates: Templates) -> Self {
        let mut children: HashMap<usize, Vec<usize>> = HashMap::new();
        for index in 0..workload.entries.len() {
            // A turn whose parent is not sent waits for the turn before that.
            let parent = workload.entries[index].parent.and_then(|parent| {
                let entry = &workload.entries[parent];
                if workload.demand(entry).is_ok() { Some(parent) } else { entry.parent }
            });
            workload.entries[index].parent = parent;
            if let Some(parent) = parent.filter(|_| workload.demand(&workload.entries[index]).is_ok()) {
                children.entry(parent).or_default().push(index);
            }
        }
        let layout_of = |row| Layout::of(row, &templates[&workload.template_key(row)]);
        let mut lengths = Lengths::default();
        for (index, row, demand) in workload.sendable().filter(|(_, row, _)| !row.prefix_hashes.is_empty()) {
            lengths.add(row, &layout_of(row), demand.input, workload.links[index].session);
        }
        let mut carried_tokens = HashMap::new();
        for (index, row, demand) in workload.sendable().filter(|(_, row, _)| !row.prefix_hashes.is_empty()) {
            let Some((parent, hash)) = workload.links[index]
                .parent
                .and_then(|parent| Some((parent, workload.trace.rows[parent].reply_hash?)))
            else {
                continue;
            };
            let layout = layout_of(row);
            let placed = lengths.place(&layout, demand.input);
            let from_reply =
                layout.stretches.iter().zip(&placed).skip_while(|(stretch, _)| stretch.hash != hash);
            let tokens = from_reply
                .take_while(|(stretch, _)| stretch.role == Part::Assistant)
                .map(|(_, placed)| placed.end - placed.start)
                .sum();
            carried_tokens.extend((tokens > 0).then_some((parent, tokens)));
        }
        let copies_in_trace =
            workload.trace.rows.iter().map(|row| row.copy).max().unwrap_or(0).saturating_add(1);
        Self { workload, templates, lengths, children, carried_tokens, copies_in_trace }
    }

    pub fn row(&self, entry: &Entry) -> &Row {
        &self.workload.trace.rows[entry.row]
    }

    pub fn template(&self, row: &Row) -> &Template {
        &self.templates[&self.workload.template_key(row)]
    }

    /// The run's row for an entry, with its shape and no observation yet.
    pub fn blank_row(&self, entry: &Entry) -> Row {
        let (row, demand) = (self.row(entry), self.workload.demand(entry).ok());
        let template = self.templates.get(&self.workload.template_key(row));
        Row {
            copy: row.copy.wrapping_add(entry.clone.wrapping_mul(self.copies_in_trace)),
            api: template.map_or(row.api, |template| template.api),
            model: template.map(|template| template.model.clone()).or_else(|| row.model.clone()),
            // Only the server knows how long a real text is.
            planned_input_tokens: demand
                .filter(|_| self.workload.own_prompts_for(row).is_none())
                .map(|demand| demand.input),
            planned_output_tokens: demand.map(|demand| demand.output),
            ..row.shape()
        }
    }

    pub fn departures(&self) -> BTreeMap<String, u64> {
        let mut counts: BTreeMap<&str, u64> = BTreeMap::new();
        for (entry, demand) in
            self.workload.entries.iter().filter_map(|entry| Some((entry, self.workload.demand(entry).ok()?)))
        {
            demand
                .departures(self.row(entry), self.template(self.row(entry)))
                .for_each(|what| *counts.entry(what).or_default() += 1);
        }
        counts.into_iter().map(|(what, requests)| (what.into(), requests)).collect()
    }
}
