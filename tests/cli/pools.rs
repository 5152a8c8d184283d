//! Plans of several pools, and a planner's further questions, from stored models.

use serde_json::{Value, json};

use crate::support::{Place, repository};

/// A replica of this model reads 10,000 prompt tokens a second.
fn model(edit: impl Fn(&mut Value)) -> Value {
    let text = std::fs::read_to_string(repository("fixtures/v1/model.json")).unwrap();
    let mut model = serde_json::from_str(&text).unwrap();
    edit(&mut model);
    model
}

/// `edit` changes each of the requests, which come at even gaps.
fn with_trace(model: &Value, requests: u32, rate: f64, edit: impl Fn(u32, &mut Value)) -> Place {
    let place = Place::new();
    place.write("model.json", model.to_string());
    let row = |number: u32| {
        let arrival = 1_767_603_600.0 + f64::from(number) / rate;
        let mut row =
            json!({"arrival": arrival, "class": "chat", "input_tokens": 1000, "output_tokens": 20});
        edit(number, &mut row);
        row
    };
    place.write_rows("t.jsonl", (0..requests).map(row));
    place
}

const PLAN: &str = "plan t.jsonl --server model.json --headroom 0 --out plan --force";

fn sizes(place: &Place, flags: &str) -> Value {
    let plan = place
        .run(&format!("{PLAN} --spares 0 {flags} --json -"))
        .json();
    let pools = plan["pools"].as_array().unwrap().iter();
    pools
        .map(|pool| json!([pool["model"], pool["role"], pool["replicas"]]))
        .collect()
}

#[test]
fn each_model_gets_a_pool_with_its_own_price() {
    let big = model(|own| own["costs"]["per_1000_prefill_tokens_ms"] = json!(400));
    let both = model(|own| {
        own["name"] = json!("small");
        own["other_models"] = json!({"big": big});
    });
    let place = with_trace(&both, 600, 10.0, |number, row| {
        row["model"] = json!(if number % 2 == 0 { "small" } else { "big" });
    });
    let slo = "--slo 'ttft:p95<1s'";
    assert_eq!(
        sizes(&place, slo),
        json!([["big", "both", 3], ["small", "both", 1]])
    );
    let prices = "--hourly-cost 1 --hourly-cost big=10 --gpus-per-replica big=4 --api-price 1,50";
    let plan = place.run(&format!("{PLAN} {slo} {prices} --json -")).json();
    let sizing = &plan["sizing"];
    assert_eq!(
        json!([
            sizing["replicas"],
            sizing["gpus"],
            sizing["hourly_cost"],
            plan["monthly_cost"]
        ]),
        json!([6, 18.0, 42.0, 30_660.0])
    );
    // The API takes 0.002 a request, and so 72 an hour.
    assert!((plan["break_even_load"].as_f64().unwrap() - 42.0 / 72.0).abs() < 0.01);
    place
        .run(&format!("{PLAN} {slo} --hourly-cost bgi=1"))
        .assert(2, &["unknown pool"]);
    place
        .run("predict t.jsonl --server model.json")
        .assert(2, &["--where model=NAME"]);
}

#[test]
fn split_pools_are_sized_apart_and_compared_with_one_pool() {
    let split = model(|own| {
        own["measured_on"] = json!({"replicas": 1, "prefill_replicas": 1, "router": "round-robin"});
    });
    let place = with_trace(&split, 1500, 25.0, |_, _| {});
    let slos = "--split --slo 'ttft:p95<1s' --slo 'stall:p95<60ms'";
    assert_eq!(
        sizes(&place, slos),
        json!([[null, "prefill", 3], [null, "decode", 1]])
    );
    place
        .run(&format!("{PLAN} {slos}"))
        .assert(0, &["splitting is cheaper"]);
    place.write("model.json", model(|_| {}).to_string());
    place
        .run(&format!("{PLAN} {slos}"))
        .assert(2, &["not fitted to split pools"]);
}

#[test]
fn a_replica_of_four_ranks_does_the_work_of_four() {
    let of_ranks = |ranks: u32| {
        let scheduler = json!({"ranks": ranks, "ranks_in_step": false, "prefills_first": false});
        let model = model(|own| own["scheduler"] = scheduler.clone());
        sizes(
            &with_trace(&model, 2000, 62.0, |_, _| {}),
            "--slo 'ttft:p95<1s'",
        )[0][2]
            .clone()
    };
    assert_eq!([of_ranks(1), of_ranks(4)], [8, 2]);
}

#[test]
fn a_burst_of_low_priority_needs_no_replicas_unless_the_server_ignores_priorities() {
    let place = with_trace(&model(|_| {}), 1000, 4.0, |number, row| {
        row["priority"] = json!(0);
        if number >= 700 {
            (row["class"], row["priority"]) = (json!("batch"), json!(5));
            row["arrival"] = json!(1_767_603_660.0 + f64::from(number) / 1000.0);
        }
    });
    let slo = "--slo 'chat/ttft:p95<1s'";
    assert_eq!(sizes(&place, slo)[0][2], 1);
    let phrases = [
        "as if the server honours priorities",
        "ignores priorities needs",
    ];
    place.run(&format!("{PLAN} {slo}")).assert(0, &phrases);
    let by_arrival = sizes(&place, &format!("{slo} --queue-order arrival"));
    assert!(by_arrival[0][2].as_u64() > Some(3), "{by_arrival}");
}

#[test]
fn another_limit_is_predicted_only_where_the_runs_bear_on_it() {
    let place = with_trace(&model(|_| {}), 600, 5.0, |_, _| {});
    let predict = |flags: &str| {
        place.run(&format!(
            "predict t.jsonl --server model.json --slo 'ttft:p95<1s' {flags}"
        ))
    };
    predict("").assert(0, &[]);
    predict("--max-running 1").assert(1, &[]);
    let width = |flags: &str| {
        let interval =
            predict(&format!("{flags} --json -")).json()["slos"][0]["interval_ms"].take();
        interval[1].as_f64().unwrap() / interval[0].as_f64().unwrap()
    };
    assert!(width("--max-running 4") > 1.05 * width(""));
    predict("--batch-tokens 1024").assert(3, &["batch_tokens = 1,024", "plan --target"]);
    predict("--kv-tokens 200000").assert(3, &["kv_tokens = 200,000"]);
    place.write(
        "model.json",
        model(|own| own["held_out_error"]["stall"] = json!(0.02)).to_string(),
    );
    predict("--batch-tokens 1024").assert(0, &[]);
}

#[test]
fn a_spare_bears_the_loss_of_a_replica_and_an_autoscaler_saves_the_quiet_hours() {
    // An hour at 2 requests a second, and then a rise to 30 over half an hour.
    let place = with_trace(&model(|_| {}), 36_000, 2.0, |number, row| {
        if let Some(later) = number.checked_sub(7200) {
            let seconds = ((4.0 + f64::from(later) * 28.0 / 900.0).sqrt() - 2.0) * 1800.0 / 28.0;
            row["arrival"] = json!(1_767_607_200.0 + seconds);
        }
    });
    let flags = "--slo 'ttft:p95<1s' --hourly-cost 1 --startup-time 1m";
    let plan = place.run(&format!("{PLAN} {flags} --json -")).json();
    let outlook = &plan["outlooks"][0];
    assert_eq!(outlook["after_a_loss"][0]["status"], "met");
    let scaling = &outlook["autoscaling"];
    let [cost, fixed] =
        ["monthly_cost", "fixed_monthly_cost"].map(|own| scaling[own].as_f64().unwrap());
    assert!(0.4 * fixed < cost && cost < 0.8 * fixed, "{scaling}");
    let page = place.read("plan/plan.html");
    assert!(page.contains("minReplicaCount: 2") && page.contains("What was fitted"));
}

#[test]
fn a_plan_counts_on_no_larger_batch_than_was_seen_unless_the_limit_is_known() {
    let with_limit = |limit: Value| {
        let model = model(|own| {
            own["limits"]["max_running"] = limit.clone();
            own["seen"]["running_requests"] = json!([1, 10]);
        });
        let place = with_trace(&model, 600, 5.0, |_, row| {
            (row["input_tokens"], row["output_tokens"]) = (json!(100), json!(300));
        });
        sizes(&place, "--slo 'ttft:p95<1s'")[0][2].clone()
    };
    assert_eq!([with_limit(Value::Null), with_limit(json!(256))], [4, 2]);
}

#[test]
fn a_replica_is_lost_in_the_rush_and_an_autoscaler_meets_it_as_the_night_left_it() {
    for is_first in [true, false] {
        let place = with_trace(&model(|_| {}), 7000, 1.0, |number, row| {
            let (rush_s, rush) = (f64::from(number) / 25.0, 5000);
            let seconds = match (number < rush, is_first) {
                (true, true) => rush_s,
                (true, false) => 2000.0 + rush_s,
                (false, true) => 200.0 + f64::from(number - rush),
                (false, false) => f64::from(number - rush),
            };
            row["arrival"] = json!(1_767_603_600.0 + seconds);
        });
        let flags = "--slo 'ttft:p95<1s' --spares 0 --startup-time 10m";
        place
            .run(&format!("{PLAN} {flags}"))
            .assert(0, &["it misses", "no threshold holds"]);
    }
}

#[test]
fn a_router_that_piles_requests_up_to_near_the_limit_gets_no_fleet() {
    let place = Place::new();
    place.write(
        "model.json",
        model(|own| own["limits"]["max_running"] = json!(128)).to_string(),
    );
    let shape = "--prefix-tokens 1000 --input-tokens 700 --output-tokens 40";
    place.ok(&format!(
        "synth --requests 900 --rate 20 {shape} --out t.jsonl"
    ));
    let plan = |router: &str, limit_ms: f64| {
        place.run(&format!(
            "{PLAN} --router {router} --slo 'ttft:p95<{limit_ms}ms' --json -"
        ))
    };
    let line = "predict t.jsonl --server model.json --router sglang --replicas 8 --json -";
    let piled_up_ms = place.run(line).json()["predictions"][2]["ms"]
        .as_f64()
        .unwrap();
    assert_eq!(plan("sglang", (1.03 * piled_up_ms).round()).code, 3);
    assert_eq!(plan("prefix", (1.03 * piled_up_ms).round()).code, 0);
}

#[test]
fn a_large_fleet_near_its_limit_gets_more_than_one_further_replica() {
    let place = with_trace(&model(|_| {}), 12_000, 400.0, |_, _| {});
    let line = format!("{PLAN} --spares 0 --slo 'ttft:p95<1s' --json -");
    let replicas = place.run(&line).json()["sizing"]["replicas"]
        .as_u64()
        .unwrap();
    let predict = "predict t.jsonl --server model.json --slo 'ttft:p95<1s' --replicas";
    let code_of = |replicas: u64| place.run(&format!("{predict} {replicas}")).code;
    assert_eq!(
        [code_of(replicas), code_of(replicas * 85 / 100)],
        [0, 1],
        "{replicas}"
    );
}

/// The upper end of the interval of TPOT, from a model with this change.
fn upper_tpot_ms(edit: impl Fn(&mut Value)) -> f64 {
    let place = with_trace(&model(edit), 300, 5.0, |_, _| {});
    let line = "predict t.jsonl --server model.json --slo 'tpot:p95<1s' --json -";
    place.run(line).json()["slos"][0]["interval_ms"][1]
        .as_f64()
        .unwrap()
}

#[test]
fn an_interval_spans_the_error_on_the_fitted_run_of_that_load() {
    let upper_ms = |measured_ms: f64| {
        let run =
            json!({"name": "busy", "requests": 500, "running": 2, "tpot_ms": [measured_ms, 100]});
        upper_tpot_ms(|own| own["runs"] = json!([run]))
    };
    assert!(upper_ms(150.0) > 1.3 * upper_ms(100.0));
}

#[test]
fn a_priority_is_read_as_a_spreadsheet_spells_it_or_is_refused() {
    let place = Place::new();
    let write = |last: &str| {
        let rows = "1;9;9;0\n2;9;9;1\n3;9;9;2\n4;9;9;";
        place.write(
            "t.csv",
            format!("time_s;input_tokens;output_tokens;priority\n{rows}{last}\n"),
        );
    };
    write("−1 000");
    assert_eq!(
        place.rows("t.csv")[3]["parameters"],
        json!(["priority=-1000"])
    );
    write("(5)");
    place.run("report t.csv").assert(2, &["line 5", "priority"]);
}

#[test]
fn a_table_with_words_for_priorities_is_read_without_them_and_says_so() {
    let place = Place::new();
    place.write(
        "t.csv",
        "time_s,input_tokens,output_tokens,Priority\n1,9,9,high\n2,9,9,low\n",
    );
    place
        .run("report t.csv")
        .assert(0, &["2 requests", "column Priority is not used"]);
}

#[test]
fn priorities_are_read_also_if_the_first_rows_have_none() {
    let place = Place::new();
    let rows: String = (0..1000).map(|second| format!("{second},9,9,\n")).collect();
    place.write(
        "t.csv",
        format!("time_s,input_tokens,output_tokens,priority\n{rows}1000,9,9,5\n"),
    );
    assert_eq!(
        place.rows("t.csv")[1000]["parameters"],
        json!(["priority=5"])
    );
}

#[test]
fn the_query_for_keda_names_a_model_of_any_spelling() {
    let place = with_trace(&model(|_| {}), 4000, 2.0, |number, row| {
        row["model"] = json!("qwen3:8b 'a' #\"b\"");
        // The rate rises steadily to ten a second.
        row["arrival"] = json!(1_767_603_600.0 + 12.6 * f64::from(number).sqrt());
    });
    place.ok(&format!("{PLAN} --slo 'ttft:p95<1s' --startup-time 10s"));
    let line = r#"query: 'sum(avg_over_time(vllm:num_requests_running{model_name="qwen3:8b ''a'' #\"b\""}[1m])) +"#;
    let page = place.read("plan/plan.md");
    assert!(page.contains(line), "{page}");
}

#[test]
fn a_closed_loop_has_a_wider_interval_of_ttft_than_an_open_one_of_its_load() {
    let place = with_trace(&model(|_| {}), 300, 0.5, |_, _| {});
    let width = |flags: &str| {
        let line =
            format!("predict t.jsonl --server model.json --slo 'ttft:p95<1s' --json - {flags}");
        let slo = place.run(&line).json()["slos"][0].take();
        slo["interval_ms"][1].as_f64().unwrap() / slo["value"].as_f64().unwrap()
    };
    assert!(width("--concurrency 1") > 1.03 * width(""));
}

#[test]
fn a_model_of_few_requests_has_wider_intervals() {
    let upper_ms = |requests: u32| upper_tpot_ms(|own| own["seen"]["requests"] = json!(requests));
    assert!(upper_ms(50) > 1.1 * upper_ms(500));
}

#[test]
fn a_model_that_is_left_out_of_a_fit_is_not_answered_for_by_the_other() {
    let place = Place::new();
    let row = |number: u32| {
        let name = if number < 20 { "big" } else { "small" };
        format!("{},{name},a,500,30,50,350\n", 2 * number)
    };
    let rows: String = (0..120).map(row).collect();
    let header = "time_s,model,replica,input_tokens,output_tokens,ttft_ms,e2e_ms";
    place.write("log.csv", format!("{header}\n{rows}"));
    place
        .run("fit log.csv --out m.json")
        .assert(0, &["left out", "model=big"]);
    for command in ["predict", "plan --out plan --force"] {
        let run = |flags: &str| {
            place.run(&format!(
                "{command} log.csv --server m.json --slo 'ttft:p50<1s' {flags}"
            ))
        };
        run("").assert(2, &["the file of models has small"]);
        run("--where model=big").assert(2, &["the file of models has small"]);
        run("--where model=small").assert(0, &[]);
    }
}
