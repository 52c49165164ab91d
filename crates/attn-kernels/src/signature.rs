//! Kernel arguments, declared once for both the host that packs them and the kernel that reads them.

use cubecl::prelude::*;

/// Sixteen bytes: the unit in which tiles move.
pub type Chunk = Vector<u32, Const<4>>;

/// Stands for an index that points nowhere: it fails every range check.
pub const NOWHERE: u32 = u32::MAX;

/// The threads in a block of the kernels that give each thread one piece of their output.
pub const FLAT_THREADS: u32 = 256;

/// This thread's number in such a kernel. The grid's second axis continues its first.
#[cube]
pub fn flat_thread() -> u32 {
    (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) * FLAT_THREADS + UNIT_POS_X
}

/// A value that reaches a kernel as 32-bit words, in the order of its bytes.
pub trait Words: CubeType {
    fn declare(builder: &mut KernelBuilder) -> Self::ExpandType;
}

impl Words for u32 {
    fn declare(builder: &mut KernelBuilder) -> Self::ExpandType {
        u32::expand_scalar(builder)
    }
}

impl Words for i32 {
    fn declare(builder: &mut KernelBuilder) -> Self::ExpandType {
        let word = u32::declare(builder);
        i32::__expand_reinterpret(&builder.scope, word)
    }
}

impl Words for f32 {
    fn declare(builder: &mut KernelBuilder) -> Self::ExpandType {
        let word = u32::declare(builder);
        f32::__expand_reinterpret(&builder.scope, word)
    }
}

/// Declares a struct of [`Words`].
macro_rules! scalars {
    ($(#[$doc:meta])* pub struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $ty:ty,)* }) => {
        $(#[$doc])*
        #[derive(CubeType, Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        pub struct $name { $($(#[$field_doc])* pub $field: $ty,)* }

        impl $crate::signature::Words for $name {
            fn declare(builder: &mut KernelBuilder) -> Self::ExpandType {
                type Expand = <$name as CubeType>::ExpandType;
                Expand { $($field: <$ty as $crate::signature::Words>::declare(builder),)* }
            }
        }
    };
}
pub(crate) use scalars;

/// Declares a kernel's slices as `$device`, and whatever the host binds to them as `$host`.
macro_rules! buffers {
    ($(#[$doc:meta])* pub struct $host:ident for $device:ident { $($(#[$field_doc:meta])* $field:ident: $ty:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $host<B> { $($(#[$field_doc])* pub $field: B,)* }

        impl<B> From<$host<B>> for Vec<B> {
            fn from(buffers: $host<B>) -> Self {
                vec![$(buffers.$field),*]
            }
        }

        #[derive(CubeType)]
        pub struct $device { $(pub $field: Box<[$ty]>,)* }

        impl $device {
            pub fn declare(builder: &mut KernelBuilder) -> <Self as CubeType>::ExpandType {
                type Expand = <$device as CubeType>::ExpandType;
                let own = BufferCompilationArg { inplace: None };
                Expand { $($field: <Box<[$ty]> as LaunchArg>::expand(&own, builder),)* }
            }
        }
    };
}
pub(crate) use buffers;

/// Lets `#[cube]` code pass `&mut T` where `&T` is wanted: it converts arguments with `Into`, which does not reborrow.
macro_rules! reborrow {
    ($expand:ty) => {
        impl<'a> From<&'a mut $expand> for &'a $expand {
            fn from(value: &'a mut $expand) -> Self {
                value
            }
        }
    };
}
pub(crate) use reborrow;

scalars! {
    /// The strides of a tensor's leading axes, in steps of its last.
    pub struct Strides {
        /// Between requests, or pages.
        outer: u32,
        /// Between tokens.
        token: u32,
        /// Between heads.
        head: u32,
    }
}

#[cube]
impl Strides {
    pub(crate) fn offset(&self, outer: u32, token: u32, head: u32) -> usize {
        outer as usize * self.outer as usize
            + token as usize * self.token as usize
            + head as usize * self.head as usize
    }
}

scalars! {
    /// The layout of a list of i32 or i64 indices.
    pub struct IndexList {
        /// Words from one entry to the next.
        stride: u32,
        /// 1 if entries are i64.
        wide: u32,
    }
}

/// The index that starts at `word`. A negative one comes out as 2^31 or more.
#[cube]
pub fn index_at(words: &[u32], word: usize, wide: bool) -> u32 {
    let low = words[word];
    let high = words[word + wide as usize];
    select(wide && high != 0, NOWHERE, low)
}

#[cube]
impl IndexList {
    pub(crate) fn entry(&self, words: &[u32], at: u32) -> u32 {
        index_at(words, at as usize * self.stride as usize, self.wide != 0)
    }

    /// An entry that does not fit comes out as `i32::MIN`.
    pub(crate) fn signed_entry(&self, words: &[u32], at: u32) -> i32 {
        let word = at as usize * self.stride as usize;
        let (low, high) = (words[word] as i32, words[word + self.wide as usize] as i32);
        select(self.wide == 0 || high == low >> 31, low, i32::MIN)
    }

    pub(crate) fn is_negative(&self, words: &[u32], at: u32) -> bool {
        words[at as usize * self.stride as usize + self.wide as usize] >> 31 != 0
    }
}

/// The vector of the words from `words[at]`.
#[cube]
pub fn vector_of<N: Size>(words: &Array<u32>, #[comptime] at: usize) -> Vector<u32, N> {
    let mut vector = Vector::<u32, N>::empty();
    #[unroll]
    for i in 0..N::value() {
        vector.insert(i, words[at + i]);
    }
    vector
}

#[cube]
pub fn chunk_of(words: &Array<u32>, #[comptime] at: usize) -> Chunk {
    vector_of::<Const<4>>(words, at)
}

#[cube]
pub fn chunk(a: u32, b: u32, c: u32, d: u32) -> Chunk {
    let mut words = Array::<u32>::new(4usize);
    words[0] = a;
    words[1] = b;
    words[2] = c;
    words[3] = d;
    chunk_of(&words, 0usize)
}

/// Sets a fault's status word. No kernel may read those: CubeCL would skip it once an earlier launch had failed.
#[cube]
pub fn report(status: &[Atomic<u32>], #[comptime] fault: attn_spec::Status) {
    status[comptime![fault.word()]].store(1u32);
}
