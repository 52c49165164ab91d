//! Random batches.

use super::recipe::Recipe;
use super::{Generator, POISON};
use attn_launch::{Batch, Config, DType, Keys, Offset, Queries, Tensor};

/// A batch's sizes, as the host would know them.
pub struct Sizes {
    /// The most queries that a request owns, and the first position past all keys.
    pub queries: usize,
    pub positions: usize,
    pub token_axes: Vec<usize>,
    /// The first two axes of its cache, and each (page, slot) there that may be read.
    pub pages: [usize; 2],
    pub slots: Vec<[usize; 2]>,
}

impl Generator {
    /// The table or lists of `kv_lens` keys, the pages in the cache, and the (page, slot) of each key from
    /// `first_keys` on. Earlier pages have no entry.
    pub fn pages(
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

    /// Keys that have no pages, of which each request uses the slots before its end, and from its start may read them.
    fn unpaged(
        &mut self,
        recipe: &Recipe,
        starts: &[usize],
        ends: &[usize],
    ) -> (Keys<usize>, [usize; 2], Vec<[usize; 2]>) {
        let (requests, has_extra) = (ends.len(), self.rng.bool());
        let mut origins = Vec::from_iter((0..requests).map(|request| [request, 0]));
        let (keys, pages) = if recipe.has("rows") {
            let (capacity, rows) =
                (ends.iter().max().unwrap() + self.rng.usize(..40), self.shuffled(requests + 2));
            origins.iter_mut().zip(&rows).filter(|_| has_extra).for_each(|(origin, row)| origin[0] = *row);
            let keys = Keys::Rows {
                capacity,
                lens: self.list(ends),
                rows: has_extra.then(|| self.list(&rows[..requests])),
            };
            (keys, [if has_extra { rows.len() } else { requests }, capacity])
        } else if recipe.has("packed") {
            let mut indptr = vec![self.pick(&[0, 5])];
            for (origin, end) in origins.iter_mut().zip(ends) {
                *origin = [0, *indptr.last().unwrap()];
                indptr.push(origin[1] + end + usize::from(has_extra) * self.rng.usize(..9));
            }
            let tokens = indptr[requests] + self.pick(&[0, 7]);
            (
                Keys::Packed { indptr: self.list(&indptr), tokens, lens: has_extra.then(|| self.list(ends)) },
                [1, tokens],
            )
        } else {
            (Keys::Dense { len: ends[0] }, [requests, ends[0]])
        };
        let slots = origins
            .iter()
            .enumerate()
            .flat_map(|(r, [page, first])| (starts[r]..ends[r]).map(move |slot| [*page, first + slot]));
        (keys, pages, slots.collect())
    }

    /// Some lie near each request's queries, overlap or are empty; and one may have no end.
    fn spans(&mut self, first_queries: &[i64], q_lens: &[usize]) -> Tensor<usize> {
        let (dtype, count) = (self.pick(&[DType::I32, DType::I64]), self.rng.usize(1..5));
        let spans = self.tensor(dtype, &[q_lens.len(), count, 2], 3, 1, POISON);
        for at in super::indices(&spans.shape[..2]) {
            let start = first_queries[at[0]] + self.rng.i64(-10..=q_lens[at[0]] as i64);
            let len = self.pick(&[-3.0, 0.0, 2.0, 20.0, 20.0, 150.0, 1e18]);
            self.set(&spans, &[at[0], at[1], 0], start as f64);
            self.set(&spans, &[at[0], at[1], 1], start as f64 + len);
        }
        spans
    }

    pub fn batch(&mut self, recipe: &Recipe, config: &Config) -> (Batch<usize>, Sizes) {
        let shares = recipe.has("shared pages");
        let requests = self.rng.usize(if shares { 3..=6 } else { 1..=4 });
        let (mut owned, mut ends) = self.lengths(recipe, config, requests);
        if shares && recipe.is_paged() {
            // Most requests are short drafts that start like an earlier one.
            let (drafts, first) = (self.rng.usize(1..=2), usize::from(recipe.has("ragged")));
            owned[first..].fill(drafts);
            ends[first..].fill_with(|| self.rng.usize(1300..1700));
            self.copied =
                (0..requests).map(|r| (r.saturating_sub(1), self.pick(&[0, 900, 900, 1500, 9999]))).collect();
        }
        let mut part_of = |all: &[usize], flag| {
            let part = |whole: &usize| {
                if recipe.has(flag) && !self.one_in(3) {
                    self.rng.usize(..=*whole / 2 + whole % 2)
                } else {
                    0
                }
            };
            Vec::from_iter(all.iter().map(part))
        };
        let (unused, padding) = (part_of(&owned, "query lengths"), part_of(&ends, "first slots"));
        let q_lens = Vec::from_iter(owned.iter().zip(unused).map(|(owned, unused)| owned - unused));
        let stride = if recipe.has("key stride") { self.pick(&[2, 3]) } else { 1 };
        let extents = Vec::from_iter((0..requests).map(|r| ((ends[r] - padding[r]) as i64 - 1) * stride + 1));

        let most_offset = if recipe.has("no key offset") { 1 } else { 300 };
        let (key_offsets, key_offset) =
            self.offsets(requests, 0..most_offset, recipe.has("device key offsets"));
        let range = -20..most_offset + extents.iter().max().unwrap();
        let given = (!recipe.has("no position"))
            .then(|| self.offsets(requests, range, recipe.has("device positions")));
        let first_queries = Vec::from_iter((0..requests).map(|r| {
            given.as_ref().map_or(key_offsets[r] + extents[r] - q_lens[r] as i64, |given| given.0[r])
        }));
        let start = |r: usize| {
            let in_chunk = config.chunk.map(|chunk| first_queries[r].rem_euclid(chunk as i64));
            let left = config.window_left.map(|left| left as i64).into_iter().chain(in_chunk).min();
            let first = left.map_or(0, |left| first_queries[r] - left - key_offsets[r]);
            padding[r] + (first.max(0) as usize).div_ceil(stride as usize)
        };
        let starts = Vec::from_iter((0..requests).map(start));

        let (queries, token_axes) = self.queries(&owned, recipe.has("ragged"));
        let (keys, pages, slots) =
            match ["table", "pooled table", "csr"].into_iter().find(|kind| recipe.has(kind)) {
                Some(kind) => {
                    let (keys, pages, slots) = self.pages(config.page_size, kind, &ends, &starts);
                    (keys, [pages, config.page_size], slots)
                }
                None => self.unpaged(recipe, &starts, &ends),
            };
        let mut batch =
            Batch::new(requests, queries, keys).with_key_offset(key_offset).with_key_stride(stride as usize);
        batch.causal_offset = given.map(|given| given.1);
        batch.query_lens = recipe.has("query lengths").then(|| self.list(&q_lens));
        batch.first_slots = recipe.has("first slots").then(|| self.list(&padding));
        batch.spans = recipe.has("spans").then(|| self.spans(&first_queries, &q_lens));
        let positions =
            key_offsets.iter().zip(&extents).map(|(offset, extent)| offset + extent.max(&0)).max().unwrap()
                as usize;
        (batch, Sizes { queries: *owned.iter().max().unwrap(), positions, token_axes, pages, slots })
    }
}
