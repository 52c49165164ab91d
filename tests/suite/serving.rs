//! The calls of an engine's step, together: warming up, writing the cache, and replaying a graph.

use crate::devices::On;
use crate::simple::{Simple, ln, one_head};
use crate::support::{capture, described, overwrite};
use attn_cases::{Buffers, UNWRITTEN};
use attn_launch::{
    Append, Attention, Batch, Config, DType, Keys, Operands, PageCopy, PageOrder, Queries, Tensor,
};
use attn_ref::number::decode;
use std::collections::HashSet;

fn a_graph_follows_rewritten_lengths(on: On) {
    let mut short = Simple::paged(one_head(), 64, 1, &[&[&[0][..], &[-1; 63]].concat()], &[16]);
    let mut long = Simple::paged(one_head(), 64, 1, &[&Vec::from_iter(0..64)], &[1024]);
    for case in [&mut short, &mut long] {
        case.set_values(&[], 5.0);
        case.set_values(&[0], 1.0);
    }
    let gpu = on.open();
    let buffers = short.clone().into_case().upload(&gpu).unwrap();
    let (batch, operands) = (short.batch.map(|id| &buffers[*id]), short.operands.map(|id| &buffers[*id]));
    let attention = Attention::new(&gpu, one_head()).unwrap();
    let workspace = gpu.allocate(attention.workspace_bytes(&batch).unwrap()).unwrap();
    let graph = capture(&gpu, || {
        attention.run(&attention.plan(&batch, &mut workspace.clone()).unwrap(), &operands).unwrap()
    });

    let Keys::Table { table, lens, .. } = &short.batch.keys else { unreachable!() };
    for (case, out, lse) in [(&long, 4.9375, ln(1024)), (&short, 1.0, ln(16))] {
        [table.buffer, lens.buffer]
            .iter()
            .for_each(|id| overwrite(&gpu, &buffers[*id], &case.buffers.0[*id]));
        // SAFETY: the buffers and the workspace are alive, and this thread's stream is theirs.
        unsafe { graph.replay() }.unwrap();
        assert!(
            gpu.download(operands.out.buffer)
                .unwrap()
                .chunks(2)
                .all(|element| decode(DType::BF16, element) == out)
        );
        assert!(
            (decode(DType::F32, &gpu.download(operands.lse.as_ref().unwrap().buffer).unwrap()) - lse).abs()
                < 1e-4
        );
    }
}

/// The same graph finds a prefix where the table has one, and none where it has not.
fn a_graph_follows_shared_prefixes(on: On) {
    let pages = |first: i64| Vec::from_iter(first..first + 64);
    let [shared, apart] = [[0, 0], [0, 64]].map(|firsts| {
        let mut case =
            Simple::paged(one_head(), 128, 1, &[&pages(firsts[0]), &pages(firsts[1])], &[1024, 1000]);
        case.set_values(&[], 5.0);
        (0..64).for_each(|page| case.set_values(&[page], 1.0));
        case
    });
    let gpu = on.open();
    let buffers = shared.clone().into_case().upload(&gpu).unwrap();
    let (batch, operands) = (shared.batch.map(|id| &buffers[*id]), shared.operands.map(|id| &buffers[*id]));
    let attention = Attention::new(&gpu, one_head()).unwrap();
    let workspace = gpu.allocate(attention.workspace_bytes(&batch).unwrap()).unwrap();
    let graph = capture(&gpu, || {
        attention.run(&attention.plan(&batch, &mut workspace.clone()).unwrap(), &operands).unwrap()
    });

    let Keys::Table { table, .. } = &shared.batch.keys else { unreachable!() };
    for (case, means) in [(&apart, [1.0, 5.0]), (&shared, [1.0, 1.0]), (&apart, [1.0, 5.0])] {
        overwrite(&gpu, &buffers[table.buffer], &case.buffers.0[table.buffer]);
        // SAFETY: the buffers and the workspace are alive, and this thread's stream is theirs.
        unsafe { graph.replay() }.unwrap();
        let out = gpu.download(operands.out.buffer).unwrap();
        assert_eq!([0, out.len() / 2].map(|at| decode(DType::BF16, &out[at..])), means);
    }
}

/// Two requests fork from a page of three tokens, and each appends a fourth.
fn an_allocated_cache_is_written_forked_and_read(on: On) {
    let (gpu, mut host) = (on.open(), Buffers::default());
    let config = Config::new(DType::BF16, 2, 2, 64).with_page_size(16).with_cache_type(DType::E4M3);
    let tokens = |host: &mut Buffers, values: &[f64]| {
        host.tabulate(DType::BF16, &[values.len(), 2, 64], |i| values[i / 128])
    };
    let tensors = [
        tokens(&mut host, &[1.0, 2.0, 3.0]),
        host.indices(&[32, 33, 34]),
        tokens(&mut host, &[6.0, 10.0]),
        host.indices(&[35, 3]),
        host.indices(&[2]),
        host.indices(&[0]),
        host.tabulate(DType::I32, &[2, 1], |i| [2.0, 0.0][i]),
        host.indices(&[4, 4]),
        host.tabulate(DType::F32, &[2], |head| [0.5, 0.125][head]),
        tokens(&mut host, &[0.0; 2]),
        host.output(DType::BF16, &[2, 2, 64]),
    ];
    for order in [PageOrder::TokenMajor, PageOrder::HeadMajor] {
        let buffers = Vec::from_iter(host.0.iter().map(|bytes| gpu.upload(bytes).unwrap()));
        let [prefix, prefix_slots, new, new_slots, from, to, table, lens, scales, q, out] =
            tensors.each_ref().map(|tensor| tensor.map(|id| &buffers[*id]));
        let cache = gpu.allocate_cache(&config, 3, order).unwrap();
        let (k, v) = (cache.k.borrowed(), cache.v.as_ref().unwrap().borrowed());
        assert_eq!(gpu.download(k.buffer).unwrap().len(), 3 * 16 * 2 * 64);
        let append = |tokens: Tensor<_>, slots| {
            let write = Append::new(tokens.clone(), tokens, slots, k.clone(), v.clone());
            gpu.append(&write.with_scales(1.0, scales.clone())).unwrap();
        };
        append(prefix, prefix_slots);
        for cache in [&k, &v] {
            gpu.copy_pages(&PageCopy::new(cache.clone(), cache.clone(), from.clone(), to.clone())).unwrap();
        }
        append(new, new_slots);

        let batch = Batch::new(2, Queries::Uniform { len: 1 }, Keys::Table { table, lens, rows: None });
        let operands = Operands::new(q, k.clone(), v.clone(), out).with_scales(1.0, 1.0, scales.clone());
        Attention::new(&gpu, config.clone()).unwrap().warm_up(&batch, &operands).unwrap();
        assert!(
            gpu.download(operands.out.buffer).unwrap().iter().all(|byte| *byte == UNWRITTEN),
            "warming up wrote"
        );
        gpu.attend(&config, &batch, &operands).unwrap();
        let out = gpu.download(operands.out.buffer).unwrap();
        assert_eq!(
            Vec::from_iter(out.chunks(2).map(|element| decode(DType::BF16, element))),
            [[3.0; 128], [4.0; 128]].concat()
        );
        assert!(gpu.take_status().unwrap().is_ok());
    }
}

on_every_target! {
    [gpus]
    rewritten_graph = a_graph_follows_rewritten_lengths;
    prefixes_in_a_graph = a_graph_follows_shared_prefixes;
    forked_cache = an_allocated_cache_is_written_forked_and_read;
}

#[test]
fn after_warming_up_no_batch_needs_another_kernel() {
    for gpu in ["A100", "H100", "MI355X", "MI300X"].map(described) {
        let config = Config::new(DType::BF16, 32, 8, 128).with_page_size(16);
        let call = |requests: usize, tokens: usize| {
            let tensor = |dtype, shape: &[usize]| Tensor::new(&usize::MAX, dtype, shape);
            let queries = Queries::Ragged { indptr: tensor(DType::I32, &[requests + 1]), tokens };
            let keys = Keys::Table {
                table: tensor(DType::I32, &[requests, tokens]),
                lens: tensor(DType::I32, &[requests]),
                rows: None,
            };
            let (rows, cache) =
                (tensor(DType::BF16, &[tokens, 32, 128]), tensor(DType::BF16, &[100, 16, 8, 128]));
            (Batch::new(requests, queries, keys), Operands::new(rows.clone(), cache.clone(), cache, rows))
        };
        let kernels =
            || HashSet::<_>::from_iter(gpu.executor().take_launches().into_iter().map(|launch| launch.0));
        let (batch, operands) = call(1, 1);
        Attention::new(&gpu, config.clone()).unwrap().warm_up(&batch, &operands).unwrap();
        let warm = kernels();
        for (requests, tokens) in [(1, 1), (7, 7), (7, 40), (300, 4000), (1, 17), (2, 100_000)] {
            let (batch, operands) = call(requests, tokens);
            gpu.attend(&config, &batch, &operands).unwrap();
        }
        assert_eq!(kernels(), warm);
    }
}
