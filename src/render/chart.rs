//! A line chart as inline SVG. Series differ in dash and marker as well as colour, and every point gives
//! its value on hover without any script.

use maud::{Markup, html};

use crate::analysis::{Point, Side};
use crate::units;

const WIDTH: f64 = 340.0;
const HEIGHT: f64 = 200.0;
const LEFT: f64 = 52.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 8.0;
const BOTTOM: f64 = HEIGHT - 38.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// From zero.
    Linear,
    Doubling,
    /// Quantiles, with each further nine given the same room.
    Tail,
}

pub struct Axis {
    /// With its unit.
    pub label: String,
    pub scale: Scale,
}

pub struct Series {
    pub side: Option<Side>,
    pub points: Vec<Point>,
}

impl Scale {
    fn position(self, value: f64) -> f64 {
        match self {
            Self::Linear => value,
            Self::Doubling => value.max(1.0).log2(),
            Self::Tail => -(1.0 - value).log10(),
        }
    }

    fn show(self, value: f64) -> String {
        match self {
            Self::Tail => format!("p{}", (value * 1000.0).round() / 10.0),
            _ if value.fract() == 0.0 => units::count(value as u64),
            _ => units::quantity(value),
        }
    }

    /// Round values whose first and last are the ends of the axis.
    fn ticks(self, lowest: f64, highest: f64) -> Vec<f64> {
        let up_to_highest = |all: &mut dyn Iterator<Item = f64>| {
            let mut previous = f64::NEG_INFINITY;
            all.enumerate()
                .take_while(|(place, tick)| std::mem::replace(&mut previous, *tick) < highest || *place < 2)
                .map(|(_, tick)| tick)
                .collect()
        };
        match self {
            Self::Tail => up_to_highest(&mut [0.0, 0.5, 0.9, 0.99, 0.999].into_iter()),
            Self::Doubling => {
                let step = ((highest / lowest.max(1.0)).log2() / 5.0).ceil().max(1.0);
                up_to_highest(&mut (0..).map(|place| lowest.max(1.0) * (step * f64::from(place)).exp2()))
            }
            Self::Linear => {
                let rough = if highest > 0.0 { highest / 4.0 } else { 1.0 };
                let magnitude = 10f64.powf(rough.log10().floor());
                let step = [1.0, 2.0, 5.0]
                    .into_iter()
                    .find(|factor| factor * magnitude >= rough * 0.8)
                    .unwrap_or(10.0)
                    * magnitude;
                up_to_highest(&mut (0..).map(|place| step * f64::from(place)))
            }
        }
    }
}

/// An axis fitted to its values and to a stretch of the picture.
struct Fitted {
    scale: Scale,
    ticks: Vec<f64>,
    pixels: (f64, f64),
}

impl Fitted {
    fn new(scale: Scale, values: impl Iterator<Item = f64> + Clone, pixels: (f64, f64)) -> Self {
        Self {
            scale,
            ticks: scale.ticks(values.clone().fold(f64::MAX, f64::min), values.fold(0.0, f64::max)),
            pixels,
        }
    }

    fn pixel(&self, value: f64) -> f64 {
        let [start, end, at] =
            [self.ticks[0], self.ticks[self.ticks.len() - 1], value].map(|value| self.scale.position(value));
        ((self.pixels.0 + (self.pixels.1 - self.pixels.0) * (at - start) / (end - start)) * 10.0).round()
            / 10.0
    }
}

pub fn line_chart(title: &str, x_axis: &Axis, y_axis: &Axis, series: &[Series]) -> Markup {
    let points = series.iter().flat_map(|series| &series.points);
    if points.clone().next().is_none() {
        return html! {};
    }
    let x = Fitted::new(x_axis.scale, points.clone().map(|point| point.x), (LEFT, RIGHT));
    let y = Fitted::new(y_axis.scale, points.map(|point| point.y), (BOTTOM, TOP));
    let path = |series: &Series| {
        series
            .points
            .iter()
            .map(|point| format!("{},{} ", x.pixel(point.x), y.pixel(point.y)))
            .collect::<String>()
    };
    html! {
        figure {
            figcaption { (title) }
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(title) {
                @for &tick in &y.ticks {
                    line.rule x1=(LEFT) x2=(RIGHT) y1=(y.pixel(tick)) y2=(y.pixel(tick)) {}
                    text.end x=(LEFT - 5.0) y=(y.pixel(tick) + 3.0) { (y.scale.show(tick)) }
                }
                @for &tick in &x.ticks {
                    text x=(x.pixel(tick)) y=(BOTTOM + 14.0) { (x.scale.show(tick)) }
                }
                text x=((LEFT + RIGHT) / 2.0) y=(HEIGHT - 6.0) { (x_axis.label) }
                text transform={ "translate(10 " ((TOP + BOTTOM) / 2.0) ") rotate(-90)" } { (y_axis.label) }
                @for series in series {
                    @let side = series.side.map(|side| side.to_string()).unwrap_or_default();
                    g class={ "series " (side) } {
                        polyline points=(path(series)) {}
                        @for point in &series.points {
                            circle cx=(x.pixel(point.x)) cy=(y.pixel(point.y)) r="2" {
                                title { (side) " " (y_axis.label) ": " (y.scale.show(point.y)) " at " (x.scale.show(point.x)) }
                            }
                        }
                    }
                }
            }
        }
    }
}
