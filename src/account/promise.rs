//! Whether a quota or a minimum has promised to serve a request.
//!
//! A request can be refused at three steps, and has a different question to ask at each:
//!
//! 1. The root has no room for bookkeeping. That grows with the number of buffers, whatever their size.
//! 2. A limit has no room for the charge. Cached blocks may be all that is in the way.
//! 3. The charge is made, but another thread has the idle pages in hand.

use super::record::Account;

impl Account {
    /// For step 1. Each buffer that was promised costs at least a page, which bounds their number.
    pub(crate) fn is_one_more_buffer_promised(&self, page_bytes: u64) -> bool {
        let prepaid = self.ancestry().find(|above| above.is_prepaid());
        prepaid.filter(|it| !it.is_root() && it.is_open()).is_some_and(|prepaid| {
            prepaid.counts().live_buffers() <= prepaid.limit().prepaid_bytes() / page_bytes
        })
    }

    /// For step 2: the nearest child, from here up, whose minimum has room for `bytes` beside its live buffers. A quota
    /// need not ask, since it is itself the limit that is full.
    pub(crate) fn minimum_with_room_for(&self, bytes: u64) -> Option<&Self> {
        self.minimums().find(|child| {
            child.counts().live_bytes.get().saturating_add(bytes) <= child.limit().prepaid_bytes()
        })
    }

    /// For step 3: whether a quota or a minimum covers all that is charged to this account.
    pub(crate) fn are_pages_promised(&self) -> bool {
        self.is_in_a_quota()
            || self.minimums().any(|child| child.limit().balance().available_bytes() >= 0)
    }

    fn minimums(&self) -> impl Iterator<Item = &Self> {
        self.ancestry().filter(|account| account.has_minimum())
    }
}
