//! What the model file, the user's options and the model ask of the data.

use std::collections::BTreeMap;

use outrigger_text::Charset;
use serde::{Deserialize, Serialize};

use super::schema::Label;
use super::settings::{ClassCount, Decimal, Delimiter, ImageShape, Scaling, Selector};
use crate::json::to_json;

/// The model file's `[data]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct DataSpec {
    /// Names for a file without a header.
    pub(super) columns: Vec<String>,
    pub(super) encoding: Option<Charset>,
    pub(super) header: Option<bool>,
    pub(super) delimiter: Option<Delimiter>,
    pub(super) decimal: Option<Decimal>,
    pub(super) label: Option<Selector>,
    pub(super) weight: Option<Selector>,
    pub(super) numeric: Vec<Selector>,
    pub(super) categorical: Vec<Selector>,
    pub(super) sequences: Vec<Selector>,
    pub(super) ignore: Vec<Selector>,
    pub(super) separator: Option<char>,
    pub(super) groups: BTreeMap<String, Vec<Selector>>,
    pub(super) classes: Option<ClassCount>,
    pub(super) scaling: Option<Scaling>,
    pub(super) image: Option<ImageShape>,
}

/// Options that override the model file's `[data]` table.
///
/// A column is given by its name or its number from 1. In a list, a name may have `*` wildcards.
#[derive(Clone, Debug, Default)]
pub struct DataOptions {
    /// The column to predict.
    pub label: Option<String>,
    /// The column of sample weights.
    pub weight: Option<String>,
    /// Columns that hold quantities, although they may look like ids.
    pub numeric: Vec<String>,
    /// Columns that hold categories, although they may look like numbers.
    pub categorical: Vec<String>,
    /// Columns that hold several values each.
    pub sequences: Vec<String>,
    /// Columns to leave out.
    pub ignore: Vec<String>,
    /// Named sets of columns. Each replaces the model file's group of that name.
    pub groups: BTreeMap<String, Vec<String>>,
    /// What stands between the values of a sequence. By default, white space.
    pub separator: Option<char>,
    /// What is done to numeric columns.
    pub scaling: Option<Scaling>,
    /// The number of classes.
    pub classes: Option<ClassCount>,
    /// The encoding of text files that have no byte-order mark. By default, UTF-8.
    pub encoding: Option<Charset>,
    /// Whether a table's first row names its columns.
    pub header: Option<bool>,
    /// What stands between the fields of a line.
    pub delimiter: Option<Delimiter>,
    /// The decimal mark.
    pub decimal: Option<Decimal>,
    /// Whether a line that cannot be used is skipped and counted, instead of refused.
    pub skip_bad_lines: bool,
}

/// The names under which a job's folder and its shards store the options. They are part of the
/// stored format, and must not change.
mod stored_key {
    pub const LABEL: &str = "--label";
    pub const WEIGHT: &str = "--weight";
    pub const CATEGORICAL: &str = "--categorical";
    pub const NUMERIC: &str = "--numeric";
    pub const CLASSES: &str = "--classes";
    pub const ENCODING: &str = "--encoding";
    pub const SEQUENCES: &str = "--sequences";
    pub const IGNORE: &str = "--ignore";
    pub const GROUP: &str = "--group";
    pub const SEPARATOR: &str = "--separator";
    pub const SCALING: &str = "--scaling";
    pub const HEADER: &str = "--header";
    pub const DELIMITER: &str = "--delimiter";
    pub const DECIMAL: &str = "--decimal";
    pub const SKIP_BAD_LINES: &str = "--skip_bad_lines";
}

impl DataOptions {
    /// The stored name and the value of each option, in a fixed order.
    pub(crate) fn settings(&self) -> Vec<(String, String)> {
        fn json_or_unset(value: &Option<impl Serialize>) -> String {
            value.as_ref().map_or("unset".to_owned(), to_json)
        }
        let sorted = |columns: &[String]| {
            let mut columns = columns.to_vec();
            columns.sort();
            to_json(&columns)
        };
        let pairs = [
            (stored_key::LABEL, json_or_unset(&self.label)),
            (stored_key::WEIGHT, json_or_unset(&self.weight)),
            (stored_key::CATEGORICAL, sorted(&self.categorical)),
            (
                stored_key::NUMERIC,
                if self.numeric.is_empty() { "unset".to_owned() } else { sorted(&self.numeric) },
            ),
            (stored_key::CLASSES, json_or_unset(&self.classes)),
            (stored_key::ENCODING, json_or_unset(&self.encoding)),
            (stored_key::SEQUENCES, sorted(&self.sequences)),
            (stored_key::IGNORE, sorted(&self.ignore)),
            (stored_key::GROUP, to_json(&self.groups)),
            (stored_key::SEPARATOR, json_or_unset(&self.separator)),
            (stored_key::SCALING, json_or_unset(&self.scaling)),
            (stored_key::HEADER, json_or_unset(&self.header)),
            (stored_key::DELIMITER, json_or_unset(&self.delimiter)),
            (stored_key::DECIMAL, json_or_unset(&self.decimal)),
            (stored_key::SKIP_BAD_LINES, self.skip_bad_lines.to_string()),
        ];
        pairs.map(|(key, value)| (key.to_owned(), value)).into()
    }
}

/// What the model's loss and embeddings require of the data.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct DataRequirements {
    pub target: Target,
    /// For each embedding with declared rows: the group that it reads (`None` for all fields), and
    /// its number of rows. Those columns must hold whole numbers below the limit, which become keys
    /// unhashed.
    pub id_limits: Vec<(Option<String>, u64)>,
    /// The column whose values are counted over all the training data.
    pub counted: Option<String>,
}

/// The kind of label that the model's loss needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(crate) enum Target {
    #[default]
    Classes,
    /// Any finite number.
    Number,
    /// Classes, if a setting names a label or a column is named like one. Otherwise there is no
    /// label.
    OptionalClasses,
    None,
}

impl Target {
    /// What the label is, if there is one.
    pub(super) fn label(self) -> Label {
        match self {
            Self::Classes | Self::OptionalClasses => Label::Classes,
            Self::Number => Label::Number,
            Self::None => Label::None,
        }
    }
}

/// All the user's and the model's instructions for reading a data set.
#[derive(Clone, Debug, Default)]
pub(crate) struct DataRequest {
    pub spec: DataSpec,
    pub options: DataOptions,
    pub needs: DataRequirements,
}

impl DataRequest {
    /// The model file's settings, overridden by the options.
    pub(super) fn merged(&self) -> DataSpec {
        let (spec, options) = (self.spec.clone(), &self.options);
        let selectors = |columns: &[String]| -> Vec<_> {
            columns.iter().cloned().map(Selector::Text).collect()
        };
        // An option replaces its own list, and takes the columns that it names off the other lists.
        let overridden =
            selectors(&[&options.numeric[..], &options.categorical, &options.sequences].concat());
        let merge_list = |option: &[String], mut spec: Vec<Selector>| {
            spec.retain(|selector| !overridden.contains(selector));
            if option.is_empty() { spec } else { selectors(option) }
        };
        let groups =
            options.groups.iter().map(|(name, columns)| (name.clone(), selectors(columns)));
        DataSpec {
            header: options.header.or(spec.header),
            delimiter: options.delimiter.or(spec.delimiter),
            decimal: options.decimal.or(spec.decimal),
            label: options.label.clone().map(Selector::Text).or(spec.label),
            weight: options.weight.clone().map(Selector::Text).or(spec.weight),
            encoding: options.encoding.or(spec.encoding),
            classes: options.classes.or(spec.classes),
            numeric: merge_list(&options.numeric, spec.numeric),
            categorical: merge_list(&options.categorical, spec.categorical),
            sequences: merge_list(&options.sequences, spec.sequences),
            ignore: if options.ignore.is_empty() {
                spec.ignore
            } else {
                selectors(&options.ignore)
            },
            separator: options.separator.or(spec.separator),
            groups: spec.groups.into_iter().chain(groups).collect(),
            scaling: options.scaling.or(spec.scaling),
            ..spec
        }
    }
}
