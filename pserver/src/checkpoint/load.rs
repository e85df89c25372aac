//! Makes a store from one checkpoint, and checks every byte of every file that it needs.

use std::io::Read;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use outrigger_disk::Files;
use outrigger_transport::Pool;

use super::blocks::{BlockReader, damaged};
use super::format::{self, CheckpointHeader, FileError, ReadError};
use super::groups::ReadGroup;
use super::row_loader::RowLoader;
use super::{names, read_ahead, row_file};
use crate::Error;
use crate::store::{Allocator, Store};
use crate::wire::RowFile;

/// Loads the checkpoint of `version`. Also returns its row files, which the store's next checkpoint
/// builds on.
pub fn load(
    files: &dyn Files,
    version: u64,
    allocator: &Allocator,
) -> Result<(Store, Vec<RowFile>), FileError> {
    let name = &names::checkpoint(version);
    let (mut blocks, header) = open_own_file(files, version).map_err(FileError::of(name))?;
    for file in &header.row_files {
        let name = &names::row_file(file);
        let size = files.open(name).map(|opened| opened.size());
        row_file::check_len(size, file).map_err(FileError::of(name))?;
    }
    let (shapes, row_files) = (header.sets.clone(), header.row_files.clone());
    let mut store = read_dense(&mut blocks, header, allocator).map_err(FileError::of(name))?;

    let mut loader = RowLoader::new(&mut store, &shapes).map_err(FileError::of(name))?;
    if row_files.is_empty() {
        loader.read_inline(&mut blocks).map_err(FileError::of(name))?;
    }
    blocks.finish().map_err(FileError::of(name))?;
    loader.read_files(files, &row_files, name)?;
    loader.finish(&mut store).map_err(FileError::of(name))?;
    store.start_undo_log();
    Ok((store, row_files))
}

/// Returns `store` to the checkpoint of `version`, to which its undo log must lead. This reads
/// only the checkpoint's own file, and returns what [`load`] would. `recent_row_files` are the row
/// files of the last two checkpoints that the store wrote or came from.
///
/// After any failure the store is gone, and the caller falls back to [`load`].
pub fn revert(
    files: &dyn Files,
    version: u64,
    store: Store,
    recent_row_files: [&[RowFile]; 2],
) -> Result<(Store, Vec<RowFile>), ReadError> {
    let (mut blocks, header) = open_own_file(files, version)?;
    let row_files = header.row_files.clone();
    // Other row files may number the rows differently, even if they are of the same version.
    if header.identity != *store.identity || !recent_row_files.contains(&&row_files[..]) {
        return Err(damaged("it is not the checkpoint that the shard wrote or loaded").into());
    }
    let (allocator, shapes) = (store.allocator.clone(), header.sets.clone());
    // This frees the dense tables before their old values are read, so memory never holds both.
    let undone_sets = store.into_undone_sets(version)?;
    let mut store = read_dense(&mut blocks, header, &allocator)?;
    if row_files.is_empty() {
        let mut group = ReadGroup::default();
        while group.read(&mut blocks, &shapes)? {}
    }
    blocks.finish()?;
    for ((_, set), undone) in store.sets_mut().zip(undone_sets) {
        *set = undone;
    }
    store.start_undo_log();
    Ok((store, row_files))
}

/// Opens the own file of the checkpoint of `version`, and reads its header.
fn open_own_file(
    files: &dyn Files,
    version: u64,
) -> Result<(BlockReader<impl Read + use<>>, CheckpointHeader), ReadError> {
    let file = files.open(&names::checkpoint(version))?;
    let bytes = file.size();
    let mut blocks = BlockReader::new(read_ahead::whole_file(file, &Pool::new())?);
    let header = format::read_header(&mut blocks)?;
    header.check(version, bytes)?;
    Ok((blocks, header))
}

/// Builds a store with the checkpoint's progress and dense tables, and no rows yet.
fn read_dense(
    blocks: &mut impl Read,
    header: CheckpointHeader,
    allocator: &Allocator,
) -> Result<Store, ReadError> {
    let fill = |_: &_, _, _, values: &mut [f32]| {
        blocks.read_exact(cast_slice_mut(values)).map_err(ReadError::from)
    };
    let mut store = Store::build(Arc::new(header.identity), allocator, fill)?;
    store.set_progress(header.progress, &header.table_updates, &header.initializers);
    for state in header.states {
        store.states.insert(state.rank, allocator.pool.copy(&state.bytes).map_err(Error::from)?);
    }
    Ok(store)
}
