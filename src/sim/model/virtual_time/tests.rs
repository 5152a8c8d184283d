use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::dispatch::Load;
use crate::sim::model::costs::Costs;
use crate::sim::model::router::Router;
use crate::trace::{Manifest, Measurement, Shape};
fn request(at_ms: i64, input: u32, output: u32) -> Row {
    Row {
        arrival: Time(at_ms * 1000),
        shape: Shape {
            stream: true,
            ..Shape::default()
        },
        served: Measurement {
            input_tokens: Some(input),
            output_tokens: Some(output),
            ..Measurement::default()
        },
        ..Row::default()
    }
}

fn exact() -> Settings {
    Settings {
        noise: 0.0,
        costs: Costs::plain(10.0, 0.0, 100.0),
        ..Settings::default()
    }
}

fn millis(us: Option<i64>) -> i64 {
    (us.unwrap() + 500) / 1000
}

#[test]
fn a_new_prompt_joins_the_batch_and_stalls_its_neighbour() {
    let rows = replay(&[request(0, 100, 10), request(25, 1000, 1)], exact());
    assert_eq!(
        [
            rows[0].served.ttft_us,
            rows[0].served.max_gap_us,
            rows[0].served.e2e_us,
            rows[1].served.ttft_us
        ]
        .map(millis),
        [20, 110, 210, 115]
    );
}

#[test]
fn requests_queue_for_a_slot_and_a_full_queue_refuses() {
    let rows = replay(
        &[request(0, 100, 5), request(0, 100, 5), request(0, 100, 5)],
        Settings {
            slots: 1,
            max_queue: 1,
            ..exact()
        },
    );
    assert_eq!(
        [rows[0].served.ttft_us, rows[1].served.ttft_us].map(millis),
        [20, 80]
    );
    assert_eq!(rows[2].served.outcome, Some(Outcome::HttpError));
}

#[test]
fn a_follow_up_waits_for_its_parent_or_for_the_turn_before_one_that_is_not_sent() {
    let turn = |id: u64, at_ms| {
        let mut row = Row {
            id,
            ..request(at_ms, 100, 10)
        };
        row.shape.parent_id = id.checked_sub(1);
        row
    };
    let mut trace = [turn(0, 0), turn(1, 5), turn(2, 10), turn(3, 900)];
    trace[1].served.input_tokens = None;
    let rows = replay(&trace, exact());
    assert_eq!(
        rows.iter()
            .map(|row| millis(Some(row.arrival.0)))
            .collect::<Vec<_>>(),
        [0, 5, 110, 900]
    );
    assert_eq!(rows[1].run.reason, Some(Reason::NoTokenCounts));
}

#[test]
fn a_closed_loop_sends_as_slots_come_free_and_ends_with_its_duration() {
    let trace = Arc::new(Table::new(
        vec![request(0, 100, 10); 9],
        Manifest::default(),
    ));
    let load = Load {
        pace: crate::dispatch::Pace::Concurrency(1),
        duration: Some(Duration::from_millis(300)),
        ..Load::default()
    };
    let run = run(
        &Schedule::new(trace, load).unwrap(),
        StopConditions::default(),
        exact(),
    );
    assert_eq!(
        run.rows
            .iter()
            .map(|row| millis(Some(row.arrival.0)))
            .collect::<Vec<_>>(),
        [0, 110, 220]
    );
    assert_eq!(
        run.manifest
            .replay
            .map(|record| (record.ended, record.planned)),
        Some((crate::trace::RunEnd::Duration, 3))
    );
}

#[test]
fn a_cached_prefix_is_not_computed_again() {
    let shared = |at_ms, last| Row {
        shape: Shape {
            block_tokens: Some(160),
            prefix_hashes: vec![1, last],
            ..request(at_ms, 320, 1).shape
        },
        ..request(at_ms, 320, 1)
    };
    let rows = replay(&[shared(0, 2), shared(1000, 3)], exact());
    assert_eq!(
        (
            rows[1].served.cached_tokens,
            millis(rows[0].served.ttft_us),
            millis(rows[1].served.ttft_us)
        ),
        (Some(160), 42, 26)
    );
}

#[test]
fn a_full_kv_cache_preempts_the_latest_request_which_is_then_computed_again() {
    let rows = replay(
        &[request(0, 100, 60), request(0, 100, 60)],
        Settings {
            kv_tokens: Some(260),
            cache_tokens: 0,
            ..exact()
        },
    );
    // Both requests have 30 tokens after 320 ms. The second then waits for 30 steps, and reads 130
    // tokens again.
    assert_eq!(
        [
            rows[0].served.e2e_us,
            rows[1].served.max_gap_us,
            rows[1].served.e2e_us
        ]
        .map(millis),
        [620, 323, 933]
    );
}

#[test]
fn a_cached_prompt_on_its_way_to_a_replica_does_not_turn_the_next_away() {
    let row = |at_ms: i64| {
        let mut row = request(at_ms, 1100, 9);
        (row.shape.block_tokens, row.shape.prefix_hashes) = (Some(1000), vec![7]);
        row.shape.session = Some(at_ms as u64);
        row
    };
    // When the third request is routed, the first is still decoding and the second has not been
    // queued.
    let trace = Arc::new(Table::new(
        [row(0), row(250), row(251)],
        Manifest::default(),
    ));
    let schedule = Schedule::new(trace, Load::default()).unwrap();
    let slow = Settings {
        costs: Costs {
            delay_ms: 100.0,
            ..exact().costs
        },
        ..exact()
    };
    let fleet = ModelledFleet::new(2, Router::Prefix);
    let run = run_fleet(
        &schedule,
        StopConditions::default(),
        &slow,
        fleet,
        Change::None,
    );
    assert_eq!(run.table().rows.get(2).served.cached_tokens, Some(1000));
}

#[test]
fn a_prefix_is_lost_to_eviction_and_to_a_router_that_does_not_know_it() {
    let row = |at_ms, prefix| {
        let mut row = request(at_ms, 200, 1);
        row.shape.block_tokens = Some(100);
        row.shape.prefix_hashes = vec![prefix, at_ms as u64 + 9];
        row
    };
    let trace = Arc::new(Table::new(
        [row(0, 1), row(1000, 2), row(2000, 3), row(3000, 1)],
        Manifest::default(),
    ));
    let schedule = Schedule::new(trace, Load::default()).unwrap();
    let cached = |replicas, router, kv_tokens| {
        let run = run_fleet(
            &schedule,
            StopConditions::default(),
            &Settings {
                kv_tokens,
                ..exact()
            },
            ModelledFleet::new(replicas, router),
            Change::None,
        );
        run.table().rows.get(3).served.cached_tokens.unwrap()
    };
    assert_eq!(
        [
            cached(1, Router::RoundRobin, Some(1000)),
            cached(1, Router::RoundRobin, Some(450))
        ],
        [100, 0]
    );
    assert_eq!(
        [
            cached(2, Router::RoundRobin, None),
            cached(2, Router::Prefix, None)
        ],
        [0, 100]
    );
}

#[test]
fn an_engine_that_prefills_first_stalls_its_neighbour_for_all_of_a_long_prompt() {
    let stalls = |prefills_first| {
        let settings = Settings {
            prefills_first,
            batch_tokens: 1000,
            ..exact()
        };
        let rows = replay(&[request(0, 100, 10), request(25, 3000, 3)], settings);
        [0, 1].map(|row| millis(rows[row].served.max_gap_us))
    };
    assert_eq!([stalls(false), stalls(true)], [[110, 10], [340, 10]]);
}

fn with_prefix(at_ms: i64, prefix: u64) -> Row {
    let mut row = request(at_ms, 1100, 20);
    row.shape.block_tokens = Some(1000);
    row.shape.prefix_hashes = vec![prefix, at_ms as u64 + 99];
    row
}

fn on_fleet(
    rows: Vec<Row>,
    settings: Settings,
    fleet: ModelledFleet,
    change: Change,
) -> ModelledRun {
    let trace = Arc::new(Table::new(rows, Manifest::default()));
    let schedule = Schedule::new(trace, Load::default()).unwrap();
    run_fleet(
        &schedule,
        StopConditions::default(),
        &settings,
        fleet,
        change,
    )
}

#[test]
fn the_hosts_memory_keeps_what_the_gpu_has_forgotten() {
    let cached = |host_cache_tokens| {
        let settings = Settings {
            kv_tokens: Some(1500),
            host_cache_tokens,
            ..exact()
        };
        let trace = [(0, 1), (1000, 2), (2000, 3), (3000, 1)].map(|(ms, own)| with_prefix(ms, own));
        replay(&trace, settings)[3].served.cached_tokens.unwrap()
    };
    assert_eq!([0, 2500, 5000].map(cached), [0, 0, 1000]);
}

#[test]
fn split_pools_add_a_transfer_and_spare_a_reply_its_neighbours_prompt() {
    let mut settings = exact();
    settings.costs.transfer_per_1000_tokens_ms = 30.0;
    let rows = vec![request(0, 100, 30), request(25, 1000, 1)];
    let split = ModelledFleet {
        prefill_replicas: 1,
        ..ModelledFleet::default()
    };
    let rows = on_fleet(rows, settings, split, Change::None).table().rows;
    let first = rows.get(0).served;
    assert_eq!(
        [first.ttft_us, first.max_gap_us, rows.get(1).served.ttft_us].map(millis),
        [23, 10, 148]
    );
}

#[test]
fn sglangs_router_sends_one_prefix_to_one_replica_until_it_is_far_busier() {
    let replicas_used = |router, gap_ms: i64| {
        let rows = (0..100)
            .map(|number| with_prefix(number * gap_ms, 1))
            .collect();
        let run = on_fleet(rows, exact(), ModelledFleet::new(3, router), Change::None);
        let mut requests = [0; 3];
        run.sent
            .iter()
            .for_each(|sent| requests[usize::from(sent.replica)] += 1);
        requests
    };
    assert_eq!(replicas_used(Router::Sglang, 50), [100, 0, 0]);
    assert!(replicas_used(Router::Sglang, 1)[1] > 0);
    assert_eq!(
        replicas_used(Router::LlmD, 1000).into_iter().max(),
        Some(100)
    );
}

#[test]
fn the_requests_of_a_lost_replica_start_again_on_another() {
    let rows = vec![request(0, 100, 100), request(1, 100, 1)];
    let two = ModelledFleet::new(2, Router::RoundRobin);
    let first = on_fleet(rows, exact(), two, Change::LossAt(500_000))
        .table()
        .rows
        .get(0)
        .served;
    assert_eq!([first.ttft_us, first.e2e_us].map(millis), [520, 1510]);
}
