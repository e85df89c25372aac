//! Makes a store from one checkpoint, and checks every byte of every file that it needs.

use std::io::{self, Read};
use std::sync::Arc;

use bytemuck::cast_slice_mut;

use super::blocks::{BlockReader, damaged};
use super::files::Files;
use super::format::{self, Flaw, Head, ReadError};
use super::groups::{ReadGroup, SetShape, Sieve};
use super::{names, row_file};
use crate::Error;
use crate::store::{Keyed, Space, Store};
use crate::wire::RowFile;

/// The sets of a store that are being filled, by their numbers.
struct Filling<'a> {
    shapes: &'a [SetShape],
    sets: Vec<Option<(&'a mut Keyed, Sieve)>>,
    group: ReadGroup,
}

/// Gives the row files too, which the store's next checkpoint builds on.
pub fn load(files: &dyn Files, version: u64, space: &Space) -> Result<(Store, Vec<RowFile>), Flaw> {
    let name = &names::checkpoint(version);
    let mut blocks = BlockReader::new(files.open(name).map_err(Flaw::of(name))?);
    let head = format::read_head(&mut blocks).map_err(Flaw::of(name))?;
    let own_bytes = files.len(name).map_err(Flaw::of(name))?;
    head.check(version, own_bytes).map_err(Flaw::of(name))?;
    for file in &head.row_files {
        let name = &names::row_file(file);
        row_file::check_len(files.len(name), file).map_err(Flaw::of(name))?;
    }
    let (shapes, row_files) = (head.sets.clone(), head.row_files.clone());
    let mut store = read_dense(&mut blocks, head, space).map_err(Flaw::of(name))?;

    let mut filling = Filling::new(&mut store, &shapes).map_err(Flaw::of(name))?;
    if row_files.is_empty() {
        filling.read(&mut blocks, 0).map_err(Flaw::of(name))?;
    }
    blocks.finish().map_err(Flaw::of(name))?;
    for (depth, file) in (1..).zip(row_files.iter().rev()) {
        let name = &names::row_file(file);
        let read = |source| row_file::read(source, file, |blocks| filling.read(blocks, depth));
        files.open(name).and_then(read).map_err(Flaw::of(name))?;
    }
    filling.finish().map_err(Flaw::of(name))?;
    Ok((store, row_files))
}

fn read_dense(blocks: &mut impl Read, head: Head, space: &Space) -> Result<Store, ReadError> {
    let fill = |_: &_, _, _, values: &mut [f32]| {
        blocks.read_exact(cast_slice_mut(values)).map_err(ReadError::from)
    };
    let mut store = Store::build(Arc::new(head.identity), space, fill)?;
    store.progress = head.progress;
    for (table, updates) in store.tables.iter_mut().zip(head.table_updates) {
        table.updates = updates;
    }
    for state in head.states {
        store.states.insert(state.rank, space.pool.copy(&state.bytes).map_err(Error::from)?);
    }
    Ok(store)
}

impl<'a> Filling<'a> {
    fn new(store: &'a mut Store, shapes: &'a [SetShape]) -> Result<Self, Error> {
        let mut sets: Vec<_> = shapes.iter().map(|_| None).collect();
        for (number, set) in store.sets_mut() {
            set.reserve(shapes[number].len)?;
            sets[number] = Some((set, Sieve::new(&shapes[number])));
        }
        Ok(Self { shapes, sets, group: ReadGroup::default() })
    }

    fn read(&mut self, blocks: &mut BlockReader<impl Read>, depth: u32) -> io::Result<()> {
        while self.group.read(blocks, self.shapes)? {
            if let Some((set, sieve)) = &mut self.sets[self.group.set] {
                self.group
                    .new_rows(sieve)
                    .for_each(|(row, values)| set.restore(row, values, depth));
            }
        }
        Ok(())
    }

    fn finish(self) -> Result<(), ReadError> {
        for (set, sieve) in self.sets.into_iter().flatten() {
            sieve.check_complete()?;
            if !set.build_index()? {
                return Err(damaged("a key is there twice").into());
            }
        }
        Ok(())
    }
}
