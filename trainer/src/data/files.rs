//! A job's data files. They are pinned by their digests, and must not change while they are read.

use std::collections::HashSet;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::generated::Recipe;
use super::listing::{Entry, list};
use super::pictures;
use crate::error::{Error, Location, OneLine, Result, listed};

pub(super) struct Source {
    pub path: PathBuf,
    pub kind: Kind,
    /// A picture that comes or changes after this is not part of the source.
    pub cutoff: Option<ChangeTime>,
    /// Empty unless the source is pinned.
    digest: String,
    stamp: Stamp,
}

pub(super) enum Kind {
    /// A delimited table, LibSVM or slots.
    Text,
    Parquet,
    IdxImages {
        labels: Option<PathBuf>,
    },
    /// A folder of them, or a single one.
    Pictures,
    Generated(Recipe),
}

/// When a file was last written, renamed or linked, by its file system's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ChangeTime(i64, i64);

/// What the file system says of a source's files.
#[derive(Default, PartialEq)]
struct Stamp {
    /// A digest of their inodes, sizes and times of modification.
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

/// Data files in order.
pub(crate) struct Files {
    pub(super) sources: Vec<Source>,
}

impl Files {
    /// The files that `paths` lead to now, without digests.
    pub fn open(paths: &[PathBuf], save_dir: Option<&Path>) -> Result<Self> {
        let (mut sources, mut idx_labels) = (Vec::new(), Vec::new());
        for Entry { path, kind, .. } in list(paths, save_dir)? {
            match kind? {
                Some(kind) => sources.push(Source::new(path, kind, None)?),
                None => idx_labels.push(path),
            }
        }
        let used: HashSet<&PathBuf> = sources.iter().filter_map(Source::labels).collect();
        if let Some(labels) = idx_labels.iter().find(|labels| !used.contains(labels)) {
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

    /// The files of a new job, with their digests.
    pub fn pin(paths: &[PathBuf], save_dir: Option<&Path>) -> Result<Self> {
        let mut files = Self::open(paths, save_dir)?;
        for source in &mut files.sources {
            source.digest = source.hash()?;
        }
        Ok(files)
    }

    /// Finds a job's files again. One that has since arrived in a folder, or under a pattern, is
    /// left out. `flag` and `job` are for the message.
    pub fn find_pinned(
        paths: &[PathBuf],
        save_dir: Option<&Path>,
        pinned: &[PinnedFile],
        flag: impl std::fmt::Display,
        job: &str,
    ) -> Result<Self> {
        let (mut sources, mut others) = (Vec::new(), Vec::<(PathBuf, Result<String>)>::new());
        let mut others_before_match = 0;
        let differs = |number: usize, ours: String| Error::OtherJob {
            job: job.to_owned(),
            setting: format!("{flag} file {}", number + 1),
            theirs: pinned
                .get(number)
                .map_or("unset".to_owned(), |file| format!("{}of {}", file.title(), file.digest)),
            ours,
        };
        for Entry { path, is_named, kind } in list(paths, save_dir)? {
            let Some(kind) = kind.transpose() else { continue };
            let wanted = pinned.get(sources.len());
            if wanted.is_none() && !is_named {
                others.push((path, Ok(String::new())));
                continue;
            }
            match kind.and_then(|kind| Source::matching(path.clone(), kind, wanted)) {
                Ok(source) if wanted.is_some_and(|wanted| wanted.digest == source.digest) => {
                    sources.push(source);
                    others_before_match = others.len();
                }
                found if is_named => {
                    return Err(differs(
                        sources.len(),
                        format!("{}, of {}", path.display(), found?.digest),
                    ));
                }
                found => others.push((path, found.map(|source| source.digest))),
            }
        }
        if sources.len() < pinned.len() {
            // The file of the same name, if there is one, is the one that has changed.
            let name = Path::new(&pinned[sources.len()].name).file_name();
            let candidates = others.drain(others_before_match..);
            let ours = match candidates.min_by_key(|(path, _)| path.file_name() != name) {
                Some((path, digest)) => format!("{}, of {}", path.display(), digest?),
                None => "no such file".to_owned(),
            };
            return Err(differs(sources.len(), ours));
        } else if !others.is_empty() {
            let names = listed(others.iter().map(|(path, _)| path.display().to_string()));
            tracing::warn!(
                "{flag} leaves out what has arrived since the job began: {}",
                OneLine(names)
            );
        }
        Ok(Self { sources })
    }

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

    /// Stands for all the files in a message about the data as a whole.
    pub(crate) fn place(&self) -> Location {
        Location::file(
            self.sources.first().map_or(Path::new("--train_data"), |source| &source.path),
        )
    }

    pub(super) fn no_records(&self) -> Error {
        self.place().refuse("there are no records; check that this is the right file")
    }
}

impl PinnedFile {
    /// A job of format 1 has not kept its files' names.
    fn title(&self) -> String {
        if self.name.is_empty() { String::new() } else { format!("{}, ", self.name) }
    }
}

impl ChangeTime {
    pub(super) fn of(metadata: &Metadata) -> Self {
        Self(metadata.ctime(), metadata.ctime_nsec())
    }
}

impl Source {
    fn new(path: PathBuf, kind: Kind, cutoff: Option<ChangeTime>) -> Result<Self> {
        let mut source =
            Self { path, kind, cutoff, digest: String::new(), stamp: Stamp::default() };
        source.stamp = source.read_stamp()?;
        if matches!(source.kind, Kind::Pictures) && source.path.is_dir() {
            source.cutoff = Some(source.stamp.last_change);
        }
        Ok(source)
    }

    /// With its digest. A folder of pictures is `wanted` either whole, or without later arrivals.
    fn matching(path: PathBuf, kind: Kind, wanted: Option<&PinnedFile>) -> Result<Self> {
        let mut source = Self::new(path, kind, None)?;
        source.digest = source.hash()?;
        if let Some(wanted) = wanted.filter(|wanted| wanted.digest != source.digest)
            && wanted.cutoff.is_some()
            && source.cutoff.is_some()
        {
            source = Self::new(source.path, source.kind, wanted.cutoff)?;
            source.digest = source.hash()?;
        }
        Ok(source)
    }

    fn labels(&self) -> Option<&PathBuf> {
        match &self.kind {
            Kind::IdxImages { labels } => labels.as_ref(),
            _ => None,
        }
    }

    /// Shows `visit` each of its files, with what precedes that file in the digest.
    fn for_each_file(
        &self,
        mut visit: impl FnMut(&Path, &[u8]) -> std::io::Result<()>,
    ) -> Result<()> {
        let mut visit =
            |path: &Path, prefix: &[u8]| visit(path, prefix).map_err(Error::unreadable(path));
        match &self.kind {
            Kind::Generated(_) => Ok(()),
            Kind::Pictures => {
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

    fn hash(&self) -> Result<String> {
        if let Kind::Generated(recipe) = &self.kind {
            return Ok(format!("generated {recipe:?}"));
        }
        let mut hasher = blake3::Hasher::new();
        self.for_each_file(|path, prefix| {
            hasher.update(prefix).update_reader(File::open(path)?).map(drop)
        })?;
        Ok(format!("{} bytes with BLAKE3 {:.32}", hasher.count(), hasher.finalize().to_hex()))
    }

    fn read_stamp(&self) -> Result<Stamp> {
        let (mut hasher, mut last_change) = (blake3::Hasher::new(), ChangeTime::default());
        self.for_each_file(|path, _| {
            let found = fs::metadata(path)?;
            let facts =
                [found.ino(), found.size(), found.mtime() as u64, found.mtime_nsec() as u64];
            hasher.update(bytemuck::bytes_of(&facts));
            last_change = last_change.max(ChangeTime::of(&found));
            Ok(())
        })?;
        Ok(Stamp { identity: hasher.finalize().into(), last_change })
    }

    pub fn check_unchanged(&self) -> Result<()> {
        let is_unchanged = match self.read_stamp() {
            Ok(stamp) if stamp == self.stamp => true,
            // A new owner or link changes only the ctime, and so does a write that restores the mtime.
            Ok(stamp) if stamp.identity == self.stamp.identity => {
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
