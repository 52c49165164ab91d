//! Threads for work that is done under a storage's lock.
//!
//! On the caller's pool such work could deadlock: a rayon thread that waits takes up other jobs, which may ask for the
//! same lock, and every thread of that pool may be waiting for the lock already.

use attn_spec::{Error, Result};
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::sync::{Mutex, PoisonError};

/// A pool that is as large as the caller's, and whose jobs take no storage's lock.
fn pool() -> Result<&'static ThreadPool> {
    static POOLS: Mutex<Vec<&ThreadPool>> = Mutex::new(Vec::new());
    let (threads, mut pools) =
        (rayon::current_num_threads(), POOLS.lock().unwrap_or_else(PoisonError::into_inner));
    if let Some(pool) = pools.iter().find(|pool| pool.current_num_threads() == threads) {
        return Ok(pool);
    }
    let pool =
        Box::leak(Box::new(ThreadPoolBuilder::new().num_threads(threads).build().map_err(no_threads)?));
    pools.push(pool);
    Ok(pool)
}

fn no_threads(cause: impl std::fmt::Display) -> Error {
    Error::Device(format!("cannot start a thread: {cause}"))
}

/// Runs `work` on that pool, while this thread does nothing else.
pub fn apart(work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let pool = pool()?;
    if rayon::current_thread_index().is_none() {
        return pool.install(work);
    }
    // A rayon thread takes up its own pool's jobs even while it waits for another pool.
    std::thread::scope(|scope| {
        let waiter =
            std::thread::Builder::new().spawn_scoped(scope, || pool.install(work)).map_err(no_threads)?;
        waiter.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
