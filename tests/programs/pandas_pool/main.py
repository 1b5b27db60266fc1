"""Reads a table at its top, sums up its groups in a pool, and writes JSON and HTML."""

from multiprocessing import Pool

import pandas as pd

PRICES = pd.read_csv("prices.csv")


def summarize(item):
    rows = PRICES.query("item == @item")
    return item, float(rows.eval("price * count").sum())


def main():
    with Pool(2) as pool:
        totals = pd.Series(dict(pool.map(summarize, PRICES["item"].unique())), name="total")
    totals.to_json("totals.json")
    table = totals.to_frame()
    table.style.set_uuid("totals").format("{:.2f}").to_html("totals.html")
    return totals.to_dict()


if __name__ == "__main__":
    print(f"result: {main()}")
