//! Buffers, their sizes and their errors, on one thread. These also run on wasm32.

use std::collections::HashSet;

use bytemuck::{Pod, Zeroable};
use tensorpool::{AllocError, Block, BlockPool, Buffer, Pool, PoolAlloc, Stats};

#[test]
fn handles_cross_threads_and_unwinding() {
    fn shared<
        T: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + 'static,
    >(
        _: &T,
    ) -> usize {
        size_of::<T>()
    }
    let blocks = BlockPool::new(1, 1).unwrap();
    let block: Block<'static> = blocks.claim().unwrap().into_owned();
    let pool = Pool::new();
    let sizes = [shared(&blocks), shared(&block), shared(&pool), shared(&pool.zeroed(1).unwrap())];
    assert!(sizes.into_iter().all(|bytes| bytes <= 48));
    fn sync<T: Sync>(_: &T) {}
    sync(&PoolAlloc::new());
}

#[test]
fn a_new_pool_reserves_nothing() {
    assert_eq!(Pool::new().stats().reserved_bytes, 0);
}

#[test]
fn rounding_stays_within_its_bounds() {
    let pool = Pool::new();
    for len in (6..=24).map(|log| (1 << log) + 1).chain([1, 17, 33_947_648]) {
        let buffer = pool.scratch(len).unwrap();
        let Stats { live_bytes, padding_bytes, .. } = pool.stats();
        assert_eq!(
            (live_bytes, buffer.len(), buffer.as_ptr().addr() % 64),
            (4 * len as u64, len, 0)
        );
        assert!(4 * buffer.capacity() as u64 <= live_bytes + padding_bytes);
        let bound = if live_bytes >= 1 << 20 { live_bytes / 32 } else { (live_bytes / 4).max(64) };
        assert!(padding_bytes <= bound, "{len} floats have {padding_bytes} bytes of padding");
    }
}

#[test]
fn no_earlier_contents_show_through_zeroed_or_growth() {
    let pool = Pool::new();
    for (old, new) in [(1024, 1000), (1 << 18, (1 << 18) - 1), (1 << 18, 1 << 19)] {
        pool.scratch(old).unwrap().fill(f32::NAN);
        let mut buffer = pool.zeroed(new).unwrap();
        buffer.resize(buffer.capacity(), 0.0).unwrap();
        assert!(buffer.len() >= old - 1 && buffer.iter().all(|value| value.to_bits() == 0));
    }
}

#[test]
fn the_length_changes_as_a_vectors_does() {
    let mut buffer = Pool::new().copied(&[1_u32, 2, 3]).unwrap();
    assert_eq!(buffer.capacity(), 16);
    buffer.truncate(2);
    buffer.extend_from_slice(&[7]).unwrap();
    buffer.resize(5, 9).unwrap();
    assert_eq!(buffer.resize(usize::MAX, 0), Err(AllocError::Overflow));
    assert_eq!(buffer, [1, 2, 7, 9, 9]);
    buffer.resize(100_000, 4).unwrap();
    buffer.extend_from_slice(&[5; 100_000]).unwrap();
    assert!(buffer.starts_with(&[1, 2, 7, 9, 9, 4]) && buffer.len() == 200_000);
    assert_eq!(buffer[99_999..100_001], [4, 5]);
    buffer.clear();
    assert!(buffer.is_empty() && buffer.capacity() >= 200_000);
}

#[test]
fn growth_that_is_refused_changes_nothing() {
    let pool = Pool::builder().max_bytes(1 << 20).build().unwrap();
    let mut buffer = pool.copied(&[1_u8, 2]).unwrap();
    assert!(buffer.resize(2 << 20, 0).is_err() && buffer.extend_from_slice(&[0; 1 << 20]).is_err());
    assert_eq!(buffer, [1, 2]);
}

#[test]
fn any_alignment_is_served_with_zeros_too() {
    #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
    #[repr(C, align(128))]
    struct Wide([u8; 128]);

    let pool = Pool::new();
    for alignment in [64, 128, 4096, 1 << 16] {
        for _ in 0..3 {
            let mut bytes = pool.zeroed_aligned::<u8>(100_000, alignment).unwrap();
            assert!(bytes.as_ptr().addr().is_multiple_of(alignment));
            assert!(bytes.iter().all(|&byte| byte == 0));
            bytes.fill(1);
        }
    }
    let mut wide = pool.zeroed_of::<Wide>(3).unwrap();
    wide.resize(5000, Wide([0; 128])).unwrap();
    assert!(wide.as_ptr().is_aligned() && wide.iter().all(|it| *it == Wide([0; 128])));
    let others = [
        pool.copied(&wide[..2]).unwrap(),
        pool.scratch_of(1).unwrap(),
        pool.with_capacity(1).unwrap(),
    ];
    assert!(others.iter().all(|buffer| buffer.as_ptr().is_aligned()));
}

#[test]
fn it_behaves_like_a_slice() {
    let pool = Pool::new();
    let mut buffer = pool.copied(&[1_u8, 2]).unwrap();
    for value in &mut buffer {
        *value *= 2;
    }
    assert_eq!(format!("{buffer:?}"), "[2, 4]");
    assert_eq!(buffer, pool.copied(&buffer).unwrap());
    assert_ne!(buffer, vec![2]);
    assert!(HashSet::from([pool.copied(&buffer).unwrap()]).contains(&[2, 4][..]));
    assert_eq!(Vec::from(buffer), [2, 4]);
    assert!(Buffer::<f32>::default().is_empty());
}

#[test]
fn empty_requests_succeed_in_a_full_pool_and_count_for_nothing() {
    let pool = Pool::builder().max_bytes(1 << 20).build().unwrap();
    let _all = pool.scratch(1 << 18).unwrap();
    let before = pool.stats();
    let mut empty = pool.zeroed(0).unwrap();
    empty.fill(1.0);
    assert!(empty.as_ptr().addr().is_multiple_of(64));
    assert_eq!(pool.scratch_of::<()>(usize::MAX).unwrap().len(), usize::MAX);
    assert!(pool.copied::<u8>(&[]).unwrap().into_vec().is_empty());
    drop(empty);
    assert_eq!(pool.stats(), before);
}

#[test]
fn each_kind_of_bad_request_has_its_error() {
    let pool = Pool::new();
    assert_eq!(pool.zeroed(usize::MAX / 4 + 1).unwrap_err(), AllocError::Overflow);
    assert_eq!(pool.scratch_of::<u8>(isize::MAX as usize + 1).unwrap_err(), AllocError::Overflow);
    assert_eq!(pool.preallocate(&[1, usize::MAX]).unwrap_err(), AllocError::Overflow);
    assert!(matches!(pool.scratch_of::<u8>(isize::MAX as usize), Err(AllocError::TooLarge { .. })));
    let too_coarse = pool.zeroed_aligned::<u8>(1, 1 << 31);
    assert!(matches!(too_coarse, Err(AllocError::Alignment { supported: 0x4000_0000, .. })));
    assert!(matches!(Pool::builder().max_bytes(0).build(), Err(AllocError::InvalidConfig(_))));
    assert_eq!((pool.stats().reserved_bytes, pool.zeroed(1).unwrap()[0]), (0, 0.0));
}

#[test]
fn a_budget_error_says_what_was_asked_what_is_live_and_the_limit() {
    let pool = Pool::builder().max_bytes(1 << 20).build().unwrap();
    let _held = pool.scratch(200_000).unwrap();
    assert_eq!(
        pool.scratch(100_000).unwrap_err().to_string(),
        "budget exhausted: asked for 400000 bytes with 800000 live and a limit of 1048576"
    );
    assert_eq!(pool.stats().failures, 1);
}

#[test]
fn large_buffers_start_on_different_cache_lines() {
    for len in [65_537, 65_536, 65_520] {
        let pool = Pool::new();
        let buffers: Vec<_> = (0..256).map(|_| pool.scratch(len).unwrap()).collect();
        let lines: HashSet<usize> =
            buffers.iter().map(|buffer| buffer.as_ptr().addr() % 4096).collect();
        assert!(lines.len() >= 48, "only {} starts", lines.len());
        assert!(pool.stats().padding_bytes <= pool.stats().live_bytes / 32);
    }
}

#[test]
fn a_budget_holds_as_many_whole_page_buffers_as_fit_it_exactly() {
    let pool = Pool::builder().max_bytes(200 << 18).build().unwrap();
    assert_eq!(std::iter::from_fn(|| pool.scratch(65_536).ok()).collect::<Vec<_>>().len(), 200);
}

#[test]
fn statistics_add_up_and_read_well() {
    let pool = Pool::new();
    drop(pool.scratch(1 << 20).unwrap());
    let _held = pool.scratch((1 << 18) - 1).unwrap();
    let text = pool.stats().to_string();
    assert!(text.starts_with("live      1024.0 KiB in 1 buffers, plus 4 B of padding\n"), "{text}");
    assert!(text.contains("reserved  4.0 MiB (peak 4.0 MiB), of which 3.0 MiB idle"), "{text}");
    assert!(
        text.ends_with("2 served (1 hits, 1 misses, hit rate 50.0%), 1 returned, 0 failed"),
        "{text}"
    );
}

#[test]
fn a_snapshot_shows_classes_holes_and_a_map() {
    let pool = Pool::new();
    drop(pool.scratch(1 << 20).unwrap());
    let mut large: Vec<_> = (0..4).map(|_| pool.scratch(1 << 18).unwrap()).collect();
    large.drain(1..3);
    let _small = [pool.scratch(10).unwrap(), pool.scratch(16).unwrap()];
    let snapshot = pool.snapshot();
    let (class, segment) = (&snapshot.classes[0], &snapshot.segments[0]);
    assert_eq!(
        (class.block_bytes, class.slabs, class.live_blocks, class.idle_bytes),
        (64, 1, 2, 4096 - 128)
    );
    assert_eq!(
        [segment.live_bytes, segment.idle_bytes, segment.largest_free_run_bytes],
        [2 << 20; 3]
    );
    let idle: u64 = snapshot.segments.iter().map(|segment| segment.idle_bytes).sum();
    assert_eq!(idle, pool.stats().idle_bytes);
    assert!(snapshot.to_string().contains("[########................########]"), "{snapshot}");
}

#[test]
fn the_shared_pool_is_one_pool() {
    let _held = Pool::shared().zeroed(5).unwrap();
    assert_eq!(Pool::shared().stats().live_bytes, 20);
}
