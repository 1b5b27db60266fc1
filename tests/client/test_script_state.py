"""A function's job gets what its script set up around it, in its modules and in libraries."""

import textwrap

import pytest
from support import write

MODEL = """
    import dataclasses, os

    LR = 0.001
    WIDTH = int(os.environ.get("WIDTH", "8"))
    PARAMS = {"depth": 1, "act": "relu"}
    PLACE = "here"
    if "FARSIDE_JOB_ID" in os.environ:
        PLACE = "in a job"
    SEED = 0

    @dataclasses.dataclass
    class Config:
        decay: float = 0.0

    config = Config()

    def set_seed(seed):
        global SEED
        SEED = seed

    def loss():
        return "mse"

    def train():
        return LR, WIDTH, PARAMS, config.decay, SEED, loss()

    def place():
        return PLACE
    """


def plain_and_job(user, setup, call="work", status=0):
    """What a plain call prints after some set-up, and what its job does; or stderr on failure."""
    lines = [f"print({call}())", f"print(farside.task({call}).run())"]
    script = "\n".join([textwrap.dedent(setup), "import farside", *lines])
    done = user.script(script, status=status)
    return done.stderr if status else done.stdout.splitlines()


@pytest.mark.parametrize(
    "change",
    [
        "model.LR = 0.1",
        "model.WIDTH *= 2",
        "model.PARAMS['depth'] = 3",
        "model.PARAMS.update(act='gelu')",
        "model.config.decay = 0.5",
        "from model import config; config.decay = 0.5",
        "setattr(model, 'LR', 0.1)",
        "model.set_seed(7)",
        "model.loss = lambda: 'l1'",
        "def tune():\n model.WIDTH = 4\ntune()",
        "for name in ['decay']: setattr(model.config, name, 0.5)",
        "vars(model).update(LR=0.1)",
        "from model import set_seed; set_seed(3)",
    ],
)
def test_a_change_to_a_module_reaches_the_job(user, change):
    write("model.py", MODEL)
    plain, job = plain_and_job(user, f"import model\n{change}", "model.train")
    assert plain == job != "(0.001, 8, {'depth': 1, 'act': 'relu'}, 0.0, 0, 'mse')"


@pytest.mark.parametrize(
    ("setup", "rate"),
    [
        ("import model; model.LR = 0.1\nimport trainer", "0.1"),
        ("import model, trainer\nmodel.LR = 0.1", "0.001"),
        ("import model, trainer\nmodel.LR = 0.1\nimport trainer", "0.001"),
    ],
)
def test_a_change_keeps_its_place_among_the_imports(user, setup, rate):
    write("model.py", MODEL)
    write("trainer.py", "from model import LR\ndef rate(): return LR")
    assert plain_and_job(user, setup, "trainer.rate") == [rate, rate]


def test_what_a_module_computes_is_computed_in_the_job(user):
    write("model.py", MODEL)
    assert plain_and_job(user, "import model", "model.place") == ["here", "in a job"]


UNTOUCHED = {
    "a lazy value": (
        "PLACE = None\ndef get():\n global PLACE\n PLACE = PLACE or WHERE\n return PLACE",
        "m.get()",
    ),
    "a flag": (
        "ready = False\ndef get():\n global ready, table\n"
        " if not ready: ready, table = True, WHERE\n return table",
        "m.get()",
    ),
    "a registry": ("NAMES = []\ndef get():\n NAMES.append(WHERE)\n return NAMES[0]", "m.get()"),
    "a branch not taken": ("PLACE = WHERE\ndef get(): return PLACE", "if not m: m.PLACE = 'other'"),
    "a function not called": (
        "PLACE = WHERE\ndef get(): return PLACE",
        "def f(): m.PLACE = str(1)",
    ),
    "the environment": (
        "from os import environ\ndef get(): return environ['WHERE']",
        "from os import environ; environ['A'] = '1'",
    ),
    "a logger": (
        "import logging\nlog = logging.getLogger('m')\ndef get(): return WHERE",
        "import logging; m.log.handlers = [logging.FileHandler('x')]",
    ),
}


@pytest.mark.parametrize("case", UNTOUCHED)
def test_what_is_not_the_scripts_setting_is_left_to_the_job(user, case, monkeypatch):
    text, setup = UNTOUCHED[case]
    monkeypatch.setenv("WHERE", "here")
    write("m.py", f"import os\nWHERE = os.environ['WHERE']\n{text}")
    run = "print(farside.task(m.get, env={'WHERE': 'job'}).run())"
    assert user.script(f"import farside, m\n{setup}\n{run}").stdout == "job\n"


def test_a_change_that_the_function_makes_itself_need_not_travel(user):
    write("m.py", "lock = None")
    setup = """
        import m, threading

        def work():
            m.lock = threading.Lock()
            return m.lock.locked()
        """
    assert plain_and_job(user, setup) == ["False"] * 2


def test_a_change_in_a_function_that_is_under_way_reaches_the_job(user):
    write("model.py", MODEL)
    script = """
        import farside

        def main():
            from model import config, train
            config.decay = 0.5
            print(farside.task(train).run()[3])

        main()
        """
    assert user.script(script).stdout == "0.5\n"


def test_a_change_through_a_property_or_to_a_class_reaches_the_job(user):
    module = """
        import pandas
        frame = pandas.DataFrame({"a": [1]})

        class Model:
            width = 1
            scale = staticmethod(lambda x: x)

        def work():
            return int(frame.a[0]), Model.width, Model().scale(2)
        """
    write("m.py", module)
    setup = """
        from m import Model, frame, work
        frame.loc[0, "a"] = 5
        setattr(Model, "width", 3)
        Model.scale = staticmethod(lambda x: 2 * x)
        """
    assert plain_and_job(user, setup) == ["(5, 3, 4)"] * 2


def test_a_change_reaches_the_job_of_a_job(user):
    write("model.py", MODEL)
    setup = """
        import farside, model
        model.WIDTH = int("3")
        work = lambda: farside.task(model.train).submit().result()[1]
        """
    assert plain_and_job(user, setup) == ["3", "3"]


def test_a_credential_that_the_script_assigns_is_not_stored(user, home, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "correct-horse")
    write("m.py", "KEY = None\nwork = lambda: len(KEY)\ndef run(): return work()")
    assert plain_and_job(user, "import m, os\nm.KEY = os.environ['MY_API_KEY']", "m.run") == [
        "13",
        "13",
    ]
    assert not [path for path in home.glob("jobs/*/function") if b"horse" in path.read_bytes()]


def test_an_own_module_may_have_a_librarys_name(user):
    write("hydra.py", "def heads(): return 9")
    assert (
        plain_and_job(user, "import hydra, sys\nsys.modules['torch'] = None", "hydra.heads")
        == ["9"] * 2
    )


def test_a_sink_that_a_module_adds_is_not_doubled(user):
    pytest.importorskip("loguru")
    write("m.py", "from loguru import logger\nlogger.add('m.log', format='{message}')")
    script = """
        import farside, m

        def work():
            from m import logger
            logger.info("once")

        farside.task(work).run()
        """
    user.script(script)
    with open("m.log") as log:
        assert log.read() == "once\n"


def test_an_edit_after_the_import_is_not_undone(user):
    write("model.py", MODEL)
    setup = """
        import farside, model, pathlib
        path = pathlib.Path("model.py")
        path.write_text(path.read_text().replace("0.001", "0.25"))
        work = lambda: model.train()[0]
        """
    assert plain_and_job(user, setup) == ["0.001", "0.25"]


def test_a_change_that_cannot_travel_is_refused_by_name_if_the_job_needs_it(user):
    write("model.py", MODEL)
    setup = "import model, threading\nmodel.lock = threading.Lock()\nwork = lambda: 1"
    assert "this script has changed `model.lock`" in plain_and_job(
        user, setup, "model.train", status=1
    )
    assert plain_and_job(user, setup) == ["1", "1"]


def test_loguru_writes_to_the_scripts_sinks(user):
    pytest.importorskip("loguru")
    write("part.py", "from loguru import logger\ndef work(): logger.info('from a module')")
    script = """
        import farside, part
        from loguru import logger

        logger.remove()
        logger.add("run.log", format="{message} {extra}", mode="w", enqueue=True)
        bound = logger.bind(run=1)

        def work():
            bound.info("from the function")
            part.work()

        logger.info("from the script")
        logger.complete()
        farside.task(work).run()
        """
    assert "from the" not in user.script(script).stderr
    with open("run.log") as log:
        lines = log.read().splitlines()
    assert lines == ["from the script {}", "from the function {'run': 1}", "from a module {}"]


SETTINGS = {
    "torch": """
        import torch
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("high")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False
        torch.autograd.set_detect_anomaly(True)

        def work():
            flags = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
            flags += torch.backends.cudnn.allow_tf32, torch.is_anomaly_enabled()
            return torch.ones(1).dtype, torch.get_float32_matmul_precision(), flags
        """,
    "jax": """
        import jax
        jax.config.update("jax_enable_x64", True)
        work = lambda: jax.numpy.ones(1).dtype
        """,
    "matplotlib": """
        import matplotlib.pyplot as plt
        plt.style.use("ggplot")
        plt.rcParams["font.size"] = 20
        work = lambda: (plt.rcParams["font.size"], plt.rcParams["axes.prop_cycle"])
        """,
    "omegaconf": """
        from omegaconf import OmegaConf
        OmegaConf.register_new_resolver("twice", lambda number: 2 * number)
        work = lambda: OmegaConf.create({"size": "${twice:4}"}).size
        """,
}


@pytest.mark.slow
@pytest.mark.parametrize("library", SETTINGS)
def test_a_librarys_settings_hold_in_the_job(user, library):
    pytest.importorskip(library)
    plain, job = plain_and_job(user, SETTINGS[library])
    assert plain == job
