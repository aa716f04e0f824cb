//! Address space and pages through `mmap`.

#[cfg(any(target_os = "linux", target_os = "android"))]
#[path = "faults.rs"]
pub(crate) mod faults;
#[cfg(any(target_os = "linux", target_os = "android"))]
#[path = "linux.rs"]
mod linux;
#[cfg(any(target_os = "linux", target_os = "android"))]
#[path = "overcommit.rs"]
mod overcommit;

use std::{
    ffi::{c_int, c_void},
    io,
    ops::Range,
    ptr::{self, NonNull},
    sync::atomic::Ordering::Relaxed,
};

use libc::{MAP_ANON, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};

use crate::{
    base::{
        error::{StorageError, StorageErrorKind},
        sanitizer,
        sync::AtomicBool,
    },
    storage::paging::{HugePaging, Paging, Released},
};

const WRITABLE: c_int = PROT_READ | PROT_WRITE;

/// Whether a mapping has been refused because `mlockall` is in force. It only steers.
static IS_LOCKED: AtomicBool = AtomicBool::new(false);

pub(crate) fn page_bytes() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The machine's memory and swap, if the system tells.
pub(crate) fn machine_bytes() -> Option<u64> {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    {
        let mut info = std::mem::MaybeUninit::<libc::sysinfo>::zeroed();
        // SAFETY: it writes one `sysinfo`, and zeros are a valid one.
        let (status, info) = unsafe { (libc::sysinfo(info.as_mut_ptr()), info.assume_init()) };
        #[allow(clippy::unnecessary_cast)] // The fields' type varies by system.
        let bytes = (info.totalram as u64 + info.totalswap as u64) * u64::from(info.mem_unit);
        (status == 0).then_some(bytes)
    }
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    None
}

/// The most address space that the process may have, if there is a limit.
pub(crate) fn address_limit() -> Option<u64> {
    #[allow(clippy::unnecessary_cast)] // The type of a limit varies by system.
    let limit = |resource| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: it writes one `rlimit`.
        unsafe { libc::getrlimit(resource, &mut limit) };
        (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as u64)
    };
    #[cfg(any(target_os = "linux", target_os = "android"))]
    if IS_LOCKED.load(Relaxed) {
        return limit(libc::RLIMIT_MEMLOCK);
    }
    #[cfg(not(target_os = "openbsd"))]
    return limit(libc::RLIMIT_AS);
    #[cfg(target_os = "openbsd")]
    limit(libc::RLIMIT_DATA)
}

/// Sets the lowest bit of a flag for each resident page from `start` on, and says whether it could.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub(crate) fn find_resident(start: *mut u8, flags: &mut [u8]) -> bool {
    #[cfg(not(target_os = "openbsd"))]
    // SAFETY: it writes one flag for each page, and does not access the pages.
    return unsafe {
        libc::mincore(start.cast(), flags.len() * page_bytes(), flags.as_mut_ptr().cast()) == 0
    };
    #[cfg(target_os = "openbsd")]
    false
}

/// Whether `MADV_DONTNEED` releases pages at once, so that they read as zero.
fn advice_clears() -> bool {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    return linux::advice_clears();
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    false
}

/// Gives pages back. They stay committed, and read as zero.
///
/// # Safety
///
/// They are whole committed pages of a [`Mapping`], and nothing else refers to them.
pub(crate) unsafe fn discard(start: *mut u8, bytes: usize) -> Released {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    if advice_clears() {
        // SAFETY: the caller's promise.
        let has_released = unsafe { linux::release(start.cast(), bytes) };
        return if has_released { Released::Yes } else { Released::No };
    }
    // SAFETY: they are whole pages of a mapping, and nothing else refers to them.
    unsafe { replace(start.cast(), bytes, WRITABLE) }
}

/// Maps new pages over old ones. POSIX lets a failure leave the range unmapped.
///
/// # Safety
///
/// They are whole pages of a [`Mapping`], and nothing else refers to them.
unsafe fn replace(start: *mut c_void, bytes: usize, access: c_int) -> Released {
    // SAFETY: `MAP_FIXED` replaces only these pages, which nothing else refers to.
    match unsafe { libc::mmap(start, bytes, access, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0) } {
        MAP_FAILED => Released::Lost,
        _ => Released::Yes,
    }
}

/// Here only a system call that fails changes `errno`, and those that are expected to fail restore it.
#[inline(always)]
pub(crate) fn keeping_last_error<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// A reservation. Only its committed pages are writable, so that strict overcommit, `ulimit -d` and
/// `mlockall` charge for little else.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    bytes: usize,
    /// What was mapped before `start`, in order to align it.
    slack_before_bytes: usize,
    /// The rest of the slack, after the end.
    slack_after_bytes: usize,
    /// Set by a thread that holds some of the pages, and so before the thread that drops it has all.
    is_disowned: AtomicBool,
    /// Whether any of it was ever advised to be huge. It only steers.
    #[cfg_attr(not(any(target_os = "linux", target_os = "android")), allow(dead_code))]
    is_advised: AtomicBool,
}

// SAFETY: a mapping belongs to the process, and this value never accesses its bytes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

fn out_of_memory(message: &'static str) -> StorageError {
    StorageError::fixed(StorageErrorKind::OutOfMemory, message)
}

impl Mapping {
    pub(crate) fn reserve(bytes: usize) -> Result<Self, StorageError> {
        #[cfg(any(target_os = "linux", target_os = "android"))]
        let slack_bytes = linux::slack_bytes(bytes);
        #[cfg(not(any(target_os = "linux", target_os = "android")))]
        let slack_bytes = 0;
        let mapped_bytes = bytes + slack_bytes;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let mapped = unsafe {
            libc::mmap(ptr::null_mut(), mapped_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0)
        };
        let no_space = || out_of_memory("mmap found no address space");
        if mapped == MAP_FAILED {
            if io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN) {
                IS_LOCKED.store(true, Relaxed);
            }
            return Err(no_space());
        }
        let first = NonNull::new(mapped.cast::<u8>()).ok_or_else(no_space)?;

        #[cfg(any(target_os = "linux", target_os = "android"))]
        linux::advise(mapped, mapped_bytes, libc::MADV_NOHUGEPAGE);
        #[cfg(any(target_os = "linux", target_os = "android"))]
        let skip_bytes = if slack_bytes > 0 { linux::skip_bytes(mapped.addr()) } else { 0 };
        #[cfg(not(any(target_os = "linux", target_os = "android")))]
        let skip_bytes = 0;
        // SAFETY: the skip is whole pages and less than a frame, so it is within the slack.
        let mut mapping = Self::new(unsafe { first.add(skip_bytes) }, bytes);
        mapping.slack_before_bytes = skip_bytes;
        mapping.slack_after_bytes = slack_bytes - skip_bytes;
        Ok(mapping)
    }

    /// Takes over `bytes` that are mapped at `start`, with no slack.
    fn new(start: NonNull<u8>, bytes: usize) -> Self {
        Self {
            start,
            bytes,
            slack_before_bytes: 0,
            slack_after_bytes: 0,
            is_disowned: AtomicBool::new(false),
            is_advised: AtomicBool::new(false),
        }
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(crate) fn commit(&self, range: Range<u64>) -> Result<(), StorageError> {
        let (start, bytes) = self.span(range);
        // SAFETY: within the mapping, and access only widens.
        match unsafe { libc::mprotect(start, bytes, WRITABLE) } {
            0 => Ok(()),
            _ => Err(out_of_memory("mprotect could not commit memory")),
        }
    }

    /// # Safety
    ///
    /// `range` is whole pages of this mapping, and nothing refers to them.
    pub(crate) unsafe fn decommit(&self, range: Range<u64>) -> bool {
        let (start, bytes) = self.span(range);
        // SAFETY: the range is whole pages of this mapping, and nothing refers to them.
        let released = unsafe {
            if advice_clears() {
                discard(start.cast(), bytes)
            } else {
                replace(start, bytes, PROT_NONE)
            }
        };
        released == Released::Yes
    }

    /// Ranges lie within the mapping, whose size fitted a `usize`.
    fn span(&self, range: Range<u64>) -> (*mut c_void, usize) {
        let start = self.start.as_ptr().wrapping_add(range.start as usize);
        (start.cast(), (range.end - range.start) as usize)
    }
}

impl Paging for Mapping {
    fn failed_decommit(&self) -> Released {
        if advice_clears() { Released::No } else { Released::Lost }
    }

    unsafe fn unmap(&self, range: Range<u64>) -> bool {
        let (start, bytes) = self.span(range);
        sanitizer::unpoison(start.cast(), bytes);
        // SAFETY: the range is whole pages of this mapping, and nothing refers to them.
        unsafe { libc::munmap(start, bytes) == 0 }
    }

    #[cfg(any(target_os = "linux", target_os = "android"))]
    fn map_again(&self, range: Range<u64>) -> bool {
        let (start, bytes) = self.span(range);
        // SAFETY: the address is only a hint, so nothing is replaced.
        let mapped = unsafe { libc::mmap(start, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0) };
        if mapped == start {
            linux::advise(start, bytes, libc::MADV_NOHUGEPAGE);
        } else if mapped != MAP_FAILED {
            // SAFETY: it was just mapped, and nothing refers to it.
            unsafe { libc::munmap(mapped, bytes) };
        }
        mapped == start
    }

    fn disown(&self) {
        self.is_disowned.store(true, Relaxed);
    }

    fn huge_pages(&self) -> Option<&dyn HugePaging> {
        #[cfg(any(target_os = "linux", target_os = "android"))]
        return Some(self);
        #[cfg(not(any(target_os = "linux", target_os = "android")))]
        None
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let unmap = |start: *mut u8, bytes: usize| {
            // SAFETY: these addresses are this value's own, and nothing in them is live.
            unsafe {
                // At the limit on mappings `munmap` can fail. Then only addresses are lost.
                if bytes > 0 && libc::munmap(start.cast(), bytes) != 0 {
                    libc::madvise(start.cast(), bytes, libc::MADV_DONTNEED);
                }
            }
        };
        let start = self.start.as_ptr();
        let first = start.wrapping_sub(self.slack_before_bytes);
        if self.is_disowned.load(Relaxed) {
            unmap(first, self.slack_before_bytes);
            unmap(start.wrapping_add(self.bytes), self.slack_after_bytes);
        } else {
            unmap(first, self.slack_before_bytes + self.bytes + self.slack_after_bytes);
        }
    }
}
