//! What a pool, a child or a quota has on a device beside its account.

use std::{
    iter,
    sync::{Arc, OnceLock},
};

use super::{GpuError, storage::Buffers};
use crate::{OffsetPool, base::sync::Gauge};

#[derive(Default)]
pub(super) struct Member {
    parent: Option<Arc<Self>>,
    /// `Some` for a child. A shader may read all of a buffer that it is given a part of, so each tenant's uniforms
    /// need buffers of their own.
    uniforms: Option<OnceLock<OffsetPool<Buffers>>>,
    /// With those of the members below.
    hidden_copies: Gauge,
}

impl Member {
    pub(super) fn child(self: &Arc<Self>) -> Arc<Self> {
        let (parent, uniforms) = (Some(Arc::clone(self)), Some(OnceLock::new()));
        Arc::new(Self { parent, uniforms, hidden_copies: Gauge::default() })
    }

    pub(super) fn quota(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { parent: Some(Arc::clone(self)), ..Self::default() })
    }

    pub(super) fn is_root(&self) -> bool {
        self.parent.is_none()
    }

    fn ancestry(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |member| member.parent.as_deref())
    }

    /// Where its tenant's uniforms come from.
    pub(super) fn uniform_pool<'a>(
        &'a self,
        storage: &'a Buffers,
    ) -> Result<&'a OffsetPool<Buffers>, GpuError> {
        let all = storage.uniform_pool()?;
        let Some(own) = self.ancestry().find_map(|member| member.uniforms.as_ref()) else {
            return Ok(all);
        };
        if let Some(pool) = own.get() {
            return Ok(pool);
        }
        let pool = all.child("tenant", u64::MAX)?;
        Ok(own.get_or_init(|| pool))
    }

    pub(super) fn count_hidden_copy(&self) {
        for member in self.ancestry() {
            member.hidden_copies.add(1);
        }
    }

    pub(super) fn hidden_copies(&self) -> u64 {
        self.hidden_copies.get()
    }
}
