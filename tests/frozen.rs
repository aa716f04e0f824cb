//! Lock-freedom: a signal freezes one thread at a random instruction, and another must go on.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
#[test]
fn frozen_threads() {
    testkit::process::skip("freezing a thread needs Linux on x86-64 or aarch64");
}

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod linux {
    use std::{
        pin::pin,
        sync::Mutex,
        task::{Context, Waker},
    };

    use crossbeam_utils::atomic::AtomicCell;
    use tensorpool::{BlockPool, Pool};
    use testkit::{
        freeze::{TRIALS, trials},
        process::isolated,
        random::Random,
    };

    #[test]
    fn a_block_pool_goes_on() {
        isolated(|| {
            let pool = BlockPool::new(64, 4).unwrap();
            let outcome = trials(|_| drop([(); 2].map(|()| pool.claim().unwrap())));
            assert_eq!((outcome.trials, outcome.stuck, pool.available()), (TRIALS, 0, 4));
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
                (TRIALS, 0, 0)
            );
        });
    }

    #[test]
    fn a_pool_at_its_budget_goes_on() {
        isolated(|| {
            let pool = Pool::builder().max_bytes(2 << 20).build().unwrap();
            let outcome = trials(|random| _ = churn(&pool, random));
            assert_eq!((outcome.trials, outcome.stuck), (TRIALS, 0));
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
                (TRIALS, 0, 0)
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
            assert_eq!((outcome.trials, outcome.stuck), (TRIALS, 0));
            assert!(child.stats().failures > 0 && child.stats().live_buffers == 0);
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
