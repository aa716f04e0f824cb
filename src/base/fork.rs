//! Work to do in the child of a `fork`, before that has any thread but the one that forked.
//!
//! The parent does nothing at a fork, and waits for nobody. So the child may find any other thread's work half done.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::error::AllocError;

/// A function that takes the address that was registered with it.
pub(crate) type Repair = unsafe fn(NonNull<()>);

/// While this lives, its function runs in the child of every fork.
pub(crate) struct AfterFork {
    #[cfg(all(unix, not(loom)))]
    _entry: unix::Entry,
}

impl AfterFork {
    /// # Safety
    ///
    /// Until the result drops, `repair` may be called with `target`, once or several times, in a process whose
    /// other threads have all vanished.
    #[cfg_attr(not(all(unix, not(loom))), allow(unused_variables))]
    pub(crate) unsafe fn new(target: NonNull<()>, repair: Repair) -> Result<Self, AllocError> {
        Ok(Self {
            #[cfg(all(unix, not(loom)))]
            _entry: unix::Entry::new(target, repair)?,
        })
    }
}

#[cfg(all(unix, not(loom)))]
mod unix {
    use std::{
        mem,
        ptr::{self, NonNull},
        sync::atomic::Ordering::{Relaxed, Release},
    };

    use super::Repair;
    use crate::base::{
        containers::{IdSet, OnceBox, Table},
        error::AllocError,
        sync::AtomicPtr,
    };

    /// Only a child reads a row, and the fork has ordered every write before that.
    #[derive(Default)]
    struct Row {
        /// Null while the row is vacant.
        target: AtomicPtr<()>,
        repair: AtomicPtr<()>,
    }

    struct Rows {
        all: Table<Row>,
        vacant: IdSet,
    }

    static ROWS: OnceBox<Rows> = OnceBox::new();

    pub(super) struct Entry {
        rows: &'static Rows,
        id: u32,
    }

    impl Entry {
        pub(super) fn new(target: NonNull<()>, repair: Repair) -> Result<Self, AllocError> {
            // Threads that race here each add the handler, and it then runs twice.
            let rows = ROWS.get_or_fill(|| {
                // SAFETY: the handler takes no lock and allocates nothing.
                match unsafe { libc::pthread_atfork(None, None, Some(repair_all)) } {
                    0 => Ok(Rows { all: Table::new(), vacant: IdSet::new() }),
                    _ => Err(AllocError::NO_METADATA),
                }
            })?;
            let mut id = rows.vacant.take(|_| true);
            if id.is_none() {
                rows.all.push(|new_id| {
                    rows.vacant.reserve(*id.insert(new_id))?;
                    Ok(Row::default())
                })?;
            }
            let id = id.expect("a row was found or added");
            rows.all[id].repair.store(repair as *mut (), Relaxed);
            // Release: a child that has this store also has the function, and the finished target.
            rows.all[id].target.store(target.as_ptr(), Release);
            Ok(Self { rows, id })
        }
    }

    impl Drop for Entry {
        fn drop(&mut self) {
            self.rows.all[self.id].target.store(ptr::null_mut(), Relaxed);
            self.rows.vacant.insert(self.id);
        }
    }

    extern "C" fn repair_all() {
        let Some(rows) = ROWS.get() else { return };
        for (_, row) in rows.all.iter() {
            if let Some(target) = NonNull::new(row.target.load(Relaxed)) {
                // SAFETY: the row has a `Repair`, whose registration is still alive.
                unsafe { mem::transmute::<*mut (), Repair>(row.repair.load(Relaxed))(target) };
            }
        }
    }
}
