//! The losses that follow from a row's other columns.

use super::keywords::{CountSource, Outcome, Part, Reason, RequestOption, ToolChoice};
use super::loss::Losses;
use super::parameter::Parameter;
use super::row::Row;
use crate::trace::Loss;

impl Row {
    /// The losses in the row's `losses` column, and those that its other columns show.
    pub fn all_losses(&self) -> Losses {
        if self.is_never_sent() {
            return self
                .losses
                .iter()
                .filter(|loss| {
                    matches!(loss, Loss::RefusedUnsent | Loss::NoStatus | Loss::NoArrival)
                })
                .collect();
        }
        let shape = &self.shape;
        let mut losses = self.losses;
        losses.add_if(self.sample_share.is_some(), Loss::Sample);
        // A mirror gets the client's own body, so nothing had to be reissued.
        if self.run.mirrored {
            return losses;
        }
        for option in &shape.options {
            losses.add(match option {
                RequestOption::Logprobs => Loss::Logprobs,
                RequestOption::Priority => Loss::Priority,
                RequestOption::BeamSearch => Loss::BeamSearch,
                RequestOption::PredictedOutput => Loss::PredictedOutput,
                RequestOption::Truncation => Loss::Truncation,
                RequestOption::Adapter => Loss::UnnamedAdapter,
                RequestOption::BillingStamp => Loss::BillingStamp,
                RequestOption::Other => Loss::OtherOption,
                RequestOption::Unlisted => Loss::UnlistedField,
                RequestOption::UnknownLength => Loss::SoundLength,
            });
        }
        let mut lengths_ms = shape.media_ms.iter();
        for part in &shape.parts {
            let cannot_be_made = match part {
                Part::Audio | Part::Video => lengths_ms.next().is_none_or(|ms| *ms == 0),
                other => *other == Part::File,
            };
            losses.add_if(cannot_be_made, Loss::Media);
            losses.add_if(*part == Part::Unknown, Loss::UnknownItems);
        }
        // A source may tell that a request had these, and not how it asked for them.
        let requires_call = shape.tools > 0 && shape.tool_choice == Some(ToolChoice::Required);
        losses.add_if(
            requires_call && Parameter::find(&shape.parameters, "tool_choice").is_none(),
            Loss::RequiredCall,
        );
        losses.add_if(
            shape.reasoning && shape.parameters.is_empty(),
            Loss::ReasoningOptions,
        );
        losses.add_if(shape.server_state, Loss::ServerState);
        losses.add_if(
            self.run.reason == Some(Reason::NoTokenCounts),
            Loss::NoCounts,
        );
        losses.add_if(
            self.run.reason == Some(Reason::OverContext),
            Loss::OverContext,
        );
        losses
    }

    /// Whether the request failed in the trace before any output, and so is no work for a replay or
    /// a model.
    pub fn is_never_sent(&self) -> bool {
        let has_no_output = self.served.outcome == Some(Outcome::Skipped)
            || self.failed() && self.served.output_tokens.unwrap_or(0) == 0;
        self.run.planned_input_tokens.is_none()
            && self.run.planned_output_tokens.is_none()
            && has_no_output
            && self
                .run
                .reason
                .is_none_or(|reason| reason == Reason::SourceFailed)
    }

    /// Whether the request was served whole, and one of its token counts is only an estimate.
    pub fn has_estimated_counts(&self) -> bool {
        let sources = [self.served.input_source, self.served.output_source];
        // A transcription's cost follows the length of its sound, which is exact.
        self.served.outcome == Some(Outcome::Ok)
            && sources.contains(&Some(CountSource::Estimate))
            && !self.shape.api.transcribes()
    }

    /// The losses that a run inherits when it sends this row.
    pub fn losses_when_sent(&self) -> Losses {
        let stays =
            |loss: &Loss| !loss.is_of_server() && !matches!(loss, Loss::NoStatus | Loss::NoArrival);
        let mut losses: Losses = self.losses.iter().filter(stays).collect();
        // A run is sent again as it was planned, whatever its server counted.
        if self.run.planned_output_tokens.is_some() {
            return losses;
        }
        let is_unchecked = self.has_estimated_counts() && !losses.has(Loss::CheckedEstimates);
        losses.add_if(is_unchecked, Loss::EstimatedCounts);
        let is_by_tokenizer = self.served.output_source == Some(CountSource::Tokenizer);
        losses.add_if(
            is_by_tokenizer && self.served.outcome == Some(Outcome::Ok),
            Loss::TokenizerCounts,
        );
        // A synthetic trace has no outcomes and no counts from a server. It never had bodies, so it
        // has not lost them.
        let was_observed =
            self.served.outcome == Some(Outcome::Ok) || self.served.input_source.is_some();
        if was_observed && self.shape.api.generates() && self.shape.parts.is_empty() {
            losses.add(Loss::NoBody);
            losses.add_if(
                self.shape.prefix_hashes.is_empty() && self.served.cached_tokens.is_none(),
                Loss::NoPrompt,
            );
        }
        losses
    }
}
