//! An output that shares memory with another tensor is refused, and views that only interleave are not.

use crate::devices::On;
use crate::simple::{Simple, ln, one_head};
use attn_cases::{Buffers, Case, Operation};
use attn_launch::{Append, Attention, DType, LseBase, Merge, Partial, Tensor};

fn shared_memory_is_refused(on: On) {
    let sound = Simple::dense(one_head(), 1, 2, 2);
    let (mut in_place, mut in_cache, mut both) = (sound.clone(), sound.clone(), sound.clone());
    in_place.operands.out = sound.operands.q.clone();
    in_cache.operands.out.buffer = sound.operands.k.buffer;
    both.operands.lse = Some(Tensor::new(sound.operands.out.buffer, DType::F32, [2, 1]).with_offset(16));

    let mut buffers = Buffers::default();
    let (rows, lse) = (buffers.output(DType::BF16, &[1, 1, 64]), buffers.output(DType::F32, &[1, 1]));
    let (cache, slots) = (buffers.output(DType::BF16, &[1, 1, 1, 64]), buffers.indices(&[0]));
    let append = Operation::Append(Append::new(rows.clone(), rows.clone(), slots, cache.clone(), cache));
    let merge = Operation::Merge(Merge::new([Partial::new(rows.clone(), lse)], rows, LseBase::E));
    let others = [append, merge].map(|operation| Case { buffers: buffers.clone(), operation });

    let gpu = on.open();
    let cases = [in_place, in_cache, both].map(Simple::into_case).into_iter().chain(others);
    for (case, [output, other]) in
        cases.zip([["out", "q"], ["out", "k"], ["out", "lse"], ["k_cache", "v_cache"], ["out", "a part"]])
    {
        let error = case.run(&gpu).unwrap_err().to_string();
        assert_eq!(error, format!("{output}: got memory that {other} has too, expected its own"));
    }
}

/// Each token's output follows its query.
fn interleaved_views_are_served(on: On) {
    let mut case = Simple::dense(one_head(), 1, 2, 2);
    case.set_values(&[], 3.0);
    let pool = case.buffers.tabulate(DType::BF16, &[2, 2, 64], |_| 0.0);
    case.operands.q = Tensor::new(pool.buffer, DType::BF16, [2, 1, 64]).with_strides([128, 64, 1]);
    case.operands.out = case.operands.q.clone().with_offset(64);
    let rows = |row| Some((if row % 2 == 0 { 0.0 } else { 3.0 }, ln(2)));
    case.expect(&*on.runner(), rows);
}

fn warming_up_takes_any_memory(on: On) {
    let (gpu, case) = (on.open(), Simple::dense(one_head(), 1, 2, 2));
    let memory = gpu.allocate(4096).unwrap();
    let attention = Attention::new(&gpu, case.config).unwrap();
    assert_eq!(attention.warm_up(&case.batch.map(|_| &memory), &case.operands.map(|_| &memory)), Ok(()));
}

on_every_target! {
    [gpus]
    refused = shared_memory_is_refused;
    interleaved = interleaved_views_are_served;
    warm_up = warming_up_takes_any_memory;
}
