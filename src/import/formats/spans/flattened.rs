//! Rebuilds the messages that a library has flattened into attributes such as
//! `gen_ai.prompt.0.role` or `llm.input_messages.0.message.role`.

use std::collections::BTreeMap;

use crate::wire::json::Json;

/// No message is nested more deeply than this.
const MAX_DEPTH: usize = 8;
/// A span with more flattened attributes than this is taken to have none.
const MAX_ATTRIBUTES: usize = 50_000;

/// The tree of the attributes whose names start with one of `prefixes`.
pub fn tree<'a>(attributes: &'a Json, prefixes: &[&str]) -> Json<'a> {
    for prefix in prefixes {
        let within = attributes
            .fields()
            .filter_map(|(name, value)| Some((name.strip_prefix(prefix)?, value)));
        let within = Vec::from_iter(within);
        if (1..=MAX_ATTRIBUTES).contains(&within.len()) {
            return nested(within, MAX_DEPTH);
        }
    }
    Json::Null
}

fn nested<'a>(fields: Vec<(&'a str, &'a Json<'a>)>, depth_left: usize) -> Json<'a> {
    if let Some((_, value)) = fields
        .iter()
        .find(|(path, _)| path.is_empty() || depth_left == 0)
    {
        return value.borrowed();
    }
    let mut groups: BTreeMap<(Option<u32>, &str), Vec<_>> = BTreeMap::new();
    for (path, value) in fields {
        let (first, rest) = path.split_once('.').unwrap_or((path, ""));
        groups
            .entry((first.parse().ok(), first))
            .or_default()
            .push((rest, value));
    }
    let is_list = groups.keys().all(|(number, _)| number.is_some());
    let values = groups
        .into_iter()
        .map(|((_, name), fields)| (name, nested(fields, depth_left - 1)));
    if is_list {
        Json::List(values.map(|(_, value)| value).collect())
    } else {
        Json::object(values)
    }
}

/// The messages of a tree in the form of OpenAI's chat.
pub fn messages<'a>(tree: &'a Json) -> Json<'a> {
    Json::List(tree.items().iter().map(message).collect())
}

fn message<'a>(item: &'a Json) -> Json<'a> {
    let message = item["message"].or(item);
    let block = |item: &'a Json| {
        let block = &item["message_content"];
        match &block["image"]["image"]["url"] {
            Json::Null => {
                Json::object([("type", "text".into()), ("text", block["text"].borrowed())])
            }
            url => Json::object([("type", "image_url".into()), ("image_url", url.borrowed())]),
        }
    };
    let call = |item: &'a Json| {
        let call = item["tool_call"].or(item);
        Json::object([
            ("id", call["id"].borrowed()),
            ("function", call["function"].or(call).borrowed()),
        ])
    };
    let content = match message["contents"].items() {
        [] => message["content"].borrowed(),
        blocks => Json::List(blocks.iter().map(block).collect()),
    };
    Json::object([
        ("role", message["role"].borrowed()),
        ("content", content),
        ("tool_call_id", message["tool_call_id"].borrowed()),
        (
            "tool_calls",
            Json::List(message["tool_calls"].items().iter().map(call).collect()),
        ),
    ])
}

/// The tools of a tree. OpenInference has each as JSON text.
pub fn tools<'a>(tree: &'a Json) -> Json<'a> {
    let tool = |item: &'a Json| {
        let schema = &item["tool"]["json_schema"];
        let parsed = schema
            .text()
            .and_then(|text| Json::parse_record(text.as_bytes()).ok());
        parsed.unwrap_or_else(|| schema.or(item).borrowed())
    };
    Json::List(tree.items().iter().map(tool).collect())
}
