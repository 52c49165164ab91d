//! `stream_bench TARGET WORKLOAD...`: times workloads through a `Driver`, to set beside `attn bench`.
//!
//! It also reports the device's time for a `plan`, the host's for a `run`, and the wait for the first result, which
//! in a second process comes from the code cache. Inputs are not rotated, so choose workloads that are far larger than the L2 cache.

#[path = "../suite/stream.rs"]
mod stream;

use anyhow::{Context, Result, bail, ensure};
use attn_cases::method::{Pace, TOLERANCE, repeat};
use attn_cases::{Operation, Workload};
use attn_launch::{Attention, Gpu};
use std::time::{Duration, Instant};
use stream::Stream;

const ROUNDS: usize = 9;
const PLANS: u32 = 2000;
/// Few enough calls that the driver's queue never fills.
const QUEUED: u32 = 100;
/// The host's clock needs a whole burst to be one replay.
const PACE: Pace = Pace { least_samples: 1, most_samples: 1, ..Pace::GPU };

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (target, names) = arguments.split_first().context("usage: stream_bench TARGET WORKLOAD...")?;
    let stream = Stream::new(target.parse()?);
    let start = Instant::now();
    let gpu = Gpu::new(stream.driver())?.with_target(target.parse()?)?;
    println!("opened {} in {:.1?}", gpu.device(), start.elapsed());

    for workload in Workload::named(names)? {
        let case = workload.random_case();
        let Operation::Attend { config, batch, operands } = &case.operation else {
            bail!("{} is not attention", workload.name)
        };
        let buffers = case.upload(&gpu)?;
        let (batch, operands) = (batch.map(|id| &buffers[*id]), operands.map(|id| &buffers[*id]));
        let finish = |start: Instant| gpu.take_status().map(|_| start.elapsed());

        let start = Instant::now();
        let attention = Attention::new(&gpu, config.clone())?;
        let mut workspace = gpu.allocate(attention.workspace_bytes(&batch)?)?;
        let plan = attention.plan(&batch, &mut workspace)?;
        attention.run(&plan, &operands)?;
        let first = finish(start)?;
        let error = case.sampled_error(&case.sample()?, &gpu.download(operands.out.buffer)?)?;
        ensure!(error < TOLERANCE, "{} is off by {error}", workload.name);

        let start = Instant::now();
        attention.run(&plan, &operands)?;
        let count = (PACE.burst_s / finish(start)?.as_secs_f64()).ceil() as u32;
        let on_host = repeat(ROUNDS, || {
            let start = Instant::now();
            (0..QUEUED).try_for_each(|_| attention.run(&plan, &operands))?;
            let queued = start.elapsed();
            finish(start).map(|_| queued.as_secs_f64())
        })?;
        let on_host = Duration::from_secs_f64(on_host) / QUEUED;

        let on_device = |replay: Box<dyn Fn()>, calls: u32| {
            let sample = |_| {
                let start = Instant::now();
                replay();
                finish(start).map(|time| vec![time.as_secs_f64()])
            };
            repeat(ROUNDS, || PACE.burst(sample)).map(|seconds| Duration::from_secs_f64(seconds) / calls)
        };
        let runs = stream.capture(|| (0..count).for_each(|_| attention.run(&plan, &operands).unwrap()));
        let time = on_device(runs, count)?;
        let plans =
            stream.capture(|| (0..PLANS).for_each(|_| _ = attention.plan(&batch, &mut workspace).unwrap()));
        let (name, planned) = (&workload.name, on_device(plans, PLANS)?);
        println!(
            "{name}: {time:.1?}; planned in {planned:.1?}; queued in {on_host:.1?}; first result in {first:.1?}"
        );
    }
    Ok(())
}
