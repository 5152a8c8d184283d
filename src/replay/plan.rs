//! Everything about a run that is settled before its first request: the schedule, what each row asks
//! for, and the length of every shared block. No I/O happens here.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::demand::{Demand, Overflow};
use super::layout::Layout;
use super::lengths::Lengths;
use super::schedule::{self, Entry, Load, Pace, Schedule};
use super::template::Template;
use super::texts::OwnPrompts;
use crate::error::{Error, Result};
use crate::trace::sessions::{self, Link};
use crate::trace::share::Work;
use crate::trace::{Api, Name, Part, REPLAY_VERSION, Reason, Row, Table};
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
        let Schedule { entries, before_limits: whole } = schedule::schedule(&trace.rows, &links, &load)?;
        let mut demands = vec![None; trace.rows.len()];
        for entry in &entries {
            demands[entry.row] = Some(Demand::of(&trace.rows[entry.row]));
        }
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

    /// The part of the trace that is measured: from the first row to the last, and the work that is sent for
    /// them as a share of theirs. Clones make that more than one.
    pub fn coverage(&self) -> Option<(Range<usize>, f64)> {
        let warmup_us = units::micros(self.load.warmup);
        let rows = &self.trace.rows;
        let measured = || self.entries.iter().filter(move |entry| entry.scheduled_us >= warmup_us);
        // Where nothing cut the schedule, the sessions at its ends may only have been left out of a share.
        let first = if warmup_us == 0 { 0 } else { measured().map(|entry| entry.row).min()? };
        let end =
            if self.ends_by == "trace" { rows.len() } else { measured().map(|entry| entry.row).max()? + 1 };
        let work = |demand: Demand| Work::of_request(demand.input, demand.output);
        let sent: Work = measured().filter_map(|entry| self.demand(entry).ok()).map(work).sum();
        let whole: Work = rows[first..end].iter().filter_map(|row| Demand::of(row).ok()).map(work).sum();
        Some((first..end, sent.share_of(whole)))
    }

    pub fn own_prompts_for(&self, row: &Row) -> Option<&OwnPrompts> {
        self.own_prompts.as_deref().filter(|_| row.api.generates())
    }

    /// Deals with the requests that a server's context cannot hold.
    pub fn fit_context(&mut self, templates: &Templates, choice: Overflow, server: &str) -> Result<()> {
        let over: Vec<_> = self
            .sendable()
            .map(|(index, row, demand)| (index, demand, &*templates[&self.template_key(row)]))
            .filter(|(index, demand, template)| demand.overflows(&self.trace.rows[*index], template))
            .collect();
        let sendable = self.sendable().count();
        let stops = choice == Overflow::Stop || choice == Overflow::Skip && over.len() == sendable;
        let sizes = over.iter().map(|(index, demand, template)| {
            (demand.sequence_tokens(&self.trace.rows[*index], template), template.limits)
        });
        if let Some(((prompt, reply), limits)) =
            sizes.max_by_key(|((prompt, reply), _)| prompt + reply).filter(|_| stops)
        {
            let (what, limit, needed) = match limits.prompt.filter(|limit| prompt > *limit) {
                Some(limit) => ("limit on prompts", limit, prompt),
                None => ("context", limits.context.unwrap_or(0), prompt + reply),
            };
            return Err(Error::input(format!(
                "{} of {} do not fit the {what} of {server} ({} tokens); the longest needs {}. No load was sent. Raise the server's {what}, or choose --on-overflow skip or clamp",
                units::count(over.len()),
                units::counted(sendable, "request"),
                units::count(limit),
                units::count(needed),
            )));
        }
        for (index, mut demand, template) in over {
            self.overflow_applied = Some(choice);
            demand.clamp(&self.trace.rows[index], template);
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
            replay_version: Some(REPLAY_VERSION),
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
        let folds = |template: &Arc<Template>| !template.takes_system || !template.takes_assistant;
        if self.workload.own_prompts.is_some() && self.templates.values().any(folds) {
            let requests = self.workload.planned().count() as u64;
            counts.insert("roles that the server refuses or drops, folded into the user's message", requests);
        }
        counts.into_iter().map(|(what, requests)| (what.into(), requests)).collect()
    }
}
