//! Whether the candidate answers a set of questions as well as the baseline.

use serde::Serialize;

use crate::analysis::caveat::Caveat;
use crate::analysis::caveat_detail::CaveatDetail;
use crate::analysis::cell::Status;
use crate::units::share;

#[derive(Clone, Debug, Serialize)]
pub struct Quality {
    pub questions: usize,
    pub baseline_passed: usize,
    pub candidate_passed: usize,
    pub baseline_rate: f64,
    pub candidate_rate: f64,
    /// How far the rate may fall, as a share of all questions.
    pub tolerance: f64,
    pub status: Status,
    /// Where in their file the questions stand that only the baseline got right.
    pub lost: Vec<String>,
    #[serde(skip)]
    baseline_unanswered: usize,
}

impl Quality {
    /// For each side and question: right, wrong or no answer.
    pub fn of(
        locations: &[String],
        [baseline, candidate]: [&[Option<bool>]; 2],
        tolerance: f64,
    ) -> Self {
        let is_right = |answer: &Option<bool>| *answer == Some(true);
        let [baseline_passed, candidate_passed] = [baseline, candidate]
            .map(|answers| answers.iter().filter(|answer| is_right(answer)).count());
        let questions = locations.len();
        let baseline_unanswered = baseline.iter().filter(|answer| answer.is_none()).count();
        let fall = share(baseline_passed.saturating_sub(candidate_passed), questions);
        let answers = locations.iter().zip(baseline.iter().zip(candidate));
        Self {
            questions,
            baseline_passed,
            candidate_passed,
            baseline_rate: share(baseline_passed, questions),
            candidate_rate: share(candidate_passed, questions),
            tolerance,
            status: if fall > tolerance {
                Status::Regressed
            } else if baseline_unanswered > 0 || baseline_passed == 0 {
                Status::Unknown
            } else if candidate_passed > baseline_passed {
                Status::Improved
            } else {
                Status::Unchanged
            },
            lost: (answers.filter(|(_, (before, after))| is_right(before) && !is_right(after)))
                .map(|(location, _)| location.clone())
                .collect(),
            baseline_unanswered,
        }
    }

    pub fn caveat(&self) -> Option<Caveat> {
        let detail = match self.baseline_unanswered {
            0 => CaveatDetail::BaselineAlwaysWrong,
            questions => CaveatDetail::BaselineUnanswered { questions },
        };
        (self.status == Status::Unknown).then(|| detail.no_pass())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fall_fails_and_a_baseline_that_sets_no_bar_cannot_pass() {
        let right = Some(true);
        let wrong = Some(false);
        let locations = ["a".to_string(), "b".into()];
        let status = |before: [_; 2], after: [_; 2], tolerance| {
            Quality::of(&locations, [&before, &after], tolerance).status
        };
        assert_eq!(
            status([right, right], [right, None], 0.0),
            Status::Regressed
        );
        assert_eq!(
            status([right, right], [right, wrong], 0.5),
            Status::Unchanged
        );
        assert_eq!(
            status([right, wrong], [wrong, right], 0.0),
            Status::Unchanged
        );
        assert_eq!(status([right, None], [right, wrong], 0.0), Status::Unknown);
        assert_eq!(status([wrong, wrong], [wrong, wrong], 0.0), Status::Unknown);
    }
}
