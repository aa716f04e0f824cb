//! Lock-freedom: a signal freezes one thread at a random instruction, and another must go on.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
#[test]
fn frozen_threads() {
    testkit::process::skip("freezing a thread needs Linux on x86-64 or aarch64");
}

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod linux {
    use std::{
        alloc::{GlobalAlloc, Layout},
        pin::pin,
        ptr::NonNull,
        sync::{Mutex, OnceLock},
        task::{Context, Waker},
        thread,
        time::Duration,
    };

    use crossbeam_utils::atomic::AtomicCell;
    use tensorpool::{BlockPool, Pool, PoolAlloc};
    use testkit::{
        balance::assert_empty,
        freeze::{trial_count, trials},
        process::isolated,
        random::Random,
    };

    #[test]
    fn a_block_pool_goes_on() {
        isolated(|| {
            let pool = BlockPool::new(64, 4).unwrap();
            let outcome = trials(|_| drop([(); 2].map(|()| pool.claim().unwrap())));
            assert_eq!((outcome.trials, outcome.stuck, pool.available()), (trial_count(), 0, 4));
        });
    }

    /// Takes every path: hits, refills, slabs that open and retire, runs, growth, refusal and trim.
    fn churn(pool: &Pool, random: &mut Random) -> usize {
        let held = [(); 24].map(|()| pool.scratch(random.log_uniform(16, 100_000)));
        match random.below(64) {
            0 => _ = pool.trim(),
            1 => _ = pool.stats(),
            _ => {}
        }
        held.iter().flatten().count()
    }

    #[test]
    fn a_pool_goes_on() {
        isolated(|| {
            let pool = Pool::new();
            let outcome = trials(|random| assert_eq!(churn(&pool, random), 24));
            pool.trim();
            assert_eq!(
                (outcome.trials, outcome.stuck, pool.stats().reserved_bytes),
                (trial_count(), 0, 0)
            );
        });
    }

    #[test]
    fn a_pool_at_its_budget_goes_on() {
        isolated(|| {
            let pool = Pool::builder().max_bytes(2 << 20).build().unwrap();
            let outcome = trials(|random| _ = churn(&pool, random));
            assert_eq!((outcome.trials, outcome.stuck), (trial_count(), 0));
            assert!(pool.stats().failures > 0 && pool.stats().live_buffers == 0);
        });
    }

    #[test]
    fn a_pool_under_a_cap_goes_on_while_threads_free_each_others_buffers() {
        isolated(|| {
            let (pool, swap) =
                (Pool::builder().max_idle_bytes(4 << 20).build().unwrap(), AtomicCell::new(None));
            let outcome = trials(|random| {
                assert_eq!(churn(&pool, random), 24);
                swap.store(Some(Box::new(pool.scratch(50_000).unwrap())));
            });
            drop(swap);
            pool.trim();
            assert_eq!(
                (outcome.trials, outcome.stuck, pool.stats().reserved_bytes),
                (trial_count(), 0, 0)
            );
        });
    }

    #[test]
    fn a_child_goes_on_at_its_cap_while_a_quota_waits() {
        isolated(|| {
            let pool = Pool::builder().max_bytes(8 << 20).build().unwrap();
            let (child, _held) = (pool.child("child", 2 << 20).unwrap(), pool.scratch(1).unwrap());
            let mut waiting = pin!(pool.quota(8 << 20));
            assert!(waiting.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            let outcome = trials(|random| _ = churn(&child, random));
            assert_eq!((outcome.trials, outcome.stuck), (trial_count(), 0));
            assert!(child.stats().failures > 0 && child.stats().live_buffers == 0);
        });
    }

    /// Each free makes room for the waiter, as far as the queue can tell, so the frozen thread often has its lock.
    #[test]
    fn frees_go_on_while_a_frozen_thread_is_granting_quotas() {
        isolated(|| {
            let pool = Pool::builder().max_bytes(64 << 20).build().unwrap();
            let child = pool.child_with_minimum("child", 8 << 20, 64 << 20).unwrap();
            let _held = pool.scratch(1).unwrap();
            let mut waiting = pin!(child.quota(64 << 20));
            assert!(waiting.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            let outcome = trials(|_| drop(child.scratch(50_000).unwrap()));
            assert_eq!((outcome.trials, outcome.stuck), (trial_count(), 0));
        });
    }

    #[test]
    fn buffers_grow_and_shrink_through_a_child() {
        isolated(|| {
            let pool = Pool::new();
            let child = pool.child("child", 64 << 20).unwrap();
            let outcome = trials(|random| {
                let mut caches = [(); 2].map(|()| child.with_capacity::<u8>(0).unwrap());
                for step in 0..6 {
                    caches[step % 2].try_reserve(random.log_uniform(64, 8 << 20)).unwrap();
                    caches[step % 2].try_push(1).unwrap();
                }
                caches[0].shrink_to_fit();
            });
            assert_eq!((outcome.trials, outcome.stuck), (trial_count(), 0));
            assert_empty(&pool);
        });
    }

    #[test]
    fn a_quota_with_room_goes_on_while_another_waits() {
        isolated(|| {
            let pool = Pool::builder().max_bytes(1 << 40).build().unwrap();
            let (quota, mut waiting) = (pool.try_quota(1 << 40).unwrap(), pin!(pool.quota(1)));
            assert!(waiting.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            // Far from its size, a request has nothing to wait for.
            let outcome = trials(|random| assert_eq!(churn(&quota, random), 24));
            assert_eq!(
                (outcome.trials, outcome.stuck, quota.stats().live_buffers),
                (trial_count(), 0, 0)
            );
        });
    }

    #[test]
    fn frees_go_on_beside_a_thread_that_has_the_queues_lock() {
        isolated(|| {
            let pool = Pool::builder().max_bytes(1 << 40).build().unwrap();
            let tenant = pool.child_with_minimum("tenant", 1 << 30, 1 << 40).unwrap();
            let quota = tenant.growing_quota_blocking(1 << 29, 1 << 30, Duration::ZERO).unwrap();
            // It has every free within the minimum tell the queue.
            let mut waiting = pin!(tenant.quota(1 << 40));
            assert!(waiting.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            let first_thread = OnceLock::new();
            let outcome = trials(|random| {
                // Only the thread that gets frozen resizes the quota, which may wait.
                if *first_thread.get_or_init(|| thread::current().id()) == thread::current().id() {
                    quota.try_grow(quota.shrink(1 << 20)).unwrap();
                }
                drop(
                    [&*quota, &tenant]
                        .map(|account| account.scratch(random.log_uniform(16, 100_000)).unwrap()),
                );
            });
            assert_eq!((outcome.trials, outcome.stuck), (trial_count(), 0));
        });
    }

    #[allow(unsafe_code)]
    fn reallocate(allocator: &PoolAlloc, random: &mut Random) {
        let [old, new] = [(); 2].map(|()| random.log_uniform(64 << 10, 8 << 20));
        let layout = |bytes| Layout::array::<u8>(bytes).unwrap();
        // SAFETY: each call has the allocation of the one before, and its layout.
        unsafe {
            let start = NonNull::new(allocator.alloc(layout(old))).unwrap();
            let start = NonNull::new(allocator.realloc(start.as_ptr(), layout(old), new));
            allocator.dealloc(start.unwrap().as_ptr(), layout(new));
        }
    }

    #[test]
    fn a_global_allocator_goes_on_while_its_timer_releases_memory() {
        static ALLOC: PoolAlloc = PoolAlloc::new();
        isolated(|| {
            ALLOC.release_after(Duration::from_millis(1)).unwrap();
            let outcome = trials(|random| reallocate(&ALLOC, random));
            assert_eq!(
                (outcome.trials, outcome.stuck, ALLOC.stats().live_buffers),
                (trial_count(), 0, 0)
            );
        });
    }

    #[test]
    fn a_global_allocator_goes_on_in_a_quota_that_it_overdraws_while_another_waits() {
        isolated(|| {
            let allocator = PoolAlloc::new();
            allocator.set_max_bytes(4 << 20).unwrap();
            let (quota, mut waiting) =
                (allocator.try_quota(2 << 20).unwrap(), pin!(allocator.quota(4 << 20)));
            assert!(waiting.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            let outcome = trials(|random| quota.run(|| reallocate(&allocator, random)));
            assert_eq!(
                (outcome.trials, outcome.stuck, quota.has_overdrawn()),
                (trial_count(), 0, true)
            );
        });
    }

    #[test]
    fn a_mutex_pool_is_caught() {
        isolated(|| {
            let free = Mutex::new(vec![0, 1]);
            let outcome = trials(|_| {
                let block = free.lock().unwrap().pop().unwrap();
                free.lock().unwrap().push(block);
            });
            assert_eq!(outcome.stuck, 1);
        });
    }
}
