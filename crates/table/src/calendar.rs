//! Rebases dates and timestamps from Spark's legacy hybrid calendar to the proleptic Gregorian one.
//!
//! Spark 2, and later versions in `LEGACY` rebase mode, count days in the Julian calendar before 1582-10-15. They also
//! give a time zone its modern standard offset before 1900, where the time zone database has local mean time. Rebasing
//! keeps the local date and time that the writer meant, and changes the stored number: day -719164 is 0001-01-01 in
//! the hybrid calendar, and becomes day -719162.

use arrow::array::timezone::Tz;
use chrono::{DateTime, Days, NaiveDate, NaiveDateTime, Offset, TimeZone};
use cupel_common::schema::{Type, UTC};
use cupel_common::{Error, Result};
use parquet::file::metadata::KeyValue;

const VERSION_KEY: &str = "org.apache.spark.version";
const LEGACY_DATETIME_KEY: &str = "org.apache.spark.legacyDateTime";
const LEGACY_INT96_KEY: &str = "org.apache.spark.legacyINT96";
const TIME_ZONE_KEY: &str = "org.apache.spark.timeZone";

pub const SECONDS_PER_DAY: i64 = 86_400;
pub const MICROS_PER_SECOND: i64 = 1_000_000;
/// 1582-10-15, in days since 1970. Later dates are the same in both calendars.
const FIRST_GREGORIAN_DAY: i64 = -141_427;
/// 1900-01-01T00:00:00Z, in seconds since 1970. Later timestamps are the same in both calendars.
const FIRST_UNCHANGED_SECOND: i64 = -2_208_988_800;
/// 0000-03-01 in the Julian calendar, in days since 1970.
const JULIAN_MARCH_EPOCH_DAY: i64 = -719_470;
/// Rebasing moves a value of the years 1 to 9999 by at most 10 days, plus a change of offset.
const MAX_SHIFT_DAYS: i64 = 12;
/// The year whose standard offsets agree best with the rebase tables that Spark ships.
const STANDARD_OFFSET_YEAR: i32 = 2022;

/// Which of a Parquet file's values are in the hybrid calendar, according to its footer.
pub struct LegacyCalendar {
    /// Applies to dates, and to INT64 timestamps that are adjusted to UTC.
    pub rebases_datetime: bool,
    pub rebases_int96: bool,
    /// An unknown zone is an error only for a timestamp that needs rebasing.
    time_zone: Result<WriterTimeZone>,
}

impl LegacyCalendar {
    pub fn from_footer(entries: &[KeyValue]) -> Self {
        let find_value = |key: &str| {
            let entry = entries.iter().find(|entry| entry.key == key)?;
            Some(entry.value.as_deref().unwrap_or_default())
        };
        let version = find_value(VERSION_KEY).and_then(parse_version);
        let is_legacy = |key, first_proleptic_version| {
            find_value(key).is_some() || version.is_some_and(|version| version < first_proleptic_version)
        };
        Self {
            rebases_datetime: is_legacy(LEGACY_DATETIME_KEY, (3, 0)),
            rebases_int96: is_legacy(LEGACY_INT96_KEY, (3, 1)),
            // Spark before 3.2 records no zone, and its readers fall back to their own. Cupel's is UTC.
            time_zone: WriterTimeZone::parse(find_value(TIME_ZONE_KEY).unwrap_or(UTC)),
        }
    }

    /// Rebases `timestamp`, which counts `units_per_second` since 1970. The result saturates.
    pub fn rebase_timestamp(&self, timestamp: i64, units_per_second: i64) -> Result<i64> {
        let seconds = timestamp.div_euclid(units_per_second);
        if seconds >= FIRST_UNCHANGED_SECOND || timestamp == i64::MIN {
            return Ok(timestamp);
        }
        let time_zone = self.time_zone.as_ref().map_err(Error::clone)?;
        let hybrid_local = seconds + time_zone.standard_offset;
        let local = hybrid_local + compute_day_shift(hybrid_local.div_euclid(SECONDS_PER_DAY)) * SECONDS_PER_DAY;
        let shift_seconds = local - time_zone.get_historical_offset(local) - seconds;
        Ok(timestamp.saturating_add(shift_seconds * units_per_second))
    }
}

/// Rebases a date, in days since 1970.
pub fn rebase_date(day: i32) -> i32 {
    // The shift is far smaller than `day`.
    day.saturating_add(compute_day_shift(day.into()) as i32)
}

/// Returns how many days to add to the hybrid `day`. A Julian February 29 that the Gregorian calendar lacks becomes
/// March 1, as in Spark.
fn compute_day_shift(day: i64) -> i64 {
    if day >= FIRST_GREGORIAN_DAY {
        return 0;
    }
    // With years that start in March, the calendars drift apart only between years.
    let julian_year = (4 * (day - JULIAN_MARCH_EPOCH_DAY) + 3).div_euclid(1461);
    2 - julian_year.div_euclid(100) + julian_year.div_euclid(400)
}

/// Whether rebasing can change `value`, a number of days or microseconds of type `ty`.
pub fn is_changed_by_rebase(ty: &Type, value: i64) -> bool {
    widen_for_rebase(ty, value, value) != (value, value)
}

/// Widens `min..=max`, a range of days or microseconds of type `ty`, so that it also covers its values once rebased.
pub fn widen_for_rebase(ty: &Type, min: i64, max: i64) -> (i64, i64) {
    let (first_unchanged, units_per_day) = match ty {
        Type::Date => (FIRST_GREGORIAN_DAY, 1),
        Type::Timestamp | Type::TimestampNtz => {
            (FIRST_UNCHANGED_SECOND * MICROS_PER_SECOND, SECONDS_PER_DAY * MICROS_PER_SECOND)
        }
        _ => return (min, max),
    };
    let margin = MAX_SHIFT_DAYS * units_per_day;
    if min < first_unchanged { (min.saturating_sub(margin), max.max(first_unchanged + margin)) } else { (min, max) }
}

/// Returns the major and minor version.
fn parse_version(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split(|character: char| !character.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

struct WriterTimeZone {
    zone: Tz,
    /// The offset that `java.util.TimeZone` applies before 1900, in seconds.
    standard_offset: i64,
}

impl WriterTimeZone {
    fn parse(name: &str) -> Result<Self> {
        let zone: Tz = name.parse().or_else(|_| normalize_offset(name).parse()).map_err(|_| {
            Error::corrupt(format!(
                "cannot rebase a timestamp before 1900: the footer's {TIME_ZONE_KEY} is `{name}`, \
                 which is neither an IANA time zone nor an offset"
            ))
        })?;
        let get_offset = |month| {
            let date = NaiveDate::from_ymd_opt(STANDARD_OFFSET_YEAR, month, 1).expect("the date is valid");
            zone.offset_from_utc_date(&date).fix().local_minus_utc()
        };
        // Daylight saving time applies in at most one of these months.
        let standard_offset = get_offset(1).min(get_offset(7)).into();
        Ok(Self { zone, standard_offset })
    }

    /// Returns the offset at the local time `local_seconds`, in seconds. As in Spark, a repeated local time takes the
    /// offset after the transition, and a skipped one the offset before it.
    fn get_historical_offset(&self, local_seconds: i64) -> i64 {
        // No zone has a transition before the year 1, and chrono's range is narrower than a timestamp's.
        let clamped_seconds = local_seconds.max(JULIAN_MARCH_EPOCH_DAY * SECONDS_PER_DAY);
        let local: NaiveDateTime = DateTime::from_timestamp_secs(clamped_seconds).unwrap_or_default().naive_utc();
        let offset = match self.zone.offset_from_local_datetime(&local).latest() {
            Some(offset) => offset,
            None => self.zone.offset_from_utc_datetime(&(local - Days::new(2))),
        };
        offset.fix().local_minus_utc().into()
    }
}

/// Converts Java's spellings of a fixed offset, such as `Z` and `GMT+8`, to Arrow's.
fn normalize_offset(name: &str) -> String {
    let offset = ["GMT", "UTC", "UT", "Z"].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
    let Some((sign, digits)) = offset.split_at_checked(1) else { return UTC.to_owned() };
    let (hours, minutes) = digits.split_once(':').unwrap_or((digits, ""));
    format!("{sign}{hours:0>2}{minutes}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_calendar(entries: &[(&str, &str)]) -> LegacyCalendar {
        let entries = entries.iter().map(|&(key, value)| KeyValue::new(key.to_owned(), value.to_owned()));
        LegacyCalendar::from_footer(&entries.collect::<Vec<_>>())
    }

    #[test]
    fn footer_selects_the_values_to_rebase() {
        for (entries, expected) in [
            (&[][..], (false, false)),
            (&[(VERSION_KEY, "2.4.8")], (true, true)),
            (&[(VERSION_KEY, "3.0.1-amzn-0")], (false, true)),
            (&[(VERSION_KEY, "3.1.0")], (false, false)),
            (&[(VERSION_KEY, "10.0.0")], (false, false)),
            (&[(VERSION_KEY, "3.5.0"), (LEGACY_DATETIME_KEY, "")], (true, false)),
            (&[(VERSION_KEY, "3.5.0"), (LEGACY_INT96_KEY, "")], (false, true)),
        ] {
            let calendar = create_calendar(entries);
            assert_eq!((calendar.rebases_datetime, calendar.rebases_int96), expected, "{entries:?}");
        }
    }

    #[test]
    fn each_julian_date_keeps_its_year_month_and_day() {
        let mut hybrid_day = -719_164;
        for year in 1..1582 {
            let february_length = if year % 4 == 0 { 29 } else { 28 };
            for (month, length) in (1..).zip([31, february_length, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]) {
                let first_day = NaiveDate::from_ymd_opt(year, month, 1).unwrap().to_epoch_days();
                for expected in first_day..first_day + length {
                    assert_eq!(rebase_date(hybrid_day), expected, "in {year}-{month}");
                    hybrid_day += 1;
                }
            }
        }
        // 1582-10-15 follows 1582-10-04.
        assert_eq!([-141_428, -141_427].map(rebase_date), [-141_438, -141_427]);
    }

    #[test]
    fn timestamps_shift_by_the_writers_time_zone() {
        for (zone, seconds, expected_shift) in [
            ("UTC", -62_135_769_600, 172_800),
            ("Z", -12_219_292_801, -864_000),
            ("UTC", -12_219_292_800, 0),
            ("GMT+8", -12_219_292_801, 0),
            ("-03:30", -12_219_292_800, -864_000),
            ("America/Los_Angeles", -62_135_740_800, 172_378),
            ("America/Los_Angeles", -2_717_640_001, -422),
            ("America/Los_Angeles", -2_717_640_000, 0),
            ("Europe/Berlin", -2_422_054_409, 392),
            ("Europe/Berlin", -2_422_054_408, 0),
            ("Europe/Paris", FIRST_UNCHANGED_SECOND - 1, 3039),
            ("Europe/Paris", FIRST_UNCHANGED_SECOND, 0),
        ] {
            let rebased = create_calendar(&[(TIME_ZONE_KEY, zone)]).rebase_timestamp(seconds * 1000 + 7, 1000).unwrap();
            assert_eq!(rebased, (seconds + expected_shift) * 1000 + 7, "{seconds} in {zone}");
        }
    }

    #[test]
    fn unknown_time_zone_fails_only_timestamps_that_need_it() {
        let calendar = create_calendar(&[(TIME_ZONE_KEY, "Mars/Olympus")]);
        assert_eq!(calendar.rebase_timestamp(0, 1000).unwrap(), 0);
        assert!(calendar.rebase_timestamp(-1 << 50, 1000).unwrap_err().message.contains("Mars/Olympus"));
    }

    #[test]
    fn extreme_values_do_not_overflow() {
        let calendar = create_calendar(&[(TIME_ZONE_KEY, "Asia/Tokyo")]);
        for units_per_second in [1000, MICROS_PER_SECOND] {
            assert!(calendar.rebase_timestamp(i64::MIN + 1, units_per_second).unwrap() < i64::MIN / 2);
        }
        assert!(rebase_date(i32::MIN) < i32::MIN / 2);
    }
}
