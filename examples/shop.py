"""Writes the tables of a made-up shop, which the manual's guides use.

python examples/shop.py data/shop
"""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd

FIRST_DAY = pd.Timestamp("2024-01-01")
DAYS = 91
CIRCLE = 20  # users who mostly follow each other, and tend to churn together
TITLES = [
    f"{material} {thing}"
    for material in ("glass", "steel", "oak", "clay", "tin")
    for thing in (
        "teapot",
        "bowl",
        "tray",
        "jug",
        "cup",
        "spoon",
        "jar",
        "plate",
        "lamp",
        "box",
        "vase",
        "pan",
    )
]
DATABASE = """
CREATE TABLE users (user TEXT PRIMARY KEY, age INT, country TEXT);
CREATE TABLE products (id INT PRIMARY KEY, title TEXT);
CREATE TABLE purchases (
    id INT PRIMARY KEY, day TIMESTAMP, total REAL, buyer TEXT REFERENCES users, item INT REFERENCES products
);
"""


def make_users(count: int, random: np.random.Generator) -> pd.DataFrame:
    circles = np.arange(count) % (count // CIRCLE)
    unhappiness = np.where(circles % 3 == 0, 1.5, -1.5)
    age = random.integers(18, 80, count)
    return pd.DataFrame(
        {
            "user": [f"user-{number}" for number in range(count)],
            "age": age,
            "country": random.choice(["DE", "FR", "PT"], count),
            "visits": random.poisson(6 - unhappiness / 2),
            "churned": unhappiness + (45 - age) / 40 + random.normal(size=count) > 0,
        }
    )


def make_follows(users: pd.DataFrame, random: np.random.Generator) -> pd.DataFrame:
    count = len(users)
    followers = np.repeat(np.arange(count), 5)
    same_circle = (followers + count // CIRCLE * random.integers(1, CIRCLE, len(followers))) % count
    anyone = (followers + random.integers(1, count, len(followers))) % count
    followed = np.where(random.random(len(followers)) < 0.9, same_circle, anyone)
    return pd.DataFrame({"src": users.user.values[followers], "dst": users.user.values[followed]})


def make_orders(users: pd.DataFrame, random: np.random.Generator) -> pd.DataFrame:
    """Three orders for each user. Users who churn spend less."""
    buyers = users.loc[users.index.repeat(3)]
    return pd.DataFrame(
        {
            "id": range(len(buyers)),
            "total": random.gamma(4, np.where(buyers.churned, 5, 8)).round(2),
            "buyer": buyers.user.values,
            "item": random.integers(0, len(TITLES), len(buyers)),
            "coupon": random.choice(["", "SALE", "WELCOME"], len(buyers)),
        }
    )


def make_purchases(users: pd.DataFrame, random: np.random.Generator) -> pd.DataFrame:
    """Each user buys a few favourite products at a steady rate, until a random last day."""
    rate = random.gamma(2, 0.08, (len(users), 1))
    is_active = np.arange(DAYS + 1) < random.uniform(0, 3 * DAYS, (len(users), 1))
    days, buyers = np.nonzero((random.random(is_active.shape) < rate * is_active).T)
    return pd.DataFrame(
        {
            "id": range(len(days)),
            "day": FIRST_DAY + pd.to_timedelta(days, "D"),
            "total": random.gamma(4, 6, len(days)).round(2),
            "buyer": users.user.values[buyers],
            "item": (buyers * 7 + random.geometric(0.3, len(days))) % len(TITLES),
        }
    )


def make_lapses(users: pd.DataFrame, purchases: pd.DataFrame) -> pd.DataFrame:
    """For every second Monday: whether each user bought nothing in the next two weeks."""
    tables = []
    for time in pd.date_range("2024-01-15", periods=5, freq="14D"):
        later = purchases[purchases.day.between(time, time + pd.Timedelta(days=14), inclusive="right")]
        tables.append(pd.DataFrame({"id": users.user, "time": time, "label": ~users.user.isin(later.buyer)}))
    return pd.concat(tables)


def write(folder: Path, user_count: int = 2000) -> None:
    """Writes CSV files and `events.sqlite`. The last ten users are kept apart, as new nodes."""
    random = np.random.default_rng(0)
    everyone = make_users(user_count, random)
    users, new_users = everyone[:-10], everyone[-10:]
    follows = make_follows(everyone, random)
    is_new_follow = follows.src.isin(new_users.user) | follows.dst.isin(new_users.user)
    orders = make_orders(everyone, random)
    is_new_order = orders.buyer.isin(new_users.user)
    stored_orders, todays_orders = orders[~is_new_order][:-6], orders[~is_new_order][-6:]
    products = pd.DataFrame({"id": range(len(TITLES)), "title": TITLES})
    purchases = make_purchases(users, random)
    is_last_day = purchases.day == purchases.day.max()
    ratings = purchases[["buyer", "item"]].drop_duplicates().set_axis(["user", "product"], axis=1)
    tables = {
        "users": users,
        "follows": follows[~is_new_follow],
        "new_users": new_users,
        "new_follows": follows[is_new_follow],
        "changed_users": users[5:9][["user"]].assign(visits=0),
        "left": users[-2:][["user"]],
        "products": products,
        "recalls": products[["id"]].assign(label=products.title.str.match("glass|clay")),
        "ratings": ratings.assign(stars=random.integers(1, 6, len(ratings))),
        "orders": stored_orders,
        "new_orders": orders[is_new_order],
        "todays_orders": todays_orders,
        "shoppers": users[-2:][["user"]],
        "purchases": purchases[~is_last_day],
        "new_purchases": purchases[is_last_day],
        "lapsed": make_lapses(users, purchases),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    (folder / "events.sqlite").unlink(missing_ok=True)
    with closing(sqlite3.connect(folder / "events.sqlite")) as database:
        database.executescript(DATABASE)
        users[["user", "age", "country"]].to_sql("users", database, index=False, if_exists="append")
        for name in ("products", "purchases"):
            tables[name].to_sql(name, database, index=False, if_exists="append")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
