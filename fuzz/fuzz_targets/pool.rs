//! Operation sequences on `Pool` under a budget.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| testkit::model::check_pool(input));
