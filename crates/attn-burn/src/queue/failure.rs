//! The error of a launch that was made after its call had returned.

use attn_launch::Error;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The first since it was last taken. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Failure(Arc<Mutex<Option<Error>>>);

impl Failure {
    fn lock(&self) -> MutexGuard<'_, Option<Error>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cfg(feature = "fusion")]
    pub fn note(&self, error: Error) {
        self.lock().get_or_insert(error);
    }

    pub fn is_noted(&self) -> bool {
        self.lock().is_some()
    }

    pub fn take(&self) -> Option<Error> {
        self.lock().take()
    }
}
