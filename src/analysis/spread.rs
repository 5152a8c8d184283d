//! A sample reduced to its mean, its usual quantiles and the shape of its tail.

use serde::Serialize;

use super::profile::Point;
use super::quantile::Selection;

/// In rising order. They include those of a `Spread`.
const TAIL: [f64; 17] =
    [0.0, 0.1, 0.25, 0.5, 0.65, 0.75, 0.85, 0.9, 0.925, 0.95, 0.97, 0.98, 0.99, 0.995, 0.998, 0.999, 1.0];
const USUAL: [f64; 5] = [0.5, 0.9, 0.95, 0.99, 1.0];

#[derive(Clone, Debug, Serialize)]
pub struct Spread {
    pub count: usize,
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p95: f64,
    pub p99: f64,
    pub max: f64,
}

impl Spread {
    /// Every value is divided by `unit`.
    pub fn of<T: Copy + Into<f64>>(values: Vec<T>, unit: f64) -> Option<Self> {
        Some(Self::at(values, unit, &USUAL)?.0)
    }

    /// Also the values (`y`) at the quantiles (`x`) that the sample reaches.
    pub fn with_tail(values: Vec<f64>) -> Option<(Self, Vec<Point>)> {
        let (spread, mut tail) = Self::at(values, 1.0, &TAIL)?;
        tail.retain(|point| spread.count as f64 * (1.0 - point.x) >= 1.0);
        Some((spread, tail))
    }

    fn at<T: Copy + Into<f64>>(values: Vec<T>, unit: f64, quantiles: &[f64]) -> Option<(Self, Vec<Point>)> {
        let (count, sum) = (values.len(), values.iter().map(|value| (*value).into()).sum::<f64>());
        let mut selection = Selection::new(values);
        let points = quantiles.iter().map(|&x| Some(Point { x, y: selection.next_quantile(x)? / unit }));
        let points: Vec<Point> = points.collect::<Option<_>>()?;
        let [p50, p90, p95, p99, max] = USUAL.map(|q| points[points.partition_point(|point| point.x < q)].y);
        Some((Self { count, mean: sum / unit / count as f64, p50, p90, p95, p99, max }, points))
    }
}
