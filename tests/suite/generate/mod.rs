//! Seeded random problems. Tensors are strided and have margins, and everything that a call must not read
//! is NaN, or -1 in an index.

mod attention;
mod batch;
mod others;
mod recipe;
mod scores;
mod sparse;
mod stretch;
mod write;

pub use attention::{
    attention, attention_from_f32, attention_from_groups, attention_in_f32, attention_in_fp8, dense, packed,
    plain, with_lens, with_prefixes,
};
pub use others::{append, merge, mla_write, page_copy, write_from_f32};
pub use recipe::covering_seeds;
pub use sparse::{by_slot, grouped_write, index, key_write, top_k, with_lists};
pub use stretch::stretched;
pub use write::write;

use attn_cases::{Buffers, Case, Operation};
use attn_launch::{CacheLayout, DType, Scale, Tensor};
use attn_ref::number::{byte_offset, encode};
use fastrand::Rng;

/// As bytes of any float type, NaN; of an index, -1.
const POISON: u8 = 0xff;

struct Generator {
    rng: Rng,
    buffers: Buffers,
    /// Whether queries and new tokens are f32, whatever the seed says.
    in_f32: bool,
    /// Whether a cache then keeps the seed's type.
    keeps_cache: bool,
    /// Likewise for products in fp8.
    in_fp8: bool,
    /// Likewise for the grouped layout.
    is_grouped: bool,
    /// The elements that the strides of rows are multiples of.
    unit: usize,
    /// For each request: (an earlier one, the first keys whose pages it takes from that).
    copied: Vec<(usize, usize)>,
}

/// Every index into `shape`.
pub fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> + use<> {
    let contiguous = Tensor::new((), DType::Bool, shape);
    (0..contiguous.len()).map(move |i| {
        contiguous.shape.iter().zip(&contiguous.strides).map(|(len, stride)| i / stride % len).collect()
    })
}

impl Generator {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn one_in(&mut self, n: u8) -> bool {
        self.rng.u8(..n) == 0
    }

    /// A tensor full of `filler`. Its first `free_axes` lie in any order, with gaps of multiples of `unit`.
    fn tensor(
        &mut self,
        dtype: DType,
        shape: &[usize],
        free_axes: usize,
        unit: usize,
        filler: u8,
    ) -> Tensor<usize> {
        let mut strides = Tensor::new((), dtype, shape).strides;
        let mut order: Vec<_> = (0..free_axes).collect();
        self.rng.shuffle(&mut order);
        let mut span: usize = shape[free_axes..].iter().product();
        for axis in order {
            strides[axis] = span + unit * self.pick(&[0, 0, 1, 3]);
            span = strides[axis] * shape[axis];
        }
        // Software Vulkan binds at multiples of 32 bytes, and a GPU's driver may need more.
        let alignment = std::env::var("ATTN_TEST_ALIGNMENT").map_or(32, |bytes| bytes.parse().unwrap());
        let offset = 16.max(alignment / dtype.bytes()) * self.rng.usize(1..4);
        let memory = self.buffers.add(dtype, shape, vec![filler; (offset + span + 16) * dtype.bytes()]);
        memory.with_strides(strides).with_offset(offset)
    }

    /// One whose last axis is contiguous. With a `unit` of 1, it may start anywhere.
    fn rows(&mut self, dtype: DType, shape: &[usize], unit: usize, filler: u8) -> Tensor<usize> {
        let rows = self.tensor(dtype, shape, shape.len() - 1, unit, filler);
        let offset = rows.offset + if unit == 1 { self.rng.usize(..4) } else { 0 };
        rows.with_offset(offset)
    }

    fn set(&mut self, tensor: &Tensor<usize>, at: &[usize], value: f64) {
        encode(tensor.dtype, value, &mut self.buffers.0[tensor.buffer][byte_offset(tensor, at)..]);
    }

    /// Fills all that lies under the leading index `at` with numbers up to `limit` in size.
    fn fill(&mut self, tensor: &Tensor<usize>, at: &[usize], limit: f64) {
        for rest in indices(&tensor.shape[at.len()..]) {
            let value = limit * (2.0 * self.rng.f64() - 1.0);
            self.set(tensor, &[at, &rest].concat(), value);
        }
    }

    fn list(&mut self, values: &[usize]) -> Tensor<usize> {
        let dtype = self.pick(&[DType::I32, DType::I64]);
        let list = self.tensor(dtype, &[values.len()], 1, 1, POISON);
        values.iter().enumerate().for_each(|(i, value)| self.set(&list, &[i], *value as f64));
        list
    }

    fn shuffled(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..count).collect();
        self.rng.shuffle(&mut order);
        order
    }

    /// A cache, with any order of axes that its layout allows.
    fn cache(
        &mut self,
        dtype: DType,
        layout: CacheLayout,
        [pages, page_size, heads, size]: [usize; 4],
        filler: u8,
    ) -> Tensor<usize> {
        let row = layout.row_len(dtype, size);
        if layout == CacheLayout::Grouped {
            return self.rows(dtype, &[pages, page_size, heads, row], 16, filler);
        }
        if layout == CacheLayout::Plain {
            let unit = if self.unit == 8 { self.pick(&[8, 16, 16]) } else { self.unit };
            return self.rows(dtype, &[pages, page_size, heads, row], unit, filler);
        }
        let mut cache = self.tensor(dtype, &[pages, heads, page_size, row], 2, 16, filler);
        cache.shape.swap(1, 2);
        cache.strides.swap(1, 2);
        cache
    }

    /// A scale near `typical`: on the host, or on the device for all heads or for each, and perhaps for each of so many
    /// `requests`.
    fn scale(
        &mut self,
        typical: f32,
        requests: Option<usize>,
        heads: usize,
        on_device: bool,
    ) -> Scale<usize> {
        if !on_device {
            return typical.into();
        }
        let shape = Vec::from_iter(requests.into_iter().chain([self.pick(&[1, heads, heads])]));
        let scales = self.tensor(DType::F32, &shape, shape.len(), 1, POISON);
        for at in indices(&shape) {
            self.set(&scales, &at, f64::from(typical) * (1.0 - 0.1 * at.iter().sum::<usize>() as f64));
        }
        scales.into()
    }
}

fn case(seed: u64, operation: impl FnOnce(&mut Generator) -> Operation) -> Case {
    let mut generator = Generator {
        rng: Rng::with_seed(seed),
        buffers: Buffers::default(),
        in_f32: false,
        keeps_cache: false,
        in_fp8: false,
        is_grouped: false,
        unit: 8,
        copied: Vec::new(),
    };
    let operation = operation(&mut generator);
    Case { buffers: generator.buffers, operation }
}
