//! Every random call, saved as a case file, is read back as the same call.

use crate::generate::{self, indices};
use attn_cases::{Buffers, Case, CaseFile, Comparison, Operation};
use attn_launch::{CacheLayout, DType, Keys, LseBase, PageCopy, Queries, Tensor, Value};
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

    fn add_value<T: Copy + ToString>(&mut self, name: &'static str, value: &Value<T, usize>) {
        self.set(name, value.host());
        self.add(name, value.device(), 1);
    }

    fn add_attention(&mut self) {
        let Operation::Attend { config, batch, operands: o } = &self.case.operation else { unreachable!() };
        self.set("scale", Some(config.scale));
        self.set("soft_cap", config.soft_cap);
        self.set("window_left", config.window_left);
        self.set("window_right", config.window_right);
        self.set("value_size", config.values_in_keys.then_some(config.value_size));
        self.set("causal", config.causal.then_some(1));
        self.set("fp8_products", config.fp8_products.then_some(1));
        self.set("batch_invariant", config.batch_invariant.then_some(1));
        self.set("lse_base", (config.lse_base == LseBase::Two).then_some(2));
        self.set("cache_layout", (config.cache_layout == CacheLayout::Shuffled).then_some("shuffled"));
        self.add("q", &o.q, 3);
        self.add("k", &head_major(&o.k), 4);
        self.add("v", o.v.as_ref().map(head_major).as_ref(), 4);
        for (name, tensor, rank) in [
            ("q_rope", &o.q_rope, 3),
            ("mask", &o.mask, 4),
            ("tree_mask", &o.tree_mask, 2),
            ("bias", &o.bias, 4),
            ("relative_bias", &o.relative_bias, 3),
            ("alibi_slopes", &o.alibi_slopes, 1),
            ("sinks", &o.sinks, 1),
        ] {
            self.add(name, tensor, rank);
        }
        for (name, scale) in [("q_scale", &o.q_scale), ("k_scale", &o.k_scale), ("v_scale", o.value_scale())]
        {
            self.add_value(name, scale);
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
    for case in attention.chain((0..8).flat_map(|seed| [generate::append(seed), generate::page_copy(seed)])) {
        let mut writer = Writer { case: &case, tensors: Vec::new(), metadata: HashMap::new() };
        let (op, outputs) = writer.add_inputs();
        writer.set("op", Some(op));
        let (tensors, results) = (case.operation.outputs(), case.reference().unwrap());
        for ((tensor, bytes), (name, rank)) in tensors.iter().zip(&results).zip(outputs) {
            writer.add_from(
                name,
                &if op == "attention" { (*tensor).clone() } else { head_major(tensor) },
                *rank,
                bytes,
            );
        }
        assert_exact(&writer.parse().unwrap(), results.len());

        writer.set("windw_left", Some(3));
        assert!(writer.parse().unwrap_err().to_string().starts_with("windw_left: "));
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
    let operation = generate::merge(0).operation;
    let passes = |got: &[f32], expected| {
        Comparison::new(&operation, DType::F32, &floats(got), &floats(&[expected])).passed()
    };
    assert!(passes(&[-f32::NAN], f32::NAN));
    assert!(!passes(&[f32::NAN], 0.0) && !passes(&[0.0], f32::NAN) && !passes(&[f32::INFINITY], f32::NAN));
    assert!(!passes(&[], f32::NAN), "a missing element is not NaN");
}

#[test]
fn the_reference_copies_empty_pages_at_once() {
    let mut buffers = Buffers::default();
    let cache = buffers.output(DType::BF16, &[4, 1 << 20, 1 << 20, 0]);
    let copy = PageCopy::new(cache.clone(), cache, buffers.indices(&[0]), buffers.indices(&[1]));
    let case = Case { buffers, operation: Operation::CopyPages(copy) };
    assert_eq!(case.reference().unwrap(), case.initial_outputs());
}
