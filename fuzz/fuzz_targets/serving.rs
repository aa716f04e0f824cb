//! Operation sequences on children, quotas and growing buffers.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| testkit::model::check_serving(input));
