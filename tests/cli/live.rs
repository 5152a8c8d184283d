//! `diff` on recordings and logs, whose requests are not the same.

use serde_json::{Value, json};

use crate::support::{Place, outside_data};

/// A well-mixed number from 0 to 1.
fn draw(seed: u64, number: u64) -> f64 {
    let mut x = (seed << 32 ^ number).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    x = (x ^ x >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 29).wrapping_mul(0x94d0_49bb_1331_11eb);
    (x >> 11) as f64 / (1u64 << 53) as f64
}

/// A replica that is never busy, and its traffic.
#[derive(Clone, Copy)]
pub struct Replica {
    pub name: &'static str,
    pub seed: u64,
    /// How many times as long its prompts are, and its prefill and decode take.
    pub prompts: f64,
    pub prefill: f64,
    pub decode: f64,
}

pub const STABLE: Replica = Replica {
    name: "stable",
    seed: 1,
    prompts: 1.0,
    prefill: 1.0,
    decode: 1.0,
};
pub const CANARY: Replica = Replica {
    name: "canary",
    seed: 2,
    ..STABLE
};

impl Replica {
    /// Two requests a second.
    pub fn row(self, number: u64) -> Value {
        let draw = |purpose: u64| draw(8 * self.seed + purpose, number);
        let input = (300.0 * 8f64.powf(draw(0)) * self.prompts).round();
        let output = (30.0 + 200.0 * draw(1)).round();
        let ttft_ms = (20.0 + 0.1 * input * self.prefill) * (0.95 + 0.1 * draw(2));
        let decode_ms = (output - 1.0) * 10.0 * self.decode * (0.95 + 0.1 * draw(3));
        json!({
            "timestamp": 1_767_603_600.0 + (number as f64 + draw(4)) / 2.0, "class": "support",
            "replica": self.name, "input_tokens": input, "output_tokens": output, "status": 200,
            "ttft_ms": ttft_ms, "e2e_ms": ttft_ms + decode_ms,
        })
    }

    pub fn log(self, requests: u64) -> impl Iterator<Item = Value> {
        (0..requests).map(move |number| self.row(number))
    }
}

fn edited(replica: Replica, edit: impl Fn(u64, &mut Value)) -> impl Iterator<Item = Value> {
    (replica.log(1000).zip(0..)).map(move |(mut row, number)| {
        edit(number, &mut row);
        row
    })
}

fn against_stable(candidate: impl Iterator<Item = Value>) -> Place {
    let place = Place::new();
    place.write_rows("old.jsonl", STABLE.log(1000));
    place.write_rows("new.jsonl", candidate);
    place
}

const DIFF: &str = "diff old.jsonl new.jsonl";

#[test]
fn longer_prompts_are_named_and_the_server_passes() {
    let longer = Replica {
        prompts: 1.8,
        ..CANARY
    };
    let place = against_stable(longer.log(1000));
    let sentence = "all of it because its prompts grew from";
    place
        .run(DIFF)
        .assert(0, &["support is", sentence, "the server is unchanged"]);
    let report = place.run(&format!("{DIFF} --json -")).json();
    let split = &report["traffic"]["attributions"][0];
    let [measured, server] =
        ["measured_ratio", "server_ratio"].map(|own| split[own].as_f64().unwrap());
    assert!(measured > 1.6 && (server - 1.0).abs() < 0.03, "{split}");
}

#[test]
fn shorter_prompts_do_not_hide_slower_prefill() {
    let hidden = Replica {
        prompts: 0.67,
        prefill: 1.5,
        ..CANARY
    };
    let phrases = [
        "support got worse",
        "looks like prefill",
        "the server makes it",
        "prompts fell",
    ];
    against_stable(hidden.log(1000))
        .run(DIFF)
        .assert(1, &phrases);
}

#[test]
fn one_log_is_split_by_either_condition_or_by_both() {
    let place = Place::new();
    let slower = Replica {
        decode: 1.3,
        ..CANARY
    };
    place.write_rows("log.jsonl", STABLE.log(600).chain(slower.log(600)));
    let [baseline, candidate] = [
        "--baseline-where replica=stable",
        "--candidate-where 'replica=can*'",
    ];
    for line in [
        format!("log.jsonl {baseline}"),
        format!("- {candidate} < log.jsonl"),
        format!("log.jsonl ./log.jsonl {baseline} {candidate}"),
    ] {
        place
            .run(&format!("diff {line}"))
            .assert(1, &["looks like decode", "600 requests"]);
    }
    let refused = |flags: &str, phrase| {
        place
            .run(&format!("diff log.jsonl {flags}"))
            .assert(2, &[phrase])
    };
    refused(
        "--candidate-where replica=canery",
        "replica has canary, stable",
    );
    refused(
        &format!("--baseline-where 'replica=*' {candidate}"),
        "match both",
    );
    refused("--baseline-where 'replica=*'", "has no request");
}

#[test]
fn a_replica_is_picked_by_its_address_which_is_still_not_stored() {
    let place = Place::new();
    let [stable, canary] = [
        (STABLE, "http://10.0.0.1:8000"),
        (CANARY, "http://10.0.0.2:8000"),
    ]
    .map(|(replica, name)| Replica { name, ..replica });
    place.write_rows("log.jsonl", stable.log(700).chain(canary.log(600)));
    let report = place
        .run("diff log.jsonl --candidate-where 'replica=*10.0.0.2*' --json -")
        .json();
    assert_eq!(
        [&report["runs"][0]["rows"], &report["runs"][1]["rows"]],
        [700, 600]
    );
    let rows = place.rows("log.jsonl --where 'replica=*10.0.0.2*'");
    assert!(rows.len() == 600 && !rows[0].to_string().contains("10.0.0"));
}

#[test]
fn what_cannot_be_allowed_for_gets_no_verdict_with_its_reason() {
    type Edit = fn(u64, &mut Value);
    fn slow_start(row: &mut Value) {
        add_to(row, &["ttft_ms", "e2e_ms"], 300.0);
    }
    let cases: [(&str, Edit); 5] = [
        ("overlap", |_, row| {
            row["input_tokens"] = json!(50_000);
            slow_start(row);
        }),
        ("unequal_load", |number, row| {
            row["timestamp"] = json!(1_767_603_600.0 + number as f64 / 40.0);
            slow_start(row);
        }),
        ("cache_state", |number, row| {
            if number < 300 {
                slow_start(row);
            }
        }),
        ("refusals", |number, row| {
            row["timestamp"] = json!(row["timestamp"].as_f64().unwrap() + 604_800.0);
            row["status"] = json!(if number % 10 == 0 { 401 } else { 200 });
        }),
        ("unmeasured", |number, row| {
            if number % 3 == 0 {
                (row["ttft_ms"], row["e2e_ms"]) = (Value::Null, Value::Null);
            }
        }),
    ];
    for (kind, edit) in cases {
        let ran = against_stable(edited(CANARY, edit)).run(&format!("{DIFF} --json -"));
        let first = &ran.json()["caveats"][0];
        assert_eq!((ran.code, &first["kind"]), (3, &json!(kind)), "{first}");
    }
}

#[test]
fn a_canary_with_fewer_cache_hits_in_a_log_neither_passes_nor_fails() {
    let place = against_stable(edited(CANARY, |_, row| row["cached_tokens"] = json!(0)));
    let warm = edited(STABLE, |_, row| {
        row["cached_tokens"] = row["input_tokens"].clone();
        row["input_tokens"] = json!(2.0 * row["input_tokens"].as_f64().unwrap());
    });
    place.write_rows("old.jsonl", warm);
    place.run(DIFF).assert(3, &["a cold cache"]);
}

#[test]
fn a_servers_own_errors_fail_it_in_any_week() {
    let failing = edited(CANARY, |number, row| {
        row["timestamp"] = json!(row["timestamp"].as_f64().unwrap() + 604_800.0);
        row["status"] = json!(if number % 20 == 0 { 500 } else { 200 });
    });
    against_stable(failing)
        .run(DIFF)
        .assert(1, &["error rate", "http_error 500"]);
}

fn add_to(row: &mut Value, times: &[&str], ms: f64) {
    for time in times {
        row[time] = json!(row[time].as_f64().unwrap() + ms);
    }
}

/// A failure as a gateway logs it, without a length or a class.
pub fn bare_failure(row: &Value, status: u16) -> Value {
    json!({"timestamp": row["timestamp"], "replica": row["replica"], "status": status, "e2e_ms": 1})
}

#[test]
fn failures_that_have_lost_their_class_still_fail_a_canary() {
    let failing = edited(CANARY, |number, row| {
        if number % 25 == 0 {
            *row = bare_failure(row, 500);
        }
    });
    against_stable(failing).run(DIFF).assert(1, &["error rate"]);
}

#[test]
fn a_fault_that_takes_requests_out_of_the_comparison_withholds_a_pass() {
    type Edit = fn(&mut Value);
    let faults: [Edit; 3] = [
        |row| row["ttft_ms"] = Value::Null,
        |row| row["output_tokens"] = Value::Null,
        |row| (row["output_tokens"], row["ttft_ms"]) = (json!(1), Value::Null),
    ];
    for fault in faults {
        let faulty = edited(CANARY, |number, row| {
            if number % 25 == 0 {
                add_to(row, &["e2e_ms"], 20_000.0);
                fault(row);
            }
        });
        (against_stable(faulty).run(DIFF)).assert(3, &["far slower than the rest"]);
    }
}

#[test]
fn a_cache_that_only_a_small_class_has_lost_withholds_a_pass() {
    let with_agents = |replica, cached: u32| {
        edited(replica, move |number, row| {
            row["cached_tokens"] = json!(0);
            if number % 4 == 0 {
                (row["class"], row["input_tokens"]) = (json!("agent"), json!(200));
                row["cached_tokens"] = json!(if number % 8 == 0 { cached } else { 0 });
            }
        })
    };
    let place = against_stable(with_agents(CANARY, 0));
    place.write_rows("old.jsonl", with_agents(STABLE, 150));
    place.run(DIFF).assert(3, &["of agent's prompt tokens"]);
}

#[test]
fn in_one_log_failures_without_a_replica_and_halved_replies_withhold_a_pass() {
    type Edit = fn(u64, &mut Value);
    let cases: [(Edit, &str); 2] = [
        (
            |number, row| {
                if number % 10 == 0 {
                    (row["replica"], row["status"]) = (Value::Null, json!(503));
                }
            },
            "100 failed requests name no replica",
        ),
        (
            |_, row| {
                let [ttft, e2e, tokens] =
                    ["ttft_ms", "e2e_ms", "output_tokens"].map(|own| row[own].as_f64().unwrap());
                let fewer = (0.4 * tokens).round();
                row["output_tokens"] = json!(fewer);
                row["e2e_ms"] = json!(ttft + (e2e - ttft) * (fewer - 1.0) / (tokens - 1.0));
            },
            "the replies of support went from",
        ),
    ];
    for (edit, phrase) in cases {
        let place = Place::new();
        place.write_rows("log.jsonl", STABLE.log(1000).chain(edited(CANARY, edit)));
        for side in [
            "candidate-where replica=canary",
            "baseline-where replica=stable",
        ] {
            (place.run(&format!("diff log.jsonl --{side}"))).assert(3, &[phrase]);
        }
    }
}

#[test]
fn a_side_that_holds_the_other_is_refused() {
    let place = against_stable(CANARY.log(100));
    for sides in [". new.jsonl", "new.jsonl new.jsonl"] {
        (place.run(&format!("diff {sides}"))).assert(2, &["also has the candidate's requests"]);
    }
}

#[test]
fn for_traces_without_latencies_the_answer_is_how_the_traffic_differs() {
    let place = Place::new();
    let synth = |name, flags| {
        place.ok(&format!(
            "synth --requests 2000 --out {name}.parquet {flags}"
        ))
    };
    synth("old", "--rate 5 --input-tokens 450 --prefix-tokens 50");
    synth(
        "same",
        "--rate 5 --input-tokens 450 --prefix-tokens 50 --seed 9",
    );
    synth("new", "--rate 8 --input-tokens 900 --prefix-tokens 400");
    let changes = [
        "TRAFFIC",
        "prompts grew from 500 to",
        "prefix reuse",
        "requests/s",
        "out of date",
    ];
    place
        .run("diff old.parquet new.parquet")
        .assert(3, &changes);
    place
        .run("diff old.parquet same.parquet")
        .assert(3, &["the traffic is unchanged"]);
}

#[test]
#[ignore = "reads the recordings in TAILGATE_H100_RUNS"]
fn in_real_h100_recordings_other_traffic_fails_nothing_and_a_slower_half_does() {
    let place = Place::new();
    let folder = outside_data("TAILGATE_H100_RUNS");
    let names = ["general", "codegen", "roleplay"];
    let path = |name| format!("{}/{name}.parquet", folder.display());
    for baseline in names {
        for candidate in names.into_iter().filter(|other| *other != baseline) {
            let ran = place.run(&format!(
                "diff {} {} --json -",
                path(baseline),
                path(candidate)
            ));
            println!("{baseline} → {candidate}: {}", ran.json()["headline"]);
            assert_ne!(ran.code, 1);
        }
        for (slowness, code) in [(1.0, 0), (1.3, 1)] {
            let halves = place.rows(&path(baseline)).into_iter().map(|mut row| {
                let arrival: jiff::Timestamp = row["arrival"].as_str().unwrap().parse().unwrap();
                let is_odd = arrival.as_second() / 30 % 2 == 1;
                row["replica"] = json!(if is_odd { "odd" } else { "even" });
                for time in ["ttft_us", "e2e_us"].into_iter().filter(|_| is_odd) {
                    row[time] = json!((row[time].as_f64().unwrap() * slowness) as i64);
                }
                row
            });
            place.write_rows("halves.jsonl", halves);
            place
                .run("diff halves.jsonl --candidate-where replica=odd")
                .assert(code, &[]);
        }
    }
}
