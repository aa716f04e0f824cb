//! Requests to a language model: read from a file, or generated.

use std::{
    error::Error,
    fs::File,
    io::{BufRead, BufReader, Read},
};

use testkit::random::Random;

/// A file may be this large, which is some millions of requests.
const MAX_FILE_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub struct Request {
    pub arrival_ms: u64,
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
}

/// Each line has the arrival in milliseconds, the prompt's tokens and the tokens generated, with commas between.
pub fn read(path: &str) -> Result<Vec<Request>, Box<dyn Error>> {
    let mut reader = BufReader::new(File::open(path)?).take(MAX_FILE_BYTES + 1);
    let mut requests = Vec::new();
    for (index, line) in (&mut reader).lines().enumerate() {
        let line = line?;
        let fields = line.trim_start_matches('\u{feff}').split(',');
        let numbers: Result<Vec<u32>, _> = fields.map(|field| field.trim().parse()).collect();
        match numbers.as_deref() {
            Ok(&[arrival_ms, prompt_tokens, generated_tokens]) => requests.push(Request {
                arrival_ms: arrival_ms.into(),
                prompt_tokens: prompt_tokens.into(),
                generated_tokens: generated_tokens.into(),
            }),
            _ if line.trim().is_empty() => {}
            _ => return Err(format!("line {} is not three whole numbers", index + 1).into()),
        }
    }
    if reader.limit() == 0 {
        return Err(format!("it is longer than {MAX_FILE_BYTES} bytes").into());
    }
    if requests.is_empty() {
        return Err("it has no request".into());
    }
    requests.sort_by_key(|request| request.arrival_ms);
    Ok(requests)
}

/// Five requests a second, with a thousand tokens of prompt and a few hundred generated on average.
pub fn generate() -> Vec<Request> {
    let (mut random, mut arrival_ms) = (Random(1), 0);
    let request = |_| {
        arrival_ms += random.below(400) as u64;
        Request {
            arrival_ms,
            prompt_tokens: random.log_uniform(100, 4000) as u64,
            generated_tokens: random.log_uniform(30, 800) as u64,
        }
    };
    (0..4000).map(request).collect()
}
