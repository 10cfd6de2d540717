"""A simulated bank, and a question about a threshold: will an account fall under 500 in the next 30 days?"""

import numpy as np
import pandas as pd

SCHEMA = """
nodes:
  account: {table: accounts.parquet, id: id}
  payment: {table: payments.parquet, id: id, time: time, links: {account: account}}
"""
ACCOUNTS, DAYS, THRESHOLD = 2000, 360, 500


def write(folder):
    """Write the tables, `graph.yaml` and `labels.parquet`. Wages come monthly, and spending at random."""
    random = np.random.default_rng(0)
    wages, paydays = random.lognormal(7.3, 0.6, ACCOUNTS), random.integers(30, size=ACCOUNTS)
    balances = random.lognormal(7.5, 1.3, ACCOUNTS)
    days = []
    for day in range(DAYS):
        spent = (
            (random.random(ACCOUNTS) < 0.15)
            * random.exponential(wages / 4.5)
            * np.where(balances < 0, 0.5, 1)
        )
        windfalls = (random.random(ACCOUNTS) < 0.003) * random.normal(0, 3000, ACCOUNTS)
        amounts = (wages * (day % 30 == paydays) - spent + windfalls).round(2)
        balances = balances + amounts
        days.append(
            pd.DataFrame({"account": range(ACCOUNTS), "day": day, "amount": amounts, "balance": balances})
        )
    rows = pd.concat(days).assign(time=lambda rows: pd.Timestamp(2025, 1, 1) + pd.to_timedelta(rows.day, "D"))
    labels = []
    for day in range(60, DAYS - 30, 30):
        lowest = rows[rows.day.between(day + 1, day + 30)].groupby("account").balance.min()
        today = rows[rows.day == day].set_index("account").assign(label=lowest < THRESHOLD)
        labels.append(
            today[today.balance >= THRESHOLD].rename_axis("id").reset_index()[["id", "time", "label"]]
        )
    payments = rows[rows.amount != 0].drop(columns="day")
    folder.mkdir(parents=True, exist_ok=True)
    payments.assign(id=range(len(payments))).to_parquet(folder / "payments.parquet", index=False)
    accounts = pd.DataFrame({"id": range(ACCOUNTS), "age": random.integers(18, 90, ACCOUNTS)})
    accounts.to_parquet(folder / "accounts.parquet")
    pd.concat(labels).to_parquet(folder / "labels.parquet", index=False)
    (folder / "graph.yaml").write_text(SCHEMA)
