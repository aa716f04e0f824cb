//! One tree of limits: the pool's budget at the root, and its children and quotas below.
//!
//! Whatever is charged, is charged in one way: [`Account::try_charge`] adds it to each limit from the
//! account upwards, as far as the nearest *prepaid* account. That is the root, a quota, or a child with a minimum.
//! Each has paid its parent in advance, and passes on only what goes beyond that.
//!
//! | what | is charged | for |
//! | --- | --- | --- |
//! | a run | its account | its pages, while it is live |
//! | a slab | its account | its pages, while it is open |
//! | a quota | its parent | its whole size, and once its handles are gone only for its buffers |
//! | a child with a minimum | its parent | the minimum, or what it uses if that is more |
//! | a [reserve](reserve) for growing quotas | its own limit | the most that any may still grow |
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
mod promise;
mod queue;
mod record;
mod reservation;
mod reserve;
mod tree;
mod walk;

pub(crate) use self::{
    charge::{Charge, Moving},
    limit::{NO_BUDGET_YET, UNLIMITED},
    queue::{Ask, AtMaximum, Denial, Grant, Host, NoBookkeeping, Queue, Recalled, Ticket},
    record::{Account, Kind, Owner},
    reservation::Reservation,
    tree::Accounts,
};
