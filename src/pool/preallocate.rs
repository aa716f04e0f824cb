//! Reserving memory ahead of the requests that will need it.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use super::{
    lease::{Lease, Piece},
    state::Engine,
    take::{Kind, Request},
};
use crate::{account::AccountId, base::error::AllocError, pages::Arena, storage::Storage};

/// Leases that no statistics know of. They become idle on drop.
struct Held<'a, S: Storage> {
    engine: &'a Engine<S>,
    leases: Vec<ManuallyDrop<Lease<S>>>,
}

impl<S: Storage> Drop for Held<'_, S> {
    fn drop(&mut self) {
        for lease in self.leases.drain(..) {
            // SAFETY: the lease ends here.
            if let Some(Piece::Run(run)) = unsafe { lease.piece() } {
                self.engine.free_to_map(run);
            }
        }
        self.engine.report_freed(0);
    }
}

impl<S: Storage> Engine<S> {
    /// Reserves the memory that requests of these sizes need all at once, shows each piece of it to
    /// `touch`, and leaves it idle where any thread finds it.
    pub(crate) fn preallocate(
        &self,
        requests: &[u64],
        touch: impl Fn(&Lease<S>),
    ) -> Result<(), AllocError> {
        self.register();
        self.empty_own_heap();
        let sizes = &self.slabs.sizes;
        let (mut slabs, mut runs) = (Vec::new(), Vec::new());
        let mut spare_blocks = vec![0; sizes.count()];
        for &bytes in requests.iter().filter(|&&bytes| bytes > 0) {
            if bytes > self.shape.max_block_bytes {
                runs.push(if bytes > self.shape.max_bytes {
                    bytes
                } else {
                    self.shape.most_run_bytes(bytes)
                });
                continue;
            }
            let class = sizes.class_of(bytes);
            if spare_blocks[class] == 0 {
                slabs.push(sizes.slab_bytes(class));
                spare_blocks[class] = sizes.slab_bytes(class) / sizes.block_bytes(class);
            }
            spare_blocks[class] -= 1;
        }
        let mut held = Held { engine: self, leases: Vec::new() };
        held.reserve(&runs, self.own_arena())?;
        held.reserve(&slabs, Arena::SLABS)?;
        held.leases.iter().for_each(|lease| touch(lease));
        Ok(())
    }
}

impl<S: Storage> Held<'_, S> {
    /// Takes these sizes as one run, which serves them in any order, or else as several.
    fn reserve(&mut self, sizes: &[u64], arena: Arena) -> Result<(), AllocError> {
        let bytes = sizes.iter().fold(0_u64, |sum, &bytes| sum.saturating_add(bytes));
        if bytes == 0 {
            return Ok(());
        }
        let request = Request::new(bytes, Kind::Loose(arena));
        match self.engine.check_size(bytes).and_then(|()| self.engine.serve(request)) {
            Ok(grant) => self.leases.push(ManuallyDrop::new(grant.memory)),
            Err(refusal)
                if sizes.len() > 1
                    && (refusal.is_shortage() || bytes > self.engine.shape.max_bytes) =>
            {
                let (front, back) = sizes.split_at(sizes.len() / 2);
                self.reserve(front, arena)?;
                self.reserve(back, arena)?;
            }
            Err(refusal) => {
                return Err(self.engine.refuse(AccountId::ROOT, (bytes, bytes), refusal));
            }
        }
        Ok(())
    }
}
