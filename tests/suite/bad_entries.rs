//! Entries that only the device can see are skipped and reported, and sound requests beside them are right.

use crate::devices::On;
use crate::simple::{NO_KEY, Simple, ln, one_head};
use attn_cases::{Buffers, Case, Operation, UNWRITTEN};
use attn_launch::{Append, DType, Keys, MlaWrite, PageCopy, Queries, Status};

/// Two requests of 256 keys with V = 3. `damage` spoils the first, whose row must then be `first_row`.
fn expect_report(on: On, status: Status, first_row: Option<(f64, f64)>, damage: impl FnOnce(&mut Simple)) {
    let pages: Vec<_> = (0..16).collect();
    let mut case = Simple::paged(one_head(), 16, 1, &[&pages, &pages], &[256, 256]);
    case.set_values(&[], 3.0);
    damage(&mut case);
    assert!(case.clone().into_case().check().is_err());
    let gpu = on.open();
    case.expect(&gpu, |row| if row == 0 { first_row } else { Some((3.0, ln(256))) });
    assert_eq!(gpu.take_status().unwrap(), status);
    assert!(gpu.take_status().unwrap().is_ok());
}

fn bad_pages(on: On) {
    for (dtype, id) in
        [(DType::I32, 16.0), (DType::I32, -1.0), (DType::I32, 2e9), (DType::I64, 2f64.powi(32))]
    {
        // The keys of a missing page read as zeros.
        expect_report(on, Status::BAD_PAGE, Some((3.0 * 15.0 / 16.0, ln(256))), |case| {
            let Keys::Table { table, .. } = &mut case.batch.keys else { unreachable!() };
            *table = case.buffers.tabulate(dtype, &[2, 16], |i| if i == 5 { id } else { (i % 16) as f64 });
        });
    }
}

fn bad_lengths(on: On) {
    let no_keys =
        |damage: &dyn Fn(&mut Simple)| expect_report(on, Status::BAD_LENGTH, Some((0.0, NO_KEY)), damage);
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
    expect_report(on, Status::BAD_LENGTH, None, |case| {
        case.batch.queries = Queries::Ragged { indptr: case.buffers.indices(&[1 << 30, 1, 2]), tokens: 2 };
    });
    expect_report(on, Status::BAD_LENGTH, None, |case| {
        case.operands.mask = Some(case.buffers.tabulate(DType::Bool, &[1, 1, 1, 8], |_| 1.0));
    });
    expect_report(on, Status::BAD_LENGTH, None, |case| {
        case.operands.bias = Some(case.buffers.tabulate(DType::F32, &[1, 1, 1, 8], |_| 0.0));
    });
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
            for after in case.run(&gpu).unwrap() {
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
    [gpus]
    pages = bad_pages;
    lengths = bad_lengths;
    slots = bad_slots;
}
