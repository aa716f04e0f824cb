//! The free runs that one thread keeps. It splits and joins them as a private heap would, so a
//! thread that frees what it allocates needs no atomic operation, whatever the sizes.

use crate::pages::Run;

/// The most separate runs that a thread keeps.
const MAX_RUNS: usize = if cfg!(loom) { 2 } else { 256 };
/// What any thread may keep, and so the batch in which runs pass from consumers to producers.
pub(crate) const BATCH_BYTES: u64 = if cfg!(loom) { 1024 } else { 2 << 20 };

#[derive(Default)]
pub(crate) struct RunCache {
    /// Sorted by place, and no two adjacent.
    runs: Vec<Run>,
    bytes: u64,
    /// The limit on `bytes`. It grows with what the thread takes from the shared pages, so that one
    /// which only frees does not hoard.
    allowance: u64,
    max_bytes: u64,
}

impl RunCache {
    pub(super) fn new(max_bytes: u64) -> Self {
        Self { max_bytes, allowance: BATCH_BYTES.min(max_bytes), ..Self::default() }
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Cuts `bytes` off the smallest run that has them and `suits`.
    #[inline(always)]
    pub(crate) fn take(&mut self, bytes: u64, suits: impl Fn(&Run) -> bool) -> Option<Run> {
        let (mut least, mut best) = (u64::MAX / 2, usize::MAX);
        for index in 0..self.runs.len() {
            // Too short a run wraps to a huge excess.
            let excess = self.runs[index].bytes.wrapping_sub(bytes);
            if excess < least && suits(&self.runs[index]) {
                (least, best) = (excess, index);
                if excess == 0 {
                    break;
                }
            }
        }
        let front = self.runs.get_mut(best)?.split_front(bytes);
        if least == 0 {
            let _ = self.remove(best);
        }
        self.bytes -= bytes;
        Some(front)
    }

    /// Keeps a run, or hands it back if there is no room.
    #[inline(always)]
    pub(crate) fn put(&mut self, mut run: Run) -> Result<(), Run> {
        let total = self.bytes + run.bytes;
        if total > self.allowance {
            return Err(run);
        }
        let index = self.runs.partition_point(|other| other.place < run.place);
        let joins_previous = index > 0 && self.runs[index - 1].end() == run.place;
        let joins_next = self.runs.get(index).is_some_and(|next| next.place == run.end());
        match (joins_previous, joins_next) {
            (true, true) => {
                run.append(self.remove(index));
                self.runs[index - 1].append(run);
            }
            (true, false) => self.runs[index - 1].append(run),
            (false, true) => {
                let next = std::mem::replace(&mut self.runs[index], run);
                self.runs[index].append(next);
            }
            (false, false) if self.runs.len() == self.runs.capacity() => return Err(run),
            (false, false) if index == self.runs.len() => self.runs.push(run),
            (false, false) => self.runs.insert(index, run),
        }
        self.bytes = total;
        Ok(())
    }

    /// Like `put`, but may allocate to hold more runs.
    pub(crate) fn put_widening(&mut self, run: Run) -> Result<(), Run> {
        let len = self.runs.len();
        if len == self.runs.capacity() && run.bytes <= self.room() {
            let _ = self.runs.try_reserve_exact(len.max(8).min(MAX_RUNS.saturating_sub(len)));
        }
        self.put(run)
    }

    /// Spares the last run, often the only one, a call to `memmove`.
    #[inline(always)]
    fn remove(&mut self, index: usize) -> Run {
        if index + 1 == self.runs.len() {
            self.runs.pop().expect("the index is in range")
        } else {
            self.runs.remove(index)
        }
    }

    /// How many more bytes there is room for.
    pub(crate) fn room(&self) -> u64 {
        self.allowance - self.bytes
    }

    /// Notes that the thread took `bytes` from the shared pages.
    pub(crate) fn earn(&mut self, bytes: u64) {
        self.allowance = (self.allowance + bytes).min(self.max_bytes);
    }

    /// Passes on every run, and returns their bytes.
    pub(crate) fn drain(&mut self, flush: impl FnMut(Run)) -> u64 {
        self.runs.drain(..).for_each(flush);
        std::mem::take(&mut self.bytes)
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        (self.runs.capacity() * size_of::<Run>()) as u64
    }
}
