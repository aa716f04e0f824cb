//! The records of runs that belong to no heap. Unlike the rest of this layer, any thread uses them.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::node::{Home, Lent, Node, NodeRef};
use crate::{
    base::{
        containers::{IdSet, Table},
        error::AllocError,
    },
    pages::Address,
};

/// A record belongs to whoever took it from the vacant set, or has its run.
#[repr(C)]
struct Record {
    node: Node,
    id: u32,
}

pub(crate) struct LooseRuns {
    records: Table<Record>,
    vacant: IdSet,
}

impl LooseRuns {
    pub(crate) fn new() -> Self {
        Self { records: Table::new(), vacant: IdSet::new() }
    }

    /// A record with no pages yet.
    pub(crate) fn take(&self, pool: Address) -> Result<Lent, AllocError> {
        let node = || Node::new(Home { pool, shard: Address::NONE });
        let record = match self.vacant.take(|_| true) {
            Some(id) => &self.records[id],
            None => self
                .records
                .push(|id| self.vacant.reserve(id).map(|()| Record { node: node(), id }))?,
        };
        // SAFETY: a record starts with its node, and lives as long as the pool.
        Ok(Lent(unsafe { NodeRef::from_ptr(NonNull::from(record).cast()) }))
    }

    /// Takes back one of these records, without its pages.
    pub(crate) fn put(&self, record: Lent) {
        assert!(record.is_loose());
        // SAFETY: every loose node is the start of a record.
        self.vacant.insert(unsafe { record.into_raw().as_ptr().cast::<Record>().as_ref() }.id);
    }

    /// What the live ones were asked for.
    pub(crate) fn sizes(&self) -> impl Iterator<Item = u64> {
        self.records
            .iter()
            .map(|(_, record)| record.node.requested_bytes.get())
            .filter(|&bytes| bytes > 0)
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        self.records.metadata_bytes() + self.vacant.metadata_bytes()
    }
}
