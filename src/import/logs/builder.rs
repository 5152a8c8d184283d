//! Turns what a log says of a request into a row. Text and names leave only keyed hashes behind.

use std::rc::Rc;

use super::deduplicator::{Deduplicator, Identity};
use super::field::Reading;
use super::prompt::{self, Prompt};
use super::tally::Tally;
use crate::import::input_format::InputFormat;
use crate::scrub::{HashKey, KnownParts, SessionNames};
use crate::seed;
use crate::trace::names::NameFilter;
use crate::trace::{Api, CountSource, Measurement, Names, Outcome, Row, Rows, RowsBuilder, Time};

/// What a log says of one request. A count or a time that it lacks is `None`, never zero.
#[derive(Default)]
pub struct Logged<'a> {
    pub id: Option<&'a str>,
    pub arrival_us: Option<i64>,
    pub api: Api,
    pub model: Option<&'a str>,
    pub stream: Option<bool>,
    pub names: SessionNames,
    pub prompt: Option<Prompt<'a>>,
    pub made_calls: bool,
    /// A request without an outcome counts as a success, and the user is told so.
    pub served: Measurement,
}

impl Logged<'_> {
    pub fn session(name: Option<&str>) -> SessionNames {
        SessionNames {
            session: name.map(String::from),
            ..SessionNames::default()
        }
    }

    /// The time from a request's arrival to a later moment. `None` if that is unknown or negative.
    pub fn until(arrival_us: Option<i64>, later_us: Option<i64>) -> Option<i64> {
        let us = later_us? - arrival_us?;
        (us >= 0).then_some(us)
    }
}

/// The values that `--column` picks from a record. `None` where the user has named no field.
#[derive(Clone, Default)]
pub struct Labels {
    pub class: Option<String>,
    pub session: Option<String>,
    pub model: Option<String>,
}

pub struct Builder {
    reading: Rc<Reading>,
    key: HashKey,
    known_parts: KnownParts,
    format: InputFormat,
    rows: RowsBuilder,
    names: Names,
    /// What `--column` names in the record that is being read.
    labels: Labels,
    count: usize,
    pub deduplicator: Deduplicator,
    pub tally: Tally,
}

impl Builder {
    pub fn new(reading: Rc<Reading>) -> Self {
        Self {
            key: reading
                .hints
                .hash_key
                .clone()
                .unwrap_or_else(HashKey::random),
            reading,
            format: InputFormat::Json,
            rows: RowsBuilder::default(),
            names: Names::default(),
            labels: Default::default(),
            count: 0,
            known_parts: KnownParts::default(),
            deduplicator: Deduplicator::default(),
            tally: Tally::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn key(&self) -> &HashKey {
        &self.key
    }

    pub fn begin(&mut self, format: InputFormat) {
        self.format = format;
    }

    /// Sets the labels for the requests of the next record.
    pub fn label_next(&mut self, labels: Labels) {
        self.labels = labels;
    }

    /// How many requests were added since the last call, repeats included.
    pub fn take_count(&mut self) -> usize {
        std::mem::take(&mut self.count)
    }

    /// Counts a record that gives no row. `what` names such records in a note, as in "health
    /// checks".
    pub fn leave_out(&mut self, what: &'static str) {
        self.tally.leave_out(what);
    }

    pub fn push(&mut self, logged: Logged) -> Result<(), String> {
        let identity = logged
            .id
            .map(|id| Identity::new(seed::of_text(id), self.format));
        let row = self.row_of(logged)?;
        self.add(row, identity);
        Ok(())
    }

    /// Builds the row without adding it, for a reader that has more to put into it before `add`.
    pub fn row_of(&mut self, mut logged: Logged) -> Result<Row, String> {
        self.reading.take_problem()?;
        let arrival = Time(logged.arrival_us.ok_or("it has no time")?);
        let Labels {
            class,
            session,
            model,
        } = self.labels.clone();
        let model = match model.as_deref() {
            None => logged.model,
            Some("") => None,
            name => name,
        };
        if let Some(session) = session {
            logged.names.session = (!session.is_empty()).then_some(session);
        }
        let served = self.completed(logged.served, logged.api, logged.stream);
        let scrubbed = logged.prompt.and_then(|prompt| {
            prompt::scrub(
                &prompt,
                logged.api,
                model,
                &logged.names,
                &self.key,
                &mut self.known_parts,
                served.input_tokens,
            )
        });
        let (mut shape, estimate) = scrubbed.unwrap_or_default();
        let hashed = |name: &Option<String>| name.as_deref().map(|name| self.key.of_name(name));
        shape.session = shape.session.or(hashed(&logged.names.session));
        shape.agent_hash = hashed(&logged.names.agent);
        shape.parent_agent_hash = hashed(&logged.names.parent);
        shape.api = logged.api;
        shape.model = model.map(|model| self.names.get(model));
        shape.made_calls |= logged.made_calls;
        self.tally.knows_streams |= logged.stream.is_some() || served.ttft_us.is_some();
        let is_streamed = logged
            .stream
            .unwrap_or(shape.stream || served.ttft_us.is_some());
        shape.stream = is_streamed && logged.api.generates();
        let mut row = Row {
            arrival,
            shape,
            served,
            ..Row::default()
        };
        if row.served.input_tokens.is_none()
            && let Some(estimate) = estimate
        {
            row.served.input_tokens = Some(estimate.input_tokens);
            row.served.input_source = Some(CountSource::Estimate);
            if row.served.output_tokens.is_none() {
                row.served.output_tokens = estimate.output_tokens;
                row.served.output_source = estimate.output_tokens.map(|_| CountSource::Estimate);
            }
        }
        if let Some(class) = &class {
            row.class = self.names.get(class);
        }
        row.check()?;
        Ok(row)
    }

    /// Corrects two habits of gateways: they write zero for what is unknown, and leave cached
    /// tokens out of the input count.
    fn completed(
        &mut self,
        mut served: Measurement,
        api: Api,
        stream: Option<bool>,
    ) -> Measurement {
        self.tally.has_no_statuses |= served.outcome.is_none();
        served.outcome.get_or_insert(Outcome::Ok);
        if served.cached_tokens > served.input_tokens && served.input_tokens.is_some() {
            self.tally
                .say("some input counts left the cached tokens out, which were added to them");
            served.input_tokens = served
                .input_tokens
                .zip(served.cached_tokens)
                .map(|(uncached, cached)| uncached.saturating_add(cached));
        }
        if served.input_tokens.is_none_or(|tokens| tokens == 0) {
            (served.input_tokens, served.cached_tokens) = (None, None);
            served.output_tokens = served.output_tokens.filter(|tokens| *tokens > 0);
        } else if !api.generates() {
            served.output_tokens = Some(0);
        }
        served.reasoning_tokens = served.reasoning_tokens.min(served.output_tokens);
        served.input_source = served.input_tokens.map(|_| CountSource::Usage);
        served.output_source = served.output_tokens.map(|_| CountSource::Usage);
        let is_possible =
            |us: &i64| *us > 0 && served.e2e_us.is_none_or(|whole| *us <= whole + 1000);
        let may_stream = stream != Some(false) && api.generates();
        served.ttft_us = if may_stream {
            served.ttft_us.filter(is_possible)
        } else {
            None
        };
        served
    }

    /// Completes and checks a benchmark's row, whose figures need no correction.
    pub fn checked(&mut self, mut row: Row) -> Result<Row, String> {
        self.reading.take_problem()?;
        row.shape.stream = row.served.ttft_us.is_some() || row.failed();
        row.served.max_gap_us = row.served.gaps_us.iter().max().map(|gap| i64::from(*gap));
        row.served.output_source = row.served.output_tokens.map(|_| CountSource::Usage);
        row.check().map(|()| row)
    }

    pub fn add(&mut self, mut row: Row, identity: Option<Identity>) {
        self.count += 1;
        row.id = self.rows.len() as u64;
        NameFilter::for_imports().disguise(&mut row);
        match identity {
            Some(identity) => self.deduplicator.add(row, identity, &mut self.rows),
            None => self.rows.push(&row),
        }
    }

    /// Returns all rows and the tally. Each row's id is its index in the order of adding.
    pub fn finish(mut self) -> (Rows, Tally) {
        self.tally.repeats = self.deduplicator.finish(&mut self.rows);
        self.tally.key_fingerprint = Some(self.key.fingerprint());
        (self.rows.finish(), self.tally)
    }
}
