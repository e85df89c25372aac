//! Reads a job's weights from its shards' folders, with no running job.
//!
//! A reader takes no lock and changes nothing, so it may run beside a live job. It keeps only one
//! block in memory at a time, and one bit for each row of one shard.

mod file;
mod folders;
mod follow;
mod rows;
mod runs;
mod warm_start;

use std::path::Path;

use file::{DenseTables, ShardCheckpoint};
use folders::ShardFolder;
pub use follow::{CheckpointFollower, CheckpointListing, LoadedCheckpoint};
use rows::{RowCursor, ShardRows};
pub use warm_start::{ColumnMap, ColumnSource, WarmStart, WarmStartPart};

use crate::checkpoint::search;
use crate::store::{RowSet, key_of};
use crate::wire::Progress;
use crate::{Error, Initializer, Job, Shape};

/// Reads one version of a job's weights, which every shard holds intact on disk.
///
/// The files stay open, up to 130 for each shard, so those on a disk can be read even after a
/// running job has deleted them. A table is named by its index in [`Job::tables`].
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
    /// Each shard's checkpoint, in the order of the shards.
    shards: Vec<CheckedShard>,
}

/// One shard's checkpoint after all its bytes have been checked, with the positions of its tables.
struct CheckedShard {
    checkpoint: ShardCheckpoint,
    dense: DenseTables,
    rows: ShardRows,
}

impl Job {
    /// The job whose shards have their checkpoints in a pserver's save directory, without loading
    /// any table. `None` if the directory does not hold every shard of one job; a pserver that
    /// opens the directory says why.
    pub fn stored_in(directory: &Path) -> Option<Self> {
        Some(runs::find_shards(&[directory], &mut Vec::new()).ok()?.swap_remove(0).identity.job)
    }

    /// As [`stored_in`](Self::stored_in), for the save directories in a
    /// [shared directory](crate::Pserver::share_directory).
    pub fn stored_in_job_dir(job_dir: &Path) -> Option<Self> {
        let mut directories = search::pserver_dirs(job_dir);
        directories.retain(|directory| WarmStart::is_in(directory));
        Some(runs::find_shards(&directories, &mut Vec::new()).ok()?.swap_remove(0).identity.job)
    }
}

impl Checkpoint {
    /// Finds the newest version that every shard holds intact, and checks every byte of it. Logs a
    /// warning for each damaged file. A second copy or parity stands in for such a file if it can,
    /// and a second copy also for a shard's whole folder.
    ///
    /// Each directory is a shard's folder, or has shards' folders one or two levels below it.
    /// It may also be a job's prefix in an object store, as `s3://BUCKET/PREFIX`.
    /// Together the directories must hold each shard of one run exactly once.
    pub fn newest_in(directories: &[impl AsRef<Path>]) -> Result<Self, Error> {
        let (job, mut folders) = folders::open(directories)?;
        let mut found = None;
        while found.is_none()
            && let Some(version) = folders::newest_common(&folders)
        {
            found = Self::check(&job, &mut folders, version)?;
        }
        let damages: Vec<_> = folders.iter().flat_map(|folder| &folder.damages).collect();
        for damage in &damages {
            tracing::warn!("{damage}; passing over it");
        }
        let found = found.ok_or_else(|| folders::nothing_in_common(&folders))?;
        if !damages.is_empty() {
            tracing::warn!("using step {}, the newest that every shard holds intact", found.step());
        }
        Ok(found)
    }

    /// Opens and checks every shard's checkpoint of `version`. `None` if a file is damaged.
    fn check(job: &Job, folders: &mut [ShardFolder], version: u64) -> Result<Option<Self>, Error> {
        let Some(opened) = folders::take_all(folders, version)? else { return Ok(None) };
        let mut shards = Vec::new();
        for (folder, shard) in folders.iter_mut().zip(opened) {
            let checked = folder.check(shard, |(checkpoint, row_files)| {
                let dense = checkpoint.check()?;
                let rows = row_files.check(&checkpoint, &dense)?;
                Ok(CheckedShard { checkpoint, dense, rows })
            })?;
            let Some(shard) = checked else { return Ok(None) };
            shards.push(shard);
        }
        Ok(Some(Self { job: job.clone(), progress: shards[0].checkpoint.header.progress, shards }))
    }

    /// The job's tables and settings.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// The number of steps taken, including load steps and empty steps.
    pub fn step(&self) -> u64 {
        self.progress.version
    }

    /// How many of the job's steps ran an optimizer.
    pub fn updates(&self) -> u64 {
        self.progress.updates
    }

    /// The total sample count of all ranks' pushes in all of the job's steps.
    pub fn total_weight(&self) -> u64 {
        self.progress.total_samples
    }

    /// Whether this is the job's last version.
    pub fn is_finished(&self) -> bool {
        self.progress.is_last
    }

    /// The state that `rank` pushed for this version, as in [`Resume::state`](crate::Resume::state).
    pub fn state(&self, rank: u32) -> &[u8] {
        self.shards.iter().find_map(|shard| shard.checkpoint.header.state(rank)).unwrap_or_default()
    }

    /// The number of rows of a sparse table that have not expired. It is 0 for a dense table, or
    /// for an index that is out of range.
    pub fn row_count(&self, table: usize) -> u64 {
        self.shards.iter().map(|shard| shard.rows.live_count(RowSet::Rows.number(table))).sum()
    }

    /// What gives a sparse table's values for a key that has no row. `None` for an index that is
    /// out of range.
    pub fn initializer(&self, table: usize) -> Option<Initializer> {
        let replaced = self.shards[0].checkpoint.header.initializers.get(&table).cloned();
        replaced.or_else(|| Some(Initializer::new(self.job.seed, self.job.tables.get(table)?)))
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
        self.shards
            .iter()
            .try_for_each(|shard| shard.dense.read(&shard.checkpoint, table, 0, &mut visit))
    }

    /// Gives `visit` the key and weights of each row of a sparse table that has not expired, in no
    /// particular order.
    pub fn rows<E: From<Error>>(
        &self,
        table: usize,
        mut visit: impl FnMut(u64, &[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let layout =
            self.job.tables.get(table).map(|table| (table.shape, table.prefix_len(RowSet::Rows)));
        let Some((Shape::Sparse { width, .. }, prefix_len)) = layout else {
            return Err(Error::Invalid(format!("the job has no sparse table {table}")).into());
        };
        for CheckedShard { checkpoint, rows, .. } in &self.shards {
            let mut cursor = RowCursor::new(checkpoint, RowSet::Rows.number(table));
            while let Some(row) = cursor.next(checkpoint, rows)? {
                visit(key_of(row), &row[prefix_len..][..width as usize])?;
            }
        }
        Ok(())
    }
}
