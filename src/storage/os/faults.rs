//! Finding out on Linux which pages are resident, by touching some and counting page faults.
//!
//! `mincore` would tell, but systemd's `@system-service` filter kills the process for it. So would a
//! filter that forbids opening files, for `/proc/self/pagemap`.

use std::{ffi::c_int, mem::MaybeUninit, sync::atomic::Ordering::Relaxed};

use super::{Mapping, linux::keeping_errno, page_bytes};
use crate::{
    base::{
        settings::{DENSE_STEP_PAGES, PROBE_STRIDE_PAGES},
        sync::AtomicBool,
    },
    storage::sparse::is_zero,
};

// The `libc` crate has these for some Linux targets only.
const MADV_POPULATE_WRITE: c_int = 23;
const RUSAGE_THREAD: c_int = 1;

fn faults_of(who: c_int) -> usize {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: it writes one `rusage` or nothing, and zeros are a valid one.
    let usage = unsafe {
        libc::getrusage(who, usage.as_mut_ptr());
        usage.assume_init()
    };
    (usage.ru_minflt as usize).wrapping_add(usage.ru_majflt as usize)
}

/// The calling thread's page faults so far, if the system counts them. gVisor always says zero.
fn faults() -> Option<usize> {
    let faults = faults_of(RUSAGE_THREAD);
    // A new thread may have had none, but no process starts without any.
    (faults > 0 || faults_of(libc::RUSAGE_SELF) > 0).then_some(faults)
}

/// How many of the `pages` at `start` come before the first step that has an absent page among the few
/// that this reads. One is enough, since a single fault maps a whole huge page of zeros.
///
/// # Safety
///
/// They are committed pages, and the caller's alone.
pub(crate) unsafe fn dense_pages(start: *mut u8, pages: usize) -> Option<usize> {
    let (page_bytes, before) = (page_bytes(), faults()?);
    for first in (0..pages).step_by(DENSE_STEP_PAGES) {
        let step = first..pages.min(first + DENSE_STEP_PAGES);
        for page in step.rev().step_by(PROBE_STRIDE_PAGES) {
            // SAFETY: the byte is in one of the pages, which are the caller's alone.
            unsafe { is_zero(start.add(page * page_bytes), 0..1) };
        }
        if faults_of(RUSAGE_THREAD) != before {
            return Some(first);
        }
    }
    Some(pages)
}

/// Runs `write`, which fills the bytes at `_start`, and says whether that may have brought in pages.
pub(crate) fn brings_in_pages(_start: *mut u8, _bytes: usize, write: impl FnOnce()) -> bool {
    let before = faults();
    write();
    before != Some(faults_of(RUSAGE_THREAD))
}

/// Whether the page at `start` had been written, if the system tells. It is resident afterwards, with the
/// same contents, and other threads may be using it meanwhile.
///
/// A page that was only read is the shared page of zeros, and also takes a fault to become writable.
pub(super) fn was_written(start: *mut u8) -> Option<bool> {
    if !can_tell() {
        return None;
    }
    takes_no_fault(start)
}

/// Whether the advice works. qemu ignores it, and some vendors' older kernels gave its number another meaning.
fn can_tell() -> bool {
    /// Once it has been seen. It only steers.
    static CAN_TELL: AtomicBool = AtomicBool::new(false);
    if !CAN_TELL.load(Relaxed) && new_pages_take_faults(takes_no_fault) {
        CAN_TELL.store(true, Relaxed);
    }
    CAN_TELL.load(Relaxed)
}

/// Whether the advice makes a new page fault. It tries several pages, because the thread can also fault for another
/// reason. If one such fault were believed, every page would look written from then on.
fn new_pages_take_faults(takes_no_fault: impl Fn(*mut u8) -> Option<bool>) -> bool {
    let try_one = || {
        let page = Mapping::reserve(page_bytes()).ok()?;
        page.commit(0..page_bytes() as u64).ok()?;
        takes_no_fault(page.start().as_ptr())
    };
    (0..4).all(|_| try_one() == Some(false))
}

fn takes_no_fault(start: *mut u8) -> Option<bool> {
    let before = faults()?;
    // SAFETY: this advice changes no contents. Linux before 5.14 rejects it, as does gVisor.
    let is_done =
        keeping_errno(|| unsafe { libc::madvise(start.cast(), page_bytes(), MADV_POPULATE_WRITE) })
            == 0;
    is_done.then(|| faults_of(RUSAGE_THREAD) == before)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `check` on 1,000 new pages of which some are written. Other tests can cause a stray fault
    /// in this thread, so it has a few tries.
    fn holds(is_written: fn(usize) -> bool, check: impl Fn(*mut u8) -> bool) -> bool {
        (0..10).any(|_| {
            let bytes = 1000 * page_bytes();
            let mapping = Mapping::reserve(bytes).unwrap();
            mapping.commit(0..bytes as u64).unwrap();
            for page in (0..1000).filter(|&page| is_written(page)) {
                // SAFETY: the page is committed, and this test's own.
                unsafe { mapping.start().add(page * page_bytes()).write_volatile(0) };
            }
            check(mapping.start().as_ptr())
        })
    }

    #[test]
    fn a_stray_fault_is_no_sign_that_the_advice_works() {
        let has_had_the_fault = std::cell::Cell::new(false);
        assert!(!new_pages_take_faults(|_| Some(has_had_the_fault.replace(true))));
        assert!(new_pages_take_faults(|_| Some(false)));
    }

    #[test]
    fn dense_pages_end_at_the_first_step_with_a_fault() {
        // SAFETY: the pages are committed, and this test's own.
        let are = |count| move |start| unsafe { dense_pages(start, 1000) } == Some(count);
        assert!(holds(|_| true, are(1000)));
        assert!(holds(|page| page < 200, are(192)));
        assert!(holds(|page| page % 2 == 0, are(0)));
        assert!(holds(|page| page % 2 == 1, are(0)));
    }
}
