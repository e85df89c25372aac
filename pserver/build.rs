//! Generates the protocol's messages. protox stands in for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    prost_build::compile_fds(protox::compile(["protocol.proto", "stored.proto"], ["proto"])?)?;
    Ok(())
}
