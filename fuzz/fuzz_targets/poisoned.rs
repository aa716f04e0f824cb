//! Not a fuzz target but their control: a use after free, which the sanitizer must report.

#![no_main]

libfuzzer_sys::fuzz_target!(|_input: &[u8]| {
    let pool = tensorpool::Pool::new();
    let freed = pool.zeroed(100).unwrap().as_ptr();
    // SAFETY: none. The page is still mapped, so only the poison can tell.
    std::hint::black_box(unsafe { freed.read_volatile() });
});
