//! Finds a value within JSON text by a path such as `response.choices.0.usage`.

use std::borrow::Cow;

use super::documents::Object;

/// Rewrites a path such as `choices[0].usage` as `choices.0.usage`.
pub fn dotted(path: &str) -> String {
    path.replace('[', ".").replace(']', "")
}

/// A string's own text, or any other value as it was written.
pub fn as_cell(raw: &str) -> Cow<'_, str> {
    match raw
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'))
    {
        Some(text) if text.contains('\\') => serde_json::from_str::<String>(raw)
            .unwrap_or_default()
            .into(),
        text => text.unwrap_or(raw).into(),
    }
}

/// What follows `name` in a path that starts with it.
pub fn after<'a>(name: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(name)?;
    rest.strip_prefix('.').or(rest.is_empty().then_some(rest))
}

/// The value at `path`, as text. A key may hold dots itself, and a string may hold further JSON.
pub fn find(json: &str, path: &str) -> Option<String> {
    if path.is_empty() {
        return Some(json.into());
    }
    if json.trim_start().starts_with('[') {
        let (index, rest) = path.split_once('.').unwrap_or((path, ""));
        let items: Vec<&serde_json::value::RawValue> = serde_json::from_str(json).ok()?;
        return find(
            &as_cell(items.get(index.parse::<usize>().ok()?)?.get()),
            rest,
        );
    }
    let object: Object = serde_json::from_str(json).ok()?;
    object.iter().find_map(|(key, value)| {
        let rest = after(key, path)?;
        find(&as_cell(value.get()), rest)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_passes_through_lists_dotted_keys_and_json_in_strings() {
        let json = r#"{"a": [0, {"b.c": "{\"d\": 18446744073709551615}"}], "a.1": {}}"#;
        assert_eq!(
            find(json, &dotted("a[1].b.c.d")).as_deref(),
            Some("18446744073709551615")
        );
        assert_eq!(
            [find(json, "a.2"), find(json, "a.1.b"), find(json, "a.x")],
            [None, None, None]
        );
    }
}
