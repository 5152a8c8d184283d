//! What was left out of the logs and what they cannot tell, in words for the user.

use std::collections::{BTreeMap, BTreeSet};

use crate::import::outcomes::NO_STATUSES;
use crate::import::prefixes::SharedPrefix;
use crate::trace::{Manifest, Missing, Row};
use crate::units::{count, counted, percent, share};

#[derive(Default)]
pub struct Tally {
    left_out: BTreeMap<&'static str, usize>,
    said: BTreeSet<&'static str>,
    pub repeats: usize,
    /// Requests that the log counts and does not hold.
    pub unsaved: Missing,
    pub knows_streams: bool,
    pub has_no_statuses: bool,
    pub has_no_arrivals: bool,
    pub key_fingerprint: Option<String>,
    has_hashes: bool,
    /// The requests that succeeded. The counts below are of these requests too.
    requests: usize,
    without_counts: usize,
    without_prompts: usize,
    with_ttft: usize,
    unstreamed: usize,
    /// The tokens of the prompts that the log lacks, and how many of them it counts as cached.
    tokens_without_prompts: u64,
    cached_without_prompts: u64,
}

impl Tally {
    pub fn leave_out(&mut self, what: &'static str) {
        self.leave_out_many(what, 1);
    }

    pub fn leave_out_many(&mut self, what: &'static str, number: usize) {
        *self.left_out.entry(what).or_default() += number;
    }

    pub fn say(&mut self, note: &'static str) {
        self.said.insert(note);
    }

    pub fn is_silent(&self) -> bool {
        self.left_out.is_empty() && self.said.is_empty()
    }

    /// Counts a finished row, and marks it as streamed if the whole log says nothing about streams.
    pub fn complete(&mut self, row: &mut Row) {
        row.shape.stream |= !self.knows_streams && row.shape.api.generates();
        self.has_hashes |= !row.shape.prefix_hashes.is_empty();
        if !row.succeeded() {
            return;
        }
        self.requests += 1;
        self.without_counts += usize::from(
            row.served
                .input_tokens
                .zip(row.served.output_tokens)
                .is_none(),
        );
        self.unstreamed += usize::from(!row.shape.stream && row.shape.api.generates());
        self.with_ttft += usize::from(row.served.ttft_us.is_some());
        if row.shape.prefix_hashes.is_empty()
            && row.shape.api.generates()
            && row.served.input_tokens.is_some()
        {
            self.without_prompts += 1;
            self.cached_without_prompts += u64::from(row.served.cached_tokens.unwrap_or(0));
            self.tokens_without_prompts += u64::from(row.served.input_tokens.unwrap_or(0));
        }
    }

    pub fn mark(&self, manifest: &mut Manifest) {
        manifest.failures_unknown |= self.has_no_statuses;
        manifest.arrivals_unknown |= self.has_no_arrivals;
        if self.has_hashes && manifest.key_fingerprint.is_none() {
            manifest.key_fingerprint.clone_from(&self.key_fingerprint);
        }
    }

    pub fn left_out(&self) -> Option<String> {
        let kinds: Vec<_> = self
            .left_out
            .iter()
            .map(|(what, number)| format!("{what} ({})", count(*number)))
            .collect();
        (!kinds.is_empty()).then(|| format!("left out {}", kinds.join(", ")))
    }

    fn lacks_prompts(&self) -> String {
        let requests = format!(
            "{} of {}",
            count(self.without_prompts),
            counted(self.requests, "request")
        );
        match self.cached_without_prompts {
            0 => format!(
                "the log lacks all or part of the prompt of {requests}, so a replay shares no \
                 prefix among them and may be slower than the real traffic. Assume a prefix with \
                 --shared-prefix TOKENS"
            ),
            cached => format!(
                "the log lacks all or part of the prompt of {requests}. It counts {} of their \
                 tokens as cached, so a replay shares those",
                percent(share(cached, self.tokens_without_prompts))
            ),
        }
    }

    fn lacks_ttft(&self) -> &'static str {
        if !self.knows_streams {
            "the log has no times to the first token, and does not say which requests streamed, \
             so a replay streams all"
        } else if self.unstreamed > 0 {
            "the log has no times to the first token. With --stream a replay measures them for \
             every request"
        } else {
            "the log has no times to the first token, which a replay measures"
        }
    }

    pub fn notes(&self, assumed_prefix: Option<SharedPrefix>) -> Vec<String> {
        let mut notes = Vec::from_iter(self.left_out());
        if self.repeats > 0 {
            let records = counted(self.repeats, "record");
            notes.push(format!("merged {records} that repeated a request"));
        }
        if self.without_counts > 0 {
            notes.push(format!(
                "the log has no token counts for {}, so a replay gives them those of requests \
                 like them",
                counted(self.without_counts, "request")
            ));
        }
        if self.without_prompts > 0 && assumed_prefix.is_none() {
            notes.push(self.lacks_prompts());
        }
        if self.requests > 0 && self.with_ttft == 0 {
            notes.push(self.lacks_ttft().into());
        }
        if self.has_no_statuses {
            notes.push(NO_STATUSES.into());
        }
        notes.extend(self.said.iter().map(|note| note.to_string()));
        notes
    }
}
