use rand::RngExt;

use super::fill;
use crate::dispatch::Demand;
use crate::seed;
use crate::trace::{CountSource, Loss, Measurement, Outcome, Row, Time};

const SECOND_US: i64 = 1_000_000;

fn served(id: u64, time_us: i64) -> Row {
    let served = Measurement {
        outcome: Some(Outcome::Ok),
        input_tokens: Some(900),
        output_tokens: Some(100),
        ..Measurement::default()
    };
    Row {
        id,
        arrival: Time(time_us),
        class: "chat-short".into(),
        served,
        ..Row::default()
    }
}

fn filled(rows: impl IntoIterator<Item = Row>) -> Vec<Row> {
    fill(rows.into_iter().collect()).iter().collect()
}

/// A hundred requests, 7 ms apart.
fn edited(edit: impl Fn(&mut Row)) -> Vec<Row> {
    filled((0..100).map(|id| {
        let mut row = served(id, id as i64 * 7001);
        edit(&mut row);
        row
    }))
}

fn having(rows: &[Row], loss: Loss) -> usize {
    rows.iter()
        .filter(|row| row.losses_when_sent().has(loss))
        .count()
}

fn busiest_second(rows: &[Row]) -> usize {
    crate::trace::window::peak_requests(rows.iter().map(|row| row.arrival.0), SECOND_US)
}

#[test]
fn a_coarse_clock_gives_the_peak_of_a_fine_one_whatever_its_tick() {
    let mut rng = seed::rng(1);
    let times: Vec<i64> = (0..72_000)
        .map(|_| rng.random_range(0..3600 * SECOND_US))
        .collect();
    let with_tick = |tick_us: i64| {
        filled(
            times
                .iter()
                .zip(0..)
                .map(|(us, id)| served(id, us / tick_us * tick_us)),
        )
    };
    let fine = with_tick(1);
    assert_eq!(having(&fine, Loss::SpreadTime), 0);
    for tick_us in [SECOND_US / 10, SECOND_US, 15 * SECOND_US, 60 * SECOND_US] {
        let coarse = with_tick(tick_us);
        assert!(
            busiest_second(&coarse).abs_diff(busiest_second(&fine)) <= 6,
            "{tick_us}"
        );
        assert_eq!(having(&coarse, Loss::SpreadTime), 72_000);
    }
    assert_eq!(
        having(&with_tick(300 * SECOND_US), Loss::CoarseTime),
        72_000
    );
}

#[test]
fn regular_traffic_stays_regular_and_a_scheduled_burst_stays_a_burst() {
    let regular = filled((0..100).map(|id| served(id, id as i64 / 10 * SECOND_US)));
    assert!(
        regular
            .iter()
            .all(|row| row.arrival.0 == row.id as i64 * 100_000)
    );
    let bursts = filled((0..500).map(|id| served(id, id as i64 / 50 * 10 * SECOND_US)));
    assert_eq!(busiest_second(&bursts), 50);
}

fn refuse(row: &mut Row, status: u16) {
    row.class = "chat-unknown".into();
    row.served = Measurement {
        outcome: Some(Outcome::HttpError),
        status: Some(status),
        ..Measurement::default()
    };
}

#[test]
fn requests_without_counts_and_refused_ones_take_their_classes_lengths_and_bad_ones_do_not() {
    let rows = edited(|row| match row.id % 10 {
        0 => {
            (row.class, row.served.input_tokens, row.served.output_tokens) =
                ("chat-unknown".into(), None, None)
        }
        1 => refuse(row, 429),
        2 => refuse(row, 503),
        3 => refuse(row, 400),
        _ => {}
    });
    let sent: Vec<_> = rows
        .iter()
        .filter_map(|row| Some((&*row.class, Demand::of(row).ok()?)))
        .collect();
    assert_eq!(sent.len(), 90);
    assert!(
        sent.iter().all(
            |(class, demand)| (*class, demand.input, demand.output) == ("chat-short", 900, 100)
        )
    );
    assert_eq!(
        [Loss::FilledLengths, Loss::Refused].map(|loss| having(&rows, loss)),
        [10, 20]
    );
}

#[test]
fn a_refusal_that_was_retried_counts_once() {
    let rows = edited(|row| {
        row.shape.prefix_hashes = vec![row.id / 2];
        if row.id % 2 == 0 {
            refuse(row, 429);
        }
    });
    assert_eq!(
        rows.iter().filter(|row| Demand::of(row).is_ok()).count(),
        50
    );
    assert_eq!(
        having(&rows, Loss::Refused) + having(&rows, Loss::RefusedUnsent),
        0
    );
}

#[test]
fn a_few_served_requests_do_not_stand_for_many() {
    let rows = edited(|row| {
        if row.id >= 5 {
            refuse(row, 429);
        }
    });
    assert_eq!(having(&rows, Loss::RefusedUnsent), 95);
}

#[test]
fn estimates_count_as_lengths_only_if_the_exact_counts_agree() {
    let with_estimates_of = |tokens| {
        let rows = edited(|row| {
            if row.id % 2 == 0 {
                (row.served.output_tokens, row.served.output_source) =
                    (Some(tokens), Some(CountSource::Estimate));
            }
        });
        [Loss::EstimatedCounts, Loss::CheckedEstimates].map(|loss| having(&rows, loss))
    };
    assert_eq!(
        [10, 95, 1000].map(with_estimates_of),
        [[50, 0], [0, 50], [50, 0]]
    );
}

#[test]
fn cached_counts_become_shared_prefixes() {
    let rows = edited(|row| row.served.cached_tokens = Some(640));
    let [earlier, later] = [&rows[7], &rows[8]].map(|row| &row.shape.prefix_hashes);
    assert_eq!(
        earlier
            .iter()
            .zip(later)
            .take_while(|(a, b)| a == b)
            .count()
            * 64,
        640
    );
}

#[test]
fn only_a_class_with_several_models_is_split() {
    let rows = edited(|row| {
        row.shape.model = Some(if row.id % 4 == 1 { "small" } else { "big" }.into());
        row.class = if row.id % 2 == 1 { "chat" } else { "rag" }.into();
    });
    let classes: Vec<&str> = rows[..4].iter().map(|row| &*row.class).collect();
    assert_eq!(classes, ["rag", "chat@small", "rag", "chat@big"]);
}

#[test]
fn a_sessions_next_request_is_no_proof_of_a_retry() {
    let rows = edited(|row| {
        row.shape.session = Some(row.id % 3);
        if row.id % 2 == 0 {
            refuse(row, 429);
        }
    });
    assert_eq!(having(&rows, Loss::Refused), 50);
}

#[test]
fn a_zero_stands_for_a_missing_count_unless_the_class_has_no_other() {
    let rows = edited(|row| match row.id % 4 {
        0 => (row.served.input_tokens, row.served.output_tokens) = (Some(0), Some(0)),
        1 => row.served.output_tokens = Some(0),
        _ => {}
    });
    assert!(
        rows.iter().all(
            |row| (row.served.input_tokens, row.served.output_tokens) == (Some(900), Some(100))
        )
    );
    assert_eq!(
        having(
            &edited(|row| row.served.output_tokens = Some(0)),
            Loss::FilledLengths
        ),
        0
    );
}

#[test]
fn a_miss_does_not_change_the_prefix_that_hits_share() {
    let rows =
        edited(|row| row.served.cached_tokens = Some(if row.id % 10 == 5 { 0 } else { 640 }));
    assert_eq!(
        rows[1].shape.prefix_hashes[..10],
        rows[99].shape.prefix_hashes[..10]
    );
    assert_ne!(
        rows[1].shape.prefix_hashes[0],
        rows[95].shape.prefix_hashes[0]
    );
}

#[test]
fn finer_times_among_coarse_ones_do_not_hide_the_tick() {
    let start_us = 1_800_000_000 * SECOND_US;
    let with = |tick_us: i64, minutes: i64, one_fine_in: u64| {
        let mut rng = seed::rng(1);
        let row = |id: u64| {
            let us = rng.random_range(0..minutes * 60 * SECOND_US);
            served(
                id,
                start_us
                    + if id % one_fine_in == one_fine_in - 1 {
                        us
                    } else {
                        us / tick_us * tick_us
                    },
            )
        };
        filled((0..minutes as u64 * 1200).map(row))
    };
    for one_fine_in in [5000, 100, 2] {
        assert!(
            busiest_second(&with(60 * SECOND_US, 10, one_fine_in)) < 45,
            "{one_fine_in}"
        );
        assert!(
            having(&with(SECOND_US, 10, one_fine_in), Loss::SpreadTime) >= 6000,
            "{one_fine_in}"
        );
    }
    assert_eq!(
        having(&with(300 * SECOND_US, 20, u64::MAX), Loss::CoarseTime),
        24_000
    );
    assert_eq!(
        having(&with(60 * SECOND_US, 1, u64::MAX), Loss::CoarseTime),
        1200
    );
}

#[test]
fn crowds_at_every_whole_minute_of_a_clock_in_seconds_may_be_a_second_clock() {
    let mut rng = seed::rng(1);
    let row = |id: u64| {
        let tick_us = if id.is_multiple_of(2) {
            SECOND_US
        } else {
            60 * SECOND_US
        };
        served(id, rng.random_range(0..600 * SECOND_US) / tick_us * tick_us)
    };
    assert_eq!(
        having(&filled((0..12_000).map(row)), Loss::CoarseTime),
        12_000
    );
}
