//! An earlier job's checkpoints, which bring the optimizers' state along with the weights.

use std::path::Path;

use outrigger_cluster::BEST_MODEL_TABLE;
use outrigger_pserver::{ColumnMap, Severity, WarmStart};

use crate::error::{Error, Location, Result, quoted};
use crate::model::{Description, Parameter};
use crate::weights::{MODEL_NAME, best_model};

/// The checkpoints of an earlier job, opened as a starting model.
pub struct EarlierJob {
    pub checkpoints: WarmStart,
    /// `None` if the job was written directly against the client, and stored no description.
    pub description: Option<Description>,
    /// The shape of each parameter, by name. The pservers know only a dense table's length.
    shapes: Vec<(String, Vec<usize>)>,
}

impl EarlierJob {
    pub fn open(directory: &Path) -> Result<Self> {
        let mut checkpoints =
            WarmStart::open(&[directory]).map_err(|error| match error.severity() {
                Severity::Usage if !outrigger_disk::is_url(directory) => Location::file(directory)
                    .refuse(format!(
                        "{error} (copy or link them all into this folder), \
                 or start from the weights alone by naming a {MODEL_NAME}"
                    )),
                _ => Error::from(error),
            })?;
        let job = checkpoints.job();
        let parse = || Description::parse(&job.description, directory);
        let description = Description::is_in(job).then(parse).transpose()?;
        let mut shapes = Vec::new();
        if let Some(description) = &description {
            for parameter in description.graph(directory)?.parameters {
                shapes.push((parameter.table.name, parameter.shape));
            }
        }
        let updates = checkpoints.updates();
        if let Some(best) = best_model::earlier_best_pass(job, checkpoints.state(0), updates)? {
            let file = match checkpoints.is_finished() {
                true => format!("its {MODEL_NAME}"),
                false => "the file that outrigger export makes of it".to_owned(),
            };
            tracing::warn!(
                "{} continues from its last step, since only that has the optimizers' state; \
                 to start from the weights of its best pass, {}, name {file}",
                Location::file(directory),
                best.pass
            );
        }
        if best_model::is_in(job) {
            checkpoints.leave_out(BEST_MODEL_TABLE);
        }
        Ok(Self { checkpoints, description, shapes })
    }

    /// Whether the earlier job has a table that `parameter` continues. A table of that name that
    /// differs is an error. `columns` is given for a matrix whose input has grown.
    pub fn has_table(
        &mut self,
        parameter: &Parameter,
        columns: Option<&ColumnMap>,
        directory: &Path,
    ) -> Result<bool> {
        let (location, name) = (Location::file(directory), &parameter.table.name);
        if let Some(columns) = columns {
            self.checkpoints.map_columns(name, columns.clone())?;
        } else if let Some((_, shape)) = self.shapes.iter().find(|(known, _)| known == name)
            && *shape != parameter.shape
        {
            return Err(location.refuse(format!(
                "its {} has the shape {shape:?}, and the model's has {:?}; \
                 keep the shape, or rename the layer to start it afresh",
                quoted(name),
                parameter.shape
            )));
        }
        let found = self.checkpoints.match_table(&parameter.table);
        found.map(|found| found.is_some()).map_err(|error| location.refuse(error.to_string()))
    }

    pub fn names(&self) -> Vec<String> {
        let names = self.checkpoints.job().tables.iter().map(|table| table.name.clone());
        names.filter(|name| name != BEST_MODEL_TABLE).collect()
    }
}
