use serde_json::{Value, json};

use super::grammar::MadeUpGrammar;
use super::read::Options;
use super::{translate, write};
use crate::trace::{Api, FieldId, GrammarKind, RequestOption};
use crate::wire::json::Json;

/// The options of a body as a row has them, and what was lost.
fn read(body: &Value) -> (Vec<String>, Vec<RequestOption>) {
    let text = body.to_string();
    let json = Json::parse(text.as_bytes()).unwrap();
    let options = Options::of(&json);
    (
        options.parameters.iter().map(ToString::to_string).collect(),
        options.lost,
    )
}

/// The body that a replay makes of these options, and whether one had no twin.
fn reissued(body: &Value, from: Api, to: Api) -> (Value, bool) {
    let stored: Vec<_> = read(body)
        .0
        .iter()
        .map(|text| text.parse().unwrap())
        .collect();
    let translated = translate::parameters(&stored, from, to);
    let mut sent = json!({});
    write::parameters(&mut sent, &translated.parameters, to, 7 << 34);
    (sent, translated.lacks_twin)
}

#[test]
fn numbers_flags_and_listed_words_go_back_as_they_came() {
    let bodies = [
        (
            Api::Chat,
            json!({
                "temperature": 0.7, "top_k": 20, "frequency_penalty": -0.5, "logprobs": true, "top_logprobs": 10,
                "priority": -3, "reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": false},
                "speculative.n_max": 4, "reasoning": {"effort": "low"},
            }),
        ),
        (
            Api::Completions,
            json!({"logprobs": 5, "prompt_logprobs": 1, "repeat_penalty": 1.1}),
        ),
        (
            Api::Messages,
            json!({"thinking": {"type": "enabled", "budget_tokens": 2000}, "output_config": {"effort": "max"}}),
        ),
        (
            Api::Responses,
            json!({"include": ["message.output_text.logprobs"], "text": {"verbosity": "low"}}),
        ),
        (
            Api::OllamaChat,
            json!({"options": {"top_k": 5, "num_ctx": 8192}, "think": true}),
        ),
        (
            Api::SglangGenerate,
            json!({"sampling_params": {"min_p": 0.1}, "return_logprob": true}),
        ),
    ];
    for (api, body) in bodies {
        assert_eq!(reissued(&body, api, api), (body, false));
    }
}

#[test]
fn texts_token_ids_and_seeds_leave_only_their_number_and_length() {
    let body = json!({
        "stop": ["\nUser:", "é"], "bad_words": ["secret"], "logit_bias": {"31337": -100, "4242": 5},
        "stop_token_ids": [128_009], "seed": 123_456,
    });
    let mut stored = read(&body).0;
    stored.sort();
    assert_eq!(
        stored,
        [
            "bad_words=6",
            "logit_bias=2",
            "seed=true",
            "stop=1",
            "stop=6",
            "stop_token_ids=1"
        ]
    );
    let sent = reissued(&body, Api::Chat, Api::Chat).0;
    let stops: Vec<&str> = sent["stop"]
        .as_array()
        .unwrap()
        .iter()
        .map(|stop| stop.as_str().unwrap())
        .collect();
    assert_eq!([stops[0].chars().count(), stops[1].chars().count()], [6, 1]);
    assert!(
        !stops.concat().contains(|c: char| c.is_alphanumeric()
            || c.is_whitespace()
            || c.is_ascii_punctuation())
    );
    assert_eq!(sent["logit_bias"].as_object().unwrap().len(), 2);
    assert_eq!(sent["seed"], 7);
}

#[test]
fn what_is_on_no_list_is_a_loss_without_a_name() {
    for body in [
        json!({"acme_turbo": 3}),
        json!({"acme_turbo": false}),
        json!({"chat_template_kwargs": {"persona": "pirate"}}),
        json!({"options": {"acme_turbo": 3}}),
        json!({"reasoning_effort": "a secret"}),
        json!({"temperature": [1]}),
        json!({"stop": [7]}),
    ] {
        assert_eq!(
            read(&body),
            (vec![], vec![RequestOption::Unlisted]),
            "{body}"
        );
    }
    let harmless = json!({"acme_turbo": null, "user": "ada", "metadata": {"a": 1}, "use_beam_search": false, "stop": []});
    assert_eq!(read(&harmless), (vec![], vec![]));
    assert_eq!(
        read(&json!({"use_beam_search": true})).1,
        [RequestOption::BeamSearch]
    );
}

#[test]
fn an_option_takes_the_name_of_its_twin_in_another_api() {
    use Api::*;
    let logprobs = json!({"logprobs": true, "top_logprobs": 3});
    let cases = [
        (Chat, logprobs.clone(), Completions, json!({"logprobs": 3})),
        (Completions, json!({"logprobs": 3}), Chat, logprobs.clone()),
        (
            Chat,
            json!({"parallel_tool_calls": false}),
            Messages,
            json!({"tool_choice": {"disable_parallel_tool_use": true}}),
        ),
        (
            Chat,
            json!({"enable_thinking": true}),
            Messages,
            json!({"thinking": {"type": "adaptive"}}),
        ),
        (
            Chat,
            json!({"thinking_token_budget": 2000}),
            Messages,
            json!({"thinking": {"type": "enabled", "budget_tokens": 2000}}),
        ),
        (
            Responses,
            json!({"reasoning": {"summary": "auto"}}),
            Chat,
            json!({}),
        ),
        (
            Chat,
            logprobs,
            Responses,
            json!({"include": ["message.output_text.logprobs"], "top_logprobs": 3}),
        ),
        (
            Responses,
            json!({"reasoning": {"effort": "low"}}),
            Chat,
            json!({"reasoning_effort": "low"}),
        ),
        (
            Messages,
            json!({"thinking": {"type": "disabled"}}),
            Chat,
            json!({"chat_template_kwargs": {"enable_thinking": false}}),
        ),
        (
            Chat,
            json!({"repetition_penalty": 1.1}),
            OllamaChat,
            json!({"options": {"repeat_penalty": 1.1}}),
        ),
        (
            Chat,
            json!({"frequency_penalty": 0, "logprobs": false}),
            Messages,
            json!({}),
        ),
    ];
    for (from, body, to, expected) in cases {
        assert_eq!(reissued(&body, from, to), (expected, false));
    }
    assert!(reissued(&json!({"stop": "x"}), Chat, Messages).0["stop_sequences"].is_array());
    assert_eq!(
        reissued(&json!({"frequency_penalty": 1}), Chat, Messages),
        (json!({}), true)
    );
}

#[test]
fn a_made_up_grammar_reads_back_with_its_field_kind_and_size_and_follows_its_seed() {
    use GrammarKind::*;
    let forms = [
        ("response_format", Schema),
        ("text.format", Schema),
        ("output_config.format", Schema),
        ("format", Schema),
        ("guided_json", Schema),
        ("structured_outputs.regex", Regex),
        ("guided_choice", Choice),
        ("grammar", Ebnf),
    ];
    for ((name, kind), bytes) in forms
        .into_iter()
        .flat_map(|form| [(form, 600), (form, 20_000)])
    {
        let field = FieldId::known(name);
        let written = |seed| {
            let mut body = json!({});
            MadeUpGrammar {
                kind,
                field,
                bytes,
                seed,
                is_strict: false,
                choices: 10,
            }
            .write(&mut body, Api::Chat);
            body.to_string()
        };
        let body = written(1);
        assert!(body == written(1) && body != written(2), "{name}");
        let json = crate::wire::json::Json::parse(body.as_bytes()).unwrap();
        let read = Options::of(&json).grammar.unwrap();
        assert_eq!((read.kind, read.field), (kind, field));
        assert!(
            read.text.len().abs_diff(bytes as usize) <= 10,
            "{name}: {} for {bytes}",
            read.text.len()
        );
        if kind == Regex {
            assert!(
                !regex::Regex::new(&read.text)
                    .unwrap()
                    .is_match("Any words, and more.")
            );
        }
    }
}

#[test]
fn a_default_that_a_client_spells_out_is_no_loss() {
    assert_eq!(read(&json!({"id_slot": -1, "beam_width": 1})).1, []);
    assert_eq!(read(&json!({"id_slot": 0, "beam_width": 2})).1.len(), 2);
}
