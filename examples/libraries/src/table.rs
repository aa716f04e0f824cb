//! A table of orders in Arrow, and a filter on it.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray, cast::AsArray,
    types::Float64Type,
};
use arrow_schema::ArrowError;
use arrow_select::filter::filter_record_batch;
use testkit::random::Random;

/// `count` batches of `rows` each, with prices from 0 to 100.
pub fn orders(count: usize, rows: usize) -> Result<Vec<RecordBatch>, ArrowError> {
    let mut random = Random(1);
    let batch = |_| {
        let ids = Int64Array::from_iter_values((0..rows).map(|_| random.below(1 << 40) as i64));
        let prices = Float64Array::from_iter_values((0..rows).map(|_| random.below(100) as f64));
        let customer = |_| format!("customer-{}", random.below(100_000));
        let customers = StringArray::from_iter_values((0..rows).map(customer));
        RecordBatch::try_from_iter([
            ("id", Arc::new(ids) as ArrayRef),
            ("price", Arc::new(prices)),
            ("customer", Arc::new(customers)),
        ])
    };
    (0..count).map(batch).collect()
}

/// The orders of at least `least_price`.
pub fn dear_orders(batch: &RecordBatch, least_price: f64) -> Result<RecordBatch, ArrowError> {
    let prices = batch["price"].as_primitive::<Float64Type>();
    filter_record_batch(batch, &BooleanArray::from_unary(prices, |price| price >= least_price))
}
