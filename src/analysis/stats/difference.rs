//! The difference between the means of two small groups, such as the runs of each side.

use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

#[derive(Clone, Copy, Debug)]
pub struct Difference {
    /// The second group's mean less the first's.
    pub value: f64,
    pub standard_error: f64,
    freedom: f64,
}

impl Difference {
    /// Each group has at least two values. Their variance is pooled, as in Student's t-test:
    /// between identical servers it is the same on both sides.
    pub fn of([first, second]: &[Vec<f64>; 2]) -> Self {
        let squares = |group: &[f64]| group.variance() * (group.len() - 1) as f64;
        let freedom = (first.len() + second.len() - 2) as f64;
        let variance = (squares(first) + squares(second)) / freedom;
        Self {
            value: second.mean() - first.mean(),
            standard_error: (variance / first.len() as f64 + variance / second.len() as f64).sqrt(),
            freedom,
        }
    }

    /// Chance adds more than this to the value with the given probability.
    pub fn margin(&self, probability: f64) -> f64 {
        let students = StudentsT::new(0.0, 1.0, self.freedom).expect("each group has two values");
        students.inverse_cdf(1.0 - probability) * self.standard_error
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_margin_equals_that_of_a_table() {
        let difference = super::Difference::of(&[vec![1.0, 2.0, 3.0], vec![5.0, 6.0, 7.0]]);
        // The standard error is √(2/3), and t(0.95, 4) is 2.132.
        assert_eq!(
            (difference.value, (difference.margin(0.05) * 1e3).round()),
            (4.0, 1741.0)
        );
    }

    #[test]
    fn identical_sides_of_three_and_ten_runs_raise_no_more_false_alarms_than_stated() {
        use rand_distr::{Distribution, StandardNormal};
        let mut rng = crate::seed::rng(1);
        let mut is_alarm = || {
            let sides =
                [3, 10].map(|runs| StandardNormal.sample_iter(&mut rng).take(runs).collect());
            let difference = super::Difference::of(&sides);
            difference.value > difference.margin(0.002)
        };
        let alarms = (0..20_000).filter(|_| is_alarm()).count();
        assert!(
            (25..=60).contains(&alarms),
            "{alarms} where 40 are expected"
        );
    }
}
