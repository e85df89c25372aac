//! `outrigger evaluate`: a saved model's figures on labelled data.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, value_parser};
use outrigger_bench::report::files::{self, OutputPaths};
use outrigger_cluster::Failure;
use outrigger_text::colour::Colour;
use outrigger_trainer::{
    DataOptions, Evaluation, EvaluationOptions, FigureTable, History, Predictor,
};

use crate::output::Output;
use crate::predict::log_unseen;
use crate::{flags, logging};

/// An `in_batch` model scores every pair of a batch, which at this size takes 1 GiB.
const MAX_BATCH_SIZE: i64 = 16_384;
/// A longer cell of a table does not widen its column, but pushes the rest of its own row along.
const MAX_COLUMN_WIDTH: usize = 40;

// The flags of `outrigger evaluate`.
#[derive(Args)]
pub struct Flags {
    /// A model.safetensors, or its folder
    #[arg(long, value_name = "FILE")]
    model: PathBuf,
    /// Files, folders or globs like the training data, with their labels
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    data: Vec<PathBuf>,
    /// Also give the figures for each value of these columns, such as the country
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    by: Vec<String>,
    /// Also give the mean AUC within the groups that these columns make, such as the user
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    auc_by: Vec<String>,
    /// The column of sample weights [default: the one that the model was trained with]
    #[arg(long, value_name = "COLUMN")]
    weight: Option<String>,
    /// Count every record once, although the model was trained with sample weights
    #[arg(long, conflicts_with = "weight")]
    unweighted: bool,
    /// For an in_batch model, each K of recall at K [default: 1,10,100]
    #[arg(long, value_name = "K,...", value_delimiter = ',', value_parser = value_parser!(u32).range(1..))]
    recall_at: Option<Vec<u32>>,
    /// More candidates for recall at K, such as the whole catalogue; they need only the item's columns
    #[arg(long, value_name = "FILE", num_args = 1..)]
    items: Vec<PathBuf>,
    /// Leave out recall at K, which scores every record against every item
    #[arg(long, conflicts_with_all = ["recall_at", "items"])]
    no_recall: bool,
    /// Records in a batch, on which an in_batch model's log loss and accuracy depend [default: 128 for such a model]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_BATCH_SIZE))]
    batch_size: Option<u32>,
    /// Write the figures, with the ROC and calibration curves, as one web page
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Columns whose values may all be new, as in a file of new users; alone, any column
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    #[arg(num_args = 0..=1, default_missing_value = "*")]
    allow_unseen: Vec<String>,
    /// Skip and count lines that cannot be used, instead of stopping at the first
    #[arg(long)]
    skip_bad_lines: bool,
    /// Threads that compute the layers
    #[arg(long, value_name = "N", default_value = "1", value_parser = flags::threads)]
    trainer_count: NonZeroUsize,
    #[command(flatten)]
    dialect: flags::DialectFlags,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    OutputPaths { json: None, page: flags.report.as_deref() }.check(None)?;
    if let Some(path) = flags.report.as_deref().filter(|path| History::is_page(path)) {
        return Err(Failure::usage(format_args!(
            "cannot write {path:?}: it is for a job's learning curves; choose another file"
        )));
    }
    let data: Vec<_> = flags.data.iter().map(|path| path.display()).collect();
    let subject = format!("{} on {}", flags.model.display(), flags::list(&data));
    let evaluation = Predictor::open(&flags.model)?.evaluate(&EvaluationOptions {
        data: flags.data,
        dialect: DataOptions {
            weight: flags.weight,
            skip_bad_lines: flags.skip_bad_lines,
            ..flags.dialect.options()
        },
        is_unweighted: flags.unweighted,
        by: flags.by,
        auc_by: flags.auc_by,
        recall_at: if flags.no_recall { Some(Vec::new()) } else { flags.recall_at },
        items: flags.items,
        batch_size: flags.batch_size.and_then(|size| NonZeroUsize::new(size as usize)),
        allow_unseen: flags.allow_unseen,
        threads: flags.trainer_count,
    })?;
    log_unseen(&evaluation.unseen);
    // The page is written even if printing fails.
    let printed = print(&evaluation, output);
    let written =
        flags.report.map_or(Ok(()), |path| files::write(&path, &evaluation.page(&subject)));
    printed.and(written)
}

fn print(evaluation: &Evaluation, output: &Output) -> Result<(), Failure> {
    for (index, table) in evaluation.tables().iter().enumerate() {
        if index > 0 {
            output.text("")?;
        }
        for (row, line) in aligned_lines(table).iter().enumerate() {
            output.say(if row == 0 { Colour::Bold } else { Colour::Plain }, line)?;
        }
        table.notes.iter().try_for_each(|note| output.say(Colour::Dim, note))?;
    }
    output.json(evaluation)
}

/// Aligns the first column to the left, and the figures to the right.
fn aligned_lines(table: &FigureTable) -> Vec<String> {
    let escape = |row: &Vec<String>| row.iter().map(|cell| logging::escape(cell)).collect();
    let rows: Vec<Vec<String>> = table.rows.iter().map(escape).collect();
    let width = |column: usize| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.fold(0, usize::max).min(MAX_COLUMN_WIDTH)
    };
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    let pad = |(column, cell): (usize, &String)| match column {
        0 => format!("{cell:<0$}", widths[0]),
        _ => format!("  {cell:>0$}", widths[column]),
    };
    rows.iter().map(|row| row.iter().enumerate().map(pad).collect()).collect()
}
