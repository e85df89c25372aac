//! One shard's checkpoint file: checked from end to end once, and then read table by table.

use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use outrigger_disk::{Files, StoredFile};

use crate::checkpoint::blocks::{BlockReader, Bookmark, damaged};
use crate::checkpoint::format::{self, CheckpointHeader, FileError, ReadError};
use crate::checkpoint::groups::ReadGroup;
use crate::checkpoint::names;
use crate::checkpoint::redundant::RedundantFolder;
use crate::store::ShardIdentity;
use crate::{Error, Shape};

/// Dense weights are given out this many at a time.
const PIECE_LEN: usize = 1 << 18;

/// A checkpoint's file that is held open. On a disk, it can still be read after a running job has
/// deleted it.
pub struct OpenFile {
    pub path: PathBuf,
    file: Arc<dyn StoredFile>,
}

/// Reads an [`OpenFile`] from an offset of its own, so that several readers can share the file.
pub struct FileCursor<'a> {
    file: &'a dyn StoredFile,
    offset: u64,
}

/// One shard's checkpoint of one version: its header, and its own file held open.
pub struct ShardCheckpoint {
    pub header: CheckpointHeader,
    pub file: OpenFile,
    pub folder: Arc<RedundantFolder>,
}

/// Where each dense table starts in a checkpoint's own file, so that a table can be read without
/// the tables before it.
pub struct DenseTables {
    /// For each table, the start of each of its planes. The planes of a sparse table are empty.
    planes: Vec<Vec<Bookmark>>,
    /// The end of the dense tables, where inline rows start.
    pub end: Bookmark,
}

impl OpenFile {
    pub fn open(folder: &dyn Files, name: &str) -> io::Result<Self> {
        Ok(Self { path: folder.path().join(name), file: folder.open(name)? })
    }

    pub fn len(&self) -> u64 {
        self.file.size()
    }

    pub fn header(&self) -> Result<CheckpointHeader, ReadError> {
        format::read_header(&mut BlockReader::new(self.at(0)))
    }

    /// A reader that starts at `offset`.
    pub fn at(&self, offset: u64) -> FileCursor<'_> {
        FileCursor { file: &*self.file, offset }
    }

    /// A block reader that starts at `bookmark`.
    pub fn resume(&self, bookmark: Bookmark) -> io::Result<BlockReader<FileCursor<'_>>> {
        BlockReader::resume(bookmark, |offset| self.at(offset))
    }
}

impl ShardCheckpoint {
    /// Reads the header of `file`, and checks that it is this shard's checkpoint of `version`.
    pub fn open(
        folder: Arc<RedundantFolder>,
        file: OpenFile,
        identity: &ShardIdentity,
        version: u64,
    ) -> Result<Self, FileError> {
        let read = || {
            let header = file.header()?;
            if header.identity != *identity {
                return Err(damaged("it is of another shard or run").into());
            }
            header.check(version, file.len())?;
            Ok::<_, ReadError>(header)
        };
        let header = read().map_err(FileError::of(&names::checkpoint(version)))?;
        Ok(Self { header, file, folder })
    }

    /// The name of the checkpoint's own file.
    pub fn name(&self) -> String {
        names::checkpoint(self.header.progress.version)
    }

    /// Reads and checks all of the checkpoint's own file, and notes where its dense tables start.
    pub fn check(&self) -> Result<DenseTables, FileError> {
        let read = || {
            let mut blocks = BlockReader::new(self.file.at(0));
            let mut planes = Vec::new();
            format::read_header(&mut blocks)?;
            for (index, table) in self.header.identity.job.tables.iter().enumerate() {
                let mut starts = Vec::new();
                for _ in 0..table.planes() {
                    starts.push(blocks.bookmark());
                    blocks.skip(4 * self.dense_len(index))?;
                }
                planes.push(starts);
            }
            let end = blocks.bookmark();
            if self.header.row_files.is_empty() {
                // Read the inline rows only to check them.
                let mut group = ReadGroup::default();
                while group.read(&mut blocks, &self.header.sets)? {}
            }
            blocks.finish()?;
            Ok::<_, ReadError>(DenseTables { planes, end })
        };
        read().map_err(FileError::of(&self.name()))
    }

    /// The number of weights in this shard's range of a dense table. It is 0 for a sparse table.
    fn dense_len(&self, table: usize) -> usize {
        match self.header.identity.job.tables[table].shape {
            Shape::Dense { len } => self.header.identity.position.dense_range(len).len(),
            Shape::Sparse { .. } => 0,
        }
    }
}

impl DenseTables {
    /// Gives `visit` one plane of this shard's range of a dense table, a piece at a time.
    pub fn read<E: From<Error>>(
        &self,
        shard: &ShardCheckpoint,
        table: usize,
        plane: usize,
        visit: &mut impl FnMut(&[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let read_error = || Error::disk("read", &shard.file.path);
        let mut blocks = shard.file.resume(self.planes[table][plane]).map_err(read_error())?;
        let len = shard.dense_len(table);
        let mut piece = vec![0.0; len.min(PIECE_LEN)];
        for start in (0..len).step_by(PIECE_LEN) {
            piece.truncate(len - start);
            blocks.read_exact(cast_slice_mut(&mut piece)).map_err(read_error())?;
            visit(&piece)?;
        }
        Ok(())
    }
}

impl Read for FileCursor<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read_at(target, self.offset)?;
        self.offset += len as u64;
        Ok(len)
    }
}
