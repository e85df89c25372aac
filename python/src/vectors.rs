//! Picks vector instructions at run time, and asks the processor for memory early.

/// Runs `work` with this host's widest SIMD instructions. Only code inlined into `work` uses them.
#[inline(always)]
pub fn with_widest_simd<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// Starts to load the `len` values from `start` into the cache. They may lie beyond the slice.
#[inline(always)]
pub fn prefetch(values: &[f32], start: usize, len: usize) {
    const VALUES_IN_CACHE_LINE: usize = 16;
    for line in 0..len.div_ceil(VALUES_IN_CACHE_LINE) {
        let _address = values.as_ptr().wrapping_add(start + line * VALUES_IN_CACHE_LINE);
        #[cfg(target_arch = "x86_64")]
        #[allow(unsafe_code)]
        // SAFETY: every x86-64 processor has this instruction, and it never faults.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
        }
    }
}
