//! With batch invariance, a token's result has the same bits in every step that computes it.

use crate::devices::On;
use crate::generate;
use crate::sequences::{Request, by_token, step};
use crate::support::{capture, check, described, launch, overwrite};
use attn_cases::Operation;
use attn_kernels::Kernel;
use attn_launch::{Config, DType};
use std::collections::HashMap;

/// The queries straddle the end of the second segment.
fn steps_agree(on: On, config: Config, biased: bool) {
    let config = config.with_batch_invariant(true).with_causal(true).with_page_size(16);
    let ours = |queries| Request::newest(0, queries);
    let first = [ours(4010..4130)];
    let runner = on.runner_with(Some(1));
    let expected: HashMap<_, _> =
        by_token(&first, &check("one chunk", &step(&config, &first, biased, 0), &*runner))
            .into_iter()
            .collect();
    let agree = |name: &str, requests: &[Request], results: &[Vec<u8>]| {
        for (token, bytes) in by_token(requests, results).into_iter().filter(|row| row.0.0 == 0) {
            assert!(bytes == expected[&token], "{name}: position {} has other bits", token.1);
        }
    };

    let others = [Request::newest(1, 0..70), Request::newest(2, 2500..2501)];
    let mixed = [others[0].clone(), ours(4010..4013), others[1].clone(), ours(4090..4130)];
    let decodes = [4031, 4032, 4095, 4096, 4129].map(|position| ours(position..position + 1));
    for (name, requests) in
        [("a mixed batch", &mixed[..]), ("decodes", &decodes), ("one decode", &decodes[3..4])]
    {
        // One multiprocessor runs a row's segments in turn; many split them.
        for multiprocessors in [1, 40] {
            let case = step(&config, requests, biased, multiprocessors.into());
            agree(name, requests, &on.runner_with(Some(multiprocessors)).run(&case));
        }
    }

    if matches!(on, On::Cpu(_)) {
        return;
    }
    let (gpu, case) = (on.open(), step(&config, &decodes[2..], biased, 9));
    let (buffers, workspace) = (case.upload(&gpu).unwrap(), std::cell::OnceCell::new());
    let allocated = |bytes| workspace.get_or_init(|| gpu.allocate(bytes).unwrap()).clone();
    let graph = capture(&gpu, || launch(&case.operation, &gpu, &buffers, allocated));
    let outputs = case.operation.outputs();
    outputs.iter().for_each(|output| overwrite(&gpu, &buffers[output.buffer], case.bytes(&output.buffer)));
    // SAFETY: the buffers and the workspace are alive, and this thread's stream is theirs.
    unsafe { graph.replay() }.unwrap();
    agree(
        "a graph",
        &decodes[2..],
        &Vec::from_iter(outputs.iter().map(|output| gpu.download(&buffers[output.buffer]).unwrap())),
    );
}

#[test]
fn scales_by_request_choose_one_kernel_for_any_batch() {
    let config =
        Config::new(DType::BF16, 2, 1, 64).with_batch_invariant(true).with_page_size(16).with_soft_cap(20.0);
    let kernels = [1, 2].map(|requests| {
        let mut case = generate::with_lens(config.clone(), &vec![(1, 100); requests]);
        let Operation::Attend { operands, .. } = &mut case.operation else { unreachable!() };
        operands.k_scale = case.buffers.tabulate(DType::F32, &[requests, 1], |_| 0.3).into();
        let gpu = described("H100");
        case.operation.launch(&gpu, &Vec::from_iter(case.buffers.0.iter().map(Vec::len))).unwrap();
        gpu.executor()
            .take_launches()
            .into_iter()
            .find(|launch| matches!(launch.0, Kernel::Attend(_)))
            .unwrap()
            .0
    });
    assert_eq!(kernels[0], kernels[1]);
}

on_every_target! {
    plain = |on| steps_agree(on, Config::new(DType::BF16, 2, 1, 128), false);
    every_bias = |on| steps_agree(on, Config::new(DType::F16, 3, 1, 64).with_cache_type(DType::E4M3).with_soft_cap(20.0).with_window_left(2000), true);
    lists = |on| steps_agree(on, Config::new(DType::BF16, 2, 1, 64).with_block_lists(6, 32, 500).with_window_left(2300), false);
    latent = |on| steps_agree(on, Config::new(DType::BF16, 1, 1, 320).with_values_in_keys(288), false);
}
