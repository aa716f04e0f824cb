//! Random operation sequences against the models that the fuzzers use. `PROPTEST_CASES` runs more.

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use testkit::model;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn block_pool(input in vec(any::<u8>(), 0..1000)) {
        model::check_blocks(&input);
    }

    #[test]
    fn pool_under_a_budget(input in vec(any::<u8>(), 0..1000)) {
        model::check_pool(&input);
    }

    #[test]
    fn trees_of_children_and_quotas(input in vec(any::<u8>(), 0..1500)) {
        model::check_serving(&input);
    }

    #[test]
    fn accounts_of_the_global_allocator(input in vec(any::<u8>(), 0..1500)) {
        model::check_global(&input);
    }

    #[test]
    fn offset_pool_over_a_failing_storage(input in vec(any::<u8>(), 0..1500)) {
        model::check_offsets(&input);
    }
}
