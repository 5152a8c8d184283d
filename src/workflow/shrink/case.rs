//! Some requests that may show a loss, and the ways to make them fewer or plainer.

use crate::seed;
use crate::trace::block_size::blocks_in;
use crate::trace::{Manifest, Measurement, Outcome, Part, Row, Shape, Table, Time};

/// No prompt and no reply is cut below this many tokens.
const FEWEST_TOKENS: u32 = 8;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Case {
    /// These only fill the cache. They are sent first, and are not measured.
    pub history: Vec<Row>,
    /// Their arrivals count from the start of the case.
    pub requests: Vec<Row>,
}

/// A run's row as a request that stands alone. Its hashes get a new `key`, so that they match no
/// other table's.
pub fn alone(row: &Row, key: u64) -> Row {
    let rekeyed = |hash: u64| seed::mix(seed::mix(key, row.copy.into()), hash);
    let shape = Shape {
        prefix_hashes: row
            .shape
            .prefix_hashes
            .iter()
            .map(|hash| rekeyed(*hash))
            .collect(),
        grammar_hash: row.shape.grammar_hash.map(rekeyed),
        reply_hash: None,
        session: None,
        parent_id: None,
        reply_keys: Vec::new(),
        parent_keys: Vec::new(),
        agent_hash: None,
        parent_agent_hash: None,
        application_hash: None,
        delay_us: None,
        task_start_id: None,
        server_state: false,
        ..row.shape.clone()
    };
    Row {
        arrival: row.arrival,
        class: row.class.clone(),
        shape,
        served: Measurement {
            outcome: Some(Outcome::Ok),
            input_tokens: row.asked_input(),
            output_tokens: row.asked_output(),
            ..Measurement::default()
        },
        ..Row::default()
    }
}

/// Takes the parts of some kinds out of a prompt, with their hashes.
fn remove_parts(shape: &mut Shape, is_removed: impl Fn(Part) -> bool) {
    if !shape.parts.iter().any(|part| is_removed(*part)) {
        return;
    }
    let parts = Vec::from_iter(shape.parts.drain(..).zip(shape.part_bytes.drain(..)));
    if shape.block_tokens.is_none() {
        let mut keeps = (parts.iter()).flat_map(|(part, bytes)| {
            std::iter::repeat_n(!is_removed(*part), blocks_in(*part, *bytes))
        });
        shape.prefix_hashes.retain(|_| keeps.next().unwrap_or(true));
    }
    (shape.parts, shape.part_bytes) = parts
        .into_iter()
        .filter(|(part, _)| !is_removed(*part))
        .unzip();
    shape.cache_marks.clear();
}

fn halve(tokens: &mut Option<u32>, least: u32) {
    *tokens = tokens.map(|tokens| (tokens / 2).max(least).min(tokens));
}

pub fn halve_reply(row: &mut Row) {
    let least = FEWEST_TOKENS.saturating_mul(row.sequences());
    halve(&mut row.served.output_tokens, least);
}

pub fn halve_prompt(row: &mut Row) {
    halve(&mut row.served.input_tokens, 4 * FEWEST_TOKENS);
}

/// Each takes one thing from a request.
pub const SIMPLIFICATIONS: [fn(&mut Shape); 10] = [
    |shape| shape.prefix_hashes.clear(),
    |shape| {
        shape.structured = false;
        (shape.grammar, shape.grammar_field) = (None, None);
        (shape.grammar_bytes, shape.grammar_hash) = (None, None);
    },
    |shape| {
        (shape.tools, shape.tool_choice) = (0, None);
        remove_parts(shape, |part| part == Part::Tools);
    },
    |shape| {
        if shape.api.has_messages() {
            remove_parts(shape, Part::is_media);
            shape.media_ms.clear();
            (shape.image_widths, shape.image_heights) = (Vec::new(), Vec::new());
            (shape.video_widths, shape.video_heights) = (Vec::new(), Vec::new());
        }
    },
    |shape| shape.adapter = None,
    |shape| shape.reasoning = false,
    |shape| shape.n = None,
    |shape| shape.accept_encoding.clear(),
    |shape| shape.cache_marks.clear(),
    |shape| {
        let is_earlier_turn =
            |part| matches!(part, Part::Assistant | Part::ToolResult | Part::Reasoning);
        let is_plain = !shape
            .parts
            .iter()
            .any(|part| part.is_media() || *part == Part::Tools);
        if is_plain && shape.parts.iter().any(|part| is_earlier_turn(*part)) {
            shape.parts = vec![Part::User];
            shape.part_bytes = vec![shape.part_bytes.iter().sum()];
            shape.prefix_hashes.clear();
            shape.cache_marks.clear();
        }
    },
];

impl Case {
    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.history.iter().chain(&self.requests)
    }

    pub fn with_each(&self, change: impl Fn(&mut Row)) -> Self {
        let mut changed = self.clone();
        changed
            .history
            .iter_mut()
            .chain(&mut changed.requests)
            .for_each(change);
        changed
    }

    pub fn at_once(&self) -> Self {
        self.with_each(|row| row.arrival = Time(0))
    }

    /// When each request is due.
    pub fn times_us(&self) -> impl Iterator<Item = i64> {
        let first_us = self
            .requests
            .iter()
            .map(|row| row.arrival.0)
            .min()
            .unwrap_or(0);
        self.requests
            .iter()
            .map(move |row| row.arrival.0 - first_us)
    }

    /// The history, and `history_us` after its start the requests. Ids count from 1 in that order.
    pub fn table(&self, history_us: i64) -> Table {
        let of_history = self.history.iter().map(|_| 0);
        let times_us = of_history.chain(self.times_us().map(|us| history_us + us));
        let numbered = |((row, time_us), id): ((&Row, i64), u64)| Row {
            id,
            arrival: Time(time_us),
            ..row.clone()
        };
        Table {
            rows: self.rows().zip(times_us).zip(1..).map(numbered).collect(),
            manifest: Manifest::made_by("shrink"),
            ..Table::default()
        }
    }

    /// The case with none of the user's names.
    pub fn anonymous(&self) -> Self {
        let mut models = Vec::from_iter(self.rows().filter_map(|row| row.shape.model.clone()));
        models.sort();
        models.dedup();
        let mut anonymous = self.with_each(|row| {
            let number = models
                .iter()
                .position(|model| row.shape.model.as_ref() == Some(model));
            let number = number.filter(|_| models.len() > 1);
            row.shape.model = number.map(|number| format!("model-{}", number + 1).into());
            row.shape.adapter = row.shape.adapter.take().map(|_| "adapter".into());
            row.class = "request".into();
        });
        anonymous
            .history
            .iter_mut()
            .for_each(|row| row.class = "history".into());
        anonymous
    }
}
