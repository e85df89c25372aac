//! Numbers that are refused while they are read, so that the error carries their line.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, Unexpected};

const MAX_WIDTH: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Width {
    Exactly(usize),
    /// One for two classes, or else one for each class.
    Logits,
}

impl<'de> Deserialize<'de> for Width {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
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

/// A whole number from `LEAST` to 1,024: the size of a window, a stride or a padding.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent<const LEAST: usize>(pub usize);

impl<const LEAST: usize> Default for Extent<LEAST> {
    fn default() -> Self {
        Self(LEAST)
    }
}

impl<'de, const LEAST: usize> Deserialize<'de> for Extent<LEAST> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = i64::deserialize(deserializer)?;
        let extent = usize::try_from(number).ok().filter(|extent| (LEAST..=1024).contains(extent));
        extent.map(Self).ok_or_else(|| {
            let expected = format!("a whole number from {LEAST} to 1024");
            de::Error::invalid_value(Unexpected::Signed(number), &expected.as_str())
        })
    }
}

macro_rules! bounded {
    ($name:ident, $expected:literal, $allowed:expr) => {
        #[doc = $expected]
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name(pub f32);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                number_where(deserializer, $allowed, $expected).map(Self)
            }
        }
    };
}

bounded!(Finite, "a finite number", |_| true);
bounded!(Positive, "a finite number above 0", |number| number > 0.0);
bounded!(NotNegative, "a finite number, 0 or above", |number| number >= 0.0);
bounded!(Fraction, "at least 0 and less than 1", |number| (0.0..1.0).contains(&number));

fn number_where<'de, D: Deserializer<'de>>(
    deserializer: D,
    allowed: fn(f32) -> bool,
    expected: &'static str,
) -> Result<f32, D::Error> {
    match f64::deserialize(deserializer)? {
        number if (number as f32).is_finite() && allowed(number as f32) => Ok(number as f32),
        number => Err(de::Error::invalid_value(Unexpected::Float(number), &expected)),
    }
}
