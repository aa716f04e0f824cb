//! Random trees of children and quotas. No byte crosses tenants, what fits is served, every limit holds, and
//! every count returns to zero.

use std::{
    collections::BTreeSet,
    ops::Range,
    pin::Pin,
    task::{Context, Poll, Waker},
};

use arbitrary::Arbitrary;
use tensorpool::{AllocError, Buffer, Pool, Quota};

use super::{Elsewhere, Occupied, Size, holds_only, pick, script};

#[derive(Arbitrary, Debug)]
struct Setup {
    budget: Size,
    max_idle: Option<Size>,
    handles_go_first: bool,
    buffers_go_first: bool,
}

#[derive(Arbitrary, Debug)]
enum Op {
    Child {
        of: u8,
        cap: Size,
    },
    Quota {
        of: u8,
        size: Size,
    },
    /// Asks for a quota, and cancels it if it must wait.
    Cancel {
        of: u8,
        size: Size,
    },
    Close(u8),
    Allocate {
        from: u8,
        size: Size,
        there: bool,
    },
    Aligned {
        from: u8,
        size: Size,
        log: u8,
    },
    /// Some pairs, so that memory is cached.
    Cycle {
        from: u8,
        size: Size,
        there: bool,
    },
    Reserve {
        choice: u8,
        size: Size,
        there: bool,
    },
    Shrink {
        choice: u8,
        size: Size,
        there: bool,
    },
    Free {
        choice: u8,
        there: bool,
    },
    Trim,
    Exit,
}

/// The pool, a child or a quota.
struct Account {
    /// `None` once it is closed.
    handle: Option<Pool>,
    parent: usize,
    max_bytes: u64,
    is_quota: bool,
    /// What the buffers of its tenant are filled with. It is not zero.
    stamp: u8,
}

struct Held {
    buffer: Buffer<u8>,
    account: usize,
    /// The most that it can count for.
    cost: u64,
    alignment: usize,
    stamp: u8,
}

impl Held {
    fn range(&self) -> Range<u64> {
        let start = self.buffer.as_ptr() as u64;
        start..start + self.buffer.capacity() as u64
    }
}

struct Model {
    root: Pool,
    /// The pool is the first, and its own parent.
    accounts: Vec<Account>,
    held: Vec<Held>,
    occupied: Occupied,
    elsewhere: Elsewhere,
}

impl Model {
    fn ancestry(&self, account: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(account), |&id| (id > 0).then(|| self.accounts[id].parent))
    }

    /// The accounts that a request to `account` counts against. A quota that has closed passes it on.
    fn limits(&self, account: usize) -> impl Iterator<Item = usize> {
        let is_prepaid = |id: usize| id == 0 || (self.accounts[id].is_quota && self.is_open(id));
        let above = move |&id: &usize| (!is_prepaid(id)).then(|| self.accounts[id].parent);
        std::iter::successors(Some(account), above)
    }

    fn is_promised(&self, account: usize) -> bool {
        self.limits(account).all(|id| id > 0)
    }

    /// Whether it or an account below it has a handle.
    fn is_open(&self, account: usize) -> bool {
        let mut open = (0..self.accounts.len()).filter(|&id| self.accounts[id].handle.is_some());
        open.any(|id| self.ancestry(id).any(|id| id == account))
    }

    fn set_aside(&self, limit: usize) -> u64 {
        let counts = |&(id, quota): &(usize, &Account)| {
            quota.is_quota && self.limits(quota.parent).any(|id| id == limit) && self.is_open(id)
        };
        self.accounts.iter().enumerate().filter(counts).map(|(_, quota)| quota.max_bytes).sum()
    }

    fn has_room(&self, account: usize, cost: u64) -> bool {
        self.limits(account).all(|limit| {
            let held =
                self.held.iter().filter(|held| self.limits(held.account).any(|id| id == limit));
            // Outside quotas a block may pin a whole slab, and a run have a page for its offset.
            let most = |held: &Held| held.cost + if limit == 0 { 64 << 10 } else { 0 };
            held.map(most).sum::<u64>() + self.set_aside(limit) + cost
                <= self.accounts[limit].max_bytes
        })
    }

    /// What fits is served.
    fn check_outcome<T>(&self, account: usize, cost: u64, outcome: &Result<T, AllocError>) {
        match outcome {
            Ok(_) => {}
            Err(AllocError::BudgetExhausted { .. }) => {
                assert!(!self.has_room(account, cost), "{cost} fits")
            }
            Err(error) => panic!("unexpected error: {error}"),
        }
    }

    /// The pages that some buffers lie in, by their addresses.
    fn pages_of<'a>(&self, buffers: impl Iterator<Item = &'a Held>) -> u64 {
        let page = self.root.cost_of(1);
        let (mut whole_bytes, mut shared_pages) = (0, BTreeSet::new());
        for range in buffers.map(Held::range).filter(|range| !range.is_empty()) {
            let (first, last) = (range.start / page, (range.end - 1) / page);
            whole_bytes += (last - first).saturating_sub(1) * page;
            shared_pages.extend([first, last]);
        }
        whole_bytes + shared_pages.len() as u64 * page
    }

    fn check_limit(&self, limit: usize) {
        let counts = |held: &&Held| self.limits(held.account).any(|id| id == limit);
        let used_bytes = self.pages_of(self.held.iter().filter(counts)) + self.set_aside(limit);
        assert!(used_bytes <= self.accounts[limit].max_bytes);
    }

    fn choose(&self, choice: u8) -> (usize, Pool) {
        let open = |id: usize| Some((id, self.accounts[id].handle.clone()?));
        let start = usize::from(choice) % self.accounts.len();
        (0..=start).rev().find_map(open).expect("the pool stays open")
    }

    fn open_quota(&mut self, parent: usize, max_bytes: u64, outcome: Result<Quota, AllocError>) {
        self.check_outcome(parent, max_bytes, &outcome);
        let stamp = self.accounts[parent].stamp;
        let open = |quota: Quota| Account {
            stamp,
            handle: Some(Pool::clone(&quota)),
            parent,
            max_bytes,
            is_quota: true,
        };
        self.accounts.extend(outcome.map(open));
    }

    fn keep(&mut self, mut held: Held) {
        assert!(held.buffer.as_ptr().addr().is_multiple_of(held.alignment));
        let capacity = held.buffer.capacity();
        held.buffer.resize(capacity, held.stamp).unwrap();
        self.occupied.insert(0, held.range());
        let limits: Vec<usize> = self.limits(held.account).collect();
        self.held.push(held);
        for limit in limits {
            self.check_limit(limit);
        }
    }

    fn take(&mut self, choice: u8) -> Option<Held> {
        let held = pick(&mut self.held, choice)?;
        assert!(holds_only(&held.buffer, held.stamp));
        self.occupied.remove(0, held.range());
        Some(held)
    }

    /// What a run of `bytes` counts for.
    fn pages(&self, bytes: u64, alignment: usize) -> u64 {
        let page = self.root.cost_of(1);
        let extra = if bytes == 0 { 0 } else { (alignment as u64).saturating_sub(page) };
        (bytes + extra).next_multiple_of(page)
    }

    fn allocate(&mut self, from: u8, bytes: u64, alignment: usize, there: bool) {
        let (account, pool) = self.choose(from);
        let cost = self.pages(bytes, alignment);
        let outcome = self
            .elsewhere
            .run(there, move || pool.scratch_aligned::<u8>(bytes as usize, alignment));
        self.check_outcome(account, self.least_room(account, bytes, alignment), &outcome);
        if let Ok(mut buffer) = outcome {
            let stamp = self.accounts[account].stamp;
            assert!(shows_only_its_tenant(&buffer, stamp), "another tenant's bytes");
            buffer.clear();
            self.keep(Held { buffer, account, cost, alignment, stamp });
        }
    }

    /// The room that a request needs. The pool's own size classes can round it past its pages.
    fn least_room(&self, account: usize, bytes: u64, alignment: usize) -> u64 {
        let rounding = if account == 0 { bytes.min(64 << 10) / 4 } else { 0 };
        self.pages(bytes + rounding, alignment)
    }

    fn reserve(&mut self, mut held: Held, more: u64, there: bool) {
        let (bytes, before) = (held.buffer.len() as u64 + more, held.range());
        let outcome;
        (outcome, held) =
            self.elsewhere.run(there, move || (held.buffer.try_reserve(more as usize), held));
        assert!(holds_only(&held.buffer, held.stamp));
        if outcome.is_err() || more == 0 {
            assert_eq!(held.range(), before);
        }
        let is_promised = self.is_promised(held.account);
        if is_promised && held.alignment as u64 <= self.root.cost_of(1) && more > 0 {
            // The buffer is out of the books, so its whole new size must fit.
            self.check_outcome(held.account, self.pages(bytes, held.alignment), &outcome);
        }
        if outcome.is_ok() && more > 0 {
            let capacity = held.buffer.capacity() as u64;
            assert!(capacity >= bytes);
            held.cost = self.pages(if is_promised { bytes } else { capacity }, held.alignment);
        }
        self.keep(held);
    }

    fn shrink(&mut self, mut held: Held, len: usize, there: bool) {
        let capacity = held.buffer.capacity();
        held.buffer.truncate(len);
        held = self.elsewhere.run(there, move || {
            held.buffer.shrink_to_fit();
            held
        });
        assert!(holds_only(&held.buffer, held.stamp) && held.buffer.capacity() <= capacity);
        if held.buffer.is_empty() || self.is_promised(held.account) {
            held.cost = held.cost.min(self.pages(held.buffer.len() as u64, held.alignment));
        }
        self.keep(held);
    }

    fn apply(&mut self, op: Op) {
        match op {
            Op::Child { of, cap } => {
                let ((parent, pool), max_bytes) = (self.choose(of), cap.bytes(26));
                let handle = pool.child("child", max_bytes).ok();
                let stamp = (self.accounts.len() % 255) as u8 + 1;
                self.accounts.push(Account { handle, parent, max_bytes, is_quota: false, stamp });
            }
            Op::Quota { of, size } => {
                let ((parent, pool), bytes) = (self.choose(of), size.bytes(12) << 12);
                self.open_quota(parent, bytes, pool.try_quota(bytes));
            }
            Op::Cancel { of, size } => {
                let ((parent, pool), bytes) = (self.choose(of), size.bytes(26));
                let mut waiting: Pin<Box<_>> = Box::pin(pool.quota(bytes));
                match waiting.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                    Poll::Ready(outcome) => self.open_quota(parent, bytes, outcome),
                    Poll::Pending => assert!(!self.has_room(parent, bytes)),
                }
            }
            Op::Close(choice) => {
                if let (id @ 1.., _) = self.choose(choice) {
                    self.accounts[id].handle = None;
                }
            }
            Op::Allocate { from, size, there } => self.allocate(from, size.bytes(23), 64, there),
            Op::Aligned { from, size, log } => {
                self.allocate(from, size.bytes(20), 128 << (log % 10), false)
            }
            Op::Cycle { from, size, there } => {
                let (pool, len) = (self.choose(from).1, size.bytes(20) as usize);
                self.elsewhere
                    .run(there, move || (0..20).for_each(|_| drop(pool.scratch_of::<u8>(len))));
            }
            Op::Reserve { choice, size, there } => {
                if let Some(held) = self.take(choice) {
                    self.reserve(held, size.bytes(23), there);
                }
            }
            Op::Shrink { choice, size, there } => {
                if let Some(held) = self.take(choice) {
                    self.shrink(held, size.bytes(21) as usize, there);
                }
            }
            Op::Free { choice, there } => {
                let held = self.take(choice);
                self.elsewhere.run(there, move || drop(held));
            }
            Op::Trim => _ = self.root.trim(),
            Op::Exit => self.elsewhere.exit(),
        }
    }

    /// It reads one child or quota, since that frees its cached blocks.
    fn check_statistics(&self, choice: u8) {
        for (id, pool) in [self.choose(0), self.choose(choice)] {
            let (stats, below) =
                (pool.stats(), |held: &&Held| self.ancestry(held.account).any(|other| other == id));
            let live = self.held.iter().filter(below).filter(|held| held.buffer.capacity() > 0);
            assert_eq!(
                (stats.live_buffers, stats.set_aside_bytes),
                (live.clone().count() as u64, self.set_aside(id))
            );
            assert!(stats.peak_reserved_bytes <= self.accounts[id].max_bytes, "{stats}");
            if id > 0 {
                // Only a buffer that is aligned to more than a page has pages that it does not lie in.
                let slack: u64 =
                    live.clone().map(|held| self.pages(1, held.alignment) - self.pages(1, 1)).sum();
                let least = self.pages_of(live);
                assert!(
                    (least..=least + slack).contains(&stats.reserved_bytes),
                    "{least}: {stats}"
                );
            }
        }
    }
}

/// Pages pass between tenants whole, so it is enough to read some bytes of each.
fn shows_only_its_tenant(bytes: &[u8], stamp: u8) -> bool {
    bytes.iter().step_by(61).chain(bytes.last()).all(|&byte| byte == 0 || byte == stamp)
}

/// Runs the operations that `input` spells on a [`Pool`] with children and quotas, and panics if it
/// misbehaves.
pub fn check_serving(input: &[u8]) {
    let (setup, ops): (Setup, Vec<Op>) = script(input);
    let max_bytes = (setup.budget.bytes(10) + 16) << 16;
    let mut builder = Pool::builder().max_bytes(max_bytes);
    if let Some(size) = setup.max_idle {
        builder = builder.max_idle_bytes(size.bytes(24));
    }
    let root = builder.build().unwrap();
    let accounts = vec![Account {
        handle: Some(root.clone()),
        parent: 0,
        max_bytes,
        is_quota: false,
        stamp: 1,
    }];
    let mut model = Model {
        root,
        accounts,
        held: Vec::new(),
        occupied: Occupied::default(),
        elsewhere: Elsewhere::default(),
    };
    for (index, op) in ops.into_iter().enumerate() {
        model.apply(op);
        model.check_statistics(if index % 4 == 0 { index as u8 / 4 } else { 0 });
    }
    let Model { root, accounts, mut held, mut elsewhere, .. } = model;
    if setup.buffers_go_first {
        held.clear();
        for pool in accounts.iter().filter_map(|account| account.handle.as_ref()).skip(1) {
            let stats = pool.stats();
            assert_eq!((stats.live_buffers, stats.live_bytes, stats.reserved_bytes), (0, 0, 0));
        }
    }
    drop(accounts);
    let root = (!setup.handles_go_first).then_some(root);
    for mut held in held {
        _ = held.buffer.try_reserve(5000);
        assert!(holds_only(&held.buffer, held.stamp));
    }
    if let Some(root) = root {
        drop(root.try_quota(max_bytes).unwrap());
        root.trim();
        let stats = root.stats();
        assert_eq!((stats.live_buffers, stats.reserved_bytes, stats.set_aside_bytes), (0, 0, 0));
        assert_eq!(root.snapshot().children, []);
    }
    elsewhere.exit();
}
