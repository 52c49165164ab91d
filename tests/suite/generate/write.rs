//! Random writes with norms, RoPE and queries. Consecutive seeds take turns at the main options.

use super::recipe::Recipe;
use super::{Generator, POISON, case};
use attn_cases::{Case, Operation, UNWRITTEN};
use attn_launch::{Cache, CacheLayout, Config, DType, Norm, Pairing, Rope, Scale, Slots, Tensor, Write};

const INPUTS: [DType; 5] = [DType::BF16, DType::BF16, DType::F16, DType::F32, DType::E4M3];
const TARGETS: [DType; 4] = [DType::BF16, DType::F16, DType::E4M3, DType::E5M2];
/// More than any position of a random batch.
const POSITIONS: usize = 8000;

impl Generator {
    /// (where so many new tokens go, their number, the first two axes of the cache).
    pub fn slots(&mut self, seed: u64, config: &Config) -> (Slots<usize>, usize, [usize; 2]) {
        let recipe = Recipe::draw(seed).without(&["shared pages", "invariant"]);
        if seed / 4 % 2 == 1 && (recipe.is_paged() || config.cache_layout == CacheLayout::Plain) {
            let (batch, sizes) = self.batch(&recipe, config);
            let tokens = batch.tokens();
            return (batch.into(), tokens, sizes.pages);
        }
        let tokens = self.rng.usize(1..40);
        let pages = [tokens.div_ceil(config.page_size) + 1, config.page_size];
        let order = self.shuffled(pages[0] * pages[1]);
        (self.list_with_gaps(&order[..tokens]).into(), tokens, pages)
    }

    /// Views of one projection, with a part for each (heads, size).
    pub fn projections<const N: usize>(
        &mut self,
        tokens: usize,
        parts: [(usize, usize); N],
    ) -> [Tensor<usize>; N] {
        let dtype = self.pick(&INPUTS);
        let packed = self.rows(
            dtype,
            &[tokens, parts.iter().map(|(heads, size)| heads * size).sum()],
            self.unit,
            POISON,
        );
        for token in 0..tokens {
            let limit = self.pick(&[0.0, 1e-3, 1.0, 1.0, 30.0]);
            self.fill(&packed, &[token], limit);
        }
        let mut offset = packed.offset;
        parts.map(|(heads, size)| {
            offset += heads * size;
            Tensor::new(packed.buffer, dtype, [tokens, heads, size])
                .with_strides([packed.strides[0], size, 1])
                .with_offset(offset - heads * size)
        })
    }

    fn numbers(&mut self, shape: &[usize]) -> Tensor<usize> {
        let dtype = self.pick(&INPUTS[1..4]);
        let numbers = self.rows(dtype, shape, self.unit, POISON);
        self.fill(&numbers, &[], 1.0);
        numbers
    }

    fn norm(&mut self, size: usize) -> Norm<usize> {
        Norm::new((!self.one_in(4)).then(|| self.numbers(&[size])), self.pick(&[1e-6, 1e-2]))
    }

    fn write(&mut self, seed: u64) -> Write<usize> {
        let (is_mla, is_shuffled) = (seed % 4 >= 2, seed % 8 == 3 || seed % 16 == 14);
        let sizes = match is_mla {
            _ if is_shuffled => self.pick(&[[512, 64], [64, 32]]),
            true => self.pick(&[[512, 64], [512, 64], [72, 16], [45, 6]]),
            false => self.pick(&[[128, 128], [128, 128], [64, 64], [96, 40], [256, 512], [59, 3]]),
        };
        self.unit = if (sizes[0] | sizes[1]) % 8 == 0 { 8 } else { 1 };
        let (kv_heads, group) = (self.pick(&[1, 2, 3, 4]), self.pick(&[1, 2, 4, 5]));
        let mut config = Config::new(DType::BF16, kv_heads * group, kv_heads, sizes[0])
            .with_page_size(self.pick(&[1, 3, 16]));
        if is_shuffled {
            config = config.with_cache_layout(CacheLayout::Shuffled).with_page_size(128);
        }
        let (slots, tokens, [pages, page_size]) = self.slots(seed, &config);
        let q_size = if is_mla { self.pick(&[sizes[1], sizes[0] + sizes[1]]) } else { sizes[0] };
        let [q, k, v] =
            self.projections(tokens, [(config.heads, q_size), (kv_heads, sizes[0]), (kv_heads, sizes[1])]);

        let has_token_scales = seed.is_multiple_of(3);
        let mut types = [(); 3]
            .map(|()| if q.dtype == DType::F32 && self.one_in(3) { DType::F32 } else { self.pick(&TARGETS) });
        if has_token_scales || is_shuffled {
            types[0] = self.pick(if has_token_scales {
                &TARGETS[2..]
            } else {
                &[DType::BF16, DType::E4M3, DType::Nvfp4, DType::Nvfp4]
            });
        }
        let is_joined = is_shuffled || (is_mla && self.rng.bool());
        let mut used =
            |dtype, size| self.used_cache(dtype, config.cache_layout, [pages, page_size, kv_heads, size]);
        let mut cache = match (is_joined, is_mla) {
            (true, _) => Cache::latent(used(types[0], sizes[0] + sizes[1])).with_layout(config.cache_layout),
            (_, true) => Cache::latent(used(types[0], sizes[0])).with_k_rope(used(types[1], sizes[1])),
            _ => Cache::new(used(types[0], sizes[0]), used(types[1], sizes[1])),
        };
        [cache.k_token_scales, cache.v_token_scales] =
            [has_token_scales, has_token_scales && !is_mla && types[1].is_fp8()].map(|is_scaled| {
                is_scaled.then(|| self.tensor(DType::F32, &[pages, page_size, kv_heads], 3, 1, UNWRITTEN))
            });

        let requests = slots.batch().map(|batch| batch.requests).filter(|_| self.rng.bool());
        let [q_scale, k_scale, v_scale] = [0.3, 1.7, 1.0].map(|typical| {
            let on_device = self.rng.bool();
            self.scale(typical, requests, kv_heads, on_device)
        });
        let mut write = Write::new(k, v, slots, cache).with_scales(
            q_scale,
            k_scale,
            if is_mla { Scale::Unset } else { v_scale },
        );
        if !self.one_in(4) {
            let out = self.rows(types[2], &q.shape, self.unit, UNWRITTEN);
            write = write.with_queries(q, out);
        } else {
            write.q_scale = Scale::Unset;
        }
        self.with_norms_and_rope(write, seed % 7 != 6, seed)
    }

    /// Adds some of those if it `is_inexact`. The other writes must give exact bytes.
    pub fn with_norms_and_rope(
        &mut self,
        mut write: Write<usize>,
        is_inexact: bool,
        seed: u64,
    ) -> Write<usize> {
        if is_inexact {
            let q_size = write.q.as_ref().map(|[q, _]| q.shape[2]);
            write.q_norm = q_size.filter(|_| !self.one_in(3)).map(|size| self.norm(size));
            write.k_norm = (!self.one_in(3)).then(|| self.norm(write.k.shape[2]));
            let whole = if write.has_rope_part() { &write.v } else { &write.k }.shape[2] / 2 * 2;
            let size = self.pick(&[whole, whole, whole / 4 * 2, whole.min(20)]);
            let pairing = if seed.is_multiple_of(2) { Pairing::Halves } else { Pairing::Neighbours };
            write.rope = (!self.one_in(6)).then(|| {
                Rope::new(
                    self.numbers(&[if write.slots.list().is_some() { 50 } else { POSITIONS }, size]),
                    pairing,
                )
            });
        }
        // A batch's positions may be negative.
        let needs_positions = write.map(|id| &self.buffers.0[*id][..]).check_on_host().is_err();
        if let Some(rope) = write.rope.as_mut().filter(|_| needs_positions) {
            let positions =
                Vec::from_iter((0..write.k.shape[0]).map(|_| self.rng.usize(..rope.table.shape[0])));
            rope.positions = Some(self.list(&positions));
        }
        write
    }
}

pub fn write(seed: u64) -> Case {
    case(seed, |generator| Operation::Write(generator.write(seed)))
}
