//! Fixed sequences of tokens, and any step that an engine might take over them.

use attn_cases::{Buffers, Case, Operation};
use attn_launch::{Batch, Config, DType, Keys, Operands, Queries};
use attn_ref::number::decode;
use std::ops::Range;

/// One request: some of a sequence's tokens as queries, against some as keys.
#[derive(Clone)]
pub struct Request {
    pub sequence: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl Request {
    /// `queries` are the newest tokens.
    pub fn newest(sequence: usize, queries: Range<usize>) -> Self {
        Self { sequence, keys: 0..queries.end, queries }
    }
}

/// A number from -2 to 2 that depends on `what` alone.
fn noise(what: [usize; 4]) -> f64 {
    let seed = what.iter().fold(0u64, |seed, part| fastrand::Rng::with_seed(seed ^ *part as u64).u64(..));
    4.0 * fastrand::Rng::with_seed(seed).f64() - 2.0
}

/// A ragged step, on pages that `seed` scatters. With `biased` it has every bias, and sinks if it has first keys. Any
/// lists serve blocks of queries.
pub fn step(config: &Config, requests: &[Request], biased: bool, seed: u64) -> Case {
    let (mut buffers, heads, size) = (Buffers::default(), config.heads, config.page_size);
    let each = |part: fn(&Request) -> usize| Vec::from_iter(requests.iter().map(part));
    let width = each(|request| request.keys.len()).into_iter().max().unwrap().div_ceil(size);
    let (mut table, mut pages) = (vec![-1.0; requests.len() * width], Vec::new());
    for (r, request) in requests.iter().enumerate() {
        pages.extend((0..request.keys.len().div_ceil(size)).map(|page| (r, page)));
    }
    fastrand::Rng::with_seed(seed).shuffle(&mut pages);
    pages.iter().enumerate().for_each(|(id, (r, page))| table[r * width + page] = id as f64);

    let mut cache = |tensor: usize, len: usize| {
        let row = config.kv_heads * len;
        buffers.tabulate(config.cache_type, &[pages.len(), size, config.kv_heads, len], |i| {
            let (r, page) = pages[i / row / size];
            let key = requests[r].keys.start + page * size + i / row % size;
            if requests[r].keys.contains(&key) {
                noise([tensor, requests[r].sequence, key, i % row])
            } else {
                f64::NAN
            }
        })
    };
    let (k, v) = (cache(0, config.head_size), (!config.values_in_keys).then(|| cache(1, config.value_size)));
    let tokens = Vec::from_iter(
        requests.iter().flat_map(|r| r.queries.clone().map(|position| (r.sequence, position))),
    );
    let mut rows = |tensor: usize, dtype, len: usize| {
        let value = |i: usize| {
            noise([tensor, tokens[i / len / heads].0, tokens[i / len / heads].1, i % (len * heads)])
        };
        buffers.tabulate(dtype, &[tokens.len(), heads, len], value)
    };
    let (q, relative_bias) = (rows(2, config.query_type, config.head_size), rows(3, DType::F32, 150));
    let mut operands =
        Operands::latent(q, k, buffers.output(config.query_type, &[tokens.len(), heads, config.value_size]))
            .with_lse(buffers.output(DType::F32, &[tokens.len(), heads]));
    operands.v = v;
    if biased {
        let positions = each(|request| request.keys.end).into_iter().max().unwrap() + 1;
        let bias = |i: usize| noise([4, requests[i / positions].sequence, i % positions, 0]);
        operands = operands
            .with_relative_bias(relative_bias)
            .with_bias(buffers.tabulate(DType::BF16, &[requests.len(), 1, 1, positions], bias))
            .with_alibi_slopes(buffers.tabulate(DType::F32, &[heads], |head| 1e-3 / (1 + head) as f64));
        let has_first_keys = requests.iter().all(|request| request.keys.start == 0);
        operands.sinks =
            has_first_keys.then(|| buffers.tabulate(DType::F32, &[heads], |head| noise([5, head, 0, 0])));
    }

    if let Some(sparsity) = config.sparsity {
        // Every query has one list, which starts at the newest keys and then skips about.
        let (blocks, entries) = (tokens.len().div_ceil(sparsity.queries), sparsity.entries);
        let entry = |i: usize| {
            let count = requests[i / entries / blocks].keys.len().div_ceil(sparsity.keys);
            ((count - 1 + 5 * (i % entries)) % count) as f64
        };
        operands.key_lists = Some(buffers.tabulate(DType::I32, &[requests.len(), blocks, 1, entries], entry));
    }

    let starts =
        Vec::from_iter((0..=requests.len()).map(|r| requests[..r].iter().map(|r| r.queries.len()).sum()));
    let queries = Queries::Ragged { indptr: buffers.indices(&starts), tokens: tokens.len() };
    let table = buffers.tabulate(DType::I32, &[requests.len(), width], |i| table[i]);
    let keys = Keys::Table { table, lens: buffers.indices(&each(|request| request.keys.len())), rows: None };
    let batch = Batch::new(requests.len(), queries, keys)
        .with_causal_offset(buffers.indices(&each(|request| request.queries.start)))
        .with_key_offset(buffers.indices(&each(|request| request.keys.start)));
    Case { buffers, operation: Operation::Attend { config: config.clone(), batch, operands } }
}

/// The bytes of `out` and `lse` for each (sequence, position) of a step.
pub fn by_token(requests: &[Request], results: &[Vec<u8>]) -> Vec<((usize, usize), Vec<u8>)> {
    let tokens = Vec::from_iter(
        requests.iter().flat_map(|r| r.queries.clone().map(|position| (r.sequence, position))),
    );
    assert!(results[1].chunks(4).all(|lse| decode(DType::F32, lse).abs() < 100.0), "a row saw no key");
    let bytes = |i| {
        results.iter().flat_map(|all| all.chunks(all.len() / tokens.len()).nth(i).unwrap()).copied().collect()
    };
    tokens.iter().enumerate().map(|(i, token)| (*token, bytes(i))).collect()
}
