//! Workload classes: the user's rules, and the automatic class of a request that no rule names.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Deserialize;

use super::property::{Property, is_cached};
use super::{Api, GrammarKind, Name, Names, Part, Row};
use crate::keyword::keywords;

/// The prompt lengths, in tokens, at which the automatic class changes.
const MEDIUM_FROM: u32 = 1_000;
const LONG_FROM: u32 = 8_000;

/// The most applications that get a class. Some clients put the date or a folder into their system
/// prompt, and each variant would count as an application.
const MAX_APPLICATIONS: usize = 64;

keywords! {
    #[derive(Default)]
    ClassBy, "way to class requests" {
        #[default]
        Shape = "shape",
        Application = "application",
    }
}

/// Names the class of requests that no header and no rule names.
pub struct Automatic {
    by: ClassBy,
    shapes: Names,
    applications: HashMap<u64, Name>,
}

impl Automatic {
    pub fn new(by: ClassBy) -> Self {
        Self {
            by,
            shapes: Names::default(),
            applications: HashMap::new(),
        }
    }

    /// The class of a row. It goes by the row's shape if the row has no tools and no system prompt,
    /// or if `MAX_APPLICATIONS` is reached.
    pub fn of(&mut self, row: &Row) -> Name {
        let has_room = |hash: &u64| {
            self.applications.len() < MAX_APPLICATIONS || self.applications.contains_key(hash)
        };
        let application = match self.by {
            ClassBy::Application => row.shape.application(),
            ClassBy::Shape => None,
        };
        match application.filter(has_room) {
            Some(hash) => self
                .applications
                .entry(hash)
                .or_insert_with(|| application_name(hash).into())
                .clone(),
            None => self.shapes.get(&automatic(row)),
        }
    }
}

fn application_name(hash: u64) -> String {
    format!("app-{:08x}", hash >> 32)
}

/// The kind of a request, whatever its length.
pub fn kind(row: &Row) -> &'static str {
    match row.shape.api {
        Api::Embeddings | Api::OllamaEmbed => "embeddings",
        Api::Rerank => "rerank",
        Api::Transcriptions | Api::Translations => "transcription",
        _ if row.shape.tools > 0 => "tools",
        _ if row.shape.parts.iter().any(|part| part.is_media()) => "media",
        api if api.has_messages() => "chat",

        _ => "completion",
    }
}

/// A class from what a person would tell requests apart by: `chat-short`, `tools-long`,
/// `embeddings`.
pub fn automatic(row: &Row) -> String {
    let kind = kind(row);
    if !row.shape.api.continues_text() {
        return kind.into();
    }
    let length = match row.asked_input() {
        None => "unknown",
        Some(..MEDIUM_FROM) => "short",
        Some(MEDIUM_FROM..LONG_FROM) => "medium",
        Some(LONG_FROM..) => "long",
    };
    [kind, "-", length].concat()
}

/// The length by which an automatic class goes, such as `short` or `unknown`.
pub fn length_in(class: &str) -> Option<&str> {
    let (_, length) = class.split('@').next()?.rsplit_once('-')?;
    ["unknown", "short", "medium", "long"]
        .contains(&length)
        .then_some(length)
}

/// The name of the part of a class that goes to one model: `chat-short@llama-8b`.
pub fn with_model(class: &str, model: &str) -> Name {
    format!("{class}@{model}").into()
}

/// Whether `class` is the one that the user has named, or its part for one model.
pub fn includes(named: &str, class: &str) -> bool {
    class
        .strip_prefix(named)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('@'))
}

/// Finds the classes that hold several models. If those were pooled, a large model's latency would
/// hide a small model's regression.
#[derive(Default)]
pub struct ModelSplit {
    first_models: HashMap<Name, Name>,
    mixed: HashSet<Name>,
}

impl ModelSplit {
    pub fn splits_any(&self) -> bool {
        !self.mixed.is_empty()
    }

    pub fn add(&mut self, class: &Name, model: Option<&Name>) {
        let Some(model) = model else { return };
        match self.first_models.get(class) {
            Some(first) if first != model => drop(self.mixed.insert(class.clone())),
            Some(_) => {}
            None => drop(self.first_models.insert(class.clone(), model.clone())),
        }
    }

    /// The class in which a request is judged.
    pub fn class_of(&self, class: &Name, model: Option<&Name>) -> Name {
        match model {
            Some(model) if self.mixed.contains(class) => with_model(class, model),
            _ => class.clone(),
        }
    }
}

/// One `[[class]]` of a criteria file. A request matches if it meets every condition given.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub name: Name,
    #[serde(default)]
    header: BTreeMap<String, String>,
    path: Option<String>,
    model: Option<String>,
    api: Option<Api>,
    tools: Option<bool>,
    application: Option<String>,
    stream: Option<bool>,
    structured: Option<bool>,
    grammar: Option<GrammarKind>,
    media: Option<Media>,
    adapter: Option<String>,
    reasoning: Option<bool>,
    /// An option's name, or `name=value`.
    option: Option<String>,
    several_choices: Option<bool>,
    compression: Option<bool>,
    /// Whether at least half of the prompt was in the cache.
    cached: Option<bool>,
    /// The least turn. A request's turn is one more than the number of replies in its prompt.
    min_turn: Option<u32>,
    max_turn: Option<u32>,
    min_input_tokens: Option<u32>,
    max_input_tokens: Option<u32>,
    min_output_tokens: Option<u32>,
    max_output_tokens: Option<u32>,
}

/// Whether a request has any media, or which kind it has.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(
    untagged,
    expecting = "expected true, false, image, audio, video or file"
)]
enum Media {
    Any(bool),
    Kind(Part),
}

impl Rule {
    pub fn check(&self) -> Result<(), String> {
        if self.name.trim().is_empty() {
            return Err("a class needs a name".into());
        }
        if let Some(option) = &self.option {
            let pattern = option.split('=').next().unwrap_or_default();
            let names = Vec::from_iter(super::FieldId::all().map(|field| field.name));
            if !names.iter().any(|name| matches(pattern, name)) {
                return Err(
                    "it names an option that no request can have. Give one such as top_k \
                 or top_k=5"
                        .into(),
                );
            }
        }
        let ranges = [
            ("input_tokens", self.min_input_tokens, self.max_input_tokens),
            (
                "output_tokens",
                self.min_output_tokens,
                self.max_output_tokens,
            ),
            ("turn", self.min_turn, self.max_turn),
        ];
        match ranges
            .iter()
            .find(|(_, min, max)| min.zip(*max).is_some_and(|(min, max)| min > max))
        {
            Some((key, ..)) => Err(format!(
                "min_{key} is above max_{key}, so nothing can match. Swap them"
            )),
            None => Ok(()),
        }
    }

    fn needs_head(&self) -> bool {
        self.path.is_some() || !self.header.is_empty()
    }

    fn matches_properties(&self, row: &Row) -> bool {
        let shape = &row.shape;
        let has = |property| Property::of(row).contains(&property);
        let flags = [
            (self.structured, Property::Structured),
            (self.reasoning, Property::Reasoning),
            (self.several_choices, Property::SeveralChoices),
            (self.compression, Property::Compression),
        ];
        let has_option = |pattern: &str| {
            shape.parameters.iter().any(|option| {
                matches(pattern, &option.to_string()) && pattern.contains('=')
                    || matches(pattern, option.field.name) && !option.value.is_off()
            })
        };
        // Both sides of a comparison must put a request into one class, whatever their caches did.
        let cached_tokens = row.run.expected_cached_tokens.or(row.served.cached_tokens);
        let was_cached = is_cached(row.asked_input().unwrap_or(0), cached_tokens.unwrap_or(0));
        flags
            .into_iter()
            .all(|(wanted, property)| wanted.is_none_or(|wanted| wanted == has(property)))
            && self.grammar.is_none_or(|kind| shape.grammar == Some(kind))
            && self.media.is_none_or(|media| match media {
                Media::Any(wanted) => wanted == shape.parts.iter().any(|part| part.is_media()),
                Media::Kind(kind) => shape.parts.contains(&kind),
            })
            && (self.adapter.as_deref()).is_none_or(|pattern| {
                shape
                    .adapter
                    .as_deref()
                    .is_some_and(|name| matches(pattern, name))
            })
            && self.option.as_deref().is_none_or(has_option)
            && self.cached.is_none_or(|cached| cached == was_cached)
    }

    fn matches_row(&self, row: &Row) -> bool {
        let within = |tokens: Option<u32>, min: Option<u32>, max: Option<u32>| {
            min.is_none_or(|min| tokens.is_some_and(|tokens| tokens >= min))
                && max.is_none_or(|max| tokens.is_some_and(|tokens| tokens <= max))
        };
        let turn = 1 + row
            .shape
            .parts
            .iter()
            .filter(|part| **part == Part::Assistant)
            .count() as u32;
        let is_application = |name: &String| {
            row.shape
                .application()
                .is_some_and(|hash| matches(name, &application_name(hash)))
        };
        self.model.as_deref().is_none_or(|pattern| {
            row.shape
                .model
                .as_deref()
                .is_some_and(|model| matches(pattern, model))
        }) && self.api.is_none_or(|api| api == row.shape.api)
            && self
                .tools
                .is_none_or(|tools| tools == (row.shape.tools > 0))
            && self.application.as_ref().is_none_or(is_application)
            && self.stream.is_none_or(|stream| stream == row.shape.stream)
            && self.matches_properties(row)
            && within(Some(turn), self.min_turn, self.max_turn)
            && within(
                row.asked_input(),
                self.min_input_tokens,
                self.max_input_tokens,
            )
            && within(
                row.asked_output(),
                self.min_output_tokens,
                self.max_output_tokens,
            )
    }
}

/// Rules in the order of their file; the first that matches names the class.
#[derive(Clone, Debug, Default)]
pub struct Classes(pub Vec<Rule>);

/// For each rule, whether its header and path conditions held. Nothing else is kept of the
/// request's head.
#[derive(Debug, Default)]
pub struct HeadMatches(Vec<bool>);

impl Classes {
    pub fn match_head<'a>(
        &self,
        path: &str,
        header: impl Fn(&str) -> Option<&'a str>,
    ) -> HeadMatches {
        let holds = |rule: &Rule| {
            rule.path
                .as_deref()
                .is_none_or(|pattern| matches(pattern, path))
                && rule.header.iter().all(|(name, pattern)| {
                    header(name).is_some_and(|value| matches(pattern, value))
                })
        };
        HeadMatches(self.0.iter().map(holds).collect())
    }

    pub fn of_request(&self, head: &HeadMatches, row: &Row) -> Option<Name> {
        let mut rules = self.0.iter().zip(&head.0);
        rules
            .find(|(rule, head_matched)| **head_matched && rule.matches_row(row))
            .map(|(rule, _)| rule.name.clone())
    }

    /// Applies the rules to a stored row, which keeps its class if it matches none. Headers and
    /// paths are not stored, so a rule that needs one matches only the rows that already have its
    /// name.
    pub fn reclass(&self, row: &mut Row) {
        let applies =
            |rule: &&Rule| (!rule.needs_head() || rule.name == row.class) && rule.matches_row(row);
        if let Some(rule) = self.0.iter().find(applies) {
            row.class = rule.name.clone();
        }
    }

    pub fn needing_head(&self) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .filter(|rule| rule.needs_head())
            .map(|rule| &*rule.name)
    }
}

/// Matches a pattern in which `*` stands for any text.
pub fn matches(pattern: &str, text: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, last) = tail.rsplit_once('*').unwrap_or(("", tail));
    let inner = text
        .strip_prefix(head)
        .and_then(|rest| rest.strip_suffix(last));
    inner.is_some_and(|inner| {
        middle
            .split('*')
            .try_fold(inner, |rest, literal| Some(rest.split_once(literal)?.1))
            .is_some()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Measurement, Shape};

    fn rules() -> Classes {
        let rule = |text| toml::from_str(text).unwrap();
        Classes(vec![
            rule("name = 'search'\nheader = { x-team = 'search*' }\npath = '/v1/*/completions'"),
            rule("name = 'rag'\nmodel = '*70b*'\nmin_input_tokens = 2000"),
            rule("name = 'agent'\ntools = true\napi = 'chat'"),
        ])
    }

    #[test]
    fn a_rule_matches_each_property_that_an_explanation_can_name() {
        let plain = Row::default();
        let row = Row {
            shape: Shape {
                structured: true,
                grammar: Some(GrammarKind::Schema),
                parts: vec![Part::User, Part::Image],
                adapter: Some("sql-lora".into()),
                reasoning: true,
                n: Some(2),
                accept_encoding: vec![crate::trace::Encoding::Gzip],
                parameters: vec!["top_k=5".parse().unwrap()],
                ..Shape::default()
            },
            served: Measurement {
                input_tokens: Some(100),
                cached_tokens: Some(64),
                ..Measurement::default()
            },
            ..Row::default()
        };
        let holds = |condition: &str| {
            let rule: Rule = toml::from_str(&format!("name = 'a'\n{condition}")).unwrap();
            rule.check().unwrap();
            [rule.matches_row(&row), rule.matches_row(&plain)]
        };
        let conditions = "structured=true grammar='schema' media=true media='image' adapter='sql*' \
                          reasoning=true several_choices=true compression=true option='top_k' \
                          option='top_k=5' cached=true";
        for condition in conditions.split(' ') {
            assert_eq!(holds(condition), [true, false], "{condition}");
        }
        for condition in ["grammar='regex'", "media='audio'", "option='top_k=6'"] {
            assert_eq!(holds(condition), [false, false], "{condition}");
        }
    }

    #[test]
    fn the_first_rule_whose_every_condition_holds_names_the_class() {
        let row = Row {
            shape: Shape {
                model: Some("llama-70b-fp8".into()),
                tools: 1,
                ..Shape::default()
            },
            served: Measurement {
                input_tokens: Some(2000),
                ..Measurement::default()
            },
            ..Row::default()
        };
        let class = |team, row: &Row| {
            rules().of_request(&rules().match_head("/v1/chat/completions", |_| team), row)
        };
        assert_eq!(class(Some("search-eu"), &row).as_deref(), Some("search"));
        assert_eq!(class(Some("ads"), &row).as_deref(), Some("rag"));
        assert_eq!(
            class(
                None,
                &Row {
                    served: Measurement {
                        input_tokens: Some(1999),
                        ..row.served.clone()
                    },
                    ..row.clone()
                }
            )
            .as_deref(),
            Some("agent")
        );
        assert_eq!(class(None, &Row::default()), None);
    }

    #[test]
    fn reclassing_keeps_what_only_the_request_head_could_tell() {
        let row = |class: &str, tools| Row {
            class: class.into(),
            shape: Shape {
                tools,
                ..Shape::default()
            },
            ..Row::default()
        };
        let mut rows = [row("search", 1), row("old", 1), row("old", 0)];
        rows.iter_mut().for_each(|row| rules().reclass(row));
        assert_eq!(
            rows.map(|row| row.class.to_string()),
            ["search", "agent", "old"]
        );
    }

    #[test]
    fn automatic_classes_follow_api_tools_and_size() {
        let class = |api, tools, tokens| {
            automatic(&Row {
                shape: Shape {
                    api,
                    tools,
                    ..Shape::default()
                },
                served: Measurement {
                    input_tokens: Some(tokens),
                    ..Measurement::default()
                },
                ..Row::default()
            })
        };
        assert_eq!(class(Api::Chat, 0, 999), "chat-short");
        assert_eq!(class(Api::Messages, 2, 8_000), "tools-long");
        assert_eq!(class(Api::Completions, 0, 1_000), "completion-medium");
        assert_eq!(class(Api::Embeddings, 0, 5), "embeddings");
    }
}
