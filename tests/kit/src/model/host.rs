use std::ops::Range;

use arbitrary::Arbitrary;
use tensorpool::{Buffer, Pool};

use super::{Accounts, Elsewhere, Occupied, Size, holds_only, pick, script};

#[derive(Arbitrary, Debug)]
struct Setup {
    budget: Size,
    max_idle: Option<Size>,
    handle_goes_first: bool,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Kind {
    Scratch,
    Zeroed,
    Copied,
}

#[derive(Arbitrary, Debug)]
enum Op {
    Allocate { size: Size, kind: Kind, there: bool },
    AllocateMany { size: Size, count: u8 },
    Free { choice: u8, there: bool },
    FreeMany(u8),
    Resize { choice: u8, size: Size },
    Preallocate(Size),
    Trim,
    TrimTo(Size),
    Exit,
}

struct Held {
    buffer: Buffer<u8>,
    requested: u64,
    stamp: u8,
}

impl Held {
    fn range(&self) -> Range<u64> {
        let start = self.buffer.as_ptr() as u64;
        start..start + self.buffer.capacity() as u64
    }
}

#[derive(Default)]
struct Model {
    held: Vec<Held>,
    occupied: Occupied,
    accounts: Accounts,
    elsewhere: Elsewhere,
}

impl Model {
    fn allocate(&mut self, pool: &Pool, bytes: u64, kind: Kind, there: bool) {
        let (len, stamp, handle) =
            (bytes as usize, self.accounts.allocations as u8 | 1, pool.clone());
        let result = self.elsewhere.run(there, move || match kind {
            Kind::Scratch => handle.scratch_of(len),
            Kind::Zeroed => handle.zeroed_of(len),
            Kind::Copied => handle.copied(&vec![stamp; len]),
        });
        let mut buffer = match result {
            Ok(buffer) => buffer,
            Err(error) => {
                self.accounts.failures += 1;
                return self.accounts.check_refusal(&error, bytes, &pool.snapshot());
            }
        };
        assert!(buffer.len() == len && buffer.as_ptr().addr() % 64 == 0);
        assert!((len..=len + (len / 4).max(64)).contains(&buffer.capacity()));
        match kind {
            Kind::Scratch => {}
            Kind::Zeroed => assert!(holds_only(&buffer, 0)),
            Kind::Copied => assert!(holds_only(&buffer, stamp)),
        }
        buffer.fill(stamp);
        let held = Held { buffer, requested: bytes, stamp };
        self.occupied.insert(0, held.range());
        self.accounts.allocated(bytes);
        self.held.push(held);
    }

    fn free(&mut self, choice: u8, there: bool) {
        if let Some(held) = pick(&mut self.held, choice) {
            assert!(holds_only(&held.buffer, held.stamp));
            self.occupied.remove(0, held.range());
            self.accounts.returned(held.requested);
            self.elsewhere.run(there, move || drop(held));
        }
    }

    fn free_all(&mut self) {
        for index in 0..self.held.len() {
            self.free(index as u8, index % 16 == 1);
        }
    }
}

/// Runs the operations that `input` spells on a [`Pool`] with a budget, and panics if it misbehaves.
pub fn check_pool(input: &[u8]) {
    let (setup, ops): (Setup, Vec<Op>) = script(input);
    let max_bytes = setup.budget.bytes(15).saturating_mul(4096).max(4096);
    let mut builder = Pool::builder().max_bytes(max_bytes);
    if let Some(size) = setup.max_idle {
        builder = builder.max_idle_bytes(size.bytes(24));
    }
    let (pool, mut model) = (builder.build().unwrap(), Model::default());
    for op in ops {
        match op {
            Op::Allocate { size, kind, there } => {
                model.allocate(&pool, size.bytes(22), kind, there)
            }
            Op::AllocateMany { size, count } => {
                for _ in 0..count / 4 {
                    model.allocate(&pool, size.bytes(15), Kind::Zeroed, false);
                }
            }
            Op::Free { choice, there } => model.free(choice, there),
            Op::FreeMany(count) => {
                for choice in 0..count {
                    model.free(choice, false);
                }
            }
            Op::Resize { choice, size } => {
                if let Some(mut held) = pick(&mut model.held, choice) {
                    let len = (size.bytes(22) as usize).min(held.buffer.capacity());
                    held.buffer.resize(len, held.stamp).unwrap();
                    model.held.push(held);
                }
            }
            Op::Preallocate(size) => match pool.preallocate(&[size.bytes(18) as usize; 2]) {
                Ok(()) => {}
                Err(_) => model.accounts.failures += 1,
            },
            Op::Trim => {
                let reserved = pool.stats().reserved_bytes;
                assert_eq!(pool.trim(), reserved - pool.stats().reserved_bytes);
                assert!(
                    pool.snapshot()
                        .segments
                        .iter()
                        .all(|segment| segment.largest_free_run_bytes == 0)
                );
            }
            Op::TrimTo(size) => {
                let (before, keep) = (pool.stats(), size.bytes(24));
                let released = pool.trim_to(keep);
                let pinned: u64 = pool.snapshot().classes.iter().map(|c| c.idle_bytes).sum();
                let (idle, least) = (pool.stats().idle_bytes, keep.min(before.idle_bytes));
                assert!(least < idle + 4096 && idle <= keep.max(pinned), "{idle} of {keep}");
                assert_eq!(released, before.reserved_bytes - pool.stats().reserved_bytes);
            }
            Op::Exit => model.elsewhere.exit(),
        }
        model.accounts.check(pool.stats(), max_bytes);
    }
    if setup.handle_goes_first {
        drop(pool);
        model.free_all();
    } else {
        model.free_all();
        pool.trim();
        model.accounts.check(pool.stats(), max_bytes);
        assert_eq!(pool.stats().reserved_bytes, 0);
    }
    model.elsewhere.exit();
}
