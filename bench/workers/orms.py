"""The page, or its first queries, through SQLAlchemy's and Django's ORMs, as one request."""

from contextlib import nullcontext
from decimal import Decimal


def _fetch_page(statements, fetch_item, fetch_purchases):
    fetchers = [fetch_item, fetch_purchases] * 5
    return [fetch(key) for fetch, (_, [key], _) in zip(fetchers, statements, strict=False)]


def sqlalchemy(spec):
    from sqlalchemy import ForeignKey, create_engine, select
    from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

    class Base(DeclarativeBase):
        id: Mapped[int] = mapped_column(primary_key=True)

    class Item(Base):
        __tablename__ = "item"
        name: Mapped[str]
        price: Mapped[Decimal]

    class Customer(Base):
        __tablename__ = "customer"
        name: Mapped[str]

    class Purchase(Base):
        __tablename__ = "purchase"
        customer_id: Mapped[int] = mapped_column(ForeignKey("customer.id"))
        item_id: Mapped[int] = mapped_column(ForeignKey("item.id"))
        quantity: Mapped[int]

    engine = create_engine(spec["dsn"].replace("postgresql", spec["engine"], 1))

    def request(statements):
        with Session(engine) as session:

            def fetch_item(key):
                found = session.get(Item, key)
                return [(found.id, found.name, found.price)]

            def fetch_purchases(key):
                columns = select(Purchase.id, Customer.name, Item.name, Purchase.quantity)
                joined = columns.select_from(Purchase).join(Customer).join(Item)
                query = joined.where(Purchase.customer_id == key).order_by(Purchase.id)
                return session.execute(query).all()

            return _fetch_page(statements, fetch_item, fetch_purchases)

    return request


def django(spec):
    import django
    from django.conf import settings
    from django.core.signals import request_finished, request_started
    from django.db import models, transaction

    options = spec["options"]
    database = {key.upper(): options[key] for key in ("host", "port", "user", "password")}
    database |= {"NAME": options["dbname"]} | spec["settings"]
    database["OPTIONS"] = {"sslmode": options["sslmode"]} | database.get("OPTIONS", {})
    settings.configure(DATABASES={"default": database}, TIME_ZONE="UTC")
    django.setup()

    def define_model(table, **fields):
        meta = type("Meta", (), {"app_label": "shop", "db_table": table})
        fields |= {"id": models.IntegerField(primary_key=True), "Meta": meta}
        return type(table, (models.Model,), fields | {"__module__": __name__})

    price = models.DecimalField(max_digits=10, decimal_places=2)
    item_model = define_model("item", name=models.TextField(), price=price)
    purchase_model = define_model(
        "purchase",
        customer=models.ForeignKey(
            define_model("customer", name=models.TextField()), models.CASCADE
        ),
        item=models.ForeignKey(item_model, models.CASCADE),
        quantity=models.IntegerField(),
    )

    def fetch_item(key):
        found = item_model.objects.get(id=key)
        return [(found.id, found.name, found.price)]

    def fetch_purchases(key):
        query = purchase_model.objects.filter(customer_id=key).order_by("id")
        return list(query.values_list("id", "customer__name", "item__name", "quantity"))

    open_block = transaction.atomic if spec["style"] == "transaction" else nullcontext

    def request(statements):
        request_started.send(None)
        try:
            with open_block():
                return _fetch_page(statements, fetch_item, fetch_purchases)
        finally:
            request_finished.send(None)

    return request
