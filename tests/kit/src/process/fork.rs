//! Forking.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::end_after;

/// Runs `work` in a forked child, and returns its status: zero unless it panics or hangs.
pub fn in_a_child(work: impl FnOnce()) -> i32 {
    let mut status = -1;
    // SAFETY: the child uses only pools and the C library's allocator, which both allow it, and then exits.
    unsafe {
        match libc::fork() {
            0 => {
                end_after(30);
                libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
            }
            child => libc::waitpid(child, &mut status, 0),
        }
    };
    status
}
