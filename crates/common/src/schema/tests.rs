use serde_json::Value;

use super::Type;

#[test]
fn types_round_trip_through_text_and_json() {
    for text in ["bigint", "decimal(10,2)", "array<map<string, struct<a: int, `b,c`: array<date>>>>"] {
        let ty: Type = text.parse().unwrap();
        assert_eq!(ty.to_string(), text);
        assert_eq!(Type::try_from(Value::from(ty.clone())), Ok(ty));
    }
}

#[test]
fn parse_errors_contain_a_hint() {
    let deeply_nested = format!("{}int{}", "array<".repeat(5000), ">".repeat(5000));
    for (text, expected) in
        [("strng", "`string`"), ("decimal(10", "in quotes"), ("struct<a>", "name: T"), (&deeply_nested, "nested")]
    {
        assert!(text.parse::<Type>().unwrap_err().contains(expected), "{text}");
    }
}

#[test]
fn struct_can_store_a_subset_of_its_fields() {
    let superset: Type = "struct<a: int, b: string>".parse().unwrap();
    let subset: Type = "struct<B: string>".parse().unwrap();
    assert!(superset.can_store(&subset));
    assert!(!subset.can_store(&superset));
}
