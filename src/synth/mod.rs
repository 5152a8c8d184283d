//! Makes a trace from a description of its traffic. The same description and seed give the same
//! rows.

mod arrivals;
mod lengths;
pub mod mixture;

pub use arrivals::{Arrivals, Process};
pub use lengths::Lengths;
use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use crate::trace::block_size::{BLOCK_BYTES, blocks_in};
use crate::trace::{
    MAX_REQUESTS, MAX_TOKENS, Manifest, Measurement, Name, Outcome, Part, Row, Rows, RowsBuilder,
    Shape, Table, Time,
};
use crate::{seed, units};

/// A made-up prompt has this many bytes for each token, so that it is laid out like a recorded one.
const BYTES_PER_TOKEN: u32 = 4;
const TOKENS_PER_BLOCK: u32 = BLOCK_BYTES / BYTES_PER_TOKEN;
/// The most prefix hashes, of 8 bytes each, that all rows together may have.
const MAX_BLOCKS: f64 = 1e9;
/// An agent's turns are planned as if a reply took this long to its first token, and
/// `PLANNED_TOKEN_SECONDS` for each token. A replay goes by its server's real times.
const PLANNED_TTFT_SECONDS: f64 = 0.3;
const PLANNED_TOKEN_SECONDS: f64 = 0.025;
const YEAR_SECONDS: f64 = 366.0 * 86_400.0;

#[derive(Clone, Debug)]
pub struct ClassSpec {
    pub name: Name,
    /// The class's share of the conversations, relative to the other classes.
    pub weight: f64,
    /// The length of a system prompt that its requests share, and how many different ones there
    /// are.
    pub prefix_tokens: u32,
    pub prefixes: u32,
    pub tools: u32,
    /// The user's new text in each turn.
    pub input: Lengths,
    pub output: Lengths,
    pub turns: Lengths,
    /// The time from one turn's arrival to the next.
    pub think_seconds: f64,
    /// Makes each conversation one task of an agent: every turn after the first brings a tool's
    /// result, on average this long after the reply that called the tool.
    pub tool_seconds: Option<f64>,
    /// The share of replies that the client hangs up on.
    pub cancel: f64,
    pub stream: bool,
}

impl ClassSpec {
    /// Single turns that share nothing.
    pub fn new(name: &str, weight: f64, input: Lengths, output: Lengths) -> Self {
        Self {
            name: name.into(),
            weight,
            prefix_tokens: 0,
            prefixes: 1,
            tools: 0,
            input,
            output,
            turns: Lengths::fixed(1),
            think_seconds: 0.0,
            tool_seconds: None,
            cancel: 0.0,
            stream: true,
        }
    }

    fn shares_text(&self) -> bool {
        self.prefix_tokens > 0 || self.tools > 0 || self.turns.max() > 1
    }

    fn conversation_tokens(&self, length: impl Fn(Lengths) -> f64) -> f64 {
        f64::from(self.prefix_tokens)
            + f64::from(self.tools) * f64::from(TOKENS_PER_BLOCK)
            + length(self.turns) * (length(self.input) + length(self.output))
    }

    /// How many prefix hashes a row needs at the end of a conversation of mean length.
    fn mean_hashed_blocks(&self) -> f64 {
        if !self.shares_text() {
            return 0.0;
        }
        self.conversation_tokens(Lengths::mean) / f64::from(TOKENS_PER_BLOCK) + self.turns.mean()
    }

    fn extend_prompt(&self, row: &mut Row, part: Part, tokens: u32, content: u64) {
        row.served.input_tokens = row.served.input_tokens.map(|so_far| so_far + tokens);
        if self.shares_text() {
            add_part(row, part, tokens, content);
        }
    }

    pub fn check(&self) -> Result<(), String> {
        if self.turns.max() > 1000 {
            return Err("a conversation has at most 1,000 turns. Lower turns".into());
        }
        if self.conversation_tokens(|lengths| lengths.max().into()) > f64::from(MAX_TOKENS) {
            return Err(format!(
                "a conversation could pass {MAX_TOKENS} tokens. Give its lengths a lower max"
            ));
        }
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub struct Spec {
    pub requests: usize,
    /// Requests a second, on average; in a ramp, at its start.
    pub rate: f64,
    /// How conversations arrive.
    pub arrivals: Arrivals,
    pub classes: Vec<ClassSpec>,
    pub seed: u64,
}

impl Spec {
    /// The mean of `value` over the conversations.
    fn mean(&self, value: impl Fn(&ClassSpec) -> f64) -> f64 {
        self.classes
            .iter()
            .map(|class| class.weight * value(class))
            .sum::<f64>()
            / self.total_weight()
    }

    fn total_weight(&self) -> f64 {
        self.classes.iter().map(|class| class.weight).sum()
    }

    /// The trace, unless it would be too large to hold or too long to replay.
    pub fn table(&self) -> Result<Table, String> {
        self.classes.iter().try_for_each(ClassSpec::check)?;
        let blocks = self.requests as f64 * self.mean(ClassSpec::mean_hashed_blocks);
        if self.requests > MAX_REQUESTS || blocks > MAX_BLOCKS {
            let requests = units::counted(self.requests, "request");
            return Err(format!(
                "{requests} of these lengths are too many to hold. Ask for fewer"
            ));
        }
        let talking = |class: &ClassSpec| {
            class.tool_seconds.unwrap_or(class.think_seconds) * f64::from(class.turns.max())
        };
        let seconds = self.requests as f64 / self.arrivals.mean_rate(self.rate);
        if seconds + self.classes.iter().map(talking).fold(0.0, f64::max) > YEAR_SECONDS {
            return Err("the trace would last over a year. Raise the rate".into());
        }
        let rows = generate(self);
        let checksum = rows
            .iter()
            .next()
            .map(|row| format!("{:016x}", row.id))
            .unwrap_or_default();
        let manifest = Manifest::made_by("synth");
        Ok(Table {
            rows,
            manifest,
            origin: "synthetic".into(),
            checksum,
            ..Table::default()
        })
    }
}

pub fn generate(spec: &Spec) -> Rows {
    // Ids follow from the content, so that runs of two different traces never pair.
    let source = without_ids(spec).fold(spec.seed, |state, row| {
        let tokens = [row.served.input_tokens, row.served.output_tokens]
            .map(|tokens| tokens.unwrap_or(0).into());
        tokens
            .into_iter()
            .fold(seed::mix(state, row.arrival.0 as u64), seed::mix)
    });
    let mut rows = RowsBuilder::default();
    for (row, index) in without_ids(spec).zip(0..) {
        rows.push(&Row {
            id: seed::id(source, index),
            ..row
        });
    }
    rows.finish()
}

/// The rows, conversation by conversation.
fn without_ids(spec: &Spec) -> impl Iterator<Item = Row> {
    let mut rng = seed::rng(spec.seed);
    let total_weight = spec.total_weight();
    let mean_turns = spec.mean(|class| class.turns.mean());
    let mut made = 0;
    let mut start = 0.0;
    let conversation = move || {
        let mut pick = rng.random::<f64>() * total_weight;
        let picked = spec.classes.iter().find(|class| {
            pick -= class.weight;
            pick < 0.0
        });
        let mut rows = Vec::new();
        add_conversation(
            picked.unwrap_or(&spec.classes[0]),
            start,
            &mut rng,
            &mut rows,
        );
        made += rows.len();
        start += spec.arrivals.gap(
            spec.rate,
            mean_turns,
            units::share(made, spec.requests).min(1.0),
            &mut rng,
        );
        rows
    };
    std::iter::repeat_with(conversation)
        .flatten()
        .take(spec.requests)
}

/// A row whose prompt has only the tools and the system prompt that a conversation starts with.
fn opening_row(class: &ClassSpec, rng: &mut ChaCha8Rng) -> Row {
    let mut row = Row {
        class: class.name.clone(),
        shape: Shape {
            stream: class.stream,
            tools: class.tools,
            ..Shape::default()
        },
        served: Measurement {
            input_tokens: Some(0),
            ..Measurement::default()
        },
        ..Row::default()
    };

    let shared = seed::of_text(&class.name);
    if class.tools > 0 {
        class.extend_prompt(
            &mut row,
            Part::Tools,
            class.tools * TOKENS_PER_BLOCK,
            shared,
        );
    }
    if class.prefix_tokens > 0 {
        let which = if class.prefixes > 1 {
            rng.random_range(0..class.prefixes)
        } else {
            0
        };
        class.extend_prompt(
            &mut row,
            Part::System,
            class.prefix_tokens,
            shared.wrapping_add(which.into()),
        );
    }
    row
}

fn add_conversation(class: &ClassSpec, start: f64, rng: &mut ChaCha8Rng, rows: &mut Vec<Row>) {
    let mut row = opening_row(class, rng);
    let turns = class.turns.draw(rng);
    let mut reply_end = start;
    for turn in 0..turns {
        let tool_seconds = match class.tool_seconds {
            Some(mean) if turn > 0 => Some(mean * rng.sample::<f64, _>(rand_distr::Exp1)),
            _ => None,
        };
        let (seconds, part) = match tool_seconds {
            Some(tool_seconds) => (reply_end + tool_seconds, Part::ToolResult),
            None => (start + f64::from(turn) * class.think_seconds, Part::User),
        };
        class.extend_prompt(&mut row, part, class.input.draw(rng), rng.random());
        let whole = class.output.draw(rng);
        let prompt = row.clone();
        let cancelled = class.cancel > 0.0 && rng.random_bool(class.cancel);
        let output = if cancelled {
            rng.random_range(1..=whole)
        } else {
            whole
        };
        class.extend_prompt(&mut row, Part::Assistant, output, rng.random());
        reply_end = seconds + PLANNED_TTFT_SECONDS + PLANNED_TOKEN_SECONDS * f64::from(output);
        rows.push(Row {
            arrival: Time((seconds * 1e6).round() as i64),
            shape: Shape {
                delay_us: tool_seconds.map(|seconds| (seconds * 1e6).round() as i64),
                made_calls: class.tool_seconds.is_some() && turn + 1 < turns,
                reply_hash: row
                    .shape
                    .prefix_hashes
                    .get(prompt.shape.prefix_hashes.len())
                    .copied(),
                ..prompt.shape
            },
            served: Measurement {
                output_tokens: Some(output),
                outcome: cancelled.then_some(Outcome::Cancelled),
                ..prompt.served
            },
            ..prompt
        });
    }
}

fn add_part(row: &mut Row, part: Part, tokens: u32, content: u64) {
    row.shape.parts.push(part);
    row.shape.part_bytes.push(tokens * BYTES_PER_TOKEN);
    for _ in 0..blocks_in(part, tokens * BYTES_PER_TOKEN) {
        row.shape.prefix_hashes.push(seed::mix(
            row.shape.prefix_hashes.last().copied().unwrap_or(0),
            content,
        ));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::trace::sessions;

    fn generate(spec: &Spec) -> Vec<Row> {
        super::generate(spec).iter().collect()
    }

    fn plain() -> ClassSpec {
        ClassSpec::new("a", 1.0, Lengths::fixed(10), Lengths::fixed(100))
    }

    fn spec(arrivals: Arrivals, classes: Vec<ClassSpec>) -> Spec {
        Spec {
            requests: 20_000,
            rate: 100.0,
            arrivals,
            classes,
            seed: 1,
        }
    }

    #[test]
    fn gaps_have_the_mean_and_the_variation_asked_for() {
        for burstiness in [0.0, 1.0, 2.0] {
            let rows = generate(&spec(
                Arrivals {
                    burstiness,
                    ramp_to: None,
                },
                vec![plain()],
            ));
            let gaps = || {
                rows.windows(2)
                    .map(|two| (two[1].arrival.0 - two[0].arrival.0) as f64 / 1e4)
            };
            let mean = gaps().sum::<f64>() / 2e4;
            let deviation = (gaps().map(|gap| (gap - mean).powi(2)).sum::<f64>() / 2e4).sqrt();
            assert!(
                (mean - 1.0).abs() < 0.04 && (deviation - burstiness).abs() < 0.1,
                "{mean} {deviation}"
            );
        }
    }

    #[test]
    fn a_ramp_rises_evenly_with_time() {
        let rows = generate(&spec(
            Arrivals {
                burstiness: 0.0,
                ramp_to: Some(300.0),
            },
            vec![plain()],
        ));
        for (second, rate) in [(0, 101), (50, 201), (98, 297)] {
            let arrived = rows
                .iter()
                .filter(|row| row.arrival.0 / 1_000_000 == second)
                .count();
            assert!(arrived.abs_diff(rate) <= 1, "{second}: {arrived}");
        }
    }

    #[test]
    fn weights_prefixes_turns_and_cancellations_show_in_the_rows() {
        let talk = ClassSpec {
            name: "talk".into(),
            prefix_tokens: 64,
            prefixes: 3,
            turns: Lengths::fixed(3),
            think_seconds: 2.0,
            cancel: 0.1,
            ..plain()
        };
        let never = ClassSpec {
            name: "never".into(),
            weight: 0.0,
            ..plain()
        };
        let rows = generate(&spec(
            Arrivals::POISSON,
            vec![
                ClassSpec {
                    weight: 3.0,
                    ..plain()
                },
                never,
                talk,
            ],
        ));
        let talks = || rows.iter().filter(|row| &*row.class == "talk");
        assert!(
            (9_500..10_500).contains(&talks().count())
                && rows.iter().all(|row| &*row.class != "never")
        );
        assert_eq!(
            talks()
                .map(|row| row.shape.prefix_hashes[0])
                .collect::<HashSet<_>>()
                .len(),
            3
        );
        assert!((900..1100).contains(&talks().filter(|row| row.served.outcome.is_some()).count()));
        let links: Vec<_> = sessions::link(&rows.iter().cloned().collect())
            .iter()
            .collect();
        let follow_ups = || {
            rows.iter()
                .zip(&links)
                .filter_map(|(row, link)| Some((row, &rows[link.parent.get()?])))
        };
        assert!(follow_ups().count().abs_diff(talks().count() * 2 / 3) <= 1);
        for (row, parent) in follow_ups() {
            assert!((row.arrival.0 - parent.arrival.0).abs_diff(2_000_000) <= 1);
            assert_eq!(
                row.served.input_tokens,
                Some(
                    parent.served.input_tokens.unwrap() + parent.served.output_tokens.unwrap() + 10
                )
            );
        }
    }
}
