//! A line chart as inline SVG. Series differ in dash and marker as well as colour, and every point gives
//! its value on hover without any script. No two labels overlap.

use maud::{Markup, Render, html};
use unicode_width::UnicodeWidthStr;

use super::axis::Fitted;
pub use super::axis::{Axis, Scale};
use super::{printable, shortened};
use crate::analysis::{Point, Side};

const WIDTH: f64 = 340.0;
const HEIGHT: f64 = 204.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 8.0;
const BOTTOM: f64 = HEIGHT - 42.0;
/// The page cannot measure its text, so these allow for a wide font.
const LINE_HEIGHT: f64 = 14.0;
const DIGIT_WIDTH: f64 = 6.8;
const CAPITAL_WIDTH: f64 = 10.5;
const MAX_NAME_WIDTH: usize = 18;

fn text_width(text: &str) -> f64 {
    let wide = text.chars().filter(|c| c.is_uppercase() || "mw@%…".contains(*c)).count();
    text.width() as f64 * DIGIT_WIDTH + wide as f64 * (CAPITAL_WIDTH - DIGIT_WIDTH)
}

#[derive(Clone, Copy)]
pub enum Line {
    /// These two are at a value of `y`.
    Limit,
    Baseline,
    /// And these at a value of `x`.
    Passing,
    Efficient,
}

/// A line across the chart. Its label goes below the chart, since lines may lie close together.
pub struct Guide {
    /// The style sheet has a look for each.
    look: &'static str,
    is_upright: bool,
    label: String,
    at: f64,
}

impl Guide {
    pub fn new(line: Line, label: &str, at: f64) -> Self {
        let (look, is_upright) = match line {
            Line::Limit => ("limit", false),
            Line::Baseline => ("pinned", false),
            Line::Passing => ("passing", true),
            Line::Efficient => ("efficient", true),
        };
        Self { look, is_upright, label: printable(label), at }
    }
}

pub struct Series {
    /// The style sheet has a look for each side and router.
    look: String,
    /// Written beside its first point, where there is room.
    name: Option<String>,
    pub points: Vec<Point>,
}

impl Series {
    pub fn named(look: &str, points: Vec<Point>) -> Self {
        Self { look: look.into(), name: None, points }
    }

    pub fn of(side: Option<Side>, points: Vec<Point>) -> Self {
        Self::named(&side.map(|side| side.to_string()).unwrap_or_default(), points)
    }

    pub fn dot(look: &str, name: &str, point: Point) -> Self {
        Self { name: Some(printable(name)), ..Self::named(look, vec![point]) }
    }
}

pub struct Chart {
    pub title: String,
    pub x: Axis,
    pub y: Axis,
    pub series: Vec<Series>,
    pub guides: Vec<Guide>,
}

/// A rectangle: its left, top, right and bottom.
type Area = [f64; 4];

impl Chart {
    pub fn new(title: &str, x: Axis, y: Axis, series: Vec<Series>) -> Self {
        Self { title: printable(title), x, y, series, guides: Vec::new() }
    }

    /// Each name takes the first free place around its dot. One that finds none shows only on hover. The flag says that it
    /// is left of its dot.
    fn place_names(&self, x: &Fitted, y: &Fitted, left: f64) -> Vec<(String, Area, bool)> {
        let dot = |series: &Series| {
            let point = series.points.first()?;
            Some((shortened(series.name.as_ref()?, MAX_NAME_WIDTH), x.pixel(point.x), y.pixel(point.y)))
        };
        let dots: Vec<_> = self.series.iter().filter_map(dot).collect();
        let mut taken: Vec<Area> =
            dots.iter().map(|(_, x, y)| [x - 3.0, y - 3.0, x + 3.0, y + 3.0]).collect();
        let mut placed = Vec::new();
        for (name, x, y) in dots {
            let width = text_width(&name);
            let corners =
                [-0.5, -1.3, 0.3].into_iter().flat_map(|rise| [(x + 6.0, rise), (x - 6.0 - width, rise)]);
            let mut areas = corners
                .map(|(x, rise)| [x, y + rise * LINE_HEIGHT, x + width, y + (rise + 1.0) * LINE_HEIGHT]);
            let is_free = |own: &Area| {
                let meets = |other: &Area| {
                    own[0] < other[2] && other[0] < own[2] && own[1] < other[3] && other[1] < own[3]
                };
                own[0] >= left
                    && own[1] >= 0.0
                    && own[2] <= WIDTH
                    && own[3] <= BOTTOM + 4.0
                    && !taken.iter().any(meets)
            };
            if let Some(area) = areas.find(is_free) {
                taken.push(area);
                placed.push((name, area, area[0] < x));
            }
        }
        placed
    }
}

impl Render for Chart {
    fn render(&self) -> Markup {
        let points = self.series.iter().flat_map(|series| &series.points);
        if points.clone().next().is_none() {
            return html! {};
        }
        let guides = |is_upright| {
            self.guides.iter().filter(move |guide| guide.is_upright == is_upright).map(|guide| guide.at)
        };
        let y = Fitted::new(
            self.y.scale,
            points.clone().map(|point| point.y).chain(guides(false)),
            (BOTTOM, TOP),
        );
        let widest = y.ticks.iter().map(|tick| text_width(&y.scale.show(*tick))).fold(0.0, f64::max);
        let left = (widest + 22.0).max(52.0).round();
        let x = Fitted::new(self.x.scale, points.map(|point| point.x).chain(guides(true)), (left, RIGHT));
        let corner = |point: &Point| format!("{},{} ", x.pixel(point.x), y.pixel(point.y));
        let value = |point: &Point| {
            format!("{}: {} at {}", self.y.label, y.scale.show(point.y), x.scale.show(point.x))
        };
        html! {
            figure {
                figcaption { (self.title) }
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(self.title) {
                    @for tick in y.labelled_ticks(|_| LINE_HEIGHT) {
                        line.rule x1=(left) x2=(RIGHT) y1=(y.pixel(tick)) y2=(y.pixel(tick)) {}
                        text.end x=(left - 5.0) y=(y.pixel(tick) + 3.0) { (y.scale.show(tick)) }
                    }
                    @for tick in x.labelled_ticks(|label| text_width(label) + 3.0) {
                        text x=(x.pixel(tick)) y=(BOTTOM + 18.0) { (x.scale.show(tick)) }
                    }
                    text x=((left + RIGHT) / 2.0) y=(HEIGHT - 6.0) { (self.x.label) }
                    text transform={ "translate(10 " ((TOP + BOTTOM) / 2.0) ") rotate(-90)" } { (self.y.label) }
                    @for guide in &self.guides {
                        @let [x1, x2, y1, y2] = match guide.is_upright {
                            true => [x.pixel(guide.at), x.pixel(guide.at), TOP, BOTTOM],
                            false => [left, RIGHT, y.pixel(guide.at), y.pixel(guide.at)],
                        };
                        line class={ "guide " (guide.look) } x1=(x1) x2=(x2) y1=(y1) y2=(y2) {}
                    }
                    @for series in &self.series {
                        g class={ "series " (series.look) } {
                            polyline points=(series.points.iter().map(corner).collect::<String>()) {}
                            @for point in &series.points {
                                circle cx=(x.pixel(point.x)) cy=(y.pixel(point.y)) r="2" {
                                    title { (series.name.as_ref().unwrap_or(&series.look)) " " (value(point)) }
                                }
                            }
                        }
                    }
                    @for (name, area, is_left) in self.place_names(&x, &y, left) {
                        text.name.end[is_left] x=(area[if is_left { 2 } else { 0 }].round()) y=((area[3] - 3.5).round()) { (name) }
                    }
                }
                @if !self.guides.is_empty() {
                    p.guides { @for guide in &self.guides {
                        span { span class={ "key guide " (guide.look) } {} " " (guide.label) }
                    } }
                }
            }
        }
    }
}
