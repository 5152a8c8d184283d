//! The settings in which the two servers differ, and what each could explain.

use super::explain::Pattern;
use crate::analysis::samples::Measured;
use crate::analysis::summary::server_metrics::{ServerChange, ServerFigure};
use crate::keyword::Keyword;
use crate::trace::Setting;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SettingChange {
    pub setting: Setting,
    pub before: f64,
    pub after: f64,
}

/// A setting that one side does not publish is no difference.
pub fn changes(baseline: &Measured, candidate: &Measured) -> Vec<SettingChange> {
    let change = |setting: &Setting| {
        let [before, after] =
            [baseline, candidate].map(|run| run.manifest.replay.as_ref()?.setting(*setting));
        Some(SettingChange { setting: *setting, before: before?, after: after? }).filter(|_| before != after)
    };
    Setting::ALL.iter().filter_map(change).collect()
}

impl SettingChange {
    /// Whether a change of this kind, in this direction, is known to give what was measured.
    pub fn could_explain(&self, pattern: &Pattern, server_changes: &[ServerChange]) -> bool {
        let is_lower = self.after < self.before;
        let lost_hits = matches!(pattern, Pattern::LostCacheHits { .. });
        let waits = matches!(pattern, Pattern::Queueing | Pattern::Episode { .. } | Pattern::LessCapacity);
        let preempts = server_changes
            .iter()
            .any(|change| matches!(change.figure, ServerFigure::Preemptions) && change.after > change.before);
        match self.setting {
            Setting::MaxRunning | Setting::Replicas => is_lower && waits,
            Setting::KvBlocks | Setting::KvTokens => is_lower && (waits || lost_hits || preempts),
            Setting::PrefixCaching => is_lower && lost_hits,
            Setting::BlockTokens => !is_lower && lost_hits,
            Setting::BatchTokens if is_lower => waits || matches!(pattern, Pattern::Prefill { .. }),
            Setting::BatchTokens => matches!(pattern, Pattern::PrefillOfOthers | Pattern::Stalls),
        }
    }
}
