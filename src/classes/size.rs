//! Size classes: one for each of the first eight alignment units, then four to a doubling.

use crate::pages::Geometry;

/// Requests above this many pages are runs, whose rounding then wastes at most a quarter.
const LARGEST_CLASS_PAGES: u64 = 4;
/// A slab holds this many blocks, if they fit in [`SLAB_PAGES`] pages.
const SLAB_BLOCKS: u64 = if cfg!(loom) { 2 } else { 16 };
const SLAB_PAGES: u64 = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) struct SizeClasses {
    pub(crate) unit_shift: u32,
    pub(crate) max_block_bytes: u64,
    page_bytes: u64,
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
        let pages = LARGEST_CLASS_PAGES.min(geometry.max_segment_bytes / geometry.page_bytes);
        Self {
            unit_shift: geometry.alignment.ilog2(),
            max_block_bytes: geometry.page_bytes << pages.ilog2(),
            page_bytes: geometry.page_bytes,
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.class_of(self.max_block_bytes) + 1
    }

    /// The smallest class that holds `bytes`, which is not zero.
    #[inline(always)]
    pub(crate) fn class_of(&self, bytes: u64) -> usize {
        let units = (bytes - 1) >> self.unit_shift;
        let doublings = (units | 4).ilog2() - 2;
        (4 * u64::from(doublings) + (units >> doublings)) as usize
    }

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
        slab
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
            let geometry =
                Geometry { alignment, page_bytes, max_segment_bytes: 1 << 30, lazy: true };
            let sizes = SizeClasses::new(&geometry);
            for bytes in 1..=sizes.max_block_bytes {
                let class = sizes.class_of(bytes);
                let block = sizes.block_bytes(class);
                assert!(class < sizes.count() && block >= bytes && block % alignment == 0);
                assert!(class == 0 || sizes.block_bytes(class - 1) < bytes);
                assert!(block - bytes <= (bytes / 4).max(alignment), "{bytes} in {block}");
            }
            for class in 0..sizes.count() {
                let block = sizes.block_bytes(class);
                let [roomy, tight] =
                    [Fit::Roomy, Fit::Tight].map(|fit| sizes.slab_bytes(class, fit));
                assert!(block <= tight && tight <= roomy && roomy <= 8 * page_bytes);
                assert!(roomy % block <= roomy / 8 && tight - block < page_bytes);
            }
        }
    }
}
