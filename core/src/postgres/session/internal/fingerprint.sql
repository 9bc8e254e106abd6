WITH temp AS (SELECT oid FROM pg_catalog.pg_class WHERE relpersistence = 't'),
temp_schema AS (SELECT oid FROM pg_catalog.pg_namespace WHERE pg_catalog.starts_with(nspname, 'pg_temp_')),
named_type AS (SELECT oid, xmin FROM pg_catalog.pg_type
    WHERE oid >= 16384 AND typtype IN ('d', 'e') AND typnamespace NOT IN (TABLE temp_schema)),
versions (is_column, xid, row_count) AS (
    SELECT false, xmin::pg_catalog.text::pg_catalog.int8, pg_catalog.count(*) FROM (
        SELECT xmin FROM pg_catalog.pg_proc WHERE oid >= 16384 AND pronamespace NOT IN (TABLE temp_schema)
        UNION ALL SELECT xmin FROM pg_catalog.pg_trigger WHERE (NOT tgisinternal OR tgfoid >= 16384) AND tgrelid NOT IN (TABLE temp)
        UNION ALL SELECT xmin FROM pg_catalog.pg_policy WHERE polrelid NOT IN (TABLE temp)
        UNION ALL SELECT xmin FROM pg_catalog.pg_rewrite WHERE oid >= 16384 AND ev_class NOT IN (TABLE temp)
        UNION ALL SELECT xmin FROM pg_catalog.pg_attrdef WHERE adrelid NOT IN (TABLE temp)
        UNION ALL SELECT xmin FROM pg_catalog.pg_constraint WHERE contype IN ('c', 'f') AND connamespace NOT IN (TABLE temp_schema)
        UNION ALL SELECT xmin FROM named_type
        UNION ALL SELECT xmin FROM pg_catalog.pg_enum WHERE enumtypid IN (SELECT oid FROM named_type)
        UNION ALL SELECT xmin FROM pg_catalog.pg_ts_config_map
        UNION ALL SELECT xmin FROM pg_catalog.pg_ts_dict
        UNION ALL SELECT xmin FROM pg_catalog.pg_operator WHERE oid >= 16384
        UNION ALL SELECT xmin FROM pg_catalog.pg_cast WHERE oid >= 16384
        UNION ALL SELECT xmin FROM pg_catalog.pg_event_trigger
        UNION ALL SELECT xmin FROM pg_catalog.pg_auth_members
    ) code WHERE @IS_COMPLETE@ GROUP BY code.xmin
    UNION ALL
    SELECT true, xmin::pg_catalog.text::pg_catalog.int8, pg_catalog.count(*) FROM pg_catalog.pg_attribute
    WHERE attrelid = ANY ('{@WATCHED@}'::pg_catalog.oid[]) AND attnum > 0 GROUP BY pg_attribute.xmin
)
SELECT CASE WHEN @IS_COMPLETE@ THEN 'F' ELSE 'C' END,
    pg_catalog.sum(pg_catalog.hashint8(xid) * row_count) FILTER (WHERE NOT is_column) + (
        SELECT pg_catalog.sum(pg_catalog.hashtext(pg_catalog.concat(oid, rolsuper, rolbypassrls, rolinherit)))
        FROM pg_catalog.pg_roles WHERE rolsuper OR rolbypassrls OR NOT rolinherit),
    (SELECT pg_catalog.sum(hash) FROM (
        SELECT pg_catalog.hashnameextended(relname, (oid::pg_catalog.int8 << 20) # relnamespace::pg_catalog.int8) >> 32
        FROM pg_catalog.pg_class
        WHERE oid >= 16384 AND relpersistence <> 't' AND relkind IN ('r', 'p', 'v', 'm', 'f', 'c', 'S')
        UNION ALL SELECT pg_catalog.hashoid(inhrelid) # pg_catalog.hashoid(inhparent) / 2
        FROM pg_catalog.pg_inherits WHERE inhrelid NOT IN (TABLE temp)
    ) relation (hash) WHERE @IS_COMPLETE@),
    pg_catalog.sum(pg_catalog.hashint8(xid) * row_count) FILTER (WHERE is_column),
    pg_catalog.max(xid) FILTER (
        WHERE xid < (SELECT pg_catalog.txid_snapshot_xmax(pg_catalog.txid_current_snapshot()) % 4294967296)),
    @LOGIN@,
    (1e6 * pg_catalog.date_part('epoch', GREATEST(pg_catalog.pg_conf_load_time(),
        (SELECT rolvaliduntil FROM pg_catalog.pg_roles WHERE oid = @ROLE@ AND rolvaliduntil < pg_catalog.now()))))::pg_catalog.int8,
    (SELECT rolcanlogin AND datallowconn AND pg_catalog.has_database_privilege(r.oid, d.oid, 'CONNECT')
        FROM pg_catalog.pg_roles r, pg_catalog.pg_database d
        WHERE r.oid = @ROLE@ AND datname = pg_catalog.current_database())
FROM versions
