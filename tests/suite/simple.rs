//! Small problems whose answers can be worked out by hand: queries are zero, so weights are uniform, and
//! each value is one number in every lane.

use crate::support::{Runner, is_close};
use attn_cases::{Buffers, Case, Operation};
use attn_launch::{Batch, Config, DType, Keys, Operands, Queries, Tensor};
use attn_ref::number::{byte_offset, decode, encode};

pub const NAN: f64 = f64::NAN;
pub const NO_KEY: f64 = f64::NEG_INFINITY;

/// One head of 64, at scale 1, in pages of 16.
pub fn one_head() -> Config {
    Config::new(DType::BF16, 1, 1, 64).with_scale(1.0).with_page_size(16)
}

#[derive(Clone)]
pub struct Simple {
    pub buffers: Buffers,
    pub config: Config,
    pub batch: Batch<usize>,
    pub operands: Operands<usize>,
}

impl Simple {
    /// Requests of `q_len` queries, each with a row of `table` and one of `lens`, on a cache of zeros.
    pub fn paged(config: Config, pages: usize, q_len: usize, table: &[&[i64]], lens: &[usize]) -> Self {
        let mut buffers = Buffers::default();
        let width = table[0].len();
        let table =
            buffers.tabulate(DType::I32, &[lens.len(), width], |i| table[i / width][i % width] as f64);
        let keys = Keys::Table { table, lens: buffers.indices(lens), rows: None };
        let batch = Batch::new(lens.len(), Queries::Uniform { len: q_len }, keys);
        Self::new(buffers, [pages, config.page_size], config, batch)
    }

    pub fn dense(config: Config, requests: usize, q_len: usize, kv_len: usize) -> Self {
        let batch = Batch::new(requests, Queries::Uniform { len: q_len }, Keys::Dense { len: kv_len });
        Self::new(Buffers::default(), [requests, kv_len], config, batch)
    }

    fn new(
        mut buffers: Buffers,
        [pages, page_size]: [usize; 2],
        config: Config,
        batch: Batch<usize>,
    ) -> Self {
        let mut zeros = |dtype: DType, shape: &[usize]| {
            buffers.add(dtype, shape, vec![0; shape.iter().product::<usize>() * dtype.bytes()])
        };
        let (tokens, cache) = (
            batch.tokens(),
            [pages, page_size, config.kv_heads, config.cache_type.row_len(config.head_size)],
        );
        let q = zeros(config.query_type, &[tokens, config.heads, config.head_size]);
        let k = zeros(config.cache_type, &cache);
        let v = (!config.values_in_keys)
            .then(|| zeros(config.cache_type, &[pages, page_size, config.kv_heads, config.value_size]));
        let out_type = if config.query_type.is_fp8() { DType::BF16 } else { config.query_type };
        let out = buffers.output(out_type, &[tokens, config.heads, config.value_size]);
        let mut operands =
            Operands::latent(q, k, out).with_lse(buffers.output(DType::F32, &[tokens, config.heads]));
        operands.v = v;
        Self { buffers, config, batch, operands }
    }

    /// Sets every element under the leading index `at` of a tensor whose other axes are contiguous.
    pub fn fill(&mut self, tensor: &Tensor<usize>, at: &[usize], value: f64) {
        let count = tensor.shape[at.len()..].iter().product();
        let bytes = &mut self.buffers.0[tensor.buffer][byte_offset(tensor, at)..];
        bytes
            .chunks_mut(tensor.dtype.bytes())
            .take(count)
            .for_each(|element| encode(tensor.dtype, value, element));
    }

    pub fn set_keys(&mut self, at: &[usize], value: f64) {
        self.fill(&self.operands.k.clone(), at, value);
    }

    pub fn set_values(&mut self, at: &[usize], value: f64) {
        self.fill(&self.operands.v.as_ref().unwrap_or(&self.operands.k).clone(), at, value);
    }

    /// Gives the first slots of `page` these values.
    pub fn set_page(&mut self, page: usize, values: &[f64]) {
        values.iter().enumerate().for_each(|(slot, value)| self.set_values(&[page, slot], *value));
    }

    pub fn into_case(self) -> Case {
        let Self { buffers, config, batch, operands } = self;
        Case { buffers, operation: Operation::Attend { config, batch, operands } }
    }

    /// Runs, and checks every row for which `expected` gives an (output, log-sum-exp).
    #[track_caller]
    pub fn expect(self, runner: &dyn Runner, expected: impl Fn(usize) -> Option<(f64, f64)>) {
        self.expect_within(runner, [1.0 / 128.0, 1e-4], expected);
    }

    /// The same, with these tolerances: of the output relative to it, and of the log-sum-exp beyond its rounding.
    #[track_caller]
    pub fn expect_within(
        self,
        runner: &dyn Runner,
        [of_out, of_lse]: [f64; 2],
        expected: impl Fn(usize) -> Option<(f64, f64)>,
    ) {
        let (dtype, size) = (self.operands.out.dtype, self.config.value_size);
        let results = runner.run(&self.into_case());
        for (row, (out, lse)) in
            results[0].chunks_exact(dtype.bytes() * size).zip(results[1].chunks(4)).enumerate()
        {
            let Some((expected_out, expected_lse)) = expected(row) else { continue };
            let (lse, rounding) = (decode(DType::F32, lse), expected_lse.abs() * f64::from(f32::EPSILON));
            assert!(
                is_close(lse, expected_lse, of_lse.max(rounding)),
                "row {row}: LSE {lse}, not {expected_lse}"
            );
            for out in out.chunks(dtype.bytes()).map(|element| decode(dtype, element)) {
                assert!(
                    is_close(out, expected_out, expected_out.abs() * of_out),
                    "row {row}: {out}, not {expected_out}"
                );
            }
        }
    }

    #[track_caller]
    pub fn expect_rows(self, runner: &dyn Runner, rows: &[(f64, f64)]) {
        assert_eq!(rows.len(), self.batch.tokens() * self.config.heads);
        self.expect(runner, |row| Some(rows[row]));
    }
}

/// The log-sum-exp of `keys` scores of zero.
pub fn ln(keys: usize) -> f64 {
    (keys as f64).ln()
}
