//! The free-index ring. It starts just below the wrap of its counters, so every model crosses that.

use std::{cell::RefCell, collections::BTreeSet, rc::Rc};

use super::{Payload, check, race};
use crate::{
    block_pool::BlockPool,
    block_pool::{Claimed, FreeBlocks, Ring},
};

struct Blocks {
    ring: Ring,
    payloads: Vec<Payload>,
}

impl Blocks {
    fn new(capacity: u32) -> Rc<Self> {
        let payloads = (0..capacity).map(|_| Payload::new()).collect();
        let ring = Ring::new(capacity).unwrap();
        ring.restock(0..capacity);
        Rc::new(Self { ring, payloads })
    }

    fn own(&self, claimed: Claimed) -> Claimed {
        self.payloads[claimed.index() as usize].set_owned(true);
        claimed
    }

    fn claim(&self) -> Option<Claimed> {
        self.ring.claim().map(|claimed| self.own(claimed))
    }

    fn claim_batch(&self, max: usize) -> Vec<Claimed> {
        let mut batch = Vec::new();
        self.ring.claim_batch(max, || true, |claimed| batch.push(self.own(claimed)));
        batch
    }

    fn free(&self, claimed: Claimed) {
        self.payloads[claimed.index() as usize].set_owned(false);
        self.ring.free(claimed);
    }

    fn assert_whole(&self) {
        assert_eq!(self.claim_batch(8).len(), self.payloads.len());
    }
}

#[test]
fn two_threads_share_one_block() {
    check(5, || {
        let blocks = Blocks::new(1);
        race(&blocks, 2, |blocks, _| {
            (0..2).filter_map(|_| blocks.claim()).for_each(|it| blocks.free(it))
        });
        blocks.assert_whole();
    });
}

#[test]
fn a_claim_succeeds_while_a_block_must_be_free() {
    for (threads, rounds, upsets) in [(2, 3, 4), (3, 1, 3)] {
        check(upsets, move || {
            let blocks = Blocks::new(threads as u32);
            race(&blocks, threads, move |blocks, _| {
                (0..rounds).for_each(|_| blocks.free(blocks.claim().expect("one for each thread")));
            });
            blocks.assert_whole();
        });
    }
}

#[test]
fn three_threads_share_two_blocks() {
    check(3, || {
        let blocks = Blocks::new(2);
        race(&blocks, 3, |blocks, index| {
            (0..2 - index / 2).filter_map(|_| blocks.claim()).for_each(|it| blocks.free(it));
        });
        blocks.assert_whole();
    });
}

/// After its own free a thread must find a block, though its place in the ring follows another's.
#[test]
fn a_thread_that_frees_can_claim() {
    check(5, || {
        let blocks = Blocks::new(2);
        let held = RefCell::new(blocks.claim_batch(2));
        race(&Rc::new((blocks, held)), 2, |(blocks, held), _| {
            let own = held.borrow_mut().pop();
            blocks.free(own.unwrap());
            let _kept = blocks.claim().expect("the other thread takes no more than it gave");
        });
    });
}

#[test]
fn batches_race_claims_and_frees() {
    check(4, || {
        let blocks = Blocks::new(3);
        race(&blocks, 2, |blocks, index| {
            for max in [2, 1 + index] {
                blocks.claim_batch(max).into_iter().for_each(|it| blocks.free(it));
            }
        });
        blocks.assert_whole();
    });
}

#[test]
#[allow(unsafe_code)]
fn claiming_all_and_restocking_race_a_claim() {
    check(5, || {
        let blocks = Blocks::new(3);
        race(&blocks, 2, |blocks, index| {
            if index == 0 {
                (0..2).filter_map(|_| blocks.claim()).for_each(|it| blocks.free(it));
            } else if blocks.ring.claim_all(|| 3) {
                blocks.payloads.iter().for_each(Payload::touch);
                blocks.ring.restock(1..3);
                // SAFETY: this thread took every index, and has kept this one.
                blocks.ring.free(unsafe { Claimed::from_held(0) });
            }
        });
        blocks.assert_whole();
    });
}

/// A block that moves from the unused ones to the ring must not slip between a claim's two looks.
#[test]
fn a_claim_succeeds_while_the_unused_blocks_run_out() {
    for (threads, upsets) in [(2, 5), (3, 3)] {
        check(upsets, move || {
            let blocks = Rc::new(FreeBlocks::new(threads as u32).unwrap());
            let kept = race(&blocks, threads, |blocks, index| {
                let claim = || blocks.claim().expect("one for each thread");
                (0..index.min(1)).for_each(|_| blocks.put(claim()));
                claim().index()
            });
            assert_eq!(kept.into_iter().collect::<BTreeSet<_>>().len(), threads);
        });
    }
}

#[test]
fn an_owned_block_outlives_its_pool() {
    check(4, || {
        let pool = BlockPool::new(1, 2).unwrap();
        let [mut theirs, mut own] = [(); 2].map(|()| pool.claim().unwrap().into_owned());
        let holder = super::spawn(move || theirs[0] = 1);
        drop(pool);
        own[0] = 2;
        holder.join().unwrap();
        assert_eq!(own[0], 2);
    });
}
