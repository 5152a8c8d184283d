//! Reads a body's fields by the list in `trace::request_fields`.

use std::borrow::Cow;

use crate::trace::request_fields::Treatment;
use crate::trace::{FieldId, GrammarKind, Parameter, ParameterValue, RequestOption};
use crate::wire::json::Json;

/// A longer list of texts or token ids is not reissued.
pub const MOST_ITEMS: usize = 1024;
/// A longer stop string counts as this long.
pub const LONGEST_TEXT: usize = 1024;
pub const LOGPROBS_OF_RESPONSES: &str = "message.output_text.logprobs";

/// A request's grammar. Its text must not outlive the inspection.
pub struct Grammar<'a> {
    pub kind: GrammarKind,
    pub field: FieldId,
    pub text: Cow<'a, str>,
}

#[derive(Default)]
pub struct Options<'a> {
    pub parameters: Vec<Parameter>,
    pub grammar: Option<Grammar<'a>>,
    /// What cannot be reissued.
    pub lost: Vec<RequestOption>,
}

fn is_empty(value: &Json) -> bool {
    match value {
        Json::Null => true,
        Json::List(items) => items.is_empty(),
        Json::Object(fields) => fields.is_empty(),
        Json::Text(text) => text.is_empty(),
        _ => false,
    }
}

/// A flag, a number or a listed word. Forms and some logs spell all three as text.
fn plain_value(value: &Json) -> Option<ParameterValue> {
    match value {
        Json::Bool(flag) => Some(ParameterValue::Flag(*flag)),
        Json::Number(number) if number.is_finite() => Some(ParameterValue::Number(*number)),
        Json::Text(text) | Json::LongInteger(text) => ParameterValue::parse(text),
        _ => None,
    }
}

fn asks_for_nothing(field: FieldId, value: ParameterValue) -> bool {
    match (field.name, value) {
        ("id_slot", ParameterValue::Number(slot)) => slot < 0.0,
        ("beam_width", ParameterValue::Number(beams)) => beams <= 1.0,
        _ => value.is_off(),
    }
}

impl<'a> Options<'a> {
    pub fn of(body: &'a Json) -> Self {
        let mut options = Self::default();
        options.read(body);
        options
    }

    pub fn read(&mut self, body: &'a Json) {
        self.read_fields(None, body);
    }

    pub fn lose(&mut self, option: RequestOption) {
        if !self.lost.contains(&option) {
            self.lost.push(option);
        }
    }

    /// A log may have a field twice, in the body and among the parameters.
    pub fn set(&mut self, parameter: Parameter) {
        let is_list = parameter.field.name.ends_with("[]")
            && matches!(parameter.value, ParameterValue::Word(_));
        self.parameters.retain(|known| {
            known.field != parameter.field || is_list && known.value != parameter.value
        });
        self.parameters.push(parameter);
    }

    fn read_fields(&mut self, parent: Option<FieldId>, object: &'a Json) {
        for (name, value) in object.fields() {
            if is_empty(value) {
                continue;
            }
            let field = match parent {
                Some(parent) => FieldId::named(&[parent.name, ".", name].concat()),
                None => FieldId::named(name),
            };
            let was_read = field.and_then(|field| self.read_field(field, value));
            if was_read.is_none() {
                self.lose(RequestOption::Unlisted);
            }
        }
    }

    /// `None` if the value is none that the field takes.
    fn read_field(&mut self, field: FieldId, value: &'a Json) -> Option<()> {
        let number = |count: usize| ParameterValue::Number(count as f64);
        let kept = match field.treatment {
            Treatment::Value if value.is_object() => {
                self.read_fields(Some(field), value);
                None
            }
            Treatment::Value => Some(plain_value(value)?),
            // llama.cpp's clients spell "no seed" as -1.
            Treatment::Seed if matches!(value, Json::Number(-1.0)) => None,
            Treatment::Seed | Treatment::Language => Some(ParameterValue::Flag(true)),
            Treatment::TokenIds | Treatment::Biases => {
                let count = value.items().len() + value.fields().count();
                if !(1..=MOST_ITEMS).contains(&count) {
                    return None;
                }
                Some(number(count))
            }
            Treatment::Texts => return self.read_texts(field, value),
            Treatment::Include => {
                let mut items = value.items().iter();
                let has_logprobs = items.any(|item| item.text() == Some(LOGPROBS_OF_RESPONSES));
                has_logprobs.then_some(ParameterValue::Flag(true))
            }
            Treatment::Grammar(kind) => return self.read_grammar(field, kind, value),
            Treatment::Object => {
                self.read_fields(Some(field), value);
                None
            }
            Treatment::Container => {
                // SGLang takes one set of parameters for each prompt of a batch.
                self.read_fields(None, value.items().first().unwrap_or(value));
                None
            }
            Treatment::Lost(option) => {
                if !plain_value(value).is_some_and(|value| asks_for_nothing(field, value)) {
                    self.lose(option);
                }
                None
            }
            Treatment::WithPrompt | Treatment::Free => None,
        };
        if let Some(value) = kept {
            self.set(Parameter { field, value });
        }
        Some(())
    }

    fn read_texts(&mut self, field: FieldId, value: &Json) -> Option<()> {
        let texts = if value.is_list() {
            value.items()
        } else {
            std::slice::from_ref(value)
        };
        if texts.len() > MOST_ITEMS {
            return None;
        }
        self.parameters.retain(|known| known.field != field);
        for text in texts {
            let length = text.text()?.chars().take(LONGEST_TEXT).count();
            let value = ParameterValue::Number(length as f64);
            self.parameters.push(Parameter { field, value });
        }
        Some(())
    }

    fn read_grammar(
        &mut self,
        field: FieldId,
        kind: Option<GrammarKind>,
        value: &'a Json,
    ) -> Option<()> {
        let (kind, content) = match (kind, value["type"].text()) {
            _ if value.flag() == Some(false) => return Some(()),
            // TGI's `grammar` is an object that says its kind.
            (Some(GrammarKind::Ebnf), Some("regex")) => (GrammarKind::Regex, &value["value"]),
            (Some(GrammarKind::Ebnf), Some(_)) => (GrammarKind::Schema, &value["value"]),
            (Some(kind), _) => (kind, value),
            (None, _) if field.name == "format" && value.is_object() => {
                (GrammarKind::Schema, value)
            }
            (None, None) if field.name == "format" => (GrammarKind::Json, value),
            // A transcription's `response_format` is a word.
            (None, None) => {
                let value = plain_value(value)?;
                self.set(Parameter { field, value });
                return Some(());
            }
            (None, Some("text")) => return Some(()),
            (None, Some("json_object")) if is_empty(&value["schema"]) => (GrammarKind::Json, value),
            (None, Some("json_object" | "json_schema")) => {
                let named = value["json_schema"].or(value);
                if named["strict"].flag() == Some(true) {
                    self.set(Parameter::new("grammar.strict", ParameterValue::Flag(true)));
                }
                (GrammarKind::Schema, named["schema"].or(named))
            }
            (None, Some(_)) => {
                self.lose(RequestOption::Other);
                return Some(());
            }
        };
        if kind == GrammarKind::Choice {
            let choices = ParameterValue::Number(content.items().len() as f64);
            self.set(Parameter::new("grammar.choices", choices));
        }
        let text = if kind == GrammarKind::Json {
            "".into()
        } else {
            content.flattened()
        };
        self.grammar = Some(Grammar { kind, field, text });
        Some(())
    }
}
