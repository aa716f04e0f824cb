//! Serving a request that was no hit: charging its account, getting the memory, and counting it.

#![allow(unsafe_code)]

use super::{
    attempt::Attempt,
    caches::Caches,
    core::Core,
    handle::Handle,
    metadata,
    raw::{Packed, RawAllocation},
    recall::with_recall_for_request,
    refusal::refuse,
    request::{Form, Piece, Placement, Request, Taken},
    room, soft, whole_segments,
};
use crate::{
    account::{Account, Charge},
    base::error::AllocError,
    pages::{Refusal, Source},
    storage::Storage,
};

/// A new allocation.
pub(super) struct Allocated<S: Storage> {
    pub(super) raw: RawAllocation<S>,
    /// From this offset on, it is known to be zero.
    pub(super) dirty_bytes: u64,
}

impl<S: Storage> Handle<S> {
    /// The rest of [`account_hit_or_miss`](Self::account_hit_or_miss).
    #[cold]
    #[inline(never)]
    pub(super) fn miss_anywhere(&self, bytes: u64) -> Result<(Packed<S>, u64), AllocError> {
        let core = self.core();
        // This may be a hit after all, for a thread that needs a real fence or has very many pools.
        if self.account().is_root()
            && core.recording().is_none()
            && let Some(raw) = self.hit_in(bytes, 1, self.slot(), || core.threads().enter())
        {
            return Ok((raw.packed(), bytes));
        }
        self.miss(bytes, Placement::ANYWHERE)
    }

    /// Allocates `bytes`, which is not zero, and says from which offset on they are known to be zero.
    #[cold]
    #[inline(never)]
    pub(crate) fn miss(
        &self,
        bytes: u64,
        placement: Placement<'_>,
    ) -> Result<(Packed<S>, u64), AllocError> {
        let (core, account) = (self.core(), self.account());
        let request = request(core, account, bytes, placement);
        let allocated = allocate(core, request, bytes, placement);
        whole_segments::settle(&core.caches());
        let allocated = allocated
            .map_err(|refusal| refuse(core, account, bytes, least_cost(core, request), refusal))?;
        if let Form::Block(class) = request.form
            && !account.is_root()
        {
            room::start_caching(&core.caches(), account, class);
        }
        core.caches().offer_own_loan();
        Ok((allocated.raw.packed(), allocated.dirty_bytes))
    }

    /// An allocation of no bytes, which can grow in this handle's account at a multiple of `alignment`.
    pub(crate) fn empty(&self, alignment: usize) -> RawAllocation<S> {
        RawAllocation::empty(self.core(), self.account(), alignment)
    }

    /// Allocates a run of `bytes`, if that takes no new memory.
    pub(crate) fn idle_run(&self, bytes: u64) -> Option<RawAllocation<S>> {
        let (core, caches) = (self.core(), self.core().caches());
        check_size(core, bytes).ok()?;
        core.register();
        let mut request = Request::new(self.account(), bytes, Form::Run);
        let charge = charge_run(&caches, &mut request).ok()?;
        let attempt = Attempt::new(&caches, core.classes(), request);
        let taken = attempt.take_cached().or_else(|| attempt.take_pages(Source::Idle).ok())?;
        core.note_peak();
        Some(finish(core, request.account, taken, charge, bytes, Placement::Run).ok()?.raw)
    }

    /// The most that a request for `bytes` counts for in a child or a quota.
    pub(crate) fn cost_of(&self, bytes: u64) -> u64 {
        whole_pages(self.core(), bytes)
    }
}

pub(super) fn request<'a, S: Storage>(
    core: &Core<S>,
    account: &'a Account,
    bytes: u64,
    placement: Placement<'a>,
) -> Request<'a> {
    match placement {
        Placement::Apart(avoid) => {
            let is_small = bytes <= account.max_block_bytes(core.classes());
            let form =
                if is_small { Form::Block(core.classes().class_of(bytes)) } else { Form::Run };
            Request { avoid, ..Request::new(account, bytes, form) }
        }
        Placement::Dedicated => Request::new(account, bytes, Form::Segment),
        Placement::Run | Placement::Aligned { extra_bytes: 0, .. } => {
            Request::new(account, bytes, Form::Run)
        }
        // In a cache, the next request for this size would get the extra bytes too.
        Placement::Aligned { extra_bytes, .. } => Request::new(
            account,
            bytes.saturating_add(extra_bytes),
            Form::Unowned(core.caches().own_arena()),
        ),
    }
}

/// What a request counts for if it needs pages of its own.
pub(super) fn least_cost<S: Storage>(core: &Core<S>, request: Request<'_>) -> u64 {
    match request.form {
        Form::Block(class) => core.classes().least_slab_bytes(class),
        _ => whole_pages(core, request.bytes),
    }
}

fn whole_pages<S: Storage>(core: &Core<S>, bytes: u64) -> u64 {
    bytes.checked_next_multiple_of(core.pages().geometry().page_bytes).unwrap_or(u64::MAX)
}

pub(super) fn check_size<S: Storage>(core: &Core<S>, bytes: u64) -> Result<(), Refusal> {
    let limit_bytes = core.pages().geometry().max_segment_bytes;
    if bytes > core.pages().budget().max_bytes() {
        Err(Refusal::Budget)
    } else if bytes > limit_bytes {
        let limit = "the storage's largest segment";
        Err(AllocError::TooLarge { requested_bytes: bytes, limit, limit_bytes }.into())
    } else {
        Ok(())
    }
}

/// Serves the [`request`] for `bytes` at `placement`.
pub(super) fn allocate<S: Storage>(
    core: &Core<S>,
    mut request: Request<'_>,
    bytes: u64,
    placement: Placement<'_>,
) -> Result<Allocated<S>, Refusal> {
    check_size(core, request.bytes)?;
    core.register();
    let (caches, account) = (core.caches(), request.account);
    metadata::settle(core, account)?;

    // 1. Charge the account: for a run's pages, or for a new slab. A block of an open slab needs no charge.
    let (charge, cached) = if let Form::Block(class) = request.form {
        let (charge, cached) = find_block_or_charge_slab(core, request, class)?;
        request.max_bytes = if account.pays_for_segments() {
            core.classes().roomy_slab_bytes(class)
        } else {
            charge.bytes()
        };
        (charge, cached)
    } else {
        let charge = charge_run(&caches, &mut request)?;
        (charge, Attempt::new(&caches, core.classes(), request).take_cached())
    };

    // 2. Pages from the page map or the storage, if nothing was cached.
    let taken = match cached {
        Some(taken) => taken,
        None => {
            let attempt = Attempt::new(&caches, core.classes(), request);
            let taken = core.supply().serve(request, |source| attempt.take_pages(source))?;
            core.note_peak();
            taken
        }
    };

    let missed = taken.missed;
    let allocated = finish(core, account, taken, charge, bytes, placement)?;
    if missed {
        // A new slab or huge page comes with idle pages, for which the idle cap may have no room.
        room::release_for(&caches, 0);
    }
    Ok(allocated)
}

/// Makes an allocation of `bytes` out of what was taken, and counts it.
fn finish<S: Storage>(
    core: &Core<S>,
    account: &Account,
    taken: Taken,
    charge: Charge<'_>,
    bytes: u64,
    placement: Placement<'_>,
) -> Result<Allocated<S>, Refusal> {
    let Taken { piece, mut dirty_bytes, page_bytes, missed } = taken;
    let tally = core.threads().tally();
    let mut raw = match piece {
        Piece::Block { block, class } => {
            if missed {
                tally.block_miss(block.bytes(), bytes);
            } else {
                tally.block_hit(class, bytes);
            }
            if account.is_root() {
                RawAllocation::of_block(block, class, bytes, core.quick_slot())
            } else {
                RawAllocation::of_account_block(block, class, bytes, core.quick_slot())
            }
        }
        Piece::Run(mut run) => {
            // SAFETY: the run is this thread's. After an error it is never freed.
            unsafe {
                core.pages().hand_over(run.start(), run.bytes(), dirty_bytes, account.tenant())
            }?;
            let skip_bytes = match placement {
                Placement::Aligned { alignment, .. } => {
                    (run.address().0.addr() as u64).wrapping_neg() % alignment
                }
                // An offset could cost the buffer a page more than was promised, if it grows.
                _ if account.is_in_a_quota() => 0,
                _ => run.skip_bytes(),
            };
            run.set_buffer(skip_bytes, bytes);
            dirty_bytes = dirty_bytes.saturating_sub(skip_bytes);
            if missed {
                tally.run_miss(run.bytes(), bytes);
            } else {
                tally.run_hit(run.bytes(), bytes);
            }
            if account.is_root() {
                RawAllocation::of_run(run, core.quick_slot())
            } else {
                RawAllocation::of_account_run(run, account, core.quick_slot())
            }
        }
    };
    if let Placement::Aligned { alignment, .. } = placement {
        raw.set_alignment(alignment);
    }
    if !account.is_root() {
        if page_bytes > 0 {
            // The reference of the run, or of the new slab.
            account.retain();
        }
        account.count_allocation(bytes, Some(page_bytes), missed);
    }
    raw.log_live(core);
    charge.keep(page_bytes);
    Ok(Allocated { raw, dirty_bytes: dirty_bytes.min(bytes) })
}

/// Returns a block of an open slab and a charge of nothing, or else the charge for a new slab.
fn find_block_or_charge_slab<'a, S: Storage>(
    core: &Core<S>,
    request: Request<'a>,
    class: usize,
) -> Result<(Charge<'a>, Option<Taken>), Refusal> {
    let (caches, classes, account) = (core.caches(), core.classes(), request.account);
    // Both are tried again after a recall, which returns blocks to their slabs too.
    with_recall_for_request(&caches, account, classes.least_slab_bytes(class), || {
        if let Some(taken) = Attempt::new(&caches, classes, request).take_cached() {
            return Ok((Charge::take_over(account, 0), Some(taken)));
        }
        if account.pays_for_segments() {
            return Ok((Charge::take_over(account, 0), None));
        }
        // A large slab must not be what takes the last of the budget from another thread's request.
        let roomy_bytes = classes.roomy_slab_bytes(class);
        if account.is_root()
            && account.check_room(2 * roomy_bytes).is_ok()
            && let Ok(charge) = account.try_charge(roomy_bytes)
        {
            return Ok((charge, None));
        }
        Ok((account.try_charge(classes.least_slab_bytes(class))?, None))
    })
}

/// Charges for a request that is no block, and tells it how much it may take.
pub(super) fn charge_run<'a, S: Storage>(
    caches: &Caches<'_, S>,
    request: &mut Request<'a>,
) -> Result<Charge<'a>, Refusal> {
    let geometry = caches.pages.geometry();
    let mut run_bytes = geometry.whole_pages(request.bytes);
    if caches.has_soft_limits && request.account.is_root() && request.form == Form::Run {
        // The page for cache colouring cannot get a request refused here.
        run_bytes += geometry.page_bytes;
    }
    if request.account.is_limited() || !request.account.is_root() {
        request.max_bytes = run_bytes;
    }
    charge(caches, request.account, run_bytes)
}

/// Charges `account` for `bytes` of pages. The root first spends what the thread has reserved.
pub(super) fn charge<'a, S: Storage>(
    caches: &Caches<'_, S>,
    account: &'a Account,
    bytes: u64,
) -> Result<Charge<'a>, Refusal> {
    let (bytes, mut reserved_bytes) = (account.page_cost(bytes), 0);
    if account.is_root() {
        caches.with_own(|_, data| reserved_bytes = data.reservation.withdraw(account, bytes));
    }
    let mut charge = Charge::take_over(account, reserved_bytes);
    let rest_bytes = bytes - reserved_bytes;
    if caches.has_soft_limits {
        charge.join(soft::charge(caches, account, rest_bytes));
    } else {
        charge.join(with_recall_for_request(caches, account, bytes, || {
            account.try_charge(rest_bytes)
        })?);
    }
    Ok(charge)
}
