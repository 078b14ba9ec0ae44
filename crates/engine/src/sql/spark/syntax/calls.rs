//! Builds and rewrites function calls.

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, NullTreatment, Value,
};

use crate::sql::spark::errors::create_unsupported_error;
use crate::sql::syntax::create_function;

/// The function that the planner replaces. Its first argument is the name of a Spark function or operator.
pub const CALL_FUNCTION: &str = "spark_call";

const AGGREGATE_FUNCTIONS: [&str; 37] = [
    "any",
    "any_value",
    "array_agg",
    "avg",
    "bit_and",
    "bit_or",
    "bit_xor",
    "bool_and",
    "bool_or",
    "collect_list",
    "collect_set",
    "count",
    "count_if",
    "covar_pop",
    "covar_samp",
    "every",
    "first",
    "first_value",
    "grouping",
    "last",
    "last_value",
    "max",
    "max_by",
    "mean",
    "median",
    "min",
    "min_by",
    "percentile",
    "some",
    "std",
    "stddev",
    "stddev_pop",
    "stddev_samp",
    "sum",
    "var_pop",
    "var_samp",
    "variance",
];

pub fn take_expression(node: &mut Expr) -> Expr {
    std::mem::replace(node, Expr::value(Value::Null))
}

pub fn create_string(text: impl Into<String>) -> Expr {
    Expr::value(Value::SingleQuotedString(text.into()))
}

pub fn create_call(name: &str, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    let arguments = std::iter::once(create_string(name)).chain(arguments.into_iter().map(wrap_number));
    Expr::Function(create_function(CALL_FUNCTION, arguments))
}

/// Gives a number literal its Spark type. That is left to the literal's parent, because an ordinal, a limit and the
/// bound of a window frame have to remain plain numbers.
pub fn wrap_number(node: Expr) -> Expr {
    match &node {
        Expr::Value(literal) if matches!(literal.value, Value::Number(..)) => {
            create_call("number literal", [create_string(literal.to_string())])
        }
        _ => node,
    }
}

/// Returns the lowercase name of `function`.
pub fn get_function_name(function: &Function) -> String {
    function.name.to_string().replace('`', "").to_lowercase()
}

pub fn is_aggregate(function: &Function) -> bool {
    AGGREGATE_FUNCTIONS.contains(&get_function_name(function).as_str())
}

pub fn list_arguments(function: &mut Function) -> Vec<&mut Expr> {
    let FunctionArguments::List(list) = &mut function.args else { return Vec::new() };
    let expressions = list.args.iter_mut().filter_map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expression)) => Some(expression),
        _ => None,
    });
    expressions.collect()
}

/// Rewrites `struct` to `named_struct`, while its arguments still have their names.
pub fn prepare_function(function: &mut Function) {
    let name = get_function_name(function);
    let arguments = list_arguments(function);
    if name == "struct" {
        let fields = arguments.into_iter().enumerate().flat_map(|(index, argument)| {
            let default_name = format!("col{}", index + 1);
            let name = find_implicit_name(argument).map_or(default_name, |name| name.value.clone());
            match take_expression(argument) {
                Expr::Named { expr, name } => [create_string(name.value), *expr],
                value => [create_string(name), value],
            }
        });
        let named_struct = create_function("named_struct", fields);
        if count_arguments(function) * 2 == count_arguments(&named_struct) {
            *function = named_struct;
        }
    }
}

fn count_arguments(function: &Function) -> usize {
    if let FunctionArguments::List(list) = &function.args { list.args.len() } else { 0 }
}

/// Returns the name of the column or field that `node` reads.
pub fn find_implicit_name(node: &Expr) -> Option<&Ident> {
    match node {
        Expr::Identifier(name) => Some(name),
        Expr::CompoundIdentifier(path) => path.last(),
        _ => None,
    }
}

pub fn rewrite_function(mut function: Function) -> Result<Expr> {
    let name = get_function_name(&function);
    let arguments = take_arguments(&name, &mut function)?;
    if function.over.is_some() || is_aggregate(&function) {
        return Ok(rewrite_aggregate(&name, function, arguments));
    }
    let is_distinct = matches!(&function.args, FunctionArguments::List(list) if list.duplicate_treatment.is_some());
    if is_distinct || function.filter.is_some() || function.null_treatment.is_some() {
        return Err(create_unsupported_error(format!("the aggregate function `{name}`"), "see docs/spark.md"));
    }
    if arguments.iter().any(|argument| matches!(argument, Expr::Lambda(_))) {
        return rewrite_higher_order(&name, arguments);
    }
    Ok(match name.as_str() {
        // The names that `generators` has left. They have a space, so only it can write them.
        "unnest rows" => Expr::Function(create_function("unnest", arguments)),
        "unnest outer rows" => Expr::Function(create_function("unnest_outer", arguments)),
        _ => create_call(&name, arguments),
    })
}

fn take_arguments(name: &str, function: &mut Function) -> Result<Vec<Expr>> {
    let create_error = || create_unsupported_error(format!("this form of `{name}`"), "pass only positional arguments");
    match &mut function.args {
        FunctionArguments::None => Ok(Vec::new()),
        FunctionArguments::List(list) if list.clauses.is_empty() && function.within_group.is_empty() => {
            let arguments = list.args.drain(..).map(|argument| match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Named { .. })) => Err(create_error()),
                FunctionArg::Unnamed(FunctionArgExpr::Expr(expression)) => Ok(wrap_number(expression)),
                FunctionArg::Unnamed(FunctionArgExpr::Wildcard) if name == "count" => {
                    Ok(Expr::value(Value::Boolean(true)))
                }
                _ => Err(create_error()),
            });
            arguments.collect()
        }
        _ => Err(create_error()),
    }
}

/// DataFusion plans the clauses and the arguments as those of `count`, which takes any. The planner then replaces it.
fn rewrite_aggregate(name: &str, mut function: Function, arguments: Vec<Expr>) -> Expr {
    let ignores_nulls = function.null_treatment.take() == Some(NullTreatment::IgnoreNulls);
    let mut carrier = create_function("count", std::iter::once(create_string(name)).chain(arguments));
    if let (FunctionArguments::List(source), FunctionArguments::List(target)) = (&function.args, &mut carrier.args) {
        target.duplicate_treatment = source.duplicate_treatment;
    }
    let carrier = Function { filter: function.filter, over: function.over, ..carrier };
    create_call("aggregate call", [Expr::Function(carrier), Expr::value(Value::Boolean(ignores_nulls))])
}

fn rewrite_higher_order(name: &str, arguments: Vec<Expr>) -> Result<Expr> {
    let create_error = || {
        let advice = "transform, filter, exists and forall take a lambda, with one parameter";
        create_unsupported_error(format!("this lambda of `{name}`"), advice)
    };
    let Ok([array, Expr::Lambda(mut lambda)]) = <[Expr; 2]>::try_from(arguments) else { return Err(create_error()) };
    let function_name = match name {
        _ if lambda.params.len() != 1 => return Err(create_error()),
        "transform" => "array_transform",
        "filter" => "array_filter",
        "exists" | "forall" => "array_any_match",
        _ => return Err(create_error()),
    };
    let wrapper = if name == "forall" { "not" } else { "normalized value" };
    *lambda.body = create_call(wrapper, [take_expression(&mut lambda.body)]);
    Ok(create_call(wrapper, [Expr::Function(create_function(function_name, [array, Expr::Lambda(lambda)]))]))
}
