//! What was left out of the files and what they cannot tell, in words for the user.

use std::collections::{BTreeMap, BTreeSet};

use super::meaning::Meaning;
use crate::import::outcomes::NO_STATUSES;
use crate::import::prefixes::SharedPrefix;
use crate::trace::{Missing, Row};
use crate::units::{count, counted, percent, share};

/// What is counted while records are read.
#[derive(Default)]
pub struct Tally {
    left_out: BTreeMap<&'static str, usize>,
    rows_that: BTreeMap<&'static str, usize>,
    said: BTreeSet<&'static str>,
    /// A bit for each meaning whose column some record had.
    found: u32,
    /// Requests that a file counts and does not hold.
    pub unsaved: Missing,
    pub knows_streams: bool,
    pub has_no_statuses: bool,
    pub has_no_arrivals: bool,
    /// Whether the latest problem is of the whole file, so that leaving a row out is no remedy.
    pub is_refused: bool,
}

impl Tally {
    /// Counts records that give no row. `what` names them in a note, as in "health checks".
    pub fn leave_out(&mut self, what: &'static str, number: usize) {
        *self.left_out.entry(what).or_default() += number;
    }

    /// Counts a row. `what` completes "3 rows …" in a note.
    pub fn count(&mut self, what: &'static str) {
        *self.rows_that.entry(what).or_default() += 1;
    }

    pub fn say(&mut self, note: &'static str) {
        self.said.insert(note);
    }

    pub fn mark_found(&mut self, meaning: Meaning) {
        self.found |= 1 << meaning as u32;
    }

    pub fn has_found(&self, meaning: Meaning) -> bool {
        self.found >> meaning as u32 & 1 == 1
    }

    pub fn absorb(&mut self, other: Self) {
        for (what, number) in other.left_out {
            self.leave_out(what, number);
        }
        for (what, rows) in other.rows_that {
            *self.rows_that.entry(what).or_default() += rows;
        }
        self.said.extend(other.said);
        self.found |= other.found;
        self.unsaved.add(other.unsaved);
        self.knows_streams |= other.knows_streams;
        self.has_no_statuses |= other.has_no_statuses;
        self.has_no_arrivals |= other.has_no_arrivals;
    }

    pub fn is_silent(&self) -> bool {
        self.left_out.is_empty() && self.said.is_empty()
    }

    pub fn left_out(&self) -> Option<String> {
        let kinds: Vec<_> = self
            .left_out
            .iter()
            .map(|(what, number)| format!("{what} ({})", count(*number)))
            .collect();
        (!kinds.is_empty()).then(|| format!("left out {}", kinds.join(", ")))
    }

    pub fn other_notes(&self) -> Vec<String> {
        let of_rows = self.rows_that.iter();
        let mut notes =
            Vec::from_iter(of_rows.map(|(what, rows)| format!("{} {what}", counted(*rows, "row"))));
        if self.has_no_statuses {
            notes.push(NO_STATUSES.into());
        }
        notes.extend(self.said.iter().map(|note| note.to_string()));
        notes
    }
}

/// What the finished rows of logs lack. Only requests that succeeded are counted.
#[derive(Default)]
pub struct Gaps {
    requests: usize,
    without_counts: usize,
    without_prompts: usize,
    with_ttft: usize,
    unstreamed: usize,
    /// The tokens of the prompts that the log lacks, and how many of them it counts as cached.
    tokens_without_prompts: u64,
    cached_without_prompts: u64,
}

impl Gaps {
    pub fn add(&mut self, row: &Row) {
        if !row.succeeded() {
            return;
        }
        let served = &row.served;
        self.requests += 1;
        self.without_counts += usize::from(served.input_tokens.zip(served.output_tokens).is_none());
        self.unstreamed += usize::from(!row.shape.stream && row.shape.api.generates());
        self.with_ttft += usize::from(served.ttft_us.is_some());
        if row.shape.prefix_hashes.is_empty()
            && row.shape.api.generates()
            && served.input_tokens.is_some()
        {
            self.without_prompts += 1;
            self.cached_without_prompts += u64::from(served.cached_tokens.unwrap_or(0));
            self.tokens_without_prompts += u64::from(served.input_tokens.unwrap_or(0));
        }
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

    fn lacks_ttft(&self, knows_streams: bool) -> &'static str {
        if !knows_streams {
            "the log has no times to the first token, and does not say which requests streamed, \
             so a replay streams all"
        } else if self.unstreamed > 0 {
            "the log has no times to the first token. With --stream a replay measures them for \
             every request"
        } else {
            "the log has no times to the first token, which a replay measures"
        }
    }

    pub fn notes(&self, knows_streams: bool, assumed_prefix: Option<SharedPrefix>) -> Vec<String> {
        let mut notes = Vec::new();
        if self.without_counts > 0 && self.without_counts == self.requests {
            notes.push(
                "its requests have no token counts, so they cannot be replayed. Have the program \
                 log usage; a stream has it only with stream_options.include_usage"
                    .into(),
            );
        } else if self.without_counts > 0 {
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
            notes.push(self.lacks_ttft(knows_streams).into());
        }
        notes
    }
}
