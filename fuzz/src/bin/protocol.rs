//! Fuzzes a shard with any requests, and a trainer with any replies.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    outrigger_pserver::fuzzing::protocol(data);
});
