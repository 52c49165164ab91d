mod one_key;

fn main() -> attn_launch::Result<()> {
    // SAFETY: the null stream always exists.
    let driver = unsafe { attn_launch::Driver::from_hip(std::ptr::null_mut()) }?;
    one_key::attend(&attn_launch::Gpu::new(driver.with_code_cache(None))?)
}
