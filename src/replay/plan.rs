//! What is settled about a workload on one server before its first request: the length of every shared block,
//! and what cannot be reissued as it was recorded.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::preflight::template::Template;
use super::prompt::history::Carried;
use super::prompt::layout::Layout;
use super::prompt::lengths::Lengths;
use super::workload::{Templates, Workload};
use crate::dispatch::{Demand, Entry};
use crate::progress;
use crate::spill::SpillMap;
use crate::trace::{Part, Row, prefix};

pub struct Plan {
    pub workload: Workload,
    pub templates: Templates,
    pub lengths: Lengths,
    /// For each row whose reply a follow-up holds.
    carried: SpillMap<Carried>,
    /// With the number of requests that each touches.
    pub not_reproduced: BTreeMap<String, u64>,
}

impl Plan {
    pub fn new(workload: Workload, templates: Templates) -> Self {
        let mut plan = Self {
            workload,
            templates,
            lengths: Lengths::default(),
            carried: SpillMap::default(),
            not_reproduced: BTreeMap::new(),
        };
        let _busy = progress::spinner("planning the prompts");
        if plan.workload.schedule.trace.rows.contents().has_hashes {
            plan.lengths = plan.measure_blocks();
            plan.carried = plan.measure_carried_replies();
        }
        plan.not_reproduced = plan.count_not_reproduced();
        plan
    }

    fn measure_blocks(&self) -> Lengths {
        let schedule = &self.workload.schedule;
        let mut links = schedule.links.cursor();
        let mut lengths = Lengths::default();
        for (index, row, demand) in
            schedule.sendable().filter(|(_, row, _)| !row.shape.prefix_hashes.is_empty())
        {
            let layout = Layout::of(&row, self.template(&row));
            lengths.add(index, &row, &layout, demand.input, links.get(index).session);
        }
        lengths
    }

    fn measure_carried_replies(&self) -> SpillMap<Carried> {
        let schedule = &self.workload.schedule;
        let mut links = schedule.links.cursor();
        let mut carried = SpillMap::default();
        for (index, row, demand) in
            schedule.sendable().filter(|(_, row, _)| !row.shape.prefix_hashes.is_empty())
        {
            let Some(parent) = links.get(index).parent.get() else { continue };
            let Some(hash) = schedule.trace.rows.get(parent).shape.reply_hash else { continue };
            let layout = Layout::of(&row, self.template(&row));
            let placed = self.lengths.place(&layout, demand.input);
            let starts = [hash, prefix::with_reasoning(hash)];
            let from_reply =
                layout.blocks.iter().zip(&placed).skip_while(|(block, _)| !starts.contains(&block.hash));
            let mut reply = from_reply.take_while(|(block, _)| block.role == Part::Assistant).peekable();
            let Some(&(first, _)) = reply.peek() else { continue };
            let tokens = reply.map(|(_, placed)| placed.end - placed.start).sum();
            if tokens > 0 {
                let has_reasoning = first.is_reasoning.into();
                carried.insert(parent as u64, Carried { hash: first.hash, tokens, has_reasoning });
            }
        }
        carried
    }

    fn count_not_reproduced(&self) -> BTreeMap<String, u64> {
        let schedule = &self.workload.schedule;
        let mut rows = schedule.trace.rows.cursor();
        let mut counts: BTreeMap<&str, u64> = BTreeMap::new();
        for (entry, demand) in schedule.planned() {
            let row = rows.get(entry.row);
            demand
                .not_reproduced(&row, self.template(&row))
                .for_each(|what| *counts.entry(what).or_default() += 1);
        }
        let folds = |template: &Arc<Template>| !template.takes_system || !template.takes_assistant;
        if self.workload.own_prompts.is_some() && self.templates.values().any(folds) {
            let requests = schedule.planned().count() as u64;
            counts.insert("roles that the server refuses or drops, folded into the user's message", requests);
        }
        counts.into_iter().map(|(what, requests)| (what.into(), requests)).collect()
    }

    pub fn template(&self, row: &Row) -> &Arc<Template> {
        &self.templates[&self.workload.template_key(row)]
    }

    /// `None` if no follow-up waits for the entry's reply.
    pub fn carried(&self, entry: &Entry) -> Option<Carried> {
        entry.last_child.get().and_then(|_| self.carried.get(entry.row as u64))
    }

    /// The run's row for an entry, under this server's model and API, with no measurement yet.
    pub fn blank_row(&self, entry: &Entry, row: Row, demand: Option<Demand>) -> Row {
        let template = self.templates.get(&self.workload.template_key(&row));
        let mut row = self.workload.schedule.blank_row(entry, row, demand);
        // Only the server knows how long a real text is.
        if self.workload.own_prompts_for(&row).is_some() {
            row.run.planned_input_tokens = None;
        }
        if let Some(template) = template {
            row.shape.api = template.api;
            row.shape.model = Some(template.model.clone());
        }
        row
    }
}
