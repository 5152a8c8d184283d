//! Opens the traffic that a command sends or models.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Watcher;
use super::source::{Source, Streaming};
use crate::analysis::{Criteria, Slo};
use crate::dispatch::{Load, Overflow};
use crate::error::{Error, Result};
use crate::import::{self, ReadOptions};
use crate::replay::OwnPrompts;
use crate::synth::ClassSpec;
use crate::trace::Api;
use crate::units::{counted, percent};

pub enum TrafficOrigin {
    Trace(PathBuf),
    MadeUp(Box<ClassSpec>),
}

pub struct TrafficOptions {
    pub origin: TrafficOrigin,
    pub read: ReadOptions,
    pub prompts: Option<PathBuf>,
    pub probe_prompts: Option<PathBuf>,
    pub api: Option<Api>,
    pub streams_all: bool,
    pub overflow: Overflow,
    pub load: Load,
    /// Whether the user has set the load or the pace, in which case a sample is never scaled up.
    pub is_load_given: bool,
    /// Whether `load` is one replica's share of a fleet's traffic.
    pub is_share_of_fleet: bool,
}

impl TrafficOptions {
    /// The files that no output may replace.
    pub fn inputs(&self) -> Vec<PathBuf> {
        let mut inputs = Vec::new();
        if let TrafficOrigin::Trace(path) = &self.origin {
            inputs.push(path.clone());
        }
        inputs.extend(self.prompts.clone());
        inputs.extend(self.probe_prompts.clone());
        inputs
    }

    pub fn open(&self, criteria: &Criteria, watcher: &dyn Watcher) -> Result<Source> {
        self.open_streaming_for(&criteria.slos, criteria, watcher)
    }

    /// A reply that was recorded whole is streamed if one of `slos` needs that.
    pub fn open_streaming_for(
        &self,
        slos: &[Slo],
        criteria: &Criteria,
        watcher: &dyn Watcher,
    ) -> Result<Source> {
        if self.prompts.is_some() && self.overflow == Overflow::Clamp {
            return Err(Error::input(
                "your own prompts are never cut. Use --on-overflow skip in place of clamp",
            ));
        }
        let prompts = self.read_prompts(self.prompts.as_deref(), watcher)?;
        let probe_prompts = self.read_prompts(self.probe_prompts.as_deref(), watcher)?;
        let mut source = match &self.origin {
            TrafficOrigin::Trace(path) => {
                let trace = import::open(path, &self.read)?;
                for note in &trace.notes {
                    watcher.say(&format!("note: {note}"));
                }
                let streaming = if self.streams_all {
                    Streaming::All
                } else {
                    Streaming::For(slos)
                };
                Source::of_trace(trace, prompts, self.api, streaming)
            }
            TrafficOrigin::MadeUp(class) => {
                watcher.say("note: no trace was given, so the requests are made up");
                Source::made_up(*class.clone(), prompts, self.api)
            }
        };
        source.probe_prompts = probe_prompts;
        criteria.check_classes(source.typical()?.rows.contents().classes.iter())?;
        Ok(source)
    }

    /// Whether the answer is about all of the traffic, and not only about the rows of the trace.
    pub fn needs_full_load(&self, criteria: &Criteria) -> bool {
        !criteria.slos.is_empty() || self.is_share_of_fleet
    }

    /// The load at which a trace that is a sample stands for all of the traffic.
    pub fn full_load(&self, source: &Source, watcher: &dyn Watcher) -> Load {
        let load = self.load.clone();
        if self.is_load_given {
            return load;
        }
        let Some(share) = source.trace().and_then(|trace| trace.manifest.sample) else {
            return load;
        };
        watcher.say(&format!(
            "note: the trace is a sample of {}, so its sessions are multiplied to stand for all \
             of the traffic. --load 1 sends it as it is",
            percent(share)
        ));
        Load {
            factor: load.factor / share,
            allows_for_sample: true,
            ..load
        }
    }

    fn read_prompts(
        &self,
        path: Option<&Path>,
        watcher: &dyn Watcher,
    ) -> Result<Option<Arc<OwnPrompts>>> {
        let Some(path) = path else {
            return Ok(None);
        };
        let prompts = import::parse_as_text(path, |text, extension| {
            OwnPrompts::parse(text, extension, self.read.hints.skip_bad_rows)
        })?;
        if prompts.left_out > 0 {
            watcher.say(&format!(
                "note: left out {} of {}",
                counted(prompts.left_out, "bad row"),
                path.display()
            ));
        }
        Ok(Some(Arc::new(prompts)))
    }
}
