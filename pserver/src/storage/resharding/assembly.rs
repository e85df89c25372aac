//! Picks a new shard's values out of the files of the earlier shards.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice_mut;

use super::sources::{SourceError, SourceFile, Sources};
use crate::checkpoint::blocks::damaged;
use crate::checkpoint::format::CheckpointHeader;
use crate::checkpoint::groups::RowPicker;
use crate::checkpoint::names::{self, FileName};
use crate::checkpoint::row_file::{self, RowWriter};
use crate::placement::Layout;
use crate::storage::catalog::Catalog;
use crate::store::{Allocator, SetAppender, ShardIdentity, Store, Values};
use crate::wire::ShardPosition;
use crate::{Error, Shape};

/// Dense values are read this many at a time.
const PIECE_LEN: usize = 1 << 18;

/// What one earlier shard has of a new shard. It has at least a rank's state.
pub struct Overlap {
    earlier: ShardPosition,
    has_dense_values: bool,
    /// The fraction of the earlier shard's keys that belong to the new one.
    key_fraction: f64,
}

/// A new shard that is being filled.
pub struct Assembly {
    /// The shard, but for its rows.
    store: Store,
    /// The sets of rows by their numbers. The sets of a dense table are `None`.
    sets: Vec<Option<SetAppender>>,
}

impl Overlap {
    /// The earlier shards that `new` needs.
    pub fn all(new: &ShardIdentity, earlier_layout: Layout) -> Vec<Self> {
        let own_ranks =
            (new.position.index..new.job.trainers).step_by(new.position.layout().shards());
        let mut has_state = vec![false; earlier_layout.shards()];
        own_ranks.for_each(|rank| has_state[earlier_layout.shard_of_rank(rank)] = true);
        let overlap = |(shard, has_state)| {
            let earlier = earlier_layout.position(shard);
            let (mut has_dense_values, mut key_fraction) = (false, 0.0);
            for table in &new.job.tables {
                match table.shape {
                    Shape::Dense { len } => {
                        let ranges = [earlier, new.position].map(|it| it.dense_range(len));
                        has_dense_values |= !intersection(&ranges[0], &ranges[1]).is_empty();
                    }
                    Shape::Sparse { .. } => {
                        key_fraction = earlier.fraction_of_keys_in(new.position)
                    }
                }
            }
            let overlap = Self { earlier, has_dense_values, key_fraction };
            (has_state || has_dense_values || overlap.has_rows()).then_some(overlap)
        };
        has_state.into_iter().enumerate().filter_map(overlap).collect()
    }

    fn has_rows(&self) -> bool {
        self.key_fraction > 0.0
    }
}

impl Assembly {
    /// An empty shard with the progress of `header`, and with indexes for the rows that it will get.
    pub async fn new(
        identity: Arc<ShardIdentity>,
        header: &CheckpointHeader,
        overlaps: &[Overlap],
        sources: &mut Sources<'_>,
        allocator: &Allocator,
    ) -> Result<Self, SourceError> {
        let mut expected_lens = vec![0.0; header.sets.len()];
        for overlap in overlaps.iter().filter(|overlap| overlap.has_rows()) {
            let sets = sources.read_header(overlap.earlier.index).await?.sets;
            for (expected, set) in expected_lens.iter_mut().zip(sets) {
                *expected += overlap.key_fraction * f64::from(set.len);
            }
        }
        let clear = |_: &_, _, _, values: &mut [f32]| {
            values.fill(0.0);
            Ok::<_, Error>(())
        };
        let mut store = Store::build(identity, allocator, clear)?;
        store.set_progress(header.progress, &header.table_updates, &header.initializers);
        let mut sets = Vec::from_iter(expected_lens.iter().map(|_| None));
        for (number, set) in store.sets_mut() {
            let expected_len = expected_lens[number] as usize;
            sets[number] = Some(SetAppender::new(set.row_len(), expected_len, set.allocator())?);
        }
        Ok(Self { store, sets })
    }

    /// Takes what one earlier shard has of the new one. Full chunks of rows go to `writer`.
    pub async fn add(
        &mut self,
        overlap: &Overlap,
        sources: &mut Sources<'_>,
        writer: &mut RowWriter,
        catalog: &Catalog,
    ) -> Result<(), SourceError> {
        let shard = overlap.earlier.index;
        let (mut file, header) = sources.open_checkpoint(shard).await?;
        let own_file = file.origin();
        if header.identity.job != self.store.identity.job {
            return Err(sources.reject(own_file, damaged("it is of another job").into()));
        }
        self.take_states(&header)?;
        let has_inline_rows = overlap.has_rows() && header.row_files.is_empty();
        if overlap.has_dense_values || has_inline_rows {
            self.take_dense_values(overlap.earlier, &mut file, sources).await?;
        }
        if !overlap.has_rows() {
            return Ok(());
        }
        let mut picker = RowPicker::new(&header.sets);
        if has_inline_rows {
            self.take_rows(overlap, &mut picker, &mut file, sources, writer, catalog).await?;
        }
        drop(file);
        for listed in header.row_files.iter().rev() {
            let mut file = sources.open_row_file(own_file, FileName::from(listed)).await?;
            sources.read(&mut file, 0, row_file::read_start).await?;
            self.take_rows(overlap, &mut picker, &mut file, sources, writer, catalog).await?;
            sources.close(file, |blocks| row_file::read_end(blocks, listed)).await?;
        }
        picker.check_complete().map_err(|error| sources.reject(own_file, error.into()))
    }

    fn take_states(&mut self, header: &CheckpointHeader) -> Result<(), Error> {
        let position = self.store.identity.position;
        for state in &header.states {
            if position.layout().shard_of_rank(state.rank) == position.index as usize {
                self.store.states.insert(state.rank, self.store.allocator.pool.copy(&state.bytes)?);
            }
        }
        Ok(())
    }

    /// Reads all dense tables of the shard at `earlier`, and keeps the values in the new shard's ranges.
    async fn take_dense_values(
        &mut self,
        earlier: ShardPosition,
        file: &mut SourceFile,
        sources: &mut Sources<'_>,
    ) -> Result<(), SourceError> {
        let Store { identity, tables, allocator, .. } = &mut self.store;
        let mut values = Vec::<f32>::new();
        for (table, stored) in identity.job.tables.iter().zip(tables) {
            let (Shape::Dense { len }, Values::Dense(dense)) = (table.shape, &mut stored.values)
            else {
                continue;
            };
            let (theirs, own) = (earlier.dense_range(len), identity.position.dense_range(len));
            for plane in 0..table.planes() {
                for start in theirs.clone().step_by(PIECE_LEN) {
                    let piece = start..theirs.end.min(start + PIECE_LEN);
                    values.resize(piece.len(), 0.0);
                    let bytes = cast_slice_mut(&mut values);
                    sources.read(file, bytes.len(), |blocks| blocks.read_exact(bytes)).await?;
                    let kept = intersection(&piece, &own);
                    if !kept.is_empty() {
                        let values = &values[kept.start - start..kept.end - start];
                        dense.write_at(plane, kept.start - own.start, values, allocator)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Reads a file's groups of rows, and keeps the first copy of each row that is the new shard's.
    async fn take_rows(
        &mut self,
        overlap: &Overlap,
        picker: &mut RowPicker<'_>,
        file: &mut SourceFile,
        sources: &mut Sources<'_>,
        writer: &mut RowWriter,
        catalog: &Catalog,
    ) -> Result<(), SourceError> {
        let position = self.store.identity.position;
        let (layout, group_bytes) = (position.layout(), picker.max_group_bytes());
        while sources.read(file, group_bytes, |blocks| picker.next_group(blocks)).await? {
            let group = &mut picker.group;
            if overlap.key_fraction < 1.0 {
                group.keep_picked_keys(|key| layout.shard_of_key(key) == position.index as usize);
            }
            let set = self.sets[group.set].as_mut().expect("only a sparse table has groups");
            set.append(group.values(), group.picked())?;
            save_chunks(set, group.set, false, writer, catalog)?;
        }
        Ok(())
    }

    /// Gives the last rows to `writer`, and indexes all rows.
    pub fn finish(
        mut self,
        writer: &mut RowWriter,
        catalog: &Catalog,
    ) -> Result<Store, SourceError> {
        for (number, set) in self.store.sets_mut() {
            let mut appender = self.sets[number].take().expect("`new` made one for each set");
            save_chunks(&mut appender, number, true, writer, catalog)?;
            let twice = || SourceError::Exhausted("the checkpoints have a key twice".into());
            *set = appender.finish()?.ok_or_else(twice)?;
        }
        self.store.start_undo_log();
        Ok(self.store)
    }
}

fn save_chunks(
    set: &mut SetAppender,
    number: usize,
    is_complete: bool,
    writer: &mut RowWriter,
    catalog: &Catalog,
) -> Result<(), Error> {
    while let Some((rows, values)) = set.next_unsaved_chunk(is_complete) {
        let name = &names::row_file(&writer.file);
        writer.append_run(number, rows, values).map_err(catalog.write_error(name, name))?;
    }
    Ok(())
}

fn intersection(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}
