//! Times f32 decode with no grouped heads on the CPU, against candle's plain product, softmax and product.
//!
//! ```sh
//! cargo run --release -p attn-candle --example candle_compare
//! ```

use anyhow::{Result, ensure};
use attn_candle::{Config, DType, Ops};
use candle_core::{Device, Tensor};
use std::time::{Duration, Instant};

/// Heads, their size, and keys.
const SHAPES: [(usize, usize, usize); 2] = [(6, 64, 1500), (32, 128, 4096)];
const ROUNDS: usize = 15;
/// Threads are slow after a pause, so each turn starts with this long of untimed calls.
const WARMING: Duration = Duration::from_millis(50);

fn microseconds(call: &dyn Fn() -> Result<Tensor>) -> Result<f64> {
    let start = Instant::now();
    while start.elapsed() < WARMING {
        call()?;
    }
    let start = Instant::now();
    call().map(|_| 1e6 * start.elapsed().as_secs_f64())
}

fn main() -> Result<()> {
    let ops = Ops::new(&Device::Cpu)?;
    println!("| Heads, size, keys | attn, µs | candle, µs | Ratio |\n| --- | --: | --: | --: |");
    for (heads, size, keys) in SHAPES {
        let random = |tokens| Tensor::randn(0f32, 1.0, (1, heads, tokens, size), &Device::Cpu);
        let (q, k, v, config) =
            (random(1)?, random(keys)?, random(keys)?, Config::new(DType::F32, heads, heads, size));
        let ours = || {
            Ok(ops
                .dense(&config, &q.transpose(1, 2)?, &k.transpose(1, 2)?, &v.transpose(1, 2)?)?
                .transpose(1, 2)?)
        };
        let plain = || {
            Ok(candle_nn::ops::softmax_last_dim(&(q.matmul(&k.t()?)? * f64::from(config.scale))?)?
                .matmul(&v)?)
        };
        let calls: [&dyn Fn() -> Result<Tensor>; 2] = [&ours, &plain];
        let error =
            (calls[0]()? - calls[1]()?)?.abs()?.sum_all()?.to_scalar::<f32>()? / (heads * size) as f32;
        ensure!(error < 1e-6, "the results differ by {error} on average");

        let mut times = [Vec::new(), Vec::new()];
        for turn in 0..2 * ROUNDS {
            times[turn % 2].push(microseconds(calls[turn % 2])?);
        }
        let [ours, plain] =
            times.map(|mut times| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
        println!("| {heads}, {size}, {keys} | {ours:.0} | {plain:.0} | {:.2} |", plain / ours);
    }
    Ok(())
}
