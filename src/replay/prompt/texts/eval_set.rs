//! Prompts with expected answers, which are asked one at a time and outside any timed load.

use crate::trace::Parameter;
use regex::Regex;
use serde_json::Value;

use super::records::{PROMPT_NAMES, Record};
use super::{BadRows, LENGTH_NAMES, Prompt, read_all};
use crate::error::unknown_name;
use crate::replay::preflight::template::Template;
use crate::replay::send::exchange::Exchange;
use crate::replay::send::target::Target;
use crate::trace::{Outcome, Scalar};
use crate::wire::outgoing::{Outgoing, ServerFields};

const EXPECTATIONS: [&str; 3] = ["contains", "regex", "json"];
/// The other keys that a row may have. The first four build the prompt, and the rest are ignored.
const OTHER_KEYS: [&str; 8] = [
    "messages",
    "conversations",
    "system",
    "context",
    "id",
    "name",
    "note",
    "class",
];
/// The limit on an answer's tokens if its row gives no output length.
const DEFAULT_MAX_TOKENS: u32 = 256;

struct Question {
    location: String,
    prompt: Prompt,
    /// Texts that the answer must contain, in lower case.
    contains: Vec<String>,
    pattern: Option<Regex>,
    wants_json: bool,
}

fn text_of(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), String::from)
}

impl Question {
    fn of(record: &Record) -> Result<Self, String> {
        // A misspelt expectation would otherwise be met by any answer.
        let known = [&EXPECTATIONS[..], &PROMPT_NAMES, &LENGTH_NAMES, &OTHER_KEYS].concat();
        if let Some(unknown) = record
            .fields
            .keys()
            .find(|key| !known.contains(&key.as_str()))
        {
            return Err(unknown_name("key", unknown, &known));
        }
        let [contains, pattern, json] = EXPECTATIONS.map(|name| record.fields.get(name));
        let contains: &[Value] = match contains {
            None => &[],
            Some(Value::Array(texts)) => texts.as_slice(),
            Some(text) => std::slice::from_ref(text),
        };
        let prompt = Prompt::of(record)?;
        let pattern = pattern.map(|pattern| Regex::new(text_of(pattern).trim()));
        let pattern = pattern.transpose().map_err(|_| {
            "its regex is not valid. Mend it; look-around and back-references are not supported"
        })?;
        let wants_json = match json {
            Some(flag) => {
                bool::parse(text_of(flag).trim()).map_err(|_| "`json` is true or false")?
            }
            None => false,
        };
        let question = Self {
            location: record.location.to_string(),
            prompt,
            contains: contains
                .iter()
                .map(|text| text_of(text).trim().to_lowercase())
                .collect(),
            pattern,
            wants_json,
        };
        if question.contains.iter().all(String::is_empty)
            && question.pattern.is_none()
            && !question.wants_json
        {
            return Err("it expects nothing. Give it `contains`, `regex` or `json`".into());
        }
        Ok(question)
    }

    fn accepts(&self, answer: &str) -> bool {
        let (answer, lower) = (answer.trim(), answer.to_lowercase());
        self.contains.iter().all(|text| lower.contains(text))
            && self
                .pattern
                .as_ref()
                .is_none_or(|pattern| pattern.is_match(answer))
            && (!self.wants_json || serde_json::from_str::<serde::de::IgnoredAny>(answer).is_ok())
    }

    /// Returns whether the answer is right, or `None` if the request did not succeed.
    async fn ask(&self, target: &Target, template: &Template) -> Option<bool> {
        // A replay forces the length of each reply, but an answer must end where the model ends it.
        let fields = ServerFields {
            ignore_eos: false,
            min_tokens: false,
            ..template.fields
        };
        let cap = self.prompt.output_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
        let messages = self.prompt.spelled(template, String::new());
        let request = Outgoing {
            parameters: vec![Parameter::greedy()],
            ..Outgoing::plain(template.api, &template.model, fields, messages, cap)
        };
        let mut exchange = Exchange::of_natural_prompt(request, target);
        exchange.message.class = Some(hyper::header::HeaderValue::from_static("tailgate-quality"));
        let observed = exchange.run_untimed(target).await.observed;
        (observed.outcome == Some(Outcome::Ok)).then(|| self.accepts(&observed.text))
    }
}

pub struct EvalSet(Vec<Question>);

impl EvalSet {
    pub fn parse(text: &str, extension: &str) -> Result<Self, String> {
        read_all(text, extension, BadRows::Refuse, Question::of)
            .map(|(questions, _)| Self(questions))
    }

    /// Returns each question's location in the file, such as `line 3`.
    pub fn places(&self) -> Vec<String> {
        self.0
            .iter()
            .map(|question| question.location.clone())
            .collect()
    }

    pub(in crate::replay) async fn ask(
        &self,
        target: &Target,
        template: &Template,
    ) -> Vec<Option<bool>> {
        let mut answers = Vec::new();
        for question in &self.0 {
            answers.push(question.ask(target, template).await);
        }
        answers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_must_meet_every_expectation_given() {
        let text = r#"{"prompt": "p", "contains": ["PARIS", 42], "regex": "^\\{", "json": true}"#;
        let question = &EvalSet::parse(text, "jsonl").unwrap().0[0];
        let answers = [
            " {\"Paris\": 42}\n",
            "{\"Paris\": 41}",
            "[\"Paris\", 42]",
            "{\"Paris\": 42",
        ];
        assert_eq!(
            answers.map(|answer| question.accepts(answer)),
            [true, false, false, false]
        );
    }

    #[test]
    fn a_question_that_any_answer_would_pass_is_refused() {
        assert!(EvalSet::parse("prompt, regex\np, ^a", "").unwrap().0[0].accepts("a"));
        for (text, expected) in [
            (
                r#"{"prompt": "p", "contain": "x", "json": true}"#,
                "did you mean `contains`",
            ),
            (
                r#"{"prompt": "p", "contains": [""], "json": false}"#,
                "line 1: it expects nothing",
            ),
            ("prompt,regex\np,(", "line 2: its regex"),
        ] {
            assert!(
                EvalSet::parse(text, "").err().unwrap().contains(expected),
                "{text}"
            );
        }
    }
}
