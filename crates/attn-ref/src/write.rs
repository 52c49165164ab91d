//! Writes of new tokens. A norm and RoPE are exact, and each step after them is one rounded operation in f32.

use crate::batch::{first_position, key_position, keys, tokens};
use crate::cache::{encode_part, row_bytes};
use crate::number::{byte_offset, element, last_axis, scale_of};
use attn_spec::{
    Append, CacheLayout, DType, MlaWrite, Norm, Pairing, Result, Rope, Scale, TOKEN_SCALES, Tensor, Write,
};

type Host<'a> = Tensor<&'a [u8]>;

#[derive(Clone, Copy, Default)]
struct Token {
    request: usize,
    slot: Option<(usize, usize)>,
    position: usize,
}

fn new_tokens(write: &Write<&[u8]>) -> Vec<Token> {
    let (mut all, page_size) = (vec![Token::default(); write.k.shape[0]], write.cache.k.shape[1]);
    for (batch, request) in
        write.slots.batch().into_iter().flat_map(|batch| (0..batch.requests).map(move |n| (batch, n)))
    {
        let keys = keys(batch, request, [write.cache.k.shape[0], page_size]);
        for (token, position) in tokens(batch, request).zip(first_position(batch, request, keys.len())..) {
            let slot = (0..keys.len())
                .find(|j| key_position(batch, request, *j as i64) == position)
                .map(|j| keys[j]);
            all[token] = Token { request, slot, position: position as usize };
        }
    }
    for (n, token) in all.iter_mut().enumerate() {
        if let Some(slot) =
            write.slots.list().and_then(|slots| usize::try_from(element(slots, &[n]) as i64).ok())
        {
            token.slot = Some((slot / page_size, slot % page_size));
        }
        if let Some(positions) = write.rope.as_ref().and_then(|rope| rope.positions.as_ref()) {
            token.position = element(positions, &[n]) as usize;
        }
    }
    all
}

fn normed(tokens: &Host, at: [usize; 2], norm: &Option<Norm<&[u8]>>) -> Vec<f64> {
    let row = Vec::from_iter(last_axis(tokens, &at));
    let Some(Norm { weight, epsilon, .. }) = norm else { return row };
    let root = (row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64 + f64::from(*epsilon)).sqrt();
    (0..row.len())
        .map(|i| row[i] / root * weight.as_ref().map_or(1.0, |weight| element(weight, &[i])))
        .collect()
}

fn turned(mut row: Vec<f64>, rope: &Option<Rope<&[u8]>>, position: usize, at_end: bool) -> Vec<f64> {
    let Some(Rope { table, pairing, .. }) = rope else { return row };
    let half = table.shape[1] / 2;
    let first = if at_end { row.len() - 2 * half } else { 0 };
    for i in 0..half {
        let [a, b] =
            if *pairing == Pairing::Halves { [i, i + half] } else { [2 * i, 2 * i + 1] }.map(|at| first + at);
        let [cos, sin] = [i, i + half].map(|column| element(table, &[position, column]));
        (row[a], row[b]) = (row[a] * cos - row[b] * sin, row[b] * cos + row[a] * sin);
    }
    row
}

/// Any scale serves a head of zeros.
fn divided(row: &[f64], scale: &Scale<&[u8]>, request: usize, kv_head: usize) -> Vec<f32> {
    let scale = scale_of(scale, request, kv_head);
    row.iter().map(|x| if scale.is_normal() { *x as f32 * (1.0 / scale) } else { *x as f32 }).collect()
}

/// Copies of the outputs' buffers, of which several may be one.
struct After<'a>(Vec<(&'a [u8], Vec<u8>)>);

impl After<'_> {
    fn set(
        &mut self,
        tensor: &Host,
        places: impl IntoIterator<Item = usize>,
        bytes: impl IntoIterator<Item = u8>,
    ) {
        for (at, byte) in places.into_iter().zip(bytes) {
            let copies = self.0.iter_mut().filter(|copy| std::ptr::eq(copy.0, tensor.buffer));
            copies.for_each(|copy| copy.1[at] = byte);
        }
    }

    /// Writes `parts`, one after the other, as a row of `cache`.
    fn store(&mut self, cache: &Host, layout: CacheLayout, at: [usize; 3], parts: &[Vec<f32>]) {
        let places = row_bytes(cache, layout, &Vec::from_iter(parts.iter().map(Vec::len)), at);
        self.set(cache, places, parts.iter().flat_map(|part| encode_part(cache.dtype, part)));
    }

    /// Fits a row's `parts` to `cache`, if it has `scales`.
    fn fit(
        &mut self,
        parts: &mut [Vec<f32>],
        cache: &Host,
        scales: &Option<Host>,
        at: [usize; 3],
        write: &Write<&[u8]>,
    ) {
        let Some(scales) = scales else { return };
        let scale = fit(Vec::from_iter(parts.iter_mut().flatten()), cache.dtype, write);
        self.set(scales, byte_offset(scales, &at).., scale.to_le_bytes());
    }

    /// Writes a latent and a rope part as a row of the grouped layout.
    fn store_grouped(&mut self, at: [usize; 3], parts: &mut [Vec<f32>], write: &Write<&[u8]>) {
        let scales = Vec::from_iter(
            parts[0].chunks_mut(128).map(|group| fit(Vec::from_iter(group), DType::E4M3, write)),
        );
        let bytes = [(DType::E4M3, &parts[0]), (DType::F32, &scales), (DType::BF16, &parts[1])]
            .map(|part| encode_part(part.0, part.1));
        self.set(&write.cache.k, byte_offset(&write.cache.k, &at).., bytes.concat());
    }
}

/// Divides `values` by the scale that makes their largest the largest number of `dtype`, and gives that scale.
fn fit(values: Vec<&mut f32>, dtype: DType, write: &Write<&[u8]>) -> f32 {
    let largest = values.iter().fold(0f32, |largest, x| largest.max(x.abs()));
    let mut scale = (largest / dtype.largest()).clamp(TOKEN_SCALES[0], TOKEN_SCALES[1]);
    if write.power_of_two_scales {
        scale = f64::from(scale).log2().ceil().exp2() as f32;
    }
    values.into_iter().for_each(|x| *x *= 1.0 / scale);
    scale
}

/// The buffers as the write would leave them: of each tensor of the cache, in the order of its fields, and of the queries.
pub fn write(write: &Write<&[u8]>) -> Result<Vec<Vec<u8>>> {
    write.check_on_host()?;
    let Write { k, v, cache, rope, .. } = write;
    let mut after =
        After(write.outputs().iter().map(|(_, output)| (output.buffer, output.buffer.to_vec())).collect());
    let all = if k.is_empty() { Vec::new() } else { new_tokens(write) };
    for (token, Token { request, slot, position }) in all.into_iter().enumerate() {
        for (head, [q, out]) in
            write.q.iter().flat_map(|both| (0..both[0].shape[1]).map(move |head| (head, both)))
        {
            let row = turned(normed(q, [token, head], &write.q_norm), rope, position, write.has_rope_part());
            let row = divided(&row, &write.q_scale, request, head / (q.shape[1] / k.shape[1]));
            after.store(&out.clone().with_axis(0), CacheLayout::Plain, [0, token, head], &[row]);
        }
        let Some((page, slot)) = slot else { continue };
        for head in 0..k.shape[1] {
            let (key, second) = (normed(k, [token, head], &write.k_norm), normed(v, [token, head], &None));
            let at = [page, slot, head];
            let mut parts = match &cache.v {
                Some(v_cache) => {
                    let mut value = [divided(&second, &write.v_scale, request, head)];
                    after.fit(&mut value, v_cache, &cache.v_token_scales, at, write);
                    after.store(v_cache, CacheLayout::Plain, at, &value);
                    vec![turned(key, rope, position, false)]
                }
                None if write.has_rope_part() => vec![key, turned(second, rope, position, true)],
                None => vec![turned(key, rope, position, false), second],
            }
            .iter()
            .map(|part| divided(part, &write.k_scale, request, head))
            .collect::<Vec<_>>();
            if cache.layout == CacheLayout::Grouped {
                after.store_grouped(at, &mut parts, write);
                continue;
            }
            after.fit(&mut parts, &cache.k, &cache.k_token_scales, at, write);
            if let Some(k_rope) = &cache.k_rope {
                after.store(k_rope, CacheLayout::Plain, at, &parts.split_off(1));
            }
            after.store(&cache.k, cache.layout, at, &parts);
        }
    }
    Ok(after.0.into_iter().map(|copy| copy.1).collect())
}

/// The cache's buffer as the write would leave it.
pub fn write_mla_cache(mla: &MlaWrite<&[u8]>) -> Result<Vec<u8>> {
    Ok(write(&mla.clone().into())?.swap_remove(0))
}

/// The buffers of the keys' and the values' caches as the write would leave them. They may be one buffer.
pub fn append(append: &Append<&[u8]>) -> Result<[Vec<u8>; 2]> {
    let mut after = write(&append.clone().into())?;
    Ok([0, 1].map(|cache| std::mem::take(&mut after[cache])))
}
