//! Loads a checkpoint's sparse rows, as fast as the disk gives them.
//!
//! Three stages work at the same time. Threads [read ahead](super::read_ahead) in the current file.
//! One thread checks and decodes the groups, and picks the rows that no newer file had. The caller's
//! thread copies those rows into their sets. Few rows are loaded on the caller's thread alone.

use std::io::{self, Read};
use std::num::NonZeroUsize;
use std::sync::mpsc;
use std::{mem, panic, thread};

use outrigger_disk::Files;
use outrigger_transport::Pool;

use super::blocks::{BlockReader, damaged};
use super::format::{FileError, ReadError};
use super::groups::{ReadGroup, RowPicker, SetShape};
use super::{names, read_ahead, row_file};
use crate::Error;
use crate::store::{SetRestorer, Store};
use crate::wire::RowFile;
use crate::workers::Workers;

/// The most threads that share the first touch of memory, and the building of an index.
const MAX_THREADS: usize = 8;
/// Groups pass between threads this many at a time, since waking a thread for each would be slow.
const BATCH_LEN: usize = 8;
/// The most batches that wait between the two threads.
const QUEUED_BATCHES: usize = 3;

/// Groups whose rows have been picked, each with the depth of its file.
type Batch = Vec<(ReadGroup, u32)>;

/// Fills a store's sets of rows from the groups in a checkpoint's files.
pub struct RowLoader<'a> {
    picker: RowPicker<'a>,
    /// The sets by their numbers. The sets of a dense table are `None`.
    sets: Vec<Option<SetRestorer>>,
    workers: Workers,
}

impl<'a> RowLoader<'a> {
    /// Allocates sets of these `shapes` for the sparse tables of `store`.
    pub fn new(store: &mut Store, shapes: &'a [SetShape]) -> Result<Self, Error> {
        let bytes: u128 = shapes.iter().map(SetShape::bytes).sum();
        let mut workers = Workers::default();
        if bytes >= store.allocator.chunk_config.threaded_load_bytes as u128 {
            let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
            let threads = NonZeroUsize::new(cores.clamp(2, MAX_THREADS));
            workers = Workers::new(threads.expect("there are at least two"), "load")?;
        }
        let mut sets: Vec<_> = shapes.iter().map(|_| None).collect();
        for (number, set) in store.sets_mut() {
            let len = shapes[number].len;
            sets[number] = Some(SetRestorer::new(set.row_len(), len, set.allocator(), &workers)?);
        }
        Ok(Self { picker: RowPicker::new(shapes), sets, workers })
    }

    /// Loads the groups in the checkpoint's own file.
    pub fn read_inline(&mut self, blocks: &mut BlockReader<impl Read>) -> Result<(), ReadError> {
        while self.picker.next_group(blocks)? {
            restore(&mut self.sets, &self.picker.group, 0)?;
        }
        Ok(())
    }

    /// Loads the `row_files` of the checkpoint whose own file is `own_name`.
    pub fn read_files(
        &mut self,
        files: &dyn Files,
        row_files: &[RowFile],
        own_name: &str,
    ) -> Result<(), FileError> {
        let Self { picker, sets, workers } = self;
        if workers.threads() == 1 {
            return pick_from_files(picker, files, row_files, |group, depth| {
                Ok(restore(sets, group, depth)?)
            });
        }
        thread::scope(|scope| {
            let (full_sender, full_batches) = mpsc::sync_channel(QUEUED_BATCHES);
            let (spare_sender, spare_batches) = mpsc::channel::<Batch>();
            let pick = move || {
                let (mut batch, mut spares) = (Batch::new(), Batch::new());
                pick_from_files(picker, files, row_files, |group, depth| {
                    spares.extend(spare_batches.try_iter().flatten());
                    let (spare, _) = spares.pop().unwrap_or_default();
                    batch.push((mem::replace(group, spare), depth));
                    // Sending fails only if the receiver has an error of its own to report.
                    if batch.len() == BATCH_LEN && full_sender.send(mem::take(&mut batch)).is_err()
                    {
                        return Err(io::Error::other("the load has failed").into());
                    }
                    Ok(())
                })?;
                let _ = full_sender.send(batch);
                Ok(())
            };
            let picking = thread::Builder::new()
                .name("check rows".into())
                .spawn_scoped(scope, pick)
                .map_err(Error::system("start a thread"))
                .map_err(FileError::of(own_name))?;
            for batch in full_batches {
                for (group, depth) in &batch {
                    restore(sets, group, *depth).map_err(FileError::of(own_name))?;
                }
                // The other thread needs no spares once it has read the last group.
                let _ = spare_sender.send(batch);
            }
            picking.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
        })
    }

    /// Checks that every row was found, indexes the keys, and gives the sets to `store`.
    pub fn finish(mut self, store: &mut Store) -> Result<(), ReadError> {
        self.picker.check_complete()?;
        for (number, set) in store.sets_mut() {
            let restorer = self.sets[number].take().expect("`new` made one for each set");
            *set =
                restorer.finish(&self.workers)?.ok_or_else(|| damaged("a key is there twice"))?;
        }
        Ok(())
    }
}

/// Copies a group's picked rows into their set. `depth` is as in [`SetRestorer::restore`].
fn restore(sets: &mut [Option<SetRestorer>], group: &ReadGroup, depth: u32) -> Result<(), Error> {
    let set =
        sets[group.set].as_mut().expect("`ReadGroup::read` refuses the rows of a dense table");
    set.restore(group.values(), group.picked(), depth)
}

/// Reads and checks the row files, newest first. Calls `take(group, depth)` for each group.
fn pick_from_files(
    picker: &mut RowPicker<'_>,
    files: &dyn Files,
    row_files: &[RowFile],
    mut take: impl FnMut(&mut ReadGroup, u32) -> Result<(), ReadError>,
) -> Result<(), FileError> {
    let pool = Pool::new();
    for (depth, file) in (1..).zip(row_files.iter().rev()) {
        let name = &names::row_file(file);
        let source = files.open(name).and_then(|opened| read_ahead::whole_file(opened, &pool));
        let read_groups = |blocks: &mut _| -> Result<(), ReadError> {
            while picker.next_group(blocks)? {
                take(&mut picker.group, depth)?;
            }
            Ok(())
        };
        let source = source.map_err(FileError::of(name))?;
        row_file::read(source, file, read_groups).map_err(FileError::of(name))?;
    }
    Ok(())
}
