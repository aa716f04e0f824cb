//! Limits count whole wgpu buffers, so that a quota which was granted is served.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    thread,
};

use testkit::random::Random;

use super::*;

const KIB: u64 = 1 << 10;
const BUDGET: u64 = 64 << 20;

fn budgeted(bytes: u64) -> GpuPool {
    let (device, queue) = gpu::noop(32);
    GpuPool::builder(&device, &queue).max_bytes(bytes).build().unwrap()
}

fn take(pool: &GpuPool, bytes: u64) -> Result<GpuTensor<u8>, GpuError> {
    pool.scratch_of(bytes as usize)
}

/// Three tensors of 128 KiB, each of which is all that is left in a buffer of 16 MiB.
fn pin_three_buffers(pool: &GpuPool) -> Vec<GpuTensor<u8>> {
    drop([(); 3].map(|()| take(pool, 16 << 20).unwrap()));
    let mut pins: Vec<GpuTensor<u8>> = Vec::new();
    for _ in 0..3 {
        let others: Vec<&dyn AnyTensor> = pins.iter().map(|pin| pin as _).collect();
        let pin = pool.apart_from(&others).scratch_of(128 << 10).unwrap();
        pins.push(pin);
    }
    pins
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_quota_waits_for_pinned_buffers_and_is_then_served() {
    let pool = budgeted(BUDGET);
    let mut pins = pin_three_buffers(&pool);
    let refusal = pool.try_quota(48 << 20).unwrap_err().to_string();
    assert!(!refusal.contains("bookkeeping"), "{refusal}");
    assert!(take(&pool.try_quota(16 << 20).unwrap(), 16 << 20).is_ok());

    let (is_woken, mut waiting) = (Arc::<Flag>::default(), pin!(pool.quota(48 << 20)));
    let waker = Waker::from(Arc::clone(&is_woken));
    let mut poll = || waiting.as_mut().poll(&mut Context::from_waker(&waker));
    pins.pop();
    assert!(poll().is_pending() && !is_woken.0.load(Relaxed));
    pins.pop();
    assert!(is_woken.0.load(Relaxed));
    let Poll::Ready(Ok(quota)) = poll() else { panic!("there is room") };
    let _halves = [(); 2].map(|()| take(&quota, 24 << 20).unwrap());
}

#[test]
fn a_child_pins_no_more_than_its_cap() {
    let pool = noop_pool(32).1;
    let child = pool.child("a", 8 << 20).unwrap();
    let mut pins = Vec::new();
    for mib in 1..8 {
        drop(take(&child, mib << 20).unwrap());
        pins.push(take(&child, 128 * KIB).unwrap());
    }
    pool.trim();
    assert_eq!(pool.stats().reserved_bytes, 7 * 128 * KIB);
}

#[test]
fn quotas_that_repeat_their_sizes_create_no_more_buffers() {
    let pool = budgeted(BUDGET);
    let job = || {
        let quota = pool.try_quota(8 << 20).unwrap();
        quota.preallocate(&[100_000, 200_000]).unwrap();
        let _tensors = [64, 5000, 400_000, 800_000].map(|bytes| take(&quota, bytes).unwrap());
        pool.buffers_created()
    };
    assert_eq!([job(), job(), job()], [4; 3]);
}

/// Allocates and frees at random. With `promised_bytes`, it stays within them and must never be refused.
fn churn(
    pool: &GpuPool,
    promised_bytes: Option<u64>,
    held: &mut Vec<GpuTensor<u8>>,
    random: &mut Random,
) {
    for _ in 0..random.below(30) {
        if !held.is_empty() && random.below(3) == 0 {
            held.swap_remove(random.below(held.len()));
        }
        let bytes = random.log_uniform(4, 2 << 20) as u64;
        let used_bytes: u64 = held.iter().map(|tensor| pool.cost_of(tensor.len() as u64)).sum();
        match promised_bytes {
            None => held.extend(take(pool, bytes)),
            Some(promised) if used_bytes + pool.cost_of(bytes) <= promised => {
                held.push(take(pool, bytes).expect("it was promised"));
            }
            Some(_) => {}
        }
    }
}

#[test]
fn quotas_and_minimums_are_served_whatever_their_neighbours_do() {
    const SMALL_BUDGET: u64 = 8 << 20;
    let pool = budgeted(SMALL_BUDGET);
    let greedy = pool.child("greedy", SMALL_BUDGET).unwrap();
    let protected = pool.child_with_minimum("protected", 1 << 20, SMALL_BUDGET).unwrap();
    let work = |seed: u64| {
        let (mut random, mut grants) = (Random(seed), 0);
        let (mut plain, mut within_minimum) = (Vec::new(), Vec::new());
        for _ in 0..150 {
            let parent = [&pool, &greedy][random.below(2)];
            churn(parent, None, &mut plain, &mut random);
            plain.retain(|_| random.below(4) == 0);
            if seed == 0 {
                churn(&protected, Some(1 << 20), &mut within_minimum, &mut random);
            }
            let bytes = random.log_uniform(64 << 10, 6 << 20) as u64;
            if let Ok(quota) = parent.try_quota(bytes) {
                let mut held = Vec::new();
                churn(&quota, Some(bytes), &mut held, &mut random);
                plain.extend(held.pop());
                grants += 1;
            }
        }
        assert!(grants > 10, "only {grants} quotas were granted");
    };
    thread::scope(|scope| (0..3).for_each(|seed| _ = scope.spawn(move || work(seed))));
    assert!(pool.stats().peak_reserved_bytes <= SMALL_BUDGET);
    drop(protected);
    assert!(take(&pool.try_quota(SMALL_BUDGET).unwrap(), SMALL_BUDGET).is_ok());
}

#[test]
fn idle_buffers_make_way_for_a_sibling_of_a_quota() {
    let pool = budgeted(BUDGET);
    let quota = pool.try_quota(60 << 20).unwrap();
    drop(take(&quota, 60 << 20).unwrap());
    let sibling = quota.sibling().max_bytes(60 << 20).build().unwrap();
    assert_eq!(pool.stats().reserved_bytes, 0);
    drop(sibling);
    assert!(take(&quota, 60 << 20).is_ok());
}
