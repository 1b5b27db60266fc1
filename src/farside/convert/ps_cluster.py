"""The config of a parameter-server cluster: `kubernetes`, `tensorflow` and `data`."""

from __future__ import annotations

from farside.convert.document import Part
from farside.convert.job_file import Draft
from farside.model.attachments import input_variable, parse_inputs
from farside.model.spec import parse_count

_MODEL = "user_model_file"


def fits(document: Part) -> bool:
    ours = "kubernetes" in document and "num_gpus" in document["kubernetes"]
    return ours or "tensorflow" in document


def _command(draft: Draft, tensorflow: Part) -> None:
    if not tensorflow[_MODEL]:
        raise tensorflow[_MODEL].wrong("is missing; name the Python file that has the model")
    draft.command = ["python", tensorflow[_MODEL].text()]
    for key, part in tensorflow.entries().items():
        if key != _MODEL and part.value is not None and part.is_plain:
            draft.command.append(f"--{key}={part.text()}")
        elif key != _MODEL:
            part.skip()
            draft.note(f"{part.path}: left out, since a flag takes one plain value.")
    draft.note(
        f"The training harness: {draft.command[1]} is now the program itself, so it must read its "
        "flags and run the training loop."
    )
    draft.note("CLUSTER_SPEC is not set. TF_CONFIG names the cluster, and each task's part in it.")


def convert(document: Part) -> Draft:
    draft, cluster = Draft("a cluster config"), document["kubernetes"]
    _command(draft, document["tensorflow"])
    draft.set("on", f"k8s:///{cluster['namespace'].text()}".removesuffix(":///"), cluster)
    draft.take("name", cluster["name"])
    draft.take("image", cluster["tf_image"])
    if (gpus := cluster["num_gpus"]) and (count := gpus.parsed(parse_count)):
        draft.set("total_gpus", count, gpus)
        draft.set("processes", "gpu", gpus)
    draft.set("parameter_servers", "auto", cluster)
    if data := document["data"]["data_dir"]:
        draft.set("inputs", [data.text()], data)
        for name in parse_inputs(draft.options.get("inputs", [])):
            draft.note(f"{data.path}: the job finds it at {name}, or ${input_variable(name)}.")
    for port in ("ps_port", "init_worker_port"):
        draft.leave(cluster[port], "left out; farside chooses the ports, and TF_CONFIG has them.")
    draft.leave(cluster["tensorboard_port"], "left out; use `farside board --port PORT JOB`.")
    return draft
