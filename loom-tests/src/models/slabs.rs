//! Slabs of two blocks that open, fill, empty and retire.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use super::{
    Payload, check,
    memory::{Memory, PAGE},
    race,
};
use crate::{
    classes::{Block, Fit, SizeClasses, Slabs},
    pages::{Address, Pages, Place, Run},
};

const BLOCK: u64 = PAGE / 2;

struct Class {
    slabs: Slabs,
    payloads: [Payload; 8],
    opened: Cell<u64>,
    retired: Cell<u64>,
    /// Blocks for the threads to start with.
    gifts: RefCell<Vec<Option<Block>>>,
}

impl Class {
    fn new() -> Rc<Self> {
        let geometry = Pages::new(Memory::new(true, 4, 64), u64::MAX).unwrap().geometry;
        Rc::new(Self {
            slabs: Slabs::new(SizeClasses::new(&geometry)).unwrap(),
            payloads: std::array::from_fn(|_| Payload::new()),
            opened: Cell::new(0),
            retired: Cell::new(0),
            gifts: RefCell::default(),
        })
    }

    fn payload(&self, block: &Block) -> &Payload {
        let offset = block.address.0.addr() as u64;
        assert_eq!(self.slabs.place(block.id).offset(), offset);
        &self.payloads[(offset / BLOCK) as usize]
    }

    fn claim(&self) -> Option<Block> {
        let mut block = None;
        self.slabs.claim(0, 1, |claimed| block = Some(claimed));
        block.inspect(|block| self.payload(block).set_owned(true))
    }

    /// Opens a slab on a page that no other had.
    fn open(&self) -> Block {
        let offset = self.opened.replace(self.opened.get() + 1) * PAGE;
        let run =
            Run { place: Place::new(0, offset), address: Address::NONE.plus(offset), bytes: PAGE };
        let mut block = None;
        self.slabs.open((0, Fit::Roomy), run, 1, |claimed| block = Some(claimed)).unwrap();
        block.inspect(|block| self.payload(block).set_owned(true)).unwrap()
    }

    fn take(&self) -> Block {
        self.claim().unwrap_or_else(|| self.open())
    }

    fn free(&self, block: Block) {
        self.payload(&block).set_owned(false);
        self.slabs.free([block], |run| {
            // The page is no longer the slab's, so its blocks have an owner for good.
            let first = (run.place.offset() / BLOCK) as usize;
            self.payloads[first..first + 2].iter().for_each(|payload| payload.set_owned(true));
            self.retired.update(|retired| retired + 1);
        });
    }

    fn deal(&self, blocks: usize) {
        self.gifts.replace((0..blocks).map(|_| Some(self.take())).collect());
    }

    fn free_gift(&self, index: usize) {
        let block = self.gifts.borrow_mut()[index].take();
        self.free(block.unwrap());
    }

    fn assert_all_retired(&self) {
        assert_eq!(self.retired.get(), self.opened.get());
        assert!(self.claim().is_none());
    }
}

#[test]
fn of_two_racing_frees_exactly_one_retires_the_slab() {
    check(5, || {
        let class = Class::new();
        class.deal(2);
        race(&class, 2, Class::free_gift);
        class.assert_all_retired();
    });
}

#[test]
fn a_claim_races_a_retirement_and_a_revival() {
    check(4, || {
        let class = Class::new();
        class.deal(1);
        race(&class, 2, |class, index| {
            if index == 0 {
                class.free_gift(0);
            }
            class.free(class.take());
        });
        class.assert_all_retired();
    });
}

#[test]
fn a_free_races_the_unlisting_of_its_full_slab() {
    check(5, || {
        let class = Class::new();
        class.deal(2);
        let found = race(&class, 2, |class, index| match index {
            0 => class.claim(),
            _ => (class.free_gift(0), None).1,
        });
        assert!(found[0].is_some() || class.claim().is_some(), "the free block is on no list");
    });
}

#[test]
fn three_threads_open_list_and_unlist_slabs() {
    check(2, || {
        let class = Class::new();
        class.deal(2);
        race(&class, 3, |class, index| match index {
            2 => class.free(class.take()),
            _ => class.free((class.take(), class.free_gift(index)).0),
        });
        class.assert_all_retired();
    });
}

#[test]
fn a_claim_apart_races_the_list() {
    check(3, || {
        let class = Class::new();
        class.deal(3);
        race(&class, 2, |class, index| {
            if index == 0 {
                (0..3).for_each(|index| class.free_gift(index));
            } else if let Some(block) = class.slabs.claim_apart(0, &[1]) {
                class.payload(&block).set_owned(true);
                class.free(block);
            }
        });
        class.assert_all_retired();
    });
}
