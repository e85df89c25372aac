//! Reads a job's weights from its shards' folders, with no running job.
//!
//! It takes no lock and changes nothing, so it may run beside a live job. Memory holds a block or
//! a row at a time.

mod file;
mod folders;

use std::path::Path;

use file::CheckedFile;
use folders::ShardFolder;

use crate::{Error, Job, Shape};

/// One version of a job, which every shard holds intact on disk.
///
/// The files stay open, so it outlives their deletion. A table is named by its index in
/// [`Job::tables`].
pub struct Checkpoint {
    job: Job,
    /// One for each shard, in order.
    files: Vec<CheckedFile>,
}

impl Checkpoint {
    /// Finds the newest such version, and checks every byte of it. It warns of each damaged file
    /// that it passes over.
    ///
    /// Each directory is a shard's folder, or holds some, itself or one level down. Between them
    /// they must have each shard of one run once.
    pub fn newest_in(directories: &[impl AsRef<Path>]) -> Result<Self, Error> {
        let (job, mut shards) = folders::open(directories)?;
        while let Some(version) = folders::newest_common(&shards) {
            let checked = shards.iter_mut().map(|shard| shard.take_checked(version));
            if let Some(files) = checked.collect::<Result<_, _>>()? {
                if shards.iter().any(ShardFolder::has_damage) {
                    tracing::warn!(
                        "using step {version}, the newest that every shard holds intact"
                    );
                }
                return Ok(Self { job, files });
            }
        }
        Err(folders::nothing_in_common(&shards))
    }

    /// The job's tables and settings.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// The steps of every kind that the job had taken.
    pub fn step(&self) -> u64 {
        self.files[0].progress.version
    }

    /// Those among them that ran an optimizer.
    pub fn updates(&self) -> u64 {
        self.files[0].progress.updates
    }

    /// All ranks' weights in those steps.
    pub fn total_weight(&self) -> u64 {
        self.files[0].progress.total_weight
    }

    /// Whether this is the job's last version.
    pub fn is_finished(&self) -> bool {
        self.files[0].progress.is_last
    }

    /// The stored rows of a sparse table. Any other has none.
    pub fn row_count(&self, table: usize) -> u64 {
        self.files.iter().map(|file| file.row_count(table)).sum()
    }

    /// Gives `visit` a dense table's weights in order, some at a time.
    pub fn dense<E: From<Error>>(
        &self,
        table: usize,
        mut visit: impl FnMut(&[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(Shape::Dense { len }) = self.job.tables.get(table).map(|table| table.shape) else {
            return Err(Error::Invalid(format!("the job has no dense table {table}")).into());
        };
        self.files.iter().try_for_each(|file| file.dense(table, len, &mut visit))
    }

    /// Gives `visit` each stored row of a sparse table as its key and weights, in no set order.
    pub fn rows<E: From<Error>>(
        &self,
        table: usize,
        mut visit: impl FnMut(u64, &[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let found = self.job.tables.get(table).map(|found| (found.shape, found.planes()));
        let Some((Shape::Sparse { width, .. }, planes)) = found else {
            return Err(Error::Invalid(format!("the job has no sparse table {table}")).into());
        };
        self.files.iter().try_for_each(|file| file.rows(table, width as usize, planes, &mut visit))
    }
}
