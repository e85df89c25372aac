//! Turns the paths, folders and globs that the user names into a list that is the same on every host.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use super::bytes;
use super::generated::Recipe;
use super::pictures::{self, idx};
use super::walk::{is_hidden, name, walk};
use crate::error::{Error, Place, Result};

/// This many of a folder's files decide whether it is one of pictures.
const FILES_EXAMINED: usize = 1_000;
const WILDCARDS: [char; 3] = ['*', '?', '['];

pub(super) struct Source {
    pub path: PathBuf,
    pub kind: Kind,
}

pub(super) enum Kind {
    /// A table or LibSVM.
    Text,
    Parquet,
    IdxImages {
        labels: Option<PathBuf>,
    },
    /// A folder of them, or a single one.
    Pictures,
    Generated(Recipe),
}

/// Data files in order, and a digest of each one's bytes.
pub(crate) struct Files {
    pub(super) sources: Vec<Source>,
    pub(super) digests: Vec<String>,
}

impl Files {
    /// A folder or a wildcard that reaches `save_dir` from outside passes over it.
    pub fn digest(paths: &[PathBuf], save_dir: Option<&Path>) -> Result<Self> {
        let sources = expand(paths, save_dir)?;
        let digests = sources.iter().map(Source::digest).collect::<Result<_>>()?;
        Ok(Self { sources, digests })
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Path, &str)> {
        let paths = self.sources.iter().map(|source| source.path.as_path());
        paths.zip(self.digests.iter().map(String::as_str))
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    /// Stands for all the files in a message about the data as a whole.
    pub(super) fn place(&self) -> Place {
        Place::file(self.sources.first().map_or(Path::new("--train_data"), |source| &source.path))
    }

    pub(super) fn no_records(&self) -> Error {
        self.place().refuse("there are no records; check that this is the right file")
    }
}

impl Source {
    fn digest(&self) -> Result<String> {
        let mut hasher = blake3::Hasher::new();
        match &self.kind {
            Kind::Generated(recipe) => return Ok(format!("generated {recipe:?}")),
            Kind::Text | Kind::Parquet => hash_file(&self.path, &mut hasher)?,
            Kind::IdxImages { labels } => [&self.path]
                .into_iter()
                .chain(labels)
                .try_for_each(|path| hash_file(path, &mut hasher))?,
            Kind::Pictures => {
                for picture in pictures::folder::list(&self.path)? {
                    let picture = picture?;
                    hasher.update(picture.class.unwrap_or_default().as_encoded_bytes());
                    hash_file(&picture.path, hasher.update(b"/"))?;
                }
            }
        }
        Ok(format!("{} bytes with BLAKE3 {:.32}", hasher.count(), hasher.finalize().to_hex()))
    }
}

fn hash_file(path: &Path, hasher: &mut blake3::Hasher) -> Result<()> {
    let hashed = File::open(path).and_then(|file| hasher.update_reader(file));
    hashed.map(drop).map_err(Error::unreadable(path))
}

pub(super) fn expand(paths: &[PathBuf], save_dir: Option<&Path>) -> Result<Vec<Source>> {
    let mut found = Found { save_dir, ..Found::default() };
    for path in paths {
        let text = path.to_str().filter(|_| !path.exists()).unwrap_or_default();
        if let Some(recipe) = text.strip_prefix("generated:") {
            let recipe = recipe.parse().map_err(|problem| Place::file(path).refuse(problem))?;
            found.push(path, Kind::Generated(recipe));
        } else if text.contains(WILDCARDS) {
            matches(text, save_dir)?.iter().try_for_each(|path| found.add(path))?;
        } else {
            found.add(path)?;
        }
    }
    found.finish()
}

#[derive(Default)]
struct Found<'a> {
    save_dir: Option<&'a Path>,
    sources: Vec<Source>,
    idx_labels: Vec<PathBuf>,
}

impl Found<'_> {
    fn push(&mut self, path: &Path, kind: Kind) {
        self.sources.push(Source { path: path.to_owned(), kind });
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let metadata = fs::metadata(path).map_err(Error::unreadable(path))?;
        if metadata.is_dir() {
            return self.add_folder(path);
        } else if !metadata.is_file() {
            let problem = "this is a stream, which cannot be read twice; save it to a file";
            return Err(Place::file(path).refuse(problem));
        }
        match bytes::magic(path)?.as_slice() {
            // Then comes a page's header, or in a file without rows the footer.
            [b'P', b'A', b'R', b'1', 0..=0x1f, ..] => self.push(path, Kind::Parquet),
            [0, 0, 8, 1, ..] => self.idx_labels.push(path.to_owned()),
            [0, 0, 8, 3, ..] => {
                self.push(path, Kind::IdxImages { labels: idx::labels_beside(path) })
            }
            [0xff, 0xd8, 0xff, ..] | b"\x89PNG\r\n\x1a\n" => self.push(path, Kind::Pictures),
            _ if pictures::folder::is_picture(path) => self.push(path, Kind::Pictures),
            _ => self.push(path, Kind::Text),
        }
        Ok(())
    }

    fn add_folder(&mut self, folder: &Path) -> Result<()> {
        let save_dir = self.save_dir;
        let files =
            || walk(folder, move |path: &Path| is_marker(path) || is_save_dir(path, save_dir));
        let first = files().take(FILES_EXAMINED).collect::<Result<Vec<_>>>()?;
        if first.is_empty() {
            let problem = "the folder holds no data files; check that it is the right one";
            return Err(Place::file(folder).refuse(problem));
        }
        if first.iter().filter(|path| pictures::folder::is_picture(path)).count() * 2 >= first.len()
        {
            self.push(folder, Kind::Pictures);
            return Ok(());
        }
        if is_save_dir(folder, save_dir) {
            return Err(Place::file(folder).refuse(
                "this is the --save_dir, whose files would be read as data; name the data files \
                 themselves, or save in another folder",
            ));
        }
        files().try_for_each(|path| self.add(&path?))
    }

    /// A file of IDX labels may be named too, but is read with its images.
    fn finish(self) -> Result<Vec<Source>> {
        let used = self.sources.iter().filter_map(|source| match &source.kind {
            Kind::IdxImages { labels } => labels.as_ref(),
            _ => None,
        });
        let used: HashSet<&PathBuf> = used.collect();
        match self.idx_labels.iter().find(|labels| !used.contains(labels)) {
            Some(labels) => Err(Place::file(labels).refuse(
                "this IDX file holds only labels; name the images beside it, whose name has \
                 \"images\" and \"idx3\" where this has \"labels\" and \"idx1\"",
            )),
            None => Ok(self.sources),
        }
    }
}

fn matches(pattern: &str, save_dir: Option<&Path>) -> Result<Vec<PathBuf>> {
    let place = || Place::file(Path::new(pattern));
    let found = glob::glob(pattern)
        .map_err(|error| place().refuse(format!("{}; correct the pattern", error.msg)))?;
    let literal =
        Path::new(pattern).ancestors().find(|part| !part.to_string_lossy().contains(WILDCARDS));
    let literal_depth = literal.map_or(0, depth);
    let is_output = |path: &Path| {
        let mut matched = path.ancestors().take_while(|part| depth(part) > literal_depth);
        matched.any(|part| is_save_dir(part, save_dir))
    };
    let mut paths = Vec::new();
    for path in found {
        let path = path.map_err(|error| Error::unreadable(Path::new(pattern))(error.into()))?;
        paths.extend(Some(path).filter(|path| !is_marker(path) && !is_output(path)));
    }
    if paths.is_empty() {
        return Err(place().refuse("no file matches this pattern; check the path"));
    }
    paths.sort();
    Ok(paths)
}

fn depth(path: &Path) -> usize {
    path.components().filter(|part| matches!(part, Component::Normal(_))).count()
}

/// Asked afresh each time, since a pserver may make the folder at any moment.
fn is_save_dir(path: &Path, save_dir: Option<&Path>) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    save_dir.and_then(identity).is_some_and(|save_dir| identity(path) == Some(save_dir))
}

/// Hadoop and Spark leave `_SUCCESS` and the like, but cameras name pictures `_DSC0001.jpg`.
fn is_marker(path: &Path) -> bool {
    is_hidden(path) || (name(path).starts_with(b"_") && !pictures::folder::is_picture(path))
}
