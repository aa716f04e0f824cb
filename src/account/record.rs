//! One account: the pool itself, a child or a quota.
//!
//! An account lives while it has *references*: one for all its handles together, and one for each live run,
//! open slab, empty buffer and account directly below it. Whoever uses an account has one of those, or has one
//! to an account below it. Its record outlives it, and serves a later account or is freed by a trim.

#![allow(unsafe_code)]

use std::{
    iter,
    ptr::{self, NonNull},
    sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release},
};

use super::{
    blocks::Blocks,
    counts::Counts,
    limit::{ByteLimit, UNLIMITED},
    moves::Moves,
};
use crate::{
    base::{
        containers::{HEADER_BYTES, OnceBox},
        error::AllocError,
        settings::QUOTA_METADATA_BYTES,
        sync::{AtomicU64, Gauge, SmallGauge, UnsafeCell},
    },
    front_end::SizeClasses,
    pages::{Address, Tenant},
};

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Kind {
    Root,
    /// A cap on a tenant of its own.
    Child {
        name: String,
        tenant: Tenant,
    },
    /// Bytes that its parent has been charged for already. It belongs to its parent's tenant.
    Quota,
}

/// What stays the same from an account's start to its end.
struct Terms {
    kind: Kind,
    tenant: Tenant,
    parent: Option<NonNull<Account>>,
    /// The parent, unless that is the root.
    counted_parent: Option<NonNull<Account>>,
    /// The lowest account whose limit a charge to this one counts against. It may be this one.
    first_limit: Option<NonNull<Account>>,
    /// The lowest such account above this one.
    next_limit: Option<NonNull<Account>>,
    is_in_a_quota: bool,
    blocks: OnceBox<Blocks>,
}

impl Terms {
    fn none() -> Self {
        Self {
            kind: Kind::Root,
            tenant: Tenant::ROOT,
            parent: None,
            counted_parent: None,
            first_limit: None,
            next_limit: None,
            is_in_a_quota: false,
            blocks: OnceBox::new(),
        }
    }
}

/// All that a hit writes is in the second cache line, and all that it only reads is in others. Spread over three
/// lines, it makes threads that share an account several times as slow.
#[repr(C, align(64))]
pub(crate) struct Account {
    moves: Moves,
    handles: AtomicU64,
    limit: ByteLimit,
    references: AtomicU64,
    counts: Counts,
    /// How many accounts are directly below this one.
    children: Gauge,
    /// One if there has ever been any.
    has_had_children: SmallGauge,
    /// Zero for the root.
    id: u32,
    pool: Address,
    /// Written only while the account has no reference.
    terms: UnsafeCell<Terms>,
}

#[cfg(all(target_pointer_width = "64", not(loom)))]
const _: () = assert!(std::mem::offset_of!(Account, references) == 72);

// SAFETY: the terms are written only while no other thread can read them, and they point only to accounts.
unsafe impl Sync for Account {}
// SAFETY: as above.
unsafe impl Send for Account {}

// No panic can leave the terms half written.
impl std::panic::RefUnwindSafe for Account {}

/// The account's life.
impl Account {
    /// A vacant record.
    pub(super) fn new(id: u32, pool: Address) -> Self {
        Self {
            id,
            pool,
            terms: UnsafeCell::new(Terms::none()),
            references: AtomicU64::new(0),
            handles: AtomicU64::new(0),
            children: Gauge::default(),
            has_had_children: SmallGauge::default(),
            limit: ByteLimit::new(),
            moves: Moves::new(),
            counts: Counts::default(),
        }
    }

    /// Starts an account with one handle.
    ///
    /// # Safety
    ///
    /// The record is vacant and the caller's, and never moves again.
    pub(super) unsafe fn open(&self, parent: Option<&Self>, kind: Kind, max_bytes: u64) {
        let mut terms = Terms::none();
        if let Some(parent) = parent {
            parent.retain();
            parent.children.add(1);
            parent.has_had_children.set(1);
            terms.parent = Some(parent.into());
            terms.counted_parent = terms.parent.filter(|_| !parent.is_root());
            terms.tenant = parent.tenant();
            terms.is_in_a_quota = kind == Kind::Quota || parent.is_in_a_quota();
            if let Kind::Child { tenant, .. } = kind {
                terms.tenant = tenant;
                terms.next_limit = parent.terms().first_limit;
            }
        }
        terms.first_limit =
            if max_bytes < UNLIMITED { Some(self.into()) } else { terms.next_limit };
        terms.kind = kind;
        // SAFETY: nobody has a reference.
        self.terms.with_mut(|old| unsafe { *old = terms });
        self.limit.set_max_bytes(max_bytes);
        self.handles.store(1, Relaxed);
        // Release: pairs with `try_retain`, for the terms.
        self.references.store(1, Release);
    }

    /// Makes the record vacant, and frees its slabs' records. The reference to the parent is now the caller's.
    ///
    /// # Safety
    ///
    /// The caller has released the last reference, and uses nothing that it borrowed from the account again.
    pub(super) unsafe fn end(&self) {
        if let Some(parent) = self.parent() {
            parent.children.subtract(1);
        }
        self.counts.reset();
        self.has_had_children.set(0);
        // SAFETY: nobody has a reference.
        self.terms.with_mut(|terms| unsafe { *terms = Terms::none() });
    }

    /// Adds a reference, and says whether it is the first. Only the root can be without one and still in use.
    #[inline(always)]
    pub(crate) fn retain(&self) -> bool {
        self.references.fetch_add(1, Relaxed) == 0
    }

    /// Adds a reference, unless the account has ended.
    pub(super) fn try_retain(&self) -> bool {
        let one_more = |count| (count > 0).then_some(count + 1);
        // Acquire: pairs with `open`.
        self.references.fetch_update(Acquire, Relaxed, one_more).is_ok()
    }

    /// Ends a reference, and says whether it was the last. It takes a pointer because otherwise another
    /// thread may free the account before this call returns.
    ///
    /// # Safety
    ///
    /// The caller has a reference, which ends here.
    #[inline(always)]
    pub(crate) unsafe fn release(this: NonNull<Self>) -> bool {
        // SAFETY: the reference keeps the account alive up to the change.
        let references = unsafe { &this.as_ref().references };
        // Pairs with the other releases, so that every use of the account comes before its end.
        references.fetch_sub(1, AcqRel) == 1
    }

    /// For the only thread of a process.
    pub(super) fn is_open(&self) -> bool {
        self.references.load(Relaxed) > 0
    }

    /// For a caller that has one reference.
    pub(crate) fn has_other_references(&self) -> bool {
        self.references.load(Relaxed) > 1
    }

    pub(crate) fn add_handle(&self) {
        self.handles.fetch_add(1, Relaxed);
    }

    /// Says whether it was the last.
    pub(crate) fn drop_handle(&self) -> bool {
        // Pairs with the other handles' drops, so that the last sees every loan that they started.
        self.handles.fetch_sub(1, AcqRel) == 1
    }
}

/// Its place in the tree.
impl Account {
    #[inline(always)]
    fn terms(&self) -> &Terms {
        // SAFETY: the caller has a reference, so nobody writes the terms.
        self.terms.with(|terms| unsafe { &*terms })
    }

    #[inline(always)]
    fn follow(&self, link: Option<NonNull<Self>>) -> Option<&Self> {
        // SAFETY: links lead to this account or to one above it, which it keeps alive.
        link.map(|account| unsafe { account.as_ref() })
    }

    /// The account as the front end knows it.
    #[inline(always)]
    pub(crate) fn address(&self) -> Address {
        Address(ptr::from_ref(self).cast_mut().cast())
    }

    /// # Safety
    ///
    /// `address` is the [`address`](Self::address) of an account that lives for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn at<'a>(address: Address) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*address.0.cast() }
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> u32 {
        self.id
    }

    #[inline(always)]
    pub(crate) fn pool(&self) -> Address {
        self.pool
    }

    #[inline(always)]
    pub(crate) fn is_root(&self) -> bool {
        self.id == 0
    }

    pub(crate) fn kind(&self) -> &Kind {
        &self.terms().kind
    }

    #[inline(always)]
    pub(crate) fn tenant(&self) -> Tenant {
        self.terms().tenant
    }

    /// Whether it is a quota or is below one, so that what fits must never be refused.
    #[inline(always)]
    pub(crate) fn is_in_a_quota(&self) -> bool {
        self.terms().is_in_a_quota
    }

    /// Whether a charge to it counts against any limit.
    #[inline(always)]
    pub(crate) fn is_limited(&self) -> bool {
        self.terms().first_limit.is_some()
    }

    pub(crate) fn has_children(&self) -> bool {
        self.children.get() > 0
    }

    pub(crate) fn has_had_children(&self) -> bool {
        self.has_had_children.get() == 1
    }

    pub(crate) fn parent(&self) -> Option<&Self> {
        self.follow(self.terms().parent)
    }

    /// This account and those above it, up to the root.
    pub(crate) fn ancestry(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |account| account.parent())
    }

    /// Whether this account is `top` or is below it.
    pub(crate) fn is_within(&self, top: &Self) -> bool {
        self.ancestry().any(|account| account.id == top.id)
    }

    /// This account and those above it, up to the nearest quota or else the root.
    fn payers(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |account| {
            account.parent().filter(|_| *account.kind() != Kind::Quota)
        })
    }

    /// The [`payers`](Self::payers) that have a limit.
    #[inline(always)]
    pub(crate) fn limits(&self) -> Limits<'_> {
        Limits(self.follow(self.terms().first_limit))
    }

    #[inline(always)]
    pub(crate) fn limit(&self) -> &ByteLimit {
        &self.limit
    }

    pub(crate) fn moves(&self) -> &Moves {
        &self.moves
    }

    /// The account's small buffers, if it has ever had any.
    #[inline(always)]
    pub(crate) fn blocks(&self) -> Option<&Blocks> {
        self.terms().blocks.get()
    }

    /// The largest request that gets a block. In a child or a quota each slab is one page, so that no
    /// buffer pins more than the pages that it would have had to itself.
    #[inline(always)]
    pub(crate) fn max_block_bytes(&self, classes: &SizeClasses) -> u64 {
        if self.is_root() { classes.max_block_bytes() } else { classes.max_packed_bytes() }
    }

    /// For an account that has any size class.
    pub(crate) fn get_or_make_blocks(&self, classes: &SizeClasses) -> Result<&Blocks, AllocError> {
        self.terms().blocks.get_or_fill(|| {
            let class_count = classes.class_of(self.max_block_bytes(classes)) + 1;
            Blocks::new(self.address(), classes, class_count)
        })
    }
}

/// An iterator over the accounts whose limits a charge counts against, the lowest first.
pub(crate) struct Limits<'a>(Option<&'a Account>);

impl<'a> Iterator for Limits<'a> {
    type Item = &'a Account;

    #[inline(always)]
    fn next(&mut self) -> Option<&'a Account> {
        let account = self.0?;
        self.0 = account.follow(account.terms().next_limit);
        Some(account)
    }
}

/// Statistics.
impl Account {
    pub(crate) fn metadata_bytes(&self) -> u64 {
        let block_bytes = self.blocks().map_or(0, Blocks::metadata_bytes);
        match self.kind() {
            Kind::Root => block_bytes,
            Kind::Child { name, .. } => block_bytes + name.capacity() as u64 + HEADER_BYTES,
            Kind::Quota => block_bytes.max(QUOTA_METADATA_BYTES),
        }
    }

    pub(crate) fn counts(&self) -> &Counts {
        &self.counts
    }

    /// The change wraps.
    pub(super) fn count_set_aside(&self, more_bytes: u64) {
        for account in self.payers() {
            account.counts.set_aside_bytes.add(more_bytes);
        }
    }

    pub(super) fn count_waiters(&self, more: i64) {
        for account in self.payers() {
            account.counts.waiting_quotas.add(more as u64);
        }
    }

    pub(crate) fn count_failure(&self) {
        for account in self.ancestry() {
            account.counts.failures.add(1);
        }
    }

    /// Counts a new buffer of a child or a quota, and the pages that it added to the account if it did.
    #[inline(always)]
    pub(crate) fn count_allocation(
        &self,
        requested_bytes: u64,
        page_bytes: Option<u64>,
        missed: bool,
    ) {
        self.for_each_count(|counts| {
            let requests = if missed { &counts.misses } else { &counts.hits };
            requests.add(1);
            counts.live_bytes.add(requested_bytes);
            if let Some(bytes) = page_bytes {
                counts.add_pages(bytes);
            }
        });
    }

    #[inline(always)]
    pub(crate) fn count_free(&self, requested_bytes: u64, page_bytes: Option<u64>) {
        self.for_each_count(|counts| {
            counts.frees.add(1);
            counts.live_bytes.subtract(requested_bytes);
            if let Some(bytes) = page_bytes {
                counts.page_bytes.subtract(bytes);
            }
        });
    }

    /// Both changes wrap.
    pub(crate) fn count_resize(&self, more_requested_bytes: u64, more_page_bytes: u64) {
        self.for_each_count(|counts| {
            counts.live_bytes.add(more_requested_bytes);
            counts.add_pages(more_page_bytes);
        });
    }

    #[inline(always)]
    fn for_each_count(&self, each: impl Fn(&Counts)) {
        let mut account = self;
        loop {
            each(&account.counts);
            let Some(parent) = account.follow(account.terms().counted_parent) else { return };
            account = parent;
        }
    }
}
