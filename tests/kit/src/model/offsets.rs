use std::ops::Range;

use arbitrary::Arbitrary;
use tensorpool::{AllocError, Allocation, OffsetPool, Pool};

use super::{Accounts, Elsewhere, Occupied, Size, pick, script};
use crate::storage::{Mock, Shape};

#[derive(Arbitrary, Debug)]
struct Setup {
    alignment_log: u8,
    granularity_log: Option<u8>,
    max_segment: Option<Size>,
    budget: Option<Size>,
    max_idle: Option<Size>,
    handle_goes_first: bool,
}

#[derive(Arbitrary, Debug)]
enum Op {
    Allocate { size: Size, there: bool },
    AllocateMany { size: Size, count: u8 },
    Apart { size: Size, from: [u8; 2] },
    Dedicated(Size),
    Free { choice: u8, there: bool },
    FreeMany(u8),
    Preallocate(Size),
    Fail { after: u8, calls: u8 },
    TrimTo(Option<Size>),
    Exit,
}

fn place(allocation: &Allocation<Mock>) -> (u64, Range<u64>) {
    let id = allocation.segment().map_or(u64::MAX, |segment| segment.id);
    (id, allocation.offset()..allocation.offset() + allocation.capacity())
}

struct Model {
    storage: Mock,
    shape: Shape,
    held: Vec<Allocation<Mock>>,
    occupied: Occupied,
    accounts: Accounts,
    elsewhere: Elsewhere,
}

impl Model {
    /// Checks and keeps the outcome of a request, and returns its segment.
    fn request(
        &mut self,
        pool: &OffsetPool<Mock>,
        bytes: u64,
        request: impl FnOnce(&mut Self) -> Result<Allocation<Mock>, AllocError>,
    ) -> Option<u64> {
        let faults = self.storage.ledger().faults;
        let allocation = match request(self) {
            Ok(allocation) => allocation,
            Err(error) => {
                self.accounts.failures += 1;
                let faulted = self.storage.ledger().faults > faults;
                match error {
                    AllocError::Storage(_) => assert!(faulted),
                    AllocError::TooLarge { limit_bytes, .. } => assert!(bytes > limit_bytes),
                    _ if self.shape.granularity == Some(4096)
                        && self.shape.alignment <= 64
                        && !faulted =>
                    {
                        self.accounts.check_refusal(&error, bytes, &pool.snapshot());
                    }
                    _ => assert!(matches!(error, AllocError::BudgetExhausted { .. })),
                }
                return None;
            }
        };
        let (segment, range) = place(&allocation);
        assert!(
            allocation.len() == bytes && allocation.capacity() >= bytes && pool.owns(&allocation)
        );
        assert_eq!(range.start % self.shape.alignment.max(32), 0);
        assert_eq!(
            allocation.resource(),
            (bytes > 0).then(|| (segment, range.start..range.start + bytes))
        );
        self.occupied.insert(segment, range);
        self.accounts.allocated(bytes);
        self.held.push(allocation);
        (bytes > 0).then_some(segment)
    }

    fn allocate(&mut self, pool: &OffsetPool<Mock>, bytes: u64, there: bool) {
        let handle = pool.clone();
        self.request(pool, bytes, |model| {
            model.elsewhere.run(there, move || handle.allocate(bytes))
        });
    }

    fn free(&mut self, choice: u8, there: bool) {
        if let Some(allocation) = pick(&mut self.held, choice) {
            let (segment, range) = place(&allocation);
            assert!(range.is_empty() || self.storage.ledger().is_committed(segment, range.clone()));
            self.occupied.remove(segment, range);
            self.accounts.returned(allocation.len());
            self.elsewhere.run(there, move || drop(allocation));
        }
    }

    fn free_all(&mut self) {
        for index in 0..self.held.len() {
            self.free(index as u8, index % 16 == 1);
        }
    }

    fn apply(&mut self, pool: &OffsetPool<Mock>, op: Op) {
        match op {
            Op::Allocate { size, there } => self.allocate(pool, size.bytes(34), there),
            Op::AllocateMany { size, count } => {
                for _ in 0..count / 4 {
                    self.allocate(pool, size.bytes(19), false);
                }
            }
            Op::Apart { size, from } => {
                let (bytes, count) = (size.bytes(24), self.held.len());
                let others: Vec<usize> = from
                    .iter()
                    .filter_map(|&choice| usize::from(choice).checked_rem(count))
                    .collect();
                let found = self.request(pool, bytes, |model| {
                    pool.allocate_apart(bytes, others.iter().map(|&index| &model.held[index]))
                });
                assert!(others.iter().all(|&index| Some(place(&self.held[index]).0) != found));
            }
            Op::Dedicated(size) => {
                if self
                    .request(pool, size.bytes(26), |_| pool.allocate_dedicated(size.bytes(26)))
                    .is_some()
                {
                    let alone = self.held.last().unwrap();
                    assert_eq!(place(alone).1, 0..alone.segment().unwrap().bytes);
                }
            }
            Op::Free { choice, there } => self.free(choice, there),
            Op::FreeMany(count) => {
                for choice in 0..count {
                    self.free(choice, false);
                }
            }
            Op::Preallocate(size) => {
                self.accounts.failures += u64::from(pool.preallocate(&[size.bytes(26); 3]).is_err())
            }
            Op::Fail { after, calls } => {
                let mut ledger = self.storage.ledger();
                let first = ledger.calls + u64::from(after % 8);
                ledger.failing.extend(first..first + u64::from(calls % 32));
            }
            Op::TrimTo(size) => {
                let reserved = pool.stats().reserved_bytes;
                let released = pool.trim_to(size.map_or(0, |size| size.bytes(28)));
                assert_eq!(released, reserved - pool.stats().reserved_bytes);
            }
            Op::Exit => self.elsewhere.exit(),
        }
    }
}

/// Runs the operations that `input` spells on an [`OffsetPool`] over a storage that only counts and
/// sometimes fails, and panics if it misbehaves.
pub fn check_offsets(input: &[u8]) {
    let (setup, ops): (Setup, Vec<Op>) = script(input);
    let shape = Shape {
        alignment: 1 << (setup.alignment_log % 14),
        max_segment_bytes: setup.max_segment.map_or(u64::MAX, |size| size.bytes(36)),
        granularity: setup.granularity_log.map(|log| 4096 << (2 * (log % 3))),
    };
    let max_bytes = setup.budget.map_or(1 << 36, |size| size.bytes(36));
    let mut builder = Pool::builder().max_bytes(max_bytes);
    if let Some(size) = setup.max_idle {
        builder = builder.max_idle_bytes(size.bytes(28));
    }
    let storage = Mock::new(shape);
    let Ok(pool) = builder.build_offsets(storage.clone()) else {
        let page = shape.alignment.max(32).max(shape.granularity.unwrap_or(0));
        return assert!(max_bytes.min(shape.max_segment_bytes) < page.max(4096));
    };
    let mut model = Model {
        storage: storage.clone(),
        shape,
        held: Vec::new(),
        occupied: Default::default(),
        accounts: Default::default(),
        elsewhere: Default::default(),
    };
    for op in ops {
        model.apply(&pool, op);
        model.accounts.check(pool.stats(), max_bytes);
        let ledger = storage.ledger();
        assert!(pool.stats().reserved_bytes == ledger.held_bytes && ledger.peak_bytes <= max_bytes);
    }
    if setup.handle_goes_first {
        drop(pool);
        model.free_all();
    } else {
        model.free_all();
        pool.trim();
        assert_eq!(pool.stats().reserved_bytes, 0);
    }
    // The other thread is still alive, and must have kept nothing.
    assert!(storage.ledger().segments.is_empty());
    model.elsewhere.exit();
}
