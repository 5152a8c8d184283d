//! A line chart as inline SVG. Series differ in dash and marker as well as colour, and every point
//! gives its value on hover without any script. No two labels overlap.

use maud::{Markup, Render, html};
use unicode_width::UnicodeWidthStr;

use super::axis::Fitted;
pub use super::axis::{Axis, Scale};
use super::text::{printable, shortened};
use crate::analysis::{Point, Side};

const WIDTH: f64 = 340.0;
const HEIGHT: f64 = 204.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 8.0;
const BOTTOM: f64 = HEIGHT - 42.0;
/// The page cannot measure its text, so the sizes of text allow for a wide font.
const LINE_HEIGHT: f64 = 14.0;
const DIGIT_WIDTH: f64 = 6.8;
const CAPITAL_WIDTH: f64 = 10.5;
const MAX_NAME_WIDTH: usize = 18;

fn text_width(text: &str) -> f64 {
    let wide = text
        .chars()
        .filter(|c| c.is_uppercase() || "mw@%…".contains(*c))
        .count();
    text.width() as f64 * DIGIT_WIDTH + wide as f64 * (CAPITAL_WIDTH - DIGIT_WIDTH)
}

#[derive(Clone, Copy)]
pub enum Line {
    /// A horizontal line at an SLO's limit or at the tolerance.
    Limit,
    /// A horizontal line at the baseline's value.
    Baseline,
    /// A vertical line at the highest level that passed.
    Passing,
    /// A vertical line at the most efficient level.
    Efficient,
}

/// A line across the chart. Its label goes below the chart, since lines may lie close together.
pub struct Guide {
    /// The style sheet has a class for each kind of line.
    css_class: &'static str,
    is_upright: bool,
    label: String,
    at: f64,
}

impl Guide {
    pub fn new(line: Line, label: &str, at: f64) -> Self {
        let (css_class, is_upright) = match line {
            Line::Limit => ("limit", false),
            Line::Baseline => ("pinned", false),
            Line::Passing => ("passing", true),
            Line::Efficient => ("efficient", true),
        };
        Self {
            css_class,
            is_upright,
            label: printable(label),
            at,
        }
    }
}

pub struct Series {
    /// The style sheet has a class for each side and router.
    css_class: String,
    /// The name is written beside the first point, if there is room.
    name: Option<String>,
    pub points: Vec<Point>,
}

impl Series {
    pub fn named(css_class: &str, points: Vec<Point>) -> Self {
        Self {
            css_class: css_class.into(),
            name: None,
            points,
        }
    }

    pub fn of(side: Option<Side>, points: Vec<Point>) -> Self {
        Self::named(
            &side.map(|side| side.to_string()).unwrap_or_default(),
            points,
        )
    }

    pub fn dot(css_class: &str, name: &str, point: Point) -> Self {
        Self {
            name: Some(printable(name)),
            ..Self::named(css_class, vec![point])
        }
    }
}

pub struct Chart {
    pub title: String,
    pub x: Axis,
    pub y: Axis,
    pub series: Vec<Series>,
    pub guides: Vec<Guide>,
}

#[derive(Clone, Copy)]
struct Rectangle {
    left: f64,
    top: f64,
    right: f64,
    bottom: f64,
}

impl Rectangle {
    fn overlaps(&self, other: &Self) -> bool {
        self.left < other.right
            && other.left < self.right
            && self.top < other.bottom
            && other.top < self.bottom
    }
}

struct Layout {
    x: Fitted,
    y: Fitted,
    left: f64,
}

/// The name of a dot, and where it is written.
struct DotLabel {
    name: String,
    area: Rectangle,
    is_left_of_dot: bool,
}

impl Chart {
    pub fn new(title: &str, x: Axis, y: Axis, series: Vec<Series>) -> Self {
        Self {
            title: printable(title),
            x,
            y,
            series,
            guides: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.series.iter().all(|series| series.points.is_empty())
    }

    /// Each name takes the first free spot around its dot. A name that finds none shows only on
    /// hover.
    fn label_dots(&self, x: &Fitted, y: &Fitted, left_edge: f64) -> Vec<DotLabel> {
        let mut dots = Vec::new();
        let mut taken = Vec::new();
        for series in &self.series {
            if let (Some(name), Some(point)) = (&series.name, series.points.first()) {
                let (x, y) = (x.pixel(point.x), y.pixel(point.y));
                dots.push((shortened(name, MAX_NAME_WIDTH), x, y));
                taken.push(Rectangle {
                    left: x - 3.0,
                    top: y - 3.0,
                    right: x + 3.0,
                    bottom: y + 3.0,
                });
            }
        }
        let mut labels = Vec::new();
        for (name, x, y) in dots {
            let width = text_width(&name);
            // A name goes beside its dot if it can, else above it, else below it.
            let tops = [-0.5, -1.3, 0.3].map(|lines| y + lines * LINE_HEIGHT);
            let mut spots = tops.into_iter().flat_map(|top| {
                [x + 6.0, x - 6.0 - width].map(|left| Rectangle {
                    left,
                    top,
                    right: left + width,
                    bottom: top + LINE_HEIGHT,
                })
            });
            let free_spot = spots.find(|spot| {
                let is_inside = spot.left >= left_edge
                    && spot.top >= 0.0
                    && spot.right <= WIDTH
                    && spot.bottom <= BOTTOM + 4.0;
                is_inside && !taken.iter().any(|other| spot.overlaps(other))
            });
            if let Some(area) = free_spot {
                taken.push(area);
                labels.push(DotLabel {
                    name,
                    area,
                    is_left_of_dot: area.left < x,
                });
            }
        }
        labels
    }

    /// Fits both axes to the data. The x axis starts at `left`, which leaves room for the labels of
    /// the y axis.
    fn layout(&self) -> Layout {
        let points = self.series.iter().flat_map(|series| &series.points);
        let guides = |is_upright| {
            self.guides
                .iter()
                .filter(move |guide| guide.is_upright == is_upright)
                .map(|guide| guide.at)
        };
        let y = Fitted::new(
            self.y.scale,
            points.clone().map(|point| point.y).chain(guides(false)),
            (BOTTOM, TOP),
        );
        let widest = y
            .ticks
            .iter()
            .map(|tick| text_width(&y.scale.show(*tick)))
            .fold(0.0, f64::max);
        let left = (widest + 22.0).max(52.0).round();
        let x = Fitted::new(
            self.x.scale,
            points.map(|point| point.x).chain(guides(true)),
            (left, RIGHT),
        );
        Layout { x, y, left }
    }
}

impl Render for Chart {
    fn render(&self) -> Markup {
        if self.is_empty() {
            return html! {};
        }
        let Layout { x, y, left } = self.layout();
        let corner = |point: &Point| format!("{},{} ", x.pixel(point.x), y.pixel(point.y));
        let value = |point: &Point| {
            format!(
                "{}: {} at {}",
                self.y.label,
                y.scale.show(point.y),
                x.scale.show(point.x)
            )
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
                    text transform={ "translate(10 " ((TOP + BOTTOM) / 2.0) ") rotate(-90)" } {
                        (self.y.label)
                    }
                    @for guide in &self.guides {
                        @let [x1, x2, y1, y2] = if guide.is_upright {
                            [x.pixel(guide.at), x.pixel(guide.at), TOP, BOTTOM]
                        } else {
                            [left, RIGHT, y.pixel(guide.at), y.pixel(guide.at)]
                        };
                        line class={ "guide " (guide.css_class) } x1=(x1) x2=(x2) y1=(y1) y2=(y2) {}
                    }
                    @for series in &self.series {
                        g class={ "series " (series.css_class) } {
                            @let corners: String = series.points.iter().map(corner).collect();
                            @let name = series.name.as_ref().unwrap_or(&series.css_class);
                            polyline points=(corners) {}
                            @for point in &series.points {
                                circle cx=(x.pixel(point.x)) cy=(y.pixel(point.y)) r="2" {
                                    title { (name) " " (value(point)) }
                                }
                            }
                        }
                    }
                    @for DotLabel { name, area, is_left_of_dot } in self.label_dots(&x, &y, left) {
                        @let anchor = if is_left_of_dot { area.right } else { area.left };
                        text.name.end[is_left_of_dot] x=(anchor.round())
                            y=((area.bottom - 3.5).round()) { (name) }
                    }
                }
                @if !self.guides.is_empty() {
                    p.guides { @for guide in &self.guides {
                        span { span class={ "key guide " (guide.css_class) } {} " " (guide.label) }
                    } }
                }
            }
        }
    }
}
