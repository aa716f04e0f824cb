//! Buffers that grow, shrink, change type or keep an alignment.

use std::{
    io::{ErrorKind, Write},
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

use tensorpool::{AllocError, Buffer, Limit, Pool};
use testkit::{
    process::{ResidentPeak, isolated, skip},
    storage::{Mock, Shape},
};

use crate::{KIB, MIB, assert_all_back, limit_of, take, with_budget};

/// Appends `step` bytes that hold the step's number.
fn push_step(buffer: &mut Buffer<u8>, step: usize) -> Result<(), AllocError> {
    buffer.try_reserve(step)?;
    buffer.resize(buffer.len() + step, (buffer.len() / step) as u8)
}

fn assert_steps(buffer: &[u8], step: usize) {
    let holds =
        |(index, part): (usize, &[u8])| part[0] == index as u8 && part[1..] == part[..step - 1];
    assert!(buffer.chunks(step).enumerate().all(holds));
}

#[test]
fn caches_side_by_side_reach_a_budget_a_cap_or_a_quota() {
    let faces: [fn(usize) -> Pool; 3] = [
        with_budget,
        |bytes| Pool::new().child("tenant", bytes as u64).unwrap(),
        |bytes| Pool::clone(&with_budget(bytes).try_quota(bytes as u64).unwrap()),
    ];
    for pool in faces.map(|face| face(100 * MIB)) {
        let mut cache = pool.with_capacity(0).unwrap();
        while push_step(&mut cache, MIB).is_ok() {}
        assert_eq!(cache.len(), 100 * MIB);
        assert_steps(&cache, MIB);
        drop(cache);

        let mut caches = [(); 4].map(|()| pool.with_capacity(MIB).unwrap());
        while caches.iter_mut().all(|cache| push_step(cache, MIB).is_ok()) {}
        caches.iter_mut().for_each(Buffer::shrink_to_fit);
        while push_step(&mut caches[0], MIB).is_ok() {}
        assert!(caches.iter().map(|cache| cache.len()).sum::<usize>() >= 99 * MIB);
        caches.iter().for_each(|cache| assert_steps(cache, MIB));
    }
}

#[test]
fn in_a_full_pool_each_buffer_of_a_quota_grows_to_its_cost() {
    for (step, steps) in [(100, 90), (4 * KIB, 300), (300 * KIB, 30)] {
        let bytes = 2 * Pool::new().cost_of((step * steps) as u64) as usize;
        let pool = with_budget(bytes);
        let quota = pool.try_quota(bytes as u64).unwrap();
        let mut caches = [(); 2].map(|()| quota.with_capacity(1).unwrap());
        for _ in 0..steps {
            let grow = |cache| push_step(cache, step).unwrap();
            // A task moves from thread to thread.
            thread::scope(|scope| _ = scope.spawn(|| caches.iter_mut().for_each(grow)));
        }
        caches.iter().for_each(|cache| assert_steps(cache, step));
        assert_eq!(limit_of(caches[0].try_reserve(16 * KIB)), Limit::Quota);
        drop((caches, quota));
        assert_all_back(&pool, bytes);
    }
}

#[test]
fn small_steps_move_seldom_and_keep_at_most_a_quarter_to_spare() {
    let root = Pool::new();
    for pool in [&root, &root.try_quota(1 << 30).unwrap()] {
        let (mut caches, mut moved_bytes) = ([(); 2].map(|()| pool.with_capacity(0).unwrap()), 0);
        for _ in 0..30_000 {
            for cache in &mut caches {
                let before = (cache.as_ptr(), cache.len());
                push_step(cache, 1000).unwrap();
                moved_bytes += if cache.as_ptr() == before.0 { 0 } else { before.1 };
                assert!(
                    cache.capacity() <= (cache.len() + cache.len() / 4).max(cache.len() + 16 * KIB)
                );
            }
        }
        assert!(moved_bytes < 6 * 60_000_000, "{moved_bytes}");
        caches.iter().for_each(|cache| assert_steps(cache, 1000));
    }
}

/// With no capacity to spare, each would otherwise be copied past the other at every step.
#[test]
fn caches_in_a_quota_stop_moving_while_they_are_still_small() {
    let pool = with_budget(64 * MIB);
    let quota = pool.try_quota(8 << 20).unwrap();
    let (mut caches, mut moved_bytes) = ([(); 2].map(|()| quota.with_capacity(0).unwrap()), 0);
    for _ in 0..1000 {
        for cache in &mut caches {
            let (address, len) = (cache.as_ptr(), cache.len());
            push_step(cache, 4096).unwrap();
            if cache.as_ptr() != address {
                moved_bytes += len;
            }
        }
    }
    assert!(moved_bytes < 32 * MIB, "{moved_bytes}");
}

#[test]
fn no_second_copy_is_resident() {
    isolated(|| {
        let (pool, peak) = (Pool::new(), ResidentPeak::start());
        let mut caches = [(); 2].map(|()| pool.with_capacity(0).unwrap());
        for _ in 0..150 {
            caches.iter_mut().for_each(|cache| push_step(cache, MIB).unwrap());
        }
        assert!(peak.bytes().unwrap() < 320 << 20, "{:?}", peak.bytes());
    });
}

#[test]
fn a_failure_changes_nothing() {
    let pool = with_budget(4 * MIB);
    for len in [0, 100, MIB] {
        let mut buffer = pool.copied(&vec![7_u8; len]).unwrap();
        let before = (buffer.as_ptr(), buffer.capacity(), pool.stats().live_bytes);
        let _rest = take(&pool, 2 * MIB);
        assert!(buffer.try_reserve(2 * MIB + 1).unwrap_err().can_retry());
        assert!(!buffer.try_reserve(5 * MIB).unwrap_err().can_retry());
        assert_eq!(buffer.try_reserve(usize::MAX), Err(AllocError::Overflow));
        assert_eq!(buffer.write(&vec![0; 3 * MIB]).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(
            (buffer.as_ptr(), buffer.capacity(), pool.stats().live_bytes - (2 << 20)),
            before
        );
        assert!(buffer.try_extend((0..).filter(|_| true).map(|_: u32| 1)).is_err());
        assert_eq!(buffer, vec![7; len]);
    }
    assert!(matches!(Buffer::<u8>::default().try_push(1), Err(AllocError::TooLarge { .. })));
}

#[test]
fn shrinking_gives_the_tail_back_from_any_thread_and_can_be_undone() {
    let pool = with_budget(8 * MIB);
    let child = pool.child("tenant", 8 << 20).unwrap();
    let mut buffer = child.copied(&vec![7_u8; 8 * MIB]).unwrap();
    let start = buffer.as_ptr().addr();
    for (len, is_remote) in [(6 * MIB, false), (MIB, true), (100, false), (0, true)] {
        buffer.truncate(len);
        match is_remote {
            true => thread::scope(|scope| _ = scope.spawn(|| buffer.shrink_to_fit())),
            false => buffer.shrink_to_fit(),
        }
        assert!(buffer == vec![7; len] && (len < MIB || buffer.as_ptr().addr() == start));
        assert_eq!(buffer.capacity(), len.next_multiple_of(64));
        assert_eq!([&child, &pool].map(|pool| pool.stats().live_bytes), [len as u64; 2]);
        drop(take(&child, 8 * MIB - len.next_multiple_of(64 * KIB)));
    }
    write!(buffer, "token {}", 7).unwrap();
    assert!(buffer == *b"token 7" && child.stats().live_buffers == 1);
}

#[test]
fn a_buffer_grows_after_its_pools_handles_are_gone() {
    for shape in [Shape::LAZY, Shape::EAGER] {
        let storage = Mock::<true>::new(Shape { max_segment_bytes: 16 << 20, ..shape });
        let pool = Pool::builder().build_on(storage.clone()).unwrap();
        let quota = pool.try_quota(32 << 20).unwrap();
        let mut buffers = [take(&pool, 0), quota.with_capacity(10).unwrap()];
        drop((pool, quota));
        for _ in 0..200 {
            buffers.iter_mut().for_each(|buffer| push_step(buffer, 30_000).unwrap());
        }
        buffers.iter().for_each(|buffer| assert_steps(buffer, 30_000));
        drop(buffers);
        assert!(storage.ledger().segments.is_empty());
    }
    let mut buffer = Pool::new().with_capacity(0).unwrap();
    (0..100).for_each(|_| push_step(&mut buffer, 100_000).unwrap());
    assert_steps(&buffer, 100_000);
}

#[test]
fn a_cast_copies_nothing_and_loses_nothing() {
    let pool = Pool::new();
    let floats = pool.copied(&[1.0_f32, 2.0, 3.0]).unwrap();
    let start = floats.as_ptr().addr();
    let error = floats.cast::<u64>().unwrap_err();
    assert!(error.to_string().contains("12 bytes cannot be `[u64]`"), "{error}");
    let mut bits = error.into_buffer().cast::<u32>().unwrap();
    assert_eq!((bits.as_ptr().addr(), bits[2]), (start, 3.0_f32.to_bits()));
    bits.try_extend(0..1000).unwrap();
    assert_eq!(bits.cast::<u8>().unwrap().len(), 4012);
    assert_eq!(pool.stats().live_bytes, 0);
}

#[test]
fn an_alignment_holds_on_any_storage_and_through_every_move() {
    #[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(256))]
    struct Line([u8; 256]);

    let storage = Mock::<true>::new(Shape { max_segment_bytes: 32 << 20, ..Shape::LAZY });
    let (own, root) = (Pool::builder().build_on(storage).unwrap(), Pool::new());
    for pool in [&own, &root, &root.try_quota(1 << 30).unwrap()] {
        for (len, alignment) in
            [0, 1, 999_936].into_iter().flat_map(|len| [1, 128, 4096, 2 * MIB].map(|a| (len, a)))
        {
            let mut buffers = [(); 3].map(|()| pool.scratch_aligned::<u8>(len, alignment).unwrap());
            for (buffer, len) in buffers.iter_mut().zip([0, 100, 6 * MIB]).chain([]) {
                assert!(buffer.as_ptr().addr().is_multiple_of(alignment));
                for len in [len, 7 * MIB, len] {
                    buffer.clear();
                    buffer.try_reserve(len).and_then(|()| buffer.resize(len, 1)).unwrap();
                    buffer.shrink_to_fit();
                    assert!(buffer.as_ptr().addr().is_multiple_of(alignment));
                }
            }
        }
        assert!(pool.scratch_aligned::<u8>(256, 256).unwrap().cast::<Line>().is_ok());
        assert!(take(pool, 256).cast::<Line>().is_err());
        assert!(pool.with_capacity::<Line>(1).unwrap().as_ptr().is_aligned());
        assert!(matches!(pool.scratch_aligned::<u8>(1, 3), Err(AllocError::InvalidConfig(_))));
        assert_eq!(pool.stats().live_bytes, 0);
    }
}

#[test]
fn direct_reads_land_in_aligned_buffers() {
    #[cfg(target_os = "linux")]
    {
        use std::{fs, io::Read, os::unix::fs::OpenOptionsExt};
        let open = || {
            fs::File::options()
                .read(true)
                .custom_flags(libc::O_DIRECT)
                .open(std::env::current_exe()?)
        };
        if open().is_ok() {
            let (pool, expected) =
                (Pool::new(), fs::read(std::env::current_exe().unwrap()).unwrap());
            for mut buffer in [(); 8].map(|()| pool.scratch_aligned::<u8>(999_424, 4096).unwrap()) {
                open().unwrap().read_exact(&mut buffer).unwrap();
                assert!(expected.starts_with(&buffer));
            }
            return;
        }
    }
    skip("this file system has no O_DIRECT");
}

#[test]
fn extending_stops_at_the_iterators_first_end() {
    let mut buffer = Pool::new().with_capacity::<u32>(16).unwrap();
    buffer.try_extend([1, 2, -1, 4].into_iter().map_while(|x| u32::try_from(x).ok())).unwrap();
    assert_eq!(buffer, [1, 2]);
}

#[test]
fn growth_that_needs_two_copies_says_if_they_can_never_fit() {
    let tenant = Pool::new().child("tenant", 16 << 20).unwrap();
    let mut aligned = tenant.scratch_aligned::<u8>(10 * MIB, MIB).unwrap();
    let _in_the_way = take(&tenant, MIB);
    assert!(!aligned.try_reserve(2 * MIB).unwrap_err().can_retry());
}

/// As many would overflow the count that keeps a pool alive, if each had a pin of its own.
#[test]
fn sixteen_million_empty_buffers_leave_the_pool_alive() {
    let pool = Pool::new();
    (1..1 << 24).for_each(|_| std::mem::forget(take(&pool, 0)));
    let mut last = take(&pool, 0);
    drop((take(&pool, 0), pool));
    last.try_push(7).unwrap();
    assert_eq!(last, [7]);
}

#[test]
fn extending_leaves_no_bound_to_the_iterator() {
    struct Unruly(u8);
    impl Iterator for Unruly {
        type Item = u8;
        fn next(&mut self) -> Option<u8> {
            self.0 = self.0.checked_sub(1)?;
            Some(self.0)
        }
        fn try_fold<B, F, R>(&mut self, _: B, _: F) -> R {
            panic!("this could go on after it was told to stop")
        }
    }
    let mut buffer = Pool::new().with_capacity::<u8>(0).unwrap();
    buffer.try_extend(Unruly(200)).unwrap();
    assert!(buffer.iter().copied().eq((0..200).rev()));
}

#[test]
fn very_many_growing_buffers_leave_the_process_its_mappings() {
    isolated(|| {
        if usize::BITS < 64 {
            return skip("32 bits");
        }
        let quota = Pool::new().try_quota(1 << 40).unwrap();
        let mut caches: Vec<_> =
            (0..5000).map(|_| quota.with_capacity::<u8>(256 * KIB).unwrap()).collect();
        caches.iter_mut().for_each(|cache| cache.try_reserve(260 * KIB).unwrap());
        assert!(quota.snapshot().segments.len() < 4200);
    });
}

#[test]
fn a_small_buffer_keeps_its_contents_whichever_call_to_the_storage_fails() {
    for (panics, call) in
        [false, true].into_iter().flat_map(|panics| (0..6).map(move |call| (panics, call)))
    {
        let storage = Mock::<true>::new(Shape::LAZY);
        let pool = Pool::builder().max_bytes(1 << 20).build_on(storage.clone()).unwrap();
        let child = pool.child("child", 8192).unwrap();
        let [first, mut second] = [1_u8, 2].map(|value| child.copied(&[value; 64]).unwrap());
        drop(first);
        pool.trim();
        let mut ledger = storage.ledger();
        (ledger.panics, ledger.failing) = (panics, [ledger.calls + call].into());
        drop(ledger);
        _ = catch_unwind(AssertUnwindSafe(|| second.try_reserve(8000)));
        storage.ledger().failing.clear();
        assert_eq!(second, [2; 64], "{panics} {call}");
    }
}

#[test]
fn growth_with_no_room_for_two_copies_names_the_cap() {
    let pool = Pool::builder().build_on(Mock::<true>::new(Shape::LAZY)).unwrap();
    let child = pool.child("child", 8192).unwrap();
    let (mut buffer, _neighbour) = (take(&child, 64), take(&pool, 64));
    assert_eq!(limit_of(buffer.try_reserve(8000)), Limit::Child("child".into()));
}
