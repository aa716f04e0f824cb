//! One tree of limits: the pool's budget at the root, and its children and quotas below.
//!
//! Whatever is charged, is charged in one way: [`Account::try_charge`] adds it to each limit from the
//! account upwards, as far as the nearest quota or else the root. A quota has paid its parent in advance.
//!
//! | what | is charged | for |
//! | --- | --- | --- |
//! | a run | its account | its pages, while it is live |
//! | a slab | its account | its pages, while it is open |
//! | a quota | its parent | its whole size |
//! | a free run in a thread's cache | nobody | |
//!
//! So the pages that cannot be released never add up to more than the budget, and a request that fits its
//! quota can always be served once the free runs have been flushed and released.
//!
//! Two things stay charged although no buffer needs them, so that hits stay cheap: a thread's [`Reservation`]
//! and an account's cached blocks. Both are *loans*. A request that meets a limit recalls the loans under it.

mod blocks;
mod charge;
mod counts;
mod limit;
mod moves;
mod queue;
mod record;
mod reservation;
mod tree;

pub(crate) use self::{
    charge::{Charge, Moving},
    queue::{Queue, Ticket},
    record::{Account, Kind},
    reservation::Reservation,
    tree::Accounts,
};
