use serde_json::{Value, json};

use crate::support::{ANY_LAG, Place, column};

/// Four slots, each busy for ten steps of 10 ms: 40 requests a second.
const SERVER: &str = "--slots 4 --step 10ms --step-per-request 0 --prefill-per-token 0 --noise 0";
const SHAPE: &str = "--input-tokens 40 --output-tokens 10";

fn stored(place: &Place, folder: &str) -> Value {
    serde_json::from_str(&place.read(&format!("{folder}/sweep.json"))).unwrap()
}

/// In a closed loop the schedule is the server's, so a busy machine cannot make the client late by
/// much.
#[test]
fn a_search_finds_the_slots_prices_them_and_the_cheaper_server_is_named() {
    let place = Place::new();
    let sweep = |name: &str, slots: u32, cost: f64| {
        let sim = place.sim(&format!(
            "--slots {slots} --step 100ms --step-per-request 0 --noise 0"
        ));
        let ran = place.run(&format!(
            "sweep --target {} --output-tokens 3 --concurrency 4 --requests 24 --slo \
             'e2e:p75<520ms' --hourly-cost {cost} --gpus-per-replica 2 --peak-rate 100 --out \
             {name} --name '<{name}>' {ANY_LAG}",
            sim.url
        ));
        assert_eq!(ran.code, 0, "{ran:?}");
        stored(&place, name)
    };
    let (small, large) = std::thread::scope(|scope| {
        let small = scope.spawn(|| sweep("small", 4, 1.0));
        let large = sweep("large", 8, 4.0);
        (small.join().unwrap(), large)
    });
    // Beyond the slots, requests wait for a whole other request; with one too many, only some do.
    assert!(
        (4.0..=5.0).contains(&small["max_passing"].as_f64().unwrap())
            && small["lower_bound"] == false,
        "{small}"
    );
    assert!(large["max_passing"].as_f64() >= Some(8.0));
    assert_eq!(
        small["binding"],
        json!({"class": "synthetic", "metric": "e2e", "slo": "e2e:p75<520ms"})
    );
    // Four slots of 0.3 s serve at most 13.3 requests a second, or 48,000 an hour. 120 a second
    // need nine such replicas or more, and the spare.
    assert!(
        (0.0208..0.03).contains(&small["cost_per_1000_at_full_load"].as_f64().unwrap()),
        "{small}"
    );
    assert!(
        (20.0..=28.0).contains(&small["sizing"]["gpus"].as_f64().unwrap()),
        "{small}"
    );

    let salts = place
        .list("small")
        .into_iter()
        .filter(|name| name.ends_with(".parquet"));
    let salts: Vec<Value> = salts
        .map(|name| place.summary(&format!("small/{name}"))["manifest"]["replay"]["salt"].take())
        .collect();
    assert!(salts.len() >= 3 && salts[1..].iter().all(|salt| *salt != salts[0]));
    let page = place.read("small/sweep.html");
    assert!(
        page.contains("synthetic · E2E p95")
            && page.contains("class=\"guide limit\"")
            && !page.contains("<small>")
    );
    assert!(
        place
            .read("small/sweep.csv")
            .lines()
            .nth(1)
            .unwrap()
            .starts_with("concurrency,4.0,pass,")
    );

    assert!(
        place
            .ok("compare large small/sweep.json")
            .starts_with("CHEAPEST  <small> is the cheapest")
    );
    let points = place
        .run("compare large small --html choice.html --json -")
        .json();
    assert!(
        (300.0..900.0).contains(
            &points["sweeps"][1]["slowest_p95_ms"]["e2e"]
                .as_f64()
                .unwrap()
        ),
        "{points}"
    );
    assert!(
        ["Cost against E2E", "&lt;small&gt;</text>"]
            .iter()
            .all(|text| place.read("choice.html").contains(text))
    );
    place.run("compare small").assert(
        0,
        &[
            "Traffic synthetic",
            "<small> (simulated)",
            "Measure real servers",
        ],
    );
    place.write(
        "other.json",
        place.read("large/sweep.json").replace("520ms", "9s"),
    );
    let unlike = place.run("compare small other.json");
    assert!(
        unlike.code == 3 && unlike.out.contains("other SLOs"),
        "{unlike:?}"
    );
}

#[test]
fn an_interrupted_sweep_keeps_its_finished_steps() {
    let place = Place::new();
    let sim = place.sim(SERVER);
    let mut sweep = place.spawn(
        "",
        &format!(
            "sweep --target {} {SHAPE} --slo 'e2e:p50<5s' --over concurrency --levels 2,3,4 \
             --duration 3s --out out {ANY_LAG}",
            sim.url
        ),
    );
    sweep.wait_for("concurrency 2: pass");
    sweep.signal("INT");
    assert_eq!(sweep.finish().0, Some(3));
    let result = stored(&place, "out");
    assert_eq!(
        (&result["stop_reason"], &result["lower_bound"]),
        (&json!("interrupted"), &json!(true))
    );
    assert_eq!(column(result["steps"].as_array().unwrap(), "level")[0], 2.0);
}

#[test]
fn a_server_that_fails_its_requests_passes_no_level() {
    let place = Place::new();
    let sim = place.sim("--step 100ms --error-rate 25%");
    let ran = place.run(&format!(
        "sweep --target {} --output-tokens 3 --slo 'e2e:p95<9s' --over concurrency --levels 8 \
         --out out {ANY_LAG}",
        sim.url
    ));
    let result = stored(&place, "out");
    assert_eq!(
        (ran.code, &result["max_passing"], &result["cost_per_1000"]),
        (1, &Value::Null, &Value::Null),
        "{ran:?}"
    );
}

#[test]
fn a_replay_says_what_ended_it() {
    let place = Place::new();
    let (sim, failing) = (place.sim(SERVER), place.sim("--speed 100 --error-rate 30%"));
    place.ok(&format!(
        "synth --requests 20000 --rate 200 {SHAPE} --out trace.parquet"
    ));
    let cases = [
        (&sim, "--asap --limit 9", 0, "finished", json!("limit")),
        (
            &sim,
            "--rate 20 --duration 500ms",
            0,
            "finished",
            json!("duration"),
        ),
        (
            &sim,
            "--concurrency 1 --duration 300ms",
            0,
            "duration",
            Value::Null,
        ),
        (&failing, "--max-errors 3", 3, "error_stop", json!("errors")),
        (
            &failing,
            "--max-error-rate 5%",
            3,
            "error_stop",
            json!("error_rate"),
        ),
        (&sim, "--max-queue-growth 2s", 3, "queue_stop", Value::Null),
    ];
    for (server, flags, code, ended, by) in cases {
        let ran = place.run(&format!(
            "replay trace.parquet --target {} --out run.parquet --force {ANY_LAG} {flags}",
            server.url
        ));
        let record = &place.summary("run.parquet")["manifest"]["replay"];
        assert_eq!(
            (&record["ended"], &record["ended_by"]),
            (&json!(ended), &by),
            "{flags}: {ran:?}"
        );
        assert_eq!(ran.code, code, "{flags}: {ran:?}");
    }
}

#[test]
fn a_first_benchmark_needs_no_file_and_leaves_none() {
    let place = Place::new();
    let sim = place.sim("--speed 20");
    let ran = place.run(&format!("replay --target {} --json -", sim.url));
    let total = &serde_json::from_str::<Value>(&ran.out).unwrap()["runs"][0]["total"];
    assert_eq!(
        (&total["ok"], &total["total_input_tokens"]),
        (&json!(64), &json!(64 * 256))
    );
    assert!(place.list(".").is_empty());
}
