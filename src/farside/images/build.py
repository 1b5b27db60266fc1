"""From a job's `image` to one in a registry, with or without the job's environment on top."""

from __future__ import annotations

from farside.model.errors import SpecError, TargetError, missing_extra
from farside.model.progress import Reporter
from farside.model.record import DEFAULT_IMAGE, Record
from farside.model.spec import names_dockerfile
from farside.node.isolation import docker_cli
from farside.node.staging import image_pull
from farside.state.home import Home

try:
    from farside.images.base import Base, find_base
    from farside.images.cloud_registries import repository
    from farside.images.job_image import ENVIRONMENT, Assembly
    from farside.images.push import check_push
    from farside.images.reference import Reference
except ModuleNotFoundError:
    raise SpecError(missing_extra("images", "Building an image")) from None


def destination(registry: str) -> Reference:
    """Raises now what a push would."""
    check_push(to := repository(registry))
    return to


def base_of(
    home: Home, job: Record, to: Reference, platform: str, reporter: Reporter, url: str = "docker"
) -> Base:
    """A Dockerfile is built and pushed, by the engine that `url` names."""
    if names_dockerfile(image := job.spec.image or DEFAULT_IMAGE):
        engine = docker_cli.choose(url, image)
        docker_cli.ask(engine, "version")
        built = image_pull.build(
            engine, home, job.code, job.cwd, reporter, f"--platform={platform}"
        )
        image = str(to._replace(tag=f"base-{built.removeprefix('sha256:')[:12]}"))
        reporter.progress(f"pushing {image}")
        for words in (["tag", built, image], ["push", image]):
            if (reply := docker_cli.ask(engine, *words, timeout=None)).returncode:
                cause = docker_cli.complaint(engine, reply.stdout + reply.stderr)
                raise TargetError(f"{image} could not be pushed: {cause}.")
    return find_base(Reference.parse(image), platform)


def bake(
    home: Home, job: Record, registry: str, platform: str, python: str | None, reporter: Reporter
) -> tuple[str, str | None]:
    """An image with the job's packages but not its code, and the folder of those in it."""
    base = base_of(home, job, to := destination(registry), platform, reporter)
    if not job.code.environment:
        return str(base.reference), None
    assembly = Assembly(home, base, python, reporter)
    return str(assembly.push_environment(job.code.environment, to._replace(tag=None))), ENVIRONMENT
