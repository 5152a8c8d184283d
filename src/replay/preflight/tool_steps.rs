//! Probes whether a server takes tool calls, their results and reasoning in a history, and what its
//! template puts around them.

use super::probe::{Prober, SHORT, text};
use super::template::ToolSteps;
use crate::error::Result;
use crate::trace::Part::{self, Assistant, Reasoning, ToolResult, User};
use crate::wire::outgoing::Message;

/// The words of a message whose tokens must show in the count.
const LONG: u32 = 8 * SHORT;

impl Prober<'_> {
    /// `None` if the server refuses tool results, or drops them or the text beside a call.
    pub async fn measure_tool_steps(&self) -> Result<Option<ToolSteps>> {
        let step = [Assistant, ToolResult];
        let Some(one) = self.overhead_if_kept(&step).await? else {
            return Ok(None);
        };
        let Some(none) = self.overhead_after_user(&[], SHORT).await? else {
            return Ok(None);
        };
        let Some(two) = self.overhead_after_user(&step.repeat(2), SHORT).await? else {
            return Ok(None);
        };
        let beyond_one = |overhead: Option<i64>| overhead.map(|overhead| overhead - one);
        Ok(Some(ToolSteps {
            once: one - none - (two - one),
            each: two - one,
            further_result: beyond_one(
                self.overhead_if_kept(&[Assistant, ToolResult, ToolResult])
                    .await?,
            ),
            user_after: beyond_one(
                self.overhead_after_user(&[Assistant, ToolResult, User], SHORT)
                    .await?,
            ),
        }))
    }

    pub async fn measure_reasoning(&self) -> Result<Option<i64>> {
        let with = self
            .overhead_if_kept(&[Reasoning, Assistant, ToolResult])
            .await?;
        let without = self
            .overhead_after_user(&[Assistant, ToolResult], SHORT)
            .await?;
        Ok(with.zip(without).map(|(with, without)| with - without))
    }

    /// Like `overhead_after_user`, but also `None` if the words of any message do not reach the
    /// prompt.
    async fn overhead_if_kept(&self, roles: &[Part]) -> Result<Option<i64>> {
        let Some(short) = self.overhead_after_user(roles, SHORT).await? else {
            return Ok(None);
        };
        let Some(long) = self.overhead_after_user(roles, LONG).await? else {
            return Ok(None);
        };
        let is_kept = short - long < i64::from(LONG - SHORT) / 2;
        Ok(is_kept.then_some(short))
    }

    /// The tokens of a prompt with these messages after the user's, less their words. Zero without
    /// a count.
    async fn overhead_after_user(&self, roles: &[Part], words: u32) -> Result<Option<i64>> {
        let tokens = self.tokens(|probe| {
            probe.messages.extend(
                roles
                    .iter()
                    .map(|role| Message::of_text(*role, text(words))),
            );
            // Some templates write calls only where tools are offered.
            if self.template.tools.is_some() {
                probe.tools = vec![text(SHORT)];
            }
        });
        let of_words =
            (roles.len() as f64 * f64::from(words) * self.template.tokens_per_word).round() as i64;
        Ok(tokens.await?.map(|tokens| {
            if self.template.calibrated {
                tokens - of_words
            } else {
                0
            }
        }))
    }
}
