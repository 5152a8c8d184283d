//! Makes a trace from a description of its traffic. The same description and seed give the same rows.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use rand_distr::{Distribution, Gamma, StandardNormal};

use super::prefix::{BLOCK_BYTES, blocks_in};
use super::{MAX_TOKENS, Name, Part, Row, Time};
use crate::seed;

/// A made-up prompt has this many bytes for each token, so that it is laid out like a recorded one.
const BYTES_PER_TOKEN: u32 = 4;

#[derive(Clone, Copy, Debug)]
pub struct Lengths {
    pub median: u32,
    /// Of the logarithm; zero gives a fixed length.
    pub sigma: f64,
}

impl Lengths {
    fn draw(self, rng: &mut ChaCha8Rng) -> u32 {
        let deviation: f64 = StandardNormal.sample(rng);
        ((f64::from(self.median) * (self.sigma * deviation.clamp(-3.0, 3.0)).exp()).round() as u32)
            .clamp(1, MAX_TOKENS)
    }
}

#[derive(Clone, Debug)]
pub struct ClassSpec {
    pub name: Name,
    /// Its share of the conversations, relative to the other classes.
    pub weight: f64,
    /// A system prompt that all its requests share.
    pub prefix_tokens: u32,
    pub tools: u32,
    /// The user's new text in each turn.
    pub input: Lengths,
    pub output: Lengths,
    pub turns: u32,
    pub think_seconds: f64,
}

impl ClassSpec {
    /// Single turns that share nothing.
    pub fn new(name: &str, weight: f64, input: Lengths, output: Lengths) -> Self {
        Self {
            name: name.into(),
            weight,
            prefix_tokens: 0,
            tools: 0,
            input,
            output,
            turns: 1,
            think_seconds: 0.0,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Spec {
    pub requests: usize,
    /// Requests a second, on average.
    pub rate: f64,
    /// The coefficient of variation of the gaps between conversations: 1 is Poisson, more is bursty.
    pub burstiness: f64,
    pub classes: Vec<ClassSpec>,
    pub seed: u64,
}

pub fn generate(spec: &Spec) -> Vec<Row> {
    let mut rng = seed::rng(spec.seed);
    let total_weight: f64 = spec.classes.iter().map(|class| class.weight).sum();
    let mean_turns =
        spec.classes.iter().map(|class| class.weight * f64::from(class.turns)).sum::<f64>() / total_weight;
    let shape = spec.burstiness.powi(-2);
    let gaps = Gamma::new(shape, mean_turns / spec.rate / shape).expect("rate and burstiness are above zero");
    let (mut rows, mut start) = (Vec::with_capacity(spec.requests), 0.0);
    while rows.len() < spec.requests {
        let mut pick = rng.random::<f64>() * total_weight;
        let picked = spec.classes.iter().find(|class| {
            pick -= class.weight;
            pick < 0.0
        });
        add_conversation(picked.unwrap_or(&spec.classes[0]), start, spec, &mut rng, &mut rows);
        start += gaps.sample(&mut rng);
    }
    rows.truncate(spec.requests);
    super::sort_by_arrival(&mut rows);
    rows
}

fn add_conversation(class: &ClassSpec, start: f64, spec: &Spec, rng: &mut ChaCha8Rng, rows: &mut Vec<Row>) {
    let mut row = Row {
        class: class.name.clone(),
        stream: true,
        tools: class.tools,
        input_tokens: Some(0),
        ..Row::default()
    };
    let shared = seed::of_text(&class.name);
    if class.tools > 0 {
        extend(&mut row, Part::Tools, class.tools * BLOCK_BYTES / BYTES_PER_TOKEN, shared);
    }
    if class.prefix_tokens > 0 {
        extend(&mut row, Part::System, class.prefix_tokens, shared);
    }
    for turn in 0..class.turns {
        extend(&mut row, Part::User, class.input.draw(rng), rng.random());
        let (output, prompt_blocks, prompt) = (class.output.draw(rng), row.prefix_hashes.len(), row.clone());
        extend(&mut row, Part::Assistant, output, rng.random());
        rows.push(Row {
            id: seed::id(spec.seed, rows.len() as u64),
            arrival: Time(((start + f64::from(turn) * class.think_seconds) * 1e6) as i64),
            output_tokens: Some(output),
            reply_hash: Some(row.prefix_hashes[prompt_blocks]),
            ..prompt
        });
    }
}

fn extend(row: &mut Row, part: Part, tokens: u32, content: u64) {
    row.parts.push(part);
    row.part_bytes.push(tokens * BYTES_PER_TOKEN);
    row.input_tokens = row.input_tokens.map(|so_far| so_far.saturating_add(tokens));
    for _ in 0..blocks_in(part, tokens * BYTES_PER_TOKEN) {
        row.prefix_hashes.push(seed::mix(row.prefix_hashes.last().copied().unwrap_or(0), content));
    }
}
