//! What a request asks for, and what it gets.

use crate::{
    account::Account,
    front_end::{Block, LiveRun},
    pages::{Arena, Scope},
};

/// Where an allocation may lie.
#[derive(Clone, Copy)]
pub(crate) enum Placement<'a> {
    /// In none of these segments.
    Apart(&'a [u32]),
    /// In a segment of its own.
    Dedicated,
    /// In a run, however small it is.
    Run,
    /// In a run, at an address that is a multiple of `alignment`. That takes up to `extra_bytes` more
    /// than the request.
    Aligned { alignment: u64, extra_bytes: u64 },
}

impl Placement<'_> {
    pub(crate) const ANYWHERE: Self = Self::Apart(&[]);
}

#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub(super) account: &'a Account,
    pub(super) bytes: u64,
    pub(super) form: Form,
    /// The segments that it must not lie in.
    pub(super) avoid: &'a [u32],
    /// The most pages that it may take, in bytes: what its account has been charged.
    pub(super) max_bytes: u64,
}

impl<'a> Request<'a> {
    pub(super) fn new(account: &'a Account, bytes: u64, form: Form) -> Self {
        let is_run = matches!(form, Form::Run | Form::Unowned(_));
        let form = if is_run && account.has_own_segments() { Form::Segment } else { form };
        Self { account, bytes, form, avoid: &[], max_bytes: u64::MAX }
    }

    pub(super) fn scope(&self) -> Scope<'a> {
        Scope { avoid: self.avoid, ..Scope::of(self.account.tenant()) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    /// A block of this size class.
    Block(usize),
    /// A run in the thread's cache.
    Run,
    /// A run in this arena that belongs to no cache.
    Unowned(Arena),
    /// A whole segment.
    Segment,
}

/// The memory of one allocation.
pub(super) enum Piece {
    Block { block: Block, class: usize },
    Run(LiveRun),
}

/// A piece, and what it took to get it.
pub(super) struct Taken {
    pub(super) piece: Piece,
    /// From this offset on, the block or the run is known to be zero.
    pub(super) dirty_bytes: u64,
    /// The pages that the account did not have before: those of the run, or of a new slab.
    pub(super) page_bytes: u64,
    /// Whether the storage had to provide memory.
    pub(super) missed: bool,
}

impl Taken {
    /// A block of a slab that was open already.
    pub(super) fn block(block: Block, class: usize) -> Self {
        Self {
            piece: Piece::Block { block, class },
            dirty_bytes: u64::MAX,
            page_bytes: 0,
            missed: false,
        }
    }

    pub(super) fn run(run: LiveRun, dirty_bytes: u64, missed: bool) -> Self {
        Self { page_bytes: run.bytes(), piece: Piece::Run(run), dirty_bytes, missed }
    }
}
