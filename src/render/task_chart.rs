//! The picture of one task's requests over time.

use maud::{Markup, html};

use super::text::printable;
use crate::analysis::TaskTimeline;
use crate::units::{counted, latency};

const WIDTH: f64 = 1000.0;

const LANE_HEIGHT: f64 = 14.0;

/// Requests that overlap are drawn in separate lanes, up to this many.
const MAX_LANES: usize = 12;

/// Draws all timelines to one scale.
pub fn draw_all(timelines: &[TaskTimeline]) -> Markup {
    let Some(last) = timelines.last() else {
        return html! {};
    };
    let longest_ms = timelines
        .iter()
        .map(|timeline| timeline.ms)
        .fold(1e-3, f64::max);
    html! {

        p.aside {
            "Class " (printable(&last.class)) ", from request " (last.id) ". "
            "Each bar is a request, pale until its first token. The gaps are the tools' time. "
            "Point at a bar for its times."
        }
        @for timeline in timelines { (draw(timeline, WIDTH / longest_ms)) }
    }
}

/// The first lane that is free when each request starts.
fn lanes(timeline: &TaskTimeline) -> Vec<usize> {
    let mut free_from_ms = [0.0; MAX_LANES];
    let lane_for = |(start_ms, end_ms): (f64, f64)| {
        let lane = free_from_ms
            .iter()
            .position(|free_ms| *free_ms <= start_ms + 1e-3)
            .unwrap_or(MAX_LANES - 1);
        free_from_ms[lane] = end_ms;
        lane
    };
    timeline
        .requests
        .iter()
        .map(|request| (request.start_ms, request.start_ms + request.e2e_ms))
        .map(lane_for)
        .collect()
}

fn draw(timeline: &TaskTimeline, pixels_per_ms: f64) -> Markup {
    let side = timeline
        .side
        .map(|side| side.to_string())
        .unwrap_or_default();
    let caption = format!(
        "{side} {}, {}",
        latency(timeline.ms),
        counted(timeline.requests.len(), "request")
    );
    let lanes = lanes(timeline);
    let height = lanes.iter().max().map_or(1, |last| last + 1) as f64 * LANE_HEIGHT;
    let pixels = |ms: f64| (ms * pixels_per_ms * 10.0).round() / 10.0;
    html! {
        figure class={ "timeline " (side) } {
            figcaption { (caption.trim()) }
            svg viewBox={ "0 0 " (WIDTH) " " (height) } role="img" aria-label=(caption.trim()) {
                @let rule_y = LANE_HEIGHT / 2.0 - 1.0;
                line.rule x1="0" x2=(pixels(timeline.ms)) y1=(rule_y) y2=(rule_y) {}
                @for (request, lane) in timeline.requests.iter().zip(lanes) {
                    @let waiting_ms = request.ttft_ms.unwrap_or(request.e2e_ms);
                    @let y = lane as f64 * LANE_HEIGHT;
                    g.failed[request.failed] {
                        title {
                            "at " (latency(request.start_ms)) ": E2E " (latency(request.e2e_ms))
                            @if let Some(ms) = request.ttft_ms { ", TTFT " (latency(ms)) }
                            @if request.failed { ", failed" }
                        }
                        rect.waiting x=(pixels(request.start_ms)) y=(y)
                            width=(pixels(request.e2e_ms).max(0.5)) height=(LANE_HEIGHT - 2.0) {}
                        rect x=(pixels(request.start_ms + waiting_ms)) y=(y)
                            width=(pixels((request.e2e_ms - waiting_ms).max(0.0)))
                            height=(LANE_HEIGHT - 2.0) {}
                    }
                }
            }
        }
    }
}
