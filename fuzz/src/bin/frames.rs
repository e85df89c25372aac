#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    outrigger_transport::fuzzing::frames(data);
});
