//! The job's token: the user's, or beyond loopback a new one in a private file under `--save_dir`.
//!
//! Nodes that share the folder find the same file. Children get the token in their environment,
//! which only their owner can read.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use outrigger_transport::Secret;

use super::given::Given;
use super::plan::Plan;
use outrigger_cluster::Failure;

const FILE_NAME: &str = "token";

pub struct Token {
    pub value: Option<OsString>,
    /// Ours, and not the user's.
    file: Option<PathBuf>,
}

impl Token {
    pub fn find(given: &Given, plan: &Plan) -> Result<Self, Failure> {
        if let Some(token) = given.listener.connection.config().explicit_token()? {
            let token = token.bytes;
            if token.contains(&0) {
                return Err(Failure::usage(
                    "the token holds a zero byte, which no variable can; write it in hexadecimal",
                ));
            }
            return Ok(Self { value: Some(OsString::from_vec(token)), file: None });
        }
        if given.listener.insecure || plan.stays_on_loopback {
            return Ok(Self { value: None, file: None });
        }
        let path = given.save_dir().join(FILE_NAME);
        let token = share(&path).map_err(|cause| {
            Failure::usage(format_args!(
                "cannot keep the job's token in {path:?}: {cause}; give every node one \
                 OUTRIGGER_TOKEN or --token_file"
            ))
        })?;
        tracing::info!(
            "the job's token is in {path:?}; nodes that do not share that folder need one \
             OUTRIGGER_TOKEN or --token_file instead"
        );
        Ok(Self { value: Some(token.into()), file: Some(path) })
    }

    pub fn secret(&self) -> Option<Secret> {
        self.value.as_ref().map(|token| Secret::new(token.as_encoded_bytes()))
    }

    /// So that it does not travel with the finished model.
    pub fn remove_file(&self) {
        if let Some(path) = &self.file {
            let _ = fs::remove_file(path);
        }
    }
}

/// Every node offers a token, and the first to link its file wins. That is atomic on NFS too.
fn share(path: &Path) -> io::Result<String> {
    let folder = path.parent().unwrap_or(Path::new("."));
    super::folder::create(folder)?;
    let mut draft = tempfile::Builder::new().prefix(".token-").tempfile_in(folder)?;
    writeln!(draft, "{}", Secret::random_token())?;
    draft.as_file().sync_all()?;
    let owner = draft.as_file().metadata()?.uid();
    match draft.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => {
            return Err(failure.error);
        }
        _ => {}
    }
    let found = fs::symlink_metadata(path)?;
    if !found.is_file() || found.uid() != owner || found.mode() & 0o077 != 0 {
        return Err(io::Error::other("it is not a file that only this user can read"));
    }
    let text = io::read_to_string(File::open(path)?.take(100))?;
    match text.trim() {
        token if blake3::Hash::from_hex(token).is_ok() => Ok(token.to_owned()),
        _ => Err(io::Error::other("it holds something else")),
    }
}
