//! `PoolAlloc` with random trees of children, minimums and growing quotas. No allocation is refused or corrupted, each
//! is charged to the account that it was made in, and the whole budget comes back.

#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout},
    ptr::NonNull,
    slice,
    sync::Arc,
};

use arbitrary::Arbitrary;
use tensorpool::{AllocAccount, AllocError, PoolAlloc, Quota};

use super::{Elsewhere, Size, holds_only, pick, script};
use crate::task::Task;

/// Smaller allocations are charged to nobody.
const CHARGED_BYTES: usize = 4 << 10;

#[derive(Arbitrary, Debug)]
enum Op {
    Budget(Size),
    Child {
        of: u8,
        minimum: Option<Size>,
        cap: Size,
    },
    Quota {
        of: u8,
        size: Size,
        more: Size,
    },
    Grow {
        choice: u8,
        size: Size,
    },
    TryGrow {
        choice: u8,
        size: Size,
    },
    Shrink {
        choice: u8,
        size: Size,
    },
    /// Polls the requests that wait, and cancels one of those that still do.
    Poll {
        cancel: Option<u8>,
    },
    Close(u8),
    Allocate {
        from: u8,
        size: Size,
        is_zeroed: bool,
        there: bool,
    },
    Reallocate {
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

struct Account {
    /// `None` once it is closed.
    handle: Option<AllocAccount>,
    quota: Option<Quota<AllocAccount>>,
    parent: Option<usize>,
}

/// An allocation that is filled with its stamp.
struct Held {
    allocator: Arc<PoolAlloc>,
    start: NonNull<u8>,
    layout: Layout,
    account: usize,
    stamp: u8,
}

// SAFETY: it owns its memory, which a global allocator takes back on any thread.
unsafe impl Send for Held {}

impl Held {
    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: it owns these bytes. They are the system's pages, and so never undefined.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.layout.size()) }
    }

    fn reallocate(mut self, layout: Layout) -> Self {
        let (kept_len, stamp) = (self.layout.size().min(layout.size()), self.stamp);
        // SAFETY: the allocation has the old layout, and the new one has the same alignment.
        let start =
            unsafe { self.allocator.realloc(self.start.as_ptr(), self.layout, layout.size()) };
        (self.start, self.layout) = (NonNull::new(start).expect("no limit refuses"), layout);
        assert!(holds_only(&self.bytes()[..kept_len], stamp));
        self.bytes().fill(stamp);
        self
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let stamp = self.stamp;
        assert!(holds_only(self.bytes(), stamp));
        // SAFETY: the allocation has this layout, and ends here.
        unsafe { self.allocator.dealloc(self.start.as_ptr(), self.layout) };
    }
}

fn layout(size: Size) -> Layout {
    Layout::array::<u8>(CHARGED_BYTES + size.bytes(22) as usize).unwrap()
}

/// A request in the queue. It ends with the new quota and its parent, or with `None` for growth.
type Request = Task<'static, Result<Option<(Quota<AllocAccount>, usize)>, AllocError>>;

struct Model {
    allocator: Arc<PoolAlloc>,
    /// The first is a child with no cap, which stays open.
    accounts: Vec<Account>,
    requests: Vec<Request>,
    held: Vec<Held>,
    elsewhere: Elsewhere,
}

impl Model {
    fn choose(&self, choice: u8) -> (usize, AllocAccount) {
        let open = |id: usize| Some((id, self.accounts[id].handle.clone()?));
        let start = usize::from(choice) % self.accounts.len();
        (0..=start).rev().find_map(open).expect("the first stays open")
    }

    fn choose_quota(&self, choice: u8) -> Option<Quota<AllocAccount>> {
        self.accounts[self.choose(choice).0].quota.clone()
    }

    fn poll(&mut self) {
        self.requests.retain_mut(|request| {
            let Some(outcome) = request.run() else { return true };
            match outcome {
                Ok(Some((quota, parent))) => self.accounts.push(Account {
                    handle: Some(AllocAccount::clone(&quota)),
                    quota: Some(quota),
                    parent: Some(parent),
                }),
                Ok(None) => {}
                Err(error) => assert!(!error.can_retry(), "it should have waited: {error}"),
            }
            false
        });
    }

    fn ask(&mut self, request: Request) {
        self.requests.push(request);
        self.poll();
    }

    fn allocate(&mut self, from: u8, layout: Layout, is_zeroed: bool, there: bool) {
        let ((account, handle), allocator) = (self.choose(from), Arc::clone(&self.allocator));
        let stamp = self.held.len() as u8 | 1;
        let held = self.elsewhere.run(there, move || {
            // SAFETY: the layout is not empty.
            let start = handle.run(|| unsafe {
                if is_zeroed { allocator.alloc_zeroed(layout) } else { allocator.alloc(layout) }
            });
            let start = NonNull::new(start).expect("no limit refuses");
            let mut held = Held { allocator, start, layout, account, stamp };
            assert!(!is_zeroed || holds_only(held.bytes(), 0));
            held.bytes().fill(stamp);
            held
        });
        self.held.push(held);
    }

    fn apply(&mut self, op: Op) {
        match op {
            Op::Budget(size) => self.allocator.set_max_bytes(size.bytes(26)).unwrap(),
            Op::Child { of, minimum, cap } => {
                let (parent, handle) = self.choose(of);
                let min_bytes = minimum.map_or(0, |size| size.bytes(22));
                if let Ok(child) = handle.child_with_minimum("child", min_bytes, cap.bytes(26)) {
                    self.accounts.push(Account {
                        handle: Some(child),
                        quota: None,
                        parent: Some(parent),
                    });
                }
            }
            Op::Quota { of, size, more } => {
                let ((parent, handle), bytes) = (self.choose(of), size.bytes(23));
                let quota = handle.growing_quota(bytes, bytes + more.bytes(23));
                self.ask(Task::new(async move { Ok(Some((quota.await?, parent))) }));
            }
            Op::Grow { choice, size } => {
                if let Some(growth) = self.choose_quota(choice).map(|it| it.grow(size.bytes(23))) {
                    self.ask(Task::new(async move { growth.await.map(|()| None) }));
                }
            }
            Op::TryGrow { choice, size } => {
                if let Some(quota) = self.choose_quota(choice) {
                    _ = quota.try_grow(size.bytes(23));
                }
            }
            Op::Shrink { choice, size } => {
                if let Some(quota) = self.choose_quota(choice) {
                    assert!(quota.shrink(size.bytes(23)) <= size.bytes(23));
                }
            }
            Op::Poll { cancel } => {
                self.poll();
                drop(cancel.and_then(|choice| pick(&mut self.requests, choice)));
            }
            Op::Close(choice) => {
                if let (id @ 1.., _) = self.choose(choice) {
                    (self.accounts[id].handle, self.accounts[id].quota) = (None, None);
                }
            }
            Op::Allocate { from, size, is_zeroed, there } => {
                self.allocate(from, layout(size), is_zeroed, there);
            }
            Op::Reallocate { choice, size, there } => {
                if let Some(held) = pick(&mut self.held, choice) {
                    self.held
                        .push(self.elsewhere.run(there, move || held.reallocate(layout(size))));
                }
            }
            Op::Free { choice, there } => {
                let held = pick(&mut self.held, choice);
                self.elsewhere.run(there, move || drop(held));
            }
            Op::Trim => _ = self.allocator.trim(),
            Op::Exit => self.elsewhere.exit(),
        }
    }

    fn check_live_bytes(&self, choice: u8) {
        let (id, handle) = self.choose(choice);
        let is_below = |held: &&Held| {
            let mut ancestry =
                std::iter::successors(Some(held.account), |&it| self.accounts[it].parent);
            ancestry.any(|above| above == id)
        };
        let live_bytes: usize = self.held.iter().filter(is_below).map(|it| it.layout.size()).sum();
        assert_eq!(handle.stats().live_bytes, live_bytes as u64);
    }
}

/// Runs the operations that `input` spells on a [`PoolAlloc`] with accounts, and panics if it misbehaves.
pub fn check_global(input: &[u8]) {
    let (accounts_go_first, ops): (bool, Vec<Op>) = script(input);
    let allocator = Arc::new(PoolAlloc::new());
    let handle = Some(allocator.child("all", u64::MAX).unwrap());
    let mut model = Model {
        allocator,
        accounts: vec![Account { handle, quota: None, parent: None }],
        requests: Vec::new(),
        held: Vec::new(),
        elsewhere: Elsewhere::default(),
    };
    for (index, op) in ops.into_iter().enumerate() {
        model.apply(op);
        model.check_live_bytes(index as u8);
    }
    let Model { allocator, accounts, requests, held, mut elsewhere } = model;
    if accounts_go_first {
        drop((requests, accounts, held));
    } else {
        drop((held, accounts, requests));
    }
    elsewhere.exit();
    allocator.set_max_bytes(1 << 20).unwrap();
    drop(allocator.try_quota(1 << 20).expect("the whole budget has come back"));
    let stats = allocator.stats();
    assert_eq!((stats.live_buffers, stats.set_aside_bytes, stats.held_back_bytes), (0, 0, 0));
}
