//! Metal moves a matrix only to and from memory of its own elements, and CubeCL passes it words. So these overloads take those.

use crate::chip::native::preamble;
use cubecl::prelude::Scope;

pub fn declare_overloads(scope: &Scope) {
    let overload = |name, qualifier, more, passed| {
        format!(
            "template <typename T> void {name}({qualifier} simdgroup_matrix<T, 8, 8>& matrix, threadgroup uint* words, ulong stride{more}) \
             {{ metal::{name}(matrix, reinterpret_cast<threadgroup T*>(words), stride * 4 / sizeof(T){passed}); }}"
        )
    };
    preamble(scope, &overload("simdgroup_load", "thread", ", int, bool turns", ", ulong2(0), turns"));
    preamble(scope, &overload("simdgroup_store", "thread const", "", ""));
}
