//! Shows AddressSanitizer which parts of a pool's memory are free, under `--cfg tensorpool_asan`.

#![allow(unsafe_code)]

#[cfg(tensorpool_asan)]
unsafe extern "C" {
    safe fn __asan_poison_memory_region(start: *const u8, bytes: usize);
    safe fn __asan_unpoison_memory_region(start: *const u8, bytes: usize);
}

/// Makes any access to the range an error.
#[inline(always)]
pub(crate) fn poison(_start: *const u8, _bytes: usize) {
    #[cfg(tensorpool_asan)]
    __asan_poison_memory_region(_start, _bytes);
}

/// Undoes [`poison`].
#[inline(always)]
pub(crate) fn unpoison(_start: *const u8, _bytes: usize) {
    #[cfg(tensorpool_asan)]
    __asan_unpoison_memory_region(_start, _bytes);
}
