//! The difference between the sides in a figure that each run has, by a two-way analysis of
//! variance with the factors part and side. With one part that is Student's t-test, and with one
//! run of each part a side it is the paired t-test.

use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

use super::per_run::PerRun;
use crate::analysis::verdict::{BySide, Side};

#[derive(Clone, Copy, Debug)]
pub struct Difference {
    /// The candidate's mean less the baseline's.
    pub value: f64,
    /// The variance of one run's figure.
    pub variance: f64,
    pub freedom: f64,
    /// The variance of `value` is `variance` over this.
    weight: f64,
}

/// The difference within the parts, and the sum of their weights.
fn within_parts(figures: &PerRun<f64>) -> (f64, f64) {
    let (mut sum, mut weights) = (0.0, 0.0);
    for part in &figures.0 {
        let weight = 1.0 / (1.0 / part.baseline.len() as f64 + 1.0 / part.candidate.len() as f64);
        sum += weight * (part.candidate.iter().mean() - part.baseline.iter().mean());
        weights += weight;
    }
    (sum / weights, weights)
}

/// What is left of each run's figure once its part and its side are allowed for.
pub fn residuals(figures: &PerRun<f64>) -> PerRun<f64> {
    let (difference, _) = within_parts(figures);
    let as_baseline = figures.map(|run, figure| match run.side {
        Side::Baseline => *figure,
        Side::Candidate => figure - difference,
    });
    let level = |part: &BySide<Vec<f64>>| part.baseline.iter().chain(&part.candidate).mean();
    let levels: Vec<f64> = as_baseline.0.iter().map(level).collect();
    as_baseline.map(|run, figure| figure - levels[run.part])
}

impl Difference {
    /// There are at least three runs.
    pub fn of(figures: &PerRun<f64>) -> Self {
        let (value, weight) = within_parts(figures);
        let parts = figures.0.len();
        let runs = figures.runs();
        let repeats = runs.each(|runs| runs - parts);
        let squares = |errors: &mut dyn Iterator<Item = &f64>| errors.map(|e| e * e).sum::<f64>();

        // Repeats show chance alone. Without enough of them, a loss that only some parts have
        // cannot be told from chance, and counts as chance.
        let mut freedom = repeats.baseline + repeats.candidate;
        let errors = if freedom + 1 >= parts {
            figures.map(|run, figure| figure - figures.0[run.part][run.side].iter().mean())
        } else {
            freedom += parts - 1;
            residuals(figures)
        };
        let mut variance = squares(&mut errors.iter()) / freedom as f64;

        // One wild run moves the mean of a small side, and would be lost in the pooled variance.
        for side in Side::BOTH {
            if (1..repeats[side.other()]).contains(&repeats[side]) {
                variance = variance.max(squares(&mut errors.of_side(side)) / repeats[side] as f64);
            }
        }
        Self {
            value,
            variance,
            freedom: freedom as f64,
            weight,
        }
    }

    /// A moderated t: few runs give only a rough variance, so it is averaged with one from
    /// elsewhere that counts as `freedom` more runs. Runs that clearly scatter more keep their own.
    pub fn moderated(self, variance: f64, freedom: f64) -> Self {
        const CLEARLY_MORE: f64 = 3.0;
        if self.variance > CLEARLY_MORE * variance {
            return self;
        }
        let all = self.freedom + freedom;
        Self {
            variance: (self.variance * self.freedom + variance * freedom) / all,
            freedom: all,
            ..self
        }
    }

    pub fn standard_error(&self) -> f64 {
        (self.variance / self.weight).sqrt()
    }

    /// Chance adds more than this many standard errors with the given probability.
    pub fn critical_t(&self, probability: f64) -> f64 {
        let students = StudentsT::new(0.0, 1.0, self.freedom).expect("there are three runs");
        students.inverse_cdf(1.0 - probability)
    }

    /// Chance adds more than this to the value with the given probability.
    pub fn margin(&self, probability: f64) -> f64 {
        self.critical_t(probability) * self.standard_error()
    }

    /// A one-sided test that the difference is above zero.
    pub fn is_positive(&self, level: f64) -> bool {
        self.value > self.margin(level)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(baseline: &[f64], candidate: &[f64]) -> BySide<Vec<f64>> {
        BySide {
            baseline: baseline.into(),
            candidate: candidate.into(),
        }
    }

    #[test]
    fn margins_equal_those_of_a_table() {
        let rounded = |parts| {
            let difference = Difference::of(&PerRun(parts));
            (difference.value, (difference.margin(0.05) * 1e3).round())
        };
        // The standard error is √(2/3), and t(0.95, 4) is 2.132.
        assert_eq!(
            rounded(vec![part(&[1.0, 2.0, 3.0], &[5.0, 6.0, 7.0])]),
            (4.0, 1741.0)
        );
        // The pairs differ by 3, 4 and 5. The standard error is √(1/3), and t(0.95, 2) is 2.920.
        assert_eq!(
            rounded(vec![
                part(&[10.0], &[13.0]),
                part(&[50.0], &[54.0]),
                part(&[0.0], &[5.0])
            ]),
            (4.0, 1686.0)
        );
    }

    #[test]
    fn identical_sides_of_three_and_ten_runs_raise_no_more_false_alarms_than_stated() {
        use rand_distr::{Distribution, StandardNormal};
        let mut rng = crate::seed::rng(1);
        let mut is_alarm = || {
            let runs: Vec<f64> = StandardNormal.sample_iter(&mut rng).take(13).collect();
            Difference::of(&PerRun(vec![part(&runs[..3], &runs[3..])])).is_positive(0.002)
        };
        let alarms = (0..20_000).filter(|_| is_alarm()).count();
        assert!((1..=40).contains(&alarms), "{alarms} where 40 are allowed");
    }
}
