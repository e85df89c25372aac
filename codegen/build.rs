//! Generates Rust from every `.proto` file, into `OUT_DIR`. protox stands in for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folders = ["../pserver/proto", "../transport/proto"];
    for folder in folders {
        println!("cargo::rerun-if-changed={folder}");
    }
    let files =
        ["copies.proto", "handshake.proto", "protocol.proto", "resharding.proto", "stored.proto"];
    prost_build::compile_fds(protox::compile(files, folders)?)?;
    Ok(())
}
