//! How often the verdict on two recordings is right. Each side has traffic of its own.

use super::{
    BOTH_SIMULATORS, DECODE_25, IDENTICAL, PEAK_LOSS, RANDOM_TENTH, STALLS, Scenario, Setup,
    count_verdicts, is_wanted, percents, serve, traffic, trials,
};
use crate::analysis::{
    self, Aspect, BySide, Criteria, Looks, Recording, Report, Side, Verdict, WINDOW_REQUESTS,
};
use crate::seed;
use crate::trace::Row;

const REQUESTS: usize = 6000;

/// A candidate, and how its traffic differs from the baseline's.
#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    server: Scenario,
    prompts: f64,
    load: f64,
    /// The standard deviation of a replica's speed.
    drift: f64,
    /// The baseline is so many replicas, which its recording does not name.
    baseline_replicas: u64,
}

const TWIN: Case = Case {
    name: "the same server and kind of traffic",
    server: IDENTICAL,
    prompts: 1.0,
    load: 1.0,
    drift: 0.0,
    baseline_replicas: 1,
};
const LONGER_PROMPTS: Case = Case {
    name: "the same server, prompts 40% longer",
    prompts: 1.4,
    ..TWIN
};
const MORE_LOAD: Case = Case {
    name: "the same server, 30% more load",
    load: 1.3,
    ..TWIN
};
const HIDDEN_PREFILL: Case = Case {
    name: "prefill +50%, prompts 30% shorter",
    server: Scenario {
        fault: |server, _| server.faults.prefill_factor = 1.5,
        ..IDENTICAL
    },
    prompts: 0.7,
    ..TWIN
};
const DECODE_20: Case = Case {
    name: "decode +20%",
    server: Scenario {
        fault: |server, _| server.faults.decode_factor = 1.2,
        ..IDENTICAL
    },
    ..TWIN
};
const CANARY: Case = Case {
    name: "the same server, a ninth of the load",
    load: 1.0 / 9.0,
    ..TWIN
};
const SLOW_CANARY: Case = Case {
    name: "decode +25%, a ninth of the load",
    server: DECODE_25,
    ..CANARY
};
const UNNAMED_REPLICAS: Case = Case {
    name: "the same server, against nine unnamed replicas",
    baseline_replicas: 9,
    ..TWIN
};
const CASES: [Case; 13] = [
    TWIN,
    LONGER_PROMPTS,
    MORE_LOAD,
    HIDDEN_PREFILL,
    DECODE_20,
    Case {
        name: "the same build, speeds that scatter by 3%",
        drift: 0.03,
        ..TWIN
    },
    Case {
        name: "decode +20%, speeds that scatter by 3%",
        drift: 0.03,
        ..DECODE_20
    },
    CANARY,
    SLOW_CANARY,
    UNNAMED_REPLICAS,
    Case {
        name: "a quarter fewer slots",
        server: Scenario {
            fault: |server, _| server.slots = server.slots * 3 / 4,
            ..PEAK_LOSS
        },
        ..TWIN
    },
    Case {
        name: STALLS.name,
        server: STALLS,
        ..TWIN
    },
    Case {
        name: RANDOM_TENTH.name,
        server: RANDOM_TENTH,
        ..TWIN
    },
];

fn record(case: Case, setup: Setup, side: Side, requests: usize, number: u64) -> Vec<Row> {
    let seed = seed::mix(number, side as u64);
    let case = match side {
        Side::Baseline => Case {
            drift: case.drift,
            ..TWIN
        },
        Side::Candidate => case,
    };
    let scenario = Scenario {
        drift: case.drift,
        // In one long recording, stalls that are all longer would be a worse server.
        has_unlike_stalls: false,
        ..case.server.on(setup, requests)
    };
    let mut trace = traffic(scenario, seed);
    for row in &mut trace {
        row.arrival.0 = (row.arrival.0 as f64 / case.load) as i64;
        let longer = |tokens: u32| (f64::from(tokens) * case.prompts) as u32;
        row.served.input_tokens = row.served.input_tokens.map(longer);
    }
    let mut rows = serve(scenario, &trace, side == Side::Candidate, !seed);
    rows.sort_by_key(|row| row.arrival);
    rows.iter_mut().for_each(|row| row.run = Default::default());
    rows
}

fn compare(rows: BySide<&[Row]>, look: Option<f64>) -> Report {
    let recordings = Side::BOTH.map(|side| Recording::of(rows[side]));
    let criteria = Criteria {
        look,
        ..Criteria::default()
    };
    let recordings = BySide::from_fn(|side| &recordings[side as usize]);
    (analysis::compare_recordings(recordings, Default::default(), &criteria).unwrap()).decide()
}

fn trial(case: Case, setup: Setup, number: u64) -> Report {
    let mut rows = Side::BOTH.map(|side| record(case, setup, side, REQUESTS, number));
    for replica in 1..case.baseline_replicas {
        rows[0].extend(record(
            case,
            setup,
            Side::Baseline,
            REQUESTS,
            number + (replica << 32),
        ));
        rows[0].sort_by_key(|row| row.arrival);
    }
    compare(BySide::from_fn(|side| &rows[side as usize][..]), None)
}

/// Whether the report names what the case has changed in the traffic.
fn names_the_traffic(case: Case, report: &Report) -> bool {
    let changed = || report.traffic.iter().flat_map(|traffic| traffic.changed());
    let has = |aspect| changed().any(|figure| figure.figure == aspect);
    (case.prompts == 1.0 || has(Aspect::PromptTokens))
        && (case.load == 1.0 || has(Aspect::ReplicaLoad))
}

#[test]
#[ignore = "takes about half an hour; prints a table of docs/performance.md"]
fn whole_study_of_live_traffic() {
    println!(
        "| pass / fail, in % | noisy | noisy, 40 slots | light | queueing |\n|---|--:|--:|--:|--:|"
    );
    for case in CASES.into_iter().filter(|case| is_wanted(case.name)) {
        let entries = BOTH_SIMULATORS.map(|setup| {
            let unnamed = std::sync::atomic::AtomicUsize::new(0);
            let [passed, failed, _] = percents(count_verdicts(trials(), |number| {
                let report = trial(case, setup, number);
                let is_unnamed = usize::from(!names_the_traffic(case, &report));
                unnamed.fetch_add(is_unnamed, std::sync::atomic::Ordering::Relaxed);
                report
            }));
            match unnamed.into_inner() {
                0 => format!("{passed} / {failed}"),
                unnamed => format!("{passed} / {failed} ({unnamed} unnamed)"),
            }
        });
        println!("| {} | {} |", case.name, entries.join(" | "));
    }
}

#[test]
fn unlike_traffic_neither_blames_an_unchanged_server_nor_hides_a_slower_one() {
    for setup in [BOTH_SIMULATORS[0], BOTH_SIMULATORS[2]] {
        let failing = |case| count_verdicts(0..2, |number| trial(case, setup, number))[1];
        assert_eq!(
            [LONGER_PROMPTS, MORE_LOAD, UNNAMED_REPLICAS].map(failing),
            [0; 3]
        );
        assert_eq!([HIDDEN_PREFILL, DECODE_20].map(failing), [2, 2]);
        assert_eq!(
            count_verdicts(0..2, |number| trial(TWIN, setup, number)),
            [2, 0, 0]
        );
    }
}

#[test]
fn requests_without_counts_are_still_load() {
    let mut rows = Side::BOTH.map(|side| record(TWIN, BOTH_SIMULATORS[0], side, REQUESTS, 0));
    for row in rows[1].iter_mut().step_by(3) {
        (row.served.input_tokens, row.served.output_tokens) = (None, None);
    }
    let report = compare(BySide::from_fn(|side| &rows[side as usize][..]), None);
    assert!((report.cells.iter()).all(|cell| cell.status != analysis::Status::Regressed));
}

/// Asks every second whether to look, and gives the verdict of each look with its time.
fn watch(case: Case, setup: Setup, seconds: i64, number: u64) -> Vec<(i64, Verdict)> {
    let rows = Side::BOTH.map(|side| record(case, setup, side, 12 * seconds as usize, number));
    let mut looks = Looks::default();
    let at_second = |second: i64| {
        let so_far = BySide::from_fn(|side| {
            rows[side as usize].partition_point(|row| row.arrival.0 < second * 1_000_000)
        });
        let share = looks.next(so_far)?;
        let window = |side: Side| {
            &rows[side as usize][so_far[side].saturating_sub(WINDOW_REQUESTS)..so_far[side]]
        };
        let report = compare(BySide::from_fn(window), Some(share));
        let verdict = report.verdict?;
        (!report.is_too_early(Default::default())).then_some((second, verdict))
    };
    (1..=seconds).filter_map(at_second).collect()
}

#[test]
fn one_chance_pause_ends_no_watch() {
    for (setup, number) in [(0, 0), (0, 4), (3, 1)] {
        let looks = watch(TWIN, BOTH_SIMULATORS[setup], 300, number);
        assert!(looks.iter().all(|(_, verdict)| *verdict != Verdict::Fail));
    }
}

#[test]
#[ignore = "takes about an hour; prints figures of docs/performance.md"]
fn whole_study_of_a_watch() {
    use rayon::prelude::*;
    let seconds: i64 = std::env::var("STUDY_SECONDS").map_or(86_400, |own| own.parse().unwrap());
    for setup in [BOTH_SIMULATORS[0], BOTH_SIMULATORS[3]] {
        for (case, seconds) in [(TWIN, seconds), (DECODE_20, 300)] {
            let of_trial = |number| {
                let looks = watch(case, setup, seconds, number);
                let first = looks
                    .iter()
                    .find(|(_, verdict)| *verdict != Verdict::Inconclusive);
                let ever_fails = looks.iter().any(|(_, verdict)| *verdict == Verdict::Fail);
                (first.copied(), ever_fails)
            };
            let watches: Vec<_> = trials().into_par_iter().map(of_trial).collect();
            let mut ends = Vec::from_iter(watches.iter().filter_map(|(first, _)| *first));
            ends.sort();
            let ending_with = |wanted| ends.iter().filter(|(_, own)| *own == wanted).count();
            println!(
                "{}: of {}, {} end with a pass and {} with a failure, by a median of {} s; {} \
                 fail at any look",
                case.name,
                watches.len(),
                ending_with(Verdict::Pass),
                ending_with(Verdict::Fail),
                ends.get(watches.len() / 2)
                    .map_or(-1, |(second, _)| *second),
                watches.iter().filter(|(_, ever_fails)| *ever_fails).count()
            );
        }
    }
}
