mod one_key;

fn main() -> attn_launch::Result<()> {
    one_key::attend(&attn_launch::Gpu::hip(0)?)
}
