//! Random attention problems.

use super::recipe::Recipe;
use super::{Generator, POISON, case, indices};
use attn_cases::{Case, Operation, UNWRITTEN};
use attn_launch::{
    Batch, CacheLayout, Config, DType, Keys, LseBase, MlaWrite, Offset, Operands, Queries, Scale, Tensor,
};
use fastrand::Rng;

const FLOATS: [DType; 3] = [DType::BF16, DType::F16, DType::F32];

/// A batch's sizes, as the host would know them.
struct Lengths {
    queries: Vec<usize>,
    keys: Vec<usize>,
    key_offsets: Vec<i64>,
    token_axes: Vec<usize>,
}

impl Generator {
    fn config(&mut self, recipe: &Recipe) -> Config {
        let first = |choices: &[(&str, DType)]| {
            choices.iter().find(|choice| recipe.has(choice.0)).map(|choice| choice.1)
        };
        let half = first(&[("bf16 queries", DType::BF16), ("f16 queries", DType::F16)]);
        let query_type = half.unwrap_or(self.pick(&[DType::E4M3, DType::E5M2]));
        let narrow =
            first(&[("e4m3 cache", DType::E4M3), ("e5m2 cache", DType::E5M2), ("nvfp4 cache", DType::Nvfp4)]);

        let groups = if recipe.has("few rows") {
            &[1, 1, 2, 3, 4, 7, 8, 16][..]
        } else {
            &[1, 2, 4, 5, 7, 8, 16, 20, 70]
        };
        let (kv_heads, group) = (self.rng.usize(1..=3), self.pick(groups));
        let most = self.pick(&[32, 32, 64]);
        let any_size = 8 * self.rng.usize(if recipe.has("rope") { 9..=most } else { 1..=most });
        let size = self.pick(&[
            if recipe.has("rope") { 192 } else { 64 },
            128,
            128,
            256,
            any_size,
            any_size,
            any_size,
        ]);
        let mut config = Config::new(query_type, kv_heads * group, kv_heads, size);
        config.page_size = self.pick(&[1, 1, 3, 8, 16, 16, 24, 64, 100, 256]);
        if recipe.has("shuffled") {
            let (latent, rope) =
                self.pick(&[(512, 64), (128, 32), (64, 128), (256, 64), (32, 512), (64, 256)]);
            config =
                Config::new(query_type, config.heads, kv_heads, latent + rope).with_values_in_keys(latent);
            config.cache_layout = CacheLayout::Shuffled;
            config.page_size = self.pick(&[1, 1, 3]) * if narrow == Some(DType::Nvfp4) { 128 } else { 16 };
        } else if recipe.has("values in keys") && self.rng.bool() {
            config = Config::new(query_type, group, 1, 576)
                .with_values_in_keys(512)
                .with_page_size(config.page_size);
        } else if recipe.has("values in keys") {
            config = config.with_values_in_keys(8 * self.rng.usize(1..=size / 8));
        } else if recipe.has("unequal sizes") {
            config.head_size = self.pick(&[size, size, size, 576]);
            config.value_size = 8 * self.rng.usize(1..=most);
        } else if self.one_in(8) {
            config = Config::new(query_type, group, 1, 512).with_page_size(config.page_size);
        }
        config.cache_type = narrow.or(half).unwrap_or(DType::BF16);
        if self.in_fp8 {
            (config.query_type, config.cache_type, config.fp8_products) = (DType::E4M3, DType::E4M3, true);
            [config.head_size, config.value_size] =
                [config.head_size, config.value_size].map(|size| size.next_multiple_of(16));
        }
        if self.in_f32 {
            (config.query_type, config.cache_type) = (DType::F32, DType::F32);
            // Wider separate heads do not fit in 32 KiB.
            config.head_size = config.head_size.min(if config.values_in_keys { 576 } else { 320 });
            config.value_size = config.value_size.min(if config.values_in_keys { 512 } else { 256 });
        }
        config.scale *= self.pick(&[1.0, 1.0, 0.3, 5.0]);
        config.causal = recipe.has("causal");
        config.window_left = recipe.has("left window").then(|| self.pick(&[0, 1, 40, 127, 300, 2200]));
        let is_moot = config.causal && self.one_in(4);
        config.window_right = (recipe.has("right window") || is_moot).then(|| self.pick(&[0, 1, 40, 300]));
        config.soft_cap = recipe.has("cap").then(|| self.pick(&[0.5, 5.0, 50.0]));
        config.lse_base = self.pick(&[LseBase::E, LseBase::Two]);
        config.with_batch_invariant(recipe.has("invariant"))
    }

    /// The table or lists of `kv_lens` keys, the pages in the cache, and the (page, slot) of each key from
    /// `first_keys` on. Earlier pages have no entry.
    fn pages(
        &mut self,
        size: usize,
        kind: &str,
        kv_lens: &[usize],
        first_keys: &[usize],
    ) -> (Keys<usize>, usize, Vec<[usize; 2]>) {
        let counts: Vec<_> = kv_lens.iter().map(|len| len.div_ceil(size)).collect();
        let (requests, total) = (counts.len(), counts.iter().sum::<usize>());
        let id_type = self.pick(&[DType::I32, DType::I32, DType::I64]);
        let starts: Vec<usize> =
            (0..=requests).map(|request| 1 + counts[..request].iter().sum::<usize>()).collect();
        let pooled = kind == "pooled table";
        let rows = if pooled { self.shuffled(requests + 2) } else { (0..requests).collect() };
        let (ids, keys);
        if kind == "csr" {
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

        let (mut order, mut slots) = (self.shuffled(total + 2), Vec::new());
        for (request, (from, keys)) in self.copied.iter().enumerate() {
            let shared = (keys / size).min(counts[request]).min(counts[*from]);
            order.copy_within(starts[*from]..starts[*from] + shared, starts[request]);
        }
        for request in 0..requests {
            for key in first_keys[request]..kv_lens[request] {
                let entry = starts[request] + key / size;
                let at = if ids.shape.len() == 1 { vec![entry] } else { vec![rows[request], key / size] };
                self.set(&ids, &at, order[entry] as f64);
                slots.push([order[entry], key % size]);
            }
        }
        slots.sort_unstable();
        slots.dedup();
        (keys, order.len(), slots)
    }

    /// A cache with only `slots` filled.
    fn filled_cache(
        &mut self,
        config: &Config,
        pages: [usize; 2],
        size: usize,
        slots: &[[usize; 2]],
    ) -> Tensor<usize> {
        let cache = self.cache(
            config.cache_type,
            config.cache_layout,
            [pages[0], pages[1], config.kv_heads, size],
            POISON,
        );
        if config.cache_layout == CacheLayout::Plain {
            slots.iter().for_each(|slot| self.fill(&cache, slot, 1.5));
            return cache;
        }
        let [latent, rope] = [config.value_size, size - config.value_size].map(|size| {
            let part = self.buffers.output(DType::BF16, &[slots.len(), config.kv_heads, size]);
            self.fill(&part, &[], 1.5);
            part
        });
        let slots = self.list(&Vec::from_iter(slots.iter().map(|[page, slot]| page * pages[1] + slot)));
        let write = MlaWrite::new(latent, rope, slots, cache.clone()).with_cache_layout(config.cache_layout);
        self.buffers.0[cache.buffer] =
            attn_ref::write_mla_cache(&write.map(|id| &self.buffers.0[*id][..])).unwrap();
        cache
    }

    /// The required tensors, with the last `rope` elements of each query apart.
    fn operands(
        &mut self,
        config: &Config,
        token_axes: &[usize],
        rope: usize,
        pages: [usize; 2],
        slots: &[[usize; 2]],
    ) -> Operands<usize> {
        let k = self.filled_cache(config, pages, config.head_size, slots);
        let v = (!config.values_in_keys).then(|| self.filled_cache(config, pages, config.value_size, slots));
        let mut rows = |dtype, size, filler| {
            self.tensor(
                dtype,
                &[token_axes, &[config.heads, size]].concat(),
                token_axes.len() + 1,
                if config.fp8_products { 16 } else { 8 },
                filler,
            )
        };
        let out_type = if config.query_type.is_fp8() { DType::BF16 } else { config.query_type };
        let q = rows(config.query_type, config.head_size - rope, POISON);
        let mut operands = Operands::latent(q, k, rows(out_type, config.value_size, UNWRITTEN));
        (operands.v, operands.q_rope) = (v, (rope > 0).then(|| rows(config.query_type, rope, POISON)));
        [&operands.q].into_iter().chain(&operands.q_rope).for_each(|part| self.fill(part, &[], 2.0));
        operands
    }

    fn lengths(&mut self, recipe: &Recipe, config: &Config, requests: usize) -> (Vec<usize>, Vec<usize>) {
        let most_rows = if recipe.has("few rows") {
            16
        } else if recipe.has("some rows") {
            64
        } else {
            330
        };
        let most_queries = (most_rows * config.kv_heads / config.heads).max(1);
        // Some must be long enough for several segments, as far as the reference can afford.
        let affordable = (300 << 20) / (requests * most_queries * config.heads * config.head_size);
        let most_keys =
            if recipe.has("invariant") { 7000 } else { self.pick(&[20, 300, 700, 2500]) }.min(affordable);
        let mut lengths = |most: usize, uneven: bool| -> Vec<usize> {
            let even = self.rng.usize(most.div_ceil(2)..=most);
            let any =
                |_| if uneven { self.pick(&[0, 1, 1, 1, 1, 1]) * self.rng.usize(1..=most) } else { even };
            (0..requests).map(any).collect()
        };
        (lengths(most_queries, recipe.has("ragged")), lengths(most_keys, !recipe.has("dense")))
    }

    /// A position for each request, and the way it is given.
    fn offsets(
        &mut self,
        requests: usize,
        range: std::ops::Range<i64>,
        on_device: bool,
    ) -> (Vec<i64>, Offset<usize>) {
        let each: Vec<_> = (0..requests).map(|_| self.rng.i64(range.clone())).collect();
        if !on_device {
            return (vec![each[0]; requests], each[0].into());
        }
        let list = self.list(&vec![0; requests]);
        each.iter().enumerate().for_each(|(request, offset)| self.set(&list, &[request], *offset as f64));
        (each, list.into())
    }

    fn queries(&mut self, q_lens: &[usize], ragged: bool) -> (Queries<usize>, Vec<usize>) {
        let requests = q_lens.len();
        if !ragged {
            let axes = if self.rng.bool() { vec![requests, q_lens[0]] } else { vec![requests * q_lens[0]] };
            return (Queries::Uniform { len: q_lens[0] }, axes);
        }
        let (before, after) = (self.pick(&[0, 0, 2]), self.pick(&[0, 3]));
        let starts: Vec<_> = (0..=requests).map(|r| before + q_lens[..r].iter().sum::<usize>()).collect();
        let tokens = starts[requests] + after;
        (Queries::Ragged { indptr: self.list(&starts), tokens }, vec![tokens])
    }

    /// Numbers up to `limit` in size, in any of the float types.
    fn floats(&mut self, shape: &[usize], free_axes: usize, limit: f64) -> Tensor<usize> {
        let dtype = self.pick(&FLOATS);
        let tensor = self.tensor(dtype, shape, free_axes, 1, POISON);
        self.fill(&tensor, &[], limit);
        tensor
    }

    /// The shape of a mask or bias, with some axes broadcast.
    fn grid(&mut self, config: &Config, lengths: &Lengths) -> [usize; 4] {
        let ends = lengths.keys.iter().zip(&lengths.key_offsets).map(|(len, offset)| len + *offset as usize);
        let (queries, keys) = (*lengths.queries.iter().max().unwrap(), ends.max().unwrap());
        [
            self.pick(&[1, lengths.keys.len()]),
            self.pick(&[1, config.heads]),
            self.pick(&[1, queries, queries]),
            keys,
        ]
    }

    /// A mask or bias in blocks, each of which is all one of `plain` or else `mixed`. Its rows may be aligned.
    fn in_blocks(
        &mut self,
        dtype: DType,
        shape: [usize; 4],
        plain: [f64; 2],
        mixed: impl Fn(&mut Rng) -> f64,
    ) -> Tensor<usize> {
        let mut grid = match self.one_in(3) {
            true => self.tensor(dtype, &shape, 4, 1, POISON),
            false => {
                self.tensor(dtype, &[&shape[..3], &[shape[3].next_multiple_of(8)]].concat(), 3, 8, POISON)
            }
        };
        grid.shape[3] = shape[3];
        let block = [1, self.pick(&[1, 8, 1000]), self.pick(&[7, 64, 1000]), self.pick(&[50, 128, 200])];
        let seed = self.rng.u64(..);
        for at in indices(&shape) {
            let number = at
                .iter()
                .zip(block)
                .fold(seed, |number, (index, len)| number.wrapping_mul(1009) ^ (index / len) as u64);
            let value =
                plain.get(Rng::with_seed(number).usize(..3)).copied().unwrap_or_else(|| mixed(&mut self.rng));
            self.set(&grid, &at, value);
        }
        grid
    }

    fn add_score_options(
        &mut self,
        recipe: &Recipe,
        config: &Config,
        lengths: &Lengths,
        operands: &mut Operands<usize>,
    ) {
        let (heads, token_axes) = (config.heads, &lengths.token_axes[..]);
        if recipe.has("relative bias") {
            let shape = [token_axes, &[heads, self.pick(&[0, 1, 33, 33, 200, 200])]].concat();
            operands.relative_bias = Some(self.floats(&shape, shape.len(), 3.0));
        }
        operands.alibi_slopes = recipe.has("alibi").then(|| self.floats(&[heads], 1, 0.02));
        operands.sinks = recipe.has("sinks").then(|| self.floats(&[heads], 1, 6.0));
        if recipe.has("bias") {
            let (shape, dtype) = (self.grid(config, lengths), self.pick(&FLOATS));
            let mixed =
                |rng: &mut Rng| if rng.u8(..5) == 0 { f64::NEG_INFINITY } else { 6.0 * rng.f64() - 3.0 };
            operands.bias = Some(self.in_blocks(dtype, shape, [f64::NEG_INFINITY, 0.0], mixed));
        }
        if recipe.has("mask") {
            let (shape, sparsity) = (self.grid(config, lengths), self.pick(&[2, 2, 100]));
            operands.mask =
                Some(self.in_blocks(DType::Bool, shape, [0.0, 1.0], |rng| (rng.u8(..sparsity) == 0).into()));
        }
        if recipe.has("tree") {
            let (dtype, words) = (self.pick(&[DType::I32, DType::I64]), self.rng.usize(1..=2));
            let tree = self.tensor(dtype, &[token_axes, &[words]].concat(), token_axes.len(), 1, 0);
            self.rng.fill(&mut self.buffers.0[tree.buffer]);
            operands.tree_mask = Some(tree);
        }
        if recipe.has("custom") {
            let tokens = token_axes.iter().product();
            let periods = Vec::from_iter((0..lengths.keys.len()).map(|_| self.rng.usize(2..9)));
            operands.extras = vec![self.floats(&[tokens, heads], 2, 1.0), self.list(&periods)];
            for (request, period) in periods.iter().enumerate() {
                self.set(&operands.extras[1], &[request], -(*period as f64));
            }
        }
    }

    fn attention(&mut self, recipe: &Recipe) -> Operation {
        let shares = recipe.has("shared pages");
        let (config, requests) = (self.config(recipe), self.rng.usize(if shares { 3..=6 } else { 1..=4 }));
        let (mut q_lens, mut kv_lens) = self.lengths(recipe, &config, requests);
        if shares && !recipe.has("dense") {
            // Most requests are short drafts that start like an earlier one.
            let (drafts, first) = (self.rng.usize(1..=2), usize::from(recipe.has("ragged")));
            q_lens[first..].fill(drafts);
            kv_lens[first..].fill_with(|| self.rng.usize(1300..1700));
            self.copied =
                (0..requests).map(|r| (r.saturating_sub(1), self.pick(&[0, 900, 900, 1500, 9999]))).collect();
        }
        let most_offset = if recipe.has("no key offset") { 1 } else { 300 };
        let (key_offsets, key_offset) =
            self.offsets(requests, 0..most_offset, recipe.has("device key offsets"));
        let range = -20..most_offset + *kv_lens.iter().max().unwrap() as i64;
        let given = (!recipe.has("no position"))
            .then(|| self.offsets(requests, range, recipe.has("device positions")));
        let first_keys: Vec<_> = (0..requests)
            .map(|r| {
                given
                    .as_ref()
                    .map_or(kv_lens[r] as i64 - q_lens[r] as i64, |given| given.0[r] - key_offsets[r])
            })
            .map(|position| config.window_left.map_or(0, |left| (position - left as i64).max(0) as usize))
            .collect();

        let (queries, token_axes) = self.queries(&q_lens, recipe.has("ragged"));
        let (keys, pages, slots) =
            match ["table", "pooled table", "csr"].into_iter().find(|kind| recipe.has(kind)) {
                Some(kind) => self.pages(config.page_size, kind, &kv_lens, &first_keys),
                None => {
                    let slots =
                        (0..requests).flat_map(|r| (first_keys[r]..kv_lens[0]).map(move |key| [r, key]));
                    (Keys::Dense { len: kv_lens[0] }, requests, slots.collect())
                }
            };
        let mut batch = Batch::new(requests, queries, keys).with_key_offset(key_offset);
        batch.causal_offset = given.map(|given| given.1);

        let pages = [pages, if recipe.has("dense") { kv_lens[0] } else { config.page_size }];
        let q_size = recipe.has("rope").then(|| 64 * self.rng.usize(1..=(config.head_size - 1) / 64));
        let rope = config.head_size - q_size.unwrap_or(config.head_size);
        let mut operands = self.operands(&config, &token_axes, rope, pages, &slots);
        let rows = [&token_axes[..], &[config.heads]].concat();
        operands.lse = recipe.has("lse").then(|| self.tensor(DType::F32, &rows, rows.len(), 1, UNWRITTEN));
        if !recipe.has("16-bit cache") || recipe.has("device scales") {
            let [q, k, v] =
                [1.25, 0.6, 0.8].map(|scale| self.scale(scale, config.kv_heads, recipe.has("device scales")));
            operands = operands.with_scales(q, k, if self.one_in(3) { Scale::Unset } else { v });
        }
        let lengths = Lengths { queries: q_lens, keys: kv_lens, key_offsets, token_axes };
        self.add_score_options(recipe, &config, &lengths, &mut operands);
        Operation::Attend { config, batch, operands }
    }
}

/// If it has extras, they are those of [`crate::custom::Stripes`].
pub fn attention(seed: u64) -> Case {
    case(seed, |generator| generator.attention(&Recipe::draw(seed)))
}

/// `None` for a seed whose layout f32 lacks.
pub fn attention_in_f32(seed: u64) -> Option<Case> {
    let recipe = Some(Recipe::draw(seed)).filter(|recipe| !recipe.has("shuffled"))?;
    Some(case(seed, |generator| {
        generator.in_f32 = true;
        generator.attention(&recipe)
    }))
}

/// With products in fp8, or `None` for a seed whose layout those lack.
pub fn attention_in_fp8(seed: u64) -> Option<Case> {
    let recipe = Some(Recipe::draw(seed))
        .filter(|recipe| !(recipe.has("shuffled") || recipe.has("values in keys") || recipe.has("rope")))?;
    Some(case(seed, |generator| {
        generator.in_fp8 = true;
        generator.attention(&recipe)
    }))
}

/// Paged requests of these (queries, keys) under `config`, with no other option.
pub fn with_lens(config: Config, lens: &[(usize, usize)]) -> Case {
    with_prefixes(config, lens, &[])
}

/// [`with_lens`], where each request has the pages of an earlier one for so many of its first keys.
pub fn with_prefixes(config: Config, lens: &[(usize, usize)], copied: &[(usize, usize)]) -> Case {
    case(0, |generator| {
        generator.copied = copied.into();
        let (q_lens, kv_lens): (Vec<_>, Vec<_>) = lens.iter().copied().unzip();
        let first_key = |(q, kv): &(usize, usize)| {
            kv.saturating_sub(*q).saturating_sub(config.window_left.unwrap_or(*kv))
        };
        let first_keys = Vec::from_iter(lens.iter().map(first_key));
        let (keys, pages, slots) = generator.pages(config.page_size, "table", &kv_lens, &first_keys);
        let starts = Vec::from_iter((0..=lens.len()).map(|request| q_lens[..request].iter().sum()));
        let (indptr, tokens) = (generator.buffers.indices(&starts), starts[lens.len()]);
        let batch = Batch::new(lens.len(), Queries::Ragged { indptr, tokens }, keys);
        let operands = generator.operands(&config, &[tokens], 0, [pages, config.page_size], &slots);
        Operation::Attend { config, batch, operands }
    })
}

/// Two paged requests under `config`, with no other option.
pub fn plain(config: Config, q_len: usize, kv_len: usize) -> Case {
    case(0, |generator| {
        generator.in_fp8 = config.fp8_products;
        let (keys, pages, slots) = generator.pages(config.page_size, "table", &[kv_len, kv_len / 3], &[0, 0]);
        let batch = Batch::new(2, Queries::Uniform { len: q_len }, keys);
        let operands = generator.operands(&config, &[2 * q_len], 0, [pages, config.page_size], &slots);
        Operation::Attend { config, batch, operands }
    })
}
