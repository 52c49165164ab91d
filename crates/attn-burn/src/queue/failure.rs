//! The error of a launch that was made after its call had returned.

use crate::lock::lock;
use attn_launch::Error;
use std::sync::{Arc, Mutex};

/// The first since it was last taken. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Failure(Arc<Mutex<Option<Error>>>);

impl Failure {
    #[cfg(feature = "fusion")]
    pub fn note(&self, error: Error) {
        lock(&self.0).get_or_insert(error);
    }

    pub fn is_noted(&self) -> bool {
        lock(&self.0).is_some()
    }

    pub fn take(&self) -> Option<Error> {
        lock(&self.0).take()
    }
}
