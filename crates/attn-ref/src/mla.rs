use crate::number::{byte_offset, element, encode, last_axis, nearest};
use attn_spec::{CacheFormat, CacheLayout, DType, MlaWrite, Result};

const E2M1: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// One token's bytes in a section of a slab.
enum Section {
    Data(Vec<u8>),
    Scales(Vec<u8>),
}

fn encode_all(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * dtype.bytes()];
    for (element, value) in bytes.chunks_mut(dtype.bytes()).zip(values) {
        encode(dtype, f64::from(*value), element);
    }
    bytes
}

fn encode_nvfp4(values: &[f32]) -> Vec<Section> {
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
    vec![Section::Data(data), Section::Scales(encode_all(DType::E4M3, &scales))]
}

/// The cache's buffer as the write would leave it.
pub fn write_mla_cache(write: &MlaWrite<&[u8]>) -> Result<Vec<u8>> {
    write.check_on_host()?;
    let mut cache = write.cache.buffer.to_vec();
    let block_size = write.block_size();
    for token in 0..write.slots.len() {
        let Ok(slot) = usize::try_from(element(&write.slots, &[token]) as i64) else { continue };
        let p = slot % block_size;
        for head in 0..write.latent.shape[1] {
            let sections = [&write.latent, &write.rope].into_iter().flat_map(|part| {
                let values: Vec<_> =
                    last_axis(part, &[token, head]).map(|x| x as f32 * (1.0 / write.scale)).collect();
                match write.format {
                    CacheFormat::Nvfp4 => encode_nvfp4(&values),
                    format => vec![Section::Data(encode_all(format.dtype(), &values))],
                }
            });
            let mut base = byte_offset(&write.cache, &[slot / block_size, head]);
            for section in sections {
                let (Section::Data(bytes) | Section::Scales(bytes)) = &section;
                let (n, w) = (bytes.len(), bytes.len().min(16));
                for (i, byte) in bytes.iter().enumerate() {
                    let at = match section {
                        _ if write.layout == CacheLayout::Plain => i,
                        Section::Data(_) => p / 16 * 16 * n + i / 16 * 256 + p % 16 * 16 + i % 16,
                        Section::Scales(_) => {
                            p / 128 * 128 * n + i / w * 128 * w + p % 32 * 4 * w + p % 128 / 32 * w + i % w
                        }
                    };
                    cache[base + at] = *byte;
                }
                base += block_size * n;
            }
        }
    }
    Ok(cache)
}
