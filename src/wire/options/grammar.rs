//! Made-up grammars. Each has the kind and about the size of a recorded one, and its text follows
//! from a seed. A finished grammar ends its reply, so none can be finished within a reply's length.

use serde_json::{Value, json};

use super::write::place_of;
use crate::seed;
use crate::trace::request_fields::Treatment;
use crate::trace::{Api, FieldId, GrammarKind};
use crate::wire::words;

/// A larger grammar is sent with this size.
const MOST_BYTES: usize = 4 << 20;
/// A schema's first property nests lists of at least this many items. Nesting makes a reply long,
/// and keeps the schema quick to compile.
const LEAST_ITEMS: u32 = 32;
const SHORTEST_CHOICE: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct MadeUpGrammar {
    pub kind: GrammarKind,
    pub field: FieldId,
    pub bytes: u32,
    pub seed: u64,
    pub is_strict: bool,
    /// For a choice: among how many.
    pub choices: usize,
}

fn nested_lists(depth: u32) -> Value {
    (0..depth).fold(
        json!({"type": "string"}),
        |items, _| json!({"type": "array", "items": items, "minItems": LEAST_ITEMS}),
    )
}

fn object_of(properties: serde_json::Map<String, Value>) -> Value {
    let required: Vec<&String> = properties.keys().collect();
    json!({"type": "object", "required": required, "additionalProperties": false, "properties": properties})
}

/// The parameters of a tool whose call takes thousands of tokens.
pub fn endless_arguments() -> Value {
    object_of([("a".into(), nested_lists(2))].into_iter().collect())
}

/// For a request of which only that it had a grammar is known. An item takes at least two tokens.
/// Sizes are rounded so that few grammars need compiling, and capped at what llama.cpp accepts.
pub fn write_unknown(body: &mut Value, api: Api, max_tokens: u32) {
    let items = (max_tokens / 2 + 1).next_power_of_two().min(1024);
    let numbers = json!({"type": "array", "items": {"type": "integer"}, "minItems": items});
    let schema =
        json!({"type": "object", "properties": {"numbers": numbers}, "required": ["numbers"]});
    let is_usual =
        |field: &FieldId| field.treatment == Treatment::Grammar(None) && field.apis.contains(&api);
    if let Some(field) = FieldId::all().find(is_usual) {
        *place_of(body, field, api) = as_format(field, Some(schema), false);
    }
}

/// A schema, or with `None` any JSON, as the usual field of an API takes it.
fn as_format(field: FieldId, schema: Option<Value>, is_strict: bool) -> Value {
    match (field.name, schema) {
        ("format", schema) => schema.unwrap_or("json".into()),
        (_, None) => json!({"type": "json_object"}),
        ("response_format", Some(schema)) => {
            let mut named = json!({"name": "answer", "schema": schema});
            if is_strict {
                named["strict"] = true.into();
            }
            json!({"type": "json_schema", "json_schema": named})
        }
        ("text.format", Some(schema)) => {
            json!({"type": "json_schema", "name": "answer", "schema": schema, "strict": is_strict})
        }
        (_, Some(schema)) => json!({"type": "json_schema", "schema": schema}),
    }
}

impl MadeUpGrammar {
    pub fn write(&self, body: &mut Value, api: Api) {
        let is_usual_field = self.field.treatment == Treatment::Grammar(None);
        *place_of(body, self.field, api) = match self.kind {
            GrammarKind::Json if is_usual_field => as_format(self.field, None, false),
            GrammarKind::Json => true.into(),
            GrammarKind::Schema if is_usual_field => {
                as_format(self.field, Some(self.schema()), self.is_strict)
            }
            GrammarKind::Schema if api == Api::SglangGenerate => self.schema().to_string().into(),
            GrammarKind::Schema => self.schema(),
            GrammarKind::Regex => self.regex().into(),
            GrammarKind::Choice => self.choices().into(),
            GrammarKind::Ebnf => self.ebnf().into(),
        };
    }

    fn size(&self) -> usize {
        (self.bytes as usize).min(MOST_BYTES)
    }

    fn letters(&self, index: usize, length: usize) -> String {
        let seed = seed::mix(self.seed, index as u64);
        let letter = |position| char::from(b'a' + (seed::mix(seed, position as u64) % 26) as u8);
        (0..length).map(letter).collect()
    }

    /// The first property is the one that never ends. Others like those of real schemas follow.
    fn schema(&self) -> Value {
        const ABOUT_A_PROPERTY: usize = 100;
        let mut properties = serde_json::Map::new();
        properties.insert(format!("a{}", self.letters(0, 8)), nested_lists(3));
        let room = self
            .size()
            .saturating_sub(object_of(properties.clone()).to_string().len());
        let count = room / ABOUT_A_PROPERTY;
        for index in 1..=count {
            let name = format!("b{}", self.letters(index, 9));
            let kind = ["string", "integer", "boolean", "number"][index % 4];
            let described = |text: &str| json!({"type": kind, "description": text});
            // The name stands twice, each time with its quotes and a comma, and once with a colon.
            let frame = described("").to_string().len() + 2 * (name.len() + 3) + 1;
            let length = room * index / count - room * (index - 1) / count - frame;
            let mut text = String::new();
            words::append(&mut text, seed::mix(self.seed, index as u64), length as u32);
            properties.insert(name, described(&text[..length]));
        }
        object_of(properties)
    }

    /// Alternatives that fill `room` bytes exactly, each with `around` bytes beside its letters.
    fn alternatives(&self, room: usize, around: usize) -> Vec<String> {
        const LETTERS: usize = 8;
        let count = (room / (LETTERS + around)).max(1);
        let length = |index: usize| room * (index + 1) / count - room * index / count;
        (0..count)
            .map(|index| self.letters(index, length(index).saturating_sub(around).max(LETTERS)))
            .collect()
    }

    /// Only a tilde leads out of the opening words, and a model hardly writes one.
    fn regex(&self) -> String {
        const OPENING: &str = "[A-Za-z ,.]+~(";
        let alternatives = self.alternatives(self.size().saturating_sub(OPENING.len()), 1);
        format!("{OPENING}{})", alternatives.join("|"))
    }

    /// As `regex`.
    fn ebnf(&self) -> String {
        const OPENING: &str = r#"root ::= [A-Za-z ,.]+ "~" ("#;
        let alternatives = self.alternatives(self.size().saturating_sub(OPENING.len()), 3);
        format!(r#"{OPENING}"{}")"#, alternatives.join(r#""|""#))
    }

    /// No token joins a letter and a digit, so each choice takes as many tokens as it has
    /// characters. That is several times what the real ones took.
    fn choices(&self) -> Vec<String> {
        let count = self.choices.clamp(1, (self.size() / 3).max(1));
        let length = (self.size() / count).saturating_sub(3).max(SHORTEST_CHOICE);
        let choice = |index| {
            let mut text = self.letters(index, length).into_bytes();
            for letter in text.iter_mut().skip(1).step_by(2) {
                *letter = b'0' + *letter % 10;
            }
            text.into_iter().map(char::from).collect()
        };
        (0..count).map(choice).collect()
    }
}
