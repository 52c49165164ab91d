//! Serves a Llama-style model with a paged cache, chunked prefill and continuous batching.
//!
//! ```sh
//! cargo run --release -p attn-candle --example candle_serve -- "What is the capital of France?"
//! ```
//!
//! With the feature `cuda` it runs on the GPU, in bf16.

mod model;

use attn_serving::chat::Chat;
use candle_core::Device;
use clap::Parser;
use model::Llama;

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    chat: Chat,
}

fn main() -> anyhow::Result<()> {
    let (args, device) = (Args::parse(), Device::cuda_if_available(0)?);
    args.chat.answer(|recipe| Llama::new(recipe, &device))
}

#[cfg(test)]
mod tests {
    use super::*;
    use attn_serving::checks;

    #[test]
    fn chunks_and_batches_do_not_change_answers() {
        checks::chunks_and_batches_do_not_change_answers(|recipe| Llama::new(recipe, &Device::Cpu));
    }

    #[test]
    #[ignore = "downloads the model: cargo xtask test --full"]
    fn hub_model_matches_transformers() {
        checks::smollm2_matches_transformers(|recipe| Llama::new(recipe, &Device::Cpu));
    }
}
