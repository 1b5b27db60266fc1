"""Each launcher behind the same few methods, used as its own documentation advises.

`fresh` runs one call in a new process, and `many_fresh` does that for each item, two at a time.
`chunked` may reuse processes, and `shared` is a launcher's quickest single call. `shown` runs one
call and prints its output. `searched` runs a trial for each item, each in a new process, and gives
the best item and what each trial returned. A launcher lacks the methods for what it does not offer.
"""

import os
import sys
import time

CPUS = 2


class Farside:
    def __init__(self):
        import farside

        self.task, self.sweep = farside.task, farside.sweep

    def fresh(self, function, x):
        return self.task(function).submit(x).result()

    shared = fresh

    def many_fresh(self, function, items):
        return list(self.task(function).map(items))

    def chunked(self, function, items):
        return list(self.task(function).map(items, chunksize=100))

    def shown(self, function, x):
        return self.task(function).run(x)

    def shown_with_secrets(self, function, x):
        secrets = {"HF_TOKEN": "hf_" + "a1B2" * 8, "DB_PASSWORD": "line of defence"}
        return self.task(function, env=secrets).run(x)

    def searched(self, function, items):
        sweep = self.sweep(function, {"x": items}, minimize="loss", parallel=CPUS)
        sweep.wait()
        return sweep.best.params["x"], [trial.job.result() for trial in sweep.trials]


class Ray:
    def __init__(self):
        import ray

        self.ray = ray
        ray.init(num_cpus=CPUS, include_dashboard=False, _node_ip_address="127.0.0.1")
        self.remotes = {}

    def remote(self, function, max_calls=0):
        if (function, max_calls) not in self.remotes:
            self.remotes[function, max_calls] = self.ray.remote(max_calls=max_calls)(function)
        return self.remotes[function, max_calls].remote

    def fresh(self, function, x):
        return self.ray.get(self.remote(function, max_calls=1)(x))

    def shared(self, function, x):
        return self.ray.get(self.remote(function)(x))

    def chunked(self, function, items):
        return self.ray.get([self.remote(function)(x) for x in items])

    shown = shared

    def searched(self, function, items):
        from ray import tune

        results = tune.Tuner(
            lambda config: function(**config),
            param_space={"x": tune.grid_search(items)},
            tune_config=tune.TuneConfig(
                metric="loss", mode="min", max_concurrent_trials=CPUS, reuse_actors=False
            ),
            run_config=tune.RunConfig(storage_path=f"{os.environ['TMPDIR']}/tune", verbose=0),
        ).fit()
        return results.get_best_result().config["x"], [result.metrics for result in results]


class Dask:
    def __init__(self):
        from distributed import Client

        self.client = Client(
            n_workers=CPUS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        )

    def shared(self, function, x):
        if hasattr(x, "nbytes"):
            x = self.client.scatter(x, hash=False)
        return self.client.submit(function, x, pure=False).result()

    def chunked(self, function, items):
        return self.client.gather(self.client.map(function, items, pure=False, batch_size=100))


class Submitit:
    def __init__(self):
        import submitit

        self.executor = submitit.LocalExecutor(os.path.join(os.environ["TMPDIR"], "submitit"))
        self.executor.update_parameters(timeout_min=10)

    def fresh(self, function, x):
        return self.executor.submit(function, x).result()

    shared = fresh


class TorchX:
    """It runs commands only, so the call is a `python -c` and the value is checked there."""

    def __init__(self):
        from torchx import specs
        from torchx.runner import get_runner

        self.specs, self.runner = specs, get_runner()

    def start(self, function, x):
        program = f"from benchmarks import work; assert work.{function.__name__}({x}) == {x + 1}"
        role = self.specs.Role("job", os.getcwd(), entrypoint=sys.executable, args=["-c", program])
        return self.runner.run(self.specs.AppDef("job", [role]), scheduler="local_cwd")

    def done(self, handle):
        status = self.runner.status(handle)
        assert status.state != self.specs.AppState.FAILED, status
        return status.is_terminal()

    def fresh(self, function, x):
        return self.many_fresh(function, [x])[0]

    def many_fresh(self, function, items):
        running = []
        for x in [*items, None]:
            while len(running) >= (1 if x is None else CPUS):
                time.sleep(0.002)
                running = [handle for handle in running if not self.done(handle)]
            if x is not None:
                running.append(self.start(function, x))
        return [x + 1 for x in items]


class Forkserver:
    """The floor: a bare fork, with no limits, record, output capture or clean shutdown."""

    def __init__(self):
        import multiprocessing

        self.context = multiprocessing.get_context("forkserver")
        self.pools = {}

    def pool(self, function, tasks):
        if tasks not in self.pools:
            heavy = ["sklearn.linear_model"] if function.__name__ == "with_sklearn" else []
            self.context.set_forkserver_preload(["benchmarks.work", "multiprocessing.pool", *heavy])
            self.pools[tasks] = self.context.Pool(CPUS, maxtasksperchild=tasks)
        return self.pools[tasks]

    def fresh(self, function, x):
        return self.pool(function, 1).apply(function, (x,))

    def shared(self, function, x):
        return self.pool(function, None).apply(function, (x,))

    def many_fresh(self, function, items):
        return self.pool(function, 1).map(function, items, chunksize=1)

    def chunked(self, function, items):
        return self.pool(function, None).map(function, items, chunksize=100)


LAUNCHERS = {
    "farside": Farside,
    "Ray": Ray,
    "Dask": Dask,
    "submitit": Submitit,
    "TorchX": TorchX,
    "forkserver": Forkserver,
}
