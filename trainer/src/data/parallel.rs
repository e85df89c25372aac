//! Reads a text file on several threads, with the result of reading it on one.
//!
//! The threads take turns to split a chunk of rows off the file, since a quote can hide where a row
//! ends. Each thread then profiles and converts its own chunk, while the rows are in its cache. The
//! reader takes the records, the bad lines and the errors in the order of the file.

use std::collections::VecDeque;
use std::mem;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;

use super::context::ReadContext;
use super::profile::PartialProfile;
use super::record::{ReadOutcome, Record, RecordReader};
use super::text::row::{CHUNK_BYTES, RowChunk, RowSource};
use super::value::{OutputType, OwnedValue, Value};
use crate::error::{Error, Location, Result};

/// More threads would only wait for the splitting, and for the one thread that takes the records.
const MAX_THREADS: usize = 8;
/// Each chunk has about 1 KiB of statistics for every column. A wide table therefore gets longer
/// chunks, and no more threads than hold this many columns together.
const MAX_COLUMNS_OF_ALL_THREADS: usize = 16_384;
const CHUNK_BYTES_PER_COLUMN: usize = 128;
/// How many chunks for each thread may be waiting for the reader.
const QUEUED_CHUNKS_PER_THREAD: usize = 4;
/// A chunk whose records take more than this many times its length is sent in several parts. That
/// happens with long runs of empty rows, and with wide columns that the file lacks.
const MAX_PART_GROWTH: usize = 8;

/// How the rows of one text file become records. All threads share one such value.
pub(super) trait ChunkFormat: Send + Sync + 'static {
    /// Makes one thread's reader, whose chunk starts empty.
    fn reader<'a>(&'a self, context: &ReadContext<'a>) -> impl ChunkReader + 'a;

    /// How many columns of the file are profiled.
    fn profiled_columns(&self) -> usize {
        0
    }

    /// Checks the file as a whole, once all its rows have been read.
    fn check_file(&self) -> Result<()> {
        Ok(())
    }

    /// See [`RecordReader::header_below_title`].
    fn header_below_title(&self) -> Option<Location> {
        None
    }

    /// See [`RecordReader::kept_types`].
    fn kept_types(&self) -> Vec<OutputType> {
        Vec::new()
    }
}

/// Reads the records of a chunk of rows. It reports the end at the end of each chunk.
pub(super) trait ChunkReader: RecordReader {
    fn chunk(&mut self) -> &mut RowChunk;

    /// Returns the statistics of the rows that have been read since the last call.
    fn take_profile(&mut self) -> PartialProfile {
        PartialProfile::default()
    }
}

/// Gives the records of a text file in order, while other threads convert the next ones.
pub(super) struct ParallelReader<'a, F> {
    context: ReadContext<'a>,
    path: PathBuf,
    format: Arc<F>,
    /// The file, until the first read starts the threads.
    unstarted: Option<Box<dyn RowSource>>,
    /// One channel for each chunk, in the order of the file.
    chunks: Receiver<Receiver<RecordPart>>,
    /// The channel of the current chunk, if more of its parts are to come.
    parts: Option<Receiver<RecordPart>>,
    part: RecordPart,
    /// Returns used-up parts to the threads, which reuse their memory.
    spare_parts: SyncSender<RecordPart>,
    /// The line of the last record or bad line.
    line: u64,
}

/// The part of the file that no thread has taken yet.
struct UnreadRows {
    rows: Box<dyn RowSource>,
    chunks: SyncSender<Receiver<RecordPart>>,
    spare_parts: Receiver<RecordPart>,
    has_ended: bool,
}

/// What consecutive rows of one chunk were converted to.
#[derive(Default)]
struct RecordPart {
    rows: VecDeque<ConvertedRow>,
    /// The labels, numbers, keys and other lists of all the records, one record after another.
    values: Record,
    /// How much of `values` the reader has taken.
    taken: Offsets,
    profile: PartialProfile,
    end: PartEnd,
}

/// What follows the rows of a [`RecordPart`].
#[derive(Default)]
enum PartEnd {
    NextPart,
    #[default]
    NextChunk,
    EndOfFile,
    Failure(Error),
}

/// A row's line, and its record or the reason why it is a bad line.
struct ConvertedRow {
    line: u64,
    record: Result<RecordHead, String>,
}

/// The single values of a record, and where its lists end in [`RecordPart::values`].
struct RecordHead {
    target: f32,
    weight: Option<f64>,
    ends: Offsets,
}

/// An index into each list of a [`Record`] of a text file.
#[derive(Clone, Copy, Default)]
struct Offsets {
    label: usize,
    numbers: usize,
    lengths: usize,
    keys: usize,
    values: usize,
    kept: usize,
}

impl<'a, F: ChunkFormat> ParallelReader<'a, F> {
    pub fn new(
        path: &Path,
        rows: impl RowSource + 'static,
        format: F,
        context: &ReadContext<'a>,
    ) -> Self {
        Self {
            context: *context,
            path: path.to_owned(),
            format: Arc::new(format),
            unstarted: Some(Box::new(rows)),
            chunks: mpsc::sync_channel(0).1,
            parts: None,
            part: RecordPart::default(),
            spare_parts: mpsc::sync_channel(0).0,
            line: 0,
        }
    }

    /// Starts the threads. They end with the file, or once the reader has been dropped.
    fn start(&mut self, rows: Box<dyn RowSource>) -> Result<()> {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| thread::available_parallelism().map_or(1, NonZeroUsize::get));
        let ReadContext { schema, spec, purpose, drops_zero_weights, kept, .. } = self.context;
        let columns = schema.columns.len().max(self.format.profiled_columns()).max(1);
        let threads = (MAX_COLUMNS_OF_ALL_THREADS / columns).clamp(1, MAX_THREADS.min(*CORES));
        let chunk_bytes = CHUNK_BYTES.max(columns * CHUNK_BYTES_PER_COLUMN);
        let (sender, chunks) = mpsc::sync_channel(threads * QUEUED_CHUNKS_PER_THREAD);
        self.chunks = chunks;
        let spare_parts;
        (self.spare_parts, spare_parts) = mpsc::sync_channel(threads * QUEUED_CHUNKS_PER_THREAD);
        let unread = Mutex::new(UnreadRows { rows, chunks: sender, spare_parts, has_ended: false });
        let shared = Arc::new((unread, schema.clone(), spec.clone(), kept.to_vec()));
        for _ in 0..threads {
            let (shared, format) = (shared.clone(), self.format.clone());
            let work = move || {
                let (unread, schema, spec, kept) = &*shared;
                let context = ReadContext {
                    drops_zero_weights,
                    kept,
                    ..ReadContext::new(schema, purpose, spec)
                };
                let mut reader = format.reader(&context);
                while convert_next_chunk(unread, chunk_bytes, &mut reader).is_some() {}
            };
            let spawned = thread::Builder::new().name("parse".into()).spawn(work);
            spawned.map_err(|cause| Error::Threads { cause: cause.to_string() })?;
        }
        Ok(())
    }

    /// Replaces the used-up part with the next one. Returns false at the end of the file.
    fn next_part(&mut self) -> Result<bool> {
        const NO_PANIC: &str = "the threads say how the file ended";
        if let Some(rows) = self.unstarted.take() {
            self.start(rows)?;
        }
        match mem::replace(&mut self.part.end, PartEnd::EndOfFile) {
            PartEnd::NextPart => {}
            PartEnd::NextChunk => self.parts = self.chunks.recv().ok(),
            PartEnd::EndOfFile => return self.format.check_file().map(|()| false),
            PartEnd::Failure(error) => return Err(error),
        }
        let part = self.parts.as_ref().and_then(|parts| parts.recv().ok()).expect(NO_PANIC);
        // Sending fails if the threads have enough spare parts, or have ended.
        let _ = self.spare_parts.try_send(mem::replace(&mut self.part, part));
        if let Some(profile) = self.context.profile {
            profile.borrow_mut().append(mem::take(&mut self.part.profile));
        }
        Ok(true)
    }
}

impl<F: ChunkFormat> RecordReader for ParallelReader<'_, F> {
    fn read(&mut self, record: &mut Record) -> Result<ReadOutcome> {
        loop {
            if let Some(row) = self.part.rows.pop_front() {
                self.line = row.line;
                return Ok(match row.record {
                    Ok(head) => {
                        self.part.take_record(&head, record);
                        ReadOutcome::Record
                    }
                    Err(problem) => ReadOutcome::Bad(problem),
                });
            }
            if !self.next_part()? {
                return Ok(ReadOutcome::End);
            }
        }
    }

    fn location(&self) -> Location {
        Location::line(&self.path, self.line)
    }

    fn header_below_title(&self) -> Option<Location> {
        self.format.header_below_title()
    }

    fn kept_types(&self) -> Vec<OutputType> {
        self.format.kept_types()
    }
}

/// Takes the file's next chunk, and sends its records. Returns `None` if the thread should end.
fn convert_next_chunk(
    unread: &Mutex<UnreadRows>,
    chunk_bytes: usize,
    reader: &mut impl ChunkReader,
) -> Option<()> {
    let (parts, receiver) = mpsc::sync_channel(1);
    let (mut part, mut record) = (RecordPart::default(), Record::default());
    let mut end = {
        let mut unread = unread.lock().ok().filter(|unread| !unread.has_ended)?;
        // The lock keeps the channels in the order of their chunks.
        unread.chunks.send(receiver).ok()?;
        if let Ok(spare) = unread.spare_parts.try_recv() {
            (part.rows, part.values) = (spare.rows, spare.values);
            part.values.clear();
        }
        let has_more = reader.chunk().fill(&mut *unread.rows, chunk_bytes);
        unread.has_ended = !matches!(has_more, Ok(true));
        match has_more {
            Ok(true) => PartEnd::NextChunk,
            Ok(false) => PartEnd::EndOfFile,
            Err(error) => PartEnd::Failure(error),
        }
    };
    loop {
        record.clear();
        let record = match reader.read(&mut record) {
            Ok(ReadOutcome::Record) => Ok(part.add_values(&mut record)),
            Ok(ReadOutcome::Bad(problem)) => Err(problem),
            Ok(ReadOutcome::End) => break,
            Err(error) => {
                end = PartEnd::Failure(error);
                break;
            }
        };
        part.rows.push_back(ConvertedRow { line: reader.chunk().row().line, record });
        if part.bytes() > MAX_PART_GROWTH * chunk_bytes {
            part.profile = reader.take_profile();
            parts.send(RecordPart { end: PartEnd::NextPart, ..mem::take(&mut part) }).ok()?;
        }
    }
    let has_more = matches!(end, PartEnd::NextChunk);
    let profile = reader.take_profile();
    parts.send(RecordPart { profile, end, ..part }).ok().filter(|()| has_more)
}

impl RecordPart {
    /// Appends the lists of `record` to the part's values.
    #[inline]
    fn add_values(&mut self, record: &mut Record) -> RecordHead {
        let values = &mut self.values;
        values.label.push_str(&record.label);
        values.numbers.extend_from_slice(&record.numbers);
        values.lengths.extend_from_slice(&record.lengths);
        values.keys.extend_from_slice(&record.keys);
        values.values.extend_from_slice(&record.values);
        values.kept.append(&mut record.kept);
        let ends = Offsets {
            label: values.label.len(),
            numbers: values.numbers.len(),
            lengths: values.lengths.len(),
            keys: values.keys.len(),
            values: values.values.len(),
            kept: values.kept.len(),
        };
        RecordHead { target: record.target, weight: record.weight, ends }
    }

    /// Fills the empty `record` with the part's next record, which `head` describes.
    #[inline]
    fn take_record(&mut self, head: &RecordHead, record: &mut Record) {
        let (starts, ends) = (mem::replace(&mut self.taken, head.ends), head.ends);
        (record.target, record.weight) = (head.target, head.weight);
        record.label.push_str(&self.values.label[starts.label..ends.label]);
        record.numbers.extend_from_slice(&self.values.numbers[starts.numbers..ends.numbers]);
        record.lengths.extend_from_slice(&self.values.lengths[starts.lengths..ends.lengths]);
        record.keys.extend_from_slice(&self.values.keys[starts.keys..ends.keys]);
        record.values.extend_from_slice(&self.values.values[starts.values..ends.values]);
        let kept = self.values.kept[starts.kept..ends.kept].iter_mut();
        record.kept.extend(kept.map(|value| mem::replace(value, OwnedValue::Scalar(Value::Null))));
    }

    /// About how much memory the part takes, without text, which the chunk's length bounds.
    fn bytes(&self) -> usize {
        let Record { numbers, lengths, keys, values, kept, .. } = &self.values;
        self.rows.len() * size_of::<ConvertedRow>()
            + size_of_val(&numbers[..])
            + size_of_val(&lengths[..])
            + size_of_val(&keys[..])
            + size_of_val(&values[..])
            + size_of_val(&kept[..])
    }
}
