use serde_json::json;

use crate::support::{Place, column, repository};

#[test]
fn flags_give_exact_lengths_and_the_seed_alone_changes_the_trace() {
    let place = Place::new();
    let made = |name: &str, flags: &str| {
        place.ok(&format!(
            "synth --requests 50 --rate 10 --input-tokens 100 --output-tokens 7 --out {name} \
             {flags}"
        ));
        place.rows(name)
    };
    let rows = made("a.parquet", "");
    assert_eq!(
        (
            column(&rows, "input_tokens"),
            column(&rows, "output_tokens")
        ),
        (json!(vec![100; 50]), json!(vec![7; 50]))
    );
    assert_eq!(rows, made("same.csv", "--seed 0"));
    let other = made("b.parquet", "--seed 1");
    assert!(rows[0]["id"] != other[0]["id"] && rows[49]["arrival"] != other[49]["arrival"]);
    assert_eq!(
        made("even.parquet", "--arrivals constant")[49]["arrival"],
        "1970-01-01T00:00:04.9Z"
    );
}

#[test]
fn every_example_mixture_replays_with_exact_lengths_and_the_cache_hits_that_it_implies() {
    let place = Place::new();
    let sim = place.sim("--speed 200");
    for name in ["chat", "rag", "code", "agent"] {
        let mixture = repository(&format!("examples/mixtures/{name}.toml"));
        place.ok(&format!(
            "synth {} --requests 120 --out {name}.parquet",
            mixture.display()
        ));
        let report = place.replay(&format!("{name}.parquet"), &sim.url, "--concurrency 4");
        let (run, audit) = (&report["runs"][0], &report["runs"][0]["audit"]);
        assert_eq!(run["classes"].as_array().unwrap().len(), 2, "{name}");
        assert_eq!(
            audit["output_tokens"]["exact"], audit["output_tokens"]["requests"],
            "{name}"
        );
        assert!(
            audit["input_tokens"]["largest_difference"]
                .as_u64()
                .unwrap()
                <= 2,
            "{name}: {audit}"
        );
        let ideal = place.summary(&format!("{name}.parquet"))["ideal_prefix_reuse"]
            .as_f64()
            .unwrap();
        assert!(
            (audit["reported_cached_share"].as_f64().unwrap() - ideal).abs() < 0.2,
            "{name}: {ideal} {audit}"
        );
    }
}

#[test]
fn a_bad_mixture_is_refused_with_its_line_and_the_nearest_name() {
    let place = Place::new();
    let class = "[[class]]\nname = 'a'\noutput_tokens = 5\n";
    let cases = [
        (
            format!("{class}weight = 0\ninput_tokens = 5"),
            "line 4: every weight is zero",
        ),
        (
            format!("{class}weight = -1\ninput_tokens = 5"),
            "line 4: a weight is zero or more",
        ),
        (
            format!("{class}input_tokens = {{ min = 9, max = 2 }}"),
            "line 4: min (9) is above max (2)",
        ),
        (
            format!("{class}input_tokens = {{ meen = 9, stdev = 2 }}"),
            "line 4: unknown key `meen`; did you mean `mean`",
        ),
        (
            format!("{class}input_tokens = 5\nturn = 2"),
            "line 5: unknown key `turn`; did you mean `turns`",
        ),
        (
            format!("{class}input_tokens = 5\nthink_time = 3"),
            "line 5: expected a duration",
        ),
        (
            format!("arrivals = 'poison'\n{class}input_tokens = 5"),
            "did you mean `poisson`",
        ),
        (
            format!("{class}input_tokens = 5\n{class}input_tokens = 5"),
            "line 5: an earlier class",
        ),
        (
            format!("{class}input_tokens = 40_000_000\nturns = 9"),
            "line 1: a conversation could pass",
        ),
        (String::new(), "it has no class"),
    ];
    for (text, expected) in cases {
        place.write("mix.toml", &text);
        let ran = place.run("synth mix.toml --requests 5 --rate 1 --out new");
        assert!(
            ran.code == 2 && ran.err.contains("mix.toml: ") && ran.err.contains(expected),
            "{text}: {ran:?}"
        );
    }
    for flags in [
        "--requests 99999999999 --rate 1",
        "--requests 99 --rate 0.000001",
        "--requests 1",
        "mix.toml --turns 2",
    ] {
        assert_eq!(
            place.run(&format!("synth {flags} --out new")).code,
            2,
            "{flags}"
        );
    }
    assert_eq!(place.list("."), ["mix.toml"]);
}
