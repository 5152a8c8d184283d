//! How fast each run was. Two runs of one server differ by a few percent, and a queue makes much of
//! that, so a quantile is compared at equal speed by an analysis of covariance.
//!
//! A run's slowness is the logarithm of its requests' TPOT over the usual TPOT of the same
//! requests.

use std::collections::BTreeSet;

use statrs::statistics::Statistics;

use super::aligned::Aligned;
use super::parts::{self, Part};
use crate::analysis::metric::Metric;
use crate::analysis::policy::{
    DRIFT_CHANCE, MIN_PAIRS, MOST_DRIFT, MOST_LOCAL_DRIFT, UNDISTURBED, USUAL_DRIFT,
    USUAL_DRIFT_RUNS,
};
use crate::analysis::stats::difference::{Difference, residuals};
use crate::analysis::stats::per_run::PerRun;
use crate::analysis::stats::quantile;
use crate::analysis::stats::repeated::Values;

/// The speed at a moment of a run is that of this many requests in a row.
const REQUESTS_AT_A_MOMENT: usize = 24;
/// The requests within this of a quantile show how it follows the speed.
const NEIGHBOURS: f64 = 0.05;
/// Few runs measure a slope only roughly, so it is drawn towards this one, which has this variance.
const USUAL_SLOPE: f64 = 2.0;
const SLOPE_VARIANCE: f64 = 9.0;

pub struct Speed {
    /// The difference in the slowness of the requests that met the least load.
    undisturbed: Difference,
    /// For each part, when each moment begins in its schedule.
    moments_us: Vec<Vec<i64>>,
    /// Each run's slowness at each moment.
    by_moment: PerRun<Vec<f64>>,
}

/// One request, by its class and its place there.
#[derive(Clone, Copy)]
struct Request<'a> {
    class: &'a Aligned,
    index: usize,
}

/// What the runs' speeds do to one quantile.
pub struct SpeedEffect {
    /// The difference in slowness at the moments of the requests near the quantile.
    pub slowness: Difference,
    /// The change in the quantile for a change of one in slowness.
    pub slope: f64,
    pub slope_error: f64,
    /// Runs of one server differ by as much, so the difference is taken for drift.
    pub is_drift: bool,
    /// However few the runs, drift makes no larger difference in slowness than this.
    most_drift: f64,
    /// How much slower each run was than the others of its side.
    offsets: PerRun<f64>,
}

impl Speed {
    pub fn of(parts: &[Part]) -> Option<Self> {
        let classes: BTreeSet<_> = parts::pairings(parts)
            .flat_map(|pairing| pairing.classes.keys())
            .collect();
        let aligned = |metric| {
            let of_class = |class: &&crate::trace::Name| Aligned::of(parts, class, metric);
            Vec::from_iter(classes.iter().filter_map(of_class))
        };
        let mut classes = aligned(Metric::Tpot);
        // Replies that came whole have no TPOT.
        if classes.iter().map(Aligned::requests).sum::<usize>() < MIN_PAIRS {
            classes = aligned(Metric::E2e);
        }
        let runs = &classes.first()?.values;

        let (mut in_order, mut quickest, mut moments_us) = (Vec::new(), Vec::new(), Vec::new());
        for part in 0..parts.len() {
            let mut requests = Vec::new();
            for class in &classes {
                let indexes = 0..class.scheduled_us[part].len();
                requests.extend(indexes.map(|index| Request { class, index }));
            }
            let usual = |request: &Request| request.class.usual(part, request.index);
            requests.sort_by(|a, b| usual(a).total_cmp(&usual(b)));
            let count = MIN_PAIRS.max((UNDISTURBED * requests.len() as f64) as usize);
            quickest.push(Vec::from_iter(requests.iter().copied().take(count)));

            let time_us = |request: &Request| request.class.scheduled_us[part][request.index];
            requests.sort_by_key(time_us);
            let firsts = requests.iter().step_by(REQUESTS_AT_A_MOMENT);
            moments_us.push(firsts.map(time_us).collect());
            in_order.push(requests);
        }
        let slowness = |run, requests: &[Request]| {
            let of_request = |&Request { class, index }: &Request| {
                class.values[run][index] - class.usual(run.part, index)
            };
            let mut each: Vec<f64> = requests.iter().map(of_request).collect();
            quantile::of_unsorted(&mut each, 0.5).unwrap_or(0.0)
        };
        let by_moment = runs.map(|run, _| {
            let moments = in_order[run.part].chunks(REQUESTS_AT_A_MOMENT);
            moments.map(|requests| slowness(run, requests)).collect()
        });
        Some(Self {
            undisturbed: Difference::of(&runs.map(|run, _| slowness(run, &quickest[run.part]))),
            moments_us,
            by_moment,
        })
    }

    /// Whether the candidate's runs are slower as a whole than drift explains.
    pub fn is_slower(&self, level: f64) -> bool {
        self.moderated().is_positive(level)
    }

    fn moderated(&self) -> Difference {
        (self.undisturbed).moderated(USUAL_DRIFT.powi(2), USUAL_DRIFT_RUNS)
    }

    /// `values` are those of `aligned`, perhaps without their stalls.
    pub fn effect_on(
        &self,
        aligned: &Aligned,
        values: &Values,
        q: f64,
        tolerance: f64,
    ) -> SpeedEffect {
        let near = near_the_quantile(aligned, q);
        let mean_of = |part: usize, figure: &dyn Fn(usize) -> f64| match &near[part][..] {
            [] => 0.0,
            requests => requests.iter().map(|request| figure(*request)).mean(),
        };
        let levels = values.map(|run, values| mean_of(run.part, &|request| values[request]));
        let slowness = self.by_moment.map(|run, moments| {
            mean_of(run.part, &|request| {
                let time_us = aligned.scheduled_us[run.part][request];
                let begun = self.moments_us[run.part].partition_point(|us| *us <= time_us);
                moments.get(begun.saturating_sub(1)).copied().unwrap_or(0.0)
            })
        });
        let offsets = residuals(&slowness);
        let slowness = Difference::of(&slowness);
        let (slope, slope_error) = slope(&offsets, &residuals(&levels), slowness.freedom);

        // A server may be slower at its peak alone. That is no drift if its runs are otherwise
        // alike.
        let most = MOST_LOCAL_DRIFT * self.undisturbed.variance.sqrt();
        let whole = self.undisturbed;
        SpeedEffect {
            is_drift: whole.value < whole.margin(DRIFT_CHANCE).min(MOST_DRIFT * tolerance)
                && slowness.value.abs() < slowness.margin(DRIFT_CHANCE).min(most),
            most_drift: most.max(MOST_LOCAL_DRIFT * self.moderated().variance.sqrt()),
            offsets: offsets.map(|_, offset| offset.clamp(-most, most)),
            slowness,
            slope,
            slope_error,
        }
    }
}

impl SpeedEffect {
    /// The most of the quantile's change that drift could explain, for a test at this level.
    pub fn most_from_drift(&self, level: f64) -> f64 {
        let by_chance = self.slowness.margin(level).min(self.most_drift);
        let slowness = self.slowness.value.min(by_chance);
        self.slope * slowness + self.slope_error * slowness.abs()
    }

    /// Brings each run to the mean speed of its side.
    pub fn level_out(&self, values: &Values) -> Values {
        values.map(|run, values| {
            let excess = self.slope * self.offsets[run];
            values.iter().map(|value| value - excess).collect()
        })
    }
}

/// For each part, the requests whose usual value is near the quantile of all parts.
fn near_the_quantile(aligned: &Aligned, q: f64) -> Vec<Vec<usize>> {
    let requests_of = |part: usize| 0..aligned.scheduled_us[part].len();
    let parts = 0..aligned.scheduled_us.len();
    let usual_in = |part| requests_of(part).map(move |request| aligned.usual(part, request));
    let sorted = quantile::sorted(parts.clone().flat_map(usual_in));
    let reach = NEIGHBOURS + (q * (1.0 - q) / sorted.len() as f64).sqrt();
    let [low, high] = [q - reach, q + reach]
        .map(|q| quantile::quantile(&sorted, q.clamp(0.0, 1.0)).unwrap_or(0.0));
    let near_in = |part| {
        let is_near = |request: &usize| (low..=high).contains(&aligned.usual(part, *request));
        requests_of(part).filter(is_near).collect()
    };
    parts.map(near_in).collect()
}

/// A Bayesian linear regression through the origin: the slope, and its standard error.
fn slope(x: &PerRun<f64>, y: &PerRun<f64>, freedom: f64) -> (f64, f64) {
    let product =
        |a: &PerRun<f64>, b: &PerRun<f64>| a.iter().zip(b.iter()).map(|(a, b)| a * b).sum::<f64>();
    let (xx, xy, yy) = (product(x, x), product(x, y), product(y, y));
    if xx == 0.0 || freedom < 2.0 {
        return (USUAL_SLOPE, SLOPE_VARIANCE.sqrt());
    }
    let noise = ((yy - xy * xy / xx) / (freedom - 1.0)).max(f64::EPSILON);
    let precision = xx / noise + 1.0 / SLOPE_VARIANCE;
    let slope = (xy / noise + USUAL_SLOPE / SLOPE_VARIANCE) / precision;
    (slope.max(0.0), precision.powf(-0.5))
}
