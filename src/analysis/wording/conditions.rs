//! What a loss is, and what a headline adds about losses and accepted caveats.

use std::fmt::{self, Display, Formatter};

use super::list::listed;
use crate::analysis::{CaveatDetail, Lost, Qualified};
use crate::trace::Loss;
use crate::units::{counted, percent};

impl Display for Lost {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let mut classes: Vec<_> = self.classes.iter().collect();
        classes.sort_by(|a, b| b.1.total_cmp(a.1));
        let shares = match classes[..] {
            _ if self.share >= 1.0 => "all".into(),
            [] => format!("{} of all", percent(self.share)),
            _ => listed(
                classes
                    .iter()
                    .map(|(class, share)| format!("{} of {class}", percent(**share))),
                3,
            ),
        };
        let start = if self.loss.is_not_reissued() {
            "not reproduced in "
        } else {
            ""
        };
        write!(
            out,
            "{start}{} ({shares}): {}",
            counted(self.requests, "request"),
            self.loss.description()
        )
    }
}

/// Completes the words "this was tested".
fn condition(detail: &CaveatDetail) -> String {
    let words = match detail {
        CaveatDetail::OfSide { detail, .. } | CaveatDetail::AtLevel { detail, .. } => {
            return condition(detail);
        }
        CaveatDetail::Live(finding) => return finding.condition(),
        CaveatDetail::Lost(lost) => match lost.loss {
            Loss::NoPrompt => "without shared prefixes",
            Loss::AssumedPrefix | Loss::StatedPrefix => "with assumed prefixes",
            Loss::Excerpt => "on parts of the trace",
            Loss::PassedOver => "without some files of the folder",
            Loss::DoubtfulCounts => "with token counts that the log leaves in doubt",
            Loss::NoBody => "without the options that the trace lacks",
            Loss::JsonAsSchema => "with a schema in place of any JSON",
            Loss::SoundLength => "with assumed lengths of sounds",
            Loss::Streamed => "with replies streamed",
            Loss::EstimatedCounts | Loss::CheckedEstimates | Loss::TokenizerCounts => {
                "with estimated token counts"
            }
            Loss::Refused => "with the refused requests too",
            Loss::Uncalibrated => "with approximate prompt lengths",
            Loss::CoarseTime => "without the traffic's bursts",
            Loss::BillingStamp => "without billing stamps",
            _ => "with only a part of the load",
        },
        CaveatDetail::BurstsReplaced { .. } => "without the traffic's bursts",
        CaveatDetail::Speculation { .. } | CaveatDetail::ModelledAcceptance { .. } => {
            "at the acceptance of drafts that a probe found"
        }
        CaveatDetail::EstimatedDecodeTime => "with estimated times of decoding",
        CaveatDetail::LargeChunks { .. } => "with each of the trace's chunks as one step",
        CaveatDetail::UnnamedReplica => "as if the model's recording was of one replica",
        CaveatDetail::NoTasks => "with each request as a task",
        CaveatDetail::Overloaded { .. } => "under more load than the baseline can carry",
        CaveatDetail::ShortStep { .. } => "in short steps",
        CaveatDetail::NoOutput { .. } => "with streams that showed no output",
        CaveatDetail::SloUndecided(result) => {
            return format!(
                "with too few requests of {} for {}",
                result.class, result.slo
            );
        }
        CaveatDetail::AssumedOrder(order) => {
            return format!("as if the server honours priorities, {order}");
        }
        CaveatDetail::NoLatencySlo(classes) => {
            return format!("with no limit on the latency of {}", listed(classes, 2));
        }
        other => return format!("though {other}"),
    };
    words.into()
}

impl<H: Display> Display for Qualified<H> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let answer = self.answer.to_string();
        // Where nothing was asked there is no answer to qualify.
        if answer.is_empty() {
            return Ok(());
        }
        out.write_str(&answer)?;
        let mut conditions: Vec<String> = Vec::new();
        for words in self.conditions.narrowed_by.iter().map(condition) {
            if !conditions.contains(&words) {
                conditions.push(words);
            }
        }
        if !conditions.is_empty() {
            write!(out, "; this was tested {}", listed(conditions, 4))?;
        }
        if !self.conditions.accepted.is_empty() {
            write!(
                out,
                "; accepted: {}",
                listed(&self.conditions.accepted, usize::MAX)
            )?;
        }
        Ok(())
    }
}
