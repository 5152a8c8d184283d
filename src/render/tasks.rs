//! The tables of a run's tasks and turns, and the picture of one task.

use std::collections::BTreeMap;

use maud::{Markup, html};

use super::grid::{Entry, Grid};
use super::printable;
use crate::analysis::{Summary, TaskTimeline};
use crate::units::{count, counted, latency, percent, quantity};

const WIDTH: f64 = 1000.0;
const LANE_HEIGHT: f64 = 14.0;
/// Requests that overlap get lanes of their own, up to this many.
const MAX_LANES: usize = 12;

pub fn tasks(summary: &Summary) -> Grid {
    let rows = summary.with_total().into_iter().filter_map(|class| {
        let tasks = class.tasks.as_ref()?;
        let turns = tasks.turns_per_task.as_ref();
        Some(vec![
            (&class.class).into(),
            count(tasks.tasks).into(),
            count(tasks.failed).into(),
            count(tasks.unmeasured).into(),
            Entry::or_dash(turns, |turns| quantity(turns.mean)),
            Entry::or_dash(turns, |turns| count(turns.max as u64)),
            Entry::or_dash(tasks.server_share, percent),
        ])
    });
    Grid::new(
        ["class", ">tasks", ">failed", ">not timed", ">turns per task", ">max", ">time on server"],
        rows,
    )
}

pub fn cached_by_turn(summary: &Summary) -> Grid {
    let groups: BTreeMap<u32, Option<u32>> =
        summary.total.cached_by_turn.iter().map(|group| (group.from_turn, group.to_turn)).collect();
    let rows =
        summary.with_total().into_iter().filter(|class| !class.cached_by_turn.is_empty()).map(|class| {
            let entry = |from: &u32| {
                let group = class.cached_by_turn.iter().find(|group| group.from_turn == *from);
                Entry::or_dash(group, |group| percent(group.cached_share))
            };
            [(&class.class).into()].into_iter().chain(groups.keys().map(entry)).collect()
        });
    let heading = |(from, to): (&u32, &Option<u32>)| match to {
        Some(to) if to == from => format!(">turn {from}"),
        Some(to) => format!(">{from}–{to}"),
        None => format!(">{from}+"),
    };
    Grid::new(["cached share".to_string()].into_iter().chain(groups.iter().map(heading)), rows)
}

/// All are drawn to one scale.
pub fn timelines(timelines: &[TaskTimeline]) -> Markup {
    let Some(last) = timelines.last() else { return html! {} };
    let longest_ms = timelines.iter().map(|timeline| timeline.ms).fold(1e-3, f64::max);
    html! {
        h2 { "The slowest task" }
        p.aside {
            "Class " (printable(&last.class)) ", from request " (last.id) ". Each bar is a request, pale until its "
            "first token. The gaps are the tools' time. Point at a bar for its times."
        }
        @for timeline in timelines { (draw(timeline, WIDTH / longest_ms)) }
    }
}

/// The first lane that is free when each request starts.
fn lanes(timeline: &TaskTimeline) -> Vec<usize> {
    let mut free_from_ms = [0.0; MAX_LANES];
    let place = |(start_ms, end_ms): (f64, f64)| {
        let lane =
            free_from_ms.iter().position(|free_ms| *free_ms <= start_ms + 1e-3).unwrap_or(MAX_LANES - 1);
        free_from_ms[lane] = end_ms;
        lane
    };
    timeline
        .requests
        .iter()
        .map(|request| (request.start_ms, request.start_ms + request.e2e_ms))
        .map(place)
        .collect()
}

fn draw(timeline: &TaskTimeline, pixels_per_ms: f64) -> Markup {
    let side = timeline.side.map(|side| side.to_string()).unwrap_or_default();
    let caption = format!("{side} {}, {}", latency(timeline.ms), counted(timeline.requests.len(), "request"));
    let lanes = lanes(timeline);
    let height = lanes.iter().max().map_or(1, |last| last + 1) as f64 * LANE_HEIGHT;
    let pixels = |ms: f64| (ms * pixels_per_ms * 10.0).round() / 10.0;
    html! {
        figure class={ "timeline " (side) } {
            figcaption { (caption.trim()) }
            svg viewBox={ "0 0 " (WIDTH) " " (height) } role="img" aria-label=(caption.trim()) {
                line.rule x1="0" x2=(pixels(timeline.ms)) y1=(LANE_HEIGHT / 2.0 - 1.0) y2=(LANE_HEIGHT / 2.0 - 1.0) {}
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
                            width=(pixels((request.e2e_ms - waiting_ms).max(0.0))) height=(LANE_HEIGHT - 2.0) {}
                    }
                }
            }
        }
    }
}
