//! The system calls, in one file for each kind of system.

#![allow(unsafe_code)]

#[cfg_attr(all(unix, not(loom)), path = "unix.rs")]
#[cfg_attr(all(windows, not(loom)), path = "windows.rs")]
#[cfg_attr(any(loom, not(any(unix, windows))), path = "none.rs")]
mod system;

pub(crate) use self::system::*;
