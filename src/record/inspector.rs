//! The thread that parses and hashes request bodies, reads the ends of replies and makes rows, away from
//! the forwarding threads.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::metrics::DropReason;
use super::names::NameFilter;
use super::queue::{Exchange, Job, RequestBody};
use super::scrub::{HashKey, Shape};
use super::sink::Sink;
use super::tokens::{self, TokenCounter};
use super::{Options, Shared};
use crate::trace::classes;
use crate::trace::{CountSource, Manifest, Names, Outcome, Row};
use crate::wire::Request;
use crate::wire::decode::Decoder;
use crate::wire::json::{self, Json};
use crate::{panics, seed};

/// The inspector looks for work this often. It is never woken for it, which would cost the forwarding
/// thread a system call for every request.
const POLL_EVERY: Duration = Duration::from_millis(20);
/// Finished rows are written this often, also under a backlog. Each write holds its core for a while.
const FLUSH_EVERY: Duration = Duration::from_millis(100);

pub struct Inspector {
    shared: Arc<Shared>,
    key: HashKey,
    sample: f64,
    token_counter: Option<TokenCounter>,
    client_classes: NameFilter,
    models: NameFilter,
    automatic_classes: Names,
    id_source: u64,
    rows_made: u64,
}

impl Inspector {
    pub fn start(options: Options, shared: Arc<Shared>) -> io::Result<JoinHandle<()>> {
        let manifest = Manifest {
            key_fingerprint: Some(options.key.fingerprint()),
            sample: Some(options.sample).filter(|share| *share < 1.0),
            ..Manifest::made_by("record")
        };
        let sink =
            Sink::start(options.out, manifest, options.rotation, options.retention, shared.metrics.clone())?;
        let pseudonym_key = options.pseudonyms.then(|| options.key.clone());
        let inspector = Self {
            shared,
            key: options.key,
            sample: options.sample,
            token_counter: options.token_counter,
            client_classes: NameFilter::for_classes(pseudonym_key.clone()),
            models: NameFilter::for_models(pseudonym_key),
            automatic_classes: Names::default(),
            id_source: rand::random(),
            rows_made: 0,
        };
        thread::Builder::new().name("inspect".into()).spawn(move || inspector.run(sink))
    }

    fn run(mut self, mut sink: Sink) {
        // Exchanges that ended before their request's body was inspected.
        let (mut early, mut flushed): (Vec<Job>, _) = (Vec::new(), Instant::now());
        loop {
            let closed = self.shared.queue.is_closed();
            let began = Instant::now();
            let mut flush_if_due = |sink: &mut Sink| {
                if flushed.elapsed() > FLUSH_EVERY {
                    sink.flush();
                    flushed = Instant::now();
                }
            };
            let (mut jobs, mut unready): (Vec<_>, Vec<_>) =
                self.shared.queue.take().into_iter().partition(|job| !job.awaits_body());
            early.append(&mut unready);
            // At the end every body that will ever come is among `jobs`.
            jobs.extend(early.extract_if(.., |job| closed || !job.awaits_body()));
            for job in jobs {
                // A bug in inspecting one request must not end the recording of all others.
                match panics::contained(|| self.work(job)) {
                    Some(Some(row)) => sink.add(&row),
                    Some(None) => {}
                    None => tracing::error!("the inspection of a request failed unexpectedly"),
                }
                // A thread that woke on this core would otherwise wait out the whole batch. Under a backlog
                // the inspector needs its full share.
                if began.elapsed() < POLL_EVERY {
                    thread::yield_now();
                }
                flush_if_due(&mut sink);
            }
            flush_if_due(&mut sink);
            if closed {
                sink.flush();
                return sink.close();
            }
            thread::park_timeout(POLL_EVERY.saturating_sub(began.elapsed()));
        }
    }

    fn work(&mut self, job: Job) -> Option<Row> {
        match job {
            Job::Request(mut body) => {
                let shape = self.inspect(&mut body);
                body.settle(shape);
                None
            }
            Job::Finished(exchange) => {
                let made = self.make_row(*exchange);
                made.inspect(|row| self.shared.metrics.observe(row))
                    .map_err(|reason| self.shared.metrics.dropped(reason, 1))
                    .ok()
            }
        }
    }

    fn inspect(&self, body: &mut RequestBody) -> Result<Box<Shape>, DropReason> {
        let decoder = Decoder::for_encoding(&body.encoding, self.shared.forwarding.inspection_limit);
        if let Some(mut decoder) = decoder.map_err(|_| DropReason::Unparsable)? {
            body.bytes = decoder.decode(&body.bytes).map_err(|_| DropReason::Unparsable)?;
        }
        let json = match Json::parse(&body.bytes) {
            Some(json) => json,
            None => {
                json::mend_lone_surrogates(&mut body.bytes);
                Json::parse(&body.bytes).ok_or(DropReason::Unparsable)?
            }
        };
        let request = Request::read(body.api, &body.path, &json).ok_or(DropReason::Unparsable)?;
        let mut shape = Shape::of(&request, &self.key, self.shared.budget.holding());
        if seed::fraction(shape.conversation) >= self.sample {
            return Err(DropReason::SampledOut);
        }
        // Where the server will say, the slow count is spared, and the estimate covers a cancellation.
        let counter = self.token_counter.as_ref().filter(|_| !request.usage_expected);
        let (tokens, source) = tokens::of_prompt(&request, counter);
        (shape.row.input_tokens, shape.row.input_source) = (Some(tokens), Some(source));
        body.holding.release();
        shape.claim_memory().then(|| Box::new(shape)).ok_or(DropReason::Memory)
    }

    fn make_row(&mut self, exchange: Exchange) -> Result<Row, DropReason> {
        let Exchange { arrival, class_header, head_matches, shape, reply, .. } = exchange;
        let mut slot = shape.lock().map_err(|_| DropReason::Unparsable)?;
        let shape = std::mem::replace(&mut *slot, Err(DropReason::Incomplete))?;
        let observed = reply.read();
        let reply_hash = observed.digest.map(|digest| shape.reply_hash(&self.key, &digest));
        let counter = self
            .token_counter
            .as_ref()
            .filter(|_| observed.output_tokens.is_none() && observed.estimated_output_tokens.is_some());
        let counted = counter
            .and_then(|counter| Some(counter.count(&observed.text)? + counter.count(&observed.other_text)?));
        self.rows_made += 1;
        let mut row = Row { id: seed::id(self.id_source, self.rows_made), arrival, reply_hash, ..shape.row };
        observed.write_to(&mut row);
        if let Some(tokens) = counted.filter(|_| row.api.generates()) {
            (row.output_tokens, row.output_source) = (Some(tokens), Some(CountSource::Tokenizer));
        }
        let accepted = row.outcome == Some(Outcome::Ok);
        // The rules see the real model, which the row may not keep.
        row.model = shape.model.as_deref().map(Into::into);
        let named = class_header.and_then(|class| self.client_classes.admit(class.trim(), accepted));
        let class = named.or_else(|| self.shared.classes.of_request(&head_matches, &row));
        row.class = class.unwrap_or_else(|| self.automatic_classes.get(&classes::automatic(&row)));
        row.model = shape.model.and_then(|model| self.models.admit(&model, accepted));
        Ok(row)
    }
}
