//! Lists of keys, and random calls of what makes them.

use super::recipe::Recipe;
use super::{Generator, POISON, case, indices};
use attn_cases::{Case, Operation, UNWRITTEN};
use attn_launch::host::Request;
use attn_launch::{Cache, CacheLayout, Config, DType, Index, Keys, Queries, Tensor, TopK, Write};

/// (queries, keys) of a block. Consecutive seeds take turns.
const BLOCKS: [(usize, usize); 8] = [(1, 1), (16, 128), (1, 1), (1, 64), (5, 3), (1, 1), (64, 32), (3, 384)];

impl Generator {
    /// Lists of which `entry` gives the live entries, by the list's index. What lies past a length is out of range.
    fn lists(
        &mut self,
        shape: &[usize],
        mut entry: impl FnMut(&mut Self, &[usize]) -> Option<usize>,
    ) -> [Option<Tensor<usize>>; 2] {
        let (dtypes, (entries, leading)) =
            ([(); 2].map(|()| self.pick(&[DType::I32, DType::I32, DType::I64])), shape.split_last().unwrap());
        let lists = self.tensor(dtypes[0], shape, shape.len(), 1, UNWRITTEN);
        let lens = self.rng.bool().then(|| self.tensor(dtypes[1], leading, leading.len(), 1, POISON));
        for at in indices(leading) {
            let (some, gaps) = (self.rng.usize(..=*entries), self.pick(&[0, 0, 0, 1, 1, 9, 10]));
            let len = lens.as_ref().map_or(*entries, |_| self.pick(&[some, some, *entries]));
            lens.iter().for_each(|lens| self.set(lens, &at, len as f64));
            for n in 0..len {
                let (live, skipped) =
                    (entry(self, &at).filter(|_| self.rng.u8(..10) >= gaps), self.pick(&[-1.0, -1.0, -2e9]));
                self.set(&lists, &[&at[..], &[n]].concat(), live.map_or(skipped, |entry| entry as f64));
            }
        }
        [Some(lists), lens]
    }

    /// Small whole numbers, whose products and sums are exact everywhere, and often tie.
    fn fill_exactly(&mut self, tensor: &Tensor<usize>, at: &[usize], choices: &[f64]) {
        for rest in indices(&tensor.shape[at.len()..]) {
            let value = self.pick(choices);
            self.set(tensor, &[at, &rest].concat(), value);
        }
    }

    fn chosen(&mut self, rows: usize, entries: usize) -> (Tensor<usize>, Option<Tensor<usize>>) {
        let lists = self.tensor(DType::I32, &[rows, entries], 1, 1, UNWRITTEN);
        (lists, self.rng.bool().then(|| self.tensor(DType::I32, &[rows], 1, 1, UNWRITTEN)))
    }
}

/// A case of attention, in which each query visits only some keys.
pub fn with_lists(attention: Case, seed: u64) -> Case {
    case(seed, |generator| {
        let Case { buffers, operation: Operation::Attend { config, batch, mut operands } } = attention else {
            unreachable!()
        };
        let (host, cache) = (batch.map(|id| &buffers.0[*id][..]), [operands.k.shape[0], config.page_size]);
        let requests =
            Vec::from_iter((0..batch.requests).map(|number| Request::read(&host, number, cache).unwrap()));
        let requests = Vec::from_iter(requests.into_iter().map(|request| (request.tokens, request.kv_len)));
        generator.buffers = buffers;

        let (queries, keys) = BLOCKS[seed as usize % BLOCKS.len()];
        let most = if config.batch_invariant { 4500 } else { generator.pick(&[40, 300, 300, 1100]) };
        let (entries, heads) = ((most / keys).max(2), generator.pick(&[1, config.kv_heads, config.kv_heads]));
        let longest = requests.iter().map(|request| request.0.len()).max().unwrap();
        let shape = match (queries, &batch.queries) {
            (2.., _) => vec![batch.requests, longest.div_ceil(queries).max(1), heads, entries],
            (_, Queries::Uniform { len }) if generator.rng.bool() => {
                vec![batch.requests, *len, heads, entries]
            }
            _ if heads == 1 && generator.rng.bool() => vec![batch.tokens(), entries],
            _ => vec![batch.tokens(), heads, entries],
        };
        [operands.key_lists, operands.key_list_lens] = generator.lists(&shape, |generator, at| {
            let owner = if at.len() == 3 {
                requests.get(at[0])
            } else {
                requests.iter().find(|request| request.0.contains(&at[0]))
            };
            // The lists of the padding are never read.
            let blocks = owner.map_or(1 << 30, |request| request.1.div_ceil(keys));
            (blocks > 0).then(|| generator.rng.usize(..blocks))
        });
        Operation::Attend { config: config.with_block_lists(entries, queries, keys), batch, operands }
    })
}

/// Two requests of so many queries, which list slots of a cache that is NaN wherever they do not point.
pub fn by_slot(config: Config, queries: usize, entries: usize) -> Case {
    let Case { buffers, operation } = super::plain(config, queries, 200);
    case(1, |generator| {
        let Operation::Attend { config, mut batch, mut operands } = operation else { unreachable!() };
        let host = batch.map(|id| &buffers.0[*id][..]);
        let request = Request::read(&host, 0, [operands.k.shape[0], config.page_size]).unwrap();
        let slot = |key| {
            request
                .locate(key, usize::MAX)
                .map(|(page, slots)| page * config.page_size + slots.start)
                .unwrap()
        };
        let slots = Vec::from_iter((0..request.kv_len).map(slot));
        (generator.buffers, batch.keys) = (buffers, Keys::Slots);
        [operands.key_lists, operands.key_list_lens] =
            generator.lists(&[2 * queries, entries], |generator, _| Some(generator.pick(&slots)));
        Operation::Attend { config: config.with_key_lists(entries), batch, operands }
    })
}

/// Unless its numbers `are_exact`, it keeps its scores and makes no lists.
pub fn index(seed: u64, are_exact: bool) -> Case {
    case(seed, |g| {
        let (heads, size) =
            [(64, 128), (32, 128), (5, 48), (64, 128), (100, 16), (33, 64)][seed as usize % 6];
        let config =
            Config::new(DType::E4M3, 4, 1, 16 * size).with_page_size(g.pick(&[1, 16, 24, 64, 64, 256]));
        let (batch, sizes) =
            g.batch(&Recipe::draw(seed).without(&["spans", "invariant", "shared pages"]), &config);
        let (tokens, [pages, page_size]) = (batch.tokens(), sizes.pages);
        let (q, weights) = (
            g.rows(DType::E4M3, &[tokens, heads, size], 16, POISON),
            g.tensor(DType::F32, &[tokens, heads], 2, 1, POISON),
        );
        let k = g.rows(DType::E4M3, &[pages, page_size, 1, size], 16, POISON);
        let scales = g.tensor(DType::F32, &[pages, page_size, 1], 3, 1, POISON);
        let stored = sizes.slots.iter().flat_map(|slot| [(&k, &slot[..]), (&scales, &slot[..])]);
        for (tensor, at) in [(&q, &[][..]), (&weights, &[][..])].into_iter().chain(stored) {
            match are_exact {
                true => g.fill_exactly(tensor, at, &[-2.0, -1.0, 0.0, 0.0, 0.0, 1.0, 2.0]),
                false => g.fill(tensor, at, 3.0),
            }
        }
        let (columns, entries) =
            (batch.keys.capacity(page_size) + g.rng.usize(..9), g.pick(&[1, 16, 100, 2048]));
        let mut index = Index::new(batch, q, weights, k, scales);
        index.scores =
            (!are_exact || g.one_in(3)).then(|| g.tensor(DType::F32, &[tokens, columns], 1, 1, UNWRITTEN));
        if are_exact {
            let (lists, lens) = g.chosen(tokens, entries);
            (index.lists, index.list_lens) = (Some(lists), lens);
        }
        Operation::Index(index)
    })
}

/// Each row has another kind of scores.
pub fn top_k(seed: u64) -> Case {
    case(seed, |g| {
        let (columns, entries) =
            [(5000, 2048), (40_000, 2048), (33, 64), (9000, 1), (0, 3), (700, 699)][seed as usize % 6];
        let scores = g.tensor(DType::F32, &[7, columns], 1, 1, POISON);
        let specials = [f64::NEG_INFINITY, f64::INFINITY, f64::NAN, 0.0, -0.0, 1e-42, -1e-42, -3e38];
        for at in indices(&scores.shape) {
            let value = match at[0] {
                0 => 20.0 * g.rng.f64() - 10.0,
                1 => f64::from(g.rng.i8(-3..3)),
                2 => 1.5,
                // These differ only in their last bits.
                3 => -1.0 - f64::from(g.rng.u16(..3000)) * f64::from(f32::EPSILON),
                4 => g.pick(&specials),
                5 if g.one_in(30) => -g.rng.f64(),
                5 => f64::NEG_INFINITY,
                _ => at[1] as f64,
            };
            g.set(&scores, &at, value);
        }
        let lens = Vec::from_iter((0..7).map(|_| columns - g.rng.usize(..=columns / 2)));
        let (lists, list_lens) = g.chosen(7, entries);
        let mut top_k = TopK::new(scores, lists);
        (top_k.lens, top_k.list_lens) = ((seed / 6 % 2 == 1).then(|| g.list(&lens)), list_lens);
        Operation::TopK(top_k)
    })
}

/// A write into a cache of the grouped layout.
pub fn grouped_write(seed: u64) -> Case {
    case(seed, |g| {
        let (heads, rope) = (g.pick(&[1, 1, 2]), g.pick(&[64, 64, 8]));
        let config = Config::new(DType::BF16, heads, heads, 512 + rope).with_page_size(g.pick(&[1, 64]));
        let (slots, tokens, [pages, page_size]) = g.slots(seed, &config);
        let [latent, rope_keys] = g.projections(tokens, [(heads, 512), (heads, rope)]);
        let cache =
            g.cache(DType::E4M3, CacheLayout::Grouped, [pages, page_size, heads, 512 + rope], UNWRITTEN);
        let write =
            Write::new(latent, rope_keys, slots, Cache::latent(cache).with_layout(CacheLayout::Grouped));
        Operation::Write(
            g.with_norms_and_rope(write, seed % 3 == 1, seed).with_power_of_two_scales(seed % 2 == 1),
        )
    })
}

/// A write into an indexer's cache.
pub fn key_write(seed: u64) -> Case {
    case(seed, |g| {
        let config = Config::new(DType::BF16, 1, 1, 128).with_page_size(64);
        let (slots, tokens, [pages, page_size]) = g.slots(seed, &config);
        let [k] = g.projections(tokens, [(1, 128)]);
        let cache =
            Cache::with_scales_in_pages(g.buffers.output(DType::E4M3, &[pages, page_size, 1, 132])).unwrap();
        let write = g.with_norms_and_rope(Write::of_keys(k, slots, cache), seed % 3 == 1, seed);
        Operation::Write(write.with_power_of_two_scales(seed % 2 == 1))
    })
}
