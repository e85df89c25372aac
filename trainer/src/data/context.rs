//! The settings that every reader is given, whatever its format.

use std::cell::RefCell;

use outrigger_pserver::Setting;

use super::profile::Profile;
use super::request::DataSpec;
use super::schema::{Format, Label, Schema};
use crate::option_names::WEIGHT;

/// What the data is read for, which decides the columns that a file may lack.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Training,
    /// The sample weights may be absent.
    Testing,
    /// The labels and weights may be absent, and are not read.
    Prediction,
    /// The labels and weights are read as in training, and the inputs as in prediction.
    Evaluation,
}

/// A column whose values are copied into each record.
#[derive(Clone)]
pub(crate) struct KeptColumn {
    /// The column's name, or its number from 1.
    pub name: String,
    /// The option that named the column, for messages.
    pub option: Setting,
}

/// Everything that a reader needs besides its file: the schema, the purpose and the settings.
#[derive(Clone, Copy)]
pub(super) struct ReadContext<'a> {
    pub schema: &'a Schema,
    pub purpose: Purpose,
    /// The settings for the text encoding, the header, the delimiter and the decimal mark.
    pub spec: &'a DataSpec,
    /// How many classes there are, if that is known.
    pub classes: Option<usize>,
    /// Whether a row of weight 0 is left out, as if the file did not have it.
    pub drops_zero_weights: bool,
    /// Collects statistics of a table's values while they are read.
    pub profile: Option<&'a RefCell<Profile>>,
    /// The columns whose values are copied into each record.
    pub kept: &'a [KeptColumn],
}

impl Purpose {
    /// Whether an id for an embedding with declared rows may be missing.
    pub fn allows_missing_ids(self) -> bool {
        matches!(self, Self::Prediction | Self::Evaluation)
    }
}

impl KeptColumn {
    /// The columns that one option names.
    pub fn list(names: &[String], option: Setting) -> Vec<Self> {
        names.iter().map(|name| Self { name: name.clone(), option }).collect()
    }

    /// Whether the column's values become the records' sample weights, and are not copied.
    pub(super) fn is_weight(&self) -> bool {
        self.option == WEIGHT
    }
}

impl<'a> ReadContext<'a> {
    pub fn new(schema: &'a Schema, purpose: Purpose, spec: &'a DataSpec) -> Self {
        let drops_zero_weights = purpose == Purpose::Training;
        Self { schema, purpose, spec, classes: None, drops_zero_weights, profile: None, kept: &[] }
    }

    /// How labels are read. Prediction reads none.
    pub fn label(&self) -> Label {
        if self.purpose == Purpose::Prediction { Label::None } else { self.schema.target }
    }
}

/// The refusal for a file whose format differs from that of the training data.
pub(super) fn format_mismatch_message(training: Format) -> String {
    let format = match training {
        Format::Table => "a table",
        Format::LibSvm => "LibSVM",
        Format::Pictures => "pictures",
    };
    format!("the training data is {format}, but this is not; use one format")
}
