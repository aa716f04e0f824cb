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
    base::sync::atomics,
    front_end::{Block, SizeClasses, Slabs},
    pages::{Address, Pages, Place, Run},
};

const BLOCK: u64 = PAGE / 2;

struct Class {
    slabs: Slabs,
    classes: SizeClasses,
    payloads: [Payload; 8],
    /// In bytes, as is `retired`.
    opened: Cell<u64>,
    retired: Cell<u64>,
    /// Blocks for the threads to start with.
    gifts: RefCell<Vec<Option<Block>>>,
}

impl Class {
    fn new() -> Rc<Self> {
        let memory = Memory::new(true, 4, 64);
        let geometry = *Pages::new(memory.clone(), memory.limits()).unwrap().geometry();
        let classes = SizeClasses::new(&geometry);
        Rc::new(Self {
            slabs: Slabs::new(Address::NONE, &classes, classes.count()).unwrap(),
            classes,
            payloads: std::array::from_fn(|_| Payload::new()),
            opened: Cell::new(0),
            retired: Cell::new(0),
            gifts: RefCell::default(),
        })
    }

    fn payload(&self, block: &Block) -> &Payload {
        &self.payloads[(block.place().offset() / BLOCK) as usize]
    }

    fn claim(&self) -> Option<Block> {
        self.claim_of(0, |_| true)
    }

    fn claim_of(&self, class: usize, suits: impl Fn(u32) -> bool) -> Option<Block> {
        let mut block = None;
        self.slabs.claim(class, 1, suits, |claimed| block = Some(claimed));
        block.inspect(|block| self.payload(block).set_owned(true))
    }

    fn open(&self) -> Block {
        self.open_of(0, PAGE)
    }

    /// Opens a slab on pages that no other had.
    #[allow(unsafe_code)]
    fn open_of(&self, class: usize, bytes: u64) -> Block {
        let offset = self.opened.replace(self.opened.get() + bytes);
        // SAFETY: nothing follows the address.
        let run =
            unsafe { Run::from_held(Place::new(0, offset), Address::NONE.plus(offset), bytes) };
        let mut block = None;
        let block_bytes = self.classes.block_bytes(class);
        self.slabs.open(run, class, block_bytes, 1, |claimed| block = Some(claimed)).unwrap();
        block.inspect(|block| self.payload(block).set_owned(true)).unwrap()
    }

    fn take(&self) -> Block {
        self.claim().unwrap_or_else(|| self.open())
    }

    fn free(&self, block: Block) {
        self.payload(&block).set_owned(false);
        self.slabs.free([block], |run| {
            // The page is no longer the slab's, so its blocks have an owner for good.
            let first = (run.place().offset() / BLOCK) as usize;
            self.payloads[first..first + (run.bytes() / BLOCK) as usize]
                .iter()
                .for_each(|payload| payload.set_owned(true));
            self.retired.update(|retired| retired + run.bytes());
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
    check(3, || {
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
            } else if let Some(block) = class.claim_of(0, |segment| segment != 1) {
                class.free(block);
            }
        });
        class.assert_all_retired();
    });
}

/// The paused thread last knew the record as a slab of two blocks of class 0.
#[test]
fn a_record_passes_to_another_class_under_a_paused_claim_or_free() {
    for (class_id, pages, claims) in [(1, 2, true), (1, 2, false), (1, 1, false)] {
        check(3, move || {
            let class = Class::new();
            class.deal(2);
            if claims {
                class.free_gift(0);
            }
            let kept = race(&class, 2, move |class, index| match index {
                0 if claims => {
                    class.claim().inspect(|block| assert!(block.place().offset() < PAGE))
                }
                0 => (class.free_gift(0), None).1,
                _ => (class.free_gift(1), Some(class.open_of(class_id, pages * PAGE))).1,
            });
            kept.into_iter().flatten().for_each(|block| class.free(block));
            class.assert_all_retired();
        });
    }
}

/// One thread frees a block and shrinks. The other frees the slab's second block, or claims one.
#[test]
fn a_record_is_freed_under_a_paused_claim_or_free() {
    for claims in [false, true] {
        check(3, move || {
            let class = Class::new();
            class.free(class.open());
            class.slabs.shrink();
            let bytes_without_records = class.slabs.metadata_bytes();
            class.deal(if claims { 1 } else { 2 });
            race(&class, 2, move |class, index| match index {
                0 => {
                    class.free_gift(0);
                    class.slabs.shrink();
                }
                _ if claims => class.free(class.take()),
                _ => class.free_gift(1),
            });
            atomics::allow_stale_loads(0);
            class.slabs.shrink();
            class.assert_all_retired();
            assert_eq!(class.slabs.metadata_bytes(), bytes_without_records);
        });
    }
}
