//! The thread that parses and hashes request bodies, reads the ends of replies and makes rows, away
//! from the forwarding threads.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::inspection::{Inspection, TOKENIZER_DEADLINE};
use super::metrics::DropReason;
use super::mirror::Copier;
use super::names::NameFilter;
use super::options::Options;
use super::queue::{Exchange, Job, RequestBody};
use super::shared::Shared;
use super::sink::{FLUSH_EVERY, Sink};
use crate::scrub::Histories;
use crate::trace::classes::Automatic;
use crate::trace::{CountSource, Manifest, Outcome, RequestOption, Row, Shape};
use crate::wire::{Observed, estimate};
use crate::{panics, seed};

/// The inspector looks for work this often. It is never woken for it, which would cost the
/// forwarding thread a system call for every request.
const POLL_EVERY: Duration = Duration::from_millis(20);

/// The longest that the inspector keeps its core from a thread that woke there, unless it is
/// behind.
const YIELD_EVERY: Duration = Duration::from_micros(50);

pub struct Inspector {
    histories: Histories,
    shared: Arc<Shared>,
    inspection: Arc<Inspection>,
    /// The channel to the thread for large bodies; `None` once no more will come.
    large_bodies: Option<Sender<Box<RequestBody>>>,
    client_classes: NameFilter,
    models: NameFilter,
    replicas: NameFilter,
    own_replica: Option<String>,
    automatic_classes: Automatic,
    id_source: u64,
    rows_made: u64,
    has_warned_of_estimates: bool,
}

impl Inspector {
    pub fn start(
        options: Options,
        shared: Arc<Shared>,
        copier: Option<Copier>,
    ) -> io::Result<JoinHandle<()>> {
        let manifest = Manifest {
            key_fingerprint: Some(options.key.fingerprint()),
            sample: (options.sample < 1.0).then_some(options.sample),
            ..Manifest::made_by("record")
        };
        let sink = Sink::start(
            options.out,
            manifest,
            options.rotation,
            options.retention,
            shared.metrics.clone(),
        )?;
        let client_classes = NameFilter::for_classes(options.key.clone(), options.pseudonyms);
        let models = NameFilter::for_models(options.key.clone(), options.pseudonyms);
        let replicas = NameFilter::for_replicas(options.key.clone());
        let inspection = Arc::new(Inspection {
            copier,
            shared: shared.clone(),
            key: options.key,
            sample: options.sample,
            token_counter: options.token_counter,
        });
        let (large_bodies, queued) = mpsc::channel();
        let of_large = inspection.clone();
        let large = thread::Builder::new()
            .name("inspect-large".into())
            .spawn(move || of_large.inspect_large(queued))?;
        let inspector = Self {
            histories: Histories::default(),
            shared,
            inspection,
            large_bodies: Some(large_bodies),
            client_classes,
            models,
            replicas,
            own_replica: options.replica,
            automatic_classes: Automatic::new(options.class_by),
            id_source: rand::random(),
            rows_made: 0,
            has_warned_of_estimates: false,
        };
        thread::Builder::new()
            .name("inspect".into())
            .spawn(move || inspector.run(sink, &large))
    }

    fn run(mut self, mut sink: Sink, large: &JoinHandle<()>) {
        // Exchanges that ended before their request's body was inspected.
        let mut early: Vec<Job> = Vec::new();
        let mut flushed = Instant::now();
        loop {
            let closed = self.shared.queue.is_closed();
            let is_last = large.is_finished() && closed;
            let began = Instant::now();
            let mut flush_if_due = |sink: &mut Sink| {
                if flushed.elapsed() > FLUSH_EVERY {
                    sink.flush();
                    flushed = Instant::now();
                }
            };
            let (mut jobs, mut unready): (Vec<_>, Vec<_>) = self
                .shared
                .queue
                .take()
                .into_iter()
                .partition(|job| !job.awaits_body());
            early.append(&mut unready);
            // At the end every body that will ever come is among `jobs`.
            jobs.extend(early.extract_if(.., |job| is_last || !job.awaits_body()));

            let mut yielded = Instant::now();
            for job in jobs {
                // A bug in inspecting one request must not end the recording of all others.
                match panics::contained(|| self.work(job)) {
                    Some(Some(row)) => sink.add(row),
                    Some(None) => {}
                    None => tracing::error!("the inspection of a request failed unexpectedly"),
                }
                // A thread that woke on this core would otherwise wait out the whole batch. Under a
                // backlog the inspector needs its full share.
                let now = Instant::now();
                if now - yielded >= YIELD_EVERY {
                    if now - began < POLL_EVERY {
                        thread::yield_now();
                    }
                    flush_if_due(&mut sink);
                    yielded = Instant::now();
                }
            }
            flush_if_due(&mut sink);
            if is_last {
                sink.flush();
                return sink.close();
            }
            if closed {
                self.large_bodies = None;
            }
            let pause = if closed { POLL_EVERY / 10 } else { POLL_EVERY };
            thread::park_timeout(pause.saturating_sub(began.elapsed()));
        }
    }

    fn work(&mut self, job: Job) -> Option<Row> {
        match job {
            Job::Request(body) => {
                let large = self
                    .inspection
                    .inspect_if_small(body, &mut self.histories)?;
                // If the thread for large bodies is gone, the body is dropped and its request
                // counts as incomplete.
                let _ = self.large_bodies.as_ref()?.send(large);
                None
            }
            Job::Finished(exchange) => match self.make_row(*exchange) {
                Ok(row) => {
                    self.shared.metrics.observe(&row);
                    Some(row)
                }
                Err(reason) => {
                    self.shared.metrics.dropped(reason, 1);
                    None
                }
            },
        }
    }

    fn make_row(&mut self, exchange: Exchange) -> Result<Row, DropReason> {
        let Exchange {
            arrival,
            class_header,
            head_matches,
            encodings,
            shape,
            replica,
            reply,
            ended_at,
            ..
        } = exchange;
        let mut slot = shape.lock().map_err(|_| DropReason::Unparsable)?;
        let (shape, to_mirrors) = match std::mem::replace(&mut *slot, Err(DropReason::Incomplete)) {
            Ok(inspected) => (inspected.scrubbed, inspected.to_mirrors),
            Err(reason) => {
                if let Some(copier) = &self.inspection.copier {
                    copier.count_as_dropped(reason);
                }
                if reason == DropReason::Unparsable && reply.read().status == Some(200) {
                    self.shared.metrics.served_unread();
                }
                return Err(reason);
            }
        };
        let mut observed = reply.read();
        let key = &self.inspection.key;
        let reply_hash = observed.digest.map(|digest| shape.reply_hash(key, &digest));
        let reply_keys = if reply_hash.is_some() {
            shape.reply_keys(key, &observed.marks)
        } else {
            Vec::new()
        };
        if let Some(generated) = shape.after_echo(key, &observed.text) {
            observed.estimated_output_tokens = Some(estimate::tokens(generated.trim_start()));
            observed.text = generated.into();
        }
        let counted = self.count_output(&observed, &shape.row.shape, ended_at);
        self.rows_made += 1;
        let mut row = Row {
            id: seed::id(self.id_source, self.rows_made),
            arrival,
            shape: Shape {
                reply_hash,
                reply_keys,
                made_calls: observed.marks.made_calls,
                accept_encoding: encodings.list(),
                ..shape.row.shape
            },
            ..shape.row
        };
        observed.write_to(&mut row);
        if let Some(tokens) = counted
            && row.shape.api.generates()
        {
            row.served.output_tokens = Some(tokens);
            row.served.output_source = Some(CountSource::Tokenizer);
        }
        if row.has_estimated_counts() && !self.has_warned_of_estimates {
            self.has_warned_of_estimates = true;
            tracing::warn!(
                "a reply came without usage, so its token counts are estimates, from which no SLO \
                 passes and no fleet is sized. Record with --inject-usage"
            );
        }
        let accepted = row.served.outcome == Some(Outcome::Ok);
        // The rules see the real model, which the row may not keep.
        row.shape.model = shape.model.as_deref().map(Into::into);
        let named =
            class_header.and_then(|class| self.client_classes.admit(class.trim(), accepted));
        let class = named.or_else(|| self.shared.classes.of_request(&head_matches, &row));
        row.class = class.unwrap_or_else(|| self.automatic_classes.of(&row));
        row.shape.model = shape
            .model
            .and_then(|model| self.models.admit(&model, accepted));
        if let Some(adapter) = shape.adapter {
            row.shape.adapter = self.models.admit(&adapter, accepted);
            if row.shape.adapter.is_none() {
                row.shape.options.push(RequestOption::Adapter);
            }
        }
        let replica = replica.as_ref().and_then(|value| value.to_str().ok());
        let replica = replica.or(self.own_replica.as_deref());
        row.served.replica = replica.and_then(|name| self.replicas.admit(name.trim(), true));
        if let Some(to_mirrors) = to_mirrors {
            to_mirrors.send_replace(Some(Arc::new(row.clone())));
        }
        Ok(row)
    }

    /// Counts a reply with the tokenizer, if the server gave no count and there is time for it.
    fn count_output(&self, observed: &Observed, shape: &Shape, ended_at: Instant) -> Option<u32> {
        if observed.output_tokens.is_some() || observed.estimated_output_tokens.is_none() {
            return None;
        }
        // An exchange may have waited for its large body, which says nothing about a backlog here.
        let has_large_part = shape.part_bytes.iter().any(|bytes| *bytes > 8 << 10);
        let began = if has_large_part {
            Instant::now()
        } else {
            ended_at
        };
        let is_late = || began.elapsed() > TOKENIZER_DEADLINE;
        [&observed.text, &observed.reasoning, &observed.other_text]
            .into_iter()
            .map(|text| self.inspection.count(text, is_late))
            .sum()
    }
}
