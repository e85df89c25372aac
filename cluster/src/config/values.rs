//! Parses the kinds of value that flags and Python's options share. Whatever a parser accepts is
//! safe to compute with.

use std::time::Duration;

/// Ten years: as good as forever, and far from overflowing an `Instant`.
const MAX_SECONDS: f64 = 10.0 * 365.0 * 86_400.0;

/// A positive number of seconds, such as `600` or `0.5`.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.parse() {
        Ok(seconds @ 0.001..=MAX_SECONDS) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("give a number of seconds, from 0.001 up to ten years"),
    }
}

/// A prefix in an object store, as `s3://BUCKET/PREFIX`. A slash at its end is dropped.
pub fn checkpoint_url(text: &str) -> Result<String, String> {
    outrigger_disk::check_url(text).map_err(|problem| problem.to_string())?;
    Ok(text.trim_end_matches('/').to_owned())
}

/// Refuses an argument with a URL such as `s3://KEY:SECRET@BUCKET`, before any message can repeat it.
pub fn check_no_key_in_url(argument: &str) -> Result<(), &'static str> {
    let mut buckets = argument.split("s3://").skip(1).filter_map(|rest| rest.split('/').next());
    match buckets.any(|bucket| bucket.contains([':', '@'])) {
        true => {
            Err("an s3:// URL holds more than a bucket and a prefix; give the store's address in \
                     AWS_ENDPOINT_URL, and the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        }
        false => Ok(()),
    }
}

/// A whole number of bytes. `K` and `KiB` are 1024 and `KB` is 1000, as for `dd`; so on to `T`.
pub fn bytes(text: &str) -> Result<u64, &'static str> {
    const FORM: &str = "give a whole number of bytes, such as 64, 4K, 1MiB or 2GB";
    const TOO_MANY: &str = "that many bytes do not fit in 64 bits";

    let digits = text.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(text.len());
    let (number, suffix) = text.split_at(digits);
    let unit = unit(suffix.trim_start()).filter(|_| digits > 0).ok_or(FORM)?;
    number.parse::<u64>().ok().and_then(|number| number.checked_mul(unit)).ok_or(TOO_MANY)
}

fn unit(suffix: &str) -> Option<u64> {
    let (prefix, base) = match *suffix.to_ascii_lowercase().as_bytes() {
        [] | [b'b'] => return Some(1),
        [prefix] | [prefix, b'i'] | [prefix, b'i', b'b'] => (prefix, 1024u64),
        [prefix, b'b'] => (prefix, 1000),
        _ => return None,
    };
    let index = b"kmgt".iter().position(|&known| known == prefix)?;
    Some(base.pow(index as u32 + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_and_decimal_suffixes() {
        for (text, expected) in [
            ("0", 0),
            ("64B", 64),
            ("4k", 4096),
            ("1 MiB", 1_048_576),
            ("2GB", 2_000_000_000),
            ("1Ti", 1_099_511_627_776),
        ] {
            assert_eq!(bytes(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn absurd_values_are_refused() {
        for text in ["", "K", "-1", "1.5M", "1e3", "4KiBs", "4é", "16777216T", &"9".repeat(20)] {
            assert!(bytes(text).is_err(), "{text}");
        }
        for text in ["", "0", "-1", "NaN", "inf", "1e30", "1e-30", "5s"] {
            assert!(seconds(text).is_err(), "{text}");
        }
        assert_eq!(seconds("0.25"), Ok(Duration::from_millis(250)));
    }
}
