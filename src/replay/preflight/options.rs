//! Tries the trace's options and grammars on the server: which it takes, whether they leave the
//! length of a reply to us, and how many tokens they add to the prompt.

use std::collections::{BTreeMap, BTreeSet};

use super::probe::{Prober, SHORT, SMALL_CAP, text};
use super::template::{GrammarSupport, OutputLengths, ToolOverhead};
use crate::error::Result;
use crate::replay::prompt::options::{
    combination, grammar_in, sampling_combination, takes_cache_marks,
};
use crate::trace::{Api, FieldId, GrammarKind, Parameter, Part, Row};
use crate::wire::options::grammar::MadeUpGrammar;
use crate::wire::options::translate;
use crate::wire::outgoing::{Message, Outgoing, Piece};

/// After this many combinations of options, only those with a field that is new are tried.
const MOST_COMBINATIONS: usize = 32;
/// A grammar or a call that could end would end within this many tokens.
const CAP_PAST_AN_END: u32 = 48;
const LARGE_GRAMMAR_BYTES: u32 = 1000;
const QUESTION_FOR_JSON: &str =
    r#"Reply with the JSON {"a" 1} with its colon put back and nothing else"#;

/// Options that differ only in their numbers, with the lowest and the highest of each.
#[derive(Clone)]
struct Combination {
    lowest: Vec<Parameter>,
    highest: Vec<Parameter>,
    has_tools: bool,
}

impl Combination {
    fn widen(&mut self, parameters: &[Parameter]) {
        for given in parameters {
            let pairs = self.lowest.iter_mut().zip(&mut self.highest);
            for (low, high) in pairs.filter(|(low, _)| low.field == given.field) {
                if given.value < low.value {
                    low.value = given.value;
                }
                if given.value > high.value {
                    high.value = given.value;
                }
            }
        }
    }
}

#[derive(Clone, Default)]
pub struct OptionNeeds {
    /// By `combination`, and by whether the reply streams.
    combinations: BTreeMap<(u64, bool), Combination>,
    grammars: BTreeSet<(GrammarKind, FieldId)>,
    has_cache_marks: bool,
    /// The options of one request, for each `sampling_combination`.
    examples: BTreeMap<u64, Vec<Parameter>>,
}

impl OptionNeeds {
    pub fn add(&mut self, row: &Row, api: Api) {
        self.grammars.extend(grammar_in(row, api));
        self.has_cache_marks |= !row.shape.cache_marks.is_empty();
        let parameters =
            translate::parameters(&row.shape.parameters, row.shape.api, api).parameters;
        self.examples
            .entry(sampling_combination(&parameters))
            .or_insert_with(|| parameters.clone());
        if parameters.is_empty() {
            return;
        }
        let has_tools = row.shape.tools > 0;
        let key = (combination(&parameters, has_tools), row.shape.stream);
        let new = || Combination {
            lowest: parameters.clone(),
            highest: parameters.clone(),
            has_tools,
        };
        self.combinations
            .entry(key)
            .or_insert_with(new)
            .widen(&parameters);
    }

    /// Those with the fewest options come first.
    pub fn examples(&self) -> impl Iterator<Item = (u64, Vec<Parameter>)> {
        let mut examples = Vec::from_iter(self.examples.clone());
        examples.sort_by_key(|(_, parameters)| parameters.len());
        examples.into_iter()
    }

    pub fn covers(&self, other: &Self) -> bool {
        other
            .combinations
            .keys()
            .all(|key| self.combinations.contains_key(key))
            && other.grammars.is_subset(&self.grammars)
            && (self.has_cache_marks || !other.has_cache_marks)
    }
}

/// A probe with options. Some are refused without tools, or on a stream.
#[derive(Clone, Copy)]
struct Trial<'a> {
    parameters: &'a [Parameter],
    tools: usize,
    stream: bool,
}

impl Trial<'_> {
    fn apply(self, probe: &mut Outgoing) {
        probe.parameters = self.parameters.into();
        probe.tools = vec![text(SHORT); self.tools];
        probe.stream = self.stream && probe.api.generates();
        probe.max_tokens = SMALL_CAP;
    }
}

/// Whether a reply began a JSON value and did not finish it.
fn is_unfinished_json(text: &str) -> bool {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<serde::de::IgnoredAny>();
    values
        .next()
        .is_none_or(|value| value.is_err_and(|error| error.is_eof()))
}

impl Prober<'_> {
    /// Whether a probe with this cap got fewer tokens, on a server that otherwise gives them all.
    fn ended_early(&self, tokens: Option<u32>) -> bool {
        matches!(self.template.output_lengths, OutputLengths::Exact(_))
            && tokens < Some(CAP_PAST_AN_END)
    }

    /// A required call must not end its reply, so it needs other tools. They go into every request,
    /// which keeps the prefixes shared. Call this before the tools are measured.
    pub(super) async fn try_required_calls(&mut self, needs: &OptionNeeds) -> Result<()> {
        let mut calls: Vec<(Parameter, bool)> = Vec::new();
        for ((_, stream), combination) in &needs.combinations {
            let call = combination
                .lowest
                .iter()
                .find(|parameter| parameter.field.name == "tool_choice");
            if let Some(call) = call
                && !calls.contains(&(*call, *stream))
            {
                calls.push((*call, *stream));
            }
        }
        self.template.options.has_endless_tools = !calls.is_empty();
        for (call, stream) in calls {
            let change = |probe: &mut Outgoing| {
                Trial {
                    parameters: &[call],
                    tools: 1,
                    stream,
                }
                .apply(probe);
                probe.max_tokens = CAP_PAST_AN_END;
            };
            let reply = self.reply_to(change).await?;
            if reply.is_none_or(|reply| self.ended_early(reply.output_tokens)) {
                self.template.options.has_endless_tools = false;
                self.template.options.refused.insert(call.field);
                break;
            }
        }
        Ok(())
    }

    /// `plain` is the prompt tokens of the plain probe.
    pub(super) async fn try_options(&mut self, needs: &OptionNeeds, plain: i64) -> Result<()> {
        let mut tried = BTreeSet::new();
        for (number, (&(key, stream), combination)) in needs.combinations.iter().enumerate() {
            let known = tried.len();
            tried.extend(combination.lowest.iter().map(|parameter| parameter.field));
            if number >= MOST_COMBINATIONS && tried.len() == known {
                continue;
            }
            let tools = usize::from(combination.has_tools && self.template.tools.is_some());
            let trial = |parameters| Trial {
                parameters,
                tools,
                stream,
            };
            if combination.lowest != combination.highest {
                self.leave_out_refused(trial(&combination.lowest)).await?;
            }
            let (taken, tokens) = self.leave_out_refused(trial(&combination.highest)).await?;
            if let Some(tokens) = tokens.filter(|_| plain > 0) {
                let overhead = self
                    .overhead_of(
                        Trial {
                            parameters: &taken,
                            tools,
                            stream,
                        },
                        tokens - plain,
                    )
                    .await?;
                self.template.options.overheads.insert(key, overhead);
            }
        }
        for &(kind, field) in &needs.grammars {
            if let Some(support) = self.try_grammar(kind, field, plain).await? {
                self.template
                    .options
                    .grammars
                    .insert((kind, field), support);
            }
        }
        if needs.has_cache_marks && takes_cache_marks(self.template.api) {
            self.template.options.cache_mark = self.try_cache_mark(plain).await?;
        }
        Ok(())
    }

    /// Notes which options the server refuses. Gives the others, and the prompt's tokens with them.
    async fn leave_out_refused(
        &mut self,
        trial: Trial<'_>,
    ) -> Result<(Vec<Parameter>, Option<i64>)> {
        let is_open =
            |parameter: &Parameter| !self.template.options.refused.contains(&parameter.field);
        let mut left: Vec<Parameter> = trial.parameters.iter().copied().filter(is_open).collect();
        let tokens_with = async |parameters: &[Parameter]| {
            self.tokens(|probe| {
                Trial {
                    parameters,
                    ..trial
                }
                .apply(probe)
            })
            .await
        };
        if let Some(tokens) = tokens_with(&left).await? {
            return Ok((left, Some(tokens)));
        }
        // One option may need another, so those that were refused get a second try.
        let mut taken: Vec<Parameter> = Vec::new();
        let mut tokens = None;
        for _ in 0..2 {
            for field in left
                .iter()
                .map(|parameter| parameter.field)
                .collect::<BTreeSet<_>>()
            {
                let of_field = left.iter().filter(|parameter| parameter.field == field);
                let more: Vec<Parameter> = taken.iter().chain(of_field).copied().collect();
                if let Some(counted) = tokens_with(&more).await? {
                    (taken, tokens) = (more, Some(counted));
                    left.retain(|parameter| parameter.field != field);
                }
            }
        }
        self.template
            .options
            .refused
            .extend(left.iter().map(|parameter| parameter.field));
        Ok((taken, tokens))
    }

    /// What options add to a prompt, given that their probe had `added` more tokens than the plain
    /// one. A template may word reasoning or strict tools.
    async fn overhead_of(&self, trial: Trial<'_>, added: i64) -> Result<ToolOverhead> {
        let Some(tools) = self.template.tools.filter(|_| trial.tools > 0) else {
            return Ok(ToolOverhead {
                once: added,
                each: 0,
            });
        };
        let per_tool = tools.each + self.template.tokens_in(SHORT);
        let with_one = added - tools.once - per_tool;
        let mut each = 0;
        if with_one != 0
            && let Some(one) = self.tokens(|probe| trial.apply(probe)).await?
            && let Some(three) = self
                .tokens(|probe| Trial { tools: 3, ..trial }.apply(probe))
                .await?
        {
            each = (three - one) / 2 - per_tool;
        }
        Ok(ToolOverhead {
            once: with_one - each,
            each,
        })
    }

    async fn try_grammar(
        &self,
        mut kind: GrammarKind,
        mut field: FieldId,
        plain: i64,
    ) -> Result<Option<GrammarSupport>> {
        let with = |kind, field, bytes| {
            move |probe: &mut Outgoing| {
                probe.structured = true;
                let seed = rand::random();
                probe.grammar = Some(MadeUpGrammar {
                    kind,
                    field,
                    bytes,
                    seed,
                    is_strict: false,
                    choices: 2,
                });
            }
        };
        if kind == GrammarKind::Json && !self.goes_on_after_json(with(kind, field, 0)).await? {
            kind = GrammarKind::Schema;
            let Some(for_schemas) = translate::grammar_field(field, kind, self.template.api) else {
                return Ok(None);
            };
            field = for_schemas;
        }
        let Some(small) = self.tokens(with(kind, field, 0)).await? else {
            return Ok(None);
        };
        // Most servers keep a grammar out of the prompt.
        let mut large = small;
        if small != plain {
            large = self
                .tokens(with(kind, field, LARGE_GRAMMAR_BYTES))
                .await?
                .unwrap_or(small);
        }
        Ok(Some(GrammarSupport {
            kind,
            field,
            least_tokens: small - plain,
            tokens_per_byte: (large - plain) as f64 / f64::from(LARGE_GRAMMAR_BYTES),
        }))
    }

    /// Any JSON can end after two tokens. It is sent as it was only if the server is seen to
    /// generate past that end, or cannot be held to a length anyway.
    async fn goes_on_after_json(&self, add_grammar: impl FnOnce(&mut Outgoing)) -> Result<bool> {
        let change = |probe: &mut Outgoing| {
            add_grammar(probe);
            probe.messages = vec![Message::of_text(Part::User, QUESTION_FOR_JSON.into())];
            probe.max_tokens = CAP_PAST_AN_END;
        };
        let Some(reply) = self.reply_to(change).await? else {
            return Ok(false);
        };
        let is_forced = matches!(self.template.output_lengths, OutputLengths::Exact(_));
        Ok(
            !is_forced
                || !self.ended_early(reply.output_tokens) && !is_unfinished_json(&reply.text),
        )
    }

    /// The tokens that a mark within a message adds, where a template joins the two texts.
    async fn try_cache_mark(&self, plain: i64) -> Result<Option<i64>> {
        let split = |probe: &mut Outgoing| {
            let message = &mut probe.messages[0];
            message.mark_for_caching();
            message.pieces.push(Piece::Text(text(SHORT)));
        };
        let more_words = if plain > 0 {
            self.template.tokens_in(SHORT)
        } else {
            0
        };
        Ok(self
            .tokens(split)
            .await?
            .map(|tokens| tokens - plain - more_words))
    }
}
