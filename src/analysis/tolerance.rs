//! How much worse a metric may get: `10%`, `ttft=15%`, `rag=20%`, `rag/ttft=25%`, `errors=0.5%`.

use crate::analysis::metric::Metric;
use crate::analysis::policy::{ERROR_RATE_TOLERANCE, LATENCY_TOLERANCE};
use crate::trace::classes;
use crate::units;

#[derive(Clone, Debug, PartialEq)]
pub struct Tolerance {
    pub class: Option<String>,
    metric: Option<Metric>,
    value: f64,
}

impl Tolerance {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (scope, value) = text.rsplit_once('=').unwrap_or(("default", text));
        let (class, metric) = match (scope.trim(), scope.trim().rsplit_once('/')) {
            ("default", _) => (None, None),
            (_, Some((class, "*"))) => (Some(class), None),
            (_, Some((class, metric))) => (Some(class), Some(Metric::named(metric)?)),
            (name, None) => {
                Metric::named(name).map_or((Some(name), None), |metric| (None, Some(metric)))
            }
        };
        if metric == Some(Metric::Itl) {
            return Err("a diff compares gaps as `tpot` and `stall`; name one of those".into());
        }
        Ok(Self {
            class: class.map(String::from),
            metric,
            value: units::parse_ratio(value)?,
        })
    }

    /// The most specific tolerance that applies; the last, among equally specific ones.
    pub fn of(tolerances: &[Self], class: &str, metric: Metric) -> f64 {
        let is_rate = metric == Metric::ErrorRate;
        // `task` and `capacity` may also be names of classes. For a class of that name, `task=20%`
        // means the class and not the metric.
        let means_class = |known: &Self| {
            let is_newer = matches!(known.metric, Some(Metric::Task | Metric::Capacity));
            is_newer && known.class.is_none() && Metric::named(class).ok() == known.metric
        };
        let applies = |known: &&Self| {
            if means_class(known) {
                return !is_rate;
            }
            known
                .class
                .as_deref()
                .is_none_or(|name| classes::includes(name, class))
                && known.metric.map_or(!is_rate, |named| named == metric)
        };
        let most_specific = tolerances.iter().filter(applies).max_by_key(|known| {
            // Of two names that include a class, the longer has its model too.
            let name_length = known.class.as_ref().map_or(0, String::len);
            if means_class(known) {
                (class.len(), false)
            } else {
                (name_length, known.metric.is_some())
            }
        });
        most_specific.map_or(
            if is_rate {
                ERROR_RATE_TOLERANCE
            } else {
                LATENCY_TOLERANCE
            },
            |known| known.value,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_tolerance_wins_and_a_latency_one_never_loosens_errors() {
        let given = ["rag/ttft=40%", "rag=30%", "ttft=20%", "50%"]
            .map(|text| Tolerance::parse(text).unwrap());
        let cells = [
            ("rag", Metric::Ttft),
            ("rag", Metric::E2e),
            ("chat", Metric::Ttft),
            ("chat", Metric::E2e),
            ("rag", Metric::ErrorRate),
        ];
        assert_eq!(
            cells.map(|(class, metric)| Tolerance::of(&given, class, metric)),
            [0.4, 0.3, 0.2, 0.5, ERROR_RATE_TOLERANCE]
        );
        assert!(
            Tolerance::parse("rag/tftt=5%")
                .unwrap_err()
                .contains("did you mean `ttft`")
        );
    }
}
