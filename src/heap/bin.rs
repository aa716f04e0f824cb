//! The free blocks of one size class that a thread keeps: a stack, the most recently freed on top.

#![allow(unsafe_code)]

use std::{mem::MaybeUninit, ptr};

use crate::{error::AllocError, meta::Array, slab::Block};

/// `bottom <= top <= limit` point into the bin's [`Slots`], or are all null. The slots below `top`
/// hold blocks.
pub(super) struct Bin {
    top: *mut Block,
    bottom: *mut Block,
    limit: *mut Block,
    pub(super) block_bytes: u64,
}

/// A bin's memory, kept apart so that a bin is a power of two in size.
pub(super) type Slots = Array<MaybeUninit<Block>>;

impl Bin {
    pub(super) const EMPTY: Self = Self {
        top: ptr::null_mut(),
        bottom: ptr::null_mut(),
        limit: ptr::null_mut(),
        block_bytes: 0,
    };

    pub(super) fn len(&self) -> usize {
        (self.top.addr() - self.bottom.addr()) / size_of::<Block>()
    }

    /// The most blocks that it takes.
    pub(super) fn limit(&self) -> usize {
        (self.limit.addr() - self.bottom.addr()) / size_of::<Block>()
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Block> {
        // SAFETY: the slot below `top` holds a block, which lowering `top` moves out.
        (self.top != self.bottom).then(|| unsafe {
            self.top = self.top.sub(1);
            self.top.read()
        })
    }

    #[inline(always)]
    pub(super) fn push(&mut self, block: Block) -> Result<(), Block> {
        let top = self.top;
        if top == self.limit {
            return Err(block);
        }
        // SAFETY: `top` is below `limit`, so its slot exists.
        unsafe {
            top.write(block);
            self.top = top.add(1);
        }
        Ok(())
    }

    /// The blocks, the oldest first.
    pub(super) fn blocks(&mut self) -> &mut [Block] {
        match self.len() {
            0 => &mut [],
            // SAFETY: these slots hold blocks, and `self` is borrowed uniquely.
            len => unsafe { std::slice::from_raw_parts_mut(self.bottom, len) },
        }
    }

    /// Passes on all but the newest `kept` blocks.
    pub(super) fn shed(
        &mut self,
        kept: usize,
        flush: &mut impl FnMut(&mut dyn Iterator<Item = Block>),
    ) {
        let count = self.len().saturating_sub(kept);
        if count > 0 {
            self.blocks().rotate_left(count);
            flush(&mut (0..count).map_while(|_| self.pop()));
        }
    }

    /// Sets the limit, to no less than the length.
    ///
    /// # Safety
    ///
    /// `slots` are this bin's: only this method changes them, and they live as long as the bin.
    pub(super) unsafe fn set_limit(
        &mut self,
        slots: &mut Slots,
        limit: usize,
    ) -> Result<(), AllocError> {
        let len = self.len();
        assert!(len <= limit);
        if limit > slots.len() {
            let larger: Slots = Array::new(limit.next_power_of_two(), |_| MaybeUninit::uninit())?;
            let bottom = larger.start().as_ptr().cast::<Block>();
            // SAFETY: the new slots are at least as many, and take over the blocks.
            unsafe { bottom.copy_from_nonoverlapping(self.blocks().as_ptr(), len) };
            (self.bottom, self.top, *slots) = (bottom, bottom.wrapping_add(len), larger);
        }
        self.limit = self.bottom.wrapping_add(limit);
        Ok(())
    }
}
