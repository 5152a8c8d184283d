use serde_json::Value;

use crate::support::Place;

fn shard_caveat(place: &Place, folder: &str) -> Option<String> {
    let ran = place.run(&format!("diff {folder} {folder} --json -"));
    let report: Value = serde_json::from_str(&ran.out).unwrap();
    let caveat = report["caveats"]
        .as_array()
        .unwrap()
        .iter()
        .find(|caveat| caveat["kind"] == "shards")?;
    assert_eq!(ran.code, 3);
    Some(caveat["message"].as_str().unwrap().into())
}

#[test]
fn a_folder_of_shards_is_one_run_unless_one_is_missing_doubled_or_late() {
    let place = Place::new();
    let sim = place.sim("--speed 20");
    place.ok(
        "synth --requests 60 --rate 60 --turns 2 --think-time 200ms --output-tokens 4 --out \
         trace.parquet",
    );
    let replay = format!("replay trace.parquet --target {} --salt s", sim.url);
    let start = jiff::Timestamp::from_second(jiff::Timestamp::now().as_second() + 6).unwrap();
    let shards = [0, 1, 2].map(|index| {
        place.spawn(
            &format!("export JOB_COMPLETION_INDEX={index};"),
            &format!("{replay} --shard auto/3 --start-at {start} --out run/"),
        )
    });
    shards.into_iter().for_each(|shard| drop(shard.finish()));
    place.run(&format!("{replay} --out whole.parquet"));
    let schedule = |run: &str| {
        let scheduled = |row: &Value| {
            row["arrival"]
                .as_str()
                .unwrap()
                .parse::<jiff::Timestamp>()
                .unwrap()
                .as_microsecond()
                - row["wait_us"].as_i64().unwrap()
        };
        let rows = place.rows(run);
        let mut requests: Vec<_> = rows
            .iter()
            .map(|row| {
                (
                    scheduled(row) - scheduled(&rows[0]),
                    row["id"].as_u64(),
                    row["input_tokens"].as_u64(),
                )
            })
            .collect();
        requests.sort_unstable();
        requests
    };
    assert_eq!(
        (schedule("run"), shard_caveat(&place, "run")),
        (schedule("whole.parquet"), None)
    );

    std::fs::copy(
        place.path("run/shard-0-of-3.parquet"),
        place.path("run/again.parquet"),
    )
    .unwrap();
    std::fs::remove_file(place.path("run/shard-1-of-3.parquet")).unwrap();
    assert_eq!(
        shard_caveat(&place, "run").unwrap(),
        "shard 0/3 is there twice, shard 1/3 is missing"
    );
    std::fs::remove_file(place.path("run/again.parquet")).unwrap();
    assert_eq!(
        place
            .run(&format!(
                "{replay} --shard 1/3 --start-at {start} --out run"
            ))
            .code,
        3
    );
    assert!(
        shard_caveat(&place, "run")
            .unwrap()
            .starts_with("shard 1/3 started ")
    );
}
