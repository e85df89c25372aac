//! Keeps the model file of a job's best pass on the shards, as the rows of one more sparse table.
//!
//! The file is then in every checkpoint, with all that protects those: the second copy, parity and the
//! object store. It also moves with the job to other shards. Row `n` holds the file's bytes from
//! `n * ROW_BYTES` on. Rows past the file's end are left over from a longer file, and are ignored.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytemuck::{cast_slice, cast_slice_mut};
use outrigger_cluster::BEST_MODEL_TABLE;
use outrigger_pserver::{Checkpoint, Client, Content, Init, Job, Optimizer, Shape, Table, Write};

use super::output::OutputFile;
use super::sources::{CheckpointSource, KeyOrder, LiveSource, WRONG_ROWS, WeightSource};
use super::{SavedModel, save_with, verify, write_live};
use crate::best_pass::BestPass;
use crate::error::{Error, Result};
use crate::folder::{self, Folder};
use crate::model::{Description, Graph};
use crate::steps::RankState;

const ROW_LEN: usize = 1024;
const ROW_BYTES: usize = ROW_LEN * size_of::<f32>();
/// One step carries this much of the file. Checkpoints count those steps, so this must never change.
const PART_BYTES: usize = 1024 * ROW_BYTES;

/// The table, which follows those of the model's parameters. No gradient ever reaches it.
pub(crate) fn table() -> Table {
    let shape = Shape::Sparse { width: ROW_LEN as u32, rows: None };
    Table::new(BEST_MODEL_TABLE, shape, Init::Constant(0.0), Optimizer::Sgd { rate: 0.0 })
}

/// Whether the job has the table, as every job with `keep_best` does.
pub(super) fn is_in(job: &Job) -> bool {
    job.tables.last() == Some(&table())
}

/// The best pass that a checkpoint of `job` knows of. `state` is rank 0's state in that checkpoint.
pub(super) fn best_pass(job: &Job, state: &[u8]) -> Result<Option<BestPass>> {
    if is_in(job) { Ok(RankState::decode(state)?.best) } else { Ok(None) }
}

/// As [`best_pass`], but only if the checkpoint's `updates` go beyond that pass.
pub(super) fn earlier_best_pass(job: &Job, state: &[u8], updates: u64) -> Result<Option<BestPass>> {
    Ok(best_pass(job, state)?.filter(|best| best.is_before(updates)))
}

/// A model file on its way to the shards, one part in each step.
pub(crate) struct OutgoingModel {
    /// The file has no name, so nothing can delete it, and a kill leaves nothing behind.
    file: File,
    len: u64,
    /// The folder that the file lies in, for messages.
    folder: PathBuf,
    table: usize,
    /// The CRC-32 of each part, taken before the whole file was verified.
    checksums: Vec<u32>,
}

impl OutgoingModel {
    /// Saves the job's present weights. The same weights always give the same parts.
    pub fn save(
        client: &mut Client,
        graph: &Graph,
        description: &Description,
        folder: &Folder,
    ) -> Result<Self> {
        folder::write_until_intact(|| {
            let (draft, path) = (folder.draft()?, folder.path());
            let output = OutputFile::new(draft.as_file(), path);
            let len = write_live(client, graph, description, &output)?;
            let checksum = |part| {
                let rows = read_part(draft.as_file(), len, part)?;
                Ok(crc32fast::hash(cast_slice(&rows)))
            };
            let checksums = (0..len.div_ceil(PART_BYTES as u64)).map(checksum);
            let checksums = checksums.collect::<io::Result<_>>().map_err(Error::storage(path))?;
            verify(&draft).map_err(Error::storage(path))?;
            let table = graph.parameters.len();
            Ok(Self { file: draft.into_file(), len, folder: path.to_owned(), table, checksums })
        })
    }

    pub fn file_bytes(&self) -> u64 {
        self.len
    }

    pub fn part_count(&self) -> u64 {
        self.checksums.len() as u64
    }

    /// The write that stores one part of the file in the table.
    pub fn part(&self, part: u64, client: &Client) -> Result<Write> {
        let &checksum = self.checksums.get(part as usize).ok_or(WRONG_ROWS)?;
        let rows = read_part(&self.file, self.len, part).map_err(Error::storage(&self.folder))?;
        if crc32fast::hash(cast_slice(&rows)) != checksum {
            let problem = "a model that was saved there does not read back intact";
            let cause = io::Error::new(io::ErrorKind::InvalidData, problem);
            return Err(Error::storage(&self.folder)(cause));
        }
        let first_key = part * (PART_BYTES / ROW_BYTES) as u64;
        let keys = Vec::from_iter((first_key..).take(rows.len() / ROW_LEN));
        let values = client.arrange(self.table, Some(&keys), &rows)?;
        Ok(Write::Values { values, content: Content::Weights, updates: None })
    }
}

/// Reads one part of a file of `len` bytes. Zeros fill up the last row.
fn read_part(file: &File, len: u64, part: u64) -> io::Result<Vec<f32>> {
    let offset = part * PART_BYTES as u64;
    let bytes = (len - offset).min(PART_BYTES as u64) as usize;
    let mut rows = vec![0.0f32; bytes.div_ceil(ROW_BYTES) * ROW_LEN];
    file.read_exact_at(&mut cast_slice_mut(&mut rows)[..bytes], offset)?;
    Ok(rows)
}

/// Fetches the file of `file_bytes` bytes from a running job, and saves it as `path`.
pub(crate) fn save(
    client: &mut Client,
    graph: &Graph,
    file_bytes: u64,
    folder: &Folder,
    path: &Path,
) -> Result<()> {
    let mut source = LiveSource(client);
    save_with(folder, path, |output| copy(&mut source, graph, file_bytes, output))
}

/// Opens the file of `file_bytes` bytes in a checkpoint, by way of a temporary copy beside `output`.
pub(super) fn open(
    checkpoint: &Checkpoint,
    graph: &Graph,
    file_bytes: u64,
    output: OutputFile<'_>,
) -> Result<SavedModel> {
    let draft = folder::draft_beside(output.path)?;
    let mut source = CheckpointSource { checkpoint, order: KeyOrder::Unsigned, output };
    copy(&mut source, graph, file_bytes, &OutputFile { file: draft.as_file(), ..output })?;
    SavedModel::open(draft.path())
}

/// Writes the table's first `file_bytes` bytes to `output`. The file's own checksum covers them.
fn copy(
    source: &mut dyn WeightSource,
    graph: &Graph,
    file_bytes: u64,
    output: &OutputFile<'_>,
) -> Result<()> {
    let mut end = 0;
    source.rows(graph.parameters.len(), ROW_LEN, &mut |_, rows| {
        end = output.write_at(rows, end)?;
        Ok(())
    })?;
    if end < file_bytes {
        return Err(WRONG_ROWS);
    }
    output.file.set_len(file_bytes).map_err(|cause| output.failure(cause))
}
