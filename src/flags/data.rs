//! The flags that say how data is read. Each overrides the model file's `[data]` table.

use clap::Args;
use outrigger_text::Charset;
use outrigger_trainer::{ClassCount, DataOptions, Decimal, Delimiter, Scaling};

// The flags that give each column its role.
#[derive(Args)]
#[command(
    next_help_heading = "Data (a COLUMN is a name, or a number from 1; in lists, * is a wildcard)"
)]
pub struct DataFlags {
    /// The column to predict [default: one with a name such as label or target, or the last]
    #[arg(long, value_name = "COLUMN")]
    label: Option<String>,
    /// The column of sample weights
    #[arg(long, value_name = "COLUMN")]
    weight: Option<String>,
    /// The number of classes, which keeps a rare one; numeric labels then run from 0
    #[arg(long, value_name = "N")]
    classes: Option<ClassCount>,
    /// Columns that hold quantities although they may look like ids
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    numeric: Vec<String>,
    /// Columns that hold categories although they look like numbers, such as ids
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    categorical: Vec<String>,
    /// Columns that hold several values each, such as words or tags
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    sequences: Vec<String>,
    /// What stands between those values [default: white space]
    #[arg(long, value_name = "CHARACTER")]
    separator: Option<char>,
    /// Columns to leave out
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    ignore: Vec<String>,
    /// A set of columns that the model file reads by name; may be repeated
    #[arg(long, value_name = "NAME=COLUMN,...", value_parser = group)]
    group: Vec<(String, Vec<String>)>,
    /// What is done to numeric columns [default: log for Criteo's layout, else standard]
    #[arg(long, value_name = "standard|log|none")]
    scaling: Option<Scaling>,
    /// Skip and count lines that cannot be used, instead of stopping at the first
    #[arg(long)]
    skip_bad_lines: bool,
    #[command(flatten)]
    dialect: DialectFlags,
}

// The flags for a text file's dialect, which is otherwise inferred from each file's content.
#[derive(Args)]
pub struct DialectFlags {
    /// The encoding of text without a byte-order mark, such as gbk or windows-1252 [default: utf-8]
    #[arg(long, value_name = "NAME")]
    encoding: Option<Charset>,
    /// Whether a table's first row names its columns [default: inferred]
    #[arg(long, value_name = "true|false", hide_possible_values = true)]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    header: Option<bool>,
    /// What stands between the fields of a line: a character, tab or space [default: inferred]
    #[arg(long, value_name = "CHARACTER")]
    delimiter: Option<Delimiter>,
    /// The decimal mark [default: inferred]
    #[arg(long, value_name = ".|,")]
    decimal: Option<Decimal>,
}

impl DataFlags {
    pub fn options(&self) -> DataOptions {
        DataOptions {
            label: self.label.clone(),
            weight: self.weight.clone(),
            classes: self.classes,
            numeric: self.numeric.clone(),
            categorical: self.categorical.clone(),
            sequences: self.sequences.clone(),
            ignore: self.ignore.clone(),
            groups: self.group.iter().cloned().collect(),
            separator: self.separator,
            scaling: self.scaling,
            skip_bad_lines: self.skip_bad_lines,
            ..self.dialect.options()
        }
    }
}

impl DialectFlags {
    pub fn options(&self) -> DataOptions {
        let Self { encoding, header, delimiter, decimal } = *self;
        DataOptions { encoding, header, delimiter, decimal, ..DataOptions::default() }
    }
}

fn group(text: &str) -> Result<(String, Vec<String>), &'static str> {
    match text.split_once('=') {
        Some((name, columns)) if !name.is_empty() && !columns.is_empty() => {
            Ok((name.to_owned(), columns.split(',').map(str::to_owned).collect()))
        }
        _ => Err("give a name and its columns, as in user=user_id,age"),
    }
}
