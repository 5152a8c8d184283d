//! Finds out whether a server speculates, and if so how many tokens a step it gets on natural
//! prompts. The figure is one of counts, so it needs no quiet machine.

use std::collections::{BTreeSet, HashSet};

use futures_util::future::join_all;
use hyper::header::HeaderValue;

use super::calibrate::Needs;
use super::probe;
use super::template::{Acceptance, Template};
use crate::replay::Dialect;
use crate::replay::prompt::texts::OwnPrompts;
use crate::replay::send::exchange::Exchange;
use crate::replay::send::target::Target;
use crate::replay::telemetry::Scraper;
use crate::trace::speculation::{AcceptanceProbe, LEAST_GAIN};
use crate::trace::{Parameter, ParameterValue, Part};
use crate::wire::Observed;
use crate::wire::outgoing::{Message, Outgoing, ServerFields};

/// Chat, code edits, JSON, copying and summaries. The first is the one that any method of drafting
/// does best on.
const NATURAL_PROMPTS: &str = include_str!("natural_prompts.txt");
const MOST_PROMPTS: usize = 32;
/// The cap of the one request that looks for any sign of speculation.
const FIRST_CAP: u32 = 32;
const NATURAL_CAP: u32 = 96;
const SHORT_CAP: u32 = 64;
const AT_ONCE: usize = 4;
const MADE_UP_PROMPTS: usize = 8;
const MADE_UP_WORDS: u32 = 64;
const MOST_COMBINATIONS: usize = 12;
/// A server samples at this temperature, and still gives nearly the text that it gives at zero.
const LOW_TEMPERATURE: f64 = 0.05;
/// No model drafts and verifies this fast. Chunks that come so close together join by chance.
const SHORTEST_STEP_US: u32 = 2000;
/// Two figures of tokens a step clearly differ if one is this many times the other.
const CLEARLY_MORE: f64 = 1.2;
/// The time between chunks grows with their size to the power of 1 if they were joined by chance,
/// and to a power near 0 if they are steps. This is halfway.
const JOINED_BY_CHANCE: f64 = 0.5;

/// Whether most of a reply repeats what it has said already.
fn loops(text: &str) -> bool {
    const WINDOW: usize = 12;
    let different: HashSet<&[u8]> = text.as_bytes().windows(WINDOW).collect();
    text.len() >= 4 * WINDOW && different.len() * 3 < text.len()
}

fn loop_percent(replies: &[Observed]) -> u32 {
    let looping = replies
        .iter()
        .filter(|reply| loops(&[&*reply.reasoning, &reply.text].concat()));
    (100 * looping.count() / replies.len().max(1)) as u32
}

fn clearly_differ(one: f64, other: f64) -> bool {
    one.max(other) > CLEARLY_MORE * one.min(other)
}

fn tokens_in(reply: &Observed) -> u32 {
    reply
        .output_tokens
        .or(reply.estimated_output_tokens)
        .unwrap_or(0)
}

/// The steps of a reply, by its own counts or else by its chunks.
fn steps_in(reply: &Observed) -> u32 {
    reply.steps.map_or(tokens_in(reply), |(steps, _)| steps)
}

fn shown_tokens_per_step(replies: &[Observed]) -> f64 {
    let sum =
        |count: fn(&Observed) -> u32| f64::from(replies.iter().map(count).sum::<u32>().max(1));
    sum(tokens_in) / sum(steps_in)
}

/// The replies to some prompts.
struct Answers {
    replies: Vec<Observed>,
    /// Their steps by the server's counters, if those show drafts and the replies do not.
    steps_by_counters: Option<f64>,
}

impl Answers {
    fn tokens(&self) -> u32 {
        self.replies.iter().map(tokens_in).sum()
    }

    fn tokens_per_step(&self) -> f64 {
        match self.steps_by_counters {
            Some(steps) => f64::from(self.tokens()) / steps,
            None => shown_tokens_per_step(&self.replies),
        }
    }

    fn have_counted_drafts(&self) -> bool {
        self.steps_by_counters.is_some() || self.replies.iter().any(|reply| reply.has_drafts)
    }

    /// The mean time of a step after a reply's first.
    fn step_us(&self) -> u32 {
        let decode_us = |reply: &Observed| Some(reply.last_output_us? - reply.first_output_us?);
        let total_us: i64 = self.replies.iter().filter_map(decode_us).sum();
        let steps = f64::from(self.tokens()) / self.tokens_per_step() - self.replies.len() as f64;
        (total_us as f64 / steps.max(1.0)) as u32
    }

    fn pace(&self) -> Pace {
        Pace {
            tokens_per_step: self.tokens_per_step(),
            step_us: self.step_us(),
        }
    }
}

/// How the tokens of some replies arrived.
#[derive(Clone, Copy)]
struct Pace {
    tokens_per_step: f64,
    step_us: u32,
}

/// Whether the chunks of some rounds of each kind of prompt show drafts. A server may also
/// send its tokens in batches, whose size does not depend on the text. A busy machine joins chunks
/// by chance, but that makes the time between them as much longer, and drafts do not.
fn chunks_show_drafts(natural: &[Pace], made_up: &[Pace]) -> bool {
    let least_joined = |rounds: &[Pace]| {
        let by_size =
            |one: &Pace, other: &Pace| one.tokens_per_step.total_cmp(&other.tokens_per_step);
        rounds.iter().copied().min_by(by_size)
    };
    let Some((one, other)) = least_joined(natural).zip(least_joined(made_up)) else {
        return false;
    };
    let more_tokens = (one.tokens_per_step / other.tokens_per_step).ln();
    let more_time = (f64::from(one.step_us) / f64::from(other.step_us)).ln();
    let mut rounds = natural.iter().chain(made_up);
    rounds.all(|round| round.step_us >= SHORTEST_STEP_US)
        && clearly_differ(one.tokens_per_step, other.tokens_per_step)
        && more_time / more_tokens < JOINED_BY_CHANCE
}

/// How some prompts are asked.
#[derive(Clone)]
struct Manner {
    fields: ServerFields,
    parameters: Vec<Parameter>,
    cap: u32,
}

pub struct AcceptanceProber<'a> {
    pub target: &'a Target,
    pub dialect: Dialect,
    pub template: &'a Template,
}

impl AcceptanceProber<'_> {
    pub async fn measure(&self, own_prompts: Option<&OwnPrompts>, needs: &Needs) -> Acceptance {
        let ours = OwnPrompts::of_texts(NATURAL_PROMPTS.split("\n---\n"));
        let easiest = [ours.as_given(0, self.template)];
        let first = self.ask(&easiest, &self.unforced(FIRST_CAP)).await;
        let has_sign = shown_tokens_per_step(&first) >= LEAST_GAIN
            || first.iter().any(|reply| reply.has_drafts)
            || self.counters().await.has_ever_drafted();
        let mut found = Acceptance {
            loop_percent: loop_percent(&first),
            ..Acceptance::default()
        };
        if !has_sign && needs.recorded_tokens_per_step() < Some(LEAST_GAIN) {
            return found;
        }

        let prompts = own_prompts.unwrap_or(&ours);
        let asked: Vec<_> = (0..prompts.count().min(MOST_PROMPTS))
            .map(|index| prompts.as_given(index, self.template))
            .collect();
        let natural = self.count(&asked, &self.unforced(NATURAL_CAP)).await;
        found.loop_percent = loop_percent(&natural.replies);
        found.probe = self.compare_with_made_up_words(&asked, &natural).await;
        if found.probe.is_some_and(|probe| probe.is_certain) {
            // A gateway may join or split chunks, in front of this server or in production.
            let best = natural
                .replies
                .chunks(1)
                .map(shown_tokens_per_step)
                .fold(1.0, f64::max);
            found.doubts_recorded_chunks = needs.recorded_tokens_per_step()
                > Some(CLEARLY_MORE * best)
                || clearly_differ(
                    natural.tokens_per_step(),
                    shown_tokens_per_step(&natural.replies),
                );
            found.options_without_drafts = self
                .options_without_drafts(&easiest, needs, natural.have_counted_drafts())
                .await;
        }
        found
    }

    /// Past its end a model loops, so a natural reply is not forced to go on.
    fn unforced(&self, cap: u32) -> Manner {
        Manner {
            fields: self.template.unforced().fields,
            parameters: vec![Parameter::greedy()],
            cap,
        }
    }

    /// `None` if nothing shows that the server speculates.
    async fn compare_with_made_up_words(
        &self,
        asked: &[Vec<Message>],
        natural: &Answers,
    ) -> Option<AcceptanceProbe> {
        let role = if self.template.api.has_messages() {
            Part::User
        } else {
            Part::Prompt
        };
        let prompts: Vec<_> = (0..MADE_UP_PROMPTS)
            .map(|_| vec![Message::of_text(role, probe::text(MADE_UP_WORDS))])
            .collect();
        let forced = Manner {
            fields: self.template.fields,
            ..self.unforced(SHORT_CAP)
        };
        let made_up = self.count(&prompts, &forced).await;
        let has_counts = natural.have_counted_drafts();
        let seems_to_draft = has_counts
            || made_up.tokens() > 0
                && clearly_differ(natural.tokens_per_step(), made_up.tokens_per_step())
                && made_up.step_us() >= SHORTEST_STEP_US
                && !self.counters().await.rules_out_drafts();
        if natural.tokens() == 0 || !seems_to_draft && natural.tokens_per_step() < LEAST_GAIN {
            return None;
        }
        let again = self.count(&prompts, &forced).await;
        // A busy machine may give any one round, so chunks must show the drafts twice.
        let mut is_certain = has_counts;
        if seems_to_draft && !has_counts {
            let repeated = self.count(asked, &self.unforced(NATURAL_CAP)).await;
            let least = natural.tokens_per_step().min(repeated.tokens_per_step());
            is_certain = chunks_show_drafts(
                &[natural.pace(), repeated.pace()],
                &[made_up.pace(), again.pace()],
            );
            if !is_certain && least < LEAST_GAIN {
                return None;
            }
        }
        let steps_at = |answers: &Answers| {
            (f64::from(natural.tokens()) / answers.tokens_per_step()).round() as u32
        };
        Some(AcceptanceProbe {
            tokens: natural.tokens(),
            steps: steps_at(natural),
            made_up_steps: steps_at(&made_up),
            step_us: made_up.step_us(),
            is_certain,
            remembers: again.tokens_per_step() > CLEARLY_MORE * made_up.tokens_per_step(),
        })
    }

    /// Some servers make no drafts for a request that samples, or that has a penalty.
    async fn options_without_drafts(
        &self,
        easiest: &[Vec<Message>],
        needs: &Needs,
        counts_drafts: bool,
    ) -> BTreeSet<u64> {
        let gains = async |parameters, least| {
            let manner = Manner {
                parameters,
                ..self.unforced(SHORT_CAP)
            };
            let answers = self.count(easiest, &manner).await;
            let is_known = answers.have_counted_drafts() || !counts_drafts;
            (answers.tokens() > 0).then(|| is_known && answers.tokens_per_step() >= least)
        };
        let mut without = BTreeSet::new();
        if gains(vec![Parameter::greedy()], CLEARLY_MORE).await != Some(true) {
            return without;
        }
        for (key, mut parameters) in needs.options.examples().take(MOST_COMBINATIONS) {
            parameters
                .retain(|parameter| !self.template.options.refused.contains(&parameter.field));
            if !parameters.contains(&Parameter::greedy()) {
                parameters.push(Parameter::new(
                    "temperature",
                    ParameterValue::Number(LOW_TEMPERATURE),
                ));
            }
            if gains(parameters, LEAST_GAIN.sqrt()).await == Some(false) {
                without.insert(key);
            }
        }
        without
    }

    async fn counters(&self) -> Scraper {
        let mut counters = Scraper::new(&self.target.options, self.dialect);
        counters.read_when_settled().await;
        counters
    }

    async fn count(&self, prompts: &[Vec<Message>], manner: &Manner) -> Answers {
        let mut counters = self.counters().await;
        let mut answers = Answers {
            replies: self.ask(prompts, manner).await,
            steps_by_counters: None,
        };
        if answers.tokens() > 0 && !answers.have_counted_drafts() {
            counters.read_when_settled().await;
            let telemetry = counters.finish(Default::default()).unwrap_or_default();
            answers.steps_by_counters =
                telemetry.steps_for(answers.tokens().into(), answers.replies.len() as f64);
        }
        answers
    }

    /// The replies that succeeded.
    async fn ask(&self, prompts: &[Vec<Message>], manner: &Manner) -> Vec<Observed> {
        let Template { api, model, .. } = self.template;
        let mut replies = Vec::new();
        for some in prompts.chunks(AT_ONCE) {
            let ask_one = |messages: &Vec<Message>| {
                let request = Outgoing {
                    stream: true,
                    parameters: manner.parameters.clone(),
                    ..Outgoing::plain(*api, model, manner.fields, messages.clone(), manner.cap)
                };
                let mut exchange = Exchange::of_natural_prompt(request, self.target);
                exchange.message.class = Some(HeaderValue::from_static(probe::CLASS));
                exchange.run_untimed(self.target)
            };
            let ended = join_all(some.iter().map(ask_one)).await;
            let succeeded = ended.into_iter().filter(|ended| ended.is_ok());
            replies.extend(succeeded.map(|ended| ended.observed));
        }
        replies
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn larger_chunks_are_drafts_only_if_they_bring_the_tokens_sooner() {
        let rounds = |rounds: [(f64, u32); 2]| {
            rounds.map(|(tokens_per_step, step_us)| Pace {
                tokens_per_step,
                step_us,
            })
        };
        let show = |natural, made_up| chunks_show_drafts(&rounds(natural), &rounds(made_up));
        let plain = [(1.0, 10_000), (1.1, 11_000)];
        assert!(show([(2.4, 12_000), (2.5, 12_500)], plain));
        // Made-up words that loop accept more drafts than natural text does.
        assert!(show(
            [(1.5, 12_000), (1.5, 12_000)],
            [(3.8, 13_000), (3.9, 13_000)]
        ));
        // Each token takes 10 ms, however many come at once.
        assert!(!show([(2.4, 24_000), (1.9, 19_000)], plain));
        assert!(!show(plain, [(2.4, 24_000), (1.9, 19_000)]));
        assert!(!show([(2.4, 12_000), (1.0, 10_000)], plain));
        assert!(!show([(4.0, 40_000); 2], [(4.0, 40_000); 2]));
        assert!(!show([(2.4, 900); 2], [(1.0, 900); 2]));
    }

    #[test]
    fn a_reply_loops_if_it_repeats_a_phrase_and_not_if_it_is_prose_or_json() {
        assert!(loops(&"I am sorry about that. ".repeat(8)));
        assert!(loops(&"!".repeat(96)));
        for prompt in NATURAL_PROMPTS.split("\n---\n") {
            assert!(!loops(prompt), "{prompt}");
        }
    }
}
