//! `candle-transformers`, unchanged, on our `candle-flash-attn`.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};
use candle_transformers::models::llama::{Cache, Config, Llama};

/// The largest difference between the logits with and without it, over a prompt and a decode, relative to the largest logit.
fn difference(device: &Device, dtype: DType) -> Result<f32> {
    let weights = VarMap::new();
    let logits = |use_flash_attn| {
        let config = Config {
            hidden_size: 256,
            intermediate_size: 64,
            vocab_size: 50,
            num_hidden_layers: 2,
            num_attention_heads: 4,
            num_key_value_heads: 2,
            ..Config::config_7b_v2(use_flash_attn)
        };
        let model = Llama::load(VarBuilder::from_varmap(&weights, dtype, device), &config)?;
        // candle's own random numbers take no seed on the CPU.
        for (name, weight) in weights.data().lock().unwrap().iter().filter(|(_, weight)| weight.rank() == 2) {
            let seed = name.bytes().map(usize::from).sum::<usize>();
            let values = (seed..seed + weight.elem_count()).map(|i| (i * i % 101) as f32 / 500.0 - 0.1);
            weight.set(&Tensor::from_iter(values, device)?.reshape(weight.shape())?.to_dtype(dtype)?)?;
        }
        let mut cache = Cache::new(true, dtype, &config, device)?;
        let prompt = model.forward(&Tensor::arange(0u32, 38, device)?.reshape((2, 19))?, 0, &mut cache)?;
        Tensor::cat(&[prompt, model.forward(&Tensor::new(&[[41u32], [7]], device)?, 19, &mut cache)?], 0)
    };
    let (ours, plain) = (logits(true)?, logits(false)?);
    let largest = |tensor: Tensor| -> Result<f32> {
        Ok(tensor.abs()?.flatten_all()?.to_vec1()?.into_iter().max_by(f32::total_cmp).unwrap())
    };
    Ok(largest((ours - &plain)?)? / largest(plain)?)
}

#[test]
fn the_cpu_gives_the_logits_of_plain_attention() -> Result<()> {
    assert!(difference(&Device::Cpu, DType::F32)? < 1e-5);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn so_does_cuda_which_needs_candle_kernels() -> Result<()> {
    assert!(difference(&Device::new_cuda(0)?, DType::F16)? < 5e-3);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU, or the emulator"]
fn a_cubecl_client_opens_beside_candle() {
    let (_device, gpu) = (Device::new_cuda(0).unwrap(), attn_launch::Gpu::cuda(0).unwrap());
    assert_eq!(gpu.download(&gpu.upload(&[1, 2, 3, 4]).unwrap()).unwrap(), [1, 2, 3, 4]);
}
