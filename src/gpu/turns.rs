//! Keeping uploads apart from submits, on the backends that need it.
//!
//! wgpu works out a submit's barriers first, and then puts the pending uploads ahead of its commands. An
//! upload that another thread makes in between leaves the buffer's recorded state wrong. Vulkan and Metal
//! order whole submits anyway, but DX12 and GL would lose a barrier for every tensor in that buffer.

use std::{
    cell::Cell,
    sync::{Mutex, MutexGuard, PoisonError},
};

use super::wgpu::Backend;

/// One for all pools, since a submit's callbacks may use any of them.
static TURN: Mutex<()> = Mutex::new(());

thread_local!(static HAS_TURN: Cell<bool> = const { Cell::new(false) });

/// `Noop` takes turns in a debug build, so that the tests do.
pub(super) fn are_needed(backend: Backend) -> bool {
    matches!(backend, Backend::Dx12 | Backend::Gl)
        || (backend == Backend::Noop && cfg!(debug_assertions))
}

pub(super) struct Turn {
    _guard: MutexGuard<'static, ()>,
}

impl Turn {
    /// Waits for the thread's turn, unless this is a callback in a submit that has it already.
    pub(super) fn take() -> Option<Self> {
        let lock = || Self { _guard: TURN.lock().unwrap_or_else(PoisonError::into_inner) };
        (!HAS_TURN.replace(true)).then(lock)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        HAS_TURN.set(false);
    }
}
