//! Entries that only the device can see make their rows NaN and are reported, and sound requests beside them are right.

use crate::devices::On;
use crate::simple::{NAN, Simple, ln, one_head};
use crate::support::Runner;
use attn_cases::{Buffers, Case, Operation, UNWRITTEN};
use attn_launch::{Append, CacheLayout, DType, Error, Keys, MlaWrite, PageCopy, Queries, Status};
use attn_ref::number::decode;

/// Two requests of 256 keys with V = 3. `damage` spoils so many of them, from the first.
fn expect_report(on: On, status: Status, spoilt: usize, damage: impl FnOnce(&mut Simple)) {
    let pages: Vec<_> = (0..16).collect();
    let mut case = Simple::paged(one_head(), 16, 1, &[&pages, &pages], &[256, 256]);
    case.set_values(&[], 3.0);
    damage(&mut case);
    assert!(case.clone().into_case().check().is_err());
    let gpu = on.open();
    case.expect(&gpu, |row| Some(if row < spoilt { (NAN, NAN) } else { (3.0, ln(256)) }));
    assert_eq!(gpu.take_status().unwrap(), status);
    assert!(gpu.take_status().unwrap().is_ok());
}

fn bad_pages(on: On) {
    for (dtype, id) in
        [(DType::I32, 16.0), (DType::I32, -1.0), (DType::I32, 2e9), (DType::I64, 2f64.powi(32))]
    {
        expect_report(on, Status::BAD_PAGE, 1, |case| {
            let Keys::Table { table, .. } = &mut case.batch.keys else { unreachable!() };
            *table = case.buffers.tabulate(dtype, &[2, 16], |i| if i == 5 { id } else { (i % 16) as f64 });
        });
    }
}

fn bad_lengths(on: On) {
    let no_keys = |damage: &dyn Fn(&mut Simple)| expect_report(on, Status::BAD_LENGTH, 1, damage);
    for len in [257.0, -1.0, 2f64.powi(32)] {
        no_keys(&|case| {
            let Keys::Table { lens, .. } = &mut case.batch.keys else { unreachable!() };
            *lens = case.buffers.tabulate(DType::I64, &[2], |i| [len, 256.0][i]);
        });
    }
    for position in [-3e8, 3e8, 2f64.powi(32)] {
        let list = |case: &mut Simple, sound| {
            case.buffers.tabulate(DType::I64, &[2], |i| [position, sound][i]).into()
        };
        no_keys(&|case| case.batch.key_offset = list(case, 7.0));
        no_keys(&|case| case.batch.causal_offset = Some(list(case, -7.0)));
    }
    no_keys(&|case| {
        let Keys::Table { rows, .. } = &mut case.batch.keys else { unreachable!() };
        *rows = Some(case.buffers.indices(&[2, 1]));
    });
    for (indptr, last) in [([9, 2, 18], [16, 16]), ([0, 2, 18], [17, 16]), ([0, 2, 18], [0, 16])] {
        no_keys(&|case| {
            let (indptr, indices) = (case.buffers.indices(&indptr), case.buffers.indices(&[0; 18]));
            case.batch.keys =
                Keys::Csr { indptr, indices, last_page_lens: Some(case.buffers.indices(&last)) };
        });
    }
    for (indptr, spoilt) in
        [([1 << 30, 1, 2], 1), ([0, 9, 2], 2), ([0, 2, 1], 2), ([1, 0, 2], 2), ([7, 7, 7], 2)]
    {
        expect_report(on, Status::BAD_LENGTH, spoilt, |case| {
            case.batch.queries = Queries::Ragged { indptr: case.buffers.indices(&indptr), tokens: 2 };
        });
    }
    for columns in [8, 0] {
        expect_report(on, Status::BAD_LENGTH, 2, |case| {
            case.operands.mask = Some(case.buffers.tabulate(DType::Bool, &[1, 1, 1, columns], |_| 1.0));
        });
    }
    expect_report(on, Status::BAD_LENGTH, 2, |case| {
        case.operands.bias = Some(case.buffers.tabulate(DType::F32, &[1, 1, 1, 8], |_| 0.0));
    });
}

/// One block runs all the items, so a mark on one must not pass to the next. The bad page is in a late split or segment.
fn a_bad_page_spoils_its_request_alone(on: On) {
    for (config, q_len) in [(one_head(), 1), (one_head(), 130), (one_head().with_batch_invariant(true), 2)] {
        let (sound, bad) = ([0; 140], [&[0; 133][..], &[1], &[0; 6]].concat());
        let lens = [40, 2240, 40, 40, 40, 40, 40, 40, 2240];
        let table =
            Vec::from_iter((0..lens.len()).map(|request| if request == 1 { &bad[..] } else { &sound }));
        let mut case = Simple::paged(config, 1, q_len, &table, &lens);
        case.set_values(&[], 3.0);
        let runner = on.runner_with(Some(1));
        case.expect(&*runner, |row| {
            Some(if row / q_len == 1 { (NAN, NAN) } else { (3.0, ln(lens[row / q_len])) })
        });
        assert_eq!(runner.status(), Status::BAD_PAGE);
    }
}

fn the_next_wait_gives_the_error_once(on: On) {
    let (gpu, case) = (on.open(), Simple::paged(one_head(), 1, 1, &[&[1]], &[16]).into_case());
    let (buffers, out) = (case.upload(&gpu).unwrap(), case.operation.outputs()[0].buffer);
    case.operation.launch(&gpu, &buffers).unwrap();
    assert_eq!(gpu.download(&buffers[out]), Err(Error::Reported(Status::BAD_PAGE)));
    assert!(decode(DType::BF16, &gpu.download(&buffers[out]).unwrap()).is_nan());
    assert_eq!(gpu.take_status(), Ok(Status::BAD_PAGE));

    case.operation.launch(&gpu, &buffers).unwrap();
    assert_eq!(gpu.take_status(), Ok(Status::BAD_PAGE));
    assert!(gpu.download(&buffers[out]).is_ok(), "the status was taken");
}

/// Head 0 has a scale that cannot be divided by, and head 1 a scale of 2.
fn a_scale_of_zero_serves_only_zeros(on: On) {
    for (scale, value) in [(0.0, 0.0), (0.0, 1.0), (1e-40, 0.0), (NAN, 1.0), (f64::INFINITY, 1.0)] {
        let mut buffers = Buffers::default();
        let tokens =
            buffers.tabulate(DType::BF16, &[1, 2, 16], |i| if i == 5 { value } else { (i / 16) as f64 });
        let (scales, slots) =
            (buffers.tabulate(DType::F32, &[2], |head| [scale, 2.0][head]), buffers.indices(&[0]));
        let [k, v] = [(); 2].map(|()| buffers.output(DType::E4M3, &[1, 1, 2, 16]));
        let write = Append::new(tokens.clone(), tokens, slots, k, v).with_scales(scales.clone(), scales);
        let case = Case { buffers, operation: Operation::Append(write) };
        let mut expected = [[0; 16], [0x30; 16]].concat();
        assert_eq!(case.reference().ok(), (value == 0.0).then(|| vec![expected.clone(); 2]));
        if value != 0.0 && matches!(on, On::Cpu(_)) {
            assert!(
                case.run_on_cpu(&attn_cpu::Cpu::new()).unwrap_err().to_string().starts_with("k_scale[0]: ")
            );
            continue;
        }
        let runner = on.runner();
        expected[5] = if value == 0.0 { 0 } else { 0x7f };
        assert_eq!(runner.run(&case), [expected.clone(), expected]);
        assert_eq!(runner.status(), if value == 0.0 { Status::default() } else { Status::BAD_SCALE });
    }
}

fn nvfp4_keeps_nan_for_a_scale_of_zero(on: On) {
    let config = one_head().with_values_in_keys(32).with_page_size(128).with_cache_type(DType::Nvfp4);
    let mut case = Simple::paged(config.with_cache_layout(CacheLayout::Shuffled), 1, 1, &[&[0]], &[1]);
    let mut buffers = case.buffers.clone();
    let (ones, scale) =
        (buffers.tabulate(DType::BF16, &[1, 1, 32], |_| 1.0), buffers.tabulate(DType::F32, &[1], |_| 0.0));
    let write = MlaWrite::new(ones.clone(), ones, buffers.indices(&[0]), case.operands.k.clone());
    let operation = Operation::WriteMla(write.with_cache_layout(CacheLayout::Shuffled).with_scale(scale));
    let gpu = on.open();
    case.buffers.0[case.operands.k.buffer] = gpu.run(&Case { buffers, operation }).remove(0);
    assert_eq!(gpu.status(), Status::BAD_SCALE);
    case.expect_rows(&gpu, &[(NAN, NAN)]);
}

/// Caches have four slots, or pages of one token, and a fifth as a guard. Only the last may be written.
fn bad_slots(on: On) {
    for bad in [4.0, 2f64.powi(31), 2f64.powi(32)] {
        let mut buffers = Buffers::default();
        let tokens = buffers.tabulate(DType::BF16, &[2, 1, 32], |_| 0.0);
        let zeros = buffers.tabulate(DType::E4M3, &[4, 1, 1, 32], |_| 0.0);
        let (damaged, sound) =
            (buffers.tabulate(DType::I64, &[2], |i| [bad, 3.0][i]), buffers.indices(&[0, 3]));
        let [mla, k, v] = [64, 32, 32].map(|size| {
            let mut cache = buffers.output(DType::E4M3, &[5, 1, 1, size]);
            cache.shape[0] = 4;
            cache
        });
        let copy = |from: &_, to: &_| {
            Operation::CopyPages(PageCopy::new(
                zeros.clone(),
                k.clone(),
                Clone::clone(from),
                Clone::clone(to),
            ))
        };
        for (operation, status) in [
            (
                Operation::WriteMla(MlaWrite::new(tokens.clone(), tokens.clone(), damaged.clone(), mla)),
                Status::BAD_SLOT,
            ),
            (
                Operation::Append(Append::new(tokens.clone(), tokens, damaged.clone(), k.clone(), v)),
                Status::BAD_SLOT,
            ),
            (copy(&damaged, &sound), Status::BAD_PAGE),
            (copy(&sound, &damaged), Status::BAD_PAGE),
        ] {
            let (gpu, case) = (on.open(), Case { buffers: buffers.clone(), operation });
            assert!(case.check().is_err());
            for after in gpu.run(&case) {
                assert_eq!(
                    after,
                    [UNWRITTEN, UNWRITTEN, UNWRITTEN, 0, UNWRITTEN]
                        .map(|byte| vec![byte; after.len() / 5])
                        .concat()
                );
            }
            assert_eq!(gpu.take_status().unwrap(), status);
        }
    }
}

on_every_target! {
    scales = a_scale_of_zero_serves_only_zeros;
    [gpus]
    nvfp4_scale = nvfp4_keeps_nan_for_a_scale_of_zero;
    late_page = a_bad_page_spoils_its_request_alone;
    next_wait = the_next_wait_gives_the_error_once;
    pages = bad_pages;
    lengths = bad_lengths;
    slots = bad_slots;
}
