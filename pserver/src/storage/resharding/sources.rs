//! Reads the files of an earlier generation, wherever they are intact: on a disk that this shard can
//! read, through another shard, or in the object store.
//!
//! The code that decodes files cannot wait for the network. So a remote file's chunks are queued, and
//! each call says how many bytes it may take from the queue.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::mem;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use outrigger_disk::Files;
use outrigger_transport::Buf;

use super::{RemoteFolder, ReshardTask};
use crate::Error;
use crate::checkpoint::blocks::{BLOCK_LEN, BlockReader, damaged};
use crate::checkpoint::format::{self, CheckpointHeader, FileError, ReadError};
use crate::checkpoint::names::FileName;
use crate::checkpoint::read_ahead;
use crate::checkpoint::redundant::RedundantFolder;
use crate::storage::CheckpointFolder;
use crate::storage::holder_link::{HolderClient, TaskError};
use crate::wire::{CopyRequest, copy_reply, copy_request};

/// Why reading did not go on.
pub enum SourceError {
    /// A file was damaged, and the next attempt will take it from another source.
    TryAnother,
    /// No source is left for some file. This says what was wrong with the first.
    Exhausted(String),
    Task(TaskError),
}

/// The folders of every earlier shard, and what has been found damaged in them.
pub struct Sources<'a> {
    task: &'a ReshardTask,
    /// The folders of each earlier shard, in the order in which they are tried.
    folders: BTreeMap<u32, Vec<SourceFolder>>,
    /// How many ways to read each file have failed. The first ways are the shard's folders, and the
    /// later ones the parity in those folders.
    failures: BTreeMap<FileOrigin, usize>,
    /// A sentence on the first damage in each earlier shard.
    damages: BTreeMap<u32, String>,
    client: HolderClient,
    chunk_bytes: usize,
    /// Whether a request for a chunk has been sent, and its reply not taken.
    is_reply_due: bool,
}

#[derive(Clone)]
enum SourceFolder {
    Local(Arc<RedundantFolder>),
    Remote(RemoteFolder),
}

/// One file of one earlier shard.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileOrigin {
    shard: u32,
    name: FileName,
}

/// A file that is being read. Only one may be open at a time.
pub struct SourceFile {
    origin: FileOrigin,
    size: u64,
    blocks: BlockReader<SourceBytes>,
}

/// The raw bytes of a [`SourceFile`].
pub enum SourceBytes {
    Local(Box<dyn Read>),
    Remote(RemoteFile),
}

/// A file that another shard sends. Reading gives only what has arrived.
pub struct RemoteFile {
    folder: RemoteFolder,
    /// The request for the next chunk.
    request: copy_request::Read,
    size: u64,
    chunks: VecDeque<Buf>,
    /// The total size of `chunks`.
    queued_bytes: usize,
}

impl From<Error> for SourceError {
    fn from(error: Error) -> Self {
        Self::Task(error.into())
    }
}

impl From<TaskError> for SourceError {
    fn from(error: TaskError) -> Self {
        Self::Task(error)
    }
}

impl SourceFile {
    pub fn origin(&self) -> FileOrigin {
        self.origin
    }
}

impl Read for SourceBytes {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Local(file) => file.read(target),
            Self::Remote(file) => {
                let Some(chunk) = file.chunks.pop_front() else { return Ok(0) };
                let len = (&chunk[..]).read(target)?;
                file.queued_bytes -= len;
                if len < chunk.len() {
                    file.chunks.push_front(chunk.slice(len..chunk.len()));
                }
                Ok(len)
            }
        }
    }
}

impl SourceFolder {
    fn path(&self) -> PathBuf {
        match self {
            Self::Local(folder) => folder.path().to_owned(),
            Self::Remote(folder) => {
                Path::new(&format!("{}:{}", folder.address, folder.name)).into()
            }
        }
    }
}

impl<'a> Sources<'a> {
    pub fn new(task: &'a ReshardTask, own: &CheckpointFolder) -> Self {
        let mut folders = BTreeMap::<_, Vec<_>>::new();
        for found in own.visible.all_checkpoints() {
            let identity = &found.identity;
            if (identity.run, identity.generation) == (task.run, task.earlier_generation)
                && found.versions.contains(&task.version)
            {
                let shard = identity.position.index;
                folders.entry(shard).or_default().push(SourceFolder::Local(found.folder));
            }
        }
        for remote in &task.remote_folders {
            let folder = SourceFolder::Remote(remote.clone());
            folders.entry(remote.earlier_shard).or_default().push(folder);
        }
        if let Some(link) = &own.object_store {
            for &shard in &task.shards_in_store {
                let folder = RedundantFolder::new(link.store.files(task.earlier_generation, shard));
                folders.entry(shard).or_default().push(SourceFolder::Local(Arc::new(folder)));
            }
        }
        Self {
            task,
            folders,
            failures: BTreeMap::new(),
            damages: BTreeMap::new(),
            client: own.holder_client.clone(),
            chunk_bytes: own.config.chunk_bytes,
            is_reply_due: false,
        }
    }

    pub async fn read_header(&mut self, shard: u32) -> Result<CheckpointHeader, SourceError> {
        self.open_checkpoint(shard).await.map(|(_, header)| header)
    }

    /// Opens an earlier shard's checkpoint, and reads as far as the end of its header.
    pub async fn open_checkpoint(
        &mut self,
        shard: u32,
    ) -> Result<(SourceFile, CheckpointHeader), SourceError> {
        let task = self.task;
        let origin = FileOrigin { shard, name: FileName::Checkpoint(task.version) };
        let Some(mut file) = self.open(origin).await? else {
            let missing = || format!("found no checkpoint of the earlier shard {shard}");
            return Err(SourceError::Exhausted(
                self.damages.remove(&shard).unwrap_or_else(missing),
            ));
        };
        let (manifest_bytes, size) =
            (self.read(&mut file, 0, format::read_start).await?, file.size);
        let read_manifest = |blocks: &mut _| {
            let header = format::read_manifest(blocks, manifest_bytes)?;
            let identity = &header.identity;
            if (identity.run, identity.generation) != (task.run, task.earlier_generation)
                || identity.position != task.earlier_layout.position(shard as usize)
            {
                return Err(damaged("it is of another shard or run").into());
            }
            header.check(task.version, size)?;
            Ok::<_, ReadError>(header)
        };
        let header = self.read(&mut file, manifest_bytes.min(size) as usize, read_manifest).await?;
        Ok((file, header))
    }

    /// Opens a row file that the checkpoint `own_file` lists.
    pub async fn open_row_file(
        &mut self,
        own_file: FileOrigin,
        name: FileName,
    ) -> Result<SourceFile, SourceError> {
        let file = self.open(FileOrigin { name, ..own_file }).await?;
        // A version may have been written twice, so another copy of it may list other row files.
        file.ok_or_else(|| {
            *self.failures.entry(own_file).or_default() += 1;
            SourceError::TryAnother
        })
    }

    /// Calls `read`, which may take up to `bytes` of the file's content, and a little more.
    pub async fn read<T, E: Into<ReadError>>(
        &mut self,
        file: &mut SourceFile,
        bytes: usize,
        read: impl FnOnce(&mut BlockReader<SourceBytes>) -> Result<T, E>,
    ) -> Result<T, SourceError> {
        if let SourceBytes::Remote(remote) = file.blocks.source_mut() {
            // The blocks' lengths and checksums take room too, and the last block is read whole.
            let wanted = bytes.saturating_add(bytes / 256 + 2 * BLOCK_LEN);
            while remote.queued_bytes < wanted && remote.request.offset < remote.size {
                if !self.receive_chunk(remote).await? {
                    return Err(
                        self.reject(file.origin, io::Error::from(ErrorKind::NotFound).into())
                    );
                }
            }
        }
        read(&mut file.blocks).map_err(|error| self.reject(file.origin, error.into()))
    }

    /// Calls `check` on what is left of a file, which should be no more than its end.
    pub async fn close(
        &mut self,
        mut file: SourceFile,
        check: impl FnOnce(BlockReader<SourceBytes>) -> io::Result<()>,
    ) -> Result<(), SourceError> {
        self.read(&mut file, 0, |_| io::Result::Ok(())).await?;
        check(file.blocks).map_err(|error| self.reject(file.origin, error.into()))
    }

    /// Records that the present way to read a file has failed. If `error` is not damage, returns it.
    pub fn reject(&mut self, origin: FileOrigin, error: ReadError) -> SourceError {
        let (folder, _) = self.present_way(origin).expect("the file was read in some way");
        match FileError::of(&origin.name.to_string())(error).into_damage(&folder.path()) {
            Ok(damage) => {
                self.damages.entry(origin.shard).or_insert_with(|| {
                    tracing::warn!("{damage}; looking for another copy");
                    damage
                });
                *self.failures.entry(origin).or_default() += 1;
                SourceError::TryAnother
            }
            Err(error) => error.into(),
        }
    }

    /// Takes the reply that is still due, if any, so that no later request takes it for its own.
    pub async fn finish(&mut self) -> Result<(), TaskError> {
        if mem::take(&mut self.is_reply_due) {
            self.client.receive().await?;
        }
        Ok(())
    }

    /// The folder from which to read a file next, and whether to rebuild the file from parity there.
    fn present_way(&self, origin: FileOrigin) -> Option<(SourceFolder, bool)> {
        let folders = self.folders.get(&origin.shard)?;
        let mut ways =
            [false, true].into_iter().flat_map(|it| folders.iter().zip(std::iter::repeat(it)));
        let (folder, from_parity) = ways.nth(self.failures.get(&origin).copied().unwrap_or(0))?;
        Some((folder.clone(), from_parity))
    }

    /// `None` if no way to read the file is left.
    async fn open(&mut self, origin: FileOrigin) -> Result<Option<SourceFile>, SourceError> {
        let name = origin.name.to_string();
        while let Some((folder, from_parity)) = self.present_way(origin) {
            self.finish().await?;
            let opened = match folder {
                SourceFolder::Local(folder) => self.open_local(&folder, &name, from_parity),
                SourceFolder::Remote(folder) => {
                    self.open_remote(folder, &name, from_parity).await?
                }
            };
            match opened.map_err(|error| self.reject(origin, error)) {
                Ok((bytes, size)) => {
                    return Ok(Some(SourceFile { origin, size, blocks: BlockReader::new(bytes) }));
                }
                Err(SourceError::TryAnother) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    fn open_local(
        &self,
        folder: &RedundantFolder,
        name: &str,
        from_parity: bool,
    ) -> Result<(SourceBytes, u64), ReadError> {
        let file = if from_parity {
            let rebuilt = folder.open_rebuilt(name).map_err(|error| error.error)?;
            rebuilt.ok_or(io::Error::from(ErrorKind::NotFound))?
        } else {
            folder.open(name)?
        };
        let size = file.size();
        Ok((SourceBytes::Local(read_ahead::whole_file(file, &self.client.pool)?), size))
    }

    async fn open_remote(
        &mut self,
        folder: RemoteFolder,
        name: &str,
        from_parity: bool,
    ) -> Result<Result<(SourceBytes, u64), ReadError>, TaskError> {
        self.client.connect(&folder.address).await?;
        let request = copy_request::Read {
            name: name.into(),
            offset: 0,
            limit: self.chunk_bytes as u32,
            folder: folder.name.clone(),
            from_parity,
        };
        let mut file =
            RemoteFile { folder, request, size: 0, chunks: VecDeque::new(), queued_bytes: 0 };
        if !self.receive_chunk(&mut file).await? {
            return Ok(Err(io::Error::from(ErrorKind::NotFound).into()));
        }
        let size = file.size;
        Ok(Ok((SourceBytes::Remote(file), size)))
    }

    /// Queues a file's next chunk, and asks for the one after it. Returns `false` if the other shard
    /// cannot read the file.
    async fn receive_chunk(&mut self, file: &mut RemoteFile) -> Result<bool, TaskError> {
        let reply = match self.take_reply(file).await {
            // A broken connection must not cost all that has been read so far.
            Err(TaskError::Stalled(_)) => {
                self.client.connect(&file.folder.address).await?;
                self.take_reply(file).await?
            }
            outcome => outcome?,
        };
        let (copy_reply::Kind::Read(read), chunk) = reply else {
            let address = &file.folder.address;
            return Err(TaskError::Stalled(format!("{address}: a reply that fits no request")));
        };
        let Some(size) = read.file_bytes.filter(|_| !chunk.is_empty()) else { return Ok(false) };
        file.size = size;
        file.request.offset += chunk.len() as u64;
        file.queued_bytes += chunk.len();
        file.chunks.push_back(chunk);
        if file.request.offset < size {
            // If this fails, `take_reply` asks again.
            self.is_reply_due = self.ask(file).await.is_ok();
        }
        Ok(true)
    }

    async fn take_reply(
        &mut self,
        file: &RemoteFile,
    ) -> Result<(copy_reply::Kind, Buf), TaskError> {
        if !mem::take(&mut self.is_reply_due) {
            self.ask(file).await?;
        }
        self.client.receive().await
    }

    async fn ask(&self, file: &RemoteFile) -> Result<(), TaskError> {
        let kind = Some(copy_request::Kind::Read(file.request.clone()));
        self.client.send(CopyRequest { kind, ..CopyRequest::default() }, Vec::new()).await
    }
}
