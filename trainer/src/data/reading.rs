//! What every reader is told, whatever its format.

use super::infer::SharedProfile;
use super::request::DataSpec;
use super::schema::{Format, Label, Schema};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Training,
    /// The weights may be absent.
    Testing,
    /// The labels and weights may be absent, and are not read.
    Prediction,
}

/// All that a reader needs besides its file.
#[derive(Clone, Copy)]
pub(super) struct Reading<'a> {
    pub schema: &'a Schema,
    pub purpose: Purpose,
    /// The settings for the text encoding, the header, the delimiter and the decimal mark.
    pub spec: &'a DataSpec,
    /// How many classes there are, if that is known.
    pub classes: Option<usize>,
    /// Whether a row of weight 0 is left out, as if the file did not have it.
    pub drops_zero_weights: bool,
    /// Collects statistics of a table's values as they go by.
    pub profile: Option<&'a SharedProfile>,
    /// The columns whose values are copied into each record.
    pub kept: &'a [String],
}

impl<'a> Reading<'a> {
    pub fn new(schema: &'a Schema, purpose: Purpose, spec: &'a DataSpec) -> Self {
        let drops_zero_weights = purpose == Purpose::Training;
        Self { schema, purpose, spec, classes: None, drops_zero_weights, profile: None, kept: &[] }
    }

    /// What to read labels as.
    pub fn label(&self) -> Label {
        if self.purpose == Purpose::Prediction { Label::None } else { self.schema.target }
    }
}

pub(super) fn other_format(training: Format) -> String {
    let format = match training {
        Format::Table => "a table",
        Format::LibSvm => "LibSVM",
        Format::Pictures => "pictures",
    };
    format!("the training data is {format}, but this is not; use one format")
}
