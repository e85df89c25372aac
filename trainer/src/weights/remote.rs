//! Model files in an object store: finds and opens one by its URL, and uploads a job's own.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use outrigger_disk::{Files, RetryPolicy, StoredFile};

use super::MODEL_NAME;
use crate::error::{Error, Location, Result};
use crate::options::ObjectStore;

/// Whether the folder at `url` holds a model file.
pub fn holds_model(url: &Path) -> Result<bool> {
    let listing = open_folder(url)?.list().map_err(store_error("list", url))?;
    Ok(listing.files.contains_key(MODEL_NAME))
}

/// Opens the object at `url`.
pub fn open(url: &Path) -> Result<Arc<dyn StoredFile>> {
    let missing = || Location::file(url).refuse("there is no model or job there; check the URL");
    let text = url.to_string_lossy();
    let (folder, name) = text.trim_end_matches('/').rsplit_once('/').ok_or_else(missing)?;
    // A URL that names only a bucket has no folder above it.
    if !outrigger_disk::is_url(Path::new(folder)) {
        return Err(missing());
    }
    match open_folder(Path::new(folder))?.open(name) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(missing()),
        outcome => outcome.map_err(store_error("open", url)),
    }
}

/// Copies the model at `path` to the job's prefix. The object appears whole or not at all.
pub fn upload_model(path: &Path, store: &ObjectStore) -> Result<()> {
    let url = &Path::new(&store.url).join(MODEL_NAME);
    let prefix = outrigger_disk::open_url(&store.url).map_err(store_error("write", url))?;
    let copy = || {
        let mut object = prefix.create(MODEL_NAME)?;
        io::copy(&mut File::open(path)?, &mut object)?;
        object.sync()
    };
    RetryPolicy::new(store.timeout).run(url, copy).map_err(store_error("write", url))?;
    tracing::info!("stored the model as {}", Location::file(url));
    Ok(())
}

/// For `map_err`: the store would not `action` the object or the folder at `url`.
pub fn store_error(action: &'static str, url: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| outrigger_pserver::Error::ObjectStore { action, url: url.into(), cause }.into()
}

fn open_folder(url: &Path) -> Result<Arc<dyn Files>> {
    outrigger_disk::open_url_for_reading(url).map_err(store_error("open", url))
}
