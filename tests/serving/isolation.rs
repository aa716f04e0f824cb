//! No tenant sees the bytes of another, and none pays for clearing its own.

use std::thread;

use tensorpool::{Buffer, Pool};
use testkit::{
    process::{isolated, resident_bytes},
    storage::{Mock, Shape},
};

use crate::{KIB, MIB, take, with_budget};

const SECRET: u8 = 0xA5;
const SIZES: [usize; 5] = [256, 2 * KIB, 4 * KIB, 40 * KIB, MIB];

fn tenant(pool: &Pool) -> Pool {
    pool.child("tenant", u64::MAX).unwrap()
}

fn leave_secrets(pool: &Pool, bytes: usize) {
    for mut buffer in [(); 3].map(|()| take(pool, bytes)) {
        buffer.fill(SECRET);
    }
}

/// Whether any way to ask for uninitialised memory shows a secret.
fn finds_secrets(pool: &Pool, bytes: usize) -> bool {
    let mut buffers: Vec<Buffer<u8>> = (0..3).map(|_| take(pool, bytes)).collect();
    buffers
        .extend([128, 4096, 8192].map(|alignment| pool.scratch_aligned(bytes, alignment).unwrap()));
    buffers.extend([bytes / 2, 3 * bytes].map(|bytes| take(pool, bytes)));
    buffers.iter().any(|buffer| buffer.contains(&SECRET))
}

#[test]
fn no_other_tenant_finds_them() {
    for bytes in SIZES {
        for reader in 0..4 {
            let pool = with_budget(64 * MIB);
            let writer = tenant(&pool);
            leave_secrets(&writer, bytes);
            // This frees its cached blocks, so that their pages can pass on too.
            writer.stats();
            let quota = pool.try_quota(32 << 20).unwrap();
            let readers = [&tenant(&pool), &tenant(&writer), &quota, &pool];
            assert!(!finds_secrets(readers[reader], bytes), "{bytes} bytes, reader {reader}");
        }
    }
}

#[test]
fn the_pool_itself_is_a_tenant_from_before_its_first_child() {
    for bytes in SIZES {
        let pool = Pool::new();
        leave_secrets(&pool, bytes);
        pool.snapshot();
        assert!(!finds_secrets(&tenant(&pool), bytes), "{bytes}");
    }
}

#[test]
fn a_child_that_takes_over_the_record_of_another_is_a_new_tenant() {
    let pool = Pool::new();
    for bytes in SIZES {
        leave_secrets(&tenant(&pool), bytes);
        assert!(!finds_secrets(&tenant(&pool), bytes), "{bytes}");
    }
}

#[test]
fn they_do_not_cross_with_another_threads_cache() {
    for bytes in SIZES {
        let pool = Pool::new();
        thread::scope(|scope| scope.spawn(|| leave_secrets(&tenant(&pool), bytes)).join().unwrap());
        assert!(!finds_secrets(&pool, bytes), "{bytes}");
    }
}

#[test]
fn pages_that_a_buffer_gains_or_moves_to_are_its_tenants() {
    for steps in [10, 100, 3000] {
        let pool = Pool::new();
        let quota = tenant(&pool).try_quota(64 << 20).unwrap();
        let mut caches = [(); 2].map(|()| quota.with_capacity::<u8>(1).unwrap());
        for _ in 0..steps {
            for cache in &mut caches {
                cache.extend_from_slice(&[SECRET; 3 * KIB]).unwrap();
            }
        }
        drop((caches, quota));
        assert!(!finds_secrets(&pool, steps * KIB), "{steps}");
    }
}

#[test]
fn growing_over_another_tenants_pages_does_not_make_their_bytes_ones_own() {
    let pool = Pool::new();
    leave_secrets(&tenant(&pool), MIB);
    let reader = tenant(&pool);
    take(&reader, 100 * KIB).try_reserve(2 * MIB).unwrap();
    reader.preallocate(&[MIB]).unwrap();
    assert!(!finds_secrets(&reader, MIB));
}

#[test]
fn a_tenant_and_its_quotas_reuse_their_own_bytes_uncleared() {
    let pool = Pool::new();
    leave_secrets(&pool, 8 * MIB);
    let tenant = tenant(&pool);
    for bytes in SIZES {
        let quota = || tenant.try_quota(64 << 20).unwrap();
        let (first, second) = (quota(), quota());
        let mut buffer = take(&first, bytes);
        buffer.fill(1);
        let address = buffer.as_ptr();
        drop((buffer, first));
        // This also moves the memory through the page map.
        pool.snapshot();
        let buffer = take(&second, bytes);
        assert!(buffer.as_ptr() == address && buffer.iter().all(|&byte| byte == 1), "{bytes}");
    }
}

#[test]
fn clearing_leaves_a_sparse_buffer_sparse() {
    isolated(|| {
        let (pool, start) = (Pool::new(), resident_bytes().unwrap());
        take(&tenant(&pool), 128 * MIB)[64 * MIB] = SECRET;
        let buffer = take(&tenant(&pool), 128 * MIB);
        assert!(buffer[64 * MIB] == 0 && resident_bytes().unwrap() < start + (16 << 20));
    });
}

#[test]
fn memory_that_a_storage_does_not_clear_is_nobodys() {
    for shape in [Shape::EAGER, Shape::LAZY] {
        let storage = Mock::<true>::new(Shape { max_segment_bytes: 8 << 20, ..shape });
        let pool = Pool::builder().build_on(storage).unwrap();
        let _tenant = tenant(&pool);
        // The mock's new memory is not zero, as if it had been another tenant's.
        assert!(SIZES.iter().all(|&bytes| take(&pool, bytes).iter().all(|&byte| byte == 0)));
    }
}

#[test]
fn on_a_device_tenants_share_no_segment() {
    for shape in [Shape::EAGER, Shape::LAZY] {
        let pool = Pool::builder().build_offsets(Mock::<false>::new(shape)).unwrap();
        let [a, b] = ["a", "b"].map(|name| pool.child(name, u64::MAX).unwrap());
        let quota = a.try_quota(8 << 20).unwrap();
        let mut tenant_of_segment = std::collections::HashMap::new();
        for round in 0..3 {
            for (tenant, pool) in [("a", &a), ("b", &b), ("a", &quota), ("root", &pool)] {
                let sizes = SIZES.map(|bytes| bytes as u64 + round);
                let mut ranges = Vec::from(sizes.map(|bytes| pool.allocate(bytes).unwrap()));
                ranges.push(pool.allocate_dedicated(1 << 20).unwrap());
                for range in ranges {
                    let segment = range.resource().unwrap().0;
                    assert_eq!(*tenant_of_segment.entry(segment).or_insert(tenant), tenant);
                }
            }
        }
    }
}

#[test]
fn on_a_device_tenants_that_have_ended_leave_no_memory_behind() {
    let pool = Pool::builder().build_offsets(Mock::<false>::new(Shape::EAGER)).unwrap();
    for _ in 0..200 {
        let request = pool.child("request", u64::MAX).unwrap();
        drop([4 << 20, 100].map(|bytes| request.allocate(bytes).unwrap()));
    }
    assert!(pool.stats().peak_reserved_bytes < 16 << 20, "{}", pool.stats());
}
