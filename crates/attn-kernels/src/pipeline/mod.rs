//! When loads and products happen: the two ways of keeping tiles flowing past the algorithm.

pub mod cooperative;
pub mod queue;
pub mod specialised;
