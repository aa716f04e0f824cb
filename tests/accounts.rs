//! Budgets, tenants and quotas for `PoolAlloc`, as this program's own allocator.
//!
//! A test that sets the budget, or reads the whole allocator's statistics, has a process to itself.

use std::{
    cell::RefCell,
    hint::black_box,
    panic::catch_unwind,
    sync::{Arc, Barrier, Mutex, mpsc},
    task::{Context, Wake},
    thread,
    time::Duration,
};

use rayon::prelude::*;
use tensorpool::{AllocAccount, PoolAlloc, Quota};
use testkit::{
    process::{ResidentPeak, isolated, isolated_on_linux},
    random::Random,
    threads::without_hanging,
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[global_allocator]
static ALLOC: PoolAlloc = PoolAlloc::new();

fn written(bytes: usize) -> Vec<u8> {
    black_box(vec![1; bytes])
}

fn tenant() -> AllocAccount {
    ALLOC.child("tenant", u64::MAX).unwrap()
}

fn quota(bytes: usize) -> Quota<AllocAccount> {
    ALLOC.try_quota(bytes as u64).unwrap()
}

fn live(account: &AllocAccount) -> usize {
    account.stats().live_bytes as usize
}

fn wait_until_one_waits() {
    while ALLOC.stats().waiting_quotas == 0 {
        thread::yield_now();
    }
}

#[test]
fn allocations_from_four_kib_are_charged_until_any_thread_frees_them() {
    let account = tenant();
    let sizes = [4 * KIB - 1, 4 * KIB, 5000, 64 * KIB - 1, 64 * KIB, 40 * MIB];
    let held = account.run(|| sizes.map(written));
    let zeros = account.run(|| black_box(vec![0_u8; 5000]));
    let _outside = sizes.map(written);
    assert_eq!(live(&account), sizes[1..].iter().sum::<usize>() + 5000);
    assert!(zeros.iter().all(|&byte| byte == 0));
    let other = tenant();
    thread::scope(|scope| _ = scope.spawn(|| other.run(|| drop((held, zeros)))));
    assert_eq!((live(&account), account.stats().returns, other.stats().returns), (0, 6, 0));
}

#[test]
fn a_vector_stays_in_the_account_that_paid_wherever_it_is_resized() {
    let (payer, other, mut random) = (tenant(), tenant(), Random(1));
    let mut vector = payer.run(|| written(4 * KIB));
    for round in 0..300 {
        let (old_len, len) = (vector.len(), random.log_uniform(4 * KIB, 12 * MIB));
        let mut resize = || {
            vector.reserve_exact(len.saturating_sub(old_len));
            vector.resize(len, 1);
            vector.shrink_to_fit();
        };
        match round % 3 {
            0 => resize(),
            1 => other.run(resize),
            _ => thread::scope(|scope| _ = scope.spawn(resize)),
        }
        assert_eq!((live(&payer), live(&other)), (len, 0));
        assert!(vector.iter().step_by(1000).all(|&byte| byte == 1));
    }
    vector.truncate(100);
    vector.shrink_to_fit();
    assert_eq!((live(&payer), payer.stats().reserved_bytes), (0, 0));
    // From there on it is a new allocation, of whoever grows it.
    other.run(|| vector.reserve_exact(8 * KIB - 100));
    assert_eq!((live(&other), &vector[..]), (8 * KIB, &[1; 100][..]));
}

#[test]
fn shrinking_on_another_thread_needs_no_second_copy() {
    let quota = quota(8 * MIB);
    let mut bytes = quota.run(|| written(8 * MIB));
    bytes.truncate(7 * MIB);
    thread::scope(|scope| _ = scope.spawn(|| bytes.shrink_to_fit()));
    assert_eq!((quota.has_overdrawn(), live(&quota)), (false, 7 * MIB));
}

#[test]
fn growth_that_overdraws_counts_once() {
    let quota = quota(2 * MIB);
    let [mut first, _in_its_way] = quota.run(|| [written(MIB), written(MIB)]);
    first.reserve_exact(MIB);
    assert_eq!(quota.stats().overdrafts, 1);
}

#[test]
fn entering_nests_and_survives_a_panic() {
    let (outer, inner) = (tenant(), tenant());
    let _held = outer.run(|| {
        let first = inner.run(|| written(MIB));
        let panic = || inner.run(|| std::panic::resume_unwind(Box::new(written(MIB).len())));
        assert!(catch_unwind(panic).is_err());
        let shared = AllocAccount::run_outside(|| written(MIB));
        (first, shared, AllocAccount::current().unwrap().run(|| written(MIB)), written(MIB))
    });
    assert_eq!((live(&outer), live(&inner)), (2 * MIB, MIB));
    assert!(AllocAccount::current().is_none());
}

#[test]
fn jobs_that_steal_each_others_work_are_each_charged_for_their_own() {
    let workers = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
    let job = |size: usize| {
        let account = tenant();
        let item = |_| account.run(|| written(size * 4 * KIB));
        // While it waits for its items, this thread runs those of other jobs.
        let items: Vec<Vec<u8>> = account.run(|| (0..100).into_par_iter().map(item).collect());
        let last = account.run(|| written(MIB));
        assert_eq!(live(&account), 100 * size * 4 * KIB + MIB);
        drop((items, last));
    };
    workers.install(|| (1..40_usize).into_par_iter().for_each(job));
}

#[test]
fn a_thread_pool_can_serve_one_account_with_its_work_unchanged() {
    let account = tenant();
    let spawn = |worker: rayon::ThreadBuilder| {
        let account = account.clone();
        thread::spawn(move || account.run(|| worker.run()));
        Ok(())
    };
    let workers =
        rayon::ThreadPoolBuilder::new().num_threads(3).spawn_handler(spawn).build().unwrap();
    let items: Vec<_> = workers.install(|| (0..50).into_par_iter().map(|_| written(MIB)).collect());
    assert!((50 * MIB..51 * MIB).contains(&live(&account)), "{}", items.len());
}

#[test]
fn a_future_is_in_its_account_on_every_thread_and_its_neighbours_are_not() {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(3).build().unwrap();
    let job = async |size: usize| {
        let mut held = Vec::new();
        for _ in 0..100 {
            held.push(written(size));
            tokio::task::yield_now().await;
        }
        held
    };
    let start = |index: usize| {
        let (account, size) = (tenant(), index * 4 * KIB);
        runtime.spawn(job(size));
        (runtime.spawn(account.run_async(job(size))), account, size)
    };
    for (task, account, size) in (1..20).map(start).collect::<Vec<_>>() {
        let _held = runtime.block_on(task).unwrap();
        assert_eq!(live(&account), 100 * size);
    }
}

#[test]
fn a_quota_reports_the_peak_that_would_have_been_enough() {
    let work = || drop((written(MIB), drop(written(3 * MIB + 1)), written(100 * KIB)));
    let first = quota(MIB);
    first.run(work);
    assert!(first.has_overdrawn() && first.peak_bytes() == first.cost_of((4 << 20) + 1));
    let second = quota(first.peak_bytes() as usize);
    second.run(work);
    assert!(!second.has_overdrawn());
}

#[test]
fn an_overdraft_shows_and_makes_later_quotas_wait() {
    isolated(|| {
        ALLOC.set_max_bytes(16 << 20).unwrap();
        let tenant = ALLOC.child("tenant", 12 << 20).unwrap();
        let job = tenant.try_quota(4 << 20).unwrap();
        let within = job.run(|| written(4 * MIB));
        assert!(!job.has_overdrawn() && ALLOC.try_quota(8 << 20).is_ok());
        let beyond = job.run(|| written(20 * MIB));
        assert!(job.has_overdrawn() && tenant.has_overdrawn());
        let overdrafts =
            [job.stats(), tenant.stats(), ALLOC.stats()].map(|it| it.overdraft_bytes >> 20);
        assert_eq!(overdrafts, [20, 12, 8]);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| ALLOC.quota_blocking(8 << 20, Duration::MAX));
            wait_until_one_waits();
            drop(beyond);
            assert!(waiter.join().unwrap().is_ok());
        });
        assert_eq!((job.stats().overdraft_bytes, ALLOC.stats().overdraft_bytes), (0, 0));
        drop(within);
    });
}

#[test]
fn growing_a_quota_pays_off_its_overdraft() {
    isolated(|| {
        ALLOC.set_max_bytes(16 << 20).unwrap();
        let job = ALLOC.growing_quota_blocking(1 << 20, 8 << 20, Duration::ZERO).unwrap();
        let _held = job.run(|| written(3 * MIB));
        job.grow_blocking(2 << 20, Duration::ZERO).unwrap();
        assert_eq!((job.stats().overdraft_bytes, ALLOC.stats().held_back_bytes), (0, 5 << 20));
        assert!(ALLOC.try_quota(8 << 20).is_ok() && ALLOC.try_quota(9 << 20).is_err());
    });
}

#[test]
fn a_budget_counts_what_was_allocated_before_it_and_can_change() {
    isolated(|| {
        drop(written(100 * MIB));
        let weights = written(10 * MIB);
        ALLOC.set_max_bytes(16 << 20).unwrap();
        assert!(ALLOC.stats().reserved_bytes <= 16 << 20);
        assert!(ALLOC.try_quota(5 << 20).is_ok() && ALLOC.try_quota(7 << 20).is_err());
        let _assured = ALLOC.child_with_minimum("assured", 4 << 20, 8 << 20).unwrap();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| ALLOC.quota_blocking(7 << 20, Duration::MAX));
            wait_until_one_waits();
            ALLOC.set_max_bytes(22 << 20).unwrap();
            assert!(waiter.join().unwrap().is_ok());
        });
        ALLOC.set_max_bytes(1 << 20).unwrap();
        assert!(ALLOC.stats().overdraft_bytes >= 13 << 20 && written(MIB).len() < weights.len());
        ALLOC.set_max_bytes(u64::MAX).unwrap();
        assert!(ALLOC.try_quota(1 << 40).is_ok());
    });
}

#[test]
fn what_outlives_its_account_passes_to_the_parent_and_holds_nothing_up() {
    let tenant = ALLOC.child("tenant", 8 << 20).unwrap();
    let mut scratch = tenant.try_quota(4 << 20).unwrap().run(|| written(MIB));
    assert!(tenant.try_quota(7 << 20).is_ok());
    scratch.reserve_exact(4 * MIB);
    assert!(!tenant.has_overdrawn() && live(&tenant) == 5 * MIB);
    assert!(tenant.try_quota(3 << 20).is_ok() && tenant.try_quota(4 << 20).is_err());
    drop(tenant);
    scratch.resize(20 * MIB, 1);
    assert!(scratch.iter().all(|&byte| byte == 1));
}

#[test]
fn a_free_runs_no_waker_itself() {
    struct Locks(Mutex<mpsc::Sender<()>>);
    impl Wake for Locks {
        fn wake(self: Arc<Self>) {
            self.0.lock().unwrap().send(()).unwrap();
        }
    }
    without_hanging(|| {
        let tenant = ALLOC.child("tenant", 1 << 20).unwrap();
        let (held, (sender, woken)) = (tenant.run(|| written(MIB)), mpsc::channel());
        let (mut waiting, scheduler) =
            (Box::pin(tenant.quota(1 << 20)), Arc::new(Locks(sender.into())));
        let waker = Arc::clone(&scheduler).into();
        assert!(waiting.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        // As a runtime does that frees memory while it holds the lock which its wakers take.
        drop((held, scheduler.0.lock().unwrap()));
        woken.recv().unwrap();
        assert!(waiting.as_mut().poll(&mut Context::from_waker(&waker)).is_ready());
    });
}

#[test]
fn threads_that_exit_free_and_allocate_in_their_destructors() {
    struct Late(AllocAccount, Vec<u8>);
    impl Drop for Late {
        fn drop(&mut self) {
            self.1.reserve(MIB);
            self.0.run(|| drop(written(10 * KIB)));
        }
    }
    thread_local!(static LATE: RefCell<Option<Late>> = const { RefCell::new(None) });
    let account = tenant();
    for round in 0..200 {
        let quota = account.try_quota(2 << 20).unwrap();
        let work = move || {
            // Destructors run in the opposite order, so both orders are tried with the allocator's own.
            if round % 2 == 0 {
                LATE.take();
            }
            let vector = quota.run(|| written(10 * KIB));
            LATE.set(Some(Late(AllocAccount::clone(&quota), vector)));
        };
        thread::spawn(work).join().unwrap();
    }
    let stats = account.stats();
    assert_eq!((stats.live_buffers, stats.set_aside_bytes, stats.overdrafts), (0, 0, 0));
    assert!(stats.allocations >= 400);
}

#[test]
fn the_process_stays_within_the_budget_while_jobs_stay_within_their_quotas() {
    const BUDGET: u64 = 64 << 20;
    const THREADS: usize = 8;
    isolated_on_linux(|| {
        ALLOC.set_max_bytes(BUDGET).unwrap();
        let job = |random: &mut Random| {
            let quota_bytes = random.log_uniform(MIB, 48 * MIB);
            let quota = ALLOC.quota_blocking(quota_bytes as u64, Duration::MAX).unwrap();
            let size = random.log_uniform(32 * KIB, quota_bytes / 2) / (4 * KIB) * (4 * KIB);
            quota.run(|| {
                let held: Vec<_> = (1..quota_bytes / size).map(|_| written(size)).collect();
                drop(held);
            });
            assert!(!quota.has_overdrawn());
        };
        let all_started = Barrier::new(THREADS + 1);
        let peak = thread::scope(|scope| {
            for seed in 0..THREADS as u64 {
                let all_started = &all_started;
                scope.spawn(move || {
                    let mut random = Random(seed);
                    // These bring in the code and the stack, which the process then has at rest.
                    (0..5).for_each(|_| job(&mut random));
                    all_started.wait();
                    all_started.wait();
                    (0..60).for_each(|_| job(&mut random));
                });
            }
            all_started.wait();
            ALLOC.trim();
            let peak = ResidentPeak::start();
            all_started.wait();
            peak
        });
        // The rest is for small allocations, and for what the system's heap keeps around them.
        assert!(peak.bytes().unwrap() <= BUDGET + (2 << 20), "{:?}", peak.bytes());
        assert!(ALLOC.stats().waits > 0);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_forked_child_stays_in_its_account_and_can_wait() {
    isolated(|| {
        let tenant = ALLOC.child("tenant", 1 << 20).unwrap();
        let wait_for_a_free = || {
            let held = tenant.run(|| written(MIB));
            thread::scope(|scope| {
                scope.spawn(|| tenant.quota_blocking(1 << 20, Duration::MAX).unwrap());
                wait_until_one_waits();
                drop(held);
            });
        };
        // This starts the thread that grants quotas, which the child will not have.
        wait_for_a_free();
        let in_the_child = || {
            assert_eq!(written(8 * KIB).len(), live(&tenant));
            AllocAccount::run_outside(wait_for_a_free);
        };
        assert_eq!(tenant.run(|| testkit::process::in_a_child(in_the_child)), 0);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_forked_child_can_set_a_budget_whatever_a_thread_was_doing() {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    isolated(|| {
        let (_open, is_done) = (quota(MIB), AtomicBool::new(false));
        let in_the_child = || {
            ALLOC.set_max_bytes(64 << 20).unwrap();
            drop(ALLOC.try_quota(32 << 20).unwrap());
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    std::hint::black_box(Vec::<u8>::with_capacity(MIB));
                }
            });
            let failures =
                (0..100).filter(|_| testkit::process::in_a_child(in_the_child) != 0).count();
            is_done.store(true, Relaxed);
            assert_eq!(failures, 0);
        });
    });
}
