use crate::number::{byte_offset, decode, element, encode, last_axis, nearest};
use attn_spec::{CacheLayout, Config, DType, PageCopy, Result, Tensor};

type Host<'a> = Tensor<&'a [u8]>;

const E2M1: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// Where each byte of a token's row lies in a cache's buffer: for each part in turn, its data and in NVFP4
/// its scales.
pub(crate) fn row_bytes(
    cache: &Host,
    layout: CacheLayout,
    part_sizes: &[usize],
    [page, p, head]: [usize; 3],
) -> Vec<usize> {
    let width = cache.dtype.bytes();
    if layout != CacheLayout::Shuffled {
        let element = |column| byte_offset(cache, &[page, p, head, column]);
        return (0..cache.shape[3] * width).map(|i| element(i / width) + i % width).collect();
    }
    let (mut base, mut places) = (byte_offset(cache, &[page, 0, head]), Vec::new());
    for size in part_sizes {
        let n = if cache.dtype == DType::Nvfp4 { size / 2 } else { size * width };
        places.extend((0..n).map(|i| base + p / 16 * 16 * n + i / 16 * 256 + p % 16 * 16 + i % 16));
        base += cache.shape[1] * n;
        if cache.dtype == DType::Nvfp4 {
            let (n, w) = (size / 16, (size / 16).min(16));
            let token = base + p / 128 * 128 * n + p % 32 * 4 * w + p % 128 / 32 * w;
            places.extend((0..n).map(|g| token + g / w * 128 * w + g % w));
            base += cache.shape[1] * n;
        }
    }
    places
}

pub(crate) fn encode_part(dtype: DType, values: &[f32]) -> Vec<u8> {
    if dtype != DType::Nvfp4 {
        let mut bytes = vec![0; values.len() * dtype.bytes()];
        for (element, value) in bytes.chunks_mut(dtype.bytes()).zip(values) {
            encode(dtype, f64::from(*value), element);
        }
        return bytes;
    }
    let (mut data, mut scales) = (Vec::new(), Vec::new());
    for group in values.chunks(16) {
        let scale = group.iter().fold(0f32, |peak, x| peak.max(x.abs())) / 6.0;
        let code = |x: f32| match x * (1.0 / scale) {
            y if y.is_nan() => 4,
            y => nearest(&E2M1, y.abs().into()) + 8 * u8::from(y.is_sign_negative()),
        };
        data.extend(group.chunks(2).map(|pair| code(pair[0]) + 16 * code(pair[1])));
        scales.push(scale);
    }
    [data, encode_part(DType::E4M3, &scales)].concat()
}

fn decode_part(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    if dtype != DType::Nvfp4 {
        return bytes.chunks(dtype.bytes()).map(|element| decode(dtype, element)).collect();
    }
    let (data, scales) = bytes.split_at(bytes.len() / 9 * 8);
    let value = |i: usize| {
        let code = usize::from(data[i / 2] >> (i % 2 * 4)) % 16;
        E2M1[code % 8] * [1.0, -1.0][code / 8] * decode(DType::E4M3, &scales[i / 16..])
    };
    (0..2 * data.len()).map(value).collect()
}

/// The values of the row at (page, slot in the page, head), before the cache's scale.
pub(crate) fn read_row(cache: &Host, config: &Config, at: [usize; 3]) -> Vec<f64> {
    if config.cache_layout == CacheLayout::Plain {
        return last_axis(cache, &at).collect();
    }
    let sizes = [config.value_size, config.head_size - config.value_size];
    let bytes: Vec<_> =
        row_bytes(cache, config.cache_layout, &sizes, at).iter().map(|at| cache.buffer[*at]).collect();
    if config.cache_layout == CacheLayout::Grouped {
        let (codes, scales) =
            (decode_part(DType::E4M3, &bytes[..512]), decode_part(DType::F32, &bytes[512..528]));
        let products =
            Vec::from_iter(codes.iter().enumerate().map(|(i, code)| (code * scales[i / 128]) as f32));
        return decode_part(DType::BF16, &[&encode_part(DType::BF16, &products), &bytes[528..]].concat());
    }
    let (latent, rope) = bytes.split_at(cache.dtype.row_len(sizes[0]) * cache.dtype.bytes());
    [decode_part(cache.dtype, latent), decode_part(cache.dtype, rope)].concat()
}

/// The target's buffer as the copy would leave it.
pub fn copy_pages(copy: &PageCopy<&[u8]>) -> Result<Vec<u8>> {
    copy.check_on_host()?;
    let PageCopy { source, target, .. } = copy;
    let mut after = target.buffer.to_vec();
    for i in (0..copy.from.len()).filter(|_| !target.is_empty()) {
        let [from, to] = [&copy.from, &copy.to].map(|pages| usize::try_from(element(pages, &[i]) as i64));
        let (Ok(from), Ok(to)) = (from, to) else { continue };
        for (slot, head) in
            (0..source.shape[1]).flat_map(|slot| (0..source.shape[2]).map(move |head| (slot, head)))
        {
            let places =
                |cache, page| row_bytes(cache, CacheLayout::Plain, &[], [page, slot, head]).into_iter();
            places(source, from)
                .zip(places(target, to))
                .for_each(|(from, to)| after[to] = source.buffer[from]);
        }
    }
    Ok(after)
}
