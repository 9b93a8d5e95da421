"""What the command says about its search."""

from collections.abc import Iterator, Sequence

from sparsejax.cli._tune.launches import Launch
from sparsejax.cli._tune.search import Rejection, Search, Sizes, changes


def rejection_line(rejection: Rejection) -> str:
    if not rejection.sizes:
        return f"FAILED: {rejection.launch}, with the default tile: {rejection.cause}"
    return f"rejected {_listed(rejection.sizes)} for {rejection.launch}: {rejection.cause}"


def summary(search: Search, launches: Sequence[Launch]) -> Iterator[str]:
    """The lines of a Markdown table, and what they add up to."""
    yield "| pass and layer | layers | default, ms | chosen, ms | changed sizes |\n|---|---|---|---|---|"
    failed = {each.launch for each in search.rejections if not each.sizes}
    for launch in launches:
        if choice := search.chosen.get(launch):
            times = f"{1e3 * choice.default_seconds:.3f} | {1e3 * choice.seconds:.3f}"
            yield f"| {launch} | {launch.uses} | {times} | {_listed(changes(launch, choice.moved)) or 'none'} |"
        else:
            yield f"| {launch} | {launch.uses} | | | {'FAILED' if launch in failed else 'not reached'} |"
    if search.chosen:
        before = sum(launch.uses * choice.default_seconds for launch, choice in search.chosen.items())
        after = sum(launch.uses * choice.seconds for launch, choice in search.chosen.items())
        yield f"\nTogether these take {1e3 * before:.3f} ms with the defaults, and {1e3 * after:.3f} ms with the table."
    if rejected := sum(bool(each.sizes) for each in search.rejections):
        yield f"Choices that were rejected, since they did not compile, crashed or were wrong: {rejected}."


def _listed(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
