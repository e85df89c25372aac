//! A folder's dealings with its job's object store: it hands checkpoints to the uploader, and
//! fetches them back when neither the folder nor its second copy will do.
//!
//! A fetch blocks the disk thread, which is harmless since the shard cannot go on without it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::sync::Arc;

use outrigger_disk::Files;

use super::{CheckpointFolder, DiskDone, FoundCopy};
use crate::Error;
use crate::checkpoint::blocks::damaged;
use crate::checkpoint::checker::CheckedReader;
use crate::checkpoint::format::{FileError, ReadError};
use crate::checkpoint::names::{self, FileName};
use crate::checkpoint::parity::ParityError;
use crate::checkpoint::redundant::RedundantFolder;
use crate::settings::{CHECKPOINT_URL, SAVE_DIR};
use crate::store::{Allocator, ShardIdentity};
use crate::upload::{ShardStore, Upload, UploadQueue};

const COPY_BUFFER_BYTES: usize = 1 << 20;

/// A folder's way to its job's object store.
#[derive(Clone)]
pub struct StoreLink {
    pub store: Arc<ShardStore>,
    pub uploads: UploadQueue,
}

/// One round of fetching from the store.
struct Download {
    store: Arc<ShardStore>,
    source: RedundantFolder,
    /// The files that have arrived.
    fetched: BTreeSet<FileName>,
    /// The files that the store could not give, each with a sentence that says why.
    lacking: BTreeMap<FileName, String>,
}

impl CheckpointFolder {
    /// Parity goes to the store too, so that one damaged object costs no version that another needs.
    pub fn use_object_store(&mut self, link: StoreLink) {
        self.always_writes_parity = true;
        self.object_store = Some(link);
    }

    pub(super) fn store_link(&self) -> &StoreLink {
        self.object_store.as_ref().expect("only a shard with a store gives such a task")
    }

    /// Opens the files of `version`, and passes them to the uploader. A `suspect` file is checked
    /// first, and repaired if need be.
    pub(super) fn upload(
        &mut self,
        version: u64,
        mut suspect: Option<FileName>,
    ) -> Result<DiskDone, Error> {
        let mut checked = BTreeSet::new();
        loop {
            if let Some(name) = suspect.filter(|&name| self.catalog.is_intact(name))
                && !self.catalog.check(name, &name.to_string())?
            {
                self.is_protection_due = true;
                self.repair_from_parity()?;
            }
            self.cover_named_files()?;
            if !self.catalog.may_load(version) {
                return Ok(DiskDone::NotUploaded { version, cause: self.describe_damage() });
            }
            match self.open_for_upload(version) {
                Ok(upload) => {
                    self.store_link().uploads.submit(upload);
                    return Ok(DiskDone::Nothing);
                }
                Err((name, _)) if checked.insert(name) => suspect = Some(name),
                Err((name, cause)) => {
                    return Err(Error::disk("open", &self.path().join(name.to_string()))(cause));
                }
            }
        }
    }

    /// Says why the folder lacks a checkpoint.
    pub(super) fn describe_damage(&self) -> String {
        let damages = Vec::from_iter(self.catalog.damaged().map(|(_, damage)| damage));
        if damages.is_empty() { "the folder has none".into() } else { damages.join(", ") }
    }

    fn open_for_upload(&self, version: u64) -> Result<Upload, (FileName, std::io::Error)> {
        let found = self.catalog.entries().find(|&(other, _)| other == version);
        let (_, entry) = found.expect("a checkpoint that may load has a header");
        let mut names = BTreeSet::from_iter(entry.row_files.iter().map(FileName::from));
        names.insert(FileName::Checkpoint(version));
        for (parity, members) in self.catalog.useful_parities() {
            if members.iter().any(|member| names.contains(&member.name)) {
                names.insert(parity);
                names.extend(members.iter().map(|member| member.name));
            }
        }
        let open = |name: FileName| match self.catalog.files.open(&name.to_string()) {
            Ok(file) => Ok((name, file)),
            Err(cause) => Err((name, cause)),
        };
        let files = names.into_iter().map(open).collect::<Result<_, _>>()?;
        Ok(Upload { identity: entry.identity.clone(), version, is_last: entry.is_last, files })
    }

    /// Asks the store which job it has of this shard, if any.
    pub(super) fn locate_in_store(&self, shard: u32) -> Result<FoundCopy, Error> {
        let found = self.store_link().store.locate(self.generation, shard)?;
        Ok(found.map_or(FoundCopy::Nothing, |(identity, newest_version)| FoundCopy::Checkpoints {
            identity: Arc::new(identity),
            newest_version,
        }))
    }

    /// Repairs the folder's own checkpoints from the store if that is possible, and otherwise fetches
    /// the store's versions one by one, until a load succeeds. `cause` says why the folder is of no use.
    pub(super) fn restore_from_store(
        &mut self,
        identity: &ShardIdentity,
        mut cause: String,
        allocator: &Allocator,
    ) -> Result<DiskDone, Error> {
        let mut download = self.begin_download(identity);
        if self.catalog.identity().is_some_and(|own| **own != *identity) {
            return Err(Error::Inconsistent(format!(
                "{:?} and {:?} hold different runs; check {SAVE_DIR} and {CHECKPOINT_URL}",
                self.path(),
                download.source.path()
            )));
        }
        let mut versions = download.store.versions(identity)?.into_iter();
        loop {
            let mut has_news = self.repair_from_store(&mut download)?;
            while !has_news && let Some(version) = versions.next() {
                has_news = self.fetch_version(&mut download, identity, version)?;
            }
            if !has_news {
                let causes =
                    Vec::from_iter([cause].into_iter().chain(download.lacking.into_values()));
                return Err(Error::no_intact_checkpoint(self.path(), &causes));
            }
            match self.load(u64::MAX, allocator)? {
                DiskDone::Unloadable(_, Error::NoIntactCheckpoint { cause: new_cause, .. }) => {
                    cause = new_cause
                }
                loaded => return Ok(loaded),
            }
        }
    }

    /// Fetches every version that the store has intact and that the folder of a loaded shard lacks.
    pub(super) fn fetch_from_store(&mut self, identity: &ShardIdentity) -> Result<(), Error> {
        let mut download = self.begin_download(identity);
        for version in download.store.versions(identity)? {
            self.fetch_version(&mut download, identity, version)?;
        }
        Ok(())
    }

    fn begin_download(&self, identity: &ShardIdentity) -> Download {
        let store = self.store_link().store.clone();
        let source =
            RedundantFolder::new(store.files(identity.generation, identity.position.index));
        Download { store, source, fetched: BTreeSet::new(), lacking: BTreeMap::new() }
    }

    /// Replaces the folder's damaged files by the store's, and says whether it replaced any.
    fn repair_from_store(&mut self, download: &mut Download) -> Result<bool, Error> {
        let stored = download.source.list().map_err(Error::disk("list", download.source.path()))?;
        let damaged = self.catalog.damaged().map(|(name, damage)| (name, damage.to_owned()));
        let mut has_repaired = false;
        for (name, damage) in Vec::from_iter(damaged) {
            if stored.files.contains_key(&name.to_string())
                && !download.fetched.contains(&name)
                && self.fetch_file(download, name, self.catalog.expected_crc(name))?
            {
                self.note_repair(&damage, &format!("{:?}", download.source.path()));
                has_repaired = true;
            }
        }
        Ok(has_repaired)
    }

    /// Fetches the files of one version, and says whether that gave the folder a new checkpoint. If
    /// not, the folder is left as it was.
    fn fetch_version(
        &mut self,
        download: &mut Download,
        identity: &ShardIdentity,
        version: u64,
    ) -> Result<bool, Error> {
        if self.catalog.may_load(version) {
            return Ok(false);
        }
        let own_file = FileName::Checkpoint(version);
        let header = download.read(own_file, |source| {
            let header = source.header(version)?;
            if header.identity != *identity {
                return Err(FileError::of(&own_file.to_string())(damaged(
                    "it is of another shard or run",
                )));
            }
            Ok(header)
        })?;
        let Some(header) = header else { return Ok(false) };
        let mut added = Vec::new();
        let rows = header.row_files.iter().map(|file| (FileName::from(file), Some(file.crc)));
        // The checkpoint's own file comes last, so that it never appears without its rows.
        for (name, crc) in rows.chain([(own_file, None)]) {
            if name != own_file && self.catalog.is_intact(name) {
                continue;
            }
            if !self.catalog.is_damaged(name) && name != own_file {
                added.push(name);
            }
            if !self.fetch_file(download, name, crc)? {
                tracing::warn!("{}; passing over step {version}", download.lacking[&name]);
                return added
                    .into_iter()
                    .try_for_each(|name| self.catalog.remove(name))
                    .map(|()| false);
            }
        }
        self.catalog.remove_other(&names::set_aside(version))?;
        self.is_protection_due = true;
        tracing::warn!(
            "fetched the checkpoint of step {version} from {:?}",
            download.source.path()
        );
        Ok(true)
    }

    /// Fetches one file, and says whether the store had it intact, or could rebuild it from parity.
    fn fetch_file(
        &mut self,
        download: &mut Download,
        name: FileName,
        crc: Option<u32>,
    ) -> Result<bool, Error> {
        let text = &name.to_string();
        let copy = |source: &RedundantFolder, sink: &mut dyn std::io::Write| {
            let mut file = CheckedReader::open(source, text, crc).map_err(FileError::of(text))?;
            let mut buffer = vec![0; COPY_BUFFER_BYTES];
            while let len @ 1.. = file.read(&mut buffer).map_err(FileError::of(text))? {
                sink.write_all(&buffer[..len]).map_err(ParityError::Write)?;
            }
            Ok(file.finish().map_err(FileError::of(text))?)
        };
        let fetched = download.read(name, |source| {
            self.write_file(name, |_, sink| copy(source, sink)).map_err(FileError::of(text))?
        })?;
        download.fetched.extend(fetched.map(|()| name));
        Ok(fetched.is_some())
    }
}

impl Download {
    /// Reads from the object `name`, or from parity in its place. `None` if both are damaged.
    fn read<T>(
        &mut self,
        name: FileName,
        mut read: impl FnMut(&RedundantFolder) -> Result<T, FileError>,
    ) -> Result<Option<T>, Error> {
        if self.lacking.contains_key(&name) {
            return Ok(None);
        }
        let outcome = self.source.repairing(|| {
            read(&self.source).inspect_err(|error| {
                if let ReadError::Damaged(_) = error.error {
                    self.store.note_damage(name);
                }
            })
        });
        match outcome {
            Ok(intact) => Ok(Some(intact)),
            Err(error) => {
                self.lacking.insert(name, error.into_damage(self.source.path())?);
                Ok(None)
            }
        }
    }
}
