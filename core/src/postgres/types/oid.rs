//! The built-in types, whose OIDs are the same on every server.

/// A parameter whose type the server infers, as it does for a quoted literal.
pub const UNTYPED: u32 = 0;
pub const BOOL: u32 = 16;
pub const BYTEA: u32 = 17;
pub const CHAR: u32 = 18;
pub const NAME: u32 = 19;
pub const INT8: u32 = 20;
pub const INT2: u32 = 21;
pub const INT4: u32 = 23;
pub const TEXT: u32 = 25;
pub const OID: u32 = 26;
pub const JSON: u32 = 114;
pub const BOX: u32 = 603;
pub const CIDR: u32 = 650;
pub const FLOAT4: u32 = 700;
pub const FLOAT8: u32 = 701;
pub const INET: u32 = 869;
pub const BPCHAR: u32 = 1042;
pub const VARCHAR: u32 = 1043;
pub const DATE: u32 = 1082;
pub const TIME: u32 = 1083;
pub const TIMESTAMP: u32 = 1114;
pub const TIMESTAMPTZ: u32 = 1184;
pub const INTERVAL: u32 = 1186;
pub const TIMETZ: u32 = 1266;
pub const BIT: u32 = 1560;
pub const VARBIT: u32 = 1562;
pub const NUMERIC: u32 = 1700;
pub const RECORD: u32 = 2249;
pub const UUID: u32 = 2950;
pub const JSONB: u32 = 3802;

/// A type that is decoded without reference to an element, base or bound type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scalar {
    Text,
    Bool,
    Int,
    Float,
    Numeric,
    Bytea,
    Uuid,
    Date,
    Time,
    TimeTz,
    Timestamp,
    TimestampTz,
    Interval,
    Json,
    Inet,
    Cidr,
    Hstore,
    Record,
}

/// Selects the parser for a type's text format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TypeKind {
    Scalar(Scalar),
    Array { element: u32, delimiter: u8 },
    Domain(u32),
    Range(u32),
    Multirange(u32),
}

pub struct Builtin {
    pub oid: u32,
    pub name: &'static str,
    /// Zero if the type has no array.
    pub array: u32,
    pub kind: TypeKind,
}

const fn builtin(oid: u32, name: &'static str, array: u32, kind: TypeKind) -> Builtin {
    Builtin {
        oid,
        name,
        array,
        kind,
    }
}

const fn scalar(oid: u32, name: &'static str, array: u32, scalar: Scalar) -> Builtin {
    builtin(oid, name, array, TypeKind::Scalar(scalar))
}

/// Sorted by OID. Any other type is looked up in the server's catalog.
pub const BUILTINS: &[Builtin] = &[
    scalar(BOOL, "bool", 1000, Scalar::Bool),
    scalar(BYTEA, "bytea", 1001, Scalar::Bytea),
    scalar(CHAR, "char", 1002, Scalar::Text),
    scalar(NAME, "name", 1003, Scalar::Text),
    scalar(INT8, "int8", 1016, Scalar::Int),
    scalar(INT2, "int2", 1005, Scalar::Int),
    scalar(22, "int2vector", 1006, Scalar::Text),
    scalar(INT4, "int4", 1007, Scalar::Int),
    scalar(24, "regproc", 1008, Scalar::Text),
    scalar(TEXT, "text", 1009, Scalar::Text),
    scalar(26, "oid", 1028, Scalar::Int),
    scalar(27, "tid", 1010, Scalar::Text),
    scalar(28, "xid", 1011, Scalar::Text),
    scalar(29, "cid", 1012, Scalar::Text),
    scalar(30, "oidvector", 1013, Scalar::Text),
    scalar(JSON, "json", 199, Scalar::Json),
    scalar(142, "xml", 143, Scalar::Text),
    scalar(194, "pg_node_tree", 0, Scalar::Text),
    scalar(600, "point", 1017, Scalar::Text),
    scalar(601, "lseg", 1018, Scalar::Text),
    scalar(602, "path", 1019, Scalar::Text),
    scalar(BOX, "box", 1020, Scalar::Text),
    scalar(604, "polygon", 1027, Scalar::Text),
    scalar(628, "line", 629, Scalar::Text),
    scalar(CIDR, "cidr", 651, Scalar::Cidr),
    scalar(700, "float4", 1021, Scalar::Float),
    scalar(FLOAT8, "float8", 1022, Scalar::Float),
    scalar(705, "unknown", 0, Scalar::Text),
    scalar(718, "circle", 719, Scalar::Text),
    scalar(774, "macaddr8", 775, Scalar::Text),
    scalar(790, "money", 791, Scalar::Text),
    scalar(829, "macaddr", 1040, Scalar::Text),
    scalar(INET, "inet", 1041, Scalar::Inet),
    scalar(1033, "aclitem", 1034, Scalar::Text),
    scalar(BPCHAR, "bpchar", 1014, Scalar::Text),
    scalar(VARCHAR, "varchar", 1015, Scalar::Text),
    scalar(DATE, "date", 1182, Scalar::Date),
    scalar(TIME, "time", 1183, Scalar::Time),
    scalar(TIMESTAMP, "timestamp", 1115, Scalar::Timestamp),
    scalar(TIMESTAMPTZ, "timestamptz", 1185, Scalar::TimestampTz),
    scalar(INTERVAL, "interval", 1187, Scalar::Interval),
    scalar(TIMETZ, "timetz", 1270, Scalar::TimeTz),
    scalar(BIT, "bit", 1561, Scalar::Text),
    scalar(VARBIT, "varbit", 1563, Scalar::Text),
    scalar(NUMERIC, "numeric", 1231, Scalar::Numeric),
    scalar(1790, "refcursor", 2201, Scalar::Text),
    scalar(2202, "regprocedure", 2207, Scalar::Text),
    scalar(2203, "regoper", 2208, Scalar::Text),
    scalar(2204, "regoperator", 2209, Scalar::Text),
    scalar(2205, "regclass", 2210, Scalar::Text),
    scalar(2206, "regtype", 2211, Scalar::Text),
    scalar(RECORD, "record", 2287, Scalar::Record),
    scalar(2278, "void", 0, Scalar::Text),
    scalar(UUID, "uuid", 2951, Scalar::Uuid),
    scalar(2970, "txid_snapshot", 2949, Scalar::Text),
    scalar(3220, "pg_lsn", 3221, Scalar::Text),
    scalar(3614, "tsvector", 3643, Scalar::Text),
    scalar(3615, "tsquery", 3645, Scalar::Text),
    scalar(3642, "gtsvector", 3644, Scalar::Text),
    scalar(3734, "regconfig", 3735, Scalar::Text),
    scalar(3769, "regdictionary", 3770, Scalar::Text),
    scalar(JSONB, "jsonb", 3807, Scalar::Json),
    builtin(3904, "int4range", 3905, TypeKind::Range(INT4)),
    builtin(3906, "numrange", 3907, TypeKind::Range(NUMERIC)),
    builtin(3908, "tsrange", 3909, TypeKind::Range(TIMESTAMP)),
    builtin(3910, "tstzrange", 3911, TypeKind::Range(TIMESTAMPTZ)),
    builtin(3912, "daterange", 3913, TypeKind::Range(DATE)),
    builtin(3926, "int8range", 3927, TypeKind::Range(INT8)),
    scalar(4072, "jsonpath", 4073, Scalar::Text),
    scalar(4089, "regnamespace", 4090, Scalar::Text),
    scalar(4096, "regrole", 4097, Scalar::Text),
    scalar(4191, "regcollation", 4192, Scalar::Text),
    builtin(4451, "int4multirange", 6150, TypeKind::Multirange(INT4)),
    builtin(4532, "nummultirange", 6151, TypeKind::Multirange(NUMERIC)),
    builtin(4533, "tsmultirange", 6152, TypeKind::Multirange(TIMESTAMP)),
    builtin(
        4534,
        "tstzmultirange",
        6153,
        TypeKind::Multirange(TIMESTAMPTZ),
    ),
    builtin(4535, "datemultirange", 6155, TypeKind::Multirange(DATE)),
    builtin(4536, "int8multirange", 6157, TypeKind::Multirange(INT8)),
    scalar(5038, "pg_snapshot", 5039, Scalar::Text),
    scalar(5069, "xid8", 271, Scalar::Text),
];

pub fn find_builtin(oid: u32) -> Option<&'static Builtin> {
    let index = BUILTINS.binary_search_by_key(&oid, |builtin| builtin.oid);
    index.ok().map(|index| &BUILTINS[index])
}

/// Whether the type's binary format is its text.
pub fn is_string_type(oid: u32) -> bool {
    matches!(oid, TEXT | VARCHAR | BPCHAR | NAME | CHAR)
}

/// The element type of the built-in array type `array`.
pub fn find_element_type(array: u32) -> Option<&'static Builtin> {
    BUILTINS
        .iter()
        .find(|builtin| builtin.array == array && array != UNTYPED)
}

pub fn find_range_type(bound_oid: u32) -> Option<&'static Builtin> {
    BUILTINS
        .iter()
        .find(|builtin| matches!(builtin.kind, TypeKind::Range(subtype) if subtype == bound_oid))
}

pub fn find_multirange_type(bound_oid: u32) -> Option<&'static Builtin> {
    BUILTINS.iter().find(
        |builtin| matches!(builtin.kind, TypeKind::Multirange(subtype) if subtype == bound_oid),
    )
}

/// The type's name as written in a cast.
pub fn get_sql_name(oid: u32) -> Option<String> {
    match find_builtin(oid) {
        // Unquoted, `char` is another type, and `bit` truncates its value to one digit.
        Some(builtin) if matches!(builtin.name, "char" | "bit") => {
            Some(format!("\"{}\"", builtin.name))
        }
        Some(builtin) => Some(builtin.name.to_owned()),
        None => get_sql_name(find_element_type(oid)?.oid).map(|name| name + "[]"),
    }
}
