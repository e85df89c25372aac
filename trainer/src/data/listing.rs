//! Turns the paths, folders and globs that the user names into a list that is the same on every
//! host.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use super::bytes;
use super::generated::Recipe;
use super::pictures::{self, idx};
use super::walk::{is_hidden, name, walk};
use crate::error::{Error, Location, Result};
use crate::option_names::SAVE_DIR;

/// This many of a folder's files are examined to decide whether it is a folder of pictures.
const FILES_EXAMINED: usize = 1_000;
const WILDCARDS: [char; 3] = ['*', '?', '['];

/// The format of a source, as far as its first bytes show.
#[derive(Clone)]
pub(super) enum SourceKind {
    /// A delimited table, LibSVM or slots.
    Text,
    Parquet,
    IdxImages {
        labels: Option<PathBuf>,
    },
    /// A folder of pictures, or a single picture.
    Pictures,
    Generated(Recipe),
}

/// A file, a folder of pictures or generated data that the user's paths lead to.
pub(super) struct ListedSource {
    pub path: PathBuf,
    /// Whether the user named this path itself, rather than a folder or a pattern that leads to it.
    pub is_named: bool,
    /// The kind is `None` for a file of IDX labels, which is read with its images. An error is
    /// reported only if the file turns out to be part of the job.
    pub kind: Result<Option<SourceKind>>,
}

/// Expands `paths` into sources. A folder or a wildcard that reaches `save_dir` from outside skips
/// it.
pub(super) fn list(paths: &[PathBuf], save_dir: Option<&Path>) -> Result<Vec<ListedSource>> {
    let mut listing = Listing { save_dir, entries: Vec::new() };
    for path in paths {
        let text = path.to_str().filter(|_| !path.exists()).unwrap_or_default();
        if let Some(recipe) = text.strip_prefix("generated:") {
            let recipe = recipe.parse().map_err(|problem| Location::file(path).refuse(problem))?;
            listing.push(path, true, Ok(Some(SourceKind::Generated(recipe))));
        } else if text.contains(WILDCARDS) {
            expand_glob(text, save_dir)?.iter().try_for_each(|path| listing.add(path, false))?;
        } else {
            listing.add(path, true)?;
        }
    }
    Ok(listing.entries)
}

/// Collects the sources while `list` expands the user's paths.
struct Listing<'a> {
    save_dir: Option<&'a Path>,
    entries: Vec<ListedSource>,
}

impl Listing<'_> {
    fn push(&mut self, path: &Path, is_named: bool, kind: Result<Option<SourceKind>>) {
        self.entries.push(ListedSource { path: path.to_owned(), is_named, kind });
    }

    /// Adds a file or a folder. An error is returned at once only if the user named the path.
    /// Otherwise the error is kept in the list.
    fn add(&mut self, path: &Path, is_named: bool) -> Result<()> {
        let added = if path.is_dir() {
            self.add_folder(path, is_named)
        } else {
            match kind_of(path) {
                Ok(kind) => {
                    self.push(path, is_named, Ok(kind));
                    Ok(())
                }
                Err(error) => Err(error),
            }
        };
        match added {
            Err(error) if !is_named => self.push(path, false, Err(error)),
            added => added?,
        }
        Ok(())
    }

    /// Adds a folder of pictures as one source, or else each of the folder's files.
    fn add_folder(&mut self, folder: &Path, is_named: bool) -> Result<()> {
        let save_dir = self.save_dir;
        let files =
            || walk(folder, move |path: &Path| is_marker(path) || is_save_dir(path, save_dir));
        let first_files: Vec<_> = files().take(FILES_EXAMINED).collect();
        if first_files.is_empty() {
            let problem = "the folder holds no data files; check that it is the right one";
            return Err(Location::file(folder).refuse(problem));
        }
        let pictures =
            first_files.iter().flatten().filter(|path| pictures::folder::is_picture(path));
        if pictures.count() * 2 >= first_files.len() {
            self.push(folder, is_named, Ok(Some(SourceKind::Pictures)));
            return Ok(());
        }
        if is_save_dir(folder, save_dir) {
            return Err(Location::file(folder).refuse(format!(
                "this is the {SAVE_DIR}, whose files would be read as data; name the data files \
                 themselves, or save in another folder",
            )));
        }
        for path in files() {
            match path {
                Ok(path) => self.push(&path, false, kind_of(&path)),
                Err(error) => self.push(folder, false, Err(error)),
            }
        }
        Ok(())
    }
}

/// Recognises a file's kind by its first bytes.
fn kind_of(path: &Path) -> Result<Option<SourceKind>> {
    if !fs::metadata(path).map_err(Error::unreadable(path))?.is_file() {
        let problem = "this is a stream, which cannot be read twice; save it to a file";
        return Err(Location::file(path).refuse(problem));
    }
    let start = bytes::magic(path)?;
    Ok(Some(match start.as_slice() {
        // A table's header may begin with the same letters.
        [b'P', b'A', b'R', b'1', rest @ ..] if rest.iter().any(|&byte| byte < b'\t') => {
            SourceKind::Parquet
        }
        [0, 0, 8, 1, ..] => return Ok(None),
        [0, 0, 8, 3, ..] => SourceKind::IdxImages { labels: idx::labels_beside(path) },
        [0xff, 0xd8, 0xff, ..] | [0x89, b'P', b'N', b'G', ..] => SourceKind::Pictures,
        _ if pictures::folder::is_picture(path) => SourceKind::Pictures,
        _ => match bytes::unsupported_format(&start) {
            Some(advice) => return Err(Location::file(path).refuse(advice)),
            None => SourceKind::Text,
        },
    }))
}

/// The paths that match a glob, in sorted order.
fn expand_glob(pattern: &str, save_dir: Option<&Path>) -> Result<Vec<PathBuf>> {
    let location = || Location::file(Path::new(pattern));
    let found = glob::glob(pattern)
        .map_err(|error| location().refuse(format!("{}; correct the pattern", error.msg)))?;
    let literal_prefix =
        Path::new(pattern).ancestors().find(|part| !part.to_string_lossy().contains(WILDCARDS));
    let literal_depth = literal_prefix.map_or(0, depth);
    let is_under_save_dir = |path: &Path| {
        let mut matched = path.ancestors().take_while(|part| depth(part) > literal_depth);
        matched.any(|part| is_save_dir(part, save_dir))
    };
    let mut paths = Vec::new();
    for path in found {
        let path = path.map_err(|error| Error::unreadable(Path::new(pattern))(error.into()))?;
        if !is_marker(&path) && !is_under_save_dir(&path) {
            paths.push(path);
        }
    }
    if paths.is_empty() {
        return Err(location().refuse("no file matches this pattern; check the path"));
    }
    paths.sort();
    Ok(paths)
}

fn depth(path: &Path) -> usize {
    path.components().filter(|part| matches!(part, Component::Normal(_))).count()
}

/// Whether `path` is `save_dir`. The folder is looked up on every call, since a pserver may create
/// the folder at any moment.
fn is_save_dir(path: &Path, save_dir: Option<&Path>) -> bool {
    let identity =
        |path: &Path| fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()));
    save_dir.and_then(identity).is_some_and(|save_dir| identity(path) == Some(save_dir))
}

/// Whether a file is hidden, or is a marker such as Hadoop's and Spark's `_SUCCESS`. A picture is
/// no marker, since cameras use names such as `_DSC0001.jpg`.
fn is_marker(path: &Path) -> bool {
    is_hidden(path) || (name(path).starts_with(b"_") && !pictures::folder::is_picture(path))
}
