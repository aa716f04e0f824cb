//! What a server needs: quotas, children, growing buffers, and answers about its memory.

mod answers;
mod children;
mod growing_quotas;
mod growth;
mod isolation;
mod jobs;
mod minimums;
mod promise;
mod recording;
mod waiting;

use tensorpool::{AllocError, Buffer, Limit, Pool, Quota};
use testkit::{balance::assert_empty, task::Task};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn with_budget(bytes: usize) -> Pool {
    Pool::builder().max_bytes(bytes as u64).build().unwrap()
}

fn take(pool: &Pool, bytes: usize) -> Buffer<u8> {
    pool.scratch_of(bytes).unwrap_or_else(|error| panic!("{error}\n{}", pool.snapshot()))
}

/// A request for a quota that has had to wait.
#[track_caller]
fn wait_for(pool: &Pool, bytes: usize) -> Task<'static, Quota> {
    let waiting = pool.quota(bytes as u64);
    Task::pending(async { waiting.await.unwrap() })
}

fn limit_of<T: std::fmt::Debug>(result: Result<T, AllocError>) -> Limit {
    match result {
        Err(AllocError::BudgetExhausted { shortage, .. }) => shortage.limit,
        Err(other) => panic!("{other}"),
        Ok(_) => panic!("it was served"),
    }
}

/// Allocates and frees until the thread and the account have memory of this size cached.
fn warm(pool: &Pool, bytes: usize) {
    (0..40).for_each(|_| drop(take(pool, bytes)));
}

/// All of a budget can be set aside again, and nothing stays reserved.
fn assert_all_back(pool: &Pool, bytes: usize) {
    drop(pool.try_quota(bytes as u64).unwrap());
    assert_empty(pool);
    assert_eq!(pool.snapshot().children, []);
}
