use attn_launch::{Batch, Config, DType, Executor, Gpu, Keys, Operands, Queries, Result, Target, Tensor};

pub fn attend(gpu: &Gpu<impl Executor>) -> Result<()> {
    assert_eq!(gpu.target(), Target::Gfx950);

    // With one key, the output is its value.
    let ones = [0x80, 0x3f].repeat(64);
    let (input, out) = (gpu.upload(&ones)?, gpu.allocate(ones.len())?);
    let view = |buffer| Tensor::new(buffer, DType::BF16, [1, 1, 1, 64]);
    let batch = Batch::new(1, Queries::Uniform { len: 1 }, Keys::Dense { len: 1 });
    let operands = Operands::new(view(&input), view(&input), view(&input), view(&out));
    gpu.attend(&Config::new(DType::BF16, 1, 1, 64), &batch, &operands)?;
    assert_eq!(gpu.download(&out)?, ones);
    Ok(())
}
