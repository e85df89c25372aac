//! Checks that the kernels compile. These tests need NVRTC, but no GPU.

use crate::cuda::api::{CompileTarget, architectures, compile, source};

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_without_a_warning_for_the_oldest_and_newest_gpus_and_hopper() {
    let known = architectures().unwrap();
    // NVRTC 12.8 warns that all earlier architectures are deprecated.
    let oldest = known.iter().find(|&&architecture| architecture >= 75).unwrap();
    for architecture in [*oldest, 90, known[known.len() - 1]] {
        let (image, warnings) =
            compile(&source(), CompileTarget::MachineCode(architecture)).unwrap();
        assert!(image.starts_with(b"\x7fELF"));
        assert_eq!(warnings, "", "for sm_{architecture}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn no_kernel_has_an_atomic_a_barrier_or_shared_memory() {
    let ptx = String::from_utf8(compile(&source(), CompileTarget::Ptx(90)).unwrap().0).unwrap();
    assert!(ptx.contains(".entry sparse_product(") && ptx.ends_with('\0'));
    let is_banned = |word: &&str| {
        ["atom.", "red.", "bar.", "barrier.", "shfl.", ".shared"]
            .iter()
            .any(|prefix| word.starts_with(prefix))
    };
    assert_eq!(ptx.split_whitespace().find(is_banned), None);
}
