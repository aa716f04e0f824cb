//! Making room in a thread's cache, under the idle cap and the allowance for bins.

use super::{caches::Caches, metadata};
use crate::{
    account::Account,
    base::settings::bins_bytes,
    front_end::{BlockSize, SizeClasses, ThreadCache},
    storage::Storage,
    threads::{Reach, ThreadData},
};

/// Gets the calling thread's cache room for the `wanted` bytes: by raising its limit, or else in place of
/// its least useful runs.
pub(super) fn make_room<S: Storage>(
    caches: &Caches<'_, S>,
    wanted: impl Fn(&mut ThreadCache) -> u64,
) {
    let Some(cap_bytes) = caches.idle_cap.max_bytes() else { return };
    let shortfall = |cache: &mut ThreadCache| {
        let wanted_bytes = wanted(cache);
        if wanted_bytes > cap_bytes { 0 } else { cache.shortfall(wanted_bytes) }
    };
    let Some(missing_bytes @ 1..) = caches.with_own_cache(shortfall) else { return };
    let granted_bytes = obtain(caches, missing_bytes);
    let raised = caches.with_own_cache(|cache| {
        cache.raise_limit(granted_bytes);
        let bytes = caches.pages.geometry().whole_pages(shortfall(cache));
        cache.evict(bytes, |pages| caches.pages.give_back(pages));
    });
    if raised.is_none() {
        caches.idle_cap.take_back(granted_bytes);
    }
}

/// Gets room under the cap for a run that goes on a remote-free list, or says that there is too little.
pub(super) fn make_room_for_remote_free<S: Storage>(caches: &Caches<'_, S>, bytes: u64) -> bool {
    let Some(cap_bytes) = caches.idle_cap.max_bytes() else { return true };
    let granted_bytes = if bytes <= cap_bytes { obtain(caches, bytes) } else { 0 };
    if granted_bytes < bytes {
        caches.idle_cap.take_back(granted_bytes);
    }
    granted_bytes == bytes
}

/// A block in a bin can be all that keeps its slab open. So under an idle cap it counts for the whole slab,
/// or for half of a cap that is too small for two slabs. Otherwise such a pool would call the storage for each block.
pub(super) fn block_size<S: Storage>(
    caches: &Caches<'_, S>,
    classes: &SizeClasses,
    class: usize,
) -> BlockSize {
    let bytes = classes.block_bytes(class);
    let counted_bytes = match caches.idle_cap.max_bytes() {
        Some(cap_bytes) => classes.roomy_slab_bytes(class).min(cap_bytes / 2).max(bytes),
        None => bytes,
    };
    BlockSize { bytes, counted_bytes }
}

/// Lets a child or a quota cache a block of `class`, if the idle cap has room for that block's page.
pub(super) fn start_caching<S: Storage>(caches: &Caches<'_, S>, account: &Account, class: usize) {
    let Caches { pages, idle_cap, accounts, .. } = caches;
    let page_bytes = pages.geometry().page_bytes;
    if idle_cap.max_bytes().is_none() {
        accounts.start_caching(account, class);
    } else if account.blocks().is_some_and(|blocks| blocks.is_disabled(class)) {
        release_for(caches, page_bytes);
        let granted_bytes = idle_cap.grant(page_bytes, pages.idle_bytes());
        if granted_bytes < page_bytes || !accounts.start_caching(account, class) {
            idle_cap.take_back(granted_bytes);
        }
    }
}

/// Doubles the capacity of a bin, within the thread's allowance and such room under the cap as nobody is
/// using. Says whether it rose.
pub(super) fn grow_bin<S: Storage>(
    caches: &Caches<'_, S>,
    data: &mut ThreadData,
    class: usize,
    size: BlockSize,
) -> bool {
    // Blocks keep their slabs charged, which a thread may do only during its loan.
    if !data.reservation.is_open() {
        return false;
    }
    let (budget, cache) = (caches.pages.budget(), &mut data.cache);
    let limit_bytes = budget.max_bytes().min(caches.idle_cap.max_bytes().unwrap_or(u64::MAX));
    let allowance_bytes =
        bins_bytes(budget.reserved(), limit_bytes) / caches.threads.active_count().max(1);
    // The bins leave half of an idle cap to the runs.
    let share_bytes = (caches.idle_cap.max_bytes().unwrap_or(u64::MAX) / 2).max(size.counted_bytes);
    let most_blocks = share_bytes.saturating_sub(cache.bins().counted_bytes()) / size.counted_bytes;
    let blocks = cache.bins().growth_blocks(class, size.bytes, allowance_bytes).min(most_blocks);
    if blocks == 0 || !metadata::has_room(caches) {
        return false;
    }
    let missing_bytes = cache.shortfall(blocks * size.counted_bytes);
    if missing_bytes > 0 {
        cache.raise_limit(caches.idle_cap.grant(missing_bytes, caches.pages.idle_bytes()));
    }
    cache.grow_bin(class, size, blocks)
}

/// Releases the idle pages for which the cap has no room.
pub(super) fn release_above_cap<S: Storage>(caches: &Caches<'_, S>) {
    if !release_for(caches, 0) {
        // A fully committed storage takes back only whole segments, and the cache may have a part of one.
        caches.flush_own();
        release_for(caches, 0);
    }
}

/// Releases idle pages until the cap has room to grant `bytes` more, and says whether it could.
pub(super) fn release_for<S: Storage>(caches: &Caches<'_, S>, bytes: u64) -> bool {
    let Caches { pages, idle_cap, .. } = caches;
    let excess_bytes =
        || pages.idle_bytes().saturating_sub(idle_cap.ungranted_bytes().saturating_sub(bytes));
    if idle_cap.max_bytes().is_none() || excess_bytes() == 0 {
        return true;
    }
    // A cache's limit stays at the most that it has kept, even while all of that is allocated.
    caches.with_own_cache(|cache| idle_cap.take_back(cache.lower_limit(u64::MAX)));
    let excess_bytes = excess_bytes();
    let _flight = caches.in_flight.enter();
    excess_bytes == 0 || pages.release(excess_bytes) >= excess_bytes
}

/// Gets up to `bytes` of room under the idle cap, and returns how much. It may release idle pages, and flush
/// threads that are not busy.
fn obtain<S: Storage>(caches: &Caches<'_, S>, bytes: u64) -> u64 {
    let Caches { pages, idle_cap, .. } = caches;
    if idle_cap.ungranted_bytes() < bytes {
        caches.flush_others(Reach::Idle);
    }
    // Slabs come and go through the page map, so a thread that uses blocks leaves room for some there.
    let bin_bytes = caches.with_own_cache(|cache| cache.bins().counted_bytes()).unwrap_or(0);
    let slab_bytes = bin_bytes.min(bins_bytes(0, idle_cap.max_bytes().unwrap_or(0)));
    let bytes = bytes.min(idle_cap.ungranted_bytes().saturating_sub(slab_bytes));
    release_for(caches, bytes);
    idle_cap.grant(bytes, pages.idle_bytes())
}
