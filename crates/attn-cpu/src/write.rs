//! The calls that write new tokens.

use crate::format::Format;
use crate::number::{decode, encode, float_at, scale_at};
use crate::slice::{Host, byte_at, require_rows};
use crate::{Cpu, Slice};
use attn_spec::host::Destination;
use attn_spec::{
    Append, CacheLayout, DType, MlaWrite, Norm, Pairing, Part, Result, Rope, TOKEN_SCALES, Tensor, Write,
};

/// The buffers that a write fills, by their tensors' names. One that is not among them is that of the keys, or of their scales.
struct Outputs<'a>(Vec<(&'static str, &'a mut [u8])>);

impl<'a> Outputs<'a> {
    fn take(Write { cache, q, .. }: &mut Write<Slice<'a>>) -> Result<Self> {
        let is_apart = |second: &&mut Tensor<Slice>| !matches!(second.buffer, Slice::Same);
        let all = [
            (if cache.v.is_some() { "k_cache" } else { "cache" }, Some(&mut cache.k)),
            ("v_cache", cache.v.as_mut().filter(is_apart)),
            ("k_rope", cache.k_rope.as_mut().filter(is_apart)),
            ("k_token_scales", cache.k_token_scales.as_mut().filter(is_apart)),
            ("v_token_scales", cache.v_token_scales.as_mut().filter(is_apart)),
            ("q's output", q.as_mut().map(|[_, out]| out)),
        ];
        let given = all.into_iter().filter_map(|(name, tensor)| Some((name, tensor?)));
        given.map(|(name, tensor)| Ok((name, tensor.buffer.take_mut(name)?))).collect::<Result<_>>().map(Self)
    }

    fn of(&mut self, name: &str) -> &mut [u8] {
        let find = |name| self.0.iter().position(|output| output.0 == name);
        let at = find(name).or(find("k_token_scales").filter(|_| name == "v_token_scales")).unwrap_or(0);
        self.0[at].1
    }
}

fn normalise(row: &mut [f32], Norm { weight, epsilon, .. }: &Norm<&[u8]>) {
    let mean = row.iter().map(|x| f64::from(*x).powi(2)).sum::<f64>() / row.len() as f64;
    let inverse = (mean + f64::from(*epsilon)).sqrt().recip() as f32;
    for (i, x) in row.iter_mut().enumerate() {
        *x = *x * inverse * weight.as_ref().map_or(1.0, |weight| float_at(weight, &[i]));
    }
}

fn turn(row: &mut [f32], Rope { table, pairing, .. }: &Rope<&[u8]>, position: usize) {
    let half = table.shape[1] / 2;
    for i in 0..half {
        let (a, b) = if *pairing == Pairing::Halves { (i, i + half) } else { (2 * i, 2 * i + 1) };
        let [cos, sin] = [i, i + half].map(|column| float_at(table, &[position, column]));
        (row[a], row[b]) = (row[a] * cos - row[b] * sin, row[b] * cos + row[a] * sin);
    }
}

/// One head of one token, up to the scale that it may have of its own.
fn read_row(
    row: &mut Vec<f32>,
    part: &Part<&[u8]>,
    [token, head]: [usize; 2],
    to: Destination,
    write: &Write<&[u8]>,
) {
    row.clear();
    for segment in &part.segments {
        let (tokens, first) = (segment.tokens.1, row.len());
        row.resize(first + tokens.shape[2], 0.0);
        decode(tokens.dtype, &tokens.buffer[byte_at(tokens, &[token, head])..], &mut row[first..]);
        part.norm.filter(|_| first == 0).into_iter().for_each(|norm| normalise(row, norm));
        if let Some((rope, from)) = write.rope.as_ref().zip(segment.turned_from) {
            turn(&mut row[first + from..], rope, to.position);
        }
    }
    // Any other scale has only zeros to divide, as was checked.
    let kv_head = head / (part.segments[0].tokens.1.shape[1] / write.k.shape[1]);
    let factor = Some(scale_at(part.scale.1, to.request, kv_head))
        .filter(|scale| scale.is_normal())
        .map_or(1.0, f32::recip);
    row.iter_mut().for_each(|x| *x *= factor);
}

/// Divides `values` by the scale that makes their largest the largest number of `dtype`, and gives that scale.
fn fit(values: &mut [f32], dtype: DType, in_powers_of_two: bool) -> f32 {
    let largest = values.iter().fold(0f32, |largest, x| largest.max(x.abs()));
    let exact = (largest / dtype.largest()).clamp(TOKEN_SCALES[0], TOKEN_SCALES[1]);
    let scale =
        if in_powers_of_two { f32::from_bits(exact.to_bits().next_multiple_of(1 << 23)) } else { exact };
    values.iter_mut().for_each(|x| *x *= scale.recip());
    scale
}

fn write_part(part: &Part<&[u8]>, destinations: &[Destination], write: &Write<&[u8]>, outputs: &mut Outputs) {
    let (tokens, target): (&Host, &Host) = (part.segments[0].tokens.1, part.segments[0].target.1);
    let shuffled = (part.is_cached && write.cache.layout == CacheLayout::Shuffled)
        .then(|| Format::new(target, CacheLayout::Shuffled, tokens.shape[2]));
    let mut row = Vec::new();
    for (token, to) in destinations.iter().enumerate() {
        let Some((page, slot)) = (if part.is_cached { to.slot } else { Some((0, token)) }) else { continue };
        for head in 0..tokens.shape[1] {
            read_row(&mut row, part, [token, head], *to, write);
            if let Some((name, scales)) = part.token_scales {
                let groups = scales.shape.get(3);
                let size = groups.map_or(row.len(), |groups| tokens.shape[2] / groups);
                for (group, values) in row.chunks_mut(size).take(*groups.unwrap_or(&1)).enumerate() {
                    let scale = fit(values, target.dtype, write.power_of_two_scales);
                    encode(
                        DType::F32,
                        &[scale],
                        &mut outputs.of(name)[byte_at(scales, &[page, slot, head, group])..],
                    );
                }
            }
            if let Some(format) = shuffled {
                format.write(outputs.of(part.segments[0].target.0), format.row(page, slot, head), &row);
                continue;
            }
            let mut rest = &row[..];
            for segment in &part.segments {
                let ((name, target), at) = (segment.target, [page, slot, head, segment.first_column]);
                let own;
                (own, rest) = rest.split_at(segment.tokens.1.shape[2]);
                encode(
                    target.dtype,
                    own,
                    &mut outputs.of(name)[byte_at(target, &at[4 - target.shape.len()..])..],
                );
            }
        }
    }
}

impl Cpu {
    /// Writes new tokens, with any norm, RoPE and queries.
    pub fn write(&self, mut write: Write<Slice>) -> Result<()> {
        let mut checked = write.map(Slice::bytes);
        let (own, cache) = (&mut checked.cache, &write.cache);
        let key_scales = cache.k_token_scales.as_ref().filter(|scales| !matches!(scales.buffer, Slice::Same));
        for (own, given, first) in [
            (&mut own.v, &cache.v, Some(&cache.k)),
            (&mut own.k_rope, &cache.k_rope, Some(&cache.k)),
            (&mut own.k_token_scales, &cache.k_token_scales, Some(&cache.k)),
            (&mut own.v_token_scales, &cache.v_token_scales, key_scales.or(Some(&cache.k))),
        ] {
            if let (Some(own), Some(given), Some(first)) = (own, given, first) {
                own.buffer = given.buffer.bytes_or(&first.buffer);
            }
        }
        let destinations = checked.destinations()?;
        for segment in checked.parts().iter().flat_map(|part| &part.segments) {
            [segment.tokens, segment.target]
                .into_iter()
                .try_for_each(|(name, tensor)| require_rows(name, tensor))?;
        }
        let mut outputs = Outputs::take(&mut write)?;
        let write = write.map(Slice::bytes).ungrouped();
        write.parts().iter().for_each(|part| write_part(part, &destinations, &write, &mut outputs));
        Ok(())
    }

    /// Writes new keys and values.
    pub fn append(&self, write: Append<Slice>) -> Result<()> {
        self.write(write.into())
    }

    /// Writes new tokens into an MLA cache.
    pub fn write_mla_cache(&self, write: MlaWrite<Slice>) -> Result<()> {
        self.write(write.into())
    }
}
