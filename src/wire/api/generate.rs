//! The `generate` routes of TGI, SGLang and Triton.

use serde_json::{Value, json};

use crate::trace::{Api, Part};
use crate::wire::json::Json;
use crate::wire::outgoing::Outgoing;
use crate::wire::reply::progress::Progress;
use crate::wire::request::Request;
use crate::wire::usage::Usage;

pub fn read_request<'a>(path: &'a str, body: &'a Json, request: &mut Request<'a>) {
    if request.api == Api::TritonGenerate {
        request.model = path
            .split_once("/v2/models/")
            .and_then(|(_, rest)| rest.split('/').next());
    } else if body["inputs"].is_null() {
        request.api = Api::SglangGenerate;
    }
    if request.api != Api::SglangGenerate {
        request.stream = path.trim_end_matches('/').ends_with("_stream");
        request.usage_expected = false;
    }
    let parameters = body["parameters"].or(&body["sampling_params"]);
    request.max_tokens = parameters["max_new_tokens"]
        .or(&parameters["max_tokens"])
        .or(&body["max_tokens"])
        .count();
    request.n = parameters["n"].or(&parameters["best_of"]).count();

    request.read_images(&body["image_data"]);
    let prompt = ["text_input", "text", "input_ids", "prompt"]
        .iter()
        .fold(&body["inputs"], |prompt, field| prompt.or(&body[field]));
    request.read_inputs(prompt, Part::Prompt);
}

pub fn read_reply(event: &Json, progress: &mut Progress) {
    if let batch @ [_, ..] = event.items() {
        return read_batch(batch, progress);
    }
    let meta = &event["meta_info"];
    let details = &event["details"];
    if meta.is_object() {
        // SGLang repeats the whole text so far in every event.
        progress.cumulative_text(event["text"].text_or_empty());
        let cached = meta["cached_tokens"].count();
        progress.usage(Usage {
            cached,
            ..Usage::of(&meta["prompt_tokens"], &meta["completion_tokens"])
        });
        match meta["finish_reason"]["type"].text() {
            None => {}
            Some("abort") => progress.fail(),
            Some(_) => progress.finish_choice(),
        }
    } else if let Some(text) = event["text_output"].text() {
        // Triton marks no end: its stream is complete when its body is.
        progress.text(text);
        progress.may_end_here();
    } else {
        progress.text(
            event["token"]["text"]
                .or(&event["generated_text"])
                .text_or_empty(),
        );
        progress.usage(Usage::of(
            &details["input_length"],
            &details["generated_tokens"],
        ));
        if !event["generated_text"].is_null() {
            progress.finish();
        }
    }
}

/// A reply to several prompts has a result, with its own counts, for each.
fn read_batch(batch: &[Json], progress: &mut Progress) {
    batch
        .iter()
        .filter(|result| result.is_object())
        .for_each(|result| read_reply(result, progress));
    let total = |field| {
        batch.iter().try_fold(0u32, |sum, result| {
            Some(sum.saturating_add(result["meta_info"][field].count()?))
        })
    };
    progress.usage(Usage {
        input: total("prompt_tokens"),
        output: total("completion_tokens"),
        cached: total("cached_tokens"),
        reasoning: None,
    });
}

pub fn write_request(mut request: Outgoing) -> Value {
    let prompt = request.take_inputs();
    let stream = request.stream;
    match request.api {
        Api::TgiGenerate => {
            json!({
                "inputs": prompt,
                "parameters": {"max_new_tokens": request.max_tokens, "details": true},
            })
        }
        Api::SglangGenerate => {
            let mut parameters = json!({"max_new_tokens": request.max_tokens, "n": request.n});
            request.force_length(&mut parameters);
            json!({"text": prompt, "stream": stream, "sampling_params": parameters})
        }
        _ => {
            let mut parameters = json!({"max_tokens": request.max_tokens, "stream": stream});
            request.force_length(&mut parameters);
            json!({"text_input": prompt, "exclude_input_in_output": true, "parameters": parameters})
        }
    }
}
