//! A schedule, with the user's choices of how its requests are worded.

use std::collections::HashMap;
use std::sync::Arc;

use super::preflight::template::Template;
use super::prompt::texts::OwnPrompts;
use crate::dispatch::{Load, Overflow, Schedule};
use crate::error::{Error, Result};
use crate::trace::{Api, Name, Reason, Row, Table};
use crate::units;

/// Rows with the same key are sent with the same template.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TemplateKey {
    /// The model as it was recorded.
    pub model: Option<Name>,
    /// The API in which the rows are reissued.
    pub api: Api,
}
pub type Templates = HashMap<TemplateKey, Arc<Template>>;

#[derive(Clone)]
pub struct Workload {
    pub schedule: Schedule,
    /// If set, generating requests are reissued in this API.
    pub api: Option<Api>,
    /// Whether replies that were recorded whole are streamed.
    pub is_streamed: bool,
    /// Prompts that replace the made-up words in every generating request.
    pub own_prompts: Option<Arc<OwnPrompts>>,
    /// Prompts that replace our own in the probe of a server's acceptance of drafts.
    pub probe_prompts: Option<Arc<OwnPrompts>>,
    /// What was done about requests that overflow a context, if there were any.
    pub overflow_applied: Option<Overflow>,
}

impl Workload {
    pub fn new(trace: Arc<Table>, load: Load) -> Result<Self> {
        Ok(Self {
            schedule: Schedule::new(trace, load)?,
            api: None,
            is_streamed: false,
            own_prompts: None,
            probe_prompts: None,
            overflow_applied: None,
        })
    }

    pub fn template_key(&self, row: &Row) -> TemplateKey {
        let api = match self.api {
            Some(chosen) if row.shape.api.continues_text() => chosen,
            _ => row.shape.api,
        };
        TemplateKey {
            model: row.shape.model.clone(),
            api,
        }
    }

    pub fn own_prompts_for(&self, row: &Row) -> Option<&OwnPrompts> {
        if row.shape.api.continues_text() {
            self.own_prompts.as_deref()
        } else {
            None
        }
    }

    /// Deals with the requests that a server's context cannot hold.
    pub fn fit_context(
        &mut self,
        templates: &Templates,
        choice: Overflow,
        server: &str,
    ) -> Result<()> {
        let mut sendable = 0usize;
        let mut over = 0usize;
        let mut longest = None;
        for (_, row, demand) in self.schedule.sendable() {
            let template = &templates[&self.template_key(&row)];
            sendable += 1;
            if demand.overflows(&row, template) {
                over += 1;
                let (prompt, reply) = demand.sequence_tokens(&row, template);
                if longest.is_none_or(|(_, most, _)| prompt + reply >= most) {
                    longest = Some((prompt, prompt + reply, template.limits));
                }
            }
        }
        let Some((prompt, whole, limits)) = longest else {
            return Ok(());
        };
        if choice == Overflow::Stop || choice == Overflow::Skip && over == sendable {
            let (what, limit, needed) = match limits.prompt.filter(|limit| prompt > *limit) {
                Some(limit) => ("limit on prompts", limit, prompt),
                None => ("context", limits.context.unwrap_or(0), whole),
            };
            return Err(Error::input(format!(
                "{} of {} do not fit the {what} of {server} ({} tokens); the longest needs {}. No \
                 load was sent. Raise the server's {what}, or choose --on-overflow skip or clamp",
                units::count(over),
                units::counted(sendable, "request"),
                units::count(limit),
                units::count(needed),
            )));
        }
        let mut fitted = self.schedule.clone();
        fitted.change_demands(|row, mut demand| {
            let template = &templates[&self.template_key(row)];
            if demand.overflows(row, template) {
                if choice == Overflow::Skip {
                    return Err(Reason::OverContext);
                }
                demand.clamp(row, template);
            }
            Ok(demand)
        });
        self.schedule = fitted;
        self.overflow_applied = Some(choice);
        Ok(())
    }
}
