//! One shard's checkpoint file: checked from end to end once, and then read table by table.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytemuck::cast_slice_mut;

use crate::checkpoint::blocks::{BlockReader, Bookmark, damaged};
use crate::checkpoint::format::{self, CheckpointHeader, FileError, ReadError};
use crate::checkpoint::groups::ReadGroup;
use crate::checkpoint::names;
use crate::store::ShardIdentity;
use crate::{Error, Shape};

/// Dense weights are given out this many at a time.
const PIECE_LEN: usize = 1 << 18;

pub struct OpenFile {
    pub path: PathBuf,
    file: File,
}

/// Reads on from an offset of its own.
pub struct FileCursor<'a> {
    file: &'a File,
    offset: u64,
}

pub struct ShardCheckpoint {
    pub head: CheckpointHeader,
    pub file: OpenFile,
    pub folder: PathBuf,
}

/// Where things start in a checkpoint's own file.
pub struct DenseTables {
    /// For each table, each plane if it is dense.
    planes: Vec<Vec<Bookmark>>,
    pub end: Bookmark,
}

impl OpenFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { path: path.to_owned(), file: File::open(path)? })
    }

    pub fn len(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    pub fn head(&self) -> Result<CheckpointHeader, ReadError> {
        format::read_head(&mut BlockReader::new(self.at(0)))
    }

    pub fn at(&self, offset: u64) -> FileCursor<'_> {
        FileCursor { file: &self.file, offset }
    }

    pub fn resume(&self, bookmark: Bookmark) -> io::Result<BlockReader<FileCursor<'_>>> {
        BlockReader::resume(bookmark, |offset| self.at(offset))
    }
}

impl ShardCheckpoint {
    pub fn open(
        folder: &Path,
        file: OpenFile,
        identity: &ShardIdentity,
        version: u64,
    ) -> Result<Self, FileError> {
        let read = || {
            let head = file.head()?;
            if head.identity != *identity {
                return Err(damaged("it is of another shard or run").into());
            }
            head.check(version, file.len()?)?;
            Ok::<_, ReadError>(head)
        };
        let head = read().map_err(FileError::of(&names::checkpoint(version)))?;
        Ok(Self { head, file, folder: folder.to_owned() })
    }

    pub fn name(&self) -> String {
        names::checkpoint(self.head.progress.version)
    }

    /// Reads all of its own file.
    pub fn check(&self) -> Result<DenseTables, FileError> {
        let read = || {
            let (mut blocks, mut planes) = (BlockReader::new(self.file.at(0)), Vec::new());
            format::read_head(&mut blocks)?;
            for (index, table) in self.head.identity.job.tables.iter().enumerate() {
                let starts = (0..table.planes()).map(|_| {
                    let start = blocks.bookmark();
                    blocks.skip(4 * self.dense_len(index)).map(|()| start)
                });
                planes.push(starts.collect::<Result<_, _>>()?);
            }
            let (end, mut group) = (blocks.bookmark(), ReadGroup::default());
            while self.head.row_files.is_empty() && group.read(&mut blocks, &self.head.sets)? {}
            blocks.finish()?;
            Ok::<_, ReadError>(DenseTables { planes, end })
        };
        read().map_err(FileError::of(&self.name()))
    }

    /// This shard's share. A sparse table has none.
    fn dense_len(&self, table: usize) -> usize {
        match self.head.identity.job.tables[table].shape {
            Shape::Dense { len } => self.head.identity.position.dense_range(len).len(),
            Shape::Sparse { .. } => 0,
        }
    }
}

impl DenseTables {
    pub fn read<E: From<Error>>(
        &self,
        shard: &ShardCheckpoint,
        table: usize,
        plane: usize,
        visit: &mut impl FnMut(&[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let unreadable = || Error::disk("read", &shard.file.path);
        let mut blocks = shard.file.resume(self.planes[table][plane]).map_err(unreadable())?;
        let len = shard.dense_len(table);
        let mut piece = vec![0.0; len.min(PIECE_LEN)];
        for start in (0..len).step_by(PIECE_LEN) {
            piece.truncate(len - start);
            blocks.read_exact(cast_slice_mut(&mut piece)).map_err(unreadable())?;
            visit(&piece)?;
        }
        Ok(())
    }
}

impl Read for FileCursor<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(target, self.offset).inspect(|&len| self.offset += len as u64)
    }
}
