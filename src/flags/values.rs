//! Parsers for clap's `value_parser`. Whatever they accept is safe to compute with.

use std::num::{NonZeroU64, NonZeroUsize};
use std::str::FromStr;
use std::{iter, vec};

use outrigger_cluster::config::values::bytes;

/// A positive whole number, with the suffixes of [`bytes`].
pub fn count(text: &str) -> Result<u64, &'static str> {
    bytes(text)
        .ok()
        .filter(|&count| count > 0)
        .ok_or("give a positive whole number, such as 1000, 4K or 16M")
}

/// A number of [`bytes`] a second, such as `100MB` or `100MB/s`.
pub fn bandwidth(text: &str) -> Result<NonZeroU64, &'static str> {
    let number = text.strip_suffix("/s").unwrap_or(text);
    // A network card's speed, such as `10Gb`, is in bits. Read as bytes it would be eight times too much.
    let number = bytes(number).ok().filter(|_| !number.ends_with('b'));
    number
        .and_then(NonZeroU64::new)
        .ok_or("give a positive number of bytes a second, such as 125MB for 1 Gbit/s")
}

/// A number of messages a second.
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

/// A percentage, such as `10` or `0.5%`.
pub fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.strip_suffix('%').unwrap_or(text).parse().ok();
    number
        .filter(|percent| (0.0..=1e6).contains(percent))
        .ok_or("give a percentage, such as 10 or 0.5")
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

#[cfg(test)]
mod tests {
    use super::*;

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
}
