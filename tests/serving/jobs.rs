//! Random jobs on random trees. Every limit holds, no growth is left waiting, and every request that fits is granted.
//!
//! `TENSORPOOL_SEEDS` says how many programs to try.

use std::{cell::RefCell, env, rc::Rc, time::Duration};

use tensorpool::{Buffer, Pool, Quota};
use testkit::{
    random::Random,
    task::{Task, yield_now},
};

use crate::assert_all_back;

/// Every size is a multiple of this, so that each buffer counts for exactly its size.
const UNIT: u64 = 128 << 10;
const BUDGET: u64 = 64 * UNIT;

/// The pool, a child, or a quota in which jobs take quotas.
struct Account {
    parent: usize,
    min_bytes: u64,
    max_bytes: u64,
    is_quota: bool,
    buffer_bytes: u64,
}

#[derive(Default)]
struct Job {
    account: usize,
    max_bytes: u64,
    /// `Some` while it runs.
    quota: Option<Quota>,
    has_ended: bool,
}

/// What the program has, as far as it knows.
struct Model {
    /// The pool is the first, and its own parent. A parent comes before its children.
    accounts: Vec<Account>,
    jobs: Vec<Rc<RefCell<Job>>>,
    /// Whether the program still has a handle to every account.
    has_handles: bool,
}

impl Model {
    fn ancestry(&self, account: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(account), |&id| (id > 0).then(|| self.accounts[id].parent))
    }

    /// What each account uses, with `more` bytes in one of them.
    fn used_bytes(&self, more: (usize, u64)) -> Vec<u64> {
        let mut used: Vec<u64> = self.accounts.iter().map(|account| account.buffer_bytes).collect();
        let mut is_open = vec![self.has_handles; used.len()];
        used[more.0] += more.1;
        for job in self.jobs.iter().map(|job| job.borrow()) {
            used[job.account] += job.quota.as_ref().map_or(0, Quota::size_bytes);
            is_open[job.account] |= !job.has_ended;
        }
        for (id, account) in self.accounts.iter().enumerate().skip(1).rev() {
            let prepaid_bytes = if is_open[id] { account.min_bytes } else { 0 };
            used[account.parent] += used[id].max(prepaid_bytes);
            is_open[account.parent] |= is_open[id];
        }
        used
    }

    fn fits(&self, account: usize, bytes: u64) -> bool {
        let used = self.used_bytes((account, bytes));
        self.accounts.iter().zip(used).all(|(account, used)| used <= account.max_bytes)
    }
}

fn units(random: &mut Random, most_bytes: u64) -> u64 {
    (random.log_uniform(1, (most_bytes / UNIT) as usize + 2) as u64 - 1) * UNIT
}

fn random_tree(root: &Pool, random: &mut Random) -> (Vec<Pool>, Vec<Account>) {
    let account = |parent, min_bytes, max_bytes, is_quota| Account {
        parent,
        min_bytes,
        max_bytes,
        is_quota,
        buffer_bytes: 0,
    };
    let (mut pools, mut accounts) = (vec![root.clone()], vec![account(0, 0, BUDGET, false)]);
    for _ in 0..random.below(8) {
        let parent = random.below(pools.len());
        let (small, large) = (units(random, BUDGET / 2), BUDGET - units(random, BUDGET / 2));
        let (min_bytes, max_bytes, is_quota) = match random.below(6) {
            0 => (0, u64::MAX, false),
            1 | 2 => (0, large / 2, false),
            3 | 4 => (small, large, false),
            _ => (large / 4 / UNIT * UNIT, large / 4 / UNIT * UNIT, true),
        };
        let made = match is_quota {
            true => pools[parent].try_quota(max_bytes).map(|quota| Pool::clone(&quota)),
            false => pools[parent].child_with_minimum("child", min_bytes, max_bytes),
        };
        if let Ok(pool) = made {
            pools.push(pool);
            accounts.push(account(parent, min_bytes, max_bytes, is_quota));
        }
    }
    (pools, accounts)
}

/// Waits for `future`, unless that takes more than `polls` of the task.
async fn with_patience<T>(polls: usize, future: impl Future<Output = T>) -> Option<T> {
    let mut task = Task::new(future);
    for _ in 0..polls {
        if let Some(output) = task.run() {
            return Some(output);
        }
        yield_now().await;
    }
    None
}

async fn run_job(pool: Pool, job: Rc<RefCell<Job>>, mut random: Random) {
    let max_bytes = job.borrow().max_bytes;
    let granted = match random.below(8) {
        0 | 1 => pool.quota(max_bytes).await,
        2 => pool.growing_quota_blocking(0, max_bytes, Duration::ZERO),
        _ => pool.growing_quota(units(&mut random, max_bytes), max_bytes).await,
    };
    let Ok(quota) = granted else { return };
    job.borrow_mut().quota = Some(quota.clone());
    let mut cache = quota.growing_buffer::<u8>().unwrap();
    for _ in 0..random.below(12) {
        yield_now().await;
        let (size_bytes, need_bytes) = (quota.size_bytes(), quota.max_bytes() - quota.size_bytes());
        let bytes = units(&mut random, need_bytes);
        match random.below(7) {
            0 => quota.grow(need_bytes).await.unwrap(),
            1 => quota.grow(bytes).await.unwrap(),
            2 => {
                let is_grown = with_patience(random.below(4), quota.grow(bytes)).await.is_some();
                assert_eq!(quota.size_bytes(), size_bytes + if is_grown { bytes } else { 0 });
            }
            3 => _ = quota.try_grow(units(&mut random, BUDGET / 4)),
            4 => _ = quota.shrink(units(&mut random, size_bytes)),
            _ => {
                let len = units(&mut random, quota.max_bytes()) as usize;
                cache.reserve(len).await.unwrap();
            }
        }
    }
    // The buffer outlives its quota for a while.
    let survivor = cache.into_buffer();
    job.borrow_mut().quota = None;
    drop(quota);
    if random.below(2) == 0 {
        yield_now().await;
    }
    drop(survivor);
}

struct Program {
    model: Model,
    /// With the index of each one's job.
    tasks: Vec<(usize, Task<'static, ()>)>,
    random: Random,
}

impl Program {
    /// Polls one of the tasks that have been woken, and says whether there was any.
    fn step(&mut self) -> bool {
        let woken: Vec<usize> =
            (0..self.tasks.len()).filter(|&it| self.tasks[it].1.is_woken()).collect();
        let Some(&index) = woken.get(self.random.below(woken.len())) else { return false };
        if self.tasks[index].1.step().is_some() {
            self.end(index);
        }
        assert!(self.model.fits(0, 0), "a limit was passed");
        true
    }

    fn end(&mut self, index: usize) {
        let (job, task) = self.tasks.swap_remove(index);
        drop(task);
        let mut job = self.model.jobs[job].borrow_mut();
        (job.quota, job.has_ended) = (None, true);
    }

    /// Starts jobs, cancels some, and takes buffers outside quotas. Returns those, which are never freed.
    fn load(&mut self, pools: &[Pool]) -> Vec<(usize, Buffer<u8>)> {
        let mut buffers: Vec<(usize, Buffer<u8>)> = Vec::new();
        for _ in 0..300 {
            let account = self.random.below(pools.len());
            match self.random.below(16) {
                0..4 => {
                    let max_bytes = units(&mut self.random, BUDGET);
                    let job = Rc::new(RefCell::new(Job { account, max_bytes, ..Job::default() }));
                    let random = Random(self.random.below(1 << 30) as u64);
                    let task = Task::new(run_job(pools[account].clone(), job.clone(), random));
                    self.tasks.push((self.model.jobs.len(), task));
                    self.model.jobs.push(job);
                }
                4 if !self.tasks.is_empty() => {
                    let index = self.random.below(self.tasks.len());
                    self.end(index);
                }
                5 | 6 => {
                    let bytes = units(&mut self.random, BUDGET / 4);
                    if let Ok(buffer) = pools[account].scratch_of(bytes as usize) {
                        self.model.accounts[account].buffer_bytes += bytes;
                        buffers.push((account, buffer));
                    }
                }
                7 if !buffers.is_empty() => {
                    let (account, buffer) = buffers.swap_remove(self.random.below(buffers.len()));
                    self.model.accounts[account].buffer_bytes -= buffer.len() as u64;
                }
                _ => _ = self.step(),
            }
        }
        buffers
    }

    /// Runs every task until it ends, or waits for more than the buffers leave.
    fn drain(&mut self) {
        loop {
            while self.step() {}
            let job = |index: usize| self.model.jobs[self.tasks[index].0].borrow();
            assert!((0..self.tasks.len()).all(|index| job(index).quota.is_none()), "a deadlock");
            // A waiter keeps the quotas above it open, and others may be waiting for those.
            let is_quota = |id: &usize| self.model.accounts[*id].is_quota;
            let depth =
                |index: &usize| self.model.ancestry(job(*index).account).filter(is_quota).count();
            let Some(index) = (0..self.tasks.len()).max_by_key(depth) else { return };
            assert!(
                !self.model.fits(job(index).account, job(index).max_bytes),
                "it fits, and waits"
            );
            self.end(index);
        }
    }
}

#[test]
fn every_job_that_fits_finishes() {
    let mut wait_count = 0;
    let seeds: u64 = env::var("TENSORPOOL_SEEDS").map_or(1000, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let (pool, mut random) = (Pool::builder().max_bytes(BUDGET).build().unwrap(), Random(seed));
        let (pools, accounts) = random_tree(&pool, &mut random);
        let model = Model { accounts, jobs: Vec::new(), has_handles: true };
        let mut program = Program { model, tasks: Vec::new(), random };
        let buffers = program.load(&pools);
        drop(pools);
        program.model.has_handles = false;
        program.drain();
        drop(buffers);
        let stats = pool.stats();
        assert_eq!((stats.waiting_quotas, stats.held_back_bytes), (0, 0));
        assert!(stats.peak_reserved_bytes <= BUDGET);
        assert_all_back(&pool, BUDGET as usize);
        wait_count += stats.waits;
    }
    assert!(wait_count > 10 * seeds, "too few had to wait");
}
