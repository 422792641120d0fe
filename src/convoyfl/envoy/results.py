"""Finds what an export needs of a site's own results, also while the run goes on."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from convoyfl.envoy.operator import Site
from convoyfl.errors import ConvoyError
from convoyfl.protocol.messages import Bundle, OwnState


@contextmanager
def own_results(site: Site, run: str) -> Iterator[tuple[Bundle, OwnState | None, Path]]:
    """The source that must be run to read the site's last state, that state, and its folder."""
    latest_source = site.require(run)
    with ExitStack() as stack:
        if run == site.activity()[0]:
            # Under this name the Envoy's next start removes it, should this process be killed.
            links = tempfile.TemporaryDirectory(prefix="discarded-", dir=site.folder)
            blobs = Path(stack.enter_context(links))
            own = _link_last_state(site, run, blobs)
        else:
            blobs, own = site.files.blobs(run).path, _last_state(site, run)
        # The source that saved it: a later resume may have brought code that nobody approved.
        source = (own and own.source) or latest_source
        if own and own.changed and not _is_accepted(site, run, source, has_run=bool(own.source)):
            raise ConvoyError(
                f"Reading the private attributes would run source {source[:12]}, which is not "
                f"approved here. If you trust it: convoy envoy approve {site.folder} {source[:12]}"
            )
        yield site.journal.bundle(source), own, blobs


def _is_accepted(site: Site, run: str, source: str, has_run: bool) -> bool:
    if verdict := site.journal.verdict(source):
        return verdict == "approved"
    return has_run or site.journal.times_offered(run) == 1


def _last_state(site: Site, run: str) -> OwnState | None:
    holding = site.journal.sound_holding(run)
    return holding.states[-1][1] if holding and holding.states else None


def _link_last_state(site: Site, run: str, links: Path) -> OwnState | None:
    """The next round would write over its files, but not once they have a second name."""
    tried = None
    # A file is missing if the run has moved on meanwhile, or by damage, which reading it reports.
    while (own := _last_state(site, run)) and own != tried:
        with suppress(FileNotFoundError):
            for digest in own.private_blobs().keys() - {path.name for path in links.iterdir()}:
                (links / digest).hardlink_to(site.files.blobs(run).path / digest)
            break
        tried = own
    return own
