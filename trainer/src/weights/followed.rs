//! The model of a running job at one checkpoint. Its rows are those of an export of that step.

use std::path::Path;
use std::sync::Arc;

use outrigger_pserver::{Initializer, Job, LoadedCheckpoint, Shape, Table};

use super::key_index::NO_ROW;
use super::scoring::RowLookup;
use super::tables::FoundRows;
use super::{MODEL_NAME, best_model};
use crate::error::{Location, Result};
use crate::model::{Description, Graph};

/// A checkpoint that has been loaded, and the model that it describes.
pub(crate) struct JobModel {
    pub description: Arc<Description>,
    pub graph: Arc<Graph>,
    pub checkpoint: Arc<LoadedCheckpoint>,
}

impl JobModel {
    /// `location` is where the checkpoint was found. The graph of `previous` is reused if its job
    /// is the same.
    pub fn new(
        checkpoint: Arc<LoadedCheckpoint>,
        location: &Path,
        previous: Option<&Self>,
    ) -> Result<Self> {
        let job = checkpoint.job();
        if checkpoint.is_finished()
            && let Some(best) =
                best_model::earlier_best_pass(job, checkpoint.state(0), checkpoint.updates())?
        {
            tracing::warn!(
                "the job has finished, and these are the weights of its last pass; its best pass, \
                 {}, is in its {MODEL_NAME}, which outrigger export also writes",
                best.pass
            );
        }
        if let Some(same) = previous.filter(|model| model.checkpoint.job() == job) {
            let (description, graph) = (same.description.clone(), same.graph.clone());
            return Ok(Self { description, graph, checkpoint });
        }
        if !Description::is_in(job) {
            return Err(Location::file(location).refuse(
                "it holds the checkpoints of a Python job, whose model is in its script; score there",
            ));
        }
        let (description, graph) = model_of(job, location)?;
        Ok(Self { description: description.into(), graph: graph.into(), checkpoint })
    }
}

/// The model that a job describes, whose parameters must be the job's tables, apart from the one
/// for the best model.
pub(super) fn model_of(job: &Job, location: &Path) -> Result<(Description, Graph)> {
    let description = Description::parse(&job.description, location)?;
    let graph = description.graph(location)?;
    let described = graph.parameters.iter().map(|parameter| &parameter.table);
    let identity = |table: &Table| (table.name.clone(), table.shape, table.init);
    let stored = &job.tables[..job.tables.len() - usize::from(best_model::is_in(job))];
    if job.seed != description.seed || !described.map(identity).eq(stored.iter().map(identity)) {
        return Err(Location::file(location).refuse(
            "its tables are not those of the model that it describes, so outrigger train did not write it",
        ));
    }
    Ok((description, graph))
}

impl RowLookup for JobModel {
    fn is_hashed(&self, table: usize) -> bool {
        matches!(self.graph.parameters[table].table.shape, Shape::Sparse { rows: None, .. })
    }

    fn row_count(&self, table: usize) -> u64 {
        self.checkpoint.stored_rows(table)
    }

    fn look_up(
        &self,
        tables: &mut dyn Iterator<Item = usize>,
        keys: &[u64],
        found: &mut [FoundRows],
    ) -> Result<()> {
        for table in tables {
            let parameter = &self.graph.parameters[table];
            let Shape::Sparse { rows: declared_rows, .. } = parameter.table.shape else { continue };
            let initializer = Initializer::new(self.description.seed, &parameter.table);
            let FoundRows { values, row_numbers } = &mut found[table];
            values.clear();
            values.resize(keys.len() * parameter.len(), 0.0);
            row_numbers.clear();
            for (&key, row) in keys.iter().zip(values.chunks_exact_mut(parameter.len())) {
                let mut has_row = self.checkpoint.read_row(table, key, row)?;
                // In a table of a declared size, a row that is not stored has its initial values.
                if !has_row && declared_rows.is_some_and(|rows| key < rows) {
                    initializer.fill(key, 0, row);
                    has_row = true;
                }
                // Only a saved table numbers its rows.
                row_numbers.push(if has_row { 0 } else { NO_ROW });
            }
        }
        Ok(())
    }
}
