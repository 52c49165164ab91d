//! The checks of a write that read no element.

use super::{Part, Rope, Slots, Write};
use crate::error::{require, require_at_most, require_positive};
use crate::layout::{require_grouped_sizes, require_part_size};
use crate::limits::MAX_ROWS;
use crate::{CacheLayout, DType, Keys, MAX_LENGTH, Mistake, Place, Result, Scale, Tensor, require_apart};

const MAX_SIZE: usize = 1 << 12;
/// A row with a norm or a scale of its own is held in registers.
const MAX_HELD_SIZE: usize = 1 << 10;

impl<B> Write<B> {
    /// Checks types and shapes, reading no element. `bytes` gives a buffer's size.
    #[doc(hidden)]
    pub fn check(&self, bytes: impl Fn(&B) -> usize) -> Result<()> {
        self.check_tokens(&bytes)?;
        let pages = self.check_slots(&bytes)?;
        self.check_cache(pages, &bytes)?;
        self.rope.iter().try_for_each(|rope| self.check_rope(rope, &bytes))?;
        self.parts().iter().try_for_each(|part| self.check_part(part, &bytes))
    }

    fn check_tokens(&self, bytes: impl Fn(&B) -> usize) -> Result<()> {
        let Self { k, v, .. } = self;
        let names = if self.cache.v.is_some() { ["k", "v"] } else { ["latent", "rope"] };
        k.check(names[0], DType::QUERIES, &[None; 3], &bytes)?;
        let (tokens, kv_heads) = (k.shape[0], k.shape[1]);
        require_at_most("tokens * kv_heads", tokens.max(1).saturating_mul(kv_heads.max(1)), MAX_LENGTH)?;
        v.check(names[1], DType::QUERIES, &[Some(tokens), Some(kv_heads), None], &bytes)?;
        let Some([q, out]) = &self.q else {
            let is_unscaled =
                self.q_scale.device().is_none() && self.q_scale.host().is_none_or(|scale| scale == 1.0);
            require(is_unscaled, "q_scale", "a scale", "none or 1, as there are no queries")?;
            return require(self.q_norm.is_none(), "q_norm", "a norm", "none, as there are no queries");
        };
        q.check("q", DType::QUERIES, &[Some(tokens), None, None], &bytes)?;
        let (heads, accepted) = (q.shape[1], format_args!("a multiple of the {kv_heads} KV heads"));
        require(heads > 0 && heads.is_multiple_of(kv_heads), "heads", heads, accepted)?;
        require_at_most("tokens * heads", tokens.max(1).saturating_mul(heads), MAX_ROWS)?;
        out.check("q's output", DType::QUERIES, &[tokens, heads, q.shape[2]].map(Some), &bytes)
    }

    /// Gives the (pages, slots in each) that the cache must have.
    fn check_slots(&self, bytes: impl Fn(&B) -> usize) -> Result<[Option<usize>; 2]> {
        let tokens = self.k.shape[0];
        match &self.slots {
            Slots::Listed(slots) => {
                slots.check("slots", DType::INDICES, &[Some(tokens)], bytes).map(|()| [None; 2])
            }
            Slots::Derived(batch) => {
                batch.check_for(1, self.cache.layout, bytes)?;
                require(
                    !matches!(batch.keys, Keys::Slots),
                    "slots",
                    "a batch of Keys::Slots",
                    "one whose keys have positions",
                )?;
                let given = format_args!("a batch of {} tokens", batch.tokens());
                Mistake::Shape.unless(
                    batch.tokens() == tokens,
                    "slots",
                    given,
                    format_args!("the {tokens} new ones"),
                )?;
                Ok(batch.cache_axes(None))
            }
        }
    }

    fn check_cache(&self, [pages, page_size]: [Option<usize>; 2], bytes: impl Fn(&B) -> usize) -> Result<()> {
        let (Self { cache, .. }, kv_heads) = (self, self.k.shape[1]);
        let (first, second) = (self.k.shape[2], self.v.shape[2]);
        let is_joined = cache.v.is_none() && cache.k_rope.is_none();
        let names =
            if cache.v.is_some() { ["head_size", "value_size"] } else { ["latent size", "rope size"] };
        let has_only_keys = is_joined && second == 0 && cache.layout == CacheLayout::Plain;
        if cache.layout == CacheLayout::Grouped {
            let is_alone = is_joined && cache.k_token_scales.is_none();
            require(is_alone, "cache_layout", "grouped", "plain, as the cache has several tensors")?;
            require_grouped_sizes(names, [first, second])?;
        }
        for (name, size) in names.into_iter().zip([first, second]).take(if has_only_keys { 1 } else { 2 }) {
            require((1..=MAX_SIZE).contains(&size), name, size, format_args!("1 to {MAX_SIZE}"))?;
            if cache.layout == CacheLayout::Shuffled {
                require(is_joined, "cache_layout", "shuffled", "plain, as the cache has two tensors")?;
                require_part_size(name, size)?;
            }
        }
        let has_both = cache.v.is_some() && cache.k_rope.is_some();
        require(!has_both, "k_rope", "a tensor", "none, as the values are not in the keys")?;
        if cache.v.is_none() {
            let is_unset = matches!(self.v_scale, Scale::Unset)
                || self.v_scale.host() == self.k_scale.host().or(Some(1.0));
            require(
                is_unset,
                "v_scale",
                "a scale of its own",
                "Scale::Unset, as k_scale serves all of an MLA cache",
            )?;
            require(
                cache.v_token_scales.is_none(),
                "v_token_scales",
                "a tensor",
                "none, as the values are in the keys",
            )?;
        }

        let (name, types) = (self.outputs()[0].0, if is_joined { DType::CACHES } else { DType::QUERIES });
        let row = cache.layout.row_len(cache.k.dtype, if is_joined { first + second } else { first });
        cache.k.check(name, types, &[pages, page_size, Some(kv_heads), Some(row)], &bytes)?;
        let rows = [cache.k.shape[0], cache.k.shape[1], kv_heads, second].map(Some);
        cache.layout.check("cache_layout", cache.k.dtype, cache.k.shape[1])?;
        cache.layout.check_strides(name, &cache.k)?;
        let least = usize::from(page_size.is_none());
        let accepted = format_args!("{least} to {MAX_LENGTH}");
        require((least..=MAX_LENGTH).contains(&cache.k.shape[1]), "page_size", cache.k.shape[1], accepted)?;
        for (name, tensor, types, rank) in [
            ("v_cache", &cache.v, DType::QUERIES, 4),
            ("k_rope", &cache.k_rope, DType::QUERIES, 4),
            ("k_token_scales", &cache.k_token_scales, &[DType::F32], 3),
            ("v_token_scales", &cache.v_token_scales, &[DType::F32], 3),
        ] {
            tensor.iter().try_for_each(|tensor| tensor.check(name, types, &rows[..rank], &bytes))?;
        }
        self.outputs().into_iter().try_for_each(|(name, output)| output.require_disjoint(name))
    }

    fn check_rope(&self, Rope { table, positions, .. }: &Rope<B>, bytes: impl Fn(&B) -> usize) -> Result<()> {
        table.check("rope table", DType::FLOATS, &[None; 2], &bytes)?;
        let keys = if self.has_rope_part() { &self.v } else { &self.k };
        let most = self.q.as_ref().map_or(usize::MAX, |[q, _]| q.shape[2]).min(keys.shape[2]);
        let holds =
            table.shape[0] > 0 && (2..=most).contains(&table.shape[1]) && table.shape[1].is_multiple_of(2);
        let accepted = format_args!("some rows of an even length, up to {most}");
        Mistake::Shape.unless(holds, "rope table", format_args!("shape {:?}", table.shape), accepted)?;
        match positions {
            Some(positions) => positions.check("positions", DType::INDICES, &[Some(self.k.shape[0])], bytes),
            None => {
                require(self.slots.batch().is_some(), "positions", "none", "a list, as the slots are listed")
            }
        }
    }

    fn check_part(&self, part: &Part<B>, bytes: impl Fn(&B) -> usize) -> Result<()> {
        let most = if part.norm.is_some() || part.token_scales.is_some() { MAX_HELD_SIZE } else { MAX_SIZE };
        for segment in &part.segments {
            let ((name, tokens), (target_name, target)) = (segment.tokens, segment.target);
            let (size, accepted) = (tokens.shape[2], format_args!("1 to {most}"));
            Mistake::Shape.unless(
                (1..=most).contains(&size),
                name,
                format_args!("heads of {size}"),
                accepted,
            )?;
            let widens = target.dtype == DType::F32 && tokens.dtype != DType::F32;
            let accepted = format_args!("none wider than the new tokens' {}", tokens.dtype);
            Mistake::Type.unless(!widens, target_name, "type f32", accepted)?;
        }
        let (tokens, target) = (part.segments[0].tokens.1, part.segments[0].target.1);
        if let Some(norm) = part.norm {
            let name = if part.is_cached { "k_norm" } else { "q_norm" };
            require_positive(&format!("{name}.epsilon"), norm.epsilon)?;
            let check = |weight: &Tensor<B>| {
                weight.check(&format!("{name}.weight"), DType::FLOATS, &[Some(tokens.shape[2])], &bytes)
            };
            norm.weight.iter().try_for_each(check)?;
        }
        if let Some((name, _)) = part.token_scales {
            Mistake::Type.unless(
                target.dtype.is_fp8(),
                name,
                format_args!("a cache of {}", target.dtype),
                "fp8",
            )?;
        }
        let requests = self.slots.batch().map_or(1, |batch| batch.requests);
        part.scale.1.check(part.scale.0, [requests, self.k.shape[1]], require_positive, &bytes)
    }

    /// Refuses outputs that overlap each other or an input, unless no token is written.
    #[doc(hidden)]
    pub fn require_apart(&self, place: impl Fn(&B) -> Option<Place>) -> Result<()> {
        let mut inputs = Vec::from_iter(self.slots.list().map(|slots| ("slots", slots)));
        inputs.extend(self.slots.batch().into_iter().flat_map(|batch| batch.tensors()));
        for part in self.parts() {
            inputs.extend(part.segments.iter().map(|segment| segment.tokens));
            inputs.extend(part.scale.1.device().map(|scale| (part.scale.0, scale)));
            inputs.extend(part.norm.and_then(|norm| Some(("a norm's weight", norm.weight.as_ref()?))));
        }
        if let Some(rope) = &self.rope {
            inputs.push(("rope table", &rope.table));
            inputs.extend(rope.positions.as_ref().map(|positions| ("positions", positions)));
        }
        if self.k.is_empty() { Ok(()) } else { require_apart(&self.outputs(), inputs, place) }
    }
}
