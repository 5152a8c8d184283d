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

/// Starts the digest that `NameFilter` puts in place of a rejected name. No real name has
/// a NUL byte.
const REJECTED_MARKER: &str = "\0rejected:";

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

/// Whether a name that a client or a server sent may be stored.
pub fn looks_like_a_name(text: &str, max_bytes: usize) -> bool {
    text.is_ascii() && !text.contains(' ') && looks_like_a_label(text, max_bytes)
}

/// Whether a name in a column of a file may be stored. There a class may be called `API log` or
/// `Übersetzung`.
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

/// Whether a model's name may be stored. It may be a path, as in vLLM, or have a version after `@`,
/// as in Vertex AI.
fn looks_like_a_model(text: &str) -> bool {
    let name = text.trim_start_matches(['.', '/']);
    let name = name.strip_prefix('@').unwrap_or(name).replace('+', "-");
    let (name, version) = name.split_once('@').unwrap_or((&name, ""));
    let is_version =
        version.chars().all(|c| c.is_ascii_digit()) || ["latest", "default"].contains(&version);
    is_version && text.len() <= MAX_MODEL_BYTES && looks_like_a_label(name, MAX_MODEL_BYTES)
}

/// Whether a model's name that a client or a server sent may be stored. A path into a home folder
/// may not, since it has a person's name.
pub fn looks_like_a_sent_model(text: &str) -> bool {
    let is_in_a_home = text.starts_with("/home/") || text.starts_with("/Users/");
    text.is_ascii() && !text.contains(' ') && !is_in_a_home && looks_like_a_model(text)
}

/// The name to store for the model that answered. A name that may not be stored becomes a digest,
/// so that two such models stay distinct.
pub fn of_served_model(text: &str) -> Name {
    if looks_like_a_sent_model(text) {
        text.into()
    } else {
        format!("model-{:06x}", seed::of_text(text) >> 40).into()
    }
}

/// Whether a replica's name may be stored. An address may not, since it maps a private network.
pub fn looks_like_a_replica(text: &str) -> bool {
    let is_octet = |part: &&str| part.parse::<u8>().is_ok();
    let parts = Vec::from_iter(text.split(['-', '_']));
    // A cloud's hosts have names such as ip-10-0-3-7.
    let spells_an_address = parts.windows(4).any(|four| four.iter().all(is_octet));
    looks_like_a_label(text, MAX_MODEL_BYTES) && !text.contains([':', '.']) && !spells_an_address
}

fn disguised_if(is_rejected: bool, name: &str) -> Name {
    if is_rejected {
        format!("{REJECTED_MARKER}{:x}", seed::of_text(name)).into()
    } else {
        name.into()
    }
}

/// Replaces the names of classes and models that may not be stored by numbers, so that they stay
/// distinct.
pub struct NameFilter {
    fault: &'static str,
    is_class: fn(&str) -> bool,
    is_model: fn(&str) -> bool,
    numbered: HashMap<Name, Name>,
    numbered_models: HashMap<Name, Name>,
    changed_rows: usize,
}

impl NameFilter {
    /// The filter for another program's file, whose columns may hold anything.
    pub fn for_imports() -> Self {
        Self {
            fault: "are not short and plain",
            is_class: |class| looks_like_a_label(class, MAX_CLASS_BYTES),
            is_model: looks_like_a_model,
            ..Self::for_our_tables()
        }
    }

    /// The filter for rows whose rejected names another filter has disguised.
    pub fn for_disguised_names() -> Self {
        Self {
            is_class: |_| true,
            is_model: |_| true,
            ..Self::for_imports()
        }
    }

    /// The filter for tailgate's own tables. It rejects only keys, since a class may have any name
    /// that the user's rules give.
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

    fn rejects_class(&self, class: &str) -> bool {
        class.starts_with(REJECTED_MARKER) || !class.is_empty() && !(self.is_class)(class)
    }

    fn rejects_model(&self, model: &str) -> bool {
        model.starts_with(REJECTED_MARKER) || !(self.is_model)(model)
    }

    pub fn apply(&mut self, row: &mut Row) {
        let model = row.shape.model.take_if(|model| self.rejects_model(model));
        if let Some(model) = &model {
            let number = self.numbered_models.len() + 1;
            let numbered = self.numbered_models.entry(model.clone());
            row.shape.model = Some(
                numbered
                    .or_insert_with(|| format!("model-{number}").into())
                    .clone(),
            );
        }
        let renames = self.rejects_class(&row.class);
        if renames {
            let number = self.numbered.len() + 1;
            let numbered = self.numbered.entry(row.class.clone());
            row.class = numbered
                .or_insert_with(|| format!("class-{number}").into())
                .clone();
        }
        self.changed_rows += usize::from(renames || model.is_some());
    }

    /// A class's name or, if that is rejected, a marked digest. A rejected name then never reaches
    /// the temporary file in which its row waits for `apply`. Every filter rejects the marker.
    pub fn disguised_class(&self, class: &str) -> Name {
        disguised_if(self.rejects_class(class), class)
    }

    pub fn disguised_model(&self, model: &str) -> Name {
        disguised_if(self.rejects_model(model), model)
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
