//! The holder's side of second copies: it stores other shards' files, scrubs them and gives them back.
//!
//! Each copy is a subfolder of the holder's own folder. This work never waits for another process, so
//! two shards that hold each other's copies cannot wait for one another. For the same reason, other
//! shards read the files of an earlier generation through here.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_disk::{Files, Listing, StoredFile};
use outrigger_transport::{Buf, ConnectionId, Message, Pool};
use prost::Message as _;

use super::StorageConfig;
use super::catalog::Catalog;
use super::incoming::{IncomingFile, read_chunk};
use super::inventory::{self, Findings, VisibleFolders};
use super::scrub::Scrub;
use crate::Error;
use crate::checkpoint::names::{self, FileName};
use crate::checkpoint::redundant::RedundantFolder;
use crate::generation::Generation;
use crate::wire::{
    CopyListing, CopyReply, CopyRequest, MAX_FILE_CHUNK, MAX_HELD_COPIES, Manifest, Reply,
    copy_listing, copy_reply, copy_request, one_line,
};

/// What a shard asks of its held copies.
pub enum HeldTask {
    /// Serve another shard's request.
    Request { connection: ConnectionId, request: CopyRequest, body: Buf },
    /// List the checkpoints in every folder that the shard can offer.
    Survey,
    /// Delete the run's generations before this one.
    DeleteBefore { run: u64, generation: Generation },
}

/// The generation and the index of a shard whose second copy is held.
pub type CopyOwner = (Generation, u32);

/// What the holder's shard must do for its held copies.
pub enum HeldDone {
    /// The connection's request has been served, and may have a reply.
    Served(ConnectionId, Option<Message>),
    /// Close this connection. An owner that is still there dials again, and compares its files anew.
    Close(ConnectionId),
    /// The folder has copies of these shards.
    Found(Vec<CopyOwner>),
    Surveyed(Findings),
}

/// The second copies that one shard holds for others.
pub struct HeldCopies {
    visible: VisibleFolders,
    /// The copies whose owners have connected to this process.
    copies: BTreeMap<CopyOwner, HeldCopy>,
    /// The folders that other shards may read, by the names that a survey has given them.
    offered: BTreeMap<String, Arc<RedundantFolder>>,
    config: StorageConfig,
    pool: Pool,
    /// When to look next for copies that no owner needs any more.
    next_sweep: Instant,
}

struct HeldCopy {
    catalog: Catalog,
    /// The oldest connection that may use the copy. An older one is a dead owner's, or has not heard
    /// of a loss.
    first_valid_connection: ConnectionId,
    incoming: Option<IncomingFile>,
    scrub: Scrub,
    next_scrub: Instant,
}

/// How often a holder looks for copies that no owner needs any more.
const SWEEP_PERIOD: Duration = Duration::from_secs(60);

impl HeldCopies {
    pub fn new(visible: VisibleFolders, config: StorageConfig, now: Instant) -> Self {
        let (copies, offered) = Default::default();
        Self { visible, copies, offered, config, pool: Pool::new(), next_sweep: now }
    }

    /// Carries out one task. An error is a failure of the holder's own disk.
    pub fn serve(&mut self, task: HeldTask, now: Instant) -> Result<HeldDone, Error> {
        match task {
            HeldTask::Request { connection, request, body } => match request.read_of_folder() {
                Some(read) => Ok(HeldDone::Served(connection, Some(self.read_offered(read)))),
                None => self.serve_owner(connection, request, &body, now),
            },
            HeldTask::Survey => Ok(HeldDone::Surveyed(self.survey())),
            HeldTask::DeleteBefore { run, generation } => {
                self.copies.retain(|&(other, _), _| other >= generation);
                self.offered.clear();
                self.visible.delete_before(run, generation);
                self.sweep()
            }
        }
    }

    fn survey(&mut self) -> Findings {
        let findings = self.visible.survey();
        for found in &findings.checkpoints {
            // A folder that is being read keeps the files that it has rebuilt from parity.
            self.offered.entry(found.folder_name()).or_insert_with(|| found.folder.clone());
        }
        findings
    }

    fn read_offered(&mut self, read: &copy_request::Read) -> Message {
        // The trainer may have surveyed an earlier process of this pserver.
        if !self.offered.contains_key(&read.folder) {
            self.survey();
        }
        let open = |name: &str| match self.offered.get(&read.folder)? {
            folder if read.from_parity => folder.open_rebuilt(name).ok()?,
            folder => folder.open(name).ok(),
        };
        to_message(read_reply(open, read, &self.pool))
    }

    fn serve_owner(
        &mut self,
        connection: ConnectionId,
        request: CopyRequest,
        body: &[u8],
        now: Instant,
    ) -> Result<HeldDone, Error> {
        let (is_full, generation) =
            (self.copies.len() >= MAX_HELD_COPIES, Generation(request.generation));
        let copy = match self.copies.entry((generation, request.shard)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(_) if is_full => return Ok(HeldDone::Close(connection)),
            Entry::Vacant(entry) => {
                let files = generation
                    .folder_in(&self.visible.own)
                    .subfolder(&names::copy_folder(request.shard));
                entry.insert(HeldCopy::open(files, now + self.config.pause_between_scrubs)?)
            }
        };
        if connection < copy.first_valid_connection {
            return Ok(HeldDone::Close(connection));
        }
        copy.first_valid_connection = connection;
        let is_other_run = copy
            .catalog
            .storage_id()
            .zip(request.storage_id)
            .is_some_and(|(held, given)| held != given);
        let reply = match request.kind {
            _ if is_other_run => {
                let folder = one_line(&copy.catalog.path().display().to_string());
                Some((copy_reply::Kind::HasOtherRun(folder), None))
            }
            Some(copy_request::Kind::List(_)) => {
                let listing = copy.list(request.storage_id.is_none())?.encode_to_vec();
                Some((copy_reply::Kind::Listed(true), Some(self.pool.copy(&listing)?)))
            }
            Some(copy_request::Kind::Write(write)) if request.storage_id.is_some() => copy
                .write(&write, body)?
                .map(|is_stored| (copy_reply::Kind::Stored(is_stored), None)),
            Some(copy_request::Kind::Read(read)) => {
                Some(read_reply(|name| copy.catalog.files.open(name).ok(), &read, &self.pool))
            }
            _ => return Ok(HeldDone::Close(connection)),
        };
        Ok(HeldDone::Served(connection, reply.map(to_message)))
    }

    /// When `upkeep` is next due.
    pub fn wake_at(&self) -> Instant {
        self.copies.values().map(|copy| copy.next_scrub).fold(self.next_sweep, Instant::min)
    }

    /// Sweeps or scrubs a little, if that is due. A damaged file is no longer listed, so its owner
    /// sends it again. Until then the file stays, since it may be all that is left.
    pub fn upkeep(&mut self, now: Instant) -> Result<Option<HeldDone>, Error> {
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_PERIOD;
            return self.sweep().map(Some);
        }
        let Some(copy) = self.copies.values_mut().find(|copy| now >= copy.next_scrub) else {
            return Ok(None);
        };
        let (pause, damage) = copy.scrub.advance(&mut copy.catalog, self.config)?;
        copy.next_scrub = now + pause;
        let Some(damage) = damage else { return Ok(None) };
        warn_of_damage(&damage);
        let connection = copy.first_valid_connection;
        copy.first_valid_connection = ConnectionId(connection.0 + 1);
        Ok(Some(HeldDone::Close(connection)))
    }

    /// Deletes each copy that its owner has not asked for, once the job has moved past it. That
    /// happens when a new list of pservers gives the owner another holder.
    fn sweep(&mut self) -> Result<HeldDone, Error> {
        let mut found = Vec::new();
        for generation in Generation::all_in(&list(&*self.visible.own)?) {
            found.extend(self.sweep_generation(generation)?);
        }
        Ok(HeldDone::Found(found))
    }

    /// Gives the copies that stay.
    fn sweep_generation(&self, generation: Generation) -> Result<Vec<CopyOwner>, Error> {
        let folder = generation.folder_in(&self.visible.own);
        let own = list(&*folder)?;
        let versions = |listing: &Listing| {
            Vec::from_iter(listing.files.keys().filter_map(|name| names::version_of(name)))
        };
        let mut found = Vec::new();
        for shard in own.folders.iter().filter_map(|folder| names::copied_shard(folder)) {
            let copy = folder.subfolder(&names::copy_folder(shard));
            let held = list(&*copy)?;
            // Two of the holder's own checkpoints are not enough, since the job may go back by one.
            let is_outdated = versions(&held).last().is_some_and(|&newest| {
                let own_versions = versions(&own);
                own_versions.len() > 2 && own_versions.iter().all(|&version| version > newest)
            });
            if self.copies.contains_key(&(generation, shard)) || !is_outdated {
                found.push((generation, shard));
                continue;
            }
            inventory::delete_checkpoints(&*copy)?;
            // This fails if someone has put files of their own there, and those stay.
            let _ = folder.remove(&names::copy_folder(shard));
        }
        Ok(found)
    }
}

impl HeldCopy {
    fn open(files: Arc<dyn Files>, next_scrub: Instant) -> Result<Self, Error> {
        let (listing, mut catalog) = (list(&*files)?, Catalog::empty(files));
        if !listing.files.is_empty() {
            // A killed process may have left a name that is not durable yet.
            catalog.sync()?;
        }
        catalog.reread(&listing)?;
        catalog.damaged().for_each(|(_, damage)| warn_of_damage(damage));
        let (first_valid_connection, scrub) = (ConnectionId(0), Scrub::default());
        Ok(Self { catalog, first_valid_connection, incoming: None, scrub, next_scrub })
    }

    fn list(&mut self, wants_identity: bool) -> Result<CopyListing, Error> {
        let on_disk = list(&*self.catalog.files)?;
        if self.catalog.intact_files().any(|name| !on_disk.files.contains_key(&name.to_string())) {
            self.catalog.reread(&on_disk)?;
            self.catalog.damaged().for_each(|(_, damage)| warn_of_damage(damage));
        }
        // An owner may die before it names its own version 0. That version holds no training, so
        // a damaged copy of it must not keep the shard from beginning anew.
        let first = FileName::Checkpoint(0);
        if wants_identity
            && self.catalog.versions().into_iter().eq([0])
            && !self.catalog.check(first, &first.to_string())?
        {
            self.catalog.remove(first)?;
        }
        let is_intact = |&(version, _): &_| self.catalog.is_intact(FileName::Checkpoint(version));
        let checkpoints = self.catalog.entries().rev().filter(is_intact).map(|(version, entry)| {
            copy_listing::Checkpoint { version, row_files: entry.row_files.clone() }
        });
        let identity =
            self.catalog.identity().filter(|_| wants_identity).map(|identity| Manifest {
                job: Some(identity.job.to_wire()),
                position: Some(identity.position),
                storage_id: identity.storage_id,
                run: identity.run,
                ..Manifest::default()
            });
        Ok(CopyListing {
            checkpoints: checkpoints.collect(),
            files: self.catalog.intact_files().map(|name| name.to_string()).collect(),
            partial_file: self
                .incoming
                .as_ref()
                .map_or(String::new(), |file| file.name.to_string()),
            partial_bytes: self.incoming.as_ref().map_or(0, IncomingFile::offset),
            identity,
        })
    }

    /// Takes a chunk. After a file's last chunk, says whether the file is stored.
    fn write(&mut self, write: &copy_request::Write, chunk: &[u8]) -> Result<Option<bool>, Error> {
        let is_last = write.offset.saturating_add(chunk.len() as u64) >= write.file_bytes;
        let mut file = match (FileName::parse(&write.name), self.incoming.take()) {
            (Some(name), _) if write.offset == 0 => {
                IncomingFile::begin(&self.catalog, name, write.file_bytes)?
            }
            (Some(name), Some(file))
                if (name, write.offset, write.file_bytes)
                    == (file.name, file.offset(), file.bytes) =>
            {
                file
            }
            _ => return Ok(is_last.then_some(false)),
        };
        file.write(&self.catalog, chunk)?;
        if !is_last {
            self.incoming = Some(file);
            return Ok(None);
        }
        let name = file.name;
        let is_stored = file.finish(&mut self.catalog, None)?;
        if let FileName::Checkpoint(version) = name
            && is_stored
            && !write.kept_versions.is_empty()
        {
            let mut obsolete = Vec::from_iter(self.catalog.versions());
            obsolete.retain(|earlier| *earlier < version && !write.kept_versions.contains(earlier));
            self.catalog.retire(&obsolete, &[])?;
        }
        Ok(Some(is_stored))
    }
}

/// The size of a file and a chunk of it, or neither if the file cannot be read.
fn read_reply(
    open: impl FnOnce(&str) -> Option<Arc<dyn StoredFile>>,
    read: &copy_request::Read,
    pool: &Pool,
) -> (copy_reply::Kind, Option<Buf>) {
    let file = FileName::parse(&read.name).and_then(|name| open(&name.to_string()));
    let limit = (read.limit as usize).min(MAX_FILE_CHUNK);
    let read =
        file.and_then(|it| Some((it.size(), read_chunk(&*it, read.offset, limit, pool).ok()?)));
    let (file_bytes, chunk) = read.unzip();
    (copy_reply::Kind::Read(copy_reply::Read { file_bytes }), chunk)
}

fn to_message((kind, body): (copy_reply::Kind, Option<Buf>)) -> Message {
    Reply::Copy(CopyReply { kind: Some(kind) }).with_body(Vec::from_iter(body))
}

fn warn_of_damage(damage: &str) {
    tracing::warn!("{damage}; its owner will send it again");
}

/// A folder that does not exist is empty.
fn list(files: &dyn Files) -> Result<Listing, Error> {
    match files.list() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Listing::default()),
        listed => listed.map_err(Error::disk("list", files.path())),
    }
}
