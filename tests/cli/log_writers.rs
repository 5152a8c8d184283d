//! Files that the real programs wrote while a mock server answered them. Its request n had
//! 1000 n + 7 tokens in and 40 + n out, unless a test of compaction asked for more.

use serde_json::{Value, json};

use crate::support::{Place, column, repository};

fn rows(name: &str) -> Vec<Value> {
    let path = repository("fixtures/written").join(name);
    let rows = Place::new().rows(&format!("'{}'", path.display()));
    assert!(!format!("{rows:?}").contains("Zq7"));
    rows
}

fn served(rows: &[Value]) -> Value {
    let ok = rows.iter().filter(|row| row["outcome"] == "ok");
    ok.map(|row| json!([row["input_tokens"], row["output_tokens"]]))
        .collect()
}

#[test]
fn opencode_before_and_after_it_took_reasoning_out_of_the_output() {
    let rows_now = rows("opencode");
    assert_eq!(
        served(&rows_now),
        json!([[2007, 42], [4007, 44], [5007, 45], [99_000, 46], [7007, 47]])
    );
    assert_eq!(rows_now.last().unwrap()["status"], 400);
    // The reply took 0.7 s, and its tool 3 s more.
    assert!(rows_now[0]["e2e_us"].as_u64().unwrap() < 2_500_000);
    assert_eq!(served(&rows("opencode-1.1.json"))[0], json!([3007, 43]));
}

#[test]
fn clines_tasks_and_sessions() {
    let task = rows("cline-2");
    assert_eq!(served(&task), json!([[1007, 41], [5007, 45]]));
    assert_eq!(column(&task, "outcome"), json!(["ok", "http_error", "ok"]));
    let session = rows("cline-3");
    assert_eq!(
        column(&session, "input_tokens"),
        json!([1007, 3007, 4007, 5007, 6007])
    );
    // This release saves its output less the reasoning, and no count of that.
    assert!(session[0]["losses"].to_string().contains("doubtful_counts"));
}

#[test]
fn qwen_codes_sub_agent_is_in_two_files_and_counts_once() {
    let expected = json!([
        [1007, 41],
        [3007, 43],
        [4007, 44],
        [185_000, 45],
        [6007, 46]
    ]);
    assert_eq!(served(&rows("qwen-code")), expected);
}

#[test]
fn claude_codes_retries_advisor_and_compaction() {
    let rows = rows("claude-code");
    assert_eq!(column(&rows[..3], "status"), json!([529, 529, null]));
    let expected = json!([
        [3100, 43],
        [3100, 43],
        [4100, 44],
        [190_100, 45],
        [6100, 46],
        [7100, 47],
        [8100, 48]
    ]);
    assert_eq!(served(&rows), expected);
}

#[test]
fn openinferences_spans_read_the_same_in_each_form() {
    for name in [
        "otlp.json",
        "console.json",
        "phoenix.csv",
        "phoenix-api.json",
    ] {
        let rows = rows(&format!("openinference/{name}"));
        let outcomes = json!(["ok", "ok", "ok", "http_error", "cancelled", "ok"]);
        assert_eq!(column(&rows, "outcome"), outcomes, "{name}");
        let served = served(&rows);
        assert_eq!(
            json!([served[0], served[1], served[3]]),
            json!([[1007, 41], [2007, 42], [6007, 0]]),
            "{name}"
        );
        assert_eq!(
            (&rows[1]["cached_tokens"], &rows[3]["status"]),
            (&json!(512), &json!(500)),
            "{name}"
        );
        assert_eq!(rows[1]["ttft_us"].as_u64().unwrap() / 100_000, 3, "{name}");
        assert_eq!(
            rows[2]["parts"],
            json!(["tools", "system", "user", "assistant", "tool"]),
            "{name}"
        );
    }
}
