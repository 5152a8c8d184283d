//! Where values and their labels go along one side of a chart.

use crate::units;

const LEAST_LOGARITHMIC: f64 = 0.01;

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// An axis that starts at zero.
    Linear,
    /// An axis in whole steps, which starts near the lowest value.
    Whole,
    Doubling,
    Logarithmic,
    /// Quantiles, with each further nine given the same room.
    Tail,
}

#[derive(Clone)]
pub struct Axis {
    /// The label includes the unit.
    pub label: String,
    pub scale: Scale,
}

impl Axis {
    pub fn new(label: &str, scale: Scale) -> Self {
        Self {
            label: label.into(),
            scale,
        }
    }
}

impl Scale {
    fn position(self, value: f64) -> f64 {
        match self {
            Self::Linear | Self::Whole => value,
            Self::Doubling => value.max(1.0).log2(),
            Self::Logarithmic => value.max(LEAST_LOGARITHMIC).log10(),
            Self::Tail => -(1.0 - value).log10(),
        }
    }

    pub fn show(self, value: f64) -> String {
        match self {
            Self::Tail => format!("p{}", (value * 1000.0).round() / 10.0),
            _ if value.fract() == 0.0 => units::count(value as u64),
            _ => units::quantity(value),
        }
    }

    /// Round values whose first and last are the ends of the axis.
    fn ticks(self, lowest: f64, highest: f64) -> Vec<f64> {
        let up_to_highest = |all: &mut dyn Iterator<Item = f64>| {
            let mut ticks = Vec::new();
            let mut previous = f64::NEG_INFINITY;
            for tick in all {
                let is_needed = previous < highest || ticks.len() < 2;
                if !is_needed {
                    break;
                }
                ticks.push(tick);
                previous = tick;
            }
            ticks
        };
        match self {
            Self::Tail => up_to_highest(&mut [0.0, 0.5, 0.9, 0.99, 0.999].into_iter()),
            Self::Doubling => {
                let step = ((highest / lowest.max(1.0)).log2() / 5.0).ceil().max(1.0);
                up_to_highest(
                    &mut (0..).map(|index| lowest.max(1.0) * (step * f64::from(index)).exp2()),
                )
            }
            Self::Logarithmic => {
                let lowest = lowest.max(LEAST_LOGARITHMIC);
                let factors: &[f64] = if highest < 30.0 * lowest {
                    &[1.0, 2.0, 5.0]
                } else {
                    &[1.0]
                };
                let round = (-2..)
                    .flat_map(|power| factors.iter().map(move |factor| factor * 10f64.powi(power)));
                let first = round.clone().take_while(|tick| *tick <= lowest).count();
                up_to_highest(&mut round.skip(first.saturating_sub(1)))
            }
            Self::Linear => {
                let step = round_step(if highest > 0.0 { highest / 4.0 } else { 1.0 });
                up_to_highest(&mut (0..).map(|index| step * f64::from(index)))
            }
            Self::Whole => {
                let step = round_step(((highest - lowest) / 4.0).max(1.0));
                up_to_highest(
                    &mut (0..).map(|index| step * ((lowest / step).floor() + f64::from(index))),
                )
            }
        }
    }
}

/// 1, 2 or 5 times a power of ten.
fn round_step(rough: f64) -> f64 {
    let magnitude = 10f64.powf(rough.log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .find(|factor| factor * magnitude >= rough * 0.8)
        .unwrap_or(10.0)
        * magnitude
}

/// An axis fitted to its values and to a range of pixels.
pub struct Fitted {
    pub scale: Scale,
    pub ticks: Vec<f64>,
    pixels: (f64, f64),
}

impl Fitted {
    pub fn new(
        scale: Scale,
        values: impl Iterator<Item = f64> + Clone,
        pixels: (f64, f64),
    ) -> Self {
        Self {
            scale,
            ticks: scale.ticks(
                values.clone().fold(f64::MAX, f64::min),
                values.fold(0.0, f64::max),
            ),
            pixels,
        }
    }

    /// The ticks that get a label: every one, or every second, and so on, until each has the `room`
    /// that it needs.
    pub fn labelled_ticks(&self, room: impl Fn(&str) -> f64) -> Vec<f64> {
        let is_clear = |two: &[f64]| {
            let needed: f64 = two
                .iter()
                .map(|tick| room(&self.scale.show(*tick)) / 2.0)
                .sum();
            (self.pixel(two[1]) - self.pixel(two[0])).abs() >= needed
        };
        let every = |nth: usize| self.ticks.iter().copied().step_by(nth).collect::<Vec<_>>();
        (1..=self.ticks.len())
            .map(every)
            .find(|ticks| ticks.windows(2).all(is_clear))
            .unwrap_or_default()
    }

    pub fn pixel(&self, value: f64) -> f64 {
        let [start, end, at] = [self.ticks[0], self.ticks[self.ticks.len() - 1], value]
            .map(|value| self.scale.position(value));
        ((self.pixels.0 + (self.pixels.1 - self.pixels.0) * (at - start) / (end - start)) * 10.0)
            .round()
            / 10.0
    }
}
