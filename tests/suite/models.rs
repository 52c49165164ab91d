//! The configs of `docs/models.md`, each on the kind of batch that the page gives it.

use crate::devices::On;
use crate::generate;
use crate::support::check;
use attn_cases::{Buffers, Case, Operation};
use attn_launch::{Batch, Config, DType, Operands};

fn llama_3() -> Config {
    Config::new(DType::BF16, 32, 8, 128).with_causal(true).with_page_size(16)
}

fn llama_4() -> Config {
    Config::new(DType::BF16, 40, 8, 128).with_causal(true).with_page_size(16).with_chunk(8192)
}

fn qwen_3() -> Config {
    Config::new(DType::BF16, 32, 8, 128)
        .with_causal(true)
        .with_page_size(16)
        .with_cache_type(DType::E4M3)
        .with_token_scales(true)
}

fn qwen_3_vision() -> Config {
    Config::new(DType::BF16, 16, 16, 72)
}

fn gemma_3() -> Config {
    Config::new(DType::BF16, 32, 16, 128)
        .with_causal(true)
        .with_page_size(16)
        .with_window_left(1024 - 1)
        .with_scale(168f32.powf(-0.5))
}

fn gpt_oss() -> Config {
    Config::new(DType::BF16, 64, 8, 64).with_causal(true).with_page_size(16).with_window_left(128 - 1)
}

fn deepseek_v3() -> Config {
    Config::new(DType::BF16, 128, 1, 512 + 64)
        .with_causal(true)
        .with_page_size(64)
        .with_values_in_keys(512)
        .with_rope_cache_type(DType::BF16)
        .with_scale(192f32.powf(-0.5) * (0.1 * 40f32.ln() + 1.0).powi(2))
}

fn bert() -> Config {
    Config::new(DType::F16, 12, 12, 64)
}

fn t5() -> Config {
    Config::new(DType::BF16, 12, 12, 64).with_scale(1.0)
}

fn whisper() -> Config {
    Config::new(DType::F16, 20, 20, 64)
}

#[test]
fn the_page_has_these_configs() {
    let bare = |text: &str| String::from_iter(text.split_whitespace());
    let blocks = Vec::from_iter(include_str!("../../docs/models.md").split("```rust").skip(1));
    assert_eq!(blocks.len(), 10);
    for block in blocks.iter().map(|block| block.split("```").next().unwrap()) {
        assert!(bare(include_str!("models.rs")).contains(&format!("{{{}}}", bare(block))), "{block}");
    }
}

/// A chunk of a prompt, and a decode.
fn step(config: Config) -> Case {
    generate::with_lens(config, &[(5, 1100), (1, 70)])
}

fn with(mut case: Case, change: impl FnOnce(&mut Buffers, &mut Batch<usize>, &mut Operands<usize>)) -> Case {
    let Operation::Attend { batch, operands, .. } = &mut case.operation else { unreachable!() };
    change(&mut case.buffers, batch, operands);
    case
}

fn decoders(on: On) {
    let image = |i| [1090.0, 1099.0, 0.0, 0.0][i];
    let cases = [
        step(llama_3()),
        // A chunk ends among the first request's queries.
        with(step(llama_4()), |_, batch, _| batch.key_offset = (8192 - 1098).into()),
        step(qwen_3()),
        with(step(gemma_3()), |buffers, batch, _| {
            batch.spans = Some(buffers.tabulate(DType::I32, &[2, 1, 2], image))
        }),
        with(step(gpt_oss()), |buffers, _, operands| {
            operands.sinks = Some(buffers.tabulate(DType::BF16, &[64], |head| head as f64 / 8.0))
        }),
        generate::with_lens(deepseek_v3(), &[(2, 150), (1, 70)]),
    ];
    for case in cases {
        check("a decoder", &case, &*on.runner());
    }
}

fn encoders(on: On) {
    // T5's buckets: half of them for each direction, and half of those for exact distances.
    let bias = |i: usize| {
        let distance = (i % 257).abs_diff(128) as f64;
        let bucket =
            if distance < 8.0 { distance } else { (8.0 + 2.0 * (distance / 8.0).log2()).floor().min(15.0) };
        (bucket + 16.0 * f64::from(i % 257 > 128) + (i / 257) as f64).sin()
    };
    let cases = [
        generate::packed(qwen_3_vision(), &[64, 36]),
        generate::packed(bert(), &[17, 1, 70]),
        with(generate::packed(t5(), &[140, 9]), |buffers, _, operands| {
            operands.distance_bias = Some(buffers.tabulate(DType::F32, &[12, 257], bias));
        }),
        generate::dense(whisper(), 1, 3, 1500),
    ];
    for case in cases {
        check("an encoder", &case, &*on.runner());
    }
}

on_every_target! {
    of_decoders = decoders;
    of_encoders = encoders;
}
