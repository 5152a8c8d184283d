//! A plan counts all of the traffic's work, names no fleet from a model that it cannot trust, and
//! has one price.

use serde_json::{Value, json};

use crate::fake::Fake;
use crate::support::{INPUT, OUTPUT, Place, Ran, envoy_log, repository};

/// A replica of the stored model reads about ten prompts of 700 tokens a second.
fn with_model(edit: impl Fn(&mut Value)) -> Place {
    let place = Place::new();
    let mut model: Value =
        serde_json::from_slice(&std::fs::read(repository("fixtures/v1/model.json")).unwrap())
            .unwrap();
    edit(&mut model);
    place.write("model.json", model.to_string());
    place
}

fn plan(place: &Place, trace: &str, flags: &str) -> Ran {
    let slo = if flags.contains("--slo") {
        ""
    } else {
        "--slo 'ttft:p95<1s'"
    };
    let out = if flags.contains("--out") {
        ""
    } else {
        "--out plan"
    };
    place.run(&format!(
        "plan {trace} --server model.json --hourly-cost 4 {slo} {out} --force --json - {flags}"
    ))
}

/// For two minutes of 40 requests a second.
fn plan_of_log(edit: impl Fn(u64, &mut Value), flags: &str) -> Ran {
    let place = with_model(|_| {});
    place.write_rows("t.log", envoy_log(4800, 40, edit));
    plan(&place, "t.log", flags)
}

#[track_caller]
fn replicas(ran: &Ran) -> u64 {
    ran.json()["sizing"]["replicas"]
        .as_u64()
        .unwrap_or_else(|| panic!("{}", ran.json()["headline"]))
}

#[track_caller]
fn assert_no_fleet(ran: &Ran, kind: &str) {
    let plan = ran.json();
    assert_eq!(
        (ran.code, &plan["caveats"][0]["kind"]),
        (3, &json!(kind)),
        "{}",
        plan["headline"]
    );
    assert_eq!(
        (&plan["sizing"], &plan["curves"]),
        (&Value::Null, &json!([]))
    );
}

#[test]
fn the_form_of_a_log_changes_the_fleet_by_one_replica_at_most() {
    let whole = replicas(&plan_of_log(|_, _| {}, ""));
    type Edit = fn(u64, &mut Value);
    let forms: [Edit; 3] = [
        |_, line| {
            line["start_time"] = json!(format!("{}Z", &line["start_time"].as_str().unwrap()[..19]))
        },
        |_, line| {
            line["start_time"] = json!(format!(
                "{}:00Z",
                &line["start_time"].as_str().unwrap()[..16]
            ))
        },
        |number, line| {
            if number % 10 < 7 {
                (line[INPUT], line[OUTPUT]) = (Value::Null, Value::Null);
            }
        },
    ];
    for form in forms {
        assert!(replicas(&plan_of_log(form, "")).abs_diff(whole) <= 1);
    }
}

#[test]
fn cached_counts_shrink_a_fleet_and_refusals_give_two() {
    let whole = replicas(&plan_of_log(|_, _| {}, ""));
    assert!(
        replicas(&plan_of_log(
            |_, line| line["gen_ai.usage.cached_input_tokens"] = json!(664),
            ""
        )) <= whole / 2 + 1
    );

    let refuse = |number: u64, line: &mut Value| {
        if number % 10 < 7 {
            (line["response_code"], line[INPUT], line[OUTPUT]) =
                (json!(429), Value::Null, Value::Null);
        }
    };
    let ran = plan_of_log(refuse, "");
    ran.assert(0, &["if the refused requests were only retries"]);
    assert_eq!(replicas(&ran), whole);
    assert!(
        ran.json()["sizing"]["replicas_without_refused"]
            .as_u64()
            .unwrap()
            <= whole / 2 + 1
    );
}

#[test]
fn a_plan_is_for_one_model() {
    let of_three = |number: u64, line: &mut Value| {
        line["gen_ai.request.model"] = json!(["x", "y", "z"][number as usize % 3])
    };
    assert_no_fleet(&plan_of_log(of_three, ""), "several_models");
    plan_of_log(of_three, "--where model=y").assert(0, &["replicas"]);
    plan_of_log(of_three, "--accept several_models").assert(0, &["accepted: several_models"]);
}

fn write_table(place: &Place, requests: u64, gap_ms: u64, edit: impl Fn(u64, &mut Value)) {
    let row = |id: u64| {
        let mut row = json!({
            "arrival": 1_800_000_000_000 + id * gap_ms + id % 7, "class": "chat", "input_tokens": 100, "output_tokens": 400,
            "outcome": "ok", "n": 1, "output_source": "usage",
        });
        edit(id, &mut row);
        row
    };
    place.write_rows("t.jsonl", (0..requests).map(row));
}

#[test]
fn every_choice_is_work_and_an_estimate_sizes_no_fleet() {
    let place = with_model(|_| {});
    let fleet = |edit: fn(u64, &mut Value)| {
        write_table(&place, 600, 200, edit);
        plan(&place, "t.jsonl", "--spares 0")
    };
    let one = replicas(&fleet(|_, _| {}));
    let eight = replicas(&fleet(|_, row| {
        (row["n"], row["output_tokens"]) = (json!(8), json!(3200))
    }));
    assert!(one <= 2 && eight >= 8, "{one} and {eight}");
    assert_no_fleet(
        &fleet(|_, row| row["output_source"] = json!("estimate")),
        "estimated_counts",
    );
}

#[test]
fn requests_that_cannot_fit_are_found_in_any_part_of_the_trace() {
    let long_in_a_quiet_hour = |id: u64, row: &mut Value| {
        if id >= 1000 {
            (row["arrival"], row["input_tokens"]) =
                (json!(1_800_003_600_000 + id * 60_007), json!(3900));
        }
    };
    let place = with_model(|model| model["context_tokens"] = json!(4096));
    write_table(&place, 1030, 100, long_in_a_quiet_hour);
    plan(&place, "t.jsonl", "").assert(2, &["30 of 1,030 requests do not fit"]);
    assert_no_fleet(&plan(&place, "t.jsonl", "--on-overflow skip"), "skipped");

    let place = with_model(|model| model["limits"]["kv_tokens"] = json!(4000));
    write_table(&place, 1030, 100, long_in_a_quiet_hour);
    assert_no_fleet(&plan(&place, "t.jsonl", ""), "skipped");
}

#[test]
fn a_model_that_cannot_explain_its_runs_names_no_fleet_and_says_what_it_suspects() {
    let plan_with = |edit: &dyn Fn(&mut Value)| {
        let place = with_model(edit);
        write_table(&place, 600, 200, |_, _| {});
        plan(&place, "t.jsonl", "")
    };
    let off_by = |ttft: f64, cached_share: f64| {
        plan_with(&|model| {
            model["held_out_error"] =
                json!({"requests": 100, "ttft": ttft, "tpot": 0.01, "cached_share": cached_share})
        })
    };
    assert_eq!(off_by(0.3, 0.0).json()["fit_error"], 0.3);
    assert_no_fleet(&off_by(0.49, 0.0), "poor_fit");
    off_by(0.49, 0.0).assert(3, &["data-parallel ranks"]);
    off_by(0.49, 0.6).assert(3, &["a cache each"]);
    assert_no_fleet(
        &plan_with(&|model| model["several_replicas"] = json!({"published": 4})),
        "several_replicas",
    );
}

#[test]
fn several_replicas_behind_one_address_get_no_load() {
    let place = Place::new();
    place.small_trace(100, "");
    let counted = std::sync::atomic::AtomicU32::new(1000);
    let ranks = Fake::start(move |call| match call.path {
        "/metrics" => {
            let requests = counted.fetch_sub(1, std::sync::atomic::Ordering::Relaxed);
            call.send(crate::mock::reply(
                200,
                &format!("vllm:request_success_total {requests}\n"),
            ))
        }
        _ => call.as_usual(),
    });
    let ran = place.run(&format!(
        "plan trace.parquet --target {} --slo 'ttft:p95<1s' --out plan --json -",
        ranks.url
    ));
    assert_no_fleet(&ran, "several_replicas");
    assert_eq!(ranks.load().len(), 0);
}

#[test]
fn a_rare_class_is_judged_over_the_whole_trace() {
    let place = with_model(|_| {});
    // One in 300 is rare, and one in 40 of those is too long for the SLO even on an idle replica.
    write_table(&place, 24_000, 500, |id, row| {
        row["output_tokens"] = json!(10);
        if id % 300 == 0 {
            (row["class"], row["input_tokens"]) = (
                json!("rare"),
                json!(if id % 12_000 == 300 { 3900 } else { 1000 }),
            );
        }
    });
    let ran = plan(
        &place,
        "t.jsonl",
        "--slo 'ttft:p95<350ms' --slo 'all/ttft:p99<350ms'",
    );
    let results = ran.json()["slo_results"].take();
    let of_rare = results
        .as_array()
        .unwrap()
        .iter()
        .find(|result| result["class"] == "rare")
        .unwrap();
    assert!(
        ran.code == 0 && of_rare["status"] == "met" && of_rare["requests"].as_u64() >= Some(80),
        "{of_rare}"
    );
}

#[test]
fn the_price_is_the_fleets_bill_over_the_traces_work() {
    let place = with_model(|_| {});
    // A minute of 20 requests a second, and then one every 6 s: 1,790 requests in an hour.
    write_table(&place, 1790, 50, |id, row| {
        if id >= 1200 {
            row["arrival"] = json!(1_800_000_060_003 + (id - 1199) * 6000);
        }
    });
    let plan = plan(&place, "t.jsonl", "").json();
    let bill = plan["sizing"]["hourly_cost"].as_f64().unwrap();
    assert!(
        (plan["cost_per_1000"].as_f64().unwrap() * 1.79 / bill - 1.0).abs() < 0.01,
        "{plan}"
    );
    assert!(plan["cost_per_1000_at_full_load"].as_f64().unwrap() < bill / 1.79 / 30.0);
}

#[test]
fn plans_compare_only_for_the_same_need_however_their_slos_are_spelt() {
    let place = with_model(|_| {});
    write_table(&place, 600, 200, |_, _| {});
    plan(&place, "t.jsonl", "--slo 'ttft:p95<500ms' --out a");
    plan(&place, "t.jsonl", "--slo 'ttft:p95<0.5s' --out b");
    plan(&place, "t.jsonl", "--slo 'ttft:p95<500ms' --out c --load 2");
    place
        .run("compare a b")
        .assert(0, &["a tie between a and b"]);
    place.run("compare a c").assert(3, &["c had other load"]);
}

#[test]
fn a_sweep_shares_a_conversations_history_only_behind_a_router_that_follows_it() {
    let place = Place::new();
    place.ok(
        "synth --requests 400 --rate 200 --turns 4 --think-time 10ms --input-tokens 300 \
         --output-tokens 2 --out t.parquet",
    );
    let cached_share = |router: &str| {
        let sim = place.sim("--speed 100");
        let flags = format!("--levels 0.1 --slo 'ttft:p50<9s' --router {router} --out {router}");
        place.run(&format!("sweep t.parquet --target {} {flags}", sim.url));
        place.summary(&format!("{router}/run-01-load-0.1.parquet"))["total"]["cached_share"]
            .as_f64()
            .unwrap_or(0.0)
    };
    assert!(cached_share("prefix") > 0.5 && cached_share("round-robin") < 0.25);
}

#[test]
fn requests_that_no_server_would_serve_withhold_no_fleet() {
    let mistaken = |number: u64, line: &mut Value| match number % 100 {
        0 => {
            (
                line["response_code"],
                line["gen_ai.request.model"],
                line[OUTPUT],
            ) = (json!(404), json!("typo"), Value::Null)
        }
        1 => {
            (line["response_code"], line[INPUT], line[OUTPUT]) =
                (json!(400), json!(900_000), Value::Null)
        }
        _ => {}
    };
    plan_of_log(mistaken, "").assert(0, &["replicas"]);
}
