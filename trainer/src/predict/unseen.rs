//! Counts the values of each column that training never saw.

use serde::Serialize;

use crate::data::{Encoding, FieldSummary, MISSING_KEY, matches_name, shell_word};
use crate::error::{listed, quoted};
use crate::model::{BatchKeys, Graph};
use crate::option_names::ALLOW_UNSEEN;
use crate::weights::{FoundRows, ScoringModel};

/// With fewer rows than this, all values may be new by chance.
const MIN_ROWS: u64 = 1_000;
/// In a column that is often empty, all values may be new by chance if there are fewer than this.
const MIN_VALUES: u64 = 100;

/// How many of one column's values training never saw.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Unseen {
    /// The column's name, or its number from 1.
    pub column: String,
    /// The number of values that the column had, without the missing ones.
    pub values: u64,
    /// The number of those values for which the model has no row.
    pub unseen: u64,
}

impl Unseen {
    /// The share of the values that are unseen, or `None` if there are no values.
    pub(super) fn share(&self) -> Option<f64> {
        (self.values > 0).then(|| self.unseen as f64 / self.values as f64)
    }
}

/// Counts, for each categorical column, the values for which the model has no row.
pub(super) struct UnseenCounter {
    /// The counts of each field, or `None` for a field that no hashed table reads.
    fields: Vec<Option<FieldCount>>,
    /// The tables in which fields are looked up.
    tables: Vec<usize>,
    rows: u64,
}

/// The counts of one field, and the table in which its keys are looked up.
struct FieldCount {
    summary: FieldSummary,
    table: usize,
    /// Where the field is among those that the table's lookup reads.
    position: usize,
    values: u64,
    unseen: u64,
}

impl UnseenCounter {
    pub fn new(model: &ScoringModel) -> Self {
        let graph = model.graph();
        let mut summaries = model.description().encoding.field_summaries();
        let mut fields: Vec<_> = summaries.iter().map(|_| None).collect();
        // Of the tables that read a field, the largest has admitted the most keys.
        let mut tables: Vec<usize> =
            (0..graph.parameters.len()).filter(|&table| model.tables().is_hashed(table)).collect();
        tables.sort_by_key(|&table| std::cmp::Reverse(model.tables().row_count(table)));
        let mut used_tables = Vec::new();
        for table in tables {
            let mut is_used = false;
            for (position, field) in graph.lookup(table).fields().enumerate() {
                if let Some(summary) = summaries[field].take() {
                    fields[field] =
                        Some(FieldCount { summary, table, position, values: 0, unseen: 0 });
                    is_used = true;
                }
            }
            if is_used {
                used_tables.push(table);
            }
        }
        Self { fields, tables: used_tables, rows: 0 }
    }

    /// Stops counting the fields that `encoding` does not read.
    pub fn leave_out_unread(&mut self, encoding: &Encoding) {
        for (count, summary) in self.fields.iter_mut().zip(encoding.field_summaries()) {
            count.take_if(|_| summary.is_none());
        }
    }

    /// Counts a batch. `keys` has one entry for each lookup, and `found` one for each parameter.
    pub fn add(&mut self, graph: &Graph, rows: usize, keys: &[BatchKeys], found: &[FoundRows]) {
        self.rows += rows as u64;
        for &table in &self.tables {
            let (lookup, keys) =
                (graph.lookup(table), &keys[graph.lookup_of[table].expect("the table is sparse")]);
            for count in self.fields.iter_mut().flatten().filter(|count| count.table == table) {
                let (missing, ranges) = lookup.field_keys(count.position, MISSING_KEY, keys, rows);
                for index in ranges.flatten() {
                    let is_value = keys.keys[index] != missing;
                    count.values += u64::from(is_value);
                    count.unseen += u64::from(is_value & !found[table].is_stored(index));
                }
            }
        }
    }

    /// The columns whose values repeated in training, and of which no value has matched yet.
    fn unmatched<'a>(&'a self, allowed: &'a [String]) -> impl Iterator<Item = &'a FieldCount> {
        self.fields.iter().flatten().filter(|count| {
            count.unseen == count.values
                && count.summary.stats.is_some_and(|stats| stats.repeats)
                && !allowed.iter().any(|pattern| matches_name(pattern, &count.summary.name))
        })
    }

    pub fn has_unmatched_column(&self, allowed: &[String]) -> bool {
        self.unmatched(allowed).next().is_some()
    }

    /// Refuses the data if a column that repeated in training has matched nothing. Call this once
    /// all the data has been counted.
    pub fn check(&self, allowed: &[String]) -> Result<(), String> {
        let is_significant = |count: &&FieldCount| {
            count.values >= MIN_VALUES
                || count.summary.stats.is_some_and(|stats| !stats.has_missing)
        };
        let names: Vec<&str> = self
            .unmatched(allowed)
            .filter(is_significant)
            .map(|count| &*count.summary.name)
            .collect();
        if names.is_empty() || self.rows < MIN_ROWS {
            return Ok(());
        }
        Err(format!(
            "in {} rows, not one value of column {} was seen in training, although its values repeated \
             there; check that ids have not been rounded, padded or hashed in another way, or if all \
             of them are new, pass {ALLOW_UNSEEN} {}",
            self.rows,
            listed(names.iter().map(quoted)),
            shell_word(
                &names.iter().map(|name| name.replace(',', "*")).collect::<Vec<_>>().join(",")
            )
        ))
    }

    pub fn report(&self) -> Vec<Unseen> {
        let unseen = |count: &FieldCount| Unseen {
            column: count.summary.name.clone(),
            values: count.values,
            unseen: count.unseen,
        };
        self.fields.iter().flatten().map(unseen).collect()
    }
}
