//! Seeded random problems. Tensors are strided and have margins, and everything that a call must not read
//! is NaN, or -1 in an index.

use attn_cases::{Buffers, Case, Operation, UNWRITTEN};
use attn_launch::{
    Batch, CacheFormat, CacheLayout, Config, DType, Keys, LseBase, MlaWrite, Operands, Queries, Tensor,
};
use attn_ref::number::{byte_offset, encode};
use fastrand::Rng;

/// As bytes of any float type, NaN; of an index, -1.
const POISON: u8 = 0xff;

struct Generator {
    rng: Rng,
    buffers: Buffers,
}

/// Every index into `shape`.
fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> + use<> {
    let contiguous = Tensor::new((), DType::U8, shape);
    (0..contiguous.len()).map(move |i| {
        contiguous.shape.iter().zip(&contiguous.strides).map(|(len, stride)| i / stride % len).collect()
    })
}

impl Generator {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn one_in(&mut self, n: u8) -> bool {
        self.rng.u8(..n) == 0
    }

    /// A tensor full of `filler`. Its first `free_axes` lie in any order, with gaps of multiples of `unit`.
    fn tensor(
        &mut self,
        dtype: DType,
        shape: &[usize],
        free_axes: usize,
        unit: usize,
        filler: u8,
    ) -> Tensor<usize> {
        let mut strides = Tensor::new((), dtype, shape).strides;
        let mut order: Vec<_> = (0..free_axes).collect();
        self.rng.shuffle(&mut order);
        let mut span: usize = shape[free_axes..].iter().product();
        for axis in order {
            strides[axis] = span + unit * self.pick(&[0, 0, 1, 3]);
            span = strides[axis] * shape[axis];
        }
        let offset = 16 * self.rng.usize(1..4);
        let memory = self.buffers.add(dtype, shape, vec![filler; (offset + span + 16) * dtype.bytes()]);
        memory.with_strides(strides).with_offset(offset)
    }

    fn set(&mut self, tensor: &Tensor<usize>, at: &[usize], value: f64) {
        encode(tensor.dtype, value, &mut self.buffers.0[tensor.buffer][byte_offset(tensor, at)..]);
    }

    /// Fills all that lies under the leading index `at` with numbers up to `limit` in size.
    fn fill(&mut self, tensor: &Tensor<usize>, at: &[usize], limit: f64) {
        for rest in indices(&tensor.shape[at.len()..]) {
            let value = limit * (2.0 * self.rng.f64() - 1.0);
            self.set(tensor, &[at, &rest].concat(), value);
        }
    }

    fn list(&mut self, values: &[usize]) -> Tensor<usize> {
        let dtype = self.pick(&[DType::I32, DType::I64]);
        let list = self.tensor(dtype, &[values.len()], 1, 1, POISON);
        values.iter().enumerate().for_each(|(i, value)| self.set(&list, &[i], *value as f64));
        list
    }

    fn shuffled(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..count).collect();
        self.rng.shuffle(&mut order);
        order
    }

    fn config(&mut self) -> Config {
        let (half, fp8) = (self.pick(&[DType::BF16, DType::F16]), self.pick(&[DType::E4M3, DType::E5M2]));
        let (query_type, cache_type) =
            self.pick(&[(half, half), (half, half), (half, half), (half, fp8), (fp8, fp8)]);
        let (kv_heads, group) = (self.rng.usize(1..=3), self.pick(&[1, 1, 2, 3, 4, 5, 7, 8, 16, 20, 70]));
        let any_size = 8 * self.rng.usize(1..=32);
        let size = self.pick(&[64, 128, 128, 256, any_size, any_size, any_size]);
        let mut config = Config::new(query_type, kv_heads * group, kv_heads, size);
        match self.rng.u8(..10) {
            0 => config = Config::new(query_type, group, 1, 576).with_values_in_keys(512),
            1 => config = config.with_values_in_keys(8 * self.rng.usize(1..=size / 8)),
            2 | 3 => config.value_size = 8 * self.rng.usize(1..=32),
            4 if self.one_in(2) => config.value_size = 8 * self.rng.usize(33..=64),
            _ => {}
        }
        config.cache_type = cache_type;
        config.page_size = self.pick(&[1, 1, 3, 8, 16, 16, 24, 64, 100, 256]);
        config.scale *= self.pick(&[1.0, 1.0, 0.3, 5.0]);
        config.causal = !self.one_in(3);
        config.window_left = self.one_in(3).then(|| self.pick(&[0, 1, 40, 127, 300]));
        config.soft_cap = self.one_in(4).then(|| self.pick(&[0.5, 5.0, 50.0]));
        config.lse_base = self.pick(&[LseBase::E, LseBase::Two]);
        config
    }

    /// The table or lists of `kv_lens` keys, the pages in the cache, and the (page, slot) of each key from
    /// `first_keys` on. Earlier pages have no entry.
    fn pages(
        &mut self,
        size: usize,
        kv_lens: &[usize],
        first_keys: &[usize],
    ) -> (Keys<usize>, usize, Vec<[usize; 2]>) {
        let counts: Vec<_> = kv_lens.iter().map(|len| len.div_ceil(size)).collect();
        let (requests, total) = (counts.len(), counts.iter().sum::<usize>());
        let id_type = self.pick(&[DType::I32, DType::I32, DType::I64]);
        let starts: Vec<usize> =
            (0..=requests).map(|request| 1 + counts[..request].iter().sum::<usize>()).collect();
        let pooled = self.rng.bool();
        let rows = if pooled { self.shuffled(requests + 2) } else { (0..requests).collect() };
        let (ids, keys);
        if self.one_in(3) {
            ids = self.tensor(id_type, &[total + 2], 0, 1, POISON);
            let last: Vec<_> =
                kv_lens.iter().map(|len| len.checked_sub(1).map_or(0, |last| last % size + 1)).collect();
            keys = Keys::Csr {
                indptr: self.list(&starts),
                indices: ids.clone(),
                last_page_lens: (size > 1).then(|| self.list(&last)),
            };
        } else {
            let width = counts.iter().max().unwrap_or(&0) + self.rng.usize(..3);
            ids = self.tensor(id_type, &[rows.len(), width], 1, 1, POISON);
            keys = Keys::Table {
                table: ids.clone(),
                lens: self.list(kv_lens),
                rows: pooled.then(|| self.list(&rows[..requests])),
            };
        }

        let (order, mut slots) = (self.shuffled(total + 2), Vec::new());
        for request in 0..requests {
            for key in first_keys[request]..kv_lens[request] {
                let entry = starts[request] + key / size;
                let at = if ids.shape.len() == 1 { vec![entry] } else { vec![rows[request], key / size] };
                self.set(&ids, &at, order[entry] as f64);
                slots.push([order[entry], key % size]);
            }
        }
        (keys, order.len(), slots)
    }

    /// The required tensors, with only `slots` of the cache filled.
    fn operands(
        &mut self,
        config: &Config,
        token_axes: &[usize],
        pages: [usize; 2],
        slots: &[[usize; 2]],
    ) -> Operands<usize> {
        let mut cache = |size: usize| {
            let cache =
                self.tensor(config.cache_type, &[pages[0], pages[1], config.kv_heads, size], 3, 8, POISON);
            slots.iter().for_each(|slot| self.fill(&cache, slot, 1.5));
            cache
        };
        let (k, v) = (cache(config.head_size), (!config.values_in_keys).then(|| cache(config.value_size)));
        let mut rows = |dtype, size, filler| {
            self.tensor(dtype, &[token_axes, &[config.heads, size]].concat(), token_axes.len() + 1, 8, filler)
        };
        let out_type = if config.query_type.is_fp8() { DType::BF16 } else { config.query_type };
        let (q, out) =
            (rows(config.query_type, config.head_size, POISON), rows(out_type, config.value_size, UNWRITTEN));
        self.fill(&q, &[], 2.0);
        let mut operands = Operands::latent(q, k, out);
        operands.v = v;
        operands
    }

    fn attention(&mut self) -> Operation {
        let config = self.config();
        let requests = self.rng.usize(1..=4);
        let (dense, ragged) = (self.one_in(4), self.rng.bool());
        let most_queries = self.pick(&[1, 4, 100 / config.heads + 2, 700 / config.heads + 2]).min(260);
        let most_keys = self.pick(&[20, 300, 300, 700, if most_queries <= 4 { 2500 } else { 700 }]);
        let mut lengths = |most: usize, uneven: bool| -> Vec<usize> {
            let even = self.rng.usize(most.div_ceil(2)..=most);
            (0..requests)
                .map(
                    |_| if uneven { self.pick(&[0, 1, 1, 1, 1, 1]) * self.rng.usize(1..=most) } else { even },
                )
                .collect()
        };
        let (q_lens, kv_lens) = (lengths(most_queries, ragged), lengths(most_keys, !dense));
        let offset = self.one_in(4).then(|| self.rng.i64(-20..most_keys as i64));
        let first_keys: Vec<_> = (0..requests)
            .map(|r| offset.unwrap_or(kv_lens[r] as i64 - q_lens[r] as i64))
            .map(|position| config.window_left.map_or(0, |left| (position - left as i64).max(0) as usize))
            .collect();

        let (queries, token_axes) = if ragged {
            let (before, after) = (self.pick(&[0, 0, 2]), self.pick(&[0, 3]));
            let starts: Vec<_> = (0..=requests).map(|r| before + q_lens[..r].iter().sum::<usize>()).collect();
            let tokens = starts[requests] + after;
            (Queries::Ragged { indptr: self.list(&starts), tokens }, vec![tokens])
        } else {
            let axes = if self.rng.bool() { vec![requests, q_lens[0]] } else { vec![requests * q_lens[0]] };
            (Queries::Uniform { len: q_lens[0] }, axes)
        };
        let (keys, pages, slots) = if dense {
            let slots =
                (0..requests).flat_map(|r| (first_keys[r]..kv_lens[0]).map(move |key| [r, key])).collect();
            (Keys::Dense { len: kv_lens[0] }, requests, slots)
        } else {
            self.pages(config.page_size, &kv_lens, &first_keys)
        };
        let mut batch = Batch::new(requests, queries, keys);
        batch.causal_offset = offset;

        let pages = [pages, if dense { kv_lens[0] } else { config.page_size }];
        let mut operands = self.operands(&config, &token_axes, pages, &slots);
        let rows = |row: &[usize]| [&token_axes[..], &[config.heads], row].concat();
        let leading = token_axes.len() + 1;
        operands.lse = self.rng.bool().then(|| self.tensor(DType::F32, &rows(&[]), leading, 1, UNWRITTEN));
        if config.cache_type.is_fp8() {
            operands = operands.with_scales(1.25, 0.6, 0.8);
        }
        if self.one_in(4) {
            let (dtype, extent) =
                (self.pick(&[DType::BF16, DType::F16, DType::F32]), self.pick(&[0, 1, 33, 200]));
            let bias = self.tensor(dtype, &rows(&[extent]), leading, 1, POISON);
            self.fill(&bias, &[], 3.0);
            operands.relative_bias = Some(bias);
        }
        if self.one_in(5) {
            let longest = |lens: &[usize]| lens.iter().copied().max().unwrap_or(0);
            let shape = [
                self.pick(&[1, requests]),
                self.pick(&[1, config.heads]),
                longest(&q_lens),
                longest(&kv_lens),
            ];
            let (mask, sparsity) = (self.tensor(DType::Bool, &shape, 4, 1, 0), self.pick(&[2, 100]));
            for at in indices(&shape) {
                let shown = self.one_in(sparsity);
                self.set(&mask, &at, shown.into());
            }
            operands.mask = Some(mask);
        }
        Operation::Attend { config, batch, operands }
    }

    fn write(&mut self) -> Operation {
        use {CacheFormat::*, CacheLayout::*};
        let (format, layout, block_size) = self.pick(&[
            (BF16, Plain, 1),
            (E4M3, Plain, 1),
            (BF16, Shuffled, 16),
            (E4M3, Shuffled, 48),
            (Nvfp4, Shuffled, 128),
            (Nvfp4, Shuffled, 384),
        ]);
        let (tokens, heads, dtype) =
            (self.rng.usize(1..70), self.rng.usize(1..=3), self.pick(&[DType::BF16, DType::F16]));
        let [latent, rope] = [(); 2].map(|()| {
            let size = 32 << self.rng.usize(..6);
            let part = self.tensor(dtype, &[tokens, heads, size], 2, 8, POISON);
            for at in indices(&[tokens, heads]) {
                let limit = self.pick(&[0.0, 1e-39, 1e-6, 0.01, 1.0, 1.0, 30.0, 3000.0]);
                self.fill(&part, &at, limit);
            }
            part
        });
        let (blocks, row) =
            (tokens.div_ceil(block_size) + 1, format.row_len(latent.shape[2] + rope.shape[2]));
        let shape =
            if layout == Plain { vec![blocks, heads, row] } else { vec![blocks, heads, block_size, row] };
        let cache = self.tensor(format.dtype(), &shape, 2, 16, 0);
        self.rng.fill(&mut self.buffers.0[cache.buffer]);
        let order = self.shuffled(blocks * block_size);
        let slots = self.list(&order[..tokens]);
        for token in (3..tokens).step_by(7) {
            self.set(&slots, &[token], -(token as f64));
        }
        let scale = self.pick(&[1.0, 0.043, 1.7]);
        Operation::WriteMla(
            MlaWrite::new(latent, rope, slots, cache, format).with_layout(layout).with_scale(scale),
        )
    }
}

fn case(seed: u64, operation: impl FnOnce(&mut Generator) -> Operation) -> Case {
    let mut generator = Generator { rng: Rng::with_seed(seed), buffers: Buffers::default() };
    let operation = operation(&mut generator);
    Case { buffers: generator.buffers, operation }
}

pub fn attention(seed: u64) -> Case {
    case(seed, Generator::attention)
}

/// Two paged requests under `config`, with no other option.
pub fn plain(config: Config, q_len: usize, kv_len: usize) -> Case {
    case(0, |generator| {
        let (keys, pages, slots) = generator.pages(config.page_size, &[kv_len, kv_len / 3], &[0, 0]);
        let batch = Batch::new(2, Queries::Uniform { len: q_len }, keys);
        let operands = generator.operands(&config, &[2 * q_len], [pages, config.page_size], &slots);
        Operation::Attend { config, batch, operands }
    })
}

pub fn mla_write(seed: u64) -> Case {
    case(seed, Generator::write)
}
