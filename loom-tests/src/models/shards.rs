//! Shards by themselves, where a whole pool would need too many upsets to get there.

use std::{ptr, rc::Rc};

use super::{check, memory::Memory, race};
use crate::{
    classes::SizeClasses,
    pages::Pages,
    shards::{Bytes, CacheLimits, Home, Local, Reach, Shards},
    sync::{atomics, locals},
};

/// With the cache locked, only the flag that makes the record vacant can publish the tally.
#[test]
fn a_record_that_is_given_up_while_locked_keeps_its_counts() {
    check(3, || {
        let geometry = Pages::new(Memory::new(true, 4, 64), u64::MAX).unwrap().geometry;
        let shared = Rc::new((Shards::new(), SizeClasses::new(&geometry)));
        race(&shared, 2, |(shards, sizes), index| {
            let home = Home { pool: ptr::null(), keeps_caches: false, take_back: |_, _| () };
            let local = shards.local(home);
            let (tally, writers) = shards.tally(local);
            tally.allocated(Bytes::default(), writers);
            if index == 0 {
                Local::visit(local, |cache, _| {
                    cache.equip(sizes, CacheLimits { block_bytes: 1024, run_bytes: 0 });
                    cache.refill_count(0);
                });
                shards.revoke(Reach::All, |_| {
                    // After the revoker's fence, which would publish it too.
                    tally.allocated(Bytes::default(), writers);
                    locals::destroy();
                });
            }
        });
        atomics::allow_stale_loads(0);
        assert_eq!(shared.0.totals().allocations, 3);
    });
}
