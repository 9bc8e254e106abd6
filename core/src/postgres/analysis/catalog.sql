SELECT 'f', p.proname::text,
    CASE WHEN p.prosrc <> '' THEN p.prosrc ELSE @FUNCTION_BODY@ END,
    l.lanname::text,
    p.provolatile::text
        || CASE WHEN p.proisstrict THEN 'S' ELSE '' END
        || CASE WHEN (p.proargtypes::pg_catalog.oid[] || p.prorettype)
                && '{pg_catalog.record,pg_catalog.anyelement}'::pg_catalog.regtype[]::pg_catalog.oid[]
            OR row_types.names IS NOT NULL THEN 'R' ELSE '' END,
    pg_catalog.concat_ws(',', pg_catalog.pg_get_expr(p.proargdefaults, 0), row_types.names),
    (SELECT pg_catalog.string_agg(pg_catalog.split_part(c, '=', 1), ',') FROM pg_catalog.unnest(p.proconfig) c)
FROM pg_catalog.pg_proc p
    JOIN pg_catalog.pg_language l ON l.oid = p.prolang
    JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace,
    LATERAL (SELECT pg_catalog.string_agg(t.oid::pg_catalog.regtype::text, ',') FROM pg_catalog.pg_type t
        WHERE t.oid = ANY (COALESCE(p.proallargtypes, p.proargtypes::pg_catalog.oid[]) || p.prorettype)
            AND (t.typtype = 'c' OR (t.typelem >= 16384 AND (SELECT e.typtype = 'c' FROM pg_catalog.pg_type e WHERE e.oid = t.typelem)))
    ) row_types (names)
WHERE p.oid >= 16384 AND n.nspname !~ '^pg_temp_'
UNION ALL
SELECT 'n', relname::text, oid::text, relkind::text, NULL, NULL, NULL
FROM pg_catalog.pg_class
WHERE oid >= 16384 AND relpersistence <> 't' AND relkind IN ('r', 'p', 'v', 'm', 'f', 'c')
UNION ALL
SELECT 'k', '', pg_catalog.string_agg(name, ','), NULL, NULL, NULL, NULL FROM (
    SELECT proname::text FROM pg_catalog.pg_proc WHERE oid < 16384
    UNION ALL SELECT relname::text FROM pg_catalog.pg_class WHERE oid < 16384 OR relkind = 'S'
    UNION ALL SELECT typname::text FROM pg_catalog.pg_type WHERE typmodin <> 0
    UNION ALL SELECT word FROM pg_catalog.pg_get_keywords()
) known (name)
UNION ALL
SELECT 'y', typname::text, NULL, NULL, NULL, NULL, NULL FROM pg_catalog.pg_type WHERE oid >= 16384 AND typtype IN ('d', 'e')
UNION ALL
SELECT CASE WHEN c.relkind = 'm' THEN 'w' ELSE code.kind END, c.relname::text, code.text, NULL, NULL, NULL, NULL
FROM pg_catalog.pg_class c JOIN (
    SELECT CASE WHEN tgdeferrable THEN 'T' ELSE 't' END, tgrelid, CASE WHEN tgqual IS NULL THEN tgfoid::pg_catalog.regproc || '()'
        ELSE 'select ' || pg_catalog.pg_get_triggerdef(oid) END
    FROM pg_catalog.pg_trigger WHERE NOT tgisinternal OR tgfoid >= 16384
    UNION ALL
    SELECT CASE WHEN ev_type = '1' THEN 'v' ELSE 'w' END, ev_class,
        CASE WHEN ev_type = '1' THEN pg_catalog.pg_get_viewdef(ev_class)
        ELSE 'select ' || pg_catalog.pg_get_ruledef(oid) END
    FROM pg_catalog.pg_rewrite r
    WHERE oid >= 16384 AND NOT EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = ev_class AND relpersistence = 't')
    UNION ALL
    SELECT 'r', polrelid, pg_catalog.concat(pg_catalog.pg_get_expr(polqual, polrelid), ';',
        pg_catalog.pg_get_expr(polwithcheck, polrelid))
    FROM pg_catalog.pg_policy
    UNION ALL
    SELECT 'w', relation, pg_catalog.pg_get_expr(tree, relation)
    FROM (
        SELECT adrelid, adbin FROM pg_catalog.pg_attrdef
        UNION ALL SELECT conrelid, conbin FROM pg_catalog.pg_constraint WHERE contype = 'c' AND conrelid <> 0
        UNION ALL SELECT indrelid, indexprs FROM pg_catalog.pg_index WHERE indexprs IS NOT NULL
        UNION ALL SELECT indrelid, indpred FROM pg_catalog.pg_index WHERE indpred IS NOT NULL
        UNION ALL SELECT partrelid, partexprs FROM pg_catalog.pg_partitioned_table
    ) expression (relation, tree)
    WHERE pg_catalog.strpos(tree, 'funcid ') > 0 AND EXISTS (
        SELECT FROM pg_catalog.unnest((pg_catalog.string_to_array(tree, 'funcid '))[2:]) rest
        WHERE pg_catalog.substr(rest, 1, 5) ~ '^(?:[0-9]{5}|1599 |2077 |2078 |3294 )')
    UNION ALL
    SELECT 'w', confrelid, 'delete ' || pg_catalog.quote_ident(relname)
    FROM pg_catalog.pg_constraint JOIN pg_catalog.pg_class r ON r.oid = conrelid
    WHERE contype = 'f' AND (confupdtype IN ('c', 'n', 'd') OR confdeltype IN ('c', 'n', 'd'))
    UNION ALL
    SELECT 'v', inhparent, pg_catalog.quote_ident(relname)
    FROM pg_catalog.pg_inherits JOIN pg_catalog.pg_class r ON r.oid = inhrelid
) code (kind, relation, text) ON code.relation = c.oid
WHERE c.relpersistence <> 't' AND c.relkind IN ('r', 'p', 'v', 'm', 'f')
UNION ALL
SELECT kind, name, text, NULL, NULL, NULL, NULL FROM (
    SELECT 'c', p.proname::text, pg_catalog.concat_ws('(),', aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn,
        aggminvtransfn, aggmfinalfn, '')
    FROM pg_catalog.pg_aggregate JOIN pg_catalog.pg_proc p ON p.oid = aggfnoid WHERE aggfnoid >= 16384
    UNION ALL
    SELECT 'o', oprname::text, oprcode || '()' FROM pg_catalog.pg_operator WHERE oid >= 16384
    UNION ALL
    SELECT 'i', '', castfunc::pg_catalog.regproc || '()' FROM pg_catalog.pg_cast WHERE oid >= 16384 AND castfunc <> 0
    UNION ALL
    SELECT 'i', '', pg_catalog.pg_get_expr(conbin, 0) FROM pg_catalog.pg_constraint
    WHERE oid >= 16384 AND contypid <> 0 AND contype = 'c'
    UNION ALL
    SELECT 'i', '', pg_catalog.pg_get_expr(typdefaultbin, 0) FROM pg_catalog.pg_type
    WHERE oid >= 16384 AND typdefaultbin IS NOT NULL
    UNION ALL
    SELECT CASE WHEN evtevent = 'login' THEN 'l' ELSE 'e' END, '', evtfoid::pg_catalog.regproc || '()'
    FROM pg_catalog.pg_event_trigger WHERE evtenabled <> 'D'
) code (kind, name, text)
