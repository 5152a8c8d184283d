//! Numbers as files have them.

/// A float holds every whole number of up to this many digits.
const EXACT_DIGITS: usize = 15;

/// Reads a number through serde_json, since hashes depend on how that rounds.
pub fn float(spelling: &str) -> Option<f64> {
    // Most numbers are small counts, which need no rounding.
    if let (b'1'..=b'9', Ok(count)) = (*spelling.as_bytes().first()?, spelling.parse::<u32>()) {
        return Some(count.into());
    }
    serde_json::from_str(spelling).ok()
}

pub fn is_long_integer(spelling: &str) -> bool {
    let digits = spelling.strip_prefix('-').unwrap_or(spelling);
    digits.len() > EXACT_DIGITS && digits.bytes().all(|byte| byte.is_ascii_digit())
}
