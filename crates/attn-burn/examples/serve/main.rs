//! Serves a Llama-style model with a paged cache, chunked prefill and continuous batching.
//!
//! ```sh
//! cargo run --release -p attn-burn --features wgpu --example serve -- "What is the capital of France?"
//! ```
//!
//! For another back end, add its feature and `--device cuda` or `--device rocm`.

#[cfg(test)]
mod checks;
mod device;
mod engine;
mod files;
mod model;
mod weights;

use anyhow::{Result, anyhow};
use clap::Parser;
use engine::Engine;
use model::Model;
use tokenizers::Tokenizer;

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(Parser)]
struct Args {
    /// Questions, answered together.
    #[arg(required = true)]
    prompts: Vec<String>,
    /// A folder, or a model on the Hugging Face hub.
    #[arg(long, default_value = SMOLLM2)]
    model: String,
    /// wgpu, cuda or rocm.
    #[arg(long, default_value = "wgpu")]
    device: String,
    /// The most tokens in an answer.
    #[arg(long, default_value_t = 32)]
    answer: usize,
    /// The most tokens in one step.
    #[arg(long, default_value_t = 256)]
    chunk: usize,
    /// Pages in each layer's cache.
    #[arg(long, default_value_t = 256)]
    pages: usize,
    /// Read no files: SmolLM2's shape with random weights, and a prompt's bytes as its tokens.
    #[arg(long, conflicts_with = "model")]
    random: bool,
}

fn tokenizer(model: &str) -> Result<Tokenizer> {
    Tokenizer::from_file(files::fetch(model, "tokenizer.json")?).map_err(|error| anyhow!(error))
}

/// A question's tokens, in the ChatML form that SmolLM2 was tuned on.
fn encode(tokenizer: &Tokenizer, question: &str) -> Result<Vec<u32>> {
    let chat = format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
    Ok(tokenizer.encode(chat, false).map_err(|error| anyhow!(error))?.get_ids().to_vec())
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (device, dtype) = device::open(&args.device)?;
    let (shape, weights, tokenizer) = if args.random {
        (model::Shape::SMOLLM2, weights::Weights::Random, None)
    } else {
        let (shape, weights) = files::load(&args.model)?;
        (shape, weights, Some(tokenizer(&args.model)?))
    };
    let mut engine =
        Engine::new(Model::new(shape, &weights, dtype, args.pages, &device)?, args.pages, args.chunk);
    for prompt in &args.prompts {
        let bytes = || Ok(prompt.bytes().map(u32::from).collect());
        engine.submit(
            tokenizer.as_ref().map_or_else(bytes, |tokenizer| encode(tokenizer, prompt))?,
            args.answer,
        )?;
    }
    while engine.is_busy() {
        for (id, answer) in engine.step(|_, _| ())? {
            let text = tokenizer
                .as_ref()
                .map_or(Ok(format!("{answer:?}")), |tokenizer| tokenizer.decode(&answer, true));
            println!("> {}\n{}\n", args.prompts[id], text.map_err(|error| anyhow!(error))?);
        }
    }
    Ok(())
}
