//! The user's own prompts. They are sent and never stored, and no message quotes them.

pub mod eval_set;
mod records;

use crate::trace::request_fields::Treatment;
use records::{PROMPT_NAMES, Record};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::replay::preflight::template::Template;
use crate::seed;
use crate::trace::{MAX_TOKENS, Measurement, Part, RequestOption, Row, Rows, RunInfo, Shape};
use crate::wire::outgoing::Message;
use crate::wire::{estimate, words};

/// Every prompt of a run opens with this many words of nine bits each, so that no earlier run has
/// cached it.
const SALT_WORDS: u32 = 4;

/// What an output length may be called. A true length comes before a cap.
const LENGTH_NAMES: [&str; 6] = [
    "output_tokens",
    "output_length",
    "output_len",
    "output_tokens_count",
    "max_tokens",
    "max_completion_tokens",
];

struct Prompt {
    messages: Vec<(Part, String)>,
    output_tokens: Option<u32>,
}

impl Prompt {
    fn of(record: &Record) -> Result<Self, String> {
        let mut messages = match record.first_of(&["messages", "conversations"]) {
            Some(Value::Array(messages)) => messages
                .iter()
                .map(message)
                .collect::<Option<Vec<_>>>()
                .ok_or(
                    "a message needs a role (system, user or assistant) and a content that is \
                     text. Mend or remove it",
                )?,
            _ => {
                let text = text_of(record)
                    .ok_or("it has no prompt. Give it a `prompt` that is text, or `messages`")?;
                let system = record.first_of(&["system"]).and_then(Value::as_str);
                match system {
                    Some(system) => vec![(Part::System, system.into()), (Part::User, text)],
                    None => vec![(Part::User, text)],
                }
            }
        };
        // A logged conversation ends with the reply, which is the server's to give.
        while messages.pop_if(|(role, _)| *role != Part::User).is_some() {}
        if messages.is_empty() {
            return Err("it has no message of the user. Mend or remove it".into());
        }
        let output_tokens = record.first_of(&LENGTH_NAMES).map(|count| {
            let number = count
                .as_f64()
                .or_else(|| count.as_str()?.trim().parse().ok());
            number
                .filter(|tokens| {
                    tokens.fract() == 0.0 && (1.0..=f64::from(MAX_TOKENS)).contains(tokens)
                })
                .ok_or("its output length is no whole number above zero. Mend or remove it")
        });
        Ok(Self {
            messages,
            output_tokens: output_tokens.transpose()?.map(|tokens| tokens as u32),
        })
    }

    /// Gives the prompt's messages in the roles that the template takes, with `opening` before the
    /// first.
    fn spelled(&self, template: &Template, opening: String) -> Vec<Message> {
        let mut texts: Vec<(Part, String)> = Vec::new();
        for (role, text) in &self.messages {
            let is_folded = match role {
                Part::System => !template.takes_system,
                Part::Assistant => !template.takes_assistant,
                _ => false,
            };
            let role = if is_folded { Part::User } else { *role };
            let joins = !template.takes_system || !template.takes_assistant;
            if joins
                && let Some((last_role, last_text)) = texts.last_mut()
                && *last_role == role
            {
                *last_text += &format!("\n\n{text}");
            } else {
                texts.push((role, text.clone()));
            }
        }
        if !template.api.has_messages() {
            let whole = texts
                .into_iter()
                .map(|(_, text)| text)
                .collect::<Vec<_>>()
                .join("\n\n");
            texts = vec![(Part::Prompt, whole)];
        }
        texts[0].1.insert_str(0, &opening);
        texts
            .into_iter()
            .map(|(role, text)| Message::of_text(role, text))
            .collect()
    }
}

/// Datasets often keep a task and its material in separate fields, which together are the prompt.
fn text_of(record: &Record) -> Option<String> {
    let text = |name: &&str| record.fields.get(*name)?.as_str();
    let texts: Vec<&str> = ["instruction", "context", "input", "question"]
        .iter()
        .filter_map(text)
        .collect();
    if !texts.is_empty() && !record.fields.contains_key("prompt") {
        return Some(texts.join("\n\n"));
    }
    PROMPT_NAMES.iter().find_map(text).map(String::from)
}

/// A message in OpenAI's form, or in ShareGPT's.
fn message(message: &Value) -> Option<(Part, String)> {
    let role = match message["role"].as_str().or(message["from"].as_str())? {
        "system" | "developer" => Part::System,
        "user" | "human" => Part::User,
        "assistant" | "gpt" => Part::Assistant,
        _ => return None,
    };
    let text = match &message["content"] {
        Value::Array(blocks) => blocks
            .iter()
            .map(|block| block["text"].as_str())
            .collect::<Option<Vec<_>>>()?
            .join("\n"),
        content => content.as_str().or(message["value"].as_str())?.into(),
    };
    Some((role, text))
}

/// What to do with a record that cannot be read.
#[derive(Clone, Copy, PartialEq)]
enum BadRows {
    Skip,
    Refuse,
}

/// Reads every record of a file with `read`. Also gives how many bad ones were left out.
fn read_all<T>(
    text: &str,
    extension: &str,
    bad_rows: BadRows,
    read: impl Fn(&Record) -> Result<T, String>,
) -> Result<(Vec<T>, usize), String> {
    let mut good = Vec::new();
    let mut left_out = 0;
    for record in records::read(text, extension)? {
        match record.and_then(|record| {
            read(&record).map_err(|problem| format!("{}: {problem}", record.location))
        }) {
            Ok(item) => good.push(item),
            Err(_) if bad_rows == BadRows::Skip => left_out += 1,
            Err(problem) => return Err(problem),
        }
    }
    if good.is_empty() {
        return Err("it holds no prompts. Check the file's content".into());
    }
    Ok((good, left_out))
}

/// Prompts that take the place of a trace's made-up ones, in turn.
pub struct OwnPrompts {
    prompts: Vec<Prompt>,
    /// A checksum of the file, which tells two files apart in a manifest.
    pub checksum: String,
    pub left_out: usize,
}

impl OwnPrompts {
    pub fn parse(text: &str, extension: &str, skips_bad_rows: bool) -> Result<Self, String> {
        let bad_rows = if skips_bad_rows {
            BadRows::Skip
        } else {
            BadRows::Refuse
        };
        let (prompts, left_out) = read_all(text, extension, bad_rows, Prompt::of)?;
        Ok(Self {
            prompts,
            left_out,
            checksum: hex::encode(&Sha256::digest(text)[..6]),
        })
    }

    pub(in crate::replay) fn of_texts<'a>(texts: impl Iterator<Item = &'a str>) -> Self {
        let prompt = |text: &str| Prompt {
            messages: vec![(Part::User, text.trim().into())],
            output_tokens: None,
        };
        Self {
            prompts: texts.map(prompt).collect(),
            checksum: String::new(),
            left_out: 0,
        }
    }

    /// One prompt's messages, with nothing added.
    pub(in crate::replay) fn as_given(&self, index: usize, template: &Template) -> Vec<Message> {
        self.prompts[index].spelled(template, String::new())
    }

    pub fn count(&self) -> usize {
        self.prompts.len()
    }

    pub fn has_role(&self, role: Part) -> bool {
        self.prompts
            .iter()
            .flat_map(|prompt| &prompt.messages)
            .any(|(message_role, _)| *message_role == role)
    }

    /// Gives each generating row about the length of its prompt. The row keeps its time, class and
    /// output.
    pub fn reshape(&self, rows: &Rows) -> Rows {
        let reshape = |(row, prompt): (Row, &Prompt)| {
            if !row.shape.api.continues_text() {
                return row;
            }
            let estimated = prompt
                .messages
                .iter()
                .map(|(_, text)| estimate::tokens(text))
                .sum::<u32>();
            let input_tokens = Some(estimated.saturating_add(SALT_WORDS).min(MAX_TOKENS));
            let served = Measurement {
                input_tokens,
                output_tokens: prompt.output_tokens.or(row.asked_output()),
                outcome: row.served.outcome,
                e2e_us: row.served.e2e_us,
                ..Measurement::default()
            };
            let run = RunInfo {
                planned_input_tokens: row.run.planned_input_tokens.and(input_tokens),
                reason: row.run.reason,
                ..RunInfo::default()
            };
            let Shape {
                api,
                model,
                stream,
                adapter,
                mut parameters,
                mut options,
                accept_encoding,
                ..
            } = row.shape;
            options.retain(|option| {
                !matches!(
                    option,
                    RequestOption::BillingStamp | RequestOption::UnknownLength
                )
            });
            // The tools and the grammar go with the recorded prompt.
            parameters.retain(|parameter| {
                parameter.field.treatment != Treatment::WithPrompt
                    && parameter.field.name != "parallel_tool_calls"
            });
            Row {
                shape: Shape {
                    api,
                    model,
                    stream,
                    adapter,
                    parameters,
                    options,
                    accept_encoding,
                    ..Shape::default()
                },
                served,
                run,
                ..row
            }
        };
        rows.iter()
            .zip(self.prompts.iter().cycle())
            .map(reshape)
            .collect()
    }

    /// The messages of a trace's row. A prompt that comes round again opens with other words.
    pub fn messages(&self, row: usize, template: &Template, salt: u64) -> Vec<Message> {
        let mut opening = String::new();
        words::append(
            &mut opening,
            seed::mix(salt, (row / self.count()) as u64),
            SALT_WORDS,
        );
        self.prompts[row % self.count()].spelled(template, opening + "\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_the_fields_that_make_up_a_prompt_are_sent() {
        let records = [
            r#"{"instruction": "a", "input": "b", "text": "a b, and the answer", "output_len": 9}"#,
            r#"{"question": "b", "context": "a", "output_tokens_count": "9", "max_tokens": 16384}"#,
            concat!(
                r#"{"messages": [{"role": "user", "content": [{"text": "a\n"}, {"text": "b"}]}], "#,
                r#""max_completion_tokens": 9}"#
            ),
        ];
        for prompt in OwnPrompts::parse(&records.join("\n"), "", false)
            .unwrap()
            .prompts
        {
            assert_eq!(
                (prompt.messages, prompt.output_tokens),
                (vec![(Part::User, "a\n\nb".into())], Some(9))
            );
        }
    }
}
