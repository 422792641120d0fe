"""`convoy envoy check`."""

import sys
from argparse import Namespace
from functools import partial

from convoyfl.check.site import Finding, check_site
from convoyfl.cli.config import read_config, site_identity
from convoyfl.cli.output import show
from convoyfl.node.settings import EnvoySettings
from convoyfl.text import one_line, quoted


def check(options: Namespace) -> None:
    config = read_config(options, "envoy.yaml", "envoy.yaml")
    settings = config.settings(EnvoySettings)
    identity = site_identity(options.dir, settings)
    private = config.private_source(identity.name)
    rule = settings.type_rule(identity.name)
    findings = []
    for finding in check_site(options.dir, identity, private, options.timeout, rule):
        findings.append(finding)
        if not options.json:  # as they come, since loading the data may take minutes
            show(options, finding, partial(_text, finding))
    if options.json:
        show(options, findings, str)
    if any(finding.verdict == "failed" for finding in findings):
        sys.exit(1)


def _text(finding: Finding) -> str:
    line = one_line(f"{finding.verdict:8} {finding.check:19} {finding.text}")
    return f"{line}\n{quoted(finding.detail)}" if finding.detail else line
