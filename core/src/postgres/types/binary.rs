//! The binary formats of numerics, addresses, intervals and containers.

use std::fmt::Write;
use std::net::IpAddr;

use super::nested::MAX_DIMENSIONS;
use super::temporal::MICROS_PER_DAY;

/// The signature, flags and extension length that begin a binary COPY.
pub const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
pub const COPY_TRAILER: &[u8] = b"\xff\xff";
const COPY_SIGNATURE_LENGTH: usize = 11;

pub const RANGE_EMPTY: u8 = 1;
pub const RANGE_LOWER_INCLUSIVE: u8 = 2;
pub const RANGE_UPPER_INCLUSIVE: u8 = 4;
pub const RANGE_LOWER_INFINITE: u8 = 8;
pub const RANGE_UPPER_INFINITE: u8 = 16;

pub const JSONB_VERSION: u8 = 1;

const NUMERIC_NEGATIVE: u16 = 0x4000;
const NUMERIC_SPECIAL_VALUES: [(u16, &str); 3] =
    [(0xc000, "NaN"), (0xd000, "Infinity"), (0xf000, "-Infinity")];
const NUMERIC_MAX_SCALE: u16 = 0x3fff;

const FAMILY_IPV4: u8 = 2;
const FAMILY_IPV6: u8 = 3;

/// Consumes big-endian values. Every method returns `None` if the input is too short.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn read_bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*head)
    }

    #[inline]
    pub fn read_u16(&mut self) -> Option<u16> {
        self.read_bytes().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn read_u32(&mut self) -> Option<u32> {
        self.read_bytes().map(u32::from_be_bytes)
    }

    pub fn read_i32(&mut self) -> Option<i32> {
        self.read_bytes().map(i32::from_be_bytes)
    }

    pub fn read_i64(&mut self) -> Option<i64> {
        self.read_bytes().map(i64::from_be_bytes)
    }

    /// A length-prefixed value. The inner `None` is NULL.
    #[inline]
    pub fn read_field(&mut self) -> Option<Option<&'a [u8]>> {
        match usize::try_from(self.read_i32()?) {
            Ok(length) => self.0.split_off(..length).map(Some),
            Err(_) => Some(None),
        }
    }

    /// A number of fields, which the remaining input is long enough to hold.
    pub fn read_count(&mut self) -> Option<usize> {
        let count = self.read_u32()? as usize;
        (count <= self.0.len() / 4).then_some(count)
    }

    /// The length of each dimension of an array. Lower bounds are discarded.
    pub fn read_array_header(&mut self) -> Option<Vec<usize>> {
        let dimension_count = self.read_u32()? as usize;
        let _flags_and_element_type = self.read_bytes::<8>()?;
        (dimension_count <= MAX_DIMENSIONS).then_some(())?;
        let read_length = |_| self.read_count().filter(|_| self.read_i32().is_some());
        let lengths: Vec<_> = (0..dimension_count)
            .map(read_length)
            .collect::<Option<_>>()?;
        Some(if lengths.contains(&0) {
            Vec::new()
        } else {
            lengths
        })
    }

    /// Skips the header of a binary COPY, if the input starts with one.
    #[inline]
    pub fn skip_copy_header(&mut self) -> Option<()> {
        if let Some(rest) = self.0.strip_prefix(&COPY_HEADER[..COPY_SIGNATURE_LENGTH]) {
            self.0 = rest;
            let (_flags, _extension) = (self.read_u32()?, self.read_field()?);
        }
        Some(())
    }
}

/// Appends an array's header, with lower bounds of one.
pub fn write_array_header(lengths: &[usize], element_oid: u32, out: &mut Vec<u8>) {
    // The server ignores the flag that announces NULLs.
    let bounds = lengths.iter().flat_map(|&length| [length as u32, 1]);
    let words = [lengths.len() as u32, 0, element_oid]
        .into_iter()
        .chain(bounds);
    out.extend(words.flat_map(u32::to_be_bytes));
}

/// A `numeric` in its text format.
pub fn decode_numeric(data: &[u8]) -> Option<String> {
    let mut reader = Reader(data);
    let [group_count, weight, sign, scale] = [(); 4].map(|()| reader.read_u16());
    let (weight, sign, scale) = (i32::from(weight? as i16), sign?, usize::from(scale?));
    if let Some((_, name)) = NUMERIC_SPECIAL_VALUES.iter().find(|entry| entry.0 == sign) {
        return Some((*name).into());
    }
    let (groups, _) = reader.0.as_chunks::<2>();
    (groups.len() == usize::from(group_count?)).then_some(())?;
    // The base-10000 digit that is multiplied by `10000^power`.
    let get_group = |power: i32| {
        let group = usize::try_from(weight - power)
            .ok()
            .and_then(|index| groups.get(index));
        group.map_or(0, |group| u16::from_be_bytes(*group))
    };
    let mut text = String::with_capacity(4 * groups.len() + 8);
    text.push_str(if sign == NUMERIC_NEGATIVE { "-" } else { "" });
    write!(text, "{}", get_group(weight.max(0))).ok()?;
    for power in (0..weight).rev() {
        write!(text, "{:04}", get_group(power)).ok()?;
    }
    if scale > 0 {
        text.push('.');
        let length = text.len() + scale;
        for power in 1..=scale.div_ceil(4) as i32 {
            write!(text, "{:04}", get_group(-power)).ok()?;
        }
        text.truncate(length);
    }
    Some(text)
}

/// Appends decimal `text`, which may have an exponent, as a `numeric`. Returns `None` if it is
/// malformed or out of range.
pub fn encode_numeric(text: &str, out: &mut Vec<u8>) -> Option<()> {
    if let Some((sign, _)) = NUMERIC_SPECIAL_VALUES.iter().find(|entry| entry.1 == text) {
        out.extend([0, 0, *sign, 0].into_iter().flat_map(u16::to_be_bytes));
        return Some(());
    }
    let (sign, text) = text
        .strip_prefix('-')
        .map_or((0, text), |rest| (NUMERIC_NEGATIVE, rest));
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let exponent = i64::from(exponent.parse::<i32>().ok()?);
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let scale = u16::try_from((fraction.len() as i64 - exponent).max(0)).ok()?;
    let digits = [whole, fraction].concat();
    (scale <= NUMERIC_MAX_SCALE && digits.bytes().all(|byte| byte.is_ascii_digit()))
        .then_some(())?;

    let significant = digits.trim_start_matches('0');
    let leading_zeros = digits.len() - significant.len();
    let significant = significant.trim_end_matches('0');
    // The power of ten of the first significant digit.
    let power = match significant {
        "" => 0,
        _ => whole.len() as i64 + exponent - leading_zeros as i64 - 1,
    };
    let weight = i16::try_from(power.div_euclid(4)).ok()?;
    let padding = if significant.is_empty() {
        0
    } else {
        3 - power.rem_euclid(4) as usize
    };
    let group_count = u16::try_from((padding + significant.len()).div_ceil(4)).ok()?;
    out.extend(
        [group_count, weight as u16, sign, scale]
            .into_iter()
            .flat_map(u16::to_be_bytes),
    );
    let mut digits = std::iter::repeat_n(b'0', padding).chain(significant.bytes());
    for _ in 0..group_count {
        let group = (0..4).fold(0, |sum, _| {
            sum * 10 + u16::from(digits.next().unwrap_or(b'0') - b'0')
        });
        out.extend(group.to_be_bytes());
    }
    Some(())
}

/// An `inet` or a `cidr` in its text format.
pub fn decode_inet(data: &[u8]) -> Option<String> {
    let ([_family, prefix, is_cidr, length], bytes) = data.split_first_chunk()?;
    let address = match length {
        4 => IpAddr::from(<[u8; 4]>::try_from(bytes).ok()?),
        _ => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some(
        match *is_cidr == 0 && usize::from(*prefix) == bytes.len() * 8 {
            true => address.to_string(),
            false => format!("{address}/{prefix}"),
        },
    )
}

/// Appends `text`, an address with an optional prefix length, as an `inet` or a `cidr`.
pub fn encode_inet(text: &str, is_cidr: bool, out: &mut Vec<u8>) -> Option<()> {
    let (address, prefix) = text.split_once('/').unzip();
    let (family, bytes) = match address.unwrap_or(text).parse().ok()? {
        IpAddr::V4(address) => (FAMILY_IPV4, address.octets().to_vec()),
        IpAddr::V6(address) => (FAMILY_IPV6, address.octets().to_vec()),
    };
    let length = bytes.len() as u8;
    let prefix = prefix.map_or(Ok(length * 8), str::parse).ok()?;
    out.extend([family, prefix, is_cidr.into(), length]);
    out.extend(bytes);
    Some(())
}

/// An interval in microseconds, with years of 365 days and months of 30.
pub fn decode_interval(data: &[u8]) -> Option<i128> {
    let mut reader = Reader(data);
    let (micros, days, months) = (reader.read_i64()?, reader.read_i32()?, reader.read_i32()?);
    let days = i128::from(days) + i128::from(months / 12) * 365 + i128::from(months % 12) * 30;
    Some(days * i128::from(MICROS_PER_DAY) + i128::from(micros))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numerics_keep_their_value_and_scale() {
        let cases = [
            ("0.00", "0.00"),
            ("-12345.678", "-12345.678"),
            ("1E+5", "100000"),
            ("1.10e-6", "0.00000110"),
            ("-Infinity", "-Infinity"),
        ];
        for (text, expected) in cases {
            let mut data = Vec::new();
            encode_numeric(text, &mut data).unwrap();
            assert_eq!(decode_numeric(&data).unwrap(), expected);
        }
    }

    #[test]
    fn numerics_out_of_range_are_rejected() {
        for text in ["1e131072", "1e-16384", "1e99999999999", "1x"] {
            assert_eq!(encode_numeric(text, &mut Vec::new()), None, "{text}");
        }
    }
}
