//! Spells the options of one API in another.

use crate::trace::request_fields::{LOGPROBS, THINKING, TOP_LOGPROBS, Treatment};
use crate::trace::{Api, FieldId, GrammarKind, Parameter, ParameterValue};

/// These say how reasoning is shown or kept, so the reproduced lengths hold all of their cost.
const ONLY_WORDING: [&str; 4] = [
    "reasoning.summary",
    "reasoning.generate_summary",
    "reasoning.context",
    "thinking.display",
];

pub struct Translated {
    pub parameters: Vec<Parameter>,
    /// Some option that has an effect has no twin in the other API.
    pub lacks_twin: bool,
}

pub fn parameters(parameters: &[Parameter], from: Api, to: Api) -> Translated {
    if from == to {
        return Translated {
            parameters: parameters.into(),
            lacks_twin: false,
        };
    }
    let (of_logprobs, mut others): (Vec<Parameter>, Vec<_>) = parameters
        .iter()
        .partition(|parameter| [LOGPROBS, TOP_LOGPROBS].contains(&parameter.field.meaning));
    others.extend(logprobs_for(&of_logprobs, to));
    let mut translated = Translated {
        parameters: Vec::new(),
        lacks_twin: false,
    };
    for Parameter { field, value } in others {
        match field.twin_in(to) {
            Some(twin) => translated.parameters.push(Parameter {
                field: twin,
                value: value_in(twin, field, value),
            }),
            None if ONLY_WORDING.contains(&field.name) => {}
            None => translated.lacks_twin |= !value.is_off(),
        }
    }
    // The Messages API takes a budget only with "enabled", and "enabled" only with a budget.
    if Parameter::find(&translated.parameters, "thinking.budget_tokens").is_some() {
        translated
            .parameters
            .retain(|parameter| parameter.field.meaning != THINKING);
        translated.parameters.push(Parameter::new(
            "thinking.type",
            ParameterValue::Word("enabled"),
        ));
    }
    translated
}

/// The completions API asks for log-probabilities with one number. The others have a switch, and a
/// number of alternatives.
fn logprobs_for(given: &[Parameter], api: Api) -> Vec<Parameter> {
    let is_number = |value| matches!(value, ParameterValue::Number(_));
    let is_on = |Parameter { field, value }: &Parameter| {
        !value.is_off() || field.meaning == LOGPROBS && is_number(*value)
    };
    if !given.iter().any(is_on) {
        return Vec::new();
    }
    let alternatives = given
        .iter()
        .map(|parameter| parameter.value.count())
        .max()
        .unwrap_or(0);
    let number = ParameterValue::Number(alternatives as f64);
    if api == Api::Completions {
        return vec![Parameter::new(LOGPROBS, number)];
    }
    vec![
        Parameter::new(LOGPROBS, ParameterValue::Flag(true)),
        Parameter::new(TOP_LOGPROBS, number),
    ]
}

/// The Messages API forbids parallel calls where the others allow them. It also switches reasoning
/// with a word, where they have a flag.
fn value_in(field: FieldId, given_in: FieldId, value: ParameterValue) -> ParameterValue {
    if field.meaning == "parallel_tool_calls" && field != given_in {
        return ParameterValue::Flag(value.is_off());
    }
    if field.meaning != THINKING {
        return value;
    }
    let is_on = !value.is_off() && value != ParameterValue::Word("disabled");
    if field.name == "thinking.type" {
        ParameterValue::Word(if is_on { "adaptive" } else { "disabled" })
    } else {
        ParameterValue::Flag(is_on)
    }
}

/// The field in which `api` takes a grammar that came in `field`. In another API, that is the
/// first one of the list that can hold this kind.
pub fn grammar_field(field: FieldId, kind: GrammarKind, api: Api) -> Option<FieldId> {
    let can_hold = |field: &FieldId| {
        let has_kind = match field.treatment {
            Treatment::Grammar(None) => matches!(kind, GrammarKind::Json | GrammarKind::Schema),
            Treatment::Grammar(Some(held)) => held == kind,
            _ => false,
        };
        has_kind && field.apis.contains(&api)
    };
    [field].into_iter().chain(FieldId::all()).find(can_hold)
}
