//! Which strings may be stored as a class or a model. Anything else could be a prompt, a user or a key.

use foldhash::HashMap;

use super::{Name, Row};
use crate::seed;
use crate::units::counted;

pub const MAX_CLASS_BYTES: usize = 48;
pub const MAX_MODEL_BYTES: usize = 96;
const KEY_PREFIXES: [&str; 9] = ["sk-", "sk_", "hf_", "ghp_", "gsk_", "xai-", "nvapi-", "AIza", "eyJ"];

pub fn looks_like_a_key(text: &str) -> bool {
    KEY_PREFIXES.iter().any(|prefix| text.starts_with(prefix))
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
        && text.chars().all(|c| c.is_alphanumeric() || "._-:/ ".contains(c))
        && !text.contains("://")
        && text.split(' ').count() <= MAX_WORDS
        && !text.split(' ').any(looks_like_a_key)
}

/// A model may also be a path, as vLLM names one, or have a version after `@`, as Vertex AI's have.
fn looks_like_a_model(text: &str) -> bool {
    let name = text.strip_prefix(['/', '@']).unwrap_or(text).replace('+', "-");
    let (name, version) = name.split_once('@').unwrap_or((&name, ""));
    let is_version = version.chars().all(|c| c.is_ascii_digit()) || ["latest", "default"].contains(&version);
    is_version && text.len() <= MAX_MODEL_BYTES && looks_like_a_label(name, MAX_MODEL_BYTES)
}

/// The name under which a server answered. One that is no name, such as a file's path, still has to be
/// told from another.
pub fn of_served_model(text: &str) -> Name {
    if looks_like_a_name(text, MAX_MODEL_BYTES) {
        text.into()
    } else {
        format!("model-{:06x}", seed::of_text(text) >> 40).into()
    }
}

/// For another program's file, whose columns may hold anything. Gives a note on what it changed.
pub fn filter_imported(rows: &mut [Row]) -> Option<String> {
    filter(
        rows,
        "are not short and plain",
        |class| looks_like_a_label(class, MAX_CLASS_BYTES),
        looks_like_a_model,
    )
}

/// For our own table, where a class may be called whatever the user's rules say.
pub fn remove_keys(rows: &mut [Row]) -> Option<String> {
    let is_no_key = |name: &str| !looks_like_a_key(name);
    filter(rows, "look like keys", is_no_key, is_no_key)
}

/// A class that may not stay is numbered, so that classes stay apart. A model is left out.
fn filter(
    rows: &mut [Row],
    fault: &str,
    is_class: fn(&str) -> bool,
    is_model: fn(&str) -> bool,
) -> Option<String> {
    let (mut numbered, mut changed): (HashMap<Name, Name>, usize) = Default::default();
    for row in rows {
        let model = row.model.take_if(|model| !is_model(model));
        let renames = !row.class.is_empty() && !is_class(&row.class);
        if renames {
            let number = numbered.len() + 1;
            row.class =
                numbered.entry(row.class.clone()).or_insert_with(|| format!("class-{number}").into()).clone();
        }
        changed += usize::from(renames || model.is_some());
    }
    (changed > 0).then(|| {
        format!(
            "the names in {} {fault}, so such a class is numbered and such a model left out",
            counted(changed, "row")
        )
    })
}
