//! Kernel arguments, declared once for both the host that packs them and the kernel that reads them.

use cubecl::frontend::slice::from_raw_parts;
use cubecl::prelude::*;
use std::ops::{Deref, DerefMut};

/// A kernel whose arguments are being declared.
pub struct Builder {
    pub kernel: KernelBuilder,
    /// A bit for each buffer to come, which is set if it is never touched and has no binding.
    pub unbound: u64,
}

impl Deref for Builder {
    type Target = KernelBuilder;

    fn deref(&self) -> &KernelBuilder {
        &self.kernel
    }
}

impl DerefMut for Builder {
    fn deref_mut(&mut self) -> &mut KernelBuilder {
        &mut self.kernel
    }
}

/// A value that reaches a kernel as 32-bit words, in the order of its bytes.
pub trait Words: CubeType {
    fn declare(builder: &mut Builder) -> Self::ExpandType;
}

impl Words for u32 {
    fn declare(builder: &mut Builder) -> Self::ExpandType {
        u32::expand_scalar(builder)
    }
}

impl Words for i32 {
    fn declare(builder: &mut Builder) -> Self::ExpandType {
        let word = u32::declare(builder);
        i32::__expand_reinterpret(&builder.scope, word)
    }
}

impl Words for f32 {
    fn declare(builder: &mut Builder) -> Self::ExpandType {
        let word = u32::declare(builder);
        f32::__expand_reinterpret(&builder.scope, word)
    }
}

/// Declares an argument for each of `kinds`.
pub fn sequence<K, T: CubeType>(
    builder: &mut Builder,
    kinds: impl IntoIterator<Item = K>,
    declare: impl Fn(&mut Builder, K) -> T::ExpandType,
) -> SequenceExpand<T> {
    let mut all = Sequence::<T>::__expand_new(&builder.scope);
    for kind in kinds {
        let argument = declare(builder, kind);
        all.__expand_push_method(&builder.scope, argument);
    }
    all
}

/// Declares a buffer.
pub fn slice<T: CubePrimitive>(builder: &mut Builder) -> <Box<[T]> as CubeType>::ExpandType {
    let is_unbound = builder.unbound & 1 == 1;
    builder.unbound >>= 1;
    if is_unbound {
        return Array::<T>::__expand_new(&builder.scope, 1).expand.into();
    }
    <Box<[T]> as LaunchArg>::expand(&BufferCompilationArg { inplace: None }, builder)
}

/// A buffer from its element `first`. Its length is never asked.
pub fn rest<T: CubePrimitive>(
    builder: &Builder,
    whole: &NativeExpand<Box<[T]>>,
    first: NativeExpand<u32>,
) -> NativeExpand<Box<[T]>> {
    let (scope, whole) = (&builder.scope, SliceExpand::<T>::from(whole.expand));
    let first = usize::__expand_cast_from(scope, first);
    from_raw_parts::<T>(scope, whole.__extract_list(scope), first, whole.__extract_length(scope))
        .expand
        .into()
}

/// Declares a struct of [`Words`].
macro_rules! scalars {
    ($(#[$doc:meta])* pub struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $ty:ty,)* }) => {
        $(#[$doc])*
        #[derive(CubeType, Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        #[allow(missing_docs)]
        pub struct $name { $($(#[$field_doc])* pub $field: $ty,)* }

        impl $crate::abi::declare::Words for $name {
            fn declare(builder: &mut $crate::abi::declare::Builder) -> Self::ExpandType {
                type Expand = <$name as CubeType>::ExpandType;
                Expand { $($field: <$ty as $crate::abi::declare::Words>::declare(builder),)* }
            }
        }
    };
}
pub(crate) use scalars;

/// Declares a kernel's slices as `$device`, and whatever the host binds to them as `$host`. Those of any `$earlier` are
/// bound apart, and first.
macro_rules! buffers {
    ($(#[$doc:meta])* pub struct $host:ident for $device:ident $(after $earlier:ident: $earlier_ty:ident)? { $($(#[$field_doc:meta])* $field:ident: $ty:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[allow(missing_docs)]
        pub struct $host<B> { $($(#[$field_doc])* pub $field: B,)* }

        impl<B> From<$host<B>> for Vec<B> {
            fn from(buffers: $host<B>) -> Self {
                vec![$(buffers.$field),*]
            }
        }

        #[derive(CubeType)]
        pub struct $device { $(pub $earlier: $earlier_ty,)? $(pub $field: Box<[$ty]>,)* }

        impl $device {
            pub fn declare(builder: &mut $crate::abi::declare::Builder) -> <Self as CubeType>::ExpandType {
                type Expand = <$device as CubeType>::ExpandType;
                Expand { $($earlier: $earlier_ty::declare(builder),)? $($field: $crate::abi::declare::slice::<$ty>(builder),)* }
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

/// Compares and hashes a type that holds function pointers by some of its fields, and prints it as its `name`.
macro_rules! identified_by {
    ($ty:ident $(.$key:ident)+) => {
        impl PartialEq for $ty {
            fn eq(&self, other: &Self) -> bool {
                $(self.$key == other.$key)&&+
            }
        }

        impl Eq for $ty {}

        impl std::hash::Hash for $ty {
            fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
                $(self.$key.hash(state);)+
            }
        }

        impl std::fmt::Debug for $ty {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.name)
            }
        }
    };
}
pub(crate) use identified_by;
