//! When an agent's turns are due, on a server that takes a fixed time for each request.

use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::trace::{Manifest, Measurement, Outcome, Part, Row, Shape, Table, Time};

const SECOND_US: i64 = 1_000_000;

/// A row that took one second when it was recorded, and whose prompt ended in `last`.
fn turn(id: u64, at_s: i64, parent_id: Option<u64>, last: Part) -> Row {
    Row {
        id,
        arrival: Time(at_s * SECOND_US),
        shape: Shape {
            parent_id,
            parts: vec![last],
            part_bytes: vec![40],
            made_calls: true,
            ..Shape::default()
        },
        served: Measurement {
            input_tokens: Some(10),
            output_tokens: Some(10),
            e2e_us: Some(SECOND_US),
            outcome: Some(Outcome::Ok),
            ..Measurement::default()
        },
        ..Row::default()
    }
}

/// A request, a tool of 2 s, a person's pause of 60 s, and a tool of 4 s.
fn session() -> Vec<Row> {
    vec![
        turn(0, 0, None, Part::User),
        turn(1, 3, Some(0), Part::ToolResult),
        turn(2, 64, Some(1), Part::User),
        turn(3, 69, Some(2), Part::ToolResult),
    ]
}

/// The second at which each row is due, if the server takes `seconds` for the row of each id.
fn due_times(rows: &[Row], load: Load, seconds: impl Fn(u64) -> f64) -> Vec<f64> {
    let schedule = Schedule::new(
        Arc::new(Table::new(rows.to_vec(), Manifest::default())),
        load,
    )
    .unwrap();
    let mut feed = Feed::new(&schedule);
    let mut due = vec![-1.0; rows.len()];
    while let Some((request, ())) = feed.pop() {
        due[request.entry.row] = request.due_us as f64 / 1e6;
        let end_us = request.due_us + (seconds(rows[request.entry.row].id) * 1e6) as i64;
        feed.on_end(&request.entry, EndTimes::at(end_us), &());
    }
    due
}

#[test]
fn a_turn_follows_its_parent_by_the_recorded_time_on_a_slower_and_on_a_faster_server() {
    assert_eq!(
        due_times(&session(), Load::default(), |_| 1.0),
        [0.0, 3.0, 64.0, 69.0]
    );
    assert_eq!(
        due_times(&session(), Load::default(), |_| 10.0),
        [0.0, 12.0, 82.0, 96.0]
    );
    assert_eq!(
        due_times(&session(), Load::default(), |_| 0.5),
        [0.0, 2.5, 63.0, 67.5]
    );
}

#[test]
fn speed_divides_every_gap_and_the_cap_shortens_only_a_persons_pause() {
    let faster = Load {
        pace: Pace::Speed(2.0),
        ..Load::default()
    };
    assert_eq!(
        due_times(&session(), faster, |_| 1.0),
        [0.0, 2.0, 33.0, 36.0]
    );
    let capped = Load {
        max_pause: Some(Duration::from_secs(1)),
        ..Load::default()
    };
    assert_eq!(
        due_times(&session(), capped.clone(), |_| 1.0),
        [0.0, 3.0, 5.0, 10.0]
    );
    let schedule =
        Schedule::new(Arc::new(Table::new(session(), Manifest::default())), capped).unwrap();
    assert_eq!(
        schedule.entries.last().unwrap().scheduled_us,
        10 * SECOND_US
    );
}

#[test]
fn a_turn_waits_for_the_last_of_its_sub_agents() {
    let of_agent = |name, mut row: Row| {
        row.shape.session = Some(7);
        row.shape.agent_hash = name;
        row.shape.parent_agent_hash = name.map(|_| 7);
        row
    };
    let rows = [
        of_agent(None, turn(0, 0, None, Part::User)),
        of_agent(Some(1), turn(1, 2, None, Part::User)),
        of_agent(Some(2), turn(2, 3, None, Part::User)),
        of_agent(None, turn(3, 6, Some(0), Part::ToolResult)),
    ];
    assert_eq!(
        due_times(&rows, Load::default(), |_| 1.0),
        [0.0, 2.0, 3.0, 6.0]
    );
    assert_eq!(
        due_times(&rows, Load::default(), |id| if id == 1 {
            20.0
        } else {
            1.0
        }),
        [0.0, 2.0, 3.0, 24.0]
    );
    assert_eq!(
        due_times(&rows, Load::default(), |id| if id == 0 { 5.0 } else { 1.0 }),
        [0.0, 6.0, 7.0, 10.0]
    );
}

#[test]
fn a_turn_after_one_that_is_not_sent_keeps_the_time_that_it_took() {
    let mut rows = session();
    rows[1].served = Measurement {
        outcome: Some(Outcome::HttpError),
        output_tokens: None,
        ..rows[1].served.clone()
    };
    assert_eq!(
        due_times(&rows, Load::default(), |_| 2.0),
        [0.0, -1.0, 65.0, 71.0]
    );
}
