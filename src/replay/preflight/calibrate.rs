//! The pre-flight's last step: a few tiny requests whose `usage` reveals the template. Each probe
//! differs from the first in one thing, and only what the trace uses is probed.

use std::collections::BTreeSet;
use std::time::Duration;

use rand::seq::SliceRandom;

use super::options::OptionNeeds;
use super::probe::{Prober, SHORT, SMALL_CAP, text};
use super::server::Server;
use super::template::{Limits, Template, ToolOverhead};
use crate::dispatch::Demand;
use crate::error::Result;
use crate::replay::prompt::media::Medium;
use crate::replay::send::target::Target;
use crate::trace::{Api, CacheCount, Name, Part, Row};
use crate::wire::outgoing::{Message, Outgoing};
use crate::wire::{Observed, words};

/// The number of words in one probe of the vocabulary. The first probe has every fourth word of the
/// list, and the others follow only if those are not one token each.
const VOCABULARY_SAMPLE: u32 = 128;
/// At most this many adapters, and this many embedding dimensions, are probed. The rest are not
/// reissued, and the run says so.
const MAX_VALUE_PROBES: usize = 512;
/// An input longer than this is not sent only to see whether it fits.
const MAX_INPUT_PROBE: u32 = 65_536;
const MAX_PROBES_OF_A_MEDIUM: usize = 6;

/// What the rows for one model and API make use of.
#[derive(Clone, Default)]
pub struct Needs {
    pub prompts: PromptNeeds,
    pub options: OptionNeeds,
    /// The output tokens of the rows whose steps in production are known, and those steps.
    recorded_tokens: f64,
    recorded_steps: f64,
}

impl Needs {
    pub fn add(&mut self, row: &Row, demand: Demand, api: Api) {
        self.prompts.add(row, demand);
        self.options.add(row, api);
        if let Some(per_step) = row.recorded_tokens_per_step() {
            self.recorded_tokens += f64::from(demand.output);
            self.recorded_steps += f64::from(demand.output) / per_step;
        }
    }

    /// Whether a template that was measured for these needs also serves `other`.
    pub fn covers(&self, other: &Self) -> bool {
        self.prompts.covers(&other.prompts) && self.options.covers(&other.options)
    }

    pub fn recorded_tokens_per_step(&self) -> Option<f64> {
        (self.recorded_steps > 0.0).then(|| self.recorded_tokens / self.recorded_steps)
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct PromptNeeds {
    pub system: bool,
    pub turns: bool,
    pub tool_results: bool,
    reasoning: bool,
    tools: bool,
    structured: bool,
    n: bool,
    streams: bool,
    has_short_replies: bool,
    media: BTreeSet<Medium>,
    adapters: BTreeSet<Name>,
    dimensions: BTreeSet<u32>,
    base64: bool,
    longest_output: u32,
    /// The tokens of the longest input to embed or rank, estimated from its share of the bytes.
    longest_input: u32,
}

impl PromptNeeds {
    fn add(&mut self, row: &Row, demand: Demand) {
        self.has_short_replies |=
            row.shape.api.generates() && demand.output < SMALL_CAP * row.sequences();
        self.adapters.extend(row.shape.adapter.clone());
        self.dimensions.extend(row.shape.dimensions);
        self.base64 |= row.shape.base64;
        self.longest_output = self
            .longest_output
            .max(demand.output.div_ceil(row.sequences()));
        if !row.shape.api.generates() {
            let bytes = || row.shape.part_bytes.iter().copied().map(u64::from);
            let longest = (u64::from(demand.input) * bytes().max().unwrap_or(1))
                .div_ceil(bytes().sum::<u64>().max(1));
            self.longest_input = self.longest_input.max(longest as u32);
        }
        self.system |= row.shape.tools > 0 || row.shape.parts.contains(&Part::System);
        self.turns |= row.shape.parts.contains(&Part::Assistant)
            || row
                .shape
                .parts
                .iter()
                .filter(|part| **part == Part::Input)
                .nth(1)
                .is_some();
        self.tools |= row.shape.tools > 0;
        self.reasoning |= row.shape.parts.contains(&Part::Reasoning);
        self.structured |= row.shape.structured && row.shape.grammar.is_none();
        self.n |= row.shape.n > Some(1);
        self.streams |= row.shape.stream;
        self.media.extend(Medium::unpadded(row));
    }

    fn covers(&self, other: &Self) -> bool {
        // The lengths only size two probes, and a warm-up or a run shows what those would.
        *self
            == Self {
                longest_output: self.longest_output,
                longest_input: self.longest_input,
                has_short_replies: self.has_short_replies || other.has_short_replies,
                ..other.clone()
            }
            && other.longest_input <= self.longest_input
    }
}

pub async fn calibrate(
    target: &Target,
    server: &Server,
    model: &str,
    api: Api,
    Needs {
        prompts: needs,
        options,
        ..
    }: &Needs,
) -> Result<Template> {
    let template = Template::unmeasured(model, api, server.dialect.field_choices("/v1")[0]);
    let mut prober = Prober {
        target,
        server,
        template,
        stream: needs.streams && api.generates(),
    };
    let first = prober.agree_on_fields().await?;
    prober.template.limits = server.limits_of(target, model).await;
    if api.generates() {
        prober
            .probe_output_lengths(&first, needs.longest_output)
            .await;
    }
    if api == Api::Responses
        && needs.has_short_replies
        && !prober.takes(|probe| probe.max_tokens = 1).await?
    {
        prober.template.least_cap = SMALL_CAP;
    }
    prober.try_required_calls(options).await?;
    let mut plain = 0;
    if api.transcribes() {
        // The prompt is a sound, whose length needs no calibration.
        prober.template.calibrated = true;
    } else {
        plain = prober.measure(needs).await?;
    }
    prober.try_values(needs).await?;
    prober.try_options(options, plain).await?;
    if !api.generates() && prober.template.limits == Limits::default() {
        prober.template.limits.prompt = prober.find_input_limit(needs.longest_input).await?;
    }
    let mut template = prober.template;
    if needs.turns && api.has_messages() {
        let counted = target
            .count_tokens(
                server.dialect,
                model,
                words::word(0),
                Duration::from_secs(5),
            )
            .await;
        template.tokenize_offset = counted.map(|tokens| tokens.saturating_sub(1));
    }
    Ok(template)
}

/// The tokens of the plain probe, against which every other probe is measured.
#[derive(Clone, Copy)]
struct Baseline {
    /// The tokens of the whole prompt; zero if the server gives no count.
    plain: i64,
    /// The tokens of the words in one short message.
    short: i64,
}

impl Baseline {
    /// What the template adds to a probe of `tokens` that has `more_messages` than the plain one.
    fn overhead(self, tokens: Option<i64>, more_messages: i64) -> Option<i64> {
        Some(tokens? - self.plain - more_messages * self.short)
    }
}

impl Prober<'_> {
    /// The reply to the plain probe after `change`; `None` if the server refuses it.
    pub(super) async fn reply_to<'a>(
        &'a self,
        change: impl FnOnce(&mut Outgoing<'a>),
    ) -> Result<Option<Observed>> {
        let mut request = self.plain(text(SHORT));
        change(&mut request);
        let ended = self.send(request).await?;
        if ended.is_ok() {
            return Ok(Some(ended.observed));
        }
        // The change caused the failure only if the server still serves the probe without it.
        let control = self.send(self.plain(text(SHORT))).await?;
        if control.is_ok() {
            Ok(None)
        } else {
            Err(self.refusal(&control))
        }
    }

    /// The prompt tokens of the plain probe after `change`. Zero if the server gives no count, and
    /// `None` if it refuses the probe.
    pub(super) async fn tokens<'a>(
        &'a self,
        change: impl FnOnce(&mut Outgoing<'a>),
    ) -> Result<Option<i64>> {
        Ok(self
            .reply_to(change)
            .await?
            .map(|observed| observed.input_tokens.map_or(0, i64::from)))
    }

    async fn takes<'a>(&'a self, change: impl FnOnce(&mut Outgoing<'a>)) -> Result<bool> {
        Ok(self.reply_to(change).await?.is_some())
    }

    /// The prompt tokens with a message of `role` before the user's; `None` if the server refuses
    /// it, or if its template drops it, so that more words make no more tokens.
    async fn tokens_with_role(&self, role: Part) -> Result<Option<i64>> {
        let with_words = |words| {
            move |probe: &mut Outgoing| match role {
                Part::System => probe
                    .messages
                    .insert(0, Message::of_text(role, text(words))),
                _ => probe.messages.extend([
                    Message::of_text(role, text(words)),
                    Message::of_text(Part::User, text(SHORT)),
                ]),
            }
        };
        let Some(tokens) = self.tokens(with_words(SHORT)).await? else {
            return Ok(None);
        };
        let is_dropped = tokens > 0 && self.tokens(with_words(4 * SHORT)).await? == Some(tokens);
        Ok((!is_dropped).then_some(tokens))
    }

    async fn try_values(&mut self, needs: &PromptNeeds) -> Result<()> {
        for adapter in needs.adapters.iter().take(MAX_VALUE_PROBES) {
            if self.takes(|probe| probe.adapter = Some(adapter)).await? {
                self.template.adapters.insert(adapter.clone());
            }
        }
        if !self.template.adapters.is_empty() {
            self.template.takes_any_adapter = self
                .takes(|probe| probe.adapter = Some("tailgate-no-such-adapter"))
                .await?;
        }
        for &dimensions in needs.dimensions.iter().take(MAX_VALUE_PROBES) {
            if self
                .takes(|probe| probe.dimensions = Some(dimensions))
                .await?
            {
                self.template.dimensions.insert(dimensions);
            }
        }
        self.template.takes_base64 =
            needs.base64 && self.takes(|probe| probe.base64 = true).await?;
        Ok(())
    }

    /// Searches for the longest input that a server takes; `None` if it takes the trace's longest.
    /// The probes are cheap, since nothing is generated.
    async fn find_input_limit(&self, longest: u32) -> Result<Option<u32>> {
        let around = self.template.base.max(0) as u32
            + if self.template.api == Api::Rerank {
                SHORT
            } else {
                0
            };
        let fits = async |tokens: u32| {
            let input = Message::of_text(
                Part::User,
                text(self.template.words_in(tokens.saturating_sub(around)).max(1)),
            );
            self.takes(|probe| *probe.messages.last_mut().expect("a probe has an input") = input)
                .await
        };
        let mut taken = around + SHORT;
        let mut refused = longest.min(MAX_INPUT_PROBE);
        if refused <= taken || fits(refused).await? {
            return Ok(None);
        }
        while refused - taken > 1 {
            let middle = taken.midpoint(refused);
            if fits(middle).await? {
                taken = middle;
            } else {
                refused = middle;
            }
        }
        Ok(Some(taken))
    }

    /// Gives the prompt tokens of the plain probe, or zero if the server gives no count.
    async fn measure(&mut self, needs: &PromptNeeds) -> Result<i64> {
        let api = self.template.api;
        let plain = self.tokens(|_| {}).await?.unwrap_or(0);
        self.template.calibrated = plain > 0;
        if self.template.calibrated {
            self.fit_vocabulary(plain).await?;
        }
        let short = if plain > 0 {
            self.template.tokens_in(SHORT)
        } else {
            0
        };
        let baseline = Baseline { plain, short };
        let words_per_input = if api == Api::Rerank { 2 } else { 1 };
        self.template.base = plain - words_per_input * short;

        if needs.system && api.has_messages() {
            let tokens = self.tokens_with_role(Part::System).await?;
            self.template.takes_system = tokens.is_some();
            self.template.system = baseline.overhead(tokens, 1).unwrap_or(0);
        }
        if needs.turns && api.has_messages() {
            let tokens = self.tokens_with_role(Part::Assistant).await?;
            self.template.takes_assistant = tokens.is_some();
            self.template.per_turn = baseline.overhead(tokens, 2).unwrap_or(0);
        } else if needs.turns {
            let tokens = self
                .tokens(|probe| {
                    probe
                        .messages
                        .push(Message::of_text(Part::Input, text(SHORT)))
                })
                .await?;
            self.template.per_turn = baseline.overhead(tokens, words_per_input).unwrap_or(0);
        }
        if needs.tools && api.has_messages() {
            self.template.tools = self.measure_tools(baseline).await?;
        }
        if needs.tool_results && api.has_messages() && self.template.takes_assistant {
            self.template.tool_steps = self.measure_tool_steps().await?;
        }
        if needs.reasoning && self.template.tool_steps.is_some() {
            self.template.reasoning = self.measure_reasoning().await?;
        }
        if needs.structured && self.template.structured.is_some() {
            let tokens = self.tokens(|probe| probe.structured = true).await?;
            self.template.structured = baseline.overhead(tokens, 0);
        }
        if needs.n && self.template.takes_n {
            self.template.takes_n = self.takes(|probe| probe.n = 2).await?;
        }
        if api.has_messages() {
            self.measure_media(Part::Image, needs, baseline).await?;
        }
        if api == Api::Chat {
            self.measure_media(Part::Audio, needs, baseline).await?;
            self.measure_media(Part::Video, needs, baseline).await?;
        }
        Ok(plain)
    }

    /// Gives `None` if the server refuses tools or leaves them out of the prompt.
    async fn measure_tools(&self, baseline: Baseline) -> Result<Option<ToolOverhead>> {
        let one = self.tokens(|probe| probe.tools = vec![text(SHORT)]).await?;
        let three = self
            .tokens(|probe| probe.tools = vec![text(SHORT); 3])
            .await?;
        let (Some(one), Some(three)) = (baseline.overhead(one, 1), baseline.overhead(three, 3))
        else {
            return Ok(None);
        };
        let each = (three - one) / 2;
        Ok((each >= 0).then_some(ToolOverhead {
            once: one - each,
            each,
        }))
    }

    /// Probes a few of the trace's media of one kind, spread evenly from the smallest to the
    /// largest.
    async fn measure_media(
        &mut self,
        kind: Part,
        needs: &PromptNeeds,
        baseline: Baseline,
    ) -> Result<()> {
        let mut media: Vec<Medium> = needs
            .media
            .iter()
            .copied()
            .filter(|medium| medium.kind() == kind)
            .collect();
        media.sort_by_key(|medium| medium.amount());
        let probes = media.len().min(MAX_PROBES_OF_A_MEDIUM);
        for medium in
            (0..probes).map(|probe| media[probe * (media.len() - 1) / (probes - 1).max(1)])
        {
            let with_medium = self
                .tokens(|probe| probe.messages[0].pieces.push(medium.piece(rand::random())))
                .await?;
            let Some(tokens) = baseline.overhead(with_medium, 0) else {
                break;
            };
            let is_dropped = baseline.plain != 0 && tokens <= 0;
            if is_dropped {
                break;
            }
            self.template
                .media_tokens
                .entry(kind)
                .or_default()
                .insert(medium.amount(), tokens);
        }
        Ok(())
    }

    /// Finds the tokens that a word takes on average. Words go in batches that any context holds,
    /// and in an order that was never sent, so these probes also test the server's count of
    /// cached tokens.
    async fn fit_vocabulary(&mut self, plain: i64) -> Result<()> {
        let batches = words::COUNT as u64 / u64::from(VOCABULARY_SAMPLE);
        let mut tokens = 0;
        let mut sent = 0;
        for batch in 0..batches {
            let mut sample: Vec<_> = (0..u64::from(VOCABULARY_SAMPLE))
                .map(|index| words::word(index * batches + batch))
                .collect();
            sample.shuffle(&mut rand::rng());
            let replace = |probe: &mut Outgoing| {
                let last = probe.messages.len() - 1;
                probe.messages[last] = Message::of_text(Part::User, sample.join(" "));
            };
            let Some(reply) = self.reply_to(replace).await? else {
                break;
            };
            let Some(served) = reply
                .input_tokens
                .map(i64::from)
                .filter(|served| *served > plain)
            else {
                break;
            };
            match reply.cached_tokens.map_or(0, i64::from) {
                cached if cached > served => {
                    self.template.cache_count = Some(CacheCount::OverThePrompt)
                }
                cached if cached > plain.midpoint(served) => {
                    self.template.cache_count = Some(CacheCount::NotPrefixHits)
                }
                _ => {}
            }
            tokens += served - plain;
            sent += i64::from(VOCABULARY_SAMPLE - SHORT);
            if tokens == sent {
                break;
            }
        }
        self.template.tokens_per_word = if sent == 0 {
            1.0
        } else {
            tokens as f64 / sent as f64
        };
        Ok(())
    }
}
