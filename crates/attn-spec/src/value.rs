use crate::error::require;
use crate::{DType, MAX_LENGTH, Result, Tensor};

/// A number that the host knows, or a list of them that only the device does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Value<T, B> {
    /// One number. A captured graph keeps it.
    Host(T),
    /// Numbers that are read when the kernel runs.
    Device(Tensor<B>),
    /// Not given: 1 for a scale and 0 for an offset, unless the field says otherwise.
    Unset,
}

/// A factor that dequantises. On the device it is f32: `[kv_heads]` or `[requests, kv_heads]`, where an axis
/// of length 1 is broadcast.
pub type Scale<B> = Value<f32, B>;

/// A position in a sequence. On the device it is i32 or i64: `[requests]`.
pub type Offset<B> = Value<i64, B>;

impl<B> From<f32> for Scale<B> {
    fn from(scale: f32) -> Self {
        Self::Host(scale)
    }
}

impl<B> From<i64> for Offset<B> {
    fn from(offset: i64) -> Self {
        Self::Host(offset)
    }
}

impl<T, B> From<Tensor<B>> for Value<T, B> {
    fn from(tensor: Tensor<B>) -> Self {
        Self::Device(tensor)
    }
}

impl<T: Copy, B> Value<T, B> {
    /// The number, if the host knows it.
    #[doc(hidden)]
    pub fn host(&self) -> Option<T> {
        if let Self::Host(number) = self { Some(*number) } else { None }
    }

    /// The tensor, if the numbers are on the device.
    #[doc(hidden)]
    pub fn device(&self) -> Option<&Tensor<B>> {
        if let Self::Device(tensor) = self { Some(tensor) } else { None }
    }

    /// The same value in another buffer.
    pub fn map<'a, C>(&'a self, buffer: impl FnOnce(&'a B) -> C) -> Value<T, C> {
        self.map_tensor(|tensor| tensor.map(buffer))
    }

    pub(crate) fn map_tensor<'a, C>(&'a self, moved: impl FnOnce(&'a Tensor<B>) -> Tensor<C>) -> Value<T, C> {
        match self {
            Self::Host(number) => Value::Host(*number),
            Self::Device(tensor) => Value::Device(moved(tensor)),
            Self::Unset => Value::Unset,
        }
    }
}

impl<B> Scale<B> {
    /// `on_host` checks a number that the host knows.
    pub(crate) fn check(
        &self,
        name: &str,
        [requests, kv_heads]: [usize; 2],
        on_host: fn(&str, f32) -> Result<()>,
        bytes: impl Fn(&B) -> usize,
    ) -> Result<()> {
        match self {
            Self::Host(scale) => on_host(name, *scale),
            Self::Device(scales) => {
                let heads = scales.one_or(scales.shape.len().saturating_sub(1), kv_heads);
                scales.check_by_head(name, &[DType::F32], requests, heads, bytes)
            }
            Self::Unset => Ok(()),
        }
    }
}

impl<B> Offset<B> {
    pub(crate) fn check(
        &self,
        name: &str,
        least: i64,
        requests: usize,
        bytes: impl Fn(&B) -> usize,
    ) -> Result<()> {
        match self {
            Self::Host(offset) => require_offset(name, *offset, least),
            Self::Device(offsets) => offsets.check(name, DType::INDICES, &[Some(requests)], bytes),
            Self::Unset => Ok(()),
        }
    }
}

pub(crate) fn require_offset(name: &str, offset: i64, least: i64) -> Result<()> {
    require(
        (least..=MAX_LENGTH as i64).contains(&offset),
        name,
        offset,
        format_args!("{least} to {MAX_LENGTH}"),
    )
}
