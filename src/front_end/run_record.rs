//! The record of one run.
//!
//! The runs of a thread cache that lie side by side form a *span*: a chain through `left` and `right`.
//! A span has a *sentinel* record at each end, so that every run has two neighbours.
//!
//! | field | while the run is live | otherwise |
//! | --- | --- | --- |
//! | `left`, `right`, `previous`, `state` | the cache's | the cache's |
//! | the others | the holder's to write, until it frees the run | the cache's |

#![allow(unsafe_code)]

use std::{ops::Deref, ptr::NonNull};

use crate::{
    base::sync::{Cell, Gauge, SmallGauge},
    pages::{Address, Place, Run, Tenant},
};

/// What a record stands for. Any lower number means a free run, and is that of the list which it is on.
pub(super) mod state {
    /// Free, at the top of the cache, and on no list.
    pub(in super::super) const TOP: u16 = 0xFFFC;
    /// Allocated, or freed and not yet coalesced.
    pub(in super::super) const LIVE: u16 = 0xFFFD;
    /// The sentinel before a span.
    pub(in super::super) const START: u16 = 0xFFFE;
    /// The sentinel after a span.
    pub(in super::super) const END: u16 = 0xFFFF;
}

/// Where a run returns to. The layers above give the two addresses their meaning.
#[derive(Clone, Copy)]
pub(crate) struct Home {
    pub(crate) pool: Address,
    /// The state of the thread whose cache has the run's neighbours. [`Address::NONE`] for an unowned run.
    pub(crate) thread: Address,
}

/// A live run, as a snapshot sees it.
#[derive(Clone, Copy, Default)]
pub(crate) struct RunView {
    pub(crate) requested_bytes: u64,
    pub(crate) account_id: u32,
}

/// The fields that another thread's free touches come first, so that as few cache lines as can be pass between the two.
#[repr(C)]
pub(crate) struct RunRecord {
    home: Home,
    /// Zero once the holder has taken the pages for itself. A snapshot reads it at any time.
    pub(super) requested_bytes: Gauge,
    /// The next record in whichever list this one is on.
    pub(crate) next: Cell<Option<RunRef>>,
    pub(super) start: Cell<Place>,
    pub(super) end: Cell<Place>,
    pub(super) state: Cell<u16>,
    /// How many records come before it in its allocation.
    pub(super) index_in_chunk: u16,
    /// How far into the run its buffer starts.
    pub(super) skip_bytes: Cell<u32>,
    pub(super) left: Cell<RunRef>,
    pub(super) right: Cell<RunRef>,
    pub(super) previous: Cell<Option<RunRef>>,
    /// The pages of a free run from here on have not been used since the last decay.
    pub(super) unused_from: Cell<Place>,
    /// The address that a place in this segment is added to.
    pub(super) origin: Cell<Address>,
    /// Who had the run while it was last live.
    pub(super) tenant: Cell<Tenant>,
    /// The child or quota that pays for a live run.
    account: Cell<Address>,
    /// That account's number, or else zero. A snapshot reads it at any time.
    account_id: SmallGauge,
    /// When a part of a free run was last freed, by its index's count of frees.
    pub(super) freed_at: Cell<u32>,
}

// A quota can be filled with runs of one page, whose records must fit in 3% of that.
#[cfg(not(loom))]
const _: () = assert!(size_of::<RunRecord>() <= 120);

impl RunRecord {
    pub(super) fn new(home: Home, index_in_chunk: u16) -> Self {
        Self {
            index_in_chunk,
            state: Cell::new(state::LIVE),
            skip_bytes: Cell::new(0),
            start: Cell::new(Place(0)),
            end: Cell::new(Place(0)),
            left: Cell::new(RunRef(NonNull::dangling())),
            right: Cell::new(RunRef(NonNull::dangling())),
            next: Cell::new(None),
            previous: Cell::new(None),
            unused_from: Cell::new(Place(0)),
            origin: Cell::new(Address::NONE),
            requested_bytes: Gauge::default(),
            tenant: Cell::new(Tenant::ROOT),
            home,
            account: Cell::new(Address::NONE),
            account_id: SmallGauge::default(),
            freed_at: Cell::new(0),
        }
    }

    #[inline(always)]
    pub(crate) fn home(&self) -> Home {
        self.home
    }

    /// Whether the run belongs to no thread's cache.
    pub(crate) fn is_unowned(&self) -> bool {
        self.home.thread.0.is_null()
    }

    #[inline(always)]
    pub(crate) fn requested_bytes(&self) -> u64 {
        // SAFETY: only the record's present user writes this, and a snapshot reads it through `view`.
        unsafe { self.requested_bytes.get_own() }
    }

    /// The size of the whole run.
    #[inline(always)]
    pub(crate) fn bytes(&self) -> u64 {
        self.end().0 - self.start().0
    }

    #[inline(always)]
    pub(crate) fn start(&self) -> Place {
        self.start.get()
    }

    #[inline(always)]
    pub(crate) fn end(&self) -> Place {
        self.end.get()
    }

    #[inline(always)]
    pub(super) fn is_free(&self) -> bool {
        self.state.get() <= state::TOP
    }

    /// The only read that any thread may make at any time. `None` if the record has no pages.
    pub(super) fn view(&self) -> Option<RunView> {
        let requested_bytes = self.requested_bytes.get();
        let account_id = self.account_id.get();
        (requested_bytes > 0).then_some(RunView { requested_bytes, account_id })
    }

    pub(super) fn set_pages(&self, run: Run) {
        self.start.set(run.place());
        self.end.set(run.end());
        self.origin.set(run.address().plus(run.place().0.wrapping_neg()));
    }

    /// The record's pages from `start` on.
    ///
    /// # Safety
    ///
    /// The caller holds those pages through this record, and no longer will.
    pub(super) unsafe fn pages_from(&self, start: Place) -> Run {
        // SAFETY: the caller's promise.
        unsafe { Run::from_held(start, self.origin.get().plus(start.0), self.end().0 - start.0) }
    }
}

/// A pointer to a record. It is followed only until the record is returned to its chunk, or its cache ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RunRef(NonNull<RunRecord>);

impl RunRef {
    #[inline(always)]
    pub(crate) fn as_ptr(self) -> NonNull<RunRecord> {
        self.0
    }

    /// # Safety
    ///
    /// The pointer is to a record that stays allocated for as long as the result is used.
    #[inline(always)]
    pub(crate) unsafe fn from_ptr(record: NonNull<RunRecord>) -> Self {
        Self(record)
    }
}

impl Deref for RunRef {
    type Target = RunRecord;

    #[inline(always)]
    fn deref(&self) -> &RunRecord {
        // SAFETY: a cache frees only records that are not in use, and lives while any of its runs is live. A
        // record's links are set before it joins a span, and those past the sentinels are never read.
        unsafe { self.0.as_ref() }
    }
}

/// An allocated run, owned by whoever holds this value.
#[must_use]
pub(crate) struct LiveRun(pub(super) RunRef);

impl LiveRun {
    #[inline(always)]
    pub(crate) fn into_raw(self) -> RunRef {
        self.0
    }

    /// # Safety
    ///
    /// The record came from [`into_raw`](Self::into_raw), and only one value made of it is freed.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(record: RunRef) -> Self {
        Self(record)
    }

    /// Gives an unowned record its pages, with a buffer of `requested_bytes` at their start.
    pub(crate) fn with_pages(self, run: Run, requested_bytes: u64) -> Self {
        self.set_pages(run);
        self.skip_bytes.set(0);
        self.requested_bytes.set(requested_bytes);
        self
    }

    /// Takes the pages, if they are still there. The record must go back to where it came from.
    pub(crate) fn into_pages(self) -> (Option<Run>, Self) {
        if self.requested_bytes() == 0 {
            return (None, self);
        }
        self.requested_bytes.set(0);
        // SAFETY: this value held the pages, and its cache will see that they are gone.
        (Some(unsafe { self.pages_from(self.start()) }), self)
    }

    /// Adds the pages that follow an unowned run.
    pub(crate) fn extend(&mut self, more: Run) {
        assert!(self.is_unowned() && more.place() == self.end());
        self.end.set(more.end());
    }

    /// Cuts an unowned run down to `bytes`, and returns the rest.
    pub(crate) fn split_off(&mut self, bytes: u64) -> Run {
        assert!(self.is_unowned() && bytes < self.bytes());
        let end = self.start().plus(bytes);
        // SAFETY: this value held these pages, and ends before them from now on.
        let rest = unsafe { self.pages_from(end) };
        self.end.set(end);
        rest
    }

    /// Says where in the run its buffer lies.
    #[inline]
    pub(crate) fn set_buffer(&mut self, skip_bytes: u64, requested_bytes: u64) {
        assert!(skip_bytes + requested_bytes <= self.bytes());
        self.skip_bytes.set(skip_bytes as u32);
        self.requested_bytes.set(requested_bytes);
    }

    /// Starts the buffer at the start of the run.
    #[inline(always)]
    pub(crate) fn remove_offset(&mut self) {
        self.skip_bytes.set(0);
    }

    /// How far into the run its buffer starts.
    #[inline(always)]
    pub(crate) fn skip_bytes(&self) -> u64 {
        self.skip_bytes.get().into()
    }

    /// The bytes from the buffer's start to the run's end.
    pub(crate) fn capacity(&self) -> u64 {
        self.bytes() - self.skip_bytes()
    }

    /// The address of the first page.
    pub(crate) fn address(&self) -> Address {
        self.origin.get().plus(self.start().0)
    }

    #[inline(always)]
    pub(crate) fn buffer_address(&self) -> Address {
        self.origin.get().plus(self.buffer_place().0)
    }

    #[inline(always)]
    pub(crate) fn buffer_place(&self) -> Place {
        self.start().plus(self.skip_bytes())
    }

    /// The child or quota that was last named to [`set_account`](Self::set_account).
    #[inline(always)]
    pub(crate) fn account(&self) -> Address {
        self.account.get()
    }

    /// Whether it is of a child or a quota.
    #[inline(always)]
    pub(crate) fn has_account(&self) -> bool {
        self.account_id.get() != 0
    }

    #[inline(always)]
    pub(crate) fn set_account(&self, account: Address, id: u32) {
        self.account.set(account);
        self.account_id.set(id);
    }

    /// Undoes [`set_account`](Self::set_account), so that the pool's own requests never have to.
    #[inline(always)]
    pub(crate) fn clear_account(&self) {
        self.account_id.set(0);
    }
}

impl Deref for LiveRun {
    type Target = RunRecord;

    #[inline(always)]
    fn deref(&self) -> &RunRecord {
        &self.0
    }
}
