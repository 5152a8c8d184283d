//! The settings in which the two servers differ, and what each could explain.

use crate::analysis::samples::Measured;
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
        if before == after {
            return None;
        }
        Some(SettingChange {
            setting: *setting,
            before: before?,
            after: after?,
        })
    };
    Setting::ALL.iter().filter_map(change).collect()
}
