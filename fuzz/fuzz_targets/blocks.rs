//! Operation sequences on the block pool.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| testkit::model::check_blocks(input));
