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

/// If they are dropped, it is in the reverse of the order that they were pushed in, as wgpu demands.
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
        Self { validation: device.push_error_scope(ErrorFilter::Validation), internal, memory }
    }

    /// What wgpu has reported since. It is ready at once natively, and later in a browser.
    pub(super) fn pop(self) -> impl Future<Output = Option<GpuError>> + Send {
        let (rejected, failed, exhausted) =
            (self.validation.pop(), self.internal.pop(), self.memory.pop());
        async move {
            match (exhausted.await, rejected.await.or(failed.await)) {
                (Some(_), _) => Some(GpuError::Alloc(AllocError::Storage(StorageError::fixed(
                    StorageErrorKind::OutOfMemory,
                    "the device is out of memory",
                )))),
                (None, error) => error.map(|error| GpuError::Rejected(error.to_string())),
            }
        }
    }
}

/// A native device's report.
pub(in super::super) fn now<T>(report: impl Future<Output = Option<T>>) -> Option<T> {
    match pin!(report).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(error) => error,
        Poll::Pending => None,
    }
}
