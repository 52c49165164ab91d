//! The shapes that `attn tune` takes from a `config.json` or from flags. No device is needed for those.

use std::process::Command;

/// (the shapes, the complaint) of a search that stops at a workload that no model has.
fn tune(file: impl AsRef<[u8]>, flags: &str) -> (Vec<String>, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), file).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_attn"));
    command.args(["tune", "--workloads", "none"]).args(flags.split(' ')).current_dir(&folder);
    let output = command.output().unwrap();
    assert_eq!((output.status.code(), std::fs::read_dir(&folder).unwrap().count()), (Some(2), 1));
    let [shapes, complaint] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (shapes.lines().map(|line| line.strip_prefix("shape: ").unwrap().into()).collect(), complaint)
}

fn read(file: impl AsRef<[u8]>) -> (Vec<String>, String) {
    tune(file, "--model config.json")
}

/// A shape in bf16, from its heads, KV heads, head size and value size.
fn shape([heads, kv_heads, size, value_size]: [usize; 4], rest: &str) -> String {
    format!("bf16, heads {heads}, KV heads {kv_heads}, head size {size}, value size {value_size}{rest}")
}

#[track_caller]
fn assert_means(file: &str, shapes: &[String]) {
    let (read, complaint) = read(file);
    assert!(read == shapes && complaint.starts_with("attn: workload: "), "{read:#?}\n{complaint}");
}

#[test]
fn nulls_and_empty_objects_add_nothing() {
    assert_means(
        r#"{"model_type": "deepseek_v2", "num_attention_heads": 10, "num_key_value_heads": 10, "hidden_size": 1280,
            "kv_lora_rank": null, "qk_nope_head_dim": null, "qk_rope_head_dim": null, "v_head_dim": null}"#,
        &[shape([10, 10, 128, 128], "")],
    );
    assert_means(
        r#"{"model_type": "qwen2_5_vl", "num_attention_heads": 28, "num_key_value_heads": 4, "hidden_size": 3584,
            "text_config": {}, "kv_cache_dtype": "fp8"}"#,
        &[shape([28, 4, 128, 128], "")],
    );
    assert_means(
        r#"{"model_type": "gemma4_text", "per_layer_config": {}}"#,
        &[shape([8, 4, 512, 512], ""), shape([8, 4, 256, 256], ", window 512")],
    );
}

#[test]
fn families_fill_in_what_a_file_leaves_out() {
    assert_means(
        r#"{"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "hidden_size": 3840,
            "num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024}}"#,
        &[shape([16, 8, 256, 256], ""), shape([16, 8, 256, 256], ", window 1024")],
    );
    assert_means(
        r#"{"model_type": "gemma3", "text_config": {"hidden_size": 2560, "sliding_window": 1024}}"#,
        &[shape([8, 4, 256, 256], ""), shape([8, 4, 256, 256], ", window 1024")],
    );
    assert_means(
        r#"{"model_type": "llava", "text_config": {"model_type": "llama"}}"#,
        &[shape([32, 32, 128, 128], "")],
    );
    assert_means(r#"{"model_type": "mistral"}"#, &[shape([32, 8, 128, 128], ", window 4096")]);
    assert_means(r#"{"model_type": "mistral", "sliding_window": null}"#, &[shape([32, 8, 128, 128], "")]);
    assert_means(
        r#"{"model_type": "mixtral", "num_key_value_heads": null}"#,
        &[shape([32, 32, 128, 128], "")],
    );
    assert_means(
        r#"{"model_type": "qwen3", "hidden_size": 1024, "head_dim": null}"#,
        &[shape([32, 32, 128, 128], "")],
    );
    assert_means(
        r#"{"model_type": "RefinedWebModel", "n_head": 71, "hidden_size": 4544, "multi_query": true}"#,
        &[shape([71, 1, 64, 64], "")],
    );
    assert_means(r#"{"model_type": "gpt2", "n_head": 12, "n_embd": 768}"#, &[shape([12, 12, 64, 64], "")]);
}

#[test]
fn the_language_model_is_found() {
    let qwen =
        r#"{"model_type": "qwen2", "num_attention_heads": 14, "num_key_value_heads": 2, "hidden_size": 896}"#;
    for file in [
        format!(
            r#"{{"llm_config": {qwen}, "text_config": null, "vision_config": {{"num_attention_heads": 16}}}}"#
        ),
        format!(r#"{{"language_config": {qwen}}}"#),
        format!(r#"{{"talker_config": {{"head_dim": 8}}, "thinker_config": {{"text_config": {qwen}}}}}"#),
    ] {
        assert_means(&file, &[shape([14, 2, 64, 64], "")]);
    }
    let (shapes, _) = read(format!(r#"{{"torch_dtype": "float16", "text_config": {qwen}}}"#));
    assert!(shapes[0].starts_with("f16, "));
}

#[test]
fn kv_heads_have_many_spellings() {
    for (keys, kv_heads) in [
        (r#""model_type": "gpt_bigcode""#, 1),
        (r#""model_type": "gpt_bigcode", "multi_query": false"#, 32),
        (r#""multi_query": true"#, 1),
        (r#""model_type": "falcon", "multi_query": true, "num_kv_heads": 32, "num_key_value_heads": 1"#, 1),
        (r#""model_type": "falcon", "new_decoder_architecture": true, "num_kv_heads": 8"#, 8),
        (r#""n_head_kv": 8"#, 8),
        (
            r#""model_type": "chatglm", "kv_channels": 64, "multi_query_attention": true, "multi_query_group_num": 2"#,
            2,
        ),
        (r#""multi_query_attention": false, "multi_query_group_num": 2"#, 32),
    ] {
        let file = format!(r#"{{"num_attention_heads": 32, "hidden_size": 2048, {keys}}}"#);
        assert_means(&file, &[shape([32, kv_heads, 64, 64], "")]);
    }
}

#[test]
fn layers_can_differ() {
    let mimo = [shape([64, 4, 192, 128], ""), shape([64, 8, 192, 128], ", window 128")];
    assert_means(r#"{"model_type": "mimo_v2_flash", "sliding_window": 128}"#, &mimo);
    assert_means(
        r#"{"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128,
            "swa_num_key_value_heads": 8, "sliding_window_size": 128}"#,
        &mimo,
    );
    let gemma = |keys| {
        format!(
            r#"{{"model_type": "gemma4_text", "num_attention_heads": 32, "num_key_value_heads": 16, {keys},
                "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}}"#
        )
    };
    for (keys, kv_heads) in [
        (r#""num_global_key_value_heads": 4, "attention_k_eq_v": true"#, 4),
        (r#""num_global_key_value_heads": 4"#, 16),
        (r#""per_layer_config": {"02": {"head_dim": 512, "num_key_value_heads": 2}}"#, 2),
    ] {
        assert_means(
            &gemma(keys),
            &[shape([32, kv_heads, 512, 512], ""), shape([32, 16, 256, 256], ", window 512")],
        );
    }
    let blocks = r#"{"model_type": "nemotron-nas", "num_attention_heads": 64, "hidden_size": 8192, "block_configs": [
        {"attention": {"n_heads_in_group": 8, "window_length": null}}, {"attention": {"no_op": true}},
        {"attention": {"n_heads_in_group": 64}}, {"attention": {"n_heads_in_group": 8}}]}"#;
    assert_means(blocks, &[shape([64, 8, 128, 128], ""), shape([64, 1, 128, 128], "")]);
    assert!(read(blocks).1.contains("prefill-4096, decode-1-shape2, "));
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let clean = r#"{"num_attention_heads": 4, "head_dim": 32, "max_position_embeddings": 100}"#;
    let expected = read(clean);
    assert_eq!(expected.0, [shape([4, 4, 32, 32], "")]);
    assert!(expected.1.ends_with("decode-128, prefill-100\n"), "{}", expected.1);
    let marked = format!("\u{feff}{}\r\n", clean.replace(", ", ",\r\n"));
    assert_eq!(read(&marked), expected);
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_eq!(read(Vec::from_iter(marked.encode_utf16().flat_map(order))), expected);
    }
    for entry in [
        r#""head_dim": 32.0"#,
        r#""time_step_limit": [NaN, -Infinity, Infinity]"#,
        r#""model_max_length": 1000000000000000019884624838656"#,
        r#""num_key_value_heads": null, "kv_lora_rank": null, "text_config": null, "dtype": null"#,
        r#""sliding_window": -1"#,
        r#""sliding_window": 0"#,
        r#""sliding_window": Infinity"#,
        r#""sliding_window": 100"#,
        r#""sliding_window": 8, "use_sliding_window": false"#,
    ] {
        assert_eq!(read(clean.replace('}', &format!(", {entry}}}"))), expected, "{entry}");
    }
}

#[test]
fn flags_give_what_a_file_would() {
    let deepseek = read(r#"{"model_type": "deepseek_v3", "num_attention_heads": 16}"#);
    assert_eq!(deepseek.0, [shape([16, 16, 192, 128], ", latent 512, rope size 64")]);
    assert_eq!(tune("", "--heads 16 --head-size 192 --latent 512"), deepseek);
    assert_eq!(
        tune("", "--heads 32 --kv-heads 8 --head-size 128 --value-size 64 --window 4096 --f16 --fp8"),
        read(r#"{"model_type": "mistral", "dtype": "float16", "v_head_dim": 64}"#)
    );
    for flags in
        ["--heads 4", "--kv-heads 4", "--f16", "--model config.json --window 8", "--heads 0 --head-size 8"]
    {
        let (shapes, complaint) = tune("{}", flags);
        assert!(shapes.is_empty() && complaint.starts_with("error: "), "{complaint}");
    }
    assert!(tune("", "--heads 8 --head-size 100").1.contains("heads of 100/100 cannot be tuned"));
}

#[test]
fn refusals() {
    let whole = ["", "[]", &"[".repeat(100_000), "{}", r#"{"num_attention_heads": 4}"#].map(String::from);
    let entries = [
        r#""num_attention_heads": 0"#,
        r#""n_head": 8"#,
        r#""head_dim": 32.5"#,
        r#""head_dim": "32""#,
        r#""hidden_size": 258"#,
        r#""num_key_value_heads": 3"#,
        r#""kv_lora_rank": 512"#,
        r#""model_type": "novel""#,
        r#""model_type": "novel", "num_key_value_heads": 2"#,
        r#""model_type": "falcon", "num_kv_heads": 2"#,
        r#""num_query_groups": 2"#,
        r#""num_attention_heads_per_layer": [4, 8]"#,
        r#""attn_config": {"kv_n_heads": 2}"#,
        r#""window_size": 256"#,
        r#""layer_types": ["sliding_attention"]"#,
        r#""layer_types": ["compressed_attention"]"#,
        r#""layer_types": ["mamba"]"#,
        r#""block_configs": [{}]"#,
        r#""use_bidirectional_attention": true"#,
    ];
    let edited = entries.map(|entry| format!(r#"{{"num_attention_heads": 4, "hidden_size": 256, {entry}}}"#));
    insta::assert_snapshot!(whole.into_iter().chain(edited).map(|file| read(file).1).collect::<String>());
}
