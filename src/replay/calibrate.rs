//! The pre-flight's second step: a few tiny requests whose `usage` reveals the template. Each probe
//! differs from the first in one thing, and only what the trace uses is probed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::exchange::{Ended, Exchange};
use super::image::Image;
use super::server::{self, Server};
use super::target::{self, Target};
use super::template::Template;
use crate::error::{Error, Result};
use crate::net::signal::Flag;
use crate::trace::{Api, Outcome, Part, Row};
use crate::wire::outgoing::{Message, Outgoing, Piece};
use crate::wire::{Observed, words};

/// The words in each message of a probe.
const SHORT: u32 = 4;
/// The words that the vocabulary is tried on: every fourth of the list, and all if those do not fit.
const VOCABULARY_SAMPLE: u32 = 128;
/// OpenAI's Responses API takes no smaller cap.
const FORCED_TOKENS: u32 = 16;
const MAX_IMAGE_PROBES: usize = 6;

/// What the rows for one model and API make use of.
#[derive(Clone, Default, PartialEq)]
pub struct Needs {
    system: bool,
    turns: bool,
    tools: bool,
    structured: bool,
    n: bool,
    streams: bool,
    images: BTreeSet<Image>,
}

impl Needs {
    pub fn add(&mut self, row: &Row) {
        self.system |= row.tools > 0 || row.parts.contains(&Part::System);
        self.turns |= row.parts.contains(&Part::Assistant)
            || row.parts.iter().filter(|part| **part == Part::Input).nth(1).is_some();
        self.tools |= row.tools > 0;
        self.structured |= row.structured;
        self.n |= row.n > Some(1);
        self.streams |= row.stream;
        let size = |sizes: &[u32], index: usize| sizes.get(index).copied().unwrap_or(0);
        let images = row.parts.iter().filter(|part| **part == Part::Image).enumerate();
        self.images.extend(images.map(|(index, _)| {
            Image::new(size(&row.image_widths, index), size(&row.image_heights, index), 0)
        }));
    }
}

struct Prober<'a> {
    target: &'a Target,
    server: &'a Server,
    template: Template,
    stream: bool,
}

fn text(count: u32) -> String {
    let mut text = String::new();
    words::append(&mut text, rand::random(), count);
    text
}

fn message(role: Part, text: String) -> Message {
    Message { role, pieces: vec![Piece::Text(text)] }
}

pub async fn calibrate(
    target: &Target,
    server: &Server,
    model: &str,
    api: Api,
    needs: &Needs,
) -> Result<Template> {
    let mut prober = Prober {
        target,
        server,
        template: Template::unmeasured(model, api, server.dialect),
        stream: needs.streams && api.generates(),
    };
    let first = prober.agree_on_fields().await?;
    prober.template.forces_length = !api.generates()
        || prober.template.fields.ignore_eos
            && first.output_tokens.or(first.estimated_output_tokens) >= Some(FORCED_TOKENS);
    prober.measure(needs).await?;
    let mut template = prober.template;
    template.context = server.context_of(target, model).await;
    if needs.turns && api.has_messages() {
        let counted =
            target.count_tokens(server.dialect, model, words::word(0), Duration::from_secs(5)).await;
        template.tokenize_offset = counted.map(|tokens| tokens.saturating_sub(1));
    }
    Ok(template)
}

impl Prober<'_> {
    fn plain(&self, user_text: String) -> Outgoing<'_> {
        let Template { api, model, fields, .. } = &self.template;
        let query = (*api == Api::Rerank).then(|| message(Part::Query, text(SHORT)));
        Outgoing {
            api: *api,
            model,
            server: *fields,
            stream: self.stream,
            max_tokens: if *api == Api::Responses { FORCED_TOKENS } else { 2 },
            n: 1,
            structured: false,
            tools: Vec::new(),
            tool_choice: None,
            messages: query.into_iter().chain([message(Part::User, user_text)]).collect(),
        }
    }

    async fn send(&self, request: Outgoing<'_>) -> Result<Observed> {
        let mut message =
            target::Message::post(request.path(), request.into_body(&self.target.options.extra_body));
        // A recorder in front of the server then keeps probes apart from the traffic.
        message.class = Some(hyper::header::HeaderValue::from_static("tailgate-preflight"));
        let exchange = Exchange { api: self.template.api, message, cancel: None, keep_text: false };
        match exchange.run(self.target, Instant::now(), &Flag::default(), ()).await {
            Ended { failure: Some(failure), .. } => Err(server::unreachable(self.target, &failure)),
            ended => Ok(ended.observed),
        }
    }

    /// Sends a probe until it is answered or refused. A flaky server is a finding for the run itself.
    async fn send_patiently(&self, request: Outgoing<'_>) -> Result<Observed> {
        let mut observed = self.send(request.clone()).await?;
        for _ in 0..7 {
            if matches!(observed.outcome, Some(Outcome::Ok | Outcome::Timeout))
                || matches!(observed.status, Some(300..429 | 501))
            {
                break;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
            observed = self.send(request.clone()).await?;
        }
        Ok(observed)
    }

    /// Finds the best fields that the server takes, with a prompt that invites a short answer.
    async fn agree_on_fields(&mut self) -> Result<Observed> {
        let mut last = Observed::default();
        for fields in self.server.dialect.field_choices() {
            self.template.fields = fields;
            last = self
                .send_patiently(Outgoing {
                    max_tokens: FORCED_TOKENS,
                    ..self.plain("Answer with one word: is ice cold?".into())
                })
                .await?;
            if last.outcome == Some(Outcome::Ok) {
                return Ok(last);
            }
            if !matches!(last.status, Some(400 | 422)) && last.outcome != Some(Outcome::StreamError) {
                break;
            }
        }
        Err(self.refusal(&last))
    }

    fn refusal(&self, observed: &Observed) -> Error {
        let (url, Template { model, api, .. }, listed) =
            (self.target.client.url(), &self.template, &self.server.models);
        let what = match (observed.outcome, observed.status) {
            (_, Some(status @ (401 | 403))) => return server::unauthorised(self.target, status),
            (Some(Outcome::HttpError), Some(status)) => format!("HTTP {status}"),
            (outcome, _) => outcome.unwrap_or(Outcome::Timeout).to_string(),
        };
        let remedy = match observed.status {
            Some(400 | 404 | 422) if !listed.is_empty() && !listed.iter().any(|name| **name == **model) => {
                format!(
                    "It lists {}: choose with --model NAME, or --model RECORDED=NAME",
                    listed[..listed.len().min(8)].join(", ").escape_debug()
                )
            }
            Some(300..400) => "It redirects; give the final URL".into(),
            Some(404 | 405 | 501) if api.generates() => {
                "Check the URL's path, or reissue in another API with --api".into()
            }
            Some(404 | 405 | 501) => "Leave such requests out with `tailgate convert --class`".into(),
            Some(429 | 503 | 529) => "It is busy or still loading; try again when it is ready".into(),
            _ => "Its log will say why; --dialect and --extra-body change what is sent".into(),
        };
        Error::runtime(format!(
            "{url} does not serve a small {api} request for model `{}` ({what}). {remedy}",
            model.escape_debug()
        ))
    }

    /// The prompt tokens of the plain probe after `change`; `None` if the server refuses it. Zero if
    /// it gives no count.
    async fn tokens(&self, change: impl FnOnce(&mut Outgoing)) -> Result<Option<i64>> {
        let mut request = self.plain(text(SHORT));
        change(&mut request);
        let observed = self.send_patiently(request).await?;
        Ok((observed.outcome == Some(Outcome::Ok)).then(|| observed.input_tokens.map_or(0, i64::from)))
    }

    async fn measure(&mut self, needs: &Needs) -> Result<()> {
        let api = self.template.api;
        let plain = self.tokens(|_| {}).await?.unwrap_or(0);
        self.template.calibrated = plain > 0;
        if self.template.calibrated {
            self.template.tokens_per_word = self.vocabulary_fit(plain).await?;
        }
        let short =
            if plain > 0 { (f64::from(SHORT) * self.template.tokens_per_word).round() as i64 } else { 0 };
        // A probe's overhead over the plain one, given how many more messages of words it has.
        let added = |tokens: Option<i64>, more: i64| tokens.map(|tokens| tokens - plain - more * short);
        let words_per_input = if api == Api::Rerank { 2 } else { 1 };
        self.template.base = plain - words_per_input * short;

        if needs.system && api.has_messages() {
            let tokens =
                self.tokens(|probe| probe.messages.insert(0, message(Part::System, text(SHORT)))).await?;
            self.template.system = added(tokens, 1).unwrap_or(0);
        }
        if needs.turns {
            let (roles, more): (&[Part], _) = if api.has_messages() {
                (&[Part::Assistant, Part::User], 2)
            } else {
                (&[Part::Input], words_per_input)
            };
            let tokens = self
                .tokens(|probe| probe.messages.extend(roles.iter().map(|role| message(*role, text(SHORT)))))
                .await?;
            self.template.per_turn = added(tokens, more).unwrap_or(0);
        }
        if needs.tools && api.has_messages() {
            let one = added(self.tokens(|probe| probe.tools = vec![text(SHORT)]).await?, 1);
            let three = added(self.tokens(|probe| probe.tools = vec![text(SHORT); 3]).await?, 3);
            let per_tool = one.zip(three).map(|(one, three)| (three - one) / 2);
            self.template.tools = one
                .zip(per_tool)
                .filter(|(_, per_tool)| *per_tool >= 0)
                .map(|(one, per_tool)| (one - per_tool, per_tool));
        }
        if needs.structured && self.template.structured.is_some() {
            self.template.structured = added(self.tokens(|probe| probe.structured = true).await?, 0);
        }
        if needs.n && self.template.takes_n {
            self.template.takes_n = self.tokens(|probe| probe.n = 2).await?.is_some();
        }
        let mut images: Vec<Image> = needs.images.iter().copied().filter(|_| api.has_messages()).collect();
        images.sort_by_key(|image| image.area());
        let probes = images.len().min(MAX_IMAGE_PROBES);
        for image in (0..probes).map(|probe| images[probe * (images.len() - 1) / (probes - 1).max(1)]) {
            let with_image = self
                .tokens(|probe| probe.messages[0].pieces.push(Piece::Png(image.base64_png(rand::random()))))
                .await?;
            let Some(tokens) = added(with_image, 0).filter(|tokens| *tokens > 0 || plain == 0) else { break };
            self.template.image_tokens.insert(image.area(), tokens);
        }
        Ok(())
    }

    /// The tokens that a word takes on average. Words go in batches that any context holds.
    async fn vocabulary_fit(&self, plain: i64) -> Result<f64> {
        let batches = words::COUNT as u64 / u64::from(VOCABULARY_SAMPLE);
        let (mut tokens, mut sent) = (0, 0);
        for batch in 0..batches {
            let sample: Vec<_> =
                (0..u64::from(VOCABULARY_SAMPLE)).map(|place| words::word(place * batches + batch)).collect();
            let replace = |probe: &mut Outgoing| {
                let last = probe.messages.len() - 1;
                probe.messages[last] = message(Part::User, sample.join(" "));
            };
            let Some(served) = self.tokens(replace).await?.filter(|served| *served > plain) else { break };
            (tokens, sent) = (tokens + served - plain, sent + i64::from(VOCABULARY_SAMPLE - SHORT));
            if tokens == sent {
                break;
            }
        }
        Ok(if sent == 0 { 1.0 } else { tokens as f64 / sent as f64 })
    }
}
