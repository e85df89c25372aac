//! Binds a rank's folder. Every call releases the GIL while it uses the disk.

use std::path::{Path, PathBuf};

use outrigger_cluster::config;
use pyo3::prelude::*;

use crate::error::OrRaise;

/// The folder in which a rank records its run. See [`config::RankFolder`].
#[pyclass(frozen, module = "outrigger._native")]
pub struct RankFolder(config::RankFolder);

#[pymethods]
impl RankFolder {
    #[new]
    fn new(save_dir: PathBuf, rank: u32) -> Self {
        Self(config::RankFolder::new(&save_dir, rank))
    }

    #[getter]
    fn path(&self) -> &Path {
        self.0.path()
    }

    fn read_run(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        py.detach(|| self.0.read_run()).or_raise()
    }

    fn has_joined(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.has_joined())
    }

    fn write_run(&self, py: Python<'_>, run: u64) -> PyResult<()> {
        py.detach(|| self.0.write_run(run)).or_raise()
    }

    fn read_state(&self, py: Python<'_>, name: &str) -> PyResult<Option<Vec<u8>>> {
        py.detach(|| self.0.read_state(name)).or_raise()
    }
}
