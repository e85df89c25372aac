//! Makes a store from one checkpoint, and checks every byte of every file that it needs.

use std::io::{self, Read};
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use outrigger_disk::Files;

use super::blocks::{BlockReader, damaged};
use super::file_reader::FileReader;
use super::format::{self, CheckpointHeader, FileError, ReadError};
use super::groups::{FirstCopyFilter, ReadGroup, SetShape};
use super::{names, row_file};
use crate::Error;
use crate::store::{Allocator, KeyedRows, Store, Values};
use crate::wire::RowFile;

/// Fills a store's sets of rows from the groups in a checkpoint's files.
struct SetLoader<'a> {
    shapes: &'a [SetShape],
    /// Each set with its filter, by the set's number. The sets of a dense table are `None`.
    sets: Vec<Option<(&'a mut KeyedRows, FirstCopyFilter)>>,
    group: ReadGroup,
}

/// Loads the checkpoint of `version`. Also returns its row files, which the store's next checkpoint
/// builds on.
pub fn load(
    files: &dyn Files,
    version: u64,
    allocator: &Allocator,
) -> Result<(Store, Vec<RowFile>), FileError> {
    let name = &names::checkpoint(version);
    let own_file = FileReader::open(files, name).map_err(FileError::of(name))?;
    let own_bytes = own_file.size();
    let mut blocks = BlockReader::new(own_file);
    let header = format::read_header(&mut blocks).map_err(FileError::of(name))?;
    header.check(version, own_bytes).map_err(FileError::of(name))?;
    for file in &header.row_files {
        let name = &names::row_file(file);
        let size = files.open(name).map(|opened| opened.size());
        row_file::check_len(size, file).map_err(FileError::of(name))?;
    }
    let (shapes, row_files) = (header.sets.clone(), header.row_files.clone());
    let mut store = read_dense(&mut blocks, header, allocator).map_err(FileError::of(name))?;

    let mut loader = SetLoader::new(&mut store, &shapes).map_err(FileError::of(name))?;
    if row_files.is_empty() {
        loader.read(&mut blocks, 0).map_err(FileError::of(name))?;
    }
    blocks.finish().map_err(FileError::of(name))?;
    for (depth, file) in (1..).zip(row_files.iter().rev()) {
        let name = &names::row_file(file);
        let read = |source| row_file::read(source, file, |blocks| loader.read(blocks, depth));
        FileReader::open(files, name).and_then(read).map_err(FileError::of(name))?;
    }
    loader.finish().map_err(FileError::of(name))?;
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
    let own_file = FileReader::open(files, &names::checkpoint(version))?;
    let own_bytes = own_file.size();
    let mut blocks = BlockReader::new(own_file);
    let header = format::read_header(&mut blocks)?;
    header.check(version, own_bytes)?;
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
    store.progress = header.progress;
    for (table, updates) in store.tables.iter_mut().zip(header.table_updates) {
        table.updates = updates;
    }
    for (table, initializer) in header.initializers {
        if let Values::Sparse(sparse) = &mut store.tables[table].values {
            sparse.initializer = initializer;
        }
    }
    for state in header.states {
        store.states.insert(state.rank, allocator.pool.copy(&state.bytes).map_err(Error::from)?);
    }
    Ok(store)
}

impl<'a> SetLoader<'a> {
    fn new(store: &'a mut Store, shapes: &'a [SetShape]) -> Result<Self, Error> {
        let mut sets: Vec<_> = shapes.iter().map(|_| None).collect();
        for (number, set) in store.sets_mut() {
            set.reserve(shapes[number].len)?;
            sets[number] = Some((set, FirstCopyFilter::new(&shapes[number])));
        }
        Ok(Self { shapes, sets, group: ReadGroup::default() })
    }

    /// Reads one file's groups. `depth` is as in [`KeyedRows::restore`].
    fn read(&mut self, blocks: &mut BlockReader<impl Read>, depth: u32) -> io::Result<()> {
        while self.group.read(blocks, self.shapes)? {
            let set = self.sets[self.group.set].as_mut();
            let (set, filter) = set.expect("`ReadGroup::read` refuses the rows of a dense table");
            self.group.new_rows(filter).for_each(|(row, values)| set.restore(row, values, depth));
        }
        Ok(())
    }

    /// Checks that every row was found, and indexes the keys.
    fn finish(self) -> Result<(), ReadError> {
        for (set, filter) in self.sets.into_iter().flatten() {
            filter.check_complete()?;
            if !set.build_index()? {
                return Err(damaged("a key is there twice").into());
            }
        }
        Ok(())
    }
}
