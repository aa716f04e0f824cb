//! Operation sequences on the global allocator, with minimums, growing quotas and their queue.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| testkit::model::check_global(input));
