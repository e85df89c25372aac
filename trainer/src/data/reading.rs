//! What every reader is told, whatever its format.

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
pub(super) struct Reading<'a, 's> {
    pub schema: &'a Schema,
    pub purpose: Purpose,
    /// For what it says of the header, the delimiter and the decimal mark.
    pub spec: &'s DataSpec,
    /// How many there are, if that is known.
    pub classes: Option<usize>,
}

impl Reading<'_, '_> {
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
