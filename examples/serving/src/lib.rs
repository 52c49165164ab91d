//! What the examples for Burn and candle share. Each supplies a [`Model`](model::Model), which is where attention is.

pub mod chat;
pub mod checks;
pub mod engine;
pub mod hub;
pub mod model;
