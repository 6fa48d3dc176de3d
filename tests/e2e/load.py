"""Keeps a table at work while a test changes the cluster around it."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster import eventually

from recommender import load_ratings


def ratings():
    path = os.environ.get("RATINGS")
    return load_ratings(Path(path) if path else None)


class Load:
    """Within its block, calls `step` over and over in a thread. An error there fails the test."""

    def __init__(self, step, pause=0.02):
        self.step, self.pause, self.steps = step, pause, 0
        self.stop, self.threads = threading.Event(), ThreadPoolExecutor()

    def __enter__(self):
        self.running = self.threads.submit(self.run)
        return self

    def __exit__(self, *_):
        self.stop.set()
        self.threads.shutdown()
        self.running.result()

    def run(self):
        while not self.stop.wait(self.pause):
            self.step()
            self.steps += 1

    def until(self, what, check, seconds=150):
        return eventually(what, lambda: self.running.result() if self.running.done() else check(), seconds)

    def goes_on(self):
        goal = self.steps + 10
        self.until("more steps", lambda: self.steps >= goal)
