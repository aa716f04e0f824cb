//! Which tenant had each page last, so that no tenant sees another's bytes.

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use crate::base::{
    containers::{Array, OnceBox},
    error::AllocError,
    sync::{AtomicU64, Gauge},
};

/// A child with its quotas, or the pool itself with its own. No number is used twice in a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tenant(pub(super) u64);

impl Tenant {
    /// The pool itself.
    pub(crate) const ROOT: Self = Self(0);
    /// The root's quotas, in a pool where they share no segment with the root.
    pub(crate) const ROOT_QUOTAS: Self = Self(Self::NOBODY.0 - 1);
    /// Stands for a tenant that is unknown or has ended. It is above every real one.
    pub(super) const NOBODY: Self = Self(u64::MAX >> WORD_PAGES);
}

/// How many pages share a word, and so how finely tenants are remembered.
const WORD_PAGES: u32 = if cfg!(loom) { 4 } else { 16 };
const ALL_PAGES: u64 = (1 << WORD_PAGES) - 1;
/// Words are allocated this many at a time, when their pages are first committed.
const GROUP_WORDS: usize = if cfg!(loom) { 2 } else { 256 };
const GROUP_PAGES: u32 = WORD_PAGES * GROUP_WORDS as u32;

/// The last tenants of one segment's pages.
///
/// A word names one tenant, in its high bits. Its low bits mark the pages that this tenant did *not* have
/// last. So zero means that the root had them all, which is true of a pool that has no other tenant.
/// When two tenants share a word, the second makes it forget the first, who then clears its own pages
/// once more.
///
/// Only the holder of a page asks about it. Whatever passes the page from thread to thread also orders
/// these accesses, so they can be relaxed.
pub(super) struct LastTenants {
    groups: Array<OnceBox<[AtomicU64; GROUP_WORDS]>>,
}

impl LastTenants {
    pub(super) fn new(pages: u32) -> Result<Self, AllocError> {
        let groups = Array::new(pages.div_ceil(GROUP_PAGES) as usize, |_| OnceBox::new())?;
        Ok(Self { groups })
    }

    /// Makes room to remember `pages`, so that [`assign`](Self::assign) cannot fail for them. Adds the bytes
    /// of that room to `metadata_bytes`.
    pub(super) fn reserve(
        &self,
        pages: Range<u32>,
        metadata_bytes: &Gauge,
    ) -> Result<(), AllocError> {
        for group in pages.start / GROUP_PAGES..pages.end.div_ceil(GROUP_PAGES) {
            let words = || {
                metadata_bytes.add(size_of::<[AtomicU64; GROUP_WORDS]>() as u64);
                Ok(std::array::from_fn(|_| AtomicU64::new(0)))
            };
            self.groups[group as usize].get_or_fill(words)?;
        }
        Ok(())
    }

    /// Makes `tenant` the last tenant of `pages`, which the caller holds. Passes each stretch that
    /// another tenant may have had to `foreign`.
    #[inline]
    pub(super) fn assign(
        &self,
        pages: Range<u32>,
        tenant: Tenant,
        mut foreign: impl FnMut(Range<u32>),
    ) {
        let all_its_own = tenant.0 << WORD_PAGES;
        let mut stretch = 0..0;
        for index in pages.start / WORD_PAGES..pages.end.div_ceil(WORD_PAGES) {
            let word = self.word(index);
            if word.load(Relaxed) == all_its_own {
                continue;
            }
            let first = index * WORD_PAGES;
            let held = pages.start.max(first)..pages.end.min(first + WORD_PAGES);
            let held_bits = ((1 << held.len()) - 1) << (held.start - first);
            let foreign_bits = take_over(word, held_bits, tenant);
            if foreign_bits == 0 {
                continue;
            }
            for page in held.filter(|page| foreign_bits & (1 << (page - first)) != 0) {
                if stretch.end != page {
                    if !stretch.is_empty() {
                        foreign(stretch);
                    }
                    stretch = page..page;
                }
                stretch.end += 1;
            }
        }
        if !stretch.is_empty() {
            foreign(stretch);
        }
    }

    /// Without the words.
    pub(super) fn metadata_bytes(&self) -> u64 {
        size_of_val(&*self.groups) as u64
    }

    #[inline]
    fn word(&self, index: u32) -> &AtomicU64 {
        let group = self.groups[index as usize / GROUP_WORDS].get();
        &group.expect("committed pages have their words")[index as usize % GROUP_WORDS]
    }
}

/// Gives the pages in `held_bits` to `tenant`, and returns those of them that it did not have last.
fn take_over(word: &AtomicU64, held_bits: u64, tenant: Tenant) -> u64 {
    let not_its_own =
        |old: u64| if old >> WORD_PAGES == tenant.0 { old & ALL_PAGES } else { ALL_PAGES };
    let update = |old: u64| {
        let new = (tenant.0 << WORD_PAGES) | (not_its_own(old) & !held_bits);
        (new != old).then_some(new)
    };
    let (Ok(old) | Err(old)) = word.fetch_update(Relaxed, Relaxed, update);
    not_its_own(old) & held_bits
}

#[cfg(all(test, not(loom)))]
mod tests {
    use testkit::random::Random;

    use super::*;

    const PAGES: u32 = 2 * GROUP_PAGES;

    fn map() -> LastTenants {
        let map = LastTenants::new(PAGES).unwrap();
        map.reserve(0..PAGES, &Gauge::default()).unwrap();
        map
    }

    /// The starts and ends of the foreign stretches.
    fn assign(map: &LastTenants, pages: Range<u32>, tenant: u64) -> Vec<(u32, u32)> {
        let mut stretches = Vec::new();
        map.assign(pages, Tenant(tenant), |pages| stretches.push((pages.start, pages.end)));
        stretches
    }

    #[test]
    fn a_tenant_clears_only_the_pages_that_are_new_to_it() {
        let map = map();
        assert_eq!(assign(&map, 0..100, 0), []);
        assert_eq!(assign(&map, 10..50, 1), [(10, 50)]);
        assert_eq!(assign(&map, 5..70, 1), [(5, 10), (50, 70)]);
        assert_eq!(assign(&map, 5..70, 1), []);
    }

    #[test]
    fn no_page_of_another_tenant_is_overlooked() {
        let (map, mut random) = (map(), Random(1));
        let mut truth = vec![0; PAGES as usize];
        for _ in 0..10_000 {
            let start = GROUP_PAGES - 100 + random.below(200) as u32;
            let pages = start..start + 1 + random.below(40) as u32;
            let tenant = random.below(3) as u64;
            for (start, end) in assign(&map, pages.clone(), tenant) {
                assert!(pages.start <= start && end <= pages.end);
                truth[start as usize..end as usize].fill(tenant);
            }
            assert!(pages.into_iter().all(|page| truth[page as usize] == tenant));
        }
    }
}
