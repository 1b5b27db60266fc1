"""Shows a starting job its own GPUs and no others, or says why it cannot have them.

Queues count NVIDIA's cards by UUID, but DeepSpeed and others can read only numbers. A number is
right only where and when it is worked out, so that is done on the job's node, as the job starts.
Wherever a number might lead to another card, the job gets the UUID.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from farside.model.errors import TargetError
from farside.node.gpus import nvidia
from farside.node.gpus.gpu import Gpu
from farside.node.gpus.handout import Handout, from_zero
from farside.node.gpus.tools import Variables, is_wsl

_PATIENCE = 30.0  # Seconds, after which the job starts unchecked.
# The user's own arguments of `docker run` that may show a container more cards than its own.
_WIDENING_ARGUMENT = r"--privileged|--gpus|nvidia\.com/gpu|/dev/nvidia|/dev:|NVIDIA_VISIBLE_DEVICES"
_MPS_CONTROL = "/tmp/nvidia-mps/control"


def _are_numbers(ids: Sequence[str]) -> bool:
    return all(id.isdecimal() for id in ids)


def hand_out(
    granted: Sequence[Gpu], environment: Variables, container_arguments: Sequence[str] | None = None
) -> Handout:
    """Check a job's GPUs with the driver, and name them for the job.

    `container_arguments` are the user's own, if an engine is to put these cards in a container.
    """
    as_granted = Handout(granted=granted, ids=[gpu.id for gpu in granted])
    if as_granted.vendor != "nvidia":
        return as_granted
    try:
        listing = nvidia.list_cards(environment, _PATIENCE)
    except nvidia.DriverDown as problem:
        return _unreachable(as_granted, str(problem))
    except TargetError:
        return as_granted
    if not listing.cards and not listing.complaint:
        return _without_a_listing(as_granted)

    has_slices = any(card.is_sliced for card in listing.cards)
    may_be_slices = has_slices and _are_numbers(as_granted.ids)
    if listing.cards and (may_be_slices or any(gpu.is_slice for gpu in granted)):
        return as_granted
    cards = _cards_named(as_granted.ids, listing)
    if not cards:
        return _unreachable(as_granted, _what_is_missing(as_granted.ids, listing))
    if container_arguments is None:
        ids = _ids_on_the_host(as_granted.ids, cards, listing, environment)
    else:
        ids = _ids_in_a_container(cards, listing, container_arguments)
    return Handout(granted=granted, ids=ids, cards=cards)


def _unreachable(handout: Handout, cause: str) -> Handout:
    which = "GPU" if len(handout.ids) == 1 else "GPUs"
    place = os.uname().nodename
    return handout._replace(problem=f"its {which} on {place} cannot be reached. {cause}")


def _what_is_missing(ids: Sequence[str], listing: nvidia.Listing) -> str:
    found = listing.complaint or f"it has only {len(listing.cards)}"
    return f"It was given {', '.join(ids)}, but nvidia-smi says: {found}. Check the driver there"


def _without_a_listing(handout: Handout) -> Handout:
    """Go by the device files, as in a pod that has no nvidia-smi."""
    if _are_numbers(handout.ids) or is_wsl():
        return handout
    files = [name for name in os.listdir("/dev") if re.fullmatch(r"nvidia[0-9]+", name)]
    if not files:
        cause = "There is no /dev/nvidia0 or the like; a pod may need the runtime class `nvidia`"
        return _unreachable(handout, cause)
    has_only_its_own = len(files) == len(handout.ids)
    if has_only_its_own and not any(gpu.is_slice for gpu in handout.granted):
        return handout._replace(ids=from_zero(len(files)))
    return handout


def _cards_named(ids: Sequence[str], listing: nvidia.Listing) -> list[nvidia.Card]:
    """The cards that some UUIDs or numbers stand for. Empty if any of them is missing."""
    found = []
    for id in dict.fromkeys(ids):  # A plug-in that shares cards out may name one twice.
        for card in listing.cards:
            is_named = card.number == int(id) if id.isdecimal() else card.uuid.startswith(id)
            if is_named:
                found.append(card)
                break
    if len(found) == len(set(ids)):
        return found
    # A scheduler may count the node's cards, although it hides all but the job's own.
    sees_only_its_own = len(listing.cards) == len(ids) and not listing.complaint
    return listing.cards if _are_numbers(ids) and sees_only_its_own else []


def _ids_on_the_host(
    given: Sequence[str],
    cards: Sequence[nvidia.Card],
    listing: nvidia.Listing,
    environment: Variables,
) -> list[str]:
    numbers = [str(card.number) for card in cards]
    is_the_schedulers_own_list = numbers == list(given) and not listing.complaint
    if is_the_schedulers_own_list or _cuda_counts_alike(listing, environment):
        return numbers
    return [card.uuid for card in cards]


def _cuda_counts_alike(listing: nvidia.Listing, environment: Variables) -> bool:
    """Whether CUDA, in PCI order, is sure to give each card the number that nvidia-smi does."""
    if listing.complaint or any(card.is_sliced for card in listing.cards):
        return False
    # Under MPS, numbers count within the cards that its daemon was started with.
    has_mps = "CUDA_MPS_PIPE_DIRECTORY" in environment or os.path.exists(_MPS_CONTROL)
    if has_mps and len(listing.cards) > 1:
        return False
    in_pci_order = sorted(listing.cards, key=lambda card: card.bus_id)
    return all(card.number == position for position, card in enumerate(in_pci_order))


def _ids_in_a_container(
    cards: Sequence[nvidia.Card], listing: nvidia.Listing, arguments: Sequence[str]
) -> list[str]:
    # WSL2 has one device file for all cards, so it cannot hide any.
    may_see_others = is_wsl() or re.search(_WIDENING_ARGUMENT, " ".join(arguments))
    has_all = len(cards) == len(listing.cards) and not listing.complaint
    if may_see_others and not has_all:
        return [card.uuid for card in cards]
    return from_zero(len(cards))
