"""Counts words in pools of processes, with a progress bar and a log file."""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from loguru import logger
from tqdm import tqdm

LINES = ["to be or not", "to be", "that is the question"]


def count(line):
    return Counter(line.split())


def main():
    logger.add("count.log", format="{level} {name}:{function} {message}")
    with multiprocessing.Pool(2) as pool:
        forked = sum(tqdm(pool.imap(count, LINES), total=len(LINES)), Counter())
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")) as executor:
        spawned = sum(executor.map(count, LINES), Counter())
    logger.info("Counted {} words", sum(forked.values()))
    return forked.most_common(2), forked == spawned


if __name__ == "__main__":
    print(f"result: {main()}")
