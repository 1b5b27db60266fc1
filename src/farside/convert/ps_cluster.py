"""Converts the config of a parameter-server cluster: `kubernetes`, `tensorflow` and `data`."""

from __future__ import annotations

from farside.convert.document import Field
from farside.convert.job_file import Draft
from farside.model.attachments import input_variable, parse_inputs
from farside.model.option_parsers import parse_count

_MODEL_FILE_KEY = "user_model_file"


def recognizes(document: Field) -> bool:
    """Whether a document is such a config. Others may have a `kubernetes` section too."""
    has_cluster_section = "kubernetes" in document and "num_gpus" in document["kubernetes"]
    return has_cluster_section or "tensorflow" in document


def convert(document: Field) -> Draft:
    """Convert a config into a job on Kubernetes that has parameter servers."""
    draft = Draft("a cluster config")
    cluster = document["kubernetes"]
    _take_command(draft, document["tensorflow"])

    namespace = cluster["namespace"].text()
    target = f"k8s:///{namespace}".removesuffix(":///")  # Without a namespace, plain `k8s`.
    draft.set("on", target, cluster)
    draft.take("name", cluster["name"])
    draft.take("image", cluster["tf_image"])
    _take_gpus(draft, cluster["num_gpus"])
    draft.set("parameter_servers", "auto", cluster)
    _take_data(draft, document["data"]["data_dir"])

    for key in ("ps_port", "init_worker_port"):
        draft.note_on(cluster[key], "left out; farside chooses the ports, and TF_CONFIG has them.")
    draft.note_on(cluster["tensorboard_port"], "left out; use `farside board --port PORT JOB`.")
    return draft


def _take_command(draft: Draft, tensorflow: Field) -> None:
    """Make the model's file the program, and the other settings of `tensorflow` its flags."""
    model_file = tensorflow[_MODEL_FILE_KEY]
    if not model_file:
        raise model_file.error("is missing; name the Python file that has the model")
    program = model_file.text()
    draft.command = ["python", program]

    for key, setting in tensorflow.entries().items():
        if key == _MODEL_FILE_KEY:
            continue
        if setting.value is not None and setting.is_scalar:
            draft.command.append(f"--{key}={setting.text()}")
        else:
            # `note_on` would pass over one that is empty.
            setting.mark_read()
            draft.note(f"{setting.path}: left out, since a flag takes one plain value.")

    draft.note(
        f"The training harness: {program} is now the program itself, so it must read its "
        "flags and run the training loop."
    )
    draft.note("CLUSTER_SPEC is not set. TF_CONFIG names the cluster, and each task's part in it.")


def _take_gpus(draft: Draft, gpus: Field) -> None:
    """Convert the number of GPUs in the whole cluster, each of which gets a process."""
    if not gpus:
        return
    count = gpus.parsed(parse_count)
    if count:
        draft.set("total_gpus", count, gpus)
        draft.set("processes", "gpu", gpus)


def _take_data(draft: Draft, data_dir: Field) -> None:
    """Make the folder of data an input, and say where the job finds it."""
    if not data_dir:
        return
    draft.set("inputs", [data_dir.text()], data_dir)
    for name in parse_inputs(draft.options.get("inputs", [])):
        draft.note(f"{data_dir.path}: the job finds it at {name}, or ${input_variable(name)}.")
