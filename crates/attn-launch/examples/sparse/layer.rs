//! One layer of DeepSeek V3.2's attention.

use attn_launch::{
    Attention, Batch, Cache, CacheLayout, Config, DType, Executor, Gpu, Index, PageOrder, Result, Tensor,
    Write,
};

pub const PAGE_SIZE: usize = 64;

/// What the layer's projections give for a step's tokens.
pub struct Tokens<B> {
    /// `[tokens, heads, 576]`, `[tokens, 1, 512]` and `[tokens, 1, 64]`, in bf16.
    pub q: Tensor<B>,
    pub latent: Tensor<B>,
    pub rope: Tensor<B>,
    /// `[tokens, index heads, 128]` in e4m3, `[tokens, index heads]` in f32, and `[tokens, 1, 128]` in bf16.
    pub index_q: Tensor<B>,
    pub weights: Tensor<B>,
    pub index_k: Tensor<B>,
}

/// The model has 128 heads, and chooses 2048 keys.
pub fn config(heads: usize, chosen_keys: usize) -> Config {
    Config::new(DType::BF16, heads, 1, 576)
        .with_values_in_keys(512)
        .with_scale(192f32.powf(-0.5))
        .with_cache_type(DType::E4M3)
        .with_cache_layout(CacheLayout::Grouped)
        .with_page_size(PAGE_SIZE)
        .with_key_lists(chosen_keys)
}

pub struct Layer<E: Executor> {
    attention: Attention<E>,
    cache: Cache<E::Buffer>,
    index_pool: Tensor<E::Buffer>,
}

impl<E: Executor> Layer<E> {
    pub fn new(gpu: &Gpu<E>, config: Config, pages: usize) -> Result<Self> {
        let cache = gpu.allocate_cache(&config, pages, PageOrder::TokenMajor)?;
        let index_pool = gpu.allocate_tensor(DType::E4M3, [pages, PAGE_SIZE, 1, 128 + 4])?;
        Ok(Self { attention: Attention::new(gpu, config)?, cache, index_pool })
    }

    /// Stores the step's tokens, and gives their `[tokens, heads, 512]` results. An engine would keep the lists, the workspaces
    /// and the plan from layer to layer.
    pub fn step(&self, batch: &Batch<&E::Buffer>, new: Tokens<&E::Buffer>) -> Result<Tensor<E::Buffer>> {
        let (gpu, config, tokens) = (self.attention.gpu(), self.attention.config(), batch.tokens());
        let index_cache = Cache::with_scales_in_pages(self.index_pool.borrowed())?;
        gpu.write(&Write::new(new.latent, new.rope, batch.clone(), self.cache.borrowed()))?;
        gpu.write(
            &Write::of_keys(new.index_k, batch.clone(), index_cache.clone()).with_power_of_two_scales(true),
        )?;

        let entries = config.sparsity.expect("the config has lists").entries;
        let (lists, lens) =
            (gpu.allocate_tensor(DType::I32, [tokens, entries])?, gpu.allocate_tensor(DType::I32, [tokens])?);
        let scales = index_cache.k_token_scales.expect("the pool has scales");
        let index = Index::new(batch.clone(), new.index_q, new.weights, index_cache.k, scales)
            .with_lists(lists.borrowed())
            .with_list_lens(lens.borrowed());
        gpu.index(&index, &mut gpu.allocate(gpu.index_workspace_bytes(&index)?)?)?;

        let out = gpu.allocate_tensor(DType::BF16, [tokens, config.heads, config.value_size])?;
        let operands = self
            .cache
            .operands(new.q, out.borrowed())
            .with_key_lists(lists.borrowed())
            .with_key_list_lens(lens.borrowed());
        let mut workspace = gpu.allocate(self.attention.workspace_bytes(batch)?)?;
        self.attention.run(&self.attention.plan(batch, &mut workspace)?, &operands)?;
        Ok(out)
    }
}
