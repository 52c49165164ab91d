//! Random attention problems.

use super::recipe::Recipe;
use super::{Generator, POISON, case};
use attn_cases::{Case, Operation, UNWRITTEN};
use attn_launch::{Batch, CacheLayout, Config, DType, LseBase, MlaWrite, Operands, Queries, Scale, Tensor};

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
        } else if recipe.has("rope cache") {
            let (latent, rope) =
                self.pick(&[(512, 64), (512, 64), (128, 32), (64, 128), (192, 40), (256, 64)]);
            config = Config::new(query_type, config.heads, kv_heads, latent + rope)
                .with_values_in_keys(latent)
                .with_page_size(config.page_size);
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
        let others = match (config.cache_type.is_fp8(), recipe.has("rope cache")) {
            (true, true) => vec![half.unwrap_or(DType::BF16), half.unwrap_or(DType::F16), DType::E4M3],
            (true, false) => vec![
                DType::BF16,
                DType::F16,
                if config.cache_type == DType::E4M3 { DType::E5M2 } else { DType::E4M3 },
            ],
            (false, false) if !recipe.has("token scales") => {
                vec![DType::E4M3, if config.cache_type == DType::F16 { DType::BF16 } else { DType::F16 }]
            }
            _ => vec![DType::E4M3, DType::E5M2],
        };
        let second = recipe.has("second type").then(|| self.pick(&others));
        if recipe.has("odd sizes") {
            let [head, value] = self.pick(&[[1, 1], [7, 7], [4, 4], [2, 0], [5, 3]]);
            config.head_size -= head;
            config.value_size -= if recipe.has("rope cache") {
                0
            } else if recipe.has("unequal sizes") {
                value
            } else {
                head
            };
        }
        if self.in_fp8 {
            (config.query_type, config.cache_type, config.fp8_products) = (DType::E4M3, DType::E4M3, true);
            [config.head_size, config.value_size] =
                [config.head_size, config.value_size].map(|size| size.next_multiple_of(16));
        }
        if self.in_f32 {
            config.query_type = DType::F32;
            config.cache_type = if self.keeps_cache { config.cache_type } else { DType::F32 };
            // Wider separate heads do not fit in 32 KiB.
            config.head_size = config.head_size.min(if config.values_in_keys { 576 } else { 320 });
            config.value_size = config.value_size.min(if config.values_in_keys { 512 } else { 256 });
        }
        config.rope_cache_type = recipe.has("rope cache").then_some(second.unwrap_or(config.cache_type));
        config.value_cache_type = second.filter(|_| !config.values_in_keys);
        config.token_scales = recipe.has("token scales");
        if self.is_grouped {
            let query_type = if config.query_type == DType::F16 { DType::BF16 } else { config.query_type };
            config =
                Config::new(query_type, config.heads, config.kv_heads, 512 + self.pick(&[64, 64, 8, 40]))
                    .with_values_in_keys(512)
                    .with_page_size(config.page_size)
                    .with_cache_type(DType::E4M3)
                    .with_cache_layout(CacheLayout::Grouped);
        }
        config.chunk = recipe.has("chunks").then(|| self.pick(&[3, 50, 256, 1000, 1000]));
        config.scale *= self.pick(&[1.0, 1.0, 0.3, 5.0]);
        config.causal = recipe.has("causal");
        config.window_left = recipe.has("left window").then(|| self.pick(&[0, 1, 40, 127, 300, 2200]));
        let is_moot = config.causal && self.one_in(4);
        config.window_right = (recipe.has("right window") || is_moot).then(|| self.pick(&[0, 1, 40, 300]));
        config.soft_cap = recipe.has("cap").then(|| self.pick(&[0.5, 5.0, 50.0]));
        config.lse_base = self.pick(&[LseBase::E, LseBase::Two]);
        config.with_batch_invariant(recipe.has("invariant"))
    }

    /// A cache with only `slots` filled.
    fn filled_cache(
        &mut self,
        config: &Config,
        pages: [usize; 2],
        (dtype, size): (DType, usize),
        slots: &[[usize; 2]],
    ) -> Tensor<usize> {
        let cache =
            self.cache(dtype, config.cache_layout, [pages[0], pages[1], config.kv_heads, size], POISON);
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
        self.unit = if config.fp8_products {
            16
        } else if config.has_whole_eights() {
            8
        } else {
            1
        };
        let (unit, rope_size) =
            (self.unit, config.rope_cache_type.map_or(0, |_| config.head_size - config.value_size));
        let mut cache = |row| self.filled_cache(config, pages, row, slots);
        let k = cache((config.cache_type, config.head_size - rope_size));
        let k_rope = config.rope_cache_type.map(|dtype| cache((dtype, rope_size)));
        let v = (!config.values_in_keys).then(|| cache((config.stored_value_type(), config.value_size)));
        let mut rows = |dtype, size, filler| {
            self.rows(dtype, &[token_axes, &[config.heads, size]].concat(), unit, filler)
        };
        let has_bf16_values = config.stored_value_type() == DType::BF16 && config.query_type != DType::F32;
        let out_type =
            if config.query_type.is_fp8() || has_bf16_values { DType::BF16 } else { config.query_type };
        let q = rows(config.query_type, config.head_size - rope, POISON);
        let mut operands = Operands::latent(q, k, rows(out_type, config.value_size, UNWRITTEN));
        (operands.v, operands.q_rope) = (v, (rope > 0).then(|| rows(config.query_type, rope, POISON)));
        [&operands.q].into_iter().chain(&operands.q_rope).for_each(|part| self.fill(part, &[], 2.0));
        operands.k_rope = k_rope;
        [operands.k_token_scales, operands.v_token_scales] = config.scaled_by_token().map(|is_scaled| {
            is_scaled.then(|| self.token_scales([pages[0], pages[1], config.kv_heads], slots))
        });
        operands
    }

    fn token_scales(&mut self, shape: [usize; 3], slots: &[[usize; 2]]) -> Tensor<usize> {
        let scales = self.tensor(DType::F32, &shape, 3, 1, POISON);
        for slot in slots {
            let limit = self.pick(&[1.2, 1.2, 1.2, 1.2, 1e-3, 0.0]);
            self.fill(&scales, slot, limit);
        }
        scales
    }

    fn attention(&mut self, recipe: &Recipe) -> Operation {
        let config = self.config(recipe);
        let (batch, sizes) = self.batch(recipe, &config);
        let q_size = recipe.has("rope").then(|| 64 * self.rng.usize(1..=(config.head_size - 1) / 64));
        let rope = config.head_size - q_size.unwrap_or(config.head_size);
        let mut operands = self.operands(&config, &sizes.token_axes, rope, sizes.pages, &sizes.slots);
        if recipe.has("packed") && self.rng.bool() {
            let Operands { k, v, k_rope, k_token_scales, v_token_scales, .. } = &mut operands;
            for cache in [v, k_rope, k_token_scales, v_token_scales].into_iter().flatten().chain([k]) {
                cache.shape.remove(0);
                cache.strides.remove(0);
            }
        }
        let rows = [&sizes.token_axes[..], &[config.heads]].concat();
        operands.lse = recipe.has("lse").then(|| self.tensor(DType::F32, &rows, rows.len(), 1, UNWRITTEN));
        if !recipe.has("16-bit cache") || recipe.has("device scales") {
            let [q, k, v] = [1.25, 0.6, 0.8].map(|scale| {
                self.scale(
                    scale,
                    recipe.has("by request").then_some(batch.requests),
                    config.kv_heads,
                    recipe.has("device scales"),
                )
            });
            operands = operands.with_scales(q, k, if self.one_in(3) { Scale::Unset } else { v });
        }
        self.add_score_options(recipe, &config, batch.requests, &sizes, &mut operands);
        Operation::Attend { config, batch, operands }
    }
}

/// If it has extras, they are those of [`crate::custom::Stripes`].
pub fn attention(seed: u64) -> Case {
    case(seed, |generator| generator.attention(&Recipe::draw(seed)))
}

/// `None` for a seed whose layout f32 lacks.
pub fn attention_in_f32(seed: u64) -> Option<Case> {
    let recipe = Some(Recipe::draw(seed).without(&["second type", "token scales"]))
        .filter(|recipe| !recipe.has("shuffled"))?;
    Some(case(seed, |generator| {
        generator.in_f32 = true;
        generator.attention(&recipe)
    }))
}

/// With f32 queries, and the seed's own cache.
pub fn attention_from_f32(seed: u64) -> Case {
    case(seed, |generator| {
        (generator.in_f32, generator.keeps_cache) = (true, true);
        generator.attention(&Recipe::draw(seed))
    })
}

/// On a cache of the grouped layout, whatever the seed's. With queries in f32, if `in_f32`.
pub fn attention_from_groups(seed: u64, in_f32: bool) -> Case {
    case(seed, |generator| {
        (generator.is_grouped, generator.in_f32) = (true, in_f32);
        generator.attention(&Recipe::draw(seed))
    })
}

/// With products in fp8, or `None` for a seed whose layout those lack.
pub fn attention_in_fp8(seed: u64) -> Option<Case> {
    let lacks = |recipe: &Recipe| {
        ["shuffled", "values in keys", "rope cache", "rope"].iter().any(|name| recipe.has(name))
    };
    let recipe =
        Some(Recipe::draw(seed).without(&["second type", "odd sizes"])).filter(|recipe| !lacks(recipe))?;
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
        let (keys, pages, slots) = generator.pages(config.page_size, "table", &[kv_len, kv_len / 3], &[0, 0]);
        let batch = Batch::new(2, Queries::Uniform { len: q_len }, keys);
        let operands = generator.operands(&config, &[2 * q_len], 0, [pages, config.page_size], &slots);
        Operation::Attend { config, batch, operands }
    })
}

/// Whole sequences of these lengths, one after another.
pub fn packed(config: Config, lens: &[usize]) -> Case {
    case(0, |generator| {
        let starts = Vec::from_iter((0..=lens.len()).map(|request| lens[..request].iter().sum()));
        let tokens = starts[lens.len()];
        let batch = Batch::packed(generator.list(&starts), tokens);
        let operands = generator.operands(
            &config,
            &[tokens],
            0,
            [1, tokens],
            &Vec::from_iter((0..tokens).map(|slot| [0, slot])),
        );
        Operation::Attend { config, batch, operands }
    })
}

pub fn dense(config: Config, requests: usize, q_len: usize, kv_len: usize) -> Case {
    case(0, |generator| {
        let slots = Vec::from_iter((0..requests * kv_len).map(|key| [key / kv_len, key % kv_len]));
        let operands = generator.operands(&config, &[requests, q_len], 0, [requests, kv_len], &slots);
        Operation::Attend { config, batch: Batch::dense(requests, q_len, kv_len), operands }
    })
}
