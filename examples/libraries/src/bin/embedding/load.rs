//! The requests of two tenants, and how long they took.

use std::time::Duration;

use libraries::model::{MAX_LENGTH, Texts};
use testkit::random::Random;

pub const TENANTS: [&str; 2] = ["interactive", "batch"];
/// The most texts in one request.
pub const MAX_TEXTS: usize = 5;

pub struct Request {
    /// An index into [`TENANTS`].
    pub tenant: usize,
    /// After the start.
    pub arrival: Duration,
    pub texts: Texts,
}

pub struct Response {
    pub embeddings: Vec<Vec<f32>>,
    pub latency: Duration,
}

/// A short query five times a second, and a backlog of long documents that is there from the start.
pub fn requests() -> Vec<Request> {
    let (mut random, mut requests) = (Random(1), Vec::new());
    for index in 0..12 {
        // The first is the largest that the service accepts.
        let (count, length) = match index {
            0 => (MAX_TEXTS, MAX_LENGTH),
            _ => (2 + random.below(MAX_TEXTS - 1), random.log_uniform(128, MAX_LENGTH + 1)),
        };
        let texts = Texts::random(count, length, &mut random);
        requests.push(Request { tenant: 1, arrival: Duration::ZERO, texts });
    }
    for index in 1..=40 {
        let texts = Texts::random(1, random.log_uniform(8, 64), &mut random);
        requests.push(Request { tenant: 0, arrival: index * Duration::from_millis(200), texts });
    }
    requests
}

/// Prints each tenant's latencies, and returns their medians.
pub fn print_latencies(requests: &[Request], responses: &[Response]) -> [Duration; 2] {
    std::array::from_fn(|tenant| {
        let of_tenant = requests.iter().zip(responses).filter(|(it, _)| it.tenant == tenant);
        let mut times: Vec<Duration> = of_tenant.map(|(_, response)| response.latency).collect();
        times.sort_unstable();
        let (count, median, longest) =
            (times.len(), times[times.len() / 2], times[times.len() - 1]);
        println!(
            "  {:<12}{count:>3} requests, median {median:>8.2?}, longest {longest:>8.2?}",
            TENANTS[tenant]
        );
        median
    })
}
