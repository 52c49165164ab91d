//! The same planned launches on a stream and pointers of the caller's, with no CubeCL client. Here each buffer is
//! an allocation of its own, so a sanitizer sees any access outside one.

use crate::generate;
use crate::stream::{Stream, is_amd};
use crate::support::{assert_matches, assert_reproduces, is_full_run, reference, vectors};
use attn_cases::{Case, Operation};
use attn_launch::{Append, Attention, Config, DType, DeviceBuffer, Driver, Gpu, Operands, Target, Tensor};
use cudarc::driver::CudaContext;

impl Stream {
    pub fn open(&self, target: Target) -> Gpu<Driver> {
        Gpu::new(self.driver().with_code_cache(None)).unwrap().with_target(target).unwrap()
    }
}

fn reproduce(prefix: &str, target: Target) {
    let gpu = Stream::new(target).open(target);
    for (name, file) in vectors(prefix).into_iter().take(if is_full_run() { usize::MAX } else { 1 }) {
        assert_reproduces(&name, &file, &file.case.run(&gpu).unwrap());
    }
    assert!(gpu.take_status().unwrap().is_ok());
}

fn case() -> Case {
    generate::plain(Config::new(DType::BF16, 4, 2, 64).with_page_size(16), 1, 300)
}

fn joins_the_callers_capture(target: Target) {
    let (stream, case) = (Stream::new(target), case());
    let (gpu, Operation::Attend { config, batch, operands }) = (stream.open(target), &case.operation) else {
        unreachable!()
    };
    let owned = case.upload(&gpu).unwrap();
    // SAFETY: `owned` outlives every use of these.
    let foreign = |id: usize| unsafe { DeviceBuffer::from_raw(owned[id].address(), case.bytes(&id).len()) };
    let buffers = Vec::from_iter((0..owned.len()).map(foreign));
    let (batch, on_device) = (batch.map(|id| &buffers[*id]), operands.map(|id| &buffers[*id]));
    let attention = Attention::new(&gpu, config.clone()).unwrap();
    let mut workspace = gpu.allocate(attention.workspace_bytes(&batch).unwrap()).unwrap();
    attention.warm_up(&batch, &on_device).unwrap();

    let replay = stream
        .capture(|| attention.run(&attention.plan(&batch, &mut workspace).unwrap(), &on_device).unwrap());
    let out = || vec![gpu.download(on_device.out.buffer).unwrap()];
    assert!(out() == case.initial_outputs(), "a captured call ran at once");
    replay();
    assert_matches("replayed", &case, &out(), &reference(&case));
}

/// On Hopper a launch starts before the last has ended, and must still see all that it wrote: here each step
/// appends the previous output to the cache, and takes it as its queries.
fn each_launch_sees_the_one_before(target: Target) {
    let config = Config::new(DType::BF16, 8, 8, 64).with_page_size(16);
    let (stream, case) = (Stream::new(target), generate::with_lens(config, &[(1, 512); 2]));
    let (gpu, Operation::Attend { config, batch, operands }) = (stream.open(target), &case.operation) else {
        unreachable!()
    };
    let steps = if is_amd(target) { 2 } else { 60 };
    let run = |waits: bool| {
        let buffers = case.upload(&gpu).unwrap();
        let (batch, operands) = (batch.map(|id| &buffers[*id]), operands.map(|id| &buffers[*id]));
        let slots = gpu.upload(&[3i32, 70].map(i32::to_le_bytes).concat()).unwrap();
        let outputs = Vec::from_iter((0..steps).map(|_| gpu.upload(&[0xff; 2 * 8 * 64 * 2]).unwrap()));
        let rows = |buffer| Tensor::new(buffer, DType::BF16, [2, 8, 64]);
        let attention = Attention::new(&gpu, config.clone()).unwrap();
        let mut workspace = gpu.allocate(attention.workspace_bytes(&batch).unwrap()).unwrap();
        let mut launch_all = || {
            let (plan, mut q) = (attention.plan(&batch, &mut workspace).unwrap(), operands.q.clone());
            let (k, v) = (&operands.k, operands.v.as_ref().unwrap());
            for (step, out) in outputs.iter().enumerate() {
                if step % 2 == 1 {
                    let slots = Tensor::new(&slots, DType::I32, [2]);
                    gpu.append(&Append::new(q.clone(), q.clone(), slots, k.clone(), v.clone())).unwrap();
                }
                attention.run(&plan, &Operands::new(q, k.clone(), v.clone(), rows(out))).unwrap();
                assert!(!waits || gpu.take_status().unwrap().is_ok());
                q = rows(out);
            }
        };
        // The run that waits comes first, and compiles.
        if waits {
            launch_all()
        } else {
            stream.capture(launch_all)()
        }
        Vec::from_iter(outputs.iter().map(|out| gpu.download(out).unwrap()))
    };
    assert!(run(true) == run(false));
}

fn cached_code_gives_the_same_bits(target: Target) {
    let (stream, case, folder) = (Stream::new(target), case(), tempfile::tempdir().unwrap());
    let run = || {
        let gpu = Gpu::new(stream.driver().with_code_cache(Some(folder.path().into()))).unwrap();
        let results = case.run(&gpu.with_target(target).unwrap()).unwrap();
        let files = std::fs::read_dir(&folder)
            .unwrap()
            .map(|file| file.unwrap().metadata().unwrap().modified().unwrap());
        (results, std::collections::BTreeSet::from_iter(files))
    };
    let first = run();
    assert_matches("compiled", &case, &first.0, &reference(&case));
    assert!(!first.1.is_empty() && run() == first);
}

fn another_streams_buffer_is_refused(target: Target) {
    let ([gpu, other], case) = ([(); 2].map(|()| Stream::new(target).open(target)), case());
    let buffers = case.upload(&other).unwrap();
    let error = case.operation.launch(&gpu, &buffers).unwrap_err();
    assert_eq!(error.to_string(), "buffer: got one of another stream, expected one of this driver's stream");
}

#[test]
#[ignore = "needs an NVIDIA GPU: cargo xtask pack"]
fn cuda_slices_are_lent() {
    let (stream, case) = (CudaContext::new(0).unwrap().new_stream().unwrap(), case());
    let gpu = Gpu::new(Driver::from_cudarc(stream.clone()).unwrap().with_code_cache(None)).unwrap();
    let Operation::Attend { config, batch, operands } = &case.operation else { unreachable!() };
    let mut slices = Vec::from_iter(case.buffers.0.iter().map(|bytes| stream.clone_htod(bytes).unwrap()));
    let attend = |loans: Vec<attn_launch::Loan>| {
        gpu.attend(config, &batch.map(|id| &*loans[*id]), &operands.map(|id| &*loans[*id]))
    };

    let error = attend(slices.iter().map(|slice| gpu.executor().lend(slice).unwrap()).collect()).unwrap_err();
    assert_eq!(
        error.to_string(),
        "out: got a buffer that is lent for reading, expected one that can be written"
    );
    attend(slices.iter_mut().map(|slice| gpu.executor().lend_mut(slice).unwrap()).collect()).unwrap();
    assert_matches(
        "lent",
        &case,
        &[stream.clone_dtoh(&slices[operands.out.buffer]).unwrap()],
        &reference(&case),
    );
}

on_every_stream! {
    dense_prefill = |target| reproduce("dense_prefill", target);
    paged_prefill = |target| reproduce("paged_prefill", target);
    rel_decode = |target| reproduce("rel_decode", target);
    token_decode = |target| reproduce("token_decode", target);
    mla_cache_write = |target| reproduce("mla_cache_write", target);
    capture = joins_the_callers_capture;
    chain = each_launch_sees_the_one_before;
    code_cache = cached_code_gives_the_same_bits;
    other_stream = another_streams_buffer_is_refused;
}
