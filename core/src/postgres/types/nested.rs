//! Container types: arrays, records, ranges and hstore.

use std::borrow::Cow;

/// An item's text, or `None` for NULL.
pub type Item<'a> = Option<Cow<'a, [u8]>>;

/// PostgreSQL's own limit.
pub const MAX_DIMENSIONS: usize = 6;

pub enum Token<'a> {
    Open,
    Close,
    Item(Item<'a>),
}

/// Tokenizes an array. Yields `None` at the end of the input and at malformed input.
pub struct ArrayTokenizer<'a> {
    rest: &'a [u8],
    delimiter: u8,
}

impl<'a> ArrayTokenizer<'a> {
    pub fn new(text: &'a [u8], delimiter: u8) -> Self {
        // Lower bounds other than one come first, as in `[0:1]={1,2}`.
        let start = text.iter().position(|&byte| byte == b'{').unwrap_or(0);
        Self {
            rest: &text[start..],
            delimiter,
        }
    }

    /// Fast path: consumes the next item if it is an integer of at most 18 digits.
    #[inline]
    pub fn next_integer(&mut self) -> Option<i64> {
        let rest = self.rest.strip_prefix(b",").unwrap_or(self.rest);
        let digits = rest.strip_prefix(b"-").unwrap_or(rest);
        let mut number = 0;
        for (index, &byte) in digits.iter().enumerate() {
            match byte {
                b'0'..=b'9' if index < 18 => number = number * 10 + i64::from(byte - b'0'),
                b',' | b'}' if index > 0 => {
                    self.rest = &digits[index..];
                    return Some(if digits.len() < rest.len() {
                        -number
                    } else {
                        number
                    });
                }
                _ => break,
            }
        }
        None
    }
}

impl<'a> Iterator for ArrayTokenizer<'a> {
    type Item = Token<'a>;

    #[inline]
    fn next(&mut self) -> Option<Token<'a>> {
        let rest = &mut self.rest;
        skip_prefix(rest, &[self.delimiter]);
        Some(if skip_prefix(rest, b"{") {
            Token::Open
        } else if skip_prefix(rest, b"}") {
            Token::Close
        } else {
            Token::Item(parse_item(rest, [self.delimiter, b'}', b'}'], b"NULL")?)
        })
    }
}

pub fn parse_record(mut text: &[u8]) -> Option<Vec<Item<'_>>> {
    let mut fields = Vec::new();
    if text == b"()" {
        return Some(fields);
    }
    skip_prefix(&mut text, b"(").then_some(())?;
    loop {
        fields.push(parse_item(&mut text, *b",))", b"")?);
        if !skip_prefix(&mut text, b",") {
            return (text == b")").then_some(fields);
        }
    }
}

pub enum Range<'a> {
    Empty,
    Between {
        lower: Item<'a>,
        upper: Item<'a>,
        bounds: &'static str,
    },
}

/// Consumes one range from the start of `text`.
pub fn parse_range<'a>(text: &mut &'a [u8]) -> Option<Range<'a>> {
    if skip_prefix(text, b"empty") {
        return Some(Range::Empty);
    }
    let opening = *text.split_off_first()?;
    let lower = parse_item(text, *b",,,", b"")?;
    skip_prefix(text, b",").then_some(())?;
    let upper = parse_item(text, *b")]]", b"")?;
    let closing = *text.split_off_first()?;
    let bounds = ["[)", "[]", "()", "(]"]
        .into_iter()
        .find(|bounds| bounds.as_bytes() == [opening, closing])?;
    Some(Range::Between {
        lower,
        upper,
        bounds,
    })
}

pub fn parse_multirange(text: &[u8]) -> Option<Vec<Range<'_>>> {
    let mut text = text.strip_prefix(b"{")?;
    let mut ranges = Vec::new();
    while text != b"}" {
        ranges.push(parse_range(&mut text)?);
        skip_prefix(&mut text, b",");
    }
    Some(ranges)
}

pub fn parse_hstore(mut text: &[u8]) -> Option<Vec<(Cow<'_, [u8]>, Item<'_>)>> {
    let mut pairs = Vec::new();
    while skip_prefix(&mut text, b"\"") {
        let key = parse_quoted(&mut text)?;
        text = text
            .trim_ascii_start()
            .strip_prefix(b"=>")?
            .trim_ascii_start();
        let value = if skip_prefix(&mut text, b"NULL") {
            None
        } else {
            skip_prefix(&mut text, b"\"").then_some(())?;
            Some(parse_quoted(&mut text)?)
        };
        pairs.push((key, value));
        text = text.trim_ascii_start();
        text = text.strip_prefix(b",").unwrap_or(text).trim_ascii_start();
    }
    text.is_empty().then_some(pairs)
}

#[inline]
fn skip_prefix(text: &mut &[u8], prefix: &[u8]) -> bool {
    text.strip_prefix(prefix).map(|rest| *text = rest).is_some()
}

/// Consumes a quoted item, or an unquoted one up to any of `terminators`.
#[inline]
fn parse_item<'a>(text: &mut &'a [u8], terminators: [u8; 3], null: &[u8]) -> Option<Item<'a>> {
    if skip_prefix(text, b"\"") {
        return parse_quoted(text).map(Some);
    }
    let length = text
        .iter()
        .position(|&byte| terminators.into_iter().any(|end| end == byte))?;
    let unquoted = text.split_off(..length)?;
    Some((unquoted != null).then_some(unquoted.into()))
}

/// Reads up to a closing quote. A backslash escapes, and so does a doubled quote.
fn parse_quoted<'a>(text: &mut &'a [u8]) -> Option<Cow<'a, [u8]>> {
    let mut unescaped = Vec::new();
    loop {
        let plain = text.split_off(..memchr::memchr2(b'"', b'\\', text)?)?;
        let is_closing_quote = *text.split_off_first()? == b'"' && text.first() != Some(&b'"');
        if is_closing_quote && unescaped.is_empty() {
            return Some(plain.into());
        }
        unescaped.extend_from_slice(plain);
        if is_closing_quote {
            return Some(unescaped.into());
        }
        unescaped.push(*text.split_off_first()?);
    }
}

/// Quotes `out[start..]` if it could be misread as an item of an array, a record or a range.
pub fn quote_item(out: &mut Vec<u8>, start: usize, punctuation: &[u8]) {
    let text = &out[start..];
    let needs_quoting =
        |byte: &u8| *byte <= b' ' || b"\"\\,".contains(byte) || punctuation.contains(byte);
    if !(text.is_empty() || text.eq_ignore_ascii_case(b"null") || text.iter().any(needs_quoting)) {
        return;
    }
    let text = out.split_off(start);
    out.push(b'"');
    for byte in text {
        if matches!(byte, b'"' | b'\\') {
            out.push(b'\\');
        }
        out.push(byte);
    }
    out.push(b'"');
}
