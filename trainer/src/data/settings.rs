//! The values of data settings, checked in one way whether an option or the model file gives them.

use std::str::FromStr;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::value::number::ShortNumber;

use crate::error::quoted;

pub(super) const MAX_CLASSES: usize = 10_000;
/// The most values in a picture as the model reads it.
pub(super) const MAX_PICTURE_VALUES: usize = 1 << 24;

/// The character between the fields of a line.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "char")]
pub struct Delimiter(pub(super) u8);

impl FromStr for Delimiter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.as_bytes() {
            b"tab" | b"\\t" | b"\t" => Ok(Self(b'\t')),
            b"space" | b" " => Ok(Self(b' ')),
            &[byte] if byte.is_ascii_punctuation() && !b"\".+-".contains(&byte) => Ok(Self(byte)),
            _ => Err(format!(
                "{} cannot separate fields; give one character such as , ; or |, or tab or space",
                quoted(text)
            )),
        }
    }
}

impl TryFrom<String> for Delimiter {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Delimiter> for char {
    fn from(delimiter: Delimiter) -> Self {
        delimiter.0.into()
    }
}

/// The character between the whole part of a number and its fraction.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Decimal {
    /// `1,234.5`
    #[serde(rename = ".")]
    Point,
    /// `1.234,5`
    #[serde(rename = ",")]
    Comma,
}

impl FromStr for Decimal {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "." => Ok(Self::Point),
            "," => Ok(Self::Comma),
            _ => Err("give a point or a comma"),
        }
    }
}

/// What is done to the numeric columns of a table.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scaling {
    /// Numbers are scaled to a mean of 0 and a standard deviation of 1 in the training data.
    Standard,
    /// `ln(1 + max(x, 0))`, and then standardised.
    Log,
    /// Numbers are used as written.
    None,
}

/// The logarithm is slow, and most numbers that need it are small counts.
static LOG1P_TABLE: LazyLock<Vec<f64>> =
    LazyLock::new(|| (0..1 << 14).map(|count| libm::log1p(count.into())).collect());

impl Scaling {
    /// Applies the part of the scaling that comes before standardisation.
    #[inline]
    pub(super) fn apply(self, number: f64) -> f64 {
        match self {
            Self::Log if number < 0.0 => 0.0,
            Self::Log => match LOG1P_TABLE.get(number as usize) {
                Some(&logarithm) if number as u32 as f64 == number => logarithm,
                _ => libm::log1p(number),
            },
            Self::Standard | Self::None => number,
        }
    }

    /// Like `apply`, but a count need not be converted to a double and back.
    #[inline(always)]
    pub(super) fn apply_to_short(self, number: ShortNumber) -> f64 {
        if self == Self::Log
            && number.decimals.is_none()
            && let Some(&logarithm) = LOG1P_TABLE.get(number.digits as usize)
        {
            return logarithm;
        }
        self.apply(number.value())
    }

    /// Like `apply`, but with the 32-bit rounding that a model of format 1 was trained with.
    pub(super) fn apply_in_32_bits(self, number: f64) -> f64 {
        match self {
            Self::Log => libm::log1pf((number as f32).max(0.0)).into(),
            Self::Standard | Self::None => (number as f32).into(),
        }
    }
}

impl FromStr for Scaling {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "standard" => Ok(Self::Standard),
            "log" => Ok(Self::Log),
            "none" => Ok(Self::None),
            _ => Err("give standard, log or none"),
        }
    }
}

/// A column's name, a pattern of names, or its number from 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a column's name in quotes, or its number from 1")]
pub(super) enum Selector {
    Number(std::num::NonZeroU32),
    Text(String),
}

impl Selector {
    pub fn text(&self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text.clone(),
        }
    }
}

/// A declared number of classes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "usize")]
pub struct ClassCount(pub(super) usize);

impl FromStr for ClassCount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<usize>().map_err(|_| format!("give 2 to {MAX_CLASSES}"))?.try_into()
    }
}

impl TryFrom<usize> for ClassCount {
    type Error = String;

    fn try_from(count: usize) -> Result<Self, String> {
        match count {
            2..=MAX_CLASSES => Ok(Self(count)),
            _ => Err(format!("{count} classes are out of range; give 2 to {MAX_CLASSES}")),
        }
    }
}

/// The size of a picture: its channels, height and width.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "[usize; 3]")]
pub(super) struct ImageShape(pub [usize; 3]);

impl ImageShape {
    pub fn values(self) -> usize {
        self.0.iter().product()
    }
}

impl TryFrom<[usize; 3]> for ImageShape {
    type Error = String;

    fn try_from(sides: [usize; 3]) -> Result<Self, String> {
        match sides.into_iter().try_fold(1, usize::checked_mul) {
            Some(1..=MAX_PICTURE_VALUES) => Ok(Self(sides)),
            _ => Err(format!(
                "a picture of {sides:?} is out of range; give channels, height and width whose \
                 product is 1 to {MAX_PICTURE_VALUES}"
            )),
        }
    }
}
