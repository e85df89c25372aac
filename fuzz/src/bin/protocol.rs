#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    outrigger_pserver::fuzzing::protocol(data);
});
