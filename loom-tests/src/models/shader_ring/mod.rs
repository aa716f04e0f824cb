//! The WGSL of a shader pool, as it is shipped. A thread is an invocation, and joining them ends a dispatch.

mod interpreter;
#[path = "../../../../src/gpu/shader_pool/shape.rs"]
mod shape;

use std::rc::Rc;

use self::{interpreter::Shader, shape::Shape};
use super::{check, race};

const NONE: u32 = u32::MAX;
const INTACT: (&str, &str) = ("", "");

fn claim(pool: &Shader<'_>) -> u32 {
    pool.call("pool_claim", &[]).unwrap()
}

fn free(pool: &Shader<'_>, block: u32) {
    pool.call("pool_free", &[block]);
}

/// Runs `model` on a new pool, with a `fault` in its text. The model returns the blocks that it still owns.
fn check_ring(blocks: u32, fault: (&str, &str), model: fn(&Rc<Shader<'static>>) -> Vec<u32>) {
    let wgsl = Shape::new(4, blocks as usize, 32).unwrap().host_wgsl().replace(fault.0, fault.1);
    let module: &naga::Module = Box::leak(Box::new(naga::front::wgsl::parse_str(&wgsl).unwrap()));
    check(3, move || {
        let pool = Rc::new(Shader::new(module));
        for block in 0..blocks {
            pool.call("reset_block", &[block]);
        }
        let mut all = model(&pool);
        pool.call("publish_frees", &[]);
        all.extend((0..=blocks).map(|_| claim(&pool)));
        all.retain(|&block| block != NONE);
        all.sort_unstable();
        assert!(all.iter().copied().eq(0..blocks), "lost or owned twice: {all:?}");
    });
}

fn three_claim_two(pool: &Rc<Shader<'static>>) -> Vec<u32> {
    let owned = race(pool, 3, |pool, _| claim(pool));
    assert_eq!((owned.iter().filter(|&&block| block == NONE).count(), pool.get("refused")), (1, 1));
    free(pool, owned.iter().copied().min().unwrap());
    owned.iter().copied().filter(|&block| block != 0).collect()
}

/// Every block goes round in one dispatch, so the ring is as full as it can be.
fn claims_mix_with_frees(pool: &Rc<Shader<'static>>) -> Vec<u32> {
    race(pool, 2, |pool, _| {
        let blocks = [claim(pool), claim(pool)];
        for block in blocks {
            if block != NONE {
                free(pool, block);
            }
        }
    });
    assert_eq!(pool.get("tail").wrapping_sub(pool.get("limit")), 2, "each block went round once");
    Vec::new()
}

fn two_free_one(pool: &Rc<Shader<'static>>) -> Vec<u32> {
    let block = claim(pool);
    let owned = race(pool, 3, move |pool, index| {
        if index == 0 {
            return claim(pool);
        }
        free(pool, block);
        NONE
    });
    assert_eq!(pool.get("misused"), 1, "one free too many");
    owned
}

#[test]
fn only_the_claims_beyond_the_blocks_are_refused() {
    check_ring(2, INTACT, three_claim_two);
}

#[test]
fn claims_and_frees_share_a_dispatch() {
    check_ring(2, INTACT, claims_mix_with_frees);
}

#[test]
fn a_double_free_is_ignored() {
    check_ring(2, INTACT, two_free_one);
}

#[test]
#[should_panic = "lost or owned twice"]
fn a_refusal_that_keeps_its_step_is_caught() {
    check_ring(2, ("atomicSub(&pool.head, 1u);", ""), three_claim_two);
}

#[test]
#[should_panic = "Causality violation"]
fn reuse_within_a_dispatch_is_caught() {
    check_ring(
        2,
        ("position - pool.limit", "position - atomicLoad(&pool.tail)"),
        claims_mix_with_frees,
    );
}
