"""Sums up a table that lies beside the script, and writes Parquet, CSV and a chart."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

HERE = Path(__file__).parent


def main(args):
    sales = pd.read_csv(HERE / "data" / "sales.csv", parse_dates=["day"])
    sales["shop"] = sales["shop"].astype("category")
    totals = sales.groupby("shop", observed=True)["amount"].agg(["sum", "mean"])

    args.out.mkdir(exist_ok=True)
    sales.to_parquet(args.out / "sales.parquet")
    totals.to_csv(args.out / "totals.csv.gz", compression={"method": "gzip", "mtime": 0})
    totals.plot.bar(title=args.title)
    plt.savefig(args.out / "totals.png")
    return pd.read_parquet(args.out / "sales.parquet").nlargest(2, "amount")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=HERE / "report")
    parser.add_argument("--title", default="Sales")
    args = parser.parse_args()
    largest = main(args)
    print(f"result: {largest.to_dict('list')} {largest.dtypes.astype(str).tolist()}")
