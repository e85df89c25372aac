//! An earlier job's checkpoints, as the start of a new job.

mod columns;
mod plan;
mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub use columns::{ColumnMap, ColumnSource};
pub use source::WarmStartPart;

use super::file::{DenseTables, ShardCheckpoint};
use super::folders::{self, OpenCheckpoint};
use crate::checkpoint::format::CheckpointHeader;
use crate::checkpoint::search;
use crate::{Error, Job, Shape, Table};

/// An earlier job's checkpoint, opened to start a new job from. It has all that the job has learnt:
/// weights, optimizer state, occurrence counts, how long each key has been idle, and any initializer
/// that a [reset](crate::Write::Reset) has replaced.
/// [`Client::warm_start`](crate::Client::warm_start) carries these into a new job, which may have
/// any number of shards and trainers.
///
/// Tables are matched by name. Every rank needs every folder, but reads only its share of the rows.
pub struct WarmStart {
    job: Job,
    /// Each earlier shard's checkpoint with the positions of its dense tables, in the order of the
    /// shards.
    shards: Vec<(ShardCheckpoint, DenseTables)>,
    /// The column maps by the index of the earlier table, each with the new table's shape.
    column_maps: BTreeMap<usize, (ColumnMap, Shape)>,
    /// The names of the earlier tables that are not carried over.
    left_out: BTreeSet<String>,
}

impl WarmStart {
    /// Whether a directory is a shard's folder, or holds any that [`open`](Self::open) would find.
    pub fn is_in(directory: &Path) -> bool {
        Self::try_is_in(directory).unwrap_or(false)
    }

    /// Like [`is_in`](Self::is_in), but a directory or a URL that cannot be listed is an error.
    pub fn try_is_in(directory: &Path) -> Result<bool, Error> {
        Ok(!search::shard_folders(directory)?.is_empty())
    }

    /// Takes the newest version that every shard has, from directories as for
    /// [`Checkpoint::newest_in`](crate::Checkpoint::newest_in). Damage to that version is an error,
    /// unless a second copy or parity makes up for it. An unfinished job that has made no update is
    /// refused too, since it may have stopped in the middle of its own warm start.
    pub fn open(directories: &[impl AsRef<Path>]) -> Result<Self, Error> {
        let (job, mut folders) = folders::open(directories)?;
        let version = folders::newest_common(&folders);
        let version = version.ok_or_else(|| folders::nothing_in_common(&folders))?;
        let mut shards = Vec::new();
        for folder in &mut folders {
            if let Some(shard) = folder.take(version)? {
                let check = |(shard, _): OpenCheckpoint| shard.check().map(|dense| (shard, dense));
                shards.extend(folder.check(shard, check)?);
            }
            if let Some(damage) = folder.damages.first() {
                return Err(damaged(damage));
            }
        }
        let earlier = Self { job, shards, column_maps: BTreeMap::new(), left_out: BTreeSet::new() };
        let folder = folders[0].path();
        let id = earlier.id();
        if earlier.is_finished() {
            tracing::info!("continuing from {id}, whose first shard is in {folder:?}");
        } else if earlier.updates() > 0 {
            tracing::warn!(
                "continuing from {id}, which has not finished; its first shard is in {folder:?}"
            );
        } else {
            return Err(Error::Inconsistent(format!(
                "the job of {folder:?} stopped before a checkpoint had any training, and may hold only \
                 part of what it started from; name that folder or model instead"
            )));
        }
        Ok(earlier)
    }

    /// The earlier job's tables and settings.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// Names this run and version. Put it in the new job's settings, so that all ranks agree on it.
    pub fn id(&self) -> String {
        let header = self.first_header();
        format!("step {} of run {:016x}", header.progress.version, header.identity.run)
    }

    /// The header of shard 0. All shards agree on the run, the progress and the update counts.
    fn first_header(&self) -> &CheckpointHeader {
        let (checkpoint, _) = &self.shards[0];
        &checkpoint.header
    }

    /// How many of the earlier job's steps ran an optimizer.
    pub fn updates(&self) -> u64 {
        self.first_header().progress.updates
    }

    /// Whether this is the earlier job's last version.
    pub fn is_finished(&self) -> bool {
        self.first_header().progress.is_last
    }

    /// The state that `rank` pushed for this version, as in [`Resume::state`](crate::Resume::state).
    pub fn state(&self, rank: u32) -> &[u8] {
        self.shards.iter().find_map(|(shard, _)| shard.header.state(rank)).unwrap_or_default()
    }

    /// Starts the new job's table of this name afresh, even if the earlier job has one. Every rank
    /// must leave out the same tables, also after a restart.
    pub fn leave_out(&mut self, table: &str) {
        self.left_out.insert(table.to_owned());
    }

    /// Carries a dense table into a new job whose matrix has different columns. The table is read
    /// as a row-major matrix. A second call for the same table replaces the first map.
    ///
    /// Every rank must give the same map, also after a restart; [`id`](Self::id) does not cover it.
    /// The update count is per table, so Adam's bias correction treats new columns as already
    /// trained.
    pub fn map_columns(&mut self, table: &str, map: ColumnMap) -> Result<(), Error> {
        let refusal = |problem: &str| {
            Error::Invalid(format!(
                "cannot map the columns of the earlier job's table {table:?}: {problem}; \
                 check that the earlier job trained this model"
            ))
        };
        let (index, earlier) = self.find(table).ok_or_else(|| refusal("there is no such table"))?;
        let Shape::Dense { len } = earlier.shape else { return Err(refusal("it is not dense")) };
        let len = map.mapped_len(len).map_err(|problem| refusal(&problem))?;
        self.column_maps.insert(index, (map, Shape::Dense { len }));
        Ok(())
    }

    /// The earlier table with this name, and its index, unless it is left out.
    fn find(&self, name: &str) -> Option<(usize, &Table)> {
        let found = self.job.tables.iter().enumerate().find(|(_, table)| table.name == name);
        found.filter(|_| !self.left_out.contains(name))
    }

    /// The index of the earlier table that a new one continues, if any has its name.
    ///
    /// The two tables must have the same kind of optimizer, and the same shape once any
    /// [`ColumnMap`] is applied. All other options may change.
    pub fn match_table(&self, table: &Table) -> Result<Option<usize>, Error> {
        let Some((index, earlier)) = self.find(&table.name) else { return Ok(None) };
        let (shape, note) = match self.column_maps.get(&index) {
            Some((_, shape)) => (*shape, " with its columns mapped"),
            None => (earlier.shape, ""),
        };
        let (property, earlier_value, new_value) = if shape != table.shape {
            ("shape", format!("{shape:?}{note}"), format!("{:?}", table.shape))
        } else if earlier.optimizer.kind() != table.optimizer.kind() {
            ("optimizer", earlier.optimizer.kind().into(), table.optimizer.kind().into())
        } else {
            return Ok(Some(index));
        };
        Err(Error::Invalid(format!(
            "the {property} of table {:?} is {earlier_value} in the earlier job and {new_value} in this one; keep it, \
             rename the table to start it afresh, or start from a saved model's weights alone",
            table.name
        )))
    }
}

fn damaged(damage: &str) -> Error {
    Error::Inconsistent(format!(
        "{damage}; restore it, or move that step's checkpoint away to start from the one before"
    ))
}
