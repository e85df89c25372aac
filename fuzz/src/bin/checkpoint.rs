//! Fuzzes the checkpoint reader with any bytes.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    outrigger_pserver::fuzzing::checkpoint(data);
});
