//! Joins items into a short list.

/// Gives `a, b, and 3 more` for five items and a `limit` of two.
pub fn listed(items: impl IntoIterator<Item = impl ToString>, limit: usize) -> String {
    let mut items = items.into_iter();
    let mut named: Vec<String> = items
        .by_ref()
        .take(limit)
        .map(|item| item.to_string())
        .collect();
    let rest = items.count();
    if rest > 0 {
        named.push(format!("and {rest} more"));
    }
    named.join(", ")
}
