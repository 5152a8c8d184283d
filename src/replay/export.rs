//! The requests of a workload as a script can send them. They hold made-up words, and neither the
//! user's names, nor headers, nor `--extra-body`.

use std::collections::HashSet;
use std::sync::Arc;

use base64::Engine;
use serde::Serialize;

use super::plan::Plan;
use super::preflight::template::Template;
use super::prompt::build::Prompts;
use super::prompt::history::History;
use super::{Probed, Workload};

/// A script puts the server's own names in place of these. The number after `MODEL` is the model's
/// index in the server's list.
const MODEL: &str = "LISTED_MODEL_";
const ADAPTER: &str = "ADAPTER_NAME";
/// The names in a made-up grammar have at least this many letters.
const SHORTEST_NAME: usize = 8;

#[derive(PartialEq, Serialize)]
pub struct ExportedRequest {
    pub at_s: f64,
    pub path: String,
    pub content_type: &'static str,
    pub accept_encoding: Option<String>,
    pub output_tokens: u32,
    /// A name in its grammar. A script changes it, so that the server must compile the grammar
    /// anew.
    pub made_up_name: Option<String>,
    pub json: Option<serde_json::Value>,
    /// A body that is not JSON.
    pub base64: Option<String>,
}

/// The first long name that only the first body has.
fn made_up_name(bodies: &[bytes::Bytes; 2]) -> Option<String> {
    let [own, other] = bodies.each_ref().map(|body| {
        let words = body.split(|byte| !byte.is_ascii_alphanumeric() && !b"+/ ".contains(byte));
        words.filter(|word| word.len() >= SHORTEST_NAME && word.iter().all(u8::is_ascii_lowercase))
    });
    let other: HashSet<&[u8]> = other.collect();
    let name = own.into_iter().find(|name| !other.contains(name))?;
    Some(String::from_utf8_lossy(name).into())
}

impl Probed {
    pub fn export(&self, workload: &Workload) -> Vec<ExportedRequest> {
        let mut templates = self.templates.clone();
        for template in templates.values_mut() {
            let listed = self
                .server
                .models
                .iter()
                .position(|model| **model == *template.model);
            let mut unnamed = Template::clone(template);
            unnamed.model = format!("{MODEL}{}", listed.unwrap_or(0)).into();
            unnamed.adapters = [ADAPTER.into()].into();
            *template = Arc::new(unnamed);
        }
        let plan = Plan::new(workload.clone(), templates, &self.target.options);
        let schedule = &plan.workload.schedule;
        let export = |(entry, demand): (crate::dispatch::Entry, _)| {
            let mut row = schedule.trace.rows.get(entry.row);
            let adapters = &self.templates[&workload.template_key(&row)].adapters;
            let adapter = row
                .shape
                .adapter
                .take()
                .filter(|name| adapters.contains(&**name));
            row.shape.adapter = adapter.map(|_| ADAPTER.into());
            let [own, other] = ["one", "another"].map(|salt| {
                let prompts = Prompts::new(salt, Default::default());
                prompts
                    .build(&plan, &entry, &row, demand, &History::default())
                    .exchange
                    .message
            });
            let json = serde_json::from_slice(&own.body).ok();
            let encodings = own
                .accept_encoding
                .as_ref()
                .and_then(|value| value.to_str().ok());
            ExportedRequest {
                at_s: entry.scheduled_us as f64 / 1e6,
                content_type: own.content_type,
                accept_encoding: encodings.map(String::from),
                output_tokens: demand.output / row.sequences(),
                made_up_name: (row.shape.grammar)
                    .and_then(|_| made_up_name(&[own.body.clone(), other.body])),
                base64: (json.is_none())
                    .then(|| base64::engine::general_purpose::STANDARD.encode(&own.body)),
                json,
                path: own.path,
            }
        };
        schedule.planned().map(export).collect()
    }
}
