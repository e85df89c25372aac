//! A checkpoint's own file: its manifest, its dense tables, and its rows unless row files hold
//! them. `docs/protocol.md` has the layout.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use prost::Message as _;

use super::blocks::{BlockReader, BlockWriter, damaged};
use super::checker::damage_in;
use super::groups::{self, SetShape};
use crate::generation::Generation;
use crate::store::{RowSet, SavedRows, ShardIdentity, Snapshot, Values};
use crate::wire::{Manifest, Progress, RowFile, VERSION_LIMIT, manifest};
use crate::{Error, Initializer, Job, Shape};

const MAGIC: [u8; 8] = *b"OTRGCKPT";
/// The format that is written. Format 1 differs only in lacking some fields of the manifest.
const FORMAT: u64 = 2;

/// The checked manifest at the start of a checkpoint's own file, which describes everything that
/// follows.
pub struct CheckpointHeader {
    pub identity: ShardIdentity,
    pub progress: Progress,
    /// For each table, how many steps have updated it.
    pub table_updates: Vec<u64>,
    /// The initializers that differ from the job's, by the index of their sparse table.
    pub initializers: BTreeMap<usize, Initializer>,
    /// The opaque state that each rank pushed with the last step.
    pub states: Vec<manifest::RankState>,
    /// The shape of each set of rows, by its [number](RowSet::number).
    pub sets: Vec<SetShape>,
    /// The row files that hold the rows, oldest first. With none, the rows are in the checkpoint's
    /// own file.
    pub row_files: Vec<RowFile>,
}

/// Why a checkpoint cannot be read, and in which of its files.
#[derive(Debug)]
pub struct FileError {
    pub name: String,
    pub error: ReadError,
}

/// Why a checkpoint's file cannot be read. Only damage lets a reader fall back to another
/// checkpoint.
#[derive(Debug)]
pub enum ReadError {
    /// The bytes are not those that were written.
    Damaged(String),
    /// A later release wrote the file, in the format of this number.
    NewerFormat(u64),
    Io(io::Error),
    /// A failure that the file did not cause, such as a lack of memory.
    Other(Error),
}

impl FileError {
    /// Returns a function that attributes an error to the file `name`.
    pub fn of<E: Into<ReadError>>(name: &str) -> impl FnOnce(E) -> Self {
        move |error| Self { name: name.to_owned(), error: error.into() }
    }

    /// Returns a sentence that names the damaged file. If the failure is not damage, returns it as
    /// an error.
    pub fn into_damage(self, folder: &Path) -> Result<String, Error> {
        let path = folder.join(self.name);
        self.error.into_damage(&path).map(|how| format!("{path:?} is damaged ({how})"))
    }
}

impl CheckpointHeader {
    /// Checks that the header has the `version` of its file's name, and that it claims no more rows
    /// than its files can hold. `own_bytes` is the length of the checkpoint's own file.
    pub fn check(&self, version: u64, own_bytes: u64) -> io::Result<()> {
        if self.progress.version != version {
            return Err(damaged(format!("it holds step {}", self.progress.version)));
        }
        let row_file_bytes = self.row_files.iter().map(|file| u128::from(file.bytes)).sum::<u128>();
        if self.sets.iter().map(SetShape::bytes).sum::<u128>()
            > row_file_bytes + u128::from(own_bytes)
        {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }
}

impl ReadError {
    fn into_damage(self, path: &Path) -> Result<String, Error> {
        match self {
            Self::Damaged(how) => Ok(how),
            Self::NewerFormat(found) => Err(Error::NewerFormat { path: path.to_owned(), found }),
            Self::Io(cause) => Err(Error::disk("read", path)(cause)),
            Self::Other(error) => Err(error),
        }
    }
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        damage_in(&error).map_or(Self::Io(error), Self::Damaged)
    }
}

impl From<Error> for ReadError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl CheckpointHeader {
    /// The state of `rank`, if this shard is the one that stores it.
    pub fn state(&self, rank: u32) -> Option<&[u8]> {
        self.states.iter().find(|state| state.rank == rank).map(|state| &state.bytes[..])
    }
}

/// Writes a checkpoint's own file. It takes the snapshot by value and drops each dense chunk once
/// that is written, so that a later update need not copy the chunk.
pub fn write(snapshot: Snapshot, row_files: &[RowFile], sink: impl Write) -> io::Result<()> {
    let Snapshot { identity, progress, tables, initializers, states, rows } = snapshot;
    let set_lens = tables.iter().flat_map(|table| match table.values {
        Values::Dense(_) => [0, 0],
        Values::Sparse(lens) => lens,
    });
    let manifest = Manifest {
        job: Some(identity.job.to_wire()),
        position: Some(identity.position),
        storage_id: identity.storage_id,
        run: identity.run,
        generation: identity.generation.0,
        progress: Some(progress),
        table_updates: tables.iter().map(|table| table.updates).collect(),
        states: states
            .iter()
            .map(|(&rank, state)| manifest::RankState { rank, bytes: state.to_vec() })
            .collect(),
        set_lens: set_lens.collect(),
        row_files: row_files.to_vec(),
        initializers: initializers
            .iter()
            .map(|(&table, initializer)| manifest::TableInitializer {
                table: table as u32,
                initializer: Some(initializer.to_wire()),
            })
            .collect(),
    }
    .encode_to_vec();

    let mut blocks = BlockWriter::new(sink);
    blocks.write(&MAGIC)?;
    blocks.write_u64(FORMAT)?;
    blocks.write_u64(manifest.len() as u64)?;
    blocks.write(&manifest)?;
    for table in tables {
        if let Values::Dense(dense) = table.values {
            dense.into_chunks().try_for_each(|chunk| blocks.write(&chunk))?;
        }
    }
    if let SavedRows::Inline(groups) = rows {
        groups::write(&mut blocks, groups)?;
        groups::write_end(&mut blocks)?;
    }
    blocks.finish()?;
    Ok(())
}

/// Reads and checks the header at the start of a checkpoint's own file.
pub fn read_header(blocks: &mut BlockReader<impl Read>) -> Result<CheckpointHeader, ReadError> {
    let manifest_bytes = read_start(blocks)?;
    read_manifest(blocks, manifest_bytes)
}

/// Reads what precedes the manifest, and returns the manifest's size.
pub fn read_start(blocks: &mut BlockReader<impl Read>) -> Result<u64, ReadError> {
    if blocks.read_u64()?.to_le_bytes() != MAGIC {
        return Err(damaged("it is not a checkpoint").into());
    }
    match blocks.read_u64()? {
        1..=FORMAT => Ok(blocks.read_u64()?),
        other => Err(ReadError::NewerFormat(other)),
    }
}

/// Reads and checks the manifest, which follows [`read_start`].
pub fn read_manifest(
    blocks: &mut BlockReader<impl Read>,
    size: u64,
) -> Result<CheckpointHeader, ReadError> {
    let mut bytes = Vec::new();
    blocks.take(size).read_to_end(&mut bytes)?;
    let manifest = Manifest::decode(&bytes[..]).map_err(|error| damaged(error.to_string()))?;
    let incomplete = || damaged("its manifest is incomplete");
    let job = Job::from_wire(manifest.job.ok_or_else(incomplete)?).map_err(damaged)?;
    let position =
        manifest.position.filter(|position| position.is_valid()).ok_or_else(incomplete)?;
    let progress = manifest
        .progress
        .filter(|progress| progress.version < VERSION_LIMIT)
        .ok_or_else(incomplete)?;
    let Manifest { storage_id, run, table_updates, states, set_lens, row_files, .. } = manifest;
    if table_updates.len() != job.tables.len() || set_lens.len() != 2 * job.tables.len() {
        return Err(incomplete().into());
    }
    let read_initializer = |stored: &manifest::TableInitializer| {
        let table = stored.table as usize;
        let Shape::Sparse { .. } = job.tables.get(table)?.shape else { return None };
        Some((table, Initializer::from_wire(stored.initializer?)?))
    };
    let initializers = manifest.initializers.iter().map(read_initializer).collect::<Option<_>>();
    let initializers = initializers.ok_or_else(|| damaged("it has an impossible initializer"))?;
    let shape = |(number, len)| {
        let (table, set) = RowSet::numbered(number);
        let row_len = job.tables[table].row_len(set);
        SetShape { row_len, len: if row_len.is_some() { len } else { 0 } }
    };
    let sets = set_lens.into_iter().enumerate().map(shape).collect();
    let generation = Generation(manifest.generation);
    let identity = ShardIdentity { job, position, storage_id, run, generation };
    Ok(CheckpointHeader {
        identity,
        progress,
        table_updates,
        initializers,
        states,
        sets,
        row_files,
    })
}
