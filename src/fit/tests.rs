//! Fits to runs of a simulated server whose settings the fit is not told.

use std::sync::Arc;

use proptest::prelude::*;

use super::*;
use crate::dispatch::{Load, Pace, Schedule, StopConditions};
use crate::seed;
use crate::sim::model::costs::{Batch, Costs};
use crate::sim::model::virtual_time;
use crate::synth::{Arrivals, ClassSpec, Lengths, Spec};
use crate::trace::{Outcome, Row};

fn usual_server() -> Settings {
    Settings {
        slots: 12,
        batch_tokens: 512,
        costs: Costs::plain(20.0, 0.5, 80.0),
        ..Settings::default()
    }
}

fn run(requests: usize, pace: Pace) -> Table {
    run_on(usual_server(), requests, pace)
}

fn run_on(server: Settings, requests: usize, pace: Pace) -> Table {
    let load = Load {
        pace,
        ..Load::default()
    };
    run_under(server, requests, load)
}

fn run_under(server: Settings, requests: usize, load: Load) -> Table {
    let classes = vec![ClassSpec::new(
        "chat",
        1.0,
        Lengths::log_normal(600, 0.7),
        Lengths::log_normal(40, 0.5),
    )];
    let trace = Spec {
        requests,
        rate: 4.0,
        arrivals: Arrivals::POISSON,
        classes,
        seed: 0,
    }
    .table()
    .unwrap();
    let schedule = Schedule::new(Arc::new(trace), load).unwrap();
    virtual_time::run(&schedule, StopConditions::default(), server)
}

#[test]
fn a_moderate_and_a_saturating_run_give_the_servers_limits_and_costs() {
    let model = fit(
        &[run(300, Pace::Speed(1.0)), run(300, Pace::Concurrency(40))],
        Layout::default(),
    )
    .unwrap();
    assert_eq!(
        (model.limits.max_running, model.limits.batch_tokens),
        (Some(12), 512),
        "{model:?}"
    );
    // The server takes 26 ms for a step of twelve requests, and 40 ms more with 500 prompt tokens.
    let full = Batch {
        requests: 12,
        context_tokens: 8000,
        prefill_tokens: 500,
        prefill_attention: 250_000.0,
        loaded_tokens: 0,
    };
    let [decode_ms, prefill_ms] = model.costs.of_step_ms(&full);
    assert!(
        (25.0..27.0).contains(&decode_ms) && (38.0..43.0).contains(&prefill_ms),
        "{model:?}"
    );
    assert!(
        model.held_out_error.ttft < 0.08 && model.held_out_error.tpot < Some(0.05),
        "{model:?}"
    );
}

#[test]
fn too_few_requests_a_failing_server_and_a_prediction_are_refused() {
    let changed = |change: fn(&mut Row)| {
        let run = run(100, Pace::Speed(1.0));
        run.with_rows(
            run.rows
                .iter()
                .map(|mut row| (change(&mut row), row).1)
                .collect(),
        )
    };
    for (table, message) in [
        (run(20, Pace::Speed(1.0)), "a fit needs 40"),
        (
            changed(|row| {
                row.served.outcome = Some(if row.id % 2 == 0 {
                    Outcome::Ok
                } else {
                    Outcome::Timeout
                })
            }),
            "failed",
        ),
        (
            changed(|row| row.run.predicted = true),
            "it is a prediction",
        ),
        (changed(|row| row.served.e2e_us = None), "no latencies"),
    ] {
        assert!(
            fit(&[table], Layout::default())
                .unwrap_err()
                .to_string()
                .contains(message),
            "{message}"
        );
    }
}

#[test]
fn a_server_that_reports_only_its_cache_hits_has_missed_in_the_other_requests() {
    let run = run(100, Pace::Speed(1.0));
    let only_hits = |(index, mut row): (usize, Row)| {
        row.served.cached_tokens = (index == 1).then_some(1);
        row
    };
    let observed = runs::observed(
        &run.with_rows(run.rows.iter().enumerate().map(only_hits).collect()),
        1e9,
        Default::default(),
    );
    let counts = observed
        .unwrap()
        .remove(0)
        .requests
        .into_iter()
        .map(|request| request.cached_tokens)
        .take(3);
    assert_eq!(Vec::from_iter(counts), [Some(0), Some(1), Some(0)]);
}

#[test]
fn a_deep_queue_is_followed_until_some_of_its_requests_have_ended() {
    let observed = runs::observed(
        &run(900, Pace::Concurrency(300)),
        2000.0,
        Default::default(),
    )
    .unwrap()
    .remove(0);
    let timed = observed
        .requests
        .iter()
        .filter(|request| request.measured.end_us.is_some())
        .count();
    assert!(
        timed >= 30 && observed.requests.len() < 400,
        "{timed} of {}",
        observed.requests.len()
    );
}

#[test]
fn hits_beyond_the_published_cache_are_unexplained_and_those_of_a_chat_template_are_not() {
    let class = ClassSpec::new("chat", 1.0, Lengths::fixed(100), Lengths::fixed(4));
    let classes = vec![ClassSpec {
        prefix_tokens: 1000,
        prefixes: 20,
        ..class
    }];
    let trace = Spec {
        requests: 200,
        rate: 4.0,
        arrivals: Arrivals::POISSON,
        classes,
        seed: 0,
    }
    .table()
    .unwrap();
    let schedule = Schedule::new(Arc::new(trace), Load::default()).unwrap();
    let with_prefixes = virtual_time::run(&schedule, StopConditions::default(), Settings::exact());
    let has_more_hits = |run: &Table, kv_tokens| {
        own_error(
            &runs::observed(run, 1e9, Default::default()).unwrap(),
            &Settings {
                kv_tokens,
                ..Settings::exact()
            },
        )
        .has_more_hits
    };
    assert!(has_more_hits(&with_prefixes, Some(4000)) && !has_more_hits(&with_prefixes, None));

    let plain = run(100, Pace::Speed(1.0));
    let with_template = |mut row: Row| {
        row.served.cached_tokens = row.served.input_tokens.map(|tokens| tokens / 2);
        row
    };
    assert!(!has_more_hits(
        &plain.with_rows(plain.rows.iter().map(with_template).collect()),
        Some(4000)
    ));
}

#[test]
fn a_long_recording_of_two_replicas_is_fitted_on_its_quiet_and_its_busy_parts() {
    let (quiet, busy) = (run(3000, Pace::Speed(0.3)), run(1500, Pace::Speed(1.5)));
    let of_replica = |table: &Table, name: &str, start_s: i64| {
        Vec::from_iter(table.rows.iter().map(|mut row| {
            (row.served.replica, row.run) = (Some(name.into()), Default::default());
            row.arrival.0 += start_s * 1_000_000;
            row
        }))
    };
    let rows = [of_replica(&quiet, "a", 0), of_replica(&busy, "b", 2000)].concat();
    let model = fit(&[Table::new(rows, Default::default())], Layout::default()).unwrap();
    let [least, most] = model.seen.running_requests;
    assert!(
        least == 1 && most >= 12 && model.fit_error() < 0.1,
        "{model:?}"
    );
}

#[test]
fn a_column_of_replicas_that_names_each_request_is_blamed() {
    let run = run(300, Pace::Speed(1.0));
    let named = run.rows.iter().map(|mut row| {
        row.served.replica = Some(row.id.to_string().into());
        row
    });
    let error = fit(&[run.with_rows(named.collect())], Layout::default()).unwrap_err();
    assert!(error.to_string().contains("column `replica`"), "{error}");
}

/// A log of so many replicas that names none, with four requests a second for each.
fn unnamed_log(replicas: u32, edit: impl Fn(&mut Row)) -> Table {
    let unrun = |row| Row {
        run: Default::default(),
        ..row
    };
    let one = run(3000, Pace::Speed(replicas.into()));
    let trace = one.with_rows(one.rows.iter().map(unrun).collect());
    let schedule = Schedule::new(Arc::new(trace), Load::default()).unwrap();
    let fleet = ModelledFleet::new(replicas, Router::RoundRobin);
    let served = virtual_time::run_fleet(
        &schedule,
        Default::default(),
        &usual_server(),
        fleet,
        Default::default(),
    );
    let log = served.rows().map(|(_, mut row)| {
        edit(&mut row);
        unrun(row)
    });
    Table::new(log, Default::default())
}

#[test]
fn a_log_of_several_replicas_that_names_none_is_not_taken_for_one() {
    let model = fit_anyway(&[unnamed_log(4, |_| {})], Layout::default()).unwrap();
    assert_eq!(model.several_replicas, Some(ReplicaSign::Times));
    let shows = |replicas| lockstep::shows_several_replicas(&unnamed_log(replicas, |_| {}));
    assert_eq!([1, 2, 8].map(shows), [false, true, true]);
    let scattered = unnamed_log(4, |row| {
        let late_us = (8000.0 * seed::fraction(seed::mix(1, row.id))) as i64;
        row.served.e2e_us = row.served.e2e_us.map(|us| us + late_us);
    });
    assert!(lockstep::shows_several_replicas(&scattered));
}

#[test]
fn rough_times_do_not_make_one_replica_look_like_several() {
    for (arrival_us, e2e_us, scatter_us) in [
        (1_000_000, 1000, 0.0),
        (1_000_000, 10_000, 0.0),
        (1000, 1000, 0.0),
        (1, 1, 8000.0),
        (1, 1, 3000.0),
    ] {
        let log = unnamed_log(1, |row| {
            let late_us = (scatter_us * seed::fraction(seed::mix(1, row.id))) as i64;
            row.arrival.0 -= row.arrival.0 % arrival_us;
            row.served.e2e_us = row.served.e2e_us.map(|us| us - us % e2e_us + late_us);
        });
        assert!(
            !lockstep::shows_several_replicas(&log),
            "{arrival_us} {e2e_us} {scatter_us}"
        );
    }
}

#[test]
fn the_fit_finds_an_engine_that_prefills_first_and_distrusts_a_published_limit() {
    let server = Settings {
        prefills_first: true,
        ..usual_server()
    };
    let runs = [Pace::Speed(1.0), Pace::Concurrency(40)].map(|pace| {
        let mut run = run_on(server.clone(), 200, pace);
        let record = run.manifest.replay.as_mut().unwrap();
        record.server.settings.insert("max_running".into(), 256.0);
        run
    });
    let model = fit(&runs, Layout::default()).unwrap();
    assert!(
        model.scheduler.prefills_first && model.published.is_empty(),
        "{model:?}"
    );
    assert_eq!(model.limits.max_running, Some(12));
}

#[test]
fn the_true_model_repeats_a_probe_that_was_cut_with_a_deep_queue() {
    let server = Settings {
        slots: 24,
        batch_tokens: 8192,
        noise: 0.0,
        ..usual_server()
    };
    let load = Load {
        pace: Pace::Concurrency(100),
        duration: Some(std::time::Duration::from_secs(8)),
        cuts_at_its_end: true,
        ..Load::default()
    };
    let probe = run_under(server.clone(), 400, load);
    let observed = observed(&[probe], Default::default()).unwrap();
    let fitted = beside_the_model(&observed[0], &server);
    let [measured, modelled] = fitted.tpot_ms.unwrap();
    assert_eq!(fitted.running, 24);
    assert!(
        (modelled / measured - 1.0).abs() < 0.05,
        "{measured} and {modelled}"
    );
}

#[test]
fn requests_that_were_sent_at_once_may_be_served_in_any_order() {
    let server = Settings {
        noise: 0.0,
        ..usual_server()
    };
    let run = run_on(server.clone(), 60, Pace::Concurrency(40));
    let mut rows = Vec::from_iter(run.rows.iter());
    rows[..40].reverse();
    let observed = observed(
        &[run.with_rows(rows.into_iter().collect())],
        Default::default(),
    )
    .unwrap();
    let error = error_among(&observed, &server, is_held_out);
    assert!(error.ttft < 0.03, "{error:?}");
}

#[test]
fn closed_loops_that_follow_each_other_are_replayed_at_their_times() {
    let first = run(80, Pace::Concurrency(8));
    let slots_with =
        |slots| {
            let later = Vec::from_iter(run(80, Pace::Concurrency(slots)).rows.iter().map(
                |mut row| {
                    row.arrival.0 += 600_000_000;
                    row
                },
            ));
            let both = first.with_rows(first.rows.iter().chain(later).collect());
            observed(&[both], Default::default()).unwrap()[0].concurrency
        };
    assert_eq!([slots_with(8), slots_with(30)], [None, None]);
    assert_eq!(
        observed(&[first], Default::default()).unwrap()[0].concurrency,
        Some(8)
    );
}

#[test]
fn a_limit_on_running_requests_is_inferred_in_sequences() {
    let runs = [2, 12].map(|slots| run(100, Pace::Concurrency(slots)));
    let with_choices = |run: Table, slots| {
        let rows = run.rows.iter().map(|mut row| {
            row.shape.n = Some(3);
            row.served.output_tokens = row.served.output_tokens.map(|tokens| 3 * tokens);
            row.run = Default::default();
            row
        });
        let load = Load {
            pace: Pace::Concurrency(slots),
            ..Load::default()
        };
        let schedule = Schedule::new(Arc::new(run.with_rows(rows.collect())), load).unwrap();
        let mut run = virtual_time::run(&schedule, StopConditions::default(), usual_server());
        run.manifest
            .replay
            .as_mut()
            .unwrap()
            .server
            .settings
            .clear();
        run
    };
    let [few, many] = runs;
    let model = fit(
        &[with_choices(few, 2), with_choices(many, 12)],
        Layout::default(),
    )
    .unwrap();
    // A request's further sequences end a little before it does, so a few more seem to run.
    let limit = model.limits.max_running.unwrap();
    assert!((12..=15).contains(&limit), "{limit}");
}

#[test]
fn the_fit_finds_how_ranks_step_and_share_their_requests() {
    for ways in [(false, true), (true, false)] {
        let server = Settings {
            ranks: 4,
            ranks_in_step: ways.0,
            ranks_by_load: ways.1,
            slots: 2,
            ..usual_server()
        };
        let runs = [8, 20].map(|slots| run_on(server.clone(), 300, Pace::Concurrency(slots)));
        let layout = Layout {
            ranks: Some(4),
            is_split: false,
        };
        let model = fit(&runs, layout).unwrap();
        let found = model.scheduler;
        assert_eq!(
            (found.ranks_in_step, found.ranks_by_load),
            ways,
            "{model:?}"
        );
    }
}

/// A closed loop of equal requests that come in waves of sixteen, and end one step apart.
fn waves(step_us: fn(u32) -> u32) -> Table {
    let gaps_of = |place: u32| {
        let last_steps = (1..=place).map(|ended| step_us(16 - ended));
        Vec::from_iter(std::iter::repeat_n(step_us(16), 100).chain(last_steps))
    };
    let lasts_us = |place| 200_000 + gaps_of(place).iter().map(|us| i64::from(*us)).sum::<i64>();
    let row = |number: u32| {
        let (wave, place) = (number / 16, number % 16);
        let mut row = Row::default();
        row.arrival.0 = i64::from(wave) * lasts_us(15);
        row.run.lag_us = Some(0);
        row.served = crate::trace::Measurement {
            outcome: Some(Outcome::Ok),
            input_tokens: Some(100),
            output_tokens: Some(101 + place),
            ttft_us: Some(200_000),
            e2e_us: Some(lasts_us(place)),
            gaps_us: gaps_of(place),
            ..Default::default()
        };
        row
    };
    Table::<()>::default().with_rows((0..64).map(row).collect())
}

#[test]
fn the_last_steps_of_a_batch_show_what_one_request_costs() {
    let of_experts = |requests: u32| 5_000 + 50_000 * requests / (requests + 16);
    for step_us in [of_experts, |_| 30_000] {
        let model = fit(&[waves(step_us)], Layout::default()).unwrap();
        let alone = Batch {
            requests: 1,
            context_tokens: 200,
            ..Batch::default()
        };
        let ratio = 1e3 * model.costs.of_step_ms(&alone)[0] / f64::from(step_us(1));
        assert!((0.88..1.12).contains(&ratio), "{ratio}: {:?}", model.costs);
    }
}

#[test]
fn chunks_that_come_in_bursts_are_not_taken_for_steps() {
    let steps = |table: &Table| decode_steps::of_rows(table.rows.iter(), 0..i64::MAX).len();
    let steady = waves(|_| 30_000);
    let in_fives = |mut row: Row| {
        row.served.gaps_us = [20, 20, 20, 20, 149_920].repeat(20);
        row
    };
    let buffered = steady.with_rows(steady.rows.iter().map(in_fives).collect());
    assert!(steps(&steady) >= 5);
    assert_eq!(steps(&buffered), 0);
}

const STORED: &str = include_str!("../../fixtures/v1/model.json");

#[test]
fn a_stored_model_opens_and_a_damaged_or_newer_one_is_refused() {
    assert_eq!(ServerModel::parse(STORED, "").unwrap().settings().slots, 64);
    for (from, to, message) in [
        ("\"step_ms\": ", "\"step_ms\": -", "`step_ms` has a value"),
        (
            "\"batch_tokens\": 2048",
            "\"batch_tokens\": 0",
            "`batch_tokens` has a value",
        ),
        ("\"overlap\"", "\"overlaps\"", "no whole model"),
        ("\"model_version\": 1", "\"model_version\": 3", "pgrade"),
    ] {
        assert!(
            ServerModel::parse(&STORED.replace(from, to), "")
                .unwrap_err()
                .contains(message),
            "{to}"
        );
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(128))]
    #[test]
    fn a_model_that_is_cut_short_is_refused(length in 0..STORED.trim_end().len()) {
        prop_assert!(ServerModel::parse(&STORED[..length], "").is_err());
    }
}

#[test]
fn a_step_that_grows_ever_less_with_its_context_is_fitted_at_both_ends() {
    let costs = Costs {
        full_context_ms: 120.0,
        half_context_tokens: 4000.0,
        ..usual_server().costs
    };
    let server = Settings {
        costs,
        ..usual_server()
    };
    let runs = [2, 40].map(|slots| run_on(server.clone(), 200, Pace::Concurrency(slots)));
    let model = fit(&runs, Layout::default()).unwrap();
    for (requests, context_tokens, true_ms) in
        [(2, 500, 34.3), (2, 4000, 81.0), (12, 12_000, 116.0)]
    {
        let batch = Batch {
            requests,
            context_tokens,
            ..Batch::default()
        };
        let error = model.costs.of_step_ms(&batch)[0] / true_ms - 1.0;
        assert!(error.abs() < 0.06, "{context_tokens}: {model:?}");
    }
}
