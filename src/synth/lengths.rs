//! How many tokens, or turns, something has. Flags and mixtures spell it with the same words.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use rand_distr::{Distribution, StandardNormal};

use crate::error::unknown_name;
use crate::trace::MAX_TOKENS;

const KEYS: [&str; 6] = ["min", "max", "mean", "stdev", "median", "sigma"];
const FORMS: &str =
    "expected a length such as 512, 100..900, mean=512,stdev=100 or median=512,sigma=0.6";
/// A distribution without explicit bounds is cut at this many standard deviations.
const WIDEST: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Even,
    Normal { mean: f64, stdev: f64 },
    LogNormal { median: f64, sigma: f64 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lengths {
    form: Form,
    min: u32,
    max: u32,
}

impl Lengths {
    pub const fn fixed(length: u32) -> Self {
        Self {
            form: Form::Even,
            min: length,
            max: length,
        }
    }

    /// `sigma` is the standard deviation of the logarithm.
    pub fn log_normal(median: u32, sigma: f64) -> Self {
        Self::bounded(
            Form::LogNormal {
                median: median.into(),
                sigma,
            },
            None,
            None,
        )
    }

    fn bounded(form: Form, min: Option<f64>, max: Option<f64>) -> Self {
        let whole = |value: f64| (value.round() as u32).clamp(1, MAX_TOKENS);
        let min = whole(min.unwrap_or(form.at(-WIDEST)));
        Self {
            form,
            min,
            max: whole(max.unwrap_or(form.at(WIDEST))),
        }
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let number = |text: &str| {
            text.trim()
                .replace('_', "")
                .parse::<f64>()
                .map_err(|_| FORMS.to_string())
        };
        if text.contains('=') {
            let pairs = text.split(',').map(|pair| {
                let (key, value) = pair.split_once('=').ok_or(FORMS)?;
                Ok((key.trim(), number(value)?))
            });
            return Self::of_keys(&pairs.collect::<Result<Vec<_>, String>>()?);
        }
        let range = text
            .split_once("..")
            .or(text.split_once('-').filter(|(min, _)| !min.is_empty()));
        let (min, max) = range.unwrap_or((text, text));
        Self::of_keys(&[("min", number(min)?), ("max", number(max)?)])
    }

    pub fn of_keys(given: &[(&str, f64)]) -> Result<Self, String> {
        for &(key, value) in given {
            let least = f64::from(u8::from(!["stdev", "sigma"].contains(&key)));
            let whole = key.len() == 3;
            if !KEYS.contains(&key) {
                return Err(unknown_name("key", key, &KEYS));
            }
            if !(least..=f64::from(MAX_TOKENS)).contains(&value) || whole && value.fract() != 0.0 {
                return Err(format!(
                    "{value} is out of range. Give a number from {least} to {MAX_TOKENS}"
                ));
            }
        }
        let [min, max, mean, stdev, median, sigma] = KEYS.map(|wanted| {
            given
                .iter()
                .rfind(|(key, _)| *key == wanted)
                .map(|(_, value)| *value)
        });
        if let Some((min, max)) = min.zip(max).filter(|(min, max)| min > max) {
            return Err(format!("min ({min}) is above max ({max}). Swap them"));
        }
        let form = match (mean, stdev, median, sigma) {
            (None, None, None, None) if min.is_some() && max.is_some() => Form::Even,
            (Some(mean), Some(stdev), None, None) => Form::Normal { mean, stdev },
            (None, None, Some(median), Some(sigma)) if sigma <= 5.0 => {
                Form::LogNormal { median, sigma }
            }
            (None, None, Some(_), Some(_)) => {
                return Err(
                    "sigma is the deviation of the logarithm, such as 0.6. Give at most 5".into(),
                );
            }
            _ => return Err("give min and max, mean and stdev, or median and sigma".into()),
        };
        match mean.or(median) {
            Some(centre)
                if min.is_some_and(|min| centre < min) || max.is_some_and(|max| centre > max) =>
            {
                Err(format!("{centre} lies outside min and max. Widen them"))
            }
            _ => Ok(Self::bounded(form, min, max)),
        }
    }

    pub fn max(self) -> u32 {
        self.max
    }

    pub fn mean(self) -> f64 {
        if self.form == Form::Even {
            return f64::midpoint(self.min.into(), self.max.into());
        }
        // The mean is sampled, since bounds and rounding leave no closed form.
        let mut rng = crate::seed::rng(0);
        (0..10_000)
            .map(|_| f64::from(self.draw(&mut rng)))
            .sum::<f64>()
            / 1e4
    }

    pub fn draw(self, rng: &mut ChaCha8Rng) -> u32 {
        match self.form {
            _ if self.min == self.max => self.min,
            Form::Even => rng.random_range(self.min..=self.max),
            form => (form.at(StandardNormal.sample(rng)).round() as u32).clamp(self.min, self.max),
        }
    }
}

impl Form {
    fn at(self, deviations: f64) -> f64 {
        match self {
            Self::Even => 1.0,
            Self::Normal { mean, stdev } => mean + stdev * deviations,
            Self::LogNormal { median, sigma } => median * (sigma * deviations).exp(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_form_has_its_bounds_and_its_mean() {
        let forms = [
            ("512", 512, 512, 512.0),
            ("100..900", 100, 900, 500.0),
            ("mean=500, stdev=200, min=400, max=600", 400, 600, 500.0),
            ("median=100,sigma=0.5", 22, 448, 113.3),
        ];
        for (text, min, max, mean) in forms {
            let lengths = Lengths::parse(text).unwrap();
            let mut rng = crate::seed::rng(1);
            let drawn: Vec<u32> = (0..20_000).map(|_| lengths.draw(&mut rng)).collect();
            assert_eq!(
                (drawn.iter().min(), drawn.iter().max()),
                (Some(&min), Some(&max)),
                "{text}"
            );
            assert!(
                (f64::from(drawn.iter().sum::<u32>()) / 2e4 / mean - 1.0).abs() < 0.01,
                "{text}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]
        #[test]
        fn whatever_is_accepted_can_be_drawn(
            text in r"((min|max|mean|stdev|median|sigma)=-?[0-9.e]{1,4},?){1,4}|[0-9.\-]{0,9}"
        ) {
            if let Ok(lengths) = Lengths::parse(&text) {
                prop_assert!((1..=MAX_TOKENS).contains(&lengths.draw(&mut crate::seed::rng(1))));
            }
        }
    }
}
