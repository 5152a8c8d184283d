//! What is settled about a workload on one server before its first request: the length of every
//! shared block, and what cannot be reissued as it was recorded.

use super::prompt::options::sampling_combination;
use crate::trace::{CountSource, ProbeFinding};
use crate::wire::options::translate;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::preflight::template::Template;
use super::prompt::fit::losses_on;
use super::prompt::history::Carried;
use super::prompt::layout::Layout;
use super::prompt::lengths::Lengths;
use super::send::target::TargetOptions;
use super::workload::{Templates, Workload};
use crate::dispatch::{Demand, Entry};
use crate::progress;
use crate::spill::SpillMap;
use crate::trace::{Loss, Losses, Part, Row, prefix};

pub struct Plan {
    pub workload: Workload,
    pub templates: Templates,
    pub lengths: Lengths,
    /// The slot of each reply that a follow-up holds, by the index of the reply's row.
    carried: SpillMap<Carried>,
    /// What every request loses on this server.
    common_losses: Losses,
    /// What cannot be reissued as it was recorded, with the number of requests that each loss
    /// touches.
    pub not_reproduced: BTreeMap<String, u64>,
}

impl Plan {
    pub fn new(workload: Workload, templates: Templates, options: &TargetOptions) -> Self {
        let mut common_losses = Losses::default();
        let folds = |template: &Arc<Template>| !template.takes_system || !template.takes_assistant;
        common_losses.add_if(
            workload.own_prompts.is_some() && templates.values().any(folds),
            Loss::FoldedRoles,
        );
        let recorded: BTreeSet<_> = templates
            .keys()
            .filter_map(|key| key.model.as_deref())
            .collect();
        let unmapped = recorded
            .iter()
            .filter(|model| !options.model_map.contains_key(**model))
            .count();
        common_losses.add_if(options.model.is_some() && unmapped > 1, Loss::ModelsMerged);
        let mut plan = Self {
            common_losses,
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
        for (index, row, demand) in schedule
            .sendable()
            .filter(|(_, row, _)| !row.shape.prefix_hashes.is_empty())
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
        for (index, row, demand) in schedule
            .sendable()
            .filter(|(_, row, _)| !row.shape.prefix_hashes.is_empty())
        {
            let Some(parent) = links.get(index).parent.get() else {
                continue;
            };
            let Some(hash) = schedule.trace.rows.get(parent).shape.reply_hash else {
                continue;
            };
            let layout = Layout::of(&row, self.template(&row));
            let placed = self.lengths.place(&layout, demand.input);
            let starts = [hash, prefix::with_reasoning(hash)];
            let from_reply = layout
                .blocks
                .iter()
                .zip(&placed)
                .skip_while(|(block, _)| !starts.contains(&block.hash));
            let mut reply = from_reply
                .take_while(|(block, _)| block.role == Part::Assistant)
                .peekable();
            let Some(&(first, _)) = reply.peek() else {
                continue;
            };
            let tokens = reply.map(|(_, placed)| placed.end - placed.start).sum();
            if tokens > 0 {
                let has_reasoning = first.is_reasoning.into();
                carried.insert(
                    parent as u64,
                    Carried {
                        hash: first.hash,
                        tokens,
                        has_reasoning,
                    },
                );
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
            let losses = row
                .all_losses()
                .and(demand.losses)
                .and(self.losses_of(&row));
            for loss in losses.iter().filter(|loss| loss.is_not_reissued()) {
                *counts.entry(loss.description()).or_default() += 1;
            }
        }
        counts
            .into_iter()
            .map(|(what, requests)| (what.into(), requests))
            .collect()
    }

    /// What a row that is sent loses on this server.
    fn losses_of(&self, row: &Row) -> Losses {
        losses_on(self.template(row), row).and(self.common_losses)
    }

    pub fn template(&self, row: &Row) -> &Arc<Template> {
        &self.templates[&self.workload.template_key(row)]
    }

    /// The slot of the entry's reply in its follow-up; `None` if no follow-up waits for the reply.
    pub fn carried(&self, entry: &Entry) -> Option<Carried> {
        entry.last_child.get()?;
        self.carried.get(entry.row as u64)
    }

    /// The run's row for an entry, under this server's model and API, with no measurement yet.
    pub fn blank_row(&self, entry: &Entry, row: Row, demand: Option<Demand>) -> Row {
        let template = self.templates.get(&self.workload.template_key(&row));
        let losses = if demand.is_some() {
            self.losses_of(&row)
        } else {
            Losses::default()
        };
        let has_steps_by_chunks = row.served.steps_source == Some(CountSource::Estimate);
        let mut row = self.workload.schedule.blank_row(entry, row, demand);
        row.losses = row.losses.and(losses);
        // Only the server knows how long a real text is.
        if self.workload.own_prompts_for(&row).is_some() {
            row.run.planned_input_tokens = None;
        }
        if let Some(template) = template {
            if template.api != row.shape.api {
                let parameters = &row.shape.parameters;
                row.shape.parameters =
                    translate::parameters(parameters, row.shape.api, template.api).parameters;
            }
            if let Some(found) = &template.acceptance {
                row.run.probe_loop_percent = Some(found.loop_percent);
                if let Some(probe) = found.probe {
                    row.set_acceptance_probe(probe);
                }
                if found.doubts_recorded_chunks && has_steps_by_chunks {
                    row.run.probe_findings.push(ProbeFinding::DoubtfulSteps);
                }
                let options = sampling_combination(&row.shape.parameters);
                if found.options_without_drafts.contains(&options) {
                    row.run.probe_findings.push(ProbeFinding::NoDrafts);
                }
            }
            row.shape.api = template.api;
            row.shape.model = Some(template.model.clone());
        }
        row
    }
}
