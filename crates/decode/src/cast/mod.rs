//! Casts text to typed values. A cast returns the exact value or an error, and rejects ambiguous text.

mod binary;
mod boolean;
mod error;
mod number;
mod time;

pub use binary::{HEX_OBJECT_PREFIX, parse_hex_object, to_binary};
pub use boolean::to_boolean;
pub use error::CastError;
pub use number::{
    EXACT_DOUBLE_DIGITS, NON_FINITE_LITERALS, NumberStyle, extract_significant_digits, is_exact_decimal,
    is_exact_float, parse_short_double, to_decimal, to_float, to_integer,
};
pub use time::{
    NANOS_PER_MICRO, VALID_DAYS, is_leap_second, parse_sub_microsecond_digits, parse_utc_timestamp, to_date,
    to_timestamp, to_timestamp_ntz,
};

#[cfg(test)]
mod tests;
