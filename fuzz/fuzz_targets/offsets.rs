//! Operation sequences on the offset-only pool, over a storage that only counts and fails at chosen calls.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| testkit::model::check_offsets(input));
