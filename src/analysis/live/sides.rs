//! Both recordings, with classes and kinds of request that mean the same on each side, and with
//! what the reference server expects of every request.

use std::collections::{BTreeMap, BTreeSet};

use super::calibration::Calibration;
use super::recording::{Recording, Replica, Request};
use super::reference::{Expected, Reference};
use crate::analysis::sample::Category;
use crate::analysis::verdict::{BySide, Side};
use crate::trace::property::Property;
use crate::trace::{Name, classes};

/// A category with the indexes of its class and of its kind of request.
#[derive(Clone, Copy)]
pub struct Label<'a> {
    pub category: &'a Category,
    pub class: usize,
    pub kind: u32,
}

pub struct Sides<'a> {
    pub recordings: BySide<&'a Recording>,
    pub classes: Vec<Name>,
    labels: BySide<Vec<Label<'a>>>,
}

/// A category's class without the model that its own table may have added.
fn whole_class(category: &Category) -> &str {
    let model = category.model.as_deref().unwrap_or_default();
    let before_model = category.class.strip_suffix(model);
    (before_model.and_then(|class| class.strip_suffix('@'))).unwrap_or(&category.class)
}

impl<'a> Sides<'a> {
    pub fn of(recordings: BySide<&'a Recording>) -> Self {
        let categories = |side: Side| {
            let rows = &recordings[side].measured.rows;
            rows.categories().map(|(category, _)| category)
        };
        let all = || Side::BOTH.into_iter().flat_map(categories);
        // A class that has several models on either side is split by model on both.
        let split: BTreeSet<&str> = all()
            .filter(|category| whole_class(category) != &*category.class)
            .map(whole_class)
            .collect();
        let class_of = |category: &Category| match &category.model {
            Some(model) if split.contains(whole_class(category)) => {
                classes::with_model(whole_class(category), model)
            }
            _ => category.class.clone(),
        };
        let knows_options = recordings.baseline.has_bodies == recordings.candidate.has_bodies;
        let kind_of = |category: &Category| {
            let mut kind = Property::kind(&category.properties);
            kind.retain(|property| knows_options && *property != Property::Streaming);
            // A log may not say that a request streamed, but its first token's time shows it.
            (kind, category.has_ttft)
        };
        let classes = Vec::from_iter(BTreeSet::from_iter(all().map(class_of)));
        let kinds = Vec::from_iter(BTreeSet::from_iter(all().map(kind_of)));
        let label = |category: &'a Category| {
            let (class, kind) = (class_of(category), kind_of(category));
            Label {
                category,
                class: classes.partition_point(|other| *other < class),
                kind: kinds.partition_point(|other| *other < kind) as u32,
            }
        };
        Self {
            labels: BySide::from_fn(|side| categories(side).map(label).collect()),
            recordings,
            classes,
        }
    }

    /// `None` for a request that only adds load.
    pub fn label(&self, side: Side, request: &Request) -> Option<Label<'a>> {
        Some(self.labels[side][request.category? as usize])
    }

    pub fn compared(&self, side: Side) -> impl Iterator<Item = (&Request, Label<'a>)> {
        let requests = self.recordings[side].requests();
        requests.filter_map(move |request| Some((request, self.label(side, request)?)))
    }
}

/// A reference server for each model of the baseline's.
pub struct References {
    by_model: BTreeMap<Option<Name>, Reference>,
    /// The model with the most requests. It stands in for one that the baseline lacks.
    main_model: Option<Name>,
}

/// A request that is compared, with what the reference server makes of it.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub request: &'a Request,
    pub reference: &'a Reference,
    pub expected: Expected,
    pub kind: u32,
}

impl References {
    /// `None` if the baseline has no request with both its counts and a latency.
    pub fn fit(baseline: &Recording) -> Option<Self> {
        let mut replicas: BTreeMap<&Option<Name>, Vec<&Replica>> = BTreeMap::new();
        for replica in &baseline.replicas {
            replicas.entry(&replica.model).or_default().push(replica);
        }
        let fit = |(model, replicas): (&&Option<Name>, &Vec<&Replica>)| {
            let reference = Calibration::of(replicas.iter().copied()).fit()?;
            Some(((*model).clone(), reference))
        };
        let by_model: BTreeMap<_, _> = replicas.iter().filter_map(fit).collect();
        let requests = |model: &&Option<Name>| -> usize {
            replicas[model].iter().map(|own| own.requests.len()).sum()
        };
        Some(Self {
            main_model: by_model.keys().max_by_key(requests)?.clone(),
            by_model,
        })
    }

    fn of(&self, replica: &Replica) -> &Reference {
        (self.by_model.get(&replica.model)).unwrap_or(&self.by_model[&self.main_model])
    }

    pub fn slowed(&self, [prefill, decode]: [f64; 2]) -> Self {
        let slowed = |(model, reference): (&Option<Name>, &Reference)| {
            (model.clone(), reference.slowed(prefill, decode))
        };
        Self {
            by_model: self.by_model.iter().map(slowed).collect(),
            main_model: self.main_model.clone(),
        }
    }

    /// For each class, the requests of one side that have their counts.
    pub fn cases<'a>(&'a self, sides: &Sides<'a>, side: Side) -> Vec<Vec<Case<'a>>> {
        let mut classes = vec![Vec::new(); sides.classes.len()];
        for replica in &sides.recordings[side].replicas {
            let reference = self.of(replica);
            let served = replica.requests.iter();
            for (request, expected) in served.zip(reference.serve(&replica.requests)) {
                if let Some(label) = sides.label(side, request).filter(|_| request.has_counts) {
                    classes[label.class].push(Case {
                        request,
                        reference,
                        expected,
                        kind: label.kind,
                    });
                }
            }
        }
        classes
    }
}
