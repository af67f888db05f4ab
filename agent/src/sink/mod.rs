//! The ends of a stream: one module for each output format.

mod cache;

pub mod json;

mod lines;

pub mod summary;

pub mod table;

pub mod text;

#[cfg(test)]
mod lines_tests;
