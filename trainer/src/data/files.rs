//! A job's data files. They are pinned by their digests, and must not change while they are read.

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::file_hash::hash_file;
use super::listing::{ListedSource, SourceKind, list};
use super::pictures;
use super::walk::ChangeTime;
use crate::error::{Error, Location, OneLine, Result, listed};
use crate::option_names::TRAIN_DATA;

/// One source of records: a data file, a folder of pictures, or generated data.
#[derive(Clone)]
pub(super) struct Source {
    pub path: PathBuf,
    pub kind: SourceKind,
    /// For a folder of pictures: a picture that is added or changed after this time is not part of
    /// the source.
    pub cutoff: Option<ChangeTime>,
    /// Empty unless the source is pinned.
    digest: String,
    snapshot: MetadataSnapshot,
}

/// A snapshot of the metadata of a source's files, to notice a change without reading them.
#[derive(Clone, Default, PartialEq)]
struct MetadataSnapshot {
    /// A digest of the files' inodes, sizes and modification times.
    identity: [u8; 32],
    last_change: ChangeTime,
}

/// What a job remembers of one source. A file may move, so only the digest must match.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PinnedFile {
    pub name: String,
    pub digest: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cutoff: Option<ChangeTime>,
}

/// The sources of one data set, in the order in which they are read.
#[derive(Clone)]
pub(crate) struct Files {
    pub(super) sources: Vec<Source>,
}

impl Files {
    /// Lists the files that `paths` lead to now, without computing digests.
    pub fn open(paths: &[PathBuf], save_dir: Option<&Path>) -> Result<Self> {
        let (mut sources, mut idx_labels) = (Vec::new(), Vec::new());
        for ListedSource { path, kind, .. } in list(paths, save_dir)? {
            match kind? {
                Some(kind) => sources.push(Source::new(path, kind, None)?),
                None => idx_labels.push(path),
            }
        }
        let paired_labels: HashSet<&PathBuf> = sources.iter().filter_map(Source::labels).collect();
        if let Some(labels) = idx_labels.iter().find(|labels| !paired_labels.contains(labels)) {
            return Err(Location::file(labels).refuse(
                "this IDX file holds only labels; name the images beside it, whose name has \
                 \"images\" and \"idx3\" where this has \"labels\" and \"idx1\"",
            ));
        }
        Ok(Self { sources })
    }

    /// Refuses a path that leads nowhere, without reading any file.
    pub fn check_paths(paths: &[PathBuf], save_dir: Option<&Path>) -> Result<()> {
        list(paths, save_dir).map(drop)
    }

    /// Lists the files of a new job, and computes their digests.
    pub fn pin(paths: &[PathBuf], save_dir: Option<&Path>) -> Result<Self> {
        let mut files = Self::open(paths, save_dir)?;
        for source in &mut files.sources {
            source.digest = source.hash()?;
        }
        Ok(files)
    }

    /// Finds a job's `pinned` files again. A file that has since arrived in a folder, or under a
    /// pattern, is left out. `option` and `job` name the file list and the job in messages.
    pub fn find_pinned(
        paths: &[PathBuf],
        save_dir: Option<&Path>,
        pinned: &[PinnedFile],
        option: impl Display,
        job: &str,
    ) -> Result<Self> {
        let mut sources = Vec::new();
        // The files that are not part of the job, each with its digest.
        let mut unpinned = Vec::<(PathBuf, Result<String>)>::new();
        let mut unpinned_before_last_match = 0;
        let mismatch_error = |number: usize, ours: String| Error::OtherJob {
            job: job.to_owned(),
            setting: format!("{option} file {}", number + 1),
            theirs: pinned
                .get(number)
                .map_or("unset".to_owned(), |file| format!("{}of {}", file.title(), file.digest)),
            ours,
        };
        for ListedSource { path, is_named, kind } in list(paths, save_dir)? {
            let Some(kind) = kind.transpose() else { continue };
            let expected = pinned.get(sources.len());
            if expected.is_none() && !is_named {
                unpinned.push((path, Ok(String::new())));
                continue;
            }
            match kind.and_then(|kind| Source::matching(path.clone(), kind, expected)) {
                Ok(source) if expected.is_some_and(|expected| expected.digest == source.digest) => {
                    sources.push(source);
                    unpinned_before_last_match = unpinned.len();
                }
                found if is_named => {
                    return Err(mismatch_error(
                        sources.len(),
                        format!("{}, of {}", path.display(), found?.digest),
                    ));
                }
                found => unpinned.push((path, found.map(|source| source.digest))),
            }
        }
        if sources.len() < pinned.len() {
            // The file of the same name, if there is one, is the one that has changed.
            let name = Path::new(&pinned[sources.len()].name).file_name();
            let candidates = unpinned.drain(unpinned_before_last_match..);
            let ours = match candidates.min_by_key(|(path, _)| path.file_name() != name) {
                Some((path, digest)) => format!("{}, of {}", path.display(), digest?),
                None => "no such file".to_owned(),
            };
            return Err(mismatch_error(sources.len(), ours));
        }
        if !unpinned.is_empty() {
            let names = listed(unpinned.iter().map(|(path, _)| path.display().to_string()));
            tracing::warn!(
                "{option} leaves out what has arrived since the job began: {}",
                OneLine(names)
            );
        }
        Ok(Self { sources })
    }

    /// What a job stores of each source, to find the same files again when it resumes.
    pub fn pins(&self) -> Vec<PinnedFile> {
        let pin = |source: &Source| PinnedFile {
            name: source.path.display().to_string(),
            digest: source.digest.clone(),
            cutoff: source.cutoff,
        };
        self.sources.iter().map(pin).collect()
    }

    pub fn digests(&self) -> impl Iterator<Item = &str> {
        self.sources.iter().map(|source| source.digest.as_str())
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.sources.iter().map(|source| source.path.as_path())
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    /// Refuses a file that has changed since it was listed.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        self.sources.iter().try_for_each(Source::check_unchanged)
    }

    /// The location for a message about the data as a whole.
    pub(crate) fn location(&self) -> Location {
        match self.sources.first() {
            Some(source) => Location::file(&source.path),
            None => Location::file(Path::new(&TRAIN_DATA.to_string())),
        }
    }

    pub(super) fn no_records(&self) -> Error {
        self.location().refuse("there are no records; check that this is the right file")
    }
}

impl PinnedFile {
    /// The file's name as the start of a message. A job of format 1 did not store its files' names.
    fn title(&self) -> String {
        if self.name.is_empty() { String::new() } else { format!("{}, ", self.name) }
    }
}

impl Source {
    fn new(path: PathBuf, kind: SourceKind, cutoff: Option<ChangeTime>) -> Result<Self> {
        let mut source = Self {
            path,
            kind,
            cutoff,
            digest: String::new(),
            snapshot: MetadataSnapshot::default(),
        };
        source.snapshot = source.read_snapshot()?;
        if matches!(source.kind, SourceKind::Pictures) && source.path.is_dir() {
            source.cutoff = Some(source.snapshot.last_change);
        }
        Ok(source)
    }

    /// Opens a source and computes its digest. If a folder of pictures does not match `expected` as
    /// a whole, the pictures that arrived after `expected`'s cutoff are left out.
    fn matching(path: PathBuf, kind: SourceKind, expected: Option<&PinnedFile>) -> Result<Self> {
        let mut source = Self::new(path, kind, None)?;
        source.digest = source.hash()?;
        if let Some(expected) = expected.filter(|expected| expected.digest != source.digest)
            && expected.cutoff.is_some()
            && source.cutoff.is_some()
        {
            source = Self::new(source.path, source.kind, expected.cutoff)?;
            source.digest = source.hash()?;
        }
        Ok(source)
    }

    /// The file of labels that belongs to a source of IDX images.
    fn labels(&self) -> Option<&PathBuf> {
        match &self.kind {
            SourceKind::IdxImages { labels } => labels.as_ref(),
            _ => None,
        }
    }

    /// Calls `visit` for each file of the source, with the bytes that precede that file in the
    /// digest.
    fn for_each_file(
        &self,
        mut visit: impl FnMut(&Path, &[u8]) -> std::io::Result<()>,
    ) -> Result<()> {
        let mut visit =
            |path: &Path, prefix: &[u8]| visit(path, prefix).map_err(Error::unreadable(path));
        match &self.kind {
            SourceKind::Generated(_) => Ok(()),
            SourceKind::Pictures => {
                pictures::folder::list(&self.path, self.cutoff)?.try_for_each(|picture| {
                    let picture = picture?;
                    visit(
                        &picture.path,
                        &[picture.class.unwrap_or_default().as_encoded_bytes(), b"/"].concat(),
                    )
                })
            }
            _ => {
                [&self.path].into_iter().chain(self.labels()).try_for_each(|path| visit(path, b""))
            }
        }
    }

    /// Computes the digest by which a job recognises the source.
    fn hash(&self) -> Result<String> {
        let (len, hash) = match &self.kind {
            // Jobs store this text, so the `Debug` output of `Recipe` must not change.
            SourceKind::Generated(recipe) => return Ok(format!("generated {recipe:?}")),
            SourceKind::Text | SourceKind::Parquet => File::open(&self.path)
                .and_then(|file| hash_file(&file))
                .map_err(Error::unreadable(&self.path))?,
            _ => {
                let mut hasher = blake3::Hasher::new();
                self.for_each_file(|path, prefix| {
                    hasher.update(prefix).update_reader(File::open(path)?).map(drop)
                })?;
                (hasher.count(), hasher.finalize())
            }
        };
        Ok(format!("{len} bytes with BLAKE3 {:.32}", hash.to_hex()))
    }

    fn read_snapshot(&self) -> Result<MetadataSnapshot> {
        let (mut hasher, mut last_change) = (blake3::Hasher::new(), ChangeTime::default());
        self.for_each_file(|path, _| {
            let metadata = fs::metadata(path)?;
            let identity_fields = [
                metadata.ino(),
                metadata.size(),
                metadata.mtime() as u64,
                metadata.mtime_nsec() as u64,
            ];
            hasher.update(bytemuck::bytes_of(&identity_fields));
            last_change = last_change.max(ChangeTime::of(&metadata));
            Ok(())
        })?;
        Ok(MetadataSnapshot { identity: hasher.finalize().into(), last_change })
    }

    pub fn check_unchanged(&self) -> Result<()> {
        let is_unchanged = match self.read_snapshot() {
            Ok(snapshot) if snapshot == self.snapshot => true,
            // A new owner or link changes only the ctime, and so does a write that restores the
            // mtime.
            Ok(snapshot) if snapshot.identity == self.snapshot.identity => {
                self.digest.is_empty() || self.hash()? == self.digest
            }
            _ => false,
        };
        if is_unchanged {
            return Ok(());
        }
        Err(Location::file(&self.path).refuse(
            "the file changed while it was read; wait until it is complete, and run the command again",
        ))
    }
}
