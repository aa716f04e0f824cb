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

/// One lock serves all pools, since a submit's callbacks may use any of them.
static TURN: Mutex<()> = Mutex::new(());

thread_local!(static HAS_TURN: Cell<bool> = const { Cell::new(false) });

/// Whether uploads and submits must take turns on `backend`. `Noop` does in a debug build, so that the
/// tests cover this module.
pub(super) fn are_needed(backend: Backend) -> bool {
    matches!(backend, Backend::Dx12 | Backend::Gl)
        || (backend == Backend::Noop && cfg!(debug_assertions))
}

/// While it lives, no other thread uploads or submits through a pool.
pub(super) struct Turn {
    _guard: MutexGuard<'static, ()>,
}

impl Turn {
    /// Waits for the lock. Returns `None` if this thread holds it already, as when a submit runs a
    /// callback that uses a pool.
    pub(super) fn take() -> Option<Self> {
        if HAS_TURN.replace(true) {
            return None;
        }
        Some(Self { _guard: TURN.lock().unwrap_or_else(PoisonError::into_inner) })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        HAS_TURN.set(false);
    }
}
