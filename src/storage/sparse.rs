//! Clearing and copying the system's memory without bringing in pages that nobody wrote.
//!
//! Residency only chooses between ways to get the same contents: a page that is absent may be in
//! swap, and one that is resident may be the shared page of zeros.

#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    hint::black_box,
    ops::Range,
};

#[cfg(any(loom, not(any(target_os = "linux", target_os = "android"))))]
use super::density::{brings_in_pages, dense_pages};
#[cfg(all(not(loom), any(target_os = "linux", target_os = "android")))]
use super::os::faults::{brings_in_pages, dense_pages};
use super::{os, paging::Released};
use crate::base::{
    error::{StorageError, StorageErrorKind},
    settings::{BLOCK_BYTES, COPY_STEP_BYTES, HUGE_VECTOR_BYTES},
};

pub(crate) const LOST: StorageError =
    StorageError::fixed(StorageErrorKind::OutOfMemory, "the system could not renew released pages");

/// The offsets of the whole pages among `bytes` at `start`.
fn whole_pages(start: *mut u8, bytes: usize) -> Range<usize> {
    let page_bytes = os::page_bytes();
    let first = (start.addr().wrapping_neg() % page_bytes).min(bytes);
    first..first + (bytes - first) / page_bytes * page_bytes
}

/// How many of the `bytes` at `start` come before the first stretch that is not mostly resident. None do
/// if the system does not tell.
///
/// # Safety
///
/// As for [`thin`].
unsafe fn dense_bytes(start: *mut u8, bytes: usize) -> usize {
    let page_bytes = os::page_bytes();
    let whole = whole_pages(start, bytes);
    let pages = whole.len() / page_bytes;
    if pages == 0 {
        return bytes;
    }
    // SAFETY: these are whole pages within the bytes, which are the caller's alone.
    let dense = unsafe { dense_pages(start.add(whole.start), pages) }.unwrap_or(0);
    if dense == pages { bytes } else { whole.start + dense * page_bytes }
}

/// Whether a vector of `bytes` at `start` is large and written to its end, and so should grow in huge pages.
///
/// # Safety
///
/// As for [`thin`].
pub(crate) unsafe fn is_full(start: *mut u8, bytes: u64) -> bool {
    if bytes < HUGE_VECTOR_BYTES {
        return false;
    }
    // SAFETY: the last step is within the bytes, which are the caller's alone.
    unsafe {
        let last_step = start.add(bytes as usize - COPY_STEP_BYTES);
        dense_bytes(last_step, COPY_STEP_BYTES) == COPY_STEP_BYTES
    }
}

/// Gives back the whole pages after the dense ones, and returns their offsets.
///
/// # Errors
///
/// The memory must then never be used or freed.
///
/// # Safety
///
/// The bytes are committed memory of a system's mapping, and the caller's alone.
pub(crate) unsafe fn thin(start: *mut u8, bytes: usize) -> Result<Range<usize>, StorageError> {
    // SAFETY: the bytes are committed, and the caller's alone.
    let dense = unsafe { dense_bytes(start, bytes) };
    // SAFETY: the rest is within the bytes, which are the caller's alone.
    let rest = unsafe { discard(start.add(dense), bytes - dense) }?;
    Ok(dense + rest.start..dense + rest.end)
}

/// Gives back the whole pages, and returns the offsets of those that went.
///
/// # Safety
///
/// As for [`thin`].
unsafe fn discard(start: *mut u8, bytes: usize) -> Result<Range<usize>, StorageError> {
    let pages = whole_pages(start, bytes);
    if pages.is_empty() {
        return Ok(bytes..bytes);
    }
    // SAFETY: these are whole pages within the bytes, which are the caller's alone.
    match unsafe { os::discard(start.add(pages.start), pages.len()) } {
        Released::Yes => Ok(pages),
        Released::No => Ok(bytes..bytes),
        Released::Lost => Err(LOST),
    }
}

/// Sets any host memory to zero: with [`clear`] if it is larger than a block and `is_paged`, which means
/// that it is the system's, or else with plain writes.
///
/// # Errors
///
/// As [`thin`].
///
/// # Safety
///
/// The bytes are writable, and the caller's alone. If `is_paged`, they are in a system's mapping.
#[inline(always)]
pub(crate) unsafe fn clear_any(
    start: *mut u8,
    bytes: usize,
    is_paged: bool,
) -> Result<(), StorageError> {
    if bytes as u64 > BLOCK_BYTES && is_paged {
        // SAFETY: the bytes are in a system's mapping, and the caller's alone.
        return unsafe { clear(start, bytes) };
    }
    // SAFETY: the bytes are writable, and the caller's alone.
    unsafe { start.write_bytes(0, bytes) };
    Ok(())
}

/// Sets the bytes to zero. It overwrites the pages that were in use, and gives back a sparse rest.
///
/// # Errors
///
/// As [`thin`].
///
/// # Safety
///
/// As for [`thin`].
pub(crate) unsafe fn clear(start: *mut u8, bytes: usize) -> Result<(), StorageError> {
    const GLANCE_BYTES: usize = 64;
    // SAFETY: every range is within the bytes, which are the caller's alone. `pages` cuts what goes to
    // `is_zero` at the ends of pages.
    unsafe {
        // Memory that was written all over needs no system call. A glance at each page tells.
        let looks_unwritten = |page: &Range<usize>| {
            is_zero(start, page.start..page.end.min(page.start + GLANCE_BYTES))
        };
        let written = pages(start, 0..bytes).find(looks_unwritten).map_or(bytes, |page| page.start);
        start.write_bytes(0, written);

        let gone = thin(start.add(written), bytes - written)?;
        for kept in [written..written + gone.start, written + gone.end..bytes] {
            // A write would bring in a page that was only read.
            for page in pages(start, kept).filter(|page| !is_zero(start, page.clone())) {
                start.add(page.start).write_bytes(0, page.len());
            }
        }
    }
    Ok(())
}

/// Copies `bytes`. Where that brings in pages it gives back their source, so that the two together
/// stay as small as one.
///
/// # Errors
///
/// The copy is whole, but the source must never be used or freed.
///
/// # Safety
///
/// As for [`thin`], at both addresses. They do not overlap.
pub(crate) unsafe fn move_bytes(
    from: *mut u8,
    to: *mut u8,
    bytes: usize,
) -> Result<(), StorageError> {
    if bytes < COPY_STEP_BYTES {
        // SAFETY: both ranges are the caller's alone, and do not overlap.
        unsafe { from.copy_to_nonoverlapping(to, bytes) };
        return Ok(());
    }
    let mut result = Ok(());
    for step in steps(from, 0..bytes, COPY_STEP_BYTES) {
        // SAFETY: each step is within both ranges, which are the caller's alone and do not overlap.
        unsafe {
            let (from, to, bytes) = (from.add(step.start), to.add(step.start), step.len());
            if brings_in_pages(to, bytes, || from.copy_to_nonoverlapping(to, bytes))
                && let Err(error) = discard(from, bytes)
            {
                result = Err(error);
            }
        }
    }
    result
}

/// Like [`move_bytes`], to pages that are known to be absent. No more than `step_bytes`, a power of two, or one
/// page is resident twice.
///
/// # Errors
///
/// As there.
///
/// # Safety
///
/// As there.
pub(crate) unsafe fn move_to_new_pages(
    from: *mut u8,
    to: *mut u8,
    bytes: usize,
    step_bytes: usize,
) -> Result<(), StorageError> {
    let mut result = Ok(());
    for step in steps(from, 0..bytes, step_bytes.max(os::page_bytes())) {
        // SAFETY: each step is within both ranges, which are the caller's alone and do not overlap.
        unsafe {
            from.add(step.start).copy_to_nonoverlapping(to.add(step.start), step.len());
            if let Err(error) = discard(from.add(step.start), step.len()) {
                result = Err(error);
            }
        }
    }
    result
}

/// The smallest page of any system.
const PAGE_BYTES: usize = 4096;

/// `offsets`, cut where pages begin.
fn pages(start: *mut u8, offsets: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    steps(start, offsets, PAGE_BYTES)
}

/// `offsets`, cut where addresses are multiples of `step_bytes`. So a step never has a part of two pages
/// of that size, and can give one back whole.
#[inline(always)]
fn steps(
    start: *mut u8,
    offsets: Range<usize>,
    step_bytes: usize,
) -> impl Iterator<Item = Range<usize>> {
    let mut next = offsets.start;
    std::iter::from_fn(move || {
        if next >= offsets.end {
            return None;
        }
        let left_in_step = step_bytes - (start.addr() + next) % step_bytes;
        let step = next..offsets.end.min(next + left_in_step);
        next = step.end;
        Some(step)
    })
}

/// Whether the hardware holds zeros there.
///
/// An earlier owner may have left the bytes uninitialised, so Rust must not read them. To the
/// compiler, a foreign call that it cannot see into may as well have initialised them.
///
/// # Safety
///
/// The offsets are within one page, and within memory that is the caller's alone.
pub(super) unsafe fn is_zero(start: *mut u8, offsets: Range<usize>) -> bool {
    type Compare = unsafe extern "C" fn(*const c_void, *const c_void, usize) -> c_int;
    unsafe extern "C" {
        fn memcmp(left: *const c_void, right: *const c_void, bytes: usize) -> c_int;
    }
    static ZEROS: [u8; PAGE_BYTES] = [0; PAGE_BYTES];
    // SAFETY: the offsets are readable and at most a page long, which is the length of `ZEROS`.
    unsafe {
        black_box::<Compare>(memcmp)(
            start.add(offsets.start).cast(),
            ZEROS.as_ptr().cast(),
            offsets.len(),
        ) == 0
    }
}
