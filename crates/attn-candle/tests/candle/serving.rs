//! Plans, caches, masks and errors.

use crate::support::{Result, distance, expected, numbers, on_host};
use attn_candle::{
    Attention, Batch, Config, DType, Error, Mistake, Operands, Ops, PageOrder, Queries, Write, mask_hiding,
    mask_showing, view, view_as,
};
use candle_core::{DType as Candle, Device, Tensor};

on_each_device!(one_plan_serves_the_layers_that_plan_alike, masks_say_what_they_mean_needs_candle_kernels);

fn one_plan_serves_the_layers_that_plan_alike(device: &Device) -> Result {
    let (ops, config) = (Ops::new(device)?, Config::new(DType::BF16, 2, 1, 64).with_page_size(4));
    let config = config.with_cache_type(DType::E4M3);
    let rows = |shape| Result::Ok(numbers(shape, &Device::Cpu)?.to_dtype(Candle::BF16)?.to_device(device)?);
    let (q, tokens) = (rows(&[6, 2, 64])?, rows(&[2, 6, 1, 64])?);
    let (k, v) = (tokens.get(0)?, tokens.get(1)?);
    let (table, lens) = (Tensor::new(&[[2u32, 0]], device)?, Tensor::new(&[6u32], device)?);
    let batch = Batch::paged(Queries::Uniform { len: 6 }, view(&table)?, view(&lens)?);
    let cache = ops.allocate_cache(&config, 3, PageOrder::HeadMajor)?;
    ops.write(&Write::new(view(&k)?, view(&v)?, batch.clone(), cache.clone()))?;

    let (attention, out) = (Attention::new(&ops, config.clone())?, q.zeros_like()?);
    let (q_view, out_view) = (view(&q)?, view(&out)?);
    let operands = cache.operands(q_view.borrowed(), out_view.borrowed());
    let plan = attention.plan(&batch)?;
    for factor in [1.0, 0.5] {
        Attention::new(&ops, config.clone().with_scale(factor / 8.0))?.run(&plan, &operands)?;
        assert!(distance(&out, &expected(&(on_host(&q)? * f64::from(factor))?, &k, &v)?)? < 1e-2);
    }
    for (ops, config) in [(Ops::new(device)?, config.clone()), (ops, config.with_causal(true))] {
        let refusal = Attention::new(&ops, config)?.run(&plan, &operands);
        assert!(matches!(refusal, Err(Error::Invalid { mistake: Mistake::Foreign, .. })));
    }
    Ok(())
}

/// Each query sees one key, and so gives its value.
fn masks_say_what_they_mean_needs_candle_kernels(device: &Device) -> Result {
    let (ops, config) = (Ops::new(device)?, Config::new(DType::F32, 3, 3, 8));
    let (x, own) = (numbers(&[1, 2, 3, 8], device)?, Tensor::new(&[[1u8, 0], [0, 7]], device)?);
    let [own, others] = [own.clone(), own.eq(0u8)?].map(|mask| mask.broadcast_as((1, 3, 2, 2)));
    for mask in [mask_showing(&own?)?, mask_hiding(&others?)?] {
        assert_eq!(mask.strides[1], 0, "a broadcast mask is not spread out");
        let out = x.zeros_like()?;
        let operands = Operands::new(view(&x)?, view(&x)?, view(&x)?, view(&out)?).with_mask(mask);
        ops.attend(&config, &Batch::dense(1, 2, 2), &operands)?;
        assert_eq!(distance(&out, &x)?, 0.0);
    }
    Ok(())
}

#[test]
fn bytes_are_never_taken_for_a_mask() -> Result {
    let bytes = Tensor::zeros((1, 1, 2, 2), Candle::U8, &Device::Cpu)?;
    for refusal in [view(&bytes), view_as(&bytes, DType::Bool)] {
        assert!(refusal.unwrap_err().to_string().contains("`mask_hiding`"));
    }
    assert_eq!(
        mask_hiding(&bytes.to_dtype(Candle::F32)?).unwrap_err().to_string(),
        "mask: got f32, expected u8"
    );
    Ok(())
}

#[test]
fn errors_convert_both_ways() {
    let ours = || Config::new(DType::F32, 3, 2, 8).check();
    let as_theirs = || -> candle_core::Result<()> { Ok(ours()?) };
    assert!(as_theirs().unwrap_err().to_string().starts_with(&ours().unwrap_err().to_string()));
    let as_ours = || -> attn_candle::Result<()> { Err(candle_core::Error::Msg("theirs".into()))? };
    assert_eq!(as_ours(), Err(Error::Framework("theirs".into())));
}

#[test]
fn a_cache_too_large_for_the_host_is_an_error() -> Result {
    let config = Config::new(DType::F32, 4096, 4096, 512).with_page_size(1024);
    let refusal = Ops::new(&Device::Cpu)?.allocate_cache(&config, 1 << 20, PageOrder::TokenMajor);
    assert!(matches!(refusal, Err(Error::OutOfMemory(_))), "{refusal:?}");
    Ok(())
}
