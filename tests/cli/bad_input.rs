use crate::mock::refusing;
use crate::support::Place;

#[test]
#[expect(clippy::too_many_lines, reason = "it is one table of cases")]
fn bad_input_exits_2_with_its_remedy_and_touches_nothing() {
    let (place, (url, _port)) = (Place::new(), refusing());
    let files = [
        ("in.csv", "time_s,isl,osl\n0,10,1\n"),
        ("taken", "precious"),
        ("empty", ""),
        ("cut.parquet", "PAR1 and no more"),
        (
            "bad.toml",
            "slos = []\n[[class]]\nname = 'a'\nmodle = 'x'\n",
        ),
    ];
    files
        .iter()
        .for_each(|(name, content)| place.write(name, content));
    let replay = format!("replay in.csv --target {url} --out new");
    let mut cases = vec![
        ("report missing.parquet".to_string(), "missing.parquet"),
        ("report cut.parquet".into(), "damaged"),
        ("report empty".into(), "no requests"),
        ("report taken".into(), "no trace"),
        ("report in.csv --json taken".into(), "--force"),
        ("report in.csv --json in.csv --force".into(), "another name"),
        (
            "report in.csv --config bad.toml".into(),
            "line 4: unknown key `modle`; did you mean `model`",
        ),
        (
            "report in.csv --slo 'ttfp:p95<1s'".into(),
            "did you mean `ttft`",
        ),
        ("diff in.csv".into(), "CANDIDATE"),
        ("diff in.csv in.csv --tolerance 10".into(), "10%"),
        ("convert in.csv --out taken".into(), "--force"),
        ("convert in.csv --out new --since 1h".into(), "--since"),
        ("demo --out .".into(), "not empty"),
        (
            "replay in.csv --target localhost:8000 --out new".into(),
            "http://",
        ),
        (
            format!("replay in.csv --target {url} --out taken"),
            "already exists",
        ),
        (
            format!("{replay} --rate 1 --concurrency 1"),
            "cannot be used with",
        ),
        (format!("{replay} --extra-body 7"), "JSON object"),
        (
            format!("{replay} --concurrency 8 --max-in-flight 2"),
            "--max-in-flight",
        ),
        (
            format!(
                "check in.csv --baseline {url} --candidate {url}/b --out . --force --concurrency \
                 8 --duration 2s"
            ),
            "--limit",
        ),
        (format!("{replay} --arrivals poisson"), "Give --rate"),
        (format!("{replay} --input-tokens 5"), "cannot be used with"),
        (format!("{replay} --prompts empty"), "no prompts"),
        (
            format!("{replay} --shard 3/3 --salt s --start-at 2026-01-01T00:00:00Z"),
            "count from 0",
        ),
        (
            format!("{replay} --shard auto/3 --salt s --start-at 2026-01-01T00:00:00Z"),
            "JOB_COMPLETION_INDEX",
        ),
        (format!("{replay} --shard 0/3"), "--start-at"),
        (format!("replay in.csv --target {url}"), "--out"),
        (format!("sweep in.csv --target {url} --out new"), "--slo"),
        (
            format!("sweep in.csv --target {url} --out new --slo 'ttfb:p95<1s'"),
            "did you mean `ttft`",
        ),
        (
            format!("sweep in.csv --target {url} --out new --slo 'e2e:p95<1s' --over lode"),
            "did you mean `load`",
        ),
        (
            format!(
                "sweep in.csv --target {url} --out new --slo 'e2e:p95<1s' --over load --rate 2"
            ),
            "pace",
        ),
        (
            format!(
                "sweep --target {url} --out new --slo 'e2e:p95<1s' --over concurrency --levels 1.5"
            ),
            "whole",
        ),
        ("compare taken".into(), "not the result of a sweep"),
        ("report s3:///key".into(), "s3://BUCKET/KEY"),
        (
            format!("record --listen 0 --upstream {url} --out s3://bucket/x --retain-for 1h"),
            "lifecycle",
        ),
        (
            format!("record --listen nowhere --upstream {url} --out new"),
            "--listen",
        ),
        (
            format!("record --listen 0 --upstream {url} --out taken"),
            "writable folder",
        ),
        (
            format!("record --listen 0 --upstream {url} --out new --hash-key-file taken"),
            "openssl rand",
        ),
        (
            format!("record --listen 0 --upstream {url} --out new --tokenizer taken"),
            "tokenizer.json",
        ),
    ];
    cases.extend(
        ["0", "-1", "inf", "nan"].map(|speed| (format!("{replay} --speed {speed}"), "--speed")),
    );
    for (line, remedy) in cases {
        let ran = place.run(&line);
        assert!(ran.code == 2 && ran.err.contains(remedy), "{line}: {ran:?}");
    }
    assert_eq!(place.list(".").len(), files.len());
    assert!(
        files
            .iter()
            .all(|(name, content)| place.read(name) == *content)
    );
}

#[test]
fn an_unreachable_server_is_said_before_anything_is_written_and_a_dry_run_needs_none() {
    let (place, (url, _port)) = (Place::new(), refusing());
    place.write("in.csv", "time_s,isl,osl\n0,1000,1\n0.5,2000,2\n600,10,3\n");
    let ran = place.run(&format!("replay in.csv --target {url} --out run.parquet"));
    assert!(
        ran.code == 3
            && ran.err.contains(&format!("cannot reach {url}"))
            && place.list(".").len() == 1,
        "{ran:?}"
    );
    let plan = place.ok("replay in.csv --dry-run --speed 2");
    assert!(
        ["5m 00s", "peak rate 2/s", "3,010 tokens in, 6 out"]
            .iter()
            .all(|figure| plan.contains(figure)),
        "{plan}"
    );
}
