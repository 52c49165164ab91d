//! Embeds sentences with a BERT-style model, packed one after another with no padding, and prints how alike they are.
//!
//! ```sh
//! cargo run --release -p attn-candle --example candle_embed -- "A cat sleeps." "A kitten naps." "Shares fell."
//! ```
//!
//! With the feature `cuda` it runs on the GPU, in bf16.

mod model;

use anyhow::{Error, Result};
use attn_serving::hub;
use candle_core::{Device, Tensor};
use candle_nn::VarBuilder;
use clap::Parser;

const MINILM: &str = "sentence-transformers/all-MiniLM-L6-v2";

#[derive(Parser)]
struct Args {
    /// Each is cut to the most tokens that the tokenizer allows.
    #[arg(required = true)]
    sentences: Vec<String>,
    /// A folder, or a model on the Hugging Face hub.
    #[arg(long, default_value = MINILM)]
    model: String,
}

/// `[sentences, width]`, each of length 1.
fn embed(model: &str, sentences: &[String], device: &Device) -> Result<Tensor> {
    let mut tokenizer = hub::tokenizer(model)?;
    let encoded =
        tokenizer.with_padding(None).encode_batch(sentences.to_vec(), true).map_err(Error::from_boxed)?;
    let weights = hub::read(model, "model.safetensors")?;
    let weights = VarBuilder::from_buffered_safetensors(weights, device.bf16_default_to_f32(), device)?;
    let bert = model::Bert::new(&serde_json::from_slice(&hub::read(model, "config.json")?)?, weights)?;
    Ok(bert.embed(&Vec::from_iter(encoded.iter().map(|sentence| sentence.get_ids())))?)
}

fn main() -> Result<()> {
    let args = Args::parse();
    let embeddings = embed(&args.model, &args.sentences, &Device::cuda_if_available(0)?)?;
    for (cosines, sentence) in
        embeddings.matmul(&embeddings.t()?)?.to_vec2::<f32>()?.iter().zip(&args.sentences)
    {
        println!("{cosines:5.2?}  {sentence}");
    }
    Ok(())
}

/// `transformers.json` is written by `bench/record_embeddings.py`.
#[test]
#[ignore = "downloads the model: cargo xtask test --full"]
fn hub_embeddings_match_transformers() -> Result<()> {
    let recorded: Vec<(String, Vec<f32>)> = serde_json::from_str(include_str!("transformers.json"))?;
    let (sentences, starts): (Vec<_>, Vec<_>) = recorded.into_iter().unzip();
    let expected = Tensor::new(starts, &Device::Cpu)?;
    let got = embed(MINILM, &sentences, &Device::Cpu)?.narrow(1, 0, expected.dim(1)?)?;
    assert!((got - expected)?.abs()?.flatten_all()?.to_vec1::<f32>()?.iter().all(|error| *error < 1e-5));
    Ok(())
}
