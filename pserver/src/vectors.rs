//! Picks vector instructions at run time.

/// Runs `work` with the widest vectors of this host. Only code that is inlined into it gets them.
#[inline(always)]
pub fn widest<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}
