//! Parsers for clap's `value_parser`. Whatever they accept is safe to compute with.

use std::fmt::Display;
use std::num::{NonZeroU64, NonZeroUsize};
use std::str::FromStr;
use std::time::Duration;
use std::{iter, vec};

/// Ten years: as good as forever, and far from overflowing an `Instant`.
const MAX_SECONDS: f64 = 10.0 * 365.0 * 86_400.0;

/// A positive number of seconds, such as `600` or `0.5`.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.parse() {
        Ok(seconds @ 0.001..=MAX_SECONDS) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("give a number of seconds, from 0.001 up to ten years"),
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

/// A positive whole number, with the suffixes of [`bytes`].
pub fn count(text: &str) -> Result<u64, &'static str> {
    bytes(text)
        .ok()
        .filter(|&count| count > 0)
        .ok_or("give a positive whole number, such as 1000, 4K or 16M")
}

/// [`bytes`] in a second, such as `100MB` or `100MB/s`.
pub fn bandwidth(text: &str) -> Result<NonZeroU64, &'static str> {
    let number = text.strip_suffix("/s").unwrap_or(text);
    // A card's speed is in bits, and would pass for eight times as much.
    let number = bytes(number).ok().filter(|_| !number.ends_with('b'));
    number
        .and_then(NonZeroU64::new)
        .ok_or("give a positive number of bytes a second, such as 125MB for 1 Gbit/s")
}

/// Messages a second.
pub fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|rate| (1e-3..=1e9).contains(rate))
        .ok_or("give a number from 0.001 to 1e9")
}

/// A number of threads.
pub fn threads(text: &str) -> Result<NonZeroUsize, &'static str> {
    let threads = text.parse::<NonZeroUsize>().ok().filter(|threads| threads.get() <= 1024);
    threads.ok_or("give a whole number from 1 to 1024")
}

/// Such as `10` or `0.5%`.
pub fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.strip_suffix('%').unwrap_or(text).parse().ok();
    number
        .filter(|percent| (0.0..=1e6).contains(percent))
        .ok_or("give a percentage, such as 10 or 0.5")
}

/// The first few, for a title.
pub fn list(items: &[impl Display]) -> String {
    let named: Vec<_> = items.iter().take(4).map(ToString::to_string).collect();
    match items.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

/// A list of [`bytes`], in which `64..4K` stands for 64, 256, 1K and 4K. It is never empty.
#[derive(Clone)]
pub struct Sizes(Vec<u64>);

impl Sizes {
    pub fn largest(&self) -> u64 {
        self.0.iter().copied().max().unwrap_or(0)
    }
}

impl FromStr for Sizes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut sizes = Vec::new();
        for item in text.split(',').map(str::trim) {
            let (first, last) = item.split_once("..").unwrap_or((item, item));
            let (first, last) = (bytes(first)?, bytes(last)?);
            if first > last {
                return Err("a range starts with its smaller end, such as 64..1MiB");
            }
            let steps = iter::successors(Some(first), |size| Some(size.saturating_mul(4).max(1)));
            sizes.extend(steps.take_while(|&size| size < last).chain([last]));
        }
        Ok(Self(sizes))
    }
}

impl IntoIterator for Sizes {
    type Item = u64;
    type IntoIter = vec::IntoIter<u64>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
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
    fn a_range_of_sizes_steps_by_four_and_keeps_both_ends() {
        assert_eq!("7, 0..20,1K..4K".parse::<Sizes>().unwrap().0, [7, 0, 1, 4, 16, 20, 1024, 4096]);
        assert!(["4K..1K", "1..", "1,,2"].iter().all(|text| text.parse::<Sizes>().is_err()));
    }

    #[test]
    fn a_bandwidth_in_bits_is_refused() {
        assert_eq!(bandwidth("125MB/s").map(u64::from), Ok(125_000_000));
        assert!(["10Gb", "10Gb/s", "1Gbit", "0"].iter().all(|text| bandwidth(text).is_err()));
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
