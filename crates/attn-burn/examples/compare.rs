//! Times this crate and Burn's own attention on the benchmark's P1 and D1, in alternating rounds.
//!
//! ```sh
//! cargo run --release -p attn-burn --features wgpu,cuda --example compare -- --device cuda
//! ```

#[path = "serve/device.rs"]
mod device;

use anyhow::{Context, Result, ensure};
use attn_burn::{Config, DType, PagedCache, Requests};
use attn_cases::method::{LEAST_LAUNCHES, Pace, alternate, median};
use burn::prelude::*;
use burn::tensor::{
    self, Distribution, ProfileDuration, ProfileOptions, module, ops::AttentionModuleOptions,
};
use burn_cubecl::cubecl::future::block_on;
use clap::Parser;
use std::time::Instant;

const HEADS: usize = 32;
const KV_HEADS: usize = 8;
const GROUP: usize = HEADS / KV_HEADS;
const SIZE: usize = 128;
const PAGE_SIZE: usize = 16;
/// Both sides round to bf16.
const TOLERANCE: f32 = 2e-2;
/// One group of Burn's own prefills can outlast a burst.
const PACE: Pace = Pace { least_samples: 1, ..Pace::GPU };

/// The calls that the host is timed on together: a model's layers.
const QUEUED: u32 = 32;
const HOST_ROUNDS: usize = 15;

#[derive(Parser)]
struct Bench {
    /// wgpu, cuda or rocm.
    #[arg(long, default_value = "wgpu")]
    device: String,
    /// Each request's keys, in pages of 16.
    #[arg(long, default_value = "256")]
    pages: std::num::NonZeroU16,
    /// Bursts to take the median of.
    #[arg(long, default_value = "9")]
    rounds: std::num::NonZeroU16,
}

type Call<'a> = &'a (dyn Fn() -> Result<Tensor<4>> + Sync);

fn random<const D: usize>(shape: [usize; D], dtype: DType, device: &Device) -> Tensor<D> {
    let dtype = if dtype == DType::F32 { tensor::DType::F32 } else { tensor::DType::BF16 };
    Tensor::<D>::random(shape, Distribution::Normal(0.0, 1.0), device).cast(dtype)
}

/// The device's seconds for each of `groups` of calls that are queued together.
fn time(call: Call, groups: usize, device: &Device) -> Result<Vec<f64>> {
    let mut windows = Vec::new();
    for _ in 0..groups {
        let calls = || (0..LEAST_LAUNCHES).try_for_each(|_| call().map(drop));
        let (called, window) = device.profile_with(ProfileOptions::default().flush(), calls)?;
        called?;
        windows.push(window);
    }
    device.sync()?;
    let seconds = |window: ProfileDuration| Some(block_on(window.resolve())?.duration().as_secs_f64());
    windows.into_iter().map(seconds).collect::<Option<_>>().context("no timestamps")
}

/// The µs that a call takes its thread, and those until Burn's own thread has handed it to the device.
fn on_host<T>(call: impl Fn() -> Result<T>, device: &Device) -> Result<String> {
    let round = || {
        device.sync()?;
        let start = Instant::now();
        (0..QUEUED).try_for_each(|_| call().map(drop))?;
        let called = start.elapsed();
        device.flush()?;
        Ok([called, start.elapsed()].map(|time| 1e6 * time.as_secs_f64() / f64::from(QUEUED)))
    };
    let rounds = Result::<Vec<_>>::from_iter((0..HOST_ROUNDS).map(|_| round()))?;
    let [called, flushed] = [0, 1].map(|n| median(rounds.iter().map(|times| times[n]).collect()));
    Ok(format!("{called:.0} | {flushed:.0}"))
}

impl Bench {
    /// Our time on the device, Burn's, and their ratio.
    fn compare(&self, name: &str, calls: [Call; 2], device: &Device) -> Result<String> {
        let [ours, theirs] = [calls[0]()?, calls[1]()?].map(|out| out.cast(tensor::DType::F32));
        let squares = |tensor: Tensor<4>| tensor.square().sum().into_scalar::<f32>();
        let difference = (squares(ours - theirs.clone()) / squares(theirs)).sqrt();
        ensure!(difference < TOLERANCE, "{name}: the results differ by {difference}");

        let burst = |&side: &usize| PACE.burst(|groups| time(calls[side], groups, device));
        let times = alternate(self.rounds.get().into(), &[0, 1], burst)?;
        let [ours, theirs] = [times[0], times[1]].map(|group| 1e6 * group / LEAST_LAUNCHES as f64);
        Ok(format!("{ours:.1} | {theirs:.1} | {:.2}", theirs / ours))
    }

    /// Burn gets a copy of the keys and values for each head of a group.
    fn prefill(&self, dtype: DType, device: &Device) -> Result<()> {
        let (requests, len) = (4, usize::from(self.pages.get()) * PAGE_SIZE);
        let [q, k, v] =
            [HEADS, KV_HEADS, KV_HEADS].map(|heads| random([requests, heads, len, SIZE], dtype, device));
        let [all_k, all_v] = [&k, &v].map(|tensor| {
            tensor.clone().unsqueeze_dim::<5>(2).repeat_dim(2, GROUP).reshape([requests, HEADS, len, SIZE])
        });
        let causal = AttentionModuleOptions { is_causal: true, ..Default::default() };
        let ours = || Ok(attn_burn::try_attention(q.clone(), k.clone(), v.clone(), None, None, causal)?);
        let theirs = || Ok(module::attention(q.clone(), all_k.clone(), all_v.clone(), None, None, causal));
        println!("| P1 | {} | {} |", self.compare("P1", [&ours, &theirs], device)?, on_host(ours, device)?);
        Ok(())
    }

    /// Burn gets contiguous keys and values, and a group's heads as queries.
    fn decode(&self, dtype: DType, device: &Device) -> Result<()> {
        let (requests, pages) = (64, usize::from(self.pages.get()));
        let (len, config) =
            (pages * PAGE_SIZE, Config::new(dtype, HEADS, KV_HEADS, SIZE).with_page_size(PAGE_SIZE));
        let [q, k, v] = [GROUP, len, len].map(|len| random([requests, KV_HEADS, len, SIZE], dtype, device));

        let mut table = Vec::from_iter(0..(requests * pages) as i32);
        fastrand::shuffle(&mut table);
        let table = Tensor::<2, Int>::from_data(TensorData::new(table, [requests, pages]), device);
        let in_page = Tensor::arange(0..PAGE_SIZE as i64, device).unsqueeze::<2>();
        let slots = table.clone().reshape([-1, 1]) * PAGE_SIZE as i32 + in_page;
        let [new_k, new_v] = [&k, &v].map(|tensor| tensor.clone().swap_dims(1, 2).flatten(0, 1));
        let mut cache = PagedCache::new(&config, requests * pages, device)?;
        cache.append(new_k, new_v, slots.flatten(0, 1))?;

        let (starts, lens) =
            (Tensor::arange(0..requests as i64 + 1, device), Tensor::full([requests], len as i32, device));
        let step = Requests::new(requests, starts, table, lens)?;
        let (plan, rows) = (step.plan(&config)?, q.clone().reshape([requests, HEADS, SIZE]));
        let attend = || Ok(cache.attend(&plan, rows.clone())?);
        let ours = || attend().map(|out| out.reshape(q.dims()));
        let theirs =
            || Ok(module::attention(q.clone(), k.clone(), v.clone(), None, None, Default::default()));
        println!("| D1 | {} | {} |", self.compare("D1", [&ours, &theirs], device)?, on_host(attend, device)?);
        // The least that an op with a launch of its own can cost.
        println!("| Burn's `flip` | | | | {} |", on_host(|| Ok(rows.clone().flip([0])), device)?);
        Ok(())
    }
}

fn main() -> Result<()> {
    let bench = Bench::parse();
    let (device, dtype) = device::open(&bench.device)?;
    println!(
        "| Workload | attn-burn, µs | Burn, µs | Ratio | A call, µs | Until flushed, µs |\n| --- | --: | --: | --: | --: | --: |"
    );
    bench.prefill(dtype, &device)?;
    bench.decode(dtype, &device)
}
