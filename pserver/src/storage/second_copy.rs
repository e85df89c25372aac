//! The owner's side of a second copy: it sends files to the holder, and fetches them back.

use std::collections::BTreeSet;
use std::sync::Arc;

use outrigger_transport::Buf;
use prost::Message as _;

use super::holder_link::TaskError;
use super::incoming::{IncomingFile, read_chunk};
use super::writing::StagedCheckpoint;
use super::{CheckpointFolder, DiskDone, FoundCopy, Holder};
use crate::checkpoint::format::FileError;
use crate::checkpoint::names::{self, FileName};
use crate::generation::Generation;
use crate::settings::{PSERVERS, SAVE_DIR};
use crate::store::{Allocator, ShardIdentity};
use crate::wire::{CopyListing, CopyRequest, ShardPosition, copy_reply, copy_request, one_line};
use crate::{Error, Job};

/// The upkeep sends at most this many chunks at a time.
const CHUNKS_PER_REFILL: u64 = 16;
/// A connection's buffers hold fewer chunks than this, so sending more shows that some have arrived.
const MAX_BUFFERED_CHUNKS: u64 = 16;

/// What a holder had of this shard when it was asked, on a connection that is still open.
struct RemoteCopy<'a> {
    holder: &'a Holder,
    generation: Generation,
    storage_id: Option<u64>,
    listing: CopyListing,
}

/// How far a file has come on its way to the holder.
#[derive(PartialEq)]
enum Sent {
    Whole,
    Partly,
    /// The file is damaged on this disk, and the catalog says so now.
    Damaged,
}

impl RemoteCopy<'_> {
    fn request(&self, kind: copy_request::Kind) -> CopyRequest {
        let (shard, generation) = (self.holder.owner, self.generation.0);
        CopyRequest { shard, generation, storage_id: self.storage_id, kind: Some(kind) }
    }

    fn has(&self, name: FileName) -> bool {
        self.listing.files.contains(&name.to_string())
    }

    fn take_listing(&mut self, reply: &copy_reply::Kind, body: &[u8]) -> Result<(), TaskError> {
        let (copy_reply::Kind::Listed(_), Ok(listing)) = (reply, CopyListing::decode(body)) else {
            return Err(self.wrong_reply());
        };
        self.listing = listing;
        Ok(())
    }

    fn wrong_reply(&self) -> TaskError {
        TaskError::Stalled(format!("{}: a reply that fits no request", self.holder.address))
    }
}

impl CheckpointFolder {
    fn unlisted_copy<'a>(&self, holder: &'a Holder, storage_id: Option<u64>) -> RemoteCopy<'a> {
        RemoteCopy { holder, generation: self.generation, storage_id, listing: Default::default() }
    }

    async fn list_copy<'a>(
        &self,
        holder: &'a Holder,
        storage_id: Option<u64>,
    ) -> Result<RemoteCopy<'a>, TaskError> {
        let (mut copy, reply, body) = self.ask_for_listing(holder, storage_id).await?;
        copy.take_listing(&reply, &body)?;
        Ok(copy)
    }

    async fn ask_for_listing<'a>(
        &self,
        holder: &'a Holder,
        storage_id: Option<u64>,
    ) -> Result<(RemoteCopy<'a>, copy_reply::Kind, Buf), TaskError> {
        self.holder_client.connect(&holder.address).await?;
        let copy = self.unlisted_copy(holder, storage_id);
        let (reply, body) =
            self.call(&copy, copy_request::Kind::List(Default::default()), None).await?;
        Ok((copy, reply, body))
    }

    async fn call(
        &self,
        copy: &RemoteCopy<'_>,
        request: copy_request::Kind,
        body: Option<Buf>,
    ) -> Result<(copy_reply::Kind, Buf), TaskError> {
        let reply = self.holder_client.call(copy.request(request), Vec::from_iter(body)).await?;
        if let copy_reply::Kind::HasOtherRun(folder) = &reply.0 {
            return Err(self.different_runs(copy.holder, &format!(" in {:?}", one_line(folder))));
        }
        Ok(reply)
    }

    /// `folder` is empty, or a phrase that names the copy's folder.
    fn different_runs(&self, holder: &Holder, folder: &str) -> TaskError {
        TaskError::Failed(Error::Inconsistent(format!(
            "{:?} and its second copy{folder} on {} hold different runs; check {PSERVERS} and each pserver's {SAVE_DIR}",
            self.path(),
            holder.address
        )))
    }

    /// Asks a holder which job it has of this shard, if any.
    pub(super) async fn locate(&self, holder: &Holder) -> Result<FoundCopy, TaskError> {
        let (mut copy, reply, body) = self.ask_for_listing(holder, None).await?;
        if let copy_reply::Kind::HasLiveOwner(_) = reply {
            return Ok(FoundCopy::InUse);
        }
        copy.take_listing(&reply, &body)?;
        let Some(newest) = copy.listing.checkpoints.first() else { return Ok(FoundCopy::Nothing) };
        let identity = copy.listing.identity.clone().and_then(|manifest| {
            Some(ShardIdentity {
                job: Job::from_wire(manifest.job?).ok()?,
                position: manifest.position.filter(ShardPosition::is_valid)?,
                storage_id: manifest.storage_id,
                run: manifest.run,
                generation: self.generation,
            })
        });
        let identity = Arc::new(identity.ok_or_else(|| copy.wrong_reply())?);
        Ok(FoundCopy::Checkpoints { identity, newest_version: newest.version })
    }

    /// Fetches and loads, again and again, until a load succeeds or finds no further damage.
    pub(super) async fn restore(
        &mut self,
        holder: &Holder,
        identity: &ShardIdentity,
        allocator: &Allocator,
    ) -> Result<DiskDone, TaskError> {
        if self.catalog.identity().is_some_and(|own| **own != *identity) {
            return Err(self.different_runs(holder, ""));
        }
        loop {
            let lacking = self.fetch_all(holder, Some(identity.storage_id)).await?;
            let unrepaired: BTreeSet<_> = self.catalog.damaged().map(|(name, _)| name).collect();
            let has_none = self.catalog.versions().is_empty();
            let cause = match self.load(u64::MAX, allocator)? {
                DiskDone::Unloadable(_, Error::NoIntactCheckpoint { cause, .. }) => cause,
                loaded => return Ok(loaded),
            };
            if has_none && lacking.iter().all(|&name| name == FileName::Checkpoint(0)) {
                // The next search finds the copy empty, if version 0 is all that it had.
                return Err(TaskError::Stalled(format!("{}: its copy is damaged", holder.address)));
            }
            if self.catalog.damaged().all(|(name, _)| unrepaired.contains(&name)) {
                let mut causes = vec![if has_none { "it is empty".into() } else { cause }];
                causes.extend(lacking.iter().map(|name| {
                    format!("the second copy on {} has no intact {name}", holder.address)
                }));
                return Err(Error::no_intact_checkpoint(self.path(), &causes).into());
            }
        }
    }

    /// Fetches every checkpoint that the holder has and this folder lacks, and every file that is
    /// damaged here. Returns the files that the holder could not give.
    pub(super) async fn fetch_all(
        &mut self,
        holder: &Holder,
        storage_id: Option<u64>,
    ) -> Result<BTreeSet<FileName>, TaskError> {
        let (copy, before) = (self.list_copy(holder, storage_id).await?, self.catalog.versions());
        // Making a list may have shown the holder that it has lost a file.
        self.is_protection_due |= self.first_file_missing_from(&copy).is_some();
        let lacking = self.fetch(&copy, |_| true).await?;
        let fetched = &self.catalog.versions() - &before;
        if !fetched.is_empty() {
            let holder = &holder.address;
            tracing::info!(
                "fetched the checkpoints of steps {fetched:?} from their second copy on {holder}"
            );
        }
        Ok(lacking)
    }

    /// Completes the wanted checkpoints from the holder's files, newest first.
    async fn fetch(
        &mut self,
        copy: &RemoteCopy<'_>,
        is_wanted: impl Fn(u64) -> bool,
    ) -> Result<BTreeSet<FileName>, TaskError> {
        let mut lacking = BTreeSet::new();
        for held in &copy.listing.checkpoints {
            if !is_wanted(held.version) || self.unloadable_versions.contains(&held.version) {
                continue;
            }
            let own_file = FileName::Checkpoint(held.version);
            let needs_own_file = !self.catalog.is_intact(own_file);
            let rows = held.row_files.iter().map(|file| (FileName::from(file), Some(file.crc)));
            let mut has_all_rows = true;
            // The checkpoint's own file comes last, so that it never appears without its rows.
            for (name, crc) in rows.chain([(own_file, None)]) {
                let is_needed = self.catalog.is_damaged(name)
                    || (needs_own_file && !self.catalog.is_intact(name));
                if !is_needed || (name == own_file && !has_all_rows) {
                    continue;
                }
                if lacking.contains(&name) || !self.download(copy, name, crc).await? {
                    lacking.insert(name);
                    has_all_rows = false;
                } else if name == own_file {
                    self.catalog.remove_other(&names::set_aside(held.version))?;
                }
            }
        }
        Ok(lacking)
    }

    /// Fetches one file, and says whether the holder had it intact.
    async fn download(
        &mut self,
        copy: &RemoteCopy<'_>,
        name: FileName,
        crc: Option<u32>,
    ) -> Result<bool, TaskError> {
        self.download.take_if(|file| file.name != name);
        loop {
            let offset = self.download.as_ref().map_or(0, IncomingFile::offset);
            let limit = self.config.chunk_bytes as u32;
            let read =
                copy_request::Read { name: name.to_string(), offset, limit, ..Default::default() };
            let (reply, chunk) = self.call(copy, copy_request::Kind::Read(read), None).await?;
            let copy_reply::Kind::Read(read) = reply else { return Err(copy.wrong_reply()) };
            let mut file = match (self.download.take(), read.file_bytes) {
                (_, None) => return Ok(false),
                (Some(file), _) => file,
                (None, Some(bytes)) => IncomingFile::begin(&self.catalog, name, bytes)?,
            };
            file.write(&self.catalog, &chunk)?;
            self.holder_client.note_progress();
            if !chunk.is_empty() && file.offset() < file.bytes {
                self.download = Some(file);
                continue;
            }
            let damage = self.catalog.damage_of(name).map(str::to_owned);
            let is_intact = file.finish(&mut self.catalog, crc)?;
            if is_intact && let Some(damage) = damage {
                self.note_repair(&damage, &format!("its second copy on {}", copy.holder.address));
            }
            return Ok(is_intact);
        }
    }

    /// Lists the holder's files, and repairs this folder's checkpoints from them.
    async fn compare_copy<'a>(
        &mut self,
        holder: &'a Holder,
        storage_id: Option<u64>,
    ) -> Result<RemoteCopy<'a>, TaskError> {
        let (copy, versions) = (self.list_copy(holder, storage_id).await?, self.catalog.versions());
        self.fetch(&copy, |version| versions.contains(&version)).await?;
        Ok(copy)
    }

    /// Sends the staged checkpoint's row files that the holder lacks, except those that are damaged.
    pub(super) async fn send_row_files(
        &mut self,
        holder: &Holder,
        staged: &StagedCheckpoint,
    ) -> Result<(), TaskError> {
        let copy = self.compare_copy(holder, Some(staged.entry.identity.storage_id)).await?;
        self.is_protection_due |= self.first_file_missing_from(&copy).is_some();
        for name in staged.entry.row_files.iter().map(FileName::from) {
            while !copy.has(name) && self.catalog.is_intact(name) {
                match self.send_file(&copy, name, &name.to_string(), u64::MAX).await? {
                    Sent::Damaged => self.repair_from_parity()?,
                    _ => break,
                }
            }
        }
        Ok(())
    }

    /// Sends the staged checkpoint's own file, on the connection of `send_row_files`. Returns `false`
    /// if the file is damaged.
    pub(super) async fn send_staged_file(
        &mut self,
        holder: &Holder,
        staged: &StagedCheckpoint,
    ) -> Result<bool, TaskError> {
        let storage_id = Some(staged.entry.identity.storage_id);
        let copy = self.unlisted_copy(holder, storage_id);
        // The holder will delete what this folder has retired, so a power loss must not bring that back.
        self.catalog.sync()?;
        let name = FileName::Checkpoint(staged.version);
        Ok(self.send_file(&copy, name, names::TEMPORARY, u64::MAX).await? == Sent::Whole)
    }

    /// Sends a part of what the holder lacks, newest checkpoint first. Says whether it lacked nothing.
    pub(super) async fn refill_copy(&mut self, holder: &Holder) -> Result<bool, TaskError> {
        let copy = self.compare_copy(holder, self.catalog.storage_id()).await?;
        let Some(name) = self.first_file_missing_from(&copy) else { return Ok(true) };
        if self.send_file(&copy, name, &name.to_string(), CHUNKS_PER_REFILL).await? == Sent::Damaged
        {
            self.repair_from_parity()?;
        }
        Ok(false)
    }

    /// A file that this folder's checkpoints need and the holder lacks, of the newest such checkpoint.
    fn first_file_missing_from(&self, copy: &RemoteCopy<'_>) -> Option<FileName> {
        let loadable = self.catalog.entries().rev().filter(|&(it, _)| self.catalog.may_load(it));
        let mut files = loadable.flat_map(|(version, entry)| {
            entry.row_files.iter().map(FileName::from).chain([FileName::Checkpoint(version)])
        });
        files.find(|&name| !copy.has(name))
    }

    /// Sends up to `chunks` more chunks of the file `name`, which is stored here as `stored_as`.
    async fn send_file(
        &mut self,
        copy: &RemoteCopy<'_>,
        name: FileName,
        stored_as: &str,
        chunks: u64,
    ) -> Result<Sent, TaskError> {
        let file = match self.catalog.files.open(stored_as) {
            Ok(file) => file,
            Err(error) => return self.note_unsent(name, FileError::of(stored_as)(error)),
        };
        let mut write = copy_request::Write {
            name: name.to_string(),
            file_bytes: file.size(),
            ..Default::default()
        };
        if copy.listing.partial_file == write.name && copy.listing.partial_bytes < file.size() {
            write.offset = copy.listing.partial_bytes;
        }
        if stored_as == names::TEMPORARY {
            write.kept_versions = Vec::from_iter(self.catalog.versions());
        }
        for sent in 1..=chunks {
            let pool = &self.holder_client.pool;
            let chunk = match read_chunk(&*file, write.offset, self.config.chunk_bytes, pool) {
                Ok(chunk) => chunk,
                Err(error) => return self.note_unsent(name, FileError::of(stored_as)(error)),
            };
            let request = copy_request::Kind::Write(write.clone());
            write.offset += chunk.len() as u64;
            if write.offset < write.file_bytes {
                self.holder_client.send(copy.request(request), vec![chunk]).await?;
                if sent > MAX_BUFFERED_CHUNKS {
                    self.holder_client.note_progress();
                }
                continue;
            }
            return match self.call(copy, request, Some(chunk)).await?.0 {
                copy_reply::Kind::Stored(true) => {
                    self.holder_client.note_progress();
                    Ok(Sent::Whole)
                }
                copy_reply::Kind::Stored(false) if self.catalog.check(name, stored_as)? => {
                    let holder = &copy.holder.address;
                    Err(TaskError::Stalled(format!("{holder}: {name} arrived damaged")))
                }
                copy_reply::Kind::Stored(false) => Ok(Sent::Damaged),
                _ => Err(copy.wrong_reply()),
            };
        }
        Ok(Sent::Partly)
    }

    fn note_unsent(&mut self, name: FileName, error: FileError) -> Result<Sent, TaskError> {
        self.catalog.note_damage(name, error)?;
        Ok(Sent::Damaged)
    }
}
