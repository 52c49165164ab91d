//! Calls that share tensors.

use crate::support::{Result, numbers};
use attn_candle::{Append, Attention, Config, DType, Ops, PageCopy, Plan, view};
use candle_core::{Device, Tensor};
use rayon::prelude::*;

/// Fails, rather than hangs, if `calls` deadlock.
fn assert_end(calls: impl FnOnce() + Send + 'static) {
    let (end, ended) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        calls();
        end.send(())
    });
    ended.recv_timeout(std::time::Duration::from_secs(120)).unwrap();
}

#[test]
fn threads_may_copy_in_opposite_directions() -> Result {
    let (ops, page) = (Ops::new(&Device::Cpu)?, view(&Tensor::new(&[0u32], &Device::Cpu)?)?);
    let [a, b] = [(); 2].map(|()| view(&numbers(&[2, 4, 1, 8], &Device::Cpu).unwrap()).unwrap());
    let copies = [(a.clone(), b.clone()), (b, a)]
        .map(|(from, to)| PageCopy::new(from, to, page.clone(), page.clone()));
    assert_end(move || {
        let repeat = |copy| (0..5000).for_each(|_| ops.copy_pages(copy).unwrap());
        std::thread::scope(|scope| copies.iter().for_each(|copy| _ = scope.spawn(move || repeat(copy))));
    });
    Ok(())
}

#[test]
fn rayon_jobs_may_share_a_cache() -> Result {
    let (ops, config) = (Ops::new(&Device::Cpu)?, Config::new(DType::F32, 4, 4, 8));
    let (q, keys) = (numbers(&[1, 1, 4, 8], &Device::Cpu)?, numbers(&[2, 1, 4096, 4, 8], &Device::Cpu)?);
    let (k, v, token) = (keys.get(0)?, keys.get(1)?, view(&q.get(0)?)?);
    let write =
        Append::new(token.clone(), token, view(&Tensor::new(&[0u32], &Device::Cpu)?)?, view(&k)?, view(&v)?);
    let call = move |job: usize| match job % 2 {
        0 => ops.append(&write).unwrap(),
        _ => drop(ops.dense(&config, &q, &k, &v).unwrap()),
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(8).build()?;
    assert_end(move || {
        pool.install(|| (0..2000).into_par_iter().with_max_len(1).for_each(&call));
        // A plain thread, whose work must not queue behind jobs that wait for its lock.
        std::thread::scope(|scope| {
            scope.spawn(|| (0..200).for_each(|_| call(1)));
            (0..2000).into_par_iter().for_each(|_| call(0));
        });
    });
    Ok(())
}

const _: () = {
    const fn is_handle<T: Clone + std::fmt::Debug + Send + Sync + 'static>() {}
    is_handle::<(Ops, Attention, Plan)>();
};
