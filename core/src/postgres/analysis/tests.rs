use proptest::prelude::*;

use super::*;
use crate::postgres::lexer::Dialect;
use crate::postgres::sql::Sql;

fn summarize(text: &str) -> Summary {
    Summary::new(text.as_bytes(), ScanOptions::DEFAULT, true)
}

fn find_relation_names(text: &str) -> Vec<String> {
    let relations = summarize(text).relations.expect(text);
    relations
        .iter()
        .map(|name| String::from_utf8_lossy(&name.sql).into())
        .collect()
}

/// Each row is its fields, separated by `¦`.
fn build_catalog(rows: &[&str]) -> Catalog {
    let mut builder = CatalogBuilder::new(true);
    for row in rows {
        let mut fields = row.split('¦').map(str::as_bytes);
        builder.add_row(std::array::from_fn(|_| fields.next().unwrap_or_default()));
    }
    builder.build()
}

fn resolve(catalog: &Catalog, text: &str) -> Effects {
    let summary = summarize(text);
    Catalog::resolve_statement(Some(catalog), &summary)
}

fn to_names(settings: &[CustomSetting]) -> Vec<&str> {
    settings.iter().map(CustomSetting::as_str).collect()
}

#[test]
fn statement_kind_is_found_behind_comments_and_parentheses() {
    for (text, expected) in [
        (
            "/* a /* b */ c */ -- d\r\n (SELECT 1)",
            StatementKind::Plain,
        ),
        ("/* select */ Drop\tDATABASE x", StatementKind::Database),
        ("prepare transaction 'x'", StatementKind::Commit),
        ("prepare p as select 1", StatementKind::Other),
        ("selection", StatementKind::Other),
        ("/* select", StatementKind::Other),
    ] {
        assert_eq!(summarize(text).kind, expected, "{text}");
    }
}

#[test]
fn every_relation_is_found() {
    let cases: &[(&str, &[&str])] = &[
        (
            "select * from a, s.b x, \"C d\" join only e using (i), lateral f(1), (g cross join h)",
            &["a", "s.b", "\"C d\"", "e", "g", "h"],
        ),
        (
            "select extract(year from x), y is distinct from z, (select 1 from a) from b order by p, q",
            &["a", "b"],
        ),
        (
            "select t.where, 1 as from from a values, b for update of a, b",
            &["a", "b"],
        ),
        ("select delete from a, b", &["a", "b"]),
        (
            "select * from a join b on case when x then y end = array[c, d], e, rows from (f(), g()), h",
            &["a", "b", "e", "h"],
        ),
        (
            "insert into a (x, y) select x, y from b on conflict (x) do update set x = 1, y = 2",
            &["a", "b"],
        ),
        (
            "update only a set x = 1, y = 2 from b, c returning x, y",
            &["a", "b", "c"],
        ),
        (
            "delete from a using b, (select 1 from c) d where x in (table e)",
            &["a", "b", "c", "e"],
        ),
        (
            "merge into a using b on x when matched then update set p = 1, q = 2",
            &["a", "b"],
        ),
        (
            "with a as (select * from a), b (x) as materialized (table a) select * from a, b, c",
            &["a", "c"],
        ),
        (
            "with recursive r as (select 1 union select * from r) insert into r table r",
            &["r"],
        ),
        ("select * from (with a as (select 1) table a) x, a", &["a"]),
        (
            "with \"A\" as (select 1) select * from A, (values (x), (y)) v",
            &["A"],
        ),
        ("select * from f() with ordinality, a", &["a"]),
    ];
    for (text, expected) in cases {
        assert_eq!(find_relation_names(text), *expected, "{text}");
    }
}

#[test]
fn statements_that_cannot_be_validated_are_not_cacheable() {
    let long_name = format!("table {}", "a".repeat(64));
    for text in [
        "select 'now'::date",
        "select ' Tomorrow 8:00'::date",
        "select $a$today$a$",
        "select 'n'\n'ow'",
        r"select E'no\x77'",
        r#"table "it's""#,
        r#"table U&"\0061""#,
        "select 1; select 2",
        &long_name,
    ] {
        assert!(!Sql::trusted(text.as_bytes()).is_cacheable(), "{text}");
    }
    for text in [
        "select 'a', now()",
        "select today from t where id = $1",
        "select 'known';",
    ] {
        assert!(Sql::trusted(text.as_bytes()).is_cacheable(), "{text}");
    }
}

#[test]
fn only_statements_that_just_set_are_replayable() {
    for text in [
        "set local a.b = 1",
        "SET TIME ZONE 'UTC'; reset all",
        "select pg_catalog.SET_CONFIG($1, $2::text, true) x, set_config('a', null, false)",
    ] {
        let summary = summarize(text);
        assert!(
            summary.is_replayable() && summary.effects.flags.is_empty(),
            "{text}"
        );
    }
    for text in [
        "select set_config('a.b', x, true)",
        "select set_config('a.b', '1', true) from t",
        "select 1, set_config('a.b', '1', true)",
    ] {
        let summary = summarize(text);
        assert!(
            !summary.is_replayable() && summary.effects.flags.contains(Flags::HIDES_OTHER_SETTING),
            "{text}"
        );
        assert_eq!(to_names(&summary.effects.sets), ["a.b"]);
    }
}

#[test]
fn effects_propagate_through_functions_views_and_triggers() {
    let catalog = build_catalog(&[
        "f¦seed¦begin perform setseed(0); return new; end¦plpgsql¦v",
        "f¦ping¦select pong()¦sql¦v",
        "f¦pong¦select ping() + seed()¦sql¦v",
        "f¦tenant¦select current_setting('App.Tenant')¦sql¦i",
        "f¦touch¦begin new.updated_at = now(); return new; end¦plpgsql¦v",
        "n¦item¦20000¦r",
        "n¦note¦20001¦r",
        "n¦parent¦20002¦r",
        "n¦shown¦20003¦v",
        "t¦item¦public.ping()",
        "t¦note¦touch()",
        "r¦note¦(owner = tenant())",
        "w¦parent¦delete item",
        "v¦shown¦select * from item",
    ]);
    for text in [
        "select ping()",
        "insert into item values (1)",
        "delete from parent",
        "update shown set x = 1",
        "select (1).seed",
    ] {
        assert!(
            resolve(&catalog, text).flags.contains(Flags::UNRESETTABLE),
            "{text}"
        );
    }
    for text in [
        "table item",
        "select seed, ping from shown",
        "select 'seed()' /* seed() */",
    ] {
        assert!(resolve(&catalog, text).flags.is_empty(), "{text}");
    }
    let effects = resolve(&catalog, "update note set x = 1");
    assert_eq!(
        (effects.flags, to_names(&effects.reads)),
        (
            Flags::WRITES | Flags::FOLDS_STATE | Flags::READS_START_TIME | Flags::COMPILES_FUNCTION,
            vec!["app.tenant"]
        )
    );
    assert_eq!(catalog.watched_relations, [20000, 20001]);
}

#[test]
fn dynamic_sql_is_read_unless_its_text_is_computed() {
    let resolve_body = |body: &str| {
        resolve(
            &Catalog::default(),
            &format!("do $body$ begin {body}; end $body$"),
        )
    };
    for body in [
        "execute format('insert into %I values (%2$L)', a, b)",
        "for r in execute 'table ' || quote_ident(a) loop null; end loop",
    ] {
        assert!(
            !resolve_body(body).flags.intersects(Flags::SESSION_STATE),
            "{body}"
        );
    }
    assert_eq!(
        to_names(&resolve_body("execute format('set a.b = %L', x) using y").sets),
        ["a.b"]
    );
    for body in [
        "execute sql",
        "execute 'select ' || x",
        "execute format('select %s', x)",
        "execute format('select %I()', x)",
        "execute format('set a.%I = 1', x)",
        "execute format('select set_config(%L, ''1'', true)', x)",
        "execute 'select set' || 'seed(0)'",
        "if x then load 'y'; end if",
        "set seed = 0",
    ] {
        assert!(
            resolve_body(body).flags.contains(Flags::UNRESETTABLE),
            "{body}"
        );
    }
}

#[test]
fn only_unconditional_set_config_calls_count_as_certain() {
    for (body, expected) in [
        (
            "begin if x then raise exception 'no'; end if; perform set_config('a.b', x, true); end",
            &["a.b"][..],
        ),
        (
            "begin if x then null; perform set_config('a.b', x, true); end if; end",
            &[],
        ),
        (
            "begin if x then return; end if; perform set_config('a.b', x, true); end",
            &[],
        ),
        (
            "begin perform set_config('a.b', f(), true); exception when others then null; end",
            &[],
        ),
        ("begin perform set_config('a.b', x, true) from t; end", &[]),
    ] {
        let catalog = build_catalog(&[&format!("f¦enter¦{body}¦plpgsql¦v")]);
        let Command::Call(function) = summarize("select enter($1)").commands[0].command else {
            panic!("the statement is one call");
        };
        assert_eq!(
            to_names(catalog.get_unconditional_sets(function)),
            expected,
            "{body}"
        );
    }
}

#[test]
fn session_dialect_cannot_hide_a_call() {
    let catalog = build_catalog(&["f¦größe¦select setseed(0)¦sql¦v"]);
    let nonstandard = ScanOptions {
        dialect: Dialect {
            standard_strings: false,
            ..Dialect::DEFAULT
        },
        ..ScanOptions::DEFAULT
    };
    let latin1 = ScanOptions {
        has_exact_names: false,
        ..ScanOptions::DEFAULT
    };
    for (text, options) in [
        (&br"select '\'', setseed(0) --'"[..], nonstandard),
        (b"select gr\xf6\xdfe()", latin1),
    ] {
        let mut sql = Sql::trusted(text);
        sql.adapt_to(|| options);
        let effects = Catalog::resolve(
            Some(&catalog),
            &sql.summary().effects,
            &sql.summary().references,
        );
        assert!(effects.flags.contains(Flags::UNRESETTABLE));
    }
}

#[test]
fn sql_with_a_nul_byte_is_refused() {
    assert!(
        Sql::new(b"select 1\0; drop table t")
            .unwrap_err()
            .to_string()
            .contains("NUL")
    );
}

fn any_noise() -> impl Strategy<Value = &'static str> {
    proptest::sample::select(vec![" ", "\n", "/* ' /* \" */ $$ */", "-- '\r", "\t"])
}

proptest! {
    #![proptest_config(crate::testing::proptest_config(1000))]

    #[test]
    fn no_spelling_hides_a_name(
        name in "[a-z_][a-zé0-9_$]{0,70}",
        spelling in 0..5,
        before in proptest::sample::select(vec!["'--'", r"E'\''", "$a$ $$ /* $a$", "\"'\"", "a$b$", r"'\'"]),
        (first, second) in (any_noise(), any_noise()),
    ) {
        let stored = &name[..name.floor_char_boundary(63)];
        let catalog = build_catalog(&[&format!("f¦{stored}¦select setseed(0)¦sql¦v")]);
        let escaped: String = name.chars().map(|c| format!("!{:04x}", c as u32)).collect();
        let spelled = match spelling {
            0 => name.to_ascii_uppercase(),
            1 => format!("\"{name}\""),
            2 => format!("U&\"{escaped}\"{first}UESCAPE{second}'!'"),
            3 => format!("public{first}.{second}{name}"),
            _ => name,
        };
        let text = format!("select {before},{first}{spelled}{second}()");
        prop_assert!(resolve(&catalog, &text).flags.contains(Flags::UNRESETTABLE), "{}", text);
    }

    #[test]
    fn any_sequence_of_keywords_is_analyzed_without_a_panic(
        words in proptest::collection::vec(proptest::sample::select(
            "select set reset local a . , ( ) ; :: as with from distinct do execute format 'x' $1 || rollback to savepoint create function language % type set_config"
                .split(' ').collect::<Vec<_>>()), 0..12),
    ) {
        let text = words.join(" ");
        prop_assert!(summarize(&text).statement_count <= words.len());
        build_catalog(&[&format!("f¦f¦{text}¦plpgsql¦i")]);
    }
}
