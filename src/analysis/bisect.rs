//! Finds the first bad one of some builds that are in order. The baseline comes before them all.

use std::ops::Range;

use super::verdict::Verdict;

/// The builds after the last that passed and before the first that failed. A build that has not
/// been checked has no verdict.
pub fn in_doubt(verdicts: &[Option<Verdict>]) -> Range<usize> {
    let first_failed = verdicts
        .iter()
        .position(|verdict| *verdict == Some(Verdict::Fail));
    let end = first_failed.unwrap_or(verdicts.len());
    let last_passed = verdicts[..end]
        .iter()
        .rposition(|verdict| *verdict == Some(Verdict::Pass));
    last_passed.map_or(0, |index| index + 1)..end
}

/// The build to check next. One that got no verdict is passed over for its neighbour.
pub fn next(verdicts: &[Option<Verdict>]) -> Option<usize> {
    let doubtful = in_doubt(verdicts);
    let middle = usize::midpoint(doubtful.start, doubtful.end);
    let unchecked = doubtful.filter(|index| verdicts[*index].is_none());
    unchecked.min_by_key(|index| index.abs_diff(middle))
}

/// The most builds that are still to be checked, if each gets a verdict.
pub fn steps_left(verdicts: &[Option<Verdict>]) -> usize {
    (in_doubt(verdicts).len() + 1).next_power_of_two().ilog2() as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    fn search(truth: impl Fn(usize) -> Verdict) -> (Range<usize>, usize) {
        let mut verdicts = [None; 8];
        while let Some(index) = next(&verdicts) {
            verdicts[index] = Some(truth(index));
        }
        (in_doubt(&verdicts), verdicts.iter().flatten().count())
    }

    #[test]
    fn any_first_bad_build_of_eight_is_found_in_four_checks() {
        for first_bad in 0..=8 {
            let (doubtful, checks) = search(|index| {
                if index < first_bad {
                    Verdict::Pass
                } else {
                    Verdict::Fail
                }
            });
            assert!(
                doubtful == (first_bad..first_bad) && checks <= 4,
                "{first_bad}"
            );
        }
    }

    #[test]
    fn a_build_without_a_verdict_stays_in_doubt_only_beside_the_first_bad_one() {
        let with_first_bad = |first_bad| {
            search(|index| match index {
                4 => Verdict::Inconclusive,
                _ if index < first_bad => Verdict::Pass,
                _ => Verdict::Fail,
            })
        };
        assert_eq!([with_first_bad(7).0, with_first_bad(5).0], [7..7, 4..5]);
    }
}
