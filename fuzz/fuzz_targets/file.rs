#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let [selector, bytes @ ..] = input {
        tailgate::check_file(*selector, bytes);
    }
});
