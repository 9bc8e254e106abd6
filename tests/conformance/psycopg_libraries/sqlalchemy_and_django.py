"""The frameworks' own backends for psycopg, Django's with its pool."""

import os

import django
import sqlalchemy
from django.conf import settings
from django.db import IntegrityError, connection, transaction

engine = sqlalchemy.create_engine("postgresql+psycopg://")
with engine.begin() as conn:
    conn.exec_driver_sql("create table item (id int primary key, data jsonb, span int4range)")
    item = sqlalchemy.Table("item", sqlalchemy.MetaData(), autoload_with=conn)
    conn.execute(item.insert(), [{"id": 1, "data": {"a": 1}}, {"id": 2, "data": [2]}])
    print(conn.execute(item.select().order_by("id")).all())
engine.dispose()

database = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
settings.configure(DATABASES={"default": database | {"OPTIONS": {"pool": True}}}, DEBUG=True)
django.setup()
for _ in range(2):
    try:
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("select data, %s::timestamptz from item", ["2020-01-02 03:04+00"])
            print(cursor.fetchall(), connection.queries[-1]["sql"])
            cursor.execute("insert into item values (%s)", [1])
    except IntegrityError as error:
        print(error.__cause__.sqlstate)
    connection.close()
connection.close_pool()
