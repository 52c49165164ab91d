//! Answers the questions on a command line.

use crate::engine::Engine;
use crate::hub;
use crate::model::{Model, Recipe, Shape};
use anyhow::{Error, Result};
use tokenizers::Tokenizer;

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(clap::Args)]
pub struct Chat {
    /// Questions, answered together.
    #[arg(required = true)]
    prompts: Vec<String>,
    /// A folder, or a model on the Hugging Face hub.
    #[arg(long, default_value = SMOLLM2)]
    model: String,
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

/// A question's tokens, in the ChatML form that SmolLM2 was tuned on.
pub fn encode(tokenizer: &Tokenizer, question: &str) -> Result<Vec<u32>> {
    let chat = format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
    Ok(tokenizer.encode(chat, false).map_err(Error::from_boxed)?.get_ids().to_vec())
}

impl Chat {
    pub fn answer<M: Model>(&self, build: impl Fn(&Recipe) -> Result<M>) -> Result<()> {
        let (recipe, tokenizer) = if self.random {
            (Recipe { shape: Shape::SMOLLM2, weights: None, pages: self.pages }, None)
        } else {
            (Recipe::fetch(&self.model, self.pages)?, Some(hub::tokenizer(&self.model)?))
        };
        let mut engine = Engine::new(build(&recipe)?, recipe, self.chunk);
        for prompt in &self.prompts {
            let bytes = || Ok(prompt.bytes().map(u32::from).collect());
            engine.submit(
                tokenizer.as_ref().map_or_else(bytes, |tokenizer| encode(tokenizer, prompt))?,
                self.answer,
            )?;
        }
        while engine.is_busy() {
            for (id, answer) in engine.step(|_, _| ())? {
                let text = tokenizer
                    .as_ref()
                    .map_or(Ok(format!("{answer:?}")), |tokenizer| tokenizer.decode(&answer, true));
                println!("> {}\n{}\n", self.prompts[id], text.map_err(Error::from_boxed)?);
            }
        }
        Ok(())
    }
}
