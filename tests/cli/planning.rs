//! `fit`, `predict` and `plan`.

use serde_json::{Value, json};

use crate::support::{ANY_LAG, Place, outside_data, repository};

/// Sixty requests a second for a minute. A replica of the stored model reads about ten of their
/// prompts a second.
fn with_a_model() -> Place {
    let place = Place::new();
    std::fs::copy(
        repository("fixtures/v1/model.json"),
        place.path("model.json"),
    )
    .unwrap();
    place.ok(
        "synth --requests 3600 --rate 60 --input-tokens 700 --output-tokens 50 --out trace.parquet",
    );
    place
}

fn p95(report: &Value, metric: &str) -> Value {
    let is_it = |found: &&Value| found["metric"] == metric && found["quantile"] == 0.95;
    report["predictions"]
        .as_array()
        .unwrap()
        .iter()
        .find(is_it)
        .unwrap()
        .clone()
}

#[test]
fn a_prediction_has_intervals_and_never_gates_as_a_measurement() {
    let place = with_a_model();
    let predict = |flags: &str| {
        place.run(&format!(
            "predict trace.parquet --server model.json --slo 'ttft:p95<1s' {flags}"
        ))
    };
    predict("--replicas 3").assert(1, &["as predicted, not measured"]);
    let ran = predict("--replicas 12 --out run.parquet --json -");
    let ttft = p95(&ran.json(), "ttft");
    let [low, likely, high] = [
        &ttft["interval_ms"][0],
        &ttft["ms"],
        &ttft["interval_ms"][1],
    ]
    .map(|ms| ms.as_f64().unwrap());
    assert!(
        ran.code == 0 && 95.0 < likely && low < likely && likely < high && high < 200.0,
        "{ttft}"
    );
    assert!(
        place
            .rows("run.parquet")
            .iter()
            .all(|row| row["predicted"] == true)
    );
    place
        .run("report run.parquet")
        .assert(0, &["A prediction of", "were not measured"]);
    place
        .run("report run.parquet --slo 'ttft:p95<1s'")
        .assert(3, &["were not measured"]);
    place
        .run("diff run.parquet run.parquet")
        .assert(3, &["were not measured"]);
    place
        .run("fit run.parquet --out again.json")
        .assert(2, &["it is a prediction"]);
}

#[test]
fn far_outside_what_was_seen_the_model_declines_and_names_a_run() {
    let place = with_a_model();
    place.ok("synth --requests 50 --rate 0.1 --input-tokens 60000 --out long.parquet");
    let ran = place.run(
        "predict long.parquet --server model.json --slo 'ttft:p95<1h' --json - --out run.parquet",
    );
    assert_eq!(
        place.summary("run.parquet")["total"]["latency_ms"],
        json!({})
    );
    ran.assert(3, &["--input-tokens 60000"]);
    assert_eq!(p95(&ran.json(), "ttft")["ms"], Value::Null);
    assert_eq!(
        (&ran.json()["slos"][0]["attainment"], &ran.json()["goodput"]),
        (&Value::Null, &json!([]))
    );
}

#[test]
fn a_plan_names_a_fleet_that_the_model_passes_and_two_fewer_do_not() {
    let place = with_a_model();
    let plan = |out: &str, flags: &str| {
        place.run(&format!(
            "plan trace.parquet --server model.json --headroom 0 --spares 0 --out {out} --json - \
             {flags}"
        ))
    };
    let slo = "--slo 'ttft:p95<400ms'";
    let replicas = plan("cheap", &format!("{slo} --hourly-cost 2")).json()["sizing"]["replicas"]
        .as_u64()
        .unwrap();
    let predict = |replicas| {
        place
            .run(&format!(
                "predict trace.parquet --server model.json --replicas {replicas} {slo}"
            ))
            .code
    };
    // By hand: 60 prompts a second, at about ten a replica, keep six replicas busy all the time.
    assert!((7..=10).contains(&replicas), "{replicas}");
    assert_eq!([predict(replicas), predict(replicas - 2)], [0, 1]);
    let doubled = plan("doubled", &format!("{slo} --load 2")).json()["sizing"]["replicas"]
        .as_u64()
        .unwrap();
    assert!(
        (2 * replicas - 3..=2 * replicas + 1).contains(&doubled),
        "{replicas} {doubled}"
    );
    plan("dear", &format!("{slo} --hourly-cost 3"));
    assert_eq!(
        place.run("compare dear cheap --json -").json()["cheapest"],
        "cheap"
    );
    plan("never", "--slo 'ttft:p95<10ms'").assert(1, &["no number of replicas will do"]);
}

#[test]
fn a_plan_probes_a_server_and_reads_the_limits_that_it_publishes() {
    let place = with_a_model();
    let sim = place.sim("--server model.json");
    let flags = "--slo 'ttft:p95<2s' --probe-time 3s --max-in-flight 80 --out plan";
    let ran = place.run(&format!(
        "plan trace.parquet --target {} {flags} {ANY_LAG}",
        sim.url
    ));
    ran.assert(0, &["replicas"]);
    let model: Value = serde_json::from_str(&place.read("plan/model.json")).unwrap();
    assert_eq!(
        (
            &model["limits"]["max_running"],
            &model["limits"]["kv_tokens"]
        ),
        (&json!(64), &json!(400_000))
    );
    assert!(
        place.path("plan/confirmation-1.parquet").exists()
            && place.read("plan/plan.html").contains("<svg")
    );
}

#[test]
#[ignore = "reads the GPU runs in TAILGATE_GPU_RUNS"]
fn a_fit_to_two_real_gpu_runs_predicts_a_third() {
    let folder = outside_data("TAILGATE_GPU_RUNS");
    let run = |name: &str| format!("{}/a40-7b-tp1/rate-{name}.parquet", folder.display());
    let place = Place::new();
    place.ok(&format!(
        "fit {} {} --out model.json",
        run("4-seed-1"),
        run("inf-seed-1")
    ));
    let predicted = place
        .run(&format!(
            "predict {} --server model.json --json -",
            run("6-seed-2")
        ))
        .json();
    let measured = place.summary(&run("6-seed-2"));
    for metric in ["ttft", "tpot"] {
        let ratio = p95(&predicted, metric)["ms"].as_f64().unwrap()
            / measured["total"]["latency_ms"][metric]["p95"]
                .as_f64()
                .unwrap();
        assert!((0.9..1.1).contains(&ratio), "{metric}: {ratio}");
    }
}

#[test]
#[ignore = "reads the GPU runs in TAILGATE_GPU_RUNS"]
fn a_fit_to_large_batches_of_a_real_mixture_of_experts_predicts_smaller_ones() {
    let folder = outside_data("TAILGATE_GPU_RUNS").join("l40s-35b-moe");
    let run = |slots: u32| format!("{}/concurrency-{slots}.parquet", folder.display());
    let place = Place::new();
    place.ok(&format!("fit {} {} --out model.json", run(10), run(200)));
    for slots in [1, 50] {
        let line = format!(
            "predict {} --server model.json --concurrency {slots} --json -",
            run(slots)
        );
        let predicted = p95(&place.run(&line).json(), "tpot")["ms"]
            .as_f64()
            .unwrap();
        let measured = place.summary(&run(slots))["total"]["latency_ms"]["tpot"]["p95"].as_f64();
        let ratio = predicted / measured.unwrap();
        assert!((0.88..1.12).contains(&ratio), "{slots}: {ratio}");
    }
}

/// Ten minutes of two short requests a second, and an hour later some requests of another kind.
fn plan_with_later(count: u32, gap_s: f64, input_tokens: u32) -> (Place, crate::support::Ran) {
    let place = with_a_model();
    let steady = (0..1200).map(|row| format!("{},500,100\n", f64::from(row) / 2.0));
    let later =
        (0..count).map(|row| format!("{},{input_tokens},20\n", 3600.0 + f64::from(row) * gap_s));
    let rows: String = steady.chain(later).collect();
    std::fs::write(
        place.path("day.csv"),
        format!("time_s,input_tokens,output_tokens\n{rows}"),
    )
    .unwrap();
    let ran = place
        .run("plan day.csv --server model.json --slo 'ttft:p95<1s' --spares 0 --out plan --json -");
    (place, ran)
}

#[test]
fn a_plan_bears_a_burst_outside_the_busiest_ten_minutes() {
    let (place, ran) = plan_with_later(800, 0.02, 500);
    let replicas = &ran.json()["sizing"]["replicas"];
    let whole =
        format!("predict day.csv --server model.json --slo 'ttft:p95<1s' --replicas {replicas}");
    assert_eq!([ran.code, place.run(&whole).code], [0, 0]);
    place
        .run("plan day.csv --server model.json --slo 'ttft:p95<1s' --limit 9 --out cut")
        .assert(2, &["unexpected argument '--limit'"]);
}

#[test]
fn a_plan_judges_a_class_that_is_absent_from_the_peak() {
    plan_with_later(30, 20.0, 15_000)
        .1
        .assert(1, &["no number of replicas will do"]);
    // Far beyond the prompts that were seen, a miss is as unknown as a pass.
    plan_with_later(30, 20.0, 60_000)
        .1
        .assert(3, &["--input-tokens 60000"]);
}

#[test]
#[ignore = "reads the recordings in TAILGATE_H100_RUNS"]
fn each_of_the_real_h100_recordings_is_fitted_as_one_replica_without_a_limit() {
    let folder = outside_data("TAILGATE_H100_RUNS");
    let paths = ["general", "codegen", "roleplay"]
        .map(|name| format!("{}/{name}.parquet", folder.display()));
    for fitted in &paths {
        let place = Place::new();
        place.ok(&format!("fit {fitted} --out m.json"));
        // None of these loads met the server's limit of 128, and each is of one replica.
        let model: Value = serde_json::from_str(&place.read("m.json")).unwrap();
        assert!(
            model["limits"]["max_running"].is_null() && model["several_replicas"].is_null(),
            "{model}"
        );
        place
            .run(&format!(
                "predict {fitted} --server m.json --slo 'ttft:p95<100ms'"
            ))
            .assert(0, &[]);
    }
}
