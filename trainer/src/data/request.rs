//! What the model file, the flags and the model ask of the data.

use std::collections::BTreeMap;

use outrigger_text::Charset;
use serde::{Deserialize, Serialize};

use super::schema::Label;
use super::settings::{ClassCount, Decimal, Delimiter, Scaling, Selector, Shape};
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
    pub(super) image: Option<Shape>,
}

/// Flags that override the model file's `[data]` table.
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

impl DataOptions {
    /// Each flag and its value, in a fixed order.
    pub(crate) fn settings(&self) -> Vec<(String, String)> {
        fn shown(value: &Option<impl Serialize>) -> String {
            value.as_ref().map_or("unset".to_owned(), to_json)
        }
        let sorted = |columns: &[String]| {
            let mut columns = columns.to_vec();
            columns.sort();
            to_json(&columns)
        };
        let pairs = [
            ("--label", shown(&self.label)),
            ("--weight", shown(&self.weight)),
            ("--categorical", sorted(&self.categorical)),
            (
                "--numeric",
                if self.numeric.is_empty() { "unset".to_owned() } else { sorted(&self.numeric) },
            ),
            ("--classes", shown(&self.classes)),
            ("--encoding", shown(&self.encoding)),
            ("--sequences", sorted(&self.sequences)),
            ("--ignore", sorted(&self.ignore)),
            ("--group", to_json(&self.groups)),
            ("--separator", shown(&self.separator)),
            ("--scaling", shown(&self.scaling)),
            ("--header", shown(&self.header)),
            ("--delimiter", shown(&self.delimiter)),
            ("--decimal", shown(&self.decimal)),
            ("--skip_bad_lines", self.skip_bad_lines.to_string()),
        ];
        pairs.map(|(flag, value)| (flag.to_owned(), value)).into()
    }
}

/// What the model asks of the data.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct DataRequirements {
    pub target: Target,
    /// Groups (`None`: all fields) that hold whole numbers below a limit, which are kept as keys.
    pub id_limits: Vec<(Option<String>, u64)>,
    /// The column whose values are counted over all the training data.
    pub counted: Option<String>,
}

/// What a label is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(crate) enum Target {
    #[default]
    Classes,
    /// Any finite number.
    Number,
    /// Classes, if a column is named as the label or called like one.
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

#[derive(Clone, Debug, Default)]
pub(crate) struct DataRequest {
    pub spec: DataSpec,
    pub options: DataOptions,
    pub needs: DataRequirements,
}

impl DataRequest {
    /// The model file's settings, overridden by the flags.
    pub(super) fn merged(&self) -> DataSpec {
        let (spec, flags) = (self.spec.clone(), &self.options);
        let all = |columns: &[String]| -> Vec<_> {
            columns.iter().cloned().map(Selector::Text).collect()
        };
        // A flag replaces its own list, and takes the columns that it names off the other lists.
        let flagged = all(&[&flags.numeric[..], &flags.categorical, &flags.sequences].concat());
        let list = |flag: &[String], mut spec: Vec<Selector>| {
            spec.retain(|selector| !flagged.contains(selector));
            if flag.is_empty() { spec } else { all(flag) }
        };
        let groups = flags.groups.iter().map(|(name, columns)| (name.clone(), all(columns)));
        DataSpec {
            header: flags.header.or(spec.header),
            delimiter: flags.delimiter.or(spec.delimiter),
            decimal: flags.decimal.or(spec.decimal),
            label: flags.label.clone().map(Selector::Text).or(spec.label),
            weight: flags.weight.clone().map(Selector::Text).or(spec.weight),
            encoding: flags.encoding.or(spec.encoding),
            classes: flags.classes.or(spec.classes),
            numeric: list(&flags.numeric, spec.numeric),
            categorical: list(&flags.categorical, spec.categorical),
            sequences: list(&flags.sequences, spec.sequences),
            ignore: if flags.ignore.is_empty() { spec.ignore } else { all(&flags.ignore) },
            separator: flags.separator.or(spec.separator),
            groups: spec.groups.into_iter().chain(groups).collect(),
            scaling: flags.scaling.or(spec.scaling),
            ..spec
        }
    }
}
