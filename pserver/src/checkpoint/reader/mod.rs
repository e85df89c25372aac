//! Reads a job's weights from its shards' folders, with no running job.
//!
//! It takes no lock and changes nothing, so it may run beside a live job. Memory holds a block at a
//! time, and a bit for each row of one shard.

mod file;
mod folders;
mod rows;
mod warm_start;

use std::path::Path;

use file::{DenseTables, ShardCheckpoint};
use folders::ShardFolder;
use rows::{RowCursor, RowFiles, ShardRows};
pub use warm_start::{ColumnMap, ColumnSource, WarmStart, WarmStartPart};

use crate::store::{RowSet, key_of};
use crate::wire::Progress;
use crate::{Error, Job, Shape};

/// One version of a job, which every shard holds intact on disk.
///
/// The files stay open, up to 130 for each shard, so it outlives their deletion. A table is named by its index in
/// [`Job::tables`].
///
/// ```
/// use outrigger_pserver::{Checkpoint, Error};
///
/// # let save_dir = concat!(env!("CARGO_MANIFEST_DIR"), "/frozen/1");
/// let checkpoint = Checkpoint::newest_in(&[save_dir])?;
/// let table = checkpoint.job().tables.iter().position(|table| table.name == "e").unwrap();
/// let mut rows = std::collections::BTreeMap::new();
/// checkpoint.rows(table, |key, weights| {
///     rows.insert(key, weights.to_vec());
///     Ok::<_, Error>(())
/// })?;
/// assert_eq!(rows.len() as u64, checkpoint.row_count(table));
/// # Ok::<(), Error>(())
/// ```
pub struct Checkpoint {
    job: Job,
    progress: Progress,
    /// One for each shard, in order.
    shards: Vec<(ShardCheckpoint, DenseTables, ShardRows)>,
}

impl Job {
    /// The job whose shards have their checkpoints in a pserver's save directory, without loading any
    /// table. `None` if there is no whole job there; a pserver that opens the directory says why.
    pub fn stored_in(directory: &Path) -> Option<Self> {
        folders::open(&[directory]).ok().map(|(job, _)| job)
    }
}

impl Checkpoint {
    /// Finds the newest such version, and checks every byte of it. It warns of each damaged file
    /// that it passes over.
    ///
    /// Each directory is a shard's folder, or holds some, itself or one level down. Between them
    /// they must have each shard of one run once.
    pub fn newest_in(directories: &[impl AsRef<Path>]) -> Result<Self, Error> {
        let (job, mut folders) = folders::open(directories)?;
        let mut found = None;
        while let (None, Some(version)) = (&found, folders::newest_common(&folders)) {
            found = Self::check(&job, &mut folders, version)?;
        }
        let damages: Vec<_> = folders.iter().flat_map(|folder| &folder.damages).collect();
        damages.iter().for_each(|damage| tracing::warn!("{damage}; passing over it"));
        let found = found.ok_or_else(|| folders::nothing_in_common(&folders))?;
        if !damages.is_empty() {
            tracing::warn!("using step {}, the newest that every shard holds intact", found.step());
        }
        Ok(found)
    }

    /// `None` if a file is damaged.
    fn check(job: &Job, folders: &mut [ShardFolder], version: u64) -> Result<Option<Self>, Error> {
        // All are opened before any is read, since a live job will delete them.
        let mut opened = Vec::new();
        for folder in &mut *folders {
            let Some(shard) = folder.take(version)? else { return Ok(None) };
            let Some(files) = folder.unless_damaged(RowFiles::open(&shard))? else {
                return Ok(None);
            };
            opened.push((shard, files));
        }
        let mut shards = Vec::new();
        for (folder, (shard, files)) in folders.iter_mut().zip(opened) {
            let checked = shard.check().and_then(|dense| Ok((files.check(&shard, &dense)?, dense)));
            let Some((rows, dense)) = folder.unless_damaged(checked)? else { return Ok(None) };
            shards.push((shard, dense, rows));
        }
        Ok(Some(Self { job: job.clone(), progress: shards[0].0.head.progress, shards }))
    }

    /// The job's tables and settings.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// The steps of every kind that the job had taken.
    pub fn step(&self) -> u64 {
        self.progress.version
    }

    /// Those among them that ran an optimizer.
    pub fn updates(&self) -> u64 {
        self.progress.updates
    }

    /// All ranks' weights in those steps.
    pub fn total_weight(&self) -> u64 {
        self.progress.total_samples
    }

    /// Whether this is the job's last version.
    pub fn is_finished(&self) -> bool {
        self.progress.is_last
    }

    /// The rows of a sparse table that have not expired. Any other has none.
    pub fn row_count(&self, table: usize) -> u64 {
        self.shards.iter().map(|(.., rows)| rows.live_count(RowSet::Rows.number(table))).sum()
    }

    /// Gives `visit` a dense table's weights in order, some at a time.
    pub fn dense<E: From<Error>>(
        &self,
        table: usize,
        mut visit: impl FnMut(&[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(Shape::Dense { .. }) = self.job.tables.get(table).map(|table| table.shape) else {
            return Err(Error::Invalid(format!("the job has no dense table {table}")).into());
        };
        self.shards.iter().try_for_each(|(shard, dense, _)| dense.read(shard, table, 0, &mut visit))
    }

    /// Gives `visit` each such row of a sparse table as its key and weights, in no set order.
    pub fn rows<E: From<Error>>(
        &self,
        table: usize,
        mut visit: impl FnMut(u64, &[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let found =
            self.job.tables.get(table).map(|found| (found.shape, found.head_len(RowSet::Rows)));
        let Some((Shape::Sparse { width, .. }, head_len)) = found else {
            return Err(Error::Invalid(format!("the job has no sparse table {table}")).into());
        };
        for (shard, _, rows) in &self.shards {
            let mut cursor = RowCursor::new(shard, RowSet::Rows.number(table));
            while let Some(row) = cursor.next(shard, rows)? {
                visit(key_of(row), &row[head_len..][..width as usize])?;
            }
        }
        Ok(())
    }
}
