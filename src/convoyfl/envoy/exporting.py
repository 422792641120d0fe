"""Finds what an export needs of a site's own results, also while the run goes on."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from convoyfl.disk.blobs import DISCARDED
from convoyfl.envoy.operator import Site
from convoyfl.errors import ConvoyError
from convoyfl.protocol.messages import Bundle, OwnState


@contextmanager
def own_results(site: Site, run: str) -> Iterator[tuple[Bundle, OwnState | None, Path]]:
    """The source that must be run to read the site's last state, that state, and its folder.

    The files stay as they are within the block. Raises if the operator has not accepted the source.
    """
    latest_source = site.require(run)
    with ExitStack() as stack:
        if run == site.current_run():
            # Under this name the Envoy's next start removes it, should this process be killed.
            links = tempfile.TemporaryDirectory(prefix=DISCARDED, dir=site.folder)
            blobs = Path(stack.enter_context(links))
            own = _link_last_state(site, run, blobs)
        else:
            blobs = site.files.blobs(run).path
            own = _last_state(site, run)
        # The source that saved it: a later resume may have brought code that nobody approved.
        source = own.source if own and own.source else latest_source
        if own and own.changed and not _is_accepted(site, run, source, has_run=bool(own.source)):
            raise ConvoyError(
                f"Reading the private attributes would run source {source[:12]}, which is not "
                f"approved here. If you trust it: convoy envoy approve {site.folder} {source[:12]}"
            )
        yield site.journal.bundle(source), own, blobs


def _is_accepted(site: Site, run: str, source: str, has_run: bool) -> bool:
    """Whether an export may execute this source.

    Without a verdict, it may if the site is known to have run it. A state from storage format 1
    does not name its source, so that is known only if the run never had another.
    """
    if verdict := site.journal.verdict(source):
        return verdict == "approved"
    return has_run or site.journal.times_offered(run) == 1


def _last_state(site: Site, run: str) -> OwnState | None:
    holding = site.journal.sound_holding(run)
    return holding.last_state() if holding else None


def _link_last_state(site: Site, run: str, links: Path) -> OwnState | None:
    """Hard-link the last state's files into `links`, so that no later round writes over them.

    If a file is missing, the run may have moved on meanwhile, so this tries the newer state. If
    there is none, the file is lost, and reading the state will report that.
    """
    blobs = site.files.blobs(run).path
    tried = None
    while (own := _last_state(site, run)) and own != tried:
        with suppress(FileNotFoundError):
            linked = {path.name for path in links.iterdir()}
            for digest in own.private_blobs().keys() - linked:
                (links / digest).hardlink_to(blobs / digest)
            break
        tried = own
    return own
