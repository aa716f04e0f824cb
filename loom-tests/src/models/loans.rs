//! Loans against holds, in the account tree alone: a thread's reservation, and an account's cached block.

use std::{
    cell::{Cell, RefCell},
    mem,
    rc::Rc,
};

use super::{
    Payload, check,
    memory::Memory,
    race,
    tree::{CAP, Tree, assert_nothing_charged, charge},
    user::BLOCK,
};
use crate::{
    account::{Account, Reservation},
    base::sync::atomics,
    front_end::{Block, SizeClasses},
    pages::{Address, Pages, Place, Run},
};

/// Gives `account` a slab of `blocks` blocks with no memory behind it, and passes them to `each`.
#[allow(unsafe_code)]
pub(super) fn open_slab(account: &Account, blocks: usize, each: impl FnMut(Block)) {
    let memory = Memory::new(true, 4, 64);
    let classes = SizeClasses::new(Pages::new(memory.clone(), memory.limits()).unwrap().geometry());
    // SAFETY: nothing follows the address.
    let run = unsafe { Run::from_held(Place::new(0, 0), Address::NONE, blocks as u64 * BLOCK) };
    let slabs = account.get_or_make_blocks(&classes).unwrap().slabs();
    slabs.open(run, 0, BLOCK, blocks, each).unwrap();
}

/// A reservation that has all of `account`'s bytes, as after a free.
pub(super) fn full_reservation(account: &Account) -> Reservation {
    let mut reservation = Reservation::CLOSED;
    assert!(charge(account, CAP));
    reservation.open(account);
    reservation.add(CAP);
    reservation
}

/// Starts a hold that never ends, and says whether it met a loan.
fn hold_for_good(account: &Account) -> bool {
    mem::forget(account.limit().hold());
    account.limit().has_loans()
}

/// The payload stands for what lets a recall find the borrower.
#[test]
fn a_loan_either_sees_a_hold_or_is_seen_by_it_with_its_borrower() {
    check(3, || {
        let shared = Rc::new((Tree::with_a_child(CAP), Payload::new()));
        let saw_a_loan = race(&shared, 2, |(tree, borrower), index| {
            if index == 1 {
                return hold_for_good(tree.root()).then(|| borrower.touch()).is_some();
            }
            let mut reservation = Reservation::CLOSED;
            borrower.touch();
            reservation.open(tree.root());
            reservation.is_open()
        });
        assert_eq!(saw_a_loan[0], saw_a_loan[1]);
    });
}

#[test]
fn a_hold_that_sees_no_loan_sees_the_reservation_refunded() {
    check(3, || {
        let tree = Tree::with_a_child(CAP);
        let reservation = RefCell::new(full_reservation(tree.root()));
        let shared = Rc::new((tree, reservation));
        race(&shared, 2, |(tree, reservation), index| match index {
            0 => reservation.borrow_mut().close(tree.root()),
            _ => assert!(hold_for_good(tree.root()) || tree.root().try_charge(CAP).is_ok()),
        });
        assert_nothing_charged(shared.0.root());
    });
}

/// A child's slot for its smallest class, and the two blocks of one slab. Each is in use at first.
struct Slot {
    tree: Rc<Tree>,
    payloads: [Payload; 2],
    in_use: [Cell<Option<Block>>; 2],
    /// How many blocks have left for their slab.
    freed: Cell<u32>,
}

impl Slot {
    fn disabled() -> Rc<Self> {
        let slot = Self {
            tree: Tree::with_a_child(CAP),
            payloads: [Payload::new(), Payload::new()],
            in_use: Default::default(),
            freed: Cell::new(0),
        };
        open_slab(slot.child(), 2, |block| slot.start_using(block));
        Rc::new(slot)
    }

    fn enabled() -> Rc<Self> {
        let slot = Self::disabled();
        slot.enable();
        slot
    }

    fn child(&self) -> &Account {
        self.tree.below()
    }

    fn enable(&self) {
        self.tree.accounts.start_caching(self.child(), 0);
    }

    fn start_using(&self, block: Block) {
        let index = (u64::from(block.offset()) / BLOCK) as usize;
        self.payloads[index].set_owned(true);
        self.in_use[index].set(Some(block));
    }

    fn take(&self) {
        if let Some(block) = self.child().blocks().unwrap().take_cached(0) {
            self.start_using(block);
        }
    }

    /// Says whether the block was cached.
    fn free(&self, index: usize) -> bool {
        let block = self.in_use[index].take().unwrap();
        self.payloads[index].set_owned(false);
        self.child()
            .blocks()
            .unwrap()
            .slot(0)
            .cache(block)
            .map_err(|block| self.free_to_slab(block))
            .is_ok()
    }

    /// The block gets an owner for good, so that a second free of it fails.
    fn free_to_slab(&self, block: Block) {
        self.payloads[(u64::from(block.offset()) / BLOCK) as usize].set_owned(true);
        self.freed.update(|freed| freed + 1);
    }

    fn disable(&self) {
        self.tree.accounts.stop_caching(self.child(), |block| self.free_to_slab(block));
    }

    /// Like a recall at the root, it finds the child only if that is listed.
    fn recall(&self) {
        self.tree.accounts.for_each_caching(|_| self.disable(), |_| ());
    }

    /// No block is cached or lost, and neither limit counts a loan.
    fn assert_recalled(&self) {
        atomics::allow_stale_loads(0);
        let in_use = self.in_use.iter().filter_map(Cell::take).count() as u32;
        assert_eq!(in_use + self.freed.get(), 2);
        assert!(self.child().limits().all(|account| !account.limit().has_loans()));
    }
}

#[test]
fn a_cached_block_passes_to_one_other_thread() {
    check(3, || {
        let slot = Slot::enabled();
        race(&slot, 3, |slot, index| if index == 0 { _ = slot.free(0) } else { slot.take() });
        slot.recall();
        slot.assert_recalled();
    });
}

#[test]
fn two_frees_race_for_one_slot() {
    check(3, || {
        let slot = Slot::enabled();
        race(&slot, 2, Slot::free);
        assert_eq!(slot.freed.get(), 1);
        slot.recall();
        slot.assert_recalled();
    });
}

#[test]
fn a_recall_leaves_no_block_behind_a_free_or_a_take() {
    check(4, || {
        let slot = Slot::enabled();
        race(&slot, 2, |slot, index| {
            if index == 0 {
                slot.free(0);
                slot.take();
                slot.free(1);
            } else {
                slot.recall();
            }
        });
        slot.assert_recalled();
    });
}

#[test]
fn a_slot_that_is_enabled_during_a_recall_is_found_by_the_next() {
    for start in [Slot::disabled, Slot::enabled] {
        check(4, move || {
            let slot = start();
            race(&slot, 2, |slot, index| {
                if index == 0 {
                    slot.enable();
                    slot.free(0);
                } else {
                    slot.disable();
                }
            });
            atomics::allow_stale_loads(0);
            slot.recall();
            slot.assert_recalled();
        });
    }
}

/// The payload stands for the count of loans, which must rise before it falls.
#[test]
fn a_recall_comes_after_the_start_of_the_loan_that_it_ends() {
    check(3, || {
        race(&Rc::new((Slot::disabled(), Payload::new())), 2, |(slot, loans), index| {
            if index == 0 {
                loans.touch();
                return slot.enable();
            }
            // Only a slot that has been enabled takes a block.
            if slot.free(0) {
                slot.disable();
                loans.touch();
            }
        });
    });
}

/// The payload stands for the list of caching accounts, where a late removal would hide the new loan.
#[test]
fn a_slot_is_enabled_again_only_after_the_recall_that_passed_it() {
    check(3, || {
        let slot = Slot::enabled();
        slot.free(0);
        race(&Rc::new((slot, Payload::new())), 2, |(slot, list), index| {
            if index == 0 {
                list.touch();
                return slot.disable();
            }
            slot.enable();
            // The slot was full, so it has room only if it has been disabled and enabled again.
            if slot.free(1) {
                list.touch();
            }
        });
    });
}

#[test]
fn two_threads_that_enable_one_slot_start_one_loan() {
    check(4, || {
        let slot = Slot::disabled();
        race(&slot, 2, |slot, _| slot.enable());
        atomics::allow_stale_loads(0);
        assert!(slot.tree.root().limit().has_loans());
        slot.recall();
        slot.assert_recalled();
    });
}

#[test]
fn a_hold_at_either_limit_sees_a_slots_loan_or_keeps_it_disabled() {
    for held in [Tree::root, Tree::below] {
        check(3, move || {
            let slot = Slot::disabled();
            let met_a_loan = race(&slot, 2, move |slot, index| {
                if index == 0 {
                    slot.enable();
                    slot.free(0);
                }
                index == 1 && hold_for_good(held(&slot.tree))
            });
            if met_a_loan[1] {
                atomics::allow_stale_loads(0);
                slot.recall();
            }
            slot.assert_recalled();
        });
    }
}

#[test]
fn the_last_handle_ends_a_loan_that_the_other_started() {
    check(4, || {
        let slot = Slot::disabled();
        slot.child().add_handle();
        race(&slot, 2, |slot, index| {
            if index == 0 {
                slot.enable();
            }
            if slot.child().drop_handle() {
                slot.disable();
            }
            slot.free(index);
        });
        slot.assert_recalled();
    });
}
