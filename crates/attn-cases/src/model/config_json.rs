//! The shapes that a Hugging Face `config.json` means. Where they are in doubt, the file is refused.

use super::settings::{Object, Settings};
use super::{Layer, Model};
use attn_spec::{DType, Error, MAX_LENGTH, Result};
use serde_json::Value;

// The spellings of a key, from the one that the table of families uses.
const HEADS: &[&str] = &["num_attention_heads", "n_head", "n_heads", "num_heads"];
const KV_HEADS: &[&str] = &["num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"];
const HEAD_SIZE: &[&str] = &["head_dim", "kv_channels", "attention_head_dim"];
const HIDDEN_SIZE: &[&str] = &["hidden_size", "n_embd", "n_embed", "d_model"];
const WINDOW: &[&str] = &["sliding_window", "window_length"];
const POSITIONS: &[&str] = &["max_position_embeddings", "n_positions"];

/// Keys that hold for only the windowed layers, and those that they replace there.
const LOCAL: [(&str, &str); 4] = [
    ("swa_num_attention_heads", "num_attention_heads"),
    ("swa_num_key_value_heads", "num_key_value_heads"),
    ("swa_head_dim", "head_dim"),
    ("swa_v_head_dim", "v_head_dim"),
];

/// The other keys that look like shapes and are read below, or follow from those that are.
const UNDERSTOOD: &str = "attention_chunk_size attention_k_eq_v context_window global_head_dim kv_lora_rank multi_query \
    multi_query_attention n_heads_in_group num_global_key_value_heads qk_head_dim qk_nope_head_dim \
    qk_rope_head_dim sliding_window_size use_mla use_sliding_window v_head_dim";
/// A key with one of these words may change the shape...
const TELLING: &str = "attention_dim attention_groups attention_hidden attn_config chunk_length gqa head heads \
    headdim kv local_attention mla mqa multi_query multiquery query_groups window";
/// ...unless one of these says that it is about another part of the model, or which layers have a shape.
const HARMLESS: &str = "audio bias dropout dtype index indexer layernorm layers linear lm mamba medusa norm pattern \
    scale shared ssm vision visual";

/// Refuses a key that is not read, and that looks as though it changes the attention's shape.
fn require_understood(keys: &Object) -> Result<()> {
    let spellings = [HEADS, KV_HEADS, HEAD_SIZE, WINDOW, &LOCAL.map(|pair| pair.0)].concat();
    let is_doubtful = |key: &str| {
        let has_any =
            |words: &str| words.split(' ').any(|word| format!("_{key}_").contains(&format!("_{word}_")));
        let is_understood = spellings.contains(&key) || UNDERSTOOD.split(' ').any(|known| known == key);
        has_any(TELLING) && !has_any(HARMLESS) && !is_understood
    };
    let is_set = |value: &Value| {
        !matches!(value, Value::Null | Value::Bool(false)) && *value != Value::Object(Object::new())
    };
    match keys.iter().find(|(key, value)| is_set(value) && is_doubtful(&key.to_lowercase())) {
        Some((key, _)) => {
            Err(Error::invalid(key, "a value", "none, as its effect on attention is not known"))
        }
        None => Ok(()),
    }
}

fn kv_heads(file: &Settings, heads: usize) -> Result<usize> {
    if let Some(group) = file.count(&["n_heads_in_group"])? {
        let uneven =
            || Error::invalid("n_heads_in_group", group, format_args!("a divisor of the {heads} heads"));
        return heads.is_multiple_of(group).then_some(heads / group).ok_or_else(uneven);
    }
    match file.flag("multi_query_attention")? {
        Some(true) => return file.required(&["multi_query_group_num"]),
        Some(false) => return Ok(heads),
        None => {}
    }
    if file.flag("multi_query")? == Some(true) && file.flag("new_decoder_architecture")? != Some(true) {
        // Falcon saves a count that it does not use, of one for each head.
        for key in KV_HEADS {
            if let Some(count) = file.count(&[key])?.filter(|count| ![1, heads].contains(count)) {
                let accepted = "1, as multi_query holds and new_decoder_architecture does not";
                return Err(Error::invalid(key, count, accepted));
            }
        }
        return Ok(1);
    }
    // Unlike the null of other keys, this one overrides the family's default.
    let is_null = file.in_file(KV_HEADS)?.is_some_and(|entry| entry.1.is_null());
    Ok(if is_null { heads } else { file.count_or_null(KV_HEADS)?.unwrap_or(heads) })
}

fn head_size(file: &Settings, heads: usize) -> Result<usize> {
    if let Some(size) = file.count_or_null(HEAD_SIZE)? {
        return Ok(size);
    }
    let hidden = file.required(HIDDEN_SIZE)?;
    let uneven = || {
        Error::invalid("hidden_size", hidden, format_args!("a multiple of the {heads} heads, or a head_dim"))
    };
    hidden.is_multiple_of(heads).then_some(hidden / heads).ok_or_else(uneven)
}

/// No window is written as null, 0, -1, infinity, or more keys than a request can have.
fn window(file: &Settings) -> Result<Option<usize>> {
    let is_sized = file.in_file(WINDOW)?.is_none() && file.in_file(&["sliding_window_size"])?.is_some();
    let key = if is_sized { &["sliding_window_size"] } else { WINDOW };
    if file.flag("use_sliding_window")? == Some(false)
        || file.in_file(key)?.is_some_and(|entry| entry.1.is_null())
    {
        return Ok(None);
    }
    let keys = file.read(key, "a count", Value::as_i64)?.and_then(|keys| usize::try_from(keys).ok());
    // A family's default context is not known, so a window is taken to matter unless the file shows otherwise.
    let positions = positions(file)?.unwrap_or(MAX_LENGTH);
    Ok(keys.filter(|keys| (1..positions).contains(keys)))
}

fn positions(file: &Settings) -> Result<Option<usize>> {
    let positions = file.read(POSITIONS, "a count", Value::as_i64)?;
    Ok(positions.filter(|count| *count > 0).map(|count| count.min(MAX_LENGTH as i64) as usize))
}

fn layer(file: &Settings, window: Option<usize>) -> Result<Layer> {
    file.given.iter().try_for_each(require_understood)?;
    let heads = file.required(HEADS)?;
    // A null in the file switches off what the family has by default.
    let is_set = |key| {
        let entry = file.in_file(&[key])?.or(file.get(&[key])?);
        Ok::<_, Error>(entry.is_some_and(|(_, value)| !value.is_null() && *value != 0))
    };
    let value_size = if is_set("v_head_dim")? { file.count(&["v_head_dim"])? } else { None };
    if file.flag("use_mla")?.unwrap_or(is_set("kv_lora_rank")? || is_set("qk_rope_head_dim")?) {
        let (rope, nope) = (file.required(&["qk_rope_head_dim"])?, file.required(&["qk_nope_head_dim"])?);
        let latent = Some((file.required(&["kv_lora_rank"])?, rope));
        let (head_size, value_size) = (nope.saturating_add(rope), value_size.unwrap_or(nope));
        return Ok(Layer { heads, kv_heads: heads, head_size, value_size, window, latent });
    }
    let (kv_heads, head_size) = (kv_heads(file, heads)?, head_size(file, heads)?);
    Ok(Layer {
        heads,
        kv_heads,
        head_size,
        value_size: value_size.unwrap_or(head_size),
        window,
        latent: None,
    })
}

/// A windowed or a global layer, with the keys that some families have for only one of the two.
fn layer_of_kind(file: &Settings, is_local: bool) -> Result<Layer> {
    let (mut own, mut replaced) = (Object::new(), Vec::new());
    if is_local {
        if file.family == "mimo_v2_flash" {
            own.insert(KV_HEADS[0].into(), file.required(KV_HEADS)?.saturating_mul(2).into());
        }
        replaced.extend(LOCAL);
    } else if file.read(&["per_layer_config"], "an object", Value::as_object)?.is_none_or(Object::is_empty) {
        replaced.push(("global_head_dim", HEAD_SIZE[0]));
        if file.flag("attention_k_eq_v")? != Some(false) {
            replaced.push(("num_global_key_value_heads", KV_HEADS[0]));
        }
    }
    for (special, usual) in replaced {
        own.extend(file.count(&[special])?.map(|count| (usual.into(), count.into())));
    }
    layer(&file.with(&own), if is_local { window(file)? } else { None })
}

/// Nemotron NAS describes the attention of each layer, and leaves it out of some.
fn layers_of_blocks(file: &Settings, blocks: &[Value]) -> Result<Vec<Layer>> {
    let mut layers = Vec::new();
    for (index, block) in blocks.iter().enumerate() {
        let own = block["attention"].as_object();
        let own = file.with(own.ok_or_else(|| file.missing(&format!("block_configs[{index}].attention")))?);
        if own.flag("no_op")? != Some(true) && own.flag("replace_with_linear")? != Some(true) {
            layers.push(layer(&own, window(&own)?)?);
        }
    }
    Ok(layers)
}

fn layers(file: &Settings) -> Result<Vec<Layer>> {
    if let Some(blocks) = file.read(&["block_configs"], "a list", Value::as_array)? {
        return layers_of_blocks(file, blocks);
    }
    let overrides = file.read(&["per_layer_config"], "an object", Value::as_object)?;
    let overrides = Vec::from_iter(overrides.into_iter().flatten());
    if !overrides.is_empty() && file.in_file(&["layer_types"])?.is_none_or(|entry| entry.1.is_null()) {
        return Err(Error::invalid("layer_types", "nothing", "a list, as there is a per_layer_config"));
    }
    let Some(types) = file.read(&["layer_types"], "a list", Value::as_array)? else {
        let has_local = window(file)?.is_some();
        return [false]
            .into_iter()
            .chain(has_local.then_some(true))
            .map(|is_local| layer_of_kind(file, is_local))
            .collect();
    };
    let mut layers = Vec::new();
    for (index, kind) in types.iter().enumerate() {
        let is_local = match kind.as_str().unwrap_or_default() {
            "full_attention" | "attention" | "chunked_attention" | "indexed_attention" => false,
            "sliding_attention" => true,
            "linear_attention" | "mamba" | "conv" | "mlp" | "moe" => continue,
            _ => {
                return Err(Error::invalid(
                    format_args!("layer_types[{index}]"),
                    kind,
                    "full or sliding attention, or none",
                ));
            }
        };
        let own =
            overrides.iter().find(|entry| entry.0.parse() == Ok(index)).and_then(|entry| entry.1.as_object());
        let own = file.with(own.unwrap_or(&Object::new()));
        if is_local && own.get(WINDOW)?.or(own.get(&["sliding_window_size"])?).is_none() {
            return Err(file.missing(WINDOW[0]));
        }
        layers.push(layer_of_kind(&own, is_local)?);
    }
    Ok(layers)
}

impl Model {
    /// Reads a `config.json`; of a multimodal one, the language model.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let file = Settings::parse(bytes)?;
        // "vision" leaves the text causal, and PaliGemma, which is built on the first Gemmas, still decodes.
        let is_causal = |value: &Value| {
            (*value == false || *value == "vision" || ["gemma", "gemma2"].contains(&&file.family[..]))
                .then_some(())
        };
        file.read(&["use_bidirectional_attention"], "false, as only causal models are tuned", is_causal)?;
        let mut distinct = Vec::new();
        for layer in layers(&file)? {
            if !distinct.contains(&layer) {
                distinct.push(layer);
            }
        }
        if distinct.is_empty() {
            return Err(Error::invalid("layer_types or block_configs", "no attention", "some layer with it"));
        }
        distinct.sort_by_key(|layer| layer.window.is_some());
        let dtype = file.read(&["dtype"], "a name", Value::as_str)?;
        let dtype = dtype.or(file.read(&["torch_dtype"], "a name", Value::as_str)?);
        let is_f16 = matches!(dtype, Some("float16" | "torch.float16" | "fp16" | "half"));
        Ok(Self {
            dtype: if is_f16 { DType::F16 } else { DType::BF16 },
            positions: positions(&file)?,
            layers: distinct,
        })
    }
}
