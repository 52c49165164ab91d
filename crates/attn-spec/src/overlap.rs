//! Whether two views share a byte.

use crate::{Mistake, Result, Tensor};

/// Views of one pool are told apart in a few steps. Past this many, the host cannot tell, and allows the call.
const MOST_STEPS: u32 = 10_000;

/// A tensor, and its name in errors.
pub type Named<'a, B> = (&'a str, &'a Tensor<B>);

/// Where a buffer lies.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    /// Buffers of different allocations share nothing.
    pub allocation: usize,
    /// Its first byte there.
    pub start: u64,
}

/// The bytes `first + n * stride + ...` of a checked view, with each `n` up to its `last`.
struct Bytes<'a, B> {
    first: i128,
    view: &'a Tensor<B>,
}

impl<B> Bytes<'_, B> {
    /// Each (stride, last). The bytes of an element are one more axis.
    fn axes(&self) -> impl Iterator<Item = (i128, i128)> {
        let width = self.view.dtype.bytes() as i128;
        let axes = self.view.strides.iter().zip(&self.view.shape);
        axes.map(move |(stride, len)| (*stride as i128 * width, *len as i128 - 1)).chain([(1, width - 1)])
    }

    fn last(&self) -> i128 {
        self.first + self.axes().map(|(stride, last)| stride * last).sum::<i128>()
    }

    /// A shared byte is some steps up from this view's first, and some down from the other's last.
    fn meet(&self, other: &Self) -> bool {
        if self.last() < other.first || other.last() < self.first {
            return false;
        }
        let mut axes = Vec::from_iter(self.axes().chain(other.axes()).filter(|axis| axis.0 * axis.1 > 0));
        axes.sort_unstable();
        // An axis that takes up where a finer one ends only lengthens that one.
        axes.dedup_by(|coarse, fine| {
            let joins = coarse.0 % fine.0 == 0 && coarse.0 / fine.0 <= fine.1 + 1;
            fine.1 += if joins { coarse.0 / fine.0 * coarse.1 } else { 0 };
            joins
        });
        add_up_to(other.last() - self.first, &axes, &mut { MOST_STEPS })
    }
}

/// Whether steps along `axes`, the finest first, were found to make exactly `distance`.
fn add_up_to(distance: i128, axes: &[(i128, i128)], budget: &mut u32) -> bool {
    let Some((&(stride, last), finer)) = axes.split_last() else { return distance == 0 };
    let reach: i128 = finer.iter().map(|(stride, last)| stride * last).sum();
    let fewest = ((distance - reach).max(0) + stride - 1) / stride;
    for steps in fewest..=last.min(distance / stride) {
        let Some(left) = budget.checked_sub(1) else { return false };
        *budget = left;
        if add_up_to(distance - steps * stride, finer, budget) {
            return true;
        }
    }
    false
}

/// Refuses checked `outputs` that share a byte with each other or with one of `inputs`.
pub fn require_apart<'a, B: 'a>(
    outputs: &[Named<'a, B>],
    inputs: impl IntoIterator<Item = Named<'a, B>>,
    place: impl Fn(&B) -> Option<Place>,
) -> Result<()> {
    let locate = |view: &'a Tensor<B>| {
        let Place { allocation, start } = place(&view.buffer).filter(|_| !view.is_empty())?;
        let first = i128::from(start) + view.offset as i128 * view.dtype.bytes() as i128;
        Some((allocation, Bytes { first, view }))
    };
    for (n, (name, view)) in outputs.iter().copied().chain(inputs).enumerate() {
        let Some((allocation, bytes)) = locate(view) else { continue };
        for (output, written) in outputs.iter().take(n) {
            if locate(written).is_some_and(|written| written.0 == allocation && written.1.meet(&bytes)) {
                return Err(Mistake::Overlap.error(
                    output,
                    format_args!("memory that {name} has too"),
                    "its own",
                ));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use std::collections::HashSet;

    fn overlap(a: &Tensor<()>, b: &Tensor<()>) -> bool {
        require_apart(&[("a", a)], [("b", b)], |()| Some(Place { allocation: 0, start: 0 })).is_err()
    }

    #[test]
    fn small_views_overlap_exactly_if_they_share_a_byte() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut view = || {
            let dtype = [DType::E4M3, DType::F16, DType::F32][rng.usize(..3)];
            let [shape, strides] = [1..4, 0..40].map(|range| [(); 3].map(|()| rng.usize(range.clone())));
            Tensor::new((), dtype, shape).with_strides(strides).with_offset(rng.usize(..30))
        };
        let bytes = |view: &Tensor<()>| {
            let mut elements = vec![view.offset];
            for (len, stride) in view.shape.iter().zip(&view.strides) {
                elements = elements.iter().flat_map(|at| (0..*len).map(move |n| at + n * stride)).collect();
            }
            let width = view.dtype.bytes();
            HashSet::<_>::from_iter(elements.iter().flat_map(|at| at * width..(at + 1) * width))
        };
        for (a, b) in (0..3000).map(|_| (view(), view())) {
            assert_eq!(overlap(&a, &b), !bytes(&a).is_disjoint(&bytes(&b)), "{a:?} and {b:?}");
        }
    }

    #[test]
    fn the_halves_of_a_large_pool_are_told_apart() {
        let pool = Tensor::new((), DType::BF16, [1 << 20, 16, 8, 128]);
        for (strides, half) in [([32768, 1024, 128, 1], 16384), ([32768, 2048, 256, 1], 128)] {
            let keys = pool.clone().with_strides(strides);
            assert!(!overlap(&keys, &keys.clone().with_offset(half)));
            assert!(overlap(&keys, &keys.clone().with_offset(half + 8)));
        }
    }
}
