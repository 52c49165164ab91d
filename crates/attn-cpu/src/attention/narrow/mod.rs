//! Few rows: vectors run along the head, two at a time, and a block of rows shares each key that is read.

mod element;
mod in_order;
mod products;
mod tile;

use super::layout::{Layout, Step, TILE_KEYS};
use super::matrix::Matrix;
use super::source::{Reading, Source};
use crate::isa::{Kernels, lanes};
use attn_spec::{Config, DType};
use element::Element;
use products::{PART_KEYS, Products};

/// The elements of all KV heads' keys that a tile should have. Fewer leave its prefetches too little time, and more
/// crowd a core's own cache.
const TILE_ELEMENTS: usize = 8192;

/// Queries and sums are kept in the order of the vectors that the elements widen to. With `PAIRS`, which are for a bf16 cache,
/// the scores need no widening: an instruction multiplies two at once.
pub struct Narrow<const PAIRS: bool> {
    /// The cache's type, if the products read it where it lies. Otherwise they read a widened tile.
    pub stored: Option<DType>,
    /// Whether every sum is made as the wide layout makes it.
    pub in_order: bool,
}

/// Evaluates `$body` with `E` as the element that the products read.
macro_rules! with_element {
    ($narrow:expr, $kernels:expr, $body:expr) => {
        with_element!($narrow, $kernels.within(#[inline(always)] || $body))
    };
    ($narrow:expr, $body:expr) => {
        with_element!(@ $narrow, $body, BF16, F16, E4M3, E5M2)
    };
    (@ $narrow:expr, $body:expr, $($dtype:ident),*) => {
        match if PAIRS { Some(DType::BF16) } else { $narrow.stored } {
            $(Some(DType::$dtype) => {
                type E = element::$dtype;
                $body
            })*
            _ => {
                type E = element::F32;
                $body
            }
        }
    };
}

impl<K: Kernels, const PAIRS: bool> Layout<K> for Narrow<PAIRS> {
    const QUERY_PAIRS: bool = PAIRS;

    fn readings(&self) -> [Reading; 2] {
        [self.stored.map_or(Reading::Widened, |_| Reading::InPlace); 2]
    }

    fn tile_keys(&self, config: &Config) -> usize {
        if self.in_order {
            return TILE_KEYS;
        }
        let token_elements = (config.kv_heads * config.head_size).next_power_of_two();
        (TILE_ELEMENTS / token_elements).clamp(PART_KEYS, TILE_KEYS)
    }

    fn matrix(rows: usize, size: usize) -> Matrix {
        Matrix::in_pairs::<K>(rows, size)
    }

    fn score_matrix(&self, keys: usize, rows: usize) -> Matrix {
        if self.in_order { Matrix::new::<K>(keys, rows) } else { Matrix::packed::<K>(keys, rows) }
    }

    fn set_queries(&self, _: K, queries: &mut Matrix, rows: &Matrix) {
        let (alternates, lanes) =
            (!PAIRS && !self.in_order && with_element!(self, E::ALTERNATES), lanes::<K>());
        for row in 0..rows.rows {
            let (own, words) = (queries.row_mut(row), rows.row(row));
            if !alternates {
                own.copy_from_slice(words);
                continue;
            }
            for (own, words) in own.chunks_exact_mut(2 * lanes).zip(words.chunks_exact(2 * lanes)) {
                for lane in 0..lanes {
                    [own[lane], own[lanes + lane]] = [words[2 * lane], words[2 * lane + 1]];
                }
            }
        }
    }

    fn read_sums<'a>(&self, _: K, sums: &'a Matrix, room: &'a mut Matrix) -> &'a Matrix {
        if !with_element!(self, E::ALTERNATES) {
            return sums;
        }
        let lanes = lanes::<K>();
        for row in 0..room.rows {
            for (own, numbers) in
                sums.row(row).chunks_exact(2 * lanes).zip(room.row_mut(row).chunks_exact_mut(2 * lanes))
            {
                for lane in 0..lanes {
                    [numbers[2 * lane], numbers[2 * lane + 1]] = [own[lane], own[lanes + lane]];
                }
            }
        }
        room
    }

    #[inline(always)]
    fn scores(&self, step: &mut Step<K>, scores: &mut Matrix, keys: &Source, queries: &Matrix) {
        if !PAIRS && self.in_order {
            return with_element!(self, step.kernels, in_order::scores::<K, E>(step, scores, keys, queries));
        }
        with_element!(self, step.kernels, Products::<E, PAIRS>::scores(step, scores, keys, queries))
    }

    #[inline(always)]
    fn accumulate(
        &mut self,
        step: &mut Step<K>,
        sums: &mut Matrix,
        decay: &Matrix,
        weights: &mut Matrix,
        values: &Source,
    ) {
        if PAIRS || !self.in_order {
            return with_element!(
                self,
                step.kernels,
                Products::<E, PAIRS>::accumulate::<K, PART_KEYS>(step, sums, Some(decay), weights, values)
            );
        }
        // The wide layout rounds the decayed sums before it adds to them.
        for (row, decay) in decay.row(0)[..step.rows].iter().enumerate() {
            sums.row_mut(row).iter_mut().for_each(|sum| *sum *= decay);
        }
        with_element!(
            self,
            step.kernels,
            Products::<E, PAIRS>::accumulate::<K, TILE_KEYS>(step, sums, None, weights, values)
        )
    }
}
