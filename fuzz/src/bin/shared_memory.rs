//! Fuzzes the shared-memory back end, with a peer that writes anything into the memory.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    outrigger_transport::shared_memory(data);
});
