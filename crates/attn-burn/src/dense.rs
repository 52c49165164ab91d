//! Burn's dense attention.

use crate::bridge::{Bridge, dtype_of};
use crate::call::{Bound, Call, any_size};
use crate::lock::lock;
use crate::view::{rows, truths, view};
use attn_launch::{Attention, Batch, Config, DType, Error, Gpu, Mistake, Operands, Result};
use burn::prelude::*;
use burn::tensor::ops::AttentionModuleOptions;
use burn_cubecl::cubecl::client::Client;
use hidden::Hidden;
use std::collections::BTreeSet;
use std::sync::Mutex;

mod hidden {
    use attn_launch::score::prelude::*;

    /// Reads Burn's mask as it is: true hides a key.
    pub struct Hidden;

    #[cube]
    impl Score for Hidden {
        const EXTRAS: usize = 1;

        fn score(score: f32, _pair: &Pair, _extras: &Sequence<View>) -> f32 {
            score
        }

        fn is_visible(pair: &Pair, extras: &Sequence<View>) -> bool {
            extras.index(0usize).get_int(pair.request, pair.head, pair.query, pair.key) == 0
        }
    }
}

/// A drop-in for [`burn::tensor::module::attention`], to which it passes what these kernels do not serve:
/// other back ends, autodiff, and heads past the limit. It logs each reason once, as a warning.
///
/// # Panics
///
/// If the device fails, or reports a fault of an earlier call. [`try_attention`] returns those errors.
pub fn attention(
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
    mask: Option<Tensor<4, Bool>>,
    attn_bias: Option<Tensor<4>>,
    options: AttentionModuleOptions,
) -> Tensor<4> {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let error = match try_attention(
        query.clone(),
        key.clone(),
        value.clone(),
        mask.clone(),
        attn_bias.clone(),
        options,
    ) {
        Ok(out) => return out,
        Err(error) => error,
    };
    // Lengths change from call to call, and are no new reason.
    let reason = match &error {
        Error::Invalid { argument, .. } => argument.clone(),
        Error::Unsupported(reason) => reason.to_string().replace(char::is_numeric, ""),
        _ => panic!("attn: {error}"),
    };
    if lock(&LOGGED).insert(reason) {
        log::warn!("attn passes this call to Burn's slower attention: {error}");
    }
    burn::tensor::module::attention(query, key, value, mask, attn_bias, options)
}

/// Attention over `[batch, heads, tokens, size]` tensors, or the reason why these kernels cannot do it.
///
/// The arguments mean what they do in Burn: true in `mask` hides a key. Keys and values may have fewer heads than
/// the queries. It computes in the type of `query`.
pub fn try_attention(
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
    mask: Option<Tensor<4, Bool>>,
    attn_bias: Option<Tensor<4>>,
    options: AttentionModuleOptions,
) -> Result<Tensor<4>> {
    try_attention_in(dtype_of("query", query.dtype())?, query, key, value, mask, attn_bias, options)
}

/// [`try_attention`] on inputs that are first rounded to `dtype`, such as bf16 to give f32 tensors its
/// speed. The result has the type of `query`.
pub fn try_attention_in(
    dtype: DType,
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
    mask: Option<Tensor<4, Bool>>,
    attn_bias: Option<Tensor<4>>,
    options: AttentionModuleOptions,
) -> Result<Tensor<4>> {
    let bridge = Bridge::of(&query.device())?;
    let ([requests, heads, len, size], [_, kv_heads, kv_len, _]) = (query.dims(), key.dims());
    let (out_type, value_size) = (query.dtype(), value.dims()[3]);
    let mut config = Config::new(dtype, heads, kv_heads, size).with_value_size(value_size);
    config.scale = options.scale.map_or(config.scale, |scale| scale as f32);
    (config.causal, config.soft_cap) = (options.is_causal, options.softcap.map(|cap| cap as f32));
    let mut attention = Attention::new(&bridge.gpu, config)?;

    let cast = |name, tensor| bridge.cast(name, tensor, dtype).map(rows);
    let (q, k, v) = (cast("query", query)?, cast("key", key)?, cast("value", value)?);
    let mut call = Call::new(bridge, "dense");
    let mut operands = Operands::new(q, k, v, call.output(&[requests, heads, len, value_size], out_type)?);
    operands.bias = attn_bias.map(view);
    if let Some(mask) = mask {
        let (given, whole) = (mask.dims(), [requests, heads, len, kv_len]);
        let fits = given.iter().zip(whole).all(|(given, whole)| [1, whole].contains(given));
        Mistake::Shape.unless(
            fits,
            "mask",
            format_args!("shape {given:?}"),
            format_args!("{whole:?}, or 1 on any axis"),
        )?;
        operands.extras.push(truths(mask));
        attention = attention.with_score::<Hidden>();
    }

    let (batch, operands) =
        (Batch::dense(requests, len, kv_len), call.place(|place| operands.map_tensors(place))?);
    let workspace_bytes = attention.workspace_bytes(&batch)?;
    attention.check(&batch, &tokens_first(operands.map(|_| ())), any_size)?;
    let launch = move |gpu: &Gpu<Client>, bound: &Bound| {
        let (batch, mut workspace) = (Batch::dense(requests, len, kv_len), gpu.allocate(workspace_bytes)?);
        let operands = tokens_first(operands.map_tensors(|tensor| bound.view(tensor)));
        attention.run(&attention.plan(&batch, &mut workspace)?, &operands)
    };
    Ok(bridge.watched(|| call.submit(launch))?.tensor())
}

fn tokens_first<B>(mut operands: Operands<B>) -> Operands<B> {
    for tensor in [&mut operands.q, &mut operands.k, &mut operands.out].into_iter().chain(&mut operands.v) {
        tensor.shape.swap(1, 2);
        tensor.strides.swap(1, 2);
    }
    operands
}
