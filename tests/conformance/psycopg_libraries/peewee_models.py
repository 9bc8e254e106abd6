"""Models, savepoints, errors, JSON, arrays, a named cursor and introspection."""

import os

import peewee
from playhouse import postgres_ext

database = postgres_ext.PostgresqlExtDatabase(os.environ["PGDATABASE"], prefer_psycopg3=True)


class Item(database.Model):
    name = peewee.TextField(unique=True)
    data = postgres_ext.BinaryJSONField(null=True)
    sizes = postgres_ext.ArrayField(peewee.IntegerField, null=True)
    image = peewee.BlobField(null=True)


database.create_tables([Item])
with database.atomic():
    Item.create(name="pen", data={"colour": "red"}, sizes=[1, 2], image=b"\x00\xff")
    try:
        with database.atomic():
            Item.create(name="pen")
    except peewee.IntegrityError as error:
        print(error)
    Item.insert_many([{"name": "ink"}, {"name": "pad"}]).execute()
item = Item.get(Item.data.contains({"colour": "red"}))
print(item.data, item.sizes, bytes(item.image), database.server_version > 0)
with database.atomic():
    print([item.name for item in postgres_ext.ServerSide(Item.select().order_by(Item.id))])
print([column.name for column in database.get_columns("item")], database.is_connection_usable())
database.close()
