//! Size classes: one for each of the first eight multiples of the alignment, then four to a doubling.
//!
//! With an alignment of 64 they are 64, 128, ... 512, then 640, 768, 896, 1,024, 1,280 and so on.

use crate::{
    base::settings::{BLOCK_BYTES, SLAB_BLOCKS, SLAB_PAGES},
    pages::Geometry,
};

/// More classes than any geometry has, so the last is never used.
pub(crate) const CLASSES: usize = if cfg!(loom) { 10 } else { 64 };
/// The largest class in units of the alignment, which makes 60 classes.
const MAX_UNITS: u64 = 1 << 16;
/// The finest alignment of any pool.
const TABLE_STEP_BYTES: u64 = 32;
/// So that a size or an offset within a slab fits 32 bits.
const MAX_SLAB_BYTES: u64 = 1 << 31;

pub(crate) struct SizeClasses {
    /// The logarithm of the alignment.
    unit_shift: u32,
    max_block_bytes: u64,
    max_packed_bytes: u64,
    page_bytes: u64,
    max_slab_bytes: u64,
}

impl SizeClasses {
    pub(crate) fn new(geometry: &Geometry) -> Self {
        let Geometry { alignment, page_bytes, max_segment_bytes, .. } = *geometry;
        let max_slab_bytes = max_segment_bytes.min(MAX_SLAB_BYTES);
        // Rounding to whole pages wastes at most a quarter only above four pages. But a hit finds no block
        // above `BLOCK_BYTES`, so larger ones are only for pages that are larger than any kernel's.
        let least_pages = if page_bytes <= BLOCK_BYTES { 1 } else { 4 };
        let pages =
            (BLOCK_BYTES / page_bytes).clamp(least_pages, 16).min(max_slab_bytes / page_bytes);
        let max_block_bytes = (page_bytes << pages.ilog2()).min(alignment * MAX_UNITS);
        let max_packed_bytes = max_block_bytes.min(page_bytes / 2) / alignment * alignment;
        Self {
            unit_shift: alignment.ilog2(),
            max_block_bytes,
            max_packed_bytes,
            page_bytes,
            max_slab_bytes,
        }
    }

    /// The size of the largest class: [`BLOCK_BYTES`], unless pages are larger than that, or very small.
    pub(crate) fn max_block_bytes(&self) -> u64 {
        self.max_block_bytes
    }

    /// The size of the largest class of which one page holds several blocks, or zero.
    #[inline(always)]
    pub(crate) fn max_packed_bytes(&self) -> u64 {
        self.max_packed_bytes
    }

    /// The size of each class, in order.
    pub(crate) fn all(&self) -> impl Iterator<Item = u64> + Clone {
        (0..self.count()).map(|class| self.block_bytes(class))
    }

    pub(crate) fn count(&self) -> usize {
        self.class_of(self.max_block_bytes) + 1
    }

    /// The smallest class that holds `bytes`, which is not zero.
    #[inline]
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

    /// The fewest pages that hold a block.
    pub(crate) fn least_slab_bytes(&self, class: usize) -> u64 {
        self.block_bytes(class).next_multiple_of(self.page_bytes)
    }

    /// The size of a slab where there is room to spare.
    pub(crate) fn roomy_slab_bytes(&self, class: usize) -> u64 {
        let block_bytes = self.block_bytes(class);
        let wanted_bytes = (block_bytes * SLAB_BLOCKS).min(SLAB_PAGES * self.page_bytes);
        let mut slab_bytes = wanted_bytes.next_multiple_of(self.page_bytes);
        // At most an eighth may be left over after the last block.
        while slab_bytes % block_bytes > slab_bytes / 8 {
            slab_bytes += self.page_bytes;
        }
        slab_bytes.min(self.max_slab_bytes)
    }

    /// No slab has more blocks than this power of two.
    pub(super) fn max_slab_blocks(&self) -> u64 {
        2 * SLAB_BLOCKS.max(self.page_bytes >> self.unit_shift)
    }
}

/// Finds the class of a size up to [`BLOCK_BYTES`] in one load. Past the largest class it has the unused one.
pub(crate) struct ClassTable([u8; (BLOCK_BYTES / TABLE_STEP_BYTES) as usize]);

impl ClassTable {
    /// A table is filled in place, since an unoptimised build makes many copies of what it moves.
    pub(crate) const EMPTY: Self = Self([CLASSES as u8 - 1; _]);

    pub(crate) fn fill(&mut self, classes: &SizeClasses) {
        let mut start = 0;
        for (class, block_bytes) in classes.all().enumerate() {
            let end = (block_bytes.min(BLOCK_BYTES) / TABLE_STEP_BYTES) as usize;
            self.0[start..end].fill(class as u8);
            start = end;
        }
    }

    /// The class for a request whose last byte is at this offset.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(crate) fn class(&self, last_byte: u64) -> usize {
        let class = self.0[(last_byte / TABLE_STEP_BYTES) as usize].into();
        // SAFETY: the table has only classes up to `MAX_UNITS`, and the unused one.
        unsafe { std::hint::assert_unchecked(class < CLASSES) };
        class
    }
}

#[cfg(all(test, not(loom)))]
impl SizeClasses {
    /// The classes of a host pool with pages of 4 KiB.
    pub(crate) fn usual() -> Self {
        tests::classes(64, 4096)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    pub(super) fn classes(alignment: u64, page_bytes: u64) -> SizeClasses {
        let max_segment_bytes = 1 << 30;
        SizeClasses::new(&Geometry {
            alignment,
            page_bytes,
            max_segment_bytes,
            commits_on_demand: true,
        })
    }

    fn for_each_geometry(check: impl Fn(SizeClasses, u64, u64)) {
        for alignment in [32, 64, 256, 4096] {
            for page_bytes in [4096, 16384, 65536] {
                check(classes(alignment, page_bytes), alignment, page_bytes);
            }
        }
    }

    #[test]
    fn every_size_gets_the_smallest_class_that_holds_it() {
        for_each_geometry(|classes, alignment, _| {
            let mut table = ClassTable::EMPTY;
            table.fill(&classes);
            for bytes in 1..=classes.max_block_bytes() {
                let class = classes.class_of(bytes);
                let block = classes.block_bytes(class);
                assert!(
                    class < classes.count() && block >= bytes && block.is_multiple_of(alignment)
                );
                assert!(bytes > BLOCK_BYTES || table.class(bytes - 1) == class);
                assert!(class == 0 || classes.block_bytes(class - 1) < bytes);
                assert!(block - bytes <= (bytes / 4).max(alignment), "{bytes} in {block}");
            }
        });
    }

    #[test]
    fn with_any_kernel_s_pages_a_hit_can_find_every_block() {
        for_each_geometry(|classes, _, _| assert_eq!(classes.max_block_bytes(), BLOCK_BYTES));
    }

    #[test]
    fn slabs_hold_their_blocks_and_waste_little() {
        for_each_geometry(|classes, _, page_bytes| {
            for (class, block) in classes.all().enumerate() {
                let roomy = classes.roomy_slab_bytes(class);
                let least = classes.least_slab_bytes(class);
                assert!(block <= least && least <= roomy && roomy <= 16 * page_bytes);
                assert!(roomy % block <= roomy / 8 && least - block < page_bytes);
                assert!(roomy / block <= classes.max_slab_blocks());
                assert_eq!(block <= classes.max_packed_bytes(), page_bytes / block >= 2);
            }
        });
    }
}
