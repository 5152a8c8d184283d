use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::mock::*;
use crate::support::{Place, repository};

const MARKER: &str = "Zq7Marker";
const TOKEN_ID: u64 = 738_291_046_517;

#[test]
fn a_marker_in_every_private_place_reaches_no_file_and_no_log() {
    let m = MARKER;
    let (url, _) = Upstream::serving(|request, peer| {
        let answer = json!({"id": MARKER, "model": MARKER, "choices": [{"delta": {"content": MARKER, "reasoning": MARKER, "tool_calls": [{"function": {"name": MARKER}}]}}]});
        match request.header("x-want") {
            Some("error") => drop(peer.send(reply(
                400,
                &json!({"error": {"message": MARKER, "code": MARKER}}).to_string(),
            ))),
            Some("garbage") => drop(peer.send(format!("{MARKER}\r\n\r\n"))),
            _ => peer.send_stream(&[&format!(
                "data: {answer}\n\ndata: {MARKER}\n\ndata: {{\"error\":\"{MARKER}\"}}\n\n"
            )]),
        }
    });
    let content = json!([{"type": "text", "text": m}, {"type": "image_url", "image_url": {"url": format!("https://{m}/a")}}, {"type": m, "text": m}]);
    let messages = json!([{"role": m, "name": m, "content": content, "tool_calls": [{"id": m, "function": {"name": m, "arguments": m}}]}]);
    let mut body = json!({"model": format!("/home/{m}/x.gguf"), "messages": messages, "tools": [{"function": {"name": m}}], "tool_choice": m, "response_format": {"type": m}});
    let fields = "prompt input inputs text text_input system instructions suffix query documents \
                  stop user metadata cache_salt extra_key prompt_cache_key safety_identifier \
                  session_id reasoning_effort previous_response_id grammar max_tokens n stream";
    fields
        .split_whitespace()
        .for_each(|field| body[field] = m.into());
    let of_options =
        "stop_sequences bad_words regex ebnf guided_regex guided_grammar temperature seed language";
    of_options
        .split(' ')
        .for_each(|field| body[field] = m.into());
    body[m] = m.into();
    body["json_schema"] = json!({"properties": {m: {"description": m}}});
    body["guided_choice"] = json!([m]);
    body["chat_template_kwargs"] = json!({m: m});
    body["logit_bias"] = json!({TOKEN_ID.to_string(): 5, m: 1});
    body["stop_token_ids"] = json!([TOKEN_ID]);
    body["allowed_token_ids"] = json!([TOKEN_ID]);
    body["sampling_seed"] = TOKEN_ID.into();
    let paths = "/v1/chat/completions /v1/completions /v1/embeddings /v1/rerank /v1/responses \
                 /v1/messages /api/chat /api/generate /api/embed /generate /v1/files";

    let place = Place::new();
    let recorder = place.recorder(&url, "--log-level trace --inject-usage");
    for (path, want) in paths
        .split(' ')
        .flat_map(|path| ["reply", "error", "garbage"].map(|want| (path, want)))
    {
        let headers = format!(
            "authorization: Bearer {m}\r\ncookie: {m}\r\nuser-agent: {m}\r\nx-tailgate-class: a \
             {m}\r\nx-want: {want}\r\n"
        );
        for body in [body.to_string(), format!("{{\"{m}")] {
            recorder
                .connect()
                .exchange(post(&format!("/{m}{path}?key={m}"), &headers, body));
        }
    }
    recorder.connect().exchange(format!("{m} {m}\r\n\r\n"));
    let field = |name| {
        format!(
            "--{m}\r\nContent-Disposition: form-data; name=\"{name}\"; filename=\"{m}\"\r\n\r\n{m}\r\n"
        )
    };
    let form = ["file", "prompt", "language", m].map(field).concat() + &format!("--{m}--\r\n");
    recorder
        .connect()
        .exchange(post("/v1/audio/transcriptions", "", form));
    recorder.wait_for_metric("rows_written_total 31");
    let (journal, metrics) = (
        place.read(&format!("trace/{}", place.list("trace")[0])),
        recorder.ask_admin("GET /metrics").1,
    );
    let log = recorder.stop();
    // Parquet is compressed, so its rows and manifest are searched in their decoded forms.
    let decoded = [
        place.ok("convert trace --format jsonl --out -"),
        place.ok("report trace --json -"),
    ];
    for text in [journal, metrics, log, place.list("trace").concat()]
        .iter()
        .chain(&decoded)
    {
        assert!(
            !text.is_empty() && !text.to_lowercase().contains(&m.to_lowercase()),
            "{text}"
        );
        assert!(!text.contains(&TOKEN_ID.to_string()), "{text}");
    }
}

#[test]
fn pseudonyms_hide_names_and_files_are_owner_only() {
    let place = Place::new();
    let recorder = place.recorder(&Upstream::streaming(), "--pseudonyms");
    for _ in 0..2 {
        recorder.connect().exchange(chat(
            &format!("x-tailgate-class: {MARKER}\r\n"),
            CHAT.replace("\"m\"", &format!("\"{MARKER}\"")),
        ));
    }
    recorder.wait_for_metric("rows_written_total 2");
    let mode = |name: &str| {
        std::fs::metadata(place.path(name))
            .unwrap()
            .permissions()
            .mode()
            & 0o777
    };
    let only_file = || format!("trace/{}", place.list("trace")[0]);
    assert_eq!((mode("trace"), mode(&only_file())), (0o700, 0o600));
    recorder.stop();
    assert_eq!(mode(&only_file()), 0o600);
    let rows = place.rows("trace");
    assert!(
        rows[0]["class"] == rows[1]["class"]
            && rows[0]["model"].as_str().unwrap().starts_with("model-")
            && !json!(rows).to_string().contains(MARKER)
    );
}

#[test]
fn the_privacy_page_and_the_format_page_list_exactly_the_stored_columns() {
    let place = Place::new();
    place.write("one.csv", "time_s,isl,osl\n0,1,1\n");
    let stored: BTreeSet<String> = place.rows("one.csv")[0]
        .as_object()
        .unwrap()
        .keys()
        .cloned()
        .collect();
    for page in ["docs/privacy.md", "docs/trace-format.md"] {
        let text = std::fs::read_to_string(repository(page)).unwrap();
        let section = text
            .split("\n## ")
            .find(|section| section.starts_with("Columns"))
            .unwrap();
        let first_cells = section
            .lines()
            .filter_map(|line| line.strip_prefix("| `")?.split(" | ").next());
        let listed: BTreeSet<String> = first_cells
            .flat_map(|cell| cell.split(", "))
            .map(|name| name.trim_matches('`').into())
            .collect();
        assert_eq!(listed, stored, "{page}");
    }
}

#[test]
fn a_run_and_its_messages_hold_no_key_header_or_body_value() {
    let place = Place::new();
    let sim = place.sim(&format!("--speed 100 --api-key {MARKER}"));
    place.write("one.csv", "time_s,isl,osl\n0,50,1\n");
    let line = format!(
        "replay one.csv --target {} --out run.parquet --json - --header 'x-a: {MARKER}' \
         --extra-body '{{\"user\":\"{MARKER}\"}}'",
        sim.url
    );
    let refused = place.run_with(&format!("export TAILGATE_API_KEY=wrong{MARKER};"), &line);
    let served = place.run_with(&format!("export TAILGATE_API_KEY={MARKER};"), &line);
    let bad_url = place.run(&format!(
        "replay one.csv --target http://me:{MARKER}@localhost --out other.parquet"
    ));
    assert!(
        refused.code == 3
            && refused.err.contains("TAILGATE_API_KEY")
            && served.out.contains("\"ok\": 1")
            && bad_url.code == 2
    );
    assert!(!format!("{refused:?}{served:?}{bad_url:?}").contains(MARKER));
}
