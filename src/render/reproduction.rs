//! What `shrink` hands over: a script, and an issue for the server's maintainers. Neither names a
//! class, a model, a label or an address.

use serde::Serialize;

use super::document::{Block, Document, Opening};
use super::grid::{Entry, Grid, left, right};
use super::markdown;
use crate::analysis::{BySide, LossTest, Metric, Side, wording};
use crate::keyword::Keyword;
use crate::trace::property::Property;
use crate::trace::{ReplayRecord, Row, Setting, Table};
use crate::units::{change, count, counted, latency, percent, span};

pub struct Reproduction {
    /// It has none of the user's names. Its first `history` rows only fill the cache.
    pub trace: Table,
    pub history: usize,
    pub test: LossTest,
    /// What the baseline and the candidate gave in the last round.
    pub figures: [f64; 2],
    pub servers: BySide<ReplayRecord>,
    pub is_smallest: bool,
    /// The names of the fields in `--extra-body`. Their values may be secret.
    pub extra_fields: Vec<String>,
}

impl Reproduction {
    /// `sides` are the requests of both servers, or of each if they differ.
    pub fn script(&self, sides: &[impl Serialize], vocabulary: &[&str]) -> String {
        let case =
            serde_json::json!({"test": self.test, "sides": sides, "words": vocabulary.join(" ")});
        // JSON has no three quotes in a row, so it cannot end the script's string.
        let case = serde_json::to_string_pretty(&case).expect("it is plain data");
        include_str!("repro.py").replace("THE_CASE", &case)
    }

    fn loss(&self) -> String {
        let [before, after] = self.figures;
        let name = self.test.metric.label();
        if self.test.metric == Metric::ErrorRate {
            return format!("{name} {} → {}", percent(before), percent(after));
        }
        format!(
            "{name} {} → {} ({})",
            latency(before),
            latency(after),
            change(after / before)
        )
    }

    /// `2 requests with tools, after 1 that fills the cache`
    fn requests(&self) -> String {
        let measured = Vec::from_iter(self.trace.rows.iter().skip(self.history));
        let mut text = counted(measured.len(), "request");
        let mut common = properties_of(&measured[0]);
        common.retain(|property| {
            measured
                .iter()
                .all(|row| properties_of(row).contains(property))
        });
        if !common.is_empty() {
            text += &format!(" with {}", wording::listed(common, 4));
        }
        if measured.len() > 1
            && measured
                .iter()
                .all(|row| row.arrival == measured[0].arrival)
        {
            text += ", sent at once";
        }
        if self.history == 0 && self.shares_a_prefix(0) {
            text += ", with a prefix in common";
        }
        if self.history > 0 {
            text += &format!(", after {} to fill the cache", count(self.history));
        }
        text
    }

    fn shares_a_prefix(&self, index: usize) -> bool {
        let start_of = |row: Row| row.shape.prefix_hashes.first().copied();
        let own = start_of(self.trace.rows.get(index));
        own.is_some()
            && self
                .trace
                .rows
                .iter()
                .filter(|row| start_of(row.clone()) == own)
                .count()
                > 1
    }

    fn note_on_extra_body(&self) -> Option<String> {
        (!self.extra_fields.is_empty()).then(|| {
            format!(
                "Each request also had {}, which the script lacks. Give it that JSON object in \
                 EXTRA_BODY.",
                wording::listed(&self.extra_fields, 8)
            )
        })
    }

    pub fn document(&self, folder: &str) -> Document {
        let mut lines = Vec::from_iter(self.note_on_extra_body().map(|note| ("Body", note)));
        if !self.is_smallest {
            lines.push((
                "Time",
                "the budget ended first, so a smaller case may exist".into(),
            ));
        }
        let mut document = Document::new(Opening {
            word: "SHRUNK",
            verdict: None,
            answer: format!("{}: {}", self.requests(), self.loss()),
            lines,
            next: format!(
                "Send issue.md and repro.py, from {folder}, to the server's maintainers."
            ),
        });
        document.add(Block::Table(self.table_of_requests().on_screen(8)));
        document
    }

    pub fn issue(&self) -> String {
        let measured = self.trace.rows.len() - self.history;
        let of_which = if measured > 1 && self.test.metric != Metric::ErrorRate {
            " The figures are the mean of the tenth of the requests that lost most."
        } else {
            ""
        };
        format!(
            "# Regression: {loss} for {requests}\n\n\
             The candidate is worse than the baseline on the requests below: {loss}.{of_which} \
             {definition}\n\n\
             ## Servers\n\n{servers}\
             ## Requests\n\n{table}\
             ## To reproduce\n\n\
             ```sh\npython3 repro.py BASELINE_URL CANDIDATE_URL\n```\n\n\
             The script needs only Python's standard library. It sends these requests to each \
             server \
             three times, with new made-up words each time. It exits with 1 if the loss shows, and \
             with 0 if not.{extra_body}\n\n\
             `tailgate shrink` {version} cut them down from real traffic, and `trace.parquet` has \
             them for `tailgate replay`. {smallest}\n",
            loss = self.loss(),
            requests = self.requests(),
            definition = self.test.metric.definition(),
            servers = markdown::table(&self.table_of_servers()),
            table = markdown::table(&self.table_of_requests()),
            extra_body = self
                .note_on_extra_body()
                .map_or(String::new(), |note| format!(
                    " {}",
                    markdown::escaped(&note)
                )),
            version = env!("CARGO_PKG_VERSION"),
            smallest = if self.is_smallest {
                "No smaller or plainer case that it tried showed the loss as clearly."
            } else {
                "Its time ran out, so a smaller case may exist."
            },
        )
    }

    fn table_of_servers(&self) -> Grid {
        let row = |name: String, value: &dyn Fn(&ReplayRecord) -> Option<String>| {
            let values = Side::BOTH.map(|side| value(&self.servers[side]));
            let is_known = values.iter().any(Option::is_some);
            let values = values.map(|value| Entry::or_dash(value, |text| text));
            is_known.then(|| {
                [name.into()]
                    .into_iter()
                    .chain(values)
                    .collect::<Vec<Entry>>()
            })
        };
        let mut rows = vec![
            row("server".into(), &|record| {
                Some(record.server.dialect.clone())
            }),
            row("version".into(), &|record| record.server.version.clone()),
            row("context".into(), &|record| {
                record.server.context_tokens.map(count)
            }),
        ];
        for setting in Setting::ALL {
            rows.push(row(setting.to_string(), &|record| {
                record.setting(*setting).map(|value| count(value as u64))
            }));
        }
        Grid::new(
            [left(""), left("baseline"), left("candidate")],
            rows.into_iter().flatten(),
        )
    }

    fn table_of_requests(&self) -> Grid {
        let rows = self.trace.rows.iter().enumerate().map(|(index, row)| {
            let options = row.shape.parameters.iter().map(ToString::to_string);
            let others = properties_of(&row)
                .into_iter()
                .filter(|other| !matches!(other, Property::Option(_)));
            let prefix = self
                .shares_a_prefix(index)
                .then(|| "a shared prefix".into());
            let features = others
                .map(|property| property.to_string())
                .chain(options)
                .chain(prefix);
            vec![
                if index < self.history {
                    "fills the cache"
                } else {
                    "measured"
                }
                .into(),
                span(row.arrival.0 as f64 / 1e6).into(),
                format!(
                    "{}{}",
                    row.shape.api,
                    if row.shape.stream { ", streamed" } else { "" }
                )
                .into(),
                Entry::or_dash(row.asked_input(), count),
                Entry::or_dash(row.asked_output(), count),
                wording::listed(features, 8).into(),
            ]
        });
        let columns = [
            left("request"),
            right("at"),
            left("API"),
            right("prompt tokens"),
            right("output tokens"),
            left("with"),
        ];
        Grid::new(columns, rows)
    }
}

fn properties_of(row: &Row) -> Vec<Property> {
    let mut properties = Property::of(row);
    let has_grammar = row.shape.grammar.is_some();
    properties.retain(|property| match property {
        Property::Streaming => false,
        Property::Structured => !has_grammar,
        _ => true,
    });
    properties
}
