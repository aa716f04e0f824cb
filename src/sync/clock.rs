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
}
