//! Finds requests for which a server makes fewer drafts than in its probe, as some do for long
//! prompts or in large batches. The probe's acceptance would hide that.

use std::collections::BTreeMap;

use super::probes::Probes;
use super::steps::step_counter;
use crate::analysis::caveat::Caveat;
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::policy::{CLEAR_GAIN, FEWER_DRAFTS_ERRORS, NO_GAIN};
use crate::analysis::sample::Sample;
use crate::analysis::samples::Measured;
use crate::trace::Name;
use crate::trace::speculation::LEAST_GAIN;

/// A class, and a prompt's length to within a factor of four.
type Group = (Name, u32);

fn group_of(row: &Sample) -> Group {
    (
        row.class.clone(),
        row.asked_input().unwrap_or(0).max(1).ilog(4),
    )
}

/// The steps that a group's replies took for each token.
#[derive(Clone, Copy, Default)]
struct StepsPerToken {
    replies: f64,
    sum: f64,
    squares: f64,
}

impl StepsPerToken {
    fn by_group(runs: &[Measured]) -> BTreeMap<Group, Self> {
        /// The variance that is assumed for a reply which has only its run's mean.
        const UNKNOWN_VARIANCE: f64 = 0.04;
        let mut groups = BTreeMap::<_, Self>::new();
        for run in runs {
            let steps_of = step_counter(run);
            for row in run
                .rows
                .iter()
                .filter(|row| row.succeeded && !row.gets_no_drafts)
            {
                let tokens = row.output_tokens.filter(|tokens| *tokens > row.sequences);
                if let Some((steps, tokens)) = steps_of(&row).zip(tokens) {
                    let value = steps / f64::from(tokens);
                    let group = groups.entry(group_of(&row)).or_default();
                    group.replies += 1.0;
                    group.sum += value;
                    group.squares += value * value;
                    if row.steps.is_none() {
                        group.squares += UNKNOWN_VARIANCE;
                    }
                }
            }
        }
        groups.retain(|_, group| group.replies >= 8.0);
        groups
    }

    fn mean(self) -> f64 {
        self.sum / self.replies
    }

    fn variance_of_mean(self) -> f64 {
        (self.squares / self.replies - self.mean().powi(2)).max(0.0) / self.replies
    }
}

/// For each group that falls short, the tokens a step that were found and those that were expected.
#[derive(Default)]
pub struct Shortfalls(BTreeMap<Group, (f64, f64)>);

impl Shortfalls {
    /// Made-up words should gain at least what they gain in this server's probe, or what they gain
    /// in the same requests on `baseline`, which are the runs of another server that speculates.
    pub fn of(runs: &[Measured], probes: &Probes, baseline: &[Measured]) -> Self {
        let before = StepsPerToken::by_group(baseline);
        let shortfall = |(group, own): (Group, StepsPerToken)| {
            let in_probe = probes.get(&group.0)?.on_made_up_words();
            let found = 1.0 / own.mean();
            let Some(before) = before.get(&group) else {
                let has_stopped = found < NO_GAIN && in_probe >= CLEAR_GAIN;
                return has_stopped.then_some((group, (found, in_probe)));
            };
            let expected = in_probe.min(1.0 / before.mean());
            let error = (own.variance_of_mean() + before.variance_of_mean()).sqrt();
            let is_certain = own.mean() - 1.0 / expected > FEWER_DRAFTS_ERRORS * error;
            (is_certain && expected > LEAST_GAIN * found).then_some((group, (found, expected)))
        };
        Self(
            StepsPerToken::by_group(runs)
                .into_iter()
                .filter_map(shortfall)
                .collect(),
        )
    }

    /// The share of the probe's accepted drafts that a request gets.
    pub fn share_for(&self, row: &Sample) -> f64 {
        let share = |(found, expected): &(f64, f64)| (found - 1.0).max(0.0) / (expected - 1.0);
        self.0.get(&group_of(row)).map_or(1.0, share)
    }

    pub fn caveat(&self) -> Option<Caveat> {
        let ((class, _), &(found, expected)) = self.0.first_key_value()?;
        let class = class.clone();
        Some(
            CaveatDetail::FewerDrafts {
                class,
                found,
                expected,
            }
            .note(),
        )
    }
}
