"""Lookups during a CUDA graph capture, which must neither synchronise nor build."""

from devres._native import Lease
from devres.core import devices, keys
from devres.core.cache import Shelf, Stage


def find_key(resource: object, shelf: Shelf, args: tuple[object, ...]) -> keys.Key:
    # After an edit that no version shows, two keys bear one stamp; the warm-up used the right one.
    for entry in sorted(shelf.live(), key=lambda entry: entry.last_used, reverse=True):
        if keys.matches(entry.key, resource, args, keys.Check.CAPTURED):
            return entry.key
    raise _refusal(
        shelf,
        "no plan is known for these arguments and tensors. Contents cannot be compared during a "
        "capture, so each must be the very tensor of the warm-up, unedited since, and made outside "
        "inference mode",
    )


def lend(lease: Lease) -> object:
    shelf = lease._shelf
    stream = devices.current_stream(shelf.device)
    for entry in shelf.live():
        # A capture runs nothing, so a shareable plan's build needs no waiting for.
        is_usable = entry.key is lease._key and (entry.shareable or entry.serves(stream))
        if is_usable and entry.stage == Stage.READY and lease._take(entry):
            entry.captured = True
            return entry.plan
    raise _refusal(shelf, "this stream has no free plan")


def _refusal(shelf: Shelf, cause: str) -> RuntimeError:
    return RuntimeError(
        f"{shelf.name} cannot build on {shelf.device} during a CUDA graph capture, and {cause}. "
        "Warm up first: run the same call under `torch.cuda.stream(s)`, then capture with "
        "`torch.cuda.graph(g, stream=s)`."
    )
