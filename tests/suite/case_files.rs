//! Every random call, saved as a case file, is read back as the same call.

use crate::generate::{self, indices};
use attn_cases::{Buffers, Case, CaseFile, Comparison, Operation};
use attn_launch::{
    Append, Batch, Cache, CacheLayout, Config, DType, Keys, LseBase, Merge, Norm, Operands, PageCopy,
    Pairing, Queries, Tensor, Value, Write,
};
use attn_ref::number::byte_offset;
use safetensors::{Dtype, tensor::TensorView};
use std::collections::HashMap;

struct Writer<'a> {
    case: &'a Case,
    tensors: Vec<(&'static str, DType, Vec<usize>, Vec<u8>)>,
    metadata: HashMap<String, String>,
}

fn contiguous(tensor: &Tensor<usize>, buffer: &[u8]) -> Vec<u8> {
    indices(&tensor.shape)
        .flat_map(|at| &buffer[byte_offset(tensor, &at)..][..tensor.dtype.bytes()])
        .copied()
        .collect()
}

fn head_major(cache: &Tensor<usize>) -> Tensor<usize> {
    let mut swapped = cache.clone();
    swapped.shape.swap(1, 2);
    swapped.strides.swap(1, 2);
    swapped
}

impl Writer<'_> {
    fn set(&mut self, key: &str, value: Option<impl ToString>) {
        self.metadata.extend(value.map(|value| (key.into(), value.to_string())));
    }

    /// Leading axes are joined until `rank` are left.
    fn add_from(&mut self, name: &'static str, tensor: &Tensor<usize>, rank: usize, buffer: &[u8]) {
        let (leading, rest) = tensor.shape.split_at(tensor.shape.len() + 1 - rank);
        self.tensors.push((
            name,
            tensor.dtype,
            [&[leading.iter().product()], rest].concat(),
            contiguous(tensor, buffer),
        ));
    }

    fn add<'t>(&mut self, name: &'static str, tensor: impl Into<Option<&'t Tensor<usize>>>, rank: usize) {
        tensor
            .into()
            .into_iter()
            .for_each(|tensor| self.add_from(name, tensor, rank, self.case.bytes(&tensor.buffer)));
    }

    fn add_whole<'t>(&mut self, name: &'static str, tensor: impl Into<Option<&'t Tensor<usize>>>) {
        tensor.into().into_iter().for_each(|tensor| self.add(name, tensor, tensor.shape.len()));
    }

    /// A cache or its scales as a file has it, with a batch of these `keys`.
    fn stored(cache: &Tensor<usize>, keys: Option<&Keys<usize>>) -> Tensor<usize> {
        let mut stored = head_major(cache);
        if matches!(keys, Some(Keys::Packed { .. })) {
            stored.shape.remove(0);
            stored.strides.remove(0);
        }
        stored
    }

    fn add_value<T: Copy + ToString>(&mut self, name: &'static str, value: &Value<T, usize>) {
        self.set(name, value.host());
        self.add_whole(name, value.device());
    }

    fn add_attention(&mut self) {
        let Operation::Attend { config, batch, operands: o } = &self.case.operation else { unreachable!() };
        self.set("scale", Some(config.scale));
        self.set("soft_cap", config.soft_cap);
        self.set("window_left", config.window_left);
        self.set("window_right", config.window_right);
        self.set("value_size", (config.values_in_keys && o.k_rope.is_none()).then_some(config.value_size));
        self.set("causal", config.causal.then_some(1));
        self.set("fp8_products", config.fp8_products.then_some(1));
        self.set("batch_invariant", config.batch_invariant.then_some(1));
        self.set("lse_base", (config.lse_base == LseBase::Two).then_some(2));
        self.set("cache_layout", Some(format!("{:?}", config.cache_layout).to_lowercase()));
        self.set("block_queries", config.sparsity.map(|sparsity| sparsity.queries));
        self.set("block_keys", config.sparsity.map(|sparsity| sparsity.keys));
        let joined = usize::from(
            config.sparsity.is_some_and(|own| own.queries == 1)
                && o.key_lists.as_ref().unwrap().shape.len() == 4,
        );
        for (name, tensor) in [("key_lists", &o.key_lists), ("key_list_lens", &o.key_list_lens)] {
            self.add(name, tensor, tensor.as_ref().map_or(0, |tensor| tensor.shape.len() - joined));
        }
        self.add("q", &o.q, 3);
        self.set("chunk", config.chunk);
        let Operands { k, v, k_rope, k_token_scales, v_token_scales, .. } = o.clone().paged();
        for (name, cache) in [
            ("k", Some(k)),
            ("v", v),
            ("k_rope", k_rope),
            ("k_token_scales", k_token_scales),
            ("v_token_scales", v_token_scales),
        ] {
            self.add_whole(name, cache.map(|cache| Self::stored(&cache, Some(&batch.keys))).as_ref());
        }
        self.add_whole("alibi_slopes", &o.alibi_slopes);
        for (name, tensor, rank) in [
            ("q_rope", &o.q_rope, 3),
            ("mask", &o.mask, 4),
            ("tree_mask", &o.tree_mask, 2),
            ("bias", &o.bias, 4),
            ("relative_bias", &o.relative_bias, 3),
            ("distance_bias", &o.distance_bias, 2),
            ("sinks", &o.sinks, 1),
        ] {
            self.add(name, tensor, rank);
        }
        for (name, scale) in [("q_scale", &o.q_scale), ("k_scale", &o.k_scale), ("v_scale", o.value_scale())]
        {
            self.add_value(name, scale);
        }
        self.add_batch(batch);
    }

    fn add_batch(&mut self, batch: &Batch<usize>) {
        self.set("key_stride", Some(batch.key_stride));
        self.set("lists_of_slots", matches!(batch.keys, Keys::Slots).then_some(1));
        for (name, tensor) in
            [("q_lens", &batch.query_lens), ("first_slots", &batch.first_slots), ("spans", &batch.spans)]
        {
            self.add_whole(name, tensor);
        }
        batch.causal_offset.iter().for_each(|offset| self.add_value("causal_offset", offset));
        self.add_value("key_offset", &batch.key_offset);
        if let Queries::Ragged { indptr, .. } = &batch.queries {
            self.add("q_indptr", indptr, 1);
        }
        if let Keys::Table { table, lens, rows } = &batch.keys {
            self.add("page_table", table, 2);
            self.add("kv_lens", lens, 1);
            self.add("table_rows", rows, 1);
        } else if let Keys::Csr { indptr, indices, last_page_lens } = &batch.keys {
            self.add("kv_indptr", indptr, 1);
            self.add("kv_indices", indices, 1);
            self.add("last_page_lens", last_page_lens, 1);
        } else if let Keys::Packed { indptr, lens, .. } = &batch.keys {
            self.add("kv_indptr", indptr, 1);
            self.add("kv_lens", lens, 1);
        } else if let Keys::Rows { lens, rows, .. } = &batch.keys {
            self.add("kv_lens", lens, 1);
            self.add("cache_rows", rows, 1);
        }
    }

    /// Adds the inputs of a write, and the `results` that it expects.
    fn add_write(&mut self, write: &Write<usize>, results: &[Vec<u8>]) {
        self.set("op", Some("write"));
        self.set("head_major", Some(1));
        self.set("cache_layout", Some(format!("{:?}", write.cache.layout).to_lowercase()));
        self.set("power_of_two_scales", write.power_of_two_scales.then_some(1));
        let Cache { k, v, k_rope, k_token_scales, v_token_scales, .. } = &write.cache;
        let caches = [
            ("k_cache", "k_cache_after", Some(k)),
            ("v_cache", "v_cache_after", v.as_ref()),
            ("k_rope", "k_rope_after", k_rope.as_ref()),
            ("k_token_scales", "k_token_scales_after", k_token_scales.as_ref()),
            ("v_token_scales", "v_token_scales_after", v_token_scales.as_ref()),
        ];
        let given = caches.into_iter().filter_map(|(name, after, cache)| Some((name, after, cache?)));
        for ((name, after, cache), bytes) in given.zip(results) {
            let stored = Self::stored(cache, write.slots.batch().map(|batch| &batch.keys));
            self.add_whole(name, &stored);
            self.add_from(after, &stored, stored.shape.len(), bytes);
        }
        for (name, tensor) in [("k", Some(&write.k)), ("v", Some(&write.v)), ("slots", write.slots.list())] {
            self.add_whole(name, tensor);
        }
        write.slots.batch().into_iter().for_each(|batch| self.add_batch(batch));
        if let Some([q, out]) = &write.q {
            self.add_whole("q", q);
            self.set("q_out_type", (out.dtype != q.dtype).then_some(out.dtype));
            self.add_from("q_out", out, 3, &results[results.len() - 1]);
        }
        for (weight, epsilon, norm) in [
            ("q_norm_weight", "q_norm_epsilon", &write.q_norm),
            ("k_norm_weight", "k_norm_epsilon", &write.k_norm),
        ] {
            self.add_whole(weight, norm.as_ref().and_then(|norm| norm.weight.as_ref()));
            self.set(epsilon, norm.as_ref().map(|norm| norm.epsilon));
        }
        if let Some(rope) = &write.rope {
            self.add_whole("rope_table", &rope.table);
            self.add_whole("positions", &rope.positions);
            self.set("pairing", (rope.pairing == Pairing::Neighbours).then_some("neighbours"));
        }
        for (name, scale) in
            [("q_scale", &write.q_scale), ("k_scale", &write.k_scale), ("v_scale", &write.v_scale)]
        {
            self.add_value(name, scale);
        }
    }

    /// Adds the inputs, and gives the operation and its outputs' (name, rank).
    fn add_inputs(&mut self) -> (&'static str, &'static [(&'static str, usize)]) {
        self.set("head_major", Some(1));
        match &self.case.operation {
            Operation::Append(write) => {
                for (name, new) in [("k", &write.k), ("v", &write.v)] {
                    self.add(name, new, 3);
                }
                for (name, cache) in [("k_cache", &write.k_cache), ("v_cache", &write.v_cache)] {
                    self.add(name, &head_major(cache), 4);
                }
                for (name, scale) in [("k_scale", &write.k_scale), ("v_scale", &write.v_scale)] {
                    self.add_value(name, scale);
                }
                self.add("slots", &write.slots, 1);
                ("append", &[("k_cache_after", 4), ("v_cache_after", 4)])
            }
            Operation::CopyPages(copy) => {
                self.add(
                    "source",
                    (copy.source != copy.target).then(|| head_major(&copy.source)).as_ref(),
                    4,
                );
                self.add("target", &head_major(&copy.target), 4);
                for (name, pages) in [("from", &copy.from), ("to", &copy.to)] {
                    self.add(name, pages, 1);
                }
                ("copy_pages", &[("target_after", 4)])
            }
            Operation::Index(index) => {
                self.add_whole("q", &index.q);
                self.add_whole("weights", &index.weights);
                for (name, cache) in [("k", &index.k), ("k_token_scales", &index.k_scales)] {
                    self.add_whole(name, &Self::stored(cache, Some(&index.batch.keys)));
                }
                self.add_batch(&index.batch);
                self.set("columns", index.scores.as_ref().map(|scores| scores.shape[1]));
                self.set("entries", index.lists.as_ref().map(|lists| lists.shape[1]));
                (
                    "index",
                    &[("scores", 2), ("lists", 2), ("list_lens", 1)][usize::from(index.scores.is_none())..],
                )
            }
            Operation::TopK(top_k) => {
                self.metadata.clear();
                self.add_whole("scores", &top_k.scores);
                self.add_whole("lens", &top_k.lens);
                self.set("entries", Some(top_k.lists.shape[1]));
                ("top_k", &[("lists", 2), ("list_lens", 1)])
            }
            _ => {
                self.add_attention();
                ("attention", &[("out", 3), ("lse", 2)])
            }
        }
    }

    fn parse(&self) -> attn_launch::Result<CaseFile> {
        let views = self.tensors.iter().map(|(name, dtype, shape, bytes)| {
            let stored = match dtype {
                DType::E4M3 | DType::E5M2 => format!("\"F8_{dtype:?}\""),
                DType::Nvfp4 => "\"U8\"".into(),
                _ => format!("\"{dtype}\"").to_uppercase(),
            };
            (
                *name,
                TensorView::new(serde_json::from_str::<Dtype>(&stored).unwrap(), shape.clone(), bytes)
                    .unwrap(),
            )
        });
        CaseFile::parse(&safetensors::serialize(views, Some(self.metadata.clone())).unwrap())
    }
}

fn assert_exact(file: &CaseFile, outputs: usize) {
    let comparisons = file.compare(&file.case.reference().unwrap());
    assert!(
        comparisons.len() == outputs
            && comparisons.iter().all(|(_, comparison)| comparison.passed() && comparison.max_error == 0.0),
        "{comparisons:?}"
    );
}

#[test]
fn files_express_every_built_in_option() {
    let small = |case: &Case| matches!(&case.operation, Operation::Attend { operands, .. } if operands.extras.is_empty() && operands.k.len() * operands.q.len() < 1 << 29);
    let attention = (0..100).map(generate::attention).filter(small).take(24);
    let attention = attention.chain((0..100).filter_map(generate::attention_in_f32).filter(small).take(2));
    let listed = (100..200)
        .map(generate::attention)
        .filter(small)
        .zip(0..8)
        .map(|(case, seed)| generate::with_lists(case, seed));
    let grouped = (0..100).map(|seed| generate::attention_from_groups(seed, false)).filter(small).take(1);
    let sparse = listed.chain(grouped).chain([generate::by_slot(Config::new(DType::F16, 2, 1, 8), 2, 9)]);
    let others = |seed| {
        [
            generate::append(seed),
            generate::page_copy(seed),
            generate::index(seed, seed != 2),
            generate::top_k(3 * seed + 2),
        ]
    };
    for case in attention.chain(sparse).chain((0..8).flat_map(others)) {
        let mut writer = Writer { case: &case, tensors: Vec::new(), metadata: HashMap::new() };
        let (op, outputs) = writer.add_inputs();
        writer.set("op", Some(op));
        let (tensors, results) = (case.operation.outputs(), case.reference().unwrap());
        for ((tensor, bytes), (name, rank)) in tensors.iter().zip(&results).zip(outputs) {
            writer.add_from(
                name,
                &if name.ends_with("_after") { head_major(tensor) } else { (*tensor).clone() },
                *rank,
                bytes,
            );
        }
        assert_exact(&writer.parse().unwrap(), results.len());

        writer.set("windw_left", Some(3));
        assert!(writer.parse().unwrap_err().to_string().starts_with("windw_left: "));
    }
}

#[test]
fn files_express_every_write() {
    for case in (0..24).map(generate::write).chain((0..2).map(generate::grouped_write)) {
        let (Operation::Write(write), results) = (&case.operation, case.reference().unwrap()) else {
            unreachable!()
        };
        let mut writer = Writer { case: &case, tensors: Vec::new(), metadata: HashMap::new() };
        writer.add_write(write, &results);
        assert_exact(&writer.parse().unwrap(), results.len());
    }
}

fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// A file of f32 tensors.
fn file_of(metadata: &[(&str, &str)], tensors: &[(&'static str, &[usize], &[f32])]) -> CaseFile {
    let tensors =
        tensors.iter().map(|(name, shape, values)| (*name, DType::F32, shape.to_vec(), floats(values)));
    let metadata = metadata.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
    Writer { case: &generate::merge(0), tensors: tensors.collect(), metadata }.parse().unwrap()
}

#[test]
fn a_file_expresses_a_merge() {
    let file = file_of(
        &[("op", "merge"), ("lse_base", "2")],
        &[
            ("outs", &[3, 1, 1, 8], &[[1.0; 8], [5.0; 8], [3.0; 8]].concat()),
            ("lses", &[3, 1, 1], &[1.0, 1.0, 2.0]),
            ("out", &[1, 1, 8], &[3.0; 8]),
            ("lse", &[1, 1], &[3.0]),
        ],
    );
    assert_exact(&file, 2);
    // wgpu binds a tensor only at a multiple of its device's alignment.
    let Operation::Merge(merge) = &file.case.operation else { unreachable!() };
    assert!(merge.parts.iter().all(|part| (part.out.offset, part.lse.offset) == (0, 0)));
}

#[test]
fn values_in_keys_are_unscaled_unless_a_file_has_a_v_scale() {
    let file = file_of(
        &[
            ("op", "attention"),
            ("value_size", "8"),
            ("k_scale", "4"),
            ("soft_cap", "None"),
            ("causal", "True"),
        ],
        &[("q", &[1, 1, 8], &[0.0; 8]), ("k", &[1, 1, 1, 8], &[3.0; 8]), ("out", &[1, 1, 8], &[3.0; 8])],
    );
    assert_exact(&file, 1);
}

#[test]
fn a_scale_may_have_rank_0_and_any_key_be_none() {
    let file = file_of(
        &[("op", "attention"), ("value_size", "None"), ("v_scale", "None")],
        &[
            ("q", &[1, 1, 8], &[0.0; 8]),
            ("k", &[1, 1, 1, 8], &[0.0; 8]),
            ("v", &[1, 1, 1, 8], &[3.0; 8]),
            ("v_scale", &[], &[2.0]),
            ("out", &[1, 1, 8], &[6.0; 8]),
        ],
    );
    assert_exact(&file, 1);
}

#[test]
fn nan_matches_only_nan() {
    let operation =
        Operation::Merge(Merge::new(Vec::new(), Tensor::new(0, DType::F32, [1, 1, 1]), LseBase::E));
    let passes =
        |got: &[f32], expected| Comparison::new(&operation, 0, &floats(got), &floats(&[expected])).passed();
    assert!(passes(&[-f32::NAN], f32::NAN));
    assert!(!passes(&[f32::NAN], 0.0) && !passes(&[0.0], f32::NAN) && !passes(&[f32::INFINITY], f32::NAN));
    assert!(!passes(&[], f32::NAN), "a missing element is not NaN");
}

#[test]
fn only_what_a_norm_touched_may_differ_and_a_scale_by_little() {
    let mut buffers = Buffers::default();
    let [k, v] = [(); 2].map(|()| buffers.output(DType::E4M3, &[1, 1, 1, 8]));
    let [k_scales, v_scales] = [(); 2].map(|()| buffers.output(DType::F32, &[1, 1, 1]));
    let tokens = buffers.output(DType::BF16, &[1, 1, 8]);
    let append = Append::new(tokens.clone(), tokens, buffers.indices(&[0]), k, v);
    let mut write =
        Write::from(append.with_token_scales(k_scales, v_scales)).with_k_norm(Norm::new(None, 1e-6));
    let passes = |write: &Write<usize>, nth, got: &[u8], expected: &[u8]| {
        Comparison::new(&Operation::Write(write.clone()), nth, got, expected).passed()
    };
    assert_eq!([0, 1].map(|cache| passes(&write, cache, &[0x41], &[0x40])), [true, false]);
    let scale_passes = |nth, got| passes(&write, nth, &floats(&[got]), &floats(&[5e-5]));
    assert!(scale_passes(2, 5.000001e-5) && !scale_passes(2, 5.01e-5) && !scale_passes(3, 5.000001e-5));
    write.cache.k.dtype = DType::Nvfp4;
    assert_eq!([0x43, 0x35, 0xb3].map(|got| passes(&write, 0, &[got], &[0x33])), [true, false, false]);

    write.cache =
        Cache::latent(buffers.output(DType::E4M3, &[1, 1, 1, 656])).with_layout(CacheLayout::Grouped);
    let row = |code, scale: u32, rope| {
        [&[code; 512][..], &scale.to_le_bytes().repeat(4), &[0x7e, rope].repeat(64)].concat()
    };
    let rows = [row(0x41, 0x3b00_007f, 0x3f), row(0x40, 0x3c00_007e, 0x3f), row(0x40, 0x3b00_007e, 0x40)];
    assert_eq!(rows.map(|got| passes(&write, 0, &got, &row(0x40, 0x3b00_007e, 0x3f))), [true, false, false]);
}

#[test]
fn the_reference_copies_empty_pages_at_once() {
    let mut buffers = Buffers::default();
    let cache = buffers.output(DType::BF16, &[4, 1 << 20, 1 << 20, 0]);
    let copy = PageCopy::new(cache.clone(), cache, buffers.indices(&[0]), buffers.indices(&[1]));
    let case = Case { buffers, operation: Operation::CopyPages(copy) };
    assert_eq!(case.reference().unwrap(), case.initial_outputs());
}
