//! A line chart as inline SVG. Series differ in dash and marker as well as colour, and every point gives
//! its value on hover without any script.

use maud::{Markup, Render, html};

use super::printable;
use crate::analysis::{Point, Side};
use crate::units;

const WIDTH: f64 = 340.0;
const HEIGHT: f64 = 200.0;
const LEFT: f64 = 52.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 8.0;
const BOTTOM: f64 = HEIGHT - 38.0;
const LEAST_LOGARITHMIC: f64 = 0.01;

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// From zero.
    Linear,
    Doubling,
    Logarithmic,
    /// Quantiles, with each further nine given the same room.
    Tail,
}

#[derive(Clone)]
pub struct Axis {
    /// With its unit.
    pub label: String,
    pub scale: Scale,
}

impl Axis {
    pub fn new(label: &str, scale: Scale) -> Self {
        Self { label: label.into(), scale }
    }
}

/// A labelled line across the chart.
pub struct Guide {
    pub label: String,
    pub at: f64,
}

pub struct Series {
    /// The style sheet has a look for each side and router.
    name: String,
    pub points: Vec<Point>,
}

impl Series {
    pub fn named(name: &str, points: Vec<Point>) -> Self {
        Self { name: name.into(), points }
    }

    pub fn of(side: Option<Side>, points: Vec<Point>) -> Self {
        Self { name: side.map(|side| side.to_string()).unwrap_or_default(), points }
    }
}

impl Scale {
    fn position(self, value: f64) -> f64 {
        match self {
            Self::Linear => value,
            Self::Doubling => value.max(1.0).log2(),
            Self::Logarithmic => value.max(LEAST_LOGARITHMIC).log10(),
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
            Self::Logarithmic => {
                let lowest = lowest.max(LEAST_LOGARITHMIC);
                let factors: &[f64] = if highest < 30.0 * lowest { &[1.0, 2.0, 5.0] } else { &[1.0] };
                let round =
                    (-2..).flat_map(|power| factors.iter().map(move |factor| factor * 10f64.powi(power)));
                let first = round.clone().take_while(|tick| *tick <= lowest).count();
                up_to_highest(&mut round.skip(first.saturating_sub(1)))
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

pub struct Chart {
    pub title: String,
    pub x: Axis,
    pub y: Axis,
    pub series: Vec<Series>,
    /// At a value of `x`, and of `y`.
    pub upright: Vec<Guide>,
    pub level: Vec<Guide>,
}

impl Chart {
    pub fn new(title: &str, x: Axis, y: Axis, series: Vec<Series>) -> Self {
        Self { title: printable(title), x, y, series, upright: Vec::new(), level: Vec::new() }
    }
}

impl Render for Chart {
    fn render(&self) -> Markup {
        let points = self.series.iter().flat_map(|series| &series.points);
        if points.clone().next().is_none() {
            return html! {};
        }
        let x = Fitted::new(self.x.scale, points.clone().map(|point| point.x), (LEFT, RIGHT));
        let heights = points.map(|point| point.y).chain(self.level.iter().map(|guide| guide.at));
        let y = Fitted::new(self.y.scale, heights, (BOTTOM, TOP));
        let corner = |point: &Point| format!("{},{} ", x.pixel(point.x), y.pixel(point.y));
        let value = |point: &Point| {
            format!("{}: {} at {}", self.y.label, y.scale.show(point.y), x.scale.show(point.x))
        };
        html! {
            figure {
                figcaption { (self.title) }
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(self.title) {
                    @for &tick in &y.ticks {
                        line.rule x1=(LEFT) x2=(RIGHT) y1=(y.pixel(tick)) y2=(y.pixel(tick)) {}
                        text.end x=(LEFT - 5.0) y=(y.pixel(tick) + 3.0) { (y.scale.show(tick)) }
                    }
                    @for &tick in &x.ticks {
                        text x=(x.pixel(tick)) y=(BOTTOM + 14.0) { (x.scale.show(tick)) }
                    }
                    text x=((LEFT + RIGHT) / 2.0) y=(HEIGHT - 6.0) { (self.x.label) }
                    text transform={ "translate(10 " ((TOP + BOTTOM) / 2.0) ") rotate(-90)" } { (self.y.label) }
                    @for (place, guide) in self.upright.iter().enumerate() {
                        line.guide x1=(x.pixel(guide.at)) x2=(x.pixel(guide.at)) y1=(TOP) y2=(BOTTOM) {}
                        text.end x=(x.pixel(guide.at) - 3.0) y=(BOTTOM - 4.0 - 11.0 * place as f64) { (guide.label) }
                    }
                    @for guide in &self.level {
                        line.limit x1=(LEFT) x2=(RIGHT) y1=(y.pixel(guide.at)) y2=(y.pixel(guide.at)) {}
                        text.limit x=(LEFT + 3.0) y=(y.pixel(guide.at) - 3.0) { (printable(&guide.label)) }
                    }
                    @for series in &self.series {
                        @let side = &series.name;
                        g class={ "series " (side) } {
                            polyline points=(series.points.iter().map(corner).collect::<String>()) {}
                            @for point in &series.points {
                                circle cx=(x.pixel(point.x)) cy=(y.pixel(point.y)) r="2" {
                                    title { (side) " " (value(point)) }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}
