//! Random masks and biases.

use super::batch::Sizes;
use super::recipe::Recipe;
use super::{Generator, POISON, indices};
use attn_launch::{Config, DType, Operands, Tensor};
use fastrand::Rng;

const FLOATS: [DType; 3] = [DType::BF16, DType::F16, DType::F32];

impl Generator {
    /// Numbers up to `limit` in size, in any of the float types.
    pub fn floats(&mut self, shape: &[usize], free_axes: usize, limit: f64) -> Tensor<usize> {
        let dtype = self.pick(&FLOATS);
        let tensor = self.tensor(dtype, shape, free_axes, 1, POISON);
        self.fill(&tensor, &[], limit);
        tensor
    }

    /// The shape of a mask or bias, with some axes broadcast.
    fn grid(&mut self, config: &Config, requests: usize, sizes: &Sizes) -> [usize; 4] {
        [
            self.pick(&[1, requests]),
            self.pick(&[1, config.heads]),
            self.pick(&[1, sizes.queries, sizes.queries]),
            sizes.positions,
        ]
    }

    /// A mask or bias in blocks, each of which is all one of `plain` or else `mixed`. Its rows may be aligned.
    fn in_blocks(
        &mut self,
        dtype: DType,
        shape: [usize; 4],
        plain: [f64; 2],
        mixed: impl Fn(&mut Rng) -> f64,
    ) -> Tensor<usize> {
        let mut grid = match self.one_in(3) {
            true => self.tensor(dtype, &shape, 4, 1, POISON),
            false => {
                self.tensor(dtype, &[&shape[..3], &[shape[3].next_multiple_of(8)]].concat(), 3, 8, POISON)
            }
        };
        grid.shape[3] = shape[3];
        let block = [1, self.pick(&[1, 8, 1000]), self.pick(&[7, 64, 1000]), self.pick(&[50, 128, 200])];
        let seed = self.rng.u64(..);
        for at in indices(&shape) {
            let number = at
                .iter()
                .zip(block)
                .fold(seed, |number, (index, len)| number.wrapping_mul(1009) ^ (index / len) as u64);
            let value =
                plain.get(Rng::with_seed(number).usize(..3)).copied().unwrap_or_else(|| mixed(&mut self.rng));
            self.set(&grid, &at, value);
        }
        grid
    }

    pub fn add_score_options(
        &mut self,
        recipe: &Recipe,
        config: &Config,
        requests: usize,
        sizes: &Sizes,
        operands: &mut Operands<usize>,
    ) {
        let (heads, token_axes) = (config.heads, &sizes.token_axes[..]);
        if recipe.has("relative bias") {
            let shape = [token_axes, &[heads, self.pick(&[0, 1, 33, 33, 200, 200])]].concat();
            operands.relative_bias = Some(self.floats(&shape, shape.len(), 3.0));
        }
        if recipe.has("distance bias") {
            let shape = [heads, self.pick(&[1, 9, 257, 257])];
            operands.distance_bias = Some(self.floats(&shape, 2, 3.0));
        }
        let slopes = &[requests, heads][usize::from(!recipe.has("by request"))..];
        operands.alibi_slopes = recipe.has("alibi").then(|| self.floats(slopes, slopes.len(), 0.02));
        operands.sinks = recipe.has("sinks").then(|| self.floats(&[heads], 1, 6.0));
        if recipe.has("bias") {
            let (shape, dtype) = (self.grid(config, requests, sizes), self.pick(&FLOATS));
            let mixed =
                |rng: &mut Rng| if rng.u8(..5) == 0 { f64::NEG_INFINITY } else { 6.0 * rng.f64() - 3.0 };
            operands.bias = Some(self.in_blocks(dtype, shape, [f64::NEG_INFINITY, 0.0], mixed));
        }
        if recipe.has("mask") {
            let (shape, sparsity) = (self.grid(config, requests, sizes), self.pick(&[2, 2, 100]));
            operands.mask =
                Some(self.in_blocks(DType::Bool, shape, [0.0, 1.0], |rng| (rng.u8(..sparsity) == 0).into()));
        }
        if recipe.has("tree") {
            let (dtype, words) = (self.pick(&[DType::I32, DType::I64]), self.rng.usize(1..=2));
            let tree = self.tensor(dtype, &[token_axes, &[words]].concat(), token_axes.len(), 1, 0);
            self.rng.fill(&mut self.buffers.0[tree.buffer]);
            operands.tree_mask = Some(tree);
        }
        if recipe.has("custom") {
            let tokens = token_axes.iter().product();
            let periods = Vec::from_iter((0..requests).map(|_| self.rng.usize(2..9)));
            operands.extras = vec![self.floats(&[tokens, heads], 2, 1.0), self.list(&periods)];
            for (request, period) in periods.iter().enumerate() {
                self.set(&operands.extras[1], &[request], -(*period as f64));
            }
        }
    }
}
