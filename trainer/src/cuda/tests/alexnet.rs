//! `examples/alexnet.toml` at its full size, which takes a real GPU.

use std::time::Instant;

use super::*;

/// A rounding that flips a ReLU or a maximum moves the early layers' gradients by this much.
const TOLERANCE: f64 = 2e-2;
const WARM_UP: usize = 10;
const ROUNDS: usize = 50;

fn alexnet(rows: usize) -> Case {
    // The test binary is copied to other hosts, and runs there in the repository's root.
    let text =
        std::fs::read_to_string("examples/alexnet.toml").expect("run in the repository's root");
    Case { threads: 8, ..Case::from_model_file(text, &pictures([3, 227, 227], 1000), rows) }
}

/// Returns the median time of `step`, which gives the loss. The loss must not change.
fn median_ms(mut step: impl FnMut() -> f64) -> f64 {
    let timed = (0..WARM_UP + ROUNDS).map(|_| {
        let start = Instant::now();
        (step(), start.elapsed())
    });
    let (losses, mut times): (Vec<_>, Vec<_>) = timed.unzip();
    assert!(losses.iter().all(|loss| loss.is_finite() && *loss == losses[0]), "{losses:?}");
    times[WARM_UP..].select_nth_unstable(ROUNDS / 2).1.as_secs_f64() * 1e3
}

#[test]
#[ignore = "needs a real GPU"]
fn matches_the_cpu() {
    let worst = compare("AlexNet", &alexnet(5), &[0], false, TOLERANCE);
    println!("figure: AlexNet is within {worst:.1e} of the CPU's, against {TOLERANCE:e}");
}

/// This test also prints the times, which `ci/gpu` compares with PyTorch's.
#[test]
#[ignore = "needs a real GPU"]
fn repeats_at_batch_128() {
    let case = alexnet(128);
    let pooled = PooledCase::new(&case);
    for (precision, uses_tf32) in [("tf32", true), ("f32", false)] {
        let (network, inputs) = (&mut network(&case, &[0], uses_tf32), pooled.inputs());
        let first = pooled.loss_and_gradients(network);
        let with_copies = median_ms(|| {
            network.gradients(inputs, &mut pooled.buffers(), &mut |_, _| Ok(())).unwrap()
        });
        let layers = median_ms(|| pooled.loss_without_copies(network));
        assert!(pooled.loss_and_gradients(network) == first, "the bits differ in {precision}");
        println!("timing: {precision} {layers:.2} {with_copies:.2}");
    }
}
