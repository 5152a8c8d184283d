//! Which of a row's options go to one server, and what they add to the prompt there.

use crate::replay::preflight::template::{GrammarSupport, Template};
use crate::seed;
use crate::trace::{Api, FieldId, GrammarKind, Loss, Losses, Parameter, ParameterValue, Row};
use crate::wire::options::grammar::MadeUpGrammar;
use crate::wire::options::translate;

/// A number that is equal for options which differ only in their numbers. Servers take or refuse
/// such options alike, and their templates treat them alike.
pub fn combination(parameters: &[Parameter], has_tools: bool) -> u64 {
    let mut each: Vec<u64> = parameters
        .iter()
        .map(|Parameter { field, value }| {
            let value = match value {
                ParameterValue::Flag(flag) => u64::from(*flag),
                ParameterValue::Word(word) => seed::of_text(word),
                ParameterValue::Number(_) => 2,
            };
            seed::mix(seed::of_text(field.name), value)
        })
        .collect();
    each.sort_unstable();
    each.dedup();
    each.into_iter().fold(has_tools.into(), seed::mix)
}

/// Like `combination`, but it also tells which numbers are zero, since a zero switches sampling or
/// a penalty off.
pub fn sampling_combination(parameters: &[Parameter]) -> u64 {
    let is_off = |parameter: &Parameter| parameter.value.is_off();
    let (off, on): (Vec<_>, Vec<_>) = parameters.iter().copied().partition(is_off);
    seed::mix(combination(&off, false), combination(&on, true))
}

/// The kind of a row's grammar and the field for it in `api`. `None` if the trace does not say
/// which grammar it had, or if that API has no such field.
pub fn grammar_in(row: &Row, api: Api) -> Option<(GrammarKind, FieldId)> {
    let kind = row.shape.grammar?;
    Some((
        kind,
        translate::grammar_field(row.shape.grammar_field?, kind, api)?,
    ))
}

pub fn takes_cache_marks(api: Api) -> bool {
    matches!(api, Api::Chat | Api::Messages)
}

pub struct SentOptions {
    pub parameters: Vec<Parameter>,
    grammar: Option<GrammarSupport>,
    pub is_structured: bool,
    /// The tokens that they add to the prompt.
    pub overhead: i64,
    pub losses: Losses,
}

impl SentOptions {
    pub fn of(row: &Row, template: &Template) -> Self {
        let shape = &row.shape;
        let support = &template.options;
        let translated = translate::parameters(&shape.parameters, shape.api, template.api);
        let mut losses = Losses::default();
        losses.add_if(translated.lacks_twin, Loss::NoTwin);
        let mut parameters = translated.parameters;
        let mut overhead = 0;
        if let Some(added) = support
            .overheads
            .get(&combination(&parameters, shape.tools > 0))
        {
            overhead += added.once + added.each * i64::from(shape.tools);
        }
        // A `thinking` object without its type is not valid.
        let refuses_thinking = support.refused.contains(&FieldId::known("thinking.type"));
        parameters.retain(|parameter| {
            let is_refused = support.refused.contains(&parameter.field)
                || refuses_thinking && parameter.field.name.starts_with("thinking.");
            losses.add_if(is_refused, Loss::RefusedOption);
            !is_refused
        });
        if !shape.cache_marks.is_empty() && support.cache_mark.is_none() {
            losses.add(if takes_cache_marks(template.api) {
                Loss::RefusedOption
            } else {
                Loss::NoTwin
            });
        }

        let grammar =
            grammar_in(row, template.api).and_then(|form| support.grammars.get(&form).copied());
        let of_grammar = match grammar {
            Some(grammar) => Some(grammar.tokens_for(shape.grammar_bytes.unwrap_or(0))),
            None if shape.structured && shape.grammar.is_none() => template.structured,
            None => None,
        };
        losses.add_if(shape.structured && of_grammar.is_none(), Loss::Structured);
        losses.add_if(
            grammar.is_some_and(|sent| Some(sent.kind) != shape.grammar),
            Loss::JsonAsSchema,
        );
        Self {
            parameters,
            grammar,
            is_structured: of_grammar.is_some(),
            overhead: overhead + of_grammar.unwrap_or(0),
            losses,
        }
    }

    /// The grammar is the same for the same hash and salt, so the server compiles as many as it did
    /// in production.
    pub fn grammar(&self, row: &Row, salt: u64) -> Option<MadeUpGrammar> {
        let GrammarSupport { kind, field, .. } = self.grammar?;
        let option = |name| Parameter::find(&self.parameters, name);
        Some(MadeUpGrammar {
            kind,
            field,
            bytes: row.shape.grammar_bytes.unwrap_or(0),
            seed: seed::mix(salt, row.shape.grammar_hash.unwrap_or(0)),
            is_strict: option("grammar.strict").is_some(),
            choices: option("grammar.choices").map_or(2, ParameterValue::count),
        })
    }
}
