"""Runs a test's code inside a node, and not in its workers, before the node starts."""

import os
import textwrap

from support import write


def restart_with(node, folder, code):
    """`code` may use `fails(owner, name)`, after which that raises once `folder/fault` exists."""
    prelude = f"""
        import os
        def fails(owner, name):
            real = getattr(owner, name)
            def failing(*arguments, **keywords):
                try:
                    os.unlink({str(folder / "fault")!r})
                except FileNotFoundError:
                    return real(*arguments, **keywords)
                raise RuntimeError("planted")
            setattr(owner, name, failing)
    """
    body = textwrap.indent(textwrap.dedent(prelude) + textwrap.dedent(code), "    ")
    write(folder / "inject" / "sitecustomize.py", f"import sys\nif 'start' in sys.orig_argv:{body}")
    paths = [str(folder / "inject"), *filter(None, [os.environ.get("PYTHONPATH")])]
    node.stop()
    node.start({"PYTHONPATH": os.pathsep.join(paths)})
