//! Size classes: one for each of the first eight alignment units, then four to a doubling.

use crate::{
    base::settings::{BLOCK_BYTES, SLAB_BLOCKS, SLAB_PAGES},
    pages::Geometry,
};

/// More classes than any geometry has, so the last is never used.
pub(crate) const CLASSES: usize = if cfg!(loom) { 10 } else { 64 };
/// The largest class in units of the alignment, which makes 60 classes.
const MAX_UNITS: u64 = 1 << 16;
/// The finest unit of any class.
const TABLE_STEP: u64 = 32;
/// So that a size or an offset within a slab fits 32 bits.
const MAX_SLAB_BYTES: u64 = 1 << 31;

pub(crate) struct SizeClasses {
    unit_shift: u32,
    /// [`BLOCK_BYTES`], unless pages are so large that four hold more: only above four does a run's
    /// rounding stay within a quarter.
    pub(crate) max_block_bytes: u64,
    page_bytes: u64,
    max_slab_bytes: u64,
    /// Whether every slab is the least that holds a block.
    is_tight: bool,
}

impl SizeClasses {
    pub(crate) fn new(geometry: &Geometry, is_tight: bool) -> Self {
        let Geometry { alignment, page_bytes, max_segment_bytes, .. } = *geometry;
        let max_slab_bytes = max_segment_bytes.min(MAX_SLAB_BYTES);
        let pages = (BLOCK_BYTES / page_bytes).clamp(4, 16).min(max_slab_bytes / page_bytes);
        let max_block_bytes = (page_bytes << pages.ilog2()).min(alignment * MAX_UNITS);
        Self {
            unit_shift: alignment.ilog2(),
            max_block_bytes,
            page_bytes,
            max_slab_bytes,
            is_tight,
        }
    }

    /// The size of each class, in order.
    pub(crate) fn all(&self) -> impl Iterator<Item = u64> + Clone {
        (0..self.count()).map(|class| self.block_bytes(class))
    }

    pub(crate) fn count(&self) -> usize {
        self.class_of(self.max_block_bytes) + 1
    }

    /// The smallest class that holds `bytes`, which is not zero.
    pub(crate) fn class_of(&self, bytes: u64) -> usize {
        let units = (bytes - 1) >> self.unit_shift;
        let doublings = (units | 4).ilog2() - 2;
        (4 * u64::from(doublings) + (units >> doublings)) as usize
    }

    #[inline]
    pub(crate) fn block_bytes(&self, class: usize) -> u64 {
        let doublings = (class / 4).saturating_sub(1);
        ((class - 4 * doublings + 1) as u64) << doublings << self.unit_shift
    }

    /// The fewest pages that hold a block, for when memory is short.
    pub(crate) fn least_slab_bytes(&self, class: usize) -> u64 {
        self.block_bytes(class).next_multiple_of(self.page_bytes)
    }

    pub(crate) fn slab_bytes(&self, class: usize) -> u64 {
        if self.is_tight {
            return self.least_slab_bytes(class);
        }
        let block = self.block_bytes(class);
        let mut slab = (block * SLAB_BLOCKS)
            .min(SLAB_PAGES * self.page_bytes)
            .next_multiple_of(self.page_bytes);
        // Not with much left over.
        while slab % block > slab / 8 {
            slab += self.page_bytes;
        }
        slab.min(self.max_slab_bytes)
    }
}

/// The class for each step of size, up to [`BLOCK_BYTES`]. Past the largest class it has the unused one.
pub(crate) struct ClassTable([u8; (BLOCK_BYTES / TABLE_STEP) as usize]);

impl ClassTable {
    /// It is filled in place, since an unoptimised build makes many copies of what it moves.
    pub(crate) const EMPTY: Self = Self([CLASSES as u8 - 1; _]);

    pub(crate) fn fill(&mut self, sizes: &SizeClasses) {
        let mut start = 0;
        for (class, block_bytes) in sizes.all().enumerate() {
            let end = (block_bytes.min(BLOCK_BYTES) / TABLE_STEP) as usize;
            self.0[start..end].fill(class as u8);
            start = end;
        }
    }

    /// The class for a request whose last byte is at this offset.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(crate) fn class(&self, last_byte: u64) -> usize {
        let class = self.0[(last_byte / TABLE_STEP) as usize].into();
        // SAFETY: the table has only classes up to `MAX_UNITS`, and the unused one.
        unsafe { std::hint::assert_unchecked(class < CLASSES) };
        class
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn every_size_gets_the_smallest_class_that_holds_it() {
        for (alignment, page_bytes) in [32, 64, 256, 4096]
            .into_iter()
            .flat_map(|alignment| [4096, 16384, 65536].map(|page| (alignment, page)))
        {
            let geometry = Geometry {
                alignment,
                page_bytes,
                max_segment_bytes: 1 << 30,
                commits_on_demand: true,
            };
            let (sizes, mut table) = (SizeClasses::new(&geometry, false), ClassTable::EMPTY);
            table.fill(&sizes);
            for bytes in 1..=sizes.max_block_bytes {
                let class = sizes.class_of(bytes);
                let block = sizes.block_bytes(class);
                assert!(class < sizes.count() && block >= bytes && block.is_multiple_of(alignment));
                assert!(bytes > BLOCK_BYTES || table.class(bytes - 1) == class);
                assert!(class == 0 || sizes.block_bytes(class - 1) < bytes);
                assert!(block - bytes <= (bytes / 4).max(alignment), "{bytes} in {block}");
            }
            for class in 0..sizes.count() {
                let block = sizes.block_bytes(class);
                let (roomy, tight) = (sizes.slab_bytes(class), sizes.least_slab_bytes(class));
                assert!(block <= tight && tight <= roomy && roomy <= 16 * page_bytes);
                assert!(roomy % block <= roomy / 8 && tight - block < page_bytes);
            }
        }
    }
}
