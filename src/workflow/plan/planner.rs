//! The inputs of a plan.

use crate::analysis::Criteria;
use crate::analysis::capacity::{Fleet, Subject};
use crate::dispatch::{Load, Overflow};
use crate::sim::model::router::Router;
use crate::trace::Table;
use crate::workflow::Watcher;

#[derive(Clone)]
pub struct Planner<'a> {
    pub subject: Subject,
    pub trace: &'a Table,
    pub load: Load,
    pub overflow: Overflow,
    pub router: Router,
    pub fleet: Fleet,
    pub criteria: &'a Criteria,
    /// The criteria that a model can judge. A real run judges the rest.
    pub modelled: Criteria,
    pub watcher: &'a dyn Watcher,
}
