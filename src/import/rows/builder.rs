//! Turns what the records of one batch say into rows. Text and names leave only keyed hashes
//! behind.

use super::attempts::{Attempt, Call};
use super::cache_counts::Senders;
use super::logged::{Kind, Logged};
use super::mapping::{Cells, Column};
use super::nested_spans::SpanLink;
use super::prompt::{self, Estimate};
use super::repeats::Identity;
use super::store::{self, Unsettled};
use super::tally::Tally;
use crate::error::Place;
use crate::import::dates::Stamp;
use crate::import::field::Field;
use crate::import::hints::Hints;
use crate::import::input_format::InputFormat;
use crate::import::merge::Scanned;
use crate::import::numbers::DecimalMark;
use crate::import::pseudonyms;
use crate::import::survey::Survey;
use crate::scrub::{HashKey, KnownParts};
use crate::seed;
use crate::spill::SpillVec;
use crate::trace::names::NameFilter;
use crate::trace::{CountSource, Loss, Manifest, Measurement, Name, Outcome, Part, Row, Shape};
use crate::trace::{Parameter, ParameterValue};

/// The most images in one request. No real request has more, and each costs memory.
const MAX_IMAGES: u32 = 10_000;
/// Two clocks of one program may round a moment differently by this much.
const ROUNDING_US: i64 = 1000;

/// What holds for all the records of one file.
pub struct Context<'a> {
    pub hints: &'a Hints,
    pub key: &'a HashKey,
    pub format: InputFormat,
    pub kind: Kind,
    pub decimal_mark: Option<DecimalMark>,
    /// The columns that replace what the format itself reads.
    pub columns: &'a [Column],
}

/// A row that has not been added yet. A reader may put more into it first.
#[derive(Clone)]
pub struct Pending {
    pub row: Row,
    pub identity: Option<Identity>,
    pub key: Option<u64>,
    stamp: Stamp,
    place: Place,
    unsettled: Unsettled,
}

/// A row of a batch, whose packed bytes follow those of the row before.
pub struct Added {
    pub place: Place,
    pub stamp: Stamp,
    pub length: u32,
}

pub enum Severity {
    /// The record is left out and counted.
    Torn,
    /// The import stops, unless the user has asked to leave such records out.
    BadRow,
    Fatal,
}

/// What a batch of records came to. Rows are named by their index in `added`.
#[derive(Default)]
pub struct Built {
    pub added: Vec<Added>,
    pub bytes: SpillVec<u8>,
    pub identities: Vec<Identity>,
    pub spans: Vec<SpanLink>,
    pub attempts: Vec<Attempt>,
    pub keys: Vec<(u64, u32)>,
    pub problems: Vec<(Place, String, Severity)>,
    pub senders: Senders,
    pub scanned: Scanned,
    pub survey: Survey,
    pub tally: Tally,
    /// How many rows have both of their token counts.
    pub with_counts: usize,
}

pub struct Builder<'a> {
    pub context: &'a Context<'a>,
    pub built: Built,
    /// The place of the record that is being read.
    pub place: Place,
    /// How many more records go into the survey.
    to_survey: usize,
    known_parts: &'a mut KnownParts,
    filter: NameFilter,
    /// The names that rows have had, each with the form in which it is stored.
    names: [foldhash::HashMap<Box<str>, Name>; 3],
    packed: Vec<u8>,
}

#[derive(Clone, Copy)]
enum NameOf {
    Class,
    Model,
    Replica,
}

impl<'a> Builder<'a> {
    pub fn new(context: &'a Context, known_parts: &'a mut KnownParts, to_survey: usize) -> Self {
        Self {
            context,
            built: Built::default(),
            place: Place::Line(1),
            to_survey,
            known_parts,
            filter: match context.kind {
                Kind::OurTable { .. } => NameFilter::for_our_tables(),
                _ => NameFilter::for_imports(),
            },
            names: Default::default(),
            packed: Vec::new(),
        }
    }

    /// Counts a record that gives no row. `what` names such records in a note, as in "health
    /// checks".
    pub fn leave_out(&mut self, what: &'static str) {
        self.built.tally.leave_out(what, 1);
    }

    /// Makes a problem with the current record one of the whole file, for a format whose whole
    /// result is one record.
    pub fn refuse_on_error(&mut self) {
        self.built.tally.is_refused = true;
    }

    pub fn say(&mut self, note: &'static str) {
        self.built.tally.say(note);
    }

    /// Adds the row of a request. `record` is where `--column` looks for its fields.
    pub fn push(&mut self, record: Field, logged: Logged) -> Result<(), String> {
        if let Some(pending) = self.row_of(record, logged)? {
            self.add(pending);
        }
        Ok(())
    }

    /// As `push`, without adding the row. `None` if the request gives no row.
    pub fn row_of(&mut self, record: Field, logged: Logged) -> Result<Option<Pending>, String> {
        if self.to_survey > 0 {
            self.to_survey -= 1;
            self.built.survey.add(record);
        }
        let cells = Cells::of(self.context.columns.iter(), record, &mut self.built.tally);
        // The cells live for less long than the record does.
        let mut logged: Logged = logged;
        cells.fill(&mut logged, &mut self.built.tally);
        record.reading.take_problem()?;
        if logged.is_other_call {
            self.leave_out("calls for no text, such as for an image");
            return Ok(None);
        }
        self.build(logged).map(Some)
    }

    fn build(&mut self, mut logged: Logged) -> Result<Pending, String> {
        let stamp = logged.arrival.ok_or("it has no time")?;
        let mut row = Row::default();
        let mut unsettled = Unsettled::default();
        if !self.context.kind.is_measured() {
            row.losses
                .add_if(!complete_output(&mut logged), Loss::DoubtfulCounts);
            unsettled = self.complete_input(&mut logged);
            self.complete_times(&mut logged);
        }
        let estimate = self.shape(&mut logged, &mut row.shape)?;
        row.served = logged.served;
        if self.context.kind.is_log() {
            self.built.tally.has_no_statuses |= row.served.outcome.is_none();
            row.served.outcome.get_or_insert(Outcome::Ok);
            mark_sources(&mut row.served, estimate);
        }
        row.served.replica = logged.replica.map(|name| self.name(NameOf::Replica, name));
        row.shape.model = logged.model.map(|name| self.name(NameOf::Model, name));
        if let Some(class) = logged.class {
            row.class = self.name(NameOf::Class, class);
        }
        row.check()?;
        Ok(Pending {
            row,
            identity: logged.id.map(|id| Identity::new(seed::of_text(id))),
            key: logged.key,
            stamp,
            place: self.place,
            unsettled,
        })
    }

    fn complete_input(&mut self, logged: &mut Logged) -> Unsettled {
        let served = &mut logged.served;
        let mut cache = logged.cache;
        let has_used_cache = served.cached_tokens > Some(0) || cache.written > Some(0);
        // Gateways write zero for what they do not know.
        if served
            .input_tokens
            .is_none_or(|tokens| tokens == 0 && !has_used_cache)
        {
            (served.input_tokens, served.cached_tokens) = (None, None);
            let has_failed = served.outcome.is_some_and(Outcome::is_failure);
            served.output_tokens = served
                .output_tokens
                .filter(|tokens| *tokens > 0 && !has_failed);
        } else if !logged.api.generates() {
            served.output_tokens = Some(0);
        }
        served.reasoning_tokens = served.reasoning_tokens.min(served.output_tokens);
        cache.sender = seed::mix(self.context.format as u64, cache.sender);
        Unsettled {
            sender: self
                .built
                .senders
                .take(served, cache, logged.model)
                .unwrap_or(0),
            written: cache.written.unwrap_or(0),
            has_foreign_blocks: logged.blocks.is_some().into(),
        }
    }

    /// Drops a time to the first token that cannot be one.
    fn complete_times(&mut self, logged: &mut Logged) {
        let served = &mut logged.served;
        let left_us = served
            .e2e_us
            .zip(served.ttft_us)
            .map(|(all, first)| all - first);
        if left_us.is_some_and(|us| us < -ROUNDING_US) {
            self.built
                .tally
                .count("had a first token after its end, which is left out");
            served.ttft_us = None;
        }
        // Programs write the end in place of the first token of a reply that came whole.
        if left_us == Some(0) && served.output_tokens > Some(1) {
            logged.stream.get_or_insert(false);
        }
        let may_stream = logged.stream != Some(false) && logged.api.generates();
        served.ttft_us = served.ttft_us.filter(|us| *us > 0 && may_stream);
    }

    fn shape(
        &mut self,
        logged: &mut Logged,
        shape: &mut Shape,
    ) -> Result<Option<Estimate>, String> {
        let key = self.context.key;
        let served = &logged.served;
        let estimate;
        (*shape, estimate) = prompt::scrub(logged, key, self.known_parts)
            .unwrap_or_else(|| (prompt::options_only(logged, key), None));
        let hashed = |name: &Option<String>| name.as_deref().map(|name| key.of_name(name));
        shape.session = shape.session.or_else(|| hashed(&logged.names.session));
        shape.agent_hash = hashed(&logged.names.agent);
        shape.parent_agent_hash = hashed(&logged.names.parent);
        shape.parent_id = logged.parent_key;
        shape.api = logged.api;
        shape.made_calls |= logged.made_calls;
        let is_log = self.context.kind.is_log();
        self.built.tally.knows_streams |=
            is_log && (logged.stream.is_some() || served.ttft_us.is_some());
        let seems_streamed = !is_log || shape.stream || served.ttft_us.is_some();
        shape.stream = logged.stream.unwrap_or(seems_streamed) && logged.api.generates();
        if let Some((hashes, tokens)) = logged.blocks.take() {
            (shape.prefix_hashes, shape.block_tokens) = (hashes, Some(tokens));
        }
        add_images(shape, logged.images)?;
        if let Some(priority) = logged.priority.filter(|_| shape.priority() == 0) {
            (shape.parameters).push(Parameter::new("priority", ParameterValue::Number(priority)));
        }
        Ok(estimate)
    }

    /// A name in the form in which it may wait in a temporary file.
    fn name(&mut self, of: NameOf, text: &str) -> Name {
        if let Some(name) = self.names[of as usize].get(text) {
            return name.clone();
        }
        let name = match of {
            NameOf::Class => self.filter.disguised_class(text),
            NameOf::Model => self.filter.disguised_model(text),
            NameOf::Replica => {
                pseudonyms::of_replica(text, self.context.key, &self.context.hints.replica_patterns)
            }
        };
        self.names[of as usize].insert(text.into(), name.clone());
        name
    }

    /// Completes and checks a benchmark's row, whose figures need no correction.
    pub fn measured(&mut self, record: Field, mut row: Row) -> Result<Pending, String> {
        record.reading.take_problem()?;
        row.shape.stream = row.served.ttft_us.is_some() || row.failed();
        row.shape.model = row.shape.model.map(|name| self.name(NameOf::Model, &name));
        row.served.max_gap_us = row.served.gaps_us.iter().max().map(|gap| i64::from(*gap));
        row.served.output_source = row.served.output_tokens.map(|_| CountSource::Usage);
        row.check()?;
        Ok(Pending {
            stamp: Stamp::Unix(row.arrival.0),
            row,
            identity: None,
            key: None,
            place: self.place,
            unsettled: Unsettled::default(),
        })
    }

    pub fn add(&mut self, mut pending: Pending) {
        let built = &mut self.built;
        let index = built.added.len() as u32;
        let row = &mut pending.row;
        built.scanned.add(row, &Manifest::default());
        built.with_counts += usize::from(
            row.served
                .input_tokens
                .and(row.served.output_tokens)
                .is_some(),
        );
        self.packed.clear();
        store::pack(row, pending.unsettled, &mut self.packed);
        built.bytes.extend_from_slice(&self.packed);
        built.added.push(Added {
            place: pending.place,
            stamp: pending.stamp,
            length: self.packed.len() as u32,
        });
        built.identities.extend(
            pending
                .identity
                .map(|identity| identity.of_row(index, self.context.format)),
        );
        built.keys.extend(pending.key.map(|key| (key, index)));
    }

    /// Notes a span through which a request may have been passed on. If the span is a request, call
    /// this just before its row is added.
    pub fn add_span(&mut self, trace: u64, span: u64, parent: Option<u64>, is_request: bool) {
        let row = is_request.then_some(self.built.added.len());
        self.built
            .spans
            .push(SpanLink::new(trace, span, parent, row));
    }

    /// Notes that the row which is added next may share its call with other attempts.
    pub fn add_attempt(&mut self, call: Call, pending: &Pending) {
        let index = self.built.added.len() as u32;
        if let Some(start_us) = pending.stamp.certain() {
            self.built
                .attempts
                .push(Attempt::new(call, index, start_us, &pending.row));
        }
    }
}

impl Pending {
    pub fn arrival_us(&self) -> Option<i64> {
        self.stamp.certain()
    }

    pub fn set_arrival(&mut self, us: i64) {
        self.stamp = Stamp::Unix(us);
    }
}

/// Adds reasoning tokens that the output's count leaves out. Says whether the counts then account
/// for the record's total.
fn complete_output(logged: &mut Logged) -> bool {
    let served = &mut logged.served;
    let (Some(input), Some(output)) = (served.input_tokens, served.output_tokens) else {
        return true;
    };
    let reasoning = served.reasoning_tokens.unwrap_or(0);
    let through_cache =
        u64::from(served.cached_tokens.unwrap_or(0)) + u64::from(logged.cache.written.unwrap_or(0));
    let without_cache = u64::from(input) + u64::from(output) + u64::from(reasoning);
    let total = logged.cache.total.map(u64::from);
    let is_apart = match total {
        Some(total) => {
            let is_a_sum = [without_cache, without_cache + through_cache].contains(&total);
            is_a_sum && total + u64::from(reasoning) != without_cache + through_cache
        }
        // Some gateways only estimate the reasoning, and may overshoot a little.
        None => reasoning > output.saturating_add(output / 2),
    };
    if is_apart {
        served.output_tokens = Some(output.saturating_add(reasoning));
    }

    let most = without_cache + through_cache;
    total.is_none_or(|total| total <= most + most / 20 || input == 0)
}

/// Says where a log's counts are from, and estimates those that it lacks from its text.
fn mark_sources(served: &mut Measurement, estimate: Option<Estimate>) {
    served.input_source = served.input_tokens.map(|_| CountSource::Usage);
    served.output_source = served.output_tokens.map(|_| CountSource::Usage);
    if served.input_tokens.is_none()
        && let Some(estimate) = estimate
    {
        served.input_tokens = Some(estimate.input_tokens);
        served.input_source = Some(CountSource::Estimate);
        if served.output_tokens.is_none() {
            served.output_tokens = estimate.output_tokens;
            served.output_source = estimate.output_tokens.map(|_| CountSource::Estimate);
        }
    }
}

fn add_images(shape: &mut Shape, images: u32) -> Result<(), String> {
    if images > MAX_IMAGES {
        return Err(format!(
            "{images} images are over the limit of {MAX_IMAGES} for one request"
        ));
    }
    if images > 0 && shape.parts.is_empty() {
        shape.parts = vec![Part::Image; images as usize];
        shape.parts.push(Part::User);
        shape.part_bytes = vec![0; shape.parts.len()];
    }
    Ok(())
}
