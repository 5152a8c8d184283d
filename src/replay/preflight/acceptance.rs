//! Finds out whether a server speculates, and if so how many tokens a step it gets on natural
//! prompts. The probe compares counts, so it needs no quiet machine.

use std::collections::HashSet;

use futures_util::future::join_all;
use hyper::header::HeaderValue;

use super::probe;
use super::template::Template;
use crate::replay::Dialect;
use crate::replay::prompt::texts::OwnPrompts;
use crate::replay::send::exchange::Exchange;
use crate::replay::send::target::Target;
use crate::replay::telemetry::Scraper;
use crate::trace::Part;
use crate::trace::speculation::AcceptanceProbe;
use crate::wire::Observed;
use crate::wire::outgoing::{Message, Outgoing, ServerFields};

/// Chat, code edits, JSON, copying and summaries. The first is the one that any method of drafting
/// does best on.
const NATURAL_PROMPTS: &str = include_str!("natural_prompts.txt");
const MOST_PROMPTS: usize = 32;
/// The cap of the one request that looks for any sign of speculation.
const FIRST_CAP: u32 = 32;
const CAP: u32 = 96;
const AT_ONCE: usize = 4;
const MADE_UP_PROMPTS: usize = 8;
const MADE_UP_WORDS: u32 = 64;
/// Chunks are a sign of speculation only if their size depends on the text by this factor. A server
/// may also just send its tokens in batches.
const DEPENDS_ON_TEXT: f64 = 1.2;

/// Whether most of a reply repeats what it has said already.
fn loops(text: &str) -> bool {
    const WINDOW: usize = 12;
    let different: HashSet<&[u8]> = text.as_bytes().windows(WINDOW).collect();
    text.len() >= 4 * WINDOW && different.len() * 3 < text.len()
}

/// Counts the steps of replies, by their own counts or else by their chunks.
fn tally(replies: &[Observed]) -> AcceptanceProbe {
    let mut probe = AcceptanceProbe {
        tokens: 0,
        steps: 0,
    };
    for reply in replies {
        let tokens = reply
            .output_tokens
            .or(reply.estimated_output_tokens)
            .unwrap_or(0);
        probe.tokens += tokens;
        probe.steps += reply.steps.map_or(tokens, |(steps, _)| steps);
    }
    probe
}

pub struct Found {
    /// `None` if the server does not speculate, or if its acceptance does not depend on the text.
    pub probe: Option<AcceptanceProbe>,
    pub loop_percent: u32,
}

impl Found {
    fn new(probe: Option<AcceptanceProbe>, replies: &[Observed]) -> Self {
        let looping = replies
            .iter()
            .filter(|reply| loops(&[&*reply.reasoning, &reply.text].concat()));
        Self {
            probe,
            loop_percent: (100 * looping.count() / replies.len().max(1)) as u32,
        }
    }
}

pub struct AcceptanceProber<'a> {
    pub target: &'a Target,
    pub dialect: Dialect,
    pub template: &'a Template,
}

impl AcceptanceProber<'_> {
    /// `is_expected` says that the trace shows speculation.
    pub async fn measure(&self, own_prompts: Option<&OwnPrompts>, is_expected: bool) -> Found {
        let ours = OwnPrompts::of_texts(NATURAL_PROMPTS.split("\n---\n"));
        // Past its end a model loops, so a natural reply is not forced to go on.
        let unforced = self.template.unforced().fields;
        let first = self
            .ask(vec![ours.as_given(0, self.template)], unforced, FIRST_CAP)
            .await;
        let mut counters = Scraper::new(&self.target.options, self.dialect);
        counters.read_when_settled().await;
        let has_sign = tally(&first).shows_a_gain()
            || first.iter().any(|reply| reply.has_drafts)
            || counters.has_ever_drafted();
        if !has_sign && !is_expected {
            return Found::new(None, &first);
        }

        let prompts = own_prompts.unwrap_or(&ours);
        let asked = (0..prompts.count().min(MOST_PROMPTS))
            .map(|index| prompts.as_given(index, self.template));
        let replies = self.ask(asked.collect(), unforced, CAP).await;
        Found::new(self.acceptance_in(&replies, counters).await, &replies)
    }

    /// `counters` were read just before the replies were asked for.
    async fn acceptance_in(
        &self,
        replies: &[Observed],
        mut counters: Scraper,
    ) -> Option<AcceptanceProbe> {
        let natural = tally(replies);
        if natural.tokens == 0 {
            return None;
        }
        if replies.iter().any(|reply| reply.has_drafts) {
            return Some(natural);
        }
        counters.read_when_settled().await;
        let telemetry = counters.finish(Default::default()).unwrap_or_default();
        if let Some(steps) = telemetry.steps_for(natural.tokens.into(), replies.len() as f64) {
            return Some(AcceptanceProbe {
                steps: steps.round() as u32,
                ..natural
            });
        }
        self.depends_on_text(natural).await.then_some(natural)
    }

    async fn depends_on_text(&self, natural: AcceptanceProbe) -> bool {
        let role = if self.template.api.has_messages() {
            Part::User
        } else {
            Part::Prompt
        };
        let prompts =
            (0..MADE_UP_PROMPTS).map(|_| vec![Message::of_text(role, probe::text(MADE_UP_WORDS))]);
        let made_up = tally(&self.ask(prompts.collect(), self.template.fields, CAP).await);
        let ratio = natural.tokens_per_step() / made_up.tokens_per_step();
        made_up.tokens > 0 && ratio.max(1.0 / ratio) > DEPENDS_ON_TEXT
    }

    /// The replies that succeeded.
    async fn ask(
        &self,
        prompts: Vec<Vec<Message>>,
        fields: ServerFields,
        cap: u32,
    ) -> Vec<Observed> {
        let Template { api, model, .. } = self.template;
        let mut replies = Vec::new();
        for some in prompts.chunks(AT_ONCE) {
            let ask_one = |messages: &Vec<Message>| {
                let request = Outgoing {
                    stream: true,
                    ..Outgoing::plain(*api, model, fields, messages.clone(), cap)
                };
                let mut exchange = Exchange::of_natural_prompt(request, self.target);
                exchange.message.class = Some(HeaderValue::from_static(probe::CLASS));
                exchange.run_untimed(self.target)
            };
            let ended = join_all(some.iter().map(ask_one)).await;
            replies.extend(
                ended
                    .into_iter()
                    .filter(|ended| ended.is_ok())
                    .map(|ended| ended.observed),
            );
        }
        replies
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_loops_if_it_repeats_a_phrase_and_not_if_it_is_prose_or_json() {
        assert!(loops(&"I am sorry about that. ".repeat(8)));
        assert!(loops(&"!".repeat(96)));
        for prompt in NATURAL_PROMPTS.split("\n---\n") {
            assert!(!loops(prompt), "{prompt}");
        }
    }
}
