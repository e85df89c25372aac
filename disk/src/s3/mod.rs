//! A prefix in an S3-compatible object store, as a folder whose calls block.
//!
//! Every call has a deadline and hardly retries, so the caller decides how long to keep trying.

mod config;
mod error;
mod read;
mod read_ahead;
mod retry;
mod store;
mod write;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use object_store::path::Path as Key;
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode, PutPayload, UpdateVersion};

use crate::{ContentTag, Files, Listing, NewFile, ObjectFolder, StoredFile};
use config::{Location, Variables};
pub use read_ahead::ReadAheadFolder;
pub use retry::{RetryPolicy, may_pass};
use store::Store;

/// Whether a path is meant as a URL, such as `s3://BUCKET/PREFIX`. It need not be a valid one.
pub fn is_url(path: &Path) -> bool {
    let scheme = path.to_str().and_then(|text| text.split_once("://"));
    scheme.is_some_and(|(scheme, _)| scheme.bytes().all(|byte| byte.is_ascii_alphanumeric()))
}

/// Fails with `InvalidInput` unless `url` has the form `s3://BUCKET/PREFIX`.
pub fn check_url(url: &str) -> io::Result<()> {
    Location::parse(url).map(drop)
}

/// Opens `s3://BUCKET/PREFIX` with the keys, region and endpoint of the `AWS_*` variables. It sends
/// no request, and fails with `InvalidInput` if the URL or a variable is bad.
///
/// The folder's calls fail with these kinds of error. No message holds a key.
///
/// | Kind | Cause | Retrying helps |
/// |---|---|---|
/// | `NotFound` | The object is missing, or was replaced while it was being read | No |
/// | `PermissionDenied` | The store refused the keys | No |
/// | `InvalidInput` | The bucket is missing or in another region, or the store has no conditional writes | No |
/// | Any other | The store is slow, absent or failing | Yes |
pub fn open_url(url: &str) -> io::Result<Arc<dyn ObjectFolder>> {
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    open_url_with(url, variables)
}

/// Like [`open_url`], for a reader that makes small reads and does not retry. The folder is
/// a [`ReadAheadFolder`] that repeats a failed call for 15 s.
pub fn open_url_for_reading(url: &Path) -> io::Result<Arc<dyn Files>> {
    let policy = RetryPolicy::new(Duration::from_secs(15));
    Ok(Arc::new(ReadAheadFolder::new(open_url(&url.to_string_lossy())?, policy)))
}

/// Like [`open_url`], with `variables` in place of the process's environment.
pub fn open_url_with(
    url: &str,
    variables: impl IntoIterator<Item = (String, String)>,
) -> io::Result<Arc<dyn ObjectFolder>> {
    let Location { bucket, prefix } = Location::parse(url)?;
    let store = Arc::new(Store::new(&bucket, &Variables::new(variables))?);
    Ok(Arc::new(Prefix { store, url: url.trim_end_matches('/').into(), prefix }))
}

/// The objects whose keys start with one prefix.
struct Prefix {
    store: Arc<Store>,
    url: PathBuf,
    prefix: Key,
}

impl Prefix {
    fn key(&self, name: &str) -> Key {
        self.prefix.clone().join(name)
    }

    /// Writes an object, and returns its new tag, or `None` if the condition of `mode` did not hold.
    fn put(&self, name: &str, bytes: &[u8], mode: PutMode) -> io::Result<Option<ContentTag>> {
        let (key, payload) = (self.key(name), PutPayload::from(bytes.to_vec()));
        let written = self.store.call(|client| async move {
            let put = || client.put_opts(&key, payload.clone(), mode.clone().into());
            // MinIO resets a connection after refusing a condition, which fails the next request.
            // The client repeats other requests by itself, but no conditional write.
            let outcome = match put().await {
                Err(error) if error::is_unanswered(&error) => put().await,
                outcome => outcome,
            };
            match outcome {
                Err(error @ (Error::AlreadyExists { .. } | Error::Precondition { .. }))
                    if !error::is_permanent(&error) =>
                {
                    Ok(None)
                }
                outcome => outcome.map(Some),
            }
        })?;
        written.map(|written| content_tag(written.e_tag)).transpose()
    }

    /// Some stores ignore the condition of a write. This finds them out by trying to create an
    /// object that has just been written, with the same bytes.
    fn check_conditional_writes(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        if !self.store.honours_conditions.load(Ordering::Relaxed) {
            match self.put(name, bytes, PutMode::Create) {
                Ok(Some(_)) => return Err(error::no_conditional_writes()),
                Ok(None) => self.store.honours_conditions.store(true, Ordering::Relaxed),
                Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
                // The caller's own write has succeeded. The next one checks again.
                Err(_) => {}
            }
        }
        Ok(())
    }
}

impl Files for Prefix {
    fn path(&self) -> &Path {
        &self.url
    }

    fn list(&self) -> io::Result<Listing> {
        let prefix = self.prefix.clone();
        let mut found = self
            .store
            .call(|client| async move { client.list_with_delimiter(Some(&prefix)).await })?;
        // Some tools mark a folder with an empty object that has the folder's own key.
        found.objects.retain(|object| object.location != self.prefix);
        let name = |key: &Key| key.filename().map(str::to_owned);
        let files =
            found.objects.iter().filter_map(|file| Some((name(&file.location)?, file.size)));
        let folders = found.common_prefixes.iter().filter_map(name);
        Ok(Listing { files: files.collect(), folders: folders.collect() })
    }

    fn subfolder(&self, name: &str) -> Arc<dyn Files> {
        self.object_folder(name)
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn StoredFile>> {
        Ok(Arc::new(read::Object::open(self.store.clone(), self.key(name))?))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        Ok(Box::new(write::NewObject::new(self.store.clone(), self.key(name))))
    }

    fn rename(&self, _from: &str, _to: &str) -> io::Result<()> {
        Err(io::Error::new(ErrorKind::Unsupported, "an object store cannot rename"))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let key = self.key(name);
        match self.store.call(|client| async move { client.delete(&key).await }) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

impl ObjectFolder for Prefix {
    fn object_folder(&self, name: &str) -> Arc<dyn ObjectFolder> {
        let store = self.store.clone();
        Arc::new(Self { store, url: self.url.join(name), prefix: self.key(name) })
    }

    fn read_tagged(&self, name: &str) -> io::Result<Option<(Vec<u8>, ContentTag)>> {
        let key = self.key(name);
        let read = self.store.call(|client| async move {
            let object = client.get(&key).await?;
            let tag = object.meta.e_tag.clone();
            Ok((object.bytes().await?, tag))
        });
        match read {
            Ok((bytes, tag)) => Ok(Some((bytes.into(), content_tag(tag)?))),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn write_if(
        &self,
        name: &str,
        bytes: &[u8],
        expected: Option<&ContentTag>,
    ) -> io::Result<Option<ContentTag>> {
        let mode = match expected {
            None => PutMode::Create,
            // Some releases of MinIO take the condition as met when the object is missing.
            Some(_) if self.read_tagged(name)?.is_none() => return Ok(None),
            Some(ContentTag(tag)) => {
                PutMode::Update(UpdateVersion { e_tag: Some(tag.clone()), version: None })
            }
        };
        let tag = self.put(name, bytes, mode)?;
        if tag.is_some() {
            self.check_conditional_writes(name, bytes)?;
        }
        Ok(tag)
    }
}

fn content_tag(e_tag: Option<String>) -> io::Result<ContentTag> {
    e_tag.map(ContentTag).ok_or_else(error::no_conditional_writes)
}
