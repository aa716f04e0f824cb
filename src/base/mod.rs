//! What every other module stands on: atomics, containers, errors and settings.

pub(crate) mod containers;
pub(crate) mod error;
#[cfg(feature = "std")]
pub(crate) mod fork;
pub(crate) mod sanitizer;
#[cfg(feature = "std")]
pub(crate) mod settings;
// `loom-tests` compiles every other module unchanged against its own twin of this one.
#[cfg_attr(loom, path = "../../loom-tests/src/sync/mod.rs")]
pub(crate) mod sync;
