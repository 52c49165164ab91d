//! A prompt through one layer of DeepSeek V3.2: the two caches' writes, the indexer, top-k and attention.
//!
//! ```sh
//! cargo run --release -p attn-launch --features cuda,hip --example sparse
//! ```

mod layer;

use attn_launch::{Batch, DType, Gpu, Queries, Result};
use half::bf16;
use layer::{Layer, PAGE_SIZE, Tokens};

const TOKENS: usize = 4096;

fn main() -> Result<()> {
    let (gpu, pages) = (Gpu::cuda(0).or_else(|_| Gpu::hip(0))?, TOKENS / PAGE_SIZE);
    let layer = Layer::new(&gpu, layer::config(128, 2048), pages)?;
    let table = gpu.upload_tensor(DType::I32, [1, pages], &Vec::from_iter(0..pages as i32))?;
    let lens = gpu.upload_tensor(DType::I32, [1], &[TOKENS as i32])?;

    // Queries of zero weigh all chosen keys alike, and the indexer prefers the last quarter, whose latents are ones.
    let rows = |heads: usize, size: usize, value: fn(usize) -> f32| {
        let numbers = Vec::from_iter(
            (0..TOKENS * heads * size).map(|i| bf16::from_f32(value(i / (heads * size))).to_bits()),
        );
        gpu.upload_tensor(DType::BF16, [TOKENS, heads, size], &numbers)
    };
    let is_late = |token| f32::from(token >= 3 * TOKENS / 4);
    let (q, latent, rope, index_k) =
        (rows(128, 576, |_| 0.0)?, rows(1, 512, is_late)?, rows(1, 64, |_| 0.0)?, rows(1, 128, is_late)?);
    let index_q = gpu.upload_tensor(DType::E4M3, [TOKENS, 64, 128], &vec![0x38u8; TOKENS * 64 * 128])?;
    let weights = gpu.upload_tensor(DType::F32, [TOKENS, 64], &vec![1f32; TOKENS * 64])?;

    let [q, latent, rope, index_q, weights, index_k] =
        [&q, &latent, &rope, &index_q, &weights, &index_k].map(|tensor| tensor.borrowed());
    let batch = Batch::paged(Queries::Uniform { len: TOKENS }, table.borrowed(), lens.borrowed());
    let out =
        gpu.download(&layer.step(&batch, Tokens { q, latent, rope, index_q, weights, index_k })?.buffer)?;
    let share = bf16::from_le_bytes([out[out.len() - 2], out[out.len() - 1]]).to_f32();
    println!("{share} of the last token's keys are from the last quarter");
    assert_eq!(share, 0.5);
    Ok(())
}
