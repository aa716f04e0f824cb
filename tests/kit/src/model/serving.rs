use std::{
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
        grows: bool,
        there: bool,
    },
    Aligned {
        from: u8,
        size: Size,
        log: u8,
    },
    /// Enough pairs to open a tab.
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
}

struct Held {
    buffer: Buffer<u8>,
    account: usize,
    /// The most that it can count for. In a quota it is exact.
    cost: u64,
    alignment: usize,
    grows: bool,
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

    /// The accounts that a request to `account` counts against.
    fn limits(&self, account: usize) -> impl Iterator<Item = usize> {
        let above =
            |&id: &usize| (id > 0 && !self.accounts[id].is_quota).then(|| self.accounts[id].parent);
        std::iter::successors(Some(account), above)
    }

    fn is_promised(&self, account: usize) -> bool {
        self.limits(account).all(|id| id > 0)
    }

    fn is_alive(&self, account: usize) -> bool {
        let open = (0..self.accounts.len()).filter(|&id| self.accounts[id].handle.is_some());
        open.chain(self.held.iter().map(|held| held.account))
            .any(|id| self.ancestry(id).any(|id| id == account))
    }

    fn set_aside(&self, limit: usize) -> u64 {
        let counts = |&(id, quota): &(usize, &Account)| {
            quota.is_quota && self.limits(quota.parent).any(|id| id == limit) && self.is_alive(id)
        };
        self.accounts.iter().enumerate().filter(counts).map(|(_, quota)| quota.max_bytes).sum()
    }

    fn has_room(&self, account: usize, cost: u64) -> bool {
        self.limits(account).all(|limit| {
            let held =
                self.held.iter().filter(|held| self.limits(held.account).any(|id| id == limit));
            // Outside quotas a block may pin a whole slab, and a run have a page to stagger in.
            let most = |held: &Held| held.cost + if limit == 0 { 64 << 10 } else { 0 };
            held.map(most).sum::<u64>() + self.set_aside(limit) + cost
                <= self.accounts[limit].max_bytes
        })
    }

    /// What fits is served, and in a quota nothing else.
    fn check_outcome<T>(&self, account: usize, cost: u64, outcome: &Result<T, AllocError>) {
        match outcome {
            Ok(_) => assert!(!self.is_promised(account) || self.has_room(account, cost)),
            Err(AllocError::BudgetExhausted { .. }) => {
                assert!(!self.has_room(account, cost), "{cost} fits")
            }
            Err(error) => panic!("unexpected error: {error}"),
        }
    }

    fn choose(&self, choice: u8) -> (usize, Pool) {
        let open = |id: usize| Some((id, self.accounts[id].handle.clone()?));
        let start = usize::from(choice) % self.accounts.len();
        (0..=start).rev().find_map(open).expect("the pool stays open")
    }

    fn open_quota(&mut self, parent: usize, max_bytes: u64, outcome: Result<Quota, AllocError>) {
        self.check_outcome(parent, max_bytes, &outcome);
        let open = |quota: Quota| Account {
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
        self.held.push(held);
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

    fn allocate(&mut self, from: u8, (bytes, alignment): (u64, usize), grows: bool, there: bool) {
        let (account, pool) = self.choose(from);
        let is_run = alignment > 64 || (grows && self.is_promised(account));
        let cost = if is_run { self.pages(bytes, alignment) } else { pool.cost_of(bytes) };
        let outcome = self.elsewhere.run(there, move || match grows {
            true => pool.with_capacity(bytes as usize),
            false => pool.scratch_aligned(bytes as usize, alignment),
        });
        self.check_outcome(account, cost, &outcome);
        if let Ok(mut buffer) = outcome {
            assert!(buffer.capacity() as u64 >= bytes);
            buffer.clear();
            self.keep(Held { buffer, account, cost, alignment, grows: is_run, stamp: from | 1 });
        }
    }

    fn reserve(&mut self, mut held: Held, more: u64, there: bool) {
        let (bytes, before) = (held.buffer.len() as u64 + more, held.range());
        let outcome;
        (outcome, held) =
            self.elsewhere.run(there, move || (held.buffer.try_reserve(more as usize), held));
        assert!(holds_only(&held.buffer, held.stamp));
        let is_promised = self.is_promised(held.account);
        if outcome.is_err() || more == 0 {
            assert_eq!(held.range(), before);
        }
        // The buffer is out of the books, so its whole new size must fit.
        if is_promised && held.grows && held.alignment as u64 <= self.root.cost_of(1) && more > 0 {
            self.held.push(Held { buffer: Buffer::default(), cost: 0, ..held });
            self.check_outcome(held.account, self.pages(bytes, held.alignment), &outcome);
            self.held.pop();
        }
        if outcome.is_ok() && more > 0 {
            let capacity = held.buffer.capacity() as u64;
            assert!(capacity >= bytes);
            held.cost = self.pages(if is_promised { bytes } else { capacity }, held.alignment);
            held.grows = true;
        }
        self.keep(held);
    }

    fn shrink(&mut self, mut held: Held, len: usize, there: bool) {
        let capacity = held.buffer.capacity();
        held.buffer.truncate(len);
        held = self.elsewhere.run(there, move || (held.buffer.shrink_to_fit(), held).1);
        assert!(holds_only(&held.buffer, held.stamp) && held.buffer.capacity() <= capacity);
        if held.buffer.is_empty() || (held.grows && self.is_promised(held.account)) {
            held.cost = held.cost.min(self.pages(held.buffer.len() as u64, held.alignment));
        } else if self.is_promised(held.account) && held.cost > self.pages(64 << 10, 1) {
            held.cost = self.pages(held.buffer.len() as u64, 1);
            held.grows = true;
        }
        self.keep(held);
    }

    fn apply(&mut self, op: Op) {
        match op {
            Op::Child { of, cap } => {
                let ((parent, pool), max_bytes) = (self.choose(of), cap.bytes(26));
                let handle = pool.child("child", max_bytes).ok();
                self.accounts.push(Account { handle, parent, max_bytes, is_quota: false });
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
                    Poll::Pending => {
                        assert!(!self.has_room(parent, bytes) && pool.try_quota(0).is_err())
                    }
                }
            }
            Op::Close(choice) => {
                if let (id @ 1.., _) = self.choose(choice) {
                    self.accounts[id].handle = None;
                }
            }
            Op::Allocate { from, size, grows, there } => {
                self.allocate(from, (size.bytes(23), 64), grows, there)
            }
            Op::Aligned { from, size, log } => {
                self.allocate(from, (size.bytes(20), 128 << (log % 10)), false, false)
            }
            Op::Cycle { from, size, there } => {
                let (pool, len) = (self.choose(from).1, size.bytes(20) as usize);
                self.elsewhere
                    .run(there, move || (0..20).for_each(|_| drop(pool.scratch_of::<u8>(len))));
            }
            Op::Reserve { choice, size, there } => {
                self.take(choice)
                    .map(|held| self.reserve(held, size.bytes(23), there))
                    .unwrap_or(());
            }
            Op::Shrink { choice, size, there } => {
                self.take(choice)
                    .map(|held| self.shrink(held, size.bytes(21) as usize, there))
                    .unwrap_or(());
            }
            Op::Free { choice, there } => {
                let held = self.take(choice);
                self.elsewhere.run(there, move || drop(held));
            }
            Op::Trim => _ = self.root.trim(),
            Op::Exit => self.elsewhere.exit(),
        }
    }

    /// It reads one child or quota, since that closes its tabs.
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
            if self.is_promised(id) {
                assert_eq!(stats.reserved_bytes, live.map(|held| held.cost).sum::<u64>());
            }
        }
    }
}

/// Runs the operations that `input` spells on a [`Pool`] with children and quotas, and panics if it
/// misbehaves.
pub fn check_serving(input: &[u8]) {
    let (setup, ops): (Setup, Vec<Op>) = script(input);
    let max_bytes = (setup.budget.bytes(10) + 16) << 16;
    let builder = Pool::builder().max_bytes(max_bytes);
    let builder = setup
        .max_idle
        .into_iter()
        .fold(builder, |builder, size| builder.max_idle_bytes(size.bytes(24)));
    let root = builder.build().unwrap();
    let accounts =
        vec![Account { handle: Some(root.clone()), parent: 0, max_bytes, is_quota: false }];
    let (held, occupied, elsewhere) = Default::default();
    let mut model = Model { root, accounts, held, occupied, elsewhere };
    for (index, op) in ops.into_iter().enumerate() {
        model.apply(op);
        model.check_statistics(if index % 4 == 0 { index as u8 / 4 } else { 0 });
    }
    let Model { root, accounts, held, mut elsewhere, .. } = model;
    drop(accounts);
    let root = (!setup.handles_go_first).then_some(root);
    for mut held in held {
        _ = held.buffer.try_reserve(5000);
        assert!(holds_only(&held.buffer, held.stamp));
    }
    if let Some(root) = root {
        drop(root.try_quota(max_bytes).unwrap());
        root.trim();
        assert_eq!((root.stats().live_buffers, root.stats().reserved_bytes), (0, 0));
    }
    elsewhere.exit();
}
