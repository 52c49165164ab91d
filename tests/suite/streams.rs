//! One `Driver`'s GPU on several streams.

use crate::errors::mistake;
use crate::handles::numbers;
use crate::simple::{Simple, one_head};
use crate::stream::{Stream, is_amd};
use attn_launch::{Attention, Batch, Driver, Gpu, Mistake, Plan, Target};

const KEYS: usize = 3000;

impl Stream {
    fn beside(&self, gpu: &Gpu<Driver>) -> Gpu<Driver> {
        match self {
            Self::Cuda(stream) => gpu.on_cudarc(stream).unwrap(),
            // SAFETY: the stream is of the same device, and is never destroyed.
            Self::Hip(stream) => unsafe { gpu.on_stream(stream.cast()) },
        }
    }
}

/// The keys are split, so runs need counters and partial results.
fn layer(value: f64) -> Simple {
    let mut case = Simple::dense(one_head(), 1, 1, KEYS);
    case.set_values(&[], value);
    case
}

/// All buffers are the first stream's, and are dropped while other streams may still use them.
fn streams_share_a_plan(target: Target) {
    let streams = [(); 3].map(|()| Stream::new(target));
    let gpu = streams[0].open(target);
    let (attention, batch) = (Attention::new(&gpu, one_head()).unwrap(), Batch::dense(1, 1, KEYS));
    let mut workspace = gpu.allocate(attention.workspace_bytes(&batch).unwrap()).unwrap();
    let owned = attention.plan_owned(Batch::dense(1, 1, KEYS)).unwrap();
    for plan in [attention.plan(&batch, &mut workspace).unwrap(), owned] {
        let layers = |stream: &Stream, value| {
            let (attention, case, plan) = (attention.on(&stream.beside(&gpu)), layer(value), plan.clone());
            let (inputs, gpu) = (case.clone().into_case().upload(&gpu).unwrap(), &gpu);
            move || {
                let runs = if is_amd(target) { 2 } else { 300 };
                let outputs = Vec::from_iter((0..runs).map(|_| gpu.allocate(128).unwrap()));
                for out in &outputs {
                    let mut operands = case.operands.map(|id| &inputs[*id]);
                    operands.out.buffer = out;
                    attention.run(&plan, &operands).unwrap();
                }
                drop(inputs);
                gpu.follow(attention.gpu()).unwrap();
                outputs.iter().for_each(|out| assert_eq!(numbers(&gpu.download(out).unwrap()), [value; 64]));
            }
        };
        std::thread::scope(|scope| {
            for (stream, value) in streams.iter().zip([1.0, 2.0, 5.0]) {
                scope.spawn(layers(stream, value));
            }
        });
    }
}

fn another_stream_is_captured(target: Target) {
    let [first, second] = [(); 2].map(|()| Stream::new(target));
    let (gpu, case) = (first.open(target), layer(3.0));
    let buffers = case.clone().into_case().upload(&gpu).unwrap();
    let (batch, operands) = (Batch::dense(1, 1, KEYS), case.operands.map(|id| &buffers[*id]));
    let attention = Attention::new(&gpu, one_head()).unwrap();
    attention.warm_up(&batch, &operands).unwrap();
    let mut workspace = second.beside(&gpu).allocate(attention.workspace_bytes(&batch).unwrap()).unwrap();
    let replay = second.capture(|| {
        let attention = attention.on(&second.beside(&gpu));
        attention.run(&attention.plan(&batch, &mut workspace).unwrap(), &operands).unwrap();
    });
    let out = || numbers(&second.beside(&gpu).download(operands.out.buffer).unwrap());
    assert_ne!(out(), [3.0; 64], "a captured call ran at once");
    replay();
    assert_eq!(out(), [3.0; 64]);
}

fn a_workspace_that_others_could_write_is_refused(target: Target) {
    let [first, second] = [(); 2].map(|()| Stream::new(target));
    let (gpu, batch) = (first.open(target), Batch::dense(1, 1, KEYS));
    let (attention, side) = (Attention::new(&gpu, one_head()).unwrap(), second.beside(&gpu));
    let mut workspace = gpu.allocate(attention.workspace_bytes(&batch).unwrap()).unwrap();
    assert_eq!(
        mistake(attention.on(&side).plan(&batch, &mut workspace)),
        ("workspace".into(), Mistake::Foreign)
    );
    let clone = workspace.try_clone().unwrap();
    assert_eq!(mistake(attention.plan(&batch, &mut workspace)), ("workspace".into(), Mistake::Overlap));
    drop(clone);
    assert!(attention.plan(&batch, &mut workspace).is_ok());
    assert_eq!(mistake(side.follow(&first.open(target))), ("earlier".into(), Mistake::Foreign));
}

/// The emulator runs every call at once, but tells which streams were made to wait.
#[test]
#[cfg(unix)]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_streams_wait_only_for_what_they_share() {
    let emulator = crate::hosts::open_at(&crate::hosts::emulator());
    // SAFETY: that is the function's type.
    let next = unsafe { emulator.get::<extern "C" fn() -> i32>("emulator_next_waiting_stream") }.unwrap();
    let streams = [(); 2].map(|()| Stream::new(Target::Gfx950));
    let waiting = || {
        let name = |handle| {
            if matches!(streams[0], Stream::Hip(home) if home.addr() == handle) { "home" } else { "side" }
        };
        let mut names = Vec::from_iter(std::iter::from_fn(|| usize::try_from(next()).ok()).map(name));
        names.dedup();
        names
    };
    let (gpu, case) = (streams[0].open(Target::Gfx950), layer(3.0));
    let (attention, side) = (Attention::new(&gpu, one_head()).unwrap(), streams[1].beside(&gpu));
    let buffers = case.clone().into_case().upload(&gpu).unwrap();
    let run = |gpu, plan: &Plan<Driver>| {
        attention.on(gpu).run(plan, &case.operands.map(|id| &buffers[*id])).unwrap();
        waiting()
    };

    let batch = Batch::dense(1, 1, KEYS);
    let mut workspace = gpu.allocate(attention.workspace_bytes(&batch).unwrap()).unwrap();
    let lent = attention.plan(&batch, &mut workspace).unwrap();
    assert_eq!(
        [&gpu, &side, &side].map(|gpu| run(gpu, &lent)),
        [&[][..], &["side", "home"], &["side", "home"]]
    );
    let owned = attention.plan_owned(Batch::dense(1, 1, KEYS)).unwrap();
    assert_eq!([&gpu, &side, &side].map(|gpu| run(gpu, &owned)), [&[][..], &["side"], &[]]);
    drop(owned);
    assert_eq!(waiting(), ["home"], "the list is freed after the other stream's runs");
}

on_every_stream! {
    shared_plan = streams_share_a_plan;
    capture = another_stream_is_captured;
    shared_workspace = a_workspace_that_others_could_write_is_refused;
}
