//! Fuzzes the transport's frame decoder with any bytes.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    outrigger_transport::fuzzing::frames(data);
});
