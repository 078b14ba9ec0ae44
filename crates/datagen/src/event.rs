//! One generated event. Its values are derived from its ordinal and the workload's seed.

use std::fmt::{self, Display};

use cupel_common::config::SourceFormat;
use cupel_common::schema::MICROS_PER_DAY;
use cupel_common::text::format_hex;

use crate::workload::Workload;

pub const UUID_LENGTH: usize = 36;
const LEAN_ID_LENGTH: usize = 16;
const MILLIS_PER_DAY: f64 = 86_400_000.0;
const EVENTS_PER_SESSION: u64 = 12;
/// The events of a session are interleaved with others within this many ordinals.
const SESSION_WINDOW: u64 = 200;
const USER_COUNT: u64 = 50_000_000;
const MAX_AMOUNT_CENTS: u64 = 50_000;
const PAGE_COUNT: u64 = 20_000;
const AISLE_COUNT: u64 = 89;
const PRODUCT_ID_STRIDE: u64 = 7907;
const DEVICE_TYPES: [&str; 4] = ["desktop", "mobile", "mobile", "tablet"];
const COUNTRY_CODES: [&str; 8] = ["US", "DE", "BR", "IN", "JP", "FR", "GB", "NG"];
const TEXT_DEFECTS: &[Defect] =
    &[Defect::MissingId, Defect::UnknownType, Defect::NegativeAmount, Defect::Truncated, Defect::NonNumericUserId];
/// The defects that a Parquet file can represent.
const TYPED_DEFECTS: &[Defect] = &[Defect::MissingId, Defect::UnknownType, Defect::NegativeAmount];

/// Hashes `value`. For each `salt` it is a bijection, so distinct ordinals give distinct ids.
pub fn mix_bits(value: u64, salt: u64) -> u64 {
    let mut state = value.wrapping_add(salt.wrapping_mul(0xa076_1d64_78bd_642f));
    for factor in [0xff51_afd7_ed55_8ccd, 0xc4ce_b9fe_1a85_ec53] {
        state = (state ^ state >> 33).wrapping_mul(factor);
    }
    state ^ state >> 33
}

#[derive(Clone, Copy, PartialEq)]
pub enum Defect {
    MissingId,
    UnknownType,
    NegativeAmount,
    Truncated,
    NonNumericUserId,
}

pub struct Event {
    id: u128,
    session: u64,
    /// Each of the other attributes is derived from these bits, with a different shift.
    random_bits: u64,
    pub timestamp_micros: i64,
    pub defect: Option<Defect>,
    pub has_drift_field: bool,
}

impl Event {
    pub fn new(workload: &Workload, ordinal: u64, is_late: bool) -> Self {
        let salt = workload.seed.wrapping_mul(16);
        let random_bits = mix_bits(ordinal, salt + 1);
        let days_since_first_batch = match ordinal.checked_sub(workload.history_row_count) {
            Some(line_index) => line_index as f64 / workload.batch_row_count as f64,
            None => (ordinal as f64 / workload.history_row_count as f64 - 1.0) * f64::from(workload.day_count),
        };
        let delay_days = if is_late { 1 + random_bits % u64::from(workload.day_count) } else { 0 };
        let midnight_micros = (i64::from(workload.date.to_epoch_days()) - delay_days as i64) * MICROS_PER_DAY;
        let unique_prefix = if workload.ordered_ids { ordinal } else { mix_bits(ordinal, salt + 2) };
        Self {
            id: u128::from(unique_prefix) << 64 | u128::from(mix_bits(ordinal, salt + 3)),
            session: mix_bits((ordinal + random_bits % SESSION_WINDOW) / EVENTS_PER_SESSION, salt + 4),
            random_bits,
            timestamp_micros: midnight_micros + (days_since_first_batch * MILLIS_PER_DAY).round() as i64 * 1000,
            defect: None,
            has_drift_field: false,
        }
    }

    pub fn with_defect(self, format: SourceFormat) -> Self {
        let defects = if format == SourceFormat::Parquet { TYPED_DEFECTS } else { TEXT_DEFECTS };
        Self { defect: Some(defects[(self.random_bits >> 56) as usize % defects.len()]), ..self }
    }

    pub fn format_id<'a>(&self, is_lean: bool, buffer: &'a mut [u8; UUID_LENGTH]) -> Option<&'a str> {
        (self.defect != Some(Defect::MissingId)).then_some(format_uuid(self.id, is_lean, buffer))
    }

    pub fn format_session_id<'a>(&self, buffer: &'a mut [u8; UUID_LENGTH]) -> &'a str {
        format_uuid(u128::from(self.session) << 64 | u128::from(mix_bits(self.session, 1)), false, buffer)
    }

    pub fn user_id(&self) -> i64 {
        (self.session % USER_COUNT) as i64
    }

    pub fn event_type(&self) -> &'static str {
        match (self.random_bits >> 16) % 10 {
            _ if self.defect == Some(Defect::UnknownType) => "hover",
            0..6 => "view",
            6..9 => "click",
            _ => "purchase",
        }
    }

    pub fn amount(&self) -> Option<f64> {
        let amount = ((self.random_bits >> 8) % MAX_AMOUNT_CENTS + 1) as f64 / 100.0;
        if self.defect == Some(Defect::NegativeAmount) {
            Some(-amount)
        } else {
            (self.event_type() == "purchase").then_some(amount)
        }
    }

    pub fn page_url(&self) -> impl Display {
        let page_index = (self.random_bits >> 24) % PAGE_COUNT;
        let aisle = page_index % AISLE_COUNT;
        let product_id = page_index * PRODUCT_ID_STRIDE;
        fmt::from_fn(move |formatter| write!(formatter, "https://shop.example.com/aisle/{aisle}/product/{product_id}"))
    }

    pub fn device_type(&self) -> &'static str {
        DEVICE_TYPES[(self.random_bits >> 44) as usize % DEVICE_TYPES.len()]
    }

    pub fn country_code(&self) -> &'static str {
        COUNTRY_CODES[(self.random_bits >> 48) as usize % COUNTRY_CODES.len()]
    }
}

/// Formats `value` in `buffer`. With `is_lean`, it returns only the first 16 digits, which are unique.
fn format_uuid(value: u128, is_lean: bool, buffer: &mut [u8; UUID_LENGTH]) -> &str {
    let mut digits = [0; 32];
    format_hex(value, &mut digits);
    *buffer = [b'-'; UUID_LENGTH];
    let groups: &[(usize, usize)] =
        if is_lean { &[(0, LEAN_ID_LENGTH)] } else { &[(0, 8), (8, 12), (12, 16), (16, 20), (20, 32)] };
    for (dash_count, &(start, end)) in groups.iter().enumerate() {
        buffer[start + dash_count..end + dash_count].copy_from_slice(&digits[start..end]);
    }
    let length = if is_lean { LEAN_ID_LENGTH } else { UUID_LENGTH };
    str::from_utf8(&buffer[..length]).expect("the digits are ASCII")
}
