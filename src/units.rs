//! Durations, shares and counts as people type and read them, the same in every command.

use std::time::Duration;

/// The longest duration that a flag takes. It keeps every sum of times far from overflow.
const LONGEST: Duration = Duration::from_secs(3650 * 86_400);

/// Reads `250ms`, `1.5s`, `10m`, `1h30m` or `7d`. Only zero may go without a unit.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // The library reads `5M` as five months, where people mean minutes.
    match humantime::parse_duration(text.trim()) {
        Ok(duration) if duration > LONGEST => Err("expected a duration of at most 3650d".into()),
        Ok(duration) if !text.contains('M') => Ok(duration),
        _ => Err("expected a duration with a unit, such as 500ms, 30s, 10m, 1h or 7d".into()),
    }
}

pub fn parse_positive_duration(text: &str) -> Result<Duration, String> {
    let duration = parse_duration(text)?;
    if duration < Duration::from_micros(1) {
        Err("expected a duration above zero".into())
    } else {
        Ok(duration)
    }
}

/// Reads `10%` or `0.1`. A bare number above 1 is refused, since `10` could mean either.
pub fn parse_ratio(text: &str) -> Result<f64, String> {
    let text = text.trim();
    let value = match text.strip_suffix('%') {
        Some(percent) => percent
            .trim()
            .parse::<f64>()
            .ok()
            .map(|percent| percent / 100.0),
        None => text
            .parse::<f64>()
            .ok()
            .filter(|fraction| *fraction < 1.0 || text == "1.0"),
    };
    value
        .filter(|value| value.is_finite() && *value >= 0.0)
        .ok_or_else(|| "expected a percentage such as 10%, or a fraction such as 0.1".into())
}

/// A ratio of at most 100%.
pub fn parse_share(text: &str) -> Result<f64, String> {
    let share = if text.trim() == "1" {
        1.0
    } else {
        parse_ratio(text)?
    };
    if share <= 1.0 {
        Ok(share)
    } else {
        Err("expected at most 100%".into())
    }
}

/// Reads a factor or a rate: finite and above zero, with an optional trailing `x`.
pub fn parse_positive(text: &str) -> Result<f64, String> {
    let value = text.trim().trim_end_matches(['x', '×']).parse::<f64>().ok();
    value
        .filter(|value| (1e-6..=1e9).contains(value))
        .ok_or_else(|| "expected a number above zero (and at most 1e9), such as 2 or 0.5".into())
}

/// Reads `512`, `64KiB`, `32MiB`, `10GB`.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    match text.trim().parse::<bytesize::ByteSize>() {
        Ok(size) if (1..1 << 60).contains(&size.as_u64()) => Ok(size.as_u64()),
        _ => Err("expected a size such as 64MiB or 10GB".into()),
    }
}

pub fn micros(duration: Duration) -> i64 {
    i64::try_from(duration.as_micros()).unwrap_or(i64::MAX)
}

/// Converts microseconds to a duration. A negative number gives zero.
pub fn from_micros(us: i64) -> Duration {
    Duration::from_micros(us.max(0).unsigned_abs())
}

/// A latency with three significant digits: `8.31 ms`, `412 ms`, `1.25 s`.
pub fn latency(ms: f64) -> String {
    match ms.abs() {
        ..9.995 => format!("{ms:.2} ms"),
        ..99.95 => format!("{ms:.1} ms"),
        ..999.5 => format!("{ms:.0} ms"),
        ..9_995.0 => format!("{:.2} s", ms / 1e3),
        ..99_950.0 => format!("{:.1} s", ms / 1e3),
        _ => format!("{:.0} s", ms / 1e3),
    }
}

/// A length of time: `12.3 s`, `4m 05s`, `2h 10m`.
pub fn span(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match whole {
        ..60 => format!("{seconds:.1} s"),
        60..3600 => format!("{}m {:02}s", whole / 60, whole % 60),
        3600..172_800 => format!("{}h {:02}m", whole / 3600, whole / 60 % 60),
        _ => format!("{}d {:02}h", whole / 86_400, whole / 3600 % 24),
    }
}

/// A whole number with thousands separators.
pub fn count(number: impl TryInto<u64>) -> String {
    let digits = number.try_into().unwrap_or(0).to_string();
    let mut grouped = String::new();
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index) % 3 == 0 {
            grouped.push(',');
        }
        grouped.push(digit);
    }
    grouped
}

/// `1 request`, `1,200 requests`.
pub fn counted(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(0);
    format!(
        "{} {noun}{}",
        count(number),
        if number == 1 { "" } else { "s" }
    )
}

/// A rate or another quantity, with fewer decimals as it grows.
pub fn quantity(value: f64) -> String {
    match value {
        0.0 => "0".into(),
        ..0.1 => format!("{value:.4}"),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => count(value.round() as u64),
    }
}

/// A price in the user's own currency, to the cent or to three significant digits.
pub fn money(amount: f64) -> String {
    let decimals = if amount > 0.0 {
        (2.0 - amount.log10().floor()).clamp(2.0, 9.0) as usize
    } else {
        2
    };
    format!("{amount:.decimals$}")
}

pub fn percent(share: f64) -> String {
    let decimals = if share != 0.0 && share.abs() < 0.001 {
        2
    } else {
        1
    };
    format!("{:.decimals$}%", share * 100.0)
}

/// A ratio as a change: `+12%`, `-3%`, `3.4×`.
pub fn change(ratio: f64) -> String {
    match (ratio - 1.0) * 100.0 {
        100.0.. => format!("{ratio:.1}×"),
        -0.5..=0.5 => "0%".into(),
        points => format!("{points:+.0}%"),
    }
}

/// `part / whole`, or zero where there is no whole.
pub fn share(part: impl TryInto<u64>, whole: impl TryInto<u64>) -> f64 {
    match whole.try_into().unwrap_or(0) {
        0 => 0.0,
        whole => part.try_into().unwrap_or(0) as f64 / whole as f64,
    }
}

/// A time as RFC 3339, in UTC.
pub fn timestamp(unix_us: i64) -> String {
    jiff::Timestamp::from_microsecond(unix_us)
        .map_or_else(|_| unix_us.to_string(), |time| time.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_a_unit_and_add_up() {
        assert_eq!(parse_duration("1h30m"), Ok(Duration::from_secs(5400)));
        assert_eq!(parse_duration("1.5 s"), Ok(Duration::from_millis(1500)));
        for (text, us) in [
            ("0", 0),
            ("0.5s", 500_000),
            ("0.25ms", 250),
            ("3µs", 3),
            ("2min", 120_000_000),
            ("1.5h", 5_400_000_000),
            ("1m 30s", 90_000_000),
        ] {
            assert_eq!(
                parse_duration(text),
                Ok(Duration::from_micros(us)),
                "{text}"
            );
        }
        for bad in [
            "5M",
            "1h30",
            "",
            "10",
            "-1s",
            "s",
            "1e400s",
            "1.2.3s",
            "99999d",
            "5 parsecs",
        ] {
            assert!(parse_duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_bare_ten_is_not_guessed_to_be_a_percentage() {
        assert_eq!(parse_ratio("10%"), Ok(0.1));
        assert_eq!(parse_ratio("0.1"), Ok(0.1));
        for bad in ["10", "1", "-5%", "nan%", "inf%"] {
            assert!(parse_ratio(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn figures_read_well() {
        assert_eq!([latency(8.314), latency(999.7)], ["8.31 ms", "1.00 s"]);
        assert_eq!(
            [count(1_234_567), counted(1, "row"), span(245.0)],
            ["1,234,567", "1 row", "4m 05s"]
        );
        assert_eq!(
            [change(1.124), change(0.999), change(3.42)],
            ["+12%", "0%", "3.4×"]
        );
        assert_eq!(parse_bytes("32MiB"), Ok(32 << 20));
    }
}
