//! Graphs, score functions and tuning tables.

use crate::support::{Result, distance, expected, numbers};
use attn_candle::{Attention, Batch, Config, DType, Error, Lack, Operands, Ops, Queries, view};
use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::{DType as Candle, Device, Tensor, Var};
use own_key::OwnKey;

mod own_key {
    use attn_candle::score::prelude::*;

    pub struct OwnKey;

    #[cube]
    impl Score for OwnKey {
        const EXTRAS: usize = 0;

        fn score(score: f32, _pair: &Pair, _extras: &Sequence<View>) -> f32 {
            score
        }

        fn is_visible(pair: &Pair, _extras: &Sequence<View>) -> bool {
            pair.key == pair.query
        }
    }
}

fn bf16(shape: &[usize], device: &Device) -> Result<Tensor> {
    Ok(numbers(shape, &Device::Cpu)?.to_dtype(Candle::BF16)?.to_device(device)?)
}

#[test]
#[ignore = "needs an NVIDIA GPU, or `cargo xtask test --full`"]
fn cuda_graphs_follow_rewritten_lengths() -> Result {
    let device = Device::new_cuda_with_stream(0)?;
    // SAFETY: every tensor is used on this one stream.
    unsafe { device.as_cuda_device()?.disable_event_tracking() };
    let attention =
        Attention::new(&Ops::new(&device)?, Config::new(DType::BF16, 2, 1, 64).with_page_size(16))?;
    let (q, pool, lens) =
        (bf16(&[1, 2, 64], &device)?, bf16(&[2, 2, 16, 1, 64], &device)?, Var::new(&[1u32], &device)?);
    let batch =
        Batch::paged(Queries::Uniform { len: 1 }, view(&Tensor::new(&[[0u32, 1]], &device)?)?, view(&lens)?);
    let (k, v, out) = (pool.get(0)?, pool.get(1)?, q.zeros_like()?);
    let operands = Operands::new(view(&q)?, view(&k)?, view(&v)?, view(&out)?);
    attention.warm_up(&batch, &operands)?;

    // A fault that has just been told must not break the capture.
    lens.set(&Tensor::new(&[33u32], &device)?)?;
    let bad = attention.plan(&batch)?;
    while attention.run(&bad, &operands).is_ok() {}

    let stream = device.as_cuda_device()?.cuda_stream();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    attention.run(&attention.plan(&batch)?, &operands)?;
    let graph = stream
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?
        .unwrap();
    for len in [27, 5] {
        lens.set(&Tensor::new(&[len as u32], &device)?)?;
        graph.launch()?;
        let [k, v] = [&k, &v].map(|pages| pages.flatten_to(1)?.narrow(0, 0, len));
        assert!(distance(&out, &expected(&q, &k?, &v?)?)? < 1e-2);
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU, or `cargo xtask test --full`"]
fn cuda_takes_a_score_function() -> Result {
    let device = Device::new_cuda(0)?;
    let scored = |device| {
        Attention::new(&Ops::new(device)?, Config::new(DType::BF16, 1, 1, 64))?.with_score::<OwnKey>()
    };
    assert!(matches!(scored(&Device::Cpu), Err(Error::Unsupported(Lack::Feature(_)))));
    let (attention, x) = (scored(&device)?, bf16(&[1, 5, 1, 64], &device)?);
    let out = x.zeros_like()?;
    attention.run(
        &attention.plan(&Batch::dense(1, 5, 5))?,
        &Operands::new(view(&x)?, view(&x)?, view(&x)?, view(&out)?),
    )?;
    assert_eq!(distance(&out, &x)?, 0.0);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU, or `cargo xtask test --full`"]
fn cuda_reads_tuning_tables() -> Result {
    let load = |device: &Device| Ops::new(device)?.load_tuning(b"{}");
    assert!(matches!(load(&Device::new_cuda(0)?), Err(Error::Invalid { .. })));
    assert!(matches!(load(&Device::Cpu), Err(Error::Unsupported(Lack::Feature(_)))));
    Ok(())
}
