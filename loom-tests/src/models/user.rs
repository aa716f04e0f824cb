//! A whole `Pool`, and buffers whose use loom can see.

use super::memory::{Memory, PAGE};
use crate::{
    api::{buffer::Buffer, builder::PoolBuilder, pool::Pool},
    base::sync::{atomics, membarrier::System},
};

pub(super) const BLOCK: u64 = 64;
pub(super) const RUN: u64 = 5 * PAGE;
/// The systems on which a thread cache can always be flushed.
pub(super) const WORKING: [System; 2] = [System::Membarrier, System::Missing];

#[derive(Clone)]
pub(super) struct User {
    pub(super) pool: Pool,
    pub(super) memory: Memory,
}

/// A buffer that is in use until it drops.
pub(super) struct Held(Buffer<u8>, Memory);

impl Drop for Held {
    fn drop(&mut self) {
        self.1.set_owned(self.0.as_ptr(), self.0.len() as u64, false);
    }
}

impl User {
    pub(super) fn new(max_pages: u64) -> Self {
        Self::with(Pool::builder(), max_pages)
    }

    pub(super) fn with(builder: PoolBuilder, max_pages: u64) -> Self {
        let memory = Memory::new(true, 12, max_pages);
        Self {
            pool: builder.max_bytes(memory.max_bytes()).build_on(memory.clone()).unwrap(),
            memory,
        }
    }

    pub(super) fn take(&self, bytes: u64) -> Option<Held> {
        let mut buffer = self.pool.zeroed_of::<u8>(bytes as usize).ok()?;
        self.memory.set_owned(buffer.as_ptr(), bytes, true);
        assert!(buffer.iter().all(|&byte| byte == 0));
        buffer.fill(1);
        Some(Held(buffer, self.memory.clone()))
    }

    /// A buffer that is not cleared for its user, who must find only zeros or its own `mark` there.
    pub(super) fn take_marked(&self, bytes: u64, mark: u8) -> Option<Held> {
        let mut buffer = self.pool.scratch_of::<u8>(bytes as usize).ok()?;
        self.memory.set_owned(buffer.as_ptr(), bytes, true);
        assert!(buffer.iter().all(|&byte| byte == 0 || byte == mark), "another tenant's bytes");
        buffer.fill(mark);
        Some(Held(buffer, self.memory.clone()))
    }

    pub(super) fn cycle(&self, bytes: u64) {
        self.take(bytes).expect("the budget has room");
    }

    pub(super) fn assert_balanced(&self) {
        // All threads are joined, but loom can offer a value older than a thread's last store.
        atomics::allow_stale_loads(0);
        self.pool.trim();
        let stats = self.pool.stats();
        assert_eq!(
            (stats.live_buffers, stats.reserved_bytes, self.memory.segments()),
            (0, 0, 0),
            "{}",
            self.pool.snapshot()
        );
    }

    fn through(&self, pool: &Pool) -> Self {
        Self { pool: pool.clone(), memory: self.memory.clone() }
    }

    pub(super) fn child(&self, max_bytes: u64) -> Self {
        self.through(&self.pool.child("child", max_bytes).unwrap())
    }

    pub(super) fn minimum(&self, min_bytes: u64) -> Self {
        self.through(&self.pool.child_with_minimum("child", min_bytes, u64::MAX).unwrap())
    }

    pub(super) fn quota(&self, bytes: u64) -> Self {
        self.through(&self.pool.try_quota(bytes).unwrap())
    }

    /// Every account has ended, and the whole budget can be set aside.
    pub(super) fn assert_settled(&self) {
        self.assert_balanced();
        assert!(self.pool.snapshot().children.is_empty() && self.pool.stats().set_aside_bytes == 0);
        self.quota(self.memory.max_bytes());
    }
}
