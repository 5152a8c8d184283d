//! The pre-flight's second step: finds the path and the fields that a server takes, and whether
//! they make it generate a set number of tokens. Each is tried, whatever the server is called.

use std::time::Duration;

use super::probe::{Prober, SMALL_CAP};
use super::template::OutputLengths;
use crate::error::Result;
use crate::replay::send::exchange::Ended;
use crate::trace::Outcome;
use crate::units::{from_micros, micros};
use crate::wire::Observed;
use crate::wire::outgoing::{Outgoing, ServerFields};

/// The answer to this question ends long before any cap, unless the server is made to go on.
const QUESTION: &str = "Answer with one word: is ice cold?";
/// A model may think aloud before its one-word answer, so the probe of lengths asks for this many
/// tokens. The probe asks for fewer only if they would take long and no request needs them, and for
/// more if they come quickly and a request does.
const DEFAULT_CAP: u32 = 128;
const HIGHEST_CAP: u32 = 1024;
const PROBE_TIME: Duration = Duration::from_millis(1500);

fn forces(fields: ServerFields) -> bool {
    fields.ignore_eos || fields.min_tokens
}

fn is_refused(ended: &Ended) -> bool {
    matches!(ended.observed.status, Some(400 | 422))
}

/// Whether the request ended in a server error, which some servers give for a field that they do
/// not know.
fn broke(ended: &Ended) -> bool {
    matches!(
        ended.observed.outcome,
        Some(Outcome::StreamError | Outcome::Truncated)
    ) || ended.observed.status == Some(500)
}

fn judge(observed: &Observed, cap: u32) -> OutputLengths {
    let estimate = observed.estimated_output_tokens.unwrap_or(0);
    match observed.output_tokens {
        Some(tokens) if tokens == cap => OutputLengths::Exact(cap),
        None if estimate.abs_diff(cap) <= cap / 4 => OutputLengths::Uncounted,
        tokens if tokens.unwrap_or(estimate) > cap => OutputLengths::OverTheCap,
        _ => OutputLengths::EndEarly,
    }
}

impl Prober<'_> {
    fn question(&self, max_tokens: u32) -> Outgoing<'_> {
        Outgoing {
            max_tokens,
            ..self.plain(QUESTION.into())
        }
    }

    /// Settles the template's fields, and gives the reply that they got.
    pub async fn agree_on_fields(&mut self) -> Result<Observed> {
        let mut refusals = Vec::new();
        for version_path in self.target.client.url().version_paths() {
            let ended = self.best_fields_under(version_path).await?;
            if ended.is_ok() {
                return Ok(ended.observed);
            }
            let may_be_the_path = matches!(ended.observed.status, Some(401..=405));
            refusals.push(ended);
            if !may_be_the_path {
                break;
            }
        }
        // The path that exists has the more telling answer.
        let telling = refusals
            .iter()
            .find(|ended| !matches!(ended.observed.status, Some(404 | 405)));
        Err(self.refusal(telling.unwrap_or(&refusals[0])))
    }

    async fn best_fields_under(&mut self, version_path: &'static str) -> Result<Ended> {
        let mut choices = self
            .server
            .dialect
            .field_choices(version_path)
            .into_iter()
            .peekable();
        while let Some(fields) = choices.next() {
            self.template.fields = fields;
            let ended = self.send(self.question(SMALL_CAP)).await?;
            let fewer_may_help = is_refused(&ended) || broke(&ended) && forces(fields);
            if !fewer_may_help || !self.template.api.generates() || choices.peek().is_none() {
                return Ok(ended);
            }
        }
        unreachable!("every dialect has fields to try")
    }

    /// Finds out whether the server generates exactly as many tokens as it is asked for. `first` is
    /// the reply to the small probe, and `longest` the most output that a request asks for.
    pub async fn probe_output_lengths(&mut self, first: &Observed, longest: u32) {
        let mut lengths = judge(first, SMALL_CAP);
        if lengths == OutputLengths::OverTheCap {
            lengths = self.try_other_cap_field().await;
        }
        let cap = self.cap_for_probe(first, longest);
        if cap > SMALL_CAP && matches!(lengths, OutputLengths::Exact(_) | OutputLengths::Uncounted)
        {
            lengths = self.lengths_at(cap).await.unwrap_or(lengths);
        }
        self.template.output_lengths = lengths;
    }

    fn cap_for_probe(&self, first: &Observed, longest: u32) -> u32 {
        let decode_us = first.end_us - first.first_output_us.unwrap_or(0);
        let tokens_in = |time: Duration| {
            let tokens = micros(time).saturating_mul(SMALL_CAP.into()) / decode_us.max(1);
            tokens.min(HIGHEST_CAP.into()) as u32
        };
        let wanted = longest
            .min(DEFAULT_CAP)
            .max(tokens_in(PROBE_TIME).min(longest.max(DEFAULT_CAP)));
        let time_left = self
            .target
            .options
            .timeout
            .saturating_sub(from_micros(first.end_us));
        let room = self
            .template
            .limits
            .context
            .map(|context| context.saturating_sub(first.input_tokens.unwrap_or(64)));
        wanted
            .min(tokens_in(time_left / 2))
            .min(room.unwrap_or(u32::MAX))
    }

    async fn try_other_cap_field(&mut self) -> OutputLengths {
        let agreed = self.template.fields;
        let other = if agreed.chat_cap_field == "max_tokens" {
            "max_completion_tokens"
        } else {
            "max_tokens"
        };
        self.template.fields.chat_cap_field = other;
        let ended = self.try_sending(self.question(SMALL_CAP)).await;
        let lengths = if ended.is_ok() {
            judge(&ended.observed, SMALL_CAP)
        } else {
            OutputLengths::OverTheCap
        };
        if lengths == OutputLengths::OverTheCap {
            self.template.fields = agreed;
        }
        lengths
    }

    /// Probes the output length at `cap`; `None` if the server does not serve so long a reply,
    /// forced or not.
    async fn lengths_at(&mut self, cap: u32) -> Option<OutputLengths> {
        let agreed = self.template.fields;
        let ended = self.try_sending(self.question(cap)).await;
        if ended.is_ok() {
            return Some(judge(&ended.observed, cap));
        }
        // gpt-oss's parser, for one, fails on what follows the end of its answer.
        if broke(&ended) && forces(agreed) {
            self.template = self.template.unforced();
            if self.try_sending(self.question(cap)).await.is_ok() {
                return Some(OutputLengths::FailWhenForced);
            }
            self.template.fields = agreed;
        }
        None
    }
}
