//! Whether one run of a few requests on each server shows a known loss again. `repro.py` has the
//! same rule.

use serde::Serialize;

use super::metric::Metric;
use super::policy::REAL_SHIFT;

/// The figure is the mean over this share of the requests, those that lost most.
const WORST_SHARE: f64 = 0.1;
/// A case must show this share of the check's loss, but need be no slower than `AMPLE_RATIO` and
/// `AMPLE_MS`.
const SHARE_OF_THE_LOSS: f64 = 0.4;
const AMPLE_RATIO: f64 = 1.4;
const AMPLE_MS: f64 = 15.0;
/// A search asks for this many times the loss, so that what it finds shows again for others.
const MARGIN: f64 = 1.5;

/// With this margin, a case in which only some requests fail must have this many more failures.
const FAILURES_WITH_MARGIN: usize = 3;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct LossTest {
    pub metric: Metric,
    pub least_ratio: f64,
    pub least_added_ms: f64,
    pub worst_share: f64,
    #[serde(skip)]
    least_failures: usize,
}

impl LossTest {
    /// `ratio` and `added_ms` are the loss that a check has found.
    pub fn new(metric: Metric, ratio: f64, added_ms: f64) -> Self {
        Self {
            metric,
            least_ratio: (1.0 + SHARE_OF_THE_LOSS * (ratio - 1.0)).clamp(REAL_SHIFT, AMPLE_RATIO),
            // Alone on a server a request is quicker, and so loses less time than it did under
            // load.
            least_added_ms: (SHARE_OF_THE_LOSS * added_ms / 2.0).clamp(metric.floor_ms(), AMPLE_MS),
            worst_share: WORST_SHARE,
            least_failures: 1,
        }
    }

    pub fn with_margin(self) -> Self {
        Self {
            least_ratio: 1.0 + MARGIN * (self.least_ratio - 1.0),
            least_added_ms: MARGIN * self.least_added_ms,
            least_failures: FAILURES_WITH_MARGIN,
            ..self
        }
    }

    /// Takes each request's value on the baseline and on the candidate. Gives the two figures if
    /// they show the loss.
    pub fn shown_by(&self, mut pairs: Vec<[f64; 2]>) -> Option<[f64; 2]> {
        let mean = |pairs: &[[f64; 2]]| {
            [0, 1].map(|side| pairs.iter().map(|pair| pair[side]).sum::<f64>() / pairs.len() as f64)
        };
        if self.metric == Metric::ErrorRate {
            let [before, after] = mean(&pairs);
            let more_failures = pairs
                .iter()
                .map(|[before, after]| after - before)
                .sum::<f64>();
            let least = self.least_failures.min(pairs.len()).max(1);
            return (more_failures >= least as f64).then_some([before, after]);
        }
        pairs.sort_by(|a, b| (b[1] - b[0]).total_cmp(&(a[1] - a[0])));
        let worst = (self.worst_share * pairs.len() as f64).ceil() as usize;
        let [before, after] = mean(&pairs[..worst]);
        // By chance some requests are slower, and as many are quicker by as much.
        let [slow, quick] = mean(&pairs[pairs.len() - worst..]);
        let least_ms = self.least_added_ms.max(2.0 * (slow - quick));
        (after > before * self.least_ratio && after - before > least_ms).then_some([before, after])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_request_shows_a_loss_and_requests_that_swap_places_do_not() {
        let test = LossTest::new(Metric::Ttft, 5.0, 800.0);
        assert_eq!(
            test.shown_by(vec![[100.0, 101.0], [100.0, 900.0]]),
            Some([100.0, 900.0])
        );
        assert_eq!(test.shown_by(vec![[900.0, 100.0], [100.0, 900.0]]), None);
        assert_eq!(test.shown_by(vec![[2.0, 9.0]]), None);
        assert_eq!(test.shown_by(Vec::new()), None);
    }
}
