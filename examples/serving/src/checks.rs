//! What each example's tests check, of a model in f32.

use crate::chat::{SMOLLM2, encode};
use crate::engine::Engine;
use crate::hub;
use crate::model::{Model, Recipe, Shape};
use anyhow::Result;

/// Each prompt's answer, and the logits of each of its tokens.
fn generate(
    mut engine: Engine<impl Model>,
    prompts: &[Vec<u32>],
    len: usize,
) -> Vec<(Vec<u32>, Vec<Vec<f32>>)> {
    let mut results = vec![(Vec::new(), Vec::new()); prompts.len()];
    prompts.iter().for_each(|prompt| engine.submit(prompt.clone(), len).unwrap());
    while engine.is_busy() {
        for (id, answer) in engine.step(|id, logits| results[id].1.push(logits.to_vec())).unwrap() {
            results[id].0 = answer;
        }
    }
    results
}

fn distance(got: impl IntoIterator<Item = f32>, expected: &[f32]) -> f32 {
    got.into_iter()
        .zip(expected)
        .map(|(got, expected)| (got - expected).abs())
        .max_by(f32::total_cmp)
        .unwrap()
}

/// With five pages, the third prompt waits for the pages of the first.
pub fn chunks_and_batches_do_not_change_answers<M: Model>(build: impl Fn(&Recipe) -> Result<M>) {
    let shape = Shape {
        hidden_size: 144,
        intermediate_size: 64,
        num_hidden_layers: 2,
        vocab_size: 96,
        ..Shape::SMOLLM2
    };
    let engine = |pages, chunk| {
        let recipe = Recipe { shape: shape.clone(), weights: None, pages };
        Engine::new(build(&recipe).unwrap(), recipe, chunk)
    };
    let prompts = [21, 3, 30].map(|len| Vec::from_iter((0..len).map(|i| 3 + (i * 7 + len) % 90)));
    let together = generate(engine(5, 8), &prompts, 4);
    for (prompt, (answer, logits)) in prompts.into_iter().zip(together) {
        let alone = generate(engine(3, 64), &[prompt], 4).remove(0);
        assert_eq!(answer, alone.0);
        assert!(distance(logits.concat(), &alone.1.concat()) < 1e-4);
    }
}

/// `transformers.json` is written by `bench/record_model.py`.
pub fn smollm2_matches_transformers<M: Model>(build: impl Fn(&Recipe) -> Result<M>) {
    #[derive(serde::Deserialize)]
    struct Recorded {
        question: String,
        prompt: Vec<u32>,
        answer: Vec<u32>,
        logit_stride: usize,
        logits: Vec<Vec<f32>>,
    }
    let recorded: Vec<Recorded> = serde_json::from_str(include_str!("transformers.json")).unwrap();
    let (recipe, tokenizer) = (Recipe::fetch(SMOLLM2, 16).unwrap(), hub::tokenizer(SMOLLM2).unwrap());
    let prompts = Vec::from_iter(recorded.iter().map(|case| encode(&tokenizer, &case.question).unwrap()));
    let len = recorded.iter().map(|case| case.answer.len()).max().unwrap();
    let results = generate(Engine::new(build(&recipe).unwrap(), recipe, 24), &prompts, len);
    for ((case, prompt), (answer, logits)) in recorded.iter().zip(prompts).zip(results) {
        assert_eq!((&prompt, &answer), (&case.prompt, &case.answer), "{}", case.question);
        let sampled = logits.iter().flat_map(|logits| logits.iter().copied().step_by(case.logit_stride));
        let distance = distance(sampled, &case.logits.concat());
        println!("{}: logits within {distance:.1e}", case.question);
        assert!(distance < 2e-3);
    }
}
