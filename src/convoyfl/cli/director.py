"""The commands of the Director's operator. They work on its folder, whether or not it runs."""

import sys
from argparse import Namespace
from contextlib import closing

from convoyfl.cli.output import show_audit
from convoyfl.director import members
from convoyfl.director.journal import require_sound
from convoyfl.director.members import Home, open_journal
from convoyfl.errors import AGGREGATOR, ConvoyError
from convoyfl.text import nearest_run, printable


def init(options: Namespace) -> None:
    if options.if_new and Home.is_at(options.dir):
        address = Home.open(options.dir).address
        if address != options.address:
            raise ConvoyError(
                f"{options.dir} was set up for {address}, which its sites dial, and not for "
                f"{options.address}. Keep that address, or start again with an empty folder."
            )
        print(f"{options.dir} is already set up.")
        return
    Home.create(options.dir, options.address)
    print(f"Made a Director for {options.address}. Start it: convoy director start {options.dir}")


def invite(options: Namespace) -> None:
    if not options.out.parent.is_dir():
        raise ConvoyError(f"There is no folder {options.out.parent} to write the invitation in.")
    home = Home.open(options.dir)
    for warning in home.invite(options.name, options.role, options.out, options.hours):
        print(printable(f"Warning: {warning}"), file=sys.stderr)
    print(
        f"Wrote {options.out}. It works once, for {options.hours:g} hours. Send it to "
        f"{options.name} as you would a password; they run: convoy join {options.out.name} DIR"
    )


def revoke(options: Namespace) -> None:
    members.revoke(options.dir, options.name)
    print(f"{options.name} is revoked.")


def accept(options: Namespace) -> None:
    run = options.run
    with closing(open_journal(options.dir)) as journal:
        state = journal.run(run)
        if state is None:
            hint = nearest_run(run, journal.run_ids(None)) or " `convoy runs` lists them."
            raise ConvoyError(f"There is no run {run!r}.{hint}")
        if require_sound(state).status == "completed":
            raise ConvoyError(f"Run {run} is over, so there is nothing to accept.")
        journal.accept_new_data(run, [state.own] if state.own else [])
    print(
        f"The aggregator of run {run} may go on with the data that it next loads. If the run has "
        f"failed, its owner resumes it: convoy resume {run}"
    )
    if state.failure and state.failure.origin != AGGREGATOR:
        print(
            f"It failed at {state.failure.origin}, though. Only that site's operator can accept "
            f"the site's data: convoy envoy accept DIR {run}"
        )


def audit(options: Namespace) -> None:
    with closing(open_journal(options.dir)) as journal:
        show_audit(options, journal.audit_trail())
