use crate::error::{require, require_at_most, require_factor, require_finite};
use crate::sparse::{Sparsity, require_lists, require_no_positions};
use crate::{Batch, Config, DType, Keys, MAX_LENGTH, Mistake, Named, Queries, Result, Scale, Tensor};

/// The most tensors of a custom score function.
pub const MAX_EXTRAS: usize = 4;

/// The tensors of one layer.
///
/// `tokens` below is one axis, or the two axes `requests, len` when queries are uniform. Axes may lie in
/// memory in any order: give the strides.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Operands<B> {
    /// `[tokens, heads, head_size]`, less the last elements if those are in `q_rope`.
    pub q: Tensor<B>,
    /// `[tokens, heads, size]`: the end of each query. What is left for `q` must be a multiple of 64.
    pub q_rope: Option<Tensor<B>>,
    /// `[pages, page_size, kv_heads, head_size]`, less the last elements if those are in `k_rope`. Dense keys are one page
    /// a request. Packed keys are one page in all, and may leave out that axis, here and below.
    pub k: Tensor<B>,
    /// `[pages, page_size, kv_heads, head_size - value_size]`, with a [`Config::rope_cache_type`].
    pub k_rope: Option<Tensor<B>>,
    /// `[pages, page_size, kv_heads]`, f32: with [`Config::token_scales`], the factor that dequantises each fp8 key, and
    /// any value in it.
    pub k_token_scales: Option<Tensor<B>>,
    /// The same for separate fp8 values.
    pub v_token_scales: Option<Tensor<B>>,
    /// `[pages, page_size, kv_heads, value_size]`, unless the values are in the keys.
    pub v: Option<Tensor<B>>,
    /// Written: `[tokens, heads, value_size]`, bf16, f16 or f32.
    pub out: Tensor<B>,
    /// Written: `[tokens, heads]`, f32.
    pub lse: Option<Tensor<B>>,
    /// `[requests, heads, queries, key positions]`, bool: true shows a key. An axis of length 1 is broadcast.
    pub mask: Option<Tensor<B>>,
    /// `[tokens, words]`, i32 or i64: bit `d` of a token's words, from the lowest, shows the key that lies `d` places
    /// after its request's first query. Keys before that query, and past the last bit, are left alone.
    ///
    /// A query's position, and that of its own key, is then the first query's plus the number of earlier queries
    /// that its words do not hide.
    pub tree_mask: Option<Tensor<B>>,
    /// Shaped like `mask`; bf16, f16 or f32: added to the scores.
    pub bias: Option<Tensor<B>>,
    /// `[tokens, heads, extent]`, bf16, f16 or f32: element `d` is added to the score of the key `d` before
    /// the query's position.
    pub relative_bias: Option<Tensor<B>>,
    /// `[heads, 2 * extent + 1]`, bf16, f16 or f32: element `extent + d` is added to the score of the key `d` after the
    /// query's position, for `d` of either sign. Keys further off take the first or the last.
    pub distance_bias: Option<Tensor<B>>,
    /// `[heads]` or `[requests, heads]`, bf16, f16 or f32: a score loses its slope times its key's distance from the query.
    pub alibi_slopes: Option<Tensor<B>>,
    /// `[heads]`, bf16, f16 or f32: the score of one more key, whose value is zero.
    pub sinks: Option<Tensor<B>>,
    /// With [`Config::sparsity`], i32 or i64: `[tokens, entries]` or `[tokens, kv_heads, entries]`; or where several queries
    /// share a list, `[requests, blocks of queries, kv_heads, entries]`. Requests and heads may be broadcast. A negative entry
    /// is skipped, and one that repeats counts twice.
    pub key_lists: Option<Tensor<B>>,
    /// Shaped like that without its last axis: how many of each list's entries count, if not all.
    pub key_list_lens: Option<Tensor<B>>,
    /// The tensors of a custom score function, of up to four axes each.
    pub extras: Vec<Tensor<B>>,
    /// The factor that dequantises queries.
    pub q_scale: Scale<B>,
    /// The factor that dequantises keys.
    pub k_scale: Scale<B>,
    /// The factor that dequantises values. If those are in the keys and it is not given, it is `k_scale`.
    pub v_scale: Scale<B>,
}

/// Writes what treats every optional tensor alike.
macro_rules! optional_tensors {
    ($($field:ident = $setter:ident),*) => {
        impl<B> Operands<B> {
            /// Separate keys and values.
            pub fn new(q: Tensor<B>, k: Tensor<B>, v: Tensor<B>, out: Tensor<B>) -> Self {
                Self { v: Some(v), ..Self::latent(q, k, out) }
            }

            /// One cache that holds both keys and values: see [`Config::with_values_in_keys`].
            pub fn latent(q: Tensor<B>, k: Tensor<B>, out: Tensor<B>) -> Self {
                let [q_scale, k_scale, v_scale] = [Scale::Host(1.0), Scale::Host(1.0), Scale::Unset];
                Self { q, k, v: None, out, $($field: None,)* extras: Vec::new(), q_scale, k_scale, v_scale }
            }

            $(
                #[doc = concat!("Sets [`Self::", stringify!($field), "`].")]
                pub fn $setter(self, $field: Tensor<B>) -> Self {
                    Self { $field: Some($field), ..self }
                }
            )*

            /// Every tensor but `out` and `lse`.
            #[doc(hidden)]
            pub fn inputs(&self) -> impl Iterator<Item = Named<'_, B>> {
                let optional = [
                    ("v", self.v.as_ref()),
                    ("q_scale", self.q_scale.device()),
                    ("k_scale", self.k_scale.device()),
                    ("v_scale", self.v_scale.device()),
                    $((stringify!($field), self.$field.as_ref()),)*
                ];
                let given = optional.into_iter().filter_map(|(name, tensor)| Some((name, tensor?)));
                let extras = self.extras.iter().map(|extra| ("extras", extra));
                [("q", &self.q), ("k", &self.k)].into_iter().chain(given.filter(|named| named.0 != "lse")).chain(extras)
            }

            /// The same operands in other buffers.
            pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> Operands<C> {
                self.map_tensors(|tensor| tensor.map(&buffer))
            }

            /// The same, where views change too.
            #[doc(hidden)]
            pub fn map_tensors<'a, C>(&'a self, moved: impl Fn(&'a Tensor<B>) -> Tensor<C>) -> Operands<C> {
                let moved = &moved;
                Operands {
                    q: moved(&self.q),
                    k: moved(&self.k),
                    v: self.v.as_ref().map(moved),
                    out: moved(&self.out),
                    $($field: self.$field.as_ref().map(moved),)*
                    extras: self.extras.iter().map(moved).collect(),
                    q_scale: self.q_scale.map_tensor(moved),
                    k_scale: self.k_scale.map_tensor(moved),
                    v_scale: self.v_scale.map_tensor(moved),
                }
            }
        }
    };
}

optional_tensors! {
    q_rope = with_q_rope,
    k_rope = with_k_rope,
    k_token_scales = with_k_token_scales,
    v_token_scales = with_v_token_scales,
    lse = with_lse,
    mask = with_mask,
    tree_mask = with_tree_mask,
    bias = with_bias,
    relative_bias = with_relative_bias,
    distance_bias = with_distance_bias,
    alibi_slopes = with_alibi_slopes,
    sinks = with_sinks,
    key_lists = with_key_lists,
    key_list_lens = with_key_list_lens
}

impl<B> Operands<B> {
    /// Sets [`Self::extras`].
    pub fn with_extras(self, extras: impl Into<Vec<Tensor<B>>>) -> Self {
        Self { extras: extras.into(), ..self }
    }

    /// Sets the three dequantisation factors.
    pub fn with_scales(self, q: impl Into<Scale<B>>, k: impl Into<Scale<B>>, v: impl Into<Scale<B>>) -> Self {
        Self { q_scale: q.into(), k_scale: k.into(), v_scale: v.into(), ..self }
    }

    /// The factor on the values, whether it was given or follows the keys'.
    #[doc(hidden)]
    pub fn value_scale(&self) -> &Scale<B> {
        if self.v.is_none() && matches!(self.v_scale, Scale::Unset) { &self.k_scale } else { &self.v_scale }
    }

    /// The cache beside `k`, if there is one, and its name.
    #[doc(hidden)]
    pub fn second_cache(&self) -> Option<Named<'_, B>> {
        self.v.as_ref().map(|v| ("v", v)).or(self.k_rope.as_ref().map(|rope| ("k_rope", rope)))
    }

    /// Checked operands, with the axis of pages that packed keys may lack.
    #[doc(hidden)]
    pub fn paged(self) -> Self {
        let paged =
            |tensor: Tensor<B>, rank| if tensor.shape.len() < rank { tensor.with_axis(0) } else { tensor };
        Self {
            k: paged(self.k, 4),
            v: self.v.map(|v| paged(v, 4)),
            k_rope: self.k_rope.map(|rope| paged(rope, 4)),
            k_token_scales: self.k_token_scales.map(|scales| paged(scales, 3)),
            v_token_scales: self.v_token_scales.map(|scales| paged(scales, 3)),
            ..self
        }
    }

    /// As much of the factor on `dot(q, k)` as the host knows.
    #[doc(hidden)]
    pub fn known_scale(&self, config: &Config) -> f32 {
        let [q, k] = [&self.q_scale, &self.k_scale].map(|scale| f64::from(scale.host().unwrap_or(1.0)));
        (f64::from(config.scale) * q * k) as f32
    }

    /// Checks types and shapes against a checked config and batch. `bytes` gives a buffer's size.
    #[doc(hidden)]
    pub fn check<C>(&self, config: &Config, batch: &Batch<C>, bytes: impl Fn(&B) -> usize) -> Result<()> {
        self.check_rows(config, batch, &bytes)?;
        self.check_cache(config, batch, &bytes)?;
        self.check_score_options(config, batch, &bytes)?;
        self.check_lists(config, batch, &bytes)?;
        for (name, scale) in
            [("q_scale", &self.q_scale), ("k_scale", &self.k_scale), ("v_scale", &self.v_scale)]
        {
            scale.check(name, [batch.requests, config.kv_heads], require_finite, &bytes)?;
        }
        require_factor("scale * q_scale * k_scale", self.known_scale(config))?;
        require_factor("v_scale", self.value_scale().host().unwrap_or(1.0))
    }

    /// The tensors that have a row for each query token.
    fn check_rows<C>(&self, config: &Config, batch: &Batch<C>, bytes: impl Fn(&B) -> usize) -> Result<()> {
        let check = |name, tensor: Option<&Tensor<B>>, types: &[DType], row: &[Option<usize>]| {
            let Some(tensor) = tensor else { return Ok(()) };
            let tokens = match batch.queries {
                Queries::Uniform { len } if tensor.shape.len() == row.len() + 2 => {
                    &[Some(batch.requests), Some(len)][..]
                }
                _ => &[Some(batch.tokens())],
            };
            tensor.check(name, types, &[tokens, row].concat(), &bytes)
        };
        let heads = Some(config.heads);
        check("q_rope", self.q_rope.as_ref(), &[config.query_type], &[heads, None])?;
        let mut q_size = config.head_size;
        if let Some(&rope) = self.q_rope.as_ref().and_then(|rope| rope.shape.last()) {
            q_size = q_size.saturating_sub(rope);
            let accepted = format_args!("some, leaving q a multiple of 64 out of {}", config.head_size);
            let holds = rope > 0 && q_size > 0 && q_size.is_multiple_of(64);
            Mistake::Shape.unless(holds, "q_rope", format_args!("{rope} elements a head"), accepted)?;
        }
        check("q", Some(&self.q), &[config.query_type], &[heads, Some(q_size)])?;
        check("out", Some(&self.out), DType::FLOATS, &[heads, Some(config.value_size)])?;
        check("lse", self.lse.as_ref(), &[DType::F32], &[heads])?;
        check("relative_bias", self.relative_bias.as_ref(), DType::FLOATS, &[heads, None])?;
        check("tree_mask", self.tree_mask.as_ref(), DType::INDICES, &[None])?;
        self.out.require_disjoint("out")?;
        self.lse.iter().try_for_each(|lse| lse.require_disjoint("lse"))
    }

    fn check_cache<C>(&self, config: &Config, batch: &Batch<C>, bytes: impl Fn(&B) -> usize) -> Result<()> {
        let [mut pages, page_size] = batch.cache_axes(Some(config.page_size));
        let mut check = |name,
                         tensor: Option<&Tensor<B>>,
                         wanted: Option<(DType, &[usize])>,
                         reasons: [&str; 2]| {
            let (Some(tensor), Some((dtype, row))) = (tensor, wanted) else {
                require(wanted.is_none(), name, "none", format_args!("a tensor, as {}", reasons[0]))?;
                return require(tensor.is_none(), name, "a tensor", format_args!("none, as {}", reasons[1]));
            };
            let shape = Vec::from_iter(
                [pages, page_size, Some(config.kv_heads)].into_iter().chain(row.iter().copied().map(Some)),
            );
            let lacks_pages = matches!(batch.keys, Keys::Packed { .. }) && tensor.shape.len() != shape.len();
            tensor.check(name, &[dtype], &shape[usize::from(lacks_pages)..], &bytes)?;
            pages = pages.or(Some(tensor.shape[0]));
            Ok(())
        };
        let Config { cache_type, head_size, value_size, rope_cache_type, .. } = *config;
        let key_size = if rope_cache_type.is_some() { value_size } else { head_size };
        let key_row = [config.cache_layout.row_len(cache_type, key_size)];
        check("k", Some(&self.k), Some((cache_type, &key_row)), [""; 2])?;
        config.cache_layout.check_strides("k", &self.k)?;

        let (value_row, rope_row) = ([value_size], [head_size.saturating_sub(value_size)]);
        let values = (!config.values_in_keys).then_some((config.stored_value_type(), &value_row[..]));
        check(
            "v",
            self.v.as_ref(),
            values,
            ["the values are not in the keys", "the values are in the keys"],
        )?;
        let reasons = ["the config has a rope_cache_type", "the config has no rope_cache_type"];
        check("k_rope", self.k_rope.as_ref(), rope_cache_type.map(|dtype| (dtype, &rope_row[..])), reasons)?;
        let reasons =
            ["the config has token_scales", "only an fp8 cache has them, under a config with token_scales"];
        let [k, v] = config.scaled_by_token().map(|is_scaled| is_scaled.then_some((DType::F32, &[][..])));
        check("k_token_scales", self.k_token_scales.as_ref(), k, reasons)?;
        check("v_token_scales", self.v_token_scales.as_ref(), v, reasons)
    }

    fn check_score_options<C>(
        &self,
        config: &Config,
        batch: &Batch<C>,
        bytes: impl Fn(&B) -> usize,
    ) -> Result<()> {
        for (name, tensor, types) in
            [("mask", &self.mask, &[DType::Bool][..]), ("bias", &self.bias, DType::FLOATS)]
        {
            let Some(tensor) = tensor else { continue };
            let queries = if let Queries::Uniform { len } = batch.queries { Some(len) } else { None };
            let leading =
                [tensor.one_or(0, batch.requests), tensor.one_or(1, config.heads), tensor.one_or(2, queries)];
            tensor.check(name, types, &[&leading[..], &[None]].concat(), &bytes)?;
            let are_all_used = batch.first_slots.is_none() && batch.query_lens.is_none();
            if let (Keys::Dense { len }, Some(offset), true) =
                (&batch.keys, batch.key_offset.host(), are_all_used)
            {
                let positions = (len * batch.key_stride + 1).saturating_sub(batch.key_stride);
                require_cover(name, tensor, queries.unwrap_or(1), positions + offset as usize)?;
            }
        }
        let heads = Some(config.heads);
        if let Some(slopes) = &self.alibi_slopes {
            slopes.check_by_head("alibi_slopes", DType::FLOATS, batch.requests, heads, &bytes)?;
        }
        self.sinks.iter().try_for_each(|sinks| sinks.check("sinks", DType::FLOATS, &[heads], &bytes))?;
        if let Some(bias) = &self.distance_bias {
            bias.check("distance_bias", DType::FLOATS, &[heads, None], &bytes)?;
            let (len, accepted) = (bias.shape[1], format_args!("an odd number, below {MAX_LENGTH}"));
            let given = format_args!("{len} distances");
            Mistake::Shape.unless(len % 2 == 1 && len < MAX_LENGTH, "distance_bias", given, accepted)?;
        }
        require_at_most("extras", self.extras.len(), MAX_EXTRAS)?;
        let types = [DType::FLOATS, DType::INDICES, &[DType::Bool]].concat();
        self.extras.iter().enumerate().try_for_each(|(i, extra)| {
            extra.check(&format!("extras[{i}]"), &types, &[None; 4][..extra.shape.len().min(4)], &bytes)
        })
    }
}

/// Refuses a mask or bias that has no element for some of a request's queries and key positions.
pub(crate) fn require_cover<B>(name: &str, tensor: &Tensor<B>, queries: usize, keys: usize) -> Result<()> {
    let covers = |axis: usize, len| tensor.shape[axis] == 1 || tensor.shape[axis] >= len;
    let holds = queries == 0 || keys == 0 || (covers(2, queries) && covers(3, keys));
    let accepted = format_args!("room for {queries} queries and {keys} key positions");
    Mistake::Shape.unless(holds, name, format_args!("shape {:?}", tensor.shape), accepted)
}

impl<B> Operands<B> {
    fn check_lists<C>(&self, config: &Config, batch: &Batch<C>, bytes: impl Fn(&B) -> usize) -> Result<()> {
        let (Some(lists), Some(Sparsity { entries, queries, .. })) = (&self.key_lists, config.sparsity)
        else {
            require(
                config.sparsity.is_none(),
                "key_lists",
                "none",
                "a tensor, as the config has a sparsity",
            )?;
            let is_given = self.key_lists.is_some() || self.key_list_lens.is_some();
            return require(!is_given, "key_lists", "a tensor", "none, as the config has no sparsity");
        };
        let heads = lists.one_or(lists.shape.len().saturating_sub(2), config.kv_heads);
        let uniform = if let Queries::Uniform { len } = batch.queries { Some(len) } else { None };
        let leading = match (queries, lists.shape.len(), uniform) {
            (1, 2, _) => vec![Some(batch.tokens())],
            (1, 4, Some(len)) => vec![Some(batch.requests), Some(len), heads],
            (1, ..) => vec![Some(batch.tokens()), heads],
            _ => vec![lists.one_or(0, batch.requests), None, heads],
        };
        lists.check("key_lists", DType::INDICES, &[&leading[..], &[Some(entries)]].concat(), &bytes)?;
        if let Some(lens) = &self.key_list_lens {
            let shape = Vec::from_iter(lists.shape[..leading.len()].iter().copied().map(Some));
            lens.check("key_list_lens", DType::INDICES, &shape, &bytes)?;
        }
        if queries > 1 {
            require_lists(
                lists,
                uniform.filter(|_| batch.query_lens.is_none()).unwrap_or(1).min(batch.tokens()),
                queries,
            )?;
        }
        if !matches!(batch.keys, Keys::Slots) {
            return Ok(());
        }
        require_no_positions(&[
            ("mask", self.mask.is_some()),
            ("tree_mask", self.tree_mask.is_some()),
            ("bias", self.bias.is_some()),
            ("relative_bias", self.relative_bias.is_some()),
            ("distance_bias", self.distance_bias.is_some()),
            ("alibi_slopes", self.alibi_slopes.is_some()),
            ("extras", !self.extras.is_empty()),
        ])
    }
}
