use chrono::{DateTime, FixedOffset, SecondsFormat};
use chrono_tz::Europe::Berlin;
use cupel_common::schema::{MICROS_PER_DAY, Type};
use cupel_common::value_format::ValueFormat;
use rand::prelude::*;

use super::NumberStyle::*;
use super::*;

#[test]
fn integers_are_exact_or_rejected() {
    for (text, expected) in [
        ("42.0", 42),
        ("4.2e1", 42),
        ("+7", 7),
        ("-0.0", 0),
        ("0e999999", 0),
        ("9007199254740993.0", 9_007_199_254_740_993),
    ] {
        assert_eq!(to_integer::<i64>(text, Plain), Ok(expected), "{text}");
    }
    for text in ["1.9", "1e-999", "9223372036854775808", "1e999999", "", "-", ".", "1e", "0x10", "NaN", "1 2"] {
        assert!(to_integer::<i64>(text, PointExpected).is_err(), "{text}");
    }
}

#[test]
fn separators_are_accepted_only_if_unambiguous() {
    let parse_cents = |text, style| to_decimal(text, style, 12, 2);
    for (text, style, expected) in [
        ("2,50", CommaPossible, 250),
        ("0,125", CommaLikely, 13),
        ("1,234.5", PointExpected, 123_450),
        ("\u{2212}1.234,5", PointExpected, -123_450),
        ("1,234,567", PointExpected, 123_456_700),
        ("1\u{a0}234,5", CommaLikely, 123_450),
        ("1,234", Configured(','), 123),
        ("1,234", Configured('.'), 123_400),
        ("1.234", Configured(','), 123_400),
        ("1.005", PointExpected, 101),
    ] {
        assert_eq!(parse_cents(text, style), Ok(expected), "{text}");
    }
    for (text, style) in [
        ("1,234", CommaPossible),
        ("1,234", PointExpected),
        ("2,50", PointExpected),
        ("1.000", CommaLikely),
        ("2.5", Configured(',')),
    ] {
        assert!(parse_cents(text, style).unwrap_err().contains("decimal_separator"), "{text}");
    }
}

#[test]
fn decimals_round_as_integer_arithmetic_does() {
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..20_000 {
        let value = i128::from(rng.random::<i64>() >> rng.random_range(0..63));
        let text_scale = rng.random_range(0..12u32);
        let scale = rng.random_range(0..12u8);
        let unit = 10i128.pow(text_scale);
        let sign = if value < 0 { "-" } else { "" };
        let expected = (value.abs() * 10i128.pow(scale.into()) * 2 + unit) / (unit * 2) * value.signum();
        for text in [
            format!("{value}e-{text_scale}"),
            format!("{sign}{}.{:02$}", value.abs() / unit, value.abs() % unit, text_scale as usize),
        ] {
            assert_eq!(to_decimal(&text, Plain, 38, scale), Ok(expected), "{text} at scale {scale}");
        }
    }
    assert!(to_decimal("99.995", Plain, 4, 2).is_err());
}

#[test]
fn float_overflow_and_underflow_are_rejected() {
    assert!(to_float::<f64>("1e999", Plain).is_err());
    assert!(to_float::<f32>("1e-60", Plain).is_err());
    assert_eq!(to_float("0e5", Plain), Ok(0f64));
    assert_eq!(to_float("-Infinity", PointExpected), Ok(f64::NEG_INFINITY));
}

#[test]
fn timestamps_formatted_by_chrono_round_trip() {
    let mut rng = StdRng::seed_from_u64(2);
    for _ in 0..5000 {
        let micros = rng.random_range((VALID_DAYS.start() + 1) * MICROS_PER_DAY..VALID_DAYS.end() * MICROS_PER_DAY);
        let offset = FixedOffset::east_opt(rng.random_range(-50..50) * 900).unwrap();
        let time = DateTime::from_timestamp_micros(micros).unwrap().with_timezone(&offset);
        let patterns = [
            "%Y/%m/%d %H:%M:%S%.f %z",
            "%a, %d %b %Y %H:%M:%S%.9f %z",
            "%B %-d, %Y %-I:%M:%S%.f %p %:z",
            "%Y%m%dT%H%M%S%.f%z",
        ];
        let mut texts = patterns.map(|pattern| time.format(pattern).to_string()).to_vec();
        texts.push(time.to_rfc3339_opts(SecondsFormat::AutoSi, true));
        for text in texts {
            assert_eq!(to_timestamp(&text, &ValueFormat::Standard, None), Ok(micros), "{text}");
        }
    }
}

#[test]
fn ambiguous_time_errors_name_the_relevant_setting() {
    for text in ["03/04/2026", "30/06/26", "1782813600", "1782813600.5", "yesterday", "2026-06-30 10:00 EST"] {
        assert!(to_timestamp(text, &ValueFormat::Standard, None).unwrap_err().contains("`format`"), "{text}");
    }
    for text in ["2026-10-25 02:30:00", "2026-03-29 02:30:00"] {
        let error = to_timestamp(text, &ValueFormat::Standard, Some(Berlin)).unwrap_err();
        assert!(error.contains("timezone"), "{text}");
    }
    assert!(to_timestamp_ntz("2026-06-30T10:00:00+02:00", &ValueFormat::Standard).is_err());
    assert!(to_date("2026-06-30T10:00:00Z", &ValueFormat::Standard).is_err());
    assert_eq!(
        ["30.6.2026", "06/30/2026", "20260630"].map(|text| to_date(text, &ValueFormat::Standard)),
        [Ok(20_634); 3]
    );
}

#[test]
fn explicit_format_resolves_ambiguous_times() {
    let cast = |text, format| to_timestamp(text, &ValueFormat::parse(format, &Type::Timestamp).unwrap(), None);
    assert_eq!(cast("02/01/1970", "%d/%m/%Y"), Ok(MICROS_PER_DAY));
    assert_eq!(cast("1.5", "epoch_s"), Ok(1_500_000));
    assert_eq!(cast("-1500", "epoch_ns"), Ok(-2));
    assert!(ValueFormat::parse("%F %T %Z", &Type::Timestamp).is_err());
    assert!(cast("1782813600000", "epoch_s").is_err());
}

#[test]
fn casts_do_not_panic_on_random_text() {
    let tokens = [
        "2026",
        "-",
        "06",
        "30",
        "T",
        ":",
        "99999999999999999999",
        ".",
        ",",
        " ",
        "é",
        "e",
        "+",
        "Z",
        "PM",
        "Jun",
        "/",
        "0",
        "\u{a0}",
    ];
    let mut rng = StdRng::seed_from_u64(3);
    let mut accepted_count = 0;
    for _ in 0..100_000 {
        let text: String = (0..rng.random_range(0..12)).map(|_| *tokens.choose(&mut rng).unwrap()).collect();
        let style = *[Plain, PointExpected, CommaPossible, CommaLikely, Configured(',')].choose(&mut rng).unwrap();
        let results = [
            to_decimal(&text, style, 38, 10).is_ok(),
            to_float::<f32>(&text, style).is_ok(),
            to_date(&text, &ValueFormat::Standard).is_ok(),
            to_timestamp(&text, &ValueFormat::Epoch(6), None).is_ok(),
        ];
        accepted_count += usize::from(results.contains(&true));
    }
    assert!(accepted_count > 1000);
}
