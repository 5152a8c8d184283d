//! The gate on runs that we did not simulate, its plan, and the servers that it starts.

use std::net::{TcpListener, TcpStream};

use crate::fake::Fake;
use crate::support::{ANY_LAG, Place, outside_data, repository, wait_until};

#[test]
fn a_loss_only_at_the_peak_fails_in_short_runs_on_dynamo() {
    let runs = repository("fixtures/dynamo/peak-loss");
    let runs = runs.display();
    let place = Place::new();
    place
        .run(&format!(
            "diff --baseline {runs}/baseline-* --candidate {runs}/candidate-*"
        ))
        .assert(1, &["chat", "TTFT p95"]);
    let twins = format!("diff --baseline {runs}/baseline-[12]* --candidate {runs}/baseline-3*");
    place
        .run(&twins)
        .assert(3, &["too few requests to judge: a class needs 60"]);
}

#[test]
#[ignore = "reads the GPU runs in TAILGATE_GPU_RUNS"]
fn one_pair_of_real_gpu_runs_passes_on_another_host_and_fails_on_half_the_gpus() {
    let folder = outside_data("TAILGATE_GPU_RUNS");
    let place = Place::new();
    for (rate, seed) in [1, 2, 3, 4, 5, 6, 8]
        .into_iter()
        .flat_map(|rate| [(rate, 2), (rate, 3)])
    {
        let run = |setup: &str| {
            format!(
                "{}/a40-7b-{setup}/rate-{rate}-seed-{seed}.parquet",
                folder.display()
            )
        };
        place
            .run(&format!("diff {} {}", run("tp1"), run("tp1-other-host")))
            .assert(0, &["p95 latency rose by more than"]);
        place
            .run(&format!("diff {} {}", run("tp2"), run("tp1")))
            .assert(1, &["got worse"]);
    }
}

#[test]
fn a_dry_run_gives_the_plan_and_its_time_and_writes_nothing() {
    let place = Place::new();
    place.ok("synth --requests 3600 --rate 6 --arrivals constant --out trace.parquet");
    place
        .run("check trace.parquet --dry-run --replicas 4")
        .assert(0, &["900 requests", "6 runs take at least"]);
    let words = [
        "one of 6 parts, each with a peak",
        "a typical stretch",
        "left out",
        "nothing takes over 4",
    ];
    place
        .run("check trace.parquet --dry-run --budget 4m --out check")
        .assert(0, &words);
    place
        .run("check trace.parquet --dry-run --budget 4s")
        .assert(2, &["at least 20s"]);
    assert_eq!(place.list("."), ["trace.parquet"]);
}

/// A check whose sides take turns on one port.
fn on_one_port(place: &Place, requests: u32, candidate: &str) -> (String, String) {
    place.small_trace(requests, "");
    let address = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string();
    let sim = format!("{} sim --listen {address}", env!("CARGO_BIN_EXE_tailgate"));
    let check = format!(
        "check trace.parquet --concurrency 8 --out check --baseline http://{address} --candidate http://{address} \
         --baseline-start 'echo old >>events; {sim} --step 1ms' --baseline-stop 'echo stop >>events' \
         --candidate-start 'echo new >>events; {sim} {candidate} &'"
    );
    (check, address)
}

#[test]
fn two_builds_take_turns_on_one_port_with_a_start_for_each_pair() {
    let place = Place::new();
    let (check, address) = on_one_port(&place, 24, "--step 1ms --slots 2");
    let ran = place.run(&format!("{check} {ANY_LAG} --json -"));
    ran.assert(1, &["got worse"]);
    let report = ran.json();
    assert_eq!(place.read("events"), "old\nstop\nnew\nold\nstop\nnew\n");
    assert_eq!(report["runs"].as_array().unwrap().len(), 6);
    assert!(
        report["caveats"]
            .to_string()
            .contains("running requests 128 → 2")
    );
    assert!(TcpStream::connect(address).is_err());
    assert!(!place.read("check/.settings.json").contains("echo"));
}

#[test]
fn a_server_that_a_check_started_is_stopped_however_the_check_ends() {
    for signal in ["INT", "KILL"] {
        let place = Place::new();
        let (check, address) = on_one_port(&place, 20_000, "");
        let mut check = place.spawn("", &check);
        check.wait_for("baseline: ready");
        check.signal(signal);
        check.finish();
        wait_until("the server has gone", || {
            TcpStream::connect(&address).is_err()
        });
        assert_eq!(place.read("events"), "old\nstop\n");
    }
}

#[test]
fn a_start_that_fails_or_finds_its_port_taken_is_named() {
    let place = Place::new();
    place.small_trace(20, "");
    let sim = place.sim("");
    let check = |url: &str| {
        place.run(&format!(
            "check trace.parquet --out check --force --baseline {url} --candidate {url} \
             --baseline-start 'exit 7' --candidate-start 'exit 8'"
        ))
    };
    check(&sim.url).assert(3, &["a server already answers"]);
    let closed = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    check(&format!("http://{closed}")).assert(3, &["--baseline-start failed", "7", "baseline.log"]);
}

#[test]
fn a_server_that_left_its_process_group_is_stopped_too() {
    let place = Place::new();
    let (check, address) = on_one_port(&place, 20_000, "");
    let mut check = place.spawn("", &check.replace("echo old >>events; ", "setsid "));
    check.wait_for("baseline: ready");
    check.signal("KILL");
    check.finish();
    wait_until("the server has gone", || {
        TcpStream::connect(&address).is_err()
    });
}

#[test]
fn a_kept_result_is_not_handed_back_for_another_model() {
    let place = Place::new();
    let (check, _) = on_one_port(&place, 8, "--step 1ms $(cat flags)");
    let resume = |flags: &str| {
        place.write("flags", flags);
        place.run(&format!("{check} --repeats 1 --resume"))
    };
    resume("");
    resume("--model another").assert(2, &["candidate-1.parquet ran on", "another"]);
    resume("--prefill-per-token 5ms").assert(2, &["candidate-1.parquet ran on", "one that takes"]);
}

#[test]
fn a_candidate_that_hangs_fails_within_its_budget() {
    let place = Place::new();
    place.small_trace(100, "");
    let hanging = Fake::start(|call| {
        if call.number == 0 {
            call.as_usual();
        }
    });
    let sides = format!(
        "--baseline {} --candidate {}",
        Fake::plain().url,
        hanging.url
    );
    place
        .run(&format!(
            "check trace.parquet {sides} --budget 20s --out c {ANY_LAG}"
        ))
        .assert(1, &["candidate: the server hung"]);
}

/// Describes one simulated server for each name, all on one port.
fn write_servers(place: &Place, servers: &[(&str, &str)]) -> String {
    let address = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string();
    let sim = format!("{} sim --listen {address}", env!("CARGO_BIN_EXE_tailgate"));
    let mut config = String::new();
    for (name, flags) in servers {
        config += &format!(
            "[server.{name}]\nurl = 'http://{address}'\nmodel = 'served'\napi_key_env = 'KEY'\n\
             labels = {{ release = '{name}' }}\nstop = 'echo stop >>events'\n\
             start = 'echo {name} >>events; {sim} --model served --api-key secret {flags}'\n"
        );
    }
    place.write("servers.toml", config);
    address
}

#[test]
fn a_server_that_the_config_describes_is_started_asked_and_stopped_by_replay_and_check() {
    let place = Place::new();
    place.small_trace(24, "");
    let address = write_servers(&place, &[("old", "--step 1ms"), ("new", "--step 10ms")]);
    let run = |line: &str| {
        let line = format!("{line} --config servers.toml --concurrency 8 {ANY_LAG}");
        place.run_with("export KEY=secret;", &line)
    };
    run("replay trace.parquet --target old --label gpu=L4 --out run.parquet").assert(0, &[]);
    assert_eq!(place.read("events"), "old\nstop\n");
    let summary = place.summary("run.parquet");
    assert_eq!(summary["total"]["ok"], 24);
    let labels = &summary["manifest"]["replay"]["labels"];
    assert_eq!(labels, &serde_json::json!({"release": "old", "gpu": "L4"}));

    run("check trace.parquet --baseline old --candidate new --repeats 1 --out check")
        .assert(1, &["got worse", "release=new", "release=old"]);
    assert_eq!(place.read("events"), "old\nstop\nold\nstop\nnew\nstop\n");
    assert!(TcpStream::connect(address).is_err());
}

#[test]
fn a_flag_replaces_one_command_of_a_described_server_and_keeps_the_others() {
    let place = Place::new();
    place.small_trace(4, "");
    write_servers(&place, &[("old", ""), ("new", "")]);
    let check = |flags: &str| {
        let sides = "--config servers.toml --baseline old --candidate new";
        place.run_with(
            "export KEY=secret;",
            &format!("check trace.parquet {sides} --out c --force {flags}"),
        )
    };
    check("--baseline-start 'exit 7'").assert(3, &["--baseline-start failed"]);
    assert_eq!(place.read("events"), "stop\n");
    place.write("events", "");
    check("--baseline-ready false --ready-timeout 1s --baseline-stop 'echo halt >>events'")
        .assert(3, &["not ready"]);
    assert_eq!(place.read("events"), "old\nhalt\n");
}

#[test]
#[cfg(target_os = "linux")]
fn a_replay_warns_of_a_server_that_outlives_its_stop() {
    let place = Place::new();
    place.small_trace(4, "");
    let address = write_servers(&place, &[]);
    // Like a container, this server is in no process group of ours and has no mark.
    let start = format!(
        "env -u TAILGATE_STARTED setsid {} sim --listen {address} & echo $! >pid",
        env!("CARGO_BIN_EXE_tailgate")
    );
    let config = format!("[server.old]\nurl = 'http://{address}'\nstart = '{start}'\n");
    place.write("servers.toml", config);
    let ran = place.run(&format!(
        "replay trace.parquet --target old --config servers.toml --concurrency 4 \
         --out run.parquet {ANY_LAG}"
    ));
    let kill = format!("kill {}", place.read("pid"));
    std::process::Command::new("sh")
        .args(["-c", &kill])
        .status()
        .unwrap();
    ran.assert(0, &["still answers, though it was stopped"]);
}

#[test]
fn a_server_is_not_compared_with_itself_because_it_has_a_start_command() {
    let place = Place::new();
    place.small_trace(4, "");
    let address = write_servers(&place, &[("old", "")]);
    let one_start =
        format!("--baseline http://{address} --candidate http://{address} --baseline-start true");
    for sides in [
        "--config servers.toml --baseline old --candidate old",
        &one_start,
    ] {
        place
            .run_with(
                "export KEY=secret;",
                &format!("check trace.parquet {sides} --out c"),
            )
            .assert(2, &["compared with itself"]);
    }
    assert!(!place.path("events").exists());
}

#[test]
fn a_url_in_the_wrong_place_of_the_config_is_not_repeated() {
    let place = Place::new();
    place.write(
        "servers.toml",
        "[server]\nold = 'http://me:zebra@example.com'\n",
    );
    let ran = place.run("replay --config servers.toml --target old");
    ran.assert(
        2,
        &["servers.toml", "line 2", "expected a [server.NAME] table"],
    );
    assert!(!ran.err.contains("zebra"));
}

#[test]
fn a_flag_that_would_be_ignored_is_refused() {
    let place = Place::new();
    place.small_trace(4, "");
    let target = "--target http://127.0.0.1:1";
    let stored = "--baseline run.parquet --candidate http://127.0.0.1:1 --out c";
    let cases = [
        (
            format!("replay trace.parquet {target} --concurrency 2"),
            "--max-queue-growth 9s",
        ),
        (
            format!("replay trace.parquet {target} --asap"),
            "--max-queue-growth 9s",
        ),
        (
            format!("replay trace.parquet {target} --no-metrics"),
            "--metrics-every 2s",
        ),
        (
            format!("sweep {target} --slo 'e2e:p50<1s' --out s --over concurrency"),
            "--max-queue-growth 9s",
        ),
        (format!("check trace.parquet {stored}"), "--allow-overload"),
        (
            format!("check trace.parquet {stored}"),
            "--baseline-model m",
        ),
        (
            format!("check trace.parquet {stored}"),
            "--ready-timeout 1s",
        ),
        (
            format!("check trace.parquet {stored}"),
            "--candidate-stop true",
        ),
        (
            "convert trace.parquet --out copy.parquet".into(),
            "--peak-by requests",
        ),
    ];
    for (line, flag) in cases {
        let name = flag.split(' ').next().unwrap();
        place.run(&format!("{line} {flag}")).assert(2, &[name]);
    }
    assert_eq!(place.list("."), ["trace.parquet"]);
}

#[test]
fn a_misspelt_server_or_key_of_the_config_is_named_and_nothing_starts() {
    let place = Place::new();
    place.small_trace(4, "");
    write_servers(&place, &[("staging", "")]);
    let replay = |name: &str| {
        place.run(&format!(
            "replay trace.parquet --config servers.toml --target {name}"
        ))
    };
    replay("stagin").assert(2, &["stagin", "staging"]);
    replay("staging").assert(2, &["api_key_env", "not set"]);
    place.write(
        "servers.toml",
        place.read("servers.toml").replace("labels", "lables"),
    );
    replay("staging").assert(2, &["servers.toml", "lables"]);
    assert!(!place.path("events").exists());
}
