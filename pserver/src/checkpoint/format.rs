//! A store as bytes, streamed in both directions. `docs/protocol.md` has the layout.

use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use outrigger_transport::Pool;
use prost::Message as _;

use super::blocks::{BlockReader, BlockWriter, damaged};
use crate::store::{Dense, Identity, Initializer, Snapshot, Sparse, Store, StoredTable, Values};
use crate::wire::{Manifest, Progress, manifest};
use crate::{Error, Job, Shape};

const MAGIC: [u8; 8] = *b"OTRGCKPT";
const FORMAT: u64 = 1;
/// The most rows in one group of a sparse table.
const MAX_GROUP: u64 = 1 << 16;

/// All that comes before the tables.
pub struct Head {
    pub identity: Identity,
    pub progress: Progress,
    table_updates: Vec<u64>,
    states: Vec<manifest::State>,
}

#[derive(Debug)]
pub enum ReadError {
    /// The bytes are not those that were written.
    Damaged(String),
    NewerFormat(u64),
    Io(io::Error),
    Other(Error),
}

impl ReadError {
    /// How the file is damaged, or the error if it is something else.
    pub fn into_damage(self, path: &Path) -> Result<String, Error> {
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
        match error.kind() {
            ErrorKind::InvalidData => Self::Damaged(error.to_string()),
            ErrorKind::UnexpectedEof => Self::Damaged("it is cut short".into()),
            _ => Self::Io(error),
        }
    }
}

impl From<Error> for ReadError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Takes the snapshot by value and lets go of each chunk once written, which spares a copy of it.
pub fn write(snapshot: Snapshot, sink: impl Write) -> io::Result<()> {
    let Snapshot { identity, progress, tables, states } = snapshot;
    let manifest = Manifest {
        job: Some(identity.job.to_wire()),
        place: Some(identity.place),
        origin: identity.origin,
        run: identity.run,
        progress: Some(progress),
        table_updates: tables.iter().map(|table| table.updates).collect(),
        states: states
            .iter()
            .map(|(&rank, state)| manifest::State { rank, bytes: state.to_vec() })
            .collect(),
    }
    .encode_to_vec();

    let mut blocks = BlockWriter::new(sink);
    blocks.write(&MAGIC)?;
    blocks.write_u64(FORMAT)?;
    blocks.write_u64(manifest.len() as u64)?;
    blocks.write(&manifest)?;
    for table in tables {
        match table.values {
            Values::Dense(dense) => {
                dense.into_chunks().try_for_each(|chunk| blocks.write(&chunk))?
            }
            Values::Sparse(rows) => {
                for chunk in rows.chunks {
                    blocks.write_u64((chunk.len() / rows.row_bytes) as u64)?;
                    blocks.write(&chunk)?;
                }
                blocks.write_u64(0)?;
            }
        }
    }
    blocks.finish()
}

pub fn read(source: impl Read, pool: &Pool) -> Result<Store, ReadError> {
    let mut blocks = BlockReader::new(source);
    let Head { identity, progress, table_updates, states } = read_head(&mut blocks)?;
    let Identity { job, place, .. } = &identity;
    let mut tables = Vec::new();
    for (table, updates) in job.tables.iter().zip(table_updates) {
        let values = match table.shape {
            Shape::Dense { len } => {
                let planes = table.planes();
                let fill = |_, _, values: &mut [f32]| {
                    blocks.read_exact(cast_slice_mut(values)).map_err(ReadError::from)
                };
                Values::Dense(Dense::build(place.dense_range(len).len(), planes, pool, fill)?)
            }
            Shape::Sparse { width, .. } => {
                let mut sparse = Sparse::new(
                    width as usize,
                    Initializer::new(job.seed, table),
                    &table.optimizer,
                    pool,
                );
                read_rows(&mut blocks, &mut sparse)?;
                Values::Sparse(sparse)
            }
        };
        tables.push(StoredTable { updates, values });
    }
    blocks.finish()?;

    let state = |state: manifest::State| Ok((state.rank, pool.copy(&state.bytes)?));
    let states = states.into_iter().map(state).collect::<Result<_, Error>>()?;
    Ok(Store { identity: Arc::new(identity), progress, tables, states })
}

pub fn read_head(blocks: &mut BlockReader<impl Read>) -> Result<Head, ReadError> {
    let manifest = read_manifest(blocks)?;
    let incomplete = || damaged("its manifest is incomplete");
    let job = Job::from_wire(manifest.job.ok_or_else(incomplete)?).map_err(damaged)?;
    let place = manifest.place.filter(|place| place.is_valid()).ok_or_else(incomplete)?;
    let progress = manifest
        .progress
        .filter(|progress| progress.version < u64::MAX / 2)
        .ok_or_else(incomplete)?;
    if manifest.table_updates.len() != job.tables.len() {
        return Err(incomplete().into());
    }
    let Manifest { origin, run, table_updates, states, .. } = manifest;
    Ok(Head { identity: Identity { job, place, origin, run }, progress, table_updates, states })
}

fn read_manifest(blocks: &mut BlockReader<impl Read>) -> Result<Manifest, ReadError> {
    if blocks.read_u64()?.to_le_bytes() != MAGIC {
        return Err(damaged("it is not a checkpoint").into());
    }
    match blocks.read_u64()? {
        FORMAT => {}
        other => return Err(ReadError::NewerFormat(other)),
    }
    let len = blocks.read_u64()?;
    let mut bytes = Vec::new();
    blocks.take(len).read_to_end(&mut bytes)?;
    Ok(Manifest::decode(bytes.as_slice()).map_err(|error| damaged(error.to_string()))?)
}

fn read_rows(blocks: &mut BlockReader<impl Read>, table: &mut Sparse) -> Result<(), ReadError> {
    while let Some(count) = read_group_len(blocks)? {
        table.restore(count, |rows| {
            blocks.read_exact(cast_slice_mut(rows)).map_err(ReadError::from)
        })?;
    }
    if table.build_index()? { Ok(()) } else { Err(damaged("a key is there twice").into()) }
}

/// The rows in a sparse table's next group, or `None` at its end.
pub fn read_group_len(blocks: &mut BlockReader<impl Read>) -> io::Result<Option<usize>> {
    match blocks.read_u64()? {
        0 => Ok(None),
        count @ ..=MAX_GROUP => Ok(Some(count as usize)),
        _ => Err(damaged("a group of rows has an impossible length")),
    }
}
