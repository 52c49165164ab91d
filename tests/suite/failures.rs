//! On a CubeCL client, one call's failure stays with what it would have written, and threads cannot spoil a plan.

use crate::devices::On;
use crate::simple::{Simple, ln, one_head};
use attn_launch::{Attention, DType, Error};
use attn_ref::number::decode;
use broken::Broken;

mod broken {
    use attn_launch::score::prelude::*;

    /// A score function that does not compile.
    pub struct Broken;

    #[cube]
    impl Score for Broken {
        const EXTRAS: usize = 0;

        fn score(score: f32, _pair: &Pair, _extras: &Sequence<View>) -> f32 {
            push_validation_error("broken on purpose".to_string());
            score
        }

        fn is_visible(_pair: &Pair, _extras: &Sequence<View>) -> bool {
            true.runtime()
        }
    }
}

fn sound(kv_len: usize) -> Simple {
    let mut case = Simple::dense(one_head(), 1, 1, kv_len);
    case.set_values(&[], 3.0);
    case
}

fn a_failure_marks_only_its_outputs(on: On) {
    let (gpu, case) = (on.open(), sound(2));
    let buffers = case.clone().into_case().upload(&gpu).unwrap();
    let (batch, operands) = (case.batch.map(|id| &buffers[*id]), case.operands.map(|id| &buffers[*id]));
    let broken = Attention::new(&gpu, one_head()).unwrap().with_score::<Broken>();
    assert!(matches!(broken.warm_up(&batch, &operands), Err(Error::Device(_))));
    assert!(buffers.iter().all(|buffer| gpu.download(buffer).is_ok()));

    let mut workspace = gpu.allocate(broken.workspace_bytes(&batch).unwrap()).unwrap();
    broken.run(&broken.plan(&batch, &mut workspace).unwrap(), &operands).unwrap();
    assert!(matches!(gpu.download(operands.out.buffer), Err(Error::Device(_))));
    assert!(gpu.download(operands.k.buffer).is_ok());

    // The failed output is now an input.
    let (mut next, out) = (operands.clone(), gpu.allocate(128).unwrap());
    (next.q.buffer, next.out.buffer) = (operands.out.buffer, &out);
    gpu.attend(&one_head(), &batch, &next).unwrap();
    assert!(matches!(gpu.download(&out), Err(Error::Device(_))));
    assert!(gpu.take_status().unwrap().is_ok());

    gpu.attend(&one_head(), &batch, &operands).unwrap();
    assert_eq!(decode(DType::BF16, &gpu.download(operands.out.buffer).unwrap()), 3.0);
    case.expect_rows(&gpu, &[(3.0, ln(2))]);
}

/// The keys are split, so the runs would share both counters and partial results.
fn threads_share_a_plan(on: On) {
    let (gpu, case) = (on.open_with(|device| device.multiprocessors = 8), sound(3000));
    let (attention, batch) = (Attention::new(&gpu, one_head()).unwrap(), case.batch.map(|_| unreachable!()));
    let mut workspace = gpu.allocate(attention.workspace_bytes(&batch).unwrap()).unwrap();
    let plan = attention.plan(&batch, &mut workspace).unwrap();
    let layers = |value: f64| {
        let mut layer = case.clone();
        layer.set_values(&[], value);
        let buffers = layer.into_case().upload(&gpu).unwrap();
        let outputs = Vec::from_iter(
            (0..if matches!(on, On::Cuda(_)) { 300 } else { 3 }).map(|_| gpu.upload(&[0; 128]).unwrap()),
        );
        for out in &outputs {
            let mut operands = case.operands.map(|id| &buffers[*id]);
            operands.out.buffer = out;
            attention.run(&plan, &operands).unwrap();
        }
        assert!(
            outputs.iter().all(|out| gpu
                .download(out)
                .unwrap()
                .chunks(2)
                .all(|x| decode(DType::BF16, x) == value))
        );
    };
    std::thread::scope(|scope| {
        scope.spawn(|| layers(1.0));
        scope.spawn(|| layers(2.0));
        layers(5.0);
    });
}

#[test]
#[ignore = "needs Vulkan: cargo xtask test"]
fn wgpu_marks() {
    a_failure_marks_only_its_outputs(On::Wgpu(attn_launch::Target::Portable));
}

on_every_target! {
    [gpus]
    marks = a_failure_marks_only_its_outputs;
    shared_plan = threads_share_a_plan;
}
