//! Reserving memory ahead of the requests that will need it.

use std::mem::ManuallyDrop;

use super::{
    allocate::{charge_run, check_size},
    attempt::Attempt,
    core::Core,
    handle::Handle,
    raw::RawAllocation,
    refusal::refuse,
    request::{Form, Piece, Request},
    whole_segments,
};
use crate::{
    account::{Account, Charge},
    base::error::AllocError,
    pages::{Arena, Refusal},
    storage::Storage,
    threads::QuickSlot,
};

impl<S: Storage> Handle<S> {
    /// Reserves the memory that requests of these sizes need all at once, if this account has room for it.
    /// Shows each piece of it to `touch`, and leaves it idle where any thread finds it.
    pub(crate) fn preallocate(
        &self,
        sizes: &[u64],
        touch: impl Fn(&RawAllocation<S>),
    ) -> Result<(), AllocError> {
        let (core, account) = (self.core(), self.account());
        core.register();
        core.caches().flush_own();
        let (classes, mut shape) = (core.classes(), core.run_shape());
        shape.pads &= account.is_root();

        let (mut slabs, mut runs) = (Vec::new(), Vec::new());
        let mut spare_blocks = vec![0; classes.count()];
        for &bytes in sizes.iter().filter(|&&bytes| bytes > 0) {
            if bytes > account.max_block_bytes(classes) {
                runs.push(if bytes > shape.max_bytes {
                    bytes
                } else {
                    shape.most_run_bytes(bytes)
                });
                continue;
            }
            let class = classes.class_of(bytes);
            if spare_blocks[class] == 0 {
                let slab_bytes = if account.is_root() {
                    classes.roomy_slab_bytes(class)
                } else {
                    classes.least_slab_bytes(class)
                };
                slabs.push(slab_bytes);
                spare_blocks[class] = slab_bytes / classes.block_bytes(class);
            }
            spare_blocks[class] -= 1;
        }

        let mut held =
            Held { core, account, runs: Vec::new(), charge: Charge::take_over(account, 0) };
        held.reserve(&runs, core.caches().own_arena())?;
        held.reserve(&slabs, Arena::SLABS)?;
        for run in &held.runs {
            touch(run);
        }
        Ok(())
    }
}

/// Runs that no statistics know of. They become idle on drop, and are then refunded.
struct Held<'a, S: Storage> {
    core: &'a Core<S>,
    account: &'a Account,
    runs: Vec<ManuallyDrop<RawAllocation<S>>>,
    charge: Charge<'a>,
}

impl<S: Storage> Held<'_, S> {
    /// Takes these sizes as one run, which serves them in any order, or else as several.
    fn reserve(&mut self, sizes: &[u64], arena: Arena) -> Result<(), AllocError> {
        if self.account.has_own_segments() && sizes.len() > 1 {
            return sizes.chunks(1).try_for_each(|size| self.reserve(size, arena));
        }
        let bytes = sizes.iter().fold(0_u64, |sum, &bytes| sum.saturating_add(bytes));
        if bytes == 0 {
            return Ok(());
        }
        let Err(refusal) = self.take(bytes, arena) else { return Ok(()) };
        let parts_may_fit = match refusal {
            // A limit is as full for the parts as for the whole.
            Refusal::Cap(_) => false,
            _ => refusal.is_shortage() || bytes > self.core.pages().geometry().max_segment_bytes,
        };
        if sizes.len() == 1 || !parts_may_fit {
            return Err(refuse(self.core, self.account, bytes, bytes, refusal));
        }
        let (front, back) = sizes.split_at(sizes.len() / 2);
        self.reserve(front, arena)?;
        self.reserve(back, arena)
    }

    #[allow(unsafe_code)]
    fn take(&mut self, bytes: u64, arena: Arena) -> Result<(), Refusal> {
        check_size(self.core, bytes)?;
        let caches = self.core.caches();
        let mut request = Request::new(self.account, bytes, Form::Unowned(arena));
        let charge = charge_run(&caches, &mut request)?;
        let attempt = Attempt::new(&caches, self.core.classes(), request);
        let taken = self.core.supply().serve(request, |source| attempt.take_pages(source))?;
        let Piece::Run(run) = taken.piece else { unreachable!("a run was asked for") };
        // Clearing another tenant's bytes now spares the requests that.
        // SAFETY: the run is this thread's. After an error it is never freed.
        unsafe {
            caches.pages.hand_over(
                run.start(),
                run.bytes(),
                taken.dirty_bytes,
                self.account.tenant(),
            )
        }?;
        self.runs.push(ManuallyDrop::new(RawAllocation::of_run(run, QuickSlot::NONE)));
        self.charge.join(charge);
        Ok(())
    }
}

impl<S: Storage> Drop for Held<'_, S> {
    fn drop(&mut self) {
        for run in self.runs.iter().filter_map(|allocation| allocation.run()) {
            self.core.caches().free_to_map(run);
        }
        whole_segments::settle(&self.core.caches());
    }
}
