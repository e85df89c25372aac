//! Gets weights into and out of a job, in memory that does not grow with the tables.
//!
//! On the way out, one of the `sources` feeds the writer of a format: `native` (safetensors),
//! `paddle` or `onnx`. On the way in, the reader of one of the first two lists its tensors, and
//! `start` loads them.

pub(crate) mod best_model;
mod export;
mod followed;
mod input;
mod key_index;
mod native;
mod onnx;
mod output;
mod paddle;
mod remote;
mod saved;
mod scoring;
mod sources;
mod start;
mod tables;
mod tensor;
#[cfg(test)]
mod tests;
mod transpose;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use outrigger_pserver::{Client, WarmStart};
use tempfile::NamedTempFile;

pub use self::export::{Export, ExportFormat, ExportPass, Exported, OtherPass};
pub(crate) use self::followed::JobModel;
use self::input::InputFile;
use self::native::{Contents, Safetensors};
use self::output::OutputFile;
pub(crate) use self::remote::upload_model;
pub(crate) use self::saved::SavedModel;
pub use self::scoring::ModelLocation;
pub(crate) use self::scoring::ScoringModel;
use self::sources::LiveSource;
pub use self::start::MissingParameter;
pub(crate) use self::start::{LoadPlan, StartingModel};
pub(crate) use self::tables::FoundRows;
use crate::error::{Error, Result};
use crate::folder::{self, Folder};
use crate::model::{Description, Graph};

/// The file name of a saved model in its folder.
pub(crate) const MODEL_NAME: &str = "model.safetensors";

/// The model file in the folder `path`, if there is one. The folder may be in an object store.
fn model_in(path: &Path) -> Result<Option<PathBuf>> {
    let model = path.join(MODEL_NAME);
    let exists =
        if outrigger_disk::is_url(path) { remote::holds_model(path)? } else { model.exists() };
    Ok(exists.then_some(model))
}

/// Whether `path` holds a job's checkpoints. A store that does not answer is an error, so that it
/// never passes for one without checkpoints.
fn holds_checkpoints(path: &Path) -> Result<bool> {
    if outrigger_disk::is_url(path) {
        return Ok(WarmStart::try_is_in(path)?);
    }
    Ok(WarmStart::is_in(path))
}

/// Writes the job's present weights as safetensors. The file, and its folder if that is new,
/// appear only once it is whole.
///
/// After an [`Error::Storage`] the client can go on training.
pub(crate) fn save(
    client: &mut Client,
    graph: &Graph,
    description: &Description,
    folder: &Folder,
    path: &Path,
) -> Result<()> {
    save_with(folder, path, |output| write_live(client, graph, description, output).map(drop))
}

/// Writes the job's present weights as safetensors, and returns the file's size.
fn write_live(
    client: &mut Client,
    graph: &Graph,
    description: &Description,
    output: &OutputFile<'_>,
) -> Result<u64> {
    let (parameters, seed) = (&graph.parameters, description.seed);
    native::write(&mut LiveSource(client), parameters, seed, Contents::Model, description, output)
}

/// Has `write_model` fill a draft in `folder`, verifies the draft, and gives it the name `path`.
fn save_with(
    folder: &Folder,
    path: &Path,
    mut write_model: impl FnMut(&OutputFile<'_>) -> Result<()>,
) -> Result<()> {
    folder::write_until_intact(|| {
        let draft = folder.draft()?;
        write_model(&OutputFile::new(draft.as_file(), path))?;
        verify(&draft)
            .and_then(|()| publish_in_new_folder(draft, path))
            .map_err(Error::storage(path))
    })
}

/// Reads a model back, so that a job never ends well with a file that fails its checksum.
fn verify(draft: &NamedTempFile) -> io::Result<()> {
    match InputFile::open(draft.path()).and_then(|input| Safetensors::open(input, |_| {})) {
        Ok(model) if model.description().is_some() => Ok(()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "it does not read back intact")),
    }
}

/// Gives `draft` the name `path`, and makes the folder if need be. A failure leaves no new folder.
fn publish_in_new_folder(draft: NamedTempFile, path: &Path) -> io::Result<()> {
    // A full disk may show only now, so sync before making the folder.
    draft.as_file().sync_all()?;
    let new_folder = create_parent(path)?;
    let published = folder::publish(draft, path);
    if published.is_err()
        && let Some(new_folder) = new_folder
    {
        let _ = fs::remove_dir(new_folder);
    }
    published
}

/// Makes the folder that `path` lies in, and returns it. Returns `None` if the folder was there
/// already.
fn create_parent(path: &Path) -> io::Result<Option<&Path>> {
    let parent = folder::parent_of(path);
    if parent.is_dir() {
        return Ok(None);
    }
    fs::create_dir(parent)?;
    outrigger_disk::sync_folder(folder::parent_of(parent))?;
    Ok(Some(parent))
}
