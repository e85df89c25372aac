//! Number types whose range is checked during deserialization, so that the error names their line.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, Unexpected};

const MAX_WIDTH: usize = 1 << 20;

/// The number of a layer's outputs, as the model file gives it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Width {
    Exactly(usize),
    /// As many outputs as the loss needs: one for two classes, or else one for each class.
    Logits,
}

impl<'de> Deserialize<'de> for Width {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        /// Reads a width from a number or from the word "logits".
        struct Visitor;

        impl de::Visitor<'_> for Visitor {
            type Value = Width;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "a whole number from 1 to {MAX_WIDTH}, or \"logits\"")
            }

            fn visit_i64<E: de::Error>(self, width: i64) -> Result<Width, E> {
                match usize::try_from(width) {
                    Ok(width @ 1..=MAX_WIDTH) => Ok(Width::Exactly(width)),
                    _ => Err(E::invalid_value(Unexpected::Signed(width), &self)),
                }
            }

            fn visit_str<E: de::Error>(self, word: &str) -> Result<Width, E> {
                match word {
                    "logits" => Ok(Width::Logits),
                    _ => Err(E::invalid_value(Unexpected::Str(word), &self)),
                }
            }
        }

        deserializer.deserialize_any(Visitor)
    }
}

/// A whole number from 1 to `MAX`, such as a number of steps or of rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Count<const MAX: u64 = { u64::MAX }>(pub(super) u64);

impl<const MAX: u64> Count<MAX> {
    pub fn get(self) -> u64 {
        self.0
    }
}

impl<'de, const MAX: u64> Deserialize<'de> for Count<MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        /// Reads a count, and describes the allowed range in an error.
        struct Visitor<const MAX: u64>;

        impl<const MAX: u64> de::Visitor<'_> for Visitor<MAX> {
            type Value = Count<MAX>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match MAX {
                    // The largest integer that TOML promises to hold.
                    u64::MAX => write!(f, "a whole number from 1 to 2^63 - 1"),
                    _ => write!(f, "a whole number from 1 to {MAX}"),
                }
            }

            fn visit_u64<E: de::Error>(self, count: u64) -> Result<Self::Value, E> {
                if !(1..=MAX).contains(&count) {
                    return Err(E::invalid_value(Unexpected::Unsigned(count), &self));
                }
                Ok(Count(count))
            }

            fn visit_i64<E: de::Error>(self, count: i64) -> Result<Self::Value, E> {
                match u64::try_from(count) {
                    Ok(count) => self.visit_u64(count),
                    Err(_) => Err(E::invalid_value(Unexpected::Signed(count), &self)),
                }
            }
        }

        deserializer.deserialize_u64(Visitor)
    }
}

/// A whole number from `MIN` to 1,024: the size of a window, a stride or a padding.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent<const MIN: usize>(pub usize);

impl<const MIN: usize> Default for Extent<MIN> {
    fn default() -> Self {
        Self(MIN)
    }
}

impl<'de, const MIN: usize> Deserialize<'de> for Extent<MIN> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = i64::deserialize(deserializer)?;
        let extent = usize::try_from(number).ok().filter(|extent| (MIN..=1024).contains(extent));
        extent.map(Self).ok_or_else(|| {
            let expected = format!("a whole number from {MIN} to 1024");
            de::Error::invalid_value(Unexpected::Signed(number), &expected.as_str())
        })
    }
}

/// Declares an `f32` that must be finite and satisfy `$is_allowed`.
macro_rules! bounded {
    ($name:ident, $expected:literal, $is_allowed:expr) => {
        #[doc = $expected]
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name(pub f32);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserialize_bounded(deserializer, $is_allowed, $expected).map(Self)
            }
        }
    };
}

bounded!(Finite, "a finite number", |_| true);
bounded!(Positive, "a finite number above 0", |number| number > 0.0);
bounded!(NotNegative, "a finite number, 0 or above", |number| number >= 0.0);
bounded!(Fraction, "at least 0 and less than 1", |number| (0.0..1.0).contains(&number));

fn deserialize_bounded<'de, D: Deserializer<'de>>(
    deserializer: D,
    is_allowed: fn(f32) -> bool,
    expected: &'static str,
) -> Result<f32, D::Error> {
    match f64::deserialize(deserializer)? {
        number if (number as f32).is_finite() && is_allowed(number as f32) => Ok(number as f32),
        number => Err(de::Error::invalid_value(Unexpected::Float(number), &expected)),
    }
}
