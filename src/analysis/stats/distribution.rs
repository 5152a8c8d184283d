//! A sample reduced to its mean, its reported quantiles and the shape of its tail.

use serde::Serialize;

use super::counted::Counted;
use super::quantile::{self, Selection};

/// The quantiles that give the shape of the tail, in rising order. They include those of
/// `REPORTED`.
const TAIL: [f64; 17] = [
    0.0, 0.1, 0.25, 0.5, 0.65, 0.75, 0.85, 0.9, 0.925, 0.95, 0.97, 0.98, 0.99, 0.995, 0.998, 0.999,
    1.0,
];
const REPORTED: [f64; 5] = [0.5, 0.9, 0.95, 0.99, 1.0];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub x: f64,
    pub y: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Distribution {
    pub count: usize,
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p95: f64,
    pub p99: f64,
    pub max: f64,
    /// The values (`y`) at the quantiles (`x`) that the sample reaches.
    #[serde(skip)]
    pub tail: Vec<Point>,
}

impl Distribution {
    /// Every value is divided by `unit`. The values are left in another order.
    pub fn of(values: &mut [f64], unit: f64) -> Option<Self> {
        Self::with_sum(values.iter().sum(), values, unit)
    }

    pub fn with_sum(sum: f64, values: &mut [f64], unit: f64) -> Option<Self> {
        let count = values.len();
        let mut selection = Selection::new(values);
        Self::new(count, sum, unit, |q| selection.next_quantile(q))
    }

    pub fn of_counted(values: &Counted, unit: f64) -> Option<Self> {
        let value = |rank| values.at_rank(rank).map_or(f64::INFINITY, f64::from);
        Self::new(values.len(), values.sum(), unit, |q| {
            quantile::at_rank(values.len(), q, value)
        })
    }

    fn new(
        count: usize,
        sum: f64,
        unit: f64,
        mut quantile: impl FnMut(f64) -> Option<f64>,
    ) -> Option<Self> {
        let points = TAIL.iter().map(|&x| {
            Some(Point {
                x,
                y: quantile(x)? / unit,
            })
        });
        let mut tail: Vec<Point> = points.collect::<Option<_>>()?;
        let [p50, p90, p95, p99, max] =
            REPORTED.map(|q| tail[tail.partition_point(|point| point.x < q)].y);
        tail.retain(|point| count as f64 * (1.0 - point.x) >= 1.0);
        Some(Self {
            count,
            mean: sum / unit / count as f64,
            p50,
            p90,
            p95,
            p99,
            max,
            tail,
        })
    }
}
