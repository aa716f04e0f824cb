//! Recorded allocation traces: `a ID BYTES` and `f ID` lines, with `#` comments.

use std::{collections::HashMap, fmt, fs, io, path::Path};

/// The names of the traces in `benches/traces`.
pub const RECORDED: [&str; 8] = [
    "whisper-tiny",
    "gpt2",
    "resnet-50",
    "minilm",
    "distilbert-train",
    "t5-small",
    "resnet-train",
    "kv-serving",
];

/// One step of a trace. A slot holds one buffer at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Fill an empty slot.
    Allocate {
        /// The slot.
        slot: u32,
        /// The size of its buffer.
        bytes: usize,
    },
    /// Empty a slot.
    Free {
        /// The slot.
        slot: u32,
    },
}

/// A checked trace, which ends with nothing live.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    /// The steps, in order.
    pub events: Vec<Event>,
    /// How many slots they use.
    pub slots: usize,
    /// The most bytes that are live at once.
    pub peak_live_bytes: u64,
}

/// Why a trace could not be read.
#[derive(Debug)]
pub enum TraceError {
    /// The file could not be read.
    Io(io::Error),
    /// The line with this number, from 1, is wrong for this reason.
    Line(usize, String),
    /// There is nothing to replay.
    Empty,
}

impl fmt::Display for TraceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(f),
            Self::Line(number, cause) => write!(f, "line {number}: {cause}"),
            Self::Empty => f.write_str("the trace has no allocation"),
        }
    }
}

impl std::error::Error for TraceError {}

impl Trace {
    /// One of [`RECORDED`].
    pub fn recorded(name: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../benches/traces");
        Self::read(&folder.join(format!("{name}.trace")))
            .unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// Reads a file, as [`parse`](Self::parse) does.
    pub fn read(path: &Path) -> Result<Self, TraceError> {
        Self::parse(&fs::read(path).map_err(TraceError::Io)?)
    }

    /// Parses UTF-8 or, after a byte order mark, UTF-16. Buffers that it leaves live are freed at the end.
    pub fn parse(bytes: &[u8]) -> Result<Self, TraceError> {
        let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n");
        let mut reader = Reader::default();
        for (index, line) in text.split(['\n', '\r']).enumerate() {
            let line = line.trim_start_matches('\u{feff}').split('#').next().unwrap_or_default();
            let fields: Vec<&str> = line.split_whitespace().collect();
            reader.line(&fields).map_err(|cause| TraceError::Line(index + 1, cause))?;
        }
        let Reader { mut trace, live, .. } = reader;
        let mut survivors: Vec<u32> = live.into_values().map(|(slot, _)| slot).collect();
        survivors.sort_unstable();
        trace.events.extend(survivors.into_iter().map(|slot| Event::Free { slot }));
        if trace.events.is_empty() { Err(TraceError::Empty) } else { Ok(trace) }
    }

    /// The number of allocations, and so of frees.
    pub fn allocations(&self) -> usize {
        self.events.len() / 2
    }

    /// Runs the trace once. A buffer is freed by passing it to `free`.
    #[inline]
    pub fn replay<B>(&self, mut allocate: impl FnMut(usize) -> B, mut free: impl FnMut(B)) {
        let mut slots: Vec<Option<B>> = (0..self.slots).map(|_| None).collect();
        for &event in &self.events {
            match event {
                Event::Allocate { slot, bytes } => slots[slot as usize] = Some(allocate(bytes)),
                Event::Free { slot } => {
                    free(slots[slot as usize].take().expect("the trace is checked"))
                }
            }
        }
    }
}

#[derive(Default)]
struct Reader {
    trace: Trace,
    /// Slot and size, by id.
    live: HashMap<u64, (u32, u64)>,
    live_bytes: u64,
    vacant: Vec<u32>,
}

impl Reader {
    fn line(&mut self, fields: &[&str]) -> Result<(), String> {
        match *fields {
            [] => Ok(()),
            ["a", id, bytes] => self.allocate(number("id", id)?, number("size", bytes)?),
            ["f", id] => self.free(number("id", id)?),
            ["a", ..] => Err("expected `a ID BYTES`".into()),
            ["f", ..] => Err("expected `f ID`".into()),
            [other, ..] => Err(format!("unknown event {}: expected `a` or `f`", quoted(other))),
        }
    }

    fn allocate(&mut self, id: u64, bytes: u64) -> Result<(), String> {
        self.live_bytes =
            (self.live_bytes.checked_add(bytes).filter(|&sum| sum <= isize::MAX as u64))
                .ok_or_else(|| format!("{bytes} more bytes do not fit the address space"))?;
        let slot = self.vacant.pop().unwrap_or(self.trace.slots as u32);
        if self.live.insert(id, (slot, bytes)).is_some() {
            return Err(format!("id {id} is allocated while it is still live"));
        }
        self.trace.slots = self.trace.slots.max(slot as usize + 1);
        self.trace.peak_live_bytes = self.trace.peak_live_bytes.max(self.live_bytes);
        self.trace.events.push(Event::Allocate { slot, bytes: bytes as usize });
        Ok(())
    }

    fn free(&mut self, id: u64) -> Result<(), String> {
        let (slot, bytes) = self
            .live
            .remove(&id)
            .ok_or_else(|| format!("id {id} is freed while it is not live"))?;
        self.live_bytes -= bytes;
        self.vacant.push(slot);
        self.trace.events.push(Event::Free { slot });
        Ok(())
    }
}

fn number(what: &str, field: &str) -> Result<u64, String> {
    field
        .parse()
        .map_err(|error| format!("the {what} {} is not a whole number: {error}", quoted(field)))
}

fn quoted(field: &str) -> String {
    format!("{:?}", field.chars().take(24).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &str = "# note\na 0 100\na 1 50\nf 0\na 2 7\nf 1\nf 2\n";

    #[test]
    fn slots_are_reused_and_the_peak_is_found() {
        let trace = Trace::parse(PLAIN.as_bytes()).unwrap();
        assert_eq!((trace.allocations(), trace.slots, trace.peak_live_bytes), (3, 2, 150));
    }

    #[test]
    fn layout_and_encoding_change_nothing() {
        let utf16 = format!("\u{feff}{PLAIN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let variants: [Vec<u8>; 8] = [
            PLAIN.replace('\n', "\r\n").into(),
            PLAIN.replace('\n', "\r").into(),
            format!("\u{feff}{PLAIN}").into(),
            PLAIN.replace(' ', "\t ").into(),
            PLAIN.replace('\n', " # why\n\n  \n").into(),
            PLAIN.trim_end_matches("\nf 2\n").into(),
            [b"# caf\xe9\n", PLAIN.as_bytes()].concat(),
            utf16,
        ];
        for variant in variants {
            assert_eq!(Trace::parse(&variant).unwrap(), Trace::parse(PLAIN.as_bytes()).unwrap());
        }
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        for (text, expected) in [
            ("a 0 1\r\n\r\nx 1", "line 3: unknown event \"x\""),
            ("a 0", "line 1: expected `a ID BYTES`"),
            ("a 0 1\nf 0 1", "line 2: expected `f ID`"),
            ("a 0 -4", "line 1: the size \"-4\" is not a whole number"),
            ("a 0 1\na 0 1", "line 2: id 0 is allocated while it is still live"),
            ("a 0 1\nf 0\nf 0", "line 3: id 0 is freed while it is not live"),
            ("a 0 18446744073709551615", "line 1: 18446744073709551615 more bytes do not fit"),
            ("# nothing", "the trace has no allocation"),
        ] {
            let error = Trace::parse(text.as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn the_recorded_traces_read() {
        let allocations = RECORDED.map(|name| Trace::recorded(name).allocations());
        assert_eq!(allocations, [4432, 21474, 3399, 6621, 18572, 13242, 5551, 15098]);
    }
}
