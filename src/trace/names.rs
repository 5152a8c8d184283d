//! Which strings may be stored as a class or a model. Anything else could be a prompt, a user or a
//! key.

use std::borrow::Cow;

use foldhash::HashMap;

use super::{Name, Row};
use crate::seed;
use crate::units::counted;

pub const MAX_CLASS_BYTES: usize = 48;
pub const MAX_MODEL_BYTES: usize = 96;
const KEY_PREFIXES: [&str; 9] = [
    "sk-", "sk_", "hf_", "ghp_", "gsk_", "xai-", "nvapi-", "AIza", "eyJ",
];

pub fn looks_like_a_key(text: &str) -> bool {
    KEY_PREFIXES.iter().any(|prefix| text.starts_with(prefix))
}

/// Keeps a spreadsheet from running a text as a formula.
pub fn spreadsheet_safe(text: &str) -> Cow<'_, str> {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) {
        format!("'{text}").into()
    } else {
        text.into()
    }
}

/// The rule for what a client or a server sends.
pub fn looks_like_a_name(text: &str, max_bytes: usize) -> bool {
    text.is_ascii() && !text.contains(' ') && looks_like_a_label(text, max_bytes)
}

/// The rule for a column of a file, where a class may be called `API log` or `Übersetzung`.
pub fn looks_like_a_label(text: &str, max_bytes: usize) -> bool {
    const MAX_WORDS: usize = 3;
    text.len() <= max_bytes
        && text.starts_with(char::is_alphanumeric)
        && text
            .chars()
            .all(|c| c.is_alphanumeric() || "._-:/ ".contains(c))
        && !text.contains("://")
        && text.split(' ').count() <= MAX_WORDS
        && !text.split(' ').any(looks_like_a_key)
}

/// A model may also be a path, as vLLM names one, or have a version after `@`, as Vertex AI's have.
fn looks_like_a_model(text: &str) -> bool {
    let name = text.trim_start_matches(['.', '/']);
    let name = name.strip_prefix('@').unwrap_or(name).replace('+', "-");
    let (name, version) = name.split_once('@').unwrap_or((&name, ""));
    let is_version =
        version.chars().all(|c| c.is_ascii_digit()) || ["latest", "default"].contains(&version);
    is_version && text.len() <= MAX_MODEL_BYTES && looks_like_a_label(name, MAX_MODEL_BYTES)
}

/// The rule for a model that a client or a server sends. A path into someone's home folder has
/// their name.
pub fn looks_like_a_sent_model(text: &str) -> bool {
    let is_in_a_home = text.starts_with("/home/") || text.starts_with("/Users/");
    text.is_ascii() && !text.contains(' ') && !is_in_a_home && looks_like_a_model(text)
}

/// The name under which a server answered. One that is no name still has to be told from another.
pub fn of_served_model(text: &str) -> Name {
    if looks_like_a_sent_model(text) {
        text.into()
    } else {
        format!("model-{:06x}", seed::of_text(text) >> 40).into()
    }
}

/// Numbers the classes and the models whose names may not stay, so that they stay apart.
pub struct NameFilter {
    fault: &'static str,
    is_class: fn(&str) -> bool,
    is_model: fn(&str) -> bool,
    numbered: HashMap<Name, Name>,
    numbered_models: HashMap<Name, Name>,
    changed_rows: usize,
}

impl NameFilter {
    /// For another program's file, whose columns may hold anything.
    pub fn for_imports() -> Self {
        Self {
            fault: "are not short and plain",
            is_class: |class| looks_like_a_label(class, MAX_CLASS_BYTES),
            is_model: looks_like_a_model,
            ..Self::for_our_tables()
        }
    }

    /// In our own table a class may be called whatever the user's rules say.
    pub fn for_our_tables() -> Self {
        let is_no_key = |name: &str| !looks_like_a_key(name);
        Self {
            fault: "look like keys",
            is_class: is_no_key,
            is_model: is_no_key,
            numbered: HashMap::default(),
            numbered_models: HashMap::default(),
            changed_rows: 0,
        }
    }

    pub fn apply(&mut self, row: &mut Row) {
        let model = row.shape.model.take_if(|model| !(self.is_model)(model));
        if let Some(model) = &model {
            let number = self.numbered_models.len() + 1;
            let numbered = self.numbered_models.entry(model.clone());
            row.shape.model = Some(
                numbered
                    .or_insert_with(|| format!("model-{number}").into())
                    .clone(),
            );
        }
        let renames = !row.class.is_empty() && !(self.is_class)(&row.class);
        if renames {
            let number = self.numbered.len() + 1;
            let numbered = self.numbered.entry(row.class.clone());
            row.class = numbered
                .or_insert_with(|| format!("class-{number}").into())
                .clone();
        }
        self.changed_rows += usize::from(renames || model.is_some());
    }

    /// For a row that waits in the temporary file before `apply` sees it. A name that will not stay
    /// becomes a digest, which every filter takes for a key.
    pub fn disguise(&self, row: &mut Row) {
        let digest =
            |name: &str| Name::from(format!("{}{:x}", KEY_PREFIXES[0], seed::of_text(name)));
        if !row.class.is_empty() && !(self.is_class)(&row.class) {
            row.class = digest(&row.class);
        }
        if let Some(model) = row
            .shape
            .model
            .as_mut()
            .filter(|model| !(self.is_model)(model))
        {
            *model = digest(model);
        }
    }

    pub fn note(&self) -> Option<String> {
        let rows = counted(self.changed_rows, "row");
        (self.changed_rows > 0).then(|| {
            format!(
                "the names in {rows} {}, so such a class or model is numbered",
                self.fault
            )
        })
    }
}
