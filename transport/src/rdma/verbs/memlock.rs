//! The process's limit on locked memory, which registered blocks and a card's queues count against.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::rdma::RdmaError;

/// How many bytes this process has registered.
pub static REGISTERED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Raises the soft limit to the hard one. Slurm gives a job the soft limit of the host that submitted
/// it, which is often 8 MiB even where the hard limit is unlimited.
pub fn raise_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Memlock);
    // If this fails, the first call that meets the limit explains it.
    let _ = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum });
}

/// Whether `len` more bytes would leave half of the limit for memory that is really needed.
pub fn has_room_to_spare(len: usize) -> bool {
    let wanted = (REGISTERED_BYTES.load(Ordering::Relaxed) + len) as u64;
    getrlimit(Resource::Memlock).current.is_none_or(|limit| wanted <= limit / 2)
}

/// Names the limit, if that is likely why a call on `place` failed to lock `len` more bytes.
pub fn explain(failure: RdmaError, place: &str, len: usize) -> RdmaError {
    let is_about_memory =
        matches!(failure.kind(), ErrorKind::OutOfMemory | ErrorKind::PermissionDenied);
    let limit = match getrlimit(Resource::Memlock).current {
        Some(limit) if is_about_memory => limit,
        _ => return failure.on(place),
    };
    RdmaError::Unavailable(format!(
        "on {place}, {failure}: RDMA needs at least {} bytes of locked memory, and the limit is \
         {limit}; raise it with `ulimit -l unlimited` (Docker: --ulimit memlock=-1; systemd: \
         LimitMEMLOCK=infinity; Slurm: --propagate=NONE)",
        REGISTERED_BYTES.load(Ordering::Relaxed) + len,
    ))
}
