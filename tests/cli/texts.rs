use std::collections::HashSet;
use std::sync::mpsc::Receiver;

use serde_json::{Value, json};

use crate::mock::*;
use crate::support::{ANY_LAG, Place};

/// Streams a word, and gives `answer` to whatever is not streamed.
fn answering(answer: &'static str) -> (String, Receiver<Message>) {
    Upstream::serving(
        move |request, peer| match request.json()["stream"].as_bool() {
            Some(true) => peer.send_stream(&[TOKEN, DONE]),
            Some(false) => {
                let body =
                    json!({"choices": [{"message": {"content": answer}, "finish_reason": "stop"}]});
                peer.send(reply(200, &body.to_string()));
            }
            None => drop(peer.send(reply(200, r#"{"data": [{"id": "m"}]}"#))),
        },
    )
}

fn of_class(requests: &Receiver<Message>, class: &str) -> Vec<Value> {
    requests
        .try_iter()
        .filter(|request| request.header("x-tailgate-class") == Some(class))
        .map(|request| request.json())
        .collect()
}

#[test]
fn own_prompts_are_sent_in_turn_never_twice_alike_and_never_stored() {
    let (place, (url, requests)) = (Place::new(), answering(""));
    let conversation = json!([{"role": "system", "content": "Be zebra"}, {"role": "user", "content": "zebra two"}, {"role": "assistant", "content": "no"}]);
    place.write_rows(
        "prompts.jsonl",
        [
            json!({"prompt": "zebra one", "output_tokens": 5}),
            json!({"messages": conversation}),
        ],
    );
    let mut openings = HashSet::new();
    for _ in 0..2 {
        let ran = place.run(&format!(
            "replay --target {url} --prompts prompts.jsonl --requests 4 --concurrency 1 --out \
             run.parquet --force --json report.json --html report.html"
        ));
        let sent = of_class(&requests, "synthetic");
        assert_eq!(sent.len(), 4, "{ran:?}");
        for (body, (text, cap, messages)) in sent.iter().zip(
            [("zebra one", 5, 1), ("Be zebra", 64, 2)]
                .into_iter()
                .cycle(),
        ) {
            let (opening, rest) = body["messages"][0]["content"]
                .as_str()
                .unwrap()
                .split_once('\n')
                .unwrap();
            assert_eq!(
                (
                    rest,
                    &body["max_tokens"],
                    body["messages"].as_array().unwrap().len()
                ),
                (text, &json!(cap), messages)
            );
            openings.insert(opening.to_string());
        }
        let run = [
            String::from_utf8_lossy(&std::fs::read(place.path("run.parquet")).unwrap()).into(),
            json!(place.rows("run.parquet")).to_string(),
        ];
        let kept = [
            ran.out,
            ran.err,
            place.read("report.json"),
            place.read("report.html"),
        ];
        assert!(kept.iter().chain(&run).all(|text| !text.contains("zebra")));
    }
    assert_eq!(openings.len(), 4);
}

#[test]
fn a_candidate_that_answers_worse_fails_the_check() {
    let place = Place::new();
    let ((good, asked), (bad, _)) = (
        answering(r#"{"city": "Paris"}"#),
        answering("Paris, I think"),
    );
    place.write(
        "questions.csv",
        "prompt,contains,regex,json\nzebra?,paris,,\nzebra?,,^\\{,\nzebra?,,,true\nzebra?,rome,,\n",
    );
    place.ok("synth --requests 5 --rate 50 --output-tokens 1 --out trace.parquet");
    let check = |candidate: &str, flags: &str| {
        let line = format!(
            "check trace.parquet --baseline {good} --candidate {candidate} --candidate-header \
             'x-side: new' --repeats 1 --quality questions.csv"
        );
        let ran = place.run(&format!(
            "{line} --out out --force --json - {ANY_LAG} {flags}"
        ));
        assert!(!ran.out.contains("zebra") && !ran.err.contains("zebra"));
        (ran.code, serde_json::from_str::<Value>(&ran.out).unwrap())
    };
    let (code, report) = check(&bad, "");
    let quality = &report["quality"];
    assert_eq!(
        (&quality["baseline_rate"], &quality["candidate_rate"]),
        (&json!(0.75), &json!(0.25))
    );
    assert_eq!(
        (&quality["status"], &quality["lost"]),
        (&json!("regressed"), &json!(["line 3", "line 4"]))
    );
    assert_eq!(code, 1, "{report}");
    assert!(
        place
            .read("out/junit.xml")
            .contains("name=\"quality\"><failure")
    );
    let question = &of_class(&asked, "tailgate-quality")[0];
    assert_eq!(
        (&question["temperature"], &question["ignore_eos"]),
        (&json!(0), &Value::Null)
    );
    assert_eq!(
        check(&bad, "--quality-tolerance 50%").1["quality"]["status"],
        "unchanged"
    );
    assert_eq!(check(&good, "").1["quality"]["status"], "unchanged");
}
