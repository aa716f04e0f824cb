//! One account: the pool itself, a child or a quota.
//!
//! An account is *open* while it or any account below it has a handle.
//!
//! It lives while it has *references*: one for all its handles together, and one for each live run,
//! open slab, empty buffer and account directly below it. Whoever uses an account has one of those, or has one
//! to an account below it. Its record outlives it, and serves a later account or is freed by a trim.

#![allow(unsafe_code)]

use std::{
    ptr::{self, NonNull},
    sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release},
};

use super::{
    blocks::Blocks,
    counts::Counts,
    limit::{ByteLimit, UNLIMITED},
    moves::Moves,
    reserve::Reserve,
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
        /// Its parent has been charged for these already.
        min_bytes: u64,
    },
    /// Bytes that its parent has been charged for already. It belongs to its parent's tenant.
    Quota {
        /// The size to which it is sure to be able to grow. Zero for a fixed quota.
        max_bytes: u64,
    },
}

/// The pool that an account is of.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    pub(crate) pool: Address,
    /// Tells the pool's queue that the limit of one of its accounts may have room for a waiter.
    pub(crate) on_due: unsafe fn(&Account),
    /// Whether its limits count whole segments, as `pool::whole_segments` explains.
    pub(crate) counts_whole_segments: bool,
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
    /// The lowest such account above this one, unless this one is prepaid.
    next_limit: Option<NonNull<Account>>,
    is_prepaid: bool,
    /// How many quotas and minimums there are from this account upwards.
    prepaid_depth: u32,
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
            is_prepaid: true,
            prepaid_depth: 0,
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
    /// With one for each open account directly below it. The root's are counted by its pool instead.
    handles: AtomicU64,
    limit: ByteLimit,
    references: AtomicU64,
    counts: Counts,
    reserve: Reserve,
    /// How many accounts are directly below this one.
    children: Gauge,
    /// One if there has ever been any.
    has_had_children: SmallGauge,
    /// One for a quota between its grant and its closing. The queue's lock guards it.
    is_in_the_ledger: SmallGauge,
    /// Zero for the root.
    id: u32,
    owner: Owner,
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
    pub(super) fn new(id: u32, owner: Owner) -> Self {
        Self {
            id,
            owner,
            terms: UnsafeCell::new(Terms::none()),
            references: AtomicU64::new(0),
            handles: AtomicU64::new(0),
            children: Gauge::default(),
            has_had_children: SmallGauge::default(),
            is_in_the_ledger: SmallGauge::default(),
            limit: ByteLimit::new(),
            moves: Moves::new(),
            counts: Counts::default(),
            reserve: Reserve::new(),
        }
    }

    /// Starts an account with one handle.
    ///
    /// # Safety
    ///
    /// The record is vacant and the caller's, and never moves again.
    pub(super) unsafe fn open(&self, parent: Option<&Self>, kind: Kind, max_bytes: u64) {
        let (mut terms, mut own_bytes) = (Terms::none(), max_bytes);
        if let Some(parent) = parent {
            parent.retain();
            parent.add_handle();
            parent.children.add(1);
            parent.has_had_children.set(1);
            terms.parent = Some(parent.into());
            terms.counted_parent = terms.parent.filter(|_| !parent.is_root());
            terms.tenant = parent.tenant();
            terms.is_in_a_quota = matches!(kind, Kind::Quota { .. }) || parent.is_in_a_quota();
            if let Kind::Child { tenant, min_bytes, .. } = kind {
                terms.tenant = tenant;
                // With no limit above, nobody can take what a minimum would protect.
                terms.is_prepaid = min_bytes > 0 && parent.is_limited();
                if terms.is_prepaid {
                    own_bytes = min_bytes;
                    parent.count_minimum(min_bytes);
                } else {
                    terms.next_limit = parent.terms().first_limit;
                }
            }
            terms.prepaid_depth = parent.prepaid_depth() + u32::from(terms.is_prepaid);
        }
        terms.first_limit =
            if own_bytes < UNLIMITED { Some(self.into()) } else { terms.next_limit };
        terms.kind = kind;
        if self.owner.counts_whole_segments && terms.is_in_a_quota && terms.tenant == Tenant::ROOT {
            terms.tenant = Tenant::ROOT_QUOTAS;
        }
        // SAFETY: nobody has a reference.
        self.terms.with_mut(|old| unsafe { *old = terms });
        self.limit.start(own_bytes, max_bytes);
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
    pub(super) fn is_alive(&self) -> bool {
        self.references.load(Relaxed) > 0
    }

    pub(crate) fn is_open(&self) -> bool {
        self.handles.load(Relaxed) > 0
    }

    /// For a caller that has one reference.
    pub(crate) fn has_other_references(&self) -> bool {
        self.references.load(Relaxed) > 1
    }

    pub(crate) fn add_handle(&self) {
        if !self.is_root() {
            self.handles.fetch_add(1, Relaxed);
        }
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
        self.owner.pool
    }

    pub(super) fn owner(&self) -> Owner {
        self.owner
    }

    /// Tells the queue that this limit may have room for a waiter. That may run wakers, which may use the pool.
    pub(crate) fn notify(&self) {
        // SAFETY: the function is that of this account's pool, which the account keeps alive.
        unsafe { (self.owner.on_due)(self) }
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

    pub(crate) fn is_quota(&self) -> bool {
        matches!(self.kind(), Kind::Quota { .. })
    }

    /// Whether a charge that fits its own count goes no further: the root, a quota, or a child with a minimum.
    pub(crate) fn is_prepaid(&self) -> bool {
        self.terms().is_prepaid
    }

    pub(crate) fn prepaid_depth(&self) -> u32 {
        self.terms().prepaid_depth
    }

    pub(super) fn has_minimum(&self) -> bool {
        self.is_prepaid() && matches!(self.kind(), Kind::Child { .. })
    }

    /// The maximum of a growing quota, or else zero.
    pub(crate) fn declared_max_bytes(&self) -> u64 {
        match self.kind() {
            Kind::Quota { max_bytes } => *max_bytes,
            _ => 0,
        }
    }

    /// How far a quota may still grow before it reaches its maximum.
    pub(crate) fn need_bytes(&self) -> u64 {
        self.declared_max_bytes().saturating_sub(self.limit.max_bytes())
    }

    /// Whether it has a limit of its own.
    pub(crate) fn has_limit(&self) -> bool {
        self.terms().first_limit == Some(self.into())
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

    /// Whether each of its runs and slabs is a whole segment.
    pub(crate) fn has_own_segments(&self) -> bool {
        self.owner.counts_whole_segments && self.is_limited() && !self.is_root()
    }

    /// Whether it is charged for its segments, and so not for their pages.
    pub(crate) fn pays_for_segments(&self) -> bool {
        self.owner.counts_whole_segments && self.is_limited() && self.is_root()
    }

    /// What it is charged for `bytes` of pages.
    pub(crate) fn page_cost(&self, bytes: u64) -> u64 {
        if self.pays_for_segments() { 0 } else { bytes }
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

    /// The parent, unless that is the root, whose counts the threads keep.
    #[inline(always)]
    pub(super) fn counted_parent(&self) -> Option<&Self> {
        self.follow(self.terms().counted_parent)
    }

    /// The first of the [`limits`](Self::limits).
    #[inline(always)]
    pub(super) fn first_limit(&self) -> Option<&Self> {
        self.follow(self.terms().first_limit)
    }

    /// The one of those that comes after this account.
    #[inline(always)]
    pub(super) fn next_limit(&self) -> Option<&Self> {
        self.follow(self.terms().next_limit)
    }

    #[inline(always)]
    pub(crate) fn limit(&self) -> &ByteLimit {
        &self.limit
    }

    pub(super) fn is_in_the_ledger(&self) -> &SmallGauge {
        &self.is_in_the_ledger
    }

    pub(crate) fn reserve(&self) -> &Reserve {
        &self.reserve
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

    pub(crate) fn metadata_bytes(&self) -> u64 {
        let block_bytes = self.blocks().map_or(0, Blocks::metadata_bytes);
        match self.kind() {
            Kind::Root => block_bytes,
            Kind::Child { name, .. } => block_bytes + name.capacity() as u64 + HEADER_BYTES,
            Kind::Quota { .. } => block_bytes.max(QUOTA_METADATA_BYTES),
        }
    }

    pub(crate) fn counts(&self) -> &Counts {
        &self.counts
    }
}
