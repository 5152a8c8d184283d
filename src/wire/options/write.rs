//! Writes options into a body. What was text or token ids gets stand-ins that never fire.

use serde_json::{Map, Value, json};

use super::read::{LOGPROBS_OF_RESPONSES, LONGEST_TEXT, MOST_ITEMS};
use crate::seed;
use crate::trace::request_fields::Treatment;
use crate::trace::{Api, FieldId, Parameter, ParameterValue};

/// In the usual vocabularies, the tokens from this one on are single bytes that text hardly has.
const FIRST_RARE_TOKEN: usize = 177;
/// From this token on they are ordinary pieces of words.
const FIRST_WORD_TOKEN: usize = 1000;

/// The object in which an API takes its options, if that is not the body itself.
fn container(api: Api) -> Option<&'static str> {
    match api {
        Api::OllamaChat | Api::OllamaGenerate | Api::OllamaEmbed => Some("options"),
        Api::TgiGenerate | Api::TritonGenerate => Some("parameters"),
        Api::SglangGenerate => Some("sampling_params"),
        _ => None,
    }
}

/// The place of a field in a body. It is made if it is not there.
pub fn place_of(body: &mut Value, field: FieldId, api: Api) -> &mut Value {
    let mut place = body;
    if let Some(container) = container(api)
        && !field.is_outermost
    {
        place = &mut place[container];
    }
    // llama.cpp has fields with a dot in their names, such as `speculative.n_max`.
    let outer = field.name.split('.').next().and_then(FieldId::named);
    if outer.is_none() {
        return &mut place[field.name];
    }
    for name in field.name.split('.') {
        if !place.is_object() {
            *place = json!({});
        }
        place = &mut place[name];
    }
    place
}

/// A text that no model writes. It is as long as the recorded one, since a server holds that much
/// of a stream back.
fn unwritten_text(field: FieldId, index: usize, length: usize) -> String {
    let draw = |position: usize| seed::mix(index as u64, position as u64) as usize;
    if field.name == "bad_words" {
        let letters = b"bcdfgjkqvwxz";
        return (0..length)
            .map(|position| char::from(letters[draw(position) % letters.len()]))
            .collect();
    }
    if length == 1 {
        // A lone control character is one token, which may come by chance. This one is three.
        return char::from_u32(0xFDD0 + index as u32 % 32)
            .into_iter()
            .collect();
    }
    (0..length)
        .map(|position| char::from(1 + (draw(position) % 8) as u8))
        .collect()
}

fn plain(value: ParameterValue) -> Value {
    match value {
        ParameterValue::Flag(flag) => flag.into(),
        ParameterValue::Word(word) => word.into(),
        // Strict servers refuse 20.0 where they want a whole number.
        ParameterValue::Number(number) if number.fract() == 0.0 && number.abs() < 1e18 => {
            (number as i64).into()
        }
        ParameterValue::Number(number) => number.into(),
    }
}

fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        other => *other = json!([item]),
    }
}

/// `request_seed` stands in for a seed that the client set.
pub fn parameters(body: &mut Value, parameters: &[Parameter], api: Api, request_seed: u64) {
    for (index, &Parameter { field, value }) in parameters.iter().enumerate() {
        let ids_from = |first: usize| first..first + value.count().min(MOST_ITEMS);
        let written = match field.treatment {
            Treatment::Value | Treatment::Grammar(None) => plain(value),
            Treatment::Seed => (request_seed >> 34).into(),
            Treatment::Language => "en".into(),
            Treatment::Texts => {
                unwritten_text(field, index, value.count().min(LONGEST_TEXT)).into()
            }
            Treatment::TokenIds if field.name == "allowed_token_ids" => {
                ids_from(FIRST_WORD_TOKEN).collect()
            }
            Treatment::TokenIds => ids_from(FIRST_RARE_TOKEN).collect(),
            Treatment::Biases => {
                let biases = ids_from(FIRST_RARE_TOKEN).map(|id| (id.to_string(), json!(-1)));
                biases.collect::<Map<_, _>>().into()
            }
            Treatment::Include => json!([LOGPROBS_OF_RESPONSES]),
            _ => continue,
        };
        let place = place_of(body, field, api);
        if field.treatment == Treatment::Texts || field.name.ends_with("[]") {
            push(place, written);
        } else {
            *place = written;
        }
    }
}
