//! Size classes: one for each of the first eight alignment units, then four to a doubling.

use crate::pages::Geometry;

/// The largest class, unless pages are so large that four hold more: only above four does a run's
/// rounding stay within a quarter.
pub(crate) const SMALL_BYTES: u64 = if cfg!(loom) { 512 } else { 64 << 10 };
/// The finest unit of any class.
const TABLE_STEP: u64 = 32;
/// A slab holds this many blocks, if they fit in [`SLAB_PAGES`] pages.
const SLAB_BLOCKS: u64 = if cfg!(loom) { 2 } else { 16 };
const SLAB_PAGES: u64 = 8;

pub(crate) struct SizeClasses {
    pub(crate) unit_shift: u32,
    pub(crate) max_block_bytes: u64,
    page_bytes: u64,
    max_slab_bytes: u64,
    /// The class for each step of size, or `u8::MAX` past the largest.
    table: [u8; (SMALL_BYTES / TABLE_STEP) as usize],
}

/// How large a slab to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fit {
    Roomy,
    /// The fewest pages that hold a block, for when memory is short.
    Tight,
}

impl SizeClasses {
    pub(crate) fn new(geometry: &Geometry) -> Self {
        let Geometry { alignment, page_bytes, max_segment_bytes, .. } = *geometry;
        let pages = (SMALL_BYTES / page_bytes).clamp(4, 16).min(max_segment_bytes / page_bytes);
        let mut sizes = Self {
            unit_shift: alignment.ilog2(),
            max_block_bytes: page_bytes << pages.ilog2(),
            page_bytes,
            max_slab_bytes: max_segment_bytes,
            table: [u8::MAX; (SMALL_BYTES / TABLE_STEP) as usize],
        };
        let mut start = 0;
        for class in 0..sizes.count() {
            let end = (sizes.block_bytes(class).min(SMALL_BYTES) / TABLE_STEP) as usize;
            sizes.table[start..end].fill(class as u8);
            start = end;
        }
        sizes
    }

    /// `class_of` by lookup, for 1 to [`SMALL_BYTES`] bytes. Past the largest class it gives none that exists.
    #[inline(always)]
    pub(crate) fn small_class(&self, bytes: u64) -> usize {
        self.table[((bytes - 1) / TABLE_STEP) as usize].into()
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

    pub(crate) fn slab_bytes(&self, class: usize, fit: Fit) -> u64 {
        let block = self.block_bytes(class);
        let mut slab = match fit {
            Fit::Tight => return block.next_multiple_of(self.page_bytes),
            Fit::Roomy => (block * SLAB_BLOCKS).min(SLAB_PAGES * self.page_bytes),
        }
        .next_multiple_of(self.page_bytes);
        // Few pages, since one live block pins them all, but not with much left over.
        while slab % block > slab / 8 {
            slab += self.page_bytes;
        }
        slab.min(self.max_slab_bytes)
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
                nursery_bytes: 0,
                lazy: true,
            };
            let sizes = SizeClasses::new(&geometry);
            for bytes in 1..=sizes.max_block_bytes {
                let class = sizes.class_of(bytes);
                let block = sizes.block_bytes(class);
                assert!(class < sizes.count() && block >= bytes && block.is_multiple_of(alignment));
                assert!(bytes > SMALL_BYTES || sizes.small_class(bytes) == class);
                assert!(class == 0 || sizes.block_bytes(class - 1) < bytes);
                assert!(block - bytes <= (bytes / 4).max(alignment), "{bytes} in {block}");
            }
            for class in 0..sizes.count() {
                let block = sizes.block_bytes(class);
                let [roomy, tight] =
                    [Fit::Roomy, Fit::Tight].map(|fit| sizes.slab_bytes(class, fit));
                assert!(block <= tight && tight <= roomy && roomy <= 16 * page_bytes);
                assert!(roomy % block <= roomy / 8 && tight - block < page_bytes);
            }
        }
    }
}
