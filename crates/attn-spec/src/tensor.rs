use crate::{DType, Mistake, Result};

/// A typed, strided view of a buffer. Offsets and strides count elements.
///
/// Making a view never fails: the call that receives it checks it against its buffer.
///
/// ```
/// use attn_spec::{DType, Tensor};
///
/// # let packed = ();
/// // The 8 key heads of 10 tokens, in a projection that holds 32 query, 8 key and 8 value heads of 128.
/// let k = Tensor::new(&packed, DType::BF16, [10, 8, 128]).with_strides([48 * 128, 128, 1]).with_offset(32 * 128);
/// assert_eq!(k.len(), 10 * 8 * 128);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tensor<B> {
    /// The memory.
    pub buffer: B,
    /// The element type.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The distance between neighbours on each axis.
    pub strides: Vec<usize>,
    /// Where the first element lies.
    pub offset: usize,
}

impl<B> Tensor<B> {
    /// A contiguous, row-major view from the start of `buffer`.
    pub fn new(buffer: B, dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        let shape = shape.into();
        let strides = (1..=shape.len()).map(|axis| product(&shape[axis..])).collect();
        Self { buffer, dtype, shape, strides, offset: 0 }
    }

    /// The same shape with other strides.
    pub fn with_strides(self, strides: impl Into<Vec<usize>>) -> Self {
        Self { strides: strides.into(), ..self }
    }

    /// The same view, starting `offset` elements into the buffer.
    pub fn with_offset(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        product(&self.shape)
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The same view of another buffer.
    pub fn map<'a, C>(&'a self, buffer: impl FnOnce(&'a B) -> C) -> Tensor<C> {
        let Self { dtype, offset, .. } = *self;
        Tensor {
            buffer: buffer(&self.buffer),
            dtype,
            shape: self.shape.clone(),
            strides: self.strides.clone(),
            offset,
        }
    }

    /// The same view, borrowing its buffer.
    pub fn borrowed(&self) -> Tensor<&B> {
        self.map(|buffer| buffer)
    }

    /// The same elements, with an axis of length 1 at `axis`.
    #[doc(hidden)]
    pub fn with_axis(mut self, axis: usize) -> Self {
        self.shape.insert(axis, 1);
        self.strides.insert(axis.min(self.strides.len()), 0);
        self
    }

    /// `len` elements of `dtype` from the byte `first` of each row of a checked tensor of bytes, whose rows they must suit.
    #[doc(hidden)]
    pub fn within_rows(mut self, dtype: DType, first: usize, len: usize) -> Self {
        let last = self.shape.len() - 1;
        self.strides[..last].iter_mut().for_each(|stride| *stride /= dtype.bytes());
        (self.dtype, self.shape[last], self.offset) =
            (dtype, len, self.offset.saturating_add(first) / dtype.bytes());
        self
    }

    /// Refuses another type or shape, and a view that reaches past its buffer, whose size `bytes` gives.
    pub(crate) fn check(
        &self,
        name: &str,
        types: &[DType],
        shape: &[Option<usize>],
        bytes: impl Fn(&B) -> usize,
    ) -> Result<()> {
        self.require_type(name, types)?;
        self.require_shape(name, shape)?;
        self.require_inside(name, bytes(&self.buffer))
    }

    /// The length to ask of an axis that may be broadcast.
    pub(crate) fn one_or(&self, axis: usize, len: impl Into<Option<usize>>) -> Option<usize> {
        if self.shape.get(axis) == Some(&1) { Some(1) } else { len.into() }
    }

    /// Refuses any but a list with an entry for each of `heads`, or such a list for each of `requests`.
    pub(crate) fn check_by_head(
        &self,
        name: &str,
        types: &[DType],
        requests: usize,
        heads: Option<usize>,
        bytes: impl Fn(&B) -> usize,
    ) -> Result<()> {
        let shape = [self.one_or(0, requests), heads];
        self.check(name, types, &shape[usize::from(self.shape.len() != 2)..], bytes)
    }

    /// Refuses a view that reaches past its buffer of `buffer_bytes`.
    pub(crate) fn require_inside(&self, name: &str, buffer_bytes: usize) -> Result<()> {
        let (rank, strides) = (self.shape.len(), &self.strides);
        Mistake::Layout.unless(
            strides.len() == rank,
            name,
            format_args!("strides {strides:?}"),
            format_args!("{rank} strides"),
        )?;
        if self.is_empty() {
            return Ok(());
        }
        let spans = self.shape.iter().zip(strides).map(|(len, stride)| (len - 1).saturating_mul(*stride));
        let last = spans.fold(self.offset, usize::saturating_add);
        let needed = last.saturating_add(1).saturating_mul(self.dtype.bytes());
        let given = format_args!("a buffer of {buffer_bytes} bytes");
        Mistake::TooSmall { needed }.unless(
            needed <= buffer_bytes,
            name,
            given,
            format_args!("{needed} bytes for shape {:?}", self.shape),
        )
    }

    pub(crate) fn require_type(&self, name: &str, accepted: &[DType]) -> Result<()> {
        require_type(name, self.dtype, accepted)
    }

    /// `None` stands for an axis of any length.
    pub(crate) fn require_shape(&self, name: &str, accepted: &[Option<usize>]) -> Result<()> {
        let fits = |(len, wanted): (&usize, &Option<usize>)| wanted.is_none_or(|wanted| wanted == *len);
        let holds = self.shape.len() == accepted.len() && self.shape.iter().zip(accepted).all(fits);
        let axes = fmt_list(accepted, ", ", |len| len.map_or("_".into(), |len| len.to_string()));
        Mistake::Shape.unless(holds, name, format_args!("shape {:?}", self.shape), format_args!("[{axes}]"))
    }

    /// Refuses an output whose elements could share an address.
    pub(crate) fn require_disjoint(&self, name: &str) -> Result<()> {
        let mut axes: Vec<_> = self.strides.iter().zip(&self.shape).filter(|(_, len)| **len > 1).collect();
        axes.sort();
        let mut span = 0usize;
        let disjoint = axes.into_iter().all(|(stride, len)| {
            let clears = *stride > span;
            span = span.saturating_add(stride.saturating_mul(len - 1));
            clears
        });
        let given = format_args!("strides {:?}", self.strides);
        Mistake::Layout.unless(
            disjoint || self.is_empty(),
            name,
            given,
            "strides that give each element its own place",
        )
    }
}

pub(crate) fn require_type(name: &str, dtype: DType, accepted: &[DType]) -> Result<()> {
    let names = fmt_list(accepted, " or ", ToString::to_string);
    Mistake::Type.unless(accepted.contains(&dtype), name, format_args!("type {dtype}"), names)
}

fn product(lengths: &[usize]) -> usize {
    lengths.iter().fold(1, |total, len| total.saturating_mul(*len))
}

/// Formats only when an error is really made.
fn fmt_list<T>(items: &[T], separator: &str, name: impl Fn(&T) -> String) -> impl std::fmt::Display {
    std::fmt::from_fn(move |f| f.write_str(&items.iter().map(&name).collect::<Vec<_>>().join(separator)))
}
