//! Growing and shrinking a buffer, with its account.

#![allow(unsafe_code)]

use std::mem;

use super::{
    lease::Lease,
    miss::Placement,
    share::WakeOnPanic,
    state::{Engine, Handle, Serves},
};
use crate::{
    account::{AccountId, Debit},
    base::{
        error::AllocError,
        sanitizer,
        settings::{MANY_SEGMENTS, QUOTA_REMAP_BYTES, REMAP_BYTES, roomy_bytes},
    },
    pages::{Refusal, Source},
    storage::AnyHost,
};

type HostLease = Lease<AnyHost>;

impl Handle<AnyHost> {
    /// An empty lease that can grow in this handle's account.
    pub(crate) fn anchor(&self, alignment: usize) -> HostLease {
        Lease::anchor(self, self.account, alignment)
    }
}

impl HostLease {
    /// Makes the lease one of at least `bytes`, with the same first `used_bytes`; or else changes nothing.
    /// If those were copied, it returns the old lease.
    pub(crate) fn grow(&mut self, used_bytes: u64, bytes: u64) -> Result<Option<Self>, AllocError> {
        let limit = "the capacity of a buffer that has no pool";
        let grow = |engine: &Engine<AnyHost>, lease: &mut Self| {
            // What one buffer of a quota kept to spare could be what another was promised.
            let has_spare = engine.serves != Serves::Quotas && bytes > engine.shape.max_block_bytes;
            let roomy = Some(roomy_bytes(bytes, engine.page_bytes()))
                .filter(|&roomy| has_spare && roomy > bytes);
            match roomy.map(|roomy| engine.grow(lease, used_bytes, roomy)) {
                Some(Ok(old)) => return Ok(old),
                // What that held for a moment may have been in a waiter's way.
                Some(Err(_)) => engine.accounts.wake(lease.account()),
                None => {}
            }
            (engine.grow(lease, used_bytes, bytes))
                .map_err(|(refusal, cost)| engine.refuse(lease.account(), (bytes, cost), refusal))
        };
        self.in_its_pool(grow).unwrap_or(Err(AllocError::TooLarge {
            requested_bytes: bytes,
            limit,
            limit_bytes: 0,
        }))
    }

    /// Gives back what it can beyond the first `bytes`. If those were copied, it returns the old lease.
    pub(crate) fn shrink(&mut self, bytes: u64) -> Option<Self> {
        self.in_its_pool(|engine, lease| engine.shrink(lease, bytes))?
    }

    fn in_its_pool<R>(&mut self, work: impl FnOnce(&Engine<AnyHost>, &mut Self) -> R) -> Option<R> {
        // SAFETY: the pin outlives the reference.
        let engine = unsafe { Engine::<AnyHost>::at(self.engine()?.address()) };
        let _pin = engine.pin();
        let handle = engine.upgrade();
        let _wake = WakeOnPanic(engine, self.account());
        let result = work(engine, self);
        match handle {
            Some(handle) => handle.release_above_cap(),
            None => _ = engine.pages.trim(),
        }
        Some(result)
    }
}

impl Engine<AnyHost> {
    /// Where a buffer with this `alignment` can lie. One that is to grow in a quota is a run, since a
    /// block's pages cannot be released as it is copied.
    pub(crate) fn placement(&self, alignment: u64, grows: bool) -> Placement<'static> {
        let given = self.storage().page_alignment().min(self.page_bytes());
        match alignment > AnyHost::ALIGNMENT as u64 || (grows && self.serves == Serves::Quotas) {
            true => Placement::Run {
                alignment: alignment.max(1),
                extra_bytes: alignment.saturating_sub(given),
            },
            false => Placement::Apart(&[]),
        }
    }

    /// A run stays one, so that its cost is the same whether it moves or not.
    fn placement_like(&self, lease: &HostLease, bytes: u64) -> Placement<'static> {
        match self.placement(lease.alignment(), true) {
            Placement::Apart(_)
                if lease.is_run() || !HostLease::block_can_name(lease.account(), bytes) =>
            {
                Placement::Run { alignment: 1, extra_bytes: 0 }
            }
            placement => placement,
        }
    }

    /// A refusal comes with the most that the buffer would have counted for.
    fn grow(
        &self,
        lease: &mut HostLease,
        used_bytes: u64,
        bytes: u64,
    ) -> Result<Option<HostLease>, (Refusal, u64)> {
        let (account, placement) = (lease.account(), self.placement_like(lease, bytes));
        let request = self.request(bytes, placement);
        let (old_debit, cost_bytes) = (lease.debit(), self.cost(request));
        let refused = |refusal: Refusal| (refusal, cost_bytes);
        self.check_size(request.bytes).map_err(refused)?;
        let is_promised = self.serves == Serves::Quotas;
        let moves_early = is_promised && self.pages.segment_count() < MANY_SEGMENTS;
        let is_large =
            lease.capacity() >= if moves_early { QUOTA_REMAP_BYTES } else { REMAP_BYTES };
        if lease.capacity() > 0 {
            let more_bytes = old_debit.map_or(0, |old| cost_bytes - old.cost_bytes);
            let payment = self.pay(account, more_bytes).map_err(refused)?;
            // A new segment is only as aligned as a page.
            let can_move = request.bytes == bytes;
            let regrown = |lease: &mut HostLease| {
                // 1. In place.
                if self.resize(lease, bytes, Source::New) {
                    return Ok(None);
                }
                // 2. A small one is copied, if the pool has room for both. Its account need not.
                if !is_large && let Ok((new, _)) = self.allocate(AccountId::ROOT, bytes, placement)
                {
                    return Ok(Some(copy(lease, new, used_bytes)));
                }
                // 3. A segment of its own, with no second copy.
                can_move.then_some(()).ok_or(Refusal::NotFound)?;
                self.move_to_own_segment(lease, (bytes, Some(used_bytes)), is_promised)
                    .map(|()| None)
            };
            match regrown(lease) {
                Ok(mut old) => {
                    payment.keep();
                    self.recharge(lease, old.as_mut(), old_debit, cost_bytes);
                    return Ok(old);
                }
                Err(Refusal::NotFound) => {}
                Err(refusal) => return Err(refused(refusal)),
            }
        }
        // 4. A new allocation, beside the old. Only a small one may do with less next time, by step 2.
        let both_bytes = cost_bytes.saturating_add(if is_large { lease.capacity() } else { 0 });
        let (new, _) =
            self.allocate(account, bytes, placement).map_err(|refusal| (refusal, both_bytes))?;
        Ok(Some(copy(lease, new, used_bytes)))
    }

    fn shrink(&self, lease: &mut HostLease, bytes: u64) -> Option<HostLease> {
        let (account, old_debit) = (lease.account(), lease.debit());
        if bytes == 0 {
            let alignment = AnyHost::ALIGNMENT.max(lease.alignment() as usize);
            return Some(mem::replace(lease, Lease::anchor(self, account, alignment)));
        }
        let smallest = self.placement(lease.alignment(), true);
        let block = self.request(bytes, smallest).block_class().filter(|&class| {
            self.slabs.sizes.block_bytes(class) < lease.capacity()
                && HostLease::block_can_name(account, bytes)
        });
        let copied = block.and_then(|_| self.allocate(AccountId::ROOT, bytes, smallest).ok());
        let placement = if copied.is_some() { smallest } else { self.placement_like(lease, bytes) };
        let cost_bytes = self.cost(self.request(bytes, placement));
        let is_cheaper = old_debit.is_none_or(|old| cost_bytes <= old.cost_bytes);
        let mut old = match copied.filter(|_| is_cheaper) {
            Some((new, _)) => Some(copy(lease, new, bytes)),
            None if is_cheaper
                && bytes < lease.requested_bytes()
                && self.shrink_in_place(lease, bytes) =>
            {
                None
            }
            None => return None,
        };
        self.recharge(lease, old.as_mut(), old_debit, cost_bytes);
        if let Some(old) = old_debit {
            self.accounts.refund(account, old.cost_bytes - cost_bytes);
            self.accounts.wake(account);
        }
        old
    }

    fn shrink_in_place(&self, lease: &mut HostLease, bytes: u64) -> bool {
        self.resize(lease, bytes, Source::Idle) || {
            self.loosen(lease);
            self.resize(lease, bytes, Source::Idle)
        }
    }

    /// Moves a buffer's debit to its new size, from the `old` lease if there is one.
    fn recharge(
        &self,
        lease: &mut HostLease,
        old: Option<&mut HostLease>,
        before: Option<Debit>,
        cost_bytes: u64,
    ) {
        let Some(before) = before else { return };
        old.map(Lease::take_debit);
        let requested_bytes = lease.requested_bytes();
        lease.set_debit(Debit { cost_bytes, requested_bytes, ..before });
        self.accounts.resized(
            before.account,
            cost_bytes.wrapping_sub(before.cost_bytes),
            requested_bytes.wrapping_sub(before.requested_bytes),
        );
    }
}

/// Puts `new` in the place of `lease`, with its first `bytes`, and returns the old one.
fn copy(lease: &mut HostLease, new: HostLease, bytes: u64) -> HostLease {
    sanitizer::unpoison(new.address(), bytes as usize);
    // SAFETY: two leases of host memory, each at least this long.
    unsafe { new.address().copy_from_nonoverlapping(lease.address(), bytes as usize) };
    mem::replace(lease, new)
}
