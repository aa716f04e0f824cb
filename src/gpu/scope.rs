//! Catching what wgpu reports, which would otherwise be a panic.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
};

use super::{
    GpuError,
    wgpu::{Device, ErrorFilter, ErrorScopeGuard},
};
use crate::base::error::{AllocError, StorageError, StorageErrorKind};

/// One error scope for each kind of error. wgpu requires scopes to end in the reverse of the order they
/// were pushed in, so the fields are declared, and therefore dropped, in that order.
pub(super) struct Scopes {
    validation: ErrorScopeGuard,
    /// For a shader that the backend cannot compile.
    internal: ErrorScopeGuard,
    memory: ErrorScopeGuard,
}

impl Scopes {
    pub(super) fn push(device: &Device) -> Self {
        let memory = device.push_error_scope(ErrorFilter::OutOfMemory);
        let internal = device.push_error_scope(ErrorFilter::Internal);
        let validation = device.push_error_scope(ErrorFilter::Validation);
        Self { validation, internal, memory }
    }

    /// Ends the scopes, and yields the error that they caught. The future is ready at once natively, and
    /// later in a browser.
    pub(super) fn pop(self) -> impl Future<Output = Option<GpuError>> + Send {
        let validation = self.validation.pop();
        let internal = self.internal.pop();
        let memory = self.memory.pop();
        async move {
            let memory = memory.await;
            let validation = validation.await;
            let internal = internal.await;
            if memory.is_some() {
                let cause = StorageError::fixed(
                    StorageErrorKind::OutOfMemory,
                    "the device is out of memory",
                );
                return Some(GpuError::Alloc(AllocError::Storage(cause)));
            }
            validation.or(internal).map(|error| GpuError::Rejected(error.to_string()))
        }
    }
}

/// Reads a report without waiting. A native device's report is always ready.
pub(in super::super) fn now<T>(report: impl Future<Output = Option<T>>) -> Option<T> {
    match pin!(report).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(error) => error,
        Poll::Pending => None,
    }
}
