//! Picks vector instructions at run time.

/// Runs `work` with this host's widest SIMD instructions. Only code inlined into `work` uses them.
#[inline(always)]
pub fn with_widest_simd<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}
