//! Random cache writes, page copies and merges.

use super::{Generator, POISON, case, indices};
use attn_cases::{Case, Operation, UNWRITTEN};
use attn_launch::{Append, CacheLayout, DType, LseBase, Merge, MlaWrite, PageCopy, Partial, Tensor};

const PLAIN_TYPES: [DType; 4] = [DType::BF16, DType::F16, DType::E4M3, DType::E5M2];

/// Each seed's type, layout and page size, in turn.
fn format(seed: u64) -> (DType, CacheLayout, usize) {
    use {CacheLayout::*, DType::*};
    let formats = [
        (BF16, Plain, 1),
        (E4M3, Plain, 5),
        (Nvfp4, Shuffled, 128),
        (BF16, Shuffled, 16),
        (E4M3, Shuffled, 48),
        (E5M2, Plain, 16),
        (Nvfp4, Shuffled, 384),
        (F16, Shuffled, 32),
    ];
    formats[seed as usize % formats.len()]
}

impl Generator {
    /// Rows of every magnitude, from zeros and subnormals to what overflows fp8.
    fn new_tokens(&mut self, dtype: DType, shape: [usize; 3]) -> Tensor<usize> {
        let part = self.tensor(dtype, &shape, 2, 8, POISON);
        for at in indices(&shape[..2]) {
            let limit = self.pick(&[0.0, 1e-39, 1e-6, 0.01, 1.0, 1.0, 30.0, 3000.0]);
            self.fill(&part, &at, limit);
        }
        part
    }

    pub fn used_cache(&mut self, dtype: DType, layout: CacheLayout, shape: [usize; 4]) -> Tensor<usize> {
        let cache = self.cache(dtype, layout, shape, 0);
        self.rng.fill(&mut self.buffers.0[cache.buffer]);
        cache
    }

    /// `values`, with some replaced by negative numbers.
    pub fn list_with_gaps(&mut self, values: &[usize]) -> Tensor<usize> {
        let list = self.list(values);
        (3..values.len()).step_by(7).for_each(|i| self.set(&list, &[i], -(i as f64)));
        list
    }

    /// (tokens, heads, their type, pages, slots).
    fn write_shape(&mut self, page_size: usize) -> (usize, usize, DType, usize, Tensor<usize>) {
        let (tokens, heads) = (self.rng.usize(1..70), self.rng.usize(1..=3));
        let pages = tokens.div_ceil(page_size) + 1;
        let order = self.shuffled(pages * page_size);
        let dtype = self.pick(&if self.in_f32 { [DType::F32; 2] } else { [DType::BF16, DType::F16] });
        (tokens, heads, dtype, pages, self.list_with_gaps(&order[..tokens]))
    }

    fn write_scale(&mut self, heads: usize) -> attn_launch::Scale<usize> {
        let (typical, on_device) = (self.pick(&[1.0, 0.043, 1.7]), self.rng.bool());
        self.scale(typical, None, heads, on_device)
    }

    fn mla_write(&mut self, (cache_type, layout, page_size): (DType, CacheLayout, usize)) -> Operation {
        let (tokens, heads, dtype, pages, slots) = self.write_shape(page_size);
        let sizes = [(); 2].map(|()| 32 << self.rng.usize(..6));
        let [latent, rope] = sizes.map(|size| self.new_tokens(dtype, [tokens, heads, size]));
        let cache = self.used_cache(cache_type, layout, [pages, page_size, heads, sizes[0] + sizes[1]]);
        Operation::WriteMla(
            MlaWrite::new(latent, rope, slots, cache)
                .with_cache_layout(layout)
                .with_scale(self.write_scale(heads)),
        )
    }

    fn append(&mut self, cache_type: DType) -> Operation {
        let page_size = self.pick(&[1, 3, 16, 64]);
        let (tokens, heads, dtype, pages, slots) = self.write_shape(page_size);
        let sizes = [(); 2].map(|()| self.pick(&[8, 13, 40, 64, 128, 128, 192, 512]));
        let [k, v] = sizes.map(|size| self.new_tokens(dtype, [tokens, heads, size]));
        let [k_cache, v_cache] = sizes
            .map(|size| self.used_cache(cache_type, CacheLayout::Plain, [pages, page_size, heads, size]));
        Operation::Append(
            Append::new(k, v, slots, k_cache, v_cache)
                .with_scales(self.write_scale(heads), self.write_scale(heads)),
        )
    }
}

pub fn mla_write(seed: u64) -> Case {
    case(seed, |g| g.mla_write(format(seed)))
}

pub fn append(seed: u64) -> Case {
    case(seed, |g| g.append(PLAIN_TYPES[seed as usize % 4]))
}

pub fn write_from_f32(seed: u64) -> Case {
    case(seed, |g| {
        g.in_f32 = true;
        match seed % 4 {
            0 => g.append(DType::F32),
            1 => g.append(PLAIN_TYPES[seed as usize / 2 % 4]),
            2 => g.mla_write((DType::F32, CacheLayout::Plain, 3)),
            _ => g.mla_write(format(seed - 1)),
        }
    })
}

pub fn page_copy(seed: u64) -> Case {
    case(seed, |g| {
        let (dtype, layout, page_size) = format(seed);
        let size = if layout == CacheLayout::Plain { g.pick(&[8, 13, 40, 128]) } else { g.pick(&[96, 576]) };
        g.unit = if size % 8 == 0 { 8 } else { 1 };
        let shape = [12, page_size, g.rng.usize(1..=3), size];
        let target = g.used_cache(dtype, layout, shape);
        let source = if g.rng.bool() { target.clone() } else { g.used_cache(dtype, layout, shape) };
        let order = g.shuffled(12);
        let from = Vec::from_iter((0..8).map(|_| g.pick(&order[8..])));
        Operation::CopyPages(PageCopy::new(source, target, g.list_with_gaps(&from), g.list(&order[..8])))
    })
}

pub fn merge(seed: u64) -> Case {
    case(seed, |g| {
        let rows = [g.rng.usize(1..4), g.rng.usize(1..30), g.rng.usize(1..6)][g.rng.usize(..2)..].to_vec();
        let size = g.pick(&[1, 8, 59, 72, 128, 512]);
        let shape = [&rows[..], &[size]].concat();
        let partial = |g: &mut Generator, filler| {
            let dtype = g.pick(&[DType::BF16, DType::F16, DType::F32]);
            Partial::new(
                g.rows(dtype, &shape, if size % 8 == 0 { 8 } else { 1 }, filler),
                g.tensor(DType::F32, &rows, rows.len(), 1, filler),
            )
        };
        let parts = Vec::from_iter((0..[2, 1, 3, 16][seed as usize % 4]).map(|_| partial(g, POISON)));
        for (part, at) in parts.iter().flat_map(|part| indices(&rows).map(move |at| (part, at))) {
            let spread = g.pick(&[3.0, 3.0, 200.0]);
            g.fill(&part.lse, &at, spread);
            if g.one_in(3) { g.set(&part.lse, &at, f64::NEG_INFINITY) } else { g.fill(&part.out, &at, 2.0) }
        }
        let result = partial(g, UNWRITTEN);
        let mut merge = Merge::new(parts, result.out, g.pick(&[LseBase::E, LseBase::Two]));
        merge.lse = (!g.one_in(3)).then_some(result.lse);
        Operation::Merge(merge)
    })
}
