//! Writes of new tokens into a cache.

mod check;
mod short;

use crate::{Batch, Cache, Named, Scale, Tensor};
pub use short::{Append, MlaWrite};

/// Where new tokens go.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "a write holds just one")]
pub enum Slots<B> {
    /// `[tokens]`, i32 or i64. Slot `n` is token `n % page_size` of page `n / page_size`. A token with a negative slot is
    /// skipped; no other slot may repeat.
    Listed(Tensor<B>),
    /// The tokens are this batch's queries, and each becomes the key that has its position. So the lengths already count
    /// them. A token that has no such key is skipped: padding, or one for another shard.
    Derived(Batch<B>),
}

impl<B> From<Tensor<B>> for Slots<B> {
    fn from(slots: Tensor<B>) -> Self {
        Self::Listed(slots)
    }
}

impl<B> From<Batch<B>> for Slots<B> {
    fn from(batch: Batch<B>) -> Self {
        Self::Derived(batch)
    }
}

impl<B> Slots<B> {
    /// The list, if they are listed.
    pub fn list(&self) -> Option<&Tensor<B>> {
        if let Self::Listed(slots) = self { Some(slots) } else { None }
    }

    /// The batch, if they are derived.
    pub fn batch(&self) -> Option<&Batch<B>> {
        if let Self::Derived(batch) = self { Some(batch) } else { None }
    }
}

/// RMSNorm of each head: `x * weight / sqrt(mean(x * x) + epsilon)`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Norm<B> {
    /// `[size]`, bf16, f16 or f32. Without it, every weight is 1.
    pub weight: Option<Tensor<B>>,
    /// At least 1.2e-38.
    pub epsilon: f32,
}

impl<B> Norm<B> {
    /// With a weight, or with `None`.
    pub fn new(weight: impl Into<Option<Tensor<B>>>, epsilon: f32) -> Self {
        Self { weight: weight.into(), epsilon }
    }

    fn map_tensor<'a, C>(&'a self, moved: impl Fn(&'a Tensor<B>) -> Tensor<C>) -> Norm<C> {
        Norm::new(self.weight.as_ref().map(moved), self.epsilon)
    }
}

/// Which two of `size` elements RoPE turns by its `i`th angle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pairing {
    /// `i` and `i + size / 2`, as in GPT-NeoX and Llama.
    Halves,
    /// `2 * i` and `2 * i + 1`, as in GPT-J and DeepSeek.
    Neighbours,
}

/// RoPE: a pair `(x, y)` becomes `(x * cos - y * sin, y * cos + x * sin)`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rope<B> {
    /// `[positions, size]`, bf16, f16 or f32: the `size / 2` cosines of each position, and then its sines. So many of a
    /// head's first elements are turned, or in MLA of its last.
    pub table: Tensor<B>,
    /// Which are turned together.
    pub pairing: Pairing,
    /// `[tokens]`, i32 or i64. With [`Slots::Derived`] they may be left to the batch.
    pub positions: Option<Tensor<B>>,
}

impl<B> Rope<B> {
    /// At the positions that the write's batch gives.
    pub fn new(table: Tensor<B>, pairing: Pairing) -> Self {
        Self { table, pairing, positions: None }
    }

    /// Sets [`Self::positions`].
    pub fn with_positions(self, positions: Tensor<B>) -> Self {
        Self { positions: Some(positions), ..self }
    }
}

/// All that lies between a layer's projections and its attention, in one launch. Queries and keys get their norm, then
/// RoPE; all are divided by their scales and rounded once; and keys and values go into the cache.
///
/// ```
/// use attn_spec::{Batch, Cache, DType, Norm, Pairing, Rope, Tensor, Write};
///
/// # let (qkv, q_out, keys, values, weight, angles) = ((), (), (), (), (), ());
/// let bf16 = |buffer, shape: &[usize]| Tensor::new(buffer, DType::BF16, shape);
/// // Ten tokens of one request, in a projection that holds 32 query, 8 key and 8 value heads of 128.
/// let heads = |first: usize, count| bf16(qkv, &[10, count, 128]).with_strides([48 * 128, 128, 1]).with_offset(first * 128);
/// let cache = Cache::new(bf16(keys, &[1, 10, 8, 128]), bf16(values, &[1, 10, 8, 128]));
/// let write = Write::new(heads(32, 8), heads(40, 8), Batch::dense(1, 10, 10), cache)
///     .with_queries(heads(0, 32), bf16(q_out, &[10, 32, 128]))
///     .with_k_norm(Norm::new(bf16(weight, &[128]), 1e-6))
///     .with_rope(Rope::new(bf16(angles, &[4096, 128]), Pairing::Halves));
/// assert!(write.q.is_some());
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Write<B> {
    /// `[tokens, kv_heads, size]`, bf16, f16, f32 or fp8: the keys, or for an MLA cache the latents.
    pub k: Tensor<B>,
    /// `[tokens, kv_heads, size]`, likewise: the values, or for an MLA cache the RoPE keys.
    pub v: Tensor<B>,
    /// Where they go.
    pub slots: Slots<B>,
    /// Written, with any scales for each token. Only f32 tokens can fill an f32 cache.
    pub cache: Cache<B>,
    /// `[tokens, heads, size]`: the queries, and where they are written, in any of those types. Tokens that are skipped
    /// have theirs written too.
    pub q: Option<[Tensor<B>; 2]>,
    /// The norm of the queries.
    pub q_norm: Option<Norm<B>>,
    /// The norm of `k`.
    pub k_norm: Option<Norm<B>>,
    /// For queries and keys.
    pub rope: Option<Rope<B>>,
    /// The factor that dequantises the written queries: they are multiplied by its reciprocal. Only with derived slots
    /// can it differ by request.
    pub q_scale: Scale<B>,
    /// The same for the keys, and for all of an MLA cache.
    pub k_scale: Scale<B>,
    /// The same for separate values.
    pub v_scale: Scale<B>,
    /// Whether the scales that it computes are rounded up to powers of two, as models that were trained with UE8M0 want.
    pub power_of_two_scales: bool,
}

impl<B> Write<B> {
    /// One that only copies.
    pub fn new(k: Tensor<B>, v: Tensor<B>, slots: impl Into<Slots<B>>, cache: Cache<B>) -> Self {
        let [q_scale, k_scale, v_scale] = [(); 3].map(|()| Scale::Unset);
        Self {
            k,
            v,
            slots: slots.into(),
            cache,
            q: None,
            q_norm: None,
            k_norm: None,
            rope: None,
            q_scale,
            k_scale,
            v_scale,
            power_of_two_scales: false,
        }
    }

    /// One of keys alone, as for an [indexer](crate::Index)'s cache. Its `v` has rows of nothing.
    pub fn of_keys(k: Tensor<B>, slots: impl Into<Slots<B>>, cache: Cache<B>) -> Self
    where
        B: Clone,
    {
        let mut nothing = k.clone();
        nothing.shape.last_mut().into_iter().for_each(|size| *size = 0);
        Self::new(k, nothing, slots, cache)
    }

    /// Sets [`Self::power_of_two_scales`].
    pub fn with_power_of_two_scales(self, power_of_two_scales: bool) -> Self {
        Self { power_of_two_scales, ..self }
    }

    /// Also takes `q` to `out`.
    pub fn with_queries(self, q: Tensor<B>, out: Tensor<B>) -> Self {
        Self { q: Some([q, out]), ..self }
    }

    /// Sets [`Self::q_norm`].
    pub fn with_q_norm(self, norm: Norm<B>) -> Self {
        Self { q_norm: Some(norm), ..self }
    }

    /// Sets [`Self::k_norm`].
    pub fn with_k_norm(self, norm: Norm<B>) -> Self {
        Self { k_norm: Some(norm), ..self }
    }

    /// Sets [`Self::rope`].
    pub fn with_rope(self, rope: Rope<B>) -> Self {
        Self { rope: Some(rope), ..self }
    }

    /// Sets the three dequantisation factors.
    pub fn with_scales(self, q: impl Into<Scale<B>>, k: impl Into<Scale<B>>, v: impl Into<Scale<B>>) -> Self {
        Self { q_scale: q.into(), k_scale: k.into(), v_scale: v.into(), ..self }
    }

    /// The same write in other buffers.
    pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> Write<C> {
        self.map_tensors(|tensor| tensor.map(&buffer))
    }

    /// The same, where views change too.
    #[doc(hidden)]
    pub fn map_tensors<'a, C>(&'a self, moved: impl Fn(&'a Tensor<B>) -> Tensor<C>) -> Write<C> {
        let moved = &moved;
        Write {
            k: moved(&self.k),
            v: moved(&self.v),
            slots: match &self.slots {
                Slots::Listed(slots) => moved(slots).into(),
                Slots::Derived(batch) => batch.map_tensors(moved).into(),
            },
            cache: self.cache.map_tensors(moved),
            q: self.q.as_ref().map(|both| both.each_ref().map(moved)),
            q_norm: self.q_norm.as_ref().map(|norm| norm.map_tensor(moved)),
            k_norm: self.k_norm.as_ref().map(|norm| norm.map_tensor(moved)),
            rope: self.rope.as_ref().map(|rope| Rope {
                table: moved(&rope.table),
                pairing: rope.pairing,
                positions: rope.positions.as_ref().map(moved),
            }),
            q_scale: self.q_scale.map_tensor(moved),
            k_scale: self.k_scale.map_tensor(moved),
            v_scale: self.v_scale.map_tensor(moved),
            power_of_two_scales: self.power_of_two_scales,
        }
    }

    /// A checked write, with any cache of the grouped layout [as plain views](Cache::ungrouped).
    #[doc(hidden)]
    pub fn ungrouped(self) -> Self
    where
        B: Clone,
    {
        Self { cache: self.cache.ungrouped(), ..self }
    }

    /// Whether `v` is the end of each key, and so what RoPE turns. The ranks must have been checked.
    #[doc(hidden)]
    pub fn has_rope_part(&self) -> bool {
        self.cache.v.is_none() && self.v.shape[2] > 0
    }

    /// The queries if there are any, the keys, and any separate values, of a write whose ranks have been checked.
    #[doc(hidden)]
    pub fn parts(&self) -> Vec<Part<'_, B>> {
        let Self { k, v, cache, .. } = self;
        let turned = self.rope.as_ref().map(|rope| rope.table.shape[1]);
        let (is_mla, has_rope_part) = (cache.v.is_none(), self.has_rope_part());
        let turned_from = |tokens: &Tensor<B>| {
            turned.map(|size| if has_rope_part { tokens.shape[2].saturating_sub(size) } else { 0 })
        };
        let segment = |tokens, target, turned_from| Segment { tokens, target, first_column: 0, turned_from };
        let scales = |name, scales| Some((name, Option::as_ref(scales)?));

        let queries = self.q.as_ref().map(|[q, out]| Part {
            segments: vec![segment(("q", q), ("q's output", out), turned_from(q))],
            is_cached: false,
            norm: self.q_norm.as_ref(),
            scale: ("q_scale", &self.q_scale),
            token_scales: None,
        });
        let k_cache = (if is_mla { "cache" } else { "k_cache" }, &cache.k);
        let mut keys = Part {
            segments: vec![segment(("k", k), k_cache, turned_from(k))],
            is_cached: true,
            norm: self.k_norm.as_ref(),
            scale: (if is_mla { "scale" } else { "k_scale" }, &self.k_scale),
            token_scales: scales("k_token_scales", &cache.k_token_scales),
        };
        if has_rope_part {
            let rope = match &cache.k_rope {
                Some(apart) => segment(("rope", v), ("k_rope", apart), turned_from(v)),
                None => Segment { first_column: k.shape[2], ..segment(("rope", v), k_cache, turned_from(v)) },
            };
            keys.segments = vec![segment(("latent", k), k_cache, None), rope];
        }
        let values = cache.v.as_ref().map(|target| Part {
            segments: vec![segment(("v", v), ("v_cache", target), None)],
            is_cached: true,
            norm: None,
            scale: ("v_scale", &self.v_scale),
            token_scales: scales("v_token_scales", &cache.v_token_scales),
        });
        queries.into_iter().chain([keys]).chain(values).collect()
    }

    /// Every tensor that is written: the caches, their scales, and the queries.
    #[doc(hidden)]
    pub fn outputs(&self) -> Vec<Named<'_, B>> {
        let Cache { k, v, k_rope, k_token_scales, v_token_scales, .. } = &self.cache;
        let all = [
            (if v.is_some() { "k_cache" } else { "cache" }, Some(k)),
            ("v_cache", v.as_ref()),
            ("k_rope", k_rope.as_ref()),
            ("k_token_scales", k_token_scales.as_ref()),
            ("v_token_scales", v_token_scales.as_ref()),
            ("q's output", self.q.as_ref().map(|[_, out]| out)),
        ];
        all.into_iter().filter_map(|(name, tensor)| Some((name, tensor?))).collect()
    }
}

/// The queries, the keys or the values of a [`Write`]. A row is one token's head.
#[derive(Debug)]
pub struct Part<'a, B> {
    /// What a row is made of: one, or in MLA's keys two.
    pub segments: Vec<Segment<'a, B>>,
    /// Whether rows go to their tokens' slots.
    pub is_cached: bool,
    /// That of the first segment.
    pub norm: Option<&'a Norm<B>>,
    /// With its name.
    pub scale: (&'static str, &'a Scale<B>),
    /// Where each row's own scale goes; or with a fourth axis, those of the groups of its first segment.
    pub token_scales: Option<Named<'a, B>>,
}

/// Some columns of a [`Part`].
#[derive(Debug)]
pub struct Segment<'a, B> {
    /// Where they come from.
    pub tokens: Named<'a, B>,
    /// Where they go.
    pub target: Named<'a, B>,
    /// The place of the first in the target's rows.
    pub first_column: usize,
    /// The first that RoPE turns.
    pub turned_from: Option<usize>,
}
