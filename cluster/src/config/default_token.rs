//! Keeps each Unix user's default token in a file that only that user can read.
//!
//! All of one user's processes must find the same file, so its place depends on the effective user
//! id alone, and not on `HOME`, `TMPDIR` or the XDG variables. The places are, in order:
//!
//! 1. `.outrigger/token` in the home folder that the user database names, if the user owns that.
//! 2. `outrigger-token-UID-N/token` in `/tmp`, and then in `/dev/shm`, as containers need.
//!
//! A token that exists in any place is used. Otherwise the first place that can hold one gets it.
//! Other users can make names in the shared folders, so only a folder that this user owns counts
//! there, and `N` is the first number that nobody else has taken.

use std::ffi::{CStr, OsStr};
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{env, ptr};

use crate::files;

/// Names the one folder to use in place of all others. Tests keep their token apart with it.
const FOLDER_VARIABLE: &str = "OUTRIGGER_TOKEN_DIR";
const HOME_SUBFOLDER: &str = ".outrigger";
const SHARED_FOLDERS: [&str; 2] = ["/tmp", "/dev/shm"];
const FILE_NAME: &str = "token";
/// The permission bits of the group and of other users.
const NOT_OWNER: u32 = 0o077;

/// Why there is no default token. Each message ends in a remedy.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("the default token {path:?} {flaw}; remove it to have a new one made")]
    Untrusted { path: PathBuf, flaw: &'static str },
    #[error("cannot read the default token {path:?}: {cause}; remove it to have a new one made")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("cannot make a default token ({0}); make one of these folders writable")]
    NoPlace(String),
}

/// A place where the token may be.
enum TokenLocation {
    /// A folder that other users cannot write to, and that may not exist yet.
    Private(PathBuf),
    /// A folder that all users can write to, in which this user needs a folder of their own.
    Shared(PathBuf),
}

/// Returns the token and the file that holds it. The first call creates both.
pub fn find_or_create() -> Result<(String, PathBuf), Problem> {
    let user = rustix::process::geteuid().as_raw();
    find_or_create_in(&locations(user), user)
}

/// The places where the token of `user` may be, in order of preference.
fn locations(user: u32) -> Vec<TokenLocation> {
    if let Some(folder) = env::var_os(FOLDER_VARIABLE).filter(|folder| !folder.is_empty()) {
        return vec![TokenLocation::Private(folder.into())];
    }
    let mut locations = Vec::new();
    if let Some(home) = home_folder(user)
        && fs::metadata(&home).is_ok_and(|home| home.uid() == user && home.mode() & 0o002 == 0)
    {
        locations.push(TokenLocation::Private(home.join(HOME_SUBFOLDER)));
    }
    locations.extend(SHARED_FOLDERS.map(|folder| TokenLocation::Shared(folder.into())));
    locations
}

fn find_or_create_in(locations: &[TokenLocation], user: u32) -> Result<(String, PathBuf), Problem> {
    if let Some(found) = find(locations, user)? {
        return Ok(found);
    }
    let mut failures = Vec::new();
    for location in locations {
        if let Err(cause) =
            location.create_folder(user).and_then(|folder| write_token_if_absent(&folder, user))
        {
            let (TokenLocation::Private(path) | TokenLocation::Shared(path)) = location;
            failures.push(format!("in {path:?}: {cause}"));
        }
        // Another process's token may have won, here or in an earlier place.
        if let Some(found) = find(locations, user)? {
            return Ok(found);
        }
    }
    Err(Problem::NoPlace(failures.join("; ")))
}

/// The first token that exists in any of `locations`, and its file.
fn find(locations: &[TokenLocation], user: u32) -> Result<Option<(String, PathBuf)>, Problem> {
    for folder in locations.iter().flat_map(|location| location.folders(user)) {
        let path = folder.join(FILE_NAME);
        if let Some(token) = read(&path, user)? {
            return Ok(Some((token, path)));
        }
    }
    Ok(None)
}

impl TokenLocation {
    /// The folders that may hold the user's token, in an order on which all processes agree.
    fn folders(&self, user: u32) -> Vec<PathBuf> {
        let shared = match self {
            Self::Private(folder) => return vec![folder.clone()],
            Self::Shared(shared) => shared,
        };
        // The whole folder is listed, since another user may have given up a lower number.
        let prefix = shared_prefix(user);
        let mut own = Vec::new();
        for entry in fs::read_dir(shared).into_iter().flatten().flatten() {
            let has_prefix = entry.file_name().as_bytes().starts_with(prefix.as_bytes());
            if has_prefix && is_own_folder(&entry.path(), user) {
                own.push(entry.path());
            }
        }
        // The first name needs no listing, which some hosts forbid.
        let first = shared.join(format!("{prefix}0"));
        if own.is_empty() && is_own_folder(&first, user) {
            own.push(first);
        }
        own.sort();
        own
    }

    /// Returns the user's folder at this location, after creating it if necessary.
    fn create_folder(&self, user: u32) -> io::Result<PathBuf> {
        let shared = match self {
            Self::Private(folder) => {
                DirBuilder::new().mode(0o700).recursive(true).create(folder)?;
                return Ok(folder.clone());
            }
            Self::Shared(shared) => shared,
        };
        if let Some(existing) = self.folders(user).into_iter().next() {
            return Ok(existing);
        }
        let mut number = 0u64;
        loop {
            let folder = shared.join(format!("{}{number}", shared_prefix(user)));
            match DirBuilder::new().mode(0o700).create(&folder) {
                Ok(()) => return Ok(folder),
                Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(cause),
                Err(_) if is_own_folder(&folder, user) => return Ok(folder),
                Err(_) => number += 1,
            }
        }
    }
}

fn shared_prefix(user: u32) -> String {
    format!("outrigger-token-{user}-")
}

/// Whether `path` is a folder, and no link to one, that only `user` can change.
fn is_own_folder(path: &Path, user: u32) -> bool {
    fs::symlink_metadata(path)
        .is_ok_and(|found| found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0)
}

/// Puts a new token in `folder`, unless one is there.
fn write_token_if_absent(folder: &Path, user: u32) -> io::Result<()> {
    let draft = tempfile::Builder::new().prefix(".token-").tempfile_in(folder)?;
    if flaw(&draft.as_file().metadata()?, user).is_some() {
        return Err(io::Error::other("its file system does not keep files private"));
    }
    files::publish_new_token(draft, &folder.join(FILE_NAME))
}

/// Reads and checks a token file. Returns `None` if there is no such file, or if a folder on the
/// way is closed to this user.
fn read(path: &Path, user: u32) -> Result<Option<String>, Problem> {
    use ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    let unreadable = |cause| Problem::Unreadable { path: path.to_owned(), cause };
    let untrusted = |flaw| Problem::Untrusted { path: path.to_owned(), flaw };
    let check = |found: Metadata| flaw(&found, user).map_or(Ok(()), |flaw| Err(untrusted(flaw)));

    match fs::symlink_metadata(path) {
        Ok(found) => check(found)?,
        Err(cause) if matches!(cause.kind(), NotFound | NotADirectory | PermissionDenied) => {
            return Ok(None);
        }
        Err(cause) => return Err(unreadable(cause)),
    }
    // The name may have been replaced since, so the open file is checked again.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags).open(path).map_err(unreadable)?;
    check(file.metadata().map_err(unreadable)?)?;
    let mut content = Vec::new();
    file.take(100).read_to_end(&mut content).map_err(unreadable)?;
    match str::from_utf8(content.trim_ascii()) {
        Ok(token) if blake3::Hash::from_hex(token).is_ok() => Ok(Some(token.to_owned())),
        _ => Err(untrusted("does not hold 64 hexadecimal digits")),
    }
}

/// Why another user may know or have chosen the file's content.
fn flaw(file: &Metadata, user: u32) -> Option<&'static str> {
    if file.is_symlink() {
        Some("is a symbolic link")
    } else if !file.is_file() {
        Some("is not a plain file")
    } else if file.uid() != user {
        Some("belongs to another user")
    } else if file.mode() & NOT_OWNER != 0 {
        Some("is open to other users")
    } else {
        None
    }
}

/// The home folder in the user database, which may be a directory service such as LDAP.
#[allow(unsafe_code)]
fn home_folder(user: u32) -> Option<PathBuf> {
    let mut entry = MaybeUninit::<libc::passwd>::uninit();
    let mut strings = vec![0; 64 << 10];
    let mut found = ptr::null_mut();
    // SAFETY: each pointer is to memory that is writable for the length given and outlives the call.
    let status = unsafe {
        libc::getpwuid_r(user, entry.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &mut found)
    };
    if status != 0 || found.is_null() {
        return None;
    }
    // SAFETY: a result that is not null means that the call has filled in `entry`.
    let home = unsafe { entry.assume_init() }.pw_dir;
    if home.is_null() {
        return None;
    }
    // SAFETY: `home` points to a string with a final zero inside `strings`, which is still alive.
    let home = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(home) }.to_bytes()));
    home.is_absolute().then(|| home.to_owned())
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    fn current_user() -> u32 {
        rustix::process::geteuid().as_raw()
    }

    #[test]
    fn racing_first_uses_agree_on_a_private_file() {
        for make in [TokenLocation::Private, TokenLocation::Shared] {
            let folder = tempfile::tempdir().unwrap();
            let (locations, barrier) = ([make(folder.path().into())], Barrier::new(8));
            let race = || {
                barrier.wait();
                find_or_create_in(&locations, current_user()).unwrap()
            };
            let found = thread::scope(|scope| {
                [(); 8].map(|()| scope.spawn(race)).map(|thread| thread.join().unwrap())
            });
            assert!(found.iter().all(|other| *other == found[0]));
            let path = &found[0].1;
            assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
            assert_eq!(path.parent().unwrap().read_dir().unwrap().count(), 1);
        }
    }

    #[test]
    fn a_token_in_a_later_place_is_kept_once_an_earlier_place_is_usable() {
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().join("home");
        fs::write(&home, "no folder").unwrap();
        let locations = [
            TokenLocation::Private(home.join(HOME_SUBFOLDER)),
            TokenLocation::Shared(folder.path().into()),
        ];
        let first = find_or_create_in(&locations, current_user()).unwrap();
        fs::remove_file(&home).unwrap();
        assert_eq!(find_or_create_in(&locations, current_user()).unwrap(), first);
    }

    #[test]
    fn names_that_are_taken_in_a_shared_folder_are_passed_over_for_good() {
        let shared = tempfile::tempdir().unwrap();
        let name =
            |number| shared.path().join(format!("{}{number}", shared_prefix(current_user())));
        symlink(shared.path(), name(0)).unwrap();
        fs::create_dir(name(1)).unwrap();
        fs::set_permissions(name(1), Permissions::from_mode(0o777)).unwrap();
        let locations = [TokenLocation::Shared(shared.path().into())];
        let first = find_or_create_in(&locations, current_user()).unwrap();
        assert_eq!(first.1, name(2).join(FILE_NAME));
        fs::remove_file(name(0)).unwrap();
        assert_eq!(find_or_create_in(&locations, current_user()).unwrap(), first);
    }

    #[test]
    fn a_file_that_others_may_know_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let locations = [TokenLocation::Private(folder.path().into())];
        let (_, path) = find_or_create_in(&locations, current_user()).unwrap();
        let refusal = |user| find_or_create_in(&locations, user).unwrap_err().to_string();
        assert!(refusal(current_user() + 1).contains("belongs to another user; remove it"));
        fs::write(&path, "short").unwrap();
        assert!(refusal(current_user()).contains("does not hold 64"));
        fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
        assert!(refusal(current_user()).contains("is open to other users"));
        fs::remove_file(&path).unwrap();
        symlink("elsewhere", &path).unwrap();
        assert!(refusal(current_user()).contains("is a symbolic link"));
    }
}
