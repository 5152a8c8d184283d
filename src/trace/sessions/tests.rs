use super::*;
use crate::trace::{Measurement, Part, Shape, Time};

fn link(rows: &[Row]) -> Vec<Link> {
    super::link(&rows.iter().cloned().collect())
        .iter()
        .collect()
}

fn turn(id: u64, hashes: &[u64], reply: u64) -> Row {
    let parts: Vec<_> = [Part::User, Part::Assistant]
        .into_iter()
        .cycle()
        .take(hashes.len())
        .collect();
    Row {
        id,
        shape: Shape {
            part_bytes: vec![10; parts.len()],
            parts,
            prefix_hashes: hashes.into(),
            reply_hash: Some(reply),
            ..Shape::default()
        },
        ..Row::default()
    }
}

#[test]
fn a_follow_up_links_to_the_row_whose_prompt_and_reply_it_holds() {
    let links = link(&[
        turn(1, &[1], 2),
        turn(2, &[1], 9),
        turn(3, &[1, 2, 3], 4),
        turn(4, &[1, 2, 3, 4, 5], 6),
        turn(5, &[1, 7, 8], 0),
    ]);
    assert_eq!(
        links
            .iter()
            .map(|link| link.parent.get())
            .collect::<Vec<_>>(),
        [None, None, Some(0), Some(2), None]
    );
    assert_eq!(links[3].session, links[0].session);
    assert_ne!(links[1].session, links[0].session);
}

#[test]
fn identical_conversations_stay_apart() {
    let links = link(&[
        turn(1, &[1], 2),
        turn(2, &[1], 2),
        turn(3, &[1, 2, 3], 4),
        turn(4, &[1, 2, 3], 4),
    ]);
    assert_ne!(links[2].session, links[3].session);
}

#[test]
fn a_shared_system_prompt_alone_makes_no_session_in_a_public_trace() {
    let row = |id, hashes: &[u64]| Row {
        id,
        shape: Shape {
            block_tokens: Some(10),
            prefix_hashes: hashes.into(),
            ..Shape::default()
        },
        served: Measurement {
            input_tokens: Some(hashes.len() as u32 * 10 - 5),
            ..Measurement::default()
        },
        ..Row::default()
    };
    let links = link(&[
        row(1, &[0, 1]),
        row(2, &[0, 2, 3]),
        row(3, &[0, 2, 4, 5]),
        row(4, &[0, 6, 7]),
    ]);
    let sessions: Vec<_> = links
        .iter()
        .map(|link| {
            links
                .iter()
                .position(|other| other.session == link.session)
                .unwrap()
        })
        .collect();
    assert_eq!(sessions, [0, 1, 1, 3]);
    assert!(links.iter().all(|link| link.parent.get().is_none()));
}

/// Takes a second from `at_s`, in session 7.
fn request(id: u64, at_s: i64, parts: &[Part], parent: Option<u64>) -> Row {
    Row {
        id,
        arrival: Time(at_s * 1_000_000),
        shape: Shape {
            tools: 1,
            parts: parts.into(),
            session: Some(7),
            application_hash: Some(1),
            made_calls: true,
            reply_keys: vec![id],
            parent_keys: parent.into_iter().collect(),
            ..Shape::default()
        },
        served: Measurement {
            e2e_us: Some(1_000_000),
            ..Measurement::default()
        },
        ..Row::default()
    }
}

const FIRST: &[Part] = &[Part::User];
const RESULTS: &[Part] = &[Part::User, Part::Assistant, Part::ToolResult];
const PERSON: &[Part] = &[Part::User, Part::Assistant, Part::User];

fn parents(links: &[Link]) -> Vec<Option<usize>> {
    links.iter().map(|link| link.parent.get()).collect()
}

fn last_of(mut row: Row) -> Row {
    row.shape.made_calls = false;
    row
}

fn of_sub_agent(name: u64, mut row: Row) -> Row {
    row.shape.agent_hash = Some(name);
    row.shape.parent_agent_hash = Some(7);
    row
}

#[test]
fn tool_results_continue_a_task_and_a_person_starts_one() {
    let links = link(&[
        request(10, 0, FIRST, None),
        last_of(request(11, 4, RESULTS, Some(10))),
        request(12, 65, PERSON, Some(11)),
        request(13, 66, RESULTS, Some(12)),
    ]);
    let summary: Vec<_> = links
        .iter()
        .map(|link| (link.task_start_id, link.task_requests, link.turn))
        .collect();
    assert_eq!(summary, [(10, 2, 1), (10, 0, 2), (12, 2, 3), (12, 0, 4)]);
    let delays: Vec<_> = links.iter().map(Link::delay_us).collect();
    assert_eq!(delays, [None, Some(3_000_000), Some(60_000_000), Some(0)]);
}

#[test]
fn sub_agents_fan_out_and_the_next_turn_waits_for_all_of_them() {
    let links = link(&[
        request(10, 0, FIRST, None),
        of_sub_agent(1, request(11, 2, FIRST, None)),
        of_sub_agent(2, last_of(request(12, 2, FIRST, None))),
        of_sub_agent(1, last_of(request(13, 8, RESULTS, Some(11)))),
        request(14, 11, RESULTS, Some(10)),
    ]);
    assert_eq!(parents(&links), [None, Some(0), Some(0), Some(1), Some(0)]);
    let joined: Vec<_> = links.iter().map(|link| link.joined_by.get()).collect();
    assert_eq!(joined, [None, None, Some(4), Some(4), None]);
    assert_eq!(
        (links[4].delay_us(), links[0].task_requests),
        (Some(2_000_000), 5)
    );
}

#[test]
fn a_sub_agent_in_the_background_is_waited_for_only_when_it_is_done() {
    let links = link(&[
        request(10, 0, FIRST, None),
        request(11, 1, RESULTS, Some(10)),
        of_sub_agent(1, request(12, 1, FIRST, None)),
        request(13, 3, RESULTS, Some(11)),
        of_sub_agent(1, last_of(request(14, 5, RESULTS, Some(12)))),
        request(15, 7, RESULTS, Some(13)),
    ]);
    assert_eq!(
        parents(&links),
        [None, Some(0), Some(0), Some(1), Some(2), Some(3)]
    );
    assert_eq!(
        [links[2].joined_by.get(), links[4].joined_by.get()],
        [None, Some(5)]
    );
}

#[test]
fn a_compacted_history_stays_in_its_task_and_a_request_for_a_title_stays_out() {
    let without_tools = |application, mut row: Row| {
        row.shape.tools = 0;
        row.shape.application_hash = Some(application);
        last_of(row)
    };
    let links = link(&[
        without_tools(2, request(9, 0, FIRST, None)),
        request(10, 0, FIRST, None),
        without_tools(3, request(11, 2, RESULTS, Some(10))),
        request(12, 3, FIRST, None),
    ]);
    assert_eq!(parents(&links), [None, None, Some(1), Some(2)]);
    assert_eq!([links[0].task_requests, links[1].task_requests], [1, 3]);
}

#[test]
fn a_key_that_every_reply_has_gives_way_to_one_that_tells_them_apart() {
    let mut rows = [
        request(10, 0, FIRST, None),
        request(11, 0, FIRST, None),
        request(12, 2, RESULTS, Some(10)),
    ];
    rows.iter_mut()
        .for_each(|row| row.shape.reply_keys.insert(0, 99));
    rows[2].shape.parent_keys.insert(0, 99);
    assert_eq!(parents(&link(&rows)), [None, None, Some(0)]);
}

#[test]
fn a_reply_that_fits_two_different_conversations_equally_well_joins_neither() {
    let mut rows = [
        request(10, 0, FIRST, None),
        request(11, 0, FIRST, None),
        request(12, 2, RESULTS, Some(77)),
    ];
    for row in &mut rows {
        row.shape.session = None;
        row.shape.reply_keys.push(99);
    }
    rows[2].shape.parent_keys.push(99);
    assert_eq!(parents(&link(&rows)), [None; 3]);
    rows[1].shape.application_hash = Some(2);
    assert_eq!(parents(&link(&rows)), [None, None, Some(0)]);
}

#[test]
fn a_sub_agent_that_is_taken_up_again_belongs_to_the_later_task() {
    let links = link(&[
        request(10, 0, FIRST, None),
        of_sub_agent(1, last_of(request(11, 2, FIRST, None))),
        last_of(request(12, 4, RESULTS, Some(10))),
        request(13, 60, PERSON, Some(12)),
        of_sub_agent(1, last_of(request(14, 62, PERSON, Some(11)))),
    ]);
    assert_eq!(
        links
            .iter()
            .map(|link| link.task_start_id)
            .collect::<Vec<_>>(),
        [10, 10, 10, 13, 13]
    );
}

#[test]
fn single_calls_under_one_session_name_are_tasks_of_their_own() {
    let links = link(&[
        request(10, 0, FIRST, None),
        request(11, 1, FIRST, None),
        request(12, 5, FIRST, None),
    ]);
    assert!(links.iter().all(|link| link.task_requests == 1));
}

#[test]
fn a_summary_that_comes_back_as_a_reply_continues_its_task() {
    let long = [RESULTS, &RESULTS[1..]].concat();
    let links = link(&[
        request(10, 0, FIRST, None),
        last_of(request(11, 2, &long, Some(10))),
        request(12, 3, PERSON, Some(11)),
    ]);
    assert_eq!(links[0].task_requests, 3);
}
