//! The work that the programs of this package run. Nothing here knows of tensorpool.

pub mod model;
pub mod table;

/// Any error.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;
