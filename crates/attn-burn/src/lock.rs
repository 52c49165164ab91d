use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks even after another thread's panic: no mutex here is ever left half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
