//! Recorded allocation traces: `a ID BYTES` and `f ID` lines, with `#` comments.

use std::{
    collections::{HashMap, TryReserveError},
    fmt,
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;

/// The longest trace: some 60 million events, which take as much memory again.
pub const MAX_TRACE_BYTES: u64 = 1 << 30;

/// The longest line, with its comment. A file that is no trace may have no line ending at all.
pub const MAX_LINE_BYTES: usize = 1 << 20;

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
    /// The trace has more than this many bytes.
    TooLong(u64),
    /// There is nothing to replay.
    Empty,
}

impl fmt::Display for TraceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(f),
            Self::Line(number, cause) => write!(f, "line {number}: {cause}"),
            Self::TooLong(max_bytes) => {
                write!(f, "the trace is longer than the limit of {max_bytes} bytes")
            }
            Self::Empty => f.write_str("the trace has no allocation"),
        }
    }
}

impl std::error::Error for TraceError {}

impl From<io::Error> for TraceError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl Trace {
    /// One of [`RECORDED`].
    pub fn recorded(name: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../benches/traces");
        Self::read(&folder.join(format!("{name}.trace")))
            .unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// Reads a file or a pipe of up to [`MAX_TRACE_BYTES`], as [`read_from`](Self::read_from) does.
    pub fn read(path: &Path) -> Result<Self, TraceError> {
        let file = File::open(path)?;
        if file.metadata()?.len() > MAX_TRACE_BYTES {
            return Err(TraceError::TooLong(MAX_TRACE_BYTES));
        }
        Self::read_from(file, MAX_TRACE_BYTES)
    }

    /// Parses a text, as [`read_from`](Self::read_from) does.
    pub fn parse(bytes: &[u8]) -> Result<Self, TraceError> {
        Self::read_from(bytes, MAX_TRACE_BYTES)
    }

    /// Reads up to `max_bytes` of UTF-8 or, after a byte order mark, UTF-16, a line at a time. Buffers that the
    /// trace leaves live are freed at the end.
    pub fn read_from(input: impl Read, max_bytes: u64) -> Result<Self, TraceError> {
        let mut input = input.take(max_bytes.saturating_add(1));
        let text = DecodeReaderBytesBuilder::new().build(&mut input);
        let result = Reader::default().read(BufReader::new(text));
        // The limit may have cut a line short, so it comes before any other error.
        if input.limit() == 0 { Err(TraceError::TooLong(max_bytes)) } else { result }
    }

    /// Writes a text that reads as this same trace.
    pub fn write(&self, output: impl Write) -> io::Result<()> {
        let mut output = BufWriter::new(output);
        for event in &self.events {
            match event {
                Event::Allocate { slot, bytes } => writeln!(output, "a {slot} {bytes}")?,
                Event::Free { slot } => writeln!(output, "f {slot}")?,
            }
        }
        output.flush()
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
    fn read(mut self, mut text: impl BufRead) -> Result<Trace, TraceError> {
        let (mut line, mut number) = (Vec::new(), 0);
        while next_line(&mut text, &mut line)? {
            number += 1;
            self.line(&line).map_err(|cause| TraceError::Line(number, cause))?;
        }
        let Self { mut trace, live, .. } = self;
        let no_room = |error| TraceError::Line(number, no_memory(error));
        trace.events.try_reserve_exact(live.len()).map_err(no_room)?;
        let first_survivor = trace.events.len();
        trace.events.extend(live.into_values().map(|(slot, _)| Event::Free { slot }));
        // The order of a hash map differs from run to run.
        trace.events[first_survivor..].sort_unstable();
        if trace.events.is_empty() { Err(TraceError::Empty) } else { Ok(trace) }
    }

    fn line(&mut self, line: &[u8]) -> Result<(), String> {
        if line.len() > MAX_LINE_BYTES {
            return Err(format!("it is longer than the limit of {MAX_LINE_BYTES} bytes"));
        }
        self.trace.events.try_reserve(1).map_err(no_memory)?;
        self.live.try_reserve(1).map_err(no_memory)?;
        self.vacant.try_reserve(1).map_err(no_memory)?;

        let line = String::from_utf8_lossy(line);
        let line = line.trim_start_matches('\u{feff}').split('#').next().unwrap_or_default();
        // No event has a fourth field, so that one is enough to fail.
        let fields: Vec<&str> = line.split_whitespace().take(4).collect();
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

/// Replaces `line` with the next one, without its ending, and says whether there was one. It stops short in a
/// line that has passed [`MAX_LINE_BYTES`].
fn next_line(text: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    while line.len() <= MAX_LINE_BYTES {
        let buffer = text.fill_buf()?;
        if buffer.is_empty() {
            return Ok(!line.is_empty());
        }
        let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
        let (ending, bytes) = (end.map(|end| buffer[end]), end.unwrap_or(buffer.len()));
        line.extend_from_slice(&buffer[..bytes]);
        text.consume(bytes + usize::from(ending.is_some()));
        if ending == Some(b'\r') && text.fill_buf()?.starts_with(b"\n") {
            text.consume(1);
        }
        if ending.is_some() {
            break;
        }
    }
    Ok(true)
}

fn no_memory(_: TryReserveError) -> String {
    "there is no memory for a trace this long".into()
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
    fn a_line_may_reach_its_limit_and_an_endless_one_is_refused() {
        let longest = format!("{}\r\n{PLAIN}", "#".repeat(MAX_LINE_BYTES));
        assert_eq!(Trace::parse(longest.as_bytes()).unwrap().allocations(), 3);
        for byte in [0, b'7', b' ', 0xff] {
            let endless = PLAIN.as_bytes().chain(io::repeat(byte));
            let error = Trace::read_from(endless, u64::MAX).unwrap_err().to_string();
            assert_eq!(error, "line 8: it is longer than the limit of 1048576 bytes");
        }
    }

    #[test]
    fn a_trace_may_reach_its_limit_and_an_endless_one_is_refused() {
        let bytes = PLAIN.len() as u64;
        assert_eq!(Trace::read_from(PLAIN.as_bytes(), bytes).unwrap().allocations(), 3);
        for max_bytes in 0..bytes + 100 {
            let endless = PLAIN.as_bytes().chain(io::repeat(b'\n'));
            let error = Trace::read_from(endless, max_bytes).unwrap_err().to_string();
            assert_eq!(error, format!("the trace is longer than the limit of {max_bytes} bytes"));
        }
    }

    #[test]
    fn what_is_written_reads_as_the_same_trace() {
        let (trace, mut text) = (Trace::recorded("resnet-50"), Vec::new());
        trace.write(&mut text).unwrap();
        assert!(Trace::parse(&text).unwrap() == trace);
    }

    #[test]
    fn the_recorded_traces_read() {
        let allocations = RECORDED.map(|name| Trace::recorded(name).allocations());
        assert_eq!(allocations, [4432, 21474, 3399, 6621, 18572, 13242, 5551, 15098]);
    }
}
