//! Keeping uploads apart from submits, on the backends that need it.
//!
//! wgpu works out a submit's barriers first, and then puts the pending uploads ahead of its commands. An
//! upload that another thread makes in between leaves the buffer's recorded state wrong. Vulkan and Metal
//! order whole submits anyway, but DX12 and GL would lose a barrier for every tensor in that buffer.
//!
//! A submit runs the user's callbacks, which may take any lock or use the pool. So nobody ever waits for a submit:
//! submits share their turn, and an upload that finds one under way goes by a copy command instead.

use std::sync::{PoisonError, RwLock};

use super::wgpu::Backend;

/// `None` on a backend that needs no turns.
pub(super) struct Turns(Option<RwLock<()>>);

impl Turns {
    /// `Noop` takes turns in a debug build, so that the tests cover this module.
    pub(super) fn new(backend: Backend) -> Self {
        let are_needed = matches!(backend, Backend::Dx12 | Backend::Gl)
            || (backend == Backend::Noop && cfg!(debug_assertions));
        Self(are_needed.then(RwLock::default))
    }

    /// Runs `work` while no upload is under way.
    pub(super) fn between_uploads<R>(&self, work: impl FnOnce() -> R) -> R {
        let _turn = self.0.as_ref().map(|lock| lock.read().unwrap_or_else(PoisonError::into_inner));
        work()
    }

    /// Runs `upload`, unless it could race a submit: one of the pool's, or any if `others_submit` says so.
    pub(super) fn try_upload<R>(
        &self,
        others_submit: impl FnOnce() -> bool,
        upload: impl FnOnce() -> R,
    ) -> Option<R> {
        let Some(lock) = &self.0 else { return Some(upload()) };
        let _turn = lock.try_write().ok()?;
        if others_submit() { None } else { Some(upload()) }
    }
}
