//! Serves a Llama-style model with a paged cache, chunked prefill and continuous batching.
//!
//! ```sh
//! cargo run --release -p attn-burn --features wgpu --example serve -- "What is the capital of France?"
//! ```
//!
//! For another back end, add its feature and `--device cuda` or `--device rocm`.

mod device;
mod model;
mod weights;

use attn_serving::chat::Chat;
use clap::Parser;
use model::Llama;

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    chat: Chat,
    /// wgpu, cuda or rocm.
    #[arg(long, default_value = "wgpu")]
    device: String,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let (device, dtype) = device::open(&args.device)?;
    args.chat.answer(|recipe| Llama::new(recipe, dtype, &device))
}

#[cfg(test)]
mod tests {
    use attn_serving::{checks, model::Recipe};

    fn on_wgpu(recipe: &Recipe) -> anyhow::Result<crate::Llama> {
        let (device, dtype) = crate::device::open("wgpu")?;
        crate::Llama::new(recipe, dtype, &device)
    }

    #[test]
    #[ignore = "needs Vulkan: cargo xtask test"]
    fn wgpu_chunks_and_batches_do_not_change_answers() {
        checks::chunks_and_batches_do_not_change_answers(on_wgpu);
    }

    #[test]
    #[ignore = "downloads the model: cargo xtask test --full"]
    fn hub_model_matches_transformers() {
        checks::smollm2_matches_transformers(on_wgpu);
    }
}
