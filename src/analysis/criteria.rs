//! What the user holds a result to.

use std::collections::BTreeSet;

use super::caveat::CaveatKind;
use super::slo::{ALL_CLASSES, Slo};
use super::tolerance::Tolerance;
use crate::error::{Error, Result, unknown_name};
use crate::trace::{Name, classes};

#[derive(Clone, Debug, Default)]
pub struct Criteria {
    pub tolerances: Vec<Tolerance>,
    pub slos: Vec<Slo>,
    /// The kinds of caveat that the user overrules.
    pub accepted: Vec<CaveatKind>,
    /// The other candidates that are compared with the same baseline, and share its false alarms.
    pub rivals: usize,
    /// In a watch, the share of the error rates that this look may spend.
    pub look: Option<f64>,
}

impl Criteria {
    /// One candidate's share of each false-alarm rate (Bonferroni).
    pub fn alarm_share(&self) -> f64 {
        self.share_of_look() / (self.rivals + 1) as f64
    }

    pub fn share_of_look(&self) -> f64 {
        self.look.unwrap_or(1.0)
    }

    /// The same criteria with only the SLOs that `keeps` picks.
    pub fn with_slos(&self, keeps: impl Fn(&Slo) -> bool) -> Self {
        Self {
            slos: self.slos.iter().filter(|slo| keeps(slo)).cloned().collect(),
            ..self.clone()
        }
    }

    /// For a command that cannot judge an SLO on throughput, for the given reason.
    pub fn refuse_throughput(&self, reason: &str) -> Result<()> {
        refuse(self.slos.iter().find(|slo| slo.metric().is_none()), reason)
    }

    /// For a command that has only a model to judge by.
    pub fn refuse_unmodelled(&self) -> Result<()> {
        let reason =
            "a model has no failures and no gaps between tokens, which `plan --target` measures";
        refuse(self.slos.iter().find(|slo| !slo.is_modelled()), reason)
    }

    /// A misspelt class would otherwise bind nothing, and pass.
    pub fn check_classes<'a>(&self, present: impl Iterator<Item = &'a Name>) -> Result<()> {
        let of_slos = self
            .slos
            .iter()
            .filter_map(|slo| slo.class.as_deref())
            .filter(|class| *class != ALL_CLASSES);
        let mut named = of_slos.chain(
            self.tolerances
                .iter()
                .filter_map(|known| known.class.as_deref()),
        );
        let present: BTreeSet<&str> = present.map(|class| &**class).collect();
        match named.find(|named| !present.iter().any(|class| classes::includes(named, class))) {
            Some(class)
                if let Some((whole, _)) = class.split_once('@')
                    && present.contains(whole) =>
            {
                Err(Error::input(format!(
                    "an SLO or a tolerance names a model of {whole}, which has only one here. \
                     Name the class without @ and the model"
                )))
            }
            Some(class) => Err(Error::input(format!(
                "an SLO or a tolerance names an {}",
                unknown_name(
                    "class",
                    class,
                    &present.into_iter().take(40).collect::<Vec<_>>()
                )
            ))),
            None => Ok(()),
        }
    }
}

fn refuse(slo: Option<&Slo>, reason: &str) -> Result<()> {
    match slo {
        Some(slo) => Err(Error::input(format!(
            "the SLO {slo} cannot be judged here: {reason}. Leave it out, and judge it with \
             `tailgate replay`"
        ))),
        None => Ok(()),
    }
}
