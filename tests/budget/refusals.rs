//! A refusal names its cause, and says whether the request could ever be served.

use std::fs;

use tensorpool::{AllocError, Pool};
use testkit::{
    process::{Rule, isolated, proc_bytes, sandbox, skip},
    threads::beside_sleepers,
};

use crate::{MIB, with_budget, written};

/// Sixteen times the machine's memory and swap.
pub fn beyond_the_machine() -> u64 {
    16 * ["MemTotal", "SwapTotal"]
        .iter()
        .map(|field| proc_bytes("/proc/meminfo", field).unwrap())
        .sum::<u64>()
}

pub fn refuses_vast_requests() -> bool {
    fs::read_to_string("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.trim() != "1")
}

#[test]
fn what_whole_pages_of_the_budget_cannot_hold_can_never_fit() {
    let pool = with_budget(11_000);
    assert!(pool.scratch_of::<u8>(8000).is_ok());
    assert!(!pool.scratch_of::<u8>(9000).unwrap_err().can_retry());
}

#[test]
fn more_than_the_machine_has_can_never_fit() {
    let (Ok(bytes), true) = (usize::try_from(beyond_the_machine()), refuses_vast_requests()) else {
        return skip("the system grants any request");
    };
    let error = Pool::new().scratch_of::<u8>(bytes).unwrap_err();
    assert!(matches!(error, AllocError::TooLarge { .. }) && !error.can_retry(), "{error}");
}

#[test]
fn a_cache_that_cannot_be_flushed_is_named_as_the_cause() {
    isolated(|| {
        let pool = with_budget(64 * MIB);
        let refuse = || {
            if !sandbox(Rule::NoMembarrier) {
                return skip("the system has no seccomp");
            }
            let error = pool.scratch_of::<u8>(40 * MIB).unwrap_err().to_string();
            assert!(error.contains("membarrier") && !error.contains("live buffers"), "{error}");
        };
        beside_sleepers(1, || drop(written(&pool, 40 * MIB)), refuse);
    });
}
