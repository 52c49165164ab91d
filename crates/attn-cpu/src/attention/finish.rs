//! From the results of a tile's parts to its rows of the output.

use super::Problem;
use super::request::Rows;
use super::walk::Partial;
use crate::fold::Mass;
use crate::isa::{Kernels, Task};
use crate::merge::encode_means;
use crate::number::{float_at, scale_at};
use std::iter::repeat;
use std::ops::Range;

/// The rows of several KV heads, with all that has been folded into them.
pub struct Folded<'a> {
    problem: &'a Problem<'a>,
    rows: Rows<'a>,
    first_head: usize,
    /// Those of every row, or of one at a time if all parts come together.
    means: Vec<f64>,
    pub masses: Vec<Mass>,
    /// The output's elements, once the last parts have come.
    pub out: Vec<u8>,
}

impl<'a> Folded<'a> {
    pub fn new(problem: &'a Problem, rows: Rows<'a>, kv_heads: &Range<usize>, is_at_once: bool) -> Self {
        let (count, size) = (rows.len * kv_heads.len(), problem.config.value_size);
        Self {
            problem,
            rows,
            first_head: kv_heads.start,
            means: vec![0.0; if is_at_once { size } else { count * size }],
            masses: vec![Mass::NONE; count],
            out: vec![0; count * size * problem.operands.out.dtype.bytes()],
        }
    }

    fn rows_of(&self, n: usize) -> Rows<'a> {
        Rows { kv_head: self.first_head + n / self.rows.len, ..self.rows }
    }

    pub fn query_and_head(&self, n: usize) -> (usize, usize) {
        self.rows_of(n).query_and_head(n % self.rows.len)
    }
}

/// Folds some parts, in their order.
pub struct Fold<'a, 'b> {
    pub into: &'b mut Folded<'a>,
    pub parts: &'b [Partial],
    pub are_last: bool,
}

impl Task for Fold<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<K: Kernels>(self, _: K) {
        let Self { into, parts, are_last } = self;
        let Problem { config, operands, .. } = into.problem;
        let (size, row_bytes) = (config.value_size, config.value_size * operands.out.dtype.bytes());
        let mut numbers = vec![0.0; size];
        for n in 0..into.masses.len() {
            let (kv_head, head, first) =
                (into.rows_of(n).kv_head, into.query_and_head(n).1, n * size % into.means.len());
            let (means, mass) = (&mut into.means[first..][..size], &mut into.masses[n]);
            for part in parts {
                mass.fold(means, part.masses[n], part.out[n * size..][..size].iter().copied());
            }
            if are_last {
                if let Some(sinks) = &operands.sinks {
                    mass.fold(means, Mass::of(float_at(sinks, &[head]).into()), repeat(0.0));
                }
                let v_scale =
                    f64::from(scale_at(operands.value_scale(), into.rows.request.lengths.number, kv_head));
                means.iter_mut().for_each(|mean| *mean *= v_scale);
                encode_means(
                    operands.out.dtype,
                    means,
                    &mut numbers,
                    &mut into.out[n * row_bytes..][..row_bytes],
                );
                means.fill(0.0);
            }
        }
    }
}
