//! Numbers as spreadsheets spell them: decimal commas, grouped thousands, `12.0` for 12.

use crate::error::form_of;
use crate::keyword::keywords;

keywords! {
    DecimalMark, "decimal mark" {
        Point = "point",
        Comma = "comma",
    }
}

/// A number times 10^9, which holds every time to the nanosecond without rounding.
pub type Billionths = i128;
pub const ONE: Billionths = 1_000_000_000;

/// Reads `text` with `mark` as its decimal mark and the other sign between groups of thousands.
pub fn decimal(text: &str, mark: DecimalMark) -> Option<Billionths> {
    let (point, group) = if mark == DecimalMark::Point {
        ('.', ',')
    } else {
        (',', '.')
    };
    let (negative, text) = text
        .strip_prefix(['-', '−'])
        .map_or((false, text.strip_prefix('+').unwrap_or(text)), |rest| {
            (true, rest)
        });
    let (text, exponent) = match text.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, exponent.parse::<i8>().ok()?),
        None => (text, 0),
    };
    let (whole, fraction) = text.split_once(point).unwrap_or((text, ""));
    let mut groups = whole.split([group, ' ', '\'', '’', '_', '\u{a0}', '\u{202f}']);
    let first = groups.next()?;
    let grouped = first.len() < whole.len();
    if grouped
        && (exponent != 0
            || first.is_empty()
            || first.len() > 3
            || first.starts_with('0')
            || groups.clone().any(|group| group.len() != 3))
    {
        return None;
    }
    let mut digits = first
        .bytes()
        .chain(groups.flat_map(str::bytes))
        .chain(fraction.bytes())
        .peekable();
    digits.peek()?;
    let mantissa = digits.try_fold(0i128, |value, digit| {
        value
            .checked_mul(10)?
            .checked_add(char::from(digit).to_digit(10)?.into())
    })?;
    let shift = 9 + i32::from(exponent) - fraction.len() as i32;
    let scale = 10i128.checked_pow(shift.unsigned_abs())?;
    let value = if shift >= 0 {
        mantissa.checked_mul(scale)?
    } else {
        mantissa / scale
    };
    Some(if negative { -value } else { value })
}

/// Reads `text` with a decimal point and with a decimal comma. A known mark rules out the other.
pub fn readings(text: &str, known: Option<DecimalMark>) -> [Option<Billionths>; 2] {
    if let Ok(whole) = text.parse::<i64>() {
        return [Some(Billionths::from(whole) * ONE); 2];
    }
    [DecimalMark::Point, DecimalMark::Comma].map(|mark| {
        if known.is_none_or(|known| known == mark) {
            decimal(text, mark)
        } else {
            None
        }
    })
}

/// The number, if it has only one reading. `text` gives its spelling for a message.
pub fn one_of<'a>(
    readings: [Option<Billionths>; 2],
    text: impl Fn() -> std::borrow::Cow<'a, str>,
) -> Result<Billionths, String> {
    match readings {
        [Some(point), Some(comma)] if point != comma => Err(format!(
            "{} has two readings; say which with --decimal-mark point or comma",
            form_of(&text())
        )),
        [point, comma] => point
            .or(comma)
            .ok_or_else(|| format!("{} is no number", form_of(&text()))),
    }
}

/// Reads a count. Where the file's decimal mark is unknown, only one reading may give a whole
/// number.
pub fn count(text: &str, mark: Option<DecimalMark>) -> Result<u32, String> {
    if let Ok(count) = text.parse() {
        return Ok(count);
    }
    let whole = |mark| {
        decimal(text, mark)
            .filter(|value| value % ONE == 0)
            .map(|value| value / ONE)
    };
    let value = match (mark, whole(DecimalMark::Point), whole(DecimalMark::Comma)) {
        (None, Some(point), Some(comma)) if point != comma => {
            return Err(format!(
                "{} is either {point} or {comma}; say which with --decimal-mark point or comma",
                form_of(text)
            ));
        }
        (None, point, comma) => point.or(comma),
        (Some(DecimalMark::Point), point, _) => point,
        (Some(DecimalMark::Comma), _, comma) => comma,
    };
    match value {
        None => Err(format!("{} is not a whole number", form_of(text))),
        Some(..0) => Err(format!("{} is negative", form_of(text))),
        Some(value) => u32::try_from(value)
            .map_err(|_| format!("{} is far more than one request can have", form_of(text))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_is_read_in_any_spelling_that_has_one_meaning() {
        for text in [
            "4808", "4808.0", "4808,00", "4,808", "4.808", "4 808", "4.808e3", "+4808", "4.808,0",
        ] {
            assert_eq!(count(text, None), Ok(4808), "{text}");
        }
        for text in ["12.5", "-3", "", "1e30", "4,80,8", "twelve", "."] {
            assert!(count(text, None).is_err(), "{text}");
        }
        assert!(
            count("12.000", None)
                .unwrap_err()
                .contains("--decimal-mark")
        );
        assert_eq!(count("12.000", Some(DecimalMark::Comma)), Ok(12_000));
    }
}
