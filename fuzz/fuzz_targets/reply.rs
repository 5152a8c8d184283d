#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let [selector, step, bytes @ ..] = input {
        tailgate::robustness::check_reply(*selector, usize::from(*step), bytes);
    }
});
