//! Forms of keys, scores and writes on inputs with plain answers, and their bad entries.

use crate::devices::On;
use crate::simple::{NAN, NO_KEY, Simple, ln, one_head};
use crate::support::{Runner, check};
use attn_cases::{Buffers, Case, Operation, UNWRITTEN};
use attn_launch::{Batch, Cache, Config, DType, Keys, Norm, Pairing, Queries, Rope, Status, Tensor, Write};
use attn_ref::number::decode;

/// Dense requests in which each value is its slot.
fn numbered(config: Config, requests: usize, q_len: usize, kv_len: usize) -> Simple {
    let mut case = Simple::dense(config, requests, q_len, kv_len);
    (0..requests)
        .for_each(|request| case.set_page(request, &Vec::from_iter((0..kv_len).map(|slot| slot as f64))));
    case
}

/// The result of a row that sees these slots of [`numbered`].
fn seeing(first: usize, last: usize) -> (f64, f64) {
    ((first + last) as f64 / 2.0, ln(last + 1 - first))
}

fn chunks_spans_and_strides_go_by_position(on: On) {
    let (causal, runner) = (one_head().with_causal(true), on.runner());
    // The keys are at 3 to 10, and the queries at 6 to 10.
    let mut case = numbered(causal.clone().with_chunk(4), 1, 5, 8);
    case.batch.key_offset = 3.into();
    case.expect_rows(&*runner, &[seeing(1, 3), seeing(1, 4), seeing(5, 5), seeing(5, 6), seeing(5, 7)]);

    let mut case = numbered(causal.clone(), 1, 5, 8);
    case.batch.spans = Some(case.buffers.tabulate(DType::I32, &[1, 1, 2], |i| [4.0, 7.0][i]));
    case.expect_rows(&*runner, &[seeing(0, 3), seeing(0, 6), seeing(0, 6), seeing(0, 6), seeing(0, 7)]);

    // The keys are at 1, 4, 7 and 10, and the queries at 0 to 4.
    let mut case = numbered(causal, 1, 5, 4);
    case.batch = case.batch.with_key_offset(1).with_key_stride(3).with_causal_offset(0);
    case.expect_rows(&*runner, &[(0.0, NO_KEY), seeing(0, 0), seeing(0, 0), seeing(0, 0), seeing(0, 1)]);
}

/// Two requests in one page of 300 slots: the first has 4 to 139, and the second uses 150 to 279 and one of its queries.
fn packed() -> Simple {
    let mut case = numbered(one_head(), 1, 4, 300);
    (0..4).chain(140..150).chain(280..300).for_each(|slot| case.set_values(&[0, slot], NAN));
    let [indptr, lens, first_slots, query_lens] =
        [&[0, 140, 290][..], &[140, 140], &[4, 10], &[2, 1]].map(|list| case.buffers.indices(list));
    case.batch =
        Batch::new(2, Queries::Uniform { len: 2 }, Keys::Packed { indptr, tokens: 300, lens: Some(lens) })
            .with_first_slots(first_slots)
            .with_query_lens(query_lens);
    case
}

fn padding_is_never_read(on: On) {
    packed().expect_rows(&*on.runner(), &[seeing(4, 139), seeing(4, 139), seeing(150, 279), (0.0, NO_KEY)]);
}

fn bad_entries_spoil_their_request_alone(on: On) {
    let damages: [(fn(&mut Simple), _); _] = [
        (|case| case.batch.first_slots = Some(case.buffers.indices(&[141, 10])), Status::BAD_LENGTH),
        (|case| case.batch.query_lens = Some(case.buffers.indices(&[3, 1])), Status::BAD_LENGTH),
        (
            |case| {
                let Keys::Packed { lens, .. } = &mut case.batch.keys else { unreachable!() };
                *lens = Some(case.buffers.indices(&[141, 140]));
            },
            Status::BAD_LENGTH,
        ),
        (
            |case| {
                let [lens, rows, first_slots] =
                    [[140, 280], [1, 0], [4, 150]].map(|list| case.buffers.indices(&list));
                case.batch.keys = Keys::Rows { capacity: 300, lens, rows: Some(rows) };
                case.batch.first_slots = Some(first_slots);
            },
            Status::BAD_PAGE,
        ),
    ];
    for (damage, status) in damages {
        let (mut case, gpu) = (packed(), on.open());
        damage(&mut case);
        assert!(case.clone().into_case().check().is_err());
        case.expect_rows(&gpu, &[(NAN, NAN), (NAN, NAN), seeing(150, 279), (0.0, NO_KEY)]);
        assert_eq!(gpu.status(), status);
    }
}

/// The first key's value is hidden, and has a scale that dwarfs the others'. Theirs differ by more than f16's range.
fn token_scales_may_be_of_any_size(on: On) {
    let config = Config::new(DType::F16, 1, 1, 64).with_cache_type(DType::E4M3).with_token_scales(true);
    for scales in [[1e25, 1e-20, 3e-20], [1e25, 4e20, 1e-20]] {
        let mut case = Simple::dense(config.clone(), 1, 1, 3);
        case.set_values(&[], 2.0);
        case.operands.out = case.buffers.output(DType::F32, &[1, 1, 64]);
        case.operands.mask = Some(case.buffers.tabulate(DType::Bool, &[1, 1, 1, 3], |key| key as f64));
        case.operands.k_token_scales = Some(case.buffers.tabulate(DType::F32, &[1, 3, 1], |_| 1.0));
        case.operands.v_token_scales = Some(case.buffers.tabulate(DType::F32, &[1, 3, 1], |key| scales[key]));
        case.expect_within(&*on.runner(), [1e-3, 1e-4], |_| Some((scales[1] + scales[2], ln(2))));
    }
}

/// Two tokens that are both `[3, 4, 0, 0]`, whose RMS is 2.5, into a cache of two slots. Position 1 turns by a right angle.
fn fused(pairing: Pairing, positions: [usize; 2]) -> (Buffers, Write<usize>) {
    let mut buffers = Buffers::default();
    let tokens = buffers.tabulate(DType::BF16, &[2, 1, 4], |i| [3.0, 4.0, 0.0, 0.0][i % 4]);
    let [k, v, q] =
        [&[1, 2, 1, 4][..], &[1, 2, 1, 4], &[2, 1, 4]].map(|shape| buffers.output(DType::BF16, shape));
    let norm = Norm::new(buffers.tabulate(DType::F32, &[4], |i| 2.5 * (i + 1) as f64), 1e-20);
    let table = buffers.tabulate(DType::F32, &[2, 4], |i| f64::from(i / 4 == i % 4 / 2));
    let rope = Rope::new(table, pairing).with_positions(buffers.indices(&positions));
    let write = Write::new(tokens.clone(), tokens.clone(), Batch::dense(1, 2, 2), Cache::new(k, v));
    (buffers, write.with_queries(tokens, q).with_k_norm(norm).with_rope(rope))
}

fn numbers(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    bytes.chunks(dtype.bytes()).map(|element| decode(dtype, element)).collect()
}

fn a_write_norms_and_then_turns(on: On) {
    for (pairing, k, q) in
        [(Pairing::Halves, [0, 0, 3, 8], [0, 0, 3, 4]), (Pairing::Neighbours, [-8, 3, 0, 0], [-4, 3, 0, 0])]
    {
        let (buffers, write) = fused(pairing, [0, 1]);
        let after = check("the write", &Case { buffers, operation: Operation::Write(write) }, &*on.runner());
        let expected = [[[3, 8, 0, 0], k], [[3, 4, 0, 0]; 2], [[3, 4, 0, 0], q]];
        for (after, expected) in after.iter().zip(expected) {
            assert_eq!(
                numbers(DType::BF16, after),
                Vec::from_iter(expected.concat().into_iter().map(f64::from))
            );
        }
    }
}

fn a_write_gives_each_token_its_scale(on: On) {
    let mut buffers = Buffers::default();
    let tokens = buffers.tabulate(DType::BF16, &[2, 1, 8], |i| {
        if i < 8 { -7.0 / (i + 1).next_power_of_two() as f64 } else { 0.0 }
    });
    let [k, v] = [DType::E4M3, DType::E5M2].map(|dtype| buffers.output(dtype, &[1, 2, 1, 8]));
    let k_scales = Tensor::new(buffers.output(DType::F32, &[4]).buffer, DType::F32, [1, 2, 1]);
    let v_scales = k_scales.clone().with_offset(2);
    let write = attn_launch::Append::new(tokens.clone(), tokens, buffers.indices(&[0, 1]), k, v)
        .with_token_scales(k_scales, v_scales);
    let after = on.runner().run(&Case { buffers, operation: Operation::Append(write) });
    assert_eq!(numbers(DType::E4M3, &after[0])[..3], [-448.0, -224.0, -112.0]);
    assert_eq!(
        numbers(DType::F32, &after[2]),
        [64f64, 8192.0].map(|by| [by.recip(), 0.5f64.powi(100)]).concat()
    );
}

fn a_write_reports_bad_entries(on: On) {
    let run = |(buffers, write): (Buffers, Write<usize>), status| {
        let (case, gpu) = (Case { buffers, operation: Operation::Write(write) }, on.open());
        assert!(case.check().is_err());
        let after = gpu.run(&case);
        assert_eq!(gpu.status(), status);
        after
    };
    let keys = numbers(DType::BF16, &run(fused(Pairing::Halves, [0, 2]), Status::BAD_LENGTH)[0]);
    assert!(keys[..4] == [3.0, 8.0, 0.0, 0.0] && keys[4..].iter().any(|key| key.is_nan()), "{keys:?}");

    for (page, len, status) in [(1, 2, Status::BAD_PAGE), (0, 3, Status::BAD_LENGTH)] {
        let (mut buffers, mut write) = fused(Pairing::Halves, [0, 1]);
        let table = Tensor::new(buffers.indices(&[page]).buffer, DType::I32, [1, 1]);
        write.slots = Batch::paged(Queries::Uniform { len: 2 }, table, buffers.indices(&[len])).into();
        assert_eq!(run((buffers, write), status)[..2], [[UNWRITTEN; 16]; 2]);
    }

    // No token is found to be the second request's.
    let (mut buffers, mut write) = fused(Pairing::Halves, [0, 1]);
    let queries = Queries::Ragged { indptr: buffers.indices(&[0, 2, 1, 2]), tokens: 2 };
    let table = Tensor::new(buffers.indices(&[0; 3]).buffer, DType::I32, [3, 1]);
    write.slots = Batch::paged(queries, table, buffers.indices(&[2; 3])).into();
    run((buffers, write), Status::BAD_LENGTH);
}

fn a_write_may_be_all_padding(on: On) {
    let (mut buffers, mut write) = fused(Pairing::Halves, [0, 1]);
    let queries = Queries::Ragged { indptr: buffers.indices(&[0]), tokens: 2 };
    write.slots =
        Batch::new(0, queries, Keys::Packed { indptr: buffers.indices(&[0]), tokens: 2, lens: None }).into();
    write.q_scale = buffers.output(DType::F32, &[0, 1]).into();
    let after = check("the write", &Case { buffers, operation: Operation::Write(write) }, &*on.runner());
    assert_eq!(after[..2], [[UNWRITTEN; 16]; 2]);
}

on_every_target! {
    positions = chunks_spans_and_strides_go_by_position;
    padding = padding_is_never_read;
    token_scales = token_scales_may_be_of_any_size;
    norm_and_rope = a_write_norms_and_then_turns;
    padded_write = a_write_may_be_all_padding;
    written_scales = a_write_gives_each_token_its_scale;
    [gpus]
    bad_entries = bad_entries_spoil_their_request_alone;
    bad_writes = a_write_reports_bad_entries;
}
