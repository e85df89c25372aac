//! Rewrites each `proto/generated.rs` from the `.proto` files beside it.
//!
//! Run `cargo run -p outrigger-codegen` after changing a `.proto` file; a test fails until you do.
//! The generated files are checked in, so that users need not compile a Protocol Buffers compiler.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// Each crate that has messages, with the Rust that `build.rs` has generated for that crate.
const GENERATED: [(&str, &str); 2] = [
    ("pserver", include_str!(concat!(env!("OUT_DIR"), "/pserver.rs"))),
    ("transport", include_str!(concat!(env!("OUT_DIR"), "/handshake.rs"))),
];

fn checked_in_file(crate_folder: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(crate_folder).join("proto/generated.rs")
}

fn main() -> io::Result<()> {
    for (crate_folder, code) in GENERATED {
        let file = checked_in_file(crate_folder);
        // Rewriting an unchanged file would make Cargo rebuild its crate.
        if !fs::read_to_string(&file).is_ok_and(|old| old == code) {
            fs::write(&file, code)?;
        }
    }
    Ok(())
}

#[test]
fn checked_in_code_matches_the_proto_files() {
    for (crate_folder, code) in GENERATED {
        assert!(
            fs::read_to_string(checked_in_file(crate_folder)).unwrap() == code,
            "{crate_folder}/proto/generated.rs is out of date; run `cargo run -p outrigger-codegen`"
        );
    }
}
