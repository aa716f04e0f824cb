//! Time, where the target has it.

/// Counts from its own making. Without an operating system it stands still.
pub(crate) struct Clock(Option<std::time::Instant>);

impl Clock {
    pub(crate) fn new() -> Self {
        Self(cfg!(any(unix, windows)).then(std::time::Instant::now))
    }

    pub(crate) fn nanoseconds(&self) -> u64 {
        self.0.map_or(0, |origin| origin.elapsed().as_nanos() as u64)
    }

    /// Like [`nanoseconds`](Self::nanoseconds), from another origin. Where the system has a clock that
    /// only moves every few milliseconds, it reads that in a fifth of the time.
    #[cfg(any(target_os = "linux", target_os = "android"))]
    #[allow(unsafe_code)]
    pub(crate) fn coarse_nanoseconds(&self) -> u64 {
        let mut now = std::mem::MaybeUninit::<libc::timespec>::zeroed();
        // SAFETY: it writes one `timespec`, and zeros are a valid one.
        let now = unsafe {
            libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, now.as_mut_ptr());
            now.assume_init()
        };
        now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
    }

    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    pub(crate) fn coarse_nanoseconds(&self) -> u64 {
        self.nanoseconds()
    }
}
